//! Reads an account as of the present without writing to it.

use std::ops::Range;

use super::WorkingCopy;
use super::ledger::Ledger;
use super::replay::replay;
use super::working_set::{GrantRef, WorkingGrant};
use crate::account::state::account::Account;
use crate::account::state::credit::Credit;
use crate::account::state::grant::GrantState;
use crate::account::state::grant_set::GrantSet;
use crate::account::state::history::ReplayedCredit;
use crate::account::state::hold_totals::HoldTotals;
use crate::account::types::IntervalNumber;
use crate::account::types::idempotency::Allocations;
use crate::account::types::scope::Scope;
use crate::time::Millis;

/// An account's grants and debt, without regard to its holds.
pub struct GrantListing<'a> {
    pub balance: i128,
    pub debt: i128,
    pub grant_count: usize,
    pub grants: Vec<(GrantRef<'a>, GrantState)>,
}

impl Account {
    /// Returns what a request in `scope` may spend.
    #[inline]
    pub(in crate::account) fn get_available(&self, now: Millis, scope: Scope) -> i128 {
        let balance = self.get_unheld_balance(now, scope);
        if self.is_suspended() {
            balance.min(0)
        } else {
            balance
        }
    }

    /// Returns the balance of `scope` if each live hold were usage at the time of its increments.
    #[inline]
    pub(in crate::account) fn get_unheld_balance(&self, now: Millis, scope: Scope) -> i128 {
        self.with_credit(now, scope, |credit, total, get_scoped| {
            credit.get_available(scope, total, get_scoped)
        })
    }

    /// Passes `visit` the credit at some point of the current interval, and the usage and holds
    /// that come after that point: in total, and by scope. The credit includes at least `scope`
    /// and the scopes of the holds.
    #[inline(always)]
    pub(in crate::account) fn with_credit<T>(
        &self,
        now: Millis,
        scope: Scope,
        visit: impl FnOnce(&Credit, i128, &dyn Fn(Scope) -> i128) -> T,
    ) -> T {
        let (time, number) = (self.clock.calendar_seconds(now), self.history.number());
        let holds = self.get_hold_totals(now);
        let holds = holds.as_deref().filter(|holds| holds.amount != 0);
        let needs_replay = self.uses_v1_rules
            || holds.is_some_and(|holds| holds.get_amount(number) != holds.amount)
            || ((holds.is_some() || self.grants.have_pending_transfer(self.clock.last_write()))
                && self.has_unwritten_boundary(now));
        if needs_replay {
            return self.with_replayed_credit(now, holds, visit);
        }
        let only = (!holds.is_some_and(HoldTotals::has_scoped_holds)).then_some(scope);
        visit(
            &self.grants.get_credit(time, only),
            holds.map_or(0, |holds| holds.amount),
            &|scope| holds.map_or(0, |holds| holds.get_scoped_amount(number, scope)),
        )
    }

    #[inline(never)]
    fn with_replayed_credit<T>(
        &self,
        now: Millis,
        holds: Option<&HoldTotals>,
        visit: impl FnOnce(&Credit, i128, &dyn Fn(Scope) -> i128) -> T,
    ) -> T {
        let no_holds = HoldTotals::default();
        let (holds, history) = (holds.unwrap_or(&no_holds), &self.history);
        history.with_replayed_credit(|cache| {
            cache.take_if(|cache| {
                self.clock.monotonic_ms(now) < cache.computed_ms
                    || self.clock.calendar_seconds(now) >= cache.next_boundary
                    || holds.amount - holds.get_amount(cache.number) != cache.earlier_holds
            });
            let cache = cache.get_or_insert_with(|| Box::new(self.replay_holds(now, holds)));
            // An interval that began after the last write has no usage.
            let stored = Some(history).filter(|history| history.number() == cache.number);
            let get_scoped = |scope| {
                let usage = stored.map_or(0, |history| history.get_scoped_usage(scope));
                i128::from(usage) + holds.get_scoped_amount(cache.number, scope)
            };
            let usage = stored.map_or(0, |history| history.get_usage_total());
            visit(
                &cache.credit,
                usage + holds.get_amount(cache.number),
                &get_scoped,
            )
        })
    }

    /// Replays the history with the holds of earlier intervals as usage.
    #[cold]
    fn replay_holds(&self, now: Millis, holds: &HoldTotals) -> ReplayedCredit {
        let mut copy = WorkingCopy::new(self, now);
        copy.load(now);
        let (number, time) = (copy.timeline.number(), copy.ledger.grants.time());
        let mut credit = Credit::default();
        let mut first_unapplied = 0;
        let first_number = holds.find_oldest_interval().unwrap_or(number);
        replay(
            &mut copy.ledger,
            &mut copy.timeline,
            first_number,
            |interval| {
                // A hold that is older than the history counts from its start.
                let end = interval.number.saturating_add(1).min(number);
                interval.ledger.apply_holds(holds, &(first_unapplied..end));
                first_unapplied = end;
                if holds.sum_amounts(&(end..number)) == 0 {
                    interval.next_edit = number;
                }
                if interval.is_current() {
                    credit = interval.ledger.get_credit();
                }
            },
        );
        ReplayedCredit {
            credit,
            number,
            earlier_holds: holds.amount - holds.get_amount(number),
            computed_ms: self.clock.monotonic_ms(now),
            next_boundary: self.grants.find_next_boundary(time),
        }
    }

    /// Lists up to `limit` grants: first the live ones that renew or have credit, in consumption
    /// order, and then the others by name.
    pub(in crate::account) fn list_grants(&self, now: Millis, limit: usize) -> GrantListing<'_> {
        let mut copy = WorkingCopy::new(self, now);
        copy.load(now);
        let ledger = &mut copy.ledger;
        ledger.assign_debt();
        let credit = ledger.get_credit();
        let is_purgeable = self.create_purge_filter(now);
        let comes_first = |working: &WorkingGrant| {
            working.is_live() && (working.grant.renews() || working.credit() > 0)
        };
        ledger.grants.load_active();
        let loaded = ledger.grants.as_slice().iter();
        if let GrantSet::Indexed(indexed) = &self.grants
            && loaded.filter(|working| comes_first(working)).count() < limit
        {
            let known = indexed.by_name();
            for grant in known.filter(|grant| !is_purgeable(grant)).take(limit) {
                ledger.grants.load(grant.serial);
            }
        }

        let mut grants = ledger.grants.take_grants();
        let is_new = |working: &&WorkingGrant| matches!(working.grant, GrantRef::New(_));
        let grant_count = self.grants.len() + grants.iter().filter(is_new).count()
            - self.iter_purgeable(now).count();
        grants.retain(|working| !is_purgeable(&working.grant));
        let (mut first, mut others): (Vec<_>, Vec<_>) = grants.into_iter().partition(comes_first);
        first.sort_by(|a, b| {
            let scopes = [a, b].map(|working| working.grant.scope());
            let [a_scope, b_scope] = scopes.map(|scope| (scope.is_none(), scope));
            (a_scope, a.order_key()).cmp(&(b_scope, b.order_key()))
        });
        others.sort_by(|a, b| a.grant.name.cmp(&b.grant.name));
        let listed = first.into_iter().chain(others).take(limit);
        GrantListing {
            balance: credit.general - credit.debt,
            debt: credit.debt,
            grant_count,
            grants: listed
                .map(|working| (working.state_with_debt(), working.grant))
                .map(|(state, grant)| (grant, state))
                .collect(),
        }
    }
}

impl Ledger<'_> {
    fn apply_holds(&mut self, holds: &HoldTotals, numbers: &Range<IntervalNumber>) {
        let stored = self.grants.stored();
        let scoped = holds.iter_scoped(numbers);
        let scoped = scoped.filter(|(scope, _)| stored.has_scope(*scope));
        self.apply_usage_sums(holds.sum_amounts(numbers), scoped, &mut Allocations::new());
    }

    /// Sums the credit of all grants, loaded or not.
    pub(super) fn get_credit(&mut self) -> Credit {
        self.grants.load_last_soft();
        let mut credit = Credit::default();
        if let GrantSet::Indexed(indexed) = self.grants.stored() {
            let time = self.grants.time();
            credit = indexed.get_credit(time, None);
            let loaded = self.grants.as_slice().iter();
            for grant in loaded.filter_map(|working| indexed.get(working.grant.serial)) {
                credit.add_credit(grant.scope_id(), -grant.credit(&grant.state(time)));
            }
            credit.has_soft_grant = false;
        }
        for working in self.grants.as_slice() {
            credit.add_grant(&working.grant, &working.state);
        }
        credit.debt = self.debt;
        credit
    }
}
