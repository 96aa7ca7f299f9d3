//! The entries that the sync has not acknowledged, and the metadata that many accounts lack.

use std::cell::OnceCell;

use super::journal_extras::{FormerKey, JournalExtras, UsageSums};
use crate::account::types::entry::{Cursor, Entry};
use crate::codec;
use crate::protocol::MAX_FENCING_TOKEN_BYTES;
use crate::queue::Queue;

/// Bounds the work of one call of `sum_unread_usage`.
const MAX_SUMMED_PER_CALL: usize = 30_000;

#[derive(Clone, Default)]
pub struct Journal {
    queue: Queue,
    next_number: u64,
    /// Distinguishes this account from earlier ones with the same key. 0 for a journal from format
    /// 1.
    pub incarnation: u64,
    fencing_token: TokenBuffer,
    fencing_token_len: u8,
    /// Whether the account exists only until its entries are acknowledged.
    pub is_closed: bool,
    /// The number of oldest entries up to and including the last of the kind `close`.
    pub closed_entry_count: u32,
    /// It is here because one more word in `Account` would raise every account's size class. An
    /// account with alerts therefore has this struct even without `JOURNAL`.
    extras: OnceCell<Box<JournalExtras>>,
}

const _: () = assert!(size_of::<Journal>() <= 96, "exceeds its size class");

/// An array of this length does not implement `Default`.
#[derive(Clone)]
struct TokenBuffer([u8; MAX_FENCING_TOKEN_BYTES]);

impl Default for TokenBuffer {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Journal {
    /// Returns whether the journal is equivalent to a missing one.
    pub fn is_default(&self) -> bool {
        self.len() == 0
            && self.extras().is_none_or(JournalExtras::is_default)
            && !self.is_closed
            && self.incarnation == 0
            && self.fencing_token_len == 0
    }

    /// Returns a journal without records that numbers the next entry as this one would.
    pub fn clone_numbering(&self) -> Self {
        Self {
            queue: self.queue.clone_len(),
            next_number: self.next_number,
            ..Self::default()
        }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn next_number(&self) -> u64 {
        if self.len() == 0 { 0 } else { self.next_number }
    }

    /// Opaque bytes that only the sync interprets.
    pub fn fencing_token(&self) -> &[u8] {
        self.fencing_token
            .0
            .get(..self.fencing_token_len.into())
            .unwrap_or_default()
    }

    pub fn set_fencing_token(&mut self, fencing_token: &[u8]) {
        if let Some(destination) = self.fencing_token.0.get_mut(..fencing_token.len()) {
            destination.copy_from_slice(fencing_token);
            self.fencing_token_len = fencing_token.len() as u8;
        }
    }

    pub fn records(&self) -> impl Iterator<Item = &[u8]> {
        self.queue.iter()
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.records().filter_map(Entry::read)
    }

    /// Returns the number of entries up to and including `cursor`, or `None` if it is not in the
    /// journal.
    pub fn count_up_to(&self, cursor: Cursor) -> Option<usize> {
        let newer = usize::try_from(
            self.next_number
                .checked_sub(cursor.number)?
                .checked_sub(1)?,
        )
        .ok()?;
        let count = self.len().checked_sub(newer)?;
        let mut record = self.records().nth(count.checked_sub(1)?)?;
        (codec::decode_next(&mut record) == Some(cursor)).then_some(count)
    }

    #[inline]
    pub fn push(&mut self, entry: &[u8]) {
        let number: u64 = codec::decode_next(&mut &*entry).unwrap_or_default();
        self.queue.push(entry);
        self.next_number = number.wrapping_add(1);
    }

    #[inline]
    pub fn extras(&self) -> Option<&JournalExtras> {
        self.extras.get().map(Box::as_ref)
    }

    /// Frees the extras if `edit` leaves none.
    pub fn edit_extras(&mut self, edit: impl FnOnce(&mut JournalExtras)) {
        let mut extras = self.extras.take().unwrap_or_default();
        edit(&mut extras);
        if !extras.is_default() || extras.usage_sums.get_mut().entry_count > 0 {
            self.extras = extras.into();
        }
    }

    pub fn former_keys(&self) -> &[FormerKey] {
        self.extras().map_or(&[], |extras| &extras.former_keys)
    }

    /// Assigns `key` to up to `entry_count` of the oldest entries that have no former key.
    pub fn push_former_key(&mut self, key: &[u8], entry_count: usize) {
        let assigned = self.former_keys().iter().map(|former| former.entry_count);
        let entry_count = entry_count.min(self.len().saturating_sub(assigned.sum()));
        if entry_count > 0 {
            let key = key.into();
            self.edit_extras(|extras| extras.former_keys.push(FormerKey { key, entry_count }));
        }
    }

    /// Sums the entries after the oldest `read_count`. Returns `None` if that needs another call.
    pub fn sum_unread_usage(&self, read_count: usize) -> Option<UsageSums> {
        if read_count >= self.len() {
            return Some(UsageSums::default());
        }
        let extras = self.extras.get_or_init(Box::default);
        let mut sums = extras.usage_sums.try_borrow_mut().ok()?;
        let unsummed_count = self.len().saturating_sub(sums.entry_count);
        let postponed_count = unsummed_count.saturating_sub(MAX_SUMMED_PER_CALL);
        let unsummed = self.queue.iter_newest().take(unsummed_count);
        let entries = unsummed.skip(postponed_count).filter_map(Entry::read);
        entries.for_each(|entry| sums.add(&entry, 1));
        (postponed_count == 0).then(|| {
            let mut unread = sums.clone();
            (self.entries().take(read_count)).for_each(|entry| unread.add(&entry, -1));
            unread
        })
    }

    pub fn drop_oldest(&mut self, count: usize) {
        if let Some(extras) = self.extras.get_mut() {
            extras.drop_oldest(self.queue.iter().filter_map(Entry::read), count);
            self.edit_extras(|_| {});
        }
        (0..count.min(self.len())).for_each(|_| self.queue.pop());
        let count = u32::try_from(count).unwrap_or(u32::MAX);
        self.closed_entry_count = self.closed_entry_count.saturating_sub(count);
    }

    pub fn allocation_count(&self) -> usize {
        self.queue.allocation_count()
    }

    pub fn heap_bytes(&self) -> usize {
        let extras = self.extras().map_or(0, size_of_val);
        self.queue.heap_bytes().saturating_add(extras)
    }
}
