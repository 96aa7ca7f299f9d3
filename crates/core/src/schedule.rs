//! The periods of a renewing grant.

use std::cell::Cell;
use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Span};
use serde::{Deserialize, Serialize};

use crate::time::{self, DAY, EPOCH, MAX_ZONE_SHIFT, NEVER, UnixSeconds, VALID_TIMES, ZonedTime};
use crate::{Error, Result, parse_integer};

/// The length of a period, normalized so that `1 WEEK` equals `7 DAYS`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Interval {
    Seconds(NonZeroU32),
    Days(NonZeroU32),
    Months(NonZeroU32),
}

impl Interval {
    /// `unit` is singular or plural, and case-insensitive.
    pub fn new(n: i64, unit: &[u8]) -> Result<Self> {
        type Unit = (&'static str, fn(NonZeroU32) -> Interval, u32);
        const UNITS: [Unit; 7] = [
            ("SECOND", Interval::Seconds, 1),
            ("MINUTE", Interval::Seconds, 60),
            ("HOUR", Interval::Seconds, 3600),
            ("DAY", Interval::Days, 1),
            ("WEEK", Interval::Days, 7),
            ("MONTH", Interval::Months, 1),
            ("YEAR", Interval::Months, 12),
        ];
        let unit = unit
            .strip_suffix(b"s")
            .or(unit.strip_suffix(b"S"))
            .unwrap_or(unit);
        let (_, every, factor) = UNITS
            .iter()
            .find(|(name, ..)| unit.eq_ignore_ascii_case(name.as_bytes()))
            .ok_or(Error::Syntax(
                "the unit must be SECOND, MINUTE, HOUR, DAY, WEEK, MONTH or YEAR",
            ))?;
        let length = u32::try_from(n)
            .ok()
            .and_then(|n| NonZeroU32::new(n.checked_mul(*factor)?));
        let max_count = u32::MAX.checked_div(*factor).unwrap_or(0);
        length
            .map(every)
            .ok_or(Error::OutOfRange("EVERY", 1, max_count.into()))
    }

    /// Returns the mean length, which is exact for `Seconds`.
    fn mean_seconds(self) -> i64 {
        let (n, unit) = match self {
            Self::Seconds(n) => (n, 1),
            Self::Days(n) => (n, DAY),
            Self::Months(n) => (n, 2_629_746),
        };
        i64::from(n.get()).saturating_mul(unit)
    }
}

impl FromStr for Interval {
    type Err = Error;

    /// Parses the output of `Display`: a count, a space and a unit.
    fn from_str(text: &str) -> Result<Self> {
        let (count, unit) = text.split_once(' ').unwrap_or((text, ""));
        let count = parse_integer(count.as_bytes()).ok_or(Error::NotInteger("every"))?;
        Self::new(count, unit.as_bytes())
    }
}

impl fmt::Display for Interval {
    /// Uses the syntax of the `EVERY` option.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Seconds(n) => write!(f, "{n} SECOND"),
            Self::Days(n) => write!(f, "{n} DAY"),
            Self::Months(n) => write!(f, "{n} MONTH"),
        }
    }
}

/// The half-open interval `start..end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub start: UnixSeconds,
    pub end: UnixSeconds,
}

impl Period {
    /// The single period of a non-renewing grant.
    pub const UNBOUNDED: Self = Self {
        start: 0,
        end: NEVER,
    };
}

/// Computes periods from a start time `from`, which the grant stores.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub every: Interval,
    /// The UTC offset of `from` in seconds. It applies to all periods if there is no zone.
    pub(crate) offset: i32,
    /// `Err` contains the name of a zone missing from the bundled database, or is empty for no
    /// zone.
    zone: std::result::Result<TimeZone, Box<str>>,
    /// The last computed period. Calendar arithmetic is expensive relative to a charge.
    cached_period: Cell<Period>,
}

impl Schedule {
    pub fn new(every: Interval, from: &ZonedTime) -> Self {
        let (offset, zone) = match every {
            Interval::Seconds(_) => (0, None),
            _ => (from.offset, from.zone.clone()),
        };
        Self {
            every,
            offset,
            zone: zone.ok_or_else(Box::default),
            cached_period: Cell::default(),
        }
    }

    /// Rebuilds a schedule from its stored fields.
    pub(crate) fn restore(every: Interval, offset: i32, zone: &str) -> Self {
        let known = TimeZone::get(zone)
            .ok()
            .filter(|known| known.iana_name() == Some(zone));
        Self {
            every,
            offset,
            zone: known.ok_or_else(|| zone.into()),
            cached_period: Cell::default(),
        }
    }

    /// Returns the IANA name, or an empty string for a fixed offset.
    pub(crate) fn zone_name(&self) -> &str {
        match &self.zone {
            Ok(zone) => zone.iana_name().unwrap_or_default(),
            Err(name) => name,
        }
    }

    /// Returns whether both schedules yield the same periods, given the same `from`.
    pub(crate) fn is_equivalent(&self, other: &Self) -> bool {
        self.every == other.every
            && self.zone_name() == other.zone_name()
            && (self.offset == other.offset || !self.zone_name().is_empty())
    }

    /// Formats `from` so that parsing it reproduces this schedule, regardless of the zone's rules.
    pub(crate) fn format_start(&self, from: UnixSeconds) -> Option<String> {
        let offset = Offset::from_seconds(self.offset).ok()?;
        let mut pieces = Pieces::from(self.local_start(from)?).with_offset(offset);
        if !self.zone_name().is_empty() {
            pieces = pieces.with_time_zone_name(self.zone_name());
        }
        Some(pieces.to_string())
    }

    /// Returns the zone name or else the UTC offset, for display.
    pub fn zone_label(&self) -> String {
        match (self.zone_name(), Offset::from_seconds(self.offset)) {
            ("", Ok(offset)) if offset != Offset::UTC => offset.to_string(),
            ("", _) => "UTC".to_owned(),
            (name, _) => name.to_owned(),
        }
    }

    /// Returns the period containing `time`, or the first period if `time < from`. The cache
    /// requires the same `from` in every call.
    #[inline]
    pub fn period(&self, from: UnixSeconds, time: UnixSeconds) -> Period {
        let (cached_period, time) = (
            self.cached_period.get(),
            time.min(*VALID_TIMES.end()).max(from),
        );
        if !(cached_period.start..cached_period.end).contains(&time) {
            self.cached_period.set(self.compute_period(from, time));
        }
        self.cached_period.get()
    }

    /// Returns the period containing `time`, where `time >= past.end`. If the zone's rules have
    /// changed so that `past` now ends later, returns the next period instead of repeating `past`.
    pub(crate) fn period_after(
        &self,
        from: UnixSeconds,
        past: Period,
        time: UnixSeconds,
    ) -> Period {
        let period = self.period(from, time);
        if period.start < past.start.midpoint(past.end) {
            self.period(from, period.end)
        } else {
            period
        }
    }

    /// Returns the period that began at `start`, possibly under earlier rules for the zone.
    pub(crate) fn period_starting_at(&self, from: UnixSeconds, start: UnixSeconds) -> Period {
        let shift = if self.zone.is_ok() { MAX_ZONE_SHIFT } else { 0 };
        let end = self.period(from, start.saturating_add(shift)).end;
        Period { start, end }
    }

    /// Resolves the argument of `PERIOD`. If `time` is a period's start under a retired offset, it
    /// remains that period's start, because SQL uses it as the period's key.
    pub(crate) fn resolve_period(&self, from: UnixSeconds, time: UnixSeconds) -> Period {
        let near = self.period(from, time.saturating_add(MAX_ZONE_SHIFT));
        let shift = near.start.saturating_sub(time);
        let is_old_start = |zone| {
            let offset = time::offset_at(zone, near.start).saturating_add(shift as i32);
            shift.saturating_abs() <= MAX_ZONE_SHIFT && time::is_retired_offset(zone, offset, time)
        };
        if self.zone.as_ref().is_ok_and(is_old_start) {
            Period {
                start: time,
                ..near
            }
        } else {
            self.period(from, time)
        }
    }

    /// Returns the number of periods between the boundaries `earlier` and `later`. Month and day
    /// lengths vary too little to affect the rounding.
    pub(crate) fn periods_between(&self, earlier: UnixSeconds, later: UnixSeconds) -> i64 {
        let length = self.every.mean_seconds();
        let span = later.saturating_sub(earlier).saturating_add(length / 2);
        span.checked_div(length).unwrap_or(0).max(0)
    }

    #[expect(
        clippy::arithmetic_side_effects,
        reason = "times are within `TIMES`, and lengths above 0"
    )]
    fn compute_period(&self, from: UnixSeconds, time: UnixSeconds) -> Period {
        let mut number = (time - from) / self.every.mean_seconds();
        let mut start = self.period_start(from, number);
        while start > time && number > 0 {
            number -= 1;
            start = self.period_start(from, number);
        }
        loop {
            let end = self.period_start(from, number + 1);
            if end > time {
                return Period { start, end };
            }
            number += 1;
            start = end;
        }
    }

    /// Returns the start of period `number`. Each is computed from `from`, so January 31 is
    /// followed by February 28 and then March 31.
    fn period_start(&self, from: UnixSeconds, number: i64) -> UnixSeconds {
        let times = |n: NonZeroU32| number.saturating_mul(n.get().into());
        let span = match self.every {
            _ if number == 0 => return from,
            Interval::Seconds(n) => return from.saturating_add(times(n)),
            Interval::Days(n) => Span::new().try_days(times(n)),
            Interval::Months(n) => Span::new().try_months(times(n)),
        };
        let later = |first: DateTime| first.checked_add(span.ok()?).ok();
        let Some(civil) = self.local_start(from).and_then(later) else {
            return NEVER;
        };
        let zone = self.zone.as_ref();
        time::to_unix_seconds(
            civil,
            zone.map_or(self.offset, |zone| {
                time::offset_of_local(zone, civil).seconds()
            }),
        )
    }

    fn local_start(&self, from: UnixSeconds) -> Option<DateTime> {
        let since_epoch = SignedDuration::from_secs(from.saturating_add(self.offset.into()));
        EPOCH.checked_add(since_epoch).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unix(text: &str) -> UnixSeconds {
        ZonedTime::parse(text.as_bytes()).unwrap().unix
    }

    #[test]
    fn periods_follow_the_calendar_of_their_zone() {
        let table = "
            2027-01-31T00:00+08:00           MONTH 2027-02-28T00:00+08:00 2027-03-31T00:00+08:00
            2028-02-29T00:00Z                year  2031-02-28T00:00Z      2032-02-29T00:00Z
            2027-01-01T00:00[Europe/Berlin]  Days  2027-03-28T00:00+01:00 2027-03-29T00:00+02:00
            2027-01-01T02:30[Europe/Berlin]  DAY   2027-03-28T03:30+02:00 2027-03-29T02:30+02:00
            2027-01-01T02:30[Europe/Berlin]  DAY   2027-10-31T02:30+02:00 2027-11-01T02:30+01:00
            2011-12-01T00:00[Pacific/Apia]   DAY   2011-12-29T00:00-10:00 2011-12-31T00:00+14:00
            2027-01-01T00:00[Europe/Berlin]  HOUR  2027-03-28T01:00+01:00 2027-03-28T03:00+02:00";
        for line in table.trim().lines() {
            let [from, unit, start, end] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                panic!()
            };
            let from = ZonedTime::parse(from.as_bytes()).unwrap();
            let schedule = Schedule::new(Interval::new(1, unit.as_bytes()).unwrap(), &from);
            let (start, end) = (unix(start), unix(end));
            for time in [end - 1, start - 1, start, end, end - 1] {
                let period = schedule.period(from.unix, time);
                assert_eq!(
                    (period.start, period.end) == (start, end),
                    (start..end).contains(&time),
                    "{line}"
                );
            }
        }
    }

    #[test]
    fn last_period_is_unbounded() {
        let from = ZonedTime::parse(b"9999-12-01T00:00Z").unwrap();
        let schedule = Schedule::new(Interval::new(1, b"MONTH").unwrap(), &from);
        assert_eq!(schedule.period(from.unix, i64::MAX).end, NEVER);
    }

    #[test]
    fn preserves_unknown_zone_name() {
        let every = Interval::new(1, b"DAY").unwrap();
        assert_eq!(
            Schedule::restore(every, 0, "Mars/Olympus").zone_label(),
            "Mars/Olympus"
        );
    }
}
