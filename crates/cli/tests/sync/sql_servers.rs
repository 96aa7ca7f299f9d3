//! Crashes, network faults and settings of a database server.

use std::fs;
use std::time::Duration;

use test_support::{
    APPLY_CONFIG, Database, Engine, FaultProxy, ProxyAction, SyncFixture, TOTAL_USED_QUERY,
    assert_contains, format_redis_url, read_manual_line, select_by_engine, wait_until,
};

database_tests!(
    recovers_from_database_crash,
    lost_commit_request_is_billed_once,
    lost_commit_reply_is_billed_once,
    stalled_transaction_releases_writer_lock,
    batches_many_accounts_per_round_trip,
    apply_statements_use_server_time_zone,
    overrides_unsafe_session_settings,
    documented_clock_query_returns_microseconds,
);

/// Starts a proxy that calls `callback` at the first COMMIT. Returns it with its database URL.
fn intercept_commit(
    fixture: &SyncFixture,
    callback: impl Fn() -> ProxyAction + Send + Sync + 'static,
) -> (FaultProxy, String) {
    let proxy = FaultProxy::with_trigger(
        fixture.sql.port,
        select_by_engine(fixture, "COMMIT\0", "\x03COMMIT"),
        callback,
    );
    let url = fixture.sql.url_with_port(proxy.port);
    (
        proxy,
        url + select_by_engine(fixture, "?sslmode=disable", "?ssl-mode=disabled"),
    )
}

fn recovers_from_database_crash(fixture: &mut SyncFixture) {
    fixture.add_users(0..20);
    let mut sync = fixture.start_sync(&[]);
    fixture.charge_users(0..20, 0..10);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "200");
    fixture.charge_users(0..20, 10..500);
    fixture.sql.kill();
    fixture.charge_users(0..20, 500..510);
    sync.wait_for_log("still retrying after");
    fixture.sql.restart();
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "10200");
    assert!(sync.terminate().success());
    assert!(!sync.log().contains(Database::PASSWORD));
    fixture.assert_usage_totals(20, 510);
}

fn lost_commit_request_is_billed_once(fixture: &mut SyncFixture) {
    assert_billed_once(
        fixture,
        ProxyAction::DropRequest,
        "stored 50 entries, and found 0",
    );
}

fn lost_commit_reply_is_billed_once(fixture: &mut SyncFixture) {
    assert_billed_once(
        fixture,
        ProxyAction::DropReply,
        "stored 0 entries, and found 50",
    );
}

fn assert_billed_once(fixture: &SyncFixture, action: ProxyAction, expected_summary: &str) {
    fixture.add_users(0..5);
    fixture.run_drain(0);
    fixture.charge_users(0..5, 0..10);
    let (proxy, sql_url) = intercept_commit(fixture, move || action);
    let log = fixture.start_drain_to(&sql_url).expect_exit_code(0);
    assert!(proxy.has_triggered());
    assert_contains(&log, expected_summary);
    fixture.assert_usage_totals(5, 10);
}

fn stalled_transaction_releases_writer_lock(fixture: &mut SyncFixture) {
    fixture.add_users(0..5);
    fixture.run_drain(0);
    fixture.charge_users(0..5, 0..10);
    let (proxy, sql) = intercept_commit(fixture, || {
        loop {
            std::thread::park()
        }
    });
    let mut stalled_sync =
        fixture.start_sync_with_urls(&format_redis_url(fixture.redis.port), &sql, &[]);
    wait_until("the first sync is about to commit", || {
        proxy.has_triggered()
    });
    assert!(stalled_sync.terminate().success());
    assert_contains(&stalled_sync.log(), "abandoned the batch in progress");
    // The proxy keeps its database connection open, which simulates an unreachable host.
    assert_contains(&fixture.run_drain(0), "stored 50 entries, and found 0");
    fixture.assert_usage_totals(5, 10);
}

fn batches_many_accounts_per_round_trip(fixture: &mut SyncFixture) {
    fixture.add_users(0..6000);
    fixture.run_drain(0);
    let count_drain_round_trips = || {
        let proxy = FaultProxy::with_delay(fixture.sql.port, Duration::from_millis(1));
        let sql = fixture.sql.url_with_port(proxy.port);
        fixture.start_drain_to(&sql).expect_exit_code(0);
        proxy.round_trip_count()
    };
    let startup_round_trips = count_drain_round_trips();
    fixture.charge_users(0..6000, 0..1);
    let round_trips = count_drain_round_trips() - startup_round_trips;
    fixture.assert_usage_totals(6000, 1);
    assert!(round_trips <= 6000 / 20, "{round_trips}");
}

fn apply_statements_use_server_time_zone(fixture: &mut SyncFixture) {
    let set_zone = |postgres: &str, mysql: &str| {
        let postgres = format!("ALTER SYSTEM SET timezone = {postgres}; SELECT pg_reload_conf()");
        let mysql = format!("SET GLOBAL time_zone = {mysql}");
        fixture
            .sql
            .query(&select_by_engine(fixture, postgres, mysql))
    };
    set_zone("'Asia/Tokyo'", "'+09:00'");
    let zone = select_by_engine(fixture, "current_setting('timezone')", "@@time_zone");
    fixture.sql.wait_for_rows(
        &format!("SELECT {zone}"),
        select_by_engine(fixture, "Asia/Tokyo", "+09:00"),
    );
    fixture.write_config(&APPLY_CONFIG.replace("SET", &format!("SET zone = {zone},")));
    fixture.add_users(0..1);
    fixture.sql.query("ALTER TABLE quota ADD zone text");
    let before = fixture.redis.client().get_time_ms();
    fixture.charge_users(0..1, 0..1);
    fixture.run_drain(0);
    set_zone("DEFAULT", "DEFAULT");

    let actual_zone = fixture.sql.query("SELECT zone FROM quota");
    assert_eq!(
        actual_zone,
        select_by_engine(fixture, "Asia/Tokyo", "+09:00")
    );
    let seconds = select_by_engine(
        fixture,
        "extract(epoch FROM at)::bigint",
        "timestampdiff(SECOND, '1970-01-01', at)",
    );
    let entry_time = fixture
        .sql
        .query(&format!("SELECT {seconds} FROM quota_entries"));
    assert!((entry_time.parse::<i64>().unwrap() - before / 1000).abs() < 600);
}

fn overrides_unsafe_session_settings(fixture: &mut SyncFixture) {
    fixture.add_users(0..1);
    fixture.charge_users(0..1, 0..200);
    if fixture.sql.engine == Engine::Postgres {
        fixture
            .sql
            .query("ALTER DATABASE quota SET synchronous_commit = off");
        let only_if_durable = "WHERE current_setting('synchronous_commit') = 'on' AND";
        fixture.write_config(&APPLY_CONFIG.replace("WHERE", only_if_durable));
        fixture.run_drain(0);
        fixture.assert_usage_totals(1, 200);
        fixture
            .sql
            .query("ALTER DATABASE quota RESET synchronous_commit");
    } else {
        fixture.sql.query("ALTER TABLE quota MODIFY used tinyint");
        fixture
            .sql
            .query("SET GLOBAL sql_mode = '', GLOBAL innodb_flush_log_at_trx_commit = 2");
        let log = fixture.run_drain(1);
        assert_contains(&log, "Out of range value for column 'used'");
        assert_contains(&log, "a crash of the database can lose entries");
        fixture
            .sql
            .query("SET GLOBAL sql_mode = DEFAULT, GLOBAL innodb_flush_log_at_trx_commit = 1");

        // The sync must also be able to create its tables with these settings.
        fixture.reset();
        fixture.add_users(0..1);
        fixture.charge_users(0..1, 0..200);
        let set_globals = |autocommit, other_value| {
            fixture.sql.query(&format!(
                "SET GLOBAL autocommit = {autocommit}, GLOBAL completion_type = {other_value},
                     GLOBAL sql_safe_updates = {other_value}"
            ))
        };
        set_globals(0, 1);
        fixture.run_drain(0);
        set_globals(1, 0);
        fixture.assert_usage_totals(1, 200);
    }
}

fn documented_clock_query_returns_microseconds(fixture: &mut SyncFixture) {
    let query = read_manual_line(select_by_engine(fixture, "| PostgreSQL | `", "| MySQL | `"));
    let before = fixture.redis.client().get_time_ms();
    let micros: i64 = fixture
        .sql
        .query(query.trim_end_matches("` |"))
        .parse()
        .unwrap();
    assert!((before..=fixture.redis.client().get_time_ms()).contains(&(micros / 1000)));
}

#[test]
fn postgresql_statement_errors_include_hints() {
    SyncFixture::run_with_shared_database(Engine::Postgres, |fixture| {
        fs::write(fixture.config_path(), APPLY_CONFIG).unwrap();
        assert_contains(&fixture.run_drain(1), "placeholders as $1");
        fixture.write_config(&APPLY_CONFIG.replace("user:int", "user"));
        assert_contains(&fixture.run_drain(1), "unless its name ends in :int");
    });
}
