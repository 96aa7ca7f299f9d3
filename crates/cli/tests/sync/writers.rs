//! Several writers that store the accounts of one primary at the same time.

use redis_quota_cli::store::schema::get_bucket;
use test_support::{
    Engine, SqlSession, SyncFixture, TOTAL_USED_QUERY, account_key, assert_contains, open_accounts,
    wait_until,
};

/// Enough for three partitions.
const USER_COUNT: u32 = 3000;

database_tests!(
    locked_bucket_delays_only_its_partition,
    bills_each_request_once_through_kills_rename_and_blocked_account,
    conflict_between_writers_blocks_no_account,
);

fn query_total_used(fixture: &SyncFixture) -> u32 {
    fixture.sql.query(TOTAL_USED_QUERY).parse().unwrap()
}

fn locked_bucket_delays_only_its_partition(fixture: &mut SyncFixture) {
    fixture.run_drain(0);
    fixture.add_users(0..USER_COUNT);
    fixture.charge_users(0..USER_COUNT, 0..1);
    let mut session = SqlSession::open(fixture);
    session.execute("BEGIN; UPDATE quota_locks SET bucket = bucket WHERE bucket = 128");
    let drain = fixture.start_sync(&["--drain"]);
    for bucket in [0, 255] {
        let is_in_bucket = |user: &u32| get_bucket(account_key(*user).as_bytes()) == bucket;
        let user = (0..USER_COUNT).find(is_in_bucket).unwrap();
        let query = format!("SELECT used FROM quota WHERE user_id = {user}");
        fixture.sql.wait_for_rows(&query, "1");
    }
    assert!(query_total_used(fixture) < USER_COUNT);
    session.execute("COMMIT");
    drain.expect_exit_code(0);
    fixture.assert_usage_totals(USER_COUNT, 1);
}

fn bills_each_request_once_through_kills_rename_and_blocked_account(fixture: &mut SyncFixture) {
    const ROUND_COUNT: u32 = 3;
    fixture.write_store_unmatched_config();
    // User 0 has no row yet, and so is blocked.
    open_accounts(&mut fixture.redis.client(), 0..1);
    fixture.add_users(1..USER_COUNT);
    let mut redis = fixture.redis.client();
    redis.assert_replies(
        "QUOTA.OPEN ada JOURNAL -> 0 0
         QUOTA.GRANT ada pack 100 -> 0 100
         QUOTA.CHARGE ada 30 before -> 0 70",
    );
    let mut syncs = ["3", "8"].map(|count| fixture.start_sync(&["--writers", count]));
    wait_until("Ada's entry is acknowledged", || {
        redis.call("QUOTA.ENTRIES ada 9").is_empty()
    });
    for round in 0..ROUND_COUNT {
        let used_before = query_total_used(fixture);
        fixture.charge_users(0..USER_COUNT, round..round + 1);
        if round == 1 {
            redis.assert_replies("RENAME ada bob -> OK\nQUOTA.CHARGE bob 5 after -> 0 65");
        }
        // The first commit of a round usually leaves other partitions in flight.
        wait_until("a partition is stored", || {
            query_total_used(fixture) > used_before
        });
        syncs[round as usize % 2] = fixture.start_sync(&[]);
    }
    let expected = (USER_COUNT - 1) * ROUND_COUNT;
    (fixture.sql).wait_for_rows(TOTAL_USED_QUERY, &expected.to_string());
    syncs[0].wait_for_log("account 'quota:remain:0:1' is blocked");
    drop(syncs);
    fixture.add_rows(0..1);
    fixture.run_drain(0);

    let users = format!("{USER_COUNT}|{ROUND_COUNT}|{ROUND_COUNT}");
    let entry_counts =
        "SELECT count(*) AS used FROM quota_entries WHERE account LIKE 'quota%' GROUP BY account";
    for rows in [
        "SELECT used FROM quota",
        "SELECT used FROM quota_usage WHERE account LIKE 'quota%'",
        entry_counts,
    ] {
        let query = format!("SELECT count(*), min(used), max(used) FROM ({rows}) AS t");
        assert_eq!(fixture.sql.query(&query), users, "{rows}");
    }
    let query = "SELECT account, used FROM quota_usage WHERE grant_name = 'pack' ORDER BY account";
    assert_eq!(fixture.sql.query(query), "ada|30\nbob|5");
    redis.assert_replies("EXISTS ada -> 0\nQUOTA.CHARGE bob 65 rest -> 0 0");
    let remaining = format!("0 {}", 1_000_000 - ROUND_COUNT - 1);
    let charge = |user| format!("QUOTA.CHARGE {} 1 last -> {remaining}\n", account_key(user));
    redis.assert_replies(&String::from_iter((0..USER_COUNT).map(charge)));
    let corrections = "SELECT count(*) FROM quota_corrections";
    assert_eq!(fixture.sql.query(corrections), "0");
}

/// A trigger adds each user's usage to one of two shared rows, which writers lock in any order.
fn conflict_between_writers_blocks_no_account(fixture: &mut SyncFixture) {
    fixture.add_users(0..USER_COUNT);
    let update = "UPDATE other SET used = used + NEW.used - OLD.used WHERE id = NEW.user_id % 2";
    let trigger = "CREATE TRIGGER summing BEFORE UPDATE ON quota FOR EACH ROW";
    fixture.sql.query(
        "CREATE TABLE other (id int PRIMARY KEY, used int); INSERT INTO other VALUES (0, 0), (1, 0)",
    );
    fixture.sql.query(&match fixture.sql.engine {
        Engine::Postgres => format!(
            "CREATE OR REPLACE FUNCTION add_to_sum() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN {update}; RETURN NEW; END'; {trigger} EXECUTE FUNCTION add_to_sum()"
        ),
        _ => format!("{trigger} {update}"),
    });
    fixture.charge_users(0..USER_COUNT, 0..1);
    let log = fixture.run_drain(0);
    assert!(
        !log.contains("blocked") && !log.contains("retrying"),
        "{log}"
    );
    fixture.assert_usage_totals(USER_COUNT, 1);
    let sum = fixture.sql.query("SELECT sum(used) FROM other");
    assert_eq!(sum, USER_COUNT.to_string());
}

#[test]
fn continues_with_fewer_writers_at_connection_limit() {
    SyncFixture::run_with_shared_database(Engine::Mariadb, |fixture| {
        fixture.run_drain(0);
        fixture.add_users(0..USER_COUNT);
        fixture.charge_users(0..USER_COUNT, 0..1);
        let limit = "ALTER USER quota WITH MAX_USER_CONNECTIONS";
        fixture.sql.query(&format!("{limit} 1"));
        assert_contains(&fixture.run_drain(0), "cannot connect another writer");
        fixture.sql.query(&format!("{limit} 0"));
        fixture.assert_usage_totals(USER_COUNT, 1);
    });
}
