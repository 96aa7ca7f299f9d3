//! The numeric and time types of the user's columns, and the expressions that access them.

use super::catalog::Column;
use super::dialect::Dialect::{self, Mariadb, Mysql, Postgres, Sqlite};

/// Separates Unix seconds from milliseconds: it is the year 5138 in one, and 1973 in the other.
const MIN_UNIX_MS: i64 = 100_000_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum NumberType {
    Integer,
    /// SQLite has no decimal type, and stores a fraction in such a column as a `Double`.
    Decimal,
    Double,
    Single,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TimeType {
    /// Holds Unix seconds.
    Integer,
    /// Has no zone, and is taken as UTC.
    Naive,
    /// Is converted from and to the session's zone.
    Zoned,
}

impl Column {
    /// Returns the type and its number of fractional digits, which is `None` if it is unlimited.
    pub fn get_number_type(&self, dialect: Dialect) -> Option<(NumberType, Option<i32>)> {
        let (base_type, arguments) = self.split_type_name();
        let digits = arguments.and_then(|arguments| match arguments.split_once(',') {
            Some((_, digits)) => digits.trim().parse().ok(),
            None => Some(0),
        });
        Some(match (dialect, &*base_type) {
            (_, "int2" | "int4" | "int8" | "int" | "integer")
            | (_, "tinyint" | "smallint" | "mediumint" | "bigint") => {
                (NumberType::Integer, Some(0))
            }
            (_, "decimal" | "numeric") => (NumberType::Decimal, digits),
            (Sqlite, "real" | "float" | "double") | (_, "float8") => (NumberType::Double, None),
            (_, "double") => (NumberType::Double, digits),
            (_, "float4" | "float") => (NumberType::Single, digits),
            _ => return None,
        })
    }

    pub fn get_time_type(&self, dialect: Dialect) -> Option<TimeType> {
        match (dialect, &*self.split_type_name().0) {
            (Mysql | Mariadb, "timestamp") | (_, "timestamptz") => Some(TimeType::Zoned),
            (_, "timestamp" | "datetime") | (Sqlite, "text") => Some(TimeType::Naive),
            _ => matches!(self.get_number_type(dialect), Some((_, Some(0))))
                .then_some(TimeType::Integer),
        }
    }

    /// Whether the column has MySQL's `ON UPDATE CURRENT_TIMESTAMP`.
    pub fn is_set_on_update(&self) -> bool {
        self.type_name.ends_with(" on update")
    }

    /// Returns the lowercase base type, and the text in its parentheses.
    fn split_type_name(&self) -> (String, Option<&str>) {
        let base_type = self.type_name.split(['(', ' ']).next().unwrap_or_default();
        let arguments = self.type_name.split(['(', ')']).nth(1);
        (base_type.to_lowercase(), arguments)
    }
}

impl Dialect {
    /// Converts a `Double` to text with all of its digits.
    pub fn format_double(self, value: &str) -> String {
        match self {
            Sqlite => format!("quote({value})"),
            Postgres | Mysql | Mariadb => self.cast_to_text(value),
        }
    }

    /// Converts a time to Unix milliseconds. On SQLite, text that is not a time is left unchanged.
    pub fn build_time_read(self, time_type: TimeType, value: &str) -> String {
        match (time_type, self) {
            (TimeType::Integer, Sqlite) => {
                format!("CASE typeof({value}) WHEN 'text' THEN {value} ELSE {value} * 1000 END")
            }
            (TimeType::Integer, _) => format!("{value} * 1000.0"),
            (_, Postgres) => format!("floor(extract(epoch FROM {value}) * 1000)"),
            (TimeType::Zoned, Mysql | Mariadb) => format!("floor(UNIX_TIMESTAMP({value}) * 1000)"),
            (TimeType::Naive, Mysql | Mariadb) => self.to_unix_ms(value),
            // Prisma stores milliseconds in a DATETIME column.
            (_, Sqlite) => format!(
                "CASE WHEN typeof({value}) = 'integer' AND {value} >= {MIN_UNIX_MS} THEN {value}
                 ELSE coalesce(round(unixepoch({value}, 'auto', 'subsec') * 1000), {value}) END"
            ),
        }
    }

    /// The current time, in the unit or format of the column's `existing` value.
    pub fn build_current_time(self, time_type: TimeType, existing: &str) -> String {
        let seconds = match self {
            Postgres => "extract(epoch FROM statement_timestamp())",
            Mysql | Mariadb => "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6",
            Sqlite => "unixepoch('subsec')",
        };
        let integer = match self {
            Sqlite => {
                format!("CAST({seconds} * iif({existing} >= {MIN_UNIX_MS}, 1000, 1) AS INTEGER)")
            }
            _ => format!(
                "floor({seconds} * CASE WHEN {existing} >= {MIN_UNIX_MS} THEN 1000 ELSE 1 END)"
            ),
        };
        match (time_type, self) {
            (TimeType::Integer, _) => integer,
            (TimeType::Zoned, Postgres) => "statement_timestamp()".into(),
            (TimeType::Naive, Postgres) => "statement_timestamp() AT TIME ZONE 'UTC'".into(),
            (TimeType::Zoned, Mysql | Mariadb) => "CURRENT_TIMESTAMP(6)".into(),
            (TimeType::Naive, Mysql | Mariadb) => "UTC_TIMESTAMP(6)".into(),
            (_, Sqlite) => format!(
                "CASE WHEN typeof({existing}) = 'integer' THEN {integer}
                 WHEN {existing} LIKE '____-__-__T%' THEN strftime('%Y-%m-%dT%H:%M:%f+00:00')
                 ELSE strftime('%Y-%m-%d %H:%M:%f') END"
            ),
        }
    }
}
