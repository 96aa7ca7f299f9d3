//! The root of an account's state.

use std::cell::Ref;

use super::grant::{Grant, TOMBSTONE_TTL_SECONDS};
use super::hold_totals::HoldTotals;
use super::segment::SegmentHeader;
use super::{clock, grant_set, history, holds, idempotency_store, journal};
use crate::account::types::entry::Entry;
use crate::account::types::{Journaling, Settings};
use crate::protocol::Thresholds;
use crate::time::{self, DAY, Millis, UnixSeconds};

/// Optional components are boxed to minimize the size of a small account.
#[derive(Clone, Default)]
pub struct Account {
    pub(in crate::account) settings: Settings,
    /// The last write was made by 0.2.0, so catch-up is disabled until the next write.
    pub(in crate::account) uses_v1_rules: bool,
    pub(in crate::account) clock: clock::Clock,
    pub(in crate::account) grants: grant_set::GrantSet,
    pub(in crate::account) ids: idempotency_store::IdempotencyStore,
    pub(in crate::account) holds: Option<Box<holds::Holds>>,
    pub(in crate::account) history: history::History,
    pub(in crate::account) journal: Option<Box<journal::Journal>>,
}

impl Account {
    pub fn has_journal(&self) -> bool {
        self.settings.journaling != Journaling::Off
    }

    /// Returns the alert thresholds, or `None` if the account has none.
    #[inline]
    pub fn get_alerts(&self) -> Option<&Thresholds> {
        Some(&self.journal.as_ref()?.extras()?.alerts).filter(|alerts| !alerts.is_empty())
    }

    /// Returns whether clients must take the account for missing.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.journal
            .as_ref()
            .is_some_and(|journal| journal.is_closed)
    }

    /// Returns whether an entry of the kind `close` is pending.
    pub fn is_closing(&self) -> bool {
        self.journal
            .as_ref()
            .is_some_and(|journal| journal.closed_entry_count > 0)
    }

    /// Returns when `OPEN` last changed the settings of an account with a journal, or 0.
    pub fn get_settings_changed_ms(&self) -> Millis {
        let extras = self.journal.as_ref().and_then(|journal| journal.extras());
        extras.map_or(0, |extras| extras.settings_changed_ms)
    }

    /// Iterates over the keys under which the oldest entries were made, each with their number.
    pub fn former_keys(&self) -> impl Iterator<Item = (&[u8], usize)> {
        let keys = self
            .journal
            .iter()
            .flat_map(|journal| journal.former_keys());
        keys.map(|former| (&*former.key, former.entry_count))
    }

    /// Iterates over the unacknowledged journal entries, oldest first.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.journal.iter().flat_map(|journal| journal.entries())
    }

    pub fn entry_count(&self) -> usize {
        self.journal.as_ref().map_or(0, |journal| journal.len())
    }

    /// Returns the work of the replays since the last call: for each, the boundaries that it
    /// crossed times the grants that it loaded.
    #[inline]
    pub fn take_replay_steps(&self) -> usize {
        self.history.take_replay_steps()
    }

    /// Returns the totals of the live holds, or `None` if the account has no holds.
    #[inline]
    pub(in crate::account) fn get_hold_totals(&self, now: Millis) -> Option<Ref<'_, HoldTotals>> {
        let holds = self.holds.as_ref()?;
        Some(holds.get_totals(self.clock.monotonic_ms(now)))
    }

    #[inline]
    pub(in crate::account) fn get_hold_count(&self, now: Millis) -> usize {
        self.get_hold_totals(now).map_or(0, |holds| holds.count)
    }

    /// Returns the sum of the live holds' amounts.
    #[inline]
    pub(in crate::account) fn get_held(&self, now: Millis) -> i128 {
        let holds = self.get_hold_totals(now);
        holds.map_or(0, |holds| holds.amount.saturating_add(holds.retained))
    }

    /// Returns whether a grant may have started, renewed or expired since the last write.
    #[inline]
    pub(in crate::account) fn has_unwritten_boundary(&self, now: Millis) -> bool {
        let (written, time) = (self.clock.last_write(), self.clock.calendar_seconds(now));
        time > written && !self.uses_v1_rules && self.grants.find_next_boundary(written) <= time
    }

    /// Returns the time back to which the history reaches, unless it has too many boundaries: the
    /// longest of a day, `REMEMBER` and the age of the oldest live hold.
    pub(in crate::account) fn get_window_start(&self, now: Millis) -> UnixSeconds {
        let length = self.settings.id_retention.get().max(DAY);
        let start = self.clock.calendar_seconds(now).saturating_sub(length);
        let holds = self.get_hold_totals(now);
        let oldest_hold = holds.and_then(|holds| holds.find_oldest_long_lived());
        start
            .max(self.history.floor())
            .min(oldest_hold.map_or(time::NEVER, time::unix))
    }

    /// Returns a test for the grants whose tombstone has ended, and to which no history refers.
    pub(in crate::account) fn create_purge_filter(&self, now: Millis) -> impl Fn(&Grant) -> bool {
        let (time, latest_expiry) = self.get_purge_limits(now);
        move |grant| grant.is_purgeable(time) && grant.until <= latest_expiry
    }

    /// Iterates over the grants that pass `create_purge_filter`.
    pub(in crate::account) fn iter_purgeable(&self, now: Millis) -> impl Iterator<Item = &Grant> {
        let (time, latest_expiry) = self.get_purge_limits(now);
        (self.grants.purgeable(time)).filter(move |grant| grant.until <= latest_expiry)
    }

    /// Returns the time at which to evaluate tombstones, and the latest `until` of a grant to which
    /// the history cannot refer. The first implies the second, except after a clock regression.
    fn get_purge_limits(&self, now: Millis) -> (UnixSeconds, UnixSeconds) {
        let window_start = self.get_window_start(now);
        let segments = self.history.segments().iter();
        // After a clock regression, a later segment can start earlier.
        let latest_expiry = segments
            .map(|segment| SegmentHeader::decode(segment))
            .skip_while(|header| header.end < window_start)
            .map(|header| header.start)
            .fold(window_start.saturating_sub(1), UnixSeconds::min);
        let time = self.clock.calendar_seconds(now);
        (
            time.min(latest_expiry.saturating_add(TOMBSTONE_TTL_SECONDS)),
            latest_expiry,
        )
    }

    /// Returns the grant `name`, unless its tombstone has expired.
    pub(in crate::account) fn find_grant(&self, name: &[u8], now: Millis) -> Option<&Grant> {
        let grant = self.grants.with_name(name)?;
        let is_purgeable = grant.is_purgeable(self.clock.calendar_seconds(now))
            && self.create_purge_filter(now)(grant);
        (!is_purgeable).then_some(grant)
    }

    /// Estimates the heap usage in bytes.
    pub fn heap_bytes(&self) -> usize {
        let holds = self.holds.as_ref().map_or(0, |holds| holds.heap_bytes());
        let journal = self
            .journal
            .as_ref()
            .map_or(0, |journal| journal.heap_bytes());
        [
            self.grants.heap_bytes(),
            self.ids.heap_bytes(),
            holds,
            self.history.heap_bytes(),
            journal,
        ]
        .iter()
        .sum()
    }

    /// Estimates the number of allocations that dropping the account frees.
    pub fn allocation_count(&self) -> usize {
        let holds = self.holds.as_ref().map_or(0, |holds| holds.len());
        let journal = self
            .journal
            .as_ref()
            .map_or(0, |journal| journal.allocation_count());
        [
            1,
            self.grants.len(),
            self.ids.allocation_count(),
            self.history.segments().len(),
            holds,
            journal,
        ]
        .iter()
        .sum()
    }
}
