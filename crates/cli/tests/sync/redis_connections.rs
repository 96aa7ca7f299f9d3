//! Connections to Redis through Sentinel, IPv6 and TLS.

use test_support::{
    Cluster, Config, Engine, Sentinel, Server, SyncFixture, TOTAL_USED_QUERY, assert_contains,
    charge_accounts, find_free_port, format_redis_url, open_accounts,
};

use crate::cluster::{config_with_acl_user, format_acl_user_url};

#[test]
fn skips_sentinels_that_report_stale_primary() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..2);
    fixture.charge_users(0..2, 0..1);
    let mut stopped = Server::start();
    let demoted = Server::start();
    let sentinels = [&stopped, &demoted, &fixture.redis].map(Sentinel::start);
    stopped.kill();
    let replicaof = format!("REPLICAOF 127.0.0.1 {} -> OK", fixture.redis.port);
    demoted.client().assert_replies(&replicaof);

    let urls = sentinels
        .each_ref()
        .map(|item| format_redis_url(item.server.port))
        .join(",");
    let primary = format!("redis://{}", Sentinel::NAME);
    fixture
        .start_sync_with_urls(
            &primary,
            &fixture.sql.url(),
            &["--sentinel", &urls, "--drain"],
        )
        .expect_exit_code(0);
    fixture.assert_usage_totals(2, 1);
}

#[test]
fn follows_sentinel_failover() {
    let mut fixture = SyncFixture::with_redis(Engine::Sqlite, config_with_acl_user(""));
    let replica = fixture.redis.add_replica(config_with_acl_user(""));
    let sentinel = Sentinel::start(&fixture.redis);
    let sentinel_url = format_redis_url(sentinel.server.port);
    let run_failing_sync = |redis: &str, extra_args: &[&str]| {
        fixture
            .start_sync_with_urls(redis, &fixture.sql.url(), extra_args)
            .expect_exit_code(1)
    };
    assert_contains(
        &run_failing_sync(&sentinel_url, &[]),
        "is a Sentinel. Pass it to --sentinel",
    );
    assert_contains(
        &run_failing_sync("redis://typo", &["--sentinel", &sentinel_url]),
        "nothing named \"typo\"",
    );

    fixture.add_users(0..10);
    fixture.charge_users(0..10, 0..10);
    let sentinels = format!("{},{sentinel_url}", format_redis_url(find_free_port()));
    let primary = format_acl_user_url(Sentinel::NAME);
    let mut sync =
        fixture.start_sync_with_urls(&primary, &fixture.sql.url(), &["--sentinel", &sentinels]);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "100");

    sync.signal("STOP");
    fixture.charge_users(0..10, 10..20);
    replica.wait_for_offset_of(&fixture.redis);
    fixture.redis.kill();
    sync.signal("CONT");
    sync.wait_for_log(&format!("now syncing Redis at 127.0.0.1:{}", replica.port));
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "200");

    // With no Sentinel reachable, the sync keeps using the last known primary.
    drop(sentinel);
    sync.wait_for_log("still retrying after");
    charge_accounts(&mut replica.client(), 0..10, 20..30);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "300");
    fixture.assert_usage_totals(10, 30);
}

#[test]
fn connects_over_ipv6() {
    let fixture = SyncFixture::with_redis(Engine::Sqlite, Config::new("bind 127.0.0.1 ::1"));
    fixture.add_users(0..2);
    fixture.charge_users(0..2, 0..1);
    let redis = format!("redis://[::1]:{}", fixture.redis.port);
    fixture
        .start_sync_with_urls(&redis, &fixture.sql.url(), &["--drain"])
        .expect_exit_code(0);
    fixture.assert_usage_totals(2, 1);
}

#[test]
fn connects_to_standalone_server_with_mutual_tls() {
    assert_mutual_tls_works(false);
}

#[test]
fn connects_to_cluster_with_mutual_tls() {
    assert_mutual_tls_works(true);
}

fn assert_mutual_tls_works(is_cluster: bool) {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let [ca, cert, key] = fixture.create_certificates();
    let port = find_free_port();
    let mut config = Config::new(&format!(
        "tls-port {port}\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\ntls-key-file {key}"
    ));
    let redis = if is_cluster {
        config.lines += "\ntls-cluster yes";
        Cluster::start(&config, 1).nodes.remove(0)
    } else {
        config.start()
    };
    fixture.add_rows(0..3);
    open_accounts(&mut redis.client(), 0..3);
    charge_accounts(&mut redis.client(), 0..3, 0..1000);

    let url = format!("rediss://127.0.0.1:{port}");
    let sync =
        |extra_args: &[&str]| fixture.start_sync_with_urls(&url, &fixture.sql.url(), extra_args);
    let options = [
        "--redis-ca",
        &ca,
        "--redis-cert",
        &cert,
        "--redis-key",
        &key,
        "--drain",
    ];
    assert_contains(
        &sync(&options[2..]).expect_exit_code(1),
        "certificate verify failed",
    );
    sync(&options[..2]).expect_exit_code(1);
    let wrong_host = url.replace("127.0.0.1", "localhost");
    let rejected = fixture.start_sync_with_urls(&wrong_host, &fixture.sql.url(), &options);
    assert_contains(&rejected.expect_exit_code(1), "hostname mismatch");
    assert_contains(
        &sync(&options).expect_exit_code(0),
        &format!("syncing Redis at 127.0.0.1:{port}"),
    );
    fixture.assert_usage_totals(3, 1000);
}
