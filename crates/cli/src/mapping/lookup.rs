//! Looks up rows of the user's table by their keys.

use super::key_template::RowKey;
use super::keyed_table::encode_row;
use crate::sql::{self, SqlConnection};

#[derive(Clone)]
pub enum Lookup<Row> {
    Found(Row),
    Missing,
    /// Contains the reason.
    Unusable(String),
}

/// Runs a [`build_select`](super::keyed_table::KeyedTable::build_select), and returns a result for
/// each of `keys`. `parse_row` receives the selected values.
pub fn look_up_rows<Row: Clone>(
    sql: &mut SqlConnection,
    select: &str,
    keys: &[&RowKey],
    parse_row: impl Fn(&[String]) -> anyhow::Result<Row>,
) -> sql::Result<Vec<Lookup<Row>>> {
    let numbered = (0..)
        .zip(keys)
        .map(|(index, key)| encode_row(&[index], key));
    let mut lookups = vec![Lookup::Missing; keys.len()];
    for columns in sql.query_batch::<Vec<String>>(select, numbered)? {
        let index: usize = columns[0].parse().map_err(sql::Error::data)?;
        let key = keys[index];
        let (values, stored_key) = columns[1..].split_at(columns.len() - 1 - key.len());
        lookups[index] = if !matches!(lookups[index], Lookup::Missing) {
            Lookup::Unusable(format!(
                "several rows have the key {key:?}, and exactly one must pass where"
            ))
        } else if stored_key != key.as_slice() {
            // The collation ignores case or trailing spaces.
            Lookup::Unusable(format!(
                "the row's key is {stored_key:?}, not exactly {key:?}"
            ))
        } else {
            parse_row(values).map_or_else(
                |reason| Lookup::Unusable(format!("row {key:?}: {reason}")),
                Lookup::Found,
            )
        };
    }
    Ok(lookups)
}
