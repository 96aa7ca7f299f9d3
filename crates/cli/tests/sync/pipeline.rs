//! Behavior of a running sync that is independent of the database engine.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use test_support::{
    APPLY_CONFIG, Client, Config, Engine, FaultProxy, Program, ProxyAction, SyncFixture,
    TOTAL_USED_QUERY, assert_contains, charge_accounts, format_redis_url, open_accounts,
    read_manual_line, read_sample_config, wait_until,
};

#[test]
fn tolerates_key_changes_before_read() {
    assert_usage_after_key_changes("quota:remain:0:1", "0\n10\n0\n1");
}

#[test]
fn tolerates_key_changes_before_acknowledgement() {
    assert_usage_after_key_changes("QUOTA.MEND", "1\n11\n1\n1");
}

fn assert_usage_after_key_changes(marker: &'static str, expected: &str) {
    let fixture = SyncFixture::with_redis(Engine::Sqlite, Config::new("appendonly yes"));
    fixture.add_users(0..4);
    fixture.charge_users(0..4, 0..1);
    let port = fixture.redis.port;
    let proxy = FaultProxy::with_trigger(port, marker, move || {
        Client::connect(port).unwrap().assert_replies(
            "DEL quota:remain:0:1 quota:remain:1:1 -> 2
                 QUOTA.OPEN quota:remain:1:1 JOURNAL -> 0 0
                 QUOTA.GRANT quota:remain:1:1 quota 0 -> 0 0
                 QUOTA.SETTLE quota:remain:1:1 10 reopened -> 0 -10
                 SET quota:remain:2:1 text -> OK",
        );
        ProxyAction::Forward
    });
    let log = fixture
        .start_sync_with_urls(
            &format_redis_url(proxy.port),
            &fixture.sql.url(),
            &["--drain"],
        )
        .expect_exit_code(0);
    // The correction counts as drift, and so is a warning, only during the first sweep.
    let is_problem = |line: &str| line.contains("WARN") && !line.contains("corrected account");
    assert!(
        proxy.has_triggered() && !log.lines().any(is_problem),
        "{log}"
    );
    assert_eq!(log.matches("corrected account").count(), 1, "{log}");
    assert_contains(&log, "corrected account 'quota:remain:1:1'");
    assert_eq!(
        fixture.sql.query("SELECT used FROM quota ORDER BY user_id"),
        expected
    );
}

#[test]
fn blocked_accounts_beyond_batch_size_do_not_starve_others() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    open_accounts(&mut fixture.redis.client(), 10..2510);
    fixture.charge_users(10..2510, 0..1);
    fixture.add_users(0..10);
    let mut sync = fixture.start_sync(&[]);
    for id in 0..3 {
        fixture.charge_users(0..10, id..id + 1);
        fixture
            .sql
            .wait_for_rows(TOTAL_USED_QUERY, &(10 * (id + 1)).to_string());
    }
    assert!(sync.terminate().success());
    assert_contains(&sync.log(), "more lines about accounts were suppressed");
    assert!(sync.log().lines().count() < 100);
    fixture.assert_usage_totals(10, 3);
    assert_eq!(fixture.get_pending_entry_count(), 5000);
}

#[test]
fn busy_account_uses_spare_batch_capacity() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..500);
    fixture.charge_users(0..500, 0..1);
    fixture.charge_users(0..1, 1..3000);
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query(TOTAL_USED_QUERY), "3499");
    assert!(
        fixture
            .redis
            .client()
            .get_info_field("cmdstat_quota.mend")
            .starts_with("calls=500,")
    );
}

#[test]
fn drain_includes_renamed_accounts_and_ignores_other_databases() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_rows(0..1);
    let mut redis = fixture.redis.client();
    redis.assert_replies(
        "DEBUG POPULATE 300000 -> OK
         SELECT 1 -> OK
         QUOTA.OPEN other JOURNAL -> 0 0
         QUOTA.SETTLE other 1 a -> 0 -1
         SELECT 0 -> OK
         QUOTA.OPEN old JOURNAL -> 0 0
         QUOTA.GRANT old quota 0 -> 0 0
         QUOTA.SETTLE old 1 a -> 0 -1
         RENAME old quota:remain:0:1 -> OK",
    );
    fixture.run_drain(0);
    fixture.assert_usage_totals(1, 1);
    assert_eq!(fixture.get_pending_entry_count(), 1);
}

#[test]
fn statement_matching_multiple_rows_logs_warning() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..2);
    fixture.charge_users(0..1, 0..1);
    fixture.write_config(&APPLY_CONFIG.replace("AND type", "OR type"));
    assert_contains(
        &fixture.run_drain(0),
        "[[apply]] 1 matched 2 rows for [1, 0, 1]",
    );
}

#[test]
fn recovers_from_redis_outage() {
    let mut fixture = SyncFixture::with_redis(
        Engine::Sqlite,
        Config::new("appendonly yes\nappendfsync always"),
    );
    fixture.add_users(0..5);
    let mut sync = fixture.start_sync(&[]);
    sync.wait_for_log("syncing");
    fixture.charge_users(0..5, 0..100);
    fixture.redis.kill();
    sync.wait_for_log("still retrying after 1 s");
    fixture.redis.restart();
    fixture.charge_users(0..5, 100..200);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "1000");
    sync.wait_for_log("has recovered");
    assert!(sync.terminate().success());
    fixture.assert_usage_totals(5, 200);
}

#[test]
fn blocked_commit_acknowledges_nothing_and_allows_sigterm() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..5);
    fixture.run_drain(0);
    fixture.charge_users(0..5, 0..10);
    // An open read transaction blocks commits in SQLite.
    let mut reader = fixture
        .sql
        .client()
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let mut input = reader.stdin.take().unwrap();
    writeln!(
        input,
        "BEGIN; {TOTAL_USED_QUERY};\n.once {}\nSELECT 1;",
        fixture.path("reading")
    )
    .unwrap();
    wait_until("the read transaction is open", || {
        fs::exists(fixture.path("reading")).unwrap()
    });

    let mut drain = fixture.start_sync(&["--drain"]);
    drain.wait_for_log("database is locked; retrying");
    drain.wait_for_log("stored 0 entries so far, now 0 a second; 50 pending");
    assert_eq!(drain.terminate().code(), Some(1));
    assert_contains(&drain.log(), "stopped before the journals were drained");
    assert_eq!(fixture.get_pending_entry_count(), 50);

    drop(input);
    reader.wait().unwrap();
    fixture.run_drain(0);
    fixture.assert_usage_totals(5, 10);
}

#[test]
fn sigterm_finishes_current_batch() {
    assert_graceful_shutdown("TERM");
}

#[test]
fn sigint_finishes_current_batch() {
    assert_graceful_shutdown("INT");
}

fn assert_graceful_shutdown(signal: &str) {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..10);
    fixture.charge_users(0..10, 0..10);
    let mut sync = fixture.start_sync(&[]);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "100");
    sync.signal(signal);
    assert_contains(&sync.expect_exit_code(0), "stored 100 entries");
    assert_eq!(fixture.get_pending_entry_count(), 0);
}

#[test]
fn documented_acl_rule_suffices_in_any_redis_database() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..3);
    fixture.charge_users(0..3, 0..2);
    let mut admin = fixture.redis.client();
    admin.assert_replies(&format!(
        "SWAPDB 0 3 -> OK
         ACL SETUSER {} -> OK
         ACL SETUSER default off -> OK",
        read_manual_line("ACL SETUSER ")
    ));
    let url = format!(
        "redis://quota-sync:PASSWORD@127.0.0.1:{}/3",
        fixture.redis.port
    );
    let drain = |status| {
        fixture
            .start_sync_with_urls(&url, &fixture.sql.url(), &["--drain"])
            .expect_exit_code(status)
    };
    assert!(!drain(0).contains("PASSWORD"));
    fixture.assert_usage_totals(3, 2);
    assert_eq!(admin.call("ACL LOG"), "");

    // An account that the ACL user can read but not acknowledge is reported, and is billed once.
    admin.assert_replies(
        "SELECT 3 -> OK
         ACL SETUSER quota-sync resetkeys %R~* ~quota:remain:[01]:1 -> OK",
    );
    charge_accounts(&mut admin, 0..3, 2..3);
    assert_contains(&drain(1), "account 'quota:remain:2:1' is blocked: Redis: ");
    fixture.assert_usage_totals(3, 3);
}

#[test]
fn rejects_apply_that_duplicates_table_mapping() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..1);
    fixture.charge_users(0..1, 0..10);
    fixture
        .sql
        .query("ALTER TABLE quota ADD touched int; CREATE TABLE other AS SELECT * FROM quota");
    for statement in ["UPDATE quota SET used", "update main.`Quota` set `used`"] {
        fixture.write_config(
            &(read_sample_config() + &APPLY_CONFIG.replace("UPDATE quota SET used", statement)),
        );
        assert_contains(
            &fixture.run_drain(1),
            "both [[table]] quota and [[apply]] 1 would bill it",
        );
    }
    let other_column = APPLY_CONFIG.replace("SET used", "SET touched");
    let other_table = APPLY_CONFIG.replace("UPDATE quota", "UPDATE other");
    fixture.write_config(&(read_sample_config() + &other_column + &other_table));
    fixture.run_drain(0);
    fixture.assert_usage_totals(1, 10);
}

#[test]
fn new_database_rejects_accounts_synced_to_another() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..2);
    fixture.run_drain(0);
    fixture.charge_users(0..2, 0..3);
    let redis = format_redis_url(fixture.redis.port);
    let mistyped_url = format!("sqlite:{}", fixture.path("typo"));
    Program::start(["audit", "--redis", &redis, "--sql", &mistyped_url]).expect_exit_code(1);
    assert!(!fs::exists(fixture.path("typo")).unwrap());
    for extra_args in [&[][..], &["--drain"]] {
        let log = Program::start_sync(&redis, &mistyped_url, extra_args).expect_exit_code(1);
        assert_contains(&log, "has been synced to another database");
    }
    fixture.run_drain(0);
    fixture.assert_usage_totals(2, 3);

    let new_database_sync =
        Program::start_sync(&redis, &mistyped_url, &["--new-database", "--drain"]);
    assert_contains(&new_database_sync.expect_exit_code(1), "--trust-redis");
}

#[test]
fn retry_warnings_do_not_suppress_blocked_account_warning() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..30);
    fixture.charge_users(0..30, 0..5);
    let sync = fixture.start_sync(&[]);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "150");
    let mut redis = fixture.redis.client();
    redis.assert_replies("FLUSHALL -> OK");
    open_accounts(&mut redis, 0..31);
    // The retries must reach the sync in one batch, with a later timestamp than the originals.
    let now = redis.get_time_ms();
    redis.wait_until_time(now + 1);
    redis.call("MULTI");
    for (user, id) in (0..30).flat_map(|user| (0..5).map(move |id| (user, id))) {
        redis.call(&format!("QUOTA.CHARGE quota:remain:{user}:1 1 r{id}"));
    }
    redis.call("EXEC");
    sync.wait_for_log("the request 'r0' again, and 4 more");
    fixture.charge_users(30..31, 0..1);
    sync.wait_for_log("account 'quota:remain:30:1' is blocked");
}
