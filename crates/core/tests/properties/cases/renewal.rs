//! Renewals, downgrades and `ROLLOVER`.

use crate::script::assert_script;

#[test]
fn plan_is_consumed_before_wallet_and_missed_periods_do_not_accumulate() {
    assert_script(
        "LOAD a 300 0 -> 0 300
         GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 400
         SETTLE a 130 r1 -> 0 270
         SETTLE a 130 r2 -> 0 140
         wait 150
         REMAINGET a -> 240",
    );
}

#[test]
fn a_downgrade_takes_nothing_from_a_pack() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a plan 100 FROM T EVERY 1 DAY -> 0 100
         GRANT a pack 50 -> 0 150
         CHARGE a 70 r1 -> 0 80
         GRANT a plan 20 FROM T EVERY 1 DAY VERSION 1 -> 0 50
         SHOW a -> pack 0, plan 70
         wait 86400
         REMAINGET a -> 70",
    );
}

#[test]
fn unused_credit_rolls_over_up_to_its_limit_missed_periods_included() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a plan 100 FROM T-600 EVERY 1 MINUTE ROLLOVER 220 -> 0 100
         CHARGE a 70 r1 -> 0 30
         wait 60
         REMAINGET a -> 130
         REFUND a 70 r1 -> 0 200
         wait 60
         REMAINGET a -> 300
         wait 120
         CHARGE a 320 r2 -> 0 0
         wait 60
         REMAINGET a -> 100",
    );
}

#[test]
fn long_inactivity_pays_debt_then_rolls_over() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a plan 2 FROM T EVERY 1 SECOND ROLLOVER 100000 -> 0 2
         SETTLE a 3002 r1 -> 0 -3000
         wait 5000
         REMAINGET a -> 7000",
    );
}

#[test]
fn hold_lowers_the_available_rollover() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE ROLLOVER 70 -> 0 100
         RESERVE a 50 r1 600 -> 0 50
         wait 60
         REMAINGET a -> 150
         SETTLE a 50 r1 -> 0 150
         SHOW a -> plan 0",
    );
}

#[test]
fn reactivated_plan_carries_remaining_credit_minus_holds() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a plan 100 FROM T UNTIL T+60 EVERY 1 MINUTE ROLLOVER 500 -> 0 100
         CHARGE a 10 r1 -> 0 90
         RESERVE a 25 r2 600 -> 0 65
         wait 200
         REMAINGET a -> 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE ROLLOVER 500 VERSION 1 -> 0 165
         SETTLE a 25 r2 -> 0 165",
    );
}

#[test]
fn changing_soft_or_rollover_requires_a_new_version() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
         GRANT a plan 100 FROM T EVERY 1 MINUTE SOFT -> CONFLICT
         GRANT a plan 100 FROM T EVERY 1 MINUTE ROLLOVER 5 -> CONFLICT
         GRANT a plan 100 FROM T EVERY 1 MINUTE SOFT ROLLOVER 5 VERSION 1 -> 0 100
         wait 60
         REMAINGET a -> 105
         SETTLE a 500 r1 -> 0 0",
    );
}
