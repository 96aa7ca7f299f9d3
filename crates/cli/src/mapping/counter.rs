//! A `[[counter]]`: one of the user's tables, in which each row has the highest value of a counter.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::columns::{AmountColumn, TimeColumn};
use super::key_template::{KeyTemplate, RowKey};
use super::keyed_table::{FIRST_NUMBER, KeyedTable, encode_row};
use super::lookup::{Lookup, look_up_rows};
use crate::sql::{self, EMPTY_ROW_SET, SqlConnection};

const LOCK_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    name: String,
    key: String,
    column: String,
    created_at: Option<String>,
    updated_at: Option<String>,
}

pub struct Counter {
    name: String,
    pub template: KeyTemplate,
    column: AmountColumn,
    select: String,
    update: String,
    insert: String,
}

/// The value of one counter in Redis.
pub struct Count {
    pub row_key: RowKey,
    pub value: i64,
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[[counter]] {}", self.name)
    }
}

impl Counter {
    /// Validates the columns, the unique key and the privileges, and builds the statements.
    pub fn new(section: Section, sql: &mut SqlConnection) -> Result<Self> {
        let section_name = format!("[[counter]] {}", section.name);
        let counter = Self::inspect(section, sql).context(section_name.clone())?;
        (counter.probe_table(sql)).with_context(|| {
            format!("{section_name}: cannot SELECT, INSERT and UPDATE the table")
        })?;
        Ok(counter)
    }

    fn inspect(section: Section, sql: &mut SqlConnection) -> Result<Self> {
        let dialect = sql.dialect;
        let (mut table, template) = KeyedTable::inspect(sql, &section.name, &section.key)?;
        table.ensure_unique_key(false)?;
        let column = AmountColumn::new(&table.claim_column(&section.column)?, dialect, Some(0))?;
        let mut claim_time = |name: &str| TimeColumn::new(&table.claim_column(name)?, dialect);
        let created_at = section
            .created_at
            .as_deref()
            .map(&mut claim_time)
            .transpose()?;
        let updated_at = section
            .updated_at
            .as_deref()
            .map(&mut claim_time)
            .transpose()?;

        let mut assignments = vec![(&*column.quoted_name, FIRST_NUMBER.to_string())];
        let mut initial_values = assignments.clone();
        for time in created_at.iter().chain(&updated_at) {
            initial_values.push((&time.quoted_name, time.build_insert_value(dialect)));
        }
        if let Some(time) = &updated_at {
            assignments.push((&time.quoted_name, time.build_update_value(dialect)));
        }
        let is_lower = format!("coalesce(t.{}, 0) < {FIRST_NUMBER}", column.quoted_name);
        Ok(Self {
            name: section.name,
            template,
            select: table.build_select(&[column.build_read(dialect)], None),
            update: table.build_update(1, &assignments, Some(&is_lower)),
            insert: table.build_insert(&initial_values),
            column,
        })
    }

    /// Fails if the table, a column or a privilege is missing, or the table is locked.
    pub fn probe_table(&self, sql: &mut SqlConnection) -> sql::Result<()> {
        run_transaction(sql, |sql| {
            [&self.select, &self.update, &self.insert]
                .into_iter()
                .try_for_each(|statement| sql.execute(statement, EMPTY_ROW_SET).map(drop))
        })
    }

    /// Raises or inserts the rows of `counts`, whose keys are distinct. Returns the reason for each
    /// that was skipped.
    ///
    /// This reads first, because an upsert would consume an auto-increment id for every row at
    /// every sweep. If another writer inserts a row meanwhile, this fails, and a retry succeeds.
    pub fn store_counts(
        &self,
        sql: &mut SqlConnection,
        counts: &[&Count],
    ) -> sql::Result<Vec<String>> {
        let keys: Vec<_> = counts.iter().map(|count| &count.row_key).collect();
        run_transaction(sql, |sql| {
            let parse_row = |values: &[String]| self.column.parse_units(&values[0]);
            let lookups = look_up_rows(sql, &self.select, &keys, parse_row)?;
            let (mut raised, mut missing, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
            for (Count { row_key, value }, lookup) in counts.iter().copied().zip(lookups) {
                match lookup {
                    Lookup::Found(stored) if stored >= *value => {}
                    Lookup::Found(_) => raised.push(encode_row(&[*value], row_key)),
                    Lookup::Missing => missing.push(encode_row(&[*value], row_key)),
                    Lookup::Unusable(reason) => skipped.push(reason),
                }
            }
            sql.execute_batch(&self.update, raised)?;
            sql.execute_batch(&self.insert, missing)?;
            Ok(skipped)
        })
    }
}

fn run_transaction<T>(
    sql: &mut SqlConnection,
    body: impl FnOnce(&mut SqlConnection) -> sql::Result<T>,
) -> sql::Result<T> {
    sql.begin()?;
    let result = sql.set_lock_timeout(LOCK_TIMEOUT).and_then(|()| body(sql));
    let result = result.and_then(|value| sql.commit().map(|()| value));
    if (result.as_ref()).is_err_and(|error| error.kind != sql::ErrorKind::Connection) {
        sql.rollback()?;
    }
    result
}
