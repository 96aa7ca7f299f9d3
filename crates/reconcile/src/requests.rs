//! Builds and sends the requests that acknowledge entries and replace an account's fencing token.

use crate::backend::RedisBackend;
use crate::fencing_token::{CommitId, FencingToken, derive_incarnation};
use crate::snapshot::{CorrectionRequest, RedisSnapshot};
use crate::sql_state::SqlState;

/// Whether acknowledging `stored` deletes the entry `head`, which the token must then stand for.
pub(crate) fn is_acknowledged(head: u32, stored: Option<&RedisSnapshot>) -> bool {
    stored.is_some_and(|stored| stored.cursor_digests.contains(&head))
}

/// Builds a request that stores `commit_id` and `head` in the token, and acknowledges the entries
/// of `stored`. Without `head`, the token keeps its own.
pub(crate) fn build_request(
    snapshot: &RedisSnapshot,
    commit_id: CommitId,
    head: Option<u32>,
    stored: Option<&RedisSnapshot>,
) -> CorrectionRequest {
    let head = head.or(snapshot.get_token_head()).unwrap_or(0);
    let token = match stored {
        // What follows a `close` in the journal belongs to a new account.
        Some(stored) if stored.ends_with_close => FencingToken::new(
            commit_id,
            derive_incarnation(&[&stored.cursor]),
            &snapshot.key,
            0,
        ),
        _ => {
            let mut token =
                FencingToken::new(commit_id, snapshot.sql_incarnation(), &snapshot.key, head);
            token.is_suspended = snapshot.is_suspended();
            token
        }
    };
    CorrectionRequest {
        cursor: stored
            .map(|stored| stored.cursor.clone())
            .unwrap_or_default(),
        ..CorrectionRequest::new(snapshot, token)
    }
}

/// Deletes a closed account's credit from an old copy, and makes the rest a new incarnation. Its
/// entries stay pending, because they have the grants that clients have made since.
pub(crate) fn build_purge(
    snapshot: &RedisSnapshot,
    state: &SqlState,
    commit_id: CommitId,
) -> CorrectionRequest {
    let closed_ms = state.record.as_ref().map_or(0, |record| record.closed_ms);
    let later_entries = snapshot
        .grant_entries
        .iter()
        .filter(|(time_ms, _)| *time_ms >= closed_ms);
    let retained: Vec<_> = later_entries.map(|(_, grant)| &grant.name).collect();
    let closes_if_drained = snapshot.is_complete
        && snapshot.unstored.is_empty()
        && retained.is_empty()
        && state.get_open_record().is_none();
    let names = snapshot.grants.iter().map(|grant| &grant.name);
    let deleted = names.filter(|name| !retained.contains(name) && !state.rows.contains_key(*name));
    let incarnation = derive_incarnation(&[
        &commit_id.run.to_le_bytes(),
        &commit_id.commit.to_le_bytes(),
        &snapshot.key,
    ]);
    CorrectionRequest {
        cursor: if closes_if_drained {
            snapshot.cursor.clone()
        } else {
            Vec::new()
        },
        deleted_grants: deleted.cloned().collect(),
        closes_if_drained,
        ..CorrectionRequest::new(
            snapshot,
            FencingToken::new(commit_id, incarnation, &snapshot.key, 0),
        )
    }
}

/// Returns whether each request was applied. Entries are acknowledged even if Redis rejects the
/// corrections, with the `head` that the account had.
pub(crate) fn apply_or_acknowledge<B: RedisBackend>(
    backend: &mut B,
    requests: &[CorrectionRequest],
    snapshots: &[&RedisSnapshot],
) -> Result<Vec<bool>, B::Error> {
    let applied = backend.apply_corrections(requests)?;
    let mut acknowledgements = Vec::new();
    for ((request, snapshot), is_applied) in requests.iter().zip(snapshots).zip(&applied) {
        if let Some(mut token) = FencingToken::parse(&request.new_token)
            && !is_applied
            && !request.corrections.is_empty()
            && !request.cursor.is_empty()
        {
            if !snapshot.cursor_digests.contains(&token.head) {
                token.head = snapshot.get_token_head().unwrap_or(0);
            }
            acknowledgements.push(CorrectionRequest {
                cursor: request.cursor.clone(),
                ..CorrectionRequest::new(snapshot, token)
            });
        }
    }
    backend.apply_corrections(&acknowledgements)?;
    Ok(applied)
}
