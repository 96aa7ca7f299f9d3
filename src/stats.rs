//! The event counters of `INFO quota`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use quota_core::{Error, Outcome, RejectionReason, Result};

/// Incremented only by commands and cron ticks, which never run concurrently, so `add` need not be atomic.
pub struct Counter(AtomicUsize);

impl Counter {
    const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    pub fn add(&self, n: usize) {
        self.0.store(self.get().wrapping_add(n), Relaxed);
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

pub static APPLIED: Counter = Counter::new();
pub static REJECTED_MISSING: Counter = Counter::new();
pub static REJECTED_INSUFFICIENT_BALANCE: Counter = Counter::new();
pub static REJECTED_CAP_EXCEEDED: Counter = Counter::new();
pub static REJECTED_UNKNOWN_ID: Counter = Counter::new();
pub static REPLAYS: Counter = Counter::new();
pub static CONFLICTS: Counter = Counter::new();
pub static HOLDS_TIMED_OUT: Counter = Counter::new();
pub static ENTRIES_LOST: Counter = Counter::new();
pub static SETTLED_INTO_DEBT: Counter = Counter::new();
pub static SETTLED_TOO_LATE: Counter = Counter::new();
pub static SETTLED_WITHOUT_HOLD: Counter = Counter::new();

/// Increments the counter for a call's `result`. Errors other than conflicts are not counted.
#[inline]
pub fn record_outcome(result: &Result<Outcome>) {
    let counter = match result {
        Ok(Outcome::Done) => &APPLIED,
        Ok(Outcome::Repeated) => &REPLAYS,
        Ok(Outcome::Rejected { reason, .. }) => match reason {
            RejectionReason::Missing => &REJECTED_MISSING,
            RejectionReason::InsufficientBalance(_) => &REJECTED_INSUFFICIENT_BALANCE,
            RejectionReason::CapExceeded(_) => &REJECTED_CAP_EXCEEDED,
            RejectionReason::UnknownId => &REJECTED_UNKNOWN_ID,
        },
        Err(Error::Conflict(_)) => &CONFLICTS,
        Err(_) => return,
    };
    counter.add(1);
}
