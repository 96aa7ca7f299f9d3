//! Lock contention between the sync and the user's transactions.

use test_support::{
    APPLY_CONFIG, OTHER_TABLE_CONFIG, SqlSession, SyncFixture, TOTAL_USED_QUERY, assert_accepted,
    read_sample_config, select_by_engine,
};

use crate::schema::create_schema_version_1;

database_tests!(
    row_locks_block_only_their_accounts_with_table,
    row_locks_block_only_their_accounts_with_apply,
    table_lock_blocks_only_its_accounts_with_table,
    table_lock_blocks_only_its_accounts_with_apply,
    does_not_deadlock_with_user_transaction,
    schema_upgrade_does_not_block_readers,
);

fn row_locks_block_only_their_accounts_with_table(fixture: &mut SyncFixture) {
    assert_row_locks_are_isolated(fixture, &read_sample_config());
}

fn row_locks_block_only_their_accounts_with_apply(fixture: &mut SyncFixture) {
    assert_row_locks_are_isolated(fixture, APPLY_CONFIG);
}

fn assert_row_locks_are_isolated(fixture: &SyncFixture, config: &str) {
    fixture.write_config(config);
    fixture.add_users(0..200);
    fixture.charge_users(0..200, 0..1);
    let mut session = SqlSession::open(fixture);
    let lock_statement = |n| {
        format!(
            "UPDATE quota SET total = total WHERE user_id = {} AND type = 1",
            n * 6
        )
    };
    session.execute("BEGIN");
    (0..30).for_each(|n| session.execute(&lock_statement(n)));
    let sync = fixture.start_sync(&[]);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "170");
    sync.wait_for_log("the row is locked");
    fixture.charge_users(0..200, 1..2);
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "340");
    session.execute("COMMIT");
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "400");
    fixture.assert_usage_totals(200, 2);
}

fn table_lock_blocks_only_its_accounts_with_table(fixture: &mut SyncFixture) {
    assert_table_lock_is_isolated(fixture, &read_sample_config());
}

fn table_lock_blocks_only_its_accounts_with_apply(fixture: &mut SyncFixture) {
    assert_table_lock_is_isolated(fixture, APPLY_CONFIG);
}

fn assert_table_lock_is_isolated(fixture: &SyncFixture, config: &str) {
    fixture.add_users(0..200);
    fixture.add_other_table();
    fixture.write_config(&format!("{config}{OTHER_TABLE_CONFIG}"));
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("syncing");
    let mut session = SqlSession::open(fixture);
    session.execute(select_by_engine(
        fixture,
        "BEGIN; LOCK quota",
        "LOCK TABLES quota READ",
    ));
    fixture.charge_users(0..200, 0..1);
    sync.wait_for_log("a table is locked");
    assert_accepted(
        &mut fixture.redis.client(),
        ["QUOTA.CHARGE other:1 5 a".into()],
    );
    fixture.sql.wait_for_rows("SELECT used FROM other", "5");
    session.execute(select_by_engine(fixture, "COMMIT", "UNLOCK TABLES"));
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "200");
    assert!(!sync.log().contains("row is locked"), "{}", sync.log());
}

fn does_not_deadlock_with_user_transaction(fixture: &mut SyncFixture) {
    fixture.write_config(APPLY_CONFIG);
    fixture.add_users(0..2);
    fixture.charge_users(0..2, 0..1);
    let mut session = SqlSession::open(fixture);
    session.execute("BEGIN; UPDATE quota SET total = total WHERE user_id = 1 AND type = 1");
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("account 'quota:remain:1:1' is blocked");
    session.execute("UPDATE quota SET total = total WHERE user_id = 0 AND type = 1; COMMIT");
    sync.wait_for_log("account 'quota:remain:1:1' is no longer blocked");
    fixture.assert_usage_totals(2, 1);
}

fn schema_upgrade_does_not_block_readers(fixture: &mut SyncFixture) {
    create_schema_version_1(fixture);
    let mut reader = SqlSession::open(fixture);
    reader.execute("BEGIN; SELECT 1 FROM quota_entries WHERE amount = 0");
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("cannot upgrade the tables while they are in use");
    assert_eq!(fixture.sql.query("SELECT count(*) FROM quota_entries"), "4");
    reader.execute("COMMIT");
    sync.wait_for_log("upgraded the tables to version 3");
}
