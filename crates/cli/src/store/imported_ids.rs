//! The table `quota_imported_ids`: requests that an account was billed for, but has no rows of
//! `quota_entries` for. SQL has lost those rows, or has them under the account's former key.

use std::collections::{BTreeMap, HashSet};

use quota_core::account::IdDigest;
use reconcile::{RequestEvent, RequestKind, StoredRequest};

use super::requests::{PAGE_SIZE, parse_parts};
use super::tables::IMPORTED_IDS;
use crate::names::{encode_name, unescape};
use crate::redis::Journal;
use crate::sql::Type::{Int, Name};
use crate::sql::{self, SqlConnection};

/// Requires the writer lock.
pub fn insert_requests(
    sql: &mut SqlConnection,
    accounts: &[(&[u8], &[StoredRequest])],
) -> sql::Result<()> {
    let mut rows = BTreeMap::new();
    for (key, requests) in accounts {
        for request in requests.iter().filter(|request| request.amount != 0) {
            let parts = request.parts.iter();
            let parts = parts.map(|part| (encode_name(&part.grant), part.period, part.amount));
            let parts = serde_json::to_string(&Vec::from_iter(parts)).map_err(sql::Error::data)?;
            let digest = hex::encode(request.id_digest);
            let primary_key = (encode_name(key), digest, request.time_ms, request.amount);
            rows.insert(primary_key, sql.encoding.escape_json(parts));
        }
    }
    let rows = rows.into_iter();
    let rows = rows.map(|((account, digest, time_ms, amount), parts)| {
        (account, digest, time_ms, amount, parts)
    });
    (sql.execute_batch(&IMPORTED_IDS.build_insert_missing(sql.dialect), rows)).map(drop)
}

/// Returns the events under `ids`, each with the position of its id. Each id comes with the index
/// of its journal.
pub(super) fn find_events(
    sql: &mut SqlConnection,
    journals: &[&Journal],
    ids: &[(usize, &str)],
) -> sql::Result<Vec<(usize, RequestEvent)>> {
    // Few accounts have any, so their ids are looked up only then.
    let query = format!(
        "SELECT v.n FROM {}
         WHERE (SELECT 1 FROM quota_imported_ids AS t WHERE t.account = v.account LIMIT 1) = 1",
        sql.dialect.row_set(&[("n", Int), ("account", Name)])
    );
    let accounts = ids.chunk_by(|a, b| a.0 == b.0);
    let accounts = accounts.map(|ids| (ids[0].0, &journals[ids[0].0].account.name));
    let indexes = HashSet::<(usize,)>::from_iter(sql.query_batch(&query, accounts)?);
    if indexes.is_empty() {
        return Ok(Vec::new());
    }
    let query = format!(
        "SELECT v.n, t.amount, t.time_ms FROM {} {} quota_imported_ids AS t
         ON t.account = v.account AND t.digest = v.digest",
        (sql.dialect).row_set(&[("n", Int), ("account", Name), ("digest", Name)]),
        sql.dialect.lookup_join()
    );
    let ids = ids
        .iter()
        .enumerate()
        .filter(|(_, (index, _))| indexes.contains(&(*index,)));
    let rows = ids.map(|(position, &(index, id))| {
        let digest = IdDigest::of(&unescape(id)).to_bytes();
        (position, &journals[index].account.name, hex::encode(digest))
    });
    let to_event = |(position, amount, time_ms): (usize, i64, i64)| {
        let kind = if amount < 0 {
            RequestKind::Refund
        } else {
            RequestKind::Charge
        };
        (
            position,
            RequestEvent {
                kind,
                amount,
                time_ms,
            },
        )
    };
    Ok(sql
        .query_batch(&query, rows)?
        .into_iter()
        .map(to_event)
        .collect())
}

/// Reads up to `PAGE_SIZE` requests that are later than their account's time, from the hexadecimal
/// digest `start` on. Each comes with the index of its account.
pub(super) fn read_requests(
    sql: &mut SqlConnection,
    accounts: &[(&[u8], i64)],
    start: &str,
) -> sql::Result<Vec<(usize, StoredRequest)>> {
    let query = format!(
        "SELECT v.n, t.digest, t.amount, t.time_ms, {} FROM {} {} quota_imported_ids AS t
         ON t.account = v.account AND t.digest >= v.low WHERE t.time_ms > v.cutoff
         ORDER BY t.digest LIMIT {PAGE_SIZE}",
        sql.dialect.cast_to_text("t.parts"),
        (sql.dialect).row_set(&[
            ("n", Int),
            ("account", Name),
            ("low", Name),
            ("cutoff", Int)
        ]),
        sql.dialect.lookup_join()
    );
    let rows = accounts.iter().enumerate();
    let rows = rows.map(|(index, (key, cutoff_ms))| (index, encode_name(key), start, cutoff_ms));
    let to_request =
        |(index, digest, amount, time_ms, parts): (usize, String, i64, i64, String)| {
            let mut id_digest = [0; _];
            hex::decode_to_slice(digest, &mut id_digest).map_err(sql::Error::data)?;
            let parts = parse_parts(&parts)?;
            Ok((
                index,
                StoredRequest {
                    id_digest,
                    time_ms,
                    amount,
                    parts,
                },
            ))
        };
    sql.query_batch(&query, rows)?
        .into_iter()
        .map(to_request)
        .collect()
}
