//! Keys that the service opens again, on each database.

use test_support::{OTHER_TABLE_CONFIG, SyncFixture, parse_command};

use crate::reconciliation::wait_until_available;
use crate::recovery::run_and_drain;

database_tests!(
    plan_that_is_spent_twice_is_paid_from_other_credit,
    refund_returns_to_plan_that_merge_has_rescheduled,
    retry_paid_by_new_grant_or_debt_costs_nothing,
    old_dump_does_not_revert_settings,
    deleted_and_reopened_account_is_merged_without_sweep,
    reopened_table_account_gets_grant_from_row,
    idle_timeout_prevents_merge_only_once_elapsed,
);

pub const FUNDED_ACCOUNT: &str = "QUOTA.OPEN ada JOURNAL -> 0 0
    QUOTA.GRANT ada plan 1000 -> 0 1000
    QUOTA.GRANT ada wallet 5000 PRIORITY 9 -> 0 6000
    QUOTA.CHARGE ada 200 a -> 0 5800";

fn reopened_table_account_gets_grant_from_row(fixture: &mut SyncFixture) {
    fixture.add_other_table();
    fixture.write_config(OTHER_TABLE_CONFIG);
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.CHARGE other:1 30 a -> 0 70");
    fixture.run_drain(0);
    redis.assert_replies(
        "FLUSHALL -> OK
         QUOTA.OPEN other:1 JOURNAL -> 0 0
         QUOTA.GRANT other:1 payment 50 PRIORITY 9 -> 0 50
         QUOTA.CHARGE other:1 5 b -> 0 45",
    );
    fixture.run_drain(0);
    redis.assert_replies("QUOTA.CHARGE other:1 30 a -> 1 115\nQUOTA.CHARGE other:1 10 c -> 0 105");
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT used FROM other"), "40");

    redis.assert_replies("FLUSHALL -> OK\nQUOTA.OPEN other:1 JOURNAL -> 0 0");
    fixture.run_drain(0);
    redis.assert_replies("QUOTA.REMAINGET other:1 -> 105");
    fixture.run_subcommand("audit", 0);
}

fn idle_timeout_prevents_merge_only_once_elapsed(fixture: &mut SyncFixture) {
    let mut redis = run_and_drain(
        fixture,
        "QUOTA.OPEN expired JOURNAL IDLE 1 REMEMBER 1 -> 0 0
         QUOTA.GRANT expired plan 100 -> 0 100
         QUOTA.CHARGE expired 30 a -> 0 70
         QUOTA.OPEN lost JOURNAL IDLE 3600 REMEMBER 1 -> 0 0
         QUOTA.GRANT lost plan 100 -> 0 100
         QUOTA.CHARGE lost 30 a -> 0 70",
    );
    let expiry_ms = redis.get_time_ms() + 1001;
    redis.wait_until_time(expiry_ms);
    redis.assert_replies(
        "FLUSHALL -> OK
         QUOTA.OPEN expired JOURNAL -> 0 0
         QUOTA.GRANT expired plan 100 USED 10 -> 0 90
         QUOTA.OPEN lost JOURNAL -> 0 0
         QUOTA.GRANT lost plan 100 USED 10 -> 0 90",
    );
    fixture.run_drain(0);
    redis.assert_replies("QUOTA.REMAINGET expired -> 90\nQUOTA.REMAINGET lost -> 70");

    // The next merge starts from the baseline that was taken after the idle timeout.
    redis.assert_replies("FLUSHALL -> OK\nQUOTA.OPEN expired JOURNAL -> 0 0");
    let _sync = fixture.start_sync(&[]);
    wait_until_available(&mut redis, "expired", 90);
}

fn old_dump_does_not_revert_settings(fixture: &mut SyncFixture) {
    run_and_drain(fixture, FUNDED_ACCOUNT);
    run_and_drain(
        fixture,
        "SAVE -> OK\nQUOTA.OPEN ada REMEMBER 600 IDLE 90000 -> 0 5800",
    );
    fixture.redis.restart();
    fixture.run_drain(0);
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN ada REMEMBER 600 IDLE 90000 -> 1 5800");

    // A change on the old dump is newer than SQL's.
    fixture.redis.restart();
    run_and_drain(fixture, "QUOTA.OPEN ada REMEMBER 700 -> 0 5800");
    run_and_drain(fixture, "FLUSHALL -> OK")
        .assert_replies("QUOTA.OPEN ada REMEMBER 700 -> 1 5800");
}

fn deleted_and_reopened_account_is_merged_without_sweep(fixture: &mut SyncFixture) {
    let mut redis = run_and_drain(fixture, FUNDED_ACCOUNT);
    redis.assert_replies("FLUSHALL -> OK");
    let _sync = fixture.start_sync(&[]);
    // Recovery starts only after the first sweep.
    wait_until_available(&mut redis, "ada", 5800);
    for (command, balance) in [("DEL", 5900), ("UNLINK", 6000)] {
        redis.assert_replies(&format!(
            "CONFIG RESETSTAT -> OK
             MULTI -> OK
             {command} ada -> QUEUED
             QUOTA.OPEN ada JOURNAL -> QUEUED
             QUOTA.GRANT ada pay-{balance} 100 -> QUEUED
             EXEC -> 1 0 0 0 100"
        ));
        wait_until_available(&mut redis, "ada", balance);
        assert!(!redis.call("INFO commandstats").contains("cmdstat_scan"));
        test_support::wait_until("no entry is pending", || {
            fixture.get_pending_entry_count() == 0
        });
    }
}

fn retry_paid_by_new_grant_or_debt_costs_nothing(fixture: &mut SyncFixture) {
    let mut redis = run_and_drain(fixture, FUNDED_ACCOUNT);
    // The larger backlog takes several reads.
    for (round, backlog) in [(1, 0), (2, 12_000)] {
        let id = format!("paid{round}");
        run_and_drain(fixture, &format!("QUOTA.CHARGE ada 300 {id} -> 0 ..."));
        let balance: i64 = redis.query("QUOTA.REMAINGET ada");
        redis.assert_replies(&format!(
            "FLUSHALL -> OK
             QUOTA.OPEN ada JOURNAL -> 0 0
             QUOTA.GRANT ada pack{round} 100 -> 0 100
             QUOTA.SETTLE ada 300 {id} -> 0 -200"
        ));
        let settle = |index| parse_command(&format!("QUOTA.SETTLE ada 1 r{index}"));
        redis.pipeline((0..backlog).map(settle));
        fixture.run_drain(0);
        let expected = balance + 100 - backlog;
        redis.assert_replies(&format!("QUOTA.SHOW ada -> balance {expected} ..."));
    }
    fixture.run_subcommand("audit", 0);
}

const PLAN: &str = "QUOTA.GRANT ada plan 1000 FROM 1700000000 EVERY 100 YEARS";

fn plan_that_is_spent_twice_is_paid_from_other_credit(fixture: &mut SyncFixture) {
    let open = format!("QUOTA.OPEN ada JOURNAL -> 0 0\n{PLAN} -> 0 1000");
    let usage = "QUOTA.GRANT ada pack 5000 -> 0 6000\nQUOTA.CHARGE ada 1200 a -> 0 4800";
    run_and_drain(fixture, &format!("{open}\n{usage}"));
    let reopen = format!("FLUSHALL -> OK\n{open}\nQUOTA.CHARGE ada 900 b -> 0 100");
    run_and_drain(fixture, &reopen).assert_replies("QUOTA.REMAINGET ada -> 3900");
    let usage_query = "SELECT grant_name, used FROM quota_usage ORDER BY 1";
    assert_eq!(fixture.sql.query(usage_query), "pack|1100\nplan|1000");

    // What a downgrade has forgiven stays forgiven.
    let downgrade = format!("{} VERSION 1", PLAN.replace("1000", "100"));
    run_and_drain(fixture, &format!("{downgrade} -> 0 3900"));
    let reopen = format!(
        "FLUSHALL -> OK
         QUOTA.OPEN ada JOURNAL -> 0 0
         {downgrade} -> 0 100
         QUOTA.CHARGE ada 30 c -> 0 70"
    );
    run_and_drain(fixture, &reopen).assert_replies("QUOTA.REMAINGET ada -> 3870");
    fixture.run_subcommand("audit", 0);
}

fn refund_returns_to_plan_that_merge_has_rescheduled(fixture: &mut SyncFixture) {
    let open = format!("QUOTA.OPEN ada JOURNAL -> 0 0\n{PLAN} -> 0 1000");
    run_and_drain(fixture, &format!("{open}\nQUOTA.CHARGE ada 28 a -> 0 972"));
    let reopen = open.replace("1700000000", "1700000019");
    run_and_drain(
        fixture,
        &format!("FLUSHALL -> OK\n{reopen}\nQUOTA.CHARGE ada 15 b -> 0 985"),
    );
    run_and_drain(fixture, "QUOTA.REFUND ada 15 b -> 0 972");
    assert_eq!(
        fixture.sql.query("SELECT period, used FROM quota_usage"),
        "1700000000|28"
    );
}
