//! Detects lost commits: the sync numbers its commits in SQL, and stores the number in each account
//! that depends on them.

use crate::fencing_token::{CommitId, FencingToken};
use crate::snapshot::RedisSnapshot;

/// A run's id is the negative of its start in Unix seconds, followed by this many random bits.
/// Those of release 0.3.0 are positive, and are never deleted.
const RUN_RANDOM_BITS: u32 = 30;
const MAX_RUN_SECONDS: i64 = 86_400;
/// By this age, a sweep has verified every token that names the run.
const RUN_RETENTION_SECONDS: i64 = 7 * 86_400;

/// Returns the id above which, and below 0, runs are old enough to delete. The row of run 0 then
/// has its negative as `commits`.
pub fn compute_run_cutoff(now_seconds: i64) -> i64 {
    -((now_seconds - RUN_RETENTION_SECONDS) << RUN_RANDOM_BITS)
}

/// A row of `quota_runs`.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub run: i64,
    pub commits: i64,
    /// The latest commit that SQL is known to have lost, or 0.
    pub lost_commit: i64,
}

/// The table `quota_runs`, in a transaction that holds the writer lock.
pub trait RunTable {
    type Error;

    fn get_unix_seconds(&self) -> i64;
    fn start_run(&mut self, first: CommitId) -> Result<(), Self::Error>;
    /// Raises the run's `commits` to `commit` if SQL still has `last`, and returns whether it does.
    fn extend_run(&mut self, last: CommitId, commit: i64) -> Result<bool, Self::Error>;
    /// Raises the run's `lost_commit` to this commit.
    fn record_loss(&mut self, lost: CommitId) -> Result<(), Self::Error>;
}

/// Numbers the commits of one writer. It starts a new run when SQL has lost one of them, so a
/// restored database never reaches a lost commit id again.
#[derive(Clone)]
pub struct CommitCounter {
    random: fastrand::Rng,
    /// The last commit that is known to have succeeded.
    last: Option<CommitId>,
    /// A commit whose outcome is unknown may have succeeded, so its number is never used again.
    attempts: i64,
}

impl CommitCounter {
    /// No two counters may have the same seed.
    pub fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            last: None,
            attempts: 0,
        }
    }

    /// Numbers the open transaction. Call `confirm_commit` once it has committed.
    pub fn allocate_id<R: RunTable>(&mut self, runs: &mut R) -> Result<CommitId, R::Error> {
        self.attempts += 1;
        let commit = self.attempts;
        let now = runs.get_unix_seconds();
        if let Some(last) = self
            .last
            .filter(|last| last.run < compute_run_cutoff(now + MAX_RUN_SECONDS))
        {
            if !runs.extend_run(last, commit)? {
                runs.record_loss(last)?;
            } else if now - (-last.run >> RUN_RANDOM_BITS) < MAX_RUN_SECONDS {
                return Ok(CommitId { commit, ..last });
            }
        }
        let run = -(now << RUN_RANDOM_BITS | self.random.i64(0..1 << RUN_RANDOM_BITS));
        runs.start_run(CommitId { run, commit })?;
        Ok(CommitId { run, commit })
    }

    pub fn confirm_commit(&mut self, commit_id: CommitId) {
        self.last = Some(commit_id);
    }
}

/// How lost commits affect one account.
#[derive(Clone, Copy, Default)]
pub(crate) struct Loss {
    /// SQL lacks the commit in the account's token, and so may lack grants that it once stored.
    pub affects_account: bool,
    /// SQL has lost a commit, and no operator has accepted the loss.
    pub is_unaccepted: bool,
}

impl Loss {
    pub fn detect(snapshot: &RedisSnapshot, runs: &[Run]) -> Self {
        let affects_account = find_lost_commit(snapshot, runs).is_some();
        Self {
            affects_account,
            is_unaccepted: affects_account || runs.iter().any(|run| run.has_lost_commit()),
        }
    }
}

fn get_commit_id(snapshot: &RedisSnapshot) -> Option<CommitId> {
    FencingToken::parse(&snapshot.token).map(|token| token.commit_id)
}

/// Returns the distinct runs in the tokens of `snapshots`.
pub fn collect_run_ids(snapshots: &[&RedisSnapshot]) -> Vec<i64> {
    let commit_ids = snapshots.iter().copied().filter_map(get_commit_id);
    let mut runs: Vec<_> = commit_ids.map(|commit_id| commit_id.run).collect();
    runs.sort_unstable();
    runs.dedup();
    runs
}

pub(crate) fn find_lost_commit(snapshot: &RedisSnapshot, runs: &[Run]) -> Option<CommitId> {
    get_commit_id(snapshot).filter(|commit_id| !runs.iter().any(|run| run.contains(*commit_id)))
}

impl Run {
    fn contains(self, commit_id: CommitId) -> bool {
        if self.run == 0 {
            return (-self.commits..0).contains(&commit_id.run);
        }
        self.run == commit_id.run && self.commits >= commit_id.commit
    }

    pub fn has_lost_commit(self) -> bool {
        self.lost_commit > self.commits
    }
}
