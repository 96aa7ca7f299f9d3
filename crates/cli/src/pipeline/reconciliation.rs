//! Runs the reconciler for one worker, and reports the results.

use std::collections::HashSet;
use std::time::Instant;

use reconcile::{
    CommitId, Difference, Mode, ReconcileReport, Reconciler, RedisSnapshot, Run, SqlState,
};

use super::backend::{AccountFailures, LiveBackend};
use super::batch_queue::BatchQueue;
use super::events::{Event, EventSender};
use super::recovery::Recovery;
use super::scheduler::ReconcileScheduler;
use super::settings::Settings;
use crate::error::{Error, Result, Scope};
use crate::names::encode_name;
use crate::redis::{Journal, Keys, Primary};
use crate::store::{CommitSummary, WriterPool};
use crate::telemetry::{LogTopic, format_differences};

/// The fraction of the time that a sweep may take while the worker has a backlog.
const MAX_SWEEP_SHARE_WITH_BACKLOG: f64 = 0.02;

/// Whether a check includes accounts with pending entries, or leaves them to be checked when those
/// are stored.
#[derive(Clone, Copy, PartialEq)]
enum PendingAccounts {
    Include,
    Skip,
}

/// The commit that stored some snapshots' entries, and the runs and each account's state as of it.
type Commit<'a> = (CommitId, &'a [Run], &'a mut [SqlState]);

pub struct Reconciliation {
    pub scheduler: ReconcileScheduler,
    pub recovery: Recovery,
    /// The accounts whose last check failed.
    pub unchecked_keys: HashSet<Vec<u8>>,
    /// The renamed accounts that this iteration has read.
    renamed: Vec<RedisSnapshot>,
    reconciler: Reconciler,
    pool: WriterPool,
    events: EventSender,
    sweep_paused_until: Instant,
    /// In the current iteration.
    has_corrected: bool,
    /// Whether the keys being checked are from an urgent sweep, whose scan may have ended.
    is_after_fault: bool,
}

impl Reconciliation {
    pub fn new(pool: WriterPool, settings: &Settings, events: EventSender) -> Self {
        Self {
            scheduler: ReconcileScheduler::new(settings.sweep_interval),
            reconciler: Reconciler::new(Mode::Repair, Some(settings.source.clone())),
            recovery: Recovery::new(pool.clone(), settings, events.clone()),
            unchecked_keys: HashSet::new(),
            renamed: Vec::new(),
            pool,
            events,
            sweep_paused_until: Instant::now(),
            has_corrected: false,
            is_after_fault: false,
        }
    }

    /// After a failover, checks the most recently stored accounts before anything else is stored.
    pub fn begin_iteration(&mut self, primary: &mut Primary) -> Result<()> {
        self.has_corrected = false;
        self.renamed.clear();
        if !self.pool.is_database_available() {
            return Ok(());
        }
        let (is_new_epoch, hinted_keys) = self.scheduler.poll_hints(primary)?;
        if let Some(epoch) = self.scheduler.get_epoch() {
            ignore_sql_error(self.recovery.record_deletions(primary, &hinted_keys, epoch))?;
        }
        if is_new_epoch {
            self.recovery.restart();
            self.unchecked_keys.clear();
            let recent_keys = self.events.request(Event::GetRecentAccounts);
            self.scheduler
                .start_urgent_sweep(recent_keys.unwrap_or_default());
            let keys = self.scheduler.take_priority_keys();
            self.check_keys(primary, keys, PendingAccounts::Include)?;
        }
        Ok(())
    }

    /// Checks the accounts that are due. Returns whether this iteration has corrected any account,
    /// which leaves a new entry to store.
    pub fn end_iteration(&mut self, primary: &mut Primary, has_backlog: bool) -> Result<bool> {
        if !self.pool.is_database_available() {
            return Ok(self.has_corrected);
        }
        let keys = self.scheduler.take_due_keys();
        self.check_keys(primary, keys, PendingAccounts::Include)?;
        let start = Instant::now();
        if !has_backlog || start >= self.sweep_paused_until {
            self.is_after_fault = !self.scheduler.has_completed_sweep();
            let keys = self.scheduler.advance_sweep(primary)?;
            self.check_keys(primary, keys, PendingAccounts::Skip)?;
            self.is_after_fault = false;
            self.sweep_paused_until = start + start.elapsed().div_f64(MAX_SWEEP_SHARE_WITH_BACKLOG);
        }
        if let Some(epoch) = self.scheduler.get_epoch()
            && self.scheduler.has_completed_sweep()
            && (self.recovery.is_due || !has_backlog)
        {
            let was_due = self.recovery.is_due;
            let incomplete_keys = ignore_sql_error(self.recovery.advance(primary, epoch))?;
            self.check_keys(primary, incomplete_keys, PendingAccounts::Include)?;
            // A recreated account may have journaled a transfer.
            self.has_corrected |= was_due;
        }
        if self.events.request(Event::GetHasLostCommits) == Some(true) {
            // This detects that an audit has accepted the loss, even if no account is due.
            self.check_snapshots(primary, &[])?;
        }
        Ok(self.has_corrected)
    }

    /// Removes the journals that must wait for `resolve_renames`.
    pub fn remove_renamed(&mut self, journals: &mut Vec<Journal>) {
        let renamed = journals.extract_if(.., |journal| journal.snapshot.is_renamed());
        self.renamed.extend(renamed.map(|journal| journal.snapshot));
        journals.retain(|journal| !journal.snapshot.awaits_predecessor());
    }

    /// Returns the accounts that are blocked. Fails only with [`Scope::RedisConnection`].
    pub fn resolve_renames(&mut self, primary: &mut Primary) -> Result<AccountFailures> {
        let renamed = std::mem::take(&mut self.renamed);
        if renamed.is_empty() {
            return Ok(AccountFailures::new());
        }
        let mut backend = LiveBackend::new(primary, &self.pool);
        let result = (self.reconciler).resolve_renames(&mut backend, &Vec::from_iter(&renamed));
        let (mut failures, _) = backend.finish();
        match result {
            Ok(report) => self.publish_report(&report, false),
            Err(error) if error.scope == Scope::RedisConnection => return Err(error),
            Err(error) if error.scope == Scope::SqlConnection => {}
            Err(error) => {
                let error = Error::account(error);
                failures.extend(
                    renamed
                        .into_iter()
                        .map(|snapshot| (snapshot.key, error.clone())),
                )
            }
        }
        Ok(failures)
    }

    /// Checks accounts whose entries have been committed, and acknowledges those entries. Fails
    /// only on a connection error, to either server.
    pub fn acknowledge(
        &mut self,
        primary: &mut Primary,
        journals: &[Journal],
        summary: &mut CommitSummary,
    ) -> Result<AccountFailures> {
        let Some(commit_id) = summary.commit_id else {
            return Ok(AccountFailures::new());
        };
        let now = Instant::now();
        for journal in journals {
            let key = &journal.account.key;
            self.scheduler
                .record_stored(key, journal.snapshot.is_complete, now);
            if !journal.has_all_grants() {
                self.scheduler.requeue(key.clone());
            }
        }
        let snapshots: Vec<_> = journals.iter().map(|journal| &journal.snapshot).collect();
        let commit = (commit_id, &summary.runs[..], &mut summary.states[..]);
        self.reconcile_with_bisection(primary, &snapshots, Some(commit))
    }

    fn check_keys(
        &mut self,
        primary: &mut Primary,
        keys: Keys,
        pending: PendingAccounts,
    ) -> Result<()> {
        for key in &keys {
            self.unchecked_keys.remove(key);
        }
        let batch = primary.peek_journals(keys)?;
        for (account, error) in batch.failures {
            self.events.log(
                LogTopic::Uncorrected,
                format!("account '{}' cannot be read: {error}", account.name),
            );
            self.unchecked_keys.insert(account.key);
        }
        let mut journals = batch.journals;
        journals.retain(|journal| {
            // The module lists a renamed account as pending, and then hints at its former key.
            let is_skipped = pending == PendingAccounts::Skip && journal.read_count > 0
                || journal.snapshot.is_renamed()
                || journal.snapshot.awaits_predecessor();
            !is_skipped && journal.has_journal && self.pool.router.route(journal).is_ok()
        });
        let snapshots: Vec<_> = journals.iter().map(|journal| &journal.snapshot).collect();
        if snapshots.is_empty() {
            return Ok(());
        }
        self.check_snapshots(primary, &snapshots)
    }

    /// Fails only with [`Scope::RedisConnection`].
    fn check_snapshots(
        &mut self,
        primary: &mut Primary,
        snapshots: &[&RedisSnapshot],
    ) -> Result<()> {
        ignore_sql_error(self.reconcile_with_bisection(primary, snapshots, None)).map(drop)
    }

    fn reconcile_with_bisection(
        &mut self,
        primary: &mut Primary,
        snapshots: &[&RedisSnapshot],
        mut commit: Option<Commit>,
    ) -> Result<AccountFailures> {
        let mut failures = AccountFailures::new();
        let mut batches = BatchQueue::new([Vec::from_iter(0..snapshots.len())]);
        while let Some(indexes) = batches.pop() {
            // Bisection keeps the indexes consecutive.
            let range = indexes
                .first()
                .map_or(0..0, |&first| first..first + indexes.len());
            let commit = commit
                .as_mut()
                .map(|(id, runs, states)| (*id, *runs, &mut states[range.clone()]));
            let batch_failures = match self.reconcile_batch(primary, &snapshots[range], commit) {
                Ok(failures) => failures,
                Err(error) if error.scope == Scope::Batch => {
                    let cause = batches.bisect(indexes);
                    AccountFailures::from_iter(
                        cause.map(|index| (snapshots[index].key.clone(), error)),
                    )
                }
                Err(error) => {
                    self.scheduler.invalidate_epoch();
                    return Err(error);
                }
            };
            for (key, error) in batch_failures {
                let message = format!("account '{}' cannot be checked: {error}", encode_name(&key));
                self.events.log(LogTopic::Uncorrected, message);
                self.unchecked_keys.insert(key.clone());
                failures.insert(key, error);
            }
        }
        Ok(failures)
    }

    fn reconcile_batch(
        &mut self,
        primary: &mut Primary,
        snapshots: &[&RedisSnapshot],
        commit: Option<Commit>,
    ) -> Result<AccountFailures> {
        let mut backend = LiveBackend::new(primary, &self.pool);
        let has_current_runs = commit.is_none();
        let report = match commit {
            Some((commit_id, runs, states)) => {
                // This spares a wait for a writer. A loss is read again, as it may be accepted now.
                if !runs.iter().any(|run| run.has_lost_commit()) {
                    backend.known_runs = Some(runs.to_vec());
                }
                backend.read_user_rows(snapshots, states)?;
                self.reconciler
                    .acknowledge(&mut backend, snapshots, states, commit_id)?
            }
            None => self.reconciler.check(&mut backend, snapshots)?,
        };
        let (failures, postponed) = backend.finish();
        for snapshot in snapshots {
            self.unchecked_keys.remove(&snapshot.key);
        }
        self.publish_report(&report, has_current_runs);
        let unfinished = report.unfinished.into_iter();
        for key in unfinished
            .filter(|key| !failures.contains_key(key))
            .chain(postponed)
        {
            self.scheduler.requeue(key);
        }
        Ok(failures)
    }

    fn publish_report(&mut self, report: &ReconcileReport, has_current_runs: bool) {
        self.has_corrected |= !report.corrected.is_empty();
        self.events.send(Event::Reconciled {
            correction_count: report.corrected.len(),
            has_lost_commits: Some(report.has_lost_commits)
                .filter(|has_lost| *has_lost || has_current_runs),
        });
        for (key, differences) in &report.corrected {
            let may_have_lost_writes = self.is_after_fault || !self.scheduler.has_completed_sweep();
            self.events.send(Event::Corrected {
                cause: (self.pool.router).classify_correction(
                    key,
                    differences,
                    may_have_lost_writes,
                ),
                name: encode_name(key),
                differences: format_differences(differences),
            });
        }
        for (key, differences) in &report.differing {
            if matches!(
                differences.last(),
                Some(Difference::MissingRow | Difference::UnreadableRow(_))
            ) {
                self.unchecked_keys.insert(key.clone());
            }
            let (name, differences) = (encode_name(key), format_differences(differences));
            let message = format!("account '{name}' is not corrected: {differences}");
            self.events.log(LogTopic::Uncorrected, message);
        }
    }
}

/// The SQL connection tracks its own availability, so only an error from Redis fails an iteration.
fn ignore_sql_error<T: Default>(result: Result<T>) -> Result<T> {
    match result {
        Err(error) if error.scope != Scope::RedisConnection => Ok(T::default()),
        result => result,
    }
}
