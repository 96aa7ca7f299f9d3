//! An edited history is the same, and stays editable, on a replica and after every kind of reload.

use redis::Value;
use test_support::{Client, Config, Server, format_reply};

use crate::replication::start_server_with_aof;

const ACCOUNTS: [&str; 2] = ["a", "b"];
const PERIOD_COUNT: i64 = 3;

/// Sends holds, late events and refunds in each of `PERIOD_COUNT` one-second periods, and once
/// after the last. `a` overruns into a `SOFT` grant and `b` into debt. Returns the first period.
fn populate_histories(client: &mut Client) -> i64 {
    client.assert_replies("QUOTA.OPEN a JOURNAL -> 0 0\nQUOTA.OPEN b JOURNAL -> 0 0");
    let start = client.get_time_ms() / 1000 + 1;
    let schedule = format!("FROM {start} UNTIL {} EVERY 1 SECOND", start + PERIOD_COUNT);
    for account in ACCOUNTS {
        client.assert_replies(&format!(
            "QUOTA.GRANT {account} plan 100 {schedule} ROLLOVER 40 -> 0 ...
             QUOTA.GRANT {account} promo 20 {schedule} SCOPE small -> 0 ...
             QUOTA.GRANT {account} wallet 900 -> 0 ..."
        ));
    }
    client.assert_replies(&format!(
        "QUOTA.GRANT a overage 10 {schedule} SOFT PRIORITY 9 -> 0 ..."
    ));
    for i in 0..=PERIOD_COUNT {
        client.wait_until_time((start + i) * 1000);
        let (amount, previous) = (10 * (i + 1), (i - 1).max(0));
        client.assert_replies(&format!(
            r#"QUOTA.RESERVE a {amount} b {amount} stream 6000 {{"$scope":"small"}} -> ...
               QUOTA.RESERVE a 5 b 5 held{i} 6000 -> 0 ...
               QUOTA.SETTLE a 60 b 60 job{i} -> 0 ...
               QUOTA.SETTLE a 70 b 70 late{i} {{"$time":{start},"$scope":"small"}} -> 0 ...
               QUOTA.REFUND a 25 b 25 job{previous} -> ...
               QUOTA.GRANT b pack{i} 15 -> 0 ..."#
        ));
    }
    client.assert_replies(&format!(
        r#"QUOTA.SETTLE a 8 b 8 held1 -> 0 ...
           QUOTA.RELEASE a b held2 -> 0 ...
           QUOTA.MSETTLE a 1500 large {{"$time":{start}}} b 1500 large {{"$time":{start}}} -> 0 ... 0 -..."#
    ));
    start
}

/// Returns the digest, and each account's available amount and journal.
fn read_state(server: &Server) -> Vec<String> {
    let mut client = server.client();
    let mut state = vec![client.call("DEBUG DIGEST")];
    for account in ACCOUNTS {
        state.push(client.call(&format!("QUOTA.REMAINGET {account}")));
        state.push(client.call(&format!("QUOTA.ENTRIES {account} 1000")));
    }
    state
}

/// Edits the history of a temporary copy of each account. Returns the replies and journaled parts.
fn edit_copies(server: &Server, start: i64) -> Vec<String> {
    let mut client = server.client();
    let mut results = Vec::new();
    for account in ACCOUNTS {
        client.assert_replies(&format!("COPY {account} copy -> 1"));
        for call in [
            "QUOTA.REFUND copy 1500 large",
            r#"QUOTA.SETTLE copy 35 stream {"$scope":"small"}"#,
            &format!(r#"QUOTA.SETTLE copy 90 later {{"$time":{}}}"#, start + 1),
            "QUOTA.REFUND copy 70 late1",
            "QUOTA.RELEASE copy held0",
        ] {
            let reply = client.call(call);
            assert!(reply.starts_with("0 "), "{call}: {reply}");
            results.push(reply);
        }
        let entries: Vec<Vec<Value>> = client.query("QUOTA.ENTRIES copy 1000");
        results.extend(entries.iter().map(|entry| format_reply(&entry[5])));
        client.assert_replies("DEL copy -> 1");
    }
    results
}

#[test]
fn replica_aof_rewrite_and_rdb_have_the_same_history() {
    let mut server = start_server_with_aof();
    let replica = server.add_replica(Config::new(""));
    let start = populate_histories(&mut server.client());
    replica.wait_for_offset_of(&server);
    replica.client().assert_replies("REPLICAOF NO ONE -> OK");
    let capture_state = |server: &Server| (read_state(server), edit_copies(server, start));
    let expected = capture_state(&server);
    assert_eq!(capture_state(&replica), expected, "replica");

    server.restart();
    assert_eq!(capture_state(&server), expected, "AOF");
    for preamble in ["no", "yes"] {
        let mut client = server.client();
        client.assert_replies(&format!(
            "CONFIG SET aof-use-rdb-preamble {preamble} -> OK
             BGREWRITEAOF -> Background..."
        ));
        client.wait_for_aof_rewrite();
        server.restart();
        assert_eq!(capture_state(&server), expected, "preamble {preamble}");
    }
    server.client().assert_replies("SAVE -> OK");
    server.config = Config::new("appendonly no");
    server.restart();
    assert_eq!(capture_state(&server), expected, "RDB");
}
