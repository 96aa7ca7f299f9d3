//! Tests of accounts against a simulated clock.

mod bulk;
mod calendar;
mod cases;
mod corruption;
mod formats;
mod golden;
mod invariants;
mod keyspace;
mod ledger;
mod model_comparison;
mod replication;
mod run;
mod script;
mod upgrade;
mod upgrade_from_0_3_0;

/// Returns the seeds for a property test. `QUOTA_SEEDS` sets their count, or a range `FIRST..END`.
fn seeds() -> std::ops::Range<u64> {
    let seeds = std::env::var("QUOTA_SEEDS").unwrap_or("36".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    first.parse().unwrap()..end.parse().unwrap()
}
