//! Background maintenance: `IDLE` deletion, and freeing of expired idempotency records and holds.

use test_support::{Client, Cluster, Config, Server, parse_command, test_cases, wait_until};

use super::get_show_field;

/// Waits until maintenance has processed everything that is due within the next second.
fn wait_for_maintenance(client: &mut Client) {
    let now = client.get_time_ms();
    client.wait_until_time(now + 1100);
    client.assert_replies("QUOTA.OPEN canary IDLE 1 -> 0 0\nEXISTS canary ~> 0");
}

fn list_sorted_keys(client: &mut Client) -> Vec<String> {
    let mut keys: Vec<String> = client.query("KEYS *");
    keys.sort();
    keys
}

/// Runs `script` in `MULTI`/`EXEC`, so that no idle timeout fires between its commands.
fn run_transaction(client: &mut Client, script: &str) {
    let lines = ["MULTI"].into_iter().chain(script.lines()).chain(["EXEC"]);
    let replies = client.pipeline(lines.map(parse_command)).pop().unwrap();
    assert!(!replies.contains("ERR"), "{replies}");
}

#[test]
fn idle_account_is_deleted_only_without_data_loss() {
    let server = Server::start();
    let replica = server.add_replica(Config::new(""));
    let mut client = server.client();
    run_transaction(
        &mut client,
        "QUOTA.OPEN unused IDLE 1
         QUOTA.GRANT unused plan 9
         QUOTA.OPEN reloadable JOURNAL IDLE 1
         QUOTA.GRANT reloadable plan 9 USED 5
         QUOTA.OPEN ended IDLE 1
         QUOTA.GRANT ended plan 9 USED 5 UNTIL 1700000000
         QUOTA.OPEN expiring IDLE 1 REMEMBER 1
         QUOTA.CHARGE expiring 0 id
         QUOTA.RESERVE expiring 0 hold 1
         QUOTA.OPEN debtor JOURNAL IDLE 1
         QUOTA.GRANT debtor debt 0 USED 5
         QUOTA.OPEN holding IDLE 1
         QUOTA.RESERVE holding 0 hold 600
         QUOTA.OPEN late-journal IDLE 1
         QUOTA.GRANT late-journal plan 9 USED 5
         QUOTA.OPEN late-journal JOURNAL
         QUOTA.OPEN never IDLE 1
         QUOTA.OPEN never IDLE 0
         QUOTA.OPEN not-due IDLE 1
         QUOTA.OPEN not-due IDLE 600
         QUOTA.OPEN retaining-id IDLE 1
         QUOTA.CHARGE retaining-id 0 id
         QUOTA.OPEN replaced IDLE 1
         SET replaced 5
         QUOTA.OPEN used IDLE 1
         QUOTA.GRANT used plan 9 USED 5
         QUOTA.OPEN waiting JOURNAL IDLE 1
         QUOTA.GRANT waiting plan 9
         QUOTA.REMAINDECR waiting 5",
    );
    client.acknowledge_entries("reloadable");
    client.acknowledge_entries("debtor");
    wait_for_maintenance(&mut client);
    let expected_keys =
        "debtor holding late-journal never not-due replaced retaining-id used waiting";
    wait_until("the idle accounts are gone", || {
        list_sorted_keys(&mut client).len() <= 9
    });
    assert_eq!(list_sorted_keys(&mut client).join(" "), expected_keys);

    let start = client.get_time_ms();
    assert_eq!(client.acknowledge_entries("waiting"), 2);
    client.assert_replies("QUOTA.RELEASE holding hold -> 0 0\nEXISTS waiting ~> 0");
    assert!(
        client.get_time_ms() >= start + 1000,
        "ACK must reset the idle timeout"
    );
    client.assert_replies("EXISTS holding ~> 0");
    replica.wait_for_digest_of(&server);
}

#[test]
fn idle_deletion_aborts_watch_and_is_not_delayed_by_reads() {
    let server = Server::start();
    let (mut watcher, mut client) = (server.client(), server.client());
    watcher.pipeline(["QUOTA.OPEN a IDLE 1", "WATCH a", "MULTI"].map(parse_command));
    client.assert_replies("QUOTA.SHOW a ~> nil");
    watcher.assert_replies("EXEC -> nil");
    wait_until("the account is no longer counted", || {
        client.get_info_integer("quota_accounts") == 0
    });
}

/// Adds 3,000 idempotency records and 3,000 holds to `account`, all expiring in 1 second.
fn add_expiring_records(client: &mut Client, account: &str) {
    let script = "redis.call('QUOTA.OPEN', KEYS[1], 'REMEMBER', 1)
        for id = 1, 3000 do
            redis.call('QUOTA.CHARGE', KEYS[1], 0, id)
            redis.call('QUOTA.RESERVE', KEYS[1], 0, -id, 1)
        end
        return redis.call('MEMORY', 'USAGE', KEYS[1]) > 10000";
    assert_eq!(
        client.send(parse_command("EVAL").arg(script).arg(1).arg(account)),
        "1"
    );
}

#[track_caller]
fn wait_until_freed(client: &mut Client, account: &str) {
    client.assert_replies(&format!("MEMORY USAGE {account} ~> 1..4000"));
    assert_eq!(
        ["id_count", "hold_count"].map(|field| get_show_field(client, account, field)),
        [0, 0]
    );
}

#[test]
fn expired_ids_and_holds_are_freed_on_primary_and_replica() {
    let server = Server::start();
    let replica = server.add_replica(Config::new(""));
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a -> 0 0\nQUOTA.GRANT a plan 100 -> 0 100");
    add_expiring_records(&mut client, "a");
    client.assert_replies("WATCH a -> OK");
    wait_until_freed(&mut client, "a");
    client.assert_replies("MULTI -> OK\nQUOTA.REMAINGET a -> QUEUED\nEXEC -> 100");
    wait_until_freed(&mut replica.client(), "a");
    assert_eq!(client.get_info_integer("quota_holds_timed_out"), 3000);
    replica.wait_for_digest_of(&server);
}

#[test]
fn maintenance_follows_renamed_copied_and_moved_accounts() {
    let server = Server::start();
    let mut client = server.client();
    add_expiring_records(&mut client, "big");
    let dump: Vec<u8> = client.query("DUMP big");
    assert_eq!(
        client.send(parse_command("RESTORE big-restored 0").arg(dump)),
        "OK"
    );
    run_transaction(
        &mut client,
        "COPY big big-moved DB 1
         RENAME big big-renamed
         QUOTA.OPEN a IDLE 1
         COPY a copied
         COPY a moved
         MOVE moved 1
         RENAME a renamed
         SWAPDB 0 2",
    );
    client.assert_replies("SELECT 1 -> OK\nEXISTS moved ~> 0");
    wait_until_freed(&mut client, "big-moved");
    client.assert_replies("SELECT 2 -> OK\nEXISTS copied renamed ~> 0");
    wait_until_freed(&mut client, "big-renamed");
    wait_until_freed(&mut client, "big-restored");
}

test_cases! {
    maintenance_resumes_after_restart:
    rdb("appendonly no"),
    aof("appendonly yes\nappendfsync always"),
}

fn maintenance_resumes_after_restart(config_lines: &str) {
    let mut server = Config::new(config_lines).start();
    let mut client = server.client();
    add_expiring_records(&mut client, "big");
    client.assert_replies("QUOTA.OPEN a IDLE 1 -> 0 0\nSAVE -> OK");
    server.restart();
    let mut client = server.client();
    client.assert_replies("EXISTS a ~> 0");
    wait_until_freed(&mut client, "big");
}

#[test]
fn replica_runs_no_maintenance_until_promoted() {
    let mut primary = Server::start();
    let replica = primary.add_replica(Config::new("replica-read-only no"));
    add_expiring_records(&mut primary.client(), "big");
    // The pause prevents the primary from replicating its own maintenance first.
    run_transaction(
        &mut primary.client(),
        "QUOTA.OPEN a IDLE 1\nCLIENT PAUSE 600000 WRITE",
    );
    replica.wait_for_offset_of(&primary);
    primary.kill();
    let mut client = replica.client();
    let before = client.snapshot_keyspace();
    wait_for_maintenance(&mut Server::start().client());
    assert_eq!((before.len(), client.snapshot_keyspace()), (2, before));
    client.assert_replies("REPLICAOF NO ONE -> OK\nEXISTS a ~> 0");
    wait_until_freed(&mut client, "big");
}

#[test]
fn maintenance_is_suspended_while_writes_are_paused() {
    let server = Config::new("repl-ping-replica-period 3600").start();
    let _replica = server.add_replica(Config::new(""));
    let mut client = server.client();
    add_expiring_records(&mut client, "big");
    run_transaction(
        &mut client,
        "QUOTA.OPEN a IDLE 1\nCLIENT PAUSE 600000 WRITE",
    );
    let capture_state = |client: &mut Client| {
        (
            client.snapshot_keyspace(),
            client.get_info_integer("master_repl_offset"),
        )
    };
    let before = capture_state(&mut client);
    wait_for_maintenance(&mut Server::start().client());
    assert_eq!(capture_state(&mut client), before);
    client.assert_replies("CLIENT UNPAUSE -> OK\nEXISTS a ~> 0");
    wait_until_freed(&mut client, "big");
}

#[test]
fn maintenance_frees_memory_at_maxmemory() {
    let server = Server::start();
    let mut client = server.client();
    add_expiring_records(&mut client, "big");
    client
        .assert_replies("QUOTA.OPEN a IDLE 1 -> 0 0\nCONFIG SET maxmemory 1 -> OK\nEXISTS a ~> 0");
    wait_until_freed(&mut client, "big");
}

#[test]
fn maintenance_and_pending_cover_every_cluster_slot() {
    let cluster = Cluster::start(&Config::new(""), 1);
    let mut client = cluster.nodes[0].client();
    add_expiring_records(&mut client, "big");
    for i in 0..20 {
        client.assert_replies(&format!(
            "QUOTA.OPEN idle{i} IDLE 1 -> 0 0
             QUOTA.OPEN {{{i}}}:old JOURNAL -> 0 0
             QUOTA.SETTLE {{{i}}}:old 1 id -> 0 -1
             RENAME {{{i}}}:old {{{i}}}:new -> OK"
        ));
    }
    // A transaction can access only one slot. Accounts in other slots must stay queued.
    client.pipeline(["MULTI", "EXISTS big", "QUOTA.PENDING 100", "EXEC"].map(parse_command));
    let pending: Vec<String> = client.query("QUOTA.PENDING 100");
    assert_eq!(
        pending.iter().filter(|name| name.ends_with(":new")).count(),
        20,
        "{pending:?}"
    );
    client.assert_replies("DBSIZE ~> 21");
    wait_until_freed(&mut client, "big");
}

#[test]
fn thousands_of_idle_accounts_are_deleted() {
    let server = Server::start();
    let mut client = server.client();
    client.pipeline((0..5000).map(|i| parse_command(&format!("QUOTA.OPEN a{i} IDLE 1"))));
    client.assert_replies("DBSIZE ~> 0");
}
