//! Compatibility with accounts stored by 0.3.0.

use crate::golden::{apply_replicated, assert_script_on_golden, read_golden_lines};
use crate::keyspace::{Keyspace, entries, load, show};
use crate::script::T;

const STORED: &str = include_str!("../accounts-of-0.3.0.txt");

#[track_caller]
fn assert_script(script: &'static str) {
    assert_script_on_golden(STORED, script);
}

#[test]
fn replica_returns_the_amounts_of_a_v2_primary() {
    let mut keyspace = Keyspace::default();
    let mut changes = read_golden_lines(STORED, "change");
    for line in STORED.lines() {
        match Vec::from_iter(line.split(' '))[..] {
            ["change", ..] => {
                let (keys, change) = changes.next().unwrap();
                keyspace.apply_replicated(&keys, &change).unwrap();
            }
            ["available", key, time, expected] => {
                let now = time.parse::<i64>().unwrap() * 1000;
                keyspace.assert_consistent(key, now);
                assert_eq!(
                    keyspace.accounts[key].available(now).to_string(),
                    expected,
                    "{line}"
                );
            }
            _ => {}
        }
    }
    assert_eq!(keyspace.accounts.len(), 8);
}

#[test]
fn v2_stream_and_dumps_load_the_same_accounts() {
    let streamed = apply_replicated(read_golden_lines(STORED, "change"));
    let now = (T + 60) * 1000;
    for (keys, part) in read_golden_lines(STORED, "dump") {
        let (account, expected) = (load(&[part]).unwrap(), &streamed.accounts[keys[0]]);
        assert_eq!(show(&account, now), show(expected, now));
        assert_eq!(entries(&account), entries(expected));
    }
}

#[test]
fn v2_retries_replay_and_other_requests_conflict() {
    assert_script(
        "wait 60
         SETTLE paid 150 r1 -> 1 144
         SETTLE paid 151 r1 -> CONFLICT
         REFUND paid 4 r2 -> 1 144
         REFUND paid 5 r2 -> CONFLICT
         CHARGE loaded 5 kept 5 r3 -> 1 65 25
         RESERVE holding 80 r1 60 -> 1 70
         GRANT overage plan 120 FROM T EVERY 1 DAY VERSION 1 -> 1 0",
    );
}

#[test]
fn v2_refunds_reach_debt_and_transferred_usage() {
    assert_script(
        "wait 60
         REFUND paid 150 r1 -> 0 194
         LEDGER paid -> pack 6
         REFUND owing 80 r1 -> 0 5
         LEDGER owing -> wallet 15
         REFUND overage 30 r1 -> 0 20
         LEDGER overage -> plan@0 100
         REFUND kept 5 loaded 5 r3 -> 0 30 70",
    );
}

#[test]
fn v2_refund_of_a_past_period_changes_only_the_journal() {
    assert_script(
        "wait 60
         REFUND rollover 80 r1 -> 0 110
         LEDGER rollover -> plan@60 10
         wait 60
         REFUND rollover 10 r2 -> 0 200",
    );
}

#[test]
fn v2_kept_credit_pays_for_its_hold() {
    assert_script(
        "wait 60
         SETTLE kept 70 r1 -> 0 25
         wait 60
         SETTLE kept 30 r2 -> 0 35
         LEDGER kept -> promo 90, wallet 15
         SETTLE renewed 95 r1 -> 0 95
         LEDGER renewed -> plan@0 70, plan@60 20, plan@120 5",
    );
}

#[test]
fn v2_hold_is_billed_to_credit_that_expires_after_the_upgrade() {
    assert_script(
        "wait 180
         REMAINGET holding -> 50
         SETTLE holding 90 r1 -> 0 40
         LEDGER holding -> promo 80, wallet 10
         REFUND holding 90 r1 -> 0 50",
    );
}

#[test]
fn v2_holds_can_be_released_or_expire() {
    assert_script(
        "wait 60
         RELEASE kept r2 -> 0 45
         wait 900
         SETTLE kept 80 r1 -> 0 -35",
    );
}

#[test]
fn v2_debt_is_paid_by_new_credit() {
    assert_script(
        "wait 60
         GRANT owing promo 100 SCOPE small -> 0 0
         LEDGER owing -> promo 75, wallet 20",
    );
}

#[test]
fn event_before_the_first_v3_write_counts_as_now() {
    assert_script(
        r#"wait 180
           SETTLE paid 7 r4 {"$time":T+70} -> 0 137
           wait 120
           SETTLE paid 9 r5 {"$time":T+190} -> 0 144
           LEDGER paid -> pack 56, plan@0 100, plan@180 16"#,
    );
}
