//! Measures `show` on an account that has a tenth of a large `quota_entries`, and the index's
//! online build. `make bench-show` runs it.

use std::time::{Duration, Instant};
use std::{env, thread};

use test_support::{Engine, SyncFixture, account_key, assert_contains};

const MAX_SHOW_TIME: Duration = Duration::from_secs(1);
const RUN_COUNT: usize = 5;

fn main() {
    let filter = env::var("ONLY").unwrap_or_default();
    let entry_count = env::var("ENTRIES").map_or(10_000_000, |count| count.parse().unwrap());
    println!(
        "| Database | Entries | Index build | Max lag meanwhile | `show` | `show --before` |\n|---|---|---|---|---|---|"
    );
    for (name, engine) in [
        ("PostgreSQL", Engine::Postgres),
        ("MySQL", Engine::Mysql),
        ("SQLite", Engine::Sqlite),
    ] {
        if !name.contains(&filter) {
            continue;
        }
        let fixture = SyncFixture::start(engine);
        fixture.add_users(0..2);
        fixture.run_drain(0);
        fixture.replace_index_with_entries(&account_key(0), entry_count);
        let (build_time, max_lag) = measure_index_build(&fixture);
        let times =
            ["", " --before 2026-01-01T00:00:10"].map(|options| measure_show(&fixture, options));
        println!(
            "| {name} | {entry_count} | {:.1} s | {} ms | {} ms | {} ms |",
            build_time.as_secs_f64(),
            max_lag.as_millis(),
            times[0].as_millis(),
            times[1].as_millis()
        );
        assert!(
            times.iter().all(|time| *time < MAX_SHOW_TIME),
            "show exceeds its limit"
        );
    }
}

/// Returns the build's duration, and the longest time that a charge took to reach SQL meanwhile.
fn measure_index_build(fixture: &SyncFixture) -> (Duration, Duration) {
    let start = Instant::now();
    if fixture.sql.engine == Engine::Sqlite {
        fixture
            .sql
            .query("CREATE INDEX quota_entries_by_time ON quota_entries (account, at)");
        return (start.elapsed(), start.elapsed());
    }
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("syncing");
    let (mut charge_count, mut max_lag) = (0, Duration::ZERO);
    while sync.log().contains("in the background") && !sync.log().contains("built the index") {
        assert!(!sync.log().contains("is missing"));
        fixture.charge_users(1..2, charge_count..charge_count + 1);
        charge_count += 1;
        let charged_at = Instant::now();
        fixture
            .sql
            .wait_for_rows("SELECT sum(used) FROM quota", &charge_count.to_string());
        max_lag = max_lag.max(charged_at.elapsed());
        thread::sleep(Duration::from_millis(200));
    }
    (start.elapsed(), max_lag)
}

/// Returns the slowest run, from the program's start to its exit.
fn measure_show(fixture: &SyncFixture, options: &str) -> Duration {
    let measure = |_| {
        let start = Instant::now();
        let output = fixture.run_subcommand(&format!("show {}{options}", account_key(0)), 0);
        assert_contains(&output, "For older events");
        start.elapsed()
    };
    (0..RUN_COUNT).map(measure).max().unwrap_or_default()
}
