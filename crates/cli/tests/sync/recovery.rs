//! Recovery of accounts that Redis has lost, and `QUOTA.CLOSE`, on each database.

use redis::cmd;
use test_support::{
    Client, Engine, Program, SyncFixture, assert_accepted, assert_contains, format_redis_url,
};

use crate::reconciliation::{CORRECTION_COUNT_QUERY, wait_until_available};

database_tests!(
    merges_reopened_account_and_recreates_others,
    repeated_grants_give_no_fresh_credit,
    recovers_rollover_and_debt,
    deleted_account_is_only_listed,
    closed_account_stays_closed,
    renamed_account_is_not_recreated_under_old_key,
    recovers_ids_of_hot_account,
);

/// Runs `script`, and then the sync until it is drained.
#[track_caller]
pub fn run_and_drain(fixture: &SyncFixture, script: &str) -> Client {
    fixture.write_store_unmatched_config();
    let mut redis = fixture.redis.client();
    redis.assert_replies(script);
    fixture.run_drain(0);
    redis
}

const PAID_ACCOUNT: &str = "QUOTA.OPEN ada JOURNAL REMEMBER 7200 -> 0 0
    QUOTA.GRANT ada plan 1000 FROM 1700000000 EVERY 100 YEARS -> 0 1000
    QUOTA.GRANT ada pack 5000 -> 0 6000
    QUOTA.CHARGE ada 1200 a -> 0 4800";

fn merges_reopened_account_and_recreates_others(fixture: &mut SyncFixture) {
    run_and_drain(
        fixture,
        &format!("{PAID_ACCOUNT}\n{}", PAID_ACCOUNT.replace("ada", "bob")),
    );
    fixture.redis.restart();
    assert_contains(&fixture.run_subcommand("audit", 1), "bob: it is missing");
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN ada JOURNAL -> 0 0\nQUOTA.GRANT ada pay-2 100 -> 0 100");
    let _sync = fixture.start_sync(&[]);
    wait_until_available(&mut redis, "ada", 4900);
    wait_until_available(&mut redis, "bob", 4800);
    assert_contains(&redis.call("QUOTA.SHOW ada"), "remember 7200");
    redis.assert_replies(
        "QUOTA.CHARGE ada 1200 a -> 1 4900
         QUOTA.SETTLE bob 1201 a -> 1 4800
         QUOTA.REFUND bob 300 a -> 0 5100
         FLUSHALL -> OK",
    );
    wait_until_available(&mut redis, "ada", 4900);
    fixture.run_drain(0);
    fixture.run_subcommand("audit", 0);
}

fn repeated_grants_give_no_fresh_credit(fixture: &mut SyncFixture) {
    run_and_drain(fixture, PAID_ACCOUNT);
    run_and_drain(
        fixture,
        "QUOTA.REFUND ada 700 a -> 0 5500\nQUOTA.GRANT ada trial 50 UNTIL 1700000000 -> 0 5500",
    );
    let mut redis = run_and_drain(
        fixture,
        "FLUSHALL -> OK
         QUOTA.OPEN ada JOURNAL -> 0 0
         QUOTA.GRANT ada plan 1000 FROM 1750000000 EVERY 100 YEARS -> 0 1000
         QUOTA.GRANT ada pack 5000 USED 4000 -> 0 2000
         QUOTA.CHARGE ada 30 b -> 0 1970
         QUOTA.GRANT ada trial 50 UNTIL 4000000000 -> 0 2020",
    );
    redis.assert_replies("QUOTA.REMAINGET ada -> 5470");
    let usage = "SELECT period, used FROM quota_usage WHERE grant_name = 'plan'";
    assert_eq!(fixture.sql.query(usage), "1700000000|530");
    fixture.run_subcommand("audit", 0);
}

fn recovers_rollover_and_debt(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    let mut redis = fixture.redis.client();
    let renewal_time = redis.get_time_ms() / 1000 + 3;
    let plan = format!("plan 1000 FROM {} EVERY 1 DAY", renewal_time - 86_400);
    redis.assert_replies(&format!(
        "QUOTA.OPEN spent JOURNAL -> 0 0
         QUOTA.GRANT spent {plan} ROLLOVER 1000 -> 0 1000
         QUOTA.OPEN debtor JOURNAL -> 0 0
         QUOTA.GRANT debtor {plan} -> 0 1000
         QUOTA.SETTLE debtor 1300 a -> 0 -300
         SAVE -> OK
         QUOTA.CHARGE spent 1000 a -> 0 0
         QUOTA.OPEN saver JOURNAL IDLE 1 -> 0 0
         QUOTA.GRANT saver {plan} ROLLOVER 1000 -> 0 1000
         QUOTA.CHARGE saver 100 a -> 0 900"
    ));
    redis.wait_until_time(renewal_time * 1000);
    run_and_drain(
        fixture,
        "QUOTA.CHARGE spent 10 b -> 0 990
         QUOTA.CHARGE saver 10 b -> 0 1890
         QUOTA.CHARGE debtor 10 b -> 0 690",
    );
    let balances = "QUOTA.REMAINGET spent -> 990\nQUOTA.REMAINGET saver -> 1890\nQUOTA.REMAINGET debtor -> 690";
    fixture.redis.restart();
    run_and_drain(fixture, "QUOTA.CHARGE debtor 0 c -> 0 700").assert_replies(balances);
    let usage = "SELECT used FROM quota_usage WHERE account = 'debtor' ORDER BY used";
    assert_eq!(fixture.sql.query(usage), "0\n310\n1000");
    run_and_drain(fixture, "FLUSHALL -> OK").assert_replies(balances);
}

fn deleted_account_is_only_listed(fixture: &mut SyncFixture) {
    run_and_drain(
        fixture,
        &format!("{PAID_ACCOUNT}\n{}", PAID_ACCOUNT.replace("ada", "bob")),
    );
    run_and_drain(fixture, "DEL ada bob -> 2");
    let mut redis = run_and_drain(fixture, "FLUSHALL -> OK");
    redis.assert_replies("DBSIZE -> 0");
    assert_contains(
        &fixture.run_subcommand("audit", 1),
        "2 account(s) have problems",
    );
    assert_contains(
        &fixture.run_subcommand("restore --close b?b", 0),
        "closed 1 accounts",
    );
    assert_contains(
        &fixture.run_subcommand("restore --yes *", 0),
        "restored 1 accounts",
    );
    run_and_drain(fixture, "QUOTA.OPEN bob JOURNAL -> 0 0");
    redis.assert_replies("QUOTA.REMAINGET ada -> 4800\nQUOTA.REMAINGET bob -> 0");
    fixture.run_subcommand("audit", 0);
}

fn closed_account_stays_closed(fixture: &mut SyncFixture) {
    let accounts = ["ada", "bob", "eve"].map(|name| PAID_ACCOUNT.replace("ada", name));
    run_and_drain(fixture, &accounts.join("\n"));
    let mut redis = run_and_drain(
        fixture,
        "SAVE -> OK
         QUOTA.CHARGE ada 5 b -> 0 4795
         QUOTA.CLOSE ada -> 0 0
         QUOTA.CLOSE ada -> -1 1 0
         QUOTA.CHARGE ada 1 c -> -1 1 0
         QUOTA.OPEN ada JOURNAL -> 0 0
         QUOTA.GRANT ada pack 70 -> 0 70
         QUOTA.CHARGE ada 7 d -> 0 63
         QUOTA.CLOSE bob -> 0 0
         QUOTA.CLOSE eve -> 0 0",
    );
    redis.assert_replies("DBSIZE -> 1\nQUOTA.REMAINGET ada -> 63");
    assert_eq!(fixture.sql.query(CORRECTION_COUNT_QUERY), "0");
    let usage = "SELECT sum(used) FROM quota_usage WHERE account = 'ada'";
    assert_eq!(fixture.sql.query(usage), "1212");

    fixture.redis.restart();
    let mut redis = run_and_drain(fixture, "QUOTA.GRANT eve payment 40 -> 0 4840");
    redis.assert_replies("QUOTA.REMAINGET ada -> 63\nEXISTS bob -> 0\nQUOTA.REMAINGET eve -> 40");
    fixture.run_subcommand("audit", 0);
}

fn renamed_account_is_not_recreated_under_old_key(fixture: &mut SyncFixture) {
    run_and_drain(fixture, PAID_ACCOUNT);
    // The swap changes the epoch, as a restart would, before the sync has seen the rename.
    let mut redis = run_and_drain(fixture, "RENAME ada bob -> OK\nSWAPDB 1 2 -> OK");
    redis.assert_replies("EXISTS ada -> 0");
    run_and_drain(fixture, "COPY bob eve -> 1");
    run_and_drain(fixture, "FLUSHALL -> OK");
    redis.assert_replies("DBSIZE -> 2\nQUOTA.REMAINGET bob -> 4800\nQUOTA.REMAINGET eve -> 4800");
}

fn recovers_ids_of_hot_account(fixture: &mut SyncFixture) {
    let mut redis = run_and_drain(
        fixture,
        "QUOTA.OPEN ada JOURNAL -> 0 0\nQUOTA.GRANT ada pack 30000 -> 0 30000",
    );
    assert_accepted(
        &mut redis,
        (0..21_000).map(|id| format!("QUOTA.CHARGE ada 1 r{id}")),
    );
    fixture.run_drain(0);
    run_and_drain(fixture, "FLUSHALL -> OK");
    let retries =
        (0..21_000).map(|id| cmd("QUOTA.CHARGE").arg(("ada", 1, format!("r{id}"))).take());
    assert!(
        redis
            .pipeline(retries)
            .iter()
            .all(|reply| reply == "1 9000")
    );
}

#[test]
fn repair_refuses_wrong_database() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    run_and_drain(&fixture, PAID_ACCOUNT);
    let (redis_url, path) = (
        format_redis_url(fixture.redis.port),
        fixture.path("typo.db"),
    );
    let run = |command: &str| {
        let target = ["--redis", &redis_url, "--sql", &format!("sqlite:{path}")];
        Program::start(command.split(' ').chain(target)).expect_exit_code(1)
    };
    run("audit --repair");
    assert!(!std::fs::exists(&path).unwrap());
    for command in [
        "sync --drain",
        "audit --repair",
        "restore --yes",
        "restore --close",
    ] {
        assert_contains(&run(command), "has been synced to another database");
    }
    fixture.run_drain(0);
}
