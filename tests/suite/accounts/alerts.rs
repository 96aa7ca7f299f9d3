//! `ALERTS`: its syntax, keyspace event and journal entry. The core crate tests when it fires.

use redis::PushKind;
use test_support::{Config, Server, wait_until};

use crate::assert_replies;
use crate::builtin::create_push_listener;

const NOTIFY_CONFIG: &str = "notify-keyspace-events Ed";

/// Returns a function that drains the keys for which `server` has fired `quota.alert`.
fn create_alert_listener(server: &Server) -> impl FnMut() -> String + use<> {
    const CHANNEL: &str = "__keyevent@0__:quota.alert";
    let mut drain =
        create_push_listener(server, &format!("SUBSCRIBE {CHANNEL}"), PushKind::Message);
    move || drain().concat().replace(CHANNEL, "").trim().into()
}

#[test]
fn alerts_option_is_validated_and_shown() {
    assert_replies(
        "QUOTA.OPEN a ALERTS 9 1 2 3 4 5 6 7 8 9 -> ERR the count of ALERTS ... must be from 0 to 8, got 'ALERTS' '9'
         QUOTA.OPEN a ALERTS 200 -> ERR the count of ALERTS count [threshold ...] must be ...
         QUOTA.OPEN a ALERTS 2 5 -> ERR syntax error: a threshold of ALERTS is missing...
         QUOTA.OPEN a ALERTS 1 80% -> ERR a threshold of ALERTS is not an integer ...
         QUOTA.OPEN a ALERTS 1 5 6 -> ERR syntax error: unexpected argument ...
         QUOTA.OPEN a ALERTS 0 ALERTS 0 -> ERR syntax error: ALERTS is given twice
         EXISTS a -> 0
         QUOTA.OPEN a alerts 4 0 -5 200 0 REMEMBER 60 -> 0 0
         QUOTA.OPEN a ALERTS 3 200 0 -5 -> 1 0
         QUOTA.OPEN a JOURNAL -> 0 0
         QUOTA.LOAD a 9 0 ALERTS 1 7 -> 1 0
         QUOTA.SHOW a -> ... alerts 200 0 -5
         QUOTA.OPEN a ALERTS 0 -> 0 0
         QUOTA.OPEN a ALERTS 0 -> 1 0",
    );
}

#[test]
fn every_command_that_lowers_the_balance_fires_on_primary_and_replica() {
    let server = Config::new(NOTIFY_CONFIG).start();
    let replica = server.add_replica(Config::new(NOTIFY_CONFIG));
    let mut listeners = [&server, &replica].map(create_alert_listener);
    let mut client = server.client();
    for (line, expected_keys) in [
        ("QUOTA.CHARGE a 49 r1", ""),
        ("QUOTA.CHARGE a 50 b 500 r1", ""),
        ("QUOTA.RESERVE a 100 r1 60", ""),
        ("QUOTA.CLOSE b", ""),
        ("QUOTA.CHARGE a 50 r1", "a"),
        ("QUOTA.CHARGE a 1 b 100 r1", "b"),
        ("QUOTA.SETTLE a 500 b 500 r1", "a b"),
        ("QUOTA.REMAINDECR a 50", "a"),
        ("QUOTA.MCHARGE a 50 r1 '' b 1 r2 '' a 1 r3 ''", "a"),
        ("QUOTA.MSETTLE a 1 r1 '' b 30 r2 '' b 30 r3 ''", "b"),
        ("QUOTA.GRANT a quota 50 VERSION 1", "a"),
    ] {
        client.assert_replies(
            "FLUSHALL -> OK
             QUOTA.OPEN a ALERTS 2 50 0 -> 0 0
             QUOTA.GRANT a quota 100 -> 0 100
             QUOTA.LOAD b 100 0 ALERTS 2 50 0 -> 0 100",
        );
        client.call(line);
        replica.wait_for_digest_of(&server);
        for list_keys in &mut listeners {
            assert_eq!(list_keys(), expected_keys, "{line}");
        }
    }
}

#[test]
fn alert_entry_follows_its_cause_and_close_drops_the_setting() {
    assert_replies(
        "QUOTA.LOAD a 100 0 ALERTS 2 20 0 -> 0 100
         QUOTA.SETTLE a 103 r1 -> 0 -3
         QUOTA.ENTRIES a 9 -> ... settle r1 103 ... alert ... nil 20 -3 ... alert ... nil 0 -3
         QUOTA.CLOSE a -> 0 0
         QUOTA.LOAD a 100 0 -> 0 100
         QUOTA.CHARGE a 100 r2 -> 0 0
         QUOTA.ENTRIES a 9 -> ... close ... charge r2 100 ... quota 0 100 nil",
    );
}

#[test]
fn expiry_fires_without_a_call_also_after_a_reload() {
    let server = Config::new(NOTIFY_CONFIG).start();
    let mut list_keys = create_alert_listener(&server);
    let mut client = server.client();
    let mut until = 0;
    wait_until("the accounts are reloaded before the expiry", || {
        until = client.get_time_ms() / 1000 + 2;
        client.assert_replies(&format!(
            "FLUSHALL -> OK
             QUOTA.OPEN a ALERTS 1 0 -> 0 0
             QUOTA.OPEN b JOURNAL ALERTS 1 0 -> 0 0
             QUOTA.GRANT a pack 5 UNTIL {until} -> 0 ...
             QUOTA.GRANT b pack 5 UNTIL {until} -> 0 ...
             DEBUG RELOAD -> OK"
        ));
        list_keys();
        client.get_time_ms() / 1000 < until
    });
    let mut keys = Vec::new();
    wait_until("both accounts have fired", || {
        keys.extend(list_keys().split_whitespace().map(String::from));
        keys.len() >= 2
    });
    client.assert_replies(&format!(
        "QUOTA.SETTLE a 0 b 0 r1 -> 0 0 0
         QUOTA.ENTRIES b 9 -> ... alert {until}:0 0 {until}000 ...nil 0 0
         QUOTA.SHOW b -> ... entry_count 2 ..."
    ));
    keys.sort();
    assert_eq!((keys.join(" "), list_keys()), ("a b".into(), String::new()));
}
