//! The names of the conversations that are probably unread in large inboxes.
//!
//! If their counts add up to the inbox's total, `UNREAD.LIST` needs no scan. Wrong or missing hints
//! only cause that scan, so they are neither persisted nor invalidated, and databases share them.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use quota_core::codec;

/// A smaller hash is scanned in about 0.2 ms.
pub const MIN_FIELDS: usize = 500;
const MAX_INBOXES: usize = 500;
/// The limit for a key name, and for the names of its conversations.
const MAX_BYTES: usize = 4096;

/// Length-prefixed conversation names by key name.
type Hints = HashMap<Box<[u8]>, Vec<u8>>;

static HINTS: LazyLock<Mutex<Hints>> = LazyLock::new(Mutex::default);

/// Returns length-prefixed names, which may repeat.
pub fn get(key_name: &[u8]) -> Vec<u8> {
    lock_hints().get(key_name).cloned().unwrap_or_default()
}

pub fn add(key_name: &[u8], name: &[u8]) {
    edit_names(key_name, |names| {
        // The newest names are the most likely to be unread.
        if !codec::has_capacity(names, name, MAX_BYTES) {
            names.clear();
        }
        codec::append_record(names, name);
    });
}

pub fn replace<'a>(key_name: &[u8], unread: impl Iterator<Item = &'a [u8]>) {
    edit_names(key_name, |names| {
        names.clear();
        for name in unread {
            if !codec::has_capacity(names, name, MAX_BYTES) {
                return *names = Vec::new();
            }
            codec::append_record(names, name);
        }
    });
}

fn edit_names(key_name: &[u8], edit: impl FnOnce(&mut Vec<u8>)) {
    let mut hints = lock_hints();
    if let Some(names) = hints.get_mut(key_name) {
        edit(names);
    } else if key_name.len() <= MAX_BYTES {
        if hints.len() >= MAX_INBOXES {
            hints.clear();
        }
        edit(hints.entry(key_name.into()).or_default());
    }
}

fn lock_hints() -> MutexGuard<'static, Hints> {
    HINTS.lock().unwrap_or_else(PoisonError::into_inner)
}
