//! An inbox is a hash with one field per conversation, and a header field with an empty name.
//!
//! A conversation counts the IDs that are posted, not removed, and above the read marker. All three
//! grow monotonically, so updates are commutative and idempotent.
//!
//! - `conversation`: the count, eviction, and the conversation's own field.
//! - `pages`: additional fields for a conversation with many sparse IDs.
//! - `spans`: a short sorted set of IDs, and its encoding.
//! - `field`: field names and checksums.
//!
//! # Stored format
//!
//! Each field is a checksummed value, seeded with the XXH3 of the field's name. Version 1 (0.2.0)
//! is still written wherever it suffices, and version 2 (0.3.0) otherwise.
//!
//! - The header has the total and the number of conversations. Version 2 adds the number of serials
//!   in use and the last serial.
//! - In version 1, a conversation has the lowest and highest ID of one range, and the read marker.
//!   In version 2 it has the read marker; the distances from it to the highest posted and the
//!   highest evicted ID; the numbers of unread IDs and of blocks; optionally its index's serial and
//!   the block where the pages end; and spans.
//! - A page has spans. An index has each page's distance in blocks from the previous one, and its
//!   serial.
//! - A span starts with the number of blocks skipped since the previous span, the page's start or
//!   the read marker's block. Then comes 0 and the masks of posted and removed IDs, or 1 and a
//!   number of full blocks, or a count and that many ID bytes, or one ID byte. An ID byte is the ID
//!   modulo 64, plus 64 if posted and 128 if removed.

mod conversation;
mod field;
mod pages;
mod spans;

use conversation::Conversation;
pub use conversation::{Counts, Event, MAX_BLOCKS};
pub use field::{CORRUPT, Hash, is_page};

use crate::codec;
use crate::{Amount, Error, Result};

pub const MAX_NAME_BYTES: usize = 256;
pub const MAX_CONVERSATIONS_PER_CALL: usize = 1000;
pub const MAX_CONVERSATIONS: usize = 50_000;

const HEADER_FIELD: &[u8] = b"";

/// An inbox opened for one command, which may modify each conversation once and must call `finish`.
pub struct Inbox<'h, H> {
    hash: &'h mut H,
    stored: Header,
    header: Header,
}

impl<'h, H: Hash> Inbox<'h, H> {
    #[inline]
    pub fn open(hash: &'h mut H) -> Result<Self> {
        let header = Header::load(hash)?;
        Ok(Self {
            hash,
            stored: header,
            header,
        })
    }

    /// Returns the sum of the unread counts.
    pub fn total(&self) -> i64 {
        self.header.total.get()
    }

    /// Records `event` for each of `ids` in conversation `name`, and returns its unread count.
    #[inline]
    pub fn record_event(
        &mut self,
        name: &[u8],
        event: Event,
        ids: impl IntoIterator<Item = Amount>,
    ) -> Result<i64> {
        let stored = Conversation::load(self.hash, name)?;
        let before = stored.as_ref().map(Conversation::unread);
        let mut conversation = stored.unwrap_or_default();
        for id in ids {
            conversation.record_event(self.hash, event, id.get().cast_unsigned())?;
        }
        let unread = conversation.unread();
        self.header.replace(before, Some(unread))?;
        conversation.save(self.hash, name, &mut self.header.serials);
        Ok(unread)
    }

    /// Deletes conversation `name`, if it exists.
    pub fn delete_conversation(&mut self, name: &[u8]) -> Result<()> {
        match Conversation::load(self.hash, name)? {
            Some(conversation) => {
                self.header.replace(Some(conversation.unread()), None)?;
                conversation.delete(self.hash, name, &mut self.header.serials)
            }
            None => Ok(()),
        }
    }

    /// Writes the header if it was modified, and returns the total.
    #[inline]
    pub fn finish(self) -> i64 {
        if self.header != self.stored {
            self.header.save(self.hash);
        }
        self.total()
    }
}

/// Decodes a conversation's counts. Returns `None` for a valid header or page field.
pub fn decode_counts(name: &[u8], value: &[u8]) -> Result<Option<Counts>> {
    let (version, mut content) = field::verify(name, value)?;
    if name == HEADER_FIELD || is_page(name) {
        return Ok(None);
    }
    Counts::decode_next(version, &mut content)
        .map(Some)
        .ok_or(CORRUPT)
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Header {
    total: Amount,
    conversations: usize,
    serials: pages::Serials,
}

impl Header {
    #[inline]
    fn load(hash: &impl Hash) -> Result<Self> {
        let fields = hash.field_count()?;
        let decode = |version, content: &[u8]| {
            let ((total, conversations), serials) = match version {
                1 => (codec::decode_exact(content)?, pages::Serials::default()),
                2 => codec::decode_exact(content)?,
                _ => return None,
            };
            let header = Self {
                total,
                conversations,
                serials,
            };
            let others = header.conversations.checked_add(header.serials.in_use)?;
            (others.checked_add(1)? == fields).then_some(header)
        };
        match field::read(hash, HEADER_FIELD, decode)? {
            Some(header) => Ok(header),
            None if fields == 0 => Ok(Self::default()),
            None => Err(Error::WrongType),
        }
    }

    #[inline]
    fn save(&self, hash: &mut impl Hash) {
        let totals = (self.total, self.conversations);
        if self.conversations == 0 {
            hash.remove(HEADER_FIELD);
        } else if self.serials.in_use == 0 {
            field::write(hash, HEADER_FIELD, 1, |out| codec::encode(out, &totals));
        } else {
            let content = (totals, self.serials);
            field::write(hash, HEADER_FIELD, 2, |out| codec::encode(out, &content));
        }
    }

    /// Updates the totals for a count that changed from `old` to `new`. `None` is a missing
    /// conversation.
    #[inline]
    fn replace(&mut self, old: Option<i64>, new: Option<i64>) -> Result<()> {
        let rest = self.total.get().saturating_sub(old.unwrap_or(0));
        let rest = Amount::new(rest).ok_or(CORRUPT)?;
        let total = rest.get().checked_add(new.unwrap_or(0));
        self.total = total.and_then(Amount::new).ok_or(Error::Overflow)?;

        let others = self.conversations.checked_sub(old.is_some().into());
        self.conversations = others.ok_or(CORRUPT)?.saturating_add(new.is_some().into());
        if self.conversations > MAX_CONVERSATIONS {
            return Err(Error::TooMany(
                "conversations in the inbox",
                MAX_CONVERSATIONS,
            ));
        }
        Ok(())
    }
}
