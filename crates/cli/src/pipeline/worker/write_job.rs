//! Writes the journals of one partition to SQL, on a thread that never uses Redis.

use std::time::Instant;

use crate::error::{Error, Scope};
use crate::pipeline::batch_queue::BatchQueue;
use crate::pipeline::events::{Event, EventSender};
use crate::pipeline::shutdown::ShutdownSignal;
use crate::redis::Journal;
use crate::store::{CommitSummary, JournalOutcome, WriterPool};
use crate::telemetry::LogTopic;

/// A journal, and how often its account has failed before.
pub type Attempt = (Journal, u32);

pub enum WriteResult {
    Committed(Vec<Journal>, Box<CommitSummary>),
    Blocked(Box<Journal>, Error),
    ConnectionFailed,
}

#[derive(Clone)]
pub struct WriteJob {
    pub pool: WriterPool,
    pub events: EventSender,
    pub shutdown: ShutdownSignal,
    pub deadline: Option<Instant>,
}

impl WriteJob {
    /// Uses as many transactions as needed, and stops early once `report` returns false.
    pub fn run(&self, mut batches: BatchQueue<Attempt>, report: impl Fn(WriteResult) -> bool) {
        while let Some(batch) = batches.pop() {
            let is_late = (self.deadline).is_some_and(|deadline| Instant::now() > deadline);
            if is_late || self.shutdown.is_requested() {
                return;
            }
            let Some(&(_, failure_count)) = batch.first() else {
                continue;
            };
            let journals = Vec::from_iter(batch.iter().map(|(journal, _)| journal));
            let result = self.pool.acquire().write_batch(&journals, failure_count);
            let results = match result {
                Ok(summary) => self.collect_results(batch, summary, &mut batches),
                Err(error) if error.scope == Scope::Batch => {
                    let block = |(journal, _)| WriteResult::Blocked(Box::new(journal), error);
                    Vec::from_iter(batches.bisect(batch).map(block))
                }
                Err(_) => {
                    report(WriteResult::ConnectionFailed);
                    return;
                }
            };
            if !results.into_iter().all(&report) {
                return;
            }
        }
    }

    /// Queues the deferred journals again.
    fn collect_results(
        &self,
        batch: Vec<Attempt>,
        mut summary: CommitSummary,
        batches: &mut BatchQueue<Attempt>,
    ) -> Vec<WriteResult> {
        let (mut committed, mut deferred, mut results) = (Vec::new(), Vec::new(), Vec::new());
        for (attempt, outcome) in batch.into_iter().zip(summary.outcomes.drain(..)) {
            match outcome {
                JournalOutcome::Committed => committed.push(attempt.0),
                JournalOutcome::Deferred => deferred.push(attempt),
                JournalOutcome::Blocked(error) => {
                    results.push(WriteResult::Blocked(attempt.0.into(), error))
                }
            }
        }
        batches.push(deferred);
        self.publish_commit(&committed, &summary);
        results.push(WriteResult::Committed(committed, summary.into()));
        results
    }

    fn publish_commit(&self, journals: &[Journal], summary: &CommitSummary) {
        self.events.send(Event::Committed {
            keys: journals
                .iter()
                .map(|journal| journal.account.key.clone())
                .collect(),
            inserted_count: summary.inserted_count,
            duplicate_count: summary.duplicate_count,
        });
        if let Some(description) = &summary.multi_row_match {
            self.events.send(Event::MultiRowMatch(description.clone()));
        }
        for requests in summary.reapplied.chunk_by(|a, b| a.0 == b.0) {
            let (account, id) = &requests[0];
            let others = match requests.len() - 1 {
                0 => String::new(),
                count => format!(", and {count} more"),
            };
            let message = format!(
                "account '{account}': Redis applied the request '{id}' again{others}. It was retried \
                 after Redis had lost it, or is a late redelivery. SQL counts it once, so Redis is corrected"
            );
            self.events.log(LogTopic::Reapplied, message);
        }
    }
}
