//! `QUOTA.LOAD`.

use super::assert_funded_replies;
use crate::assert_replies;

#[test]
fn load_idempotently_creates_a_journaled_account_with_idle_timeout() {
    assert_replies(
        "QUOTA.LOAD a 1000 400 -> 0 600
         QUOTA.SHOW a -> ... journal 1 remember 3600 idle 86400 grant_count 1 ... name quota total 1000 used 400 ...
         QUOTA.CHARGE a 50 r1 -> 0 550
         QUOTA.LOAD a 2000 0 REMEMBER 5 -> 1 550
         QUOTA.SHOW a -> ... remember 3600 ...
         QUOTA.ENTRIES a 9 -> ... grant ... quota 0 1000 ... 400 ... charge r1 50 ...
         quota.load b 5 -2 idle 0 Remember 60 -> 0 7
         QUOTA.SHOW b -> ... remember 60 idle 0 ...",
    );
}

#[test]
fn negative_total_or_usage_above_total_creates_debt() {
    assert_replies(
        "QUOTA.LOAD a -30 5 -> 0 -35
         QUOTA.SHOW a -> balance -35 ... name quota total 0 used 35 ... debt 35 kept 0 alerts...
         QUOTA.LOAD b 10 25 -> 0 -15
         QUOTA.GRANT b quota 100 VERSION 1 -> 0 75",
    );
}

#[test]
fn load_rejects_unjournaled_account_wrong_type_and_invalid_numbers() {
    assert_funded_replies(
        "QUOTA.LOAD a 5 0 -> ERR ...journal...
         SET k 5 -> OK
         QUOTA.LOAD k 5 0 -> WRONGTYPE ...
         QUOTA.LOAD b 1.5 0 -> ERR ...total...
         QUOTA.LOAD b 1 x -> ERR ...used...
         QUOTA.LOAD b -9223372036854775808 0 -> ERR ...
         QUOTA.LOAD b 9223372036854775807 -1 -> ERR ...
         EXISTS b -> 0",
    );
}
