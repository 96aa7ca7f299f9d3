//! The sync on a Redis Cluster.

use std::ops::Range;
use std::process::Command;

use test_support::{
    Client, Cluster, Config, Engine, Server, SyncFixture, TOTAL_USED_QUERY, account_key,
    assert_accepted, assert_contains, charge_accounts, find_free_port, format_redis_url,
    open_accounts, read_manual_line, run_command, wait_until,
};

/// Calls `action` for each user, with a client of the node that owns the account's slot.
pub fn run_on_slot_owners(
    nodes: &[&Server],
    users: Range<u32>,
    action: impl Fn(&mut Client, Range<u32>),
) {
    let mut clients: Vec<_> = nodes.iter().map(|node| node.client()).collect();
    for user in users {
        let exists = format!("EXISTS {}", account_key(user));
        wait_until("a node serves the account", || {
            let owns_slot = |client: &mut Client| client.call(&exists).parse::<u8>().is_ok();
            let owner = clients.iter_mut().position(owns_slot);
            owner
                .map(|owner| action(&mut clients[owner], user..user + 1))
                .is_some()
        });
    }
}

pub fn config_with_acl_user(lines: &str) -> Config {
    Config::new(&format!(
        "user {}\n{lines}",
        read_manual_line("ACL SETUSER ")
    ))
}

pub fn format_acl_user_url(host: &str) -> String {
    format!("redis://quota-sync:PASSWORD@{host}")
}

#[test]
fn follows_failover_of_seed_node() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let mut cluster = Cluster::with_replicas(&config_with_acl_user("cluster-node-timeout 2000"), 3);
    fixture.add_rows(0..30);
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    run_on_slot_owners(&nodes, 0..30, open_accounts);
    run_on_slot_owners(&nodes, 0..30, |node, user| {
        charge_accounts(node, user, 0..10)
    });
    let seed_url = format_acl_user_url(&format!("127.0.0.1:{}", nodes[0].port));
    let mut sync = fixture.start_sync_with_urls(&seed_url, &fixture.sql.url(), &[]);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "300");

    // The replica is promoted with entries that the sync has not seen.
    sync.signal("STOP");
    run_on_slot_owners(&nodes, 0..30, |node, user| {
        charge_accounts(node, user, 10..20)
    });
    nodes[3].wait_for_offset_of(nodes[0]);
    cluster.nodes[0].kill();
    sync.signal("CONT");
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "600");
    let live_nodes: Vec<_> = cluster.nodes[1..].iter().collect();
    run_on_slot_owners(&live_nodes, 0..30, |node, user| {
        charge_accounts(node, user, 20..30)
    });
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "900");
    assert_contains(&sync.log(), "now syncing Redis at");
    assert!(sync.terminate().success());

    // The failed primary is still listed, but a drain does not wait for it.
    fixture
        .start_sync_with_urls(
            &format_redis_url(live_nodes[0].port),
            &fixture.sql.url(),
            &["--drain"],
        )
        .expect_exit_code(0);
    fixture.assert_usage_totals(30, 30);
    let usage_query = "SELECT used FROM quota_usage WHERE account = 'quota:remain:7:1'";
    assert_eq!(fixture.sql.query(usage_query), "30");
}

#[test]
fn failed_shard_blocks_drain_but_not_other_shards() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let lines = "cluster-require-full-coverage no\ncluster-node-timeout 1000
                 appendonly yes\nappendfsync always";
    let mut cluster = Cluster::start(&Config::new(lines), 3);
    fixture.add_rows(0..30);
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    run_on_slot_owners(&nodes, 0..30, open_accounts);
    run_on_slot_owners(&nodes, 0..30, |node, user| {
        charge_accounts(node, user, 0..1)
    });
    let unreachable_count: i64 = nodes[2].client().query("DBSIZE");
    cluster.nodes[2].kill();
    // From Redis 7.2 on, the shard is now listed with no slots.
    for mut node in cluster.nodes[..2].iter().map(Server::client) {
        wait_until("the shard is flagged as failed", || {
            node.call("CLUSTER NODES").contains("master,fail ")
        });
    }

    let mut drain = fixture.start_sync_with_urls(
        &format_redis_url(cluster.nodes[0].port),
        &fixture.sql.url(),
        &["--drain"],
    );
    fixture
        .sql
        .wait_for_rows(TOTAL_USED_QUERY, &(30 - unreachable_count).to_string());
    drain.wait_for_log("still retrying after 2 s");
    assert!(unreachable_count > 0 && drain.is_running());
    cluster.nodes[2].restart();
    drain.expect_exit_code(0);
    fixture.assert_usage_totals(30, 1);
}

#[test]
fn unresponsive_primary_does_not_block_others() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let cluster = Cluster::start(&Config::new("cluster-node-timeout 600000"), 2);
    fixture.add_rows(0..20);
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    run_on_slot_owners(&nodes, 0..20, open_accounts);
    run_on_slot_owners(&nodes, 0..20, |node, user| {
        charge_accounts(node, user, 0..1)
    });
    let sync =
        fixture.start_sync_with_urls(&format_redis_url(nodes[0].port), &fixture.sql.url(), &[]);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "20");

    let pid = nodes[0].client().get_info_field("process_id");
    let signal =
        |name| run_command(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]));
    signal("STOP");
    let mut healthy = nodes[1].client();
    let key = healthy.call("RANDOMKEY");
    for id in 1..=5 {
        assert_accepted(&mut healthy, [format!("QUOTA.CHARGE {key} 1 later-{id}")]);
        fixture
            .sql
            .wait_for_rows(TOTAL_USED_QUERY, &(20 + id).to_string());
    }
    // Those charges were stored before the request to the stopped primary timed out.
    assert!(!sync.log().contains("timed out"), "{}", sync.log());
    signal("CONT");
}

#[test]
fn follows_accounts_during_slot_migration() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let config = config_with_acl_user("cluster-allow-replica-migration no\nappendonly yes");
    let cluster = Cluster::start(&config, 1);
    let source = &cluster.nodes[0];
    fixture.add_rows(0..20);
    open_accounts(&mut source.client(), 0..20);
    let seed_url = format_acl_user_url(&format!("127.0.0.1:{}", source.port));
    let mut sync = fixture.start_sync_with_urls(&seed_url, &fixture.sql.url(), &[]);

    let bus_port = find_free_port();
    let target = config.with_cluster_bus(bus_port).start();
    let (mut source_client, mut target_client) = (source.client(), target.client());
    let (source_id, target_id, port) = (
        source_client.call("CLUSTER MYID"),
        target_client.call("CLUSTER MYID"),
        target.port,
    );
    source_client.assert_replies(&format!("CLUSTER MEET 127.0.0.1 {port} {bus_port} -> OK"));
    wait_until("the new node has joined", || {
        target_client.call("CLUSTER INFO").contains("state:ok")
    });

    for user in 0..20 {
        let key = account_key(user);
        let slot = source_client.call(&format!("CLUSTER KEYSLOT {key}"));
        // The first account migrates with all its entries pending. The others race with the sync.
        if user == 0 {
            sync.signal("STOP");
        }
        charge_accounts(&mut source_client, user..user + 1, 0..500);
        target_client.assert_replies(&format!(
            "CLUSTER SETSLOT {slot} IMPORTING {source_id} ~> OK"
        ));
        source_client.assert_replies(&format!(
            "CLUSTER SETSLOT {slot} MIGRATING {target_id} ~> OK
             MIGRATE 127.0.0.1 {port} {key} 0 60000 -> OK"
        ));
        if user == 0 {
            sync.signal("CONT");
            fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "500");
        }
        for node in [&mut target_client, &mut source_client] {
            node.assert_replies(&format!("CLUSTER SETSLOT {slot} NODE {target_id} -> OK"));
        }
        charge_accounts(&mut target_client, user..user + 1, 500..510);
    }
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "10200");
    wait_until("every entry is acknowledged", || {
        target_client.get_info_integer("quota_entries_waiting") == 0
    });
    assert!(sync.terminate().success());
    // A new node is listed shortly before its own cluster state becomes ok.
    let log = sync.log();
    let mut warnings = log.lines().filter(|line| line.contains("WARN"));
    assert!(warnings.all(|line| line.contains("ClusterDown")), "{log}");
    fixture.assert_usage_totals(20, 510);
}
