//! Scans SQL for the accounts that one primary should have, a page in each iteration.

use std::collections::BTreeSet;
use std::mem;
use std::time::{Duration, Instant};

use reconcile::{AccountRecord, ExistenceReport, MissingPolicy, Mode, Presence, Reconciler};

use super::backend::LiveBackend;
use super::events::{Event, EventSender};
use super::settings::Settings;
use crate::error::Result;
use crate::names::encode_name;
use crate::redis::{Keys, Primary};
use crate::store::{AccountScan, WriterPool, accounts, runs};
use crate::telemetry::LogTopic;

/// The delay before another scan, if one has left accounts undecided.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Recovery {
    pool: WriterPool,
    events: EventSender,
    source: String,
    interval: Duration,
    scan: Option<AccountScan>,
    next_scan_at: Instant,
    /// Whether the current scan has met an account that needs another.
    has_undecided: bool,
    /// Whether the primary may lack accounts that are to be recreated.
    pub is_due: bool,
    /// The accounts that Redis has failed to read or create, in the last or the current scan.
    pub failed_keys: BTreeSet<Vec<u8>>,
    /// Those of them that have failed since the last scan ended.
    newly_failed_keys: BTreeSet<Vec<u8>>,
}

impl Recovery {
    pub fn new(pool: WriterPool, settings: &Settings, events: EventSender) -> Self {
        Self {
            pool,
            events,
            source: settings.source.clone(),
            interval: settings.sweep_interval,
            scan: None,
            next_scan_at: Instant::now(),
            has_undecided: false,
            is_due: true,
            failed_keys: BTreeSet::new(),
            newly_failed_keys: BTreeSet::new(),
        }
    }

    /// Call this when the primary's epoch has changed.
    pub fn restart(&mut self) {
        (self.scan, self.next_scan_at, self.is_due) = (None, Instant::now(), true);
    }

    pub fn is_urgent(&self) -> bool {
        self.is_due && self.scan.is_some()
    }

    /// Checks the next page, if one is due. A sweep must have completed in `epoch`. Returns the
    /// accounts that still need their grants.
    pub fn advance(&mut self, primary: &mut Primary, epoch: i64) -> Result<Keys> {
        if self.scan.is_none() && Instant::now() < self.next_scan_at {
            return Ok(Keys::new());
        }
        let scan = self.scan.get_or_insert_with(|| {
            self.has_undecided = false;
            AccountScan::new(&self.source, primary.get_time_ms())
        });
        let page = self
            .pool
            .acquire()
            .connection
            .run(|sql| scan.read_page(sql))?;
        if page.is_empty() {
            self.finish_scan()?;
            return Ok(Keys::new());
        }
        let report = self.check_existence(primary, &page, MissingPolicy::RecreateLost { epoch });
        self.has_undecided |= !report
            .as_ref()
            .is_ok_and(|report| report.undecided.is_empty());
        Ok(report?.incomplete)
    }

    fn finish_scan(&mut self) -> Result<()> {
        self.scan = None;
        self.failed_keys = mem::take(&mut self.newly_failed_keys);
        self.is_due &= self.has_undecided;
        self.next_scan_at = Instant::now()
            + if self.is_due {
                RETRY_INTERVAL
            } else {
                self.interval
            };
        if self.events.request(Event::GetHasLostCommits) == Some(false) {
            self.pool.acquire().connection.run(runs::delete_old_runs)?;
        }
        Ok(())
    }

    /// Records which of `keys`, all of which existed in `epoch`, have been deleted. A later restart
    /// then does not bring them back.
    pub fn record_deletions(
        &mut self,
        primary: &mut Primary,
        keys: &[Vec<u8>],
        epoch: i64,
    ) -> Result<()> {
        let presences = primary.probe(&Vec::from_iter(keys.iter().map(Vec::as_slice)))?;
        let is_gone = |(_, presence): &(_, Result<Presence>)| {
            matches!(presence, Ok(Presence::Missing | Presence::Occupied))
        };
        let keys: Keys = keys
            .iter()
            .cloned()
            .zip(presences)
            .filter(is_gone)
            .map(|(key, _)| key)
            .collect();
        if keys.is_empty() {
            return Ok(());
        }
        let names: Vec<_> = keys.iter().map(|key| encode_name(key)).collect();
        let records = self
            .pool
            .acquire()
            .connection
            .run(|sql| accounts::read_records(sql, &names))?;
        let known = keys
            .into_iter()
            .zip(records)
            .filter_map(|(key, record)| Some((key, record?)));
        let known: Vec<_> = known
            .filter(|(_, record)| record.source == self.source)
            .collect();
        self.check_existence(primary, &known, MissingPolicy::ListDeleted { epoch })
            .map(drop)
    }

    fn check_existence(
        &mut self,
        primary: &mut Primary,
        accounts: &[(Vec<u8>, AccountRecord)],
        policy: MissingPolicy,
    ) -> Result<ExistenceReport> {
        let now_ms = primary.get_time_ms();
        let mut backend = LiveBackend::new(primary, &self.pool);
        let mut report = Reconciler::new(Mode::Repair, None).check_existence(
            &mut backend,
            accounts,
            policy,
            now_ms,
        )?;
        let (failures, _) = backend.finish();
        self.failed_keys.extend(failures.keys().cloned());
        self.newly_failed_keys.extend(failures.keys().cloned());
        self.events.send(Event::Recovered {
            account_count: report.resolved.len(),
        });
        for key in &report.resolved {
            self.events.log(
                LogTopic::Recovered,
                format!(
                    "recovered account '{}', which Redis had lost",
                    encode_name(key)
                ),
            );
        }
        for key in report.missing.drain(..) {
            let message = format!(
                "account '{}' is missing, and is not recreated automatically. See redis-quota restore",
                encode_name(&key)
            );
            self.events.log(LogTopic::Missing, message);
        }
        for (key, error) in failures {
            self.events.log(
                LogTopic::Uncorrected,
                format!(
                    "account '{}' cannot be recovered: {error}",
                    encode_name(&key)
                ),
            );
        }
        Ok(report)
    }
}
