//! A cluster with replicas and AOFs, while slots move between its shards.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use test_support::{Cluster, Server, parse_command, wait_until};

use crate::replica_consistency::{assert_replica_and_aof_match, create_strict_config};
use crate::request_generator::{TENANT_COUNT, format_key};
use crate::workload::{ClientOptions, Endpoint, Workload};

/// Migrates slots from one primary to another, and returns once the source has deleted their keys.
pub type SlotMigrator = fn(&Server, &Server, RangeInclusive<u16>);

fn get_node_id(node: &Server) -> String {
    node.client().call("CLUSTER MYID")
}

pub fn migrate_key_by_key(source: &Server, target: &Server, slots: RangeInclusive<u16>) {
    let (mut from, mut to) = (source.client(), target.client());
    let (source_id, target_id) = (get_node_id(source), get_node_id(target));
    for slot in slots {
        to.assert_replies(&format!(
            "CLUSTER SETSLOT {slot} IMPORTING {source_id} -> OK"
        ));
        from.assert_replies(&format!(
            "CLUSTER SETSLOT {slot} MIGRATING {target_id} -> OK"
        ));
        loop {
            let keys: Vec<String> = from.query(&format!("CLUSTER GETKEYSINSLOT {slot} 20"));
            if keys.is_empty() {
                break;
            }
            let mut migrate = parse_command(&format!("MIGRATE 127.0.0.1 {}", target.port));
            let reply = from.send(migrate.arg("").arg(0).arg(60_000).arg("KEYS").arg(keys));
            // Idle accounts may have been deleted since they were listed.
            assert!(reply == "OK" || reply == "NOKEY", "{reply}");
        }
        for client in [&mut to, &mut from] {
            client.assert_replies(&format!("CLUSTER SETSLOT {slot} NODE {target_id} -> OK"));
        }
    }
}

/// Valkey's source pushes the slots, and Redis's target pulls them.
pub fn migrate_atomically(source: &Server, target: &Server, slots: RangeInclusive<u16>) {
    let (mut from, range) = (
        source.client(),
        format!("{} {}", slots.start(), slots.end()),
    );
    if from.call("INFO server").contains("valkey_version") {
        from.assert_replies(&format!(
            "CLUSTER MIGRATESLOTS SLOTSRANGE {range} NODE {} -> OK",
            get_node_id(target)
        ));
        wait_until("the export has succeeded", || {
            let jobs: Vec<redis::Value> = from.query("CLUSTER GETSLOTMIGRATIONS");
            jobs.iter()
                .all(|job| test_support::format_reply(job).contains("state success"))
        });
    } else {
        let mut to = target.client();
        let task: String = to.query(&format!("CLUSTER MIGRATION IMPORT {range}"));
        let status = format!("CLUSTER MIGRATION STATUS ID {task}");
        for client in [&mut to, &mut from] {
            wait_until("the task is complete", || {
                client.call(&status).contains("state completed")
            });
        }
        // Redis retries a failed task automatically.
        assert!(
            to.call(&status).contains("retries 0"),
            "{}",
            to.call(&status)
        );
    }
    for slot in slots {
        from.assert_replies(&format!("CLUSTER COUNTKEYSINSLOT {slot} ~> 0"));
    }
}

/// Waits until all `nodes` agree on slots and epochs. A migration bumps the target's epoch without
/// consensus, so the next one must wait until that has propagated.
pub fn wait_for_consistent_topology(nodes: &[Server]) {
    let get_topology = |node: &Server| {
        let text = node.client().call("CLUSTER NODES");
        let primaries = text.lines().filter(|line| line.contains("master"));
        let epoch_and_slots = |line: &str| line.split(' ').skip(6).collect::<Vec<_>>().join(" ");
        primaries.map(epoch_and_slots).collect::<BTreeSet<_>>()
    };
    wait_until("the nodes agree", || {
        nodes
            .iter()
            .all(|node| get_topology(node) == get_topology(&nodes[0]))
    });
}

/// Swaps a primary and its replica by a manual failover, which loses no writes.
pub fn fail_over(nodes: &mut [Server], primary: usize, replica: usize) {
    let mut client = nodes[replica].client();
    client.assert_replies("CLUSTER FAILOVER -> OK");
    wait_until("the replica is promoted", || {
        client.get_info_field("role") == "master"
    });
    nodes.swap(primary, replica);
    wait_until("the primary is demoted", || {
        nodes[replica].client().get_info_field("role") == "slave"
    });
    nodes[replica].wait_for_replication_from(&nodes[primary]);
    wait_for_consistent_topology(nodes);
}

/// Migrates tenants' slots between two shards under load, one in both directions, with a failover
/// between migrations.
fn reshard(migrate_slots: SlotMigrator) {
    let Cluster { mut nodes } = Cluster::with_replicas(&create_strict_config(""), 2);
    let workload = Workload::start(Endpoint::Cluster(nodes[0].port), ClientOptions::default());
    for (step, tenant) in [0, 1, TENANT_COUNT - 1, 0].into_iter().enumerate() {
        workload.wait_for_calls(300);
        let team = format_key(tenant, "team");
        let slot = nodes[0].client().query(&format!("CLUSTER KEYSLOT {team}"));
        let from = usize::from(nodes[0].client().call(&format!("EXISTS {team}")) != "1");
        migrate_slots(&nodes[from], &nodes[1 - from], slot..=slot);
        wait_for_consistent_topology(&nodes);
        if step == 1 {
            fail_over(&mut nodes, 1 - from, 3 - from);
        }
    }
    workload.sync_process.wait_for_new_entries();
    workload.stop().assert_exact();
    (0..2).for_each(|shard| assert_replica_and_aof_match(&nodes[shard], &nodes[shard + 2]));
}

#[test]
fn balances_stay_exact_during_key_by_key_migration() {
    reshard(migrate_key_by_key);
}

#[test]
fn needs_atomic_migration_balances_stay_exact_during_slot_migration() {
    reshard(migrate_atomically);
}
