//! Read-only queries: the available balance, and the summary for `SHOW`.

use std::collections::BTreeMap;

use crate::account::state::account::Account;
use crate::account::state::grant::GrantState;
use crate::account::transaction::GrantRef;
use crate::account::types::hold::Hold;
use crate::account::types::scope::Scope;
use crate::account::types::{Settings, saturate_to_i64};
use crate::protocol::Thresholds;
use crate::time::Millis;

/// The amounts are general. No field depends on whether expired data has been freed.
pub struct Summary<'a> {
    pub balance: i64,
    pub debt: i64,
    /// `balance` minus `available`.
    pub held: i64,
    /// The rest of the holds' amounts, which expired or scoped credit covers.
    pub retained: i64,
    pub available: i64,
    pub settings: Settings,
    pub alerts: Thresholds,
    pub grant_count: usize,
    pub hold_count: usize,
    /// The number of unexpired idempotency records.
    pub id_count: usize,
    pub entry_count: usize,
    /// Live grants that renew or have credit, in consumption order, followed by the others by name.
    pub grants: Vec<(GrantRef<'a>, GrantState)>,
    /// Sorted by deadline.
    pub holds: Vec<HoldSummary<'a>>,
}

pub struct HoldSummary<'a> {
    pub id: &'a [u8],
    pub amount: i64,
    /// This hold's share of [`Summary::retained`].
    pub retained: i64,
    pub ttl_ms: i64,
}

impl Account {
    /// Returns what is available to a request without a scope.
    pub fn available(&self, now: Millis) -> i64 {
        saturate_to_i64(self.get_available(now, Scope::GENERAL))
    }

    /// Returns a summary with at most `limit` grants and `limit` holds.
    pub fn summary(&self, now: Millis, limit: usize) -> Summary<'_> {
        let listing = self.list_grants(now, limit);
        let available = self.get_available(now, Scope::GENERAL);
        let held = listing.balance - self.get_unheld_balance(now, Scope::GENERAL);
        let retained = (self.get_held(now) - held).max(0);
        Summary {
            balance: saturate_to_i64(listing.balance),
            debt: saturate_to_i64(listing.debt),
            held: saturate_to_i64(held),
            retained: saturate_to_i64(retained),
            available: saturate_to_i64(available),
            settings: self.settings,
            alerts: self.get_alerts().copied().unwrap_or_default(),
            grant_count: listing.grant_count,
            hold_count: self.get_hold_count(now),
            id_count: self.ids.count(self.clock.monotonic_ms(now)),
            entry_count: self.entry_count(),
            grants: listing.grants,
            holds: self.list_holds(now, limit, retained),
        }
    }

    fn list_holds(&self, now: Millis, limit: usize, retained: i128) -> Vec<HoldSummary<'_>> {
        let time_ms = self.clock.monotonic_ms(now);
        let mut live = (self.holds.iter()).flat_map(|holds| holds.iter(Some(time_ms)));
        let mut holds: Vec<_> = live.by_ref().take(limit).collect();
        if retained > 0 {
            // A share of `retained` also depends on the unlisted holds that can precede it.
            let newest = holds.iter().map(|hold| hold.created).max();
            live.filter(|hold| {
                Some(hold.created) < newest || !hold.scope.is_general() || !hold.retained.is_empty()
            })
            .for_each(|hold| holds.push(hold));
        }
        let shares = self.distribute_retained(now, &holds, retained);
        (holds.iter().zip(shares).take(limit))
            .map(|(hold, share)| HoldSummary {
                id: hold.id,
                amount: saturate_to_i64(hold.amount()),
                retained: saturate_to_i64(share),
                ttl_ms: hold.deadline.saturating_sub(time_ms),
            })
            .collect()
    }

    /// Returns each hold's share of `total`. What format 2 retained comes first, then what scoped
    /// credit covers in the current interval, and the rest goes to the oldest holds.
    fn distribute_retained(&self, now: Millis, holds: &[Hold], mut total: i128) -> Vec<i128> {
        let mut shares = vec![0; holds.len()];
        if total == 0 {
            return shares;
        }
        let mut by_age: Vec<_> = holds.iter().zip(&mut shares).collect();
        by_age.sort_by_key(|(hold, _)| hold.created);
        let mut distribute = |get_limit: &mut dyn FnMut(&Hold) -> i128| {
            for (hold, share) in &mut by_age {
                let added = get_limit(hold).min(hold.amount() - **share).min(total);
                **share += added;
                total -= added;
            }
        };
        distribute(&mut |hold| hold.retained.iter().map(|part| part.amount.to_i128()).sum());

        let mut scoped_credit = self.list_scoped_coverage(now);
        distribute(&mut |hold| {
            scoped_credit.get_mut(&hold.scope).map_or(0, |credit| {
                let covered = hold.amount().min(*credit);
                *credit -= covered;
                covered
            })
        });
        distribute(&mut |hold| hold.amount());
        shares
    }

    /// Returns by how much the holds lower the credit of each scope.
    fn list_scoped_coverage(&self, now: Millis) -> BTreeMap<Scope, i128> {
        let billed = self
            .grants
            .get_credit(self.clock.calendar_seconds(now), None);
        self.with_credit(now, Scope::GENERAL, |credit, _, get_scoped| {
            let get_remaining = |scope| (credit.get_scoped(scope) - get_scoped(scope)).max(0);
            let scoped = billed.scoped.iter();
            scoped
                .map(|&(scope, sum)| (scope, (sum - get_remaining(scope)).max(0)))
                .collect()
        })
    }
}
