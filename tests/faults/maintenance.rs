//! Maintenance (freeing expired ids and holds, deleting idle accounts) and the pending journal
//! queue, for accounts that receive no writes once their slots start to migrate.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::{fs, thread};

use redis::cluster_routing::Slot;
use test_support::{Client, Cluster, Server, parse_command, wait_until};

use crate::cluster::{
    SlotMigrator, fail_over, migrate_atomically, migrate_key_by_key, wait_for_consistent_topology,
};
use crate::crashes::get_aof_path;
use crate::replica_consistency::{assert_replica_and_aof_match, create_strict_config};
use crate::workload::Endpoint;

const MIGRATED_SLOTS: RangeInclusive<u16> = 100..=102;
const RETAINED_SLOTS: RangeInclusive<u16> = 103..=104;
/// Each slot has one account of each kind per TTL, so that some expire before the migration, some
/// during it and some after it.
const TTL_SECONDS: RangeInclusive<u32> = 1..=6;
const ID_COUNT: usize = 50;

/// `idle` accounts are deleted, `busy` ones remain but free their ids and holds, and `journal` ones
/// are deleted once their two entries are acknowledged. `idle_disabled` ones start as `idle`.
fn list_accounts(kind: &str, slots: RangeInclusive<u16>) -> Vec<(String, u32)> {
    let slot_of = |tag: &u32| Slot::for_key(tag.to_string());
    let tag = |slot| {
        (0..)
            .find(|tag| Some(slot_of(tag)) == Slot::new(slot))
            .unwrap()
    };
    let in_slot =
        |tag| TTL_SECONDS.map(move |seconds| (format!("{{{tag}}}{kind}:{seconds}"), seconds));
    slots.map(tag).flat_map(in_slot).collect()
}

fn list_account_names(kind: &str, slots: RangeInclusive<u16>) -> BTreeSet<String> {
    list_accounts(kind, slots)
        .into_iter()
        .map(|(name, _)| name)
        .collect()
}

fn populate_accounts(client: &mut Client) {
    let (slots, mut lines) = (*MIGRATED_SLOTS.start()..=*RETAINED_SLOTS.end(), Vec::new());
    for (account, seconds) in list_accounts("idle", slots.clone()) {
        lines.push(format!("QUOTA.OPEN {account} IDLE {seconds}"));
    }
    for (account, seconds) in list_accounts("idle_disabled", slots.clone()) {
        lines.push(format!("QUOTA.OPEN {account} IDLE 60"));
        lines.push(format!("QUOTA.GRANT {account} plan 1000"));
        lines.push(format!("QUOTA.OPEN {account} IDLE {seconds}"));
    }
    for (account, seconds) in list_accounts("busy", slots.clone()) {
        lines.push(format!("QUOTA.OPEN {account} REMEMBER {seconds}"));
        lines.push(format!("QUOTA.GRANT {account} plan 1000"));
        for id in 0..ID_COUNT {
            lines.push(format!("QUOTA.CHARGE {account} 1 charge:{id}"));
            lines.push(format!("QUOTA.RESERVE {account} 1 hold:{id} {seconds}"));
        }
    }
    for (account, seconds) in list_accounts("journal", slots) {
        lines.push(format!(
            "QUOTA.OPEN {account} JOURNAL REMEMBER {seconds} IDLE 60"
        ));
        lines.push(format!("QUOTA.GRANT {account} plan 1000"));
        lines.push(format!("QUOTA.CHARGE {account} 1 charge"));
        lines.push(format!("QUOTA.OPEN {account} IDLE 1"));
    }
    let replies = client.pipeline(lines.iter().map(|line| parse_command(line)));
    assert!(
        replies.iter().all(|reply| reply.starts_with("0 ")),
        "{replies:?}"
    );
}

/// Disables `IDLE` while `target` has only a stale snapshot, from which it might delete the
/// accounts. Returns a script that asserts each balance, which is 0 if the account was already
/// deleted.
fn disable_idle_during_import(target: &Server) -> String {
    let mut client = target.client();
    wait_until("accounts arrive", || {
        client.get_info_integer("quota_accounts") > 0
    });
    let mut cluster = Endpoint::Cluster(target.port).connect().unwrap();
    let (moved, mut checks) = (
        list_account_names("idle_disabled", MIGRATED_SLOTS),
        String::new(),
    );
    for account in &moved | &list_account_names("idle_disabled", RETAINED_SLOTS) {
        let open = parse_command(&format!("QUOTA.OPEN {account} IDLE 0"));
        let (_, available): (i64, i64) = open.query(&mut *cluster).unwrap();
        if moved.contains(&account) {
            checks += &format!("QUOTA.REMAINGET {account} -> {available}\n");
        }
    }
    checks
}

/// Waits until `server` has finished maintenance of `slots`, which must contain all its keys.
fn wait_for_maintenance(server: &Server, slots: RangeInclusive<u16>) {
    let mut client = server.client();
    let [busy, journals, idle_disabled] =
        ["busy", "journal", "idle_disabled"].map(|kind| list_account_names(kind, slots.clone()));
    let expected_keys = &(&busy | &journals) | &idle_disabled;
    assert_eq!(
        client.query::<BTreeSet<String>>("QUOTA.PENDING 10000"),
        journals
    );
    wait_until("exactly the idle accounts are deleted", || {
        client.query::<BTreeSet<String>>("KEYS *") == expected_keys
    });
    for account in &busy {
        client.assert_replies(&format!("MEMORY USAGE {account} ~> 1..1000"));
        client.assert_replies(&format!("QUOTA.REMAINGET {account} -> {}", 1000 - ID_COUNT));
    }
    wait_until("INFO reports the expected account and entry counts", || {
        ["quota_accounts", "quota_entries_waiting"]
            .map(|field| client.get_info_integer(field) as usize)
            == [expected_keys.len(), 2 * journals.len()]
    });
}

fn migrate_inactive_accounts(migrate_slots: SlotMigrator, source_settings: &str) {
    let Cluster { mut nodes } = Cluster::with_replicas(&create_strict_config(""), 2);
    let mut source = nodes[0].client();
    populate_accounts(&mut source);
    let sample = list_account_names("busy", MIGRATED_SLOTS)
        .pop_last()
        .unwrap();
    source.assert_replies(&format!(
        "MEMORY USAGE {sample} -> 2000..1000000\n{source_settings}"
    ));
    let before = source.get_info_integer("quota_accounts");
    wait_until("maintenance has started", || {
        source.get_info_integer("quota_accounts") < before
    });

    // The target has never held an account.
    let idle_disabled = thread::scope(|scope| {
        scope.spawn(|| migrate_slots(&nodes[0], &nodes[1], MIGRATED_SLOTS));
        disable_idle_during_import(&nodes[1])
    });
    wait_for_consistent_topology(&nodes);
    for (shard, slots) in [RETAINED_SLOTS, MIGRATED_SLOTS].into_iter().enumerate() {
        wait_for_maintenance(&nodes[shard], slots);
    }
    // A second full resynchronization would mask a corrupt replication stream.
    assert!(
        nodes[..2]
            .iter()
            .all(|primary| primary.client().get_info_integer("sync_full") == 1)
    );

    // The target's replica received these accounts only through the replicated import.
    fail_over(&mut nodes, 1, 3);
    wait_for_maintenance(&nodes[1], MIGRATED_SLOTS);
    let mut target = nodes[1].client();
    target.assert_replies(&idle_disabled);
    for account in list_account_names("journal", MIGRATED_SLOTS) {
        assert_eq!(target.acknowledge_entries(&account), 2);
    }
    target.assert_replies(&format!(
        "DBSIZE ~> {}",
        2 * list_account_names("busy", MIGRATED_SLOTS).len()
    ));
    (0..2).for_each(|shard| assert_replica_and_aof_match(&nodes[shard], &nodes[shard + 2]));
}

#[test]
fn maintenance_continues_after_key_by_key_migration() {
    migrate_inactive_accounts(migrate_key_by_key, "");
}

/// The snapshot is slowed to about 3 seconds, during which accounts expire on both nodes.
#[test]
fn needs_atomic_migration_maintenance_continues_after_slot_migration() {
    migrate_inactive_accounts(
        migrate_atomically,
        "CONFIG SET rdb-key-save-delay 40000 -> OK",
    );
}

/// AOF loading handles transactions less reliably than single commands.
#[test]
fn maintenance_replicates_no_transactions() {
    let server = create_strict_config("appendfsync always").start();
    let mut client = server.client();
    let lines = (0..100).flat_map(|n| {
        [
            format!("QUOTA.OPEN a{n} REMEMBER 1 IDLE 1"),
            format!("QUOTA.CHARGE a{n} 0 id"),
        ]
    });
    client.pipeline(lines.map(|line| parse_command(&line)));
    client.assert_replies("DBSIZE ~> 0");
    let aof = String::from_utf8_lossy(&fs::read(get_aof_path(&server)).unwrap()).to_uppercase();
    assert!(aof.matches("\nUNLINK\r").count() >= 100 && !aof.contains("\nMULTI\r"));
}
