//! `QUOTA.SHOW`.

use std::collections::HashMap;

use redis::Value;
use test_support::{Server, parse_command};

use super::{FUNDED_ACCOUNT_SCRIPT, assert_funded_replies, run_timeline};

#[test]
fn show_returns_totals_settings_counts_grants_and_holds() {
    run_timeline(&[(
        0,
        "QUOTA.SHOW a -> nil
         QUOTA.OPEN a JOURNAL REMEMBER 600 IDLE 900 ALERTS 2 0 5 -> 0 0
         QUOTA.GRANT a plan 100 FROM T-90 UNTIL T+600 EVERY 1 MINUTE SOFT ROLLOVER 9 PRIORITY 3 VERSION 7 -> 0 100
         QUOTA.CHARGE a 30 r1 -> 0 70
         QUOTA.RESERVE a 20 r2 600 -> 0 50
         QUOTA.SHOW a -> balance 70 held 20 available 50 journal 1 remember 600 idle 900 \
            grant_count 1 hold_count 1 id_count 1 entry_count 2 \
            grants name plan total 100 used 30 period T-30 renews T+30 live 1 \
            from T-90 until T+600 priority 3 version 7 every 60 SECOND zone UTC \
            soft 1 rollover 9 carried 0 scope nil \
            holds id r2 amount 20 ttl_ms ... kept 0 debt 0 kept 0 alerts 5 0",
    )]);
}

#[test]
fn show_sorts_grants_by_consumption_order_and_holds_by_expiry() {
    assert_funded_replies(
        "QUOTA.GRANT a overage 1 UNTIL 9000000000 PRIORITY 1 -> 0 101
         QUOTA.GRANT a late 1 UNTIL 9000000001 -> 0 102
         QUOTA.GRANT a soon 1 UNTIL 9000000000 -> 0 103
         QUOTA.GRANT a weekly 1 FROM 1700000000 EVERY 1 WEEK -> 0 104
         QUOTA.GRANT a Wallet 1 -> 0 105
         QUOTA.GRANT a future 1 FROM 9000000000 -> 0 105
         QUOTA.GRANT a exhausted 1 USED 1 -> 0 105
         QUOTA.GRANT a ended 1 UNTIL 1700000000 -> 0 105
         QUOTA.RESERVE a 1 first 600 -> 0 104
         QUOTA.RESERVE a 1 second 900 -> 0 103
         QUOTA.RESERVE a 1 first 9000 -> 1 103
         QUOTA.SHOW a -> ... weekly ... soon ... late ... Wallet ... plan ... overage ... ended ... exhausted ... future ... second ... first ...",
    );
}

#[test]
fn show_limit_defaults_to_100() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a -> 0 0");
    let lines = |i| {
        [
            format!("QUOTA.GRANT a g{i} 1"),
            format!("QUOTA.RESERVE a 1 r{i} 600"),
        ]
    };
    client.pipeline((0..120).flat_map(lines).map(|line| parse_command(&line)));
    for (limit, expected_count) in [("", 100), ("limit 1", 1), ("LIMIT 10000", 120)] {
        let map: HashMap<String, Value> = client.query(&format!("QUOTA.SHOW a {limit}"));
        for (list, count) in [("grants", "grant_count"), ("holds", "hold_count")] {
            assert_eq!(
                map[list].as_sequence().unwrap().len(),
                expected_count,
                "{limit}"
            );
            assert_eq!(map[count], Value::Int(120));
        }
    }
}

#[test]
fn show_returns_maps_in_resp3_and_flat_arrays_in_resp2() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(&format!(
        "{FUNDED_ACCOUNT_SCRIPT}QUOTA.RESERVE a 1 r1 600 -> 0 99"
    ));
    for (protocol, expects_maps) in [(2, false), (3, true)] {
        client.call(&format!("HELLO {protocol}"));
        let reply: Value = client.query("QUOTA.SHOW a");
        let map: HashMap<String, Value> = redis::from_redis_value_ref(&reply).unwrap();
        let [grant, hold] = ["grants", "holds"].map(|list| &map[list].as_sequence().unwrap()[0]);
        assert_eq!(
            [&reply, grant, hold].map(|v| matches!(v, Value::Map(_))),
            [expects_maps; 3]
        );
        let grant: HashMap<String, Value> = redis::from_redis_value_ref(grant).unwrap();
        assert_eq!(
            (&grant["period"], &grant["renews"]),
            (&Value::Int(0), &Value::Nil)
        );
    }
}
