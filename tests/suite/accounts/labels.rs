//! The labels of a charge, a settlement or a refund.

use redis::Value;
use test_support::{Server, matches_pattern, parse_command};

use super::{FUNDED_ACCOUNT_SCRIPT, assert_funded_replies};

#[test]
fn labels_are_journaled_but_not_part_of_request_identity() {
    assert_funded_replies(
        r#"QUOTA.OPEN a JOURNAL -> 0 100
           QUOTA.OPEN b JOURNAL -> 0 0
           QUOTA.CHARGE a 10 r1 {"model":"small"} -> 0 90
           QUOTA.CHARGE a 10 r1 {"model":"large"} -> 1 90
           QUOTA.CHARGE a 10 r1 -> 1 90
           QUOTA.SETTLE a 5 b 6 r2 {"tokens":812} -> 0 85 -6
           QUOTA.REFUND a 4 r1 {} -> 0 89
           QUOTA.CHARGE a 1 r3 -> 0 88
           DEBUG RELOAD -> OK
           QUOTA.ENTRIES a 9 -> ... plan 0 10 {"model":"small"} ... plan 0 5 {"tokens":812} ... plan 0 -4 {} ... plan 0 1 nil
           QUOTA.ENTRIES b 9 -> ... debt 0 6 {"tokens":812}
           COMMAND GETKEYS QUOTA.SETTLE a 5 b 6 r2 {} -> a b"#,
    );
}

#[test]
fn missing_amount_is_not_parsed_as_labels() {
    assert_funded_replies(
        "QUOTA.CHARGE a 1 b r1 -> ERR ...JSON...
         QUOTA.SETTLE a 1 b r1 -> ERR ...JSON...
         QUOTA.REFUND a 1 b r1 -> ERR ...JSON...
         QUOTA.RESERVE a 1 b r1 60 -> ERR ...amount...
         QUOTA.SHOW a -> ... available 100 ... id_count 0 ...",
    );
}

#[test]
fn labels_are_a_json_object_of_up_to_1024_bytes_stored_verbatim() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(&format!(
        "{FUNDED_ACCOUNT_SCRIPT}QUOTA.OPEN a JOURNAL -> 0 100"
    ));
    let build_labels = |length: usize| format!(r#"{{"k":"{}"}}"#, "x".repeat(length - 8));
    let charge = |id: usize, labels: &[u8]| {
        parse_command("QUOTA.CHARGE a 1")
            .arg(id)
            .arg(labels)
            .clone()
    };

    let reply = client.send(&charge(0, build_labels(1025).as_bytes()));
    assert!(matches_pattern(&reply, "ERR ...1024..."), "{reply}");
    let invalid_labels: [&[u8]; 9] = [
        b"",
        b"[]",
        b"7",
        b"null",
        b"{",
        b"{}{}",
        b"{model:1}",
        br#"{"a":1,}"#,
        b"{\"a\":\"\xff\"}",
    ];
    for labels in invalid_labels {
        let reply = client.send(&charge(0, labels));
        assert!(
            matches_pattern(&reply, "ERR ...JSON..."),
            "{labels:?}: {reply}"
        );
    }

    let nested = format!(r#"{{"a":{}{}}}"#, "[".repeat(50), "]".repeat(50));
    let valid_labels = [
        &build_labels(1024),
        &nested,
        " { \"größe\" : [1.5, null] }\n",
    ];
    for (id, labels) in valid_labels.into_iter().enumerate() {
        assert!(
            client
                .send(&charge(id, labels.as_bytes()))
                .starts_with("0 ")
        );
        let entries: Vec<Vec<Value>> = client.query("QUOTA.ENTRIES a 9");
        assert_eq!(entries[id][6], Value::BulkString(labels.into()));
    }
}
