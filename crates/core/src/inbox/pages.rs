//! Paged storage for a conversation's spans, which bounds the data that one command reads and
//! writes.
//!
//! The most recent spans are in the conversation's own field, the only one that most posts access.
//! Older spans are in **pages**, which are fields named by serial number. The **index** is another
//! such field, and lists the pages. Pages and the index are loaded lazily.

use std::mem;

use serde::{Deserialize, Serialize};

use super::field::{self, CORRUPT, Hash};
use super::spans::{Span, SpanTotals, Spans, block_of};
use crate::Result;
use crate::codec::{self, Buffer};

const MAX_RECENT_SPANS: usize = 32;
/// Amortizes the server's per-field overhead to about 2 bytes per span.
pub const MAX_PAGE_SPANS: usize = 96;
/// A smaller page is merged into the next, so that IDs that become consecutive free their pages.
const MIN_PAGE_SPANS: usize = 3;

const VERSION: u8 = 2;

/// Allocates serial numbers for an inbox's pages and indexes.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Serials {
    pub in_use: usize,
    last: u64,
}

impl Serials {
    fn issue(&mut self) -> u64 {
        self.in_use = self.in_use.saturating_add(1);
        self.last = self.last.wrapping_add(1);
        self.last
    }

    fn free(&mut self, hash: &mut impl Hash, serial: u64) {
        self.in_use = self.in_use.saturating_sub(1);
        hash.remove(&field::page_name(serial));
    }
}

/// Covers the blocks from `start` to the next page's `start`. The first page starts at 0.
#[derive(Default)]
struct Page {
    start: u64,
    /// `None` until saved.
    serial: Option<u64>,
    /// Empty until loaded.
    spans: Spans,
    needs_loading: bool,
    has_changed: bool,
}

#[derive(Default)]
pub struct Pages {
    /// Follows the last of `older`, and is stored in the conversation's own field.
    recent: Page,
    /// Empty until the index is loaded.
    older: Vec<Page>,
    index_serial: Option<u64>,
    index_needs_loading: bool,
    has_index_changed: bool,
    /// The serials of stored pages to delete on save.
    freed: Vec<u64>,
    /// Every lower block has an unread ID, so `evict_removed_block` resumes here. Not stored.
    eviction_cursor: u64,
}

impl Pages {
    #[inline]
    pub fn from_spans(spans: Spans) -> Self {
        let mut pages = Self::default();
        pages.recent.spans = spans;
        pages
    }

    /// Decodes the remainder of a conversation's field. All spans are at or above block `base`.
    #[inline]
    pub fn decode(mut bytes: &[u8], base: u64) -> Option<Self> {
        let index: Option<(u64, u64)> = codec::decode_next(&mut bytes)?;
        let mut pages = Self::from_spans(Spans::decode(bytes, base)?);
        if let Some((serial, recent_start)) = index {
            pages.index_serial = Some(serial);
            pages.index_needs_loading = true;
            pages.recent.start = recent_start;
        }
        Some(pages)
    }

    /// Encodes the remainder of a conversation's field. Requires a prior `save`.
    #[inline]
    pub fn encode(&self, out: &mut Buffer, base: u64) {
        let index = self.index_serial.map(|serial| (serial, self.recent.start));
        codec::encode(out, &index);
        self.recent.spans.encode(out, base);
    }

    /// Returns all spans if the conversation has no page fields. Requires a prior `save`.
    pub fn unpaged(&self) -> Option<&Spans> {
        self.index_serial.is_none().then_some(&self.recent.spans)
    }

    pub fn page_count(&mut self, hash: &impl Hash) -> Result<usize> {
        self.load_index(hash)?;
        Ok(self.older.len())
    }

    pub fn lowest_span(&mut self, hash: &impl Hash) -> Result<Span> {
        self.load_index(hash)?;
        self.load_page(hash, 0)?.spans.first().ok_or(CORRUPT)
    }

    /// Marks `id` as posted or removed.
    #[inline]
    pub fn mark(
        &mut self,
        hash: &impl Hash,
        id: u64,
        is_removal: bool,
        totals: &mut SpanTotals,
    ) -> Result<()> {
        let block = block_of(id);
        let mut index = self.older.len();
        if block < self.recent.start {
            self.load_index(hash)?;
            index = self.find_older_page(block);
        }
        self.eviction_cursor = self.eviction_cursor.min(block);
        let page = self.load_page(hash, index)?;
        if page.spans.mark(id, is_removal, totals) {
            page.has_changed = true;
            self.rebalance(hash, index)?;
        }
        Ok(())
    }

    /// Removes all IDs up to and including `last`. Returns the highest posted one, or 0.
    #[inline]
    pub fn remove_up_to(
        &mut self,
        hash: &impl Hash,
        last: u64,
        totals: &mut SpanTotals,
    ) -> Result<u64> {
        self.load_index(hash)?;
        let mut highest = 0;
        loop {
            let page = self.load_page(hash, 0)?;
            let Some(posted) = page.spans.remove_up_to(last, totals) else {
                return Ok(highest);
            };
            highest = highest.max(posted);
            page.has_changed = true;
            let has_higher_ids = page.spans.len() > 0;
            self.rebalance(hash, 0)?;
            if has_higher_ids {
                return Ok(highest);
            }
        }
    }

    /// Removes the lowest block that has no unread ID. Returns whether there was one.
    pub fn evict_removed_block(
        &mut self,
        hash: &impl Hash,
        totals: &mut SpanTotals,
    ) -> Result<bool> {
        self.load_index(hash)?;
        for index in self.find_older_page(self.eviction_cursor)..=self.older.len() {
            let page = self.load_page(hash, index)?;
            if let Some(block) = page.spans.evict_removed_block(totals) {
                page.has_changed = true;
                self.eviction_cursor = block;
                return self.rebalance(hash, index).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Returns the index of the last page in `older` that starts at or below `block`.
    fn find_older_page(&self, block: u64) -> usize {
        let started = self.older.partition_point(|page| page.start <= block);
        started.saturating_sub(1)
    }

    /// Writes the modified pages. Returns whether the conversation's own field needs writing.
    #[inline]
    pub fn save(&mut self, hash: &mut impl Hash, serials: &mut Serials) -> bool {
        for serial in self.freed.drain(..) {
            serials.free(hash, serial);
        }
        for page in self.older.iter_mut().filter(|page| page.has_changed) {
            let serial = *page.serial.get_or_insert_with(|| serials.issue());
            let name = field::page_name(serial);
            field::write(hash, &name, VERSION, |out| {
                page.spans.encode(out, page.start)
            });
        }
        if self.has_index_changed {
            self.save_index(hash, serials);
        }
        self.recent.has_changed
    }

    pub fn delete(mut self, hash: &mut impl Hash, serials: &mut Serials) -> Result<()> {
        self.load_index(hash)?;
        let pages = self.older.iter().filter_map(|page| page.serial);
        for serial in pages.chain(self.index_serial) {
            serials.free(hash, serial);
        }
        Ok(())
    }

    /// Splits or merges the page at `index` if its span count is out of bounds.
    #[inline]
    fn rebalance(&mut self, hash: &impl Hash, index: usize) -> Result<()> {
        match self.older.get(index).map(|page| page.spans.len()) {
            None if self.recent.spans.len() > MAX_RECENT_SPANS => self.spill_recent(hash),
            Some(spans) if spans > MAX_PAGE_SPANS => self.split(hash, index, spans / 2),
            Some(spans) if spans < MIN_PAGE_SPANS => self.merge_with_next(hash, index),
            _ => Ok(()),
        }
    }

    fn spill_recent(&mut self, hash: &impl Hash) -> Result<()> {
        if let Some(last) = self.page_count(hash)?.checked_sub(1)
            && self.load_page(hash, last)?.spans.len() <= MAX_PAGE_SPANS - MAX_RECENT_SPANS
        {
            let moved = self.recent.split_front(MAX_RECENT_SPANS);
            let page = self.load_page(hash, last)?;
            page.spans.append(moved.spans);
            page.has_changed = true;
            return Ok(());
        }
        self.split(hash, self.older.len(), MAX_RECENT_SPANS)
    }

    /// Moves the first `count` spans of the page at `index` to a new page.
    fn split(&mut self, hash: &impl Hash, index: usize, count: usize) -> Result<()> {
        let front = self.load_page(hash, index)?.split_front(count);
        self.older.insert(index, front);
        self.has_index_changed = true;
        Ok(())
    }

    fn merge_with_next(&mut self, hash: &impl Hash, index: usize) -> Result<()> {
        let mut small = self.older.remove(index);
        self.freed.extend(small.serial);
        self.has_index_changed = true;
        let next = self.load_page(hash, index)?;
        small.spans.append(mem::take(&mut next.spans));
        next.spans = small.spans;
        next.start = small.start;
        next.has_changed = true;
        self.rebalance(hash, index)
    }

    /// Returns `older[index]`, loading it if necessary, or `recent` if `index` is past the end.
    #[inline]
    fn load_page(&mut self, hash: &impl Hash, index: usize) -> Result<&mut Page> {
        let page = self.older.get_mut(index).unwrap_or(&mut self.recent);
        if let Some(serial) = page.serial.filter(|_| page.needs_loading) {
            page.spans = load(hash, serial, |bytes| Spans::decode(bytes, page.start))?;
            page.needs_loading = false;
        }
        Ok(page)
    }

    #[inline]
    fn load_index(&mut self, hash: &impl Hash) -> Result<()> {
        if let Some(serial) = self.index_serial.filter(|_| self.index_needs_loading) {
            self.older = load(hash, serial, decode_index)?;
            self.index_needs_loading = false;
        }
        Ok(())
    }

    fn save_index(&mut self, hash: &mut impl Hash, serials: &mut Serials) {
        if self.older.is_empty() {
            if let Some(serial) = self.index_serial.take() {
                serials.free(hash, serial);
            }
            return;
        }
        let serial = *self.index_serial.get_or_insert_with(|| serials.issue());
        field::write(hash, &field::page_name(serial), VERSION, |out| {
            let mut previous_start = 0;
            for page in &self.older {
                let distance = page.start.wrapping_sub(previous_start);
                codec::encode(out, &(distance, page.serial.unwrap_or_default()));
                previous_start = page.start;
            }
        });
    }
}

impl Page {
    /// Removes the first `count` spans, and returns them as a new page.
    fn split_front(&mut self, count: usize) -> Self {
        let front = Self {
            start: self.start,
            spans: self.spans.split_front(count),
            has_changed: true,
            ..Self::default()
        };
        self.start = self.spans.first().map_or(self.start, |span| span.start);
        self.has_changed = true;
        front
    }
}

fn decode_index(mut bytes: &[u8]) -> Option<Vec<Page>> {
    let mut pages = Vec::with_capacity(bytes.len() / 2);
    let mut start = 0_u64;
    while !bytes.is_empty() {
        let (distance, serial) = codec::decode_next(&mut bytes)?;
        start = start.checked_add(distance)?;
        pages.push(Page {
            start,
            serial: Some(serial),
            needs_loading: true,
            ..Page::default()
        });
    }
    Some(pages)
}

/// Decodes the page or index `serial`. A missing field is corruption.
fn load<T>(hash: &impl Hash, serial: u64, decode: impl FnOnce(&[u8]) -> Option<T>) -> Result<T> {
    let decode = |version, content: &[u8]| decode(content).filter(|_| version == VERSION);
    field::read(hash, &field::page_name(serial), decode)?.ok_or(CORRUPT)
}
