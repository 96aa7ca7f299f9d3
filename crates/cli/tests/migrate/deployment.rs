//! Migration with ACLs, concurrent writes, replication and a cluster.

use std::thread;

use test_support::{Cluster, Config, Server, parse_command, wait_until};

use crate::{
    ADA_KEYS, SOLO_KEYS, assert_log_matches, run_migrate, run_migrate_at, start_legacy_server,
    store_legacy_keys,
};

/// Returns commands that create the manual's ACL user and disable the default user.
fn build_acl_script() -> String {
    let manual = include_str!("../../../../docs/upgrading.md");
    let rule = manual
        .lines()
        .find(|line| line.starts_with("ACL SETUSER "))
        .unwrap();
    format!("{rule} -> OK\nACL SETUSER default off -> OK")
}

#[test]
fn documented_acl_rule_suffices() {
    let (server, mut client) = start_legacy_server();
    client.assert_replies(&format!("SWAPDB 0 3 -> OK\n{}", build_acl_script()));
    let url = format!("redis://quota-migrate:PASSWORD@127.0.0.1:{}/3", server.port);
    assert_log_matches(&run_migrate_at(&url, SOLO_KEYS, 0), "solo: now an account");
    assert_log_matches(
        &run_migrate_at(&url, SOLO_KEYS, 0),
        "solo: already an account",
    );
    assert_eq!(client.call("ACL LOG"), "");
}

#[test]
fn restores_balance_if_module_rejects_account() {
    let server = Config::new("rename-command INCRBY quota.apply")
        .without_module()
        .start();
    let mut client = server.client();
    client.assert_replies("SET solo 70 PXAT 4000000000001 -> OK");
    let before = client.snapshot_keyspace();
    assert_log_matches(
        &run_migrate(&server, SOLO_KEYS, 1),
        "the module rejected the account",
    );
    assert_eq!(client.snapshot_keyspace(), before);
}

#[test]
fn preserves_debit_between_read_and_swap() {
    let (server, mut client) = start_legacy_server();
    client.assert_replies("CLIENT PAUSE 60000 WRITE -> OK");
    thread::scope(|scope| {
        scope.spawn(|| run_migrate(&server, SOLO_KEYS, 0));
        wait_until("the swap is blocked by CLIENT PAUSE", || {
            client.get_info_integer("blocked_clients") == 1
        });
        let replies =
            client.pipeline(["CLIENT UNPAUSE", "QUOTA.REMAINDECR solo 3"].map(parse_command));
        assert_eq!(replies, ["OK", "67"]);
    });
    client.assert_replies("QUOTA.SHOW solo -> balance 67 held 65 ...");
}

#[test]
fn large_account_propagates_to_replica_and_aof() {
    let mut server = Config::new("appendonly yes").start();
    let replica = server.add_replica(Config::new(""));
    let mut client = server.client();
    let deadline = client.get_time_ms() + 600_000;
    store_legacy_keys(&mut client, deadline);
    client.pipeline((0..5000).map(|i| parse_command(&format!("COPY {{solo}}:done copy-{i}"))));
    assert_log_matches(&run_migrate(&server, SOLO_KEYS, 0), "settled 5001");

    replica.wait_for_offset_of(&server);
    let digest = client.call("DEBUG DIGEST");
    assert_eq!(replica.client().call("DEBUG DIGEST"), digest);
    server.restart();
    server.client().assert_replies(&format!(
        "DEBUG DIGEST -> {digest}\nQUOTA.SETTLE solo 30 copy-4999 -> 1 5"
    ));
}

#[test]
fn routes_each_balance_to_its_shard() {
    let cluster = Cluster::start(&Config::new(""), 3);
    let mut clients: Vec<_> = cluster.nodes.iter().map(Server::client).collect();
    let deadline = clients[0].get_time_ms() + 600_000;
    clients
        .iter_mut()
        .for_each(|client| store_legacy_keys(client, deadline));
    let mut find_owner = |key| {
        clients
            .iter_mut()
            .position(|item| item.call(&format!("EXISTS {key}")) == "1")
    };
    let solo = find_owner("solo").unwrap();
    let team = find_owner("{c}team").unwrap();
    assert_ne!(solo, team);

    clients
        .iter_mut()
        .for_each(|client| client.assert_replies(&build_acl_script()));
    let port = cluster.nodes[3 - solo - team].port;
    let url = format!("redis://quota-migrate:PASSWORD@127.0.0.1:{port}");
    run_migrate_at(&url, &format!("{SOLO_KEYS} {ADA_KEYS}"), 0);
    clients[solo].assert_replies("QUOTA.SETTLE solo 30 {solo}:done -> 1 5");
    clients[team].assert_replies("QUOTA.SETTLE {c}ada 40 {c}team 41 {c}ada-done -> 1 660 4418");
}
