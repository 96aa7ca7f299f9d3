//! Holds on credit that expires, and `UPTO`.

use crate::script::assert_script;

#[test]
fn expired_promotion_pays_for_its_hold() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a promo 100 UNTIL T+10 -> 0 100
         GRANT a wallet 30 -> 0 130
         RESERVE a 70 r1 60 -> 0 60
         wait 10
         REMAINGET a -> 30
         SETTLE a 75 r1 -> 0 25
         LEDGER a -> promo 70, wallet 5",
    );
}

#[test]
fn each_increase_is_billed_in_its_own_period() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
         RESERVE a 70 r1 600 -> 0 30
         wait 60
         RESERVE a 90 r1 600 -> 1 80
         wait 60
         REMAINGET a -> 100
         SETTLE a 85 r1 -> 0 100
         LEDGER a -> plan@0 70, plan@60 15",
    );
}

#[test]
fn smaller_settlement_leaves_expired_credit_to_other_holds() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a promo 50 UNTIL T+10 -> 0 50
         GRANT a wallet 50 -> 0 100
         RESERVE a 40 r-old 900 -> 0 60
         RESERVE a 40 r-new 60 -> 0 20
         wait 10
         SETTLE a 5 r-old -> 0 50
         SETTLE a 40 r-new -> 0 50
         SHOW a -> promo 45, wallet 0",
    );
}

#[test]
fn expired_hold_does_not_date_its_settlement() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a promo 50 UNTIL T+10 -> 0 50
         RESERVE a 40 r1 10 -> 0 10
         wait 10
         SETTLE a 40 r1 -> 0 -40",
    );
}

#[test]
fn settlement_precedes_a_soft_renewal_and_a_lowered_total() {
    assert_script(
        "OPEN cap -> 0 0
         OPEN a -> 0 0
         GRANT cap day 100 FROM T EVERY 1 DAY SOFT -> 0 100
         GRANT a wallet 100 -> 0 100
         RESERVE cap 80 a 80 r1 90000 -> 0 20 20
         GRANT a wallet 10 VERSION 1 -> 0 -70
         wait 86400
         SETTLE cap 80 a 80 r1 -> 0 100 -70",
    );
}

#[test]
fn ending_a_grant_keeps_what_is_held_until_the_end_is_lifted() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a plan 100 FROM T EVERY 1 DAY -> 0 100
         RESERVE a 80 r1 60 -> 0 20
         GRANT a plan 100 FROM T EVERY 1 DAY UNTIL T VERSION 1 -> 0 0
         GRANT a plan 100 FROM T EVERY 1 DAY VERSION 2 -> 0 20
         GRANT a plan 100 FROM T EVERY 1 DAY UNTIL T VERSION 3 -> 0 0
         SETTLE a 80 r1 -> 0 0",
    );
}

#[test]
fn upto_holds_what_there_is_and_grows_when_there_is_more() {
    assert_script(
        "LOAD a 45 0 -> 0 45
         RESERVE a 300 r1 60 UPTO -> 0 45
         RESERVE a 300 r1 60 UPTO -> 1 45
         RESERVE a 300 r2 60 UPTO -> -2 1 0
         GRANT a pack 500 -> 0 500
         RESERVE a 300 r1 60 UPTO -> 1 300
         RESERVE a 10 r1 60 UPTO -> 1 300
         SETTLE a 40 r1 -> 0 505",
    );
}

#[test]
fn hold_older_than_100_boundaries_is_settled_in_the_oldest_interval() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 100 FROM T EVERY 1 SECOND -> 0 100
         RESERVE a 70 r1 9000 -> 0 30
         wait 5000
         SETTLE a 70 r1 -> 0 100
         LEDGER a -> plan@4900 70",
    );
}

#[test]
fn growing_hold_is_billed_in_both_periods_of_an_expired_plan() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 100 FROM T UNTIL T+120 EVERY 1 MINUTE -> 0 100
         RESERVE a 1 r1 600 -> 0 99
         wait 60
         RESERVE a 100 r1 600 -> 1 1
         wait 60
         SETTLE a 100 r1 -> 0 0
         LEDGER a -> plan@0 1, plan@60 99",
    );
}

#[test]
fn settlement_is_billed_before_newer_credit() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a wallet 100 -> 0 100
         RESERVE a 60 r1 600 -> 0 40
         GRANT a promo 100 UNTIL T+900 -> 0 140
         SETTLE a 70 r1 -> 0 130
         LEDGER a -> promo 10, wallet 60",
    );
}
