//! The key names of accounts that the sync should reconcile with SQL soon.
//!
//! These are only hints, because the sync also sweeps all accounts. So they are not persisted, and
//! a hint is dropped if its set is full.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use foldhash::HashSet;
use quota_core::time::Millis;

use super::read_hints::ReadHints;
use super::renamed_accounts;
use crate::server::{self, Key};

#[derive(Clone, Copy)]
pub enum HintReason {
    /// A client opened the account, or changed its settings.
    Opened,
    /// A client loaded the account from SQL with `QUOTA.LOAD`.
    Loaded,
    /// A call was rejected for insufficient balance.
    Rejected,
    /// A client read the balance, or reserved less than it asked for with `UPTO`.
    Read,
}

/// The memory limit of one set.
const MAX_SET_BYTES: usize = 4 << 20;
/// The approximate overhead per key name.
const OVERHEAD_BYTES_PER_NAME: usize = 80;

/// By database.
static HINTS: Mutex<BTreeMap<i32, DatabaseHints>> = Mutex::new(BTreeMap::new());
static EPOCH: LazyLock<AtomicU32> =
    LazyLock::new(|| AtomicU32::new(server::generate_nonce() as u32));

#[derive(Default)]
struct DatabaseHints {
    /// Whether a sync has taken hints in this epoch.
    is_polled: bool,
    loaded: HintSet,
    rejected: HintSet,
    read: ReadHints,
}

/// A FIFO set, so that no hint starves.
#[derive(Default)]
struct HintSet {
    order: VecDeque<Arc<[u8]>>,
    members: HashSet<Arc<[u8]>>,
    bytes: usize,
}

pub fn add(key: &Key, reason: HintReason) {
    let mut hints = lock_hints();
    let hints = hints.entry(key.database()).or_default();
    match reason {
        // A sync checks all accounts when it starts. Without one, each new account's name would
        // stay in memory and could cause evictions.
        HintReason::Opened if !hints.is_polled => {}
        HintReason::Opened | HintReason::Loaded => hints.loaded.add(key.name()),
        HintReason::Rejected => hints.rejected.add(key.name()),
        HintReason::Read => hints.read.add(key.name()),
    }
}

/// Tells the sync that an account has left its key, and so was not lost.
pub fn add_removed(database: i32, name: &[u8]) {
    lock_hints().entry(database).or_default().loaded.add(name);
}

/// Removes and returns two lists of up to `count` key names, oldest first: the loaded accounts, and
/// the rejected ones followed by those that were read.
pub fn take(database: i32, count: usize, now: Millis) -> [Vec<Arc<[u8]>>; 2] {
    let mut hints = lock_hints();
    let hints = hints.entry(database).or_default();
    hints.is_polled |= count > 0;
    let mut others = hints.rejected.take(count);
    others.extend(hints.read.take(count.saturating_sub(others.len()), now));
    // The former key of a renamed account would be reported as deleted, so its hint waits.
    let mut loaded = hints.loaded.take(count);
    for name in loaded.extract_if(.., |name| renamed_accounts::has_left_key(database, name)) {
        hints.loaded.add(&name);
    }
    [loaded, others]
}

/// Returns a number that changes whenever accounts may have been rolled back.
pub fn epoch() -> u32 {
    EPOCH.load(Relaxed)
}

/// The sync then checks all accounts. A hint means that its key existed in the current epoch, so
/// all are dropped.
pub fn advance_epoch() {
    EPOCH.fetch_add(1, Relaxed);
    lock_hints().clear();
}

fn lock_hints() -> MutexGuard<'static, BTreeMap<i32, DatabaseHints>> {
    HINTS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl HintSet {
    fn add(&mut self, name: &[u8]) {
        let bytes = self.bytes.saturating_add(estimate_bytes(name));
        if bytes <= MAX_SET_BYTES && !self.members.contains(name) {
            let name = Arc::<[u8]>::from(name);
            self.members.insert(name.clone());
            self.order.push_back(name);
            self.bytes = bytes;
        }
    }

    fn take(&mut self, count: usize) -> Vec<Arc<[u8]>> {
        let names: Vec<_> = self.order.drain(..count.min(self.order.len())).collect();
        for name in &names {
            self.members.remove(name);
            self.bytes = self.bytes.saturating_sub(estimate_bytes(name));
        }
        if self.order.is_empty() {
            // Release the collections' capacity.
            *self = Self::default();
        }
        names
    }
}

pub(super) fn estimate_bytes(name: &[u8]) -> usize {
    name.len().saturating_add(OVERHEAD_BYTES_PER_NAME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hint_set_is_fifo_deduplicated_and_bounded() {
        let mut set = HintSet::default();
        let large = vec![b'x'; MAX_SET_BYTES - 2 * OVERHEAD_BYTES_PER_NAME];
        for name in [b"b", &b"a"[..], b"b", &large, b"c"] {
            set.add(name);
        }
        assert_eq!(set.take(2).concat(), b"ba");
        set.add(b"b");
        assert_eq!(set.take(9).concat(), b"cb");
        set.add(&large);
        assert_eq!(set.take(9).concat(), large);
    }
}
