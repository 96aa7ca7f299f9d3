//! The `--listen` endpoints, and the warnings at startup.

use test_support::{
    Config, Engine, SqlSession, SyncFixture, TOTAL_USED_QUERY, assert_contains, http_get,
    open_accounts, wait_until,
};

#[track_caller]
fn wait_for_health(port: u16, status: u16, text: &str) {
    wait_until(&format!("/healthz returns {status} with {text:?}"), || {
        let reply = http_get(port, "/healthz");
        reply.0 == status && reply.1.contains(text)
    });
}

fn read_metric(port: u16, name: &str) -> f64 {
    let metrics = http_get(port, "/metrics").1;
    let name = format!("quota_sync_{name}");
    let line = metrics.lines().find(|line| line.starts_with(&name));
    line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn health_reflects_blocked_accounts_and_server_outages() {
    let mut fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..3);
    fixture.charge_users(0..3, 0..2);
    let (_sync, port) = fixture.start_sync_with_metrics();
    wait_for_health(port, 200, "ok");
    assert_eq!(read_metric(port, "entries_stored_total"), 6.0);
    assert_eq!(read_metric(port, "entries_repeated_total"), 0.0);
    assert_eq!(read_metric(port, "healthy"), 1.0);
    let now = fixture.redis.client().get_time_ms() as f64 / 1000.0;
    assert!((read_metric(port, "last_good_round") - now).abs() < 60.0);
    assert_eq!(http_get(port, "/").0, 404);

    open_accounts(&mut fixture.redis.client(), 3..4);
    fixture.charge_users(3..4, 0..1);
    wait_for_health(port, 503, "1 account(s) are blocked");
    assert_eq!(read_metric(port, "accounts_held_back"), 1.0);
    wait_until("oldest_entry_age exceeds 0.5 s", || {
        read_metric(port, "oldest_entry_age") > 0.5
    });
    fixture.add_rows(3..4);
    wait_for_health(port, 200, "ok");
    wait_until("oldest_entry_age is 0", || {
        read_metric(port, "oldest_entry_age") == 0.0
    });

    // A missing row counts even if no entry waits for it.
    fixture
        .sql
        .query("UPDATE quota SET type = 2 WHERE user_id = 2");
    let mut redis = fixture.redis.client();
    redis.call("QUOTA.LOAD quota:remain:2:1 1 0");
    wait_for_health(port, 503, "1 account(s)");
    fixture
        .sql
        .query("UPDATE quota SET type = 1 WHERE user_id = 2");
    wait_until("/healthz returns 200", || {
        redis.call("QUOTA.LOAD quota:remain:2:1 1 0");
        http_get(port, "/healthz").0 == 200
    });

    let mut session = SqlSession::open(&fixture);
    session.execute("BEGIN IMMEDIATE");
    fixture.charge_users(0..1, 2..3);
    wait_for_health(port, 503, "iterations are failing");
    session.execute("COMMIT");
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "8");
    wait_for_health(port, 200, "ok");

    fixture.redis.kill();
    wait_for_health(port, 503, "iterations are failing");
    assert_eq!(read_metric(port, "healthy"), 0.0);
}

#[test]
fn invalid_listen_address_fails_at_startup() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    for address in [&format!("127.0.0.1:{}", fixture.redis.port), "9100"] {
        let log = fixture
            .start_sync(&["--listen", address])
            .expect_exit_code(1);
        assert_contains(&log, "cannot listen at");
    }
}

#[test]
fn non_durable_redis_settings_log_warnings() {
    let unsafe_config = Config::new("maxmemory-policy allkeys-lru\nappendonly no");
    let log = SyncFixture::with_redis(Engine::Sqlite, unsafe_config).run_drain(0);
    assert_contains(&log, "has maxmemory-policy allkeys-lru");
    assert_contains(&log, "has no AOF");
}

#[test]
fn durable_redis_settings_log_no_warning() {
    let log = SyncFixture::with_redis(Engine::Sqlite, Config::new("appendonly yes")).run_drain(0);
    assert!(!log.contains("WARN"), "{log}");
}
