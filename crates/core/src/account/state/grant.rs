//! A grant's terms, and its state at a given time.

#![expect(
    clippy::arithmetic_side_effects,
    reason = "sums of 64-bit numbers fit in 128 bits"
)]

use std::num::NonZeroU8;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

use crate::Amount;
use crate::account::types::entry::GrantSnapshot;
use crate::account::types::grant_name::GrantName;
use crate::account::types::scope::Scope;
use crate::schedule::{Period, Schedule};
use crate::time::{self, DAY, Millis, NEVER, UnixSeconds, ZonedTime};

/// The name of the grant that carries debt when no other grant can.
pub const DEBT_GRANT: &[u8] = b"debt";

/// How long an expired grant is retained after its last change, so that a delayed `GRANT` cannot
/// recreate it.
pub const TOMBSTONE_TTL_SECONDS: i64 = 30 * DAY;

/// Renewal requires no write: `used` is ignored once its period has ended.
#[derive(Clone, Debug)]
pub struct Grant {
    /// Identifies the grant in operations, holds and idempotency records.
    pub(in crate::account) serial: u32,
    pub name: GrantName,
    pub version: Amount,
    pub total: Amount,
    pub priority: u8,
    pub is_soft: bool,
    /// 0 if the grant has no start.
    pub from: UnixSeconds,
    /// [`NEVER`] if it has no end.
    pub until: UnixSeconds,
    pub(in crate::account) from_offset: Option<ZoneOffset>,
    pub(in crate::account) until_offset: Option<ZoneOffset>,
    pub(in crate::account) renewal: Option<Box<Renewal>>,
    pub(in crate::account) extension: Option<Box<Extension>>,
    pub(in crate::account) used: i64,
    /// A lower bound on the time at which the grant is evaluated, which guards against clock
    /// regression.
    pub(in crate::account) seen: UnixSeconds,
    /// The grant is not purged before this time.
    pub(in crate::account) retained_until: UnixSeconds,
}

#[derive(Clone, Debug)]
pub struct Renewal {
    pub schedule: Schedule,
    /// The period to which `used` belongs. Its end is stored because the zone's rules may change.
    pub period: Period,
}

/// What most grants do not need.
#[derive(Clone, Debug, Default)]
pub struct Extension {
    max_rollover: Amount,
    carried: Amount,
    scope: Scope,
    scope_name: Box<[u8]>,
}

/// The terms that an upsert can change and that affect billing. Field order is part of the stored
/// format.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Terms {
    total: Amount,
    max_rollover: Amount,
    from: UnixSeconds,
    until: UnixSeconds,
    priority: u8,
    is_soft: bool,
}

/// The UTC offset of a time in a named zone, in units of 15 minutes above -32 hours. One byte fits
/// in the padding of `Grant`.
#[derive(Clone, Copy, Debug)]
pub struct ZoneOffset(pub NonZeroU8);

/// Variant order is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Pending,
    Live,
    Expired,
}

/// A grant's state at one time. An expired grant remains in its last period. Field order is part of
/// the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantState {
    pub phase: Phase,
    pub period: Period,
    pub used: i64,
    pub carried: Amount,
}

/// Totals over an account's grants.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GrantTotals {
    /// The maximum that the credit can reach without a write.
    pub ceiling: i128,
    /// The debt of live and pending grants.
    pub debt: i128,
    /// The number of grants that count toward `MAX_GRANTS`.
    pub count: i64,
    /// The number of grants that count toward `MAX_RENEWING_GRANTS`.
    pub renewing_count: i64,
}

impl Grant {
    /// Creates an unused grant with no start, end or schedule.
    pub(in crate::account) fn new(serial: u32, name: &[u8], total: Amount) -> Self {
        Self {
            serial,
            name: name.into(),
            version: Amount::ZERO,
            total,
            priority: 0,
            is_soft: false,
            from: 0,
            until: NEVER,
            from_offset: None,
            until_offset: None,
            renewal: None,
            extension: None,
            used: 0,
            seen: 0,
            retained_until: 0,
        }
    }

    pub fn schedule(&self) -> Option<&Schedule> {
        self.renewal.as_ref().map(|renewal| &renewal.schedule)
    }

    pub fn renews(&self) -> bool {
        self.renewal.is_some()
    }

    /// Returns whether the grant is general and neither renews nor expires.
    pub(in crate::account) fn can_carry_debt(&self) -> bool {
        !self.renews() && self.until == NEVER && self.scope_id().is_general()
    }

    /// Returns the argument of `ROLLOVER`, or 0.
    pub fn max_rollover(&self) -> Amount {
        self.extension
            .as_ref()
            .map_or(Amount::ZERO, |extension| extension.max_rollover)
    }

    /// Returns the argument of `SCOPE`.
    pub fn scope(&self) -> Option<&[u8]> {
        let name = self
            .extension
            .as_ref()
            .map(|extension| &*extension.scope_name);
        name.filter(|name| !name.is_empty())
    }

    #[inline]
    pub(in crate::account) fn scope_id(&self) -> Scope {
        self.extension
            .as_ref()
            .map_or(Scope::GENERAL, |extension| extension.scope)
    }

    pub(in crate::account) fn store_scope(&mut self, name: &[u8]) {
        let extension = self.extension.get_or_insert_default();
        extension.scope = Scope::from_name(name);
        extension.scope_name = name.into();
    }

    pub(in crate::account) fn get_terms(&self) -> Terms {
        Terms {
            total: self.total,
            max_rollover: self.max_rollover(),
            from: self.from,
            until: self.until,
            priority: self.priority,
            is_soft: self.is_soft,
        }
    }

    /// Returns a copy of the grant with `terms`. A renewing grant's `from` is immutable.
    pub(in crate::account) fn with_terms(&self, terms: Terms) -> Self {
        let mut grant = Self {
            total: terms.total,
            from: if self.renews() { self.from } else { terms.from },
            until: terms.until,
            priority: terms.priority,
            is_soft: terms.is_soft,
            ..self.clone()
        };
        grant.store_rollover(terms.max_rollover, Amount::ZERO);
        grant
    }

    /// Returns the state as of the last change. Its `phase` is a placeholder.
    #[inline]
    pub(in crate::account) fn stored_state(&self) -> GrantState {
        GrantState {
            phase: Phase::Live,
            period: self
                .renewal
                .as_ref()
                .map_or(Period::UNBOUNDED, |renewal| renewal.period),
            used: self.used,
            carried: self
                .extension
                .as_ref()
                .map_or(Amount::ZERO, |extension| extension.carried),
        }
    }

    pub(in crate::account) fn store_period(&mut self, period: Period, carried: Amount) {
        if let Some(renewal) = &mut self.renewal {
            renewal.period = period;
        }
        self.store_rollover(self.max_rollover(), carried);
    }

    pub(in crate::account) fn store_rollover(&mut self, max: Amount, carried: Amount) {
        if self.renews() && (self.extension.is_some() || max.max(carried) > Amount::ZERO) {
            let extension = self.extension.get_or_insert_default();
            (extension.max_rollover, extension.carried) = (max, carried);
        }
    }

    #[inline]
    pub(in crate::account) fn state(&self, time: UnixSeconds) -> GrantState {
        self.advance(self.stored_state(), time.max(self.seen))
    }

    /// Advances `state` to `time`, assuming no usage in between.
    #[inline]
    pub(in crate::account) fn advance(
        &self,
        mut state: GrantState,
        time: UnixSeconds,
    ) -> GrantState {
        state.phase = match time {
            _ if time.max(self.from) >= self.until => Phase::Expired,
            _ if time < self.from => Phase::Pending,
            _ => Phase::Live,
        };
        let last_live = time.min(self.until.saturating_sub(1));
        if last_live >= state.period.end {
            self.renew(&mut state, last_live);
        }
        state
    }

    #[inline(never)]
    fn renew(&self, state: &mut GrantState, time: UnixSeconds) {
        if let Some(schedule) = self.schedule() {
            let period = schedule.period_after(self.from, state.period, time);
            state.carried = self.compute_rollover(state, period);
            state.period = period;
            state.used = 0;
        }
    }

    /// Returns false if the grant renews, and none of its periods begins at `start`.
    pub fn has_period_at(&self, start: UnixSeconds) -> bool {
        (self.schedule())
            .is_none_or(|schedule| schedule.resolve_period(self.from, start).start == start)
    }

    /// Returns what `state` carries into the later `period`, assuming no usage in between.
    pub(in crate::account) fn compute_rollover(
        &self,
        state: &GrantState,
        period: Period,
    ) -> Amount {
        let max = self.max_rollover();
        let Some(schedule) = self.schedule().filter(|_| max > Amount::ZERO) else {
            return Amount::ZERO;
        };
        let missed = schedule.periods_between(state.period.end, period.start);
        max.capped_at(self.remaining(state).max(0) + i128::from(missed) * self.total.to_i128())
    }

    /// Returns `total + carried - used`, which may be negative.
    #[inline]
    pub(in crate::account) fn remaining(&self, state: &GrantState) -> i128 {
        self.total.to_i128() + state.carried.to_i128() - i128::from(state.used)
    }

    /// Returns the amount that a charge can consume.
    #[inline]
    pub(in crate::account) fn credit(&self, state: &GrantState) -> i128 {
        if state.phase == Phase::Live {
            self.remaining(state).max(0)
        } else {
            0
        }
    }

    /// Returns whether the grant has credit or debt, or can gain either without a write. Most
    /// requests skip inactive grants.
    #[inline]
    pub(in crate::account) fn is_active(&self, state: &GrantState) -> bool {
        match state.phase {
            Phase::Pending => true,
            Phase::Live => self.renews() || self.remaining(state) != 0,
            Phase::Expired => false,
        }
    }

    /// Returns whether the grant has debt or future usage, which can cause a transfer without a
    /// write.
    #[inline]
    pub(in crate::account) fn has_pending_transfer(&self, time: UnixSeconds) -> bool {
        let has_debt = self.used > self.total.get() && !self.renews();
        let begins = self.from.max(self.stored_state().period.start);
        time.max(self.seen).max(self.from) < self.until
            && (has_debt || (time < begins && self.used != 0))
    }

    /// Returns the time at which the grant next starts, renews or expires.
    #[inline]
    pub(in crate::account) fn next_change(&self, state: &GrantState) -> UnixSeconds {
        match state.phase {
            Phase::Pending => self.from,
            Phase::Live => state.period.end.min(self.until),
            Phase::Expired => NEVER,
        }
    }

    /// Returns the boundaries of this grant at which the balance can fall: its expiry, a start with
    /// `USED`, and a renewal that gives less than is left. No other renewal can lower it.
    pub(in crate::account) fn list_credit_drops(&self) -> impl Iterator<Item = UnixSeconds> {
        let state = self.stored_state();
        let has_surplus = state.used < 0 || state.carried > self.max_rollover();
        let start = (state.used != 0).then_some(self.from);
        let renewal = has_surplus.then_some(state.period.end);
        let earlier = start.into_iter().chain(renewal);
        (earlier.filter(|time| *time < self.until)).chain([self.until])
    }

    /// Returns the sort key for the consumption order of live grants, lowest first. Names break
    /// ties.
    #[inline]
    pub(in crate::account) fn rank(&self, state: &GrantState) -> u64 {
        const LATEST: UnixSeconds = (1 << 56) - 1;
        (u64::from(self.priority) << 56) | self.next_change(state).clamp(0, LATEST).cast_unsigned()
    }

    #[inline]
    pub(in crate::account) fn totals(&self, state: &GrantState) -> GrantTotals {
        if !self.is_active(state) {
            return GrantTotals::default();
        }
        let remaining = self.remaining(state);
        let max_credit = if self.renews() {
            self.total.to_i128() + self.max_rollover().to_i128()
        } else {
            0
        };
        GrantTotals {
            ceiling: remaining.max(max_credit),
            debt: if self.renews() { 0 } else { -remaining.min(0) },
            count: (self.renews() || remaining > 0 || state.phase == Phase::Pending).into(),
            renewing_count: self.renews().into(),
        }
    }

    /// Prevents the grant from being evaluated before `time` again.
    pub(in crate::account) fn observe(&mut self, time: UnixSeconds) {
        self.seen = self.seen.max(time);
    }

    /// Retains the grant for `max(seconds, TOMBSTONE_TTL_SECONDS)` after `now`.
    #[inline]
    pub(in crate::account) fn extend_tombstone_ttl(&mut self, now: Millis, seconds: i64) {
        let changed = time::unix(now.saturating_add(999)).max(self.seen);
        let until = changed.saturating_add(seconds.max(TOMBSTONE_TTL_SECONDS));
        self.retained_until = self.retained_until.max(until);
    }

    /// Retains the grant past the `deadline` of a hold that retains some of its credit.
    pub(in crate::account) fn retain_until(&mut self, deadline: Millis) {
        self.retained_until = self.retained_until.max(time::unix(deadline) + 1);
    }

    pub(in crate::account) fn tombstone_deadline(&self) -> UnixSeconds {
        self.until
            .saturating_add(TOMBSTONE_TTL_SECONDS)
            .max(self.retained_until)
    }

    pub(in crate::account) fn is_purgeable(&self, time: UnixSeconds) -> bool {
        time.max(self.seen) >= self.tombstone_deadline()
    }

    pub(in crate::account) fn heap_bytes(&self) -> usize {
        let renewal = self.renewal.as_deref().map_or(0, size_of_val);
        let extension = self.extension.as_deref().map_or(0, size_of_val);
        size_of::<Self>() + self.name.len() + renewal + extension
    }

    pub(in crate::account) fn snapshot(&self, state: &GrantState) -> GrantSnapshot {
        let start = self
            .schedule()
            .and_then(|schedule| schedule.format_start(self.from));
        GrantSnapshot {
            name: (*self.name).into(),
            version: self.version,
            total: self.total,
            priority: self.priority,
            from: start.or_else(|| (self.from != 0).then(|| self.from.to_string())),
            until: Some(self.until).filter(|until| *until != NEVER),
            every: self.schedule().map(|schedule| schedule.every),
            is_soft: self.is_soft,
            rollover: Some(self.max_rollover()).filter(|max| *max > Amount::ZERO),
            carried: state.carried,
            period: state.period.start,
            used: state.used,
            scope: self.scope().map(Into::into),
        }
    }
}

impl ZoneOffset {
    const QUARTER: i32 = 900;
    const UTC: i32 = 128;

    /// Returns `None` if `time` has no named zone.
    pub fn of(time: &ZonedTime) -> Option<Self> {
        time.zone.as_ref().and(Self::from_seconds(time.offset))
    }

    pub fn from_seconds(seconds: i32) -> Option<Self> {
        NonZeroU8::new((seconds / Self::QUARTER + Self::UTC).try_into().ok()?).map(Self)
    }

    pub fn seconds(self) -> i32 {
        (i32::from(self.0.get()) - Self::UTC) * Self::QUARTER
    }
}

impl Add for GrantTotals {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            ceiling: self.ceiling + other.ceiling,
            debt: self.debt + other.debt,
            count: self.count + other.count,
            renewing_count: self.renewing_count + other.renewing_count,
        }
    }
}

impl Sub for GrantTotals {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self {
            ceiling: self.ceiling - other.ceiling,
            debt: self.debt - other.debt,
            count: self.count - other.count,
            renewing_count: self.renewing_count - other.renewing_count,
        }
    }
}
