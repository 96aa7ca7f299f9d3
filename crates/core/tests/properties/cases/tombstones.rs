//! Retention of expired grants, which the reference model does not cover.

use quota_core::account::MaintenanceAction;
use reference_model::Command;

use crate::script::{T, assert_script_on, build_keyspace};

#[test]
fn tombstone_blocks_stale_upserts_for_30_days() {
    assert_script_on(
        &build_keyspace(
            "OPEN a\nGRANT a pack 9 UNTIL T+60 VERSION 5\nGRANT a old 9 UNTIL T-9000000 VERSION 5",
        ),
        "wait 2591999
         GRANT a old 1 -> 1 0
         wait 1
         GRANT a old 1 -> 0 1
         wait 59
         GRANT a pack 10 -> 1 1
         wait 1
         GRANT a pack 10 -> 0 11",
    );
}

#[test]
fn grant_is_retained_while_a_charge_is_refundable() {
    assert_script_on(
        &build_keyspace("OPEN a REMEMBER 7776000\nGRANT a pack 100 UNTIL T+1\nCHARGE a 30 r1"),
        "OPEN a REMEMBER 60 -> 0 70
         wait 7775000
         REFUND a 20 r1 -> 0 0
         SHOW a -> pack 10
         wait 7775000
         GRANT a pack 5 -> 0 5",
    );
}

#[test]
fn grant_is_retained_while_a_hold_can_be_billed_to_it() {
    assert_script_on(
        &build_keyspace("OPEN a\nGRANT a pack 100 UNTIL T+1\nRESERVE a 30 r1 600"),
        "wait 300
         RESERVE a 30 r1 7776000 -> 1 0
         wait 7775000
         SETTLE a 30 r1 -> 0 0
         SHOW a -> pack 30",
    );
}

#[test]
fn loaded_account_is_not_deleted_while_it_has_an_exhausted_grant() {
    let mut keyspace = build_keyspace("LOAD a 0 0\nGRANT a pay-81 500\nCHARGE a 500 r1");
    keyspace.execute(&Command::Ack("a", usize::MAX), T * 1000);
    let action = keyspace.run_maintenance("a", (T + 200_000) * 1000, usize::MAX);
    assert_ne!(action, Some(MaintenanceAction::Delete));
    assert_script_on(
        &keyspace,
        "wait 200000\nLOAD a 0 0 -> 1 0\nGRANT a pay-81 500 -> 1 0",
    );
}
