//! The public key names.

use std::collections::HashSet;

use redis_quota::keys;
use test_support::{Cluster, Config, parse_command};

/// The Go example checks its own helpers against the same file.
#[test]
fn key_names_match_the_published_fixture() {
    let balance = keys::remain(7, 1);
    let names = [
        balance.clone(),
        keys::remain(i64::MIN, i64::MAX),
        keys::daily("chat", 7, 20270102).unwrap(),
        keys::unread(7),
        keys::receipt(&balance, "req-9"),
    ];
    assert_eq!(names.join("\n") + "\n", include_str!("../key-names.txt"));
    assert_eq!(
        keys::receipt("{team:7}:budget", "9"),
        "{team:7}:budget/receipt:9"
    );
}

#[test]
fn daily_key_requires_a_valid_date() {
    for date in [20240229, 20000229, 20271231, 99991231] {
        assert!(keys::daily("m", 1, date).is_ok(), "{date}");
    }
    for date in [
        20270229,
        21000229,
        20270431,
        20271301,
        20270100,
        270102,
        0,
        -20270102,
        i64::MAX,
    ] {
        assert_eq!(keys::daily("m", 1, date), Err(keys::InvalidDate(date)));
    }
}

#[test]
fn receipt_keys_are_unique_and_share_the_counter_slot() {
    let cluster = Cluster::start(&Config::new(""), 1);
    let mut client = cluster.nodes[0].client();
    // Every name of up to five of these characters.
    let mut counters = vec![String::new()];
    for i in 0..1 + 3 + 9 + 27 + 81 {
        let longer = ['{', '}', 'a'].map(|last| format!("{}{last}", counters[i]));
        counters.extend(longer);
    }
    let mut seen = HashSet::new();
    for (counter, id) in counters.iter().zip(["9", "{x}", "}"].iter().cycle()) {
        let mut slot = |key: &str| client.send(parse_command("CLUSTER KEYSLOT").arg(key));
        let key = keys::receipt(counter, id);
        assert_eq!(slot(&key), slot(counter), "{key} beside {counter}");
        assert!(
            seen.insert(key.strip_suffix(id).unwrap().to_owned()),
            "{counter} shares a key"
        );
    }
}
