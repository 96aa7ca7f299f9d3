//! The sync's own tables, on each database: labels, schema upgrades and pruning.

use std::fs;
use std::path::PathBuf;

use redis::cmd;
use test_support::{Engine, SyncFixture, TOTAL_USED_QUERY, account_key, assert_contains};

database_tests!(
    labels_are_queryable_and_never_block_accounts,
    upgrades_schema_version_1,
    upgrades_schema_version_2,
    upgrade_does_not_rewrite_entries,
    pruned_entries_are_not_billed_again,
);

fn labels_are_queryable_and_never_block_accounts(fixture: &mut SyncFixture) {
    fixture.add_users(0..1);
    let deeply_nested = format!(r#"{{"a":{}1{}}}"#, "[".repeat(110), "]".repeat(110));
    let unsupported_labels = [
        r#"{"a":"\u0000"}"#,
        r#"{"a":"\ud800"}"#,
        r#"{"a":1e999}"#,
        r#"{"a":1e-999999}"#,
        &deeply_nested,
    ];
    let supported_labels = [
        r#"{"model":"it's \"😀\" \\ e1234","tokens":812}"#,
        r#"{"a":1,"a":2,"":[{}]}"#,
    ];
    let build_charge = |(labels, id): (&&str, u8)| {
        cmd("QUOTA.CHARGE")
            .arg((account_key(0), 1, id, labels))
            .take()
    };
    let replies = fixture.redis.client().pipeline(
        supported_labels
            .iter()
            .chain(&unsupported_labels)
            .zip(0..)
            .map(build_charge),
    );
    assert!(
        replies.iter().all(|item| item.starts_with("0 ")),
        "{replies:?}"
    );
    fixture.charge_users(0..1, 0..1);
    fixture.run_drain(0);
    fixture.assert_usage_totals(1, 8);

    let label_expression = |name| match fixture.sql.engine {
        Engine::Sqlite | Engine::Postgres => format!("labels ->> '{name}'"),
        _ => format!("json_unquote(json_extract(labels, '$.{name}'))"),
    };
    let select = |expression: String, id| {
        let query = format!("SELECT {expression} FROM quota_entries WHERE request_id = '{id}'");
        fixture.sql.query(&query)
    };
    assert_eq!(
        select(label_expression("model"), "0"),
        r#"it's "😀" \ e1234"#
    );
    assert_eq!(select(label_expression("tokens"), "0"), "812");
    assert_eq!(select(label_expression("raw"), "2"), unsupported_labels[0]);
    assert_eq!(select("count(labels)".into(), "r0"), "0");
}

/// Creates the tables and rows that release 0.2.0 wrote for these requests of user 7: charge `a`
/// of 15, charge `é\0` of 1, settlement `b` of 20, and a refund of 7 from `a`.
pub fn create_schema_version_1(fixture: &SyncFixture) {
    load_dump(fixture, "version-1");
}

/// Returns the path of the file for the fixture's database in `directory`, without its extension.
fn get_dump_path(fixture: &SyncFixture, directory: &str) -> PathBuf {
    let name = match fixture.sql.engine {
        Engine::Sqlite => "sqlite",
        Engine::Postgres => "postgresql",
        Engine::Mysql | Engine::Mariadb => "mysql",
    };
    PathBuf::from_iter([env!("CARGO_MANIFEST_DIR"), "tests/sync", directory, name])
}

fn load_dump(fixture: &SyncFixture, directory: &str) {
    let path = get_dump_path(fixture, directory).with_extension("sql");
    let mut dump = fs::read_to_string(path).unwrap();
    if fixture.sql.engine == Engine::Mariadb {
        dump = dump.replace("utf8mb4_0900_bin", "utf8mb4_nopad_bin");
        dump = dump.replace("utf8mb4_0900_ai_ci", "utf8mb4_general_ci");
    }
    fixture.sql.query(dump.trim_end_matches([';', '\n']));
}

fn upgrades_schema_version_1(fixture: &mut SyncFixture) {
    create_schema_version_1(fixture);
    let old_rows_query = "SELECT account, kind, request_id, amount, at, parts FROM quota_entries
                    WHERE request_id <> 'new' ORDER BY amount";
    let before = fixture.sql.query(old_rows_query);
    fixture.add_users(7..8);
    let mut redis = fixture.redis.client();
    redis.send(cmd("QUOTA.SETTLE").arg((account_key(7), 1, "é\0")));
    redis.assert_replies(
        r#"QUOTA.SETTLE quota:remain:7:1 15 a -> 0 999984
           QUOTA.CHARGE quota:remain:7:1 100 new {} -> 0 999884"#,
    );
    // Two processes race to upgrade the schema.
    let logs = [
        fixture.start_sync(&["--drain"]),
        fixture.start_sync(&["--drain"]),
    ]
    .map(|sync| sync.expect_exit_code(0));
    assert_contains(&logs.concat(), "upgraded the tables to version 3");

    assert_eq!(fixture.sql.query(old_rows_query), before);
    assert_eq!(fixture.sql.query("SELECT used FROM quota_usage"), "129");
    assert_eq!(fixture.sql.query(TOTAL_USED_QUERY), "100");
    // Release 0.2.0 uses the row with version 1 as its writer lock, so it can no longer write.
    assert_eq!(fixture.sql.query("SELECT version FROM quota_schema"), "3");
}

/// Release 0.3.0 wrote the tables, for three accounts with 4,700 available, and the dump of `ada`.
fn upgrades_schema_version_2(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    load_dump(fixture, "version-2");
    let mut redis = fixture.redis.client();
    let account = fs::read(get_dump_path(fixture, "version-2").with_extension("dump")).unwrap();
    redis.send(cmd("RESTORE").arg(("ada", 0, account)));
    redis.assert_replies("QUOTA.OPEN bob JOURNAL -> 0 0\nQUOTA.GRANT bob payment 100 -> 0 100");
    assert_contains(&fixture.run_drain(0), "upgraded the tables to version 3");
    redis.assert_replies("QUOTA.REMAINGET ada -> 4700\nQUOTA.REMAINGET bob -> 4800");
    assert_eq!(
        fixture
            .sql
            .query("SELECT count(*) FROM quota_grant_versions"),
        "7"
    );

    // Only 0.3.0 knew `eve`, who may have been deleted on purpose.
    redis.assert_replies("FLUSHALL -> OK");
    fixture.run_drain(0);
    redis.assert_replies("QUOTA.REMAINGET ada -> 4700\nEXISTS eve -> 0");
    assert_contains(&fixture.run_subcommand("audit", 1), "eve: it is missing");
}

/// A rewrite would lock `quota_entries` for a time that grows with its size.
fn upgrade_does_not_rewrite_entries(fixture: &mut SyncFixture) {
    let storage_id_query = match fixture.sql.engine {
        Engine::Sqlite => "SELECT rootpage FROM sqlite_schema WHERE name = 'quota_entries'",
        Engine::Postgres => "SELECT pg_relation_filenode('quota_entries')",
        Engine::Mysql => {
            "SELECT space FROM information_schema.innodb_tables WHERE name = 'quota/quota_entries'"
        }
        Engine::Mariadb => {
            "SELECT space FROM information_schema.innodb_sys_tables WHERE name = 'quota/quota_entries'"
        }
    };
    for directory in ["version-1", "version-2"] {
        fixture.reset();
        load_dump(fixture, directory);
        let storage_id = fixture.sql.query(storage_id_query);
        assert_ne!(storage_id, "");
        assert_contains(&fixture.run_drain(0), "upgraded the tables to version 3");
        assert_eq!(
            fixture.sql.query(storage_id_query),
            storage_id,
            "{directory}"
        );
    }
}

fn pruned_entries_are_not_billed_again(fixture: &mut SyncFixture) {
    fixture.add_users(0..5);
    fixture.charge_users(0..5, 0..900);
    let mut redis = fixture.redis.client();
    let dump: Vec<u8> = redis.query(&format!("DUMP {}", account_key(0)));
    fixture.run_drain(0);
    let prune = |days| fixture.start_sync(&["--drain", "--retain", days]);
    let count_entries = || fixture.sql.query("SELECT count(*) FROM quota_entries");
    assert_contains(&prune("0").expect_exit_code(2), "above 0");
    prune("30").expect_exit_code(0);
    assert_eq!(count_entries(), "4500");

    fixture
        .sql
        .query("UPDATE quota_entries SET at = '2020-01-01 00:00:00' WHERE request_id LIKE 'r%7'");
    assert_contains(&prune("30").expect_exit_code(0), "pruned 450 entries");
    assert_contains(&prune("1e-9").expect_exit_code(0), "pruned 4050 entries");
    assert_eq!(count_entries(), "0");

    redis.send(cmd("RESTORE").arg((account_key(0), 0, dump, "REPLACE")));
    fixture.charge_users(1..5, 900..901);
    let log = fixture.run_drain(1);
    assert_contains(&log, "is no newer than those that were pruned");
    assert_contains(&log, "1 account(s) could not be stored");
    assert_eq!(fixture.sql.query(TOTAL_USED_QUERY), "4504");
    assert_eq!(
        fixture.sql.query("SELECT sum(used) FROM quota_usage"),
        "4504"
    );
}
