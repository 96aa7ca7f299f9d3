//! `QUOTA.ENTRIES`, `QUOTA.ACK` and `QUOTA.PENDING`.

use std::collections::BTreeSet;

use redis::Value;
use test_support::{Client, Config, Server, format_reply, parse_command, test_cases, wait_until};

use super::{assert_funded_replies, run_timeline};

/// Opens `account` if it is missing, and adds a journal entry for each id in `ids`.
fn add_entries(client: &mut Client, account: &str, ids: &str) {
    client.call(&format!("QUOTA.OPEN {account} JOURNAL"));
    for id in ids.split(' ') {
        client.assert_replies(&format!("QUOTA.SETTLE {account} 1 {id} -> 0 ..."));
    }
}

/// Returns field `index` of each pending entry.
fn read_entry_field(client: &mut Client, account: &str, index: usize) -> Vec<String> {
    let entries: Vec<Vec<Value>> = client.query(&format!("QUOTA.ENTRIES {account} 10000"));
    entries
        .iter()
        .map(|entry| format_reply(&entry[index]))
        .collect()
}

fn read_cursors(client: &mut Client, account: &str) -> Vec<String> {
    read_entry_field(client, account, 0)
}

fn acknowledge_all(client: &mut Client, account: &str) {
    let cursors = read_cursors(client, account);
    client.assert_replies(&format!(
        "QUOTA.ACK {account} {} -> {}",
        cursors.last().unwrap(),
        cursors.len()
    ));
}

#[track_caller]
fn assert_pending(client: &mut Client, accounts: &[&str]) {
    let mut pending: Vec<String> = client.query("QUOTA.PENDING 100");
    pending.sort();
    assert_eq!(pending, accounts);
}

#[test]
fn entry_records_allocations_by_grant_and_period() {
    run_timeline(&[
        (
            0,
            "QUOTA.OPEN a -> 0 0
             QUOTA.GRANT a plan 100 FROM T EVERY 1 SECOND -> 0 100
             QUOTA.GRANT a pack 50 -> 0 150
             QUOTA.OPEN a JOURNAL -> 0 150
             QUOTA.CHARGE a 120 r1 -> 0 30
             QUOTA.SETTLE a 5 r2 -> 0 25
             QUOTA.ENTRIES a 1 -> ... charge r1 120 ... plan T 100 pack 0 20 nil
             QUOTA.ENTRIES a 9 -> ... pack 0 20 ... settle r2 5 ... pack 0 5 nil",
        ),
        (
            1,
            "QUOTA.REFUND a 30 r1 -> 0 150
             QUOTA.ENTRIES a 9 -> ... pack 0 5 ... refund r1 -30 ... plan T -5 pack 0 -25 nil",
        ),
    ]);
}

#[test]
fn grant_journals_its_terms_and_debt_repayment_as_zero_settlement() {
    run_timeline(&[(
        0,
        "QUOTA.OPEN a -> 0 0
         QUOTA.SETTLE a 9 r1 -> 0 -9
         QUOTA.OPEN a JOURNAL -> 0 -9
         QUOTA.GRANT a plan 50 FROM T UNTIL T+600 EVERY 1 MINUTE SOFT ROLLOVER 7 PRIORITY 3 USED 4 PERIOD T VERSION 2 -> 0 37
         QUOTA.ENTRIES a 1 -> ... grant ... nil plan 2 50 3 ... T+600 60 SECOND 1 7 0 T 4 nil
         QUOTA.ENTRIES a 9 -> ... grant ... settle ... 0 ... debt 0 -9 ...
         QUOTA.ENTRIES a 9 -> ... grant ... settle ... 0 ... plan T 9 ...
         QUOTA.SHOW a -> ... entry_count 2 ...",
    )]);
}

#[test]
fn only_balance_changes_after_enabling_the_journal_add_entries() {
    assert_funded_replies(
        "QUOTA.CHARGE a 1 before -> 0 99
         QUOTA.OPEN a JOURNAL -> 0 99
         QUOTA.CHARGE a 1 before -> 1 99
         QUOTA.CHARGE a 100 rejected -> -2 1 99
         QUOTA.CHARGE a 0 free -> 0 99
         QUOTA.REFUND a 0 before -> 0 99
         QUOTA.RESERVE a 5 held 600 -> 0 94
         QUOTA.SETTLE a 0 held -> 0 99
         QUOTA.GRANT a plan 100 VERSION 1 -> 0 99
         QUOTA.SHOW a -> ... entry_count 0 ...",
    );
}

#[test]
fn generated_entry_ids_are_unique_across_restarts() {
    let mut server = Config::new("appendonly yes\nappendfsync always").start();
    let mut ids = Vec::new();
    for _ in 0..2 {
        let mut client = server.client();
        for _ in 0..2 {
            client.assert_replies("DEL a -> 0..1\nQUOTA.LOAD a 9 0 -> 0 9");
            client.pipeline(vec![parse_command("QUOTA.REMAINDECR a 1"); 5]);
            ids.extend(read_entry_field(&mut client, "a", 2));
        }
        server.restart();
    }
    assert_eq!(BTreeSet::from_iter(&ids).len(), 24, "{ids:?}");
}

#[test]
fn ack_removes_entries_up_to_the_cursor_idempotently() {
    let server = Server::start();
    let mut client = server.client();
    add_entries(&mut client, "a", "r1 r2 r3 r4");
    add_entries(&mut client, "b", "r1 r2 r3 r4");
    let [first, second, _, last] = &read_cursors(&mut client, "a")[..] else {
        panic!()
    };
    client.assert_replies(&format!(
        "QUOTA.ACK b {second} -> 0
         QUOTA.ACK gone {second} -> 0
         QUOTA.ACK a nonsense -> 0
         QUOTA.ACK a {second}0 -> 0
         QUOTA.ACK a {second} -> 2
         QUOTA.ACK a {second} -> 0
         QUOTA.ACK a {first} -> 0
         QUOTA.SETTLE a 1 r1 -> 1 -4"
    ));
    assert_eq!(read_entry_field(&mut client, "a", 2), ["r3", "r4"]);
    assert_eq!(client.get_info_integer("quota_entries_waiting"), 6);
    client.assert_replies(&format!(
        "QUOTA.ACK a {last} -> 2\nQUOTA.SETTLE a 1 r5 -> 0 -5\nQUOTA.ACK a {last} -> 0"
    ));
    assert_eq!(
        client.query::<Value>("QUOTA.ENTRIES gone 5"),
        Value::Array(vec![])
    );
}

#[test]
fn long_journal_is_read_and_acknowledged_in_order() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a JOURNAL -> 0 0");
    client.pipeline((0..6000).map(|id| parse_command(&format!("QUOTA.SETTLE a 1 {id:036}"))));
    let mut next = 0..;
    for count in [1, 7, 100, 1000, 2, 3000, 10_000] {
        let entries: Vec<Vec<Value>> = client.query(&format!("QUOTA.ENTRIES a {count}"));
        for (entry, id) in entries.iter().zip(&mut next) {
            assert_eq!(format_reply(&entry[2]), format!("{id:036}"));
        }
        let cursor = format_reply(&entries.last().unwrap()[0]);
        client.assert_replies(&format!(
            "DEBUG RELOAD -> OK\nQUOTA.ACK a {cursor} -> {}",
            entries.len()
        ));
    }
    assert_eq!(next.next(), Some(6000));
}

#[test]
fn stale_cursor_matches_no_entry_of_reopened_or_restored_account() {
    let server = Server::start();
    let mut client = server.client();
    // Within one transaction, both incarnations of the account have the same timestamp.
    let incarnation = [
        "DEL a",
        "QUOTA.OPEN a JOURNAL",
        "QUOTA.SETTLE a 1 r1",
        "QUOTA.ENTRIES a 1",
    ];
    let lines = [&["MULTI"][..], &incarnation, &incarnation, &["EXEC"]].concat();
    let replies = client
        .pipeline(lines.into_iter().map(parse_command))
        .pop()
        .unwrap();
    let old = replies
        .split(" settle ")
        .next()
        .unwrap()
        .rsplit(' ')
        .next()
        .unwrap();
    client.assert_replies(&format!("QUOTA.ACK a {old} -> 0"));

    let dump: Vec<u8> = client.query("DUMP a");
    add_entries(&mut client, "a", "r2");
    let [kept, lost] = &read_cursors(&mut client, "a")[..] else {
        panic!()
    };
    assert_eq!(
        client.send(parse_command("RESTORE a 0").arg(dump).arg("REPLACE")),
        "OK"
    );
    add_entries(&mut client, "a", "r3");
    client.assert_replies(&format!("QUOTA.ACK a {lost} -> 0\nQUOTA.ACK a {kept} -> 1"));
}

#[test]
fn cursor_matches_the_same_entry_or_none_after_failover() {
    let primary = Server::start();
    let replica = primary.add_replica(Config::new(""));
    let (mut old, mut new) = (primary.client(), replica.client());
    add_entries(&mut old, "a", "acknowledged");
    acknowledge_all(&mut old, "a");
    add_entries(&mut old, "a", "shared");
    replica.wait_for_offset_of(&primary);
    new.assert_replies("REPLICAOF NO ONE -> OK");
    add_entries(&mut old, "a", "lost");
    add_entries(&mut new, "a", "fresh");
    let [shared, lost] = &read_cursors(&mut old, "a")[..] else {
        panic!()
    };
    new.assert_replies(&format!(
        "QUOTA.ACK a {lost} -> 0\nQUOTA.ACK a {shared} -> 1"
    ));
    assert_eq!(read_entry_field(&mut new, "a", 2), ["fresh"]);
}

#[test]
fn pending_lists_accounts_round_robin() {
    let server = Server::start();
    let mut client = server.client();
    for i in 0..12 {
        add_entries(&mut client, &format!("a{i}"), "r1 r2");
    }
    client.assert_replies("QUOTA.OPEN quiet JOURNAL -> 0 0");
    for cycle in 0..3 {
        let mut seen = BTreeSet::new();
        for call_index in 0..4 {
            let names: Vec<String> = client.query("QUOTA.PENDING 3");
            // New entries do not move an account to the front of the queue.
            add_entries(&mut client, "a0", &format!("busy{cycle}{call_index}"));
            assert_eq!(names.len(), 3);
            seen.extend(names);
        }
        assert_eq!(seen.len(), 12);
    }
    for i in 1..12 {
        acknowledge_all(&mut client, &format!("a{i}"));
    }
    assert_pending(&mut client, &["a0"]);
    acknowledge_all(&mut client, "a0");
    assert_pending(&mut client, &[]);
    add_entries(&mut client, "a5", "r3");
    assert_pending(&mut client, &["a5"]);
}

#[test]
fn pending_tracks_accounts_across_keyspace_commands() {
    let server = Server::start();
    let mut client = server.client();
    add_entries(&mut client, "a", "r1");
    // Each step is a script, and the expected pending accounts in databases 0 and 1.
    let steps: [(&str, [&[&str]; 2]); 12] = [
        ("RENAME a b -> OK", [&["b"], &[]]),
        ("COPY b c -> 1", [&["b", "c"], &[]]),
        ("MOVE b 1 -> 1", [&["c"], &["b"]]),
        ("SWAPDB 0 1 -> OK", [&["b"], &["c"]]),
        ("COPY b d DB 1 -> 1", [&["b"], &["c", "d"]]),
        ("DEBUG RELOAD -> OK", [&["b"], &["c", "d"]]),
        ("RENAME b e -> OK\nRENAME e b -> OK", [&["b"], &["c", "d"]]),
        ("SET b 5 -> OK", [&[], &["c", "d"]]),
        (
            "SWAPDB 0 1 -> OK\nCOPY c e -> 1\nUNLINK c -> 1",
            [&["d", "e"], &[]],
        ),
        (
            "QUOTA.OPEN empty -> 0 0\nRENAME d empty -> OK",
            [&["e", "empty"], &[]],
        ),
        (
            "PEXPIRE e 1 -> 1\nDEBUG SLEEP 0.003 -> OK\nCOPY empty f DB 1 -> 1",
            [&["empty"], &["f"]],
        ),
        ("FLUSHDB ASYNC -> OK", [&[], &["f"]]),
    ];
    for (script, pending) in steps {
        client.assert_replies(script);
        for database in [1, 0] {
            client.call(&format!("SELECT {database}"));
            assert_pending(&mut client, pending[database]);
        }
        let entries = pending.concat().len() as i64;
        wait_until(script, || {
            client.get_info_integer("quota_entries_waiting") == entries
        });
    }
}

#[test]
fn pending_finds_renamed_and_moved_accounts_among_many_keys() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("DEBUG POPULATE 50000 -> OK\nSELECT 1 -> OK\nDEBUG POPULATE 50000 -> OK");
    // Each rename happens during the scan for the previous one, possibly behind the scan cursor.
    for i in 0..10 {
        client.call("SELECT 0");
        add_entries(&mut client, "a", "r1");
        client.assert_replies(&format!(
            "RENAME a b{i} -> OK\nCOPY b{i} c{i} -> 1\nMOVE c{i} 1 -> 1"
        ));
        client.call("QUOTA.PENDING 100");
    }
    for database in [0, 1] {
        client.call(&format!("SELECT {database}"));
        wait_until("all are found", || {
            client.query::<Vec<String>>("QUOTA.PENDING 100").len() == 10
        });
    }
}

#[test]
fn pending_finds_restored_and_migrated_accounts() {
    let (source, target) = (Server::start(), Server::start());
    let (mut source_client, mut target_client) = (source.client(), target.client());
    add_entries(&mut source_client, "a", "r1");
    let dump: Vec<u8> = source_client.query("DUMP a");
    assert_eq!(
        target_client.send(parse_command("RESTORE restored 0").arg(dump)),
        "OK"
    );
    assert_pending(&mut target_client, &["restored"]);
    source_client.assert_replies(&format!(
        "MIGRATE 127.0.0.1 {} a 0 60000 -> OK",
        target.port
    ));
    assert_pending(&mut target_client, &["a", "restored"]);
    assert_pending(&mut source_client, &[]);
}

test_cases! {
    pending_finds_account_after_restart:
    rdb("appendonly no", "SAVE"),
    aof("appendonly yes", "PING"),
    rewrite_with_preamble("appendonly yes\naof-use-rdb-preamble yes", "BGREWRITEAOF"),
    rewrite_without_preamble("appendonly yes\naof-use-rdb-preamble no", "BGREWRITEAOF"),
}

fn pending_finds_account_after_restart(lines: &str, save_command: &str) {
    let mut server = Config::new(&format!("{lines}\nappendfsync always")).start();
    let mut client = server.client();
    client.call("SELECT 3");
    add_entries(&mut client, "waiting", "r1 r2");
    add_entries(&mut client, "done", "r1");
    acknowledge_all(&mut client, "done");
    let cursors = read_cursors(&mut client, "waiting");
    client.call(save_command);
    client.wait_for_aof_rewrite();
    server.restart();
    let mut client = server.client();
    assert_pending(&mut client, &[]);
    client.call("SELECT 3");
    assert_pending(&mut client, &["waiting"]);
    assert_eq!(client.get_info_integer("quota_entries_waiting"), 2);
    client.assert_replies(&format!("QUOTA.ACK waiting {} -> 2", cursors[1]));
}

test_cases! {
    pending_finds_account_after_promotion:
    disk_load("disabled"),
    diskless_load("swapdb"),
}

fn pending_finds_account_after_promotion(load_mode: &str) {
    let primary = Config::new("repl-diskless-sync yes").start();
    add_entries(&mut primary.client(), "dumped", "r1");
    let replica = Config::new(&format!("repl-diskless-load {load_mode}")).start();
    let mut client = replica.client();
    add_entries(&mut client, "overwritten", "r1");
    client.assert_replies(&format!("REPLICAOF 127.0.0.1 {} -> OK", primary.port));
    replica.wait_for_replication_from(&primary);
    add_entries(&mut primary.client(), "moved", "r1");
    primary
        .client()
        .assert_replies("RENAME moved streamed -> OK");
    replica.wait_for_offset_of(&primary);
    client.assert_replies("REPLICAOF NO ONE -> OK");
    assert_pending(&mut client, &["dumped", "streamed"]);
    wait_until("the old data is freed", || {
        client.get_info_integer("quota_entries_waiting") == 2
    });
}

#[test]
fn closed_account_is_missing_until_reopened_and_keeps_its_entries() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(
        "QUOTA.LOAD a 100 0 -> 0 100
         QUOTA.CHARGE a 30 r1 -> 0 70
         QUOTA.RESERVE a 20 r2 600 -> 0 50
         QUOTA.CLOSE a -> 0 0
         DEBUG RELOAD -> OK
         QUOTA.SETTLE a 20 r2 -> -1 1 0
         QUOTA.REMAINDECR a 1 -> -1
         QUOTA.GRANT a pack 5 -> ERR the account does not exist...
         QUOTA.LOAD a 50 0 -> 0 50
         QUOTA.CHARGE a 10 r1 -> 0 40
         QUOTA.CLOSE a -> 0 0",
    );
    assert_eq!(client.acknowledge_entries("a"), 6);
    client.assert_replies("EXISTS a -> 0");
}
