//! The part of an account's past that a refund, a settlement or a late event can revise.

use std::cell::{Cell, OnceCell, RefCell};

use super::credit::Credit;
use super::segment::{SegmentHeader, Usage};
use crate::account::types::IntervalNumber;
use crate::account::types::scope::Scope;
use crate::time::{Millis, UnixSeconds};

/// An account that has used one grant since its only boundary needs no allocation.
#[derive(Clone, Default)]
pub struct History {
    /// The interval of the last write.
    number: IntervalNumber,
    /// Its start, or 0 if only releases before format 3 have written the account.
    start: UnixSeconds,
    /// A serial and its usage in that interval, which `Extension::usage` does not include.
    first_usage: (u32, u64),
    extension: OnceCell<Box<Extension>>,
}

#[derive(Clone, Default)]
struct Extension {
    usage: Usage,
    /// Encoded [`Segment`](super::segment::Segment)s, oldest first.
    segments: Vec<Box<[u8]>>,
    floor: UnixSeconds,
    /// Not persisted.
    replayed_credit: RefCell<Option<Box<ReplayedCredit>>>,
    /// The work of recent replays. Not persisted.
    replay_steps: Cell<usize>,
}

/// The cached result of a replay that counts the live holds of earlier intervals as usage.
#[derive(Clone)]
pub struct ReplayedCredit {
    /// The credit before the usage and the holds of interval `number`.
    pub credit: Credit,
    pub number: IntervalNumber,
    /// The sum of those earlier holds. After `computed_ms`, any change to them lowers it.
    pub earlier_holds: i128,
    /// In monotonic time.
    pub computed_ms: Millis,
    pub next_boundary: UnixSeconds,
}

impl History {
    pub fn has_begun(&self) -> bool {
        self.start != 0
    }

    pub fn number(&self) -> IntervalNumber {
        self.number
    }

    pub fn start(&self) -> UnixSeconds {
        self.start
    }

    /// Returns a time before which the history may not start, even if its window grows.
    pub fn floor(&self) -> UnixSeconds {
        self.extension.get().map_or(0, |extension| extension.floor)
    }

    pub fn segments(&self) -> &[Box<[u8]>] {
        self.extension
            .get()
            .map_or(&[], |extension| &extension.segments)
    }

    pub fn find_segment(&self, number: IntervalNumber) -> Option<&[u8]> {
        Some(self.segments().get(self.search_segment(number).ok()?)?)
    }

    /// Returns the usage of the interval of the last write.
    pub fn get_usage(&self) -> Usage {
        let extension = self.extension.get();
        let mut usage = extension.map_or_else(Usage::default, |extension| extension.usage.clone());
        usage.by_grant.add(self.first_usage.0, self.first_usage.1);
        usage
    }

    #[inline]
    pub fn has_usage(&self) -> bool {
        let extension = self.extension.get();
        self.first_usage.1 != 0 || extension.is_some_and(|extension| !extension.usage.is_empty())
    }

    pub fn get_usage_total(&self) -> i128 {
        let extension = self.extension.get();
        let others = extension.map_or(0, |extension| extension.usage.by_grant.total());
        others.saturating_add(self.first_usage.1.into())
    }

    pub fn get_scoped_usage(&self, scope: Scope) -> u64 {
        let extension = self.extension.get();
        extension.map_or(0, |extension| extension.usage.by_scope.get(scope))
    }

    /// Passes the cache to `visit`. Not reentrant.
    pub fn with_replayed_credit<T>(
        &self,
        visit: impl FnOnce(&mut Option<Box<ReplayedCredit>>) -> T,
    ) -> T {
        let extension = self.extension.get_or_init(Box::default);
        visit(&mut extension.replayed_credit.borrow_mut())
    }

    pub fn add_replay_steps(&self, count: usize) {
        let steps = &self.extension.get_or_init(Box::default).replay_steps;
        steps.set(steps.get().saturating_add(count));
    }

    pub fn take_replay_steps(&self) -> usize {
        let extension = self.extension.get();
        extension.map_or(0, |extension| extension.replay_steps.take())
    }

    pub fn begin_interval(&mut self, number: IntervalNumber, start: UnixSeconds) {
        (self.number, self.start) = (number, start.max(1));
        self.first_usage = (0, 0);
        if let Some(extension) = self.extension.get_mut() {
            extension.usage = Usage::default();
        }
        self.compact();
    }

    #[inline]
    pub fn add_usage(&mut self, serial: u32, amount: u64) {
        let (first_serial, first_amount) = self.first_usage;
        if serial == first_serial || !self.has_usage() {
            self.first_usage = (serial, first_amount.wrapping_add(amount));
        } else {
            self.edit_extension(|extension| extension.usage.by_grant.add(serial, amount));
        }
    }

    pub fn add_scoped_usage(&mut self, scope: Scope, amount: u64) {
        self.edit_extension(|extension| extension.usage.by_scope.add(scope, amount));
    }

    /// Inserts the encoded segment `record`, replacing any with the same number.
    pub fn put_segment(&mut self, record: &[u8]) {
        let found = self.search_segment(SegmentHeader::decode_number(record));
        self.edit_extension(|Extension { segments, .. }| match found {
            Ok(index) => _ = segments.get_mut(index).map(|old| *old = record.into()),
            Err(index) => segments.insert(index, record.into()),
        });
        self.invalidate_cache();
    }

    pub fn drop_segments_before(&mut self, number: IntervalNumber) {
        if let Some(Extension { segments, .. }) = self.extension.get_mut().map(Box::as_mut) {
            let count = segments.partition_point(|old| SegmentHeader::decode_number(old) < number);
            segments.drain(..count);
        }
        self.compact();
    }

    pub fn raise_floor(&mut self, floor: UnixSeconds) {
        self.edit_extension(|extension| extension.floor = extension.floor.max(floor));
        self.compact();
    }

    /// Records a write at the monotonic time `time_ms`.
    #[inline]
    pub fn tick(&mut self, time_ms: Millis) {
        let has_begun = self.has_begun();
        if let Some(extension) = self.extension.get_mut() {
            // An older primary changes `used` without recording it here.
            let cache = extension.replayed_credit.get_mut();
            cache.take_if(|cache| time_ms < cache.computed_ms || !has_begun);
        }
    }

    pub fn invalidate_cache(&mut self) {
        if let Some(extension) = self.extension.get_mut() {
            *extension.replayed_credit.get_mut() = None;
        }
    }

    pub fn heap_bytes(&self) -> usize {
        let extension = self.extension.get().map_or(0, |_| size_of::<Extension>());
        let segments = self.segments().iter().map(|segment| segment.len());
        segments.fold(extension, usize::saturating_add)
    }

    /// Frees the extension if it has no data. Without segments, `start` can represent the floor.
    fn compact(&mut self) {
        self.invalidate_cache();
        let Some(extension) = self.extension.get_mut() else {
            return;
        };
        if extension.segments.is_empty() {
            self.start = self.start.max(std::mem::take(&mut extension.floor));
            if extension.usage.is_empty() {
                self.extension.take();
            }
        }
    }

    fn search_segment(&self, number: IntervalNumber) -> Result<usize, usize> {
        let segments = self.segments();
        // Appending is the most common case, and each probe is a cache miss.
        if segments
            .last()
            .is_none_or(|last| SegmentHeader::decode_number(last) < number)
        {
            return Err(segments.len());
        }
        segments.binary_search_by_key(&number, |segment| SegmentHeader::decode_number(segment))
    }

    fn edit_extension(&mut self, edit: impl FnOnce(&mut Extension)) {
        self.extension.get_or_init(Box::default);
        if let Some(extension) = self.extension.get_mut() {
            edit(extension);
        }
    }
}
