//! `QUOTA.SPEND`.

use crate::assert_replies;

#[test]
fn rejected_call_debits_no_leg() {
    assert_replies(
        "MSET {t}:team 10 {t}:user 3 -> OK
         QUOTA.SPEND {t}:team 2 AND {t}:user 2 ONCE {t}:r1 600 -> 0 8 1
         QUOTA.SPEND {t}:team 2 AND {t}:user 2 ONCE {t}:r1 600 -> 1 8 1
         QUOTA.SPEND {t}:team 2 AND {t}:user 2 -> -2 2 1
         MGET {t}:team {t}:user -> 8 1",
    );
}

#[test]
fn rejection_identifies_the_first_rejected_leg() {
    assert_replies(
        "MSET a 10 b 5 debt -3 -> OK
         QUOTA.SPEND b 1 AND gone 1 AND a 11 -> -1 2 0
         QUOTA.SPEND a 1 AND b 6 AND gone 1 ONCE r 60 -> -2 2 5
         QUOTA.SPEND a 1 AND debt 0 -> -2 2 -3
         EXISTS gone r -> 0
         MGET a b -> 10 5",
    );
}

#[test]
fn error_in_any_leg_takes_precedence_over_rejection() {
    assert_replies(
        "MSET a 10 text abc -> OK
         LPUSH list x -> 1
         QUOTA.SPEND a 1 AND gone 1 AND list 1 -> WRONGTYPE...
         QUOTA.SPEND a 11 AND text 1 -> ERR the ...
         QUOTA.SPEND a 6 AND a 6 -> ERR the same key is named twice
         GET a -> 10",
    );
}

#[test]
fn keywords_are_case_insensitive() {
    assert_replies("MSET a 10 b 5 -> OK\nquota.spend a 1 and b 1 Once r 60 -> 0 9 4");
}

#[test]
fn key_may_equal_an_option_name() {
    assert_replies(
        "MSET AND 10 ONCE 20 -> OK
         QUOTA.SPEND AND 1 AND ONCE 2 ONCE once 60 -> 0 9 18
         EXISTS once -> 1",
    );
}
