//! Measures what each setting of a `[[table]]` costs, and the speed of a `[[counter]]`.
//! `make bench-sync` runs it. `PERCENT=5` shrinks the workloads, and skips the assertions.

use std::time::{Duration, Instant};
use std::{env, thread};

use test_support::{
    Engine, OTHER_TABLE_CONFIG, SyncFixture, assert_accepted, parse_command, select_by_engine,
};

const ACCOUNT_COUNT: u32 = 10_000;
const ENTRIES_PER_ACCOUNT: u32 = 10;
const ROUND_COUNT: u32 = 3;
const COUNTER_COUNT: u32 = 1_000_000;
const MIN_RELATIVE_RATE: f64 = 0.9;
const MAX_COUNTER_SECONDS: f64 = 60.0;
const MAX_COUNTER_MEGABYTES: u64 = 100;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The first is the baseline.
const SETTINGS: [(&str, &str); 6] = [
    ("No setting", ""),
    ("`scale`", "total = 'budget'\nused = 'spend'\nscale = 8"),
    ("`where`", "where = 'deleted_at IS NULL'"),
    ("`unlimited`", "unlimited = 'total IS NULL'"),
    ("`reset_at`", "reset_at = 'reset_at'"),
    ("`updated_at`", "updated_at = 'updated_at'"),
];

fn main() {
    let filter = env::var("ONLY").unwrap_or_default().replace("tables", "");
    if !"PostgreSQL MySQL".contains(&filter) {
        return;
    }
    let percent = env::var("PERCENT").map_or(100, |text| text.parse().unwrap());
    let names = SETTINGS.map(|(name, _)| name).join(" | ");
    println!("| Database | {names} | New counters | Raised counters | Memory |");
    println!("{}|", "|---".repeat(SETTINGS.len() + 4));
    let mut meets_limits = true;
    for (name, engine) in [("PostgreSQL", Engine::Postgres), ("MySQL", Engine::Mysql)] {
        if !name.contains(&filter) {
            continue;
        }
        let fixture = SyncFixture::start(engine);
        let mut rates = [0.0_f64; SETTINGS.len()];
        for _ in 0..ROUND_COUNT {
            for (rate, (_, settings)) in rates.iter_mut().zip(SETTINGS) {
                *rate = rate.max(measure_rate(
                    &fixture,
                    settings,
                    ACCOUNT_COUNT / 100 * percent,
                ));
            }
        }
        create_counter_table(&fixture);
        let [
            (insert_seconds, insert_megabytes),
            (update_seconds, update_megabytes),
        ] = [1, 2].map(|value| measure_counters(&fixture, COUNTER_COUNT / 100 * percent, value));
        let megabytes = insert_megabytes.max(update_megabytes);
        let cells = rates.map(|rate| format!("{rate:.0}/s")).join(" | ");
        println!(
            "| {name} | {cells} | {insert_seconds:.1} s | {update_seconds:.1} s | {megabytes} MB |"
        );
        meets_limits &= rates
            .iter()
            .all(|rate| rate / rates[0] >= MIN_RELATIVE_RATE)
            && insert_seconds.max(update_seconds) < MAX_COUNTER_SECONDS
            && megabytes < MAX_COUNTER_MEGABYTES;
    }
    assert!(
        meets_limits || percent < 100,
        "a setting is below MIN_RELATIVE_RATE, or the counters exceed their time or memory limit"
    );
}

/// Returns the entries per second at which the sync stores a backlog, of which a tenth is refunds.
fn measure_rate(fixture: &SyncFixture, settings: &str, account_count: u32) -> f64 {
    fixture.reset();
    fixture.add_rows(0..account_count);
    let time = select_by_engine(fixture, "timestamptz", "datetime(3)");
    fixture.sql.query(&format!(
        "CREATE TABLE other (id bigint PRIMARY KEY, total bigint, used bigint, budget decimal(20,8),
                             spend decimal(20,8), deleted_at {time}, reset_at {time}, updated_at {time});
         INSERT INTO other SELECT user_id, 1000, 0, 0.00001, 0, NULL, '2020-01-01', NULL FROM quota"
    ));
    fixture.write_config(&format!("{OTHER_TABLE_CONFIG}{settings}"));
    let mut redis = fixture.redis.client();
    let load = |user| format!("QUOTA.LOAD other:{user} 1000 0");
    assert_accepted(&mut redis, (0..account_count).map(load));
    fixture.run_drain(0);
    for number in 1..=ENTRIES_PER_ACCOUNT {
        let line = |user| match number {
            ENTRIES_PER_ACCOUNT => format!("QUOTA.REFUND other:{user} 1 r1"),
            _ => format!("QUOTA.CHARGE other:{user} 1 r{number}"),
        };
        assert_accepted(&mut redis, (0..account_count).map(line));
    }

    let start = Instant::now();
    let _sync = fixture.start_sync(&[]);
    while redis.get_info_integer("quota_entries_waiting") > 0 {
        thread::sleep(POLL_INTERVAL);
    }
    let seconds = start.elapsed().as_secs_f64();
    let expected = ENTRIES_PER_ACCOUNT - 2;
    let count_rows =
        format!("SELECT count(*) FROM other WHERE used + spend * 100000000 = {expected}");
    assert_eq!(fixture.sql.query(&count_rows), account_count.to_string());
    f64::from(account_count * ENTRIES_PER_ACCOUNT) / seconds
}

fn create_counter_table(fixture: &SyncFixture) {
    fixture.reset();
    fixture.sql.query(
        "CREATE TABLE other (user_id bigint, kind varchar(16), stat_date int, count bigint,
                             PRIMARY KEY (user_id, kind, stat_date))",
    );
    fixture.write_config(
        "[[counter]]\nname = 'other'\nkey = 'daily:<kind>:<user_id>:<stat_date>'\ncolumn = 'count'",
    );
}

/// Sets every counter to `value`, and returns the seconds and the peak megabytes of a drain.
fn measure_counters(fixture: &SyncFixture, counter_count: u32, value: u32) -> (f64, u64) {
    let set = |user: &u32| parse_command(&format!("SET daily:chat:{user}:20270102 {value}"));
    for users in Vec::from_iter(0..counter_count).chunks(10_000) {
        fixture.redis.client().pipeline(users.iter().map(set));
    }
    let start = Instant::now();
    let mut sync = fixture.start_sync(&["--drain"]);
    let mut megabytes = 0;
    while sync.is_running() {
        megabytes = sync.read_peak_megabytes().unwrap_or(megabytes);
        thread::sleep(POLL_INTERVAL);
    }
    let seconds = start.elapsed().as_secs_f64();
    sync.expect_exit_code(0);
    let total = fixture.sql.query("SELECT sum(count) FROM other");
    assert_eq!(total, (counter_count * value).to_string());
    (seconds, megabytes)
}
