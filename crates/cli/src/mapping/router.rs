//! Selects the user's tables and statements that receive an account's entries.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail, ensure};
use reconcile::{SqlState, UserRow};
use regex::bytes::Regex;

use super::apply::Apply;
use super::config::Config;
use super::counter::Counter;
use super::key_template::RowKey;
use super::table::Table;
use crate::error::SectionId;
use crate::names::escape;
use crate::redis::Journal;
use crate::sql::{Param, SqlConnection};

/// A config that has been validated against the database.
pub struct Router {
    pub tables: Vec<Table>,
    pub applies: Vec<Apply>,
    pub counters: Vec<Counter>,
    stores_unmatched: bool,
    /// The key templates that an earlier config had and this one lacks.
    retired_templates: Vec<(String, Regex)>,
}

/// The destinations of an account's entries, in addition to the sync's own tables.
#[derive(Default)]
pub struct Route {
    /// The index of each table that covers it, and the key of its row there.
    pub rows: Vec<(usize, RowKey)>,
    /// The index of each `[[apply]]` that matches it.
    pub applies: Vec<usize>,
}

impl Route {
    pub fn sections(&self) -> impl Iterator<Item = SectionId> {
        let tables = self.rows.iter().map(|row| SectionId::Table(row.0));
        tables.chain(self.applies.iter().copied().map(SectionId::Apply))
    }
}

impl Router {
    /// Changes nothing in the database.
    pub fn new(config: Config, sql: &mut SqlConnection) -> Result<Self> {
        let mut tables: Vec<Table> = Vec::new();
        for section in config.tables {
            let table = Table::new(section, sql)?;
            ensure!(
                !tables.iter().any(|other| other.overlaps(&table)),
                "{table} is configured twice with the same column, so two grants would share a row"
            );
            tables.push(table);
        }
        let applies = config
            .applies
            .into_iter()
            .map(|apply| Apply::new(apply, sql));
        Ok(Self {
            tables,
            applies: applies.collect::<Result<_>>()?,
            counters: (config
                .counters
                .into_iter()
                .map(|counter| Counter::new(counter, sql)))
            .collect::<Result<_>>()?,
            stores_unmatched: config.stores_unmatched,
            retired_templates: Vec::new(),
        })
    }

    /// Returns the regular expression of each table, by its key template.
    pub fn list_templates(&self) -> BTreeMap<String, String> {
        let entry = |table: &Table| (table.account.clone(), table.template.pattern().into());
        self.tables.iter().map(entry).collect()
    }

    /// Blocks accounts that only an earlier config mapped to a table. With a wrong config, their
    /// charges would otherwise miss the row, and reconciliation would then refund them.
    pub fn set_retired_templates(&mut self, patterns: BTreeMap<String, String>) -> Result<()> {
        for (template, pattern) in patterns {
            self.retired_templates
                .push((template, Regex::new(&pattern)?));
        }
        Ok(())
    }

    pub fn describe_section(&self, section: SectionId) -> String {
        match section {
            SectionId::Table(index) => self.tables[index].to_string(),
            SectionId::Apply(index) => self.applies[index].name.clone(),
        }
    }

    /// A no-op statement that fails or blocks if the section's table is missing or locked.
    pub fn build_probe(&self, section: SectionId) -> (String, Vec<Param<'static>>) {
        match section {
            SectionId::Table(index) => self.tables[index].build_probe(),
            SectionId::Apply(index) => self.applies[index].build_probe(),
        }
    }

    /// Returns the table index and row key of each row that `key` maps to. An error blocks the
    /// account.
    pub fn find_rows(&self, key: &[u8]) -> Result<Vec<(usize, RowKey)>> {
        let mut rows: Vec<(usize, RowKey)> = Vec::new();
        for (index, table) in self.tables.iter().enumerate() {
            let Some(row) = table.parse_row_key(key)? else {
                continue;
            };
            for (other, _) in &rows {
                let other = &self.tables[*other];
                ensure!(
                    other.grant != table.grant,
                    "both {other} and {table} map the grant '{}'",
                    table.grant
                );
            }
            rows.push((index, row));
        }
        Ok(rows)
    }

    /// Returns a state in which the grants of `rows` are marked as mapped but not read yet.
    pub fn create_unread_state(&self, rows: &[(usize, RowKey)]) -> SqlState {
        let unread =
            |(index, _): &(usize, _)| (self.tables[*index].grant_name.clone(), UserRow::Unread);
        SqlState {
            rows: rows.iter().map(unread).collect(),
            ..SqlState::default()
        }
    }

    /// Whether `key` matches a table's template, even if it cannot identify a row.
    pub fn has_table_for(&self, key: &[u8]) -> bool {
        !self.find_rows(key).is_ok_and(|rows| rows.is_empty())
    }

    /// An error blocks the account, because its entries would miss their table.
    pub fn route(&self, journal: &Journal) -> Result<Route> {
        let rows = self.find_rows(&journal.account.key)?;
        for (index, _) in &rows {
            ensure_mappable_grant(journal, &self.tables[*index])?;
        }
        let name = escape(&journal.account.key);
        let matches = |index: &usize| self.applies[*index].matches(&name);
        let applies: Vec<_> = (0..self.applies.len()).filter(matches).collect();
        for table in rows.iter().map(|row| &self.tables[row.0]) {
            let mut applies = applies.iter().map(|index| &self.applies[*index]);
            if let Some(apply) = applies.find(|apply| table.is_written_by(&apply.statement)) {
                let apply = &apply.name;
                bail!(
                    "both {table} and {apply} would bill it in that table. Keep only one of them"
                );
            }
        }
        if rows.is_empty() && journal.snapshot.settings.is_loaded {
            bail!("QUOTA.LOAD created it, and no [[table]] covers it");
        }
        let is_unmatched = rows.is_empty() && applies.is_empty();
        if is_unmatched && !self.stores_unmatched {
            bail!(
                "nothing in the config matches it. If that is intended, add unmatched = \"store\""
            );
        }
        let mut retired = self.retired_templates.iter();
        if is_unmatched
            && let Some((template, _)) =
                retired.find(|(_, regex)| regex.is_match(&journal.account.key))
        {
            bail!(
                "an earlier config had a [[table]] for {template}, and this one has none. If that is \
                 intended, delete its row in quota_shapes and restart"
            );
        }
        Ok(Route { rows, applies })
    }

    /// Fails if the account lacks a grant that a table of `route` maps.
    pub fn ensure_mapped_grants(&self, journal: &Journal, route: &Route) -> Result<()> {
        for table in route.rows.iter().map(|row| &self.tables[row.0]) {
            let mut grants = journal.snapshot.grants.iter();
            ensure!(
                !journal.has_all_grants() || grants.any(|grant| grant.name == table.grant_name),
                "it has no grant '{}', which {table} maps",
                table.grant
            );
        }
        Ok(())
    }
}

fn ensure_mappable_grant(journal: &Journal, table: &Table) -> Result<()> {
    let name = &table.grant;
    let mut grants = journal.snapshot.grants.iter();
    let grant = grants.find(|grant| grant.name == table.grant_name);
    let mut parts = journal.entries.iter().flat_map(|entry| &entry.parts);
    let has_renewed = parts.any(|(grant, period, _)| grant == name && *period != 0);
    ensure!(
        !has_renewed && grant.is_none_or(|grant| grant.terms.every.is_none()),
        "its grant '{name}' renews, and a row of {table} has no periods"
    );
    Ok(())
}

impl fmt::Display for Router {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (table_count, apply_count) = (self.tables.len(), self.applies.len());
        write!(f, "{table_count} [[table]] and {apply_count} [[apply]]")?;
        match self.counters.len() {
            0 => Ok(()),
            counter_count => write!(f, ", and {counter_count} [[counter]]"),
        }
    }
}
