//! The accounts that have left a key, until they are freed or the sync has acknowledged the rename.
//!
//! With these, the sync can tell at once whether a reopened key's former account was deleted, and is
//! to be merged, or exists under another key. Loading a dataset rebuilds the index.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use quota_core::protocol::digest_key;

/// An account is identified by the serial number of its journal queue handle.
struct Index {
    /// Each account's database, and the digests of its former keys.
    accounts: BTreeMap<u64, (i32, Vec<u32>)>,
    by_digest: BTreeSet<(u32, u64)>,
}

/// Spares every write the lock.
static IS_EMPTY: AtomicBool = AtomicBool::new(true);

/// Background threads also free accounts. Never call the server while holding the lock.
fn lock_index() -> MutexGuard<'static, Index> {
    static INDEX: Mutex<Index> = Mutex::new(Index {
        accounts: BTreeMap::new(),
        by_digest: BTreeSet::new(),
    });
    INDEX.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub fn contains(serial: u64) -> bool {
    !IS_EMPTY.load(Relaxed) && lock_index().accounts.contains_key(&serial)
}

/// Replaces the former keys of an account. Without any, it is removed.
pub fn set_former_keys(serial: u64, database: i32, digests: Vec<u32>) {
    let mut index = lock_index();
    for digest in index.accounts.remove(&serial).unwrap_or_default().1 {
        index.by_digest.remove(&(digest, serial));
    }
    if !digests.is_empty() {
        (index.by_digest).extend(digests.iter().map(|digest| (*digest, serial)));
        index.accounts.insert(serial, (database, digests));
    }
    IS_EMPTY.store(index.accounts.is_empty(), Relaxed);
}

pub fn remove(serial: u64) {
    if !IS_EMPTY.load(Relaxed) {
        set_former_keys(serial, 0, Vec::new());
    }
}

/// Returns whether an account in `database` has left the key `name`.
pub fn has_left_key(database: i32, name: &[u8]) -> bool {
    if IS_EMPTY.load(Relaxed) {
        return false;
    }
    let (digest, index) = (digest_key(name), lock_index());
    let serials = index.by_digest.range((digest, 0)..=(digest, u64::MAX));
    let mut accounts = serials.filter_map(|(_, serial)| index.accounts.get(serial));
    accounts.any(|account| account.0 == database)
}

/// Handles `SWAPDB`.
pub fn swap(first: i32, second: i32) {
    for (database, _) in lock_index().accounts.values_mut() {
        if *database == first {
            *database = second;
        } else if *database == second {
            *database = first;
        }
    }
}
