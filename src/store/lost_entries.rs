//! Counts and logs the journal entries that are deleted with their key.
//!
//! The server does not report why it unlinks a value. So entries count as lost only if their account
//! is unlinked on a primary and then freed, which excludes `RENAME`, `MOVE` and a resync; was not
//! serialized since the last cron tick, which excludes `MIGRATE`; and is in a slot that this node
//! still serves, which excludes atomic slot migration.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::account_queue::KeyName;
use crate::args::quote_argument;
use crate::server::{self, Keyspace, Write};
use crate::stats;

const MIN_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// An account is identified by the serial number of its journal queue handle.
struct State {
    /// The serial number and entry count of each account serialized since the last cron tick.
    serialized: BTreeSet<(u64, usize)>,
    /// The former key name of each account that is unlinked but not freed.
    unlinked: BTreeMap<u64, KeyName>,
    /// The key name and entry count of each unlinked account freed since the last cron tick.
    freed: Vec<(KeyName, usize)>,
    /// The last key name and the total entry count of the losses that are not logged yet.
    unlogged: Option<(KeyName, usize)>,
    logged_at: Option<Instant>,
}

/// Background threads also free accounts. Never call a command while holding the lock.
fn lock_state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        serialized: BTreeSet::new(),
        unlinked: BTreeMap::new(),
        freed: Vec::new(),
        unlogged: None,
        logged_at: None,
    });
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn record_serialization(serial: u64, entry_count: usize) {
    if entry_count > 0 && server::is_active_primary() {
        lock_state().serialized.insert((serial, entry_count));
    }
}

pub fn record_unlink(serial: u64, entry_count: usize, name: &[u8]) {
    let can_lose_entries = entry_count > 0 && server::is_active_primary();
    let mut state = lock_state();
    if can_lose_entries && !state.serialized.contains(&(serial, entry_count)) {
        state.unlinked.insert(serial, name.into());
    } else {
        state.unlinked.remove(&serial);
    }
}

/// Records that the account is stored under a key, as after `RENAME`.
pub fn cancel_unlink(serial: u64) {
    lock_state().unlinked.remove(&serial);
}

/// Called before the server frees accounts without unlinking them.
pub fn clear_unlinked() {
    lock_state().unlinked.clear();
}

pub fn record_free(serial: u64, entry_count: usize) {
    let mut state = lock_state();
    if let Some(name) = state.unlinked.remove(&serial) {
        state.freed.push((name, entry_count));
    }
}

/// Counts the losses since the last cron tick, and logs at most once per `MIN_LOG_INTERVAL`.
pub fn report_losses(keyspace: &mut Keyspace<Write>) {
    let mut freed = mem::take(&mut lock_state().freed);
    freed.retain(|(name, entry_count)| *entry_count > 0 && keyspace.serves_key(name));
    let mut state = lock_state();
    state.serialized.clear();
    for (name, entry_count) in freed {
        stats::ENTRIES_LOST.add(entry_count);
        let earlier_count = state.unlogged.take().map_or(0, |(_, count)| count);
        state.unlogged = Some((name, earlier_count.saturating_add(entry_count)));
    }
    if state
        .logged_at
        .is_none_or(|at| at.elapsed() >= MIN_LOG_INTERVAL)
        && let Some((name, entry_count)) = state.unlogged.take()
    {
        state.logged_at = Some(Instant::now());
        server::log_warning(&format!(
            "Unacknowledged journal entries were deleted with their keys: {entry_count}, most recently with {}",
            quote_argument(&name)
        ));
    }
}
