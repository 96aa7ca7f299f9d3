//! The syntax and errors of `$time`, `$scope`, `$upto` and `SCOPE`.

use test_support::{Server, matches_pattern, parse_command};

use super::{FUNDED_ACCOUNT_SCRIPT, assert_funded_replies, run_timeline};

/// Each command that takes labels, up to its labels, and the reserved labels that it supports. The
/// first item of each batch is valid.
const COMMANDS: [(&str, &[&str]); 6] = [
    ("QUOTA.CHARGE a 1 r1", &["$scope"]),
    ("QUOTA.RESERVE a 1 r2 600", &["$scope", "$upto"]),
    ("QUOTA.SETTLE a 1 r3", &["$scope", "$time"]),
    ("QUOTA.REFUND a 1 charged", &[]),
    ("QUOTA.MCHARGE a 1 r4 {} a 1 r5", &["$scope"]),
    ("QUOTA.MSETTLE a 1 r6 {} a 1 r7", &["$scope", "$time"]),
];

const VALID_VALUES: [(&str, &str); 3] = [
    ("$scope", r#""small""#),
    ("$time", "1800000000"),
    ("$upto", "true"),
];

/// Sends `command` with `labels` to a new account. If `error_label` is given, asserts an error that
/// names it and changes nothing, and otherwise success.
#[track_caller]
fn assert_outcome(server: &Server, command: &str, labels: &str, error_label: Option<&str>) {
    let mut client = server.client();
    client.assert_replies(&format!(
        "FLUSHALL -> OK\n{FUNDED_ACCOUNT_SCRIPT}QUOTA.CHARGE a 1 charged -> 0 99"
    ));
    let before = client.snapshot_keyspace();
    let reply = client.send(parse_command(command).arg(labels));
    let pattern = error_label.map_or("0 ...".into(), |label| format!("ERR ...{label}..."));
    assert!(
        matches_pattern(&reply, &pattern),
        "{command} {labels}: {reply}"
    );
    let is_unchanged = client.snapshot_keyspace() == before;
    assert_eq!(is_unchanged, error_label.is_some(), "{command} {labels}");
}

#[test]
fn each_command_accepts_only_its_labels_even_if_escaped() {
    let server = Server::start();
    for (command, supported) in COMMANDS {
        for (label, value) in VALID_VALUES {
            let error_label = (!supported.contains(&label)).then_some(label);
            let last_byte = label.as_bytes()[label.len() - 1];
            for name in [
                label.into(),
                label.replace('$', r"\u0024"),
                format!(r"{}\u{last_byte:04X}", &label[..label.len() - 1]),
            ] {
                let labels = format!(r#" {{ "model": "x", "{name}" : {value} }}"#);
                assert_outcome(&server, command, &labels, error_label);
            }
        }
    }
}

#[test]
fn invalid_values_and_duplicates_are_errors_that_name_the_label() {
    let server = Server::start();
    let long_scope = format!(r#""{}x""#, "é".repeat(64));
    let invalid_values: [&[&str]; 3] = [
        &["7", "true", r#""""#, &long_scope],
        &[
            "true",
            "-1",
            "0",
            "1800000000.5",
            "18e8",
            "1800000000000",
            r#""now""#,
            r#""2027-01-31T00:00""#,
        ],
        &["1", r#""true""#],
    ];
    for (command, _) in COMMANDS {
        for ((label, valid), invalid) in VALID_VALUES.into_iter().zip(invalid_values) {
            let duplicate = format!(r#"{valid},"{label}":{valid}"#);
            let escaped_duplicate = duplicate.replace('$', r"\u0024");
            let common = ["null", "[]", "{}", &duplicate, &escaped_duplicate];
            for value in invalid.iter().chain(&common) {
                let labels = format!(r#"{{"{label}":{value}}}"#);
                assert_outcome(&server, command, &labels, Some(label));
            }
        }
        assert_outcome(&server, command, r#"{"$scope":"small""#, Some("JSON"));
    }
}

#[test]
fn only_exact_top_level_names_are_reserved() {
    let server = Server::start();
    for (command, _) in COMMANDS {
        for labels in [
            r#"{"nested":{"$time":null,"$scope":7},"list":[{"$upto":1}]}"#,
            r#"{"$times":1,"$":2,"scope":3,"\\u0024upto":4}"#,
            r#"{"price":"$time","price":"$5"}"#,
        ] {
            assert_outcome(&server, command, labels, None);
        }
    }
}

#[test]
fn scope_is_compared_after_unescaping_and_journaled_verbatim() {
    let scope = "é".repeat(64);
    assert_funded_replies(&format!(
        r#"QUOTA.OPEN a JOURNAL -> 0 100
           QUOTA.GRANT a promo 50 SCOPE a/é -> 0 100
           QUOTA.GRANT a long 7 scope {scope} -> 0 100
           QUOTA.CHARGE a 10 r1 {{"\u0024scope":"a\/\u00e9"}} -> 0 140
           QUOTA.MCHARGE a 1 r2 {{"$scope":"A/é"}} a 1 r3 {{"$scope":"{scope}"}} a 1 r4 '' -> 0 99 0 105 0 98
           QUOTA.CHARGE a 10 r1 -> 1 98
           QUOTA.SHOW a -> balance 98 ... name promo total 50 used 10 ... scope a/é ... name plan ... scope nil ...
           QUOTA.ENTRIES a 9 -> ... promo 0 50 ... a/é ... promo 0 10 {{"\u0024scope":"a\/\u00e9"}} ..."#
    ));
}

#[test]
fn reserve_takes_labels_in_place_of_upto() {
    assert_funded_replies(
        r#"QUOTA.OPEN b -> 0 0
           QUOTA.GRANT a promo 50 SCOPE small -> 0 100
           QUOTA.RESERVE a 500 r1 600 {"$upto":false} -> -2 1 100
           QUOTA.RESERVE a 5 r1 600 UPTO {} -> ERR ...
           QUOTA.RESERVE a 5 r1 600 {} UPTO -> ERR ...
           QUOTA.RESERVE a 5 r1 {} -> ERR ...
           QUOTA.RESERVE a 5 r1 600 [] -> ERR ...
           QUOTA.RESERVE a 5 b 0 r1 600 {"$upto":true} -> ERR ...one account...
           QUOTA.RESERVE a 5 r1 600 UPTO {"$scope":"small"} -> ERR ...$upto...
           QUOTA.RESERVE a 5 r1 600 {"$Scope":"small"} -> ERR ...lower case...
           QUOTA.RESERVE a 5 b 0 r1 600 {"$scope":"small"} -> 0 145 0
           QUOTA.RESERVE a 5 r1 600 -> CONFLICT ...
           QUOTA.RESERVE a 5 r1 600 {"$scope":"large"} -> CONFLICT ...
           QUOTA.RESERVE a 500 r1 600 {"$scope":"small","$upto":true} -> 1 150
           QUOTA.SHOW a -> balance 100 held 100 available 0 ... kept 50 debt 0 kept 50...
           COMMAND GETKEYS QUOTA.RESERVE a 5 r1 600 {"$upto":true} -> a
           COMMAND GETKEYS QUOTA.RESERVE a 5 b 6 r1 600 {"$scope":"small"} -> a b
           COMMAND GETKEYS QUOTA.MSETTLE a 5 r1 {"$time":1800000000} b 6 r2 {} -> a b"#,
    );
}

#[test]
fn invalid_or_changed_scope_of_a_grant_is_an_error() {
    assert_funded_replies(&format!(
        "QUOTA.GRANT a promo 5 SCOPE -> ERR ...
         QUOTA.GRANT a promo 5 SCOPE '' -> ERR ...128...
         QUOTA.GRANT a promo 5 SCOPE {} -> ERR ...128...
         QUOTA.GRANT a promo 5 SCOPE x SCOPE x -> ERR ...SCOPE...
         QUOTA.GRANT a promo 5 SCOPE x FROM 1700000000 EVERY 1 DAY SOFT -> ERR ...SOFT...
         QUOTA.GRANT a debt 0 SCOPE x -> ERR ...SCOPE...
         QUOTA.GRANT a promo 5 SCOPE x -> 0 100
         QUOTA.GRANT a promo 5 SCOPE x -> 1 100
         QUOTA.GRANT a promo 5 SCOPE y -> CONFLICT ...
         QUOTA.GRANT a promo 5 SCOPE y VERSION 1 -> CONFLICT ...SCOPE...
         QUOTA.GRANT a promo 5 VERSION 1 -> CONFLICT ...SCOPE...
         QUOTA.GRANT a plan 100 SCOPE x VERSION 1 -> CONFLICT ...SCOPE...
         QUOTA.GRANT a promo 9 SCOPE x VERSION 1 -> 0 100",
        "x".repeat(129)
    ));
}

#[test]
fn only_times_before_the_history_count_as_too_late() {
    run_timeline(&[
        (
            0,
            "QUOTA.OPEN a -> 0 0
             QUOTA.GRANT a plan 100 FROM T EVERY 2 SECONDS -> 0 100",
        ),
        (
            2,
            r#"QUOTA.SETTLE a 1 in-history {"$time":T+1} -> 0 100
               QUOTA.SETTLE a 1 present {"$time":T+2} -> 0 99
               QUOTA.SETTLE a 1 future {"$time":"2100-01-01T00:00[Asia/Shanghai]"} -> 0 98
               QUOTA.SETTLE a 1 first-second {"$time":T} -> 0 97
               QUOTA.SETTLE a 1 old {"$time":"2020-01-01T00:00:00+08:00"} -> 0 96"#,
        ),
    ]);

    assert_funded_replies(
        r#"QUOTA.SETTLE a 1 future {"$time":4102444800} -> 0 99
           INFO quota -> ...quota_settled_too_late:0...
           QUOTA.SETTLE a 1 old {"$time":"1600000000"} -> 0 98
           QUOTA.SETTLE a 1 old {"$time":1600000000} -> 1 98
           QUOTA.SETTLE missing 1 old {"$time":1600000000} -> -1 1 0
           INFO quota -> ...quota_settled_too_late:1...
           QUOTA.MSETTLE a 1 r1 {"$time":1600000000} a 1 r1 {"$time":1600000000} a 1 r2 {"$time":1600000000} a 1 r3 '' -> 0 97 1 97 0 96 0 95
           INFO quota -> ...quota_settled_too_late:3..."#,
    );
}
