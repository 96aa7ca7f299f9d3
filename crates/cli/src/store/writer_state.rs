//! What the writers of one process know about the database, and how large that makes a batch.

use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use std::time::Instant;

use super::transaction::{UnavailableSections, WriteMode};
use crate::mapping::{ReadFailures, Router};
use crate::redis::{Entry, Journal};

/// A batch's cost is roughly its number of plain entries.
const MIN_BATCH_COST: usize = 2000;
const MAX_BATCH_COST: usize = 50_000;
/// For optimistic transactions, unless each account needs a round trip for an `[[apply]]`.
const INITIAL_BATCH_COST: usize = 8000;

pub struct SharedWriterState {
    state: Mutex<WriterState>,
    /// A pessimistic transaction holds this exclusively. Writers can conflict with each other if an
    /// `[[apply]]` or a trigger updates one row for several accounts, which must block no account.
    pub(super) transaction_lock: RwLock<()>,
}

pub struct WriterState {
    pub read_failures: ReadFailures,
    pub(super) unavailable: UnavailableSections,
    pub(super) pessimistic_until: Instant,
    /// The maximum cost of the next batch, by [`WriteMode`].
    capacities: [usize; 2],
}

impl SharedWriterState {
    pub(super) fn new(router: &Router) -> Self {
        let mut capacities = [MIN_BATCH_COST; 2];
        if router.applies.is_empty() {
            capacities[WriteMode::Optimistic as usize] = INITIAL_BATCH_COST;
        }
        Self {
            state: Mutex::new(WriterState {
                read_failures: ReadFailures::default(),
                unavailable: UnavailableSections::new(),
                pessimistic_until: Instant::now(),
                capacities,
            }),
            transaction_lock: RwLock::default(),
        }
    }

    /// The guard must not be held during I/O.
    pub fn lock(&self) -> MutexGuard<'_, WriterState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl WriterState {
    pub(super) fn get_capacity(&self, mode: WriteMode) -> usize {
        self.capacities[mode as usize]
    }

    /// Scales the next batch, after one of `cost` has taken `time_share` of its target time. A
    /// small, fast batch says nothing about the limit.
    pub(super) fn adjust_capacity(&mut self, mode: WriteMode, cost: usize, time_share: f64) {
        let capacity = &mut self.capacities[mode as usize];
        let scaled = (cost as f64 * time_share.recip().min(1.5)) as usize;
        if time_share > 1.0 || scaled > *capacity {
            *capacity = scaled.clamp(MIN_BATCH_COST, MAX_BATCH_COST);
        }
    }
}

pub(super) fn estimate_cost(router: &Router, journal: &Journal) -> usize {
    let applies = router.applies.iter();
    let statement_count = applies
        .filter(|apply| apply.matches(&journal.account.name))
        .count();
    let byte_count: usize = journal.entries.iter().map(Entry::estimate_size).sum();
    4 + 50 * statement_count + journal.read_count + byte_count / 200
}

/// Returns how many of `costs` go into the first transaction, which is at least one of any. The
/// transactions get similar sizes, because a small remainder would still cost every round trip.
pub(super) fn count_fitting(costs: &[usize], capacity: usize) -> usize {
    let total: usize = costs.iter().sum();
    let even_share = total.div_ceil(total.div_ceil(capacity).max(1));
    let mut sum = 0;
    let fits = |cost: &&usize| {
        let previous_sum = sum;
        sum += **cost;
        previous_sum == 0 || previous_sum < even_share && sum <= capacity
    };
    costs.iter().take_while(fits).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transactions_get_similar_sizes_within_capacity() {
        assert_eq!(count_fitting(&[], 50), 0);
        assert_eq!(count_fitting(&[5; 10], 50), 10);
        assert_eq!(count_fitting(&[5; 11], 50), 6);
        assert_eq!(count_fitting(&[5, 90, 5], 50), 1);
        assert_eq!(count_fitting(&[90, 5], 50), 1);
    }
}
