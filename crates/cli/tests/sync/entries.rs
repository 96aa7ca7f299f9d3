//! How journal entries are stored and applied, on each database.

use redis::cmd;
use test_support::{
    APPLY_CONFIG, Client, Engine, Program, SyncFixture, TOTAL_USED_QUERY, assert_contains,
    format_redis_url, read_manual_line,
};

database_tests!(
    stores_every_entry_kind,
    apply_statement_receives_sum_per_grant_and_period,
    documented_load_of_renewing_grant_preserves_initial_usage,
    binary_and_long_names_are_stored_without_collisions,
    duplicate_request_is_billed_once,
);

fn stores_every_entry_kind(fixture: &mut SyncFixture) {
    fixture.write_config(APPLY_CONFIG);
    fixture.add_rows(7..8);
    let mut redis = fixture.redis.client();
    let before = redis.get_time_ms();
    redis.assert_replies(
        "QUOTA.OPEN quota:remain:7:1 JOURNAL -> 0 0
         QUOTA.GRANT quota:remain:7:1 plan 10 FROM 1600000000 EVERY 100 YEARS -> 0 10
         QUOTA.GRANT quota:remain:7:1 pack 100 -> 0 110
         QUOTA.CHARGE quota:remain:7:1 15 a -> 0 95
         QUOTA.CHARGE quota:remain:7:1 15 a -> 1 95
         QUOTA.RESERVE quota:remain:7:1 50 b 60 -> 0 45
         QUOTA.SETTLE quota:remain:7:1 20 b -> 0 75
         QUOTA.REFUND quota:remain:7:1 7 a -> 0 82",
    );
    let after = redis.get_time_ms();
    assert_contains(&fixture.run_drain(0), "stored 3 entries");

    let entries = "SELECT kind, request_id, amount, parts FROM quota_entries
                   WHERE account = 'quota:remain:7:1' ORDER BY amount";
    assert_eq!(
        fixture.sql.query(entries).replace(' ', ""),
        r#"refund|a|-7|[["pack",0,-7]]
charge|a|15|[["plan",1600000000,10],["pack",0,5]]
settle|b|20|[["pack",0,20]]"#
    );
    assert_eq!(
        fixture
            .sql
            .query("SELECT account, grant_name, period, used FROM quota_usage ORDER BY 2"),
        "quota:remain:7:1|pack|0|18\nquota:remain:7:1|plan|1600000000|10"
    );
    assert_eq!(
        (
            fixture.sql.query(TOTAL_USED_QUERY),
            fixture.get_pending_entry_count()
        ),
        ("28".into(), 0)
    );
    let epoch_ms_expression = match fixture.sql.engine {
        Engine::Sqlite => "round((julianday(at) - 2440587.5) * 86400000)",
        Engine::Postgres => "extract(epoch FROM at) * 1000",
        _ => "timestampdiff(MICROSECOND, '1970-01-01', at) / 1000",
    };
    let in_range_query = format!(
        "SELECT count(*) FROM quota_entries WHERE {epoch_ms_expression} BETWEEN {before} AND {after}"
    );
    assert_eq!(fixture.sql.query(&in_range_query), "3");

    // An UPDATE that adds 0 changes no row, but still counts as a match.
    redis.assert_replies(
        "QUOTA.CHARGE quota:remain:7:1 1 c -> 0 81
         QUOTA.REFUND quota:remain:7:1 1 c -> 0 82
         QUOTA.REMAINDECR quota:remain:7:1 2 -> 80",
    );
    assert_contains(&fixture.run_drain(0), "stored 3 entries");
    redis.assert_replies(
        "QUOTA.CHARGE quota:remain:7:1 1 d -> 0 79\nQUOTA.REFUND quota:remain:7:1 1 d -> 0 80",
    );
    assert_contains(&fixture.run_drain(0), "stored 2 entries");
    assert_eq!(fixture.sql.query(TOTAL_USED_QUERY), "30");
}

fn apply_statement_receives_sum_per_grant_and_period(fixture: &mut SyncFixture) {
    fixture.sql.query(
        "DROP TABLE quota;
         CREATE TABLE quota (a text, team text, g text, n bigint, p bigint, used numeric(20))",
    );
    fixture.write_config(
        r#"unmatched = "store"
           [[apply]]
           accounts = '^team:(?<team>.+)$'
           sql = "INSERT INTO quota VALUES ( ?, ?, ?, ?, ?, ?)"
           params = ["account", "team", "grant", "grant:int", "period", "amount"]"#,
    );
    fixture.redis.client().assert_replies(
        "QUOTA.OPEN team:o'neil JOURNAL -> 0 0
         QUOTA.GRANT team:o'neil 1 10 FROM 1600000000 EVERY 100 YEARS -> 0 10
         QUOTA.GRANT team:o'neil 2 100 -> 0 110
         QUOTA.CHARGE team:o'neil 6 a -> 0 104
         QUOTA.CHARGE team:o'neil 6 b -> 0 98
         QUOTA.CHARGE team:o'neil 6 c -> 0 92
         QUOTA.OPEN other JOURNAL -> 0 0
         QUOTA.SETTLE other 5 a -> 0 -5",
    );
    fixture.run_drain(0);
    assert_eq!(
        fixture.sql.query("SELECT * FROM quota ORDER BY n"),
        "team:o'neil|o'neil|1|1|1600000000|10\nteam:o'neil|o'neil|2|2|0|8"
    );
    let other = "SELECT grant_name, used FROM quota_usage WHERE account = 'other'";
    assert_eq!(fixture.sql.query(other), "debt|5");
}

fn documented_load_of_renewing_grant_preserves_initial_usage(fixture: &mut SyncFixture) {
    let drain = || {
        Program::start_sync(
            &format_redis_url(fixture.redis.port),
            &fixture.sql.url(),
            &["--drain"],
        )
        .expect_exit_code(0)
    };
    let run_manual_query = |start: &str| {
        fixture
            .sql
            .query(&(start.to_owned() + &read_manual_line(start)))
    };
    let mut redis = fixture.redis.client();
    let load_account = |redis: &mut Client| {
        let latest = run_manual_query("SELECT used, period ");
        let (used, period) = latest.split_once('|').unwrap_or(("0", "0"));
        redis.call("DEL ada");
        redis.call("QUOTA.OPEN ada JOURNAL");
        let schedule = "FROM 1736899200 EVERY 100 YEARS";
        redis.call(&format!(
            "QUOTA.GRANT ada plan 100 {schedule} USED {used} PERIOD {period}"
        ))
    };
    drain();
    assert_eq!(load_account(&mut redis), "0 100");
    run_manual_query("INSERT INTO quota_usage ");
    assert_eq!(load_account(&mut redis), "0 40");
    redis.assert_replies("QUOTA.CHARGE ada 10 a -> 0 30");
    drain();
    assert_eq!(load_account(&mut redis), "0 30");
}

fn binary_and_long_names_are_stored_without_collisions(fixture: &mut SyncFixture) {
    let short_names: [&[u8]; 13] = [
        b"a",
        b"A",
        b"a ",
        b"a\0",
        b"a\0b",
        br"a\x00",
        b"\xff",
        b"\xfe",
        b"'; --\"",
        b"?$1%s\n",
        "á".as_bytes(),
        "😀".as_bytes(),
        "😁".as_bytes(),
    ];
    let build_names = |len: usize| {
        let long_names = [(b'k', b'1'), (b'k', b'2'), (0xff, b'1'), (0xff, b'2')];
        let long_names = long_names.map(|(byte, last)| [vec![byte; len - 1], vec![last]].concat());
        short_names
            .map(<[u8]>::to_vec)
            .into_iter()
            .chain(long_names)
            .collect::<Vec<_>>()
    };
    let (mut keys, grants, ids) = (build_names(20_000), build_names(128), build_names(256));
    keys.extend([vec![], "😀".repeat(95).into()]);
    let mut redis = fixture.redis.client();
    let mut populate = || {
        for key in &keys {
            let mut commands = vec![cmd("QUOTA.OPEN").arg(key).arg("JOURNAL").take()];
            commands.extend(
                grants
                    .iter()
                    .map(|name| cmd("QUOTA.GRANT").arg((key, name, 1)).take()),
            );
            commands.extend(
                ids.iter()
                    .map(|id| cmd("QUOTA.CHARGE").arg((key, 1, id)).take()),
            );
            assert!(
                redis
                    .pipeline(commands)
                    .iter()
                    .all(|reply| reply.starts_with("0 "))
            );
        }
    };
    let drain = || {
        Program::start_sync(
            &format_redis_url(fixture.redis.port),
            &fixture.sql.url(),
            &["--drain"],
        )
        .expect_exit_code(0)
    };
    populate();
    assert_contains(&drain(), "stored 323 entries, and found 0");
    // Deduplication must also find each entry by its encoded name.
    fixture.redis.client().assert_replies("FLUSHALL -> OK");
    populate();
    assert_contains(&drain(), "stored 0 entries, and found 323");

    let count_names = |column, table| {
        let names = format!("count(DISTINCT account), count(DISTINCT {column})");
        fixture
            .sql
            .query(&format!("SELECT count(*), {names} FROM {table}"))
    };
    assert_eq!(count_names("request_id", "quota_entries"), "323|19|17");
    assert_eq!(
        count_names("grant_name", "quota_usage WHERE used = 1"),
        "323|19|17"
    );
    let lookup_query =
        "SELECT account, request_id FROM quota_entries WHERE account = 'a' AND request_id = '😀'";
    assert_eq!(fixture.sql.query(lookup_query), "a|😀");
}

fn duplicate_request_is_billed_once(fixture: &mut SyncFixture) {
    fixture.add_users(1..2);
    let mut redis = fixture.redis.client();
    redis.assert_replies(
        "QUOTA.OPEN quota:remain:1:1 REMEMBER 1 -> 0 1000000
         QUOTA.SETTLE quota:remain:1:1 5 stored -> 0 999995",
    );
    assert!(!fixture.run_drain(0).contains("again"));
    redis.assert_replies(
        "QUOTA.SETTLE quota:remain:1:1 3 batched -> 0 999992
         QUOTA.SETTLE quota:remain:1:1 3 batched ~> 0 999989
         QUOTA.SETTLE quota:remain:1:1 5 stored -> 0 999984
         QUOTA.SETTLE quota:remain:1:1 100 stored ~> 0 999884",
    );
    let log = fixture.run_drain(0);
    assert_contains(
        &log,
        "Redis applied the request 'batched' again, and 1 more",
    );
    let entries = fixture
        .sql
        .query("SELECT request_id, amount FROM quota_entries ORDER BY 2");
    assert_eq!(entries, "batched|3\nstored|5\nstored|100");
    assert_eq!(
        (
            fixture.sql.query(TOTAL_USED_QUERY),
            fixture.get_pending_entry_count()
        ),
        ("108".into(), 0)
    );
}
