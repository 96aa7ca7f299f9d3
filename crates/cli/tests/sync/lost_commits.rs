//! A database that is restored from a backup and so loses commits, on each database.

use test_support::{SyncFixture, assert_accepted, assert_contains, http_get, wait_until};

use crate::recovery::run_and_drain;

database_tests!(
    lost_commits_restore_no_credit_until_accepted,
    grants_in_lost_commits_are_reported_and_applied_once,
    trust_redis_writes_lost_usage_and_grants_to_sql,
    accounts_are_only_listed_after_lost_commits,
    ids_of_lost_commits_survive_loss_of_redis,
);

fn back_up_tables(fixture: &SyncFixture) {
    run_for_each_table(fixture, "CREATE TABLE #_old AS SELECT * FROM #");
}

/// Simulates a restore of the backup, which loses every later commit.
fn restore_tables(fixture: &SyncFixture) {
    run_for_each_table(
        fixture,
        "DELETE FROM #; INSERT INTO # SELECT * FROM #_old; DROP TABLE #_old",
    );
}

/// Runs `statements` once per table, with `#` replaced by the table name.
fn run_for_each_table(fixture: &SyncFixture, statements: &str) {
    let tables =
        "quota quota_entries quota_usage quota_runs quota_accounts quota_lives quota_grants";
    let scripts: Vec<_> = tables
        .split(' ')
        .map(|table| statements.replace('#', table))
        .collect();
    fixture.sql.query(&scripts.join(";"));
}

fn lost_commits_restore_no_credit_until_accepted(fixture: &mut SyncFixture) {
    fixture.add_users(0..2);
    fixture.charge_users(0..2, 0..1);
    fixture.run_drain(0);
    back_up_tables(fixture);
    fixture.charge_users(0..2, 1..4);
    fixture.run_drain(0);
    restore_tables(fixture);
    assert_contains(&fixture.run_subcommand("audit", 1), "has lost commits");

    // The sync keeps storing entries, and still reports the loss after it records new commit ids.
    fixture.charge_users(0..2, 4..5);
    assert_contains(&fixture.run_drain(1), "has lost commits");
    let (sync, port) = fixture.start_sync_with_metrics();
    wait_until("/healthz reports lost commits", || {
        http_get(port, "/healthz").1.contains("lost commits")
    });
    let log = fixture.run_subcommand("audit --repair", 1);
    assert_contains(
        &log,
        "5 used of 1000000 in Redis, and 2 used of 1000000 in SQL",
    );
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.REMAINGET quota:remain:1:1 -> 999995");

    fixture
        .sql
        .query("UPDATE quota SET used = 5 WHERE user_id = 0");
    fixture.run_subcommand("audit --repair --accept-loss", 0);
    redis.assert_replies(
        "QUOTA.REMAINGET quota:remain:0:1 -> 999995
         QUOTA.REMAINGET quota:remain:1:1 -> 999998",
    );
    wait_until("/healthz returns 200", || {
        http_get(port, "/healthz").0 == 200
    });
    sync.wait_for_log("the loss has been accepted");
    fixture.run_subcommand("audit", 0);
}

fn grants_in_lost_commits_are_reported_and_applied_once(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN ada JOURNAL -> 0 0\nQUOTA.SETTLE ada 70 a -> 0 -70");
    fixture.run_drain(0);
    back_up_tables(fixture);
    redis.assert_replies(
        "QUOTA.GRANT ada pay 100 -> 0 30
         QUOTA.OPEN new JOURNAL -> 0 0
         QUOTA.GRANT new wallet 100 USED 5 -> 0 95
         QUOTA.CHARGE new 10 a -> 0 85",
    );
    fixture.run_drain(0);
    restore_tables(fixture);
    fixture.run_drain(1);

    let log = fixture.run_subcommand("audit", 1);
    assert_contains(
        &log,
        "'debt' has 0 used of 0 in Redis, and 70 used of 0 in SQL",
    );
    assert_contains(
        &log,
        "'pay' has 70 used of 100 in Redis, and 0 used of 100 in SQL",
    );
    assert_contains(
        &log,
        "new: grant 'wallet' has 15 used of 100 in Redis, and 0 used",
    );
    fixture
        .sql
        .query("INSERT INTO quota_usage VALUES ('new', 'wallet', 0, 10)");
    fixture.run_subcommand("audit --repair --accept-loss", 0);
    fixture.run_drain(0);
    redis.assert_replies("QUOTA.REMAINGET ada -> 30\nQUOTA.REMAINGET new -> 85");
    let usage = "SELECT grant_name, used FROM quota_usage ORDER BY grant_name";
    assert_eq!(fixture.sql.query(usage), "debt|0\npay|70\nwallet|10");
    fixture.run_subcommand("audit", 0);
}

fn trust_redis_writes_lost_usage_and_grants_to_sql(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    fixture.add_users(0..1);
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN ada JOURNAL -> 0 0");
    fixture.run_drain(0);
    back_up_tables(fixture);
    fixture.sql.query("UPDATE quota SET total = 2000000");
    redis.assert_replies(
        "QUOTA.GRANT ada wallet 1000 USED 500 -> 0 500
         QUOTA.CHARGE ada 100 a -> 0 400
         QUOTA.CHARGE quota:remain:0:1 400 a -> 0 999600",
    );
    fixture.run_drain(0);
    restore_tables(fixture);
    // This charge is still pending during the repair, and must be billed once.
    redis.assert_replies("QUOTA.CHARGE quota:remain:0:1 305 b -> 0 1999295");

    // Redis has the only copy of the top-up.
    let log = fixture.run_subcommand("audit --repair --trust-redis", 1);
    assert_contains(&log, "has lost commits");
    fixture.sql.query("UPDATE quota SET total = 2000000");
    fixture.run_subcommand("audit --repair --trust-redis", 0);
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT used FROM quota"), "705");
    redis.assert_replies("QUOTA.REMAINGET quota:remain:0:1 -> 1999295\nFLUSHALL -> OK");
    fixture.run_drain(0);
    redis.assert_replies("QUOTA.REMAINGET ada -> 400");
}

fn accounts_are_only_listed_after_lost_commits(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN ada JOURNAL -> 0 0\nQUOTA.GRANT ada wallet 100 -> 0 100");
    fixture.run_drain(0);
    back_up_tables(fixture);
    redis.assert_replies("QUOTA.CLOSE ada -> 0 0\nQUOTA.OPEN bob JOURNAL -> 0 0");
    fixture.run_drain(0);
    restore_tables(fixture);
    redis.assert_replies("SWAPDB 1 2 -> OK");
    fixture.run_drain(1);
    assert_contains(
        &fixture.run_subcommand("audit --repair --trust-redis", 1),
        "ada: it is missing",
    );
    fixture.run_drain(0);
    redis.assert_replies("EXISTS ada -> 0");
}

fn ids_of_lost_commits_survive_loss_of_redis(fixture: &mut SyncFixture) {
    let script = "QUOTA.OPEN ada JOURNAL -> 0 0\nQUOTA.GRANT ada wallet 9000 -> 0 9000";
    let mut redis = run_and_drain(fixture, script);
    back_up_tables(fixture);
    // These take several pages of the export.
    assert_accepted(
        &mut redis,
        (0..3000).map(|id| format!("QUOTA.CHARGE ada 1 r{id}")),
    );
    run_and_drain(
        fixture,
        "QUOTA.CHARGE ada 100 kept -> 0 5900
         QUOTA.CHARGE ada 200 refunded -> 0 5700
         QUOTA.REFUND ada 50 refunded -> 0 5750
         QUOTA.CHARGE ada 40 late -> 0 5710",
    );
    restore_tables(fixture);
    // These are pending during the repair, and must still be billed.
    redis.assert_replies("QUOTA.REFUND ada 40 late -> 0 5750\nQUOTA.CHARGE ada 7 new -> 0 5743");
    fixture.run_subcommand("audit --repair --trust-redis", 0);
    fixture.run_drain(0);

    run_and_drain(fixture, "FLUSHALL -> OK").assert_replies(
        "QUOTA.CHARGE ada 1 r0 -> 1 5743
         QUOTA.CHARGE ada 1 r2999 -> 1 5743
         QUOTA.REFUND ada 50 refunded -> 1 5743
         QUOTA.REFUND ada 30 kept -> 0 5773",
    );
    fixture.run_drain(0);
    // This retry reaches Redis before the ids do.
    let script = "FLUSHALL -> OK\nQUOTA.OPEN ada JOURNAL -> 0 0\nQUOTA.SETTLE ada 1 r5 -> 0 -1";
    run_and_drain(fixture, script).assert_replies("QUOTA.REMAINGET ada -> 5773");
    assert_eq!(
        fixture.sql.query("SELECT sum(used) FROM quota_usage"),
        "3227"
    );
}
