//! A `[[table]]`: one of the user's tables, in which each row is one grant of one account.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::columns::{AmountColumn, TimeColumn};
use super::key_template::{KeyTemplate, RowKey};
use super::keyed_table::{FIRST_NUMBER, KeyedTable, SECOND_NUMBER};
use super::row::RowFormat;
use super::table_writes::UpdateFailures;
use crate::names::encode_name;
use crate::sql::{EMPTY_ROW_SET, Param, SqlConnection, UserStatement};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    name: String,
    account: String,
    total: Option<String>,
    balance: Option<String>,
    used: Option<String>,
    grant: Option<String>,
    scale: Option<u32>,
    #[serde(rename = "where")]
    filter: Option<String>,
    unlimited: Option<String>,
    reset_at: Option<String>,
    updated_at: Option<String>,
}

pub struct Table {
    name: String,
    /// The grant's name, encoded for SQL.
    pub grant: String,
    /// The grant's name in Redis.
    pub grant_name: Vec<u8>,
    /// The `account` setting, encoded for SQL.
    pub account: String,
    pub template: KeyTemplate,
    pub(super) format: RowFormat,
    /// For the rows that pass `where`. Only these can use a partial index.
    pub(super) statements: Statements,
    /// For all rows, if the table has a `where`.
    pub(super) unfiltered_statements: Option<Statements>,
    pub(super) update_failures: UpdateFailures,
}

pub(super) struct Statements {
    pub select: String,
    /// Like `select`, but locks the rows, and omits those that are already locked.
    pub lock: String,
    /// Adds the first number to `used`, and the second to `balance`.
    pub update: String,
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[[table]] {}", self.name)
    }
}

impl Table {
    /// Validates the columns, the unique key and the privileges, and builds the statements.
    pub fn new(section: Section, sql: &mut SqlConnection) -> Result<Self> {
        let section_name = format!("[[table]] {}", section.name);
        let table = Self::inspect(section, sql).context(section_name.clone())?;
        if sql.is_read_only {
            return Ok(table);
        }
        sql.begin()?;
        let update = sql.execute(&table.statements.update, EMPTY_ROW_SET);
        let lock = update.and_then(|_| sql.execute(&table.statements.lock, EMPTY_ROW_SET));
        sql.rollback()?;
        lock.with_context(|| format!("{section_name}: cannot SELECT and UPDATE the table"))?;
        Ok(table)
    }

    fn inspect(section: Section, sql: &mut SqlConnection) -> Result<Self> {
        let (mut table, template) = KeyedTable::inspect(sql, &section.name, &section.account)?;
        ensure!(
            table.description.is_transactional,
            "the table must be InnoDB, to roll back with the sync's own tables"
        );
        table.ensure_unique_key(section.filter.is_some())?;
        let filter = validate_condition(sql, &table, "where", section.filter.as_deref())?;
        let format = inspect_row_format(&section, sql, &mut table)?;
        let dialect = sql.dialect;
        let updated_at = (section.updated_at.as_deref())
            .map(|name| TimeColumn::new(&table.claim_column(name)?, dialect))
            .transpose()
            .context("updated_at")?;

        let mut assignments = Vec::new();
        if let Some(used) = &format.used {
            assignments.push((&*used.quoted_name, used.build_addition(FIRST_NUMBER)));
        }
        if format.has_balance {
            let balance = &format.credit;
            assignments.push((&balance.quoted_name, balance.build_addition(SECOND_NUMBER)));
        }
        if let Some(time) = &updated_at {
            assignments.push((&time.quoted_name, time.build_update_value(dialect)));
        }
        let build_statements = |filter| {
            let select = table.build_select(&format.build_reads(dialect), filter);
            Statements {
                lock: format!("{select} {}", dialect.skip_locked_clause()),
                select,
                update: table.build_update(2, &assignments, filter),
            }
        };
        let grant_name = section.grant.as_deref().unwrap_or("quota").as_bytes();
        Ok(Self {
            grant: encode_name(grant_name),
            grant_name: grant_name.into(),
            account: encode_name(section.account.as_bytes()),
            template,
            statements: build_statements(filter.as_deref()),
            unfiltered_statements: filter.is_some().then(|| build_statements(None)),
            format,
            update_failures: UpdateFailures::default(),
            name: section.name,
        })
    }

    /// Returns `None` if the table does not cover `key`. An error blocks the account.
    pub fn parse_row_key(&self, key: &[u8]) -> Result<Option<RowKey>> {
        self.template
            .parse_row_key(key)
            .map_err(|reason| anyhow!("{self}: {reason}"))
    }

    /// The `UPDATE` with an empty row set.
    pub fn build_probe(&self) -> (String, Vec<Param<'static>>) {
        (self.statements.update.clone(), EMPTY_ROW_SET.into())
    }

    /// Whether `statement` assigns to one of this table's amount columns.
    pub fn is_written_by(&self, statement: &UserStatement) -> bool {
        let name = self.name.rsplit('.').next().unwrap_or_default();
        self.list_amount_columns()
            .any(|column| statement.assigns_column(name, column))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let is_shared = |column| other.list_amount_columns().any(|other| other == column);
        self.name == other.name && self.list_amount_columns().any(is_shared)
    }

    fn list_amount_columns(&self) -> impl Iterator<Item = &str> {
        let columns = [&self.format.credit].into_iter().chain(&self.format.used);
        columns.map(|column| &*column.quoted_name)
    }
}

fn inspect_row_format(
    section: &Section,
    sql: &mut SqlConnection,
    table: &mut KeyedTable,
) -> Result<RowFormat> {
    let (credit, used) = match (&section.total, &section.balance, &section.used) {
        (Some(_), Some(_), _) => bail!("set either total or balance, not both"),
        (None, Some(balance), used) => (&**balance, used.as_deref()),
        (total, None, used) => (
            total.as_deref().unwrap_or("total"),
            used.as_deref().or(Some("used")),
        ),
    };
    let dialect = sql.dialect;
    let mut claim_amount =
        |name| AmountColumn::new(&table.claim_column(name)?, dialect, section.scale);
    let credit = claim_amount(credit)?;
    let used = used.map(claim_amount).transpose()?;

    let has_balance = section.balance.is_some();
    let claim_reset_time = |name| {
        ensure!(
            !has_balance,
            "it cannot be set beside balance, which must receive every charge"
        );
        let column = table.claim_column(name)?;
        ensure!(
            !column.is_set_on_update(),
            "the column {name} has ON UPDATE, so every change to the row would count as a reset"
        );
        TimeColumn::new(&column, dialect)
    };
    let reset_at = section.reset_at.as_deref().map(claim_reset_time);
    Ok(RowFormat {
        credit,
        has_balance,
        used,
        reset_at: reset_at.transpose().context("reset_at")?,
        unlimited: validate_condition(sql, table, "unlimited", section.unlimited.as_deref())?,
    })
}

/// Checks the operator's SQL condition against the database, and returns it in parentheses.
fn validate_condition(
    sql: &mut SqlConnection,
    table: &KeyedTable,
    setting: &str,
    text: Option<&str>,
) -> Result<Option<String>> {
    let Some(text) = text else { return Ok(None) };
    // The line break ends a trailing comment.
    let condition = format!("({text}\n)");
    let select = table.build_select(&[], Some(&condition));
    // Behind a connection pooler, only a transaction stays on one session.
    sql.begin()?;
    let placeholder_count = sql.count_placeholders(&select, EMPTY_ROW_SET);
    sql.rollback()?;
    let placeholder_count = placeholder_count.with_context(|| {
        format!("{setting} = {text:?} must be a SQL condition on the row, whose alias is t")
    })?;
    ensure!(
        placeholder_count == 1,
        "{setting} = {text:?} must have no placeholder"
    );
    Ok(Some(condition))
}
