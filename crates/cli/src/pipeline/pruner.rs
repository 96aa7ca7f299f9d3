//! `--retain`: the thread that prunes `quota_entries`, on a connection of its own.

use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use log::info;

use super::events::{Event, EventSender};
use super::shutdown::ShutdownSignal;
use crate::sql::{Address, SqlConnection};
use crate::store::prune::{Cursor, prune_page};
use crate::telemetry::ErrorLogThrottle;

const MIN_PASS_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PASS_INTERVAL: Duration = Duration::from_hours(24);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub struct Pruner {
    pub database: Address,
    pub retention: Duration,
    /// A drain makes one pass. Otherwise passes repeat until shutdown.
    pub is_single_pass: bool,
    pub shutdown: ShutdownSignal,
}

impl Pruner {
    pub fn run(&self, events: &EventSender) {
        let mut error_log = ErrorLogThrottle::new("pruning".into());
        // A pass that fails resumes here.
        let mut cursor = Cursor::default();
        loop {
            let result = self.run_pass(&mut cursor, events);
            let result = result.context("cannot prune quota_entries");
            if self.is_single_pass || self.shutdown.is_requested() {
                return events.send(Event::PruningFinished(result));
            }
            events.send(Event::PruningFailing(result.is_err()));
            self.shutdown.sleep(match error_log.record(result) {
                Some(()) => (self.retention / 10).clamp(MIN_PASS_INTERVAL, MAX_PASS_INTERVAL),
                None => RETRY_INTERVAL,
            });
        }
    }

    fn run_pass(&self, cursor: &mut Cursor, events: &EventSender) -> Result<()> {
        let mut sql = SqlConnection::connect(&self.database)?;
        let cutoff_ms = UNIX_EPOCH
            .elapsed()?
            .saturating_sub(self.retention)
            .as_millis() as i64;
        let mut pruned_count = 0;
        loop {
            ensure!(!self.shutdown.is_requested(), "the sync is stopping");
            let start = Instant::now();
            let (entry_count, next) = prune_page(&mut sql, cursor, cutoff_ms)?;
            events.send(Event::Pruned { entry_count });
            pruned_count += entry_count;
            let Some(next) = next else { break };
            *cursor = next;
            // This leaves the database and the writer lock to others for two thirds of the time.
            self.shutdown
                .sleep((2 * start.elapsed()).min(RETRY_INTERVAL));
        }
        *cursor = Cursor::default();
        if pruned_count > 0 {
            info!("pruned {pruned_count} entries");
        }
        Ok(())
    }
}
