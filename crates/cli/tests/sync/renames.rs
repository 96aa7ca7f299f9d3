//! Renamed and copied accounts, on each database.

use redis::cmd;
use test_support::{OTHER_TABLE_CONFIG, SyncFixture};

use crate::merges::FUNDED_ACCOUNT;
use crate::reconciliation::CORRECTION_COUNT_QUERY;
use crate::recovery::run_and_drain;

database_tests!(
    reopened_key_of_renamed_account_is_new_account,
    running_sync_and_audit_detect_rename_before_merge,
    swapped_keys_keep_their_own_credit,
    pending_entries_are_billed_to_former_key_once,
    unseen_rename_survives_restart,
    rename_of_old_dump_keeps_stored_grants_and_ids,
    pending_entries_follow_renamed_row,
);

const BILLS_QUERY: &str =
    "SELECT account, sum(used) FROM quota_usage GROUP BY account ORDER BY account";

fn reopened_key_of_renamed_account_is_new_account(fixture: &mut SyncFixture) {
    run_and_drain(fixture, FUNDED_ACCOUNT);
    let mut redis = run_and_drain(
        fixture,
        "RENAME ada bob -> OK
         QUOTA.OPEN ada JOURNAL -> 0 0
         QUOTA.GRANT ada plan 70 -> 0 70
         QUOTA.CHARGE ada 7 a -> 0 63
         QUOTA.CHARGE bob 100 b -> 0 5700",
    );
    let balances = "QUOTA.REMAINGET ada -> 63\nQUOTA.REMAINGET bob -> 5700";
    redis.assert_replies(balances);
    assert_eq!(fixture.sql.query(CORRECTION_COUNT_QUERY), "0");
    run_and_drain(fixture, "FLUSHALL -> OK").assert_replies(balances);
    fixture.run_subcommand("audit", 0);
}

fn running_sync_and_audit_detect_rename_before_merge(fixture: &mut SyncFixture) {
    let mut redis = run_and_drain(fixture, FUNDED_ACCOUNT);
    redis.assert_replies("RENAME ada bob -> OK\nQUOTA.OPEN ada JOURNAL -> 0 0");
    fixture.run_subcommand("audit --repair", 0);
    let _sync = fixture.start_sync(&[]);
    let usage_query = "SELECT sum(used) FROM quota_usage";
    redis.assert_replies("QUOTA.CHARGE bob 1 b -> 0 5799");
    fixture.sql.wait_for_rows(usage_query, "201");
    redis.assert_replies(
        "RENAME bob eve -> OK
         QUOTA.OPEN bob JOURNAL -> 0 0
         QUOTA.GRANT bob trial 10 -> 0 10
         QUOTA.CHARGE bob 1 c -> 0 9",
    );
    fixture.sql.wait_for_rows(usage_query, "202");
    fixture.run_drain(0);
    redis.assert_replies(
        "QUOTA.REMAINGET ada -> 0\nQUOTA.REMAINGET bob -> 9\nQUOTA.REMAINGET eve -> 5799",
    );
}

fn swapped_keys_keep_their_own_credit(fixture: &mut SyncFixture) {
    let second_account = "QUOTA.OPEN bob JOURNAL -> 0 0\nQUOTA.GRANT bob trial 10 -> 0 10";
    run_and_drain(fixture, &format!("{FUNDED_ACCOUNT}\n{second_account}"));
    let swap = "RENAME ada temp -> OK\nRENAME bob ada -> OK\nRENAME temp bob -> OK";
    run_and_drain(fixture, swap)
        .assert_replies("QUOTA.REMAINGET ada -> 10\nQUOTA.REMAINGET bob -> 5800");
}

fn pending_entries_are_billed_to_former_key_once(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    let mut redis = fixture.redis.client();
    redis.assert_replies(FUNDED_ACCOUNT);
    let unacknowledged: Vec<u8> = redis.query("DUMP ada");
    fixture.run_drain(0);
    // As after a sync has died between its commit and its acknowledgement.
    redis.send(cmd("RESTORE").arg(("ada", 0, unacknowledged, "REPLACE")));
    redis.assert_replies("QUOTA.CHARGE ada 30 b -> 0 5770");
    let payload: Vec<u8> = redis.query("DUMP ada");
    redis.send(cmd("RESTORE").arg(("restored", 0, payload)));
    fixture.run_subcommand("audit --repair", 0);
    run_and_drain(
        fixture,
        "QUOTA.CHARGE ada 4 c -> 0 5766
         COPY ada copy -> 1
         QUOTA.CHARGE copy 500 d -> 0 5266
         RENAME ada bob -> OK
         QUOTA.CHARGE bob 60 e -> 0 5706
         RENAME bob eve -> OK
         QUOTA.CHARGE eve 7 f -> 0 5699",
    );
    assert_eq!(
        fixture.sql.query(BILLS_QUERY),
        "ada|234\nbob|60\ncopy|500\neve|7"
    );
    assert_eq!(fixture.sql.query(CORRECTION_COUNT_QUERY), "0");
    run_and_drain(fixture, "FLUSHALL -> OK").assert_replies(
        "DBSIZE -> 3
         QUOTA.CHARGE restored 30 b -> 1 5770
         QUOTA.CHARGE copy 500 d -> 1 5266
         QUOTA.CHARGE eve 60 e -> 1 5699
         QUOTA.REFUND eve 200 a -> 0 5899",
    );
}

fn unseen_rename_survives_restart(fixture: &mut SyncFixture) {
    let mut redis = run_and_drain(fixture, FUNDED_ACCOUNT);
    redis.assert_replies("RENAME ada bob -> OK\nSAVE -> OK");
    fixture.redis.restart();
    let script = "QUOTA.OPEN ada JOURNAL -> 0 0\nQUOTA.GRANT ada trial 10 -> 0 10";
    run_and_drain(fixture, script)
        .assert_replies("QUOTA.REMAINGET ada -> 10\nQUOTA.REMAINGET bob -> 5800");
    fixture.run_subcommand("audit", 0);
}

fn rename_of_old_dump_keeps_stored_grants_and_ids(fixture: &mut SyncFixture) {
    run_and_drain(fixture, FUNDED_ACCOUNT);
    run_and_drain(
        fixture,
        "SAVE -> OK\nQUOTA.GRANT ada payment 100 -> 0 5900\nQUOTA.CHARGE ada 30 b -> 0 5870",
    );
    fixture.redis.restart();
    run_and_drain(
        fixture,
        "RENAME ada bob -> OK\nQUOTA.CHARGE bob 5 c -> 0 5795",
    )
    .assert_replies("QUOTA.CHARGE bob 30 b -> 1 5865\nEXISTS ada -> 0");
}

fn pending_entries_follow_renamed_row(fixture: &mut SyncFixture) {
    fixture.add_other_table();
    fixture.write_config(OTHER_TABLE_CONFIG);
    fixture.run_drain(0);
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.CHARGE other:1 30 a -> 0 70\nRENAME other:1 other:2 -> OK");
    fixture.sql.query("UPDATE other SET id = 2");
    assert!(!fixture.run_drain(0).contains("is missing"));
    assert_eq!(fixture.sql.query("SELECT id, used FROM other"), "2|30");
    redis.assert_replies("QUOTA.REMAINGET other:2 -> 70");
}
