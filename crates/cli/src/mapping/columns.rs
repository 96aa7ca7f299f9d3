//! The columns of the user's table that hold amounts and times.

use anyhow::{Context, Result, bail, ensure};

use crate::sql::{Column, Dialect, NumberType, TimeType};

/// The most digits by which 1 can be shifted within an `i64`.
const MAX_SCALE: u32 = 18;
/// Up to this many units, dividing a float by the scale and multiplying it again is lossless.
const MAX_FLOAT_UNITS: u64 = 1 << 51;

/// Converts between a column's values and units in Redis.
pub struct AmountColumn {
    pub quoted_name: String,
    /// Without one, a value must be an integer.
    scale: Option<u32>,
    is_float: bool,
}

impl AmountColumn {
    /// Fails if the column would be misread with `scale`.
    pub fn new(column: &Column, dialect: Dialect, scale: Option<u32>) -> Result<Self> {
        let description = describe_column(column);
        let (number_type, digits) = (column.get_number_type(dialect)).with_context(|| {
            format!("{description}, and must be an integer, a decimal or a float")
        })?;
        ensure!(
            number_type != NumberType::Single,
            "{description}, a 4-byte float, which loses small charges. Change it to a decimal"
        );
        match (scale, digits) {
            (Some(scale), _) if scale > MAX_SCALE => {
                bail!("scale is {scale}, and must be at most {MAX_SCALE}")
            }
            (None, Some(0)) if number_type != NumberType::Double => {}
            (None, _) => {
                let example = digits.unwrap_or(8).clamp(0, 8);
                bail!(
                    "{description}, which needs the setting scale. With scale = {example}, a unit \
                     in Redis is 10^-{example} of the column, and with scale = 0 it is 1"
                )
            }
            (Some(scale), Some(digits)) if digits < scale.cast_signed() => bail!(
                "{description}, which has {digits} fractional digits, fewer than scale = {scale}"
            ),
            (Some(_), _) => {}
        }
        let has_fraction = scale.is_some_and(|scale| scale > 0);
        Ok(Self {
            quoted_name: dialect.quote(&column.name),
            scale,
            is_float: number_type == NumberType::Double
                || (dialect == Dialect::Sqlite && has_fraction),
        })
    }

    /// Reads the value as text, because a cast would round one that is out of range. `NULL` is 0.
    pub fn build_read(&self, dialect: Dialect) -> String {
        let value = format!("coalesce(t.{}, 0)", self.quoted_name);
        match self.is_float {
            true => dialect.format_double(&value),
            false => dialect.cast_to_text(&value),
        }
    }

    /// The value plus `units`. Adding 0 preserves a `NULL`, which may mean unlimited.
    pub fn build_addition(&self, units: &str) -> String {
        let column = format!("t.{}", self.quoted_name);
        let sum = match self.scale.unwrap_or(0) as usize {
            scale if self.is_float => {
                format!("(round(coalesce({column}, 0) * 1e{scale}) + {units}) / 1e{scale}")
            }
            0 => format!("coalesce({column}, 0) + {units}"),
            scale => format!("coalesce({column}, 0) + {units} * 0.{:0scale$}", 1),
        };
        format!("CASE WHEN {units} = 0 THEN {column} ELSE {sum} END")
    }

    /// Converts the result of `build_read`. A decimal is rounded down, and a float to the nearest.
    pub fn parse_units(&self, text: &str) -> Result<i64> {
        let units = match self.scale {
            Some(scale) if self.is_float => parse_float(text, scale),
            scale => parse_decimal(text, scale),
        };
        units.with_context(|| match self.scale {
            Some(scale) => format!("the value {text:.40} is not a 64-bit integer at scale {scale}"),
            None => format!("the value {text:.40} is not a 64-bit integer"),
        })
    }

    /// Checked here because a float would drop units, as SQLite does when an integer overflows.
    pub fn add_units(&self, value: i64, units: i128) -> Result<(i64, i64)> {
        let name = &self.quoted_name;
        let sum = i64::try_from(units).ok();
        let (sum, units) = (sum.and_then(|units| Some((value.checked_add(units)?, units))))
            .with_context(|| format!("adding {units} to {name} = {value} overflows i64"))?;
        let magnitude = value.unsigned_abs().max(sum.unsigned_abs());
        ensure!(
            !self.is_float || units == 0 || magnitude <= MAX_FLOAT_UNITS,
            "{name} is a float, which cannot count {magnitude} units exactly"
        );
        Ok((sum, units))
    }
}

fn parse_float(text: &str, scale: u32) -> Option<i64> {
    let units = (text.parse::<f64>().ok()? * 10_u64.pow(scale) as f64).round();
    (units.abs() < i64::MAX as f64).then_some(units as i64)
}

/// Without a `scale`, the fraction must be 0.
fn parse_decimal(text: &str, scale: Option<u32>) -> Option<i64> {
    let (integer, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut digits = fraction.chars().map(|digit| digit.to_digit(10));
    let sign = if integer.starts_with('-') { -1 } else { 1 };
    let mut units: i64 = integer.parse().ok()?;
    for _ in 0..scale.unwrap_or(0) {
        let digit = digits.next().unwrap_or(Some(0))?;
        units = units
            .checked_mul(10)?
            .checked_add(sign * i64::from(digit))?;
    }
    let has_remainder = digits.try_fold(false, |found, digit| Some(found | (digit? != 0)))?;
    match (has_remainder, scale) {
        (false, _) => Some(units),
        (true, Some(_)) => units.checked_add(sign.min(0)),
        (true, None) => None,
    }
}

pub struct TimeColumn {
    pub quoted_name: String,
    time_type: TimeType,
}

impl TimeColumn {
    pub fn new(column: &Column, dialect: Dialect) -> Result<Self> {
        let time_type = column.get_time_type(dialect).with_context(|| {
            let description = describe_column(column);
            format!("{description}, and must be a timestamp or an integer of Unix seconds")
        })?;
        Ok(Self {
            quoted_name: dialect.quote(&column.name),
            time_type,
        })
    }

    /// Reads the value as text, for `parse_unix_ms`. `NULL` is 0.
    pub fn build_read(&self, dialect: Dialect) -> String {
        let time = dialect.build_time_read(self.time_type, &format!("t.{}", self.quoted_name));
        dialect.cast_to_text(&format!("coalesce({time}, 0)"))
    }

    pub fn parse_unix_ms(&self, text: &str) -> Result<i64> {
        parse_decimal(text, Some(0))
            .with_context(|| format!("the value {text:.40} of {} is not a time", self.quoted_name))
    }

    /// The current time, for an `INSERT`.
    pub fn build_insert_value(&self, dialect: Dialect) -> String {
        dialect.build_current_time(self.time_type, "NULL")
    }

    /// The current time, for an `UPDATE` of table `t`.
    pub fn build_update_value(&self, dialect: Dialect) -> String {
        dialect.build_current_time(self.time_type, &format!("t.{}", self.quoted_name))
    }
}

fn describe_column(column: &Column) -> String {
    let Column {
        name, type_name, ..
    } = column;
    format!("the column {name} is of the type {type_name:?}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_are_exact_and_round_down() {
        for (text, scale, expected) in [
            ("10.00", Some(8), Some(1_000_000_000)),
            ("-0.00005", Some(8), Some(-5000)),
            ("0.129", Some(2), Some(12)),
            ("-0.121", Some(2), Some(-13)),
            ("-92233720368.54775808", Some(8), Some(i64::MIN)),
            ("92233720368.54775808", Some(8), None),
            ("7.000", None, Some(7)),
            ("7.5", None, None),
            ("1.0e+20", Some(0), None),
            ("NaN", Some(2), None),
        ] {
            assert_eq!(parse_decimal(text, scale), expected, "{text}");
        }
    }

    #[test]
    fn floats_round_to_the_nearest_unit() {
        assert_eq!(parse_float("0.30000000000000004", 8), Some(30_000_000));
        assert_eq!(parse_float("-4.9999999e-05", 8), Some(-5000));
        for text in ["NaN", "Infinity", "1e11", "'ten'"] {
            assert_eq!(parse_float(text, 8), None, "{text}");
        }
    }
}
