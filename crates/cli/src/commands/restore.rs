//! `redis-quota restore`: lists, recreates or closes the accounts that SQL has and Redis lacks.

use anyhow::{Result, ensure};
use log::{info, warn};
use reconcile::{MissingPolicy, Mode, Reconciler};

use super::database_guard::ensure_same_database;
use super::key_patterns::KeyPatterns;
use super::scan::{MissingAccountScan, record_renames};
use super::target::Target;
use crate::names::encode_name;
use crate::redis::REPLY_TIMEOUT;
use crate::store::{SchemaMode, WriterPool};
use crate::telemetry::ProgressTimer;
use crate::terminal::print_line;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Recreate the accounts. Without this or --close, they are only listed
    #[arg(long)]
    yes: bool,
    /// Close the accounts in SQL, so that they never come back
    #[arg(long, conflicts_with = "yes")]
    close: bool,
    #[command(flatten)]
    patterns: KeyPatterns,
}

pub fn run(options: &Options) -> Result<()> {
    let (topology, mut writer) = options.target.connect(SchemaMode::RequireCurrent)?;
    topology.ensure_slot_coverage()?;
    let may_write = options.yes || options.close;
    if may_write {
        ensure_same_database(&topology, &mut writer)?;
    }
    let pool = WriterPool::new(writer);
    let reconciler = Reconciler::new(
        if may_write {
            Mode::Repair
        } else {
            Mode::Report
        },
        None,
    );
    let scan = MissingAccountScan {
        pool: &pool,
        reconciler: &reconciler,
        source: &options.target.name,
        policy: if options.close {
            MissingPolicy::CloseAll
        } else {
            MissingPolicy::RecreateAll
        },
        patterns: &options.patterns,
    };

    let mut progress = ProgressTimer::default();
    let (mut listed_count, mut failed_count) = (0, 0);
    for mut primary in topology.create_clients() {
        primary.min_read_timeout = REPLY_TIMEOUT;
        // This sets the epoch in which renamed accounts are recorded.
        primary.take_hints(0)?;
        if may_write {
            record_renames(&mut primary, &pool, &reconciler)?;
        }
        scan.run(&mut primary, |mut report| {
            if may_write {
                report.undecided.append(&mut report.missing);
            }
            for key in report.resolved.iter().chain(&report.missing) {
                listed_count += 1;
                print_line(&encode_name(key))?;
            }
            for key in &report.undecided {
                failed_count += 1;
                warn!(
                    "account '{}' is skipped: its key is in use, its slot is migrating, or its row cannot be read",
                    encode_name(key)
                );
            }
            if progress.is_due() {
                info!("found {listed_count} missing accounts so far");
            }
            Ok(())
        })?;
    }

    match (options.yes, options.close) {
        (true, _) => info!("restored {listed_count} accounts"),
        (_, true) => info!("closed {listed_count} accounts"),
        _ => info!("Redis lacks {listed_count} accounts, which --yes would restore"),
    }
    ensure!(
        failed_count == 0,
        "{failed_count} account(s) failed. It is safe to run this again"
    );
    Ok(())
}
