//! Runs each example's own tests against a server and a three-shard cluster. `make test-clients`
//! installs the client libraries and runs this.

mod crashes;
mod service;
mod throughput;
mod wait;

use std::process::Command;

use test_support::{Cluster, Config, Database, Engine, Program, Server, run_command, test_cases};

/// Formats `nodes` for `REDIS_NODES`.
fn format_addresses(nodes: &[Server]) -> String {
    let addresses: Vec<_> = nodes
        .iter()
        .map(|node| format!("127.0.0.1:{}", node.port))
        .collect();
    addresses.join(",")
}

/// Starts MySQL with the Go example's tables.
fn start_mysql() -> Database {
    let database = Database::start(Engine::Mysql);
    database.query(include_str!("../../examples/go/schema.sql").trim_end_matches([';', '\n']));
    database
}

/// Formats the address of `database` for `MYSQL_DSN`.
fn format_dsn(database: &Database) -> String {
    let password = Database::PASSWORD;
    format!("quota:{password}@tcp(127.0.0.1:{})/quota", database.port)
}

/// Starts `redis-quota sync` or `audit` with the Go example's config.
fn start_program(command: &str, node: &Server, database: &Database) -> Program {
    let redis = format!("--redis=redis://127.0.0.1:{}", node.port);
    let sql = format!("--sql={}", database.url());
    Program::start([command, &redis, &sql, "--config=examples/go/sync.toml"])
}

/// Runs the tests of `example` on `nodes`. The result of `prepare` is dropped after they finish.
fn run_example_tests<T>(
    example: &str,
    nodes: Vec<Server>,
    prepare: impl Fn(&mut Command, &Server) -> T,
) {
    let mut make = Command::new("make");
    make.args(["-C", "examples", &format!("test-{example}")]);
    let _running = prepare(&mut make, &nodes[0]);
    run_command(make.env("REDIS_NODES", format_addresses(&nodes)));
    for mut node in nodes.iter().map(Server::client) {
        assert!(
            node.get_info_integer("quota_applied") > 0,
            "the example wrote nothing to one shard"
        );
        assert!(
            !node.call("INFO errorstats").contains("MOVED"),
            "the client sent a call to the wrong shard"
        );
    }
}

test_cases! {
    go_redis:
    standalone(vec![Server::start()]),
    cluster(Cluster::start(&Config::new(""), 3).nodes),
}

fn go_redis(nodes: Vec<Server>) {
    run_example_tests("go", nodes, |make, node| {
        let database = start_mysql();
        make.env("MYSQL_DSN", format_dsn(&database));
        (start_program("sync", node, &database), database)
    });
}

test_cases! {
    redis_py:
    standalone(vec![Server::start()]),
    cluster(Cluster::start(&Config::new(""), 3).nodes),
}

fn redis_py(nodes: Vec<Server>) {
    run_example_tests("python", nodes, |make, _| {
        make.env("QUOTA_PROGRAM", Program::command().get_program());
    });
}

test_cases! {
    ioredis:
    standalone(vec![Server::start()]),
    cluster(Cluster::start(&Config::new(""), 3).nodes),
}

fn ioredis(nodes: Vec<Server>) {
    run_example_tests("node", nodes, |_, _| {});
}
