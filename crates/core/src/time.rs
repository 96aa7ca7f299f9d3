//! Parsing of timestamps and durations.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use jiff::civil::{self, DateTime};
use jiff::fmt::temporal::{Pieces, PiecesOffset};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use serde::{Deserialize, Serialize};

use crate::{Error, parse_integer};

/// Unix time in milliseconds.
pub type Millis = i64;
/// Unix time in seconds.
pub type UnixSeconds = i64;

/// Greater than every valid time, in either unit.
pub const NEVER: i64 = i64::MAX;

/// The years 2000 to 9999.
const YEARS: RangeInclusive<UnixSeconds> = 946_684_800..=253_402_300_799;
/// `YEARS`, extended to cover every UTC offset.
pub(crate) const VALID_TIMES: RangeInclusive<UnixSeconds> =
    *YEARS.start() - 2 * DAY..=*YEARS.end() + 2 * DAY;
pub(crate) const DAY: i64 = 86_400;
/// The assumed maximum by which a change to a zone's rules shifts a local time, in seconds.
pub(crate) const MAX_ZONE_SHIFT: i64 = 2 * 3600;
pub(crate) const EPOCH: DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);

/// Converts to Unix seconds, rounding down.
pub fn unix(time: Millis) -> UnixSeconds {
    time.div_euclid(1000)
}

/// A duration from one second to ten years.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct Seconds(std::num::NonZeroU32);

impl Seconds {
    pub const MAX: i64 = 315_360_000;
    pub const HOUR: Self = Self::new(3600).unwrap();
    pub const DAY: Self = Self::new(DAY).unwrap();
    /// The TTL with which a key named after a date outlives that date in every time zone.
    pub const TWO_DAYS: Self = Self::new(2 * DAY).unwrap();

    pub const fn new(seconds: i64) -> Option<Self> {
        match std::num::NonZeroU32::new(seconds as u32) {
            Some(seconds_u32) if seconds > 0 && seconds <= Self::MAX => Some(Self(seconds_u32)),
            _ => None,
        }
    }

    pub fn get(self) -> i64 {
        self.0.get().into()
    }

    pub fn after(self, now: Millis) -> Millis {
        now.saturating_add(self.get().saturating_mul(1000))
    }
}

impl TryFrom<u32> for Seconds {
    type Error = Error;

    fn try_from(seconds: u32) -> Result<Self, Error> {
        Self::new(seconds.into()).ok_or(Error::OutOfRange("seconds", 1, Self::MAX))
    }
}

/// An instant, with the offset and zone that the client specified.
#[derive(Clone, Debug)]
pub struct ZonedTime {
    pub unix: UnixSeconds,
    /// The UTC offset in seconds.
    pub(crate) offset: i32,
    /// `None` for UTC and fixed offsets.
    pub(crate) zone: Option<TimeZone>,
}

impl ZonedTime {
    pub fn from_unix(unix: UnixSeconds) -> Self {
        Self {
            unix,
            offset: 0,
            zone: None,
        }
    }

    /// Parses whole Unix seconds, or RFC 3339 with an optional zone in brackets. Fractional seconds
    /// in RFC 3339 are truncated. The error describes the likely cause.
    pub fn parse(text: &[u8]) -> Result<Self, &'static str> {
        // As Unix seconds, YYYYMMDDhhmm would be a valid time after the year 8300.
        if matches!(text.len(), 12 | 14)
            && text.starts_with(b"20")
            && text.iter().all(u8::is_ascii_digit)
        {
            return Err(
                "it looks like a date and time without separators; write 2027-01-31T00:00:00Z",
            );
        }
        Self::parse_with(text, |zone, civil, offset| {
            let unix = to_unix_seconds(civil, offset);
            offset == offset_at(zone, unix)
                || offset == offset_of_local(zone, civil).seconds()
                || is_retired_offset(zone, offset, unix)
        })
    }

    /// Parses a time that an account formatted. Its offset is not validated, because the zone's
    /// rules may have changed since.
    pub fn parse_stored(text: &[u8]) -> Result<Self, &'static str> {
        Self::parse_with(text, |_, _, _| true)
    }

    /// Returns whether this is the time that was stored as `unix`, allowing for a change to the
    /// zone's rules. `offset` is the UTC offset at the time of storing, if known.
    pub(crate) fn matches_stored(&self, unix: UnixSeconds, offset: Option<i32>) -> bool {
        let shift = self.unix.saturating_sub(unix);
        let Some(zone) = self
            .zone
            .as_ref()
            .filter(|_| (1..=MAX_ZONE_SHIFT).contains(&shift.saturating_abs()))
        else {
            return shift == 0;
        };
        let implied = self.offset.saturating_add(shift as i32);
        offset.map_or_else(
            || is_retired_offset(zone, implied, unix),
            |offset| offset == implied,
        )
    }

    fn parse_with(text: &[u8], is_valid_offset: OffsetCheck) -> Result<Self, &'static str> {
        const INVALID_FORMAT: &str = "write Unix seconds, or a real day and time such as 2027-01-31T00:00:00Z or 2027-01-31T00:00[Asia/Shanghai]";
        const OUT_OF_RANGE: &str = "it must lie in the years 2000 to 9999";
        match parse_integer(text) {
            Some(unix) if YEARS.contains(&unix) => Ok(Self::from_unix(unix)),
            Some(20_000_101..=21_001_231) => {
                Err("it looks like a date; write 2027-01-31T00:00:00Z")
            }
            Some(0..=946_684_799) => Err("it looks like a duration; give the Unix time in seconds"),
            Some(1..) => Err("it looks like milliseconds; give the Unix time in seconds"),
            Some(_) => Err(OUT_OF_RANGE),
            None if text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.'))
                && text.contains(&b'.') =>
            {
                Err("it has a fraction; give whole Unix seconds")
            }
            None => {
                let pieces = Some(text)
                    .filter(|text| text.len() <= 100)
                    .ok_or(INVALID_FORMAT)?;
                let pieces = Pieces::parse(pieces).map_err(|_| INVALID_FORMAT)?;
                if pieces.date().year() < 2000 {
                    Err(OUT_OF_RANGE)
                } else {
                    Self::from_pieces(&pieces, is_valid_offset)
                }
            }
        }
    }

    fn from_pieces(pieces: &Pieces, is_valid_offset: OffsetCheck) -> Result<Self, &'static str> {
        let civil = pieces.date().to_datetime(pieces.time().unwrap_or_default());
        let zone = pieces.to_time_zone().map_err(|_| "its zone is unknown")?;
        let offset = match (pieces.to_numeric_offset(), &zone) {
            (Some(offset), _) => offset,
            (None, Some(zone)) => offset_of_local(zone, civil),
            (None, None) => {
                return Err(
                    "it has no zone or offset; write 2027-01-31T00:00Z, 2027-01-31T00:00+08:00 or 2027-01-31T00:00[Asia/Shanghai]",
                );
            }
        };
        let unix = to_unix_seconds(civil, offset.seconds());
        let Some(zone) = zone else {
            return Ok(Self {
                unix,
                offset: offset.seconds(),
                zone: None,
            });
        };

        let offset = match pieces.offset() {
            None => offset.seconds(),
            // `Z` specifies only the instant, so the zone determines the offset.
            Some(PiecesOffset::Zulu) => offset_at(&zone, unix),
            Some(_) if is_valid_offset(&zone, civil, offset.seconds()) => offset.seconds(),
            Some(_) => return Err("its offset is not the one that its zone has at that time"),
        };
        let is_named = zone
            .iana_name()
            .is_some_and(|name| !matches!(name, "UTC" | "Etc/UTC"));
        Ok(Self {
            unix,
            offset,
            zone: is_named.then_some(zone),
        })
    }
}

/// Validates an offset in seconds for a zone and a local time.
type OffsetCheck = fn(&TimeZone, DateTime, i32) -> bool;

pub(crate) fn offset_at(zone: &TimeZone, time: UnixSeconds) -> i32 {
    zone.to_offset(Timestamp::from_second(time).unwrap_or(Timestamp::MAX))
        .seconds()
}

/// Returns whether `zone` used `offset` in the 2 years before `time` but not in the year after. A
/// build with an older time zone database may still apply that offset.
pub(crate) fn is_retired_offset(zone: &TimeZone, offset: i32, time: UnixSeconds) -> bool {
    let had_offset = |months: i64| {
        offset_at(zone, time.saturating_add(months.saturating_mul(30 * DAY))) == offset
    };
    (-24..0).any(had_offset) && !(0..=12).any(had_offset)
}

/// Returns the offset of the local time `civil`. In a gap or fold, uses the offset before the
/// transition.
pub(crate) fn offset_of_local(zone: &TimeZone, civil: DateTime) -> Offset {
    match zone.to_ambiguous_timestamp(civil).offset() {
        AmbiguousOffset::Unambiguous { offset } => offset,
        AmbiguousOffset::Gap { before, .. } | AmbiguousOffset::Fold { before, .. } => before,
    }
}

/// Unlike `Timestamp`, this supports 9999-12-31, which clients use to mean "never".
pub(crate) fn to_unix_seconds(civil: DateTime, offset: i32) -> UnixSeconds {
    civil
        .duration_since(EPOCH)
        .as_secs()
        .saturating_sub(offset.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_each_time_format() {
        for (text, unix) in [
            ("1801324800", 1_801_324_800),
            ("2027-01-30T16:00:00Z", 1_801_324_800),
            ("2027-01-30t16:00:00.999z", 1_801_324_800),
            ("2027-01-31 00:00:00+08:00", 1_801_324_800),
            ("2027-01-31T00:00[asia/shanghai]", 1_801_324_800),
            ("2027-01-31T00:00+08:00[Asia/Shanghai]", 1_801_324_800),
            ("2027-01-30T16:00Z[Asia/Shanghai]", 1_801_324_800),
            ("9999-12-31T23:59:59Z", 253_402_300_799),
        ] {
            assert_eq!(
                ZonedTime::parse(text.as_bytes()).map(|time| time.unix),
                Ok(unix),
                "{text}"
            );
        }
    }

    #[test]
    fn parse_errors_describe_the_cause() {
        for (text, hint) in [
            ("1801324800000", "milliseconds"),
            ("20270131", "date"),
            ("202701310000", "without separators"),
            ("20270131000000", "without separators"),
            ("3600", "duration"),
            ("31536000", "duration"),
            ("1801324800.5", "fraction"),
            ("-1", "years"),
            ("1999-12-31T00:00Z", "years"),
            ("2027-01-31", "no zone"),
            ("2027-01-31T00:00", "no zone"),
            ("2027-01-31T00:00[Mars/Olympus]", "unknown"),
            ("2027-01-31T00:00+01:00[Asia/Shanghai]", "offset"),
            ("2027-02-30T00:00Z", "write"),
        ] {
            assert!(
                ZonedTime::parse(text.as_bytes())
                    .unwrap_err()
                    .contains(hint),
                "{text}"
            );
        }
    }
}
