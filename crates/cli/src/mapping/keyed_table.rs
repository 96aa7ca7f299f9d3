//! One of the user's tables with the key columns of a template, and statements on sets of its rows.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::key_template::{self, KeyTemplate, RowKey};
use crate::sql::{Column, ColumnKind, Dialect, SqlConnection, TableDescription, Type};

/// The integer columns of a row set, which precede the key. The prefix keeps them from clashing
/// with an unqualified column in `where` or `unlimited`.
const NUMBER_COLUMNS: [&str; 2] = ["quota_n0", "quota_n1"];
pub const FIRST_NUMBER: &str = "v.quota_n0";
pub const SECOND_NUMBER: &str = "v.quota_n1";

pub struct KeyedTable {
    pub dialect: Dialect,
    pub description: TableDescription,
    quoted_name: String,
    key: Vec<Column>,
    /// The columns that a setting has named so far.
    claimed_columns: Vec<String>,
}

impl KeyedTable {
    /// `name` may be qualified with a schema.
    pub fn inspect(
        sql: &mut SqlConnection,
        name: &str,
        template: &str,
    ) -> Result<(Self, KeyTemplate)> {
        let (literals, key_names) = key_template::split_template(template)?;
        let (schema, name) = match name.split_once('.') {
            Some((schema, name)) => (Some(schema), name),
            None => (None, name),
        };
        let description = sql.describe_table(schema, name)?;
        ensure!(
            !description.columns.is_empty(),
            "there is no such table, or this user has no privileges on it"
        );
        let key_column = |name: &&str| find_key_column(&description.columns, name).cloned();
        let key: Vec<_> = key_names.iter().map(key_column).collect::<Result<_>>()?;
        let template = KeyTemplate::new(&literals, key.iter().map(|column| column.kind).collect())?;
        let names = schema.into_iter().chain([name]);
        let quoted: Vec<_> = names.map(|name| sql.dialect.quote(name)).collect();
        let table = Self {
            dialect: sql.dialect,
            description,
            quoted_name: quoted.join("."),
            key,
            claimed_columns: Vec::new(),
        };
        Ok((table, template))
    }

    /// With a filter, the index may be partial or have further columns.
    pub fn ensure_unique_key(&self, has_filter: bool) -> Result<()> {
        let names: Vec<_> = self.key.iter().map(|column| column.name.clone()).collect();
        let is_within_key = |index: &Vec<String>| index.iter().all(|name| names.contains(name));
        let contains_key = |index: &Vec<String>| names.iter().all(|name| index.contains(name));
        let description = &self.description;
        let mut all_indexes = description.unique_keys.iter();
        let is_unique = all_indexes.clone().any(is_within_key);
        let is_unique_if_filtered = all_indexes.any(contains_key)
            || (description.partial_unique_keys.iter())
                .any(|index| is_within_key(index) || contains_key(index));
        ensure!(
            is_unique || (has_filter && is_unique_if_filtered),
            "the table needs a primary key or unique index on ({}){}",
            names.join(", "),
            match is_unique_if_filtered {
                true => ". One that is partial or has further columns needs a [[table]] with where",
                false => "",
            }
        );
        Ok(())
    }

    /// Returns a column that is neither in the key nor named by another setting.
    pub fn claim_column(&mut self, name: &str) -> Result<Column> {
        let column = find_column(&self.description.columns, name)?;
        ensure!(
            !self.key.iter().any(|key| key.name == column.name),
            "{name} is part of the key"
        );
        ensure!(
            !self.claimed_columns.contains(&column.name),
            "{name} is named twice"
        );
        self.claimed_columns.push(column.name.clone());
        Ok(column.clone())
    }

    /// Selects the first number, `values` and the key as the row stores it, all as text.
    pub fn build_select(&self, values: &[String], filter: Option<&str>) -> String {
        let stored_key = |(index, column): (usize, &Column)| match column.kind {
            // The key template has already enforced the canonical form of these.
            ColumnKind::Integer | ColumnKind::UuidBytes => format!("v.quota_k{index}"),
            _ => format!("t.{}", self.dialect.quote(&column.name)),
        };
        let key = self.key.iter().enumerate().map(stored_key);
        let mut columns = vec![self.dialect.cast_to_text(FIRST_NUMBER)];
        columns.extend_from_slice(values);
        columns.extend(key.map(|value| self.dialect.cast_to_text(&value)));
        format!(
            "SELECT {} FROM {} {} {} AS t ON {}",
            columns.join(", "),
            self.build_row_set(1),
            self.dialect.lookup_join(),
            self.quoted_name,
            self.build_join_condition(filter)
        )
    }

    /// Its row set has `number_count` numbers.
    pub fn build_update(
        &self,
        number_count: usize,
        assignments: &[(&str, String)],
        filter: Option<&str>,
    ) -> String {
        self.dialect.build_update(
            &self.quoted_name,
            &self.build_row_set(number_count),
            &self.build_join_condition(filter),
            assignments,
        )
    }

    /// Inserts the key and `values`. Its row set has one number.
    pub fn build_insert(&self, values: &[(&str, String)]) -> String {
        let key = self.key.iter().enumerate().map(|(index, column)| {
            let value = column.convert_param(&format!("v.quota_k{index}"));
            (self.dialect.quote(&column.name), value)
        });
        let others = values
            .iter()
            .map(|(name, value)| (name.to_string(), value.clone()));
        let (names, values): (Vec<_>, Vec<_>) = key.chain(others).unzip();
        format!(
            "INSERT INTO {} ({}) SELECT {} FROM {}",
            self.quoted_name,
            names.join(", "),
            values.join(", "),
            self.build_row_set(1)
        )
    }

    fn build_row_set(&self, number_count: usize) -> String {
        let names: Vec<_> = (0..self.key.len())
            .map(|index| format!("quota_k{index}"))
            .collect();
        let types = (self.key.iter()).map(|column| Type::Other(&column.param_type));
        let numbers = NUMBER_COLUMNS[..number_count].iter();
        let mut columns: Vec<_> = numbers.map(|name| (*name, Type::Int)).collect();
        columns.extend(names.iter().map(String::as_str).zip(types));
        self.dialect.row_set(&columns)
    }

    fn build_join_condition(&self, filter: Option<&str>) -> String {
        let equality = |(index, column): (usize, &Column)| {
            column.build_equality(self.dialect, &format!("v.quota_k{index}"))
        };
        let equalities = self.key.iter().enumerate().map(equality);
        let conditions: Vec<_> = equalities.chain(filter.map(String::from)).collect();
        conditions.join(" AND ")
    }
}

/// Encodes a row of a row set.
pub fn encode_row(numbers: &[i64], key: &RowKey) -> Vec<Value> {
    let key = key.iter().map(|value| value.as_str().into());
    numbers
        .iter()
        .copied()
        .map(Value::from)
        .chain(key)
        .collect()
}

fn find_column<'c>(columns: &'c [Column], name: &str) -> Result<&'c Column> {
    let exact = columns.iter().find(|column| column.name == name);
    let case_insensitive = || {
        columns
            .iter()
            .find(|column| column.name.eq_ignore_ascii_case(name))
    };
    exact.or_else(case_insensitive).with_context(|| {
        let names: Vec<_> = columns.iter().map(|column| &*column.name).collect();
        format!("the table has no column {name}, only {}", names.join(", "))
    })
}

fn find_key_column<'c>(columns: &'c [Column], name: &str) -> Result<&'c Column> {
    let column = find_column(columns, name)?;
    ensure!(
        column.kind != ColumnKind::Other,
        "the column {name} is of the type {:?}, and a key must be an integer, text or a UUID",
        column.type_name
    );
    Ok(column)
}
