//! Logs progress and per-account events, in a bounded number of lines.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use log::{Level, info, log, warn};
use reconcile::{Difference, Grant};

use super::health::Health;
use crate::mapping::CorrectionCause;
use crate::names::encode_name;

/// Applies between one summary and the next.
const MAX_LINES_PER_TOPIC: usize = 20;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// Rate-limits the progress lines of a long command.
#[derive(Default)]
pub struct ProgressTimer(Option<Instant>);

impl ProgressTimer {
    pub fn is_due(&mut self) -> bool {
        let logged_at = self.0.get_or_insert_with(Instant::now);
        let is_due = logged_at.elapsed() >= PROGRESS_INTERVAL;
        if is_due {
            *logged_at = Instant::now();
        }
        is_due
    }
}

/// Describes in one line how an account differs between Redis and SQL.
pub fn format_differences(differences: &[Difference]) -> String {
    let descriptions: Vec<_> = differences.iter().map(format_difference).collect();
    descriptions.join("; ")
}

fn format_difference(difference: &Difference) -> String {
    let (redis, sql) = match difference {
        Difference::Grant { redis, sql } => (redis, sql),
        Difference::Closed => {
            return "it is an old copy of an account that was closed or renamed".into();
        }
        Difference::MissingRow => return "its row is missing".into(),
        Difference::UnreadableRow(reason) => return reason.clone(),
        Difference::Suspension(true) => return "no row passes where, which suspends it".into(),
        Difference::Suspension(false) => return "a row passes where, which resumes it".into(),
    };
    let usage = |grant: &Grant| format!("{} used of {}", grant.used, grant.terms.total);
    let balance = |grant: &Grant| i128::from(grant.terms.total) - i128::from(grant.used);
    let name = encode_name(&sql.name);
    match redis {
        Some(redis)
            if redis.carried != sql.carried
                && redis.terms == sql.terms
                && redis.used == sql.used =>
        {
            format!(
                "grant '{name}' has carried {} in Redis, and {} in SQL",
                redis.carried, sql.carried
            )
        }
        Some(redis) if usage(redis) == usage(sql) => format!(
            "grant '{name}' has different terms in Redis (version {}) and SQL (version {})",
            redis.version, sql.version
        ),
        Some(redis) => format!(
            "grant '{name}' has {} in Redis, and {} in SQL, which leaves {} and {}",
            usage(redis),
            usage(sql),
            balance(redis),
            balance(sql)
        ),
        None => format!(
            "grant '{name}' is missing in Redis, and has {} in SQL",
            usage(sql)
        ),
    }
}

/// Each topic has its own line limit, so that a flood of one hides no other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogTopic {
    Blocked,
    Unblocked,
    Reapplied,
    Corrected,
    Edited,
    Uncorrected,
    Recovered,
    Missing,
}

pub struct SyncLog {
    summary_interval: Duration,
    summarized_at: Instant,
    inserted_at_last_summary: usize,
    line_counts: BTreeMap<LogTopic, usize>,
    has_logged_multi_row_match: bool,
    has_logged_undated_reset: bool,
}

impl SyncLog {
    pub fn new(summary_interval: Duration) -> Self {
        Self {
            summary_interval,
            summarized_at: Instant::now(),
            inserted_at_last_summary: 0,
            line_counts: BTreeMap::new(),
            has_logged_multi_row_match: false,
            has_logged_undated_reset: false,
        }
    }

    pub fn log_account_event(&mut self, topic: LogTopic, message: &str) {
        let line_count = self.line_counts.entry(topic).or_default();
        *line_count += 1;
        let level = match topic {
            LogTopic::Unblocked | LogTopic::Edited => Level::Info,
            _ => Level::Warn,
        };
        if *line_count <= MAX_LINES_PER_TOPIC {
            log!(level, "{message}");
        }
    }

    pub fn log_correction(&mut self, cause: CorrectionCause, name: &str, differences: &str) {
        let (topic, reason) = match cause {
            CorrectionCause::Drift => (LogTopic::Corrected, "drift"),
            _ => (LogTopic::Edited, "an edit in SQL"),
        };
        let message = format!("corrected account '{name}' after {reason}: {differences}");
        self.log_account_event(topic, &message);
        if cause == CorrectionCause::UndatedReset
            && !mem::replace(&mut self.has_logged_undated_reset, true)
        {
            warn!(
                "account '{name}': its row's used was lowered, which cannot be dated without \
                 reset_at, so pending entries count after it. Unless it was a reset, it may be a \
                 stale value that an ORM wrote back. This is logged once"
            );
        }
    }

    /// Only the first is logged.
    pub fn log_multi_row_match(&mut self, description: &str) {
        if !mem::replace(&mut self.has_logged_multi_row_match, true) {
            warn!("{description}. Unless that is intended, stop the sync and fix its WHERE clause");
        }
    }

    pub fn log_summary_if_due(&mut self, health: &Health) {
        let elapsed = self.summarized_at.elapsed();
        if elapsed < self.summary_interval {
            return;
        }
        let inserted = health.inserted_count;
        let rate = (inserted - self.inserted_at_last_summary) as f64 / elapsed.as_secs_f64();
        let pending: Option<u64> = health
            .primaries
            .values()
            .map(|status| status.pending_count)
            .sum();
        let pending = pending.map_or_else(String::new, |count| format!("; {count} pending"));
        let problems = health.list_problems().into_iter();
        let problems: String = problems.map(|problem| format!("; {problem}")).collect();
        info!("stored {inserted} entries so far, now {rate:.0} a second{pending}{problems}");
        self.log_suppressed_count();
        self.summarized_at = Instant::now();
        self.inserted_at_last_summary = inserted;
    }

    pub fn log_final_summary(&mut self, health: &Health) {
        self.log_suppressed_count();
        let (inserted, duplicates) = (health.inserted_count, health.duplicate_count);
        info!("stored {inserted} entries, and found {duplicates} stored before");
    }

    fn log_suppressed_count(&mut self) {
        let line_counts = mem::take(&mut self.line_counts).into_values();
        let suppressed: usize = line_counts
            .map(|count| count.saturating_sub(MAX_LINES_PER_TOPIC))
            .sum();
        if suppressed > 0 {
            warn!("{suppressed} more lines about accounts were suppressed");
        }
    }
}
