//! Crashes, lost acknowledgements and blocked accounts, on each database.

use std::thread;
use std::time::Duration;

use test_support::{
    APPLY_CONFIG, FaultProxy, ProxyAction, SyncFixture, TOTAL_USED_QUERY, account_key,
    assert_accepted, assert_contains, format_redis_url, open_accounts, read_sample_config,
};

database_tests!(
    lost_acknowledgement_causes_no_double_billing,
    failing_accounts_do_not_block_others,
    overflowing_sums_are_rejected_atomically,
    concurrent_syncs_stay_exact_under_repeated_kills,
    invalid_statement_or_schema_version_fails_at_startup,
);

fn lost_acknowledgement_causes_no_double_billing(fixture: &mut SyncFixture) {
    fixture.add_users(0..3);
    fixture.charge_users(0..3, 0..100);
    let proxy = FaultProxy::with_trigger(fixture.redis.port, "QUOTA.MEND", || {
        ProxyAction::DropRequest
    });
    let log = fixture
        .start_sync_with_urls(
            &format_redis_url(proxy.port),
            &fixture.sql.url(),
            &["--drain"],
        )
        .expect_exit_code(0);
    assert_contains(&log, "stored 300 entries, and found 300 stored before");
    assert!(!log.contains("Redis applied"), "{log}");
    fixture.assert_usage_totals(3, 100);
}

fn failing_accounts_do_not_block_others(fixture: &mut SyncFixture) {
    fixture.sql.query(
        "DROP TABLE IF EXISTS mirror; INSERT INTO quota VALUES (12, 1, 0, 0), (13, 1, 0, 0);
         CREATE TABLE mirror (user_id int, used bigint, cap bigint, CHECK (used <= cap));
         INSERT INTO mirror VALUES (13, 0, 1)",
    );
    let mirror_config = r#"[[apply]]
        accounts = '^quota:remain:(?<user>1[23]|x):1$'
        sql = "UPDATE mirror SET used = used + ? WHERE user_id = ?"
        params = ["amount", "user:int"]"#;
    fixture.write_config(&(APPLY_CONFIG.to_owned() + mirror_config));
    fixture.add_users(0..10);
    fixture.add_users(14..20);
    let mut redis = fixture.redis.client();
    // Users 10 and 11 have no row, 12 has none in `mirror`, and 13 violates a constraint.
    open_accounts(&mut redis, 10..14);
    fixture.charge_users(0..20, 0..2);
    redis.assert_replies(
        "QUOTA.OPEN quota:remain:x:1 JOURNAL -> 0 0\nQUOTA.SETTLE quota:remain:x:1 1 a -> 0 -1",
    );

    let log = fixture.run_drain(1);
    let blocked_message = |user| format!("account 'quota:remain:{user}:1' is blocked: [[apply]]");
    assert_contains(
        &log,
        &format!("{} 1: matched no row", blocked_message("10")),
    );
    assert_contains(
        &log,
        &format!("{} 2: matched no row", blocked_message("12")),
    );
    assert_contains(&log, &format!("{} 2: ", blocked_message("13")));
    assert_contains(
        &log,
        &format!("{} 2: 'x' is not a 64-bit integer", blocked_message("x")),
    );
    assert_contains(&log, "5 account(s) could not be stored");
    fixture.assert_usage_totals(16, 2);
    assert_eq!(fixture.get_pending_entry_count(), 13);

    // A running sync retries blocked accounts, and stores them once the cause is fixed.
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log(&blocked_message("13"));
    fixture.add_rows(10..12);
    fixture
        .sql
        .query("UPDATE mirror SET cap = 9; INSERT INTO mirror VALUES (12, 0, 9)");
    sync.wait_for_log("account 'quota:remain:13:1' is no longer blocked");
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "40");
    fixture.assert_usage_totals(20, 2);
}

fn overflowing_sums_are_rejected_atomically(fixture: &mut SyncFixture) {
    const LARGE_AMOUNT: i64 = 5_000_000_000_000_000_000;
    fixture.write_config(&format!("unmatched = 'store'\n{}", read_sample_config()));
    fixture.add_users(0..8);
    let mut redis = fixture.redis.client();
    let mut spend = |key: &str, grant_used: i64, ids: &[&str]| {
        redis.call(&format!("DEL {key}"));
        let open = format!("QUOTA.OPEN {key} JOURNAL");
        let grant = format!("QUOTA.GRANT {key} g 0 USED {grant_used}");
        assert_accepted(&mut redis, [open, grant]);
        assert_accepted(
            &mut redis,
            ids.iter()
                .map(|id| format!("QUOTA.SETTLE {key} {LARGE_AMOUNT} {id}")),
        );
    };
    spend("in-sql", 0, &["a"]);
    fixture.run_drain(0);
    spend("in-sql", 0, &["b"]);
    spend("in-batch", -LARGE_AMOUNT, &["a", "b"]);
    fixture.charge_users(0..8, 0..1);

    let log = fixture.run_drain(1);
    assert_contains(&log, "account 'in-sql' is blocked");
    assert_contains(
        &log,
        "the sum 10000000000000000000 for grant 'g' overflows i64",
    );
    let usage = "SELECT account, used FROM quota_usage WHERE grant_name = 'g'";
    assert_eq!(fixture.sql.query(usage), format!("in-sql|{LARGE_AMOUNT}"));
    assert_eq!(fixture.sql.query("SELECT count(*) FROM quota_entries"), "9");
    assert_eq!(
        (
            fixture.sql.query(TOTAL_USED_QUERY),
            fixture.get_pending_entry_count()
        ),
        ("8".into(), 5)
    );
}

fn concurrent_syncs_stay_exact_under_repeated_kills(fixture: &mut SyncFixture) {
    fixture.add_users(0..20);
    let mut random = fastrand::Rng::with_seed(11);
    // The two processes also race to create the tables.
    let mut syncs = [fixture.start_sync(&[]), fixture.start_sync(&[])];
    for iteration in 0..20 {
        syncs.iter().for_each(|sync| sync.wait_for_log("syncing"));
        fixture.charge_users(0..20, iteration * 25..(iteration + 1) * 25);
        // The sleep only randomizes the time of the kill.
        thread::sleep(Duration::from_millis(random.u64(..150)));
        let target = &mut syncs[random.usize(..2)];
        assert!(
            target.is_running() && !target.log().contains("account '"),
            "{}",
            target.log()
        );
        target.kill();
        *target = fixture.start_sync(&[]);
    }
    fixture.run_drain(0);
    fixture.assert_usage_totals(20, 500);
    fixture
        .redis
        .client()
        .assert_replies(&format!("QUOTA.REMAINGET {} -> 999500", account_key(0)));
}

fn invalid_statement_or_schema_version_fails_at_startup(fixture: &mut SyncFixture) {
    fixture.add_users(0..1);
    fixture.charge_users(0..1, 0..1);
    for (original, replacement, expected_error) in [
        ("UPDATE quota", "UPDATE quotas", "quotas"),
        ("SET used", "SET spent", "spent"),
        (r#", "type:int""#, "", "has 3 placeholders and 2 params"),
        (" AND type = ?", "", "3 params"),
        (
            "UPDATE quota SET",
            "SELECT 1 FROM quota WHERE",
            "one UPDATE",
        ),
        (" AND type", "; UPDATE quota SET type", "one statement"),
    ] {
        fixture.write_config(&APPLY_CONFIG.replace(original, replacement));
        let log = fixture.start_sync(&[]).expect_exit_code(1);
        assert_contains(&log, "[[apply]] 1");
        assert_contains(&log, expected_error);
    }
    assert_eq!(fixture.get_pending_entry_count(), 2);

    fixture.write_config(&read_sample_config());
    let running_sync = fixture.start_sync(&[]);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "1");
    fixture.sql.query("UPDATE quota_schema SET version = 4");
    fixture.charge_users(0..1, 1..2);
    running_sync.wait_for_log("the schema version is no longer 3");
    assert_contains(
        &fixture.start_sync(&[]).expect_exit_code(1),
        "schema version 4",
    );
    fixture.assert_usage_totals(1, 1);
}
