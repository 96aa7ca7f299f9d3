//! An account is saved, replicated, copied and freed like a built-in type.

use test_support::{Client, Config, Server, find_free_port, parse_command, wait_until};

use super::{FUNDED_ACCOUNT_SCRIPT, assert_funded_replies};
use crate::models::generate_commands;
use crate::replication::{read_aof_commands, start_server_with_aof};

/// Runs random commands, then creates an account with many grants, holds, ids and entries.
fn populate_accounts(client: &mut Client, seed: u64) {
    client.pipeline(
        generate_commands(seed)
            .take(2000)
            .map(|line| parse_command(&line)),
    );
    let account = format!("large{seed}");
    client.assert_replies(&format!(
        "QUOTA.OPEN {account} JOURNAL -> 0 0\nPEXPIRE {account} 6000000 -> 1"
    ));
    let lines = |i| {
        [
            format!(
                "QUOTA.GRANT {account} g{} 900 FROM 2024-01-31T00:00[Asia/Shanghai] EVERY 900 YEARS",
                i % 50
            ),
            format!("QUOTA.RESERVE {account} 2 hold{i} {}", 6000 + i),
            format!("QUOTA.CHARGE {account} 3 charge{i}"),
            format!("QUOTA.REFUND {account} 1 charge{}", i / 2),
            format!("QUOTA.REMAINDECR {account} 1"),
        ]
    };
    client.pipeline((0..600).flat_map(lines).map(|line| parse_command(&line)));
    let entry = client.call(&format!("QUOTA.ENTRIES {account} 1"));
    client.assert_replies(&format!(
        "QUOTA.ACK {account} {} -> 1",
        entry.split(' ').next().unwrap()
    ));
}

/// Returns the digests of `server`, and its replies to balance and journal queries.
fn capture_state(server: &Server) -> impl PartialEq + std::fmt::Debug + use<> {
    let mut client = server.client();
    let queries = ["a", "b", "c", "large1"].map(|key| {
        [
            format!("QUOTA.REMAINGET {key}"),
            format!("QUOTA.ENTRIES {key} 10000"),
        ]
        .map(|line| parse_command(&line))
    });
    (
        client.call("DEBUG DIGEST"),
        client.snapshot_keyspace(),
        client.pipeline(queries.concat()),
    )
}

#[test]
fn replica_aof_rewrite_and_rdb_have_the_same_digest() {
    let mut server = start_server_with_aof();
    populate_accounts(&mut server.client(), 1);
    let replica = server.add_replica(Config::new(""));
    populate_accounts(&mut server.client(), 2);
    replica.wait_for_offset_of(&server);
    let expected = capture_state(&server);
    assert!(capture_state(&replica) == expected, "the replica differs");
    drop(replica);

    server.restart();
    assert!(capture_state(&server) == expected, "the AOF differs");
    for preamble in ["no", "yes"] {
        let mut client = server.client();
        client.assert_replies(&format!("CONFIG SET aof-use-rdb-preamble {preamble} -> OK"));
        client.assert_replies("BGREWRITEAOF -> Background...");
        client.wait_for_aof_rewrite();
        server.restart();
        assert!(
            capture_state(&server) == expected,
            "the rewrite with preamble {preamble} differs"
        );
    }
    server.client().assert_replies("SAVE -> OK");
    server.config = Config::new("appendonly no");
    server.restart();
    assert!(capture_state(&server) == expected, "the dump differs");
    server.client().assert_replies(
        "QUOTA.CHARGE large1 3 charge7 -> 1 ...\nQUOTA.REFUND large1 1 charge7 -> 1 ...",
    );
}

#[test]
fn delayed_aof_replay_reproduces_the_original_decisions() {
    let mut server = start_server_with_aof();
    let mut client = server.client();
    let end = client.get_time_ms() / 1000 + 2;
    client.assert_replies(&format!(
        "MULTI -> OK
         QUOTA.OPEN a JOURNAL -> QUEUED
         QUOTA.GRANT a wallet 100 -> QUEUED
         QUOTA.GRANT a promo 100 UNTIL {end} -> QUEUED
         QUOTA.CHARGE a 30 r1 -> QUEUED
         EXEC -> 0 0 0 100 ..."
    ));
    let entries = client.call("QUOTA.ENTRIES a 5");
    client.wait_until_time(end * 1000);
    let available = client.call("QUOTA.REMAINGET a");
    server.restart();
    server.client().assert_replies(&format!(
        "QUOTA.REMAINGET a -> {available}\nQUOTA.ENTRIES a 5 -> {entries}"
    ));
}

#[test]
fn debt_repayment_and_retained_credit_match_on_replica_and_after_restart() {
    let mut primary = start_server_with_aof();
    let replica = primary.add_replica(Config::new(""));
    // This replica is disconnected from the primary while the periods elapse.
    let disconnected_replica = primary.add_replica(Config::new(""));
    let mut client = primary.client();
    let start = client.get_time_ms() / 1000 + 2;
    let end = start + 2;
    // The plan provides 200 units in total, whether the calls precede its first period or not.
    let replies = client.pipeline(
        [
            "QUOTA.OPEN a JOURNAL".into(),
            "QUOTA.SETTLE a 250 r1".into(),
            format!("QUOTA.GRANT a plan 100 FROM {start} UNTIL {end} EVERY 1 SECOND"),
            "QUOTA.LOAD b 30 0".into(),
            format!("QUOTA.GRANT b promo 100 UNTIL {end}"),
            "QUOTA.RESERVE b 70 r1 600".into(),
        ]
        .map(|line: String| parse_command(&line)),
    );
    assert_eq!(replies[5], "0 60");
    client.assert_replies("SAVE -> OK");
    disconnected_replica.wait_for_offset_of(&primary);
    let unused_port = find_free_port();
    disconnected_replica
        .client()
        .assert_replies(&format!("REPLICAOF 127.0.0.1 {unused_port} -> OK"));

    let repayment_script = format!(
        "QUOTA.ENTRIES a 9 ~> ... settle ... plan {start} 100 ... plan {} 100 ...",
        start + 1
    );
    let balance_script = "QUOTA.REMAINGET a -> -50
                   QUOTA.SHOW b -> balance 30 held 0 available 30 ... kept 70 ...";
    client.assert_replies(&repayment_script);
    client.wait_until_time(end * 1000);
    replica.wait_for_digest_of(&primary);
    for server in [&primary, &replica, &disconnected_replica] {
        server.client().assert_replies(balance_script);
    }
    let entries = client.call("QUOTA.ENTRIES a 9");
    primary.restart();
    primary
        .client()
        .assert_replies(&format!("{balance_script}\nQUOTA.ENTRIES a 9 -> {entries}"));
    // The RDB predates the first period, so the repayments are applied and journaled again.
    primary.config = Config::new("appendonly no");
    primary.restart();
    primary
        .client()
        .assert_replies(&format!("{balance_script}\n{repayment_script}"));
}

#[test]
fn multi_account_call_replicates_as_one_command() {
    let server = start_server_with_aof();
    server.client().assert_replies(&format!(
        "{FUNDED_ACCOUNT_SCRIPT}QUOTA.OPEN b -> 0 0
         QUOTA.RESERVE a 5 b 0 r1 600 -> 0 95 0
         QUOTA.SETTLE a 5 b 5 r1 -> 0 95 -5
         QUOTA.REMAINDECR a 5 -> 90"
    ));
    assert_eq!(
        read_aof_commands(&server).join(" "),
        format!("SELECT{}", " QUOTA.APPLY".repeat(6))
    );
}

#[test]
fn rdb_requires_the_module_only_if_it_contains_an_account() {
    let mut server = Config::new("appendonly no").start();
    server
        .client()
        .assert_replies(&format!("{FUNDED_ACCOUNT_SCRIPT}SET k 5 -> OK\nSAVE -> OK"));
    let mut config_without_module = Config::new("appendonly no").without_module();
    config_without_module.lines += &format!(
        "\ndir \"{}\"\nlogfile bare.log",
        server.directory().display()
    );
    assert!(config_without_module.clone().try_start().is_err());
    let log = std::fs::read_to_string(server.directory().join("bare.log")).unwrap();
    assert!(log.contains("quota-acc"), "{log}");

    server.client().assert_replies("DEL a -> 1\nSAVE -> OK");
    server.kill();
    config_without_module
        .start()
        .client()
        .assert_replies("GET k -> 5");
}

#[test]
fn copied_account_is_complete_and_independent() {
    let server = Server::start();
    let mut client = server.client();
    populate_accounts(&mut client, 1);
    let available = client.call("QUOTA.REMAINGET large1");
    let entries = client.call("QUOTA.ENTRIES large1 10000");
    let dump: Vec<u8> = client.query("DUMP large1");
    assert_eq!(
        client.send(parse_command("RESTORE restored 6000000").arg(&dump)),
        "OK"
    );
    client.assert_replies(
        "COPY large1 copied -> 1\nRENAME large1 renamed -> OK\nTYPE renamed -> quota-acc",
    );
    // Each also records the key under which its pending entries were made.
    let digest = client.call("DEBUG DIGEST-VALUE renamed");
    for key in ["restored", "copied", "renamed"] {
        assert!(
            client.call(&format!("QUOTA.ENTRIES {key} 10000")) == entries,
            "{key}"
        );
        client.assert_replies(&format!(
            "DEBUG DIGEST-VALUE {key} -> {digest}
             QUOTA.REMAINGET {key} -> {available}
             QUOTA.CHARGE {key} 1 next -> 0 ...
             QUOTA.RELEASE {key} hold5 -> 0 ..."
        ));
        assert_ne!(client.call(&format!("DEBUG DIGEST-VALUE {key}")), digest);
    }
}

#[test]
fn keyspace_commands_work_on_accounts() {
    assert_funded_replies(
        "SCAN 0 TYPE quota-acc -> 0 a
         GET a -> WRONGTYPE ...
         INCR a -> WRONGTYPE ...
         DEBUG SET-ACTIVE-EXPIRE 0 -> OK
         PEXPIRE a 1 -> 1
         DEBUG SLEEP 0.003 -> OK
         QUOTA.CHARGE a 1 r1 -> -1 1 0
         QUOTA.OPEN a -> 0 0
         TTL a -> -1
         SET a 5 -> OK
         QUOTA.REMAINDECR a 1 -> 4",
    );
}

#[test]
fn account_memory_is_reported_and_freed_lazily() {
    let server = Config::new("appendonly no").start();
    let mut client = server.client();
    client.assert_replies(&format!(
        "{FUNDED_ACCOUNT_SCRIPT}MEMORY USAGE a -> 100..600\nQUOTA.OPEN a JOURNAL -> 0 100"
    ));
    let baseline_bytes = client.get_info_integer("used_memory");
    client.pipeline((0..20_000).map(|id| parse_command(&format!("QUOTA.SETTLE a 1 {id:036}"))));
    let (allocated_bytes, reported_bytes): (_, i64) = (
        client.get_info_integer("used_memory") - baseline_bytes,
        client.query("MEMORY USAGE a"),
    );
    assert!(allocated_bytes > 20_000 * 36, "{allocated_bytes}");
    assert!(
        (allocated_bytes * 2 / 3..allocated_bytes * 4 / 3).contains(&reported_bytes),
        "{reported_bytes} of {allocated_bytes}"
    );

    client.assert_replies("UNLINK a -> 1");
    wait_until("the lazyfree thread has freed the account", || {
        client.get_info_integer("lazyfreed_objects") == 1
    });
    wait_until("used_memory has dropped", || {
        client.get_info_integer("used_memory") < baseline_bytes + allocated_bytes / 5
    });
    assert_eq!(
        ["quota_accounts", "quota_entries_waiting"].map(|field| client.get_info_integer(field)),
        [0, 0]
    );
}
