//! Brings back the accounts that Redis has lost.
//!
//! SQL records the epoch of the primary on which each account was last seen. One that is missing
//! in that same epoch was deleted, and is only listed. One that is missing in another was lost.

use quota_core::protocol::MAX_GRANTS_PER_CALL;

use crate::backend::{LockScope, Presence, RedisBackend, SqlBackend};
use crate::fencing_token::{CommitId, FencingToken};
use crate::grant_comparer::create_grant_from_row;
use crate::ids::{IDS_PER_CALL, visit_requests};
use crate::reconciler::{Mode, Reconciler};
use crate::snapshot::{CorrectionRequest, Grant, GrantCorrection, RedisSnapshot};
use crate::sql_state::{AccountRecord, SqlState, SqlUpdate, UserRow};

/// What to do about missing accounts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MissingPolicy {
    /// Recreate those that were lost. A scan has looked for new names in this epoch.
    RecreateLost {
        epoch: i64,
    },
    /// The keys existed in this epoch, so any that is missing was deleted.
    ListDeleted {
        epoch: i64,
    },
    RecreateAll,
    CloseAll,
}

#[derive(Debug, Default)]
pub struct ExistenceReport {
    /// The accounts that were recreated or closed.
    pub resolved: Vec<Vec<u8>>,
    /// Those that stay missing.
    pub missing: Vec<Vec<u8>>,
    /// Those that need another attempt.
    pub undecided: Vec<Vec<u8>>,
    /// Those that were recreated without their grants, and need a check to get them.
    pub incomplete: Vec<Vec<u8>>,
}

impl Reconciler {
    /// Checks that the primary has those of SQL's open `accounts` whose slots it owns.
    pub fn check_existence<B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
        accounts: &[(Vec<u8>, AccountRecord)],
        policy: MissingPolicy,
        now_ms: i64,
    ) -> Result<ExistenceReport, B::Error> {
        let mut report = ExistenceReport::default();
        let keys: Vec<_> = accounts.iter().map(|(key, _)| key.as_slice()).collect();
        let epoch = match policy {
            MissingPolicy::RecreateLost { epoch } | MissingPolicy::ListDeleted { epoch } => epoch,
            MissingPolicy::RecreateAll | MissingPolicy::CloseAll => backend.read_epoch()?,
        };
        let presences = backend.probe(&keys)?;
        // Epochs never repeat, so this dates the probe.
        if backend.read_epoch()? != epoch {
            report.undecided = keys.into_iter().map(Vec::from).collect();
            return Ok(report);
        }

        let mut epochs = Vec::new();
        let mut absent = Vec::new();
        for ((key, record), presence) in accounts.iter().zip(presences) {
            match presence {
                Presence::Present if record.epoch != Some(epoch) => {
                    epochs.push((key.as_slice(), Some(epoch)))
                }
                Presence::Present | Presence::Foreign => {}
                Presence::Unknown => report.undecided.push(key.clone()),
                Presence::Missing | Presence::Occupied => absent.push((key, record, presence)),
            }
        }
        let to_snapshot = |(key, record, _): &(&Vec<u8>, &AccountRecord, _)| RedisSnapshot {
            key: key.to_vec(),
            incarnation: record.incarnation,
            now_ms,
            ..RedisSnapshot::default()
        };
        let snapshots: Vec<_> = absent.iter().map(to_snapshot).collect();
        let states = backend.read_states(&Vec::from_iter(&snapshots))?;
        let has_lost_commits = !absent.is_empty()
            && backend
                .read_runs(&[])?
                .iter()
                .any(|run| run.has_lost_commit());

        let mut selected = Vec::new();
        for ((key, listed, presence), state) in absent.into_iter().zip(&states) {
            let Some(record) = state.get_open_record() else {
                continue;
            };
            let is_only_row = !state.rows.is_empty() && state.grants.is_empty();
            if is_only_row || state.could_idle_out(now_ms) {
                continue;
            }
            if (record.incarnation, record.head) != (listed.incarnation, listed.head) {
                report.undecided.push(key.clone());
                continue;
            }
            // Without its `[[table]]`, the account would lack its main grant.
            if record.settings.is_loaded
                && state.rows.is_empty()
                && policy != MissingPolicy::CloseAll
            {
                report
                    .missing
                    .extend((!state.grants.is_empty()).then(|| key.clone()));
                continue;
            }
            let is_lost = record.epoch.is_some_and(|seen| seen != epoch) && !has_lost_commits;
            let is_selected = match policy {
                MissingPolicy::RecreateLost { .. } => is_lost && presence == Presence::Missing,
                MissingPolicy::ListDeleted { .. } => false,
                MissingPolicy::RecreateAll => presence == Presence::Missing,
                MissingPolicy::CloseAll => true,
            };
            if is_selected && self.mode != Mode::Report {
                selected.push((key.as_slice(), state));
            } else {
                report.missing.push(key.clone());
                epochs.extend(record.epoch.map(|_| (key.as_slice(), None)));
            }
        }
        if self.mode == Mode::Report {
            return Ok(report);
        }

        if policy == MissingPolicy::CloseAll {
            close_accounts(backend, &selected, now_ms, &mut report)?;
        } else if !selected.is_empty() {
            // The new tokens need a commit, to reveal a later rollback of SQL.
            backend.begin(LockScope::Accounts(&[selected[0].0]))?;
            let commit_id = backend.allocate_commit_id()?;
            backend.commit(commit_id)?;
            // The epoch follows the creation, so that a crash in between leaves the account lost.
            let created = recreate_accounts(backend, &selected, commit_id, now_ms, &mut report)?;
            epochs.extend(created.into_iter().map(|key| (key, Some(epoch))));
        }
        if !epochs.is_empty() {
            backend.begin(LockScope::Accounts(&keys))?;
            let commit_id = backend.allocate_commit_id()?;
            backend.write_epochs(&epochs)?;
            backend.commit(commit_id)?;
        }
        Ok(report)
    }
}

fn close_accounts<B: SqlBackend>(
    backend: &mut B,
    accounts: &[(&[u8], &SqlState)],
    now_ms: i64,
    report: &mut ExistenceReport,
) -> Result<(), B::Error> {
    let keys: Vec<_> = accounts.iter().map(|(key, _)| *key).collect();
    let to_snapshot = |key: &&[u8]| RedisSnapshot {
        key: key.to_vec(),
        now_ms,
        ..RedisSnapshot::default()
    };
    let snapshots: Vec<_> = keys.iter().map(to_snapshot).collect();
    if keys.is_empty() {
        return Ok(());
    }
    backend.begin(LockScope::Accounts(&keys))?;
    let commit_id = backend.allocate_commit_id()?;
    let mut updates = Vec::new();
    for ((key, state), current) in accounts
        .iter()
        .zip(backend.read_states(&Vec::from_iter(&snapshots))?)
    {
        match current.record {
            Some(record) if state.record.as_ref() == Some(&record) => {
                updates.push(SqlUpdate::close(key, record, now_ms))
            }
            _ => report.undecided.push(key.to_vec()),
        }
    }
    backend.write_updates(&updates)?;
    backend.commit(commit_id)?;
    report
        .resolved
        .extend(updates.into_iter().map(|update| update.key));
    Ok(())
}

/// Creates each account in one call, with its ids. Returns the keys that were created.
fn recreate_accounts<'a, B: RedisBackend + SqlBackend>(
    backend: &mut B,
    accounts: &[(&'a [u8], &SqlState)],
    commit_id: CommitId,
    now_ms: i64,
    report: &mut ExistenceReport,
) -> Result<Vec<&'a [u8]>, B::Error> {
    let get_cutoff = |state: &SqlState| state.record.as_ref()?.get_id_cutoff_ms(now_ms);
    let cutoffs: Vec<_> = accounts
        .iter()
        .map(|(key, state)| (*key, get_cutoff(state)))
        .collect();
    let mut created = Vec::new();
    visit_requests(
        backend,
        &cutoffs,
        0,
        &mut |backend, first_index, requests| {
            let mut commands = Vec::new();
            let mut keys = Vec::new();
            for ((key, state), requests) in accounts[first_index..].iter().zip(requests) {
                let (Some(record), Some(grants)) = (&state.record, list_grants(state, now_ms))
                else {
                    let is_unread = state
                        .rows
                        .values()
                        .any(|row| matches!(row, UserRow::Unread));
                    if is_unread {
                        &mut report.undecided
                    } else {
                        &mut report.missing
                    }
                    .push(key.to_vec());
                    continue;
                };
                let requests = requests.filter(|requests| requests.len() <= IDS_PER_CALL);
                // A large account starts without SQL's head, so a check merges the rest into it.
                let is_whole = requests.is_some() && grants.len() <= MAX_GRANTS_PER_CALL;
                let head = record.head.filter(|_| is_whole).unwrap_or(0);
                let is_included = |grant: &Grant| is_whole || state.rows.contains_key(&grant.name);
                let to_creation = |grant| GrantCorrection {
                    expected_version: None,
                    grant,
                };
                commands.push(CorrectionRequest {
                    key: key.to_vec(),
                    incarnation: record.incarnation,
                    new_token: FencingToken::new(commit_id, record.incarnation, key, head)
                        .to_bytes(),
                    expired_credit: if is_whole {
                        sum_expired_credit(&grants, record, now_ms)
                    } else {
                        0
                    },
                    corrections: grants
                        .into_iter()
                        .filter(is_included)
                        .map(to_creation)
                        .collect(),
                    settings: Some(record.settings),
                    requests: requests.unwrap_or_default(),
                    ..CorrectionRequest::default()
                });
                keys.push((*key, is_whole));
            }
            for ((key, is_whole), is_created) in keys.into_iter().zip(backend.recreate(&commands)?)
            {
                if is_created {
                    created.push(key);
                    report.resolved.push(key.to_vec());
                    report.incomplete.extend((!is_whole).then(|| key.to_vec()));
                } else {
                    report.undecided.push(key.to_vec());
                }
            }
            Ok(())
        },
    )?;
    Ok(created)
}

/// Returns the general credit that has expired since the last change that SQL has.
fn sum_expired_credit(grants: &[Grant], record: &AccountRecord, now_ms: i64) -> i64 {
    let since = record.active_ms.max(record.settings.changed_ms) / 1000;
    let get_expired_credit = |grant: &Grant| {
        let until =
            (grant.terms.until).filter(|until| (since + 1..=now_ms / 1000).contains(until))?;
        let last = grant.project(until - 1);
        let limit = last.terms.total.saturating_add(last.carried);
        (last.terms.scope.is_none()).then(|| limit.saturating_sub(last.used).max(0))
    };
    (grants.iter().filter_map(get_expired_credit)).fold(0, i64::saturating_add)
}

/// Returns the grants that Redis would have, or `None` if a row of the user's cannot be read.
fn list_grants(state: &SqlState, now_ms: i64) -> Option<Vec<Grant>> {
    let stored = state
        .grants
        .iter()
        .filter(|(name, grant)| !grant.may_be_purged(now_ms) && !state.rows.contains_key(*name));
    let mut grants: Vec<_> = stored
        .map(|(name, grant)| state.get_latest_grant(name, grant))
        .collect();
    for (name, row) in &state.rows {
        grants.push(create_grant_from_row(name, row)?);
    }
    Some(grants)
}
