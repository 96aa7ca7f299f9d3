//! The blocked accounts of one primary, and when each is retried.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::error::Scope;
use crate::redis::Keys;

const INITIAL_BACKOFF: Duration = Duration::from_millis(250);
const MAX_TRANSIENT_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A drain gives up on a transient cause after this long, and on any other after these attempts.
const DRAIN_TRANSIENT_TIMEOUT: Duration = Duration::from_secs(30);
const DRAIN_MAX_ATTEMPTS: u32 = 4;
/// How often an account that stays blocked is logged again.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct BlockedAccount {
    /// Of its last error. With [`Scope::Batch`] it fails any batch it is in, so it is retried alone.
    pub scope: Scope,
    /// Consecutive failures.
    pub failure_count: u32,
    pub retry_at: Instant,
    blocked_at: Instant,
    logged_at: Option<Instant>,
    oldest_entry_ms: Option<i64>,
}

impl BlockedAccount {
    /// Whether the log and the metrics include it. A brief row lock is routine.
    pub fn is_reported(&self) -> bool {
        self.scope != Scope::LockedAccount || self.failure_count >= 3
    }

    /// Whether `--drain` stops waiting for it.
    pub fn has_exhausted_retries(&self) -> bool {
        if is_transient(self.scope) {
            self.blocked_at.elapsed() >= DRAIN_TRANSIENT_TIMEOUT
        } else {
            self.failure_count >= DRAIN_MAX_ATTEMPTS
        }
    }
}

/// Whether the cause lies outside the account, and may end without an operator.
fn is_transient(scope: Scope) -> bool {
    matches!(scope, Scope::LockedAccount | Scope::Table(_))
}

/// By the account's key.
#[derive(Default)]
pub struct RetryQueue(HashMap<Vec<u8>, BlockedAccount>);

impl RetryQueue {
    pub fn get(&self, key: &[u8]) -> Option<BlockedAccount> {
        self.0.get(key).copied()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &BlockedAccount> {
        self.0.values()
    }

    /// Returns up to `limit` accounts whose retry is due at `now`, the most overdue first.
    pub fn list_due(&self, now: Instant, limit: usize) -> Keys {
        let mut due: Vec<_> = self
            .0
            .iter()
            .filter(|(_, blocked)| blocked.retry_at <= now)
            .collect();
        due.sort_unstable_by_key(|(_, blocked)| blocked.retry_at);
        due.into_iter()
            .take(limit)
            .map(|(key, _)| key.clone())
            .collect()
    }

    pub fn find_oldest_entry_ms(&self) -> Option<i64> {
        self.iter()
            .filter_map(|blocked| blocked.oldest_entry_ms)
            .min()
    }

    /// Doubles the account's backoff, and returns whether this failure should be logged.
    pub fn record_failure(
        &mut self,
        key: &[u8],
        scope: Scope,
        oldest_entry_ms: Option<i64>,
    ) -> bool {
        let now = Instant::now();
        let previous = self.get(key);
        let failure_count = previous.map_or(0, |previous| previous.failure_count);
        let backoff = INITIAL_BACKOFF.saturating_mul(2u32.saturating_pow(failure_count));
        let max_backoff = if is_transient(scope) {
            MAX_TRANSIENT_BACKOFF
        } else {
            MAX_BACKOFF
        };
        let mut blocked = BlockedAccount {
            scope,
            failure_count: failure_count.saturating_add(1),
            retry_at: now + backoff.min(max_backoff),
            blocked_at: previous.map_or(now, |previous| previous.blocked_at),
            logged_at: previous
                .filter(|previous| previous.scope == scope)
                .and_then(|previous| previous.logged_at),
            oldest_entry_ms,
        };
        let is_log_due = blocked
            .logged_at
            .is_none_or(|logged_at| now - logged_at >= REMINDER_INTERVAL);
        let should_log = blocked.is_reported() && is_log_due;
        if should_log {
            blocked.logged_at = Some(now);
        }
        self.0.insert(key.into(), blocked);
        should_log
    }

    pub fn remove(&mut self, key: &[u8]) -> Option<BlockedAccount> {
        self.0.remove(key)
    }

    pub fn retain(&mut self, keep: impl Fn(&Vec<u8>) -> bool) {
        self.0.retain(|key, _| keep(key));
    }
}
