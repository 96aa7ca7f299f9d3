//! Stores a primary's pending entries. The worker's thread reads and acknowledges partitions, while
//! other threads write other partitions to SQL.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use quota_core::protocol::MAX_REPLY_ITEMS;

use super::Worker;
use super::write_job::{Attempt, WriteJob, WriteResult};
use crate::error::{Error, Result, Scope};
use crate::pipeline::batch_queue::BatchQueue;
use crate::redis::{AccountKey, Journal, Keys};
use crate::store::CommitSummary;
use crate::telemetry::LogTopic;

/// From this many pending accounts on, storing takes priority over the sweep.
const BACKLOG_KEY_COUNT: usize = 2000;
/// How many blocked accounts each iteration may retry, and for how long.
const MAX_RETRY_COUNT: usize = 2000;
const RETRY_TIME_BUDGET: Duration = Duration::from_millis(200);

/// Of one iteration.
pub struct Progress {
    /// The pending accounts that were listed and are not blocked.
    pub key_count: usize,
    pub acknowledged_count: usize,
    pub has_backlog: bool,
}

enum JobMessage {
    Result(WriteResult),
    Finished(thread::Result<()>),
}

impl Worker {
    /// Returns once every write has ended, so no account is ever in two partitions at once.
    pub(super) fn store_pending(&mut self) -> Result<Progress> {
        let keys = self.list_unblocked_pending()?;
        let mut progress = Progress {
            key_count: keys.len(),
            acknowledged_count: 0,
            has_backlog: keys.len() >= BACKLOG_KEY_COUNT.min(self.partitioner.get_key_limit()),
        };
        let expected_entry_count = keys.len().max(self.acknowledged_count);
        let mut partitions = (self.partitioner.split(keys, expected_entry_count)).into_iter();
        let entry_budget = self.partitioner.get_entry_budget(partitions.len());
        let mut oldest_ms = self.retry_queue.find_oldest_entry_ms();
        self.run_jobs(None, &mut progress, |worker, progress| {
            let keys = partitions.next().unwrap_or_default();
            let is_finished = keys.is_empty();
            let mut journals = worker.read_journals(keys, entry_budget)?;
            progress.has_backlog |= !journals.iter().all(Journal::has_all_entries);
            let oldest_times = journals.iter().filter_map(|journal| journal.oldest_ms);
            oldest_ms = oldest_times.chain(oldest_ms).min();
            worker.status.oldest_entry_ms = oldest_ms.map(|time| time + worker.clock_offset_ms);
            // The write may block for long, and the entry's age must be visible meanwhile.
            worker.publish_status();

            worker.reconciliation.remove_renamed(&mut journals);
            let batch = journals.into_iter().map(|journal| (journal, 0)).collect();
            Ok((!is_finished).then(|| BatchQueue::new([batch])))
        })?;
        self.retry_blocked(&mut progress)?;
        for (key, error) in self.reconciliation.resolve_renames(&mut self.primary)? {
            self.block_account(&AccountKey::new(key), None, &error);
        }
        self.acknowledged_count = progress.acknowledged_count;
        Ok(progress)
    }

    /// Runs a [`WriteJob`] for each result of `read_next`, and acknowledges what the jobs commit.
    fn run_jobs(
        &mut self,
        deadline: Option<Instant>,
        progress: &mut Progress,
        mut read_next: impl FnMut(&mut Self, &mut Progress) -> Result<Option<BatchQueue<Attempt>>>,
    ) -> Result<()> {
        let job = &WriteJob {
            pool: self.pool.clone(),
            events: self.events.clone(),
            shutdown: self.shutdown.clone(),
            deadline,
        };
        thread::scope(|scope| {
            // An early return drops `messages`, which stops each job after its transaction.
            let (sender, messages) = crossbeam_channel::unbounded();
            let (mut running_count, mut has_more) = (0, true);
            while has_more || running_count > 0 {
                if has_more && running_count < self.partitioner.max_in_flight {
                    let Some(batches) = read_next(self, progress)? else {
                        has_more = false;
                        continue;
                    };
                    let sender = sender.clone();
                    scope.spawn(move || {
                        let report = |result| sender.send(JobMessage::Result(result)).is_ok();
                        let result = catch_unwind(AssertUnwindSafe(|| job.run(batches, report)));
                        _ = sender.send(JobMessage::Finished(result));
                    });
                    running_count += 1;
                    continue;
                }
                match messages.recv().expect("this thread holds a sender") {
                    JobMessage::Result(result) => self.handle_result(result, progress)?,
                    JobMessage::Finished(Ok(())) => running_count -= 1,
                    JobMessage::Finished(Err(panic)) => resume_unwind(panic),
                }
                has_more &= !self.has_write_failed && !self.shutdown.is_requested();
            }
            Ok(())
        })
    }

    fn handle_result(&mut self, result: WriteResult, progress: &mut Progress) -> Result<()> {
        match result {
            WriteResult::Committed(journals, mut summary) => {
                progress.acknowledged_count += self.acknowledge(&journals, &mut summary)?
            }
            WriteResult::Blocked(journal, error) => {
                self.block_account(&journal.account, journal.oldest_ms, &error)
            }
            WriteResult::ConnectionFailed => self.has_write_failed = true,
        }
        Ok(())
    }

    fn list_unblocked_pending(&mut self) -> Result<Keys> {
        // The module lists blocked accounts too, which must not starve the others.
        let requested_count =
            (self.partitioner.get_key_limit() + self.retry_queue.len()).min(MAX_REPLY_ITEMS);
        let mut keys = self.primary.list_pending(requested_count)?;
        if keys.len() < requested_count {
            self.retry_queue
                .retain(|key| keys.binary_search(key).is_ok());
        }
        keys.retain(|key| self.retry_queue.get(key).is_none());
        Ok(keys)
    }

    /// Returns the journals that have entries or are renamed, sorted by key.
    fn read_journals(&mut self, keys: Keys, entry_budget: usize) -> Result<Vec<Journal>> {
        let mut batch = self.primary.read_with_budget(keys, entry_budget)?;
        if let Some(now_ms) = batch
            .journals
            .iter()
            .map(|journal| journal.snapshot.now_ms)
            .max()
        {
            self.clock_offset_ms =
                UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64 - now_ms;
        }
        batch
            .journals
            .retain(|journal| journal.read_count > 0 || journal.snapshot.is_renamed());
        for (account, error) in batch.failures {
            self.block_account(&account, None, &error);
        }
        Ok(batch.journals)
    }

    /// Retries the blocked accounts that are due, separately from the others and within
    /// `RETRY_TIME_BUDGET`.
    fn retry_blocked(&mut self, progress: &mut Progress) -> Result<()> {
        let now = Instant::now();
        let keys = self
            .retry_queue
            .list_due(now, self.partitioner.get_key_limit().min(MAX_RETRY_COUNT));
        let mut journals =
            self.read_journals(keys.clone(), self.partitioner.get_entry_budget(1))?;

        // An account that is still due and has no journal was deleted, moved, or stored by another sync.
        for key in keys {
            let is_due = self
                .retry_queue
                .get(&key)
                .is_some_and(|blocked| blocked.retry_at <= now);
            let position = journals.binary_search_by(|journal| journal.account.key.cmp(&key));
            if is_due && position.is_err() {
                self.retry_queue.remove(&key);
            }
        }

        self.reconciliation.remove_renamed(&mut journals);
        let get_blocked = |journal: &Journal| self.retry_queue.get(&journal.account.key);
        journals.sort_by_cached_key(|journal| get_blocked(journal).map(|blocked| blocked.retry_at));
        let is_poison = |journal: &Journal| {
            get_blocked(journal).is_some_and(|blocked| blocked.scope == Scope::Batch)
        };
        let mut batches: Vec<Vec<Attempt>> = Vec::new();
        for journal in journals {
            let failure_count = get_blocked(&journal).map_or(0, |blocked| blocked.failure_count);
            match batches.last_mut() {
                Some(batch) if !is_poison(&batch[0].0) && !is_poison(&journal) => {
                    batch.push((journal, failure_count))
                }
                _ => batches.push(vec![(journal, failure_count)]),
            }
        }
        let mut batches = Some(BatchQueue::new(batches)).filter(|batches| !batches.is_empty());
        let deadline = Instant::now() + RETRY_TIME_BUDGET;
        self.run_jobs(Some(deadline), progress, |_, _| Ok(batches.take()))
    }

    /// Deletes the committed entries from Redis, and returns their number.
    fn acknowledge(&mut self, journals: &[Journal], summary: &mut CommitSummary) -> Result<usize> {
        let result = (self.reconciliation).acknowledge(&mut self.primary, journals, summary);
        let mut failures = match result {
            Err(error) if error.scope == Scope::SqlConnection => return Ok(0),
            result => result?,
        };
        let mut acknowledged_count = 0;
        for journal in journals {
            let account = &journal.account;
            if let Some(error) = failures.remove(&account.key) {
                self.block_account(account, journal.oldest_ms, &Error::account(error));
                continue;
            }
            acknowledged_count += journal.read_count;
            if self
                .retry_queue
                .remove(&account.key)
                .is_some_and(|blocked| blocked.is_reported())
            {
                let message = format!("account '{}' is no longer blocked", account.name);
                self.events.log(LogTopic::Unblocked, message);
            }
        }
        Ok(acknowledged_count)
    }

    fn block_account(&mut self, account: &AccountKey, oldest_entry_ms: Option<i64>, error: &Error) {
        if self
            .retry_queue
            .record_failure(&account.key, error.scope, oldest_entry_ms)
        {
            let message = format!("account '{}' is blocked: {error}", account.name);
            self.events.log(LogTopic::Blocked, message);
        }
    }
}
