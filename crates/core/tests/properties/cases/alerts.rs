//! Alerts.

use quota_core::account::MaintenanceAction;

use crate::keyspace::list_alerts;
use crate::script::{T, assert_script, build_keyspace, parse};

#[test]
fn alert_fires_once_per_crossing_and_again_after_a_rise() {
    assert_script(
        "LOAD a 100 0 ALERTS 3 0 20 -10 -> 0 100
         CHARGE a 79 r1 -> 0 21
         CHARGE a 99 r2 -> -2 1 21
         ALERTS a -> []
         REMAINDECR a 1 -> 20
         CHARGE a 1 r3 -> 0 19
         ALERTS a -> [20: 20@0]
         REFUND a 2 r1 -> 0 21
         SETTLE a 40 r4 -> 0 -19
         SETTLE a 40 r4 -> 1 -19
         ALERTS a -> [20: 20@0, 20: -19@0, 0: -19@0, -10: -19@0]",
    );
}

#[test]
fn setting_a_threshold_at_or_above_the_balance_fires_nothing() {
    assert_script(
        "LOAD a -50 0 ALERTS 1 -10 -> 0 -50
         OPEN a ALERTS 1 -10 -> 1 -50
         OPEN a ALERTS 2 -50 500 -> 0 -50
         SETTLE a 1 r1 -> 0 -51
         GRANT a pack 100 -> 0 49
         OPEN a ALERTS 0 -> 0 49
         OPEN a ALERTS 0 -> 1 49
         SETTLE a 200 r2 -> 0 -151
         ALERTS a -> []",
    );
}

#[test]
fn holds_and_scoped_credit_do_not_count() {
    assert_script(
        r#"LOAD a 50 0 ALERTS 1 10 -> 0 50
           GRANT a promo 100 SCOPE small UNTIL T+60 -> 0 50
           RESERVE a 50 r1 30 -> 0 0
           CHARGE a 95 r2 {"$scope":"small"} -> 0 5
           wait 60
           ALERTS a -> []
           CHARGE a 40 r3 {"$scope":"small"} -> 0 10
           ALERTS a -> [10: 10@60]"#,
    );
}

#[test]
fn lowering_or_ending_a_grant_fires() {
    assert_script(
        "LOAD a 50 0 ALERTS 2 60 10 -> 0 50
         GRANT a pack 50 -> 0 100
         GRANT a pack 50 UNTIL T VERSION 1 -> 0 50
         GRANT a quota 5 VERSION 1 -> 0 5
         ALERTS a -> [60: 50@0, 10: 5@0]",
    );
}

#[test]
fn each_instant_counts_whether_or_not_maintenance_ran() {
    assert_script(
        "OPEN a JOURNAL ALERTS 1 10 -> 0 0
         GRANT a first 100 UNTIL T+10 -> 0 100
         GRANT a second 100 FROM T+20 UNTIL T+30 -> 0 100
         GRANT a third 100 FROM T+30 UNTIL T+40 -> 0 100
         GRANT a fourth 100 FROM T+50 -> 0 100
         wait 10
         REMAINGET a -> 0
         ALERTS a -> [10: 0@10]
         wait 50
         CHARGE a 95 r1 -> 0 5
         ALERTS a -> [10: 0@10, 10: 0@40, 10: 5@60]",
    );
}

#[test]
fn renewal_or_start_that_lowers_the_balance_fires() {
    assert_script(
        "OPEN a JOURNAL ALERTS 2 120 0 -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE USED -50 PERIOD T -> 0 150
         GRANT a loan 0 FROM T+90 USED 130 -> 0 150
         wait 100
         ALERTS a -> [120: 100@60, 0: -30@90]",
    );
}

#[test]
fn replayed_past_fires_nothing() {
    assert_script(
        r#"OPEN a JOURNAL ALERTS 1 10 -> 0 0
           GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
           wait 60
           SETTLE a 100 r1 {"$time":T+30} -> 0 100
           ALERTS a -> []"#,
    );
}

#[test]
fn instants_beyond_the_limit_are_evaluated_as_one() {
    let mut keyspace = build_keyspace("OPEN a JOURNAL ALERTS 2 95 0");
    for second in 1..=100 {
        let line = format!("GRANT a pack{second} 1 UNTIL T+{second}").leak();
        keyspace.execute(&parse(line), T * 1000);
    }
    keyspace.run_maintenance("a", (T + 200) * 1000, usize::MAX);
    let alerts = list_alerts(&keyspace.accounts["a"], usize::MAX);
    let alerts = Vec::from_iter(alerts.iter().map(|alert| (alert.threshold, alert.balance)));
    assert_eq!(alerts, [(95, 15), (0, 0)]);
}

#[test]
fn two_primaries_journal_an_expiry_under_the_same_id() {
    let mut first = build_keyspace("OPEN a JOURNAL ALERTS 1 0\nGRANT a pack 5 UNTIL T+10");
    let mut second = first.clone();
    first.run_maintenance("a", (T + 10) * 1000, usize::MAX);
    second.execute(&parse("REMAINGET a"), (T + 11) * 1000);
    second.execute(&parse("OPEN a REMEMBER 5"), (T + 12) * 1000);
    for keyspace in [first, second] {
        let entries = keyspace.accounts["a"].entries().skip(1);
        let ids = Vec::from_iter(entries.map(|entry| entry.id));
        assert_eq!(ids, [format!("{}:0", T + 10).as_bytes()]);
    }
}

#[test]
fn ordinary_renewals_do_not_postpone_idle_deletion() {
    let mut keyspace =
        build_keyspace("OPEN a IDLE 600 ALERTS 1 0\nGRANT a plan 5 FROM T EVERY 1 SECOND");
    let mut run_at = |second: i64| keyspace.run_maintenance("a", (T + second) * 1000, 0);
    assert_eq!(
        run_at(5),
        Some(MaintenanceAction::SleepUntil((T + 600) * 1000))
    );
    assert_eq!(run_at(600), Some(MaintenanceAction::Delete));
}
