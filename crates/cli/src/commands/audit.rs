//! `redis-quota audit`: checks every account of Redis and of SQL once, and lists those with a problem.

use std::fmt::Display;

use anyhow::{Result, ensure};
use log::{info, warn};
use reconcile::{MissingPolicy, Mode, Reconciler, RedisSnapshot};
use serde_json::json;

use super::database_guard::ensure_same_database;
use super::key_patterns::KeyPatterns;
use super::scan::{MissingAccountScan, record_renames, scan_keys};
use super::target::Target;
use crate::mapping::Router;
use crate::names::{encode_name, escape};
use crate::pipeline::LiveBackend;
use crate::redis::{ACCOUNT_TYPE, Journal, Keys, MAX_FULL_READS, Primary, REPLY_TIMEOUT};
use crate::store::{SchemaMode, WriterPool};
use crate::telemetry::{LOST_COMMITS_MESSAGE, MAX_ENTRY_AGE, ProgressTimer, format_differences};
use crate::terminal::{print_json_line, print_line};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Correct the differences, as the sync does
    #[arg(long)]
    repair: bool,
    /// Repair even if the database has lost commits, and make it the system of record again
    #[arg(long, requires = "repair", conflicts_with = "patterns")]
    accept_loss: bool,
    /// After the database has lost commits, write the usage and terms that Redis has into it
    #[arg(long, requires = "repair", conflicts_with = "patterns")]
    trust_redis: bool,
    /// Print a JSON object on each line, with an account, a status and a message
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    patterns: KeyPatterns,
}

struct Audit<'a> {
    options: &'a Options,
    pool: WriterPool,
    reconciler: Reconciler,
    progress: ProgressTimer,
    checked_count: usize,
    corrected_count: usize,
    listed_count: usize,
    /// The listed accounts that are in Redis and may differ from SQL.
    unsettled_count: usize,
    has_lost_commits: bool,
    trusts_redis: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let mode = match (options.repair, options.accept_loss) {
        (false, _) => Mode::Report,
        (true, false) => Mode::Repair,
        (true, true) => Mode::AcceptLoss,
    };
    let (topology, mut writer) = options.target.connect(SchemaMode::RequireCurrent)?;
    topology.ensure_slot_coverage()?;
    if options.repair {
        ensure_same_database(&topology, &mut writer)?;
    }
    let router = writer.router.clone();
    let mut audit = Audit {
        options,
        pool: WriterPool::new(writer),
        reconciler: Reconciler::new(mode, None),
        progress: ProgressTimer::default(),
        checked_count: 0,
        corrected_count: 0,
        listed_count: 0,
        unsettled_count: 0,
        has_lost_commits: false,
        trusts_redis: options.trust_redis,
    };
    if options.trust_redis {
        audit.reconciler.trust_redis();
    }
    let mut primaries = topology.create_clients();
    let mut epochs = Vec::new();
    for primary in &mut primaries {
        // An audit does not retry.
        primary.min_read_timeout = REPLY_TIMEOUT;
        epochs.push(primary.take_hints(0)?.epoch);
        if options.repair {
            record_renames(primary, &audit.pool, &audit.reconciler)?;
        }
        scan_keys(primary, ACCOUNT_TYPE, |primary, mut keys| {
            keys.retain(|key| options.patterns.matches(key));
            audit.check_accounts(primary, &router, keys)
        })?;
        if !router.tables.is_empty() {
            scan_keys(primary, "string", |_, keys| {
                let mut counters = keys
                    .iter()
                    .filter(|key| options.patterns.matches(key) && router.has_table_for(key));
                counters.try_for_each(|key| {
                    audit.report_problem(key, "it matches a table, but is a counter")
                })
            })?;
        }
    }
    for (primary, epoch) in primaries.iter_mut().zip(epochs) {
        audit.check_missing(primary, epoch)?;
    }

    let is_loss_repaired = options.trust_redis && audit.unsettled_count == 0;
    if let Some(primary) = primaries
        .first_mut()
        .filter(|_| options.accept_loss || is_loss_repaired)
    {
        let mut backend = LiveBackend::new(primary, &audit.pool);
        audit.reconciler.accept_loss(&mut backend)?;
        audit.has_lost_commits = false;
    } else if options.trust_redis && audit.has_lost_commits {
        info!(
            "repair the rows that still differ and run this again, or add --accept-loss to keep them"
        );
    }
    audit.finish()
}

impl Options {
    fn print_finding(&self, key: &[u8], status: &str, message: &str) -> Result<()> {
        let account = encode_name(key);
        Ok(match self.json {
            true => print_json_line(
                &json!({ "account": account, "status": status, "message": message }),
            ),
            false => print_line(&format!("{account}: {message}")),
        }?)
    }
}

impl Audit<'_> {
    fn check_missing(&mut self, primary: &mut Primary, epoch: i64) -> Result<()> {
        let scan = MissingAccountScan {
            pool: &self.pool,
            reconciler: &self.reconciler,
            source: &self.options.target.name,
            policy: MissingPolicy::RecreateLost { epoch },
            patterns: &self.options.patterns,
        };
        scan.run(primary, |report| {
            self.corrected_count += report.resolved.len();
            self.listed_count += report.missing.len() + report.undecided.len();
            for (keys, status, message) in [
                (
                    report.resolved,
                    "corrected",
                    "corrected: it was lost, and is recreated",
                ),
                (report.missing, "missing", "it is missing in Redis"),
                (
                    report.undecided,
                    "problem",
                    "it may be missing in Redis, which could not be determined",
                ),
            ] {
                keys.iter()
                    .try_for_each(|key| self.options.print_finding(key, status, message))?;
            }
            Ok(())
        })
    }

    fn check_accounts(&mut self, primary: &mut Primary, router: &Router, keys: Keys) -> Result<()> {
        if self.progress.is_due() {
            info!("checked {} accounts so far", self.checked_count);
        }
        let batch = primary.peek_journals(keys)?;
        for (account, reason) in batch.failures {
            self.report_problem(&account.key, format_args!("it cannot be read: {reason}"))?;
        }
        let mut snapshots = Vec::new();
        for journal in &batch.journals {
            self.checked_count += usize::from(journal.has_journal);
            if let Some(reason) = find_stall_reason(journal) {
                self.report_problem(&journal.account.key, reason)?;
            }
            match find_block_reason(journal, router) {
                Some(reason) => self.report_problem(&journal.account.key, reason)?,
                None if journal.has_journal => snapshots.push(&journal.snapshot),
                None => {}
            }
        }

        // Accounts with many pending entries do not fit into one read together.
        let unread = self.reconcile_snapshots(primary, &snapshots)?;
        if self.trusts_redis {
            let mut backend = LiveBackend::new(primary, &self.pool);
            let keys = self.reconciler.import_ids(&mut backend, &snapshots)?;
            drop(backend);
            for key in keys {
                self.unsettled_count += 1;
                self.report_problem(&key, "its ids cannot be read")?;
            }
        }
        snapshots.retain(|snapshot| unread.contains(&snapshot.key));
        for chunk in snapshots.chunks(MAX_FULL_READS) {
            for key in self.reconcile_snapshots(primary, chunk)? {
                self.unsettled_count += 1;
                self.report_problem(&key, "it cannot be compared until its entries are stored")?;
            }
        }
        Ok(())
    }

    /// Returns the accounts that could not be read completely.
    fn reconcile_snapshots(
        &mut self,
        primary: &mut Primary,
        snapshots: &[&RedisSnapshot],
    ) -> Result<Keys> {
        let mut backend = LiveBackend::new(primary, &self.pool);
        let report = self.reconciler.check(&mut backend, snapshots)?;
        let (mut failures, postponed) = backend.finish();

        self.has_lost_commits |= report.has_lost_commits;
        self.unsettled_count += report.differing.len() + report.unfinished.len() + postponed.len();
        for key in &report.trusted {
            let is_applied = self
                .pool
                .router
                .applies
                .iter()
                .any(|apply| apply.matches(&escape(key)));
            let note = if is_applied {
                ". An [[apply]] bills it, whose table you must repair"
            } else {
                ""
            };
            self.options.print_finding(
                key,
                "corrected",
                &format!("SQL now has the usage of Redis{note}"),
            )?;
        }
        for key in &report.negative {
            self.report_problem(key, "a grant's usage is below 0")?;
        }
        for (key, differences) in &report.corrected {
            self.corrected_count += 1;
            let message = format!("corrected: {}", format_differences(differences));
            self.options.print_finding(key, "corrected", &message)?;
        }
        for (key, differences) in &report.differing {
            self.report_problem(key, format_differences(differences))?;
        }
        for key in &report.unfinished {
            let reason = failures.remove(key);
            let reason = reason.map_or_else(|| "it kept changing".into(), |error| error.message);
            self.report_problem(key, format_args!("it was not corrected: {reason}"))?;
        }
        for key in &postponed {
            self.report_problem(key, "its table cannot be read")?;
        }
        Ok(report.unread)
    }

    fn report_problem(&mut self, key: &[u8], reason: impl Display) -> Result<()> {
        self.listed_count += 1;
        self.options
            .print_finding(key, "problem", &reason.to_string())
    }

    fn finish(&self) -> Result<()> {
        info!(
            "checked {} accounts, and corrected {}",
            self.checked_count, self.corrected_count
        );
        if self.checked_count == 0 && self.listed_count == 0 && !self.options.patterns.is_empty() {
            warn!("no account matches the patterns, whose only wildcards are * and ?");
        }
        ensure!(!self.has_lost_commits, LOST_COMMITS_MESSAGE);
        ensure!(
            self.listed_count == 0,
            "{} account(s) have problems",
            self.listed_count
        );
        Ok(())
    }
}

/// Returns why an account's entries cannot reach SQL, if they should.
pub fn find_block_reason(journal: &Journal, router: &Router) -> Option<String> {
    if !journal.has_journal {
        let has_table = router.has_table_for(&journal.account.key);
        return has_table.then(|| "it matches a table, but has no journal".into());
    }
    let route = router.route(journal);
    let reason = route
        .and_then(|route| router.ensure_mapped_grants(journal, &route))
        .err()?;
    Some(format!("it is blocked: {reason}"))
}

/// Reports an entry that has been pending for too long. The cause, such as a failing `[[apply]]`,
/// appears only in the sync's log.
pub fn find_stall_reason(journal: &Journal) -> Option<String> {
    let age_seconds = (journal.snapshot.now_ms - journal.oldest_ms?) / 1000;
    (age_seconds >= MAX_ENTRY_AGE.as_secs().cast_signed()).then(|| {
        format!(
            "it is blocked, or no sync is running: an entry has been pending for {age_seconds} s"
        )
    })
}
