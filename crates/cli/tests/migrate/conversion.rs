//! How balances, holds, settlements and TTLs are converted to accounts.

use std::collections::HashMap;

use redis::{FromRedisValue, Value};
use test_support::{Client, parse_command};

use crate::{ADA_KEYS, BOB_KEYS, SOLO_KEYS, assert_log_matches, run_migrate, start_legacy_server};

/// Returns the integer `field` of the first item of `list` in the reply to `QUOTA.SHOW solo`.
fn get_first_item_field(client: &mut Client, list: &str, field: &str) -> i64 {
    let fields: HashMap<String, Value> = client.query("QUOTA.SHOW solo");
    let items = Vec::<HashMap<String, Value>>::from_redis_value_ref(&fields[list]).unwrap();
    i64::from_redis_value_ref(&items[0][field]).unwrap()
}

#[test]
fn preserves_holds_settlements_and_legacy_keys() {
    let (server, mut client) = start_legacy_server();
    let mut before = client.snapshot_keyspace();
    let log = run_migrate(&server, SOLO_KEYS, 0);
    assert_log_matches(
        &log,
        "solo: now an account; available 5, holds 2, settled 1",
    );
    assert_log_matches(&log, "tickets not recognized: 6, such as t1 t3 {c}ada-done");

    let after = client.snapshot_keyspace();
    assert_log_matches(
        &run_migrate(&server, SOLO_KEYS, 0),
        "solo: already an account",
    );
    assert_eq!(client.snapshot_keyspace(), after);
    before.insert("solo".into(), after[&b"solo"[..]].clone());
    assert_eq!(before, after);

    client.assert_replies(
        "QUOTA.SHOW solo -> balance 70 held 65 available 5 journal 0 remember 3600 idle 0 grant_count 1 hold_count 2 id_count 1 ...
         QUOTA.SETTLE solo 30 {solo}:done -> 1 5
         QUOTA.SETTLE solo 31 {solo}:done -> CONFLICT ...
         QUOTA.RESERVE solo 60 {solo}:open 1 -> 1 5
         QUOTA.SETTLE solo 50 {solo}:open -> 0 15
         QUOTA.RELEASE solo {solo}:brief -> 0 20
         QUOTA.GRANT solo pack 100 -> 0 120",
    );
}

#[test]
fn preserves_expiry_of_holds_and_settlements() {
    let (server, mut client) = start_legacy_server();
    let members: Vec<Vec<u8>> = client.query("ZRANGE {solo}:holds 0 -1");
    let [_header, open, brief] = &members[..] else {
        panic!("{members:?}")
    };
    let now = client.get_time_ms();
    let timed_out = now - 1;
    let deadline = now + 600_437;
    client.send(parse_command("ZADD {solo}:holds").arg(((timed_out, brief), (deadline, open))));
    client.assert_replies(&format!("PEXPIREAT {{solo}}:done {} -> 1", now + 2500));
    run_migrate(&server, SOLO_KEYS, 0);

    client.assert_replies("QUOTA.REMAINGET solo -> 10");
    let earliest = client.get_time_ms();
    let ttl_ms = get_first_item_field(&mut client, "holds", "ttl_ms");
    let latest = client.get_time_ms();
    assert!((earliest + ttl_ms..=latest + ttl_ms).contains(&deadline));
    client.assert_replies("QUOTA.SHOW solo ~> ... id_count 0 ...");
    assert!(client.get_time_ms() >= now + 2500);
}

#[test]
fn preserves_balance_below_held_amount() {
    assert_balance_is_preserved(20);
}

#[test]
fn preserves_zero_balance() {
    assert_balance_is_preserved(0);
}

#[test]
fn preserves_negative_balance() {
    assert_balance_is_preserved(-40);
}

#[test]
fn preserves_balance_near_i64_max() {
    assert_balance_is_preserved(i64::MAX - 30);
}

fn assert_balance_is_preserved(balance: i64) {
    let (server, mut client) = start_legacy_server();
    client.call(&format!("SET solo {balance}"));
    run_migrate(&server, SOLO_KEYS, 0);
    client.assert_replies(&format!(
        "QUOTA.SHOW solo -> balance {balance} held 65 ... grant_count 1 ...
             QUOTA.SETTLE solo 30 {{solo}}:done -> 1 {}
             QUOTA.SETTLE solo 10 {{solo}}:open -> 0 {}",
        balance - 65,
        balance - 15,
    ));
}

#[test]
fn ttl_becomes_grant_expiry_or_idle_timeout() {
    let (server, mut client) = start_legacy_server();
    client.assert_replies("PEXPIREAT solo 4000000000001 -> 1\nEXPIRE {c}ada 90000 -> 1");
    run_migrate(&server, SOLO_KEYS, 0);
    run_migrate(&server, &format!("--journal {ADA_KEYS}"), 0);
    assert_eq!(
        get_first_item_field(&mut client, "grants", "until"),
        4_000_000_001
    );
    let fields: HashMap<String, Value> = client.query("QUOTA.SHOW {c}ada");
    assert!(
        matches!(fields["idle"], Value::Int(89_000..=90_000)),
        "{fields:?}"
    );
    client.assert_replies(
        "TTL solo -> -1
         TTL {c}ada -> -1
         QUOTA.SHOW {c}ada -> ... until nil ...
         QUOTA.SHOW {c}team -> ... idle 0 ...",
    );
}

#[test]
fn debt_does_not_inherit_ttl() {
    let (server, mut client) = start_legacy_server();
    client.assert_replies("SET solo -40 PXAT 4000000000000 -> OK");
    run_migrate(&server, SOLO_KEYS, 0);
    client.assert_replies(
        "QUOTA.SHOW solo -> balance -40 ... name debt total 0 used 40 ... until nil ...
         QUOTA.SETTLE solo 30 {solo}:done -> 1 -105
         QUOTA.GRANT solo pack 100 -> 0 -5",
    );
}

#[test]
fn migrates_team_and_members_in_one_run() {
    assert_team_is_migrated(&[&format!("{ADA_KEYS} {BOB_KEYS}")]);
}

#[test]
fn migrates_team_and_members_in_separate_runs() {
    assert_team_is_migrated(&[ADA_KEYS, BOB_KEYS, ADA_KEYS]);
}

fn assert_team_is_migrated(runs: &[&str]) {
    let (server, mut client) = start_legacy_server();
    runs.iter()
        .for_each(|args| _ = run_migrate(&server, args, 0));
    client.assert_replies(
        "QUOTA.SETTLE {c}ada 40 {c}team 41 {c}ada-done -> 1 660 4418
             QUOTA.SETTLE {c}team 21 {c}bob 20 {c}bob-done -> 1 4418 280
             QUOTA.SETTLE {c}bob 20 {c}team 22 {c}bob-done -> CONFLICT ...
             QUOTA.SETTLE {c}ada 100 {c}team 100 {c}ada-open -> 0 860 4628
             QUOTA.SETTLE {c}bob 100 {c}team 100 {c}bob-open -> 0 380 4738",
    );
}

#[test]
fn reports_settlement_of_already_migrated_accounts() {
    let (server, mut client) = start_legacy_server();
    let ticket: Vec<u8> = client.query("GETDEL {c}ada-done");
    run_migrate(&server, ADA_KEYS, 0);
    client.send(parse_command("SET {c}ada-done").arg(ticket));
    assert_log_matches(
        &run_migrate(&server, ADA_KEYS, 1),
        "{c}ada-done: no account took this settled ticket",
    );
}

#[test]
fn two_leg_settlement_without_holds_keys_stays_idempotent() {
    for runs in [
        &["a a:h b b:h"][..],
        &["b b:h a a:h"],
        &["a a:h", "b b:h"],
        &["b b:h", "a a:h"],
    ] {
        let (server, mut client) = start_legacy_server();
        runs.iter()
            .for_each(|args| _ = run_migrate(&server, args, 0));
        client.assert_replies(
            "QUOTA.SETTLE a 7 b 8 t1 -> 1 93 92\nQUOTA.SETTLE a 8 b 7 t1 -> CONFLICT ...",
        );
    }
}

#[test]
fn preserves_hold_with_missing_or_settled_ticket() {
    let (server, mut client) = start_legacy_server();
    client.assert_replies("DEL {solo}:brief -> 1\nCOPY {solo}:done {solo}:open REPLACE -> 1");
    assert_log_matches(
        &run_migrate(&server, SOLO_KEYS, 0),
        "a hold of 60 has no ticket to name it",
    );
    client.assert_replies(
        "QUOTA.SETTLE solo 30 {solo}:open -> 1 5
         QUOTA.RELEASE solo unnamed-hold-1 -> 0 65
         QUOTA.RELEASE solo unnamed-hold-2 -> 0 70",
    );
}

#[test]
fn journals_only_later_usage_with_total() {
    assert_only_later_usage_is_journaled("--total solo=150", "0 115");
}

#[test]
fn journals_only_later_usage_without_total() {
    assert_only_later_usage_is_journaled("", "1 15");
}

fn assert_only_later_usage_is_journaled(total: &str, after_top_up: &str) {
    // SQL has a total of 150, of which 80 is used. Then a top-up makes it 250.
    let (server, mut client) = start_legacy_server();
    let log = run_migrate(
        &server,
        &format!("--journal --grant tokens {total} {SOLO_KEYS}"),
        0,
    );
    assert_eq!(log.contains("no --total"), total.is_empty());
    assert!(!log.contains("without --journal"));
    client.assert_replies(&format!(
        "QUOTA.SETTLE solo 30 {{solo}}:done -> 1 5
             QUOTA.SHOW solo -> ... journal 1 ... entry_count 0 ...
             QUOTA.SETTLE solo 50 {{solo}}:open -> 0 15
             QUOTA.ENTRIES solo 9 -> ... settle {{solo}}:open 50 ... tokens 0 50 nil
             QUOTA.PENDING 9 -> solo
             QUOTA.OPEN solo JOURNAL IDLE 86400 -> 0 15
             QUOTA.GRANT solo tokens 150 USED 80 VERSION 1 -> ... 15
             QUOTA.GRANT solo tokens 250 USED 80 VERSION 2 -> {after_top_up}"
    ));
}
