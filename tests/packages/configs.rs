//! The shipped `redis.conf` files and the systemd unit.

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use test_support::{Config, Program, Server, assert_contains, find_free_port, test_cases};

use crate::{charge_and_create_database, install_into, read_project_file, wait_for_healthy_sync};

test_cases! {
    replica_without_the_module_stops:
    sample("redis.conf"),
    image("packaging/redis.conf"),
}

fn replica_without_the_module_stops(config_path: &str) {
    let config = read_project_file(config_path);
    let is_omitted = |line: &&str| {
        ["port ", "dir ", "loadmodule "]
            .iter()
            .any(|name| line.starts_with(name))
    };
    let lines: Vec<_> = config.lines().filter(|line| !is_omitted(line)).collect();
    let primary = Server::start();
    let mut replica = primary.add_replica(Config::new(&lines.join("\n")).without_module());
    let mut client = primary.client();
    client.assert_replies(
        "QUOTA.REMAINSET counter 100 -> 100
         WAIT 1 0 -> 1
         MULTI -> OK
         SET order paid -> QUEUED
         QUOTA.OPEN account -> QUEUED
         EXEC -> OK ...",
    );
    assert!(!replica.wait_for_exit().success());
    assert_contains(&replica.log(), "panicked sending an error");
    client.assert_replies("WAIT 1 100 -> 0");
}

#[test]
fn systemd_unit_serves_health_on_loopback() {
    let root = TempDir::new().unwrap();
    install_into(root.path());
    let unit_path = "usr/lib/systemd/system/redis-quota-sync.service";
    let unit = fs::read_to_string(root.path().join(unit_path)).unwrap();
    assert_contains(&unit, "\nEnvironment=LISTEN_ADDRESS=127.0.0.1:");

    let (server, port) = (Server::start(), find_free_port());
    let sql = charge_and_create_database(server.client());
    let command_line = unit
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart=/"));
    let command_line = command_line
        .unwrap()
        .replace("${LISTEN_ADDRESS}", &format!("127.0.0.1:{port}"))
        .replace("/etc/redis-quota/", "usr/share/redis-quota/");
    let (program, arguments) = command_line.split_once(' ').unwrap();
    let mut sync = Command::new(root.path().join(program));
    sync.args(arguments.split(' ')).current_dir(&root);
    sync.env("REDIS_URL", format!("redis://127.0.0.1:{}", server.port));
    let _sync = Program::spawn(sync.env("DATABASE_URL", sql.url()));
    wait_for_healthy_sync(port, &sql);
}
