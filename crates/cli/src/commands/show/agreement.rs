//! Compares one account in Redis and SQL, without a lock.

use anyhow::Result;
use reconcile::{Mode, Reconciler, Relation};
use serde::Serialize;

use super::Account;
use super::explanation::Status;
use crate::commands::audit::{find_block_reason, find_stall_reason};
use crate::commands::target::Target;
use crate::pipeline::LiveBackend;
use crate::redis::{Journal, Primary};
use crate::store::WriterPool;
use crate::telemetry::{LOST_COMMITS_MESSAGE, format_differences};

/// Without the writer lock, a sync can store new entries between the reads of Redis and of SQL. That
/// looks like a difference, so only one that persists is reported.
const MAX_ATTEMPTS: usize = 4;

#[derive(Serialize)]
pub struct Agreement {
    pub result: Outcome,
    pub details: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Agree,
    Differ,
    NotCompared,
}

impl Agreement {
    fn new(result: Outcome, detail: impl Into<String>) -> Self {
        Self {
            result,
            details: vec![detail.into()],
        }
    }

    fn without_details() -> Self {
        Self {
            result: Outcome::Agree,
            details: Vec::new(),
        }
    }
}

pub fn check_agreement(
    account: &Account,
    target: &Target,
    primary: &mut Primary,
    pool: &WriterPool,
) -> Result<Agreement> {
    let record = account
        .sql
        .record
        .as_ref()
        .filter(|record| !record.is_closed);
    let mut agreement = match &account.journal {
        Some(journal) if journal.snapshot.is_closing => {
            Agreement::new(Outcome::NotCompared, "its CLOSE has not reached SQL yet")
        }
        Some(journal) => match find_block_reason(journal, &pool.router) {
            Some(_) if !target.has_config() => Agreement::new(
                Outcome::NotCompared,
                "its credit is in a table of yours, so pass the sync's --config",
            ),
            Some(reason) => Agreement::new(Outcome::NotCompared, reason),
            None if !journal.has_journal => Agreement::new(
                Outcome::NotCompared,
                "it has no journal, so nothing reaches SQL",
            ),
            None if account.sql.relation == Relation::New && account.sql.rows.is_empty() => {
                Agreement::new(Outcome::NotCompared, "the sync has not stored it yet")
            }
            None => compare_journal(journal, primary, pool)?,
        },
        None => match Status::of(account) {
            Status::Closed => Agreement::without_details(),
            Status::Missing => Agreement::new(Outcome::Differ, "only SQL has it"),
            _ => Agreement::new(Outcome::NotCompared, "Redis has no account under this key"),
        },
    };
    agreement
        .details
        .extend(account.journal.as_ref().and_then(find_stall_reason));
    if let Some(record) = record.filter(|record| record.source != target.name) {
        agreement.details.push(format!(
            "SQL has it from the Redis deployment with --name '{}'",
            record.source
        ));
    }
    Ok(agreement)
}

fn compare_journal(
    journal: &Journal,
    primary: &mut Primary,
    pool: &WriterPool,
) -> Result<Agreement> {
    let reconciler = Reconciler::new(Mode::Report, None);
    let mut differences = Vec::new();
    for _ in 0..MAX_ATTEMPTS {
        let mut backend = LiveBackend::new(primary, pool);
        let mut report = reconciler.check(&mut backend, &[&journal.snapshot])?;
        let (_, postponed) = backend.finish();
        match report.differing.pop() {
            _ if report.has_lost_commits => {
                return Ok(Agreement::new(Outcome::Differ, LOST_COMMITS_MESSAGE));
            }
            Some((_, found)) => differences = found,
            None if !postponed.is_empty() => {
                return Ok(Agreement::new(
                    Outcome::NotCompared,
                    "its table cannot be read",
                ));
            }
            None if !report.unread.is_empty() => {
                return Ok(Agreement::new(
                    Outcome::NotCompared,
                    "its usage cannot be compared until its entries are stored",
                ));
            }
            None => return Ok(Agreement::without_details()),
        }
    }
    Ok(Agreement {
        result: Outcome::Differ,
        details: differences.chunks(1).map(format_differences).collect(),
    })
}
