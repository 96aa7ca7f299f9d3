//! The state of a running sync, for the log, `/healthz` and `/metrics`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// A primary is unhealthy once it has had no successful iteration for this long.
const ITERATION_TIMEOUT: Duration = Duration::from_secs(15);
/// A pending entry of this age makes the sync unhealthy.
pub const MAX_ENTRY_AGE: Duration = Duration::from_secs(60);

pub const LOST_COMMITS_MESSAGE: &str = "the database has lost commits that Redis relies on, or it \
    is the wrong one, so no account is corrected. Check the --sql URL, and then run \
    redis-quota audit --repair --trust-redis";

/// The progress of one primary's worker.
#[derive(Clone, Default)]
pub struct PrimaryStatus {
    pub blocked_count: usize,
    /// The time of the oldest entry that the last iteration read, converted to the local clock.
    pub oldest_entry_ms: Option<i64>,
    /// From `INFO`, which counts the entries in all of the server's databases.
    pub pending_count: Option<u64>,
    pub last_success: Option<(Instant, SystemTime)>,
    pub is_failing: bool,
    /// Whether the primary may have lost something that the sync has yet to bring back.
    pub is_recovering: bool,
    /// One for each section of the config that is failing, and one for unchecked accounts.
    pub section_problems: Vec<String>,
}

impl PrimaryStatus {
    pub fn record_iteration(&mut self, has_succeeded: bool) {
        self.is_failing = !has_succeeded;
        if has_succeeded {
            self.last_success = Some((Instant::now(), SystemTime::now()));
        }
    }

    /// Keeps growing while the worker is blocked.
    pub fn compute_oldest_entry_age(&self) -> Duration {
        let since_epoch = |time_ms: i64| Duration::from_millis(time_ms.try_into().unwrap_or(0));
        let age = |time_ms| (UNIX_EPOCH + since_epoch(time_ms)).elapsed().ok();
        self.oldest_entry_ms.and_then(age).unwrap_or_default()
    }

    fn list_problems(&self) -> impl Iterator<Item = String> {
        let is_recent = |(ended_at, _): (Instant, _)| ended_at.elapsed() < ITERATION_TIMEOUT;
        let is_failing = self.is_failing || !self.last_success.is_some_and(is_recent);
        let age = self.compute_oldest_entry_age();
        let blocked_count = self.blocked_count;
        let problems = [
            is_failing.then(|| "iterations are failing".into()),
            self.is_recovering.then(|| "recovery is due".into()),
            (blocked_count > 0).then(|| format!("{blocked_count} account(s) are blocked")),
            (age >= MAX_ENTRY_AGE)
                .then(|| format!("an entry has been pending for {} s", age.as_secs())),
        ];
        problems
            .into_iter()
            .flatten()
            .chain(self.section_problems.clone())
    }
}

#[derive(Clone, Default)]
pub struct Health {
    /// By address.
    pub primaries: BTreeMap<String, PrimaryStatus>,
    pub has_lost_commits: bool,
    pub is_pruning_failing: bool,
    pub is_discovery_failing: bool,
    /// Entries that were new to SQL.
    pub inserted_count: usize,
    /// Entries that SQL already had.
    pub duplicate_count: usize,
    pub pruned_count: usize,
    pub recovered_count: usize,
    pub correction_count: usize,
    /// The corrections that no edit in SQL explains.
    pub drift_count: usize,
}

impl Health {
    /// The sync is healthy if there are none.
    pub fn list_problems(&self) -> Vec<String> {
        let checks = [
            (self.has_lost_commits, LOST_COMMITS_MESSAGE),
            (self.is_pruning_failing, "pruning is failing"),
            (self.is_discovery_failing, "the primaries are unknown"),
            (self.primaries.is_empty(), "no primary is being synced"),
        ];
        let failed = checks.into_iter().filter(|(has_failed, _)| *has_failed);
        let mut problems: Vec<_> = failed.map(|(_, problem)| problem.to_string()).collect();
        for (address, status) in &self.primaries {
            problems.extend(
                status
                    .list_problems()
                    .map(|problem| format!("{address}: {problem}")),
            );
        }
        problems
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_an_entry_pending_for_over_a_minute() {
        let now_ms = UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
        let list_problems = |age_ms: i64| {
            let mut status = PrimaryStatus::default();
            status.record_iteration(true);
            status.oldest_entry_ms = Some(now_ms - age_ms);
            let primaries = [("host:6379".into(), status)].into();
            Health {
                primaries,
                ..Health::default()
            }
            .list_problems()
        };
        assert!(list_problems(30_000).is_empty());
        assert!(list_problems(61_000)[0].starts_with("host:6379: an entry has been pending for "));
    }
}
