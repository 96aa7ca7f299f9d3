//! Recovery under load and during further faults.

use test_support::{
    Cluster, Config, Engine, OTHER_TABLE_CONFIG, SyncFixture, assert_accepted, assert_contains,
    format_redis_url, wait_until,
};

use crate::reconciliation::wait_until_available;
use crate::recovery::run_and_drain;

#[test]
fn drain_fails_and_names_key_that_acl_denies() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let mut redis = run_and_drain(
        &fixture,
        "QUOTA.OPEN allowed JOURNAL -> 0 0
         QUOTA.GRANT allowed wallet 10 -> 0 10
         QUOTA.OPEN denied JOURNAL -> 0 0
         QUOTA.GRANT denied wallet 10 -> 0 10",
    );
    redis.assert_replies("FLUSHALL -> OK\nACL SETUSER limited on >secret ~allowed +@all -> OK");
    let redis_url = format!("redis://limited:secret@127.0.0.1:{}", fixture.redis.port);
    let drain = fixture.start_sync_with_urls(&redis_url, &fixture.sql.url(), &["--drain"]);
    let log = drain.expect_exit_code(1);
    assert_contains(&log, "no permissions");
    assert_contains(
        &log,
        "1 account(s) cannot be compared or recovered, such as 'denied'",
    );
    redis.assert_replies("QUOTA.REMAINGET allowed -> 10");
}

#[test]
fn one_call_restores_at_most_250_ids() {
    const ARGUMENTS_PER_ID: usize = 9;
    let fixture = SyncFixture::start(Engine::Sqlite);
    let script = "QUOTA.OPEN ada JOURNAL -> 0 0\nQUOTA.GRANT ada wallet 1000 -> 0 1000";
    let mut redis = run_and_drain(&fixture, script);
    assert_accepted(
        &mut redis,
        (0..900).map(|id| format!("QUOTA.CHARGE ada 1 r{id}")),
    );
    fixture.run_drain(0);
    run_and_drain(
        &fixture,
        "FLUSHALL -> OK\nCONFIG SET slowlog-log-slower-than 0 slowlog-max-len 100000 -> OK",
    );
    // SLOWLOG replaces all but the first arguments with "... (N more arguments)".
    let slowlog = redis.call("SLOWLOG GET -1");
    let parse_count = |text: &str| text.split(' ').next()?.parse::<usize>().ok();
    let argument_count = slowlog.split("... (").skip(1).filter_map(parse_count).max();
    let id_count = argument_count.unwrap() / ARGUMENTS_PER_ID;
    assert!(id_count <= 250, "{id_count}");
    redis.assert_replies("QUOTA.CHARGE ada 1 r0 -> 1 100\nQUOTA.CHARGE ada 1 r899 -> 1 100");
}

#[test]
fn chargeback_reaches_account_with_backlog() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.write_config(OTHER_TABLE_CONFIG);
    // The trigger keeps the backlog constant, and larger than one read.
    fixture.sql.query(
        "CREATE TABLE other (id int PRIMARY KEY, total int, used int);
         INSERT INTO other VALUES (1, 100000, 0);
         CREATE TRIGGER reject_usage BEFORE UPDATE OF used ON other BEGIN SELECT RAISE(ABORT, 'rejected'); END",
    );
    fixture.load_account("other:1", 100_000, 0);
    let mut redis = fixture.redis.client();
    assert_accepted(
        &mut redis,
        (0..5000).map(|id| format!("QUOTA.CHARGE other:1 1 r{id}")),
    );
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("is blocked");
    fixture.sql.query("UPDATE other SET total = 6000");
    wait_until_available(&mut redis, "other:1", 1000);
    assert!(fixture.get_pending_entry_count() >= 5000);

    fixture.sql.query("DROP TRIGGER reject_usage");
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT used FROM other"), "5000");
    redis.assert_replies("QUOTA.REMAINGET other:1 -> 1000");
}

#[test]
fn balance_edit_reaches_account_with_backlog() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.write_config(&format!("{OTHER_TABLE_CONFIG}balance = 'balance'"));
    fixture.sql.query(
        "CREATE TABLE other (id int PRIMARY KEY, balance int);
         INSERT INTO other VALUES (1, 100000);
         CREATE TRIGGER reject_usage BEFORE UPDATE ON other WHEN new.balance NOT BETWEEN 95000 AND 100000
         AND old.balance - new.balance <> 79999
         BEGIN SELECT RAISE(ABORT, 'rejected'); END",
    );
    fixture.load_account("other:1", 100_000, 0);
    let mut redis = fixture.redis.client();
    assert_accepted(
        &mut redis,
        (0..14_000).map(|id| format!("QUOTA.CHARGE other:1 1 r{id}")),
    );
    // One read is stored, and the trigger keeps the rest pending.
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("is blocked");
    fixture
        .sql
        .query("UPDATE other SET balance = balance - 79999");
    wait_until_available(&mut redis, "other:1", 6001);
    assert!(fixture.get_pending_entry_count() >= 10_000);

    fixture.sql.query("DROP TRIGGER reject_usage");
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query("SELECT balance FROM other"), "6001");
    redis.assert_replies("QUOTA.REMAINGET other:1 -> 6001");
}

#[test]
fn restore_and_merge_keep_rollover_and_debt() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let mut redis = fixture.redis.client();
    let renewal_time = redis.get_time_ms() / 1000 + 3;
    let plan = format!(
        "plan 1000 FROM {} EVERY 1 DAY ROLLOVER 1000",
        renewal_time - 86_400
    );
    redis.assert_replies(&format!(
        "QUOTA.OPEN spent JOURNAL -> 0 0
         QUOTA.GRANT spent {plan} -> 0 1000
         QUOTA.CHARGE spent 1000 a -> 0 0
         QUOTA.OPEN saver JOURNAL IDLE 1 REMEMBER 1 -> 0 0
         QUOTA.GRANT saver {plan} -> 0 1000
         QUOTA.CHARGE saver 100 a -> 0 900
         QUOTA.OPEN debtor JOURNAL IDLE 1 REMEMBER 1 -> 0 0
         QUOTA.GRANT debtor wallet 1000 -> 0 1000
         QUOTA.SETTLE debtor 1300 a -> 0 -300"
    ));
    redis.wait_until_time(renewal_time * 1000);
    run_and_drain(
        &fixture,
        "QUOTA.CHARGE spent 10 b -> 0 990\nQUOTA.CHARGE saver 10 b -> 0 1890",
    );
    let balances = "QUOTA.REMAINGET spent -> 990\nQUOTA.REMAINGET saver -> 1890\nQUOTA.REMAINGET debtor -> -300";
    run_and_drain(&fixture, "DEL spent saver debtor -> 3");
    assert_contains(
        &fixture.run_subcommand("restore --yes", 0),
        "restored 3 accounts",
    );
    redis.assert_replies(balances);

    redis.assert_replies("FLUSHALL -> OK");
    let commands = [
        ("spent", &*plan),
        ("saver", &*plan),
        ("debtor", "wallet 1000"),
    ]
    .map(|(key, grant)| {
        [
            format!("QUOTA.OPEN {key} JOURNAL"),
            format!("QUOTA.GRANT {key} {grant}"),
        ]
    });
    assert_accepted(&mut redis, commands.concat());
    fixture.run_drain(0);
    redis.assert_replies(balances);
    fixture.run_subcommand("audit", 0);
}

#[test]
fn two_syncs_recover_and_store_concurrently() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.write_store_unmatched_config();
    let mut redis = fixture.redis.client();
    let build_commands = |user: u32, grant: &str, id: &str| {
        [
            format!("QUOTA.OPEN user:{user} JOURNAL"),
            format!("QUOTA.GRANT user:{user} {grant}"),
            format!("QUOTA.CHARGE user:{user} 10 {id}"),
        ]
    };
    assert_accepted(
        &mut redis,
        (0..200).flat_map(|user| build_commands(user, "wallet 1000", "a")),
    );
    fixture.run_drain(0);
    let syncs = [fixture.start_sync(&[]), fixture.start_sync(&[])];
    syncs.iter().for_each(|sync| sync.wait_for_log("syncing"));
    redis.assert_replies("FLUSHALL -> OK");
    // An OPEN replies 1 if recovery has already recreated the account.
    for command in (0..100).flat_map(|user| build_commands(user, "payment 50", "b")) {
        let reply = redis.call(&command);
        assert!(!reply.starts_with('-'), "{command}: {reply}");
    }
    for user in 0..200 {
        let expected = if user < 100 { 1030 } else { 990 };
        wait_until_available(&mut redis, &format!("user:{user}"), expected);
    }
    fixture.run_drain(0);
    assert_eq!(
        fixture.sql.query("SELECT sum(used) FROM quota_usage"),
        "3000"
    );
    fixture.run_subcommand("audit", 0);
}

#[test]
fn recovery_waits_only_for_shard_that_is_down() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.write_store_unmatched_config();
    let lines = "cluster-require-full-coverage no\ncluster-node-timeout 600000";
    let mut cluster = Cluster::start(&Config::new(lines), 2);
    // The slots of these keys are 3300 and 15495.
    for (node, key) in cluster.nodes.iter().zip(["b", "a"]) {
        node.client().assert_replies(&format!(
            "QUOTA.OPEN {key} JOURNAL -> 0 0
             QUOTA.GRANT {key} wallet 100 -> 0 100
             QUOTA.CHARGE {key} 30 r -> 0 70"
        ));
    }
    let redis_url = format_redis_url(cluster.nodes[0].port);
    let start_drain = || fixture.start_sync_with_urls(&redis_url, &fixture.sql.url(), &["--drain"]);
    start_drain().expect_exit_code(0);

    cluster.nodes[1].kill();
    let mut redis = cluster.nodes[0].client();
    redis.assert_replies("FLUSHALL -> OK");
    let mut drain = start_drain();
    wait_until_available(&mut redis, "b", 70);
    assert!(drain.is_running());
    redis.assert_replies("DBSIZE -> 1");
    cluster.nodes[1].restart();
    drain.expect_exit_code(0);
    (cluster.nodes[1].client()).assert_replies("QUOTA.CHARGE a 30 r -> 1 70");
}

#[test]
fn pruning_old_runs_reports_no_lost_commits() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let script = "QUOTA.OPEN ada JOURNAL -> 0 0\nQUOTA.GRANT ada wallet 100 -> 0 100";
    let mut redis = run_and_drain(&fixture, script);
    let now_seconds = redis.get_time_ms() / 1000;
    let [old_run, recent_run] = [8, 6].map(|days| -((now_seconds - days * 86_400) << 30));
    // Run 5 has the format of release 0.3.0.
    fixture.sql.query(&format!(
        "INSERT INTO quota_runs (run, commits, seen) VALUES ({old_run}, 3, 0), ({recent_run}, 3, 0), (5, 3, 0)"
    ));
    let (incarnation, token) = read_token(&mut redis);
    let old_token = [&old_run.to_le_bytes(), &3_i64.to_le_bytes(), &token[16..]].concat();
    let replace_token = redis::cmd("QUOTA.MEND")
        .arg(("ada", incarnation, token, old_token, ""))
        .take();
    assert_eq!(redis.send(&replace_token), "1");

    let _sync = fixture.start_sync(&[]);
    let query = format!(
        "SELECT run FROM quota_runs WHERE run IN ({old_run}, {recent_run}, 5) ORDER BY run"
    );
    wait_until("the old run is deleted", || {
        fixture.sql.query(&query) == format!("{recent_run}\n5")
    });
    fixture.run_subcommand("audit", 0);
    run_and_drain(&fixture, "FLUSHALL -> OK").assert_replies("QUOTA.REMAINGET ada -> 100");
}

/// Returns the incarnation and the fencing token of the account `ada`.
fn read_token(redis: &mut test_support::Client) -> (i64, Vec<u8>) {
    let fields: Vec<redis::Value> = redis.query("QUOTA.BOOKS ada 0 0");
    match &fields[2..4] {
        [
            redis::Value::Int(incarnation),
            redis::Value::BulkString(token),
        ] => (*incarnation, token.clone()),
        other => panic!("unexpected header fields: {other:?}"),
    }
}
