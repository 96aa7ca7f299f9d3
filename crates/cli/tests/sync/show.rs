//! The `show` subcommand, on each database.

use redis::cmd;
use serde_json::{Value, json};
use test_support::{
    APPLY_CONFIG, Database, Engine, Program, SyncFixture, account_key, assert_accepted,
    assert_contains, format_redis_url, read_sample_config, run_command,
};

database_tests!(
    explains_credit_and_lists_history,
    follows_account_of_table_without_writing,
    lists_alerts_that_were_deleted_from_outbox,
    pages_list_each_event_once,
    explains_closed_and_missing_accounts,
    prints_names_and_labels_as_data,
    indexes_large_table_without_blocking_sync,
);

fn read_report(fixture: &SyncFixture, arguments: &str) -> Value {
    let output = fixture.run_subcommand(&format!("show --json {arguments}"), 0);
    serde_json::from_str(&output).expect(&output)
}

/// Returns the kind and the change of each event, latest first.
fn summarize_history(report: &Value) -> Vec<String> {
    let summarize = |event: &Value| {
        let suffix = if event["pending"] == true {
            " pending"
        } else {
            ""
        };
        format!(
            "{} {}{suffix}",
            event["kind"].as_str().unwrap(),
            event["change"]
        )
    };
    report["history"]["events"]
        .as_array()
        .unwrap()
        .iter()
        .map(summarize)
        .collect()
}

/// Sends each command in a millisecond of its own, which fixes its position in the history.
fn send_in_order(fixture: &SyncFixture, script: &str) {
    let mut redis = fixture.redis.client();
    for line in script.lines() {
        assert_accepted(&mut redis, [line.trim().into()]);
        let now_ms = redis.get_time_ms();
        redis.wait_until_time(now_ms + 2);
    }
}

fn explains_credit_and_lists_history(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    let now = fixture.redis.client().get_time_ms() / 1000;
    let (start, end) = (now + 3 - 86_400, now + 3);
    send_in_order(
        fixture,
        &format!(
            r#"QUOTA.OPEN ada JOURNAL
               QUOTA.GRANT ada plan 100 FROM {start} EVERY 1 DAY
               QUOTA.GRANT ada pack 50 PRIORITY 1
               QUOTA.GRANT ada promo 7 SCOPE small
               QUOTA.CHARGE ada 40 r1 {{"model":"large"}}
               QUOTA.REFUND ada 10 r1
               QUOTA.GRANT ada pack 80 PRIORITY 1 VERSION 1
               QUOTA.GRANT ada pack 80 UNTIL {now} VERSION 2"#
        ),
    );
    fixture.run_drain(0);
    fixture.redis.client().wait_until_time(end * 1000 + 1);
    send_in_order(
        fixture,
        "QUOTA.RESERVE ada 20 job 600\nQUOTA.SETTLE ada 130 r2",
    );

    let report = read_report(fixture, "ada");
    assert_eq!(
        report["agreement"],
        json!({"result": "agree", "details": []})
    );
    assert_eq!(
        report["amounts"],
        json!({"available": -50, "balance": -30, "held": 20, "debt": 30})
    );
    let mut history = summarize_history(&report);
    history.retain(|event| event != "grant 0 pending");
    let expected = "settle -130 pending, expiry -70, expiry -80, grant 0, grant 30, refund 10, \
                    charge -40, grant 7, grant 50, grant 100";
    assert_eq!(history.join(", "), expected);

    let text = fixture.run_subcommand("show ada", 0);
    for expected in [
        "Every charge without a scope is rejected",
        "It has a debt of 30",
        "Holds reserve 20",
        "Grant 'plan' is spent, and renews at 20",
        "with 80 unused",
        "Another 7 serves only requests with the scope 'small'",
        "Next renewal",
        r#"from plan  {"model":"large"}"#,
        "total 80, was 50",
        "30 of 100 was used",
    ] {
        assert_contains(&text, expected);
    }
}

/// Returns the URL of a user who has only `SELECT`.
fn create_read_only_user(fixture: &SyncFixture) -> String {
    let password = Database::PASSWORD;
    match fixture.sql.engine {
        Engine::Sqlite => return fixture.sql.url().replace("mode=rwc", "mode=ro"),
        Engine::Postgres => fixture.sql.query(&format!(
            "CREATE USER reader PASSWORD '{password}' IN ROLE pg_read_all_data"
        )),
        _ => fixture.sql.query(&format!(
            "CREATE USER reader IDENTIFIED BY '{password}'; GRANT SELECT ON quota.* TO reader"
        )),
    };
    fixture.sql.url().replace("//quota:", "//reader:")
}

fn follows_account_of_table_without_writing(fixture: &mut SyncFixture) {
    let key = account_key(1);
    fixture
        .sql
        .query("INSERT INTO quota VALUES (1, 1, 1000, 400), (2, 1, 50, 0)");
    assert_contains(
        &fixture.run_subcommand(&format!("show {key}"), 1),
        "Run the sync first",
    );
    fixture.write_config(&format!("{}\nwhere = 'total >= 0'", read_sample_config()));
    send_in_order(
        fixture,
        &format!("QUOTA.LOAD {key} 1000 400\nQUOTA.CHARGE {key} 30 r1"),
    );
    fixture.run_drain(0);
    fixture
        .sql
        .query("UPDATE quota SET total = 1500 WHERE user_id = 1");
    send_in_order(fixture, &format!("QUOTA.CHARGE {key} 5 r2"));

    let mut redis = fixture.redis.client();
    redis.assert_replies("ACL SETUSER reader on >secret ~* +quota.show +quota.books -> OK");
    let redis_url = format_redis_url(fixture.redis.port).replace("//", "//reader:secret@");
    let sql_url = create_read_only_user(fixture);
    let show = |options: &[&str]| {
        let arguments = ["show", &key, "--redis", &redis_url, "--sql", &sql_url];
        run_command(Program::command().args(arguments).args(options))
    };
    let change_count = redis.get_info_integer("rdb_changes_since_last_save");
    let text = show(&["--config", &fixture.config_path()]);
    assert_contains(&text, "DIFFER");
    assert_contains(
        &text,
        "430 used of 1000 in Redis, and 430 used of 1500 in SQL",
    );
    assert_contains(&show(&[]), "pass the sync's --config");
    let apply_path = fixture.path("apply.toml");
    std::fs::write(&apply_path, APPLY_CONFIG).unwrap();
    assert_contains(&show(&["--config", &apply_path]), "it is blocked");
    assert_eq!(
        redis.get_info_integer("rdb_changes_since_last_save"),
        change_count
    );

    fixture.run_drain(0);
    let report = read_report(fixture, &key);
    assert_eq!(report["agreement"]["result"], "agree");
    assert_eq!(
        summarize_history(&report),
        ["correction 500", "charge -5", "charge -30", "load null"]
    );
    assert_eq!(report["history"]["events"][3]["total"], 1000);

    fixture
        .sql
        .query("UPDATE quota SET total = -1 WHERE user_id = 1");
    fixture.run_drain(0);
    assert_eq!(read_report(fixture, &key)["status"], "suspended");
    let idle = read_report(fixture, &account_key(2));
    assert_eq!(idle["status"], "not_loaded");
    assert_eq!(idle["grants"][0]["remaining"], 50);
}

fn lists_alerts_that_were_deleted_from_outbox(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    send_in_order(
        fixture,
        "QUOTA.OPEN ada JOURNAL ALERTS 2 20 0\nQUOTA.GRANT ada pack 100\nQUOTA.CHARGE ada 85 r1",
    );
    fixture.run_drain(0);
    fixture.sql.query("DELETE FROM quota_alerts");
    send_in_order(fixture, "QUOTA.CHARGE ada 15 r2");
    assert_eq!(
        summarize_history(&read_report(fixture, "ada")).join(", "),
        "alert null pending, charge -15 pending, alert null, charge -85, grant 100"
    );
    assert_contains(
        &fixture.run_subcommand("show ada", 0),
        "the balance fell to 15, which reached the threshold 20",
    );
}

fn pages_list_each_event_once(fixture: &mut SyncFixture) {
    let key = account_key(0);
    fixture.add_users(0..2);
    let mut redis = fixture.redis.client();
    // The entries of a batch share a millisecond.
    for batch in 0..6 {
        let charges = (0..batch * 2 + 1).map(|id| format!(" {key} 1 b{batch}-{id} {{}}"));
        send_in_order(
            fixture,
            &format!("QUOTA.MCHARGE{}", String::from_iter(charges)),
        );
        if batch == 3 {
            // The dump brings back entries that SQL already has.
            let dump: Vec<u8> = redis.query(&format!("DUMP {key}"));
            fixture.run_drain(0);
            redis.send(cmd("RESTORE").arg((&key, 0, dump, "REPLACE")));
        }
    }
    let all = read_report(fixture, &key)["history"]["events"].take();
    assert_eq!(all.as_array().unwrap().len(), 36 + 1);

    let (mut paged, mut before) = (Vec::new(), String::new());
    loop {
        let history = read_report(fixture, &format!("{key} --limit 6{before}"))["history"].take();
        paged.extend_from_slice(history["events"].as_array().unwrap());
        match history["next_before"].as_str() {
            Some(time) => before = format!(" --before {time}"),
            None => break,
        }
    }
    assert_eq!(Value::from(paged), all);

    let since = all[20]["time"].as_str().unwrap();
    let count_since =
        |time| summarize_history(&read_report(fixture, &format!("{key} --since {time}"))).len();
    assert_eq!([since, "1h", "2100-01-01"].map(count_since), [27, 37, 0]);
    let text = fixture.run_subcommand(&format!("show {key} --limit 12"), 0);
    assert_contains(&text, "For older events, add --before 20");
    assert_contains(
        &fixture.run_subcommand("show ada --since soon", 2),
        "expected a time such as",
    );
}

fn explains_closed_and_missing_accounts(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    for key in ["closed", "deleted"] {
        let script = "QUOTA.OPEN KEY JOURNAL\nQUOTA.GRANT KEY pack 100\nQUOTA.CHARGE KEY 30 r1";
        send_in_order(fixture, &script.replace("KEY", key));
    }
    fixture.run_drain(0);
    fixture.redis.client().assert_replies(
        "QUOTA.CLOSE closed -> 0 0\nDEL deleted -> 1\nSET counter 5 -> OK\nQUOTA.OPEN plain -> 0 0",
    );
    let describe = |key| {
        let report = read_report(fixture, key);
        let fields = [
            &report["status"],
            &report["agreement"]["result"],
            &report["grants"][0]["remaining"],
        ];
        (json!(fields), summarize_history(&report).join(", "))
    };
    let history = "charge -30, grant 100";
    assert_eq!(
        describe("closed"),
        (
            json!(["closed", "not_compared", null]),
            format!("close null pending, {history}")
        )
    );
    fixture.run_drain(0);
    assert_eq!(
        describe("closed"),
        (
            json!(["closed", "agree", null]),
            format!("close null, {history}")
        )
    );
    assert_eq!(
        describe("deleted"),
        (json!(["missing", "differ", 70]), history.into())
    );
    assert_eq!(describe("counter").0[0], "not_an_account");
    assert_eq!(describe("plain").0, json!(["open", "not_compared", null]));
    assert_contains(
        &fixture.run_subcommand("show nobody", 1),
        "neither Redis nor SQL has",
    );
}

fn prints_names_and_labels_as_data(fixture: &mut SyncFixture) {
    fixture.write_store_unmatched_config();
    let key = b"a'\0\xff";
    let name = "\x1b[2J\n\u{9b}\u{202e}\t東";
    let labels = "{\"note\":\n\"\\u001b[31m\u{9b}\u{202e}\"}";
    let mut redis = fixture.redis.client();
    redis.send(cmd("QUOTA.OPEN").arg(&key[..]).arg("JOURNAL"));
    redis.send(cmd("QUOTA.GRANT").arg((&key[..], name, 100)));
    redis.send(cmd("QUOTA.CHARGE").arg((&key[..], 1, name, labels)));
    fixture.run_drain(0);
    redis.send(cmd("QUOTA.REFUND").arg((&key[..], 1, name, labels)));

    let typed_key = r"a'\x00\xff";
    for option in ["", " --json"] {
        let output = fixture.run_subcommand(&format!("show {typed_key}{option}"), 0);
        let is_printable = |character| matches!(character, ' '..='~' | '\n' | '東');
        assert!(output.chars().all(is_printable), "{output:?}");
        assert_eq!(
            output.matches(r"\u001b[31m\u009b\u202e").count(),
            2,
            "{output}"
        );
    }
    assert_eq!(
        read_report(fixture, typed_key)["history"]["events"][1]["labels"]["note"],
        "\x1b[31m\u{9b}\u{202e}"
    );
}

fn indexes_large_table_without_blocking_sync(fixture: &mut SyncFixture) {
    fixture.add_users(0..1);
    fixture.run_drain(0);
    fixture.replace_index_with_entries(&account_key(0), 100_000);
    let show = || fixture.run_subcommand(&format!("show {}", account_key(0)), 0);
    assert_contains(&show(), "quota_entries_by_time is missing");

    let sync = fixture.start_sync(&[]);
    fixture.charge_users(0..1, 0..1);
    fixture.sql.wait_for_rows("SELECT used FROM quota", "1");
    if fixture.sql.engine == Engine::Sqlite {
        let log = sync.log();
        assert_contains(&log, "would lock the database");
        let statement = log.lines().find_map(|line| line.split_once("run: "));
        fixture.sql.query(statement.unwrap().1);
    } else {
        sync.wait_for_log("built the index");
    }
    assert!(!show().contains("is missing"));
}
