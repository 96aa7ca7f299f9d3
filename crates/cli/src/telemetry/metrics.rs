//! Exports [`Health`] as Prometheus metrics.

use std::time::UNIX_EPOCH;

use prometheus::{Gauge, GaugeVec, IntCounter, Opts, Registry, Result, TextEncoder};

use super::health::{Health, PrimaryStatus};

/// Builds a new registry for each scrape, so a primary that has left has no stale series.
pub fn encode_metrics(health: &Health) -> Result<String> {
    let registry = Registry::new_custom(Some("quota_sync".into()), None)?;

    let healthy = Gauge::new("healthy", "1 if /healthz reports no problem.")?;
    healthy.set(health.list_problems().is_empty().into());
    registry.register(Box::new(healthy))?;

    let add_counter = |name: &str, help: &str, count: usize| {
        let counter = IntCounter::new(name, help)?;
        counter.inc_by(count as u64);
        registry.register(Box::new(counter))
    };
    add_counter(
        "entries_stored_total",
        "Entries that were new to SQL.",
        health.inserted_count,
    )?;
    add_counter(
        "entries_repeated_total",
        "Entries that SQL already had.",
        health.duplicate_count,
    )?;
    add_counter(
        "entries_pruned_total",
        "Rows that --retain has deleted.",
        health.pruned_count,
    )?;
    add_counter(
        "accounts_recovered_total",
        "Lost accounts that were recreated.",
        health.recovered_count,
    )?;
    add_counter(
        "corrections_total",
        "Corrections of an account from SQL.",
        health.correction_count,
    )?;
    add_counter(
        "drift_corrections_total",
        "Corrections after a fault, as opposed to an edit in SQL.",
        health.drift_count,
    )?;

    let add_primary_gauge =
        |name: &str, help: &str, get_value: fn(&PrimaryStatus) -> Option<f64>| {
            let gauges = GaugeVec::new(Opts::new(name, help), &["primary"])?;
            for (address, status) in &health.primaries {
                if let Some(value) = get_value(status) {
                    gauges.get_metric_with_label_values(&[address])?.set(value);
                }
            }
            registry.register(Box::new(gauges))
        };
    add_primary_gauge(
        "last_good_round_timestamp_seconds",
        "When an iteration last succeeded, or 0.",
        |status| {
            let ended_at = status.last_success.map_or(UNIX_EPOCH, |(_, time)| time);
            Some(ended_at.duration_since(UNIX_EPOCH).ok()?.as_secs_f64())
        },
    )?;
    add_primary_gauge(
        "oldest_entry_age_seconds",
        "The age of the oldest pending entry that was read.",
        |status| Some(status.compute_oldest_entry_age().as_secs_f64()),
    )?;
    add_primary_gauge(
        "entries_waiting",
        "Pending entries in the server's journals.",
        |status| status.pending_count.map(|count| count as f64),
    )?;
    add_primary_gauge(
        "accounts_held_back",
        "Blocked accounts, whose entries cannot be stored.",
        |status| Some(status.blocked_count as f64),
    )?;

    TextEncoder::new().encode_to_string(&registry.gather())
}
