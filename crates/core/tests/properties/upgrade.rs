//! Compatibility with accounts stored by 0.2.0, and with changed time zone rules.

use quota_core::codec::{self, Buffer};

use crate::golden::{apply_replicated, assert_script_on_golden, read_golden_lines};
use crate::keyspace::{Keyspace, dump, entries, load};
use crate::script::{assert_script_on, build_keyspace};

const STORED: &str = include_str!("../accounts-of-0.2.0.txt");

#[track_caller]
fn assert_script(script: &'static str) {
    assert_script_on_golden(STORED, script);
}

#[test]
fn v1_stream_and_dumps_load_the_same_accounts() {
    let streamed = apply_replicated(read_golden_lines(STORED, "change"));
    let mut waiting = Vec::new();
    for (keys, part) in read_golden_lines(STORED, "dump") {
        let account = load(&[part]).unwrap();
        assert_eq!(dump(&account), dump(&streamed.accounts[keys[0]]));
        for entry in entries(&account) {
            waiting.push(format!(
                "{} {} {} {}",
                keys[0], entry.kind, entry.id, entry.amount
            ));
        }
    }
    let expected = [
        "overrun settle r1 150",
        "unmoved settle r1 70",
        "moved settle r1 70",
        "moved charge r2 10",
        "holding charge r3 5",
    ];
    assert_eq!(waiting, expected);
}

#[test]
fn v1_retries_replay_and_other_requests_conflict() {
    assert_script(
        "SETTLE unmoved 70 r1 -> 1 40
         SETTLE unmoved 71 r1 -> CONFLICT
         CHARGE holding 5 ended 5 r3 -> 1 25 41
         REFUND ended 3 r4 -> 1 41
         REFUND ended 4 r4 -> CONFLICT
         RESERVE holding 80 r1 60 -> 1 25
         GRANT overrun plan 100 FROM T EVERY 1 MINUTE -> 1 0",
    );
}

#[test]
fn v1_charges_are_fully_refundable() {
    assert_script(
        "REFUND overrun 150 r1 -> 0 100
         SHOW overrun -> plan 0
         REFUND unmoved 70 r1 -> 0 110
         SHOW unmoved -> plan 0, wallet 0
         REFUND moved 70 r1 -> 0 90
         REFUND ended 5 holding 5 r3 -> 0 46 30",
    );
}

#[test]
fn v1_account_is_rebalanced_in_the_present() {
    assert_script(
        "wait 600
         SHOW unmoved -> plan 60, wallet 10
         REMAINGET unmoved -> 40
         REMAINGET overrun -> 100
         REMAINGET holding -> -30
         SETTLE unmoved 0 r-first -> 0 40
         LEDGER unmoved -> plan@600 60, wallet 10",
    );
}

#[test]
fn current_rules_apply_from_the_first_write() {
    assert_script(
        "SETTLE unmoved 0 holding 0 ended 0 overrun 0 r-first -> 0 40 25 41 0
         wait 60
         REMAINGET unmoved -> 100
         REMAINGET overrun -> 100
         SETTLE holding 40 r2 -> 0 25
         SHOW holding -> promo 45, wallet 0",
    );
}

/// Loads `part` with the zone name `old` replaced by `new`, which simulates changed zone rules.
fn with_zone(part: &[u8], old: &str, new: &str) -> Keyspace {
    let (version, content) = codec::verify_checksum(part, 0).unwrap();
    let mut content = content.to_vec();
    while let Some(at) = content
        .windows(old.len())
        .position(|name| name == old.as_bytes())
    {
        content[at..at + old.len()].copy_from_slice(new.as_bytes());
    }
    let mut encoded = Buffer::new();
    codec::write_version(&mut encoded, version);
    encoded.extend_from_slice(&content);
    codec::append_checksum(&mut encoded, 0);
    apply_replicated([(vec!["zoned"], encoded.to_vec())].into_iter())
}

/// Libreville is an hour ahead of UTC, as older rules had Casablanca in these months.
#[test]
fn period_does_not_restart_when_the_zone_offset_decreases() {
    let today = build_keyspace(
        "at 1801396800
         OPEN zoned
         GRANT zoned plan 100 FROM 2026-12-15T00:00[Africa/Libreville] EVERY 1 MONTH \
            UNTIL 2027-06-15T00:00[Africa/Libreville]
         CHARGE zoned 100 r1",
    );
    let (_, of_0_2_0) = read_golden_lines(STORED, "earlier").next().unwrap();
    for part in [&dump(&today.accounts["zoned"])[0], &of_0_2_0] {
        assert_script_on(
            &with_zone(part, "Africa/Libreville", "Africa/Casablanca"),
            "at 1801396800
             REMAINGET zoned -> 0
             GRANT zoned plan 100 FROM 2026-12-15T00:00[Africa/Casablanca] EVERY 1 MONTH \
                UNTIL 2027-06-15T00:00[Africa/Casablanca] -> 1 0
             GRANT zoned plan 110 FROM 2026-12-15T00:00[Africa/Casablanca] EVERY 1 MONTH \
                VERSION 1 -> 0 10
             REFUND zoned 5 r1 -> 0 15
             at 2027-02-14T23:59:59[Africa/Libreville]
             REMAINGET zoned -> 15
             at 2027-02-15T00:00[Africa/Casablanca]
             CHARGE zoned 110 r2 -> 0 0
             at 2027-03-14T23:59:59[Africa/Casablanca]
             REMAINGET zoned -> 0
             wait 1
             REMAINGET zoned -> 110",
        );
    }
}

#[test]
fn period_keeps_its_end_when_the_zone_offset_increases() {
    let keyspace = build_keyspace(
        "at 1801396800
         OPEN zoned
         GRANT zoned plan 100 FROM 2026-12-15T00:00[Africa/Casablanca] EVERY 1 MONTH
         CHARGE zoned 100 r1",
    );
    let part = &dump(&keyspace.accounts["zoned"])[0];
    assert_script_on(
        &with_zone(part, "Africa/Casablanca", "Africa/Libreville"),
        "at 1801396800
         GRANT zoned plan 100 FROM 2026-12-15T00:00[Africa/Libreville] EVERY 1 MONTH -> 1 0
         at 2027-02-14T23:59:59[Africa/Casablanca]
         REMAINGET zoned -> 0
         wait 1
         CHARGE zoned 100 r2 -> 0 0
         at 2027-03-14T23:59:59[Africa/Libreville]
         REMAINGET zoned -> 0
         wait 1
         REMAINGET zoned -> 100",
    );
}

#[test]
fn period_argument_accepts_a_retired_offset() {
    assert_script_on(
        &Keyspace::default(),
        "at 1801396800
         OPEN a -> 0 0
         GRANT a plan 100 FROM 2026-12-15T00:00[Africa/Casablanca] EVERY 1 MONTH \
            USED 70 PERIOD 2027-01-15T00:00[Africa/Libreville] -> 0 30",
    );
}
