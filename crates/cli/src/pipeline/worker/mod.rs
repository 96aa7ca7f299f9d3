//! The loop on one primary: store its pending entries, reconcile it, and report its status.

mod partition;
mod storing;
mod write_job;

use std::time::{Duration, Instant};

use self::partition::Partitioner;
use super::counter_sweep::CounterSweepHandle;
use super::drain::IdleStreak;
use super::events::{Event, EventSender, WorkerId};
use super::reconciliation::Reconciliation;
use super::retry_queue::{BlockedAccount, RetryQueue};
use super::settings::Settings;
use super::shutdown::ShutdownSignal;
use crate::error::Result;
use crate::names::encode_name;
use crate::redis::Primary;
use crate::store::WriterPool;
use crate::telemetry::{ErrorLogThrottle, PrimaryStatus};

/// An iteration that stores fewer than `BUSY_ENTRY_COUNT` entries is padded to this duration, so
/// that the next batch is larger.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const BUSY_ENTRY_COUNT: usize = 1000;
/// How often the primary's role and backlog are queried.
const SERVER_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Worker {
    id: WorkerId,
    primary: Primary,
    pool: WriterPool,
    events: EventSender,
    shutdown: ShutdownSignal,
    is_draining: bool,
    partitioner: Partitioner,
    /// In the previous iteration.
    acknowledged_count: usize,
    /// Whether a write of this iteration has lost its SQL connection.
    has_write_failed: bool,
    retry_queue: RetryQueue,
    reconciliation: Reconciliation,
    counter_sweep: CounterSweepHandle,
    status: PrimaryStatus,
    idle_streak: Option<IdleStreak>,
    server_checked_at: Option<Instant>,
    /// The local time minus the primary's.
    clock_offset_ms: i64,
}

struct IterationSummary {
    /// Whether the only pending entries are those of accounts that have exhausted their retries.
    is_idle: bool,
    /// Whether the next iteration should start immediately.
    is_busy: bool,
}

impl Worker {
    pub fn new(
        id: WorkerId,
        primary: Primary,
        primary_count: usize,
        pool: WriterPool,
        settings: &Settings,
        events: EventSender,
        shutdown: ShutdownSignal,
    ) -> Self {
        Self {
            reconciliation: Reconciliation::new(pool.clone(), settings, events.clone()),
            counter_sweep: CounterSweepHandle::spawn(
                &primary,
                &pool,
                settings.sweep_interval,
                &events,
            ),
            partitioner: Partitioner::new(pool.max_writer_count, primary_count),
            acknowledged_count: 0,
            has_write_failed: false,
            id,
            primary,
            pool,
            events,
            shutdown,
            is_draining: settings.is_draining,
            retry_queue: RetryQueue::default(),
            status: PrimaryStatus::default(),
            idle_streak: None,
            server_checked_at: None,
            clock_offset_ms: 0,
        }
    }

    pub fn run(mut self) {
        let mut error_log = ErrorLogThrottle::new(format!("Redis at {}", self.id.address));
        while !self.shutdown.is_requested() {
            let start = Instant::now();
            let summary = error_log.record(self.run_iteration());
            let has_write_failed = std::mem::take(&mut self.has_write_failed);
            let summary =
                summary.filter(|_| !has_write_failed && self.pool.is_database_available());
            if summary.is_none() {
                self.reconciliation.scheduler.invalidate_epoch();
            }
            let is_idle = summary.as_ref().is_some_and(|summary| summary.is_idle);
            self.idle_streak = is_idle.then(|| IdleStreak::extend(self.idle_streak, start));
            self.status.record_iteration(summary.is_some());
            self.status.blocked_count = self
                .retry_queue
                .iter()
                .filter(|blocked| blocked.is_reported())
                .count();
            self.publish_status();
            if !summary.is_some_and(|summary| summary.is_busy) {
                self.shutdown
                    .sleep(POLL_INTERVAL.saturating_sub(start.elapsed()));
            }
        }
        self.events.send(Event::WorkerExited(self.id));
    }

    fn publish_status(&self) {
        self.events.send(Event::WorkerStatus {
            worker: self.id.clone(),
            status: self.status.clone(),
            idle_streak: self.idle_streak,
        });
    }

    /// Fails only with `Scope::RedisConnection`. The SQL connection tracks its own availability.
    fn run_iteration(&mut self) -> Result<IterationSummary> {
        self.check_server()?;
        // On a large server, the module takes a while to find a renamed account and list it.
        let has_unlisted_accounts = self.is_draining
            && self
                .primary
                .get_info_field("quota", "quota_accounts_unlisted")
                > Some(0_i64);
        self.reconciliation.begin_iteration(&mut self.primary)?;

        let progress = self.store_pending()?;
        let acknowledged_count = progress.acknowledged_count;
        let has_corrected = self
            .reconciliation
            .end_iteration(&mut self.primary, progress.has_backlog)?;

        let are_sections_idle = self.poll_sections();
        let scheduler = &self.reconciliation.scheduler;
        let recovery = &self.reconciliation.recovery;
        let has_due_checks = scheduler.has_due_checks() || recovery.is_urgent();
        self.status.is_recovering = recovery.is_due;
        let unchecked_keys = &self.reconciliation.unchecked_keys;
        if let Some(key) = recovery
            .failed_keys
            .first()
            .or(unchecked_keys.iter().next())
        {
            let is_only_failed = |key: &&Vec<u8>| !unchecked_keys.contains(*key);
            let account_count =
                unchecked_keys.len() + recovery.failed_keys.iter().filter(is_only_failed).count();
            self.status.section_problems.push(format!(
                "{account_count} account(s) cannot be compared or recovered, such as '{}'",
                encode_name(key)
            ));
        }
        // A drain does not wait for an account that Redis fails to read or create, but fails.
        let is_reconciled = scheduler.has_completed_sweep()
            && !has_due_checks
            && (!has_corrected && !recovery.is_due || !recovery.failed_keys.is_empty());
        let is_stored = progress.key_count == 0
            && acknowledged_count == 0
            && !has_unlisted_accounts
            && self
                .retry_queue
                .iter()
                .all(BlockedAccount::has_exhausted_retries);
        Ok(IterationSummary {
            is_idle: is_stored && is_reconciled && are_sections_idle,
            is_busy: acknowledged_count >= BUSY_ENTRY_COUNT || has_due_checks,
        })
    }

    /// Updates the problems of the config's sections, and returns whether none has work left.
    fn poll_sections(&mut self) -> bool {
        let state = self.pool.shared_state.lock();
        self.status.section_problems = state.read_failures.list_problems();
        let Some(counter_problems) = self.counter_sweep.poll_problems() else {
            return false;
        };
        self.status.section_problems.extend(counter_problems);
        !state.read_failures.is_waiting_for_lock()
    }

    fn check_server(&mut self) -> Result<()> {
        let checked_at = self.server_checked_at;
        if checked_at.is_some_and(|checked_at| checked_at.elapsed() < SERVER_CHECK_INTERVAL) {
            return Ok(());
        }
        self.primary.node.ensure_primary()?;
        if checked_at.is_none() {
            self.primary.warn_about_durability();
        }
        self.status.pending_count = self
            .primary
            .get_info_field("quota", "quota_entries_waiting");
        self.server_checked_at = Some(Instant::now());
        Ok(())
    }
}
