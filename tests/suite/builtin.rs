//! The commands behave as built-in ones do.

use std::collections::BTreeSet;
use std::sync::mpsc;

use redis::{Cmd, PushKind, Value};
use test_support::{Client, Config, Server, format_reply, matches_pattern, parse_command};

use crate::command_cases::{
    self, KEYS, OOM_ALLOWED_COMMANDS, READS, SETUP_SCRIPT, WRITES, prepare_arguments,
    prepare_command, strip_epoch,
};
use crate::models::generate_commands;
use crate::{assert_replies, is_fast_path_disabled};

/// Runs each call after `SETUP_SCRIPT`, and asserts that `modified` returns the keys in its
/// expected notifications.
fn assert_changed_keys(
    server: &Server,
    mut modified: impl FnMut(&mut Client, &Cmd) -> BTreeSet<String>,
) {
    let mut client = server.client();
    for (line, events) in command_cases::list_all() {
        let call = prepare_command(&mut client, line);
        let expected = events
            .split(", ")
            .filter_map(|event| Some(event.split_once(' ')?.1.to_owned()));
        assert_eq!(modified(&mut client, &call), expected.collect(), "{line}");
    }
}

#[test]
fn only_modified_keys_abort_watch() {
    let server = Server::start();
    let mut watchers: Vec<_> = KEYS.split(' ').map(|key| (key, server.client())).collect();
    assert_changed_keys(&server, |client, call| {
        for (key, watcher) in &mut watchers {
            watcher.assert_replies(&format!("WATCH {key} -> OK\nMULTI -> OK"));
        }
        client.send(call);
        let key_if_aborted = |(key, watcher): &mut (&str, Client)| {
            (watcher.call("EXEC") == "nil").then(|| key.to_string())
        };
        watchers.iter_mut().filter_map(key_if_aborted).collect()
    });
}

/// Connects with RESP3 and runs `setup`. Returns a function that drains the push messages of
/// `kind`.
pub fn create_push_listener(
    server: &Server,
    setup: &str,
    kind: PushKind,
) -> impl FnMut() -> Vec<String> + use<> {
    let url = format!("redis://127.0.0.1:{}/?protocol=resp3", server.port);
    let mut client = Client(redis::Client::open(url).unwrap().get_connection().unwrap());
    let (sender, pushed) = mpsc::channel();
    client.0.set_push_sender(sender);
    for line in setup.lines() {
        client
            .0
            .send_packed_command(&parse_command(line).get_packed_command())
            .unwrap();
        client.0.recv_response().unwrap();
    }
    move || {
        client.call("PING");
        let pushed = pushed.try_iter().filter(|push| push.kind == kind);
        pushed
            .map(|push| format_reply(&Value::Array(push.data)))
            .collect()
    }
}

#[test]
fn only_modified_keys_invalidate_client_caches() {
    let server = Server::start();
    assert_changed_keys(&server, |client, call| {
        let setup = format!("CLIENT TRACKING ON\nEXISTS {KEYS}");
        let mut invalidated = create_push_listener(&server, &setup, PushKind::Invalidate);
        client.send(call);
        invalidated().into_iter().collect()
    });
}

#[test]
fn reads_are_tracked() {
    let server = Server::start();
    for (line, _) in READS {
        server.client().assert_replies(SETUP_SCRIPT);
        let setup = format!("CLIENT TRACKING ON\n{line}");
        let mut invalidated = create_push_listener(&server, &setup, PushKind::Invalidate);
        server.client().call(&format!("DEL {KEYS}"));
        assert_eq!(invalidated(), [line.split(' ').nth(1).unwrap()], "{line}");
    }
}

#[test]
fn only_writes_notify_and_replicate_more_than_a_ping() {
    const PING_BYTES: i64 = 14;
    let server = Config::new("notify-keyspace-events EA\nrepl-ping-replica-period 3600").start();
    let _replica = server.add_replica(Config::new(""));
    let mut client = server.client();
    let mut notified =
        create_push_listener(&server, "PSUBSCRIBE __keyevent@0__:*", PushKind::PMessage);
    for (line, events) in command_cases::list_all() {
        let call = prepare_command(&mut client, line);
        notified();
        let before = client.get_info_integer("master_repl_offset");
        client.send(&call);
        let replicated = client.get_info_integer("master_repl_offset") - before;
        assert_eq!(replicated > PING_BYTES, !events.is_empty(), "{line}");
        let actual_events = notified()
            .join(", ")
            .replace("__keyevent@0__:* __keyevent@0__:", "");
        assert_eq!(actual_events, events, "{line}");
    }
}

#[test]
fn replies_match_in_pipelines_transactions_scripts_and_resp3() {
    let server = Server::start();
    let (mut client, mut resp3) = (server.client(), server.client());
    resp3.call("HELLO 3");
    type CommandWrapper = fn(&[String]) -> Vec<Cmd>;
    let wrappers: [CommandWrapper; 3] = [
        |arguments| {
            vec![
                parse_command("PING"),
                parse_command("").arg(arguments).clone(),
            ]
        },
        |arguments| {
            vec![
                parse_command("MULTI"),
                parse_command("").arg(arguments).clone(),
                parse_command("EXEC"),
            ]
        },
        |arguments| {
            vec![
                parse_command("EVAL")
                    .arg("return redis.pcall(unpack(ARGV))")
                    .arg(0)
                    .arg(arguments)
                    .clone(),
            ]
        },
    ];
    for (line, _) in command_cases::list_all() {
        let call = prepare_command(&mut client, line);
        let expected = client.send(&call);
        for client in [&mut client, &mut resp3] {
            for wrapper in wrappers {
                let arguments = prepare_arguments(client, line);
                let replies = client.pipeline(wrapper(&arguments));
                assert_eq!(
                    replies.last().map(|reply| strip_epoch(line, reply)),
                    Some(strip_epoch(line, &expected)),
                    "{line}"
                );
            }
        }
    }
}

#[test]
fn reads_and_rejections_preserve_encoding_memory_and_ttl() {
    // Defragmentation would shrink an account's spare capacity.
    let server = Config::new("activedefrag no").start();
    let mut client = server.client();
    let inspect_keys = |client: &mut Client| {
        let queries = [
            "OBJECT ENCODING",
            "MEMORY USAGE",
            "PEXPIRETIME",
            "DEBUG DIGEST-VALUE",
        ];
        let lines = KEYS
            .split(' ')
            .flat_map(|key| queries.map(|query| format!("{query} {key}")));
        client.pipeline(lines.map(|line| parse_command(&line)))
    };
    // With only the documented API, a write command must re-encode a counter to read it.
    let is_slow_path = is_fast_path_disabled(&mut client);
    let counter_writes = [
        "INCR ",
        "DECR k",
        "DECR low",
        "DECR text",
        "REMAINSET ",
        "SPEND ",
    ];
    let is_exempt =
        |line: &str| is_slow_path && counter_writes.iter().any(|part| line.contains(part));
    for line in command_cases::list_non_writes().filter(|line| !is_exempt(line)) {
        let call = prepare_command(&mut client, line);
        // Restores the encodings that a restart produces: `int` for counters, `embstr` for short
        // strings.
        client.assert_replies("MSET k 100 low -4 text abc -> OK\nOBJECT ENCODING k -> int");
        client.pipeline(
            KEYS.split(' ')
                .map(|key| parse_command(&format!("PEXPIRE {key} 600000"))),
        );
        let before = inspect_keys(&mut client);
        client.send(&call);
        assert_eq!(inspect_keys(&mut client), before, "{line}");
    }
}

#[test]
fn writes_preserve_account_and_inbox_ttl() {
    let server = Server::start();
    let mut client = server.client();
    for (line, _) in WRITES
        .iter()
        .filter(|(_, events)| *events != "hdel in, del in")
    {
        let call = prepare_command(&mut client, line);
        client.assert_replies("PEXPIRE a 600000 -> 1\nPEXPIRE in 600000 -> 1");
        client.send(&call);
        client.assert_replies("TTL a -> 500..600\nTTL in -> 500..600");
    }
}

#[test]
fn transaction_does_not_mutate_a_value_pending_replication() {
    let server = Server::start();
    let replica = server.add_replica(Config::new("").without_module());
    let value = "1000000000000000000";
    server.client().assert_replies(&format!(
        "MULTI -> OK
         APPEND k {value} -> QUEUED
         COPY k copy -> QUEUED
         QUOTA.REMAININCR k 1 -> QUEUED
         EXEC -> 19 1 1000000000000000001"
    ));
    replica.wait_for_offset_of(&server);
    replica
        .client()
        .assert_replies(&format!("MGET k copy -> 1000000000000000001 {value}"));
}

#[test]
fn replica_rejects_writes_and_serves_reads() {
    let server = Server::start();
    let replica = server.add_replica(Config::new(""));
    server.client().assert_replies(SETUP_SCRIPT);
    replica.wait_for_offset_of(&server);
    let mut client = replica.client();
    for (line, _) in WRITES {
        client.assert_replies(&format!("{line} -> READONLY..."));
    }
    for (line, reply) in READS {
        client.assert_replies(&format!("{line} -> {reply}..."));
    }
}

#[test]
fn oom_allows_only_reads_and_writes_that_free_memory() {
    let server = Server::start();
    let mut client = server.client();
    let mut run_under_oom = |line| {
        client.assert_replies("CONFIG SET maxmemory 0 -> OK");
        let call = prepare_command(&mut client, line);
        client.assert_replies("CONFIG SET maxmemory 1 -> OK");
        let before = client.snapshot_keyspace();
        (client.send(&call), client.snapshot_keyspace() != before)
    };
    for (line, _) in WRITES {
        let (reply, modified) = run_under_oom(line);
        let is_allowed = OOM_ALLOWED_COMMANDS
            .iter()
            .any(|name| line.starts_with(name));
        assert_eq!(
            (!reply.starts_with("OOM"), modified),
            (is_allowed, is_allowed),
            "{line}: {reply}"
        );
    }
    for (line, expected) in READS.iter().chain(&[("QUOTA.PENDING 5", "a")]) {
        assert!(matches_pattern(&run_under_oom(line).0, expected), "{line}");
    }
}

#[test]
fn info_counts_each_outcome() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(
        "QUOTA.REMAINDECR k 1 -> -1
         QUOTA.REMAININCR k 1 -> nil
         QUOTA.REMAINSET k 10 -> 10
         QUOTA.REMAINDECR k 11 -> -2
         QUOTA.DAILYINCR d 2 LIMIT 1 -> -2
         UNREAD.INCR u 1 ONCE r 60 -> 1
         UNREAD.INCR u 1 ONCE r 60 -> 1
         UNREAD.INCR u 2 ONCE r 60 -> CONFLICT...
         QUOTA.CHARGE a 1 first -> -1 1 0",
    );
    let expected = "# quota quota_applied:2 quota_refused_missing:3 quota_refused_not_enough:1 \
        quota_refused_over_cap:1 quota_refused_unknown_id:0 quota_replays:1 quota_conflicts:1 quota_holds_timed_out:0 \
        quota_settled_into_debt:0 quota_settled_without_hold:0 quota_settled_too_late:0 quota_entries_lost:0 \
        quota_accounts:0 quota_accounts_unlisted:0 \
        quota_entries_waiting:0 quota_shortcuts:...";
    let info = client.call("INFO quota");
    let info = info.lines().collect::<Vec<_>>().join(" ");
    assert!(matches_pattern(&info, expected), "{info}");
}

#[test]
fn info_counts_account_events() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a JOURNAL -> 0 0\nQUOTA.GRANT a plan 10 -> 0 10");
    for (script, expected_increments) in [
        ("QUOTA.CHARGE a 1 first -> 0 9", "applied entries_waiting"),
        ("QUOTA.CHARGE a 1 first -> 1 9", "replays"),
        ("QUOTA.CHARGE a 2 first -> CONFLICT...", "conflicts"),
        ("QUOTA.RESERVE a 10 big 600 -> -2 1 9", "refused_not_enough"),
        ("QUOTA.RESERVE a 1 kept 600 -> 0 8", "applied"),
        ("QUOTA.SETTLE a 1 kept -> 0 8", "applied entries_waiting"),
        (
            "QUOTA.RESERVE a 1 late 1 -> 0 7\nQUOTA.REMAINGET a ~> 8\nQUOTA.SETTLE a 9 late -> 0 -1",
            "applied applied holds_timed_out settled_into_debt settled_without_hold entries_waiting",
        ),
        ("SELECT 5 -> OK\nQUOTA.OPEN a -> 0 0", "applied accounts"),
    ] {
        let read_counters = |client: &mut Client| {
            let info = client.call("INFO quota");
            let fields = info
                .lines()
                .filter_map(|line| line.strip_prefix("quota_")?.split_once(':'))
                .filter(|(name, _)| *name != "shortcuts");
            fields
                .map(|(name, n)| (name.to_owned(), n.parse().unwrap()))
                .collect::<Vec<(_, usize)>>()
        };
        let (before, (), after) = (
            read_counters(&mut client),
            client.assert_replies(script),
            read_counters(&mut client),
        );
        let increments = before
            .iter()
            .zip(&after)
            .flat_map(|((name, old), (_, new))| vec![&**name; new - old]);
        assert_eq!(
            increments.collect::<Vec<_>>().join(" "),
            expected_increments,
            "{script}"
        );
    }
}

/// Only Redis 8 has `INFO keysizes`. It must equal the histogram that an RDB load recomputes.
#[test]
fn key_size_histogram_matches_after_reload() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(
        "SET k 1000000 -> OK\nQUOTA.REMAINDECR k 999999 -> 1\nUNREAD.INCR k 99999 -> 100000",
    );
    client.pipeline(
        generate_commands(2)
            .take(3000)
            .map(|line| parse_command(&line)),
    );
    client
        .assert_replies("UNREAD.POST box a 1 b 1 c 1 d 1 e 1 -> 5...\nUNREAD.DROP box a b c -> 2");
    // Redis 8.0 does not update the histogram for any module's hash writes.
    let counts_hashes = !client.get_info_field("redis_version").starts_with("8.0.");
    let histogram = |client: &mut Client| {
        let info = client.call("INFO keysizes");
        let lines = info
            .lines()
            .filter(|line| counts_hashes || !line.contains("hashes"));
        lines.collect::<String>()
    };
    let before_reload = histogram(&mut client);
    client.assert_replies("DEBUG RELOAD -> OK");
    assert_eq!(before_reload, histogram(&mut client));
    assert_eq!(
        before_reload.contains("db0_distrib"),
        client.get_info_field("redis_version").starts_with("8.")
    );
}

/// Valkey 9 can leave the client in the destination database if a module subscribes to keyspace
/// events.
#[test]
fn move_and_copy_preserve_the_selected_database() {
    let server = Server::start();
    let replica = server.add_replica(Config::new(""));
    server.client().assert_replies(
        "QUOTA.OPEN a IDLE 600 -> 0 0
         MSET k 1 home 1 -> OK
         COPY k k DB 1 -> 1
         INCR home -> 2
         MOVE k 2 -> 1
         INCR home -> 3
         COPY a a DB 1 -> 1
         INCR home -> 4
         MOVE a 2 -> 1
         INCR home -> 5",
    );
    replica.wait_for_offset_of(&server);
    replica.client().assert_replies("GET home -> 5");
}

#[test]
fn commands_use_the_selected_database() {
    assert_replies(
        "SET k 5 -> OK\nSELECT 3 -> OK\nUNREAD.INCR k -> 1\nSELECT 0 -> OK\nUNREAD.GET k -> 5",
    );
}
