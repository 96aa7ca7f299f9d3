//! PostgreSQL's row-level security on a `[[table]]`.

use test_support::{Engine, SyncFixture, TOTAL_USED_QUERY, assert_contains};

#[test]
fn policy_violation_blocks_only_its_account() {
    let fixture = SyncFixture::start(Engine::Postgres);
    fixture.add_users(0..40);
    fixture.run_drain(0);
    // A superuser bypasses every policy.
    fixture.sql.query(
        "CREATE ROLE sync LOGIN PASSWORD 'sync';
         GRANT ALL ON ALL TABLES IN SCHEMA public TO sync;
         ALTER TABLE quota ENABLE ROW LEVEL SECURITY;
         CREATE POLICY frozen ON quota USING (true) WITH CHECK (user_id <> 13)",
    );
    fixture.charge_users(0..40, 0..2);
    let url = format!("postgres://sync:sync@127.0.0.1:{}/quota", fixture.sql.port);
    let log = fixture.start_drain_to(&url).expect_exit_code(1);
    assert_contains(
        &log,
        "'quota:remain:13:1' is blocked: [[table]] quota: new row",
    );
    assert_contains(&log, "of 1 account(s)");
    assert_eq!(fixture.sql.query(TOTAL_USED_QUERY), "78");
}
