//! Module loading, load arguments and shutdown.

use test_support::{Config, Server, matches_pattern, module_path, parse_command, test_cases};

#[test]
fn module_list_reports_the_crate_version() {
    let [major, minor, patch] = [
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ]
    .map(|part| part.parse::<u32>().unwrap());
    let expected = format!("name quota ver {} ", major * 10_000 + minor * 100 + patch);
    assert!(
        Server::start()
            .client()
            .call("MODULE LIST")
            .contains(&expected)
    );
}

#[test]
fn sample_config_works() {
    let sample = include_str!("../../redis.conf").lines();
    // The test harness sets these directives.
    let is_set_by_harness = |line: &&str| {
        ["port ", "dir ", "loadmodule "]
            .iter()
            .any(|name| line.starts_with(name))
    };
    let mut server = Config::new(
        &sample
            .filter(|line| !is_set_by_harness(line))
            .collect::<Vec<_>>()
            .join("\n"),
    )
    .start();
    server
        .client()
        .assert_replies("QUOTA.REMAINSET k 100 -> 100\nQUOTA.REMAINDECR k 30 -> 70");
    assert!(
        parse_command("SHUTDOWN")
            .exec(&mut server.client().0)
            .is_err()
    );
    assert!(server.wait_for_exit().success());
    server.restart();
    server
        .client()
        .assert_replies("GET k -> 70\nCONFIG GET maxmemory-policy -> maxmemory-policy noeviction");
}

#[test]
fn load_fails_if_a_replicated_command_is_renamed() {
    for name in crate::replication::REPLICATED_COMMANDS
        .into_iter()
        .chain(["PING", "UNLINK"])
    {
        let log = Config::new(&format!("rename-command {name} hidden"))
            .try_start()
            .err()
            .expect(name);
        assert!(
            log.contains(&format!("replicates its writes as {name},")),
            "{log}"
        );
    }
}

#[test]
fn renaming_other_commands_is_supported() {
    let renames = "rename-command GET \"\"\nrename-command COMMAND \"\"\nrename-command PERSIST x\n\
        rename-command HGET \"\"\nrename-command HGETALL \"\"";
    Config::new(renames).start().client().assert_replies(
        "QUOTA.DAILYINCR d 2 -> 2
         QUOTA.DAILYGET d -> 2
         UNREAD.POST in room 3 -> 1 1
         UNREAD.LIST in -> room 1 3",
    );
}

#[test]
fn load_rejects_unknown_arguments_and_can_be_retried() {
    let server = Config::new("").without_module().start();
    let mut client = server.client();
    let mut load = parse_command("MODULE LOAD");
    load.arg(module_path().to_str());
    assert!(client.send(load.clone().arg("fast")).starts_with("ERR"));
    assert!(server.log().contains("accepts only the arguments"));
    assert_eq!(client.send(&load), "OK");
    client.assert_replies("UNREAD.INCR u -> 1\nQUOTA.OPEN a -> 0 0");
}

test_cases! {
    shortcuts_argument_controls_the_fast_paths_in_log_and_info:
    by_default("", true),
    enabled("shortcuts yes", true),
    disabled("SHORTCUTS No", false),
}

fn shortcuts_argument_controls_the_fast_paths_in_log_and_info(
    module_args: &str,
    is_requested: bool,
) {
    let info = Server::start().client().call("INFO server");
    let series = |name: &str| {
        let version = info.split_once(&format!("{name}_version:"))?.1;
        let numbers: Vec<_> = version.split('.').take(2).collect();
        Some(format!("{name}-{}", numbers.join(".")))
    };
    let series = series("valkey").or_else(|| series("redis")).unwrap();
    let is_tested = include_str!("../../Makefile")
        .lines()
        .filter(|line| line.starts_with("SUPPORTED") || line.starts_with("TESTED_MANUALLY"))
        .any(|line| line.split(' ').any(|name| name == series));
    let is_enabled = is_requested && is_tested;
    let expected_at_load = if is_enabled { "replicate" } else { "none" };
    let expected_after_read = if is_enabled {
        "replicate...peek"
    } else {
        "none"
    };
    let config = Config {
        module_args: module_args.into(),
        ..Config::new("")
    };
    let server = config.start();
    assert!(
        server
            .log()
            .contains(&format!("Shortcuts: {expected_at_load}"))
    );
    let mut client = server.client();
    assert!(!client.get_info_field("quota_shortcuts").contains("peek"));
    client.assert_replies("SET k 12345678 -> OK\nQUOTA.REMAINGET k -> 12345678");
    let shortcuts = client.get_info_field("quota_shortcuts");
    assert!(
        matches_pattern(&shortcuts, expected_after_read),
        "{shortcuts}"
    );
}

#[test]
fn module_cannot_be_unloaded_or_loaded_twice() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("MODULE UNLOAD quota -> ERR...\nQUOTA.OPEN a -> 0 0");
    assert!(
        client
            .send(parse_command("MODULE LOAD").arg(module_path().to_str()))
            .starts_with("ERR")
    );
    client
        .assert_replies("QUOTA.SETTLE a 5 id -> 0 -5\nDEBUG RELOAD -> OK\nQUOTA.REMAINGET a -> -5");
}

#[test]
fn server_shuts_down_cleanly() {
    let mut server = Server::start();
    let mut client = server.client();
    client.assert_replies(crate::command_cases::SETUP_SCRIPT);
    assert!(
        parse_command("SHUTDOWN")
            .exec(&mut server.client().0)
            .is_err()
    );
    assert!(server.wait_for_exit().success());
}

#[test]
fn hint_epoch_changes_on_possible_data_rollback() {
    let mut server = Server::start();
    let epoch = |server: &Server| server.client().call("QUOTA.DOUBTS 1");
    let mut epochs = vec![epoch(&server)];
    server.client().assert_replies("QUOTA.OPEN a -> 0 0");
    assert_eq!(epoch(&server), epochs[0]);
    let primary = Server::start();
    let replicaof_command = format!("REPLICAOF 127.0.0.1 {}", primary.port);
    for line in [
        "DEBUG RELOAD",
        "SWAPDB 0 1",
        &replicaof_command,
        "REPLICAOF NO ONE",
    ] {
        assert_eq!(server.client().call(line), "OK");
        if line == replicaof_command {
            server.wait_for_replication_from(&primary);
        }
        epochs.push(epoch(&server));
    }
    server.restart();
    epochs.push(epoch(&server));
    epochs.sort();
    epochs.dedup();
    assert_eq!(epochs.len(), 6);
}
