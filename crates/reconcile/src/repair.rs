//! Compares accounts exactly, and corrects them.
//!
//! Each attempt reads its candidates from Redis again while it holds the writer lock. No sync can
//! store an entry meanwhile, so every entry is either in SQL or pending, and the comparison is
//! exact. Charging and storing preserve the difference that it finds. Only a correction changes it,
//! and each one replaces the account's fencing token, which invalidates concurrent corrections.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use quota_core::protocol::MAX_GRANTS_PER_CALL;

use crate::backend::{LockScope, RedisBackend, SqlBackend, UnstoredParts};
use crate::compare::{Comparison, Difference};
use crate::fencing_token::{CommitId, FencingToken};
use crate::ids::restore_ids;
use crate::reconciler::{Mode, ReconcileReport, Reconciler};
use crate::renames::{extract_postponed, move_renamed_accounts};
use crate::requests::{apply_or_acknowledge, build_purge, build_request, is_acknowledged};
use crate::runs::{Run, collect_run_ids, find_lost_commit};
use crate::snapshot::{CorrectionRequest, RedisSnapshot};
use crate::sql_state::{AccountRecord, Relation, SqlState};

/// An old copy of a closed account takes three attempts, and a correction can lose a race.
const MAX_ATTEMPTS: usize = 5;

#[derive(Clone, Copy, Default)]
pub(crate) struct Candidate<'a> {
    /// The snapshot whose entries have just been stored, if any.
    pub stored: Option<&'a RedisSnapshot>,
    pub is_renamed: bool,
    /// The incarnation in Redis to which SQL's idempotency keys have been restored.
    pub has_ids_in: Option<i64>,
}

pub(crate) type DriftCandidates<'a> = BTreeMap<Vec<u8>, Candidate<'a>>;

/// One account, as it was compared under the writer lock.
struct ComparedAccount<'a> {
    candidate: Candidate<'a>,
    snapshot: RedisSnapshot,
    state: SqlState,
    comparison: Comparison,
    /// The account's record after the commit.
    record: AccountRecord,
}

impl Reconciler {
    pub(crate) fn repair_candidates<B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
        mut candidates: DriftCandidates,
        report: &mut ReconcileReport,
    ) -> Result<(), B::Error> {
        for _ in 0..MAX_ATTEMPTS {
            if candidates.is_empty() {
                break;
            }
            if let Some((commit_id, accounts)) =
                self.compare_with_lock(backend, &mut candidates, report)?
            {
                self.correct_accounts(backend, commit_id, accounts, &mut candidates, report)?;
            }
        }
        report.unfinished.extend(candidates.into_keys());
        Ok(())
    }

    pub(crate) fn repair_renamed<B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
        snapshots: &[&RedisSnapshot],
        report: &mut ReconcileReport,
    ) -> Result<(), B::Error> {
        let candidates = snapshots.iter().copied().map(create_candidate);
        self.repair_candidates(backend, candidates.collect(), report)
    }

    /// Commits what SQL takes from Redis, and leaves in `candidates` only those that are postponed.
    /// In `Mode::Report`, it reports the differences instead, and returns `None`.
    fn compare_with_lock<'a, B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
        candidates: &mut DriftCandidates<'a>,
        report: &mut ReconcileReport,
    ) -> Result<Option<(CommitId, Vec<ComparedAccount<'a>>)>, B::Error> {
        // A rename also closes the account under its old key, which is not known yet.
        let locks_all = candidates.values().any(|candidate| candidate.is_renamed);
        let keys: Vec<_> = candidates.keys().map(Vec::as_slice).collect();
        backend.begin(if locks_all {
            LockScope::All
        } else {
            LockScope::Accounts(&keys)
        })?;
        let mut read = backend.read_snapshots(&keys)?;
        let may_write = self.mode != Mode::Report;
        let mut postponed = Vec::new();
        if may_write {
            postponed
                .extend(read.extract_if(.., |(snapshot, _)| snapshot.is_renamed() && !locks_all));
            postponed.extend(extract_postponed(&mut read));
            // This must precede `read_states`, because a former key may be among the candidates.
            let with_keys = read.iter().map(|(snapshot, _)| (snapshot, &*snapshot.key));
            let keys = move_renamed_accounts(backend, &Vec::from_iter(with_keys))?;
            postponed.extend(read.extract_if(.., |(snapshot, _)| keys.contains(&snapshot.key)));
        }
        let postponed = postponed
            .iter()
            .map(|(snapshot, _)| create_candidate(snapshot));
        let mut current = std::mem::replace(candidates, postponed.collect());
        let (mut snapshots, entries): (Vec<_>, Vec<_>) = read.into_iter().unzip();
        let mut states = backend.read_states(&Vec::from_iter(&snapshots))?;
        let unstored = backend.find_unstored_parts(&entries, &mut states)?;
        exclude_unstored(&mut snapshots, unstored, &mut current);
        // This must precede `read_runs`, because it may record a loss.
        let commit_id = may_write
            .then(|| backend.allocate_commit_id())
            .transpose()?;
        let runs = backend.read_runs(&collect_run_ids(&Vec::from_iter(&snapshots)))?;
        let lost = find_latest_losses(&snapshots, &runs);
        report.has_lost_commits = !lost.is_empty() || runs.iter().any(|run| run.has_lost_commit());

        let mut accounts = Vec::new();
        for (snapshot, state) in snapshots.into_iter().zip(states) {
            let comparison = self.compare(&snapshot, &state, &runs);
            let record = comparison.update.record.as_ref().or(state.record.as_ref());
            if !snapshot.is_complete {
                report.unread.push(snapshot.key.clone());
            }
            accounts.push(ComparedAccount {
                candidate: current.remove(&snapshot.key).unwrap_or_default(),
                record: record.cloned().unwrap_or_default(),
                snapshot,
                state,
                comparison,
            });
        }
        let Some(commit_id) = commit_id else {
            backend.rollback()?;
            let found = accounts.into_iter();
            let found = found.map(|account| (account.snapshot.key, account.comparison.differences));
            (report.differing).extend(found.filter(|(_, found)| !found.is_empty()));
            return Ok(None);
        };
        let changed = accounts.iter().map(|account| &account.comparison.update);
        let updates = Vec::from_iter(changed.filter(|update| !update.is_empty()).cloned());
        // The new tokens will overwrite the evidence of these losses.
        backend.record_losses(&lost)?;
        backend.write_updates(&updates)?;
        // Only a successful commit proves that the writer lock was held throughout.
        backend.commit(commit_id)?;
        let trusted = updates
            .into_iter()
            .filter(|update| !update.usage.is_empty());
        report.trusted.extend(trusted.map(|update| update.key));
        Ok(Some((commit_id, accounts)))
    }

    /// Adds the accounts that need another attempt to `remaining`.
    fn correct_accounts<'a, B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
        commit_id: CommitId,
        accounts: Vec<ComparedAccount<'a>>,
        remaining: &mut DriftCandidates<'a>,
        report: &mut ReconcileReport,
    ) -> Result<(), B::Error> {
        let may_correct = !report.has_lost_commits || self.mode == Mode::AcceptLoss;
        // Ids come back first, so that no retry is rejected because of its own usage.
        let (without_ids, accounts): (Vec<_>, Vec<_>) =
            (accounts.into_iter()).partition(|account| may_correct && account.lacks_ids());
        let restored = restore_account_ids(backend, &without_ids)?;
        for (mut account, is_restored) in without_ids.into_iter().zip(restored) {
            account.candidate.has_ids_in = is_restored.then_some(account.snapshot.incarnation);
            remaining.insert(account.snapshot.key, account.candidate);
        }

        let plan = |account| self.build_correction(account, commit_id, may_correct);
        let requests: Vec<_> = accounts.iter().map(plan).collect();
        let snapshots = Vec::from_iter(accounts.iter().map(|account| &account.snapshot));
        let applied = apply_or_acknowledge(backend, &requests, &snapshots)?;
        let mut with_new_grants = Vec::new();
        for ((mut account, request), is_applied) in accounts.into_iter().zip(requests).zip(applied)
        {
            let mut found = std::mem::take(&mut account.comparison.differences);
            let changes_suspension =
                may_correct && matches!(found.first(), Some(Difference::Suspension(_)));
            let correction_count = request.corrections.len() + usize::from(changes_suspension);
            let is_purge = matches!(found[..], [Difference::Closed]);
            let has_more = correction_count > 0 && found.len() > correction_count;
            if !is_applied || has_more || is_purge {
                remaining.insert(request.key.clone(), account.candidate);
            }
            if is_applied && (correction_count > 0 || is_purge) {
                found.truncate(correction_count.max(1));
                report.corrected.push((request.key, found));
            } else if is_applied && !found.is_empty() {
                report.differing.push((request.key, found));
            }
            let mut corrections = request.corrections.iter();
            let creates_grant = corrections.any(|correction| correction.expected_version.is_none());
            if is_applied && creates_grant && account.candidate.has_ids_in.is_some() {
                account.snapshot.token = request.new_token;
                with_new_grants.push(account);
            }
        }
        // A refund can now go back to the grants that were missing when the ids were restored.
        restore_account_ids(backend, &with_new_grants).map(drop)
    }

    fn build_correction(
        &self,
        account: &ComparedAccount,
        commit_id: CommitId,
        may_correct: bool,
    ) -> CorrectionRequest {
        let ComparedAccount {
            candidate,
            snapshot,
            state,
            comparison,
            record,
        } = account;
        if state.relation == Relation::Closed && !snapshot.is_closing {
            return build_purge(snapshot, state, commit_id);
        }
        let is_recovering = comparison.is_diverged && may_correct;
        let adopts_head = is_recovering || self.trusts_redis;
        let head =
            (record.head).filter(|head| adopts_head || is_acknowledged(*head, candidate.stored));
        let mut request = build_request(snapshot, commit_id, head, candidate.stored);
        if !may_correct {
            return request;
        }
        if let Some(Difference::Suspension(is_suspended)) = comparison.differences.first()
            && let Some(mut token) = FencingToken::parse(&request.new_token)
        {
            token.is_suspended = *is_suspended;
            request.new_token = token.to_bytes();
        }
        let corrections = (comparison.differences.iter()).filter_map(Difference::to_correction);
        request.corrections = corrections.take(MAX_GRANTS_PER_CALL).collect();
        request.settings = Some(record.settings)
            .filter(|settings| is_recovering && *settings != snapshot.settings);
        request
    }
}

impl ComparedAccount<'_> {
    fn lacks_ids(&self) -> bool {
        self.comparison.is_diverged
            && self.record.get_id_cutoff_ms(self.snapshot.now_ms).is_some()
            && self.candidate.has_ids_in != Some(self.snapshot.incarnation)
    }
}

fn create_candidate<'a>(snapshot: &RedisSnapshot) -> (Vec<u8>, Candidate<'a>) {
    let candidate = Candidate {
        is_renamed: snapshot.is_renamed(),
        ..Candidate::default()
    };
    (snapshot.key.clone(), candidate)
}

fn restore_account_ids<B: RedisBackend + SqlBackend>(
    backend: &mut B,
    accounts: &[ComparedAccount],
) -> Result<Vec<bool>, B::Error> {
    let accounts = accounts.iter();
    let accounts = accounts.map(|account| (&account.snapshot, &account.record));
    restore_ids(backend, &Vec::from_iter(accounts))
}

/// Leaves each snapshot with only the usage that SQL has stored.
fn exclude_unstored(
    snapshots: &mut [RedisSnapshot],
    unstored: Vec<UnstoredParts>,
    candidates: &mut DriftCandidates,
) {
    for (snapshot, parts) in snapshots.iter_mut().zip(unstored) {
        snapshot.is_complete &= parts.is_some();
        snapshot.unread_usage.take_if(|_| parts.is_none());
        snapshot.subtract_unstored(&parts.unwrap_or_default());
        let Some(Candidate { stored, .. }) = candidates.get_mut(&snapshot.key) else {
            continue;
        };
        // This snapshot may end before the stored entries. They can be acknowledged only if the
        // first snapshot, which has their grants, is still current.
        stored.take_if(|first| {
            (!snapshot.is_complete || first.ends_with_close)
                && (first.incarnation, &first.token) != (snapshot.incarnation, &snapshot.token)
        });
        // Redis rejects a cursor that the journal no longer has.
        stored.take_if(|first| {
            snapshot.is_complete
                && !first
                    .cursor_digests
                    .last()
                    .is_some_and(|last| snapshot.cursor_digests.contains(last))
        });
        if let Some(first) = stored.filter(|_| !snapshot.is_complete) {
            snapshot.grant_entries.clone_from(&first.grant_entries);
        }
    }
}

/// Returns for each run the latest commit in these tokens that SQL lacks.
fn find_latest_losses(snapshots: &[RedisSnapshot], runs: &[Run]) -> Vec<CommitId> {
    let mut lost: Vec<_> = snapshots
        .iter()
        .filter_map(|snapshot| find_lost_commit(snapshot, runs))
        .collect();
    lost.sort_unstable_by_key(|commit_id| (commit_id.run, Reverse(commit_id.commit)));
    lost.dedup_by_key(|commit_id| commit_id.run);
    lost
}
