//! Two queues of key names: accounts with scheduled maintenance, and accounts with journal entries.
//!
//! An account owns one [`QueueHandle`] per queue and cancels it when freed, so entries do not leak.
//! A queue can lose an entry's name at any time, because the server reports neither a renamed key's
//! new name nor why a lookup failed. Such an entry is *unlisted*. Each queue counts its unlisted
//! entries, and maintenance scans the keyspace until that count is 0.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, thread};

use quota_core::time::UnixSeconds;

use crate::server::KeyContext;

/// Accounts with scheduled maintenance, ordered by due time in Unix seconds.
pub static MAINTENANCE_QUEUE: AccountQueue = AccountQueue::new();
/// Accounts with unacknowledged journal entries. Every due time is 0.
pub static PENDING_JOURNAL_QUEUE: AccountQueue = AccountQueue::new();

/// The number of unlisted accounts in the queue that has the most.
pub fn max_unlisted_count() -> isize {
    MAINTENANCE_QUEUE
        .unlisted_count
        .load(Relaxed)
        .max(PENDING_JOURNAL_QUEUE.unlisted_count.load(Relaxed))
}

/// Handles `SWAPDB`.
pub fn swap(database_a: i32, database_b: i32) {
    MAINTENANCE_QUEUE.swap(database_a, database_b);
    PENDING_JOURNAL_QUEUE.swap(database_a, database_b);
}

/// Handles a flush of `database`, or of all databases if it is `None`.
pub fn flush(database: Option<i32>) {
    MAINTENANCE_QUEUE.flush(database);
    PENDING_JOURNAL_QUEUE.flush(database);
}

/// An account's membership in one queue.
pub struct QueueHandle {
    serial: u64,
    /// In Unix seconds, or `NONE` if the account is not queued.
    due: Cell<u32>,
    /// The index of the partition that received the name, or `NONE` if it is known to be in none.
    partition: Cell<u32>,
}

const NONE: u32 = u32::MAX;

/// The sort key of a queue: due time, then serial number.
pub type Position = (u32, u64);
pub type KeyName = Box<[u8]>;

impl QueueHandle {
    pub fn new() -> Self {
        // An odd increment yields every `u64` once, in scattered order. With sequential numbers,
        // new accounts would all sort after the round-robin cursor and could starve older ones.
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            serial: NEXT.fetch_add(0x9E37_79B9_7F4A_7C15, Relaxed),
            due: Cell::new(NONE),
            partition: Cell::new(NONE),
        }
    }

    /// Returns whether the name was inserted with a due time of at most `deadline`.
    #[inline]
    pub fn is_listed_by(&self, deadline: UnixSeconds) -> bool {
        self.partition.get() != NONE && UnixSeconds::from(self.due.get()) <= deadline
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn is_at(&self, position: Position) -> bool {
        self.position() == position
    }

    fn position(&self) -> Position {
        (self.due.get(), self.serial)
    }
}

pub struct AccountQueue {
    partitions: Mutex<Partitions>,
    /// The number of queued accounts whose key name is unknown.
    unlisted_count: AtomicIsize,
}

/// One partition per database. A handle refers to its partition by index, which is stable across
/// `SWAPDB`.
struct Partitions {
    all: Vec<Partition>,
    index_by_database: BTreeMap<i32, u32>,
}

#[derive(Default)]
struct Partition {
    database: i32,
    names: BTreeMap<Position, KeyName>,
    cursor: Position,
}

impl AccountQueue {
    const fn new() -> Self {
        let partitions = Partitions {
            all: Vec::new(),
            index_by_database: BTreeMap::new(),
        };
        Self {
            partitions: Mutex::new(partitions),
            unlisted_count: AtomicIsize::new(0),
        }
    }

    pub fn has_unlisted(&self) -> bool {
        self.unlisted_count.load(Relaxed) > 0
    }

    /// Queues the account for `due`, replacing any previous entry. `NEVER` only cancels that entry.
    pub fn insert(&self, handle: &QueueHandle, due: UnixSeconds, key_context: KeyContext) {
        self.cancel(handle);
        let due = u32::try_from(due.max(0)).unwrap_or(NONE);
        if due == NONE {
            return;
        }
        let mut partitions = self.lock();
        handle.due.set(due);
        handle
            .partition
            .set(partitions.get_or_create_index(key_context.database));
        if let Some(partition) = partitions.get(handle.partition.get()) {
            partition
                .names
                .insert(handle.position(), key_context.name.into());
        }
    }

    /// Removes the account from the queue.
    pub fn cancel(&self, handle: &QueueHandle) {
        if handle.due.get() != NONE {
            if !self.remove_name(handle) {
                self.unlisted_count.fetch_sub(1, Relaxed);
            }
            handle.due.set(NONE);
        }
    }

    /// Marks the account as unlisted: it is still queued, but its key name is unknown.
    pub fn mark_unlisted(&self, handle: &QueueHandle) {
        if self.remove_name(handle) {
            self.unlisted_count.fetch_add(1, Relaxed);
        }
    }

    /// Reinserts the entry if its name or database differs from `key`. Otherwise writes no memory.
    pub fn repair(&self, handle: &QueueHandle, key_context: KeyContext) {
        let is_valid = |partition: &mut Partition| {
            let name = partition.names.get(&handle.position());
            partition.database == key_context.database
                && name.is_some_and(|name| **name == *key_context.name)
        };
        if handle.due.get() != NONE
            && !self
                .lock()
                .get(handle.partition.get())
                .is_some_and(is_valid)
        {
            self.insert(handle, handle.due.get().into(), key_context);
        }
    }

    /// Moves the key name to a new allocation, for defragmentation.
    pub fn reallocate(&self, handle: &QueueHandle) {
        let mut partitions = self.lock();
        let partition = partitions.get(handle.partition.get());
        if let Some(name) =
            partition.and_then(|partition| partition.names.get_mut(&handle.position()))
        {
            *name = KeyName::from(&**name);
        }
    }

    /// Removes the earliest entry if it is due, and returns its database and key name. The account
    /// counts as unlisted until it is reinserted or cancelled.
    pub fn take_due(&self, now: UnixSeconds) -> Option<(i32, KeyName)> {
        let mut partitions = self.lock();
        let heads = partitions
            .all
            .iter_mut()
            .filter_map(|partition| Some((partition.database, partition.names.first_entry()?)));
        let (database, first) = heads.min_by_key(|(_, first)| *first.key())?;
        let (due, _) = *first.key();
        if UnixSeconds::from(due) > now {
            return None;
        }
        self.unlisted_count.fetch_add(1, Relaxed);
        Some((database, first.remove()))
    }

    /// Returns up to `count` key names in `database`, continuing after the previous call's last. An
    /// entry that fails `is_valid` is removed and counts as unlisted.
    pub fn list_round_robin(
        &self,
        database: i32,
        count: usize,
        mut is_valid: impl FnMut(Position, &[u8]) -> bool,
    ) -> Vec<KeyName> {
        let index = self.lock().get_or_create_index(database);
        let mut names = Vec::new();
        let mut first_returned = None;
        while names.len() < count {
            let next = self
                .lock()
                .get(index)
                .and_then(Partition::next_after_cursor);
            let Some((position, name)) = next.filter(|(at, _)| Some(*at) != first_returned) else {
                break;
            };
            let is_valid = is_valid(position, &name);
            let mut partitions = self.lock();
            let Some(partition) = partitions.get(index) else {
                break;
            };
            partition.cursor = position;
            if is_valid {
                first_returned.get_or_insert(position);
                names.push(name);
            } else if partition.names.remove(&position).is_some() {
                self.unlisted_count.fetch_add(1, Relaxed);
            }
        }
        names
    }

    fn swap(&self, database_a: i32, database_b: i32) {
        let mut partitions = self.lock();
        let moves = [
            (partitions.get_or_create_index(database_a), database_b),
            (partitions.get_or_create_index(database_b), database_a),
        ];
        for (index, database) in moves {
            partitions.index_by_database.insert(database, index);
            if let Some(partition) = partitions.get(index) {
                partition.database = database;
            }
        }
    }

    /// Drops the names immediately, because the server may free their accounts asynchronously.
    fn flush(&self, database: Option<i32>) {
        const MIN_NAMES_FOR_ASYNC_FREE: usize = 1000;
        let mut partitions = self.lock();
        let is_flushed = |partition: &&mut Partition| {
            database.is_none_or(|flushed| flushed == partition.database)
        };
        let flushed = partitions.all.iter_mut().filter(is_flushed);
        let names: Vec<_> = flushed
            .map(|partition| mem::take(&mut partition.names))
            .collect();
        let count: usize = names.iter().map(BTreeMap::len).sum();
        self.unlisted_count.fetch_add(count.cast_signed(), Relaxed);
        if count >= MIN_NAMES_FOR_ASYNC_FREE {
            // If spawning fails, the closure and the names are dropped on this thread.
            drop(thread::Builder::new().spawn(move || drop(names)));
        }
    }

    /// Returns whether the name was present.
    fn remove_name(&self, handle: &QueueHandle) -> bool {
        let mut partitions = self.lock();
        let partition = partitions.get(handle.partition.replace(NONE));
        partition.is_some_and(|partition| partition.names.remove(&handle.position()).is_some())
    }

    /// Background threads also free accounts, hence the mutex. Never call the server while holding
    /// it.
    fn lock(&self) -> MutexGuard<'_, Partitions> {
        self.partitions
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl Partitions {
    fn get(&mut self, index: u32) -> Option<&mut Partition> {
        self.all.get_mut(index as usize)
    }

    /// Returns the index of the partition for `database`, and creates it on first use.
    fn get_or_create_index(&mut self, database: i32) -> u32 {
        *self.index_by_database.entry(database).or_insert_with(|| {
            let index = self.all.len() as u32;
            self.all.push(Partition {
                database,
                ..Partition::default()
            });
            index
        })
    }
}

impl Partition {
    fn next_after_cursor(&mut self) -> Option<(Position, KeyName)> {
        let later = self.names.range((Excluded(self.cursor), Unbounded));
        let (position, name) = later.chain(&self.names).next()?;
        Some((*position, name.clone()))
    }
}
