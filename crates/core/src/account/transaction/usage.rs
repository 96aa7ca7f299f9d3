//! Adds usage to an account's history, and removes it.

use serde::Serialize;

use super::AccountTransaction;
use super::journal::EntryHeader;
use super::ledger::Ledger;
use super::replay::replay;
use crate::account::state::account::Account;
use crate::account::types::IntervalNumber;
use crate::account::types::hold::Hold;
use crate::account::types::idempotency::{
    Allocation, Allocations, DEBT_SERIAL, IntervalAmount, Placement,
};
use crate::account::types::scope::Scope;
use crate::time::UnixSeconds;
use crate::{Amount, Result};

/// The usage of a charge or a settlement.
pub struct NewUsage<'a> {
    pub amount: Amount,
    pub scope: Scope,
    /// The hold that the usage replaces, oldest increment first.
    pub hold: Option<&'a Hold<'a>>,
    /// The time of what exceeds the hold, if not the present.
    pub time: Option<UnixSeconds>,
}

/// The result of adding usage.
#[derive(Serialize)]
pub struct Settlement {
    pub placement: Placement,
    pub has_new_debt: bool,
    /// Whether its time precedes the history, so that it counted as the present.
    pub is_time_too_old: bool,
}

impl NewUsage<'_> {
    /// Returns whether any part of the hold precedes interval `number`.
    #[inline]
    pub(super) fn has_hold_before(&self, number: IntervalNumber) -> bool {
        self.hold.is_some_and(|hold| {
            !hold.retained.is_empty() || hold.increments.iter().any(|old| old.interval < number)
        })
    }
}

impl Account {
    /// A scope that no grant has is billed as general usage, and is not stored.
    #[inline]
    pub(super) fn create_placement(&self, scope: Scope) -> Placement {
        let has_scope = self.grants.has_scope(scope);
        Placement {
            scope: if has_scope { scope } else { Scope::GENERAL },
            ..Placement::default()
        }
    }
}

impl AccountTransaction<'_> {
    #[inline]
    pub(super) fn add_usage(
        &mut self,
        usage: &NewUsage,
        header: EntryHeader,
    ) -> Result<Settlement> {
        let NewUsage {
            amount: cost,
            scope,
            hold,
            time,
        } = *usage;
        let old_debt = self.copy.ledger.debt;
        let mut placement = self.copy.account.create_placement(scope);
        let mut time = time.filter(|time| *time < self.copy.ledger.grants.time());
        let mut is_time_too_old = time.take_if(|time| self.is_too_old(*time)).is_some();
        let time = time.filter(|time| *time < self.copy.timeline.start());
        if time.is_none() && !usage.has_hold_before(self.get_interval()) {
            self.add_current_usage(cost, &mut placement);
        } else {
            is_time_too_old |= self.add_past_usage(cost, hold, time, &mut placement);
        }

        self.writer.journal_usage(&mut self.copy.ledger, header)?;
        let has_new_debt = self.copy.ledger.debt > old_debt;
        if has_new_debt {
            self.check_totals(self.get_held() - hold.map_or(0, Hold::amount))?;
        }
        Ok(Settlement {
            placement,
            has_new_debt,
            is_time_too_old,
        })
    }

    /// Lowers the usage at `placement` by `amount`, newest part first.
    pub fn refund(
        &mut self,
        placement: &Placement,
        amount: Amount,
        header: EntryHeader,
    ) -> Result<()> {
        let mut remaining = amount;
        let mut removals = placement.amounts.clone();
        for removal in removals.iter_mut().rev() {
            removal.amount = take_amount(&mut remaining, removal.amount);
        }
        removals.retain(|removal| removal.amount > Amount::ZERO);
        let first_number = match removals.first() {
            Some(oldest) if remaining == Amount::ZERO => oldest.interval,
            None if remaining == Amount::ZERO => return Ok(()),
            _ => 0,
        };

        let (ledger, timeline) = (&mut self.copy.ledger, &mut self.copy.timeline);
        timeline.prune();
        let oldest_start = timeline.get_oldest_start();
        let is_after_start = |allocation: &Allocation| allocation.period > oldest_start;
        if placement.amounts.is_empty() && placement.allocations.iter().any(is_after_start) {
            // The history has the period, but not this usage in it.
            timeline.restart(ledger.grants.time());
        }
        let mut is_origin_changed = false;
        replay(ledger, timeline, first_number, |interval| {
            if interval.is_oldest {
                let newer = removals
                    .iter()
                    .filter(|removal| removal.interval >= interval.number);
                let newer: i128 = newer.map(|removal| removal.amount.to_i128()).sum();
                is_origin_changed = newer < amount.to_i128();
                if is_origin_changed {
                    interval.ledger.reverse_allocations(
                        interval.start,
                        &placement.allocations,
                        newer,
                        amount,
                    );
                }
            }
            if let Some(removal) = removals
                .iter()
                .find(|removal| removal.interval == interval.number)
            {
                interval.remove_usage(placement.scope, removal.amount);
            }
            let mut numbers = removals.iter().map(|removal| removal.interval);
            interval.next_edit = numbers
                .find(|number| *number > interval.number)
                .unwrap_or(IntervalNumber::MAX);
        });
        if is_origin_changed {
            timeline.mark_origin_changed();
        }
        self.writer.journal_usage(&mut self.copy.ledger, header)?;
        self.check_totals(self.get_held()).map(drop)
    }

    #[inline]
    fn add_current_usage(&mut self, amount: Amount, placement: &mut Placement) {
        let (scope, allocations) = (placement.scope, &mut placement.allocations);
        self.copy
            .ledger
            .apply_usage(scope, amount.to_i128(), allocations);
        self.copy.timeline.add_usage(scope, allocations);
        placement.amounts.push(IntervalAmount {
            interval: self.get_interval(),
            amount,
        });
    }

    /// Returns whether `time` turned out to precede the history.
    #[inline(never)]
    fn add_past_usage(
        &mut self,
        cost: Amount,
        hold: Option<&Hold>,
        mut time: Option<UnixSeconds>,
        placement: &mut Placement,
    ) -> bool {
        let (ledger, timeline) = (&mut self.copy.ledger, &mut self.copy.timeline);
        let retained = hold.map_or(&[][..], |hold| &hold.retained);
        let mut increments = hold.map_or(&[][..], |hold| &hold.increments);
        let mut excess = cost.capped_at(cost.to_i128() - hold.map_or(0, Hold::amount));
        let mut held = cost.saturating_sub(excess);
        let late_segment = time.map(|time| {
            let segment = timeline.iter_headers().rfind(|header| header.start <= time);
            segment.map_or(0, |header| header.number)
        });
        let first_number = (increments.first().map(|oldest| oldest.interval).into_iter())
            .chain(late_segment)
            .chain(retained.first().map(|_| 0))
            .fold(IntervalNumber::MAX, IntervalNumber::min);

        let mut is_too_old = false;
        replay(ledger, timeline, first_number, |interval| {
            if interval.is_oldest {
                is_too_old = time.take_if(|time| *time <= interval.start).is_some();
                let allocations = &mut placement.allocations;
                interval
                    .ledger
                    .use_retained(retained, &mut held, allocations);
            }
            let mut amount = 0;
            while let Some((increment, later)) = increments.split_first()
                && (increment.interval <= interval.number || interval.is_current())
            {
                amount += take_amount(&mut held, increment.amount).to_i128();
                increments = later;
            }
            if interval.is_current() {
                amount += std::mem::take(&mut held).to_i128();
            }
            if interval.is_current() || time.is_some_and(|time| time < interval.end) {
                amount += std::mem::take(&mut excess).to_i128();
            }
            if amount > 0 {
                let amount = cost.capped_at(amount);
                interval.add_usage(placement.scope, amount, &mut placement.allocations);
                placement.amounts.push(IntervalAmount {
                    interval: interval.number,
                    amount,
                });
            }
            if time.is_none() || excess == Amount::ZERO {
                interval.next_edit = increments
                    .first()
                    .map_or(IntervalNumber::MAX, |next| next.interval);
            }
        });
        if !retained.is_empty() {
            timeline.mark_origin_changed();
        }
        is_too_old
    }

    /// Returns whether `time` is known, without a replay, not to follow the history's first second.
    fn is_too_old(&self, time: UnixSeconds) -> bool {
        let (history, timeline) = (&self.copy.account.history, &self.copy.timeline);
        !history.has_begun()
            || time <= history.floor()
            || time <= timeline.get_window_start()
            || time <= timeline.get_oldest_start()
    }
}

impl Ledger<'_> {
    /// Bills up to `amount` to the credit that a hold of format 2 retains, and lowers `amount`.
    fn use_retained(
        &mut self,
        retained: &[Allocation],
        amount: &mut Amount,
        used: &mut Allocations,
    ) {
        for &allocation in retained {
            let part = allocation.amount.min(*amount);
            if part > Amount::ZERO
                && self.add_usage(allocation.serial, allocation.period, part.to_i128())
            {
                *amount = amount.saturating_sub(part);
                used.push(Allocation {
                    amount: part,
                    ..allocation
                });
            }
        }
    }

    /// Refunds usage that precedes the history. Of the last `amount` of `allocations`, the last
    /// `skipped` are in the history, and the rest goes back to the grants that were charged.
    fn reverse_allocations(
        &mut self,
        time: UnixSeconds,
        allocations: &[Allocation],
        mut skipped: i128,
        amount: Amount,
    ) {
        let mut remaining = amount;
        for allocation in allocations.iter().rev() {
            let part = take_amount(&mut remaining, allocation.amount).to_i128();
            let in_history = part.min(skipped);
            skipped -= in_history;
            if part > in_history {
                self.reverse_allocation(time, allocation, part - in_history);
            }
        }
        self.rebalance();
    }

    /// What exceeds the grant's `used` has moved since, so it cancels debt and then other usage.
    fn reverse_allocation(&mut self, time: UnixSeconds, allocation: &Allocation, amount: i128) {
        let Allocation { serial, period, .. } = *allocation;
        // A merge can give a grant another schedule, and then moves its usage to the current period.
        let working = self.grants.get_mut(serial);
        let period = (working.as_deref())
            .filter(|working| !working.grant.has_period_at(period))
            .map_or(period, |working| working.state.period.start);
        let state = working.map(|working| working.state);
        let returned = match state {
            // No transfer takes `used` below 0, so nothing has moved from such a grant.
            Some(state) if state.period.start != period || state.used < 0 => amount,
            Some(state) => amount.min(state.used.into()),
            None => 0,
        };
        self.add_usage(serial, period, -returned);
        let canceled_debt = self.debt.min(amount - returned);
        self.debt -= canceled_debt;
        let mut remainder = amount - returned - canceled_debt;
        if remainder > 0 {
            remainder = self.cancel_latest_usage(time, remainder, |_| false);
        }
        if remainder > 0 && (serial == DEBT_SERIAL || !self.add_usage(serial, period, -remainder)) {
            let carrier = self.choose_debt_carrier();
            self.add_usage(carrier, 0, -remainder);
        }
    }
}

/// Removes up to `limit` from `remaining`, and returns what it removed.
fn take_amount(remaining: &mut Amount, limit: Amount) -> Amount {
    let taken = limit.min(*remaining);
    *remaining = remaining.saturating_sub(taken);
    taken
}
