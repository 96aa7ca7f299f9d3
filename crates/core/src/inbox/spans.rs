//! A short sorted set of posted and removed IDs, and its encoding.
//!
//! IDs are grouped into **blocks** of 64, numbered `id / 64`.

use crate::codec::{self, Buffer};

const FULL: u64 = u64::MAX;
/// One past the block of the largest valid ID.
const END_OF_BLOCKS: u64 = 1 << 57;

/// Values of the tag byte that follows a span's distance. A tag from 2 to `MAX_LISTED_IDS` is the
/// number of ID bytes that follow. A tag of 64 or more is itself the span's only ID byte.
const AS_MASKS: u8 = 0;
const AS_FULL_BLOCKS: u8 = 1;
const MAX_LISTED_IDS: u8 = 8;
/// An ID byte has the ID's index within its block in the low 6 bits, and these flags above them.
const POSTED: u8 = 64;
const REMOVED: u8 = 128;

pub fn block_of(id: u64) -> u64 {
    id / 64
}

pub fn last_id_of(block: u64) -> u64 {
    block << 6 | 63
}

/// Returns the mask of `id` and all lower IDs in its block.
fn mask_up_to(id: u64) -> u64 {
    FULL >> (!id % 64)
}

/// Totals over all spans of a conversation.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct SpanTotals {
    /// The number of IDs that are posted and not removed.
    pub unread: u64,
    pub blocks: u64,
}

impl SpanTotals {
    fn add(&mut self, span: Span) {
        self.unread = self.unread.saturating_add(span.unread());
        self.blocks = self.blocks.saturating_add(span.blocks());
    }

    fn subtract(&mut self, span: Span) {
        self.unread = self.unread.saturating_sub(span.unread());
        self.blocks = self.blocks.saturating_sub(span.blocks());
    }
}

/// One block with a bit per ID, or a range of full blocks.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: u64,
    /// Exclusive.
    pub end: u64,
    posted: u64,
    removed: u64,
}

impl Span {
    fn of_block(block: u64, posted: u64) -> Self {
        Self {
            start: block,
            end: block.saturating_add(1),
            posted,
            removed: 0,
        }
    }

    fn blocks(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    fn unread(self) -> u64 {
        let in_each_block = (self.posted & !self.removed).count_ones();
        self.blocks().saturating_mul(in_each_block.into())
    }

    fn is_full(self) -> bool {
        self.posted == FULL && self.removed == 0
    }

    fn highest_posted(self) -> Option<u64> {
        let bit_index = self.posted.checked_ilog2()?;
        Some(self.end.saturating_sub(1) << 6 | u64::from(bit_index))
    }

    /// Returns the ID byte of the lowest ID in `mask`.
    #[inline]
    fn id_byte(self, mask: u64) -> u8 {
        let bit = mask.isolate_lowest_one();
        let posted = if self.posted & bit == 0 { 0 } else { POSTED };
        let removed = if self.removed & bit == 0 { 0 } else { REMOVED };
        mask.trailing_zeros() as u8 | posted | removed
    }

    #[inline]
    fn add_id_byte(&mut self, byte: u8) {
        self.posted |= u64::from(byte & POSTED != 0) << (byte % 64);
        self.removed |= u64::from(byte & REMOVED != 0) << (byte % 64);
    }

    #[inline]
    fn encode(self, out: &mut Buffer, distance: u64) {
        let mut known = self.posted | self.removed;
        if known & known.wrapping_sub(1) == 0 {
            return codec::encode(out, &(distance, self.id_byte(known)));
        }
        let count = known.count_ones() as u8;
        if self.is_full() {
            codec::encode(out, &(distance, AS_FULL_BLOCKS, self.blocks()));
        } else if count > MAX_LISTED_IDS {
            codec::encode(out, &(distance, AS_MASKS, self.posted, self.removed));
        } else {
            codec::encode(out, &(distance, count));
            while known != 0 {
                codec::encode(out, &self.id_byte(known));
                known &= known.wrapping_sub(1);
            }
        }
    }

    #[inline]
    fn decode_next(bytes: &mut &[u8], previous_end: u64) -> Option<Self> {
        let (distance, form): (u64, u8) = codec::decode_next(bytes)?;
        let mut span = Self::of_block(previous_end.checked_add(distance)?, 0);
        match form {
            POSTED.. => span.add_id_byte(form),
            AS_MASKS => (span.posted, span.removed) = codec::decode_next(bytes)?,
            AS_FULL_BLOCKS => {
                span.end = span.start.checked_add(codec::decode_next(bytes)?)?;
                span.posted = FULL;
            }
            count => {
                let listed = bytes.split_off(..usize::from(count))?;
                listed.iter().for_each(|byte| span.add_id_byte(*byte));
            }
        }
        let has_ids = span.start < span.end && span.posted | span.removed != 0;
        (has_ids && span.end <= END_OF_BLOCKS).then_some(span)
    }
}

#[derive(Default)]
pub struct Spans(Vec<Span>);

impl Spans {
    /// Creates a set in which the IDs `first..=last` are posted.
    #[inline]
    pub fn from_range(first: u64, last: u64) -> Self {
        let mut low = Span::of_block(block_of(first), FULL << (first % 64));
        let high = Span::of_block(block_of(last), mask_up_to(last));
        let mut spans = Self(Vec::with_capacity(4));
        if low.start == high.start {
            low.posted &= high.posted;
            spans.0.push(low);
            return spans;
        }
        let middle = Span {
            end: high.start,
            ..Span::of_block(low.end, FULL)
        };
        spans.0.push(low);
        spans.0.extend((middle.blocks() > 0).then_some(middle));
        spans.0.push(high);
        spans.merge_full_blocks();
        spans
    }

    /// Returns the lowest ID, unless the set is empty or contains a removal.
    pub fn lowest_if_none_removed(&self) -> Option<u64> {
        let first = self.first()?;
        let lowest = first.start << 6 | u64::from(first.posted.trailing_zeros());
        let has_no_removals = self.0.iter().all(|span| span.removed == 0);
        has_no_removals.then_some(lowest)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn first(&self) -> Option<Span> {
        self.0.first().copied()
    }

    /// Marks `id` as posted or removed. Returns whether the set changed.
    #[inline]
    pub fn mark(&mut self, id: u64, is_removal: bool, totals: &mut SpanTotals) -> bool {
        let block = block_of(id);
        let old = self.find(block);
        let mut new = Span::of_block(block, 0);
        if let Some(old) = old {
            new.posted = old.posted;
            new.removed = old.removed;
        }
        let mask = if is_removal {
            &mut new.removed
        } else {
            &mut new.posted
        };
        let bit = 1 << (id % 64);
        if *mask & bit != 0 {
            return false;
        }
        *mask |= bit;

        let index = self.remove_block(block, totals);
        self.0.insert(index, new);
        totals.add(new);
        if new.is_full() {
            self.merge_full_blocks();
        }
        true
    }

    /// Removes all IDs up to and including `last`. Returns `None` if there were none, and otherwise
    /// the highest posted one, or 0.
    #[inline]
    pub fn remove_up_to(&mut self, last: u64, totals: &mut SpanTotals) -> Option<u64> {
        let block = block_of(last);
        let mask = mask_up_to(last);
        let mut highest = None;
        let mut index = self.position(block);
        if let Some(old) = self.find(block) {
            index = self.remove_block(block, totals);
            if (old.posted | old.removed) & mask != 0 {
                let dropped = Span::of_block(block, old.posted & mask);
                highest = Some(dropped.highest_posted().unwrap_or(0));
            }
            let remaining = Span {
                removed: old.removed & !mask,
                ..Span::of_block(block, old.posted & !mask)
            };
            if remaining.posted | remaining.removed != 0 {
                self.0.insert(index, remaining);
                totals.add(remaining);
            }
        }
        for span in self.0.drain(..index) {
            totals.subtract(span);
            highest = highest.max(Some(span.highest_posted().unwrap_or(0)));
        }
        highest
    }

    /// Removes the lowest block that has no unread ID, and returns its number.
    pub fn evict_removed_block(&mut self, totals: &mut SpanTotals) -> Option<u64> {
        let block = self.0.iter().find(|span| span.unread() == 0)?.start;
        self.remove_block(block, totals);
        Some(block)
    }

    /// Removes and returns the first `count` spans.
    pub fn split_front(&mut self, count: usize) -> Self {
        Self(self.0.drain(..count.min(self.len())).collect())
    }

    /// Appends `higher`, whose spans must all be above those of `self`.
    pub fn append(&mut self, mut higher: Self) {
        self.0.append(&mut higher.0);
        self.merge_full_blocks();
    }

    /// Delta-encodes the spans, which must all be at or above block `base`.
    #[inline]
    pub fn encode(&self, out: &mut Buffer, base: u64) {
        let mut previous_end = base;
        for span in &self.0 {
            span.encode(out, span.start.wrapping_sub(previous_end));
            previous_end = span.end;
        }
    }

    #[inline]
    pub fn decode(mut bytes: &[u8], base: u64) -> Option<Self> {
        // A span takes at least 2 bytes, and most commands add one.
        let mut spans = Vec::with_capacity((bytes.len() / 2).saturating_add(1));
        let mut previous_end = base;
        while !bytes.is_empty() {
            let span = Span::decode_next(&mut bytes, previous_end)?;
            previous_end = span.end;
            spans.push(span);
        }
        Some(Self(spans))
    }

    /// Returns the number of spans entirely below `block`.
    fn position(&self, block: u64) -> usize {
        self.0.partition_point(|span| span.end <= block)
    }

    fn find(&self, block: u64) -> Option<Span> {
        let span = self.0.get(self.position(block))?;
        (span.start <= block).then_some(*span)
    }

    /// Removes `block` from the span containing it, if any. Returns the index at which to reinsert
    /// it.
    #[inline]
    fn remove_block(&mut self, block: u64, totals: &mut SpanTotals) -> usize {
        let mut index = self.position(block);
        if let Some(span) = self.find(block) {
            let end = block.saturating_add(1);
            totals.subtract(Span {
                start: block,
                end,
                ..span
            });
            self.0.remove(index);
            if end < span.end {
                self.0.insert(index, Span { start: end, ..span });
            }
            if span.start < block {
                self.0.insert(index, Span { end: block, ..span });
                index = index.saturating_add(1);
            }
        }
        index
    }

    fn merge_full_blocks(&mut self) {
        self.0.dedup_by(|next, span| {
            let can_merge = span.end == next.start && span.is_full() && next.is_full();
            if can_merge {
                span.end = next.end;
            }
            can_merge
        });
    }
}
