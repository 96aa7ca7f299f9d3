//! A row of a `[[table]]`: how it is read, and how an account's entries change it.

use anyhow::{Context, Result, ensure};
use reconcile::{UNLIMITED_TOTAL, UserRow};

use super::columns::{AmountColumn, TimeColumn};
use crate::sql::Dialect;

/// How far `reset_at` may be ahead of the Redis clock.
const MAX_CLOCK_SKEW_MS: i64 = 60_000;

/// The columns and conditions that are read from each row.
pub struct RowFormat {
    /// The total, or the balance if `has_balance`.
    pub credit: AmountColumn,
    pub has_balance: bool,
    pub used: Option<AmountColumn>,
    pub unlimited: Option<String>,
    pub reset_at: Option<TimeColumn>,
}

/// Amounts are in units. A column that is `NULL` or not configured counts as 0.
#[derive(Clone, Copy, Default)]
pub struct Row {
    credit: i64,
    used: i64,
    is_unlimited: bool,
    pub reset_ms: i64,
}

/// What one entry adds to the usage.
pub struct Usage {
    pub of_grant: i128,
    pub of_all_grants: i128,
}

/// The units to add to a row's columns.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct RowDelta {
    pub used: i64,
    pub balance: i64,
}

impl RowFormat {
    /// The expressions whose values `parse_row` takes.
    pub fn build_reads(&self, dialect: Dialect) -> Vec<String> {
        let read_condition =
            |condition| dialect.cast_to_text(&format!("CASE WHEN {condition} THEN 1 ELSE 0 END"));
        let reads = [
            self.unlimited.as_ref().map(read_condition),
            Some(self.credit.build_read(dialect)),
            self.used.as_ref().map(|used| used.build_read(dialect)),
            self.reset_at.as_ref().map(|time| time.build_read(dialect)),
        ];
        reads.into_iter().flatten().collect()
    }

    pub fn parse_row(&self, values: &[String]) -> Result<Row> {
        let mut values = values.iter();
        let mut take_value = || values.next().context("the query returned too few columns");
        let mut row = Row {
            is_unlimited: self.unlimited.is_some() && take_value()? == "1",
            ..Row::default()
        };
        // An unlimited row may have a sentinel that is out of range, such as infinity.
        let credit = take_value()?;
        if !row.is_unlimited {
            row.credit = self.credit.parse_units(credit)?;
        }
        if let Some(used) = &self.used {
            row.used = used.parse_units(take_value()?)?;
        }
        if let Some(reset_at) = &self.reset_at {
            row.reset_ms = reset_at.parse_unix_ms(take_value()?)?;
        }
        Ok(row)
    }

    /// Returns the row after `usages`, which are in journal order, and the change to it.
    pub fn add_usage(
        &self,
        mut row: Row,
        usages: impl Iterator<Item = Usage>,
        now_ms: i64,
    ) -> Result<(Row, RowDelta)> {
        let ahead_ms = row.reset_ms.saturating_sub(now_ms);
        ensure!(
            ahead_ms <= MAX_CLOCK_SKEW_MS,
            "reset_at is {} s in the future. It must be the time of the last reset, in UTC or Unix seconds",
            ahead_ms / 1000
        );
        let (mut used, mut spent) = (i128::from(row.used), 0);
        for usage in usages {
            let amount = match self.has_balance {
                true => usage.of_all_grants,
                false => usage.of_grant,
            };
            // After a reset, `used` no longer includes the charge that a refund returns.
            used = (used + amount).max(used.min(0));
            spent += usage.of_grant;
        }

        let mut delta = RowDelta::default();
        if let Some(column) = &self.used {
            (row.used, delta.used) = column.add_units(row.used, used - i128::from(row.used))?;
        }
        if self.has_balance && !row.is_unlimited {
            (row.credit, delta.balance) = self.credit.add_units(row.credit, -spent)?;
        }
        Ok((row, delta))
    }

    pub fn to_user_row(&self, row: Row) -> UserRow {
        let Row { credit, used, .. } = row;
        match (self.has_balance, row.is_unlimited) {
            (true, true) => UserRow::Unlimited,
            (true, false) => UserRow::Balance(credit),
            (false, is_unlimited) => {
                let total = if is_unlimited {
                    UNLIMITED_TOTAL
                } else {
                    credit
                };
                UserRow::Total { total, used }
            }
        }
    }
}
