//! Moves a renamed account in SQL, so that its credit exists only under its new key.
//!
//! An entry is billed to the key under which it was made. Every copy of it is then the same request,
//! whether it is read from the original, a copy, an old dump or a stalled sync's memory.

use std::collections::BTreeMap;

use crate::backend::{FoundAccount, LockScope, Presence, RedisBackend, SqlBackend};
use crate::fencing_token::FencingToken;
use crate::ids::visit_request_pages;
use crate::reconciler::{ReconcileReport, Reconciler};
use crate::requests::build_request;
use crate::snapshot::{CorrectionRequest, Grant, RedisSnapshot};
use crate::sql_state::{AccountRecord, Relation, SqlState, SqlUpdate};
use crate::stored_grant::StoredGrant;

/// Bounds the time for which every writer waits.
const RENAMES_PER_TRANSACTION: usize = 100;

impl Reconciler {
    /// Stores the entries that renamed or copied accounts made under their former keys, and then
    /// records each account under its key. Their other entries must not be stored before that.
    pub fn resolve_renames<B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
        snapshots: &[&RedisSnapshot],
    ) -> Result<ReconcileReport, B::Error> {
        // An account without a token may have reopened the former key of another, and its entries
        // would merge the two. So it comes later, and alone.
        let (unsynced, mut synced): (Vec<&RedisSnapshot>, Vec<_>) =
            (snapshots.iter()).partition(|snapshot| snapshot.token.is_empty());
        // Accounts that have swapped their keys must be in one group.
        synced.sort_by_key(|snapshot| snapshot.has_renamed_predecessor);
        let swapped =
            synced.split_off(synced.partition_point(|snapshot| !snapshot.has_renamed_predecessor));
        let mut report = ReconcileReport::default();
        for group in synced
            .chunks(RENAMES_PER_TRANSACTION)
            .chain([&swapped[..]])
            .chain(unsynced.chunks(1))
        {
            for snapshot in group
                .iter()
                .filter(|snapshot| snapshot.former_key.is_some())
            {
                while store_former_entries(backend, &snapshot.key)? {}
            }
            self.repair_renamed(backend, group, &mut report)?;
        }
        Ok(report)
    }
}

/// Stores and acknowledges one read of entries. Returns false if none is left, or it is blocked.
fn store_former_entries<B: RedisBackend + SqlBackend>(
    backend: &mut B,
    key: &[u8],
) -> Result<bool, B::Error> {
    let Some((mut former, entries)) = backend.read_snapshots(&[key])?.pop() else {
        return Ok(false);
    };
    let Some(former_key) = former.former_key.take() else {
        return Ok(false);
    };
    former.key = former_key;
    // The settings may have changed since, which must not affect the original of a copy.
    former.settings.changed_ms = 0;
    if former.is_renamed()
        && let Some(is_moved) = move_to_intermediate_key(backend, &former, key)?
    {
        return Ok(is_moved);
    }
    let Some(commit_id) = backend.store_former_entries(&former, &entries)? else {
        return Ok(false);
    };
    let head = former.cursor_digests.last().copied();
    let mut request = build_request(&former, commit_id, head, Some(&former));
    request.key = key.to_vec();
    // The token must go on naming the key that SQL knows.
    if former.is_renamed() {
        request.new_token = former.token.clone();
    }
    Ok(backend.apply_corrections(&[request])? == [true])
}

/// After several renames, moves the account in SQL to the key of `former`, so that the next key
/// inherits the usage under it. Returns `None` if that key belongs to another account in SQL.
fn move_to_intermediate_key<B: RedisBackend + SqlBackend>(
    backend: &mut B,
    former: &RedisSnapshot,
    current_key: &[u8],
) -> Result<Option<bool>, B::Error> {
    backend.begin(LockScope::All)?;
    let relation = (backend.read_states(&[former])?.pop()).map(|state| state.relation);
    if !matches!(relation, Some(Relation::New | Relation::Current)) {
        backend.rollback()?;
        return Ok(None);
    }
    let commit_id = backend.allocate_commit_id()?;
    let postponed = move_renamed_accounts(backend, &[(former, current_key)])?;
    backend.commit(commit_id)?;
    let request = CorrectionRequest {
        key: current_key.to_vec(),
        ..build_request(former, commit_id, None, None)
    };
    Ok(Some(
        postponed.is_empty() && backend.apply_corrections(&[request])? == [true],
    ))
}

/// Removes and returns the snapshots that must wait for another rename, or for their former entries.
pub(crate) fn extract_postponed<E>(read: &mut Vec<(RedisSnapshot, E)>) -> Vec<(RedisSnapshot, E)> {
    let mut postponed = Vec::from_iter(read.extract_if(.., |(snapshot, _)| {
        snapshot.former_key.is_some() || snapshot.awaits_predecessor()
    }));
    // Accounts that have swapped their keys can only move together.
    let has_taken_key =
        |snapshot: &RedisSnapshot| snapshot.is_renamed() && snapshot.has_renamed_predecessor;
    let has_left = |key: &[u8], (other, _): &(RedisSnapshot, E)| {
        other.is_renamed()
            && FencingToken::parse(&other.token).is_some_and(|token| token.matches_key(key))
    };
    let lacks_predecessor = |(snapshot, _): &(RedisSnapshot, E)| {
        has_taken_key(snapshot) && !read.iter().any(|other| has_left(&snapshot.key, other))
    };
    if read.iter().any(lacks_predecessor) {
        postponed.extend(read.extract_if(.., |(snapshot, _)| has_taken_key(snapshot)));
    }
    postponed
}

/// Closes the former keys of the renamed accounts in `snapshots`, and gives their grants and ids to
/// the new keys. The original of a copy stays open, and gives only its ids. Each snapshot comes with
/// the account's current key. Requires every writer lock if any account is renamed. Returns the keys
/// that must wait, because a slot is migrating.
pub(crate) fn move_renamed_accounts<B: RedisBackend + SqlBackend>(
    backend: &mut B,
    snapshots: &[(&RedisSnapshot, &[u8])],
) -> Result<Vec<Vec<u8>>, B::Error> {
    let renamed = snapshots
        .iter()
        .filter(|(snapshot, _)| snapshot.is_renamed());
    let (renamed, new_keys): (Vec<_>, Vec<_>) = renamed
        .filter_map(|&(snapshot, key)| {
            Some(((snapshot, FencingToken::parse(&snapshot.token)?), key))
        })
        .unzip();
    let Some(now_ms) = renamed.first().map(|(snapshot, _)| snapshot.now_ms) else {
        return Ok(Vec::new());
    };
    let incarnations = renamed.iter().map(|(_, token)| token.incarnation);
    let accounts = backend.find_accounts(&Vec::from_iter(incarnations))?;
    let keys: Vec<_> = accounts.iter().map(|(_, key, _)| key.as_slice()).collect();
    let presences = backend.probe(&keys)?;
    let present = backend.read_snapshots(&keys)?;
    let to_snapshot = |(_, key, record): &FoundAccount| RedisSnapshot {
        key: key.clone(),
        incarnation: record.incarnation,
        now_ms,
        ..RedisSnapshot::default()
    };
    let former_snapshots: Vec<_> = accounts.iter().map(to_snapshot).collect();
    let states = backend.read_states(&Vec::from_iter(&former_snapshots))?;

    let new_presences = backend.probe(&new_keys)?;

    let (mut postponed, mut closures, mut moves) = (Vec::new(), BTreeMap::new(), Vec::new());
    for (position, (snapshot, token)) in renamed.into_iter().enumerate() {
        let is_source =
            |(other, key, _): &FoundAccount| *other == position && token.matches_key(key);
        let Some(index) = accounts.iter().position(is_source) else {
            continue;
        };
        let (_, key, record) = &accounts[index];
        if new_presences[position] != Presence::Present || presences[index] == Presence::Unknown {
            postponed.push(snapshot.key.clone());
            continue;
        }
        let current = present.iter().find(|(snapshot, _)| snapshot.key == *key);
        let closed_ms = match (presences[index], current) {
            (Presence::Missing | Presence::Occupied, _) => Some(now_ms),
            // The key was reopened, and all of its entries belong to the new account.
            (_, Some((current, _)))
                if current.incarnation != snapshot.incarnation
                    && ![record.incarnation, token.incarnation]
                        .contains(&current.sql_incarnation()) =>
            {
                let times_ms = current.entry_times_ms;
                Some(times_ms.map_or(current.now_ms, |(oldest_ms, _)| oldest_ms - 1))
            }
            _ => None,
        };
        if let Some(closed_ms) = closed_ms {
            closures.insert(key, SqlUpdate::close(key, record.clone(), closed_ms));
        }
        let state = closed_ms.map(|_| &states[index]);
        moves.push((Source { key, record, state }, snapshot));
    }
    backend.write_updates(&Vec::from_iter(closures.into_values()))?;
    for (source, snapshot) in moves {
        inherit_account(backend, &source, snapshot)?;
    }
    Ok(postponed)
}

/// The account in SQL from which one in Redis was renamed or copied.
struct Source<'a> {
    key: &'a [u8],
    record: &'a AccountRecord,
    /// `None` if the account still exists under its key.
    state: Option<&'a SqlState>,
}

/// The grants come from SQL, because the account may have lost some before it was renamed.
fn inherit_account<B: SqlBackend>(
    backend: &mut B,
    source: &Source,
    snapshot: &RedisSnapshot,
) -> Result<(), B::Error> {
    let mut moved = Vec::new();
    if let Some(state) = &source.state {
        let grants = state.grants.iter();
        moved.extend(grants.map(|(name, stored)| (state.get_latest_grant(name, stored), stored)));
    }
    // This selects the rows of `quota_usage` that earlier accounts have left under the key.
    let with_moved_grants = RedisSnapshot {
        grants: moved.iter().map(|(grant, _)| grant.clone()).collect(),
        ..snapshot.clone()
    };
    let Some(state) = backend.read_states(&[&with_moved_grants])?.pop() else {
        return Ok(());
    };
    if state.relation == Relation::Closed {
        return Ok(());
    }
    let is_new = state.relation == Relation::New;
    let mut record = state.record.clone().unwrap_or_default();
    if is_new {
        let is_newer = snapshot.settings.changed_ms >= source.record.settings.changed_ms;
        record = AccountRecord {
            incarnation: snapshot.sql_incarnation(),
            source: source.record.source.clone(),
            settings: if is_newer {
                snapshot.settings
            } else {
                source.record.settings
            },
            // The account then gets back whatever it lacks.
            head: source.state.as_ref().map(|_| snapshot.derive_fork_head()),
            epoch: Some(snapshot.epoch),
            active_ms: snapshot.now_ms,
            is_closed: false,
            ..record
        };
    }
    record.billed_ms = record.billed_ms.max(source.record.billed_ms);

    let is_inherited = |(grant, _): &(Grant, _)| {
        !state.rows.contains_key(&grant.name) && (is_new || !state.grants.contains_key(&grant.name))
    };
    let rebase = |(grant, stored): (Grant, &StoredGrant)| {
        let is_in_redis = snapshot.grants.iter().any(|other| other.name == grant.name);
        let base = (grant.used).wrapping_sub(state.get_usage(&grant.name, grant.period));
        let stored = StoredGrant {
            period: grant.period,
            carried: grant.carried,
            base: (stored.base.is_some() || !is_in_redis).then_some(base),
            ..stored.clone()
        };
        (grant.name, stored)
    };
    let grants: Vec<_> = moved.into_iter().filter(is_inherited).map(rebase).collect();
    backend.write_updates(&[SqlUpdate {
        key: snapshot.key.clone(),
        incarnation: is_new.then_some(record.incarnation),
        deletes_grants: is_new,
        record: Some(record),
        grants: grants.iter().cloned().collect(),
        versions: grants,
        ..SqlUpdate::default()
    }])?;

    let Some(cutoff_ms) = source.record.get_id_cutoff_ms(snapshot.now_ms) else {
        return Ok(());
    };
    visit_request_pages(backend, source.key, cutoff_ms, |backend, requests| {
        backend.import_requests(&[(&snapshot.key, requests)])
    })
}
