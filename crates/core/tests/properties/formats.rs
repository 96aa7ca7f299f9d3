//! Golden bytes for format version 3 of changes and dumps. Until that version is released,
//! `QUOTA_UPDATE_GOLDEN=1 cargo test -p redis-quota-core formats` regenerates them.

use crate::golden::assert_script_on_golden;
use crate::keyspace::{Keyspace, dump};
use crate::script::{T, parse};

/// Together with the dumps and maintenance below, these cover every operation that a client can
/// cause.
const COMMANDS: &str = r#"OPEN a JOURNAL REMEMBER 7200 IDLE 86400
OPEN b
LOAD c 100 130
GRANT a plan 100 FROM 2100-01-31T00:00[Asia/Shanghai] EVERY 1 MONTH ROLLOVER 50 VERSION 7
GRANT a pack 500 UNTIL T+9000 PRIORITY 2 USED -5
CHARGE a 120 r1 {"model":"small"}
RESERVE a 50 b 0 r2 600
RESERVE a 25 r3 600
SETTLE a 40 b 40 r2
ACK a 3
REFUND a 30 r1
GRANT a pack 500 UNTIL T PRIORITY 2 VERSION 1
GRANT b hourly 100 FROM T EVERY 1 HOUR SOFT
OPEN b JOURNAL
REMAINDECR b 1
GRANT c plan 10 FROM T EVERY 1 MINUTE
OPEN d JOURNAL
GRANT d plan 100 FROM T EVERY 1 MINUTE ROLLOVER 30
GRANT d promo 40 SCOPE small
CHARGE d 10 r1 {"$scope":"small"}
RESERVE d 50 r2 600 {"$scope":"small"}
wait
RESERVE d 70 r2 600 {"$scope":"small"}
SETTLE d 90 r3 {"$time":T+30}
REFUND d 4 r1
RESERVE d 5 r4 600
RELEASE d r4
LOAD e 100 0 ALERTS 2 -5 20
CHARGE e 80 r1
GRANT e pack 50 UNTIL T+600
OPEN e ALERTS 1 30"#;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn changes_and_dumps_match_golden_bytes() {
    let mut keyspace = Keyspace::default();
    let mut written = String::new();
    let mut now = T * 1000;
    for line in COMMANDS.lines() {
        if line == "wait" {
            now += 60_000;
            continue;
        }
        assert!(
            matches!(
                keyspace.execute(&parse(line), now).get_status(),
                None | Some(0..)
            ),
            "{line}"
        );
        now += 1;
        let (keys, change) = &keyspace.last_change;
        written += &format!("# {line}\nchange {} {}\n", keys.join(" "), hex(change));
    }
    for (key, account) in &keyspace.accounts {
        for part in dump(account) {
            written += &format!("dump {key} {}\n", hex(&part));
        }
    }
    let key_part = keyspace.accounts["e"].dump_key(b"e").unwrap();
    written += &format!("key e {}\n", hex(&key_part));
    for key in ["a", "c", "e"] {
        keyspace.run_maintenance(key, (T + 700) * 1000, 1);
        written += &format!("tidy {key} {}\n", hex(&keyspace.last_change.1));
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/account-format-3.txt");
    if std::env::var_os("QUOTA_UPDATE_GOLDEN").is_some() {
        std::fs::write(path, &written).unwrap();
    }
    assert!(
        written == std::fs::read_to_string(path).unwrap(),
        "the encoding changed to:\n{written}"
    );
}

#[test]
fn format_2_golden_bytes_load() {
    assert_script_on_golden(
        include_str!("../account-format-2.txt"),
        "wait 1
         CHARGE a 120 r1 -> 1 0
         SETTLE b 40 a 40 r2 -> 1 59 0
         REMAINGET c -> -20
         SETTLE a 25 r3 -> 0 0",
    );
}
