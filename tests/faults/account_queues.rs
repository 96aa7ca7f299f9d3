//! The account queues include every account that needs work, and retain nothing of a deleted one.

use std::fs;

use test_support::{Client, Config, Server, parse_command, test_cases, wait_until};

use crate::server_builds::SERVER_SHIM;

/// Runs `lines` for each of `count` accounts, with `@` replaced by the account's key.
fn run_for_accounts(client: &mut Client, count: usize, lines: &[&str]) {
    let calls = (0..count).flat_map(|n| {
        let name = format!("an:account:with:a:name:of:ordinary:length:{n}");
        lines
            .iter()
            .map(move |line| parse_command(&line.replace('@', &name)))
    });
    let replies = client.pipeline(calls);
    assert!(!replies.iter().any(|reply| reply.starts_with("ERR")));
}

const ADD_ENTRY_COMMANDS: &[&str] = &["QUOTA.OPEN @ JOURNAL", "QUOTA.SETTLE @ 1 id"];

fn count_pending(client: &mut Client) -> usize {
    client.query::<Vec<String>>("QUOTA.PENDING 10000").len()
}

pub fn start_server_with_fake_clock() -> Server {
    let config = Config {
        env: vec![("LD_PRELOAD", SERVER_SHIM.clone().into())],
        ..Config::new("")
    };
    config.start()
}

/// Offsets the clocks by seconds. Equal changes simulate elapsed time, and unequal ones a jump.
/// Valkey loads modules with `RTLD_DEEPBIND`, so there the module sees no monotonic offset.
pub fn set_clocks(server: &Server, wall_offset: i64, monotonic_offset: i64) {
    let mut client = server.client();
    let before = client.get_time_ms();
    let temporary_path = server.directory().join("next-clock");
    fs::write(&temporary_path, format!("{wall_offset} {monotonic_offset}")).unwrap();
    fs::rename(temporary_path, server.directory().join("clock")).unwrap();
    wait_until("the clock has jumped", || {
        (client.get_time_ms() - before).abs() > 100_000
    });
}

#[test]
fn pending_during_diskless_load_loses_no_account() {
    let primary = Config::new("repl-diskless-sync yes\nrdbcompression no").start();
    let replica = primary.add_replica(Config::new(
        "repl-diskless-load swapdb\nloading-process-events-interval-bytes 1024",
    ));
    let mut source = primary.client();
    let mut client = replica.client();
    // The backlog is too small, so the replica needs a full resynchronization, and serves reads
    // during it.
    client.assert_replies("CONFIG SET masteruser nobody masterauth wrong -> OK");
    source
        .assert_replies("CLIENT KILL TYPE replica -> 1\nCONFIG SET repl-backlog-size 16384 -> OK");
    run_for_accounts(&mut source, 2000, ADD_ENTRY_COMMANDS);
    client.assert_replies("CONFIG SET key-load-delay 500 -> OK");
    client.send(
        parse_command("CONFIG SET masteruser")
            .arg("")
            .arg("masterauth")
            .arg(""),
    );
    let mut polls_while_loading = 0;
    wait_until("the replica has reconnected", || {
        polls_while_loading += client.get_info_integer("async_loading");
        count_pending(&mut client);
        client.get_info_field("master_link_status") == "up"
    });
    assert!(polls_while_loading > 0);
    client.assert_replies("REPLICAOF NO ONE -> OK");
    assert_eq!(count_pending(&mut client), 2000);
}

#[test]
fn account_that_appeared_expired_on_a_replica_is_listed_after_promotion() {
    let primary = Server::start();
    let replica = primary.add_replica(Config::new(""));
    let mut source = primary.client();
    let mut client = replica.client();
    source.assert_replies(
        "QUOTA.OPEN a JOURNAL REMEMBER 1 -> 0 0
         QUOTA.SETTLE a 1 id -> 0 -1",
    );
    replica.wait_for_offset_of(&primary);
    // The replica receives the short TTL, and the pause delays the `PERSIST`.
    source.pipeline(["PEXPIRE a 2000", "WAIT 1 1000"].map(parse_command));
    client.assert_replies("CLIENT PAUSE 60000 WRITE -> OK");
    source.assert_replies("PERSIST a -> 1");
    client.assert_replies("EXISTS a ~> 0");
    count_pending(&mut client);
    client.assert_replies("CLIENT UNPAUSE -> OK");
    replica.wait_for_offset_of(&primary);
    client.assert_replies("REPLICAOF NO ONE -> OK\nQUOTA.PENDING 10 -> a");
}

#[test]
fn wrongly_dequeued_account_is_counted_and_requeued() {
    let server = start_server_with_fake_clock();
    let mut client = server.client();
    client.assert_replies(
        "DEBUG POPULATE 50000 -> OK
         QUOTA.OPEN a JOURNAL -> 0 0
         QUOTA.SETTLE a 1 id -> 0 -1
         EXPIRE a 1800 -> 1
         DEBUG SET-ACTIVE-EXPIRE 0 -> OK
         CLIENT PAUSE 86400000 WRITE -> OK",
    );
    // While writes are paused, a primary hides an expired key and does not delete it.
    set_clocks(&server, 3600, 3600);
    let replies =
        client.pipeline(["MULTI", "QUOTA.PENDING 10", "INFO quota", "EXEC"].map(parse_command));
    assert!(
        replies[3].starts_with(" # quota") && replies[3].contains("unlisted:1"),
        "{replies:?}"
    );
    set_clocks(&server, 0, 3600);
    client.assert_replies("QUOTA.PENDING 10 ~> a");
    assert_eq!(client.get_info_integer("quota_accounts_unlisted"), 0);
}

#[test]
fn transaction_lists_each_account_in_its_own_database() {
    let server = Server::start();
    server.client().assert_replies(
        "SELECT 1 -> OK
         QUOTA.OPEN a JOURNAL -> 0 0
         QUOTA.SETTLE a 1 id -> 0 -1
         MULTI -> OK
         RENAME a b -> QUEUED
         SELECT 0 -> QUEUED
         QUOTA.PENDING 10 -> QUEUED
         EXEC -> OK OK...
         SELECT 1 -> OK
         QUOTA.PENDING 10 -> b
         MULTI -> OK
         SELECT 2 -> QUEUED
         QUOTA.OPEN c JOURNAL -> QUEUED
         QUOTA.SETTLE c 1 id -> QUEUED
         QUOTA.PENDING 10 -> QUEUED
         SELECT 1 -> QUEUED
         QUOTA.PENDING 10 -> QUEUED
         SELECT 3 -> QUEUED
         EXEC -> OK 0 0 0 -1 c OK b OK
         SELECT 2 -> OK
         QUOTA.PENDING 10 -> c",
    );
}

#[test]
fn new_accounts_do_not_starve_an_old_one_in_pending() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(
        "QUOTA.OPEN a JOURNAL -> 0 0\nQUOTA.SETTLE a 1 id -> 0 -1\nQUOTA.PENDING 1 -> a",
    );
    let is_old_account_listed = |n| {
        client.pipeline(
            ADD_ENTRY_COMMANDS
                .iter()
                .map(|line| parse_command(&line.replace('@', &format!("b{n:03}")))),
        );
        client.call("QUOTA.PENDING 1") == "a"
    };
    assert!((0..100).any(is_old_account_listed));
}

test_cases! {
    queued_names_are_freed_with_their_accounts:
    sync_flush("FLUSHDB SYNC"),
    async_flush("FLUSHDB ASYNC"),
    delete("DEL @"),
    expiry("PEXPIRE @ 1"),
}

fn queued_names_are_freed_with_their_accounts(removal: &str) {
    const ACCOUNT_COUNT: usize = 20_000;
    let server = Config::new("latency-tracking no\nhz 100").start();
    let mut client = server.client();
    client.assert_replies("SELECT 1 -> OK\nQUOTA.OPEN survivor -> 0 0\nSELECT 0 -> OK");
    let limit = client.get_info_integer("used_memory") + 400_000;
    run_for_accounts(&mut client, ACCOUNT_COUNT, ADD_ENTRY_COMMANDS);
    let calls = if removal.contains('@') {
        ACCOUNT_COUNT
    } else {
        1
    };
    run_for_accounts(&mut client, calls, &[removal]);
    wait_until(removal, || client.get_info_integer("used_memory") < limit);
}

#[test]
fn queued_names_do_not_displace_keys_under_eviction() {
    let server = Config::new("maxmemory-policy volatile-lru").start();
    let mut client = server.client();
    let limit = client.get_info_integer("used_memory") + 2_000_000;
    client.assert_replies(&format!(
        "QUOTA.OPEN survivor -> 0 0\nCONFIG SET maxmemory {limit} -> OK"
    ));
    run_for_accounts(
        &mut client,
        30_000,
        &[
            "MULTI",
            ADD_ENTRY_COMMANDS[0],
            ADD_ENTRY_COMMANDS[1],
            "EXPIRE @ 600",
            "EXEC",
        ],
    );
    client.assert_replies("DBSIZE -> 500..29000");
}

#[test]
fn maintenance_continues_after_clock_rollback() {
    let server = start_server_with_fake_clock();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN not-due IDLE 600 -> 0 0");
    set_clocks(&server, -3600, 0);
    client.assert_replies("QUOTA.OPEN a IDLE 1 -> 0 0\nEXISTS a ~> 0\nEXISTS not-due -> 1");
}

#[test]
fn inactive_accounts_cause_no_copy_on_write_during_a_snapshot() {
    let server = start_server_with_fake_clock();
    let mut client = server.client();
    run_for_accounts(&mut client, 30_000, &["QUOTA.OPEN @"]);
    let path = format!("/proc/{}/stat", client.get_info_field("process_id"));
    let count_page_faults = || -> i64 {
        let stat = fs::read_to_string(&path).unwrap();
        let after_name = stat.rsplit_once(") ").unwrap().1;
        after_name.split(' ').nth(7).unwrap().parse().unwrap()
    };
    client.assert_replies("CONFIG SET rdb-key-save-delay 200 -> OK\nBGSAVE -> Background...");
    let before = count_page_faults();
    // Any change of time would show in an access time. A forward jump would suspend the canary.
    set_clocks(&server, -7200, 0);
    client.assert_replies("QUOTA.OPEN canary IDLE 1 -> 0 0\nEXISTS canary ~> 0");
    let faults = count_page_faults() - before;
    // This also ends the snapshot.
    client.assert_replies("FLUSHALL -> OK");
    assert!(faults < 600, "{faults} pages were copied");
}

#[test]
fn active_defrag_compacts_accounts() {
    let server = Config::new("activedefrag no\nhz 100").start();
    let mut client = server.client();
    let script = "for n = 1, 40000 do
            redis.call('QUOTA.OPEN', n, 'JOURNAL')
            redis.call('QUOTA.GRANT', n, 'plan', 100)
            for id = 1, 3 do redis.call('QUOTA.CHARGE', n, 1, string.rep(id, 100)) end
            redis.call('QUOTA.RESERVE', n, 1, 'hold', 600)
        end
        for n = 1, 40000 do if n % 10 > 0 then redis.call('DEL', n) end end";
    assert_eq!(client.send(parse_command("EVAL").arg(script).arg(0)), "nil");
    let digest = client.call("DEBUG DIGEST");
    wait_until("the memory is fragmented", || {
        client.get_info_integer("allocator_frag_bytes") > 15_000_000
    });
    let target = client.get_info_integer("allocator_frag_bytes") / 3;
    client.assert_replies(
        "CONFIG SET active-defrag-ignore-bytes 1mb active-defrag-cycle-min 50 -> OK
         CONFIG SET active-defrag-cycle-max 75 activedefrag yes -> OK",
    );
    wait_until("allocator_frag_bytes has dropped to a third", || {
        client.get_info_integer("allocator_frag_bytes") < target
    });
    assert_eq!(client.call("DEBUG DIGEST"), digest);
    assert_eq!(count_pending(&mut client), 4000);
}
