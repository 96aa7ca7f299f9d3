//! Counters and inboxes replicate as built-in commands, so replicas, AOFs and RDBs need no module.

use std::collections::BTreeSet;
use std::fs;

use test_support::{Config, Server, format_reply, parse_command};

use crate::is_fast_path_disabled;
use crate::models::generate_commands_without_accounts;

/// The commands that counter and inbox writes replicate as.
pub const REPLICATED_COMMANDS: [&str; 8] = [
    "DECR",
    "DECRBY",
    "HDEL",
    "HSET",
    "INCR",
    "INCRBY",
    "PEXPIREAT",
    "SET",
];

pub fn start_server_with_aof() -> Server {
    Config::new("appendonly yes\nappendfsync always").start()
}

/// Returns the command names in the AOF of `server`.
pub fn read_aof_commands(server: &Server) -> Vec<String> {
    let bytes = fs::read(
        server
            .directory()
            .join("appendonlydir/appendonly.aof.1.incr.aof"),
    )
    .unwrap();
    let (mut parser, mut rest) = (redis::Parser::new(), &bytes[..]);
    let commands = std::iter::from_fn(|| parser.parse_value(&mut rest).ok());
    commands
        .map(|arguments| {
            format_reply(&arguments)
                .split(' ')
                .next()
                .unwrap()
                .to_uppercase()
        })
        .collect()
}

/// Adapts `commands` to `server`: without the fast path, increments replicate as `SET`.
fn get_expected_commands(server: &Server, commands: &str) -> Vec<String> {
    let is_slow_path = is_fast_path_disabled(&mut server.client());
    let name = |name| {
        if is_slow_path && ["INCR", "DECR"].contains(&str::trim_end_matches(name, "BY")) {
            "SET"
        } else {
            name
        }
    };
    commands.split(' ').map(name).map(String::from).collect()
}

#[test]
fn replica_aof_and_rdb_match_without_the_module() {
    let mut server = start_server_with_aof();
    let replica = server.add_replica(Config::new("").without_module());
    let mut client = server.client();
    client.pipeline(
        generate_commands_without_accounts(1)
            .take(5000)
            .map(|line| parse_command(&line)),
    );
    client.assert_replies(
        "UNREAD.INCR k 10 -> 10
         UNREAD.INCR k -> 11
         UNREAD.DECR k -> 10
         QUOTA.REMAINSET k 10 EX 700 -> 10
         UNREAD.POST box room 1 -> 1 1
         SAVE -> OK",
    );
    let capture_state = |server: &Server| {
        (
            server.client().call("DEBUG DIGEST"),
            server.client().snapshot_keyspace(),
        )
    };
    let expected = capture_state(&server);

    replica.wait_for_offset_of(&server);
    assert_eq!(capture_state(&replica), expected);
    let server_commands = ["SELECT", "MULTI", "EXEC", "DEL", "UNLINK", "PING"];
    let logged_commands: BTreeSet<_> = read_aof_commands(&server)
        .into_iter()
        .filter(|name| !server_commands.contains(&&**name))
        .collect();
    assert_eq!(
        logged_commands,
        BTreeSet::from_iter(get_expected_commands(
            &server,
            &REPLICATED_COMMANDS.join(" ")
        ))
    );
    for lines in ["appendonly yes", "appendonly no"] {
        server.config = Config::new(lines).without_module();
        server.restart();
        assert_eq!(capture_state(&server), expected, "{lines}");
    }
}

#[test]
fn effects_replicate_as_one_transaction_after_expiry() {
    let server = start_server_with_aof();
    server.client().assert_replies(
        "DEBUG SET-ACTIVE-EXPIRE 0 -> OK
         SET k 100 -> OK
         SET d 5 PX 20 -> OK
         DEBUG SLEEP 0.03 -> OK
         QUOTA.DAILYINCR d 1 -> 1
         QUOTA.SPEND k 1 AND d 1 ONCE r 60 -> 0 99 0
         UNREAD.POST in room 1 hall 1 -> 2 1 1
         UNREAD.DROP in hall -> 1",
    );
    let expected =
        "SELECT SET SET MULTI DEL SET EXEC MULTI DECRBY DECRBY SET EXEC HSET MULTI HDEL HSET EXEC";
    // A server may delete an expired key with UNLINK.
    assert_eq!(
        read_aof_commands(&server)
            .join(" ")
            .replace("UNLINK", "DEL"),
        get_expected_commands(&server, expected).join(" ")
    );
}

#[test]
fn arguments_are_restored_after_replication_rewrites_them() {
    let server = start_server_with_aof();
    let mut client = server.client();
    client.assert_replies("CONFIG SET slowlog-log-slower-than 0 -> OK\nSET k 9 EX 600 -> OK");
    for line in [
        "UNREAD.DECR k",
        "QUOTA.REMAINDECR k 2",
        "QUOTA.DAILYINCR k 1 LIMIT 50",
        "QUOTA.REMAINSET k 1 EX 60",
        "QUOTA.REMAINDECR k 1 ONCE r 60",
    ] {
        client.call(line);
        assert!(client.call("SLOWLOG GET 1").contains(line), "{line}");
    }
    let expected = "SELECT SET DECR DECRBY SET SET MULTI SET SET EXEC";
    assert_eq!(
        read_aof_commands(&server),
        get_expected_commands(&server, expected)
    );
}

#[test]
fn counter_that_expired_during_downtime_stays_deleted() {
    let mut server = start_server_with_aof();
    server.client().assert_replies(
        "DEBUG SET-ACTIVE-EXPIRE 0 -> OK
         MULTI -> OK
         QUOTA.REMAINSET k 100 EX 1 -> QUEUED
         QUOTA.REMAININCR k 5 -> QUEUED
         EXEC -> 100 105
         DEBUG SLEEP 1.01 -> OK",
    );
    server.restart();
    server.client().assert_replies("EXISTS k -> 0");
}

/// Before Redis 8.12, `redis.set_repl` does not apply to what a module replicates.
#[test]
fn script_disables_replication_of_a_call_only_since_redis_8_12() {
    let server = Server::start();
    let replica = server.add_replica(Config::new("").without_module());
    let script = "redis.set_repl(redis.REPL_NONE); return redis.call('UNREAD.INCR', 'u')";
    assert_eq!(
        server
            .client()
            .send(parse_command("EVAL").arg(script).arg(0)),
        "1"
    );
    replica.wait_for_offset_of(&server);
    let is_disabled = server.client().is_redis_at_least(8, 12);
    let expected = if is_disabled { "nil" } else { "1" };
    assert_eq!(replica.client().call("GET u"), expected);
}

#[test]
fn creating_a_counter_causes_no_keyspace_miss_on_the_replica() {
    let server = Server::start();
    let replica = server.add_replica(Config::new("").without_module());
    server
        .client()
        .assert_replies("UNREAD.INCR u 1 ONCE r 600 -> 1");
    replica.wait_for_offset_of(&server);
    assert_eq!(replica.client().get_info_integer("keyspace_misses"), 0);
}
