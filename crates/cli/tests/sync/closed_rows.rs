//! Entries that must not change a row of a `[[table]]`, on each database.

use test_support::{OTHER_TABLE_CONFIG, SyncFixture};

use crate::table_settings::{advance_clock, create_table, get_time_syntax};

database_tests!(
    closed_account_does_not_wait_for_row,
    old_dump_of_closed_account_does_not_wait_for_row,
    reset_at_dates_refund_by_latest_charge_of_reused_id,
);

const USAGE_QUERY: &str = "SELECT sum(used) FROM quota_usage";

fn closed_account_does_not_wait_for_row(fixture: &mut SyncFixture) {
    // Account 1 has no row, account 2 one excluded row, and account 3 two of them.
    fixture.sql.query(
        "CREATE TABLE other (id int, total int, used int, deleted int, UNIQUE (id, deleted));
         INSERT INTO other VALUES (2, 100, 0, 1), (3, 100, 0, 1), (3, 100, 0, 2)",
    );
    fixture.write_config(&format!("{OTHER_TABLE_CONFIG}where = 'deleted = 0'"));
    for id in 1..=3 {
        fixture.redis.client().assert_replies(&format!(
            "QUOTA.LOAD other:{id} 100 0 -> 0 100
             QUOTA.CHARGE other:{id} 30 a -> 0 70
             QUOTA.CLOSE other:{id} -> 0 0"
        ));
    }
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query(USAGE_QUERY), "90");
    let changed_rows = fixture
        .sql
        .query("SELECT id, used FROM other WHERE used > 0");
    assert_eq!(changed_rows, "2|30");
    fixture.redis.client().assert_replies("DBSIZE -> 0");
}

fn old_dump_of_closed_account_does_not_wait_for_row(fixture: &mut SyncFixture) {
    fixture.add_other_table();
    fixture.write_config(OTHER_TABLE_CONFIG);
    fixture.run_drain(0);
    (fixture.redis.client()).assert_replies("SAVE -> OK\nQUOTA.CLOSE other:1 -> 0 0");
    fixture.run_drain(0);
    fixture.sql.query("DELETE FROM other");
    fixture.redis.restart();
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.CHARGE other:1 30 a -> 0 70");
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query(USAGE_QUERY), "30");
    redis.assert_replies("DBSIZE -> 0");
}

fn reset_at_dates_refund_by_latest_charge_of_reused_id(fixture: &mut SyncFixture) {
    let (time, now) = get_time_syntax(fixture);
    let columns = format!("total int, used int, reset_at {time}");
    create_table(fixture, &columns, "reset_at = 'reset_at'");
    (fixture.sql).query("INSERT INTO other VALUES (1, 1000, 0, NULL)");
    let mut redis = fixture.redis.client();
    redis.assert_replies(
        "QUOTA.OPEN other:1 JOURNAL REMEMBER 1 -> 0 0
         QUOTA.GRANT other:1 quota 1000 -> 0 1000
         QUOTA.CHARGE other:1 80 a -> 0 920",
    );
    fixture.run_drain(0);
    let expiry_ms = redis.get_time_ms() + 1001;
    redis.wait_until_time(expiry_ms);
    (fixture.sql).query(&format!("UPDATE other SET used = 0, reset_at = {now}"));
    advance_clock(fixture);
    redis.assert_replies("QUOTA.CHARGE other:1 80 a -> 0 840");
    fixture.run_drain(0);
    // Recovery restores the id with this retention, so the refund does not race with its expiry.
    fixture
        .sql
        .query("UPDATE quota_accounts SET remember = 3600");
    redis.assert_replies("FLUSHALL -> OK\nQUOTA.LOAD other:1 1000 80 -> 0 920");
    fixture.run_drain(0);
    redis.assert_replies("QUOTA.REFUND other:1 30 a -> 0 950");
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT used FROM other"), "50");
}
