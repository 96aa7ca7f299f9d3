//! Retries and idempotency.

use test_support::{Client, Config, FaultProxy, ProxyAction, Server, parse_command, test_cases};

use crate::assert_replies;

#[test]
fn retried_debit_applies_once() {
    assert_replies(
        "QUOTA.REMAINDECR k 30 ONCE {k}:r1 600 -> -1
         SET k 100 -> OK
         QUOTA.REMAINDECR k 30 ONCE {k}:r1 600 -> 70
         QUOTA.REMAINDECR k 30 ONCE {k}:r1 600 -> 70
         QUOTA.REMAINDECR k 31 ONCE {k}:r1 600 -> CONFLICT...
         GET k -> 70",
    );
}

#[test]
fn replay_needs_no_counter_and_preserves_receipt_ttl() {
    assert_replies(
        "SET k 100 -> OK
         QUOTA.REMAININCR k 5 once r 600 -> 105
         DEL k -> 1
         QUOTA.REMAININCR k 5 ONCE r 9000 -> 105
         LPUSH k other -> 1
         QUOTA.REMAININCR k 5 ONCE r 1 -> 105
         TTL r -> 590..600",
    );
}

#[test]
fn no_op_call_stores_a_receipt() {
    assert_replies(
        "UNREAD.DECR u 1 ONCE r1 600 -> 0
         UNREAD.INCR u 4 ONCE r2 600 -> 4
         UNREAD.INCR u 4 ONCE r2 600 -> 4
         UNREAD.DECR u 1 ONCE r1 600 -> 0
         GET u -> 4",
    );
}

#[test]
fn different_command_key_or_leg_order_conflicts() {
    assert_replies(
        "MSET a 100 b 100 -> OK
         QUOTA.REMAINDECR a 1 ONCE r 600 -> 99
         QUOTA.REMAINDECR b 1 ONCE r 600 -> CONFLICT...
         QUOTA.REMAININCR a 1 ONCE r 600 -> CONFLICT...
         UNREAD.DECR a 1 ONCE r 600 -> CONFLICT...
         QUOTA.SPEND a 1 ONCE r 600 -> CONFLICT...
         QUOTA.SPEND a 1 AND b 1 ONCE s 600 -> 0 98 99
         QUOTA.SPEND a 1 AND b 1 ONCE s 5 -> 1 98 99
         QUOTA.SPEND a 1 AND b 2 ONCE s 600 -> CONFLICT...
         QUOTA.SPEND a 1 ONCE s 600 -> CONFLICT...
         QUOTA.SPEND b 1 AND a 1 ONCE s 600 -> CONFLICT...
         MGET a b -> 98 99",
    );
}

#[test]
fn expired_receipt_no_longer_deduplicates() {
    assert_replies(
        "UNREAD.INCR u 1 ONCE r 1 -> 1
         EXISTS r ~> 0
         UNREAD.INCR u 1 ONCE r 1 -> 2",
    );
}

/// Sends a call whose reply never arrives.
fn send_and_drop_reply(server: &Server, name: &'static str, arguments: &str) {
    let proxy = FaultProxy::with_trigger(server.port, name, || ProxyAction::DropReply);
    let call = parse_command(&format!("{name} {arguments}"));
    assert!(
        call.exec(&mut Client::connect(proxy.port).unwrap().0)
            .is_err()
    );
    assert!(proxy.has_triggered());
}

test_cases! {
    retry_after_lost_reply_is_deduplicated_only_with_a_receipt:
    without_receipt("k 30", 40),
    with_receipt("k 30 ONCE r 600", 70),
}

fn retry_after_lost_reply_is_deduplicated_only_with_a_receipt(debit: &str, expected_balance: i64) {
    let server = Server::start();
    server.client().assert_replies("SET k 100 -> OK");
    send_and_drop_reply(&server, "QUOTA.REMAINDECR", debit);
    server.client().assert_replies(&format!(
        "GET k -> 70\nQUOTA.REMAINDECR {debit} -> {expected_balance}\nGET k -> {expected_balance}"
    ));
}

#[test]
fn charge_retried_after_lost_reply_applies_once() {
    let server = Server::start();
    server
        .client()
        .assert_replies("QUOTA.OPEN a -> 0 0\nQUOTA.GRANT a plan 100 -> 0 100");
    send_and_drop_reply(&server, "QUOTA.CHARGE", "a 30 id");
    server
        .client()
        .assert_replies("QUOTA.REMAINGET a -> 70\nQUOTA.CHARGE a 30 id -> 1 70");
}

/// Calls that are each safe to retry when run in this order.
const IDEMPOTENT_CALLS: [&str; 13] = [
    "QUOTA.REMAINSET k 100 NX",
    "QUOTA.REMAINDECR k 30 ONCE r1 600",
    "QUOTA.SPEND k 30 ONCE r2 600",
    "QUOTA.OPEN a",
    "QUOTA.GRANT a plan 100",
    "QUOTA.CHARGE a 30 paid",
    "QUOTA.REFUND a 30 paid",
    "QUOTA.RESERVE a 30 held 600",
    "QUOTA.RELEASE a held",
    "QUOTA.SETTLE a 30 late",
    "UNREAD.POST in room 1",
    "UNREAD.READ in room 1",
    "UNREAD.DROP in room",
];

#[test]
fn wait_after_retry_confirms_only_a_replica_that_has_the_call() {
    let primary = Server::start();
    let replica = primary.add_replica(Config::new(""));
    replica
        .client()
        .assert_replies("CLIENT PAUSE 60000 WRITE -> OK");
    let send_twice = |line: &str| {
        primary.client().call(line);
        let mut client = primary.client();
        client.call(line);
        assert_eq!(client.call("WAIT 1 10"), "0", "{line}");
        client
    };
    let clients = IDEMPOTENT_CALLS.map(send_twice);
    replica.client().assert_replies("CLIENT UNPAUSE -> OK");
    for mut client in clients {
        client.assert_replies("WAIT 1 60000 -> 1");
    }
    replica.wait_for_digest_of(&primary);
}

#[test]
fn waitaof_after_retry_confirms_only_a_persisted_call() {
    let server = Config::new("appendonly yes\nappendfsync no").start();
    // Redis 7.0 has no WAITAOF.
    if server
        .client()
        .get_info_field("redis_version")
        .starts_with("7.0.")
    {
        return server
            .client()
            .assert_replies("WAITAOF 1 0 10 -> ERR unknown...");
    }
    for line in IDEMPOTENT_CALLS {
        server.client().call(line);
        let mut client = server.client();
        client.call(line);
        assert_eq!(client.call("WAITAOF 1 0 10"), "0 0", "{line}");
    }
    server.client().assert_replies(
        "CONFIG SET appendfsync always -> OK
         QUOTA.SETTLE a 30 late -> 1 70
         WAITAOF 1 0 60000 -> 1 0",
    );
}

#[test]
fn reads_rejections_and_errors_replicate_nothing() {
    let server = crate::replication::start_server_with_aof();
    server.client().assert_replies(
        "QUOTA.REMAINGET k -> nil
         QUOTA.REMAINDECR k 1 ONCE r 60 -> -1
         QUOTA.CHARGE a 1 id -> -1 1 0
         QUOTA.GRANT a plan 1 -> ERR...
         QUOTA.REMAINDECR k much -> ERR...",
    );
    assert_eq!(crate::replication::read_aof_commands(&server), [""; 0]);
}

#[test]
fn no_ops_that_confirm_no_write_replicate_nothing() {
    let server = crate::replication::start_server_with_aof();
    let mut client = server.client();
    client.pipeline((0..10_000).map(|_| test_support::parse_command("UNREAD.DECR missing")));
    client.assert_replies(
        "UNREAD.INCR missing 0 -> 0
         QUOTA.DAILYINCR missing 0 -> 0
         QUOTA.MCHARGE a 1 id {} b 1 id {} -> -1 0 -1 0
         QUOTA.ACK a cursor -> 0",
    );
    assert_eq!(client.get_info_integer("rdb_changes_since_last_save"), 0);
    assert_eq!(crate::replication::read_aof_commands(&server), [""; 0]);
}
