//! A migration is irreversible, so invalid arguments are corrected or rejected before any write.

use test_support::Config;

use crate::{ADA_KEYS, SOLO_KEYS, assert_log_matches, run_migrate, start_legacy_server};

#[test]
fn dry_run_reports_without_writing() {
    let (server, mut client) = start_legacy_server();
    run_migrate(&server, ADA_KEYS, 0);
    client.assert_replies("SET broken 1.5 -> OK");
    let before = client.snapshot_keyspace();
    let args = format!("--dry-run {SOLO_KEYS} {ADA_KEYS}");
    let log = run_migrate(&server, &args, 0);
    assert_log_matches(
        &log,
        "solo: would be an account; available 5, holds 2, settled 1",
    );
    assert_log_matches(&log, "{c}ada: already an account...tickets not recognized");
    assert_log_matches(
        &run_migrate(&server, &format!("{args} broken broken:h"), 1),
        "not an integer",
    );
    assert_eq!(client.snapshot_keyspace(), before);
}

#[test]
fn wrong_holds_key_error_names_expected_key() {
    let (server, mut client) = start_legacy_server();
    let assert_rejected = |args: &str, expected_key: &str| {
        let log = run_migrate(&server, &format!("{args} a a:h"), 1);
        assert_log_matches(
            &log,
            &format!("a ticket says its holds key is {expected_key}"),
        );
    };
    let before = client.snapshot_keyspace();
    assert_rejected("solo {solo}:hold", "{solo}:holds");
    assert_rejected("{c}ada ada/h {c}team {c}team/holds", "{c}ada/holds");
    assert_rejected(
        "{c}team team/h {c}ada ada/h",
        "{c}ada/holds...{c}team/holds",
    );
    assert_rejected(
        "{c}ada {c}team/holds {c}team {c}ada/holds",
        "{c}ada/holds...{c}team/holds",
    );
    assert_rejected("b b:holds", "b:h");
    assert_eq!(client.snapshot_keyspace(), before);

    client.assert_replies("DEL {solo}:holds {solo}:open {solo}:brief -> 3");
    assert_rejected("solo solo:holds", "{solo}:holds");
}

#[test]
fn rejects_holds_key_of_another_balance() {
    let (server, mut client) = start_legacy_server();
    client.assert_replies("SET idle 500 -> OK");
    assert_log_matches(
        &run_migrate(&server, "idle {solo}:holds", 1),
        "a hold on another balance",
    );
    client.assert_replies("GET idle -> 500");
    assert_log_matches(
        &run_migrate(&server, "idle idle:holds", 0),
        "available 500, holds 0, settled 0",
    );
}

#[test]
fn accepts_three_legs_in_any_order_or_separate_runs() {
    for runs in [
        &["z z:h y y:h x x:h"][..],
        &["y y:h solo {solo}:holds z z:h x x:h"],
        &["z z:h", "x x:h", "y y:h", "x x:h"],
    ] {
        let (server, mut client) = start_legacy_server();
        runs.iter()
            .for_each(|args| _ = run_migrate(&server, args, 0));
        client.assert_replies("QUOTA.SETTLE x 1 y 2 z 3 t3 -> 1 99 98 97");
    }
}

#[test]
fn exceeding_search_limit_warns_and_matches_ordered_legs() {
    let (server, mut client) = start_legacy_server();
    let idle: Vec<_> = (0..1500).map(|i| format!("idle{i} idle{i}:h")).collect();
    assert_log_matches(
        &run_migrate(&server, &format!("{} a a:h b b:h", idle.join(" ")), 0),
        "too many keys",
    );
    client.assert_replies("QUOTA.SETTLE a 7 b 8 t1 -> 1 93 92");
}

#[test]
fn total_without_journal_logs_warning() {
    let (server, _) = start_legacy_server();
    let log = run_migrate(&server, &format!("--total solo=150 {SOLO_KEYS}"), 0);
    assert_log_matches(&log, "--total without --journal");
}

#[test]
fn reports_and_skips_invalid_balances() {
    for (corruption, expected_message) in [
        ("DEL solo", "missing but has live holds"),
        ("SET solo 1.5", "not an integer"),
        ("SET solo -9223372036854775808", ""),
        ("COPY {solo}:holds solo REPLACE", "it is a zset"),
        ("SET {solo}:holds 1", "{solo}:holds: it is a string"),
        ("ZPOPMAX {solo}:holds", "corrupt"),
        ("ZPOPMIN {solo}:holds", "corrupt"),
    ] {
        let (server, mut client) = start_legacy_server();
        client.call(corruption);
        let before = client.call("DEBUG DIGEST-VALUE solo");
        let log = run_migrate(&server, &format!("{SOLO_KEYS} {ADA_KEYS}"), 1);
        assert_log_matches(&log, &format!("solo: not migrated...{expected_message}"));
        assert_eq!(client.call("DEBUG DIGEST-VALUE solo"), before);
        client.assert_replies("TYPE {c}team -> quota-acc");
    }
}

#[test]
fn reports_overlong_ticket_name_and_migrates_balance() {
    let (server, mut client) = start_legacy_server();
    client.call(&format!("RENAME {{solo}}:done {}", "n".repeat(257)));
    let log = run_migrate(&server, SOLO_KEYS, 1);
    assert_log_matches(&log, "nnn: this ticket's name is not an id");
    client.assert_replies("TYPE solo -> quota-acc");
}

#[test]
fn invalid_arguments_and_server_errors_write_nothing() {
    let (server, mut client) = start_legacy_server();
    let before = client.snapshot_keyspace();
    for (args, exit_code, expected_message) in [
        ("solo", 1, "give each balance with its holds key"),
        ("{solo}:holds solo", 1, "Are the two swapped?"),
        ("{solo}:holds gone", 1, "Are the two swapped?"),
        ("--total sole=1 solo {solo}:holds", 1, "names sole"),
        ("--total 150 solo {solo}:holds", 2, "the balance's key, ="),
        ("--grant debt solo {solo}:holds", 1, "--grant"),
        ("nobody nobody:holds", 0, "nobody: missing"),
    ] {
        assert_log_matches(&run_migrate(&server, args, exit_code), expected_message);
    }
    client.assert_replies("ACL SETUSER default -quota.apply -> OK");
    let log = run_migrate(&server, SOLO_KEYS, 1);
    assert_log_matches(&log, "solo: not migrated...no permissions");
    assert_eq!(client.snapshot_keyspace(), before);

    let without_module = Config::new("").without_module().start();
    let log = run_migrate(&without_module, SOLO_KEYS, 1);
    assert_log_matches(&log, "upgrade its module first");
}
