//! The thread that copies one primary's counters into the tables of each `[[counter]]`. It has its
//! own connections, so that no entry waits for it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use crossbeam_channel::{Receiver, Sender};
use log::warn;
use redis::{Value, cmd};

use super::batch_queue::BatchQueue;
use super::events::EventSender;
use super::shutdown::{self, ShutdownGuard, ShutdownSignal};
use crate::mapping::{Count, Counter, Router};
use crate::names::encode_name;
use crate::redis::{Keys, Primary, Response};
use crate::sql::{Address, ErrorKind, SqlConnection};
use crate::store::WriterPool;

const BATCH_SIZE: usize = 2000;
/// After a failure of a connection or of a whole table.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// If the database rejects this many counters in a row, the cause is taken to be the table.
const MAX_CONSECUTIVE_REJECTIONS: usize = 1000;
/// For each section and sweep.
const MAX_LOGGED_FAILURES: usize = 20;

/// Dropping this stops the thread.
pub struct CounterSweepHandle {
    /// The problems of each completed sweep.
    reports: Receiver<Vec<String>>,
    last_report: Option<Vec<String>>,
    _shutdown: ShutdownGuard,
}

impl CounterSweepHandle {
    /// Starts no thread if the config has no `[[counter]]`.
    pub fn spawn(
        primary: &Primary,
        pool: &WriterPool,
        interval: Duration,
        events: &EventSender,
    ) -> Self {
        let (guard, shutdown) = shutdown::create_channel();
        let (sender, reports) = crossbeam_channel::unbounded();
        let has_counters = !pool.router.counters.is_empty();
        if has_counters {
            let sweep = CounterSweep {
                primary: primary.clone_disconnected(),
                database: pool.database.clone(),
                shutdown,
            };
            let router = pool.router.clone();
            events.spawn("counter sweep", move |_| {
                sweep.run(&router, interval, &sender)
            });
        }
        Self {
            reports,
            last_report: (!has_counters).then(Vec::new),
            _shutdown: guard,
        }
    }

    /// Returns the problems of the last sweep, or `None` until the first has ended.
    pub fn poll_problems(&mut self) -> Option<Vec<String>> {
        if let Some(report) = self.reports.try_iter().last() {
            self.last_report = Some(report);
        }
        self.last_report.clone()
    }
}

struct CounterSweep {
    primary: Primary,
    database: Address,
    shutdown: ShutdownSignal,
}

/// The counters of one section that a sweep could not store.
struct Failures<'a> {
    counter: &'a Counter,
    count: usize,
}

impl Failures<'_> {
    fn record(&mut self, reason: &str) {
        self.count += 1;
        if self.count <= MAX_LOGGED_FAILURES {
            warn!("{}: a counter is not stored: {reason}", self.counter);
        }
    }
}

impl CounterSweep {
    fn run(mut self, router: &Router, interval: Duration, reports: &Sender<Vec<String>>) {
        while !self.shutdown.is_requested() {
            let mut next_start = Instant::now() + interval;
            let mut problems = Vec::new();
            for counter in &router.counters {
                match self.sweep_section(counter) {
                    Ok(0) => {}
                    Ok(count) => {
                        problems.push(format!("{counter}: {count} counter(s) are not stored"))
                    }
                    Err(error) => {
                        next_start = next_start.min(Instant::now() + RETRY_INTERVAL);
                        problems.push(format!("{counter}: {error:#}"));
                    }
                }
            }
            if self.shutdown.is_requested() {
                return;
            }
            problems.iter().for_each(|problem| warn!("{problem}"));
            // This fails only once the worker has exited.
            _ = reports.send(problems);
            (self.shutdown).sleep(next_start.saturating_duration_since(Instant::now()));
        }
    }

    /// Returns the number of counters that could not be stored.
    fn sweep_section(&mut self, counter: &Counter) -> Result<usize> {
        let mut sql = SqlConnection::connect(&self.database)?;
        let mut failures = Failures { counter, count: 0 };
        let (mut cursor, mut keys) = (0, Keys::new());
        loop {
            ensure!(!self.shutdown.is_requested(), "the sync is stopping");
            let page;
            (cursor, page) = self.primary.scan_strings(cursor, counter.template.glob())?;
            keys.extend(page);
            if cursor == 0 || keys.len() >= BATCH_SIZE {
                let counts = self.read_counts(std::mem::take(&mut keys), &mut failures)?;
                store_with_bisection(&mut sql, &counts, &mut failures)?;
            }
            if cursor == 0 {
                return Ok(failures.count);
            }
        }
    }

    /// Skips the keys that do not match the template, or have moved or expired meanwhile.
    fn read_counts(&mut self, mut keys: Keys, failures: &mut Failures) -> Result<Vec<Count>> {
        // A scan may return a key twice.
        keys.sort_unstable();
        keys.dedup();
        let responses =
            (self.primary).send_pipeline(keys.iter().map(|key| cmd("GET").arg(key).take()))?;
        let template = &failures.counter.template;
        let parse_count = |key: &[u8], response| {
            let Some(row_key) = template.parse_row_key(key)? else {
                return Ok(None);
            };
            let bytes = match response {
                Response::Reply(Value::BulkString(bytes)) => bytes,
                Response::Rejected(error) => bail!(error),
                Response::Reply(_)
                | Response::Moved
                | Response::Migrating
                | Response::WrongType => return Ok(None),
            };
            let value = quota_core::parse_integer(&bytes).context("its value is not an integer")?;
            Ok(Some(Count { row_key, value }))
        };
        let mut counts = Vec::with_capacity(keys.len());
        for (key, response) in keys.iter().zip(responses) {
            match parse_count(key, response) {
                Ok(count) => counts.extend(count),
                Err(reason) => failures.record(&format!("key '{}': {reason}", encode_name(key))),
            }
        }
        Ok(counts)
    }
}

/// Fails only if the connection or the whole table does.
fn store_with_bisection(
    sql: &mut SqlConnection,
    counts: &[Count],
    failures: &mut Failures,
) -> Result<()> {
    let counter = failures.counter;
    let mut batches = BatchQueue::new([Vec::from_iter(counts)]);
    let mut rejection_count = 0;
    while let Some(batch) = batches.pop() {
        match counter.store_counts(sql, &batch) {
            Ok(skipped) => {
                rejection_count = 0;
                skipped.iter().for_each(|reason| failures.record(reason));
            }
            Err(error) if error.kind == ErrorKind::Connection => bail!(error),
            Err(error) => {
                if error.kind != ErrorKind::Data {
                    counter.probe_table(sql)?;
                }
                if let Some(count) = batches.bisect(batch) {
                    rejection_count += 1;
                    ensure!(rejection_count < MAX_CONSECUTIVE_REJECTIONS, error);
                    failures.record(&format!("row {:?}: {error}", count.row_key));
                }
            }
        }
    }
    Ok(())
}
