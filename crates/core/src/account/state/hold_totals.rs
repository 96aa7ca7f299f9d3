//! Sums over an account's live holds, by interval and scope.

#![expect(
    clippy::arithmetic_side_effects,
    reason = "sums of 64-bit numbers fit in 128 bits"
)]

use std::collections::BTreeMap;
use std::ops::Range;

use super::credit::add_to_sum;
use crate::account::types::IntervalNumber;
use crate::account::types::hold::Hold;
use crate::account::types::scope::Scope;
use crate::time::{DAY, Millis};

#[derive(Clone, Default)]
pub struct HoldTotals {
    pub count: usize,
    /// The sum of all increments.
    pub amount: i128,
    /// The sum of the credit that holds of format 2 retain.
    pub retained: i128,
    /// The sum for one interval, which spares most accounts the allocation of `by_interval`.
    inline: (IntervalNumber, i128),
    by_interval: BTreeMap<IntervalNumber, i128>,
    /// The part of those sums that has a scope.
    by_scope: BTreeMap<(IntervalNumber, Scope), i128>,
    /// Counts, by creation time, the holds that can outlive the shortest history window.
    long_lived: BTreeMap<Millis, i128>,
}

impl HoldTotals {
    /// Adds `hold` if `sign` is 1, and subtracts it if `sign` is -1.
    #[inline]
    pub fn add_hold(&mut self, sign: i8, hold: &Hold) {
        self.count = self.count.wrapping_add_signed(sign.into());
        let sign = i128::from(sign);
        for increment in &*hold.increments {
            let (number, amount) = (increment.interval, sign * increment.amount.to_i128());
            self.amount += amount;
            if self.inline.1 == 0 && !self.by_interval.contains_key(&number) {
                self.inline.0 = number;
            }
            if self.inline.0 == number {
                self.inline.1 += amount;
            } else {
                add_to_sum(&mut self.by_interval, number, amount);
            }
            if !hold.scope.is_general() {
                add_to_sum(&mut self.by_scope, (number, hold.scope), amount);
            }
        }
        for allocation in &*hold.retained {
            self.retained += sign * allocation.amount.to_i128();
        }
        if hold.deadline.saturating_sub(hold.created) > DAY * 1000 {
            add_to_sum(&mut self.long_lived, hold.created, sign);
        }
    }

    /// Returns the sum of the increments in interval `number`.
    #[inline]
    pub fn get_amount(&self, number: IntervalNumber) -> i128 {
        match self.inline {
            (inline, amount) if inline == number && amount != 0 => amount,
            _ => self.by_interval.get(&number).copied().unwrap_or(0),
        }
    }

    pub fn get_scoped_amount(&self, number: IntervalNumber, scope: Scope) -> i128 {
        self.by_scope.get(&(number, scope)).copied().unwrap_or(0)
    }

    pub fn has_scoped_holds(&self) -> bool {
        !self.by_scope.is_empty()
    }

    pub fn sum_amounts(&self, numbers: &Range<IntervalNumber>) -> i128 {
        let inline = Some(self.inline).filter(|(number, _)| numbers.contains(number));
        let later = self.by_interval.range(numbers.start..);
        let others = later.take_while(|(number, _)| **number < numbers.end);
        others.map(|(_, amount)| amount).sum::<i128>() + inline.map_or(0, |(_, amount)| amount)
    }

    /// Iterates over the scoped sums of the intervals `numbers`. A scope may occur repeatedly.
    pub fn iter_scoped(
        &self,
        numbers: &Range<IntervalNumber>,
    ) -> impl Iterator<Item = (Scope, i128)> {
        self.by_scope
            .range((numbers.start, Scope::GENERAL)..)
            .take_while(|((number, _), _)| *number < numbers.end)
            .map(|((_, scope), amount)| (*scope, *amount))
    }

    /// Returns the oldest interval with a nonzero increment.
    pub fn find_oldest_interval(&self) -> Option<IntervalNumber> {
        let inline = (self.inline.1 != 0).then_some(self.inline.0);
        let first = self.by_interval.keys().next().copied();
        inline.into_iter().chain(first).min()
    }

    /// Returns the creation time of the oldest hold whose lifetime exceeds a day.
    pub fn find_oldest_long_lived(&self) -> Option<Millis> {
        self.long_lived.keys().next().copied()
    }
}
