//! The working copy of an account's history, and the window that limits it.

use smallvec::SmallVec;

use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::state::segment::{Segment, SegmentHeader, Usage};
use crate::account::types::IntervalNumber;
use crate::account::types::idempotency::Allocation;
use crate::account::types::scope::Scope;
use crate::codec;
use crate::protocol::MAX_HISTORY_BOUNDARIES;
use crate::time::{Millis, UnixSeconds};

pub struct Timeline<'a> {
    account: &'a Account,
    now: Millis,
    /// The stored segments that have been neither dropped nor undone.
    stored: &'a [Box<[u8]>],
    /// The segments that follow those.
    rewritten: SmallVec<Segment, 1>,
    /// The current interval.
    number: IntervalNumber,
    start: UnixSeconds,
    usage: Usage,
    /// Whether `usage` only adds to the stored usage, which a charge then need not read.
    is_usage_partial: bool,
    is_origin_changed: bool,
}

impl<'a> Timeline<'a> {
    /// `start` applies only to an account without a history.
    #[inline(always)]
    pub fn new(account: &'a Account, now: Millis, start: UnixSeconds) -> Self {
        let history = &account.history;
        Self {
            account,
            now,
            stored: history.segments(),
            rewritten: SmallVec::new(),
            number: history.number(),
            start: if history.has_begun() {
                history.start()
            } else {
                start
            },
            usage: Usage::default(),
            is_usage_partial: true,
            is_origin_changed: false,
        }
    }

    pub fn number(&self) -> IntervalNumber {
        self.number
    }

    pub fn start(&self) -> UnixSeconds {
        self.start
    }

    pub fn get_window_start(&self) -> UnixSeconds {
        self.account.get_window_start(self.now)
    }

    pub fn add_replay_steps(&self, count: usize) {
        self.account.history.add_replay_steps(count);
    }

    /// Returns the number of the oldest interval that the limit on boundaries allows.
    pub fn get_min_number(&self) -> IntervalNumber {
        self.number.saturating_sub(MAX_HISTORY_BOUNDARIES as u64)
    }

    pub fn iter_headers(&self) -> impl DoubleEndedIterator<Item = SegmentHeader> {
        let stored = self.stored.iter().map(|old| SegmentHeader::decode(old));
        stored.chain(self.rewritten.iter().map(|segment| segment.header))
    }

    /// Returns the start of the oldest segment, or else of the current interval.
    pub fn get_oldest_start(&self) -> UnixSeconds {
        let oldest = self.iter_headers().next();
        oldest.map_or(self.start, |header| header.start)
    }

    /// Returns whether the current interval is the only one, and has no usage.
    pub fn is_empty(&self) -> bool {
        self.stored.is_empty()
            && self.rewritten.is_empty()
            && self.usage.is_empty()
            && !(self.is_usage_partial && self.account.history.has_usage())
    }

    /// Records usage in the current interval.
    #[inline]
    pub fn add_usage(&mut self, scope: Scope, allocations: &[Allocation]) {
        let get_amount = |allocation: &Allocation| allocation.amount.get().cast_unsigned();
        (self.usage.by_grant).extend(
            allocations
                .iter()
                .map(|part| (part.serial, get_amount(part))),
        );
        if !scope.is_general() {
            let amount = allocations
                .iter()
                .map(get_amount)
                .fold(0, u64::wrapping_add);
            self.usage.by_scope.add(scope, amount);
        }
    }

    /// If the request only adds `amount` for grant `serial` to the stored interval, leaves storing
    /// that to the caller and returns true.
    #[inline]
    pub fn take_added_usage(&mut self, serial: u32, amount: u64) -> bool {
        self.is_usage_partial
            && self.account.history.has_begun()
            && self.usage.by_grant.remove_if_equal(serial, amount)
    }

    /// Removes and returns the usage of the current interval.
    pub fn take_usage(&mut self) -> Usage {
        let mut usage = std::mem::take(&mut self.usage);
        if std::mem::take(&mut self.is_usage_partial) {
            let added = std::mem::replace(&mut usage, self.account.history.get_usage());
            if !added.is_empty() {
                usage.by_grant.extend(added.by_grant.iter());
                usage.by_scope.extend(added.by_scope.iter());
            }
        }
        usage
    }

    pub fn set_current(&mut self, number: IntervalNumber, start: UnixSeconds, usage: Usage) {
        (self.number, self.start) = (number, start);
        self.usage = usage;
        self.is_usage_partial = false;
    }

    pub fn push_segment(&mut self, segment: Segment) {
        self.rewritten.push(segment);
    }

    pub fn pop_segment(&mut self) -> Option<Segment> {
        self.rewritten
            .pop()
            .or_else(|| codec::decode_exact(self.stored.split_off_last()?))
    }

    /// Records that the state at the start of the history has changed, which no segment shows.
    pub fn mark_origin_changed(&mut self) {
        self.is_origin_changed = true;
    }

    /// Starts a new history at `start`.
    pub fn restart(&mut self, start: UnixSeconds) {
        self.stored = &[];
        self.rewritten.clear();
        self.set_current(self.number.saturating_add(1), start, Usage::default());
    }

    /// Drops the segments that have no interval in the history.
    pub fn prune(&mut self) {
        let (min_number, window_start) = (self.get_min_number(), self.get_window_start());
        let expired_count = self
            .iter_headers()
            .take_while(|header| header.next_number() <= min_number || header.end < window_start)
            .count();
        let stored_count = expired_count.min(self.stored.len());
        self.stored = self.stored.get(stored_count..).unwrap_or_default();
        self.rewritten.drain(..expired_count - stored_count);
    }

    /// Appends the operations that make the stored history equal to this one.
    #[inline]
    pub fn commit(&self, builder: &mut ChangeBuilder) {
        let history = &self.account.history;
        let is_stored = self.is_usage_partial && history.has_begun();
        if !(is_stored && self.usage.is_empty()) {
            self.commit_interval(builder);
        }
        if self.is_origin_changed
            || !self.rewritten.is_empty()
            || self.stored.len() != history.segments().len()
        {
            self.commit_segments(builder);
        }
    }

    fn commit_interval(&self, builder: &mut ChangeBuilder) {
        let history = &self.account.history;
        let is_new_interval = self.number != history.number() || !history.has_begun();
        if is_new_interval {
            builder.push(&Operation::BeginInterval {
                number: self.number,
                start: self.start,
            });
        }
        if is_new_interval || self.is_usage_partial {
            let Usage { by_grant, by_scope } = &self.usage;
            builder.push_all(Operation::add_usage(by_grant.iter(), by_scope.iter()));
        } else {
            let old = history.get_usage();
            builder.push_all(Operation::add_usage(
                self.usage.by_grant.subtract(&old.by_grant),
                self.usage.by_scope.subtract(&old.by_scope),
            ));
        }
    }

    fn commit_segments(&self, builder: &mut ChangeBuilder) {
        let old = self.account.history.segments();
        let first = self.iter_headers().next();
        let first = first.map_or(self.number, |header| header.number);
        let is_pruned = |old: &[u8]| SegmentHeader::decode_number(old) < first;
        for segment in &self.rewritten {
            let record = codec::encode_to_buffer(segment);
            if self.account.history.find_segment(segment.header.number) != Some(&*record) {
                builder.push(&Operation::Segment(&record));
            }
        }
        // This comes last, because a history without segments discards its floor. The operation
        // also invalidates the cached replay.
        if self.is_origin_changed || old.first().is_some_and(|old| is_pruned(old)) {
            builder.push(&Operation::DropSegments { before: first });
        }
    }
}
