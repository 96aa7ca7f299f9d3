//! A conversation's unread count, its eviction policy, and the encoding of its hash field.
//!
//! Above `MAX_BLOCKS`, a conversation evicts its lowest blocks of IDs. The retained set is
//! independent of call order. A limit on ranges would not be, because a later post can merge two
//! ranges. A conversation that is mostly removals evicts those instead, which keeps its count exact.

use super::field::{self, Hash};
use super::pages::{MAX_PAGE_SPANS, Pages, Serials};
use super::spans::{SpanTotals, Spans, block_of, last_id_of};
use crate::codec;
use crate::{Amount, Result};

/// Maximum number of blocks per conversation, and its minimum count while an evicted ID is unread.
pub const MAX_BLOCKS: u64 = 12_000;

/// With this few pages, reaching `MAX_BLOCKS` implies that half of the blocks are full. Full blocks
/// are run-length encoded, so nothing is evicted and any number of consecutive IDs counts exactly.
const MAX_PAGES_WITHOUT_EVICTION: usize = MAX_BLOCKS as usize / 2 / MAX_PAGE_SPANS;

/// Versions of a conversation's field. Version 1 stores one range of consecutive IDs.
const SINGLE_RANGE_VERSION: u8 = 1;
const SPANS_VERSION: u8 = 2;

/// An event for one message ID.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Posted,
    /// Marks this ID and all lower IDs as read.
    Read,
    Removed,
}

/// The header of a conversation's field. An ID of 0 means none.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    read: u64,
    /// The highest posted ID. Meaningful only if greater than `read`.
    highest: u64,
    /// The highest posted ID that was evicted. Meaningful only if greater than `read`.
    evicted: u64,
    totals: SpanTotals,
}

impl Counts {
    pub fn unread(&self) -> i64 {
        let minimum = if self.has_evicted_unread() {
            MAX_BLOCKS
        } else {
            0
        };
        self.totals
            .unread
            .max(minimum)
            .try_into()
            .unwrap_or(i64::MAX)
    }

    fn has_evicted_unread(&self) -> bool {
        self.evicted > self.read
    }

    /// Returns whether at least half of the blocks of a conversation at its limit have no unread ID.
    fn is_mostly_removed(&self) -> bool {
        !self.has_evicted_unread() && self.totals.unread <= MAX_BLOCKS / 2
    }

    pub fn highest(&self) -> i64 {
        self.highest.cast_signed()
    }

    /// Decodes the header from the start of `bytes`, and advances `bytes` past it.
    #[inline]
    pub(super) fn decode_next(version: u8, bytes: &mut &[u8]) -> Option<Self> {
        let mut next = || codec::decode_next::<Amount>(bytes).map(|n| n.get().cast_unsigned());
        match version {
            SINGLE_RANGE_VERSION => Some(Self::from_range(next()?, next()?, next()?)),
            SPANS_VERSION => {
                let read = next()?;
                let above_read = |distance| {
                    let id = read.checked_add(distance)?;
                    i64::try_from(id).is_ok().then_some(id)
                };
                Some(Self {
                    read,
                    highest: above_read(next()?)?,
                    evicted: above_read(next()?)?,
                    totals: SpanTotals {
                        unread: next()?,
                        blocks: next()?,
                    },
                })
            }
            _ => None,
        }
    }

    #[inline]
    fn from_range(lowest: u64, highest: u64, read: u64) -> Self {
        let first = lowest.max(read.saturating_add(1));
        let mut totals = SpanTotals::default();
        if first <= highest {
            totals.unread = range_len(first, highest);
            totals.blocks = range_len(block_of(first), block_of(highest));
        }
        Self {
            read,
            highest,
            evicted: 0,
            totals,
        }
    }
}

#[derive(Default)]
pub struct Conversation {
    stored: Counts,
    counts: Counts,
    pages: Pages,
}

impl Conversation {
    #[inline]
    pub fn load(hash: &impl Hash, name: &[u8]) -> Result<Option<Self>> {
        field::read(hash, name, |version, mut bytes| {
            let counts = Counts::decode_next(version, &mut bytes)?;
            let pages = match (version, counts.totals.unread.checked_sub(1)) {
                (SPANS_VERSION, _) => Pages::decode(bytes, block_of(counts.read))?,
                _ if !bytes.is_empty() => return None,
                (_, None) => Pages::default(),
                (_, Some(below_highest)) => {
                    let first = counts.highest.saturating_sub(below_highest);
                    Pages::from_spans(Spans::from_range(first, counts.highest))
                }
            };
            Some(Self {
                stored: counts,
                counts,
                pages,
            })
        })
    }

    pub fn unread(&self) -> i64 {
        self.counts.unread()
    }

    #[inline]
    pub fn record_event(&mut self, hash: &impl Hash, event: Event, id: u64) -> Result<()> {
        if id <= self.counts.read {
            return Ok(());
        }
        if event == Event::Read {
            self.counts.read = id;
            return self
                .pages
                .remove_up_to(hash, id, &mut self.counts.totals)
                .map(drop);
        }
        let is_removal = event == Event::Removed;
        let posted = if is_removal { 0 } else { id };
        self.counts.highest = self.counts.highest.max(posted);
        if self.counts.has_evicted_unread()
            && self.exceeds_blocks(hash, MAX_BLOCKS - 1)?
            && block_of(id) < self.pages.lowest_span(hash)?.start
        {
            // `id` would be evicted immediately, so skip the page write.
            self.counts.evicted = self.counts.evicted.max(posted);
            return Ok(());
        }
        self.pages
            .mark(hash, id, is_removal, &mut self.counts.totals)?;
        while self.exceeds_blocks(hash, MAX_BLOCKS)? {
            if !self.counts.is_mostly_removed()
                || !self
                    .pages
                    .evict_removed_block(hash, &mut self.counts.totals)?
            {
                self.evict_lowest_blocks(hash)?;
            }
        }
        Ok(())
    }

    /// Writes the modified fields to `hash`.
    #[inline]
    pub fn save(&mut self, hash: &mut impl Hash, name: &[u8], serials: &mut Serials) {
        let have_recent_ids_changed = self.pages.save(hash, serials);
        if !have_recent_ids_changed && self.counts == self.stored {
            return;
        }
        let counts = self.counts;
        if let Some((lowest, highest)) = self.as_range() {
            let range = (lowest, highest, counts.read);
            return field::write(hash, name, SINGLE_RANGE_VERSION, |out| {
                codec::encode(out, &range)
            });
        }
        field::write(hash, name, SPANS_VERSION, |out| {
            let highest = counts.highest.saturating_sub(counts.read);
            let evicted = counts.evicted.saturating_sub(counts.read);
            codec::encode(out, &(counts.read, highest, evicted));
            codec::encode(out, &(counts.totals.unread, counts.totals.blocks));
            self.pages.encode(out, block_of(counts.read));
        });
    }

    pub fn delete(self, hash: &mut impl Hash, name: &[u8], serials: &mut Serials) -> Result<()> {
        hash.remove(name);
        self.pages.delete(hash, serials)
    }

    /// Returns whether the conversation has more than `blocks` blocks and is subject to eviction.
    #[inline]
    fn exceeds_blocks(&mut self, hash: &impl Hash, blocks: u64) -> Result<bool> {
        Ok(self.counts.totals.blocks > blocks
            && self.pages.page_count(hash)? > MAX_PAGES_WITHOUT_EVICTION)
    }

    /// Evicts blocks in excess of `MAX_BLOCKS` from the lowest span.
    fn evict_lowest_blocks(&mut self, hash: &impl Hash) -> Result<()> {
        let span = self.pages.lowest_span(hash)?;
        let excess = self.counts.totals.blocks.saturating_sub(MAX_BLOCKS);
        let end = span.end.min(span.start.saturating_add(excess));
        let last = last_id_of(end.saturating_sub(1));
        let posted = self
            .pages
            .remove_up_to(hash, last, &mut self.counts.totals)?;
        self.counts.evicted = self.counts.evicted.max(posted);
        Ok(())
    }

    /// Returns the lowest and highest ID, if a `SINGLE_RANGE_VERSION` field can represent the
    /// state.
    #[inline]
    fn as_range(&self) -> Option<(u64, u64)> {
        let counts = &self.counts;
        let spans = self.pages.unpaged()?;
        if counts.has_evicted_unread() {
            return None;
        }
        if spans.len() == 0 {
            return Some((0, 0));
        }
        let lowest = spans.lowest_if_none_removed()?;
        if range_len(lowest, counts.highest) != counts.totals.unread {
            return None;
        }
        // A range adjacent to `read` is equivalent to one from 1, which has the shortest varint.
        let follows_read = lowest == counts.read.saturating_add(1);
        Some((if follows_read { 1 } else { lowest }, counts.highest))
    }
}

fn range_len(first: u64, last: u64) -> u64 {
    last.saturating_sub(first).saturating_add(1)
}
