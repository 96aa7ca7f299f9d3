//! Measures `audit` and recovery on many accounts, and prints the manual's table.
//! `make bench-audit` runs it.

use std::time::{Duration, Instant};
use std::{env, thread};

use redis::cmd;
use test_support::{Client, Engine, Program, SyncFixture, assert_accepted, format_redis_url};

const MAX_SECONDS: f64 = 120.0;
const MAX_MEGABYTES: u64 = 100;
const MAX_MERGE_MS: u128 = 1000;
const MAX_BLOCKING_MICROSECONDS: i64 = 5000;
const ACCOUNTS_PER_SCRIPT: u32 = 10_000;
const OPEN_ACCOUNTS_SCRIPT: &str = "for n = ARGV[1], ARGV[2] - 1 do
    local key = 'team:' .. n
    redis.call('QUOTA.OPEN', key, 'JOURNAL')
    redis.call('QUOTA.GRANT', key, 'wallet', 1000)
    redis.call('QUOTA.CHARGE', key, 7, 'first')
end";

fn main() {
    let filter = env::var("ONLY").unwrap_or_default();
    let account_count = env::var("ACCOUNTS").map_or(1_000_000, |count| count.parse().unwrap());
    let mut is_within_limits = true;
    println!(
        "| Database | Accounts | `audit` | Recovery | Merge after `DEL` | Merge after a flush | Recent account | New entry | Longest call |\n{}|",
        "|---".repeat(9)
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
        fixture.write_config("unmatched = 'store'");
        let mut redis = fixture.redis.client();
        for first in (0..account_count).step_by(ACCOUNTS_PER_SCRIPT as usize) {
            let end = account_count.min(first + ACCOUNTS_PER_SCRIPT);
            redis.send(cmd("EVAL").arg((OPEN_ACCOUNTS_SCRIPT, 0, first, end)));
        }
        measure_program(fixture.start_sync(&["--drain"]));
        let audit = measure_program(
            fixture.start_subcommand(&format_redis_url(fixture.redis.port), "audit"),
        );
        redis.assert_replies("FLUSHALL -> OK");
        let recovery = measure_program(fixture.start_sync(&["--drain"]));
        redis.assert_replies(&format!(
            "DBSIZE -> {account_count}\nQUOTA.REMAINGET team:9 -> 993"
        ));
        let cells = [audit, recovery].map(|(seconds, megabytes)| {
            is_within_limits &= seconds < MAX_SECONDS && megabytes < MAX_MEGABYTES;
            format!("{seconds:.1} s, {megabytes} MB")
        });

        let latencies_ms = measure_latencies(&fixture).map(|latency| latency.as_millis());
        let merge_ms = latencies_ms[0].max(latencies_ms[1]);
        let blocking_microseconds = measure_id_recovery(&fixture, account_count / 5);
        is_within_limits &=
            merge_ms < MAX_MERGE_MS && blocking_microseconds <= MAX_BLOCKING_MICROSECONDS;
        println!(
            "| {name} | {account_count} | {} | {} | {:.1} ms |",
            cells.join(" | "),
            latencies_ms.map(|ms| format!("{ms} ms")).join(" | "),
            blocking_microseconds as f64 / 1000.0
        );
    }
    assert!(is_within_limits, "a figure exceeds its limit");
}

/// Returns how long a reopened account takes to be right after a `DEL`, and after a flush. While the
/// other accounts are being recovered, it also times the return of the most recently active one,
/// which is the last by key, and the storing of a new charge.
fn measure_latencies(fixture: &SyncFixture) -> [Duration; 4] {
    fixture
        .sql
        .query("UPDATE quota_accounts SET active_ms = active_ms - 7200000");
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN user JOURNAL -> 0 0\nQUOTA.GRANT user wallet 5 -> 0 5");
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("syncing");
    let stored_count = "SELECT count(*) FROM quota_grants WHERE account = 'user'";
    fixture.sql.wait_for_rows(stored_count, "1");

    let start = reopen_account(&mut redis, "DEL team:9", "first");
    let after_deletion = poll_reply(&mut redis, start, "QUOTA.REMAINGET team:9", "1093");
    let start = reopen_account(&mut redis, "FLUSHALL ASYNC", "second");
    let after_flush = poll_reply(&mut redis, start, "QUOTA.REMAINGET team:9", "1193");
    let recent_account = poll_reply(&mut redis, start, "QUOTA.REMAINGET user", "5");
    redis.assert_replies("QUOTA.CHARGE user 1 new -> 0 4");
    let new_entry = poll_reply(&mut redis, Instant::now(), "QUOTA.ENTRIES user 1", "");
    [after_deletion, after_flush, recent_account, new_entry]
}

/// Sends `deletion`, and a payment to the reopened `team:9`. Returns the time of the reply.
fn reopen_account(redis: &mut Client, deletion: &str, payment_name: &str) -> Instant {
    let payment = format!("QUOTA.GRANT team:9 {payment_name} 100");
    let commands = [
        "MULTI",
        deletion,
        "QUOTA.OPEN team:9 JOURNAL",
        &payment,
        "EXEC",
    ];
    redis.pipeline(commands.map(test_support::parse_command));
    Instant::now()
}

/// Returns the time from `start` until `command` replies `expected`.
fn poll_reply(redis: &mut Client, start: Instant, command: &str, expected: &str) -> Duration {
    while redis.call(command) != expected {
        assert!(start.elapsed().as_secs_f64() < MAX_SECONDS, "{command}");
        thread::sleep(Duration::from_millis(5));
    }
    start.elapsed()
}

/// Returns the duration in microseconds of the longest call that restores one account's ids, or 0
/// if none took a millisecond.
fn measure_id_recovery(fixture: &SyncFixture, id_count: u32) -> i64 {
    fixture.reset();
    fixture.write_config("unmatched = 'store'");
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN hot JOURNAL -> 0 0");
    assert_accepted(
        &mut redis,
        (0..id_count).map(|id| format!("QUOTA.SETTLE hot 1 r{id}")),
    );
    measure_program(fixture.start_sync(&["--drain"]));
    redis.assert_replies("FLUSHALL -> OK\nCONFIG SET slowlog-log-slower-than 1000 slowlog-max-len 100000 -> OK\nSLOWLOG RESET -> OK");
    measure_program(fixture.start_sync(&["--drain"]));
    let calls: Vec<Vec<redis::Value>> = redis.query("SLOWLOG GET -1");
    redis.assert_replies(&format!("QUOTA.SETTLE hot 1 r0 -> 1 -{id_count}"));
    let get_duration = |call: &Vec<_>| redis::from_redis_value_ref::<i64>(&call[2]).unwrap();
    calls.iter().map(get_duration).max().unwrap_or(0)
}

/// Waits for `program` to succeed, and returns its run time in seconds and peak RSS in megabytes.
fn measure_program(mut program: Program) -> (f64, u64) {
    let start = Instant::now();
    let mut megabytes = 0;
    while program.is_running() {
        megabytes = program.read_peak_megabytes().unwrap_or(megabytes);
        thread::sleep(Duration::from_millis(20));
    }
    let seconds = start.elapsed().as_secs_f64();
    assert!(program.wait().success());
    (seconds, megabytes)
}
