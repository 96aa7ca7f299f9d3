//! Scoped credit.

use crate::script::assert_script;

#[test]
fn scoped_credit_pays_first_and_only_for_its_scope() {
    assert_script(
        r#"OPEN a -> 0 0
           GRANT a wallet 50 -> 0 50
           GRANT a promo 100 SCOPE small -> 0 50
           CHARGE a 60 r1 {"$scope":"large"} -> -2 1 50
           CHARGE a 60 r2 {"$scope":"small"} -> 0 90
           RESERVE a 500 r3 60 {"$scope":"small","$upto":true} -> 0 90
           REMAINGET a -> 0
           RESERVE a 90 r3 60 {"$scope":"large"} -> CONFLICT
           SETTLE a 45 r3 {"$scope":"small"} -> 0 45
           REMAINGET a -> 45
           GRANT a promo 100 SCOPE large VERSION 1 -> CONFLICT"#,
    );
}

#[test]
fn scoped_plan_pays_its_own_overrun_once() {
    assert_script(
        r#"OPEN a -> 0 0
           GRANT a plan 100 FROM T EVERY 1 MINUTE SCOPE small -> 0 0
           SETTLE a 130 r1 {"$scope":"small"} -> 0 -30
           wait 60
           CHARGE a 71 r2 {"$scope":"small"} -> -2 1 70
           wait 60
           CHARGE a 71 r2 {"$scope":"small"} -> 0 29"#,
    );
}

#[test]
fn retry_is_billed_once_across_a_scoped_plan_and_a_wallet() {
    assert_script(
        r#"OPEN a JOURNAL -> 0 0
           GRANT a wallet 500 -> 0 500
           GRANT a plan 100 FROM T EVERY 1 MONTH SCOPE small -> 0 500
           CHARGE a 100 r1 {"$scope":"small"} -> 0 500
           CHARGE a 100 r1 {"$scope":"small"} -> 1 500
           CHARGE a 100 r1 -> 1 500
           LEDGER a -> plan@0 100"#,
    );
}

#[test]
fn debt_is_paid_by_general_credit_and_then_by_scope_name() {
    assert_script(
        "OPEN a JOURNAL -> 0 0
         GRANT a first 30 FROM T+10 SCOPE y -> 0 0
         GRANT a second 30 FROM T+10 SCOPE x PRIORITY 5 -> 0 0
         GRANT a third 30 FROM T+10 PRIORITY 9 -> 0 0
         SETTLE a 70 r1 -> 0 -70
         wait 10
         LEDGER a -> first 10, second 30, third 30",
    );
}

#[test]
fn invalid_scopes_are_errors() {
    assert_script(
        r#"OPEN a -> 0 0
           GRANT a cap 10 FROM T EVERY 1 DAY SOFT SCOPE small -> ERR
           GRANT a debt 0 SCOPE small -> ERR
           SETTLE a 1 r1 {"$scope":""} -> ERR
           SETTLE a 1 r1 {"$scope":7} -> ERR
           SETTLE a 1 r1 {"$upto":true} -> ERR
           SETTLE a 1 r1 {"nested":{"$scope":7}} -> 0 -1
           REFUND a 1 r1 {"$scope":"small"} -> ERR"#,
    );
}
