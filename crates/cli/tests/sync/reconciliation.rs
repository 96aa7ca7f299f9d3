//! Reconciliation of Redis with SQL, on each database.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use test_support::{
    Client, OTHER_TABLE_CONFIG, Program, SyncFixture, TOTAL_USED_QUERY, account_key,
    assert_contains, format_redis_url, wait_until,
};

database_tests!(
    reconciles_stale_rdb_and_preserves_idempotency_keys_and_holds,
    propagates_user_table_edits_to_redis,
    balance_column_is_compared_with_remaining_amount,
    takes_baseline_once_per_incarnation_and_key,
    reconciliation_does_not_reset_idle_timeout,
    makes_no_false_corrections_under_load_and_kills,
    sync_without_table_config_loses_no_charges,
);

const CORRECTIONS_QUERY: &str = "SELECT account, grant_name, total_before, used_before, total_after, \
                           used_after FROM quota_corrections ORDER BY account, grant_name, at";

pub const CORRECTION_COUNT_QUERY: &str = "SELECT count(*) FROM quota_corrections";

#[track_caller]
pub fn wait_until_available(redis: &mut Client, key: &str, available: i64) {
    wait_until(&format!("{key} has {available} available"), || {
        redis.call(&format!("QUOTA.REMAINGET {key}")) == available.to_string()
    });
}

fn reconciles_stale_rdb_and_preserves_idempotency_keys_and_holds(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    fixture
        .sql
        .query("INSERT INTO quota VALUES (7, 1, 100, 10)");
    fixture.redis.client().assert_replies(
        "QUOTA.LOAD quota:remain:7:1 100 10 -> 0 90
         QUOTA.CHARGE quota:remain:7:1 5 a -> 0 85
         QUOTA.RESERVE quota:remain:7:1 20 stream 600 -> 0 65
         QUOTA.OPEN ada JOURNAL -> 0 0
         QUOTA.GRANT ada plan 50 FROM 2020-01-31T00:00[Asia/Shanghai] EVERY 100 YEARS -> 0 50
         QUOTA.GRANT ada wallet 100 USED 30 -> 0 120
         SAVE -> OK
         QUOTA.CHARGE quota:remain:7:1 7 b -> 0 58
         QUOTA.GRANT ada wallet 200 VERSION 1 -> 0 220
         QUOTA.GRANT ada pack 40 UNTIL 4000000000 -> 0 260
         QUOTA.CHARGE ada 60 c -> 0 200",
    );
    let sync = fixture.start_sync(&[]);
    wait_until("no journal entry is pending", || {
        fixture.get_pending_entry_count() == 0
    });
    assert_eq!(fixture.sql.query(CORRECTION_COUNT_QUERY), "0");

    fixture.redis.restart();
    let mut redis = fixture.redis.client();
    wait_until_available(&mut redis, "quota:remain:7:1", 58);
    wait_until_available(&mut redis, "ada", 200);
    redis.assert_replies("QUOTA.CHARGE quota:remain:7:1 5 a -> 1 58");
    fixture.sql.wait_for_rows(CORRECTION_COUNT_QUERY, "4");
    assert_eq!(
        fixture.sql.query(CORRECTIONS_QUERY).replace("NULL", ""),
        "ada|pack|||40|40\nada|plan|50|0|50|20\nada|wallet|100|30|200|30\n\
         quota:remain:7:1|quota|100|15|100|22"
    );
    assert_eq!(fixture.sql.query(TOTAL_USED_QUERY), "22");
    assert_contains(
        &sync.log(),
        "15 used of 100 in Redis, and 22 used of 100 in SQL",
    );

    // The client retries a charge that Redis lost. Its id came back with its usage.
    redis.assert_replies("QUOTA.CHARGE quota:remain:7:1 7 b -> 1 58");
    assert_eq!(fixture.sql.query(TOTAL_USED_QUERY), "22");
    fixture.run_subcommand("audit", 0);
}

fn propagates_user_table_edits_to_redis(fixture: &mut SyncFixture) {
    fixture
        .sql
        .query("INSERT INTO quota VALUES (1, 1, 10, 10), (2, 1, 10, 0)");
    fixture.load_account(&account_key(1), 10, 10);
    fixture.load_account(&account_key(2), 10, 0);
    let mut redis = fixture.redis.client();
    let mut sync = fixture.start_sync(&[]);
    wait_until("no journal entry is pending", || {
        fixture.get_pending_entry_count() == 0
    });

    fixture
        .sql
        .query("UPDATE quota SET used = 0 WHERE user_id = 1");
    wait_until("a rejection triggers reconciliation", || {
        redis.call("QUOTA.CHARGE quota:remain:1:1 4 a") == "0 6"
    });
    fixture
        .sql
        .query("UPDATE quota SET total = 25 WHERE user_id = 2");
    redis.call("QUOTA.LOAD quota:remain:2:1 25 0");
    wait_until_available(&mut redis, &account_key(2), 25);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "4");
    assert!(sync.terminate().success());

    // No client uses the account, so only the sweep can detect these edits.
    let sync = fixture.start_sync(&["--sweep", "1"]);
    for (total, available) in [(3, -1), (-20, -24), (50, 46)] {
        fixture.sql.query(&format!(
            "UPDATE quota SET total = {total} WHERE user_id = 1"
        ));
        wait_until_available(&mut redis, &account_key(1), available);
    }
    fixture.sql.query("DELETE FROM quota WHERE user_id = 2");
    sync.wait_for_log("'quota:remain:2:1' is not corrected: its row is missing");
    redis.assert_replies("QUOTA.REMAINGET quota:remain:2:1 -> 25");
    fixture.sql.wait_for_rows(CORRECTION_COUNT_QUERY, "5");
    assert_eq!(fixture.sql.query(TOTAL_USED_QUERY), "4");
}

fn balance_column_is_compared_with_remaining_amount(fixture: &mut SyncFixture) {
    fixture.write_config(&format!("{OTHER_TABLE_CONFIG}balance = 'credit'"));
    fixture.sql.query(
        "CREATE TABLE other (id int PRIMARY KEY, credit int); INSERT INTO other VALUES (1, 100)",
    );
    fixture.load_account("other:1", 100, 0);
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.CHARGE other:1 30 a -> 0 70");
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query(CORRECTION_COUNT_QUERY), "0");
    for credit in [500, -45, 0] {
        fixture
            .sql
            .query(&format!("UPDATE other SET credit = {credit}"));
        fixture.run_drain(0);
        redis.assert_replies(&format!("QUOTA.REMAINGET other:1 -> {credit}"));
        assert_eq!(
            fixture.sql.query("SELECT credit FROM other"),
            credit.to_string()
        );
    }
}

fn takes_baseline_once_per_incarnation_and_key(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    let mut redis = fixture.redis.client();
    for script in [
        "QUOTA.OPEN ada -> 0 0
         QUOTA.GRANT ada wallet 100 USED 10 -> 0 90
         QUOTA.CHARGE ada 5 a -> 0 85
         QUOTA.OPEN ada JOURNAL -> 0 85
         QUOTA.CHARGE ada 5 b -> 0 80",
        "RENAME ada bob -> OK
         QUOTA.CHARGE bob 5 c -> 0 75",
        "RENAME bob ada -> OK",
        "QUOTA.REMAINGET ada -> 75
         QUOTA.CLOSE ada -> 0 0
         QUOTA.OPEN ada JOURNAL -> 0 0
         QUOTA.GRANT ada wallet 60 -> 0 60
         QUOTA.CHARGE ada 1 d -> 0 59",
    ] {
        redis.assert_replies(script);
        fixture.run_drain(0);
    }
    assert_eq!(fixture.sql.query(CORRECTION_COUNT_QUERY), "0");
    let grants = "SELECT grant_name, total, base FROM quota_grants WHERE account = 'ada'";
    assert_eq!(fixture.sql.query(grants), "wallet|60|-5");

    fixture
        .sql
        .query("UPDATE quota_usage SET used = used + 9 WHERE account = 'ada'");
    fixture.run_drain(0);
    redis.assert_replies("QUOTA.REMAINGET ada -> 50");
}

fn reconciliation_does_not_reset_idle_timeout(fixture: &mut SyncFixture) {
    fixture.add_rows(1..2);
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.LOAD quota:remain:1:1 1000000 0 IDLE 2 -> 0 1000000");
    let _sync = fixture.start_sync(&["--sweep", "1"]);
    wait_until("the idle account expires", || {
        redis.call("QUOTA.CHARGE quota:remain:1:1 2000000 a") == "-1 1 0"
    });
}

fn makes_no_false_corrections_under_load_and_kills(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    fixture.add_users(0..5);
    fixture.run_drain(0);
    let is_finished = AtomicBool::new(false);
    let mut redis = fixture.redis.client();
    let build_commands = |n: u32| {
        let (mapped_key, unmapped_key) = (account_key(n % 5), format!("own:{}", n / 50));
        [
            format!("QUOTA.CHARGE {mapped_key} 3 r{n}"),
            format!("QUOTA.REFUND {mapped_key} 1 r{n}"),
            format!("QUOTA.CHARGE {mapped_key} 2000000 rejected"),
            format!("QUOTA.OPEN {unmapped_key} JOURNAL"),
            format!("QUOTA.GRANT {unmapped_key} plan 40 FROM 1600000000 EVERY 1 SECOND ROLLOVER 9"),
            format!("QUOTA.GRANT {unmapped_key} wallet {} VERSION {n}", n % 50),
            format!("QUOTA.SETTLE {unmapped_key} 7 s{n}"),
        ]
    };
    thread::scope(|scope| {
        let audit_thread = scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(1);
            let mut syncs = [0, 1].map(|_| fixture.start_sync(&["--sweep", "1"]));
            for _ in 0..6 {
                let audit =
                    fixture.start_subcommand(&format_redis_url(fixture.redis.port), "audit");
                audit.expect_exit_code(0);
                syncs[random.usize(..2)] = fixture.start_sync(&["--sweep", "1"]);
            }
            is_finished.store(true, Relaxed);
        });
        for n in (0..).take_while(|_| !is_finished.load(Relaxed) && !audit_thread.is_finished()) {
            build_commands(n)
                .iter()
                .for_each(|call| _ = redis.call(call));
            let next = redis.get_time_ms() + 2;
            redis.wait_until_time(next);
        }
    });
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query(CORRECTIONS_QUERY), "");
    assert_ne!(fixture.sql.query(TOTAL_USED_QUERY), "0");
}

fn sync_without_table_config_loses_no_charges(fixture: &mut SyncFixture) {
    fixture.run_drain(0);
    fixture.add_users(0..2);
    fixture.charge_users(0..2, 0..3);
    let start_without_config = || {
        Program::start_sync(
            &format_redis_url(fixture.redis.port),
            &fixture.sql.url(),
            &["--drain"],
        )
    };
    assert_contains(
        &start_without_config().expect_exit_code(1),
        "an earlier config had a [[table]]",
    );
    fixture.run_drain(0);
    fixture.assert_usage_totals(2, 3);
    assert_eq!(fixture.sql.query(CORRECTION_COUNT_QUERY), "0");

    fixture.sql.query("DELETE FROM quota_shapes");
    fixture.charge_users(0..2, 3..4);
    start_without_config().expect_exit_code(0);
}
