//! The recipes of docs/tables.md, each against the race that it prevents.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use test_support::{Engine, OTHER_TABLE_CONFIG, SqlSession, SyncFixture, TEST_TIMEOUT, wait_until};

use crate::table_settings::{create_table, get_time_syntax, wait_for_available};

database_tests!(
    monthly_reset_counts_exactly_the_later_charges,
    removed_user_is_billed_until_suspended,
    rotated_key_loses_no_charge,
    top_up_is_visible_at_once_in_any_order,
    whole_row_write_under_lock_loses_no_charge,
);

const TOTAL: i64 = 1_000_000;

/// Runs `edit` while a client charges `other:1` and a sync runs. Returns the units that Redis
/// accepted, once all are stored.
fn race_with_charges(fixture: &SyncFixture, edit: impl FnOnce()) -> i64 {
    fixture.load_account("other:1", TOTAL, 0);
    let mut sync = fixture.start_sync(&[]);
    let (mut redis, is_done) = (fixture.redis.client(), AtomicBool::new(false));
    let accepted_count = thread::scope(|scope| {
        let client = scope.spawn(|| {
            // The deadline ends this thread if `edit` panics.
            let deadline = Instant::now() + TEST_TIMEOUT;
            let ids = (0..).take_while(|_| !is_done.load(Relaxed) && Instant::now() < deadline);
            let is_accepted = |id: &i64| {
                thread::sleep(Duration::from_millis(2));
                (redis.call(&format!("QUOTA.CHARGE other:1 1 r{id}"))).starts_with("0 ")
            };
            ids.filter(is_accepted).count() as i64
        });
        wait_for_stored_charge(fixture);
        edit();
        is_done.store(true, Relaxed);
        client.join().unwrap()
    });
    assert!(sync.terminate().success());
    fixture.run_drain(0);
    accepted_count
}

fn wait_for_stored_charge(fixture: &SyncFixture) {
    let count_entries = || (fixture.sql).try_query("SELECT count(*) FROM quota_entries");
    let before = count_entries().unwrap_or("0".into());
    wait_until("another charge is stored", || {
        count_entries().is_ok_and(|count| count != before)
    });
}

/// Runs `first` and `second` in one transaction, between which charges become pending.
fn run_slow_transaction(fixture: &SyncFixture, first: &str, second: &str) {
    let mut session = SqlSession::open(fixture);
    let is_sqlite = fixture.sql.engine == Engine::Sqlite;
    session.execute(if is_sqlite {
        "BEGIN IMMEDIATE"
    } else {
        "BEGIN"
    });
    session.execute(first);
    wait_until("charges are pending", || {
        fixture.get_pending_entry_count() >= 60
    });
    session.execute(&format!("{second}; COMMIT"));
    wait_for_stored_charge(fixture);
}

#[track_caller]
fn assert_used(fixture: &SyncFixture, condition: &str, expected: i64) {
    let query = format!("SELECT used FROM other WHERE {condition}");
    assert_eq!(fixture.sql.query(&query), expected.to_string());
    let script = format!("QUOTA.REMAINGET other:1 -> {}", TOTAL - expected);
    fixture.redis.client().assert_replies(&script);
}

fn monthly_reset_counts_exactly_the_later_charges(fixture: &mut SyncFixture) {
    let (time, now) = get_time_syntax(fixture);
    let columns = format!("total int, used int, reset_at {time}");
    create_table(fixture, &columns, "reset_at = 'reset_at'");
    (fixture.sql).query(&format!("INSERT INTO other VALUES (1, {TOTAL}, 0, NULL)"));
    let accepted_count = race_with_charges(fixture, || {
        let set_time = format!("UPDATE other SET reset_at = {now}");
        run_slow_transaction(fixture, "UPDATE other SET used = 0", &set_time);
    });
    let count_later = "SELECT count(*) FROM quota_entries AS e, other WHERE e.at >= reset_at";
    let later_count = fixture.sql.query(count_later).parse().unwrap();
    assert!(later_count <= accepted_count - 60);
    assert_used(fixture, "id = 1", later_count);
}

fn removed_user_is_billed_until_suspended(fixture: &mut SyncFixture) {
    let columns = "total int, used int, deleted int";
    create_table(fixture, columns, "where = 'deleted IS NULL'");
    (fixture.sql).query(&format!("INSERT INTO other VALUES (1, {TOTAL}, 0, NULL)"));
    let accepted_count = race_with_charges(fixture, || {
        fixture.sql.query("UPDATE other SET deleted = 1");
        wait_for_available(fixture, "other:1", 0);
    });
    let used = fixture.sql.query("SELECT used FROM other");
    assert_eq!(used, accepted_count.to_string());
    (fixture.redis.client()).assert_replies("QUOTA.CHARGE other:1 1 late -> -2 1 0");
}

fn rotated_key_loses_no_charge(fixture: &mut SyncFixture) {
    fixture.sql.query(&format!(
        "CREATE TABLE other (id int, secret int, revoked int, total int, used int, UNIQUE (id, secret));
         INSERT INTO other VALUES (1, 1, NULL, {TOTAL}, 0)"
    ));
    fixture.write_config(&format!("{OTHER_TABLE_CONFIG}where = 'revoked IS NULL'"));
    let accepted_count = race_with_charges(fixture, || {
        run_slow_transaction(
            fixture,
            "UPDATE other SET revoked = 1 WHERE secret = 1",
            "INSERT INTO other SELECT id, 2, NULL, total, used FROM other WHERE secret = 1",
        );
    });
    assert_used(fixture, "secret = 2", accepted_count);
}

fn top_up_is_visible_at_once_in_any_order(fixture: &mut SyncFixture) {
    create_table(fixture, "total int, used int, version int", "");
    (fixture.sql).query(&format!("INSERT INTO other VALUES (1, {TOTAL}, 0, 0)"));
    let mut redis = fixture.redis.client();
    let accepted_count = race_with_charges(fixture, || {
        let top_up = format!("UPDATE other SET total = total + {TOTAL}, version = version + 1");
        for version in [2, 4, 6] {
            fixture.sql.query(&format!("{top_up}; {top_up}"));
            // The slower of two concurrent requests reaches Redis last.
            for sent in [version, version - 1] {
                let total = (sent + 1) * TOTAL;
                redis.call(&format!("QUOTA.GRANT other:1 quota {total} VERSION {sent}"));
                assert!(redis.query::<i64>("QUOTA.REMAINGET other:1") > version * TOTAL);
            }
            wait_for_stored_charge(fixture);
        }
    });
    let available = 7 * TOTAL - accepted_count;
    redis.assert_replies(&format!("QUOTA.REMAINGET other:1 -> {available}"));
    let lowered = "SELECT count(*) FROM quota_corrections WHERE total_after < total_before";
    assert_eq!(fixture.sql.query(lowered), "0");
}

fn whole_row_write_under_lock_loses_no_charge(fixture: &mut SyncFixture) {
    create_table(fixture, "total int, used int", "");
    (fixture.sql).query(&format!("INSERT INTO other VALUES (1, {TOTAL}, 0)"));
    let accepted_count = race_with_charges(fixture, || {
        // The temporary table stands for the ORM's object.
        let is_sqlite = fixture.sql.engine == Engine::Sqlite;
        let lock = if is_sqlite { "" } else { "FOR UPDATE" };
        run_slow_transaction(
            fixture,
            &format!(
                "CREATE TEMPORARY TABLE loaded (used int);
                 INSERT INTO loaded SELECT used FROM other {lock}"
            ),
            "UPDATE other SET used = (SELECT used FROM loaded)",
        );
    });
    assert_used(fixture, "id = 1", accepted_count);
}
