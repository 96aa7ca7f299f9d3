//! Copies idempotency keys from SQL to a Redis that has lost them, and the other way.

use crate::backend::{LockScope, RedisBackend, SqlBackend};
use crate::reconciler::Reconciler;
use crate::snapshot::{CorrectionRequest, RedisSnapshot, StoredRequest};
use crate::sql_state::{AccountRecord, SqlUpdate};

/// Below the module's limit, so that no call blocks the server for 5 ms.
pub(crate) const IDS_PER_CALL: usize = 250;

/// Bounds the memory of an import, as each account may have a full page of ids.
const ACCOUNTS_PER_IMPORT: usize = 100;

impl AccountRecord {
    /// Returns the time after which requests are still retained, unless the account has none.
    pub(crate) fn get_id_cutoff_ms(&self, now_ms: i64) -> Option<i64> {
        let cutoff_ms = (now_ms - self.settings.remember * 1000).max(self.closed_ms - 1);
        (self.billed_ms > cutoff_ms).then_some(cutoff_ms)
    }
}

impl Reconciler {
    /// Records in SQL every request that Redis retains and has acknowledged, because SQL may have
    /// lost their entries. Returns the accounts whose ids could not be read.
    pub fn import_ids<B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
        snapshots: &[&RedisSnapshot],
    ) -> Result<Vec<Vec<u8>>, B::Error> {
        let mut unread_keys = Vec::new();
        let mut remaining = Vec::from_iter(snapshots.iter().map(|snapshot| (*snapshot, 0)));
        while !remaining.is_empty() {
            let batch = remaining.split_off(remaining.len().saturating_sub(ACCOUNTS_PER_IMPORT));
            let cursors = batch.iter();
            let cursors = cursors.map(|(snapshot, cursor)| (&*snapshot.key, *cursor));
            let pages = backend.read_ids(&Vec::from_iter(cursors))?;
            let mut imports = Vec::new();
            for ((snapshot, _), page) in batch.into_iter().zip(pages) {
                let Some(page) = page else {
                    unread_keys.push(snapshot.key.clone());
                    continue;
                };
                remaining.extend(page.next_cursor.map(|cursor| (snapshot, cursor)));
                if !page.requests.is_empty() {
                    imports.push((snapshot, page.requests));
                }
            }
            if !imports.is_empty() {
                commit_imports(backend, &imports)?;
            }
        }
        Ok(unread_keys)
    }
}

fn commit_imports<B: SqlBackend>(
    backend: &mut B,
    imports: &[(&RedisSnapshot, Vec<StoredRequest>)],
) -> Result<(), B::Error> {
    let snapshots = Vec::from_iter(imports.iter().map(|(snapshot, _)| *snapshot));
    let keys = Vec::from_iter(snapshots.iter().map(|snapshot| &*snapshot.key));
    backend.begin(LockScope::Accounts(&keys))?;
    let commit_id = backend.allocate_commit_id()?;
    let mut updates = Vec::new();
    for ((snapshot, requests), state) in imports.iter().zip(backend.read_states(&snapshots)?) {
        let times_ms = requests.iter().map(|request| request.time_ms);
        let record = state.record.map(|record| AccountRecord {
            billed_ms: times_ms.fold(record.billed_ms, i64::max),
            ..record
        });
        updates.push(SqlUpdate {
            key: snapshot.key.clone(),
            record,
            ..SqlUpdate::default()
        });
    }
    backend.write_updates(&updates)?;
    let requests = imports.iter().map(|(_, requests)| requests.as_slice());
    backend.import_requests(&Vec::from_iter(keys.into_iter().zip(requests)))?;
    backend.commit(commit_id)
}

/// Passes each page of one account's requests after `cutoff_ms` to `visit`.
pub(crate) fn visit_request_pages<B: SqlBackend>(
    backend: &mut B,
    key: &[u8],
    cutoff_ms: i64,
    mut visit: impl FnMut(&mut B, &[StoredRequest]) -> Result<(), B::Error>,
) -> Result<(), B::Error> {
    let mut cursor = Some(String::new());
    while let Some(start) = cursor {
        let page = backend.read_requests(&[(key, cutoff_ms)], Some(&start))?;
        let requests = page.requests.into_iter().map(|(_, request)| request);
        visit(backend, &Vec::from_iter(requests))?;
        cursor = page.next.filter(|next| *next != start);
    }
    Ok(())
}

/// Sends each account the idempotency keys that SQL has for it. Returns whether it got them all.
pub(crate) fn restore_ids<B: RedisBackend + SqlBackend>(
    backend: &mut B,
    accounts: &[(&RedisSnapshot, &AccountRecord)],
) -> Result<Vec<bool>, B::Error> {
    let cutoffs = accounts.iter().map(|(snapshot, record)| {
        (
            snapshot.key.as_slice(),
            record.get_id_cutoff_ms(snapshot.now_ms),
        )
    });
    let cutoffs: Vec<_> = cutoffs.collect();
    let mut restored = vec![true; accounts.len()];
    let mut send = |backend: &mut B, batches: &[(usize, &[StoredRequest])]| {
        let mut commands = Vec::new();
        let mut indexes = Vec::new();
        for &(index, requests) in batches {
            let (snapshot, record) = accounts[index];
            for chunk in requests.chunks(IDS_PER_CALL) {
                indexes.push(index);
                commands.push(CorrectionRequest {
                    key: snapshot.key.clone(),
                    incarnation: snapshot.incarnation,
                    token: snapshot.token.clone(),
                    new_token: snapshot.token.clone(),
                    // The ids' deadlines depend on `REMEMBER`.
                    settings: Some(record.settings)
                        .filter(|settings| settings.remember > snapshot.settings.remember),
                    requests: chunk.to_vec(),
                    ..CorrectionRequest::default()
                });
            }
        }
        // One call per round trip lets the server run other clients' commands in between.
        let is_hot = batches.len() == 1;
        let chunk_size = if is_hot { 1 } else { commands.len().max(1) };
        for (commands, indexes) in commands.chunks(chunk_size).zip(indexes.chunks(chunk_size)) {
            for (index, is_applied) in indexes.iter().zip(backend.apply_corrections(commands)?) {
                restored[*index] &= is_applied;
            }
        }
        Ok(())
    };
    visit_requests(
        backend,
        &cutoffs,
        0,
        &mut |backend, first_index, requests| {
            let indexed = (first_index..).zip(&requests);
            let batches: Vec<_> = indexed
                .filter_map(|(index, requests)| Some((index, requests.as_deref()?)))
                .collect();
            send(backend, &batches)?;
            if let ([None], (key, Some(cutoff_ms))) = (&requests[..], cutoffs[first_index]) {
                visit_request_pages(backend, key, cutoff_ms, |backend, requests| {
                    send(backend, &[(first_index, requests)])
                })?;
            }
            Ok(())
        },
    )?;
    Ok(restored)
}

/// The requests of consecutive accounts. `None` is a single account with more than a page of them.
type RequestGroup = Vec<Option<Vec<StoredRequest>>>;

/// Splits `accounts` into groups whose requests fit into a page, which bounds the memory. `visit`
/// receives the index of each group's first account.
pub(crate) fn visit_requests<B: SqlBackend>(
    backend: &mut B,
    accounts: &[(&[u8], Option<i64>)],
    first_index: usize,
    visit: &mut impl FnMut(&mut B, usize, RequestGroup) -> Result<(), B::Error>,
) -> Result<(), B::Error> {
    if accounts.is_empty() {
        return Ok(());
    }
    let recent = accounts
        .iter()
        .enumerate()
        .filter_map(|(index, (key, cutoff_ms))| Some((index, (*key, (*cutoff_ms)?))));
    let (indexes, recent): (Vec<_>, Vec<_>) = recent.unzip();
    let page = backend.read_requests(&recent, None)?;
    if page.next.is_none() {
        let mut group = vec![Vec::new(); accounts.len()];
        for (position, request) in page.requests {
            group[indexes[position]].push(request);
        }
        return visit(backend, first_index, group.into_iter().map(Some).collect());
    }
    drop(page);
    if accounts.len() == 1 {
        return visit(backend, first_index, vec![None]);
    }
    let (first, second) = accounts.split_at(accounts.len() / 2);
    visit_requests(backend, first, first_index, visit)?;
    visit_requests(backend, second, first_index + first.len(), visit)
}
