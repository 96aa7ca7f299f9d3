//! Refunds, and transfers of overage.

use crate::script::assert_script;

#[test]
fn an_overrun_a_pack_and_a_refund_leave_the_pack_whole() {
    assert_script(
        "OPEN a -> 0 0
         OPEN b -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
         GRANT b plan 100 FROM T EVERY 1 MINUTE -> 0 100
         SETTLE a 150 b 150 r1 -> 0 -50 -50
         GRANT a pack 100 -> 0 50
         GRANT b pack 100 -> 0 50
         SETTLE b 0 r-between -> 0 50
         REFUND a 150 b 150 r1 -> 0 200 200
         wait 60
         REMAINGET a -> 200
         REMAINGET b -> 200",
    );
}

#[test]
fn a_refund_leaves_no_overage_beside_unused_plan() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MONTH -> 0 100
         GRANT a overage 500 FROM T EVERY 1 MONTH PRIORITY 1 -> 0 600
         CHARGE a 80 r1 -> 0 520
         CHARGE a 45 r2 -> 0 475
         SHOW a -> overage 25, plan 100
         REFUND a 80 r1 -> 0 555
         LEDGER a -> plan@0 45
         GRANT a overage 500 FROM T UNTIL T EVERY 1 MONTH PRIORITY 1 VERSION 1 -> 0 55
         REFUND a 45 r2 -> 0 100
         SHOW a -> overage 0, plan 0",
    );
}

#[test]
fn late_refund_reverses_overage_transferred_by_an_upgrade() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
         GRANT a overage 0 FROM T EVERY 1 MINUTE PRIORITY 1 SOFT -> 0 100
         SETTLE a 130 r1 -> 0 0
         GRANT a plan 120 FROM T EVERY 1 MINUTE VERSION 1 -> 0 0
         LEDGER a -> overage@0 10, plan@0 120
         wait 60
         REFUND a 30 r1 -> 0 120
         LEDGER a -> plan@0 100",
    );
}

#[test]
fn daily_grant_receives_no_usage_from_an_earlier_month() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a day 10 FROM T EVERY 1 DAY -> 0 10
         GRANT a month 100 FROM T EVERY 1 MONTH -> 0 110
         CHARGE a 50 r1 -> 0 60
         wait 86400
         SHOW a -> day 0, month 40",
    );
}

#[test]
fn a_refund_cancels_debt_first_and_then_frees_what_paid_last() {
    assert_script(
        "OPEN a -> 0 0
         SETTLE a 100 r1 -> 0 -100
         GRANT a first 30 -> 0 -70
         GRANT a second 30 -> 0 -40
         REFUND a 50 r1 -> 0 10
         SHOW a -> debt 0, first 30, second 20",
    );
}

#[test]
fn debt_that_a_past_period_paid_is_refunded_to_that_period() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
         SETTLE a 250 r1 -> 0 -150
         wait 120
         REFUND a 120 r1 -> 0 100
         LEDGER a -> plan@0 100, plan@60 30",
    );
}

#[test]
fn a_chargeback_is_paid_anew_after_a_refund() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a plan 100 FROM T EVERY 1 DAY -> 0 100
         GRANT a wallet 100 -> 0 200
         SETTLE a 50 r1 -> 0 150
         GRANT a chargeback 0 USED 80 -> 0 70
         REFUND a 50 r1 -> 0 120
         SHOW a -> chargeback 0, plan 80, wallet 0",
    );
}

#[test]
fn expired_credit_is_not_restored_by_refund_or_retried_grant() {
    assert_script(
        "LOAD a 40 0 -> 0 40
         GRANT a promo 100 UNTIL T+10 -> 0 140
         CHARGE a 130 r1 -> 0 10
         wait 10
         GRANT a promo 100 UNTIL T+10 -> 1 10
         REFUND a 131 r1 -> -2 1 130
         REFUND a 130 r1 -> 0 40
         REFUND a 130 r1 -> 1 40
         REFUND a 1 r2 -> -3 1 0",
    );
}

#[test]
fn initial_usage_is_transferred_again_after_a_refund() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a day 20 FROM T EVERY 1 DAY -> 0 20
         GRANT a year 100 FROM T-60 EVERY 1 YEAR -> 0 120
         SETTLE a 20 r1 -> 0 100
         GRANT a overage 0 FROM T EVERY 1 DAY PRIORITY 1 USED 30 PERIOD T -> 0 70
         REFUND a 20 r1 -> 0 90
         SHOW a -> day 20, overage 0, year 10",
    );
}

#[test]
fn a_refund_brings_back_no_chargeback_that_a_soft_grant_paid_before_it_was_overrun() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a cap 100 FROM T EVERY 1 DAY SOFT -> 0 100
         CHARGE a 1 r1 -> 0 99
         GRANT a chargeback 0 USED 60 -> 0 39
         SETTLE a 200 r2 -> 0 0
         REFUND a 10 r2 -> 0 0",
    );
}

#[test]
fn renewal_receives_usage_loaded_for_a_later_period() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 10 FROM T EVERY 1 MINUTE -> 0 10
         GRANT a overage 0 FROM T EVERY 1 HOUR PRIORITY 1 USED 25 PERIOD T+3600 -> 0 0
         wait 180
         LEDGER a -> plan@0 10, plan@60 10, plan@120 5",
    );
}

#[test]
fn a_refund_returns_to_a_grant_whose_used_was_loaded_below_0() {
    assert_script(
        "OPEN a -> 0 0
         SETTLE a 10 r1 -> 0 -10
         GRANT a promo 10 UNTIL T+1 -> 0 0
         GRANT a wallet 0 USED -50 -> 0 50
         wait 1
         CHARGE a 20 r2 -> 0 30
         REFUND a 20 r2 -> 0 50",
    );
}

#[test]
fn refund_restores_the_pack_that_a_later_charge_used() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
         GRANT a pack 50 -> 0 150
         CHARGE a 100 r-failed -> 0 50
         CHARGE a 50 r-later -> 0 0
         REFUND a 100 r-failed -> 0 100
         ENTRIES a -> charge 100: plan@0 100; charge 50: pack 50; refund -100: pack -50, plan@0 -50
         wait 60
         REMAINGET a -> 150",
    );
}

#[test]
fn refunded_pack_replaces_later_overage() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a pack 50 -> 0 50
         GRANT a overage 30 FROM T EVERY 1 DAY SOFT PRIORITY 9 -> 0 80
         CHARGE a 50 r-failed -> 0 30
         CHARGE a 30 r-later -> 0 0
         REFUND a 50 r-failed -> 0 50
         LEDGER a -> pack 30
         GRANT a overage 30 FROM T UNTIL T EVERY 1 DAY SOFT PRIORITY 9 VERSION 1 -> 0 20",
    );
}

#[test]
fn refund_restores_both_pack_and_overage() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 200 FROM T EVERY 1 MONTH -> 0 200
         GRANT a pack 60 -> 0 260
         GRANT a overage 0 FROM T EVERY 1 MONTH SOFT PRIORITY 9 -> 0 260
         CHARGE a 180 r-failed -> 0 80
         SETTLE a 110 r-later -> 0 0
         LEDGER a -> overage@0 30, pack 60, plan@0 200
         REFUND a 180 r-failed -> 0 150
         LEDGER a -> plan@0 110",
    );
}

#[test]
fn refund_after_a_renewal_restores_the_rollover() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE ROLLOVER 100 -> 0 100
         CHARGE a 80 r1 -> 0 20
         wait 61
         REMAINGET a -> 120
         REFUND a 80 r1 -> 0 200",
    );
}

#[test]
fn refund_after_a_monthly_renewal_restores_rollover_up_to_its_limit() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 1000 FROM T EVERY 1 MONTH ROLLOVER 600 -> 0 1000
         at 2100-02-28T11:59[Etc/UTC]
         CHARGE a 900 r1 -> 0 100
         wait 120
         CHARGE a 50 r2 -> 0 1050
         REFUND a 900 r1 -> 0 1550
         LEDGER a -> plan@2419200 50",
    );
}

#[test]
fn refund_is_complete_beside_negative_initial_usage_and_paid_debt() {
    assert_script(
        "OPEN a -> 0 0
         SETTLE a 50 r-old -> 0 -50
         GRANT a promo 50 -> 0 0
         GRANT a promo 50 UNTIL T-1 VERSION 1 -> 0 0
         GRANT a wallet 100 USED -50 -> 0 150
         CHARGE a 80 r1 -> 0 70
         REFUND a 80 r1 -> 0 150",
    );
}
