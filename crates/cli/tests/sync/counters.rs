//! `[[counter]]`, on each database.

use test_support::{Engine, SyncFixture, assert_contains, parse_command};

database_tests!(
    counters_are_upserted_and_never_lowered,
    invalid_counter_is_named_and_others_are_stored,
);

const CONFIG: &str = "[[counter]]
    name = 'other'
    key = 'quota:daily:<kind>:<user_id>:<stat_date>'
    column = 'count'
    created_at = 'created_at'
    updated_at = 'updated_at'";
const TOTALS_QUERY: &str = "SELECT count(*), sum(count) FROM other";

fn create_table(fixture: &SyncFixture) {
    let (id, time) = match fixture.sql.engine {
        Engine::Postgres => ("serial", "timestamptz"),
        Engine::Sqlite => ("integer", "datetime"),
        Engine::Mysql | Engine::Mariadb => ("int AUTO_INCREMENT", "datetime(3)"),
    };
    fixture.sql.query(&format!(
        "CREATE TABLE other (id {id} PRIMARY KEY, user_id bigint, kind varchar(8), stat_date int,
                             count int CHECK (count < 1000), created_at {time} NOT NULL,
                             updated_at bigint NOT NULL, UNIQUE (user_id, kind, stat_date))"
    ));
    fixture.write_config(CONFIG);
}

fn set_counters(fixture: &SyncFixture, user_count: u32) {
    let set = |user| parse_command(&format!("SET quota:daily:chat:{user}:20270102 2"));
    fixture.redis.client().pipeline((0..user_count).map(set));
}

fn counters_are_upserted_and_never_lowered(fixture: &mut SyncFixture) {
    create_table(fixture);
    set_counters(fixture, 2500);
    let mut redis = fixture.redis.client();
    redis.assert_replies(
        "SET quota:daily:chat:total 9 -> OK
         RPUSH quota:daily:list:1:20270102 x -> 1",
    );
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query(TOTALS_QUERY), "2500|5000");

    fixture.sql.query("UPDATE other SET updated_at = 0");
    let _sync = fixture.start_sync(&["--sweep", "1"]);
    redis.assert_replies(
        "SET quota:daily:chat:1:20270102 1 -> OK
         DEL quota:daily:chat:2:20270102 -> 1
         QUOTA.DAILYINCR quota:daily:chat:3:20270102 5 -> 7",
    );
    fixture.sql.wait_for_rows(TOTALS_QUERY, "2500|5005");
    redis.assert_replies("QUOTA.DAILYINCR quota:daily:it's:3:20270103 4 -> 4");
    fixture.sql.wait_for_rows(TOTALS_QUERY, "2501|5009");
    let updated = "SELECT kind FROM other WHERE updated_at > 1700000000 ORDER BY kind";
    assert_eq!(fixture.sql.query(updated), "chat\nit's");
    // MySQL reserves ids in blocks, but an unchanged row must consume none.
    let ids = fixture
        .sql
        .query("SELECT count(*) FROM other WHERE id > 5000");
    assert_eq!(ids, "0");
}

fn invalid_counter_is_named_and_others_are_stored(fixture: &mut SyncFixture) {
    create_table(fixture);
    set_counters(fixture, 50);
    fixture.redis.client().assert_replies(
        "SET quota:daily:chat:007:20270102 1 -> OK
         SET quota:daily:chat:60:20270102 many -> OK
         SET quota:daily:chat:61:20270102 5000 -> OK",
    );
    let log = fixture.run_drain(1);
    for expected_error in [
        "the key must have 7 for 007",
        "key 'quota:daily:chat:60:20270102': its value is not an integer",
        r#"row ["chat", "61", "20270102"]: "#,
        "[[counter]] other: 3 counter(s) are not stored",
    ] {
        assert_contains(&log, expected_error);
    }
    assert_eq!(fixture.sql.query(TOTALS_QUERY), "50|100");

    fixture.write_config(&CONFIG.replace(":<stat_date>", ""));
    assert_contains(&fixture.run_drain(1), "unique index on (kind, user_id)");
}
