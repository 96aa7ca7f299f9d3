//! Calendar periods, counted from `FROM`. Only the time zone rules come from a library.

use jiff::civil::Date;
use jiff::tz::{Offset, TimeZone};
use jiff::{Timestamp, ZonedDateTime};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Time {
    pub unix: i64,
    /// A zone name, an offset in hours such as `-5`, or empty for Unix seconds.
    pub zone: &'static str,
}

impl Time {
    fn to_zoned(self) -> ZonedDateTime {
        let zone = match (self.zone, self.zone.parse()) {
            ("", _) => TimeZone::UTC,
            (_, Ok(hours)) => TimeZone::fixed(Offset::constant(hours)),
            (name, _) => TimeZone::get(name).unwrap(),
        };
        ZonedDateTime::new(Timestamp::from_second(self.unix).unwrap(), zone)
    }

    pub fn to_text(self) -> String {
        match self.zone {
            "" => self.unix.to_string(),
            name if name.contains('/') => self.to_zoned().to_string(),
            _ => self.to_zoned().strftime("%FT%T%:z").to_string(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Year,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Every(pub i64, pub Unit);

impl Every {
    /// Returns the same length in seconds, days or months.
    pub fn normalize(self) -> Self {
        match self {
            Self(n, Unit::Minute) => Self(n * 60, Unit::Second),
            Self(n, Unit::Hour) => Self(n * 3600, Unit::Second),
            Self(n, Unit::Week) => Self(n * 7, Unit::Day),
            Self(n, Unit::Year) => Self(n * 12, Unit::Month),
            normalized => normalized,
        }
    }

    /// Returns the start of the period with the zero-based index `count`.
    fn get_period_start(self, from: Time, count: i64) -> i64 {
        let Self(n, unit) = self.normalize();
        if count == 0 || unit == Unit::Second {
            return from.unix + n * count;
        }
        let first = from.to_zoned();
        let date = if unit == Unit::Day {
            first.date() + jiff::Span::new().days(n * count)
        } else {
            let months = i64::from(first.year()) * 12 + i64::from(first.month() - 1) + n * count;
            let date = |day| Date::new((months / 12) as i16, (months % 12 + 1) as i8, day).ok();
            (1..=first.day()).rev().find_map(date).unwrap()
        };
        first
            .time_zone()
            .to_timestamp(date.to_datetime(first.time()))
            .unwrap()
            .as_second()
    }

    /// Returns the start and end of the period that contains `time`, or else of the first period.
    pub fn get_period_bounds(self, from: Time, time: i64) -> (i64, i64) {
        let Self(n, unit) = self.normalize();
        let (unit_seconds, margin) = match unit {
            Unit::Second => (1, 0),
            Unit::Day => (86_400, 2),
            _ => (2_629_746, 1),
        };
        let mut count = ((time - from.unix) / (n * unit_seconds) - margin).max(0);
        while self.get_period_start(from, count + 1) <= time {
            count += 1;
        }
        (
            self.get_period_start(from, count),
            self.get_period_start(from, count + 1),
        )
    }
}
