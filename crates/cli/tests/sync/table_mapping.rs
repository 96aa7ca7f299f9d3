//! `[[table]]` mappings, on each database.

use redis::cmd;
use test_support::{
    Engine, OTHER_TABLE_CONFIG, SyncFixture, TOTAL_USED_QUERY, assert_accepted, assert_contains,
    open_accounts, read_sample_config,
};

database_tests!(
    table_receives_only_usage_of_its_grant,
    decrements_balance_column,
    distinct_keys_never_map_to_same_row,
    supports_uuid_key_column,
    unmappable_entries_block_their_account,
    constraint_violation_blocks_only_its_account,
    missing_table_does_not_block_other_tables,
    invalid_table_config_fails_at_startup,
);

/// Loads each account with 100, and charges it 1.
fn load_and_charge(fixture: &SyncFixture, keys: &[&str]) {
    for key in keys {
        fixture.load_account(key, 100, 0);
        let reply = fixture
            .redis
            .client()
            .send(cmd("QUOTA.CHARGE").arg((key, 1, "a")));
        assert_eq!(reply, "0 99");
    }
}

fn table_receives_only_usage_of_its_grant(fixture: &mut SyncFixture) {
    fixture.sql.query(
        "INSERT INTO quota VALUES (7, 1, 10, 4), (7, 2, 10, 4), (-8, 1, 10, NULL);
         CREATE TABLE other (team varchar(9), id bigint UNIQUE, bonus decimal(20), taken smallint);
         INSERT INTO other VALUES ('x', 7, 100, 0), ('x', -8, 0, 0)",
    );
    let bonus = "[[table]]\nname = 'other'\naccount = 'quota:remain:<ID>:1'
                 total = 'bonus'\nused = 'taken'\ngrant = 'bonus'";
    fixture.write_config(&(read_sample_config() + bonus));
    fixture.load_account("quota:remain:7:1", 10, 4);
    fixture.load_account("quota:remain:-8:1", 10, 0);
    fixture.redis.client().assert_replies(
        "QUOTA.GRANT quota:remain:7:1 bonus 100 PRIORITY 99 -> 0 106
         QUOTA.GRANT quota:remain:7:1 gift 2 PRIORITY 1 UNTIL 4000000000 -> 0 108
         QUOTA.CHARGE quota:remain:7:1 30 a -> 0 78
         QUOTA.REFUND quota:remain:7:1 5 a -> 0 83
         QUOTA.GRANT quota:remain:-8:1 bonus 0 -> 0 10
         QUOTA.CHARGE quota:remain:-8:1 3 a -> 0 7",
    );
    fixture.run_drain(0);
    let rows = fixture
        .sql
        .query("SELECT * FROM quota ORDER BY user_id, type");
    assert_eq!(rows, "-8|1|10|3\n7|1|10|10\n7|2|10|4");
    let rows = fixture.sql.query("SELECT * FROM other ORDER BY id");
    assert_eq!(rows, "x|-8|0|0\nx|7|100|17");
}

fn decrements_balance_column(fixture: &mut SyncFixture) {
    fixture.sql.query(
        "CREATE TABLE other (id int PRIMARY KEY, credit bigint, used bigint);
         INSERT INTO other VALUES (1, 100, 50)",
    );
    let mut redis = fixture.redis.client();
    fixture.load_account("other:1", 100, 0);
    redis.assert_replies("QUOTA.CHARGE other:1 30 a -> 0 70");
    fixture.write_config(&format!("{OTHER_TABLE_CONFIG}balance = 'credit'"));
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT * FROM other"), "1|70|50");

    redis.assert_replies("QUOTA.SETTLE other:1 80 b -> 0 -10");
    fixture.write_config(&format!(
        "{OTHER_TABLE_CONFIG}balance = 'credit'\nused = 'used'"
    ));
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT * FROM other"), "1|-10|130");
}

fn distinct_keys_never_map_to_same_row(fixture: &mut SyncFixture) {
    let (setup, case_insensitive_type) = match fixture.sql.engine {
        Engine::Sqlite => ("", "text COLLATE NOCASE"),
        Engine::Postgres => ("CREATE EXTENSION IF NOT EXISTS citext;", "citext"),
        _ => ("", "varchar(8) COLLATE latin1_swedish_ci"),
    };
    fixture.sql.query(&format!(
        "{setup} CREATE TABLE other (id {case_insensitive_type} PRIMARY KEY, total int, used int);
         INSERT INTO other VALUES ('ada', 100, 0), ('o''né', 100, 0), ('?', 100, 0),
                                  ('12345678', 100, 0);
         INSERT INTO quota VALUES (7, 1, 100, 0)"
    ));
    fixture.write_config(&(read_sample_config() + OTHER_TABLE_CONFIG));
    load_and_charge(fixture, &["other:ada", "other:o'né", "quota:remain:7:1"]);
    let colliding_keys = ["other:Ada", "other:ada ", "other:租", "other:123456789"];
    load_and_charge(fixture, &colliding_keys);
    load_and_charge(
        fixture,
        &["quota:remain:007:1", "quota:remain:4294967303:1"],
    );

    let log = fixture.run_drain(1);
    assert_contains(
        &log,
        r#"'other:Ada' is blocked: [[table]] other: the row's key is ["ada"]"#,
    );
    assert_contains(&log, "the key must have 7 for 007");
    assert_contains(&log, "6 account(s) could not be stored");
    let charged = fixture
        .sql
        .query("SELECT id, used FROM other WHERE used > 0 ORDER BY id");
    assert_eq!(charged, "ada|1\no'né|1");
    assert_eq!(fixture.sql.query(TOTAL_USED_QUERY), "1");
}

fn supports_uuid_key_column(fixture: &mut SyncFixture) {
    const UUID: &str = "0190a1b2-c3d4-7e5f-8a9b-0c1d2e3f4a5b";
    let (column_type, value) = match fixture.sql.engine {
        Engine::Mysql => ("binary(16)", format!("UUID_TO_BIN('{UUID}')")),
        _ => ("uuid", format!("'{UUID}'")),
    };
    fixture.sql.query(&format!(
        "CREATE TABLE other (id {column_type} PRIMARY KEY, total int, used int);
         INSERT INTO other VALUES ({value}, 100, 0)"
    ));
    fixture.write_config(OTHER_TABLE_CONFIG);
    let uuid_formats = [UUID.into(), UUID.to_uppercase(), UUID.replace('-', "")];
    let keys = uuid_formats.map(|uuid| format!("other:{uuid}"));
    load_and_charge(fixture, &keys.each_ref().map(String::as_str));
    assert_contains(&fixture.run_drain(1), "2 account(s) could not be stored");
    assert_eq!(fixture.sql.query("SELECT used FROM other"), "1");
}

fn unmappable_entries_block_their_account(fixture: &mut SyncFixture) {
    fixture.add_rows(0..4);
    load_and_charge(fixture, &["quota:remain:0:1", "quota:remain:9:1", "typo:0"]);
    fixture.redis.client().assert_replies(
        "QUOTA.OPEN quota:remain:1:1 JOURNAL -> 0 0
         QUOTA.GRANT quota:remain:1:1 main 5 -> 0 5
         QUOTA.CHARGE quota:remain:1:1 1 a -> 0 4
         QUOTA.OPEN quota:remain:2:1 JOURNAL -> 0 0
         QUOTA.GRANT quota:remain:2:1 quota 5 FROM 1600000000 EVERY 100 YEARS -> 0 5
         QUOTA.CHARGE quota:remain:2:1 1 a -> 0 4
         QUOTA.OPEN unmatched JOURNAL -> 0 0
         QUOTA.SETTLE unmatched 1 a -> 0 -1",
    );
    let log = fixture.run_drain(1);
    for expected_error in [
        r#"'quota:remain:9:1' is blocked: [[table]] quota: there is no row ["9", "1"]"#,
        "'typo:0' is blocked: QUOTA.LOAD created it, and no [[table]] covers it",
        "'quota:remain:1:1' is blocked: it has no grant 'quota'",
        "'quota:remain:2:1' is blocked: its grant 'quota' renews",
        "'unmatched' is blocked: nothing in the config matches it",
    ] {
        assert_contains(&log, expected_error);
    }
    let stored_query = "SELECT account FROM quota_entries ORDER BY account";
    assert_eq!(fixture.sql.query(stored_query), "quota:remain:0:1");

    fixture.write_config(&format!("unmatched = 'store'\n{}", read_sample_config()));
    assert_contains(&fixture.run_drain(1), "4 account(s) could not be stored");
    assert_eq!(
        fixture.sql.query(stored_query),
        "quota:remain:0:1\nunmatched"
    );
}

fn constraint_violation_blocks_only_its_account(fixture: &mut SyncFixture) {
    fixture.sql.query(
        "DROP TABLE quota;
         CREATE TABLE quota (user_id int PRIMARY KEY, type int, total bigint, used bigint,
                             CONSTRAINT frozen CHECK (user_id % 10 <> 3 OR used = 0))",
    );
    fixture.add_users(0..40);
    fixture.charge_users(0..40, 0..2);
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("'quota:remain:33:1' is blocked: [[table]] quota: ");
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "72");
    assert_contains(&sync.log(), "frozen");
    fixture.assert_usage_totals(36, 2);
}

fn missing_table_does_not_block_other_tables(fixture: &mut SyncFixture) {
    fixture.add_other_table();
    fixture.write_config(&(read_sample_config() + OTHER_TABLE_CONFIG));
    fixture.add_rows(0..300);
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("syncing");
    fixture.sql.query("ALTER TABLE quota RENAME TO away");
    open_accounts(&mut fixture.redis.client(), 0..300);
    fixture.charge_users(0..300, 0..1);
    sync.wait_for_log("is blocked: [[table]] quota: ");
    assert_accepted(
        &mut fixture.redis.client(),
        ["QUOTA.CHARGE other:1 5 a".into()],
    );
    fixture.sql.wait_for_rows("SELECT used FROM other", "5");
    fixture.sql.query("ALTER TABLE away RENAME TO quota");
    fixture.sql.wait_for_rows(TOTAL_USED_QUERY, "300");
}

fn invalid_table_config_fails_at_startup(fixture: &mut SyncFixture) {
    fixture.sql.query(
        "CREATE TABLE other (id int PRIMARY KEY, total int, used int, team int, price float, day date)",
    );
    let config_with = |line: &str| format!("{OTHER_TABLE_CONFIG}{line}");
    let mut invalid_configs = vec![
        (
            OTHER_TABLE_CONFIG.replace("'other'", "'others'"),
            "there is no such table",
        ),
        (
            OTHER_TABLE_CONFIG.replace("<id>", "<uid>"),
            "the table has no column uid, only ",
        ),
        (OTHER_TABLE_CONFIG.replace("<id>", "<id"), "a < has no >"),
        (
            OTHER_TABLE_CONFIG.replace("<id>", "{id}"),
            "names no column",
        ),
        (
            OTHER_TABLE_CONFIG.replace("<id>", "<id><team>"),
            "needs a separator",
        ),
        (
            OTHER_TABLE_CONFIG.replace("<id>", "<team>"),
            "unique index on (team)",
        ),
        (
            OTHER_TABLE_CONFIG.replace("<id>", "<id>:<day>"),
            "a key must be an integer",
        ),
        (
            config_with("used = 'day'"),
            "must be an integer, a decimal or a float",
        ),
        (config_with("used = 'total'"), "is named twice"),
        (
            config_with(&OTHER_TABLE_CONFIG.replace("other:", "again:")),
            "is configured twice",
        ),
        (config_with("used = 'id'"), "is part of the key"),
        (
            config_with("total = 'total'\nbalance = 'used'"),
            "either total or balance",
        ),
    ];
    if matches!(fixture.sql.engine, Engine::Mysql | Engine::Mariadb) {
        fixture.sql.query("ALTER TABLE quota ENGINE MyISAM");
        invalid_configs.push((read_sample_config(), "the table must be InnoDB"));
    }
    for (config, expected_error) in invalid_configs {
        fixture.write_config(&config);
        assert_contains(&fixture.run_drain(1), expected_error);
    }

    let schema = match fixture.sql.engine {
        Engine::Sqlite => "main",
        Engine::Postgres => "public",
        _ => "quota",
    };
    fixture.write_config(&OTHER_TABLE_CONFIG.replace("'other'", &format!("'{schema}.other'")));
    fixture.run_drain(0);
}
