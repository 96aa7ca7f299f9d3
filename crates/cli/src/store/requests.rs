//! Looks up requests in `quota_entries`, to bill each once and to restore idempotency keys.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use quota_core::account::IdDigest;
use reconcile::{
    Classification, Part, RequestEvent, RequestKind, RequestPage, SqlState, StoredRequest,
};

use super::imported_ids;
use crate::names::{REUSE_MARKER, build_reuse_prefix, encode_name, is_truncated, unescape};
use crate::redis::{Entry, Journal};
use crate::sql::Type::{Int, Name};
use crate::sql::{self, Param, SqlConnection};

pub(super) const PAGE_SIZE: usize = 20_000;
/// A cursor into `quota_imported_ids` starts with this, which no encoded id does.
const IMPORTED_CURSOR_PREFIX: &str = "\\x#";

/// What SQL has under the ids of one journal.
#[derive(Default)]
pub struct BilledRequests<'j> {
    /// Each event has the `kind` of its row of `quota_entries`, or an empty one.
    events: HashMap<&'j str, Vec<(String, RequestEvent)>>,
    /// The time of the account's newest pruned entry, if any.
    watermark_ms: Option<i64>,
}

/// The entries of one journal, classified by whether SQL has them.
#[derive(Default)]
pub struct Deduplicated<'j> {
    /// The entries to bill, oldest first.
    pub new: Vec<&'j Entry>,
    /// The requests that Redis has applied a second time.
    pub reapplied: Vec<&'j Entry>,
    /// A new entry that is no newer than the watermark, and so may have been stored and pruned.
    pub possibly_pruned: Option<&'j Entry>,
}

impl Deduplicated<'_> {
    /// Returns `None` if an entry names a grant that neither side has.
    pub fn list_new_parts(&self, journal: &Journal, state: &SqlState) -> Option<Vec<Part>> {
        decode_parts(&self.new, journal, state).collect()
    }

    pub fn list_reapplied_parts(&self, journal: &Journal, state: &SqlState) -> Vec<Part> {
        if self.reapplied.is_empty() {
            return Vec::new();
        }
        decode_parts(&self.reapplied, journal, state)
            .flatten()
            .collect()
    }
}

/// Entries have grant names encoded for SQL, and the reconciler needs the original bytes.
fn decode_parts<'a>(
    entries: &'a [&'a Entry],
    journal: &'a Journal,
    state: &'a SqlState,
) -> impl Iterator<Item = Option<Part>> {
    let names = journal.snapshot.grants.iter().map(|grant| &grant.name);
    let names = names.chain(state.grants.keys());
    let names: HashMap<_, _> = names.map(|name| (encode_name(name), name)).collect();
    let parts = entries.iter().flat_map(|entry| &entry.parts);
    parts.map(move |(grant, period, amount)| {
        Some(Part {
            grant: names.get(grant)?.to_vec(),
            period: *period,
            amount: *amount,
        })
    })
}

pub fn find_billed<'j>(
    sql: &mut SqlConnection,
    journals: &[&'j Journal],
) -> sql::Result<Vec<BilledRequests<'j>>> {
    let dialect = sql.dialect;
    let mut billed = Vec::from_iter(journals.iter().map(|_| BilledRequests::default()));
    let query = format!(
        "SELECT v.n, t.up_to_ms FROM {} {} quota_pruned AS t ON t.account = v.account",
        dialect.row_set(&[("n", Int), ("account", Name)]),
        dialect.lookup_join()
    );
    let with_entries = journals
        .iter()
        .enumerate()
        .filter(|(_, journal)| !journal.entries.is_empty());
    let accounts = with_entries
        .clone()
        .map(|(index, journal)| (index, &journal.account.name));
    for (index, up_to_ms) in sql.query_batch::<(usize, i64)>(&query, accounts)? {
        billed[index].watermark_ms = Some(up_to_ms);
    }

    let mut ids = Vec::new();
    for (index, journal) in with_entries {
        let distinct: HashSet<&str> = journal.entries.iter().map(|entry| &*entry.id).collect();
        ids.extend(distinct.into_iter().map(|id| (index, id)));
    }
    let build_query = |columns: &[_], condition| {
        format!(
            "SELECT v.n, t.kind, t.amount, {} FROM {} {} quota_entries AS t {} ON t.account = v.account AND {condition}",
            dialect.to_unix_ms("t.at"),
            dialect.row_set(&[&[("n", Int), ("account", Name)], columns].concat()),
            dialect.lookup_join(),
            dialect.build_index_hint("PRIMARY")
        )
    };
    type Row = (usize, String, i64, i64);
    let numbered = ids
        .iter()
        .enumerate()
        .map(|(position, &(index, id))| (position, &journals[index].account.name, id));
    let query = build_query(&[("id", Name)], "t.request_id = v.id");
    let mut rows: Vec<Row> = sql.query_batch(&query, numbered.clone())?;

    // Only an id that SQL has, or has pruned, can have been reused.
    let found: HashSet<_> = rows.iter().map(|row| row.0).collect();
    let reusable = numbered.filter(|(position, ..)| {
        found.contains(position) || billed[ids[*position].0].watermark_ms.is_some()
    });
    let ranges = reusable.map(|(position, account, id)| {
        let prefix = build_reuse_prefix(id);
        (
            position,
            account,
            format!("{prefix}0"),
            format!("{prefix}:"),
        )
    });
    let query = build_query(
        &[("low", Name), ("high", Name)],
        "t.request_id BETWEEN v.low AND v.high",
    );
    rows.extend(sql.query_batch::<Row>(&query, ranges)?);

    for (position, kind_name, amount, time_ms) in rows {
        let (index, id) = ids[position];
        let kind = if kind_name == "refund" {
            RequestKind::Refund
        } else {
            RequestKind::Charge
        };
        let events = billed[index].events.entry(id).or_default();
        events.push((
            kind_name,
            RequestEvent {
                kind,
                amount,
                time_ms,
            },
        ));
    }
    for (position, event) in imported_ids::find_events(sql, journals, &ids)? {
        let (index, id) = ids[position];
        let events = billed[index].events.entry(id).or_default();
        events.push((String::new(), event));
    }
    Ok(billed)
}

impl<'j> BilledRequests<'j> {
    /// Selects the entries to bill. In the rare case that one must be changed, `copy` receives a
    /// changed journal. Returns the journal that has the selected entries.
    pub fn deduplicate(
        self,
        journal: &'j Journal,
        state: &SqlState,
        copy: &'j OnceCell<Journal>,
    ) -> (&'j Journal, Deduplicated<'j>) {
        let snapshot = &journal.snapshot;
        let record = state
            .record
            .as_ref()
            .filter(|_| !state.is_included_in(snapshot) || snapshot.is_closing);
        let remember = record
            .map_or(0, |record| record.settings.remember)
            .max(snapshot.settings.remember);
        let closed_ms = state.record.as_ref().map_or(0, |record| record.closed_ms);
        let grant_names: HashMap<_, _> = state
            .grants
            .keys()
            .map(|name| (encode_name(name), name))
            .collect();
        let mut events = self.events;
        let (mut new_indexes, mut reapplied, mut changed) = (Vec::new(), Vec::new(), Vec::new());
        for (index, entry) in journal.entries.iter().enumerate() {
            let known = events.entry(&entry.id).or_default();
            // A `CLOSE` ends the retention of ids, but not the redelivery of a settlement.
            let is_relevant = |event: &RequestEvent| {
                event.time_ms >= closed_ms
                    || entry.time_ms <= closed_ms
                    || entry.request_kind == RequestKind::Settlement && event.amount == entry.amount
            };
            let relevant: Vec<_> = known
                .iter()
                .map(|(_, event)| *event)
                .filter(is_relevant)
                .collect();
            let mut event = RequestEvent {
                kind: entry.request_kind,
                amount: entry.amount,
                time_ms: entry.time_ms,
            };
            match event.classify(&relevant, remember * 1000) {
                Classification::New(amount) => event.amount = amount,
                Classification::Stored => continue,
                Classification::Reapplied => {
                    reapplied.push(entry);
                    continue;
                }
            }
            let is_reused = known
                .iter()
                .any(|(kind, other)| kind == entry.kind && other.amount == event.amount);
            known.push((entry.kind.into(), event));
            new_indexes.push(index);

            let resolve_period = |(grant, period, _): &(String, i64, i64)| {
                grant_names.get(grant).map_or(*period, |name| {
                    state.resolve_period(snapshot, name, *period, entry.time_ms)
                })
            };
            let has_wrong_period = entry
                .parts
                .iter()
                .any(|part| resolve_period(part) != part.1);
            if is_reused || has_wrong_period || event.amount != entry.amount {
                let mut entry = Entry {
                    is_reused,
                    ..entry.clone()
                };
                entry
                    .parts
                    .iter_mut()
                    .for_each(|part| part.1 = resolve_period(part));
                entry.reduce_refund(event.amount);
                changed.push((index, entry));
            }
        }

        let journal = if changed.is_empty() {
            journal
        } else {
            copy.get_or_init(|| {
                let mut journal = journal.clone();
                for (index, entry) in changed {
                    journal.entries[index] = entry;
                }
                journal
            })
        };
        let new: Vec<_> = new_indexes
            .into_iter()
            .map(|index| &journal.entries[index])
            .collect();
        let possibly_pruned = new
            .iter()
            .copied()
            .find(|entry| Some(entry.time_ms) <= self.watermark_ms);
        (
            journal,
            Deduplicated {
                new,
                reapplied,
                possibly_pruned,
            },
        )
    }
}

/// See [`reconcile::SqlBackend::read_requests`]. With `cursor`, there must be one account.
pub fn read_requests(
    sql: &mut SqlConnection,
    accounts: &[(&[u8], i64)],
    cursor: Option<&str>,
) -> sql::Result<RequestPage> {
    let imported_start = cursor.and_then(|cursor| cursor.strip_prefix(IMPORTED_CURSOR_PREFIX));
    let mut page = match imported_start {
        Some(_) => RequestPage::default(),
        None => read_entries(sql, accounts, cursor)?,
    };
    if page.next.is_none() {
        let imported =
            imported_ids::read_requests(sql, accounts, imported_start.unwrap_or_default())?;
        page.next = (imported.get(PAGE_SIZE - 1))
            .map(|(_, last)| format!("{IMPORTED_CURSOR_PREFIX}{}", hex::encode(last.id_digest)));
        page.requests.extend(imported);
    }
    (page.requests).sort_by_key(|(_, request)| (request.time_ms, request.amount < 0));
    Ok(page)
}

fn read_entries(
    sql: &mut SqlConnection,
    accounts: &[(&[u8], i64)],
    cursor: Option<&str>,
) -> sql::Result<RequestPage> {
    let dialect = sql.dialect;
    let time_ms = dialect.to_unix_ms("t.at");
    let columns = format!(
        "t.request_id, t.amount, {time_ms}, {}",
        dialect.cast_to_text("t.parts")
    );
    let rows: Vec<(usize, String, i64, i64, String)> = if let (Some(cursor), [(key, cutoff_ms)]) =
        (cursor, accounts)
    {
        let [account, start, cutoff] = [1, 2, 3].map(|number| dialect.placeholder(number));
        let query = format!(
            "SELECT 0, {columns} FROM quota_entries AS t WHERE t.account = {account} AND t.request_id >= {start}
             AND {time_ms} > {cutoff} AND t.amount <> 0 ORDER BY t.request_id LIMIT {PAGE_SIZE}"
        );
        sql.query(
            &query,
            &[
                Param::Text(Some(&encode_name(key))),
                Param::Text(Some(cursor)),
                Param::Int(Some(*cutoff_ms)),
            ],
        )?
    } else {
        let query = format!(
            "SELECT v.n, {columns} FROM {} {} quota_entries AS t ON t.account = v.account
             WHERE {time_ms} > v.cutoff AND t.amount <> 0 LIMIT {PAGE_SIZE}",
            dialect.row_set(&[("n", Int), ("account", Name), ("cutoff", Int)]),
            dialect.lookup_join()
        );
        let rows = accounts.iter().enumerate();
        sql.query_batch(
            &query,
            rows.map(|(index, (key, cutoff_ms))| (index, encode_name(key), cutoff_ms)),
        )?
    };

    let next = rows.get(PAGE_SIZE - 1).map(|row| row.1.clone());
    let mut requests = Vec::new();
    for (index, id, amount, time_ms, parts) in rows.into_iter().filter(|row| !is_truncated(&row.1))
    {
        let id = unescape(id.split(REUSE_MARKER).next().unwrap_or_default());
        let request = StoredRequest {
            id_digest: IdDigest::of(&id).to_bytes(),
            time_ms,
            amount,
            parts: parse_parts(&parts)?,
        };
        requests.push((index, request));
    }
    Ok(RequestPage { requests, next })
}

pub(super) fn parse_parts(json: &str) -> sql::Result<Vec<Part>> {
    let parts: Vec<(String, i64, i64)> = serde_json::from_str(json).map_err(sql::Error::data)?;
    let to_part = |(grant, period, amount): (String, _, _)| Part {
        grant: unescape(&grant),
        period,
        amount,
    };
    Ok(parts.into_iter().map(to_part).collect())
}
