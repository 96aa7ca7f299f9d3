//! An account's holds. An expired hold stops counting immediately, and is freed lazily.

use std::borrow::Cow;
use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::slice;

use super::hold_totals::HoldTotals;
use crate::account::types::hold::Hold;
use crate::account::types::idempotency::{Allocation, IdDigest, IntervalAmount};
use crate::account::types::scope::Scope;
use crate::time::{Millis, NEVER};

#[derive(Clone, Default)]
pub struct Holds {
    deadlines: BTreeMap<IdDigest, Millis>,
    by_deadline: BTreeMap<Key, Value>,
    /// Cached totals of the holds that were live at the given time, updated incrementally. Not
    /// persisted.
    totals: RefCell<(Millis, HoldTotals)>,
}

/// Packed, because an account may have 100,000 holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(Rust, packed(4))]
struct Key {
    deadline: Millis,
    digest: IdDigest,
}

#[derive(Clone)]
struct Value {
    id: Box<[u8]>,
    created: Millis,
    /// The only increment, unless there is an extension.
    increment: IntervalAmount,
    extension: Option<Box<Extension>>,
}

/// What most holds do not need.
#[derive(Clone)]
struct Extension {
    scope: Scope,
    increments: Box<[IntervalAmount]>,
    retained: Box<[Allocation]>,
}

impl Key {
    /// Returns the greatest key with deadline `time`.
    fn last_at(time: Millis) -> Self {
        Self {
            deadline: time,
            digest: IdDigest::MAX,
        }
    }
}

impl Value {
    #[inline]
    fn new(hold: &Hold) -> Self {
        let is_plain =
            hold.scope.is_general() && hold.increments.len() == 1 && hold.retained.is_empty();
        let extension = || {
            Box::new(Extension {
                scope: hold.scope,
                increments: (*hold.increments).into(),
                retained: (*hold.retained).into(),
            })
        };
        Self {
            id: hold.id.into(),
            created: hold.created,
            increment: hold.increments.first().copied().unwrap_or_default(),
            extension: (!is_plain).then(extension),
        }
    }

    #[inline]
    fn to_hold(&self, deadline: Millis) -> Hold<'_> {
        let (scope, increments, retained) = match &self.extension {
            Some(extension) => (
                extension.scope,
                &*extension.increments,
                &*extension.retained,
            ),
            None => (Scope::GENERAL, slice::from_ref(&self.increment), &[][..]),
        };
        Hold {
            id: &self.id,
            deadline,
            created: self.created,
            scope,
            increments: increments.into(),
            retained: Cow::Borrowed(retained),
        }
    }
}

impl Holds {
    pub fn len(&self) -> usize {
        self.deadlines.len()
    }

    /// Returns the totals of the holds that are live at `time`. Overlapping calls must pass the
    /// same `time`.
    #[inline]
    pub fn get_totals(&self, time: Millis) -> Ref<'_, HoldTotals> {
        if let Ok(mut cache) = self.totals.try_borrow_mut() {
            let (cached_time, totals) = &mut *cache;
            let (early, late) = (time.min(*cached_time), time.max(*cached_time));
            if early < late && late >= self.first_deadline() {
                let sign = if *cached_time < time { -1 } else { 1 };
                let between = (Excluded(Key::last_at(early)), Included(Key::last_at(late)));
                for (key, value) in self.by_deadline.range(between) {
                    totals.add_hold(sign, &value.to_hold(key.deadline));
                }
            }
            *cached_time = time;
        }
        Ref::map(self.totals.borrow(), |(_, totals)| totals)
    }

    pub fn contains(&self, digest: IdDigest, time: Millis) -> bool {
        self.deadlines
            .get(&digest)
            .is_some_and(|deadline| *deadline > time)
    }

    /// Returns the hold for `digest`, if it is live at `time`.
    #[inline]
    pub fn get(&self, digest: IdDigest, time: Millis) -> Option<Hold<'_>> {
        let deadline = *self
            .deadlines
            .get(&digest)
            .filter(|deadline| **deadline > time)?;
        let value = self.by_deadline.get(&Key { deadline, digest })?;
        Some(value.to_hold(deadline))
    }

    /// Iterates by deadline over the holds that are live at `time`, or over all if `time` is
    /// `None`.
    pub fn iter(&self, time: Option<Millis>) -> impl Iterator<Item = Hold<'_>> {
        let start = time.map_or(Unbounded, |time| Excluded(Key::last_at(time)));
        self.by_deadline
            .range((start, Unbounded))
            .map(|(key, value)| value.to_hold(key.deadline))
    }

    pub fn first_deadline(&self) -> Millis {
        self.by_deadline
            .first_key_value()
            .map_or(NEVER, |(key, _)| key.deadline)
    }

    pub fn put(&mut self, hold: &Hold) {
        let (digest, deadline) = (IdDigest::of(hold.id), hold.deadline);
        if let Some(old) = self.deadlines.insert(digest, deadline) {
            self.remove_from_indexes(old, digest);
        }
        self.update_totals(1, hold);
        self.by_deadline
            .insert(Key { deadline, digest }, Value::new(hold));
    }

    pub fn remove(&mut self, digest: IdDigest) {
        if let Some(deadline) = self.deadlines.remove(&digest) {
            self.remove_from_indexes(deadline, digest);
        }
    }

    /// Frees up to `max_count` holds that have expired at `time`. Returns the number freed.
    pub fn sweep(&mut self, time: Millis, max_count: usize) -> usize {
        let mut free_first = || {
            let first = *self.by_deadline.first_key_value()?.0;
            (first.deadline <= time).then(|| self.remove(first.digest))
        };
        (0..max_count).map_while(|_| free_first()).count()
    }

    pub fn heap_bytes(&self) -> usize {
        /// Two entries in partly filled B-tree nodes, and an ID of typical length.
        const BYTES_PER_HOLD: usize = 180;
        self.len().saturating_mul(BYTES_PER_HOLD)
    }

    fn remove_from_indexes(&mut self, deadline: Millis, digest: IdDigest) {
        if let Some(value) = self.by_deadline.remove(&Key { deadline, digest }) {
            self.update_totals(-1, &value.to_hold(deadline));
        }
    }

    #[inline]
    fn update_totals(&mut self, sign: i8, hold: &Hold) {
        let (cached_time, totals) = self.totals.get_mut();
        if hold.deadline > *cached_time {
            totals.add_hold(sign, hold);
        }
    }
}
