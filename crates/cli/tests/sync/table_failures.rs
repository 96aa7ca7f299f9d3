//! A failure in one of the user's tables reaches only as far as its cause, and is reported.

use test_support::{
    APPLY_CONFIG, Engine, OTHER_TABLE_CONFIG, SqlSession, SyncFixture, TOTAL_USED_QUERY,
    assert_contains, http_get, read_sample_config, wait_until,
};

use crate::table_settings::wait_for_available;

database_tests!(
    missing_row_does_not_stop_corrections_from_other_table,
    out_of_range_key_is_named_and_others_are_corrected,
    renamed_column_is_named_and_fails_health_check,
    trigger_failure_blocks_only_its_account,
);

fn missing_row_does_not_stop_corrections_from_other_table(fixture: &mut SyncFixture) {
    fixture.add_users(1..2);
    fixture.sql.query(
        "CREATE TABLE other (id int PRIMARY KEY, total int, used int);
         UPDATE quota SET total = 70",
    );
    let bonus = "[[table]]\nname = 'other'\naccount = 'quota:remain:<id>:1'\ngrant = 'bonus'";
    fixture.write_config(&(read_sample_config() + bonus));
    (fixture.redis.client()).assert_replies("QUOTA.GRANT quota:remain:1:1 bonus 5 -> 0 1000005");
    let sync = fixture.start_sync(&[]);
    wait_for_available(fixture, "quota:remain:1:1", 75);
    sync.wait_for_log("'quota:remain:1:1' is not corrected: its row is missing");
}

fn out_of_range_key_is_named_and_others_are_corrected(fixture: &mut SyncFixture) {
    const KEY: &str = "quota:remain:9223372036854775808:1";
    fixture.add_users(0..9);
    fixture.load_account(KEY, 0, 0);
    fixture.sql.query("UPDATE quota SET total = 70");
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log(&format!("'{KEY}' is not corrected: "));
    for user in 0..9 {
        wait_for_available(fixture, &format!("quota:remain:{user}:1"), 70);
    }
}

fn renamed_column_is_named_and_fails_health_check(fixture: &mut SyncFixture) {
    fixture.add_users(0..1);
    fixture.add_other_table();
    fixture.write_config(&(read_sample_config() + OTHER_TABLE_CONFIG));
    fixture.run_drain(0);
    let (sync, port) = fixture.start_sync_with_metrics();
    fixture.sql.query(
        "ALTER TABLE quota RENAME COLUMN total TO renamed;
         UPDATE other SET total = 70",
    );
    fixture.load_account("quota:remain:1:1", 5, 0);
    sync.wait_for_log("[[table]] quota cannot be read, so its grants are not corrected: ");
    wait_until("/healthz names the table", || {
        let (status, body) = http_get(port, "/healthz");
        status == 503 && body.contains("[[table]] quota cannot be read")
    });
    wait_for_available(fixture, "other:1", 70);

    fixture.sql.query(
        "ALTER TABLE quota RENAME COLUMN renamed TO total;
         INSERT INTO quota VALUES (1, 1, 5, 0)",
    );
    sync.wait_for_log("[[table]] quota is readable again");
}

/// On a server, the trigger updates a locked row. On SQLite, it rolls back under an `[[apply]]`.
fn trigger_failure_blocks_only_its_account(fixture: &mut SyncFixture) {
    fixture.add_users(0..40);
    fixture.add_other_table();
    fixture.write_config(&(read_sample_config() + OTHER_TABLE_CONFIG));
    let update = "UPDATE other SET total = total WHERE id = NEW.user_id - 12";
    fixture.sql.query(&match fixture.sql.engine {
        Engine::Postgres => format!(
            "CREATE OR REPLACE FUNCTION update_other() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN {update}; RETURN NEW; END';
             CREATE TRIGGER cascading BEFORE UPDATE ON quota FOR EACH ROW EXECUTE FUNCTION update_other()"
        ),
        Engine::Mysql | Engine::Mariadb => {
            format!("CREATE TRIGGER cascading BEFORE UPDATE ON quota FOR EACH ROW {update}")
        }
        Engine::Sqlite => {
            fixture.write_config(&format!("{APPLY_CONFIG}{OTHER_TABLE_CONFIG}"));
            "CREATE TRIGGER frozen BEFORE UPDATE ON quota WHEN NEW.user_id = 13
             BEGIN SELECT RAISE(ROLLBACK, 'frozen'); END"
                .into()
        }
    });
    let mut session = SqlSession::open(fixture);
    let is_sqlite = fixture.sql.engine == Engine::Sqlite;
    if !is_sqlite {
        session.execute("BEGIN; UPDATE other SET total = total WHERE id = 1");
    }
    fixture.charge_users(0..40, 0..2);
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("'quota:remain:13:1' is blocked: ");
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "78");
    assert_contains(&sync.log(), if is_sqlite { "frozen" } else { "locked" });

    session.execute(if is_sqlite {
        "DROP TRIGGER frozen"
    } else {
        "COMMIT"
    });
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "80");
}
