//! Parses and prints the times of `show`, which are in UTC unless they state a zone.

use std::fmt;

use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ZonedDateTime, civil};
use serde::{Serialize, Serializer};

const SYNTAX_HINT: &str = "expected a time such as 2027-01-31, '2027-01-31 14:30', 14:30, \
    2027-01-31T14:30+08:00, today, yesterday, 2h, '3 days ago' or Unix seconds";

/// Unix milliseconds. It serializes as RFC 3339, and displays whole seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub i64);

impl Time {
    pub fn from_seconds(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let time = parse_timestamp(text, &Timestamp::now().to_zoned_datetime(TimeZone::UTC));
        time.map(|time| Self(time.as_millisecond()))
            .ok_or(SYNTAX_HINT)
    }

    pub fn to_rfc3339(self) -> String {
        format!("{:.3}", self.to_timestamp())
    }

    fn to_timestamp(self) -> Timestamp {
        Timestamp::from_millisecond(self.0).unwrap_or(Timestamp::MAX)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.to_timestamp().strftime("%F %T").fmt(f)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_rfc3339())
    }
}

fn parse_timestamp(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let text = text.trim();
    let lowercase = text.to_ascii_lowercase();
    let local = lowercase.trim_end_matches("utc").trim_end();
    let in_utc = |time: civil::DateTime| TimeZone::UTC.to_timestamp(time).ok();
    let (day, time_of_day) = local.split_once(' ').unwrap_or((local, "00:00"));
    let on_date = |date: civil::Date, time: &str| {
        // The parser needs two digits for the hour, and would take `12` for noon.
        let padding = if time.find(':')? == 1 { "0" } else { "" };
        in_utc(date.to_datetime(format!("{padding}{time}").parse().ok()?))
    };
    let has_offset = local.contains(['+', '-', '[']);
    match (day, text.trim_start_matches('@').parse::<u64>()) {
        ("now", _) if local == day => Some(now.timestamp()),
        ("today", _) if !has_offset => on_date(now.date(), time_of_day),
        ("yesterday", _) if !has_offset => on_date(now.date().yesterday().ok()?, time_of_day),
        (_, Ok(seconds @ 100_000_000..10_000_000_000)) => {
            Timestamp::from_second(seconds.cast_signed()).ok()
        }
        (_, Ok(ms @ 1_000_000_000_000..10_000_000_000_000)) => {
            Timestamp::from_millisecond(ms.cast_signed()).ok()
        }
        _ => (text.parse::<Timestamp>().ok())
            .or_else(|| Some(text.parse::<ZonedDateTime>().ok()?.timestamp()))
            .or_else(|| in_utc(local.parse().ok().filter(|_| !local.contains('['))?))
            .or_else(|| on_date(now.date(), local).filter(|_| !has_offset))
            .or_else(|| {
                let span: Span = local.parse().ok()?;
                Some(now.checked_sub(span.abs()).ok()?.timestamp())
            }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_absolute_and_relative_times() {
        let now: ZonedDateTime = "2027-03-10T12:00Z[UTC]".parse().unwrap();
        let parse = |text| parse_timestamp(text, &now).map(|time| time.to_string());
        for (text, expected) in [
            ("2027-01-31", "2027-01-31T00:00:00Z"),
            ("20270131", "2027-01-31T00:00:00Z"),
            ("2027-01-31 14:30", "2027-01-31T14:30:00Z"),
            (" 2027-01-31 14:30:05 UTC", "2027-01-31T14:30:05Z"),
            ("2027-01-31T14:30:05.123Z", "2027-01-31T14:30:05.123Z"),
            ("2027-01-31 14:30+08:00", "2027-01-31T06:30:00Z"),
            ("2027-01-31T14:30[Asia/Shanghai]", "2027-01-31T06:30:00Z"),
            ("9:15", "2027-03-10T09:15:00Z"),
            ("Today", "2027-03-10T00:00:00Z"),
            ("yesterday 18:00", "2027-03-09T18:00:00Z"),
            ("2h", "2027-03-10T10:00:00Z"),
            ("-90m", "2027-03-10T10:30:00Z"),
            ("3 days ago", "2027-03-07T12:00:00Z"),
            ("1 month", "2027-02-10T12:00:00Z"),
            ("1801353600", "2027-01-31T00:00:00Z"),
            ("1801353600001", "2027-01-31T00:00:00.001Z"),
        ] {
            assert_eq!(parse(text).as_deref(), Some(expected), "{text}");
        }
        for text in [
            "",
            "7",
            "12",
            "202701310000",
            "01/02/2027",
            "2027-02-30",
            "14:30+08:00",
            "2027-01-31T14:30[Asia/Nowhere]",
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
