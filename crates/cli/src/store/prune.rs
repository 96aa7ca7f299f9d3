//! Deletes old rows of `quota_entries`, a page at a time.
//!
//! The table has no index on `at`, and one would slow every insert. So this scans the primary key
//! without locks, and takes the writer lock only to delete.

use std::collections::BTreeMap;

use reconcile::LockScope;
use serde::Deserialize;

use super::schema::{self};
use super::tables::{ENTRIES, PRUNED, keep_greater};
use crate::names::{is_truncated, unescape};
use crate::sql::{self, Param, SqlConnection};

const PAGE_SIZE: usize = 2000;

/// A position in the primary key. The default is the start.
#[derive(Default, PartialEq)]
pub struct Cursor {
    account: String,
    request_id: String,
}

#[derive(Deserialize)]
struct EntryRow {
    account: String,
    kind: String,
    request_id: String,
    amount: i64,
    time_ms: i64,
}

/// Deletes the entries older than `cutoff_ms` in the page at `cursor`. Returns their number, and
/// the next cursor unless this was the last page.
pub fn prune_page(
    sql: &mut SqlConnection,
    cursor: &Cursor,
    cutoff_ms: i64,
) -> sql::Result<(usize, Option<Cursor>)> {
    let mut page = read_page(sql, cursor)?;
    let next = page.get(PAGE_SIZE - 1).map(|row| Cursor {
        account: row.account.clone(),
        request_id: row.request_id.clone(),
    });
    page.retain(|row| row.time_ms < cutoff_ms);
    Ok((
        delete_entries(sql, &page)?,
        next.filter(|next| next != cursor),
    ))
}

fn read_page(sql: &mut SqlConnection, cursor: &Cursor) -> sql::Result<Vec<EntryRow>> {
    let start = [&cursor.account, &cursor.request_id].map(|text| Param::Text(Some(text)));
    let (condition, params) = sql
        .dialect
        .build_keyset_condition(["account", "request_id"], start);
    let query = format!(
        "SELECT account, kind, request_id, amount, {} FROM quota_entries
         WHERE {condition} ORDER BY account, request_id LIMIT {PAGE_SIZE}",
        sql.dialect.to_unix_ms("at")
    );
    sql.query(&query, &params)
}

/// Raises each account's watermark in the same transaction, so that no entry is billed again.
fn delete_entries(sql: &mut SqlConnection, rows: &[EntryRow]) -> sql::Result<usize> {
    if rows.is_empty() {
        return Ok(0);
    }
    let mut watermarks = BTreeMap::new();
    for row in rows {
        let up_to_ms = watermarks.entry(&row.account).or_insert(row.time_ms);
        *up_to_ms = row.time_ms.max(*up_to_ms);
    }
    let delete = sql
        .dialect
        .build_delete(ENTRIES.name, &ENTRIES.columns[..4]);
    let keys = rows
        .iter()
        .map(|row| (&row.account, &row.kind, &row.request_id, row.amount));

    // A truncated name does not reveal its key.
    let accounts = Vec::from_iter(watermarks.keys().map(|name| unescape(name)));
    let accounts = Vec::from_iter(accounts.iter().map(Vec::as_slice));
    let has_truncated_name = watermarks.keys().any(|name| is_truncated(name));
    schema::begin_with_writer_lock(
        sql,
        if has_truncated_name {
            LockScope::All
        } else {
            LockScope::Accounts(&accounts)
        },
    )?;
    sql.execute_batch(&PRUNED.build_upsert(sql.dialect, keep_greater), watermarks)?;
    let deleted_count = sql.execute_batch(&delete, keys)?;
    sql.commit()?;
    Ok(deleted_count as usize)
}
