//! The runbooks of `docs/operations.md`, step by step.

use test_support::{Database, Engine, Program, Sentinel, Server, parse_command, wait_until};

use crate::replica_consistency::{assert_replica_and_aof_match, create_strict_config};
use crate::workload::{ClientOptions, Endpoint, Workload};

#[test]
fn planned_switchover_under_load_loses_nothing_without_wait() {
    let mut old = create_strict_config("").start();
    let new = old.add_replica(create_strict_config(""));
    let sentinel = Sentinel::start(&old);
    let workload = Workload::start(
        Endpoint::Sentinel(sentinel.server.port),
        ClientOptions::default(),
    );
    workload.wait_for_calls(400);
    workload.sync_process.wait_for_new_entries();

    // The pause makes the replica lag when the primary shuts down.
    new.client().assert_replies("CLIENT PAUSE 1000 WRITE -> OK");
    workload.wait_for_calls(50);
    parse_command("SHUTDOWN")
        .exec(&mut old.client().0)
        .unwrap_err();
    assert!(old.wait_for_exit().success());
    assert!(!old.log().contains("Lagging replica"));

    // Sentinel rejects this if it has already started a failover.
    let failover = format!("SENTINEL FAILOVER {}", Sentinel::NAME);
    sentinel.server.client().call(&failover);
    wait_until("Sentinel names the new primary", || {
        sentinel.get_primary_port() == new.port
    });
    old.config.lines += &format!("\nreplicaof 127.0.0.1 {}", new.port);
    old.restart();
    old.wait_for_replication_from(&new);

    workload.wait_for_calls(400);
    workload.sync_process.wait_for_new_entries();
    workload.stop().assert_exact();
    assert_replica_and_aof_match(&new, &old);
}

#[test]
fn sync_rebuilds_a_lost_redis_from_sql() {
    let mut server = Server::start();
    let database = Database::start(Engine::Sqlite);
    database.query(
        "CREATE TABLE quota (user_id INT, type INT, total INT NOT NULL, used INT NOT NULL,
                             PRIMARY KEY (user_id, type));
         INSERT INTO quota VALUES (7, 1, 100, 0)",
    );
    let config = tempfile::NamedTempFile::new().unwrap();
    let table = include_str!("../../examples/go/sync.toml");
    std::fs::write(&config, format!("unmatched = 'store'\n{table}")).unwrap();
    let options = [
        format!("--redis=redis://127.0.0.1:{}", server.port),
        format!("--sql={}", database.url()),
        format!("--config={}", config.path().display()),
    ];
    let start_program = |arguments: &str| {
        Program::start(
            arguments
                .split(' ')
                .chain(options.iter().map(|option| &**option)),
        )
    };
    server.client().assert_replies(
        "QUOTA.OPEN ada JOURNAL -> 0 0
         QUOTA.GRANT ada plan 1000 FROM 2025-01-15T00:00Z EVERY 50 YEARS -> 0 1000
         QUOTA.GRANT ada pay-81 500 -> 0 1500
         QUOTA.CHARGE ada 1200 a -> 0 300
         QUOTA.RESERVE ada 50 b 600 -> 0 250
         QUOTA.OPEN bob JOURNAL -> 0 0
         QUOTA.SETTLE bob 70 a -> 0 -70
         QUOTA.LOAD quota:remain:7:1 100 0 -> 0 100
         QUOTA.CHARGE quota:remain:7:1 30 a -> 0 70",
    );
    start_program("sync --drain").expect_exit_code(0);

    server.restart();
    let mut client = server.client();
    let list = start_program("restore").expect_exit_code(0);
    assert!(list.contains("ada") && list.contains("bob"), "{list}");
    client.assert_replies("DBSIZE -> 0");
    start_program("sync --drain").expect_exit_code(0);

    let _sync = start_program("sync");
    let used = database.query("SELECT used FROM quota");
    client.assert_replies(&format!(
        "QUOTA.GRANT ada pay-81 500 -> 1 300
         QUOTA.CHARGE ada 10 c -> 0 290
         QUOTA.REMAINGET bob -> -70
         QUOTA.CHARGE quota:remain:7:1 5 c -> -1 1 0
         QUOTA.LOAD quota:remain:7:1 100 {used} -> 0 70
         QUOTA.CHARGE quota:remain:7:1 5 c -> 0 65"
    ));
    database.wait_for_rows("SELECT used FROM quota", "35");
    start_program("audit").expect_exit_code(0);
    assert_eq!(database.query("SELECT * FROM quota_corrections"), "");
}
