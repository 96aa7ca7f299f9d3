//! Reconciliation, `audit` and `restore` after a failover, with Sentinel and in a cluster.

use test_support::{
    Cluster, Config, Engine, Sentinel, Server, SyncFixture, TOTAL_USED_QUERY, account_key,
    assert_contains, charge_accounts, format_redis_url, open_accounts, wait_until,
};

use crate::cluster::{config_with_acl_user, format_acl_user_url, run_on_slot_owners};
use crate::reconciliation::wait_until_available;

/// Waits for `replica` to catch up, then breaks replication and prevents it from reconnecting.
fn disconnect_replica(replica: &Server, primary: &Server) {
    replica.wait_for_offset_of(primary);
    replica
        .client()
        .assert_replies("CONFIG SET masteruser nobody masterauth wrong -> OK");
    primary
        .client()
        .assert_replies("CLIENT KILL TYPE replica -> 1");
}

#[test]
fn reconciles_writes_lost_in_sentinel_failover() {
    let mut fixture = SyncFixture::start(Engine::Sqlite);
    let replica = fixture.redis.add_replica(Config::new(""));
    let sentinel = Sentinel::start(&fixture.redis);
    sentinel.wait_for_replicas(1);
    fixture.add_users(0..3);
    disconnect_replica(&replica, &fixture.redis);
    let primary = format!("redis://{}", Sentinel::NAME);
    let sentinels = format_redis_url(sentinel.server.port);
    let _sync =
        fixture.start_sync_with_urls(&primary, &fixture.sql.url(), &["--sentinel", &sentinels]);
    fixture.charge_users(0..3, 0..10);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "30");

    // The replica never gets this account.
    fixture.add_users(3..4);
    fixture
        .redis
        .client()
        .assert_replies("QUOTA.GRANT quota:remain:3:1 pack 500 -> 0 1000500");
    fixture
        .sql
        .wait_for_rows("SELECT count(*) FROM quota_grants", "1");

    fixture.redis.kill();
    fixture
        .sql
        .wait_for_rows("SELECT count(*) FROM quota_corrections", "3");
    wait_until_available(&mut replica.client(), &account_key(3), 1_000_500);
    replica
        .client()
        .assert_replies("QUOTA.REMAINGET quota:remain:2:1 -> 999990");
    let audit = format!("audit --sentinel {sentinels}");
    assert_contains(
        &fixture
            .start_subcommand(&primary, &audit)
            .expect_exit_code(0),
        "checked 4 accounts",
    );
    fixture.assert_usage_totals(3, 10);
}

#[test]
fn reconciles_audits_and_restores_cluster() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.write_config("unmatched = 'store'");
    let mut cluster = Cluster::with_replicas(&config_with_acl_user("cluster-node-timeout 2000"), 3);
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    run_on_slot_owners(&nodes, 0..30, open_accounts);
    disconnect_replica(nodes[3], nodes[0]);
    run_on_slot_owners(&nodes, 0..30, |node, user| {
        charge_accounts(node, user, 0..10)
    });
    let seed_url = format_redis_url(nodes[1].port);
    let acl_user_url = format_acl_user_url(&format!("127.0.0.1:{}", nodes[1].port));
    let mut sync = fixture.start_sync_with_urls(&acl_user_url, &fixture.sql.url(), &[]);
    fixture
        .sql
        .wait_for_rows("SELECT sum(used) FROM quota_usage", "300");

    let stale_account_count = nodes[0].client().call("DBSIZE");
    cluster.nodes[0].kill();
    cluster.nodes[3]
        .client()
        .assert_replies("CLUSTER FAILOVER TAKEOVER -> OK");
    fixture.sql.wait_for_rows(
        "SELECT count(*) FROM quota_corrections",
        &stale_account_count,
    );
    assert!(sync.terminate().success());
    wait_until("the old primary is flagged as failed", || {
        cluster.nodes[1]
            .client()
            .call("CLUSTER NODES")
            .contains("master,fail ")
    });
    let primaries: Vec<_> = cluster.nodes[1..4].iter().collect();
    let assert_all_reconciled = || {
        run_on_slot_owners(&primaries, 0..30, |node, user| {
            node.assert_replies(&format!(
                "QUOTA.REMAINGET {} -> 999990",
                account_key(user.start)
            ));
        });
        assert_contains(
            &fixture
                .start_subcommand(&acl_user_url, "audit")
                .expect_exit_code(0),
            "checked 30 accounts",
        );
    };
    assert_all_reconciled();

    for primary in &primaries {
        primary.client().assert_replies("FLUSHALL -> OK");
    }
    assert_contains(
        &fixture
            .start_subcommand(&seed_url, "restore --yes")
            .expect_exit_code(0),
        "restored 30 accounts",
    );
    assert_all_reconciled();
}
