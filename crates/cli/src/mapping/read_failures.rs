//! The tables that reconciliation cannot read, and since when.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use log::{info, warn};

use super::table::Table;
use crate::sql::{self, ErrorKind};

/// A lock is routine, and is reported only once it has lasted this long.
const LOCK_GRACE_PERIOD: Duration = Duration::from_secs(30);
/// The accounts of an unreadable table are retried every few seconds. If none has been for this
/// long, none is left.
const FAILURE_TTL: Duration = Duration::from_secs(15);

/// By the table's index.
#[derive(Default)]
pub struct ReadFailures(BTreeMap<usize, ReadFailure>);

struct ReadFailure {
    first_failed_at: Instant,
    last_failed_at: Instant,
    /// `None` during the grace period.
    message: Option<String>,
}

impl ReadFailures {
    /// Logs the start and the end of a failure.
    pub fn record<T>(&mut self, index: usize, table: &Table, result: &sql::Result<T>) {
        let previous = self.0.remove(&index).filter(ReadFailure::is_current);
        let was_reported = (previous.as_ref()).is_some_and(|failure| failure.message.is_some());
        let Err(error) = result else {
            if was_reported {
                info!("{table} is readable again");
            }
            return;
        };
        let now = Instant::now();
        let first_failed_at = previous.map_or(now, |failure| failure.first_failed_at);
        let reason = match error.kind {
            ErrorKind::Lock if now - first_failed_at < LOCK_GRACE_PERIOD => None,
            ErrorKind::Lock => Some("a table is locked"),
            _ => Some(&*error.message),
        };
        let message = reason.map(|reason| {
            format!("{table} cannot be read, so its grants are not corrected: {reason}")
        });
        if let (Some(message), false) = (&message, was_reported) {
            warn!("{message}");
        }
        let failure = ReadFailure {
            first_failed_at,
            last_failed_at: now,
            message,
        };
        self.0.insert(index, failure);
    }

    pub fn get_last_failure_time(&self, index: usize) -> Option<Instant> {
        Some(self.0.get(&index)?.last_failed_at)
    }

    pub fn list_problems(&self) -> Vec<String> {
        let failures = self.0.values().filter(|failure| failure.is_current());
        failures
            .filter_map(|failure| failure.message.clone())
            .collect()
    }

    /// Whether a table is locked, but not for long enough to be a problem.
    pub fn is_waiting_for_lock(&self) -> bool {
        (self.0.values()).any(|failure| failure.is_current() && failure.message.is_none())
    }
}

impl ReadFailure {
    fn is_current(&self) -> bool {
        self.last_failed_at.elapsed() < FAILURE_TTL
    }
}
