//! The records of an account's history. Field order is part of the stored format.
//!
//! A *boundary* is an instant at which a grant is created, changes its terms, starts, renews or
//! expires, and an *interval* is the time between two boundaries. The order of usage within an
//! interval does not affect the result, so the history stores only sums.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::grant::{GrantState, Terms};
use crate::account::types::IntervalNumber;
use crate::account::types::scope::Scope;
use crate::protocol::MAX_HISTORY_BOUNDARIES;
use crate::time::UnixSeconds;
use crate::{Amount, codec};

/// Up to this number of sums are inserted or removed one by one, which takes quadratic time.
const MAX_SHORT_SUMS: usize = 8;

/// One interval with its usage, and the boundaries that lead to the next segment. The intervals
/// between those boundaries have no usage, so an inactive account stores nothing for them.
///
/// A segment is an undo record: it restores the state at its start from the state at its end.
#[derive(Serialize, Deserialize)]
pub struct Segment {
    pub header: SegmentHeader,
    pub usage: Usage,
    /// The debt before the first boundary.
    pub debt: Amount,
    /// The state before the first boundary of each grant that the boundaries changed, by serial.
    pub previous_states: SmallVec<(u32, GrantState), 2>,
    /// The previous terms of each upserted grant, by serial. It is empty for boundaries that time
    /// alone caused.
    pub previous_terms: Vec<(u32, Terms)>,
    /// `(serial, period start, used)` for the periods that ended with usage.
    pub closed_periods: SmallVec<(u32, UnixSeconds, i64), 1>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SegmentHeader {
    /// The number of the first interval.
    pub number: IntervalNumber,
    pub boundary_count: u8,
    pub start: UnixSeconds,
    /// The time of the last boundary.
    pub end: UnixSeconds,
}

/// The usage of one interval.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Usage {
    /// What each grant paid, by serial. New debt is listed under `DEBT_SERIAL`.
    pub by_grant: Sums<u32>,
    /// The part of the usage that had a scope.
    pub by_scope: Sums<Scope>,
}

/// Nonzero sums, sorted by key. `used` is an `i64`, so what one interval adds to it fits in a `u64`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sums<K>(SmallVec<(K, u64), 1>);

impl Segment {
    pub fn is_valid(record: &[u8]) -> bool {
        codec::decode_exact::<Self>(record).is_some_and(|segment| {
            (1..=MAX_HISTORY_BOUNDARIES).contains(&segment.header.boundary_count.into())
        })
    }
}

impl SegmentHeader {
    /// Decodes the header of a valid segment.
    pub fn decode(mut record: &[u8]) -> Self {
        codec::decode_next(&mut record).unwrap_or_default()
    }

    /// Decodes only `number`.
    #[inline]
    pub fn decode_number(mut record: &[u8]) -> IntervalNumber {
        codec::decode_next(&mut record).unwrap_or_default()
    }

    /// Returns the number of the interval that follows the segment.
    pub fn next_number(self) -> IntervalNumber {
        self.number.saturating_add(self.boundary_count.into())
    }
}

impl Usage {
    pub fn is_empty(&self) -> bool {
        self.by_grant.0.is_empty() && self.by_scope.0.is_empty()
    }
}

impl<K: Copy + Ord> Sums<K> {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (K, u64)> + ExactSizeIterator {
        self.0.iter().copied()
    }

    pub fn get(&self, key: K) -> u64 {
        let index = self.0.binary_search_by_key(&key, |(key, _)| *key);
        let entry = index.ok().and_then(|index| self.0.get(index));
        entry.map_or(0, |(_, sum)| *sum)
    }

    pub fn total(&self) -> i128 {
        self.iter().map(|(_, sum)| i128::from(sum)).sum()
    }

    /// Adds `amount` modulo 2^64, so that its two's complement subtracts it.
    #[inline]
    pub fn add(&mut self, key: K, amount: u64) {
        match self.0.binary_search_by_key(&key, |(key, _)| *key) {
            Err(index) if amount != 0 => self.0.insert(index, (key, amount)),
            Err(_) => {}
            Ok(index) => {
                if let Some((_, sum)) = self.0.get_mut(index) {
                    *sum = sum.wrapping_add(amount);
                    if *sum == 0 {
                        self.0.remove(index);
                    }
                }
            }
        }
    }

    /// Removes the sum for `key` if it equals `amount` and there are few. Returns whether it did.
    #[inline]
    pub fn remove_if_equal(&mut self, key: K, amount: u64) -> bool {
        self.0.len() <= MAX_SHORT_SUMS
            && (self.0.iter().position(|sum| *sum == (key, amount)))
                .map(|index| self.0.remove(index))
                .is_some()
    }

    #[inline]
    pub fn extend(&mut self, amounts: impl ExactSizeIterator<Item = (K, u64)>) {
        if amounts.len() <= MAX_SHORT_SUMS {
            amounts.for_each(|(key, amount)| self.add(key, amount));
        } else {
            *self = self.iter().chain(amounts).collect();
        }
    }

    /// Iterates over what must be added to `old` to get these sums.
    pub fn subtract(&self, old: &Self) -> impl Iterator<Item = (K, u64)> {
        let changed = self
            .iter()
            .map(|(key, sum)| (key, sum.wrapping_sub(old.get(key))));
        // In descending order, each removal is cheap for the sums that receive it.
        let removed = old.iter().rev().filter(|(key, _)| self.get(*key) == 0);
        changed
            .chain(removed.map(|(key, sum)| (key, sum.wrapping_neg())))
            .filter(|(_, difference)| *difference != 0)
    }
}

impl<K: Copy + Ord> FromIterator<(K, u64)> for Sums<K> {
    /// Adds up the amounts of equal keys.
    fn from_iter<I: IntoIterator<Item = (K, u64)>>(amounts: I) -> Self {
        let mut sums: SmallVec<_, 1> = amounts.into_iter().collect();
        sums.sort_unstable();
        sums.dedup_by(|(key, amount), (previous_key, sum)| {
            let is_same = key == previous_key;
            if is_same {
                *sum = sum.wrapping_add(*amount);
            }
            is_same
        });
        sums.retain(|(_, sum)| *sum != 0);
        Self(sums)
    }
}
