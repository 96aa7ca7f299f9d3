//! `redis-quota sync`: the options and the startup of the [`pipeline`].

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::database_guard::ensure_same_database;
use super::target::Target;
use crate::pipeline::{self, Settings};
use crate::store::{SchemaMode, WriterPool, history_index};

const DEFAULT_WRITER_COUNT: u8 = 4;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Exit once no entry is pending: with status 0, or 1 if any could not be stored
    #[arg(long)]
    drain: bool,
    /// Serve /healthz and /metrics at this host:port
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// Delete the rows of quota_entries that are older than this
    #[arg(long, value_name = "DAYS", value_parser = parse_days)]
    retain: Option<Duration>,
    /// Reconcile every account at least this often
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    sweep: u32,
    /// How many SQL connections may write at once [default: 4, and always 1 for SQLite]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..=64))]
    writers: Option<u8>,
    /// Start on a new database, although the accounts have been synced to another
    #[arg(long)]
    new_database: bool,
}

fn parse_days(text: &str) -> Result<Duration> {
    let days: f64 = text.parse().ok().context("must be a number of days")?;
    ensure!(
        days > 0.0 && days <= 1e5,
        "must be above 0 and at most 100000"
    );
    Ok(Duration::from_hours(24).mul_f64(days))
}

pub fn run(options: Options) -> Result<()> {
    let settings = Settings {
        source: options.target.name.clone(),
        is_draining: options.drain,
        listen_address: options.listen.clone(),
        retention: options.retain,
        sweep_interval: Duration::from_secs(options.sweep.into()),
    };
    pipeline::run(settings, move || {
        let (topology, mut writer) = options.target.connect(SchemaMode::Migrate)?;
        if !options.new_database {
            ensure_same_database(&topology, &mut writer)?;
        }
        history_index::ensure_index(&mut writer);
        let writer_count = match writer.connection.address.allows_concurrent_writes() {
            true => options.writers.unwrap_or(DEFAULT_WRITER_COUNT),
            false => 1,
        };
        Ok((
            topology,
            WriterPool::with_max_writers(writer, writer_count.into()),
        ))
    })
}
