//! Debt and `SOFT`.

use quota_core::account::MaintenanceAction;

use crate::script::{T, assert_script, assert_script_on, build_keyspace};
use reference_model::Command;

#[test]
fn new_credit_pays_debt_at_once_and_only_once() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a wallet 20 -> 0 20
         SETTLE a 95 r1 -> 0 -75
         SHOW a -> wallet 95
         GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 25
         SHOW a -> plan 75, wallet 20
         wait 60
         REMAINGET a -> 100
         LEDGER a -> plan@0 75, wallet 20",
    );
}

#[test]
fn three_renewals_pay_off_a_chargeback_with_no_call() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
         GRANT a pack 400 -> 0 500
         CHARGE a 350 r1 -> 0 150
         GRANT a pack 0 VERSION 1 -> 0 -250
         wait 179
         CHARGE a 1 r2 -> -2 1 -50
         wait 1
         CHARGE a 1 r2 -> 0 49
         LEDGER a -> plan@0 100, plan@60 100, plan@120 100, plan@180 51",
    );
}

#[test]
fn zero_amount_is_never_rejected() {
    assert_script(
        "LOAD a -30 5 -> 0 -35
         CHARGE a 0 r1 -> 0 -35
         RESERVE a 0 r2 60 -> 0 -35
         RESERVE a 0 r3 60 UPTO -> 0 0
         REMAINDECR a 0 -> 0
         REMAINDECR a 1 -> -2",
    );
}

#[test]
fn a_free_daily_allowance_forgives_no_overrun_of_the_wallet() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a wallet 90 -> 0 90
         GRANT a free 10 FROM T EVERY 1 DAY -> 0 100
         SETTLE a 5000 r1 -> 0 -4900
         wait 86400
         REMAINGET a -> -4890
         SHOW a -> free 10, wallet 4980",
    );
}

#[test]
fn the_last_soft_grant_takes_an_overrun_and_its_renewal_ends_that() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a hour 10 FROM T EVERY 1 HOUR SOFT -> 0 10
         GRANT a day 40 FROM T EVERY 1 DAY SOFT -> 0 50
         GRANT a wallet 5 -> 0 55
         SETTLE a 900 r1 -> 0 0
         SHOW a -> day 885, hour 10, wallet 5
         wait 86400
         REMAINGET a -> 50",
    );
}

#[test]
fn a_soft_grant_takes_no_chargeback() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a cap 40 FROM T EVERY 1 DAY SOFT -> 0 40
         GRANT a disputed 0 USED 100 -> 0 -60
         wait 86400
         REMAINGET a -> -20",
    );
}

#[test]
fn debt_does_not_expire_with_the_overrun_grant() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a trial 10 UNTIL T+60 -> 0 10
         SETTLE a 50 r1 -> 0 -40
         SHOW a -> debt 40, trial 10
         GRANT a trial 0 UNTIL T+60 VERSION 1 -> 0 -50
         wait 60
         REMAINGET a -> -50
         LEDGER a -> debt 50",
    );
}

#[test]
fn ending_a_wallet_does_not_end_its_debt() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a wallet 10 -> 0 10
         SETTLE a 50 r1 -> 0 -40
         GRANT a wallet 10 UNTIL T VERSION 1 -> 0 -40
         LEDGER a -> debt 40, wallet 10",
    );
}

#[test]
fn an_ended_grant_makes_no_debt() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a loaded 10 USED 70 UNTIL T -> 0 0
         GRANT a pack 50 UNTIL T+60 -> 0 50
         CHARGE a 50 r1 -> 0 0
         wait 60
         GRANT a pack 0 UNTIL T+60 VERSION 1 -> 0 0
         GRANT a chargeback 0 USED 50 -> 0 -50",
    );
}

#[test]
fn grant_pays_debt_even_if_it_expires_before_the_next_access() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         SETTLE a 70 r1 -> 0 -70
         GRANT a promo 100 FROM T+10 UNTIL T+20 -> 0 -70
         wait 30
         REMAINGET a -> 0
         LEDGER a -> promo 70",
    );
}

#[test]
fn every_period_of_long_inactivity_pays_debt() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a slow 5 FROM T EVERY 10 SECONDS -> 0 5
         GRANT a fast 1 FROM T EVERY 1 SECOND -> 0 6
         SETTLE a 9006 r1 -> 0 -9000
         wait 4000
         REMAINGET a -> -3000
         SETTLE a 1 r2 -> 0 -3001
         wait 4000
         REMAINGET a -> 6",
    );
}

#[test]
fn an_account_does_not_idle_out_before_a_debt_that_lies_ahead() {
    let mut keyspace = build_keyspace("OPEN a JOURNAL IDLE 1\nGRANT a owed 0 FROM T+60 USED 9");
    keyspace.execute(&Command::Ack("a", usize::MAX), T * 1000);
    let action = keyspace.run_maintenance("a", (T + 30) * 1000, usize::MAX);
    assert_eq!(action, Some(MaintenanceAction::SleepUntil((T + 60) * 1000)));
}

#[test]
fn read_during_a_forward_clock_jump_changes_nothing() {
    let mut keyspace =
        build_keyspace("OPEN a\nGRANT a plan 100 FROM T EVERY 1 DAY\nSETTLE a 5000 r1");
    let reply = keyspace.execute(&Command::Get("a"), (T + 365 * 86_400) * 1000);
    assert_eq!(reply.get_status(), Some(100));
    assert_script_on(
        &keyspace,
        "REMAINGET a -> -4900\nwait 86400\nREMAINGET a -> -4800",
    );
}

#[test]
fn debt_carrier_does_not_depend_on_writes_between_boundaries() {
    assert_script(
        "OPEN a -> 0 0
         GRANT a wallet 0 USED 10 -> 0 -10
         GRANT a promo 10 FROM T+10 UNTIL T+15 -> 0 -10
         GRANT a chargeback 0 FROM T+20 USED 30 -> 0 -10
         wait 30
         SHOW a -> chargeback 30, promo 10, wallet 0",
    );
}
