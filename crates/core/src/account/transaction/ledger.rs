//! The billing rule at one instant: how usage is allocated to grants, and what a boundary does.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::working_set::{Indexes, WorkingGrant, WorkingSet};
use crate::Amount;
use crate::account::state::grant::Phase;
use crate::account::state::grant_set::GrantSet;
use crate::account::types::idempotency::{Allocation, Allocations, DEBT_SERIAL};
use crate::account::types::saturate_to_i64;
use crate::account::types::scope::Scope;
use crate::schedule::Period;
use crate::time::UnixSeconds;

/// The working state of an account's grants and debt.
pub struct Ledger<'a> {
    pub(super) grants: WorkingSet<'a>,
    pub(super) debt: i128,
    /// `(serial, period start, amount)` that the next journal entry adds to earlier periods.
    pub(super) past_usage: SmallVec<(u32, UnixSeconds, i128), 2>,
    /// `(serial, period start, used)` of the periods that ended since the last segment began.
    pub(super) closed_periods: SmallVec<(u32, UnixSeconds, i64), 1>,
    /// Set when a value overflows `i64`, which fails the request.
    pub(super) has_overflowed: bool,
}

impl<'a> Ledger<'a> {
    #[inline(always)]
    pub(super) fn new(grants: &'a GrantSet, time: UnixSeconds) -> Self {
        Self {
            grants: WorkingSet::new(grants, time),
            debt: 0,
            past_usage: SmallVec::new(),
            closed_periods: SmallVec::new(),
            has_overflowed: false,
        }
    }

    /// Allocates `amount` to the credit of `scope`, then to general credit, and the rest to the
    /// last `SOFT` grant or else to debt. Appends to `allocations`.
    #[inline]
    pub(super) fn apply_usage(
        &mut self,
        scope: Scope,
        mut amount: i128,
        allocations: &mut Allocations,
    ) {
        if !scope.is_general() {
            amount = self.consume_credit(scope, amount, allocations);
        }
        let shortfall = self.consume_credit(Scope::GENERAL, amount, allocations);
        if shortfall > 0 {
            self.apply_shortfall(shortfall, allocations);
        }
    }

    /// Applies usage of `total`, of which the amounts in `scoped` have a scope.
    pub(super) fn apply_usage_sums(
        &mut self,
        mut total: i128,
        scoped: impl Iterator<Item = (Scope, i128)>,
        allocations: &mut Allocations,
    ) {
        for (scope, amount) in scoped {
            total -= amount - self.consume_credit(scope, amount, allocations);
        }
        self.apply_usage(Scope::GENERAL, total, allocations);
    }

    /// Adds `amount` to a grant's usage in `period`. An earlier period changes only in the journal.
    /// Returns false if the account has no such grant.
    pub(super) fn add_usage(&mut self, serial: u32, period: UnixSeconds, amount: i128) -> bool {
        let Some(working) = self.grants.get_mut(serial) else {
            return false;
        };
        if working.state.period.start == period {
            self.has_overflowed |= !add_to_used(working, amount);
        } else {
            self.past_usage.push((serial, period, amount));
        }
        true
    }

    /// Moves the grant at `index` to `phase` and `period`, with the rollover that follows.
    pub(super) fn enter_period(&mut self, index: usize, phase: Phase, period: Period) {
        let Some(working) = self.grants.as_mut_slice().get_mut(index) else {
            return;
        };
        let (serial, old) = (working.grant.serial, working.state);
        working.state.phase = phase;
        if period == old.period {
            return;
        }
        working.state.carried = working.grant.compute_rollover(&old, period);
        working.state.period = period;
        working.state.used = 0;
        let unjournaled = i128::from(old.used) - i128::from(std::mem::take(&mut working.journaled));
        if unjournaled != 0 {
            self.past_usage
                .push((serial, old.period.start, unjournaled));
        }
        if old.used != 0 {
            self.closed_periods
                .push((serial, old.period.start, old.used));
        }
    }

    /// Completes a boundary that time alone caused at `instant`.
    pub(super) fn rebalance_at(&mut self, instant: UnixSeconds) {
        // A new period can take over only usage that was loaded ahead of its time.
        let needs_transfer = self.grants.as_slice().iter().any(|working| {
            working.state.used > 0 && working.is_live() && working.state.period.start >= instant
        });
        self.pay_debt();
        if needs_transfer {
            self.transfer_usage();
        }
    }

    /// Completes a boundary at which any grant may have changed.
    pub(super) fn rebalance(&mut self) {
        self.pay_debt();
        self.transfer_usage();
    }

    /// Moves `used` above `total` from the live grants that do not renew into `debt`.
    #[inline]
    pub(super) fn collect_debt(&mut self) {
        for working in self.grants.as_mut_slice() {
            let excess = working.state.used.saturating_sub(working.grant.total.get());
            if excess > 0 && working.is_live() && !working.grant.renews() {
                working.state.used -= excess;
                working.debt = working.debt.saturating_add(excess);
                self.debt += i128::from(excess);
            }
        }
    }

    /// Pays debt from general credit, and then from scoped credit in the order of the scopes' names.
    pub(super) fn pay_debt(&mut self) {
        self.collect_debt();
        let mut allocations = Allocations::new();
        self.debt = self.consume_credit(Scope::GENERAL, self.debt, &mut allocations);
        if self.debt > 0 {
            self.grants.load_scoped_credit();
            let indexes = self.sort_by_scope(|working| working.credit() > 0);
            self.debt = self.consume_in_order(&indexes, self.debt, &mut allocations);
        }
    }

    /// Lowers the usage of grants by up to `amount`, and returns the remainder. Grants that
    /// `is_preferred` accepts come first, then live ones, then general ones, and within those the
    /// last in consumption order. The ledger is at `time`.
    pub(super) fn cancel_latest_usage(
        &mut self,
        time: UnixSeconds,
        mut amount: i128,
        is_preferred: impl Fn(u32) -> bool,
    ) -> i128 {
        for grant in self.grants.stored().iter().filter(|grant| grant.used > 0) {
            self.grants.load(grant.serial);
        }
        let grants = self.grants.as_mut_slice().iter_mut();
        // In a replay, a grant that is yet to be created counts as expired, and has its `USED`.
        let exists = |working: &WorkingGrant| {
            working.state.phase != Phase::Expired
                || working.grant.until <= time.max(working.grant.from)
        };
        let sources = grants.filter(|working| working.state.used > 0 && exists(working));
        let mut sources = Vec::from_iter(sources);
        let key = |working: &WorkingGrant| {
            let is_general = working.grant.scope_id().is_general();
            Reverse((
                is_preferred(working.grant.serial),
                working.is_live(),
                is_general,
            ))
        };
        sources.sort_by(|a, b| (key(a), b.order_key()).cmp(&(key(b), a.order_key())));
        for source in sources {
            let canceled = amount.min(source.state.used.into());
            add_to_used(source, -canceled);
            amount -= canceled;
        }
        amount
    }

    /// Consumes the credit of exactly `scope`. Returns the part of `amount` that it does not cover.
    #[inline]
    fn consume_credit(
        &mut self,
        scope: Scope,
        amount: i128,
        allocations: &mut Allocations,
    ) -> i128 {
        if amount <= 0 {
            return 0;
        }
        self.grants.load_credit(scope, amount);
        let mut indexes = self.grants.find_with_credit(scope);
        let grants = self.grants.as_slice();
        let get_key = |index: &usize| grants.get(*index).map(WorkingGrant::order_key);
        // The first grant usually covers the amount, which makes sorting the others unnecessary.
        if let Some(first) = indexes.iter().copied().min_by_key(get_key)
            && grants
                .get(first)
                .is_some_and(|working| working.credit() >= amount)
        {
            self.allocate(first, amount, allocations);
            return 0;
        }
        // Caching the keys allocates, which pays only for many.
        if indexes.spilled() {
            indexes.sort_by_cached_key(get_key);
        } else {
            indexes.sort_unstable_by_key(get_key);
        }
        self.consume_in_order(&indexes, amount, allocations)
    }

    #[inline]
    fn consume_in_order(
        &mut self,
        indexes: &[usize],
        mut amount: i128,
        allocations: &mut Allocations,
    ) -> i128 {
        for index in indexes {
            let credit = self.grants.as_slice().get(*index).map(WorkingGrant::credit);
            let covered = amount.min(credit.unwrap_or(0));
            self.allocate(*index, covered, allocations);
            amount -= covered;
            if amount == 0 {
                break;
            }
        }
        amount
    }

    #[inline]
    fn allocate(&mut self, index: usize, amount: i128, allocations: &mut Allocations) {
        if let Some(working) = self.grants.as_mut_slice().get_mut(index) {
            self.has_overflowed |= !add_to_used(working, amount) || amount > i64::MAX.into();
            allocations.push(Allocation {
                serial: working.grant.serial,
                period: working.state.period.start,
                amount: Amount::MAX.capped_at(amount),
            });
        }
    }

    #[cold]
    fn apply_shortfall(&mut self, shortfall: i128, allocations: &mut Allocations) {
        self.grants.load_last_soft();
        let last_soft = (self.grants.as_slice().iter().zip(0..))
            .filter(|(working, _)| working.is_live() && working.grant.is_soft)
            .max_by_key(|(working, _)| working.order_key());
        if let Some((_, index)) = last_soft {
            return self.allocate(index, shortfall, allocations);
        }
        self.debt += shortfall;
        self.has_overflowed |= self.debt > i64::MAX.into();
        allocations.push(Allocation {
            serial: DEBT_SERIAL,
            period: 0,
            amount: Amount::MAX.capped_at(shortfall),
        });
    }

    /// A renewing grant with credit takes over the usage of the later renewing grants of its scope
    /// whose period began no earlier than its own, last first.
    fn transfer_usage(&mut self) {
        self.grants.load_renewing();
        let renewing = self.sort_by_scope(|working| working.is_live() && working.grant.renews());
        let grants = self.grants.as_mut_slice();
        let has_usage = |index: &usize| {
            grants
                .get(*index)
                .is_some_and(|working| working.state.used > 0)
        };
        let sources: SmallVec<_, 8> = (renewing.iter().copied().enumerate().rev())
            .filter(|(_, index)| has_usage(index))
            .collect();
        for (position, receiver) in renewing.iter().enumerate() {
            for (_, source) in sources.iter().take_while(|(later, _)| *later > position) {
                let Ok([receiver, source]) = grants.get_disjoint_mut([*receiver, *source]) else {
                    continue;
                };
                let amount = receiver.credit().min(source.state.used.into());
                if receiver.credit() == 0 {
                    break;
                } else if receiver.grant.scope_id() == source.grant.scope_id()
                    && receiver.state.period.start <= source.state.period.start
                {
                    add_to_used(source, -amount);
                    self.has_overflowed |= !add_to_used(receiver, amount);
                }
            }
        }
    }

    /// Returns the indexes of the loaded grants that pass `filter`, by scope name and then in
    /// consumption order.
    fn sort_by_scope(&self, filter: impl Fn(&WorkingGrant) -> bool) -> Indexes {
        let grants = self.grants.as_slice();
        let mut indexes: Indexes = (0..grants.len())
            .filter(|index| grants.get(*index).is_some_and(&filter))
            .collect();
        indexes.sort_unstable_by_key(|index| {
            let working = grants.get(*index);
            working.map(|working| (working.grant.scope(), working.order_key()))
        });
        indexes
    }
}

/// Returns false if the sum overflows, in which case it saturates.
#[inline]
fn add_to_used(working: &mut WorkingGrant, amount: i128) -> bool {
    let used = i128::from(working.state.used) + amount;
    working.state.used = saturate_to_i64(used);
    i128::from(working.state.used) == used
}
