//! The `audit` and `restore` subcommands, on each database.

use redis::cmd;
use test_support::{Client, SyncFixture, account_key, assert_accepted, assert_contains};

database_tests!(
    audit_reports_drift_without_writing,
    restore_recreates_extra_grants_of_loaded_accounts,
    restore_recreates_complete_accounts,
    stores_scope_and_each_version_of_grant,
);

fn audit_reports_drift_without_writing(fixture: &mut SyncFixture) {
    assert_contains(
        &fixture.run_subcommand("audit", 1),
        "tables are missing or outdated",
    );
    fixture.add_users(0..3);
    fixture.run_drain(0);
    // Pending entries are not drift, even if they exceed the size of one snapshot.
    fixture.add_users(10..30);
    fixture.charge_users(10..30, 0..1600);
    assert_contains(&fixture.run_subcommand("audit", 0), "checked 23 accounts");

    fixture
        .sql
        .query("UPDATE quota SET used = 8 WHERE user_id = 0; DELETE FROM quota WHERE user_id = 1");
    let mut redis = fixture.redis.client();
    redis.assert_replies(
        "SET quota:remain:3:1 5 -> OK
         SET unrelated 5 -> OK
         QUOTA.OPEN quota:remain:4:1 -> 0 0
         QUOTA.OPEN private -> 0 0
         QUOTA.LOAD unmatched 5 0 -> 0 5",
    );
    let read_write_counters = |redis: &mut Client| {
        let runs = fixture
            .sql
            .query("SELECT count(*), sum(commits) FROM quota_runs");
        (redis.get_info_integer("rdb_changes_since_last_save"), runs)
    };
    let before = read_write_counters(&mut redis);
    let log = fixture.run_subcommand("audit", 1);
    assert_eq!(read_write_counters(&mut redis), before);
    for line in [
        "quota:remain:0:1: grant 'quota' has 0 used of 1000000 in Redis, and 8 used of 1000000",
        "quota:remain:1:1: its row is missing",
        "quota:remain:3:1: it matches a table, but is a counter",
        "quota:remain:4:1: it matches a table, but has no journal",
        "unmatched: it is blocked: QUOTA.LOAD created it",
        "5 account(s) have problems",
    ] {
        assert_contains(&log, line);
    }

    redis.assert_replies("DEL quota:remain:1:1 quota:remain:3:1 quota:remain:4:1 unmatched -> 4");
    assert_contains(
        &fixture.run_subcommand("audit --repair", 0),
        "quota:remain:0:1: corrected",
    );
    redis.assert_replies("QUOTA.REMAINGET quota:remain:0:1 -> 999992");
}

fn restore_recreates_extra_grants_of_loaded_accounts(fixture: &mut SyncFixture) {
    fixture
        .sql
        .query("INSERT INTO quota VALUES (1, 1, 1000, 0), (2, 1, 1000, 0), (3, 1, 1000, 0)");
    let mut redis = fixture.redis.client();
    for (user, used) in [(1, 100), (2, 100), (3, 600)] {
        let key = account_key(user);
        fixture.load_account(&key, 1000, 0);
        let lines = [
            format!("QUOTA.GRANT {key} pack 500"),
            format!("QUOTA.CHARGE {key} {used} a"),
        ];
        assert_accepted(&mut redis, lines);
    }
    fixture.run_drain(0);
    assert_contains(
        &fixture.run_subcommand("restore", 0),
        "Redis lacks 0 accounts",
    );

    // The application has already reloaded user 2, which the sync merges.
    redis.assert_replies("DEL quota:remain:1:1 quota:remain:2:1 quota:remain:3:1 -> 3");
    fixture.load_account(&account_key(2), 1000, 0);
    fixture.run_drain(0);
    assert_contains(
        &fixture.run_subcommand("restore --yes", 0),
        "restored 2 accounts",
    );
    fixture.run_drain(0);
    redis.assert_replies(
        "QUOTA.GRANT quota:remain:1:1 pack 500 -> 1 1400
         QUOTA.GRANT quota:remain:2:1 pack 500 -> 1 1400
         QUOTA.GRANT quota:remain:3:1 pack 500 -> 1 900",
    );
    assert_contains(
        &fixture.run_subcommand("restore --yes", 0),
        "restored 0 accounts",
    );
    fixture.run_subcommand("audit", 0);
}

fn restore_recreates_complete_accounts(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN foreign JOURNAL -> 0 0");
    fixture
        .start_sync(&["--drain", "--name", "other"])
        .expect_exit_code(0);
    redis.assert_replies("DEL foreign -> 1");
    fixture.add_users(0..1);
    redis.assert_replies(
        "QUOTA.OPEN ada JOURNAL REMEMBER 77 -> 0 0
         QUOTA.GRANT ada plan 50 FROM 2020-03-29T02:30[Europe/Berlin] EVERY 100 YEARS SOFT VERSION 3 -> 0 50
         QUOTA.GRANT ada wallet 100 USED 30 PRIORITY 2 UNTIL 4000000000 -> 0 120
         QUOTA.GRANT ada later 9 FROM 4000000000 -> 0 120
         QUOTA.CHARGE ada 60 a -> 0 60
         QUOTA.OPEN debtor JOURNAL -> 0 0
         QUOTA.SETTLE debtor 70 a -> 0 -70
         QUOTA.OPEN idle JOURNAL IDLE 999 -> 0 0
         QUOTA.OPEN many_grants JOURNAL -> 0 0
         QUOTA.OPEN rollover JOURNAL -> 0 0",
    );
    let renewal_time = redis.get_time_ms() / 1000 + 2;
    let rollover = format!("FROM {} EVERY 1 DAY ROLLOVER 30", renewal_time - 86_400);
    redis.assert_replies(&format!("QUOTA.GRANT rollover plan 40 {rollover} -> 0 40"));
    redis.wait_until_time(renewal_time * 1000);
    redis.assert_replies("QUOTA.CHARGE rollover 5 a -> 0 65");
    assert_accepted(
        &mut redis,
        (0..1200).map(|n| format!("QUOTA.GRANT many_grants pack{n} 2")),
    );
    redis.assert_replies("QUOTA.CHARGE many_grants 2301 a -> 0 99");
    let binary_names = [b"\\x\xff".repeat(200), b"\0".repeat(128)];
    redis.send(cmd("QUOTA.OPEN").arg((&binary_names[0], "JOURNAL")));
    redis.send(cmd("QUOTA.GRANT").arg((&binary_names, 8)));
    redis.send(cmd("QUOTA.CHARGE").arg((&binary_names[0], 3, "a")));
    fixture.run_drain(0);
    // Unlike the sync, an audit has no cooldown between two checks of a large account.
    fixture.run_subcommand("audit --repair", 0);

    let show_accounts = |redis: &mut Client| {
        let keys = ["ada", "debtor", "rollover", "many_grants"].map(str::as_bytes);
        let show_account = |key: &[u8]| {
            let reply = redis.send(cmd("QUOTA.SHOW").arg((key, "LIMIT", 2000)));
            // An id is stored again after each call that has restored grants which it refers to.
            reply.replace("id_count 3", "id_count 1")
        };
        Vec::from_iter(
            keys.into_iter()
                .chain([&*binary_names[0]])
                .map(show_account),
        )
    };
    let before = show_accounts(&mut redis);
    redis.assert_replies("FLUSHALL -> OK");
    assert_contains(
        &fixture.run_subcommand("restore", 0),
        "Redis lacks 6 accounts",
    );
    redis.assert_replies("DBSIZE -> 0");
    assert_contains(
        &fixture.run_subcommand("restore --yes", 0),
        "restored 6 accounts",
    );
    fixture.run_drain(0);
    assert_eq!(show_accounts(&mut redis), before);

    redis.assert_replies("QUOTA.CHARGE ada 1 b -> 0 59");
    assert_contains(
        &fixture.run_subcommand("restore --yes", 0),
        "restored 0 accounts",
    );
    assert_contains(
        &fixture.run_subcommand("restore --yes --name other", 0),
        "foreign\n",
    );
    redis.assert_replies("DBSIZE -> 7\nQUOTA.REMAINGET ada -> 59");
    fixture.run_subcommand("audit", 0);
    let corrected_query = "SELECT DISTINCT account FROM quota_corrections";
    assert_eq!(fixture.sql.query(corrected_query), "many_grants");
}

fn stores_scope_and_each_version_of_grant(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN ada JOURNAL -> 0 0");
    redis.call("QUOTA.GRANT ada promo 50 SCOPE small");
    redis.call("QUOTA.GRANT ada promo 80 SCOPE small VERSION 2");
    fixture.run_drain(0);
    let versions = "SELECT version, total, scope FROM quota_grant_versions ORDER BY version";
    assert_eq!(fixture.sql.query(versions), "0|50|small\n2|80|small");
    let before = redis.call("QUOTA.SHOW ada");
    assert_contains(&before, "scope small");
    redis.assert_replies("DEL ada -> 1");
    fixture.run_subcommand("restore --yes", 0);
    assert_eq!(redis.call("QUOTA.SHOW ada"), before);
    fixture.run_subcommand("audit", 0);
}
