//! The limits of the revisable history.

use crate::script::assert_script;

#[test]
fn history_covers_24_hours() {
    assert_script(
        r#"OPEN a JOURNAL -> 0 0
           GRANT a plan 100 FROM T EVERY 1 HOUR -> 0 100
           wait 90000
           SETTLE a 1 r1 {"$time":T+3601} -> 0 100
           SETTLE a 2 r2 {"$time":T+3600} -> 0 98
           LEDGER a -> plan@3600 1, plan@90000 2"#,
    );
}

#[test]
fn history_covers_the_id_retention_but_never_moves_back() {
    assert_script(
        r#"OPEN a JOURNAL -> 0 0
           GRANT a plan 100 FROM T EVERY 1 DAY -> 0 100
           wait 172800
           OPEN a REMEMBER 900000 -> 0 100
           wait 172800
           SETTLE a 1 r1 {"$time":T+86401} -> 0 100
           SETTLE a 2 r2 {"$time":T+86399} -> 0 98
           LEDGER a -> plan@86400 1, plan@345600 2"#,
    );
}

#[test]
fn history_covers_100_boundaries() {
    assert_script(
        r#"OPEN a JOURNAL -> 0 0
           GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
           wait 9000
           SETTLE a 1 r1 {"$time":T+3001} -> 0 100
           SETTLE a 2 r2 {"$time":T+2999} -> 0 98
           LEDGER a -> plan@3000 1, plan@9000 2"#,
    );
}

#[test]
fn history_covers_a_hold_made_in_the_second_of_a_later_grant() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a promo 100 -> 0 100
         wait 5
         RESERVE a 80 r1 900000 -> 0 20
         GRANT a promo 100 UNTIL T VERSION 1 -> 0 0
         wait 200000
         SETTLE a 80 r1 -> 0 0
         LEDGER a -> promo 80",
    );
}

#[test]
fn refund_outside_the_history_returns_to_its_allocations() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 100 FROM T EVERY 1 SECOND -> 0 100
         GRANT a pack 50 -> 0 150
         CHARGE a 120 r1 -> 0 30
         CHARGE a 30 r2 -> 0 0
         wait 200
         REFUND a 110 r1 -> 0 120
         LEDGER a -> pack 30, plan@0 10",
    );
}

#[test]
fn refund_outside_the_history_cancels_debt_and_then_usage() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         SETTLE a 100 r1 -> 0 -100
         GRANT a pack 70 -> 0 -30
         GRANT a timer 0 FROM T EVERY 1 SECOND -> 0 -30
         wait 200
         REFUND a 80 r1 -> 0 50
         LEDGER a -> pack 20",
    );
}

#[test]
fn period_after_the_next_is_an_error() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE USED 30 PERIOD T+120 -> ERR
         GRANT a plan 100 FROM T EVERY 1 MINUTE USED 30 PERIOD T+119 -> 0 70",
    );
}

#[test]
fn history_start_does_not_move_back_when_its_only_segment_is_replaced() {
    assert_script(
        r#"OPEN a JOURNAL -> 0 0
           wait 10
           GRANT a wallet 100 -> 0 100
           wait 200000
           OPEN a REMEMBER 900000 -> 0 100
           GRANT a promo 100 UNTIL T+900000 -> 0 200
           SETTLE a 5 r1 {"$time":T+20} -> 0 195
           LEDGER a -> promo 5"#,
    );
}
