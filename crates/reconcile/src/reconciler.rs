//! The entry points of the reconciliation protocol. The process may crash between any two steps, and
//! others may run concurrently.
//!
//! `compare_without_lock` is cheap and may be wrong, so it only selects the candidates for `repair`.

use crate::backend::{LockScope, RedisBackend, SqlBackend};
use crate::compare::{Comparison, Difference, Rules, compare};
use crate::fencing_token::CommitId;
use crate::repair::{Candidate, DriftCandidates};
use crate::requests::{build_request, is_acknowledged};
use crate::runs::{Loss, Run, collect_run_ids, find_lost_commit};
use crate::snapshot::RedisSnapshot;
use crate::sql_state::SqlState;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Change nothing on either side.
    Report,
    /// Correct Redis, unless SQL has lost commits.
    Repair,
    /// Correct Redis even if SQL has lost commits.
    AcceptLoss,
}

#[derive(Debug, Default)]
pub struct ReconcileReport {
    /// The accounts that were corrected, each with what had differed.
    pub corrected: Vec<(Vec<u8>, Vec<Difference>)>,
    /// Those that still differ.
    pub differing: Vec<(Vec<u8>, Vec<Difference>)>,
    /// Those that were not compared, because they were too large to read at once.
    pub unread: Vec<Vec<u8>>,
    /// Those that changed concurrently in every attempt, and need another check.
    pub unfinished: Vec<Vec<u8>>,
    /// Those whose usage `trust_redis` has written to SQL.
    pub trusted: Vec<Vec<u8>>,
    /// Those with usage below 0 that neither a `USED` nor a row of the user's explains.
    pub negative: Vec<Vec<u8>>,
    pub has_lost_commits: bool,
}

pub struct Reconciler {
    pub(crate) mode: Mode,
    source: Option<String>,
    pub(crate) trusts_redis: bool,
}

impl Reconciler {
    /// `source` is the sync's name.
    pub fn new(mode: Mode, source: Option<String>) -> Self {
        Self {
            mode,
            source,
            trusts_redis: false,
        }
    }

    /// Makes SQL take usage, and the terms in the sync's own tables, from Redis.
    pub fn trust_redis(&mut self) {
        self.trusts_redis = true;
    }

    /// Checks accounts whose entries were stored by `commit_id`, and acknowledges those entries.
    /// `states` are as of that commit.
    pub fn acknowledge<B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
        snapshots: &[&RedisSnapshot],
        states: &[SqlState],
        commit_id: CommitId,
    ) -> Result<ReconcileReport, B::Error> {
        let mut report = ReconcileReport::default();
        let matches = self.compare_without_lock(backend, snapshots, states, &mut report)?;
        let mut requests = Vec::new();
        let mut candidates = DriftCandidates::new();
        for ((snapshot, state), is_match) in snapshots.iter().copied().zip(states).zip(matches) {
            if is_match {
                let head = state.record.as_ref().and_then(|record| record.head);
                let head = head.filter(|head| is_acknowledged(*head, Some(snapshot)));
                requests.push(build_request(snapshot, commit_id, head, Some(snapshot)));
            } else {
                let candidate = Candidate {
                    stored: Some(snapshot),
                    is_renamed: snapshot.is_renamed(),
                    has_ids_in: None,
                };
                candidates.insert(snapshot.key.clone(), candidate);
            }
        }
        backend.apply_corrections(&requests)?;
        self.repair_candidates(backend, candidates, &mut report)?;
        Ok(report)
    }

    /// Checks accounts independently of storing their entries. Renamed ones need `resolve_renames`.
    pub fn check<B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
        snapshots: &[&RedisSnapshot],
    ) -> Result<ReconcileReport, B::Error> {
        let mut report = ReconcileReport::default();
        let states = backend.read_states(snapshots)?;
        let matches = self.compare_without_lock(backend, snapshots, &states, &mut report)?;
        let mut candidates = DriftCandidates::new();
        for ((snapshot, state), is_match) in snapshots.iter().copied().zip(&states).zip(matches) {
            let needs_token = snapshot.token.is_empty() && self.mode != Mode::Report;
            let has_entries = !snapshot.cursor.is_empty() || !snapshot.is_complete;
            if !is_match || needs_token || has_entries {
                let candidate = Candidate {
                    is_renamed: snapshot.is_renamed() && self.mode != Mode::Report,
                    ..Candidate::default()
                };
                candidates.insert(snapshot.key.clone(), candidate);
            }
            if has_unexplained_negative_usage(snapshot, state) {
                report.negative.push(snapshot.key.clone());
            }
        }
        self.repair_candidates(backend, candidates, &mut report)?;
        Ok(report)
    }

    /// Makes SQL the system of record again. Call it after checking every account, so that all lost
    /// commits are recorded.
    pub fn accept_loss<B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
    ) -> Result<(), B::Error> {
        backend.begin(LockScope::All)?;
        let commit_id = backend.allocate_commit_id()?;
        backend.accept_losses()?;
        backend.commit(commit_id)
    }

    /// Returns for each account whether Redis and SQL appear to match.
    fn compare_without_lock<B: RedisBackend + SqlBackend>(
        &self,
        backend: &mut B,
        snapshots: &[&RedisSnapshot],
        states: &[SqlState],
        report: &mut ReconcileReport,
    ) -> Result<Vec<bool>, B::Error> {
        let runs = backend.read_runs(&collect_run_ids(snapshots))?;
        report.has_lost_commits = runs.iter().any(|run| run.has_lost_commit());
        let is_match = |(snapshot, state): (&&RedisSnapshot, &SqlState)| {
            let comparison = self.compare(snapshot, state, &runs);
            let is_recorded = comparison.update.is_empty()
                && !snapshot.is_renamed()
                && (!snapshot.is_complete || state.is_included_in(snapshot));
            comparison.differences.is_empty()
                && find_lost_commit(snapshot, &runs).is_none()
                && (is_recorded || self.mode == Mode::Report)
        };
        Ok(snapshots.iter().zip(states).map(is_match).collect())
    }

    pub(crate) fn compare(
        &self,
        snapshot: &RedisSnapshot,
        state: &SqlState,
        runs: &[Run],
    ) -> Comparison {
        let mut loss = Loss::detect(snapshot, runs);
        loss.is_unaccepted &= self.mode != Mode::AcceptLoss || self.trusts_redis;
        let rules = Rules {
            loss,
            source: self.source.as_deref(),
            trusts_redis: self.trusts_redis,
        };
        compare(snapshot, snapshot.is_complete, state, rules)
    }
}

fn has_unexplained_negative_usage(snapshot: &RedisSnapshot, state: &SqlState) -> bool {
    let mut negative = snapshot.grants.iter().filter(|grant| grant.used < 0);
    negative.any(|grant| {
        state
            .grants
            .get(&grant.name)
            .is_some_and(|stored| stored.base >= Some(0))
    })
}
