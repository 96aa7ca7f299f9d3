//! Background writes wait for a trusted clock and enough replicas, and lost entries are reported.

use test_support::{Client, Cluster, Config, Server, wait_until};

use crate::account_queues::{set_clocks, start_server_with_fake_clock};

const YEAR_SECONDS: i64 = 365 * 86_400;

fn wait_for_log(server: &Server, text: &str) {
    wait_until(text, || server.log().contains(text));
}

/// Waits for several cron ticks.
fn wait_for_background_work(client: &mut Client) {
    let now = client.get_time_ms();
    client.wait_until_time(now + 500);
}

fn open_account_with_entries(client: &mut Client, name: &str) {
    client.assert_replies(&format!(
        "QUOTA.OPEN {name} JOURNAL -> 0 0\nQUOTA.GRANT {name} plan 9 -> 0 9\nQUOTA.CHARGE {name} 1 id -> 0 8"
    ));
}

#[test]
fn undone_clock_jump_changes_nothing() {
    let server = start_server_with_fake_clock();
    let mut client = server.client();
    let now = client.get_time_ms() / 1000;
    client.assert_replies(&format!(
        "QUOTA.OPEN idle IDLE 600 -> 0 0
         QUOTA.OPEN a -> 0 0
         QUOTA.GRANT a plan 100 FROM {now} EVERY 1 DAY -> 0 100
         QUOTA.SETTLE a 5000 id -> 0 -4900"
    ));
    let digest = client.call("DEBUG DIGEST");
    set_clocks(&server, YEAR_SECONDS, 0);
    wait_for_log(&server, "The clock jumped forward by 31536000 seconds");
    wait_for_background_work(&mut client);
    set_clocks(&server, 0, 0);
    wait_for_log(&server, "The clock jump was undone");
    assert_eq!(client.call("DEBUG DIGEST"), digest);
    client.assert_replies("QUOTA.REMAINGET a -> -4900\nQUOTA.OPEN b IDLE 1 -> 0 0\nEXISTS b ~> 0");
}

#[test]
fn background_writes_resume_five_minutes_after_a_clock_jump() {
    let server = start_server_with_fake_clock();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a IDLE 600 -> 0 0");
    wait_for_background_work(&mut client);
    set_clocks(&server, 3600, 0);
    wait_for_log(&server, "The clock jumped forward");
    set_clocks(&server, 3600 + 180, 180);
    wait_for_background_work(&mut client);
    client.assert_replies("EXISTS a -> 1");
    set_clocks(&server, 3600 + 300, 300);
    client.assert_replies("EXISTS a ~> 0");
    wait_for_log(&server, "The clock jump has held");
}

#[test]
fn background_writes_wait_for_min_replicas() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(
        "MULTI -> OK
         QUOTA.OPEN idle IDLE 1 -> QUEUED
         QUOTA.OPEN busy REMEMBER 1 -> QUEUED
         QUOTA.CHARGE busy 0 id -> QUEUED
         CONFIG SET min-replicas-to-write 1 -> QUEUED
         EXEC -> ...OK",
    );
    let (digest, now) = (client.call("DEBUG DIGEST"), client.get_time_ms());
    client.wait_until_time(now + 3000);
    assert_eq!(client.call("DEBUG DIGEST"), digest);
    let _replica = server.add_replica(Config::new(""));
    client.assert_replies("EXISTS idle ~> 0");
}

#[test]
fn entries_deleted_with_their_key_are_counted_on_the_primary() {
    let server = Server::start();
    let replica = server.add_replica(Config::new(""));
    let mut client = server.client();
    let mut expected_count = 0;
    for script in [
        "DEL %s -> 1",
        "UNLINK %s -> 1",
        "SET %s 1 -> OK\nDEL %s -> 1",
        "PEXPIRE %s 1 -> 1",
        "SET b 1 -> OK\nRENAME b %s -> OK\nDEL %s -> 1",
        "EXPIRE %s 600 -> 1\nCONFIG SET maxmemory-policy volatile-lru maxmemory 1 -> OK",
    ] {
        open_account_with_entries(&mut client, "%s");
        expected_count += client.get_info_integer("quota_entries_waiting");
        client.assert_replies(script);
        wait_until(script, || {
            client.get_info_integer("quota_entries_lost") == expected_count
        });
    }
    wait_for_log(&server, "most recently with '%s'");
    assert!(server.log().matches("deleted with their keys").count() < 6);
    assert_eq!(replica.client().get_info_integer("quota_entries_lost"), 0);
}

#[test]
fn moved_entries_are_not_counted_as_lost() {
    let [source, target] = [Server::start(), Server::start()];
    let mut client = source.client();
    for name in ["a", "b", "c"] {
        open_account_with_entries(&mut client, name);
    }
    client.assert_replies(&format!(
        "MIGRATE 127.0.0.1 {0} a 0 60000 -> OK
         RENAME b renamed -> OK
         MOVE c 1 -> 1
         REPLICAOF 127.0.0.1 {0} -> OK
         EXISTS a ~> 1",
        target.port
    ));
    wait_for_background_work(&mut client);
    assert_eq!(client.get_info_integer("quota_entries_lost"), 0);
}

#[test]
fn needs_atomic_migration_migrated_entries_are_not_counted_as_lost() {
    let Cluster { nodes } = Cluster::with_replicas(&Config::new(""), 2);
    let mut client = nodes[0].client();
    // This key is in slot 3300.
    open_account_with_entries(&mut client, "b");
    crate::cluster::migrate_atomically(&nodes[0], &nodes[1], 3300..=3300);
    wait_until("the account is freed", || {
        client.get_info_integer("quota_accounts") == 0
    });
    wait_for_background_work(&mut client);
    assert_eq!(client.get_info_integer("quota_entries_lost"), 0);

    let mut target = nodes[1].client();
    let entry_count = target.get_info_integer("quota_entries_waiting");
    target.assert_replies("DEL b -> 1");
    wait_until("the loss is counted", || {
        target.get_info_integer("quota_entries_lost") == entry_count
    });
}
