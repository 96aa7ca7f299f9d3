//! The settings of a `[[table]]`, on each database.

use test_support::{
    Engine, OTHER_TABLE_CONFIG, SyncFixture, assert_contains, http_get, read_sample_config,
    wait_until,
};

database_tests!(
    scale_converts_decimals_and_floats,
    misread_column_fails_at_startup,
    where_suspends_account_without_changing_grants,
    where_selects_one_of_several_rows,
    unlimited_row_rejects_nothing,
    reset_at_excludes_earlier_entries_and_their_refunds,
    refund_never_takes_used_below_zero,
    used_beside_balance_counts_every_grant,
    reads_and_partial_reservations_request_a_check,
);

/// Creates the table `other` with an `id` and `columns`, and maps it with `settings`.
pub fn create_table(fixture: &SyncFixture, columns: &str, settings: &str) {
    let create = format!("CREATE TABLE other (id int PRIMARY KEY, {columns})");
    (fixture.sql).query(&format!("DROP TABLE IF EXISTS other; {create}"));
    fixture.write_config(&format!("{OTHER_TABLE_CONFIG}{settings}"));
}

/// Returns a timestamp type with milliseconds, and an expression for the current time in it.
pub fn get_time_syntax(fixture: &SyncFixture) -> (&'static str, &'static str) {
    match fixture.sql.engine {
        Engine::Postgres => ("timestamptz(3)", "clock_timestamp()"),
        Engine::Sqlite => ("datetime", "strftime('%Y-%m-%d %H:%M:%f')"),
        Engine::Mysql | Engine::Mariadb => ("datetime(3)", "UTC_TIMESTAMP(3)"),
    }
}

/// Waits until the clock differs from every earlier time, also after rounding.
pub fn advance_clock(fixture: &SyncFixture) {
    let mut redis = fixture.redis.client();
    let now_ms = redis.get_time_ms();
    redis.wait_until_time(now_ms + 3);
}

#[track_caller]
pub fn wait_for_available(fixture: &SyncFixture, key: &str, expected: i64) {
    let mut redis = fixture.redis.client();
    wait_until(&format!("{key} has {expected} available"), || {
        redis.call(&format!("QUOTA.REMAINGET {key}")) == expected.to_string()
    });
}

fn scale_converts_decimals_and_floats(fixture: &mut SyncFixture) {
    for (id, column_type) in [(1, "decimal(20,8)"), (2, "double precision")] {
        // The previous account's row is about to be dropped.
        fixture.redis.client().assert_replies("FLUSHALL -> OK");
        let columns = format!("credit {column_type}, spend {column_type}");
        let settings = "balance = 'credit'\nused = 'spend'\nscale = 8";
        create_table(fixture, &columns, settings);
        (fixture.sql).query(&format!("INSERT INTO other VALUES ({id}, 10.00, 0.1)"));
        let mut redis = fixture.redis.client();
        redis.assert_replies(&format!(
            "QUOTA.LOAD other:{id} 1000000000 0 -> 0 1000000000
             QUOTA.CHARGE other:{id} 5000 a -> 0 999995000"
        ));
        fixture.run_drain(0);
        let is_exact = "SELECT count(*) FROM other WHERE credit = 9.99995 AND spend = 0.10005";
        assert_eq!(fixture.sql.query(is_exact), "1", "{column_type}");

        fixture.sql.query("UPDATE other SET credit = credit + 0.2");
        fixture.run_drain(0);
        redis.assert_replies(&format!("QUOTA.REMAINGET other:{id} -> 1019995000"));
    }
}

fn misread_column_fails_at_startup(fixture: &mut SyncFixture) {
    let (time, _) = get_time_syntax(fixture);
    let mut cases = vec![
        ("total decimal(20,8)", "", "needs the setting scale"),
        ("total double precision", "", "needs the setting scale"),
        ("total decimal(20,2)", "scale = 8", "fewer than scale = 8"),
        ("total bigint", "scale = 2", "fewer than scale = 2"),
        ("total bigint", "scale = 19", "at most 18"),
        ("total bigint", "where = 'gone IS NULL'", "where = "),
        ("total bigint", "unlimited = 'total ='", "unlimited = "),
        ("total bigint", "reset_at = 'name'", "must be a timestamp"),
        (
            "total bigint",
            "reset_at = 'at'\nupdated_at = 'at'",
            "twice",
        ),
        ("x int", "balance = 'x'\nreset_at = 'at'", "beside balance"),
    ];
    match fixture.sql.engine {
        Engine::Sqlite => cases.push(("total int", "where = 'id=?'", "no placeholder")),
        Engine::Postgres => cases.extend([
            ("total real", "scale = 2", "4-byte float"),
            ("total numeric", "", "needs the setting scale"),
        ]),
        Engine::Mysql | Engine::Mariadb => cases.extend([
            ("total float", "scale = 2", "4-byte float"),
            (
                "total int, x timestamp NULL ON UPDATE CURRENT_TIMESTAMP",
                "reset_at = 'x'",
                "has ON UPDATE",
            ),
        ]),
    }
    for (columns, settings, expected_error) in cases {
        let columns = format!("{columns}, used bigint, name varchar(9), at {time}");
        create_table(fixture, &columns, settings);
        assert_contains(&fixture.run_drain(1), expected_error);
    }
}

fn where_suspends_account_without_changing_grants(fixture: &mut SyncFixture) {
    let settings = "where = 'n IS NULL -- not deleted'";
    create_table(fixture, "total int, used int, n int", settings);
    (fixture.sql).query("INSERT INTO other VALUES (1, 100, 0, 1)");
    let mut redis = fixture.redis.client();
    redis.assert_replies(
        "QUOTA.LOAD other:1 100 0 -> 0 100
         QUOTA.GRANT other:1 pack 50 PRIORITY 9 -> 0 150
         QUOTA.CHARGE other:1 30 a -> 0 120",
    );
    assert_contains(&fixture.run_drain(0), "no row passes where");
    redis.assert_replies(
        "QUOTA.REMAINGET other:1 -> 0
         QUOTA.CHARGE other:1 1 b -> -2 1 0
         QUOTA.SETTLE other:1 5 c -> 0 0",
    );
    fixture.run_drain(0);
    fixture.run_subcommand("audit", 0);
    assert_eq!(fixture.sql.query("SELECT used FROM other"), "35");
    let count_corrections = "SELECT count(*) FROM quota_corrections";
    assert_eq!(fixture.sql.query(count_corrections), "0");

    fixture.sql.query("UPDATE other SET n = NULL, total = 200");
    fixture.run_drain(0);
    redis.assert_replies("QUOTA.REMAINGET other:1 -> 215");
}

fn where_selects_one_of_several_rows(fixture: &mut SyncFixture) {
    let index = match fixture.sql.engine {
        Engine::Postgres | Engine::Sqlite => "(id) WHERE deleted = 0",
        Engine::Mysql | Engine::Mariadb => "(id, deleted)",
    };
    fixture.sql.query(&format!(
        "CREATE TABLE other (id int, deleted int, total int, used int);
         CREATE UNIQUE INDEX live ON other {index};
         INSERT INTO other VALUES (1, 5, 9, 0), (1, 0, 9, 0), (2, 5, 9, 0), (3, 5, 9, 0), (3, 6, 9, 0)"
    ));
    for id in 1..=3 {
        fixture.redis.client().assert_replies(&format!(
            "QUOTA.LOAD other:{id} 9 0 -> 0 9
             QUOTA.CHARGE other:{id} 2 a -> 0 7"
        ));
    }
    fixture.write_config(OTHER_TABLE_CONFIG);
    assert_contains(&fixture.run_drain(1), "needs a [[table]] with where");

    fixture.write_config(&format!("{OTHER_TABLE_CONFIG}where = 'deleted = 0'"));
    let log = fixture.run_drain(1);
    assert_contains(&log, "'other:3' is blocked: [[table]] other: several rows");
    let charged = "SELECT id, deleted, used FROM other WHERE used > 0 ORDER BY id";
    assert_eq!(fixture.sql.query(charged), "1|0|2\n2|5|2");
    (fixture.redis.client()).assert_replies("QUOTA.REMAINGET other:3 -> 0");
}

fn unlimited_row_rejects_nothing(fixture: &mut SyncFixture) {
    const UNLIMITED: i64 = 1 << 62;
    for (id, column, expected) in [(1, "total", 70), (2, "balance", 100)] {
        // The previous account's row is about to be dropped.
        fixture.redis.client().assert_replies("FLUSHALL -> OK");
        let settings = format!("{column} = 'credit'\nused = 'used'\nunlimited = 'credit IS NULL'");
        create_table(fixture, "credit bigint, used bigint", &settings);
        (fixture.sql).query(&format!("INSERT INTO other VALUES ({id}, NULL, 0)"));
        let mut redis = fixture.redis.client();
        let key = format!("other:{id}");
        fixture.load_account(&key, UNLIMITED, 0);
        redis.assert_replies(&format!("QUOTA.CHARGE {key} 30 a -> 0 {}", UNLIMITED - 30));
        let log = fixture.run_drain(0);
        assert!(!log.contains("corrected account"), "{log}");
        let used = "SELECT used FROM other WHERE credit IS NULL";
        assert_eq!(fixture.sql.query(used), "30");

        for (credit, available) in [("100", expected), ("NULL", UNLIMITED - 30)] {
            (fixture.sql).query(&format!("UPDATE other SET credit = {credit}"));
            fixture.run_drain(0);
            redis.assert_replies(&format!("QUOTA.REMAINGET {key} -> {available}"));
        }
    }
}

fn reset_at_excludes_earlier_entries_and_their_refunds(fixture: &mut SyncFixture) {
    let (time, now) = get_time_syntax(fixture);
    let columns = format!("total int, used int, reset_at {time}");
    create_table(fixture, &columns, "reset_at = 'reset_at'");
    (fixture.sql).query("INSERT INTO other VALUES (1, 1000, 0, NULL)");
    let mut redis = fixture.redis.client();
    fixture.load_account("other:1", 1000, 0);
    redis.assert_replies("QUOTA.CHARGE other:1 80 stored -> 0 920");
    fixture.run_drain(0);
    redis.assert_replies("QUOTA.CHARGE other:1 90 pending -> 0 830");
    advance_clock(fixture);
    (fixture.sql).query(&format!("UPDATE other SET used = 0, reset_at = {now}"));
    advance_clock(fixture);
    redis.assert_replies(
        "QUOTA.CHARGE other:1 200 later -> 0 630
         QUOTA.REFUND other:1 55 stored -> 0 685
         QUOTA.REFUND other:1 40 pending -> 0 725
         QUOTA.REFUND other:1 5 later -> 0 730",
    );
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT used FROM other"), "195");
    assert_eq!(fixture.sql.query("SELECT used FROM quota_usage"), "270");
    redis.assert_replies(
        "QUOTA.REMAINGET other:1 -> 805
         QUOTA.CHARGE other:1 1 last -> 0 804",
    );

    create_table(fixture, "total int, used int, at bigint", "reset_at = 'at'");
    let now_seconds = redis.get_time_ms() / 1000;
    let next_hour = now_seconds + 3600;
    (fixture.sql).query(&format!(
        "INSERT INTO other VALUES (1, 1000, 0, {next_hour})"
    ));
    assert_contains(&fixture.run_drain(1), "in the future");
    (fixture.sql).query(&format!("UPDATE other SET at = {}", now_seconds - 600));
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT used FROM other"), "1");
}

fn refund_never_takes_used_below_zero(fixture: &mut SyncFixture) {
    fixture.add_other_table();
    fixture.write_config(OTHER_TABLE_CONFIG);
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.CHARGE other:1 80 z -> 0 20");
    fixture.run_drain(0);
    fixture.sql.query("UPDATE other SET used = 0");
    assert_contains(&fixture.run_drain(0), "cannot be dated without reset_at");
    redis.assert_replies(
        "QUOTA.REFUND other:1 80 z -> 0 ...
         QUOTA.CHARGE other:1 10 a -> 0 ...",
    );
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT used FROM other"), "10");
    redis.assert_replies("QUOTA.REMAINGET other:1 -> 90");
}

fn used_beside_balance_counts_every_grant(fixture: &mut SyncFixture) {
    let settings = "balance = 'credit'\nused = 'used'";
    create_table(fixture, "credit int, used int", settings);
    fixture.sql.query("INSERT INTO other VALUES (1, 100, 7)");
    let mut redis = fixture.redis.client();
    redis.assert_replies(
        "QUOTA.LOAD other:1 100 0 -> 0 100
         QUOTA.GRANT other:1 gift 20 UNTIL 4000000000 -> 0 120
         QUOTA.CHARGE other:1 15 a -> 0 105",
    );
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT * FROM other"), "1|100|22");
    redis.assert_replies("QUOTA.CHARGE other:1 15 b -> 0 90");
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT * FROM other"), "1|90|37");
}

fn reads_and_partial_reservations_request_a_check(fixture: &mut SyncFixture) {
    fixture.add_other_table();
    fixture.add_users(0..1);
    fixture.write_config(&(read_sample_config() + OTHER_TABLE_CONFIG));
    fixture.run_drain(0);
    // No sweep follows the first within the test's timeout.
    fixture.sql.query("UPDATE quota SET used = 5");
    let (sync, port) = fixture.start_sync_with_metrics();
    sync.wait_for_log("corrected account 'quota:remain:0:1' after drift");
    let count_corrections = "SELECT count(*) FROM quota_corrections";
    fixture.sql.wait_for_rows(count_corrections, "1");

    fixture.sql.query("UPDATE quota SET used = 6");
    wait_for_available(fixture, "quota:remain:0:1", 999_994);
    sync.wait_for_log("corrected account 'quota:remain:0:1' after an edit in SQL");

    fixture.sql.query("UPDATE other SET total = 500");
    (fixture.redis.client()).assert_replies("QUOTA.RESERVE other:1 300 a 60 UPTO -> 0 100");
    sync.wait_for_log("corrected account 'other:1' after an edit in SQL");
    let (_, metrics) = http_get(port, "/metrics");
    assert_contains(&metrics, "quota_sync_corrections_total 3");
    assert_contains(&metrics, "quota_sync_drift_corrections_total 1");
}
