//! The settings and limits in `docs/guarantees.md` that can be tested without a workload.

use test_support::{Config, parse_command};

use crate::replica_consistency::{assert_replica_and_aof_match, create_strict_config};

#[test]
fn aof_loads_if_default_user_is_disabled_but_keeps_its_privileges() {
    let users = "user default off ~* +@all\nuser app on nopass ~* +@all";
    let mut server = Config::new(&format!("appendonly yes\nappendfsync always\n{users}")).start();
    server.client().assert_replies(
        "AUTH app x -> OK
         SET k 100 -> OK
         QUOTA.REMAINDECR k 30 ONCE r 600 -> 70",
    );
    server.restart();
    server
        .client()
        .assert_replies("AUTH app x -> OK\nPING ~> PONG\nGET k -> 70\nEXISTS r -> 1");
}

#[test]
fn retry_rejected_with_oom_may_have_been_applied() {
    Config::new("").start().client().assert_replies(
        "SET k 100 -> OK
         QUOTA.OPEN a -> 0 0
         QUOTA.GRANT a plan 100 -> 0 100
         QUOTA.REMAINDECR k 30 ONCE r 600 -> 70
         QUOTA.CHARGE a 30 r -> 0 70
         CONFIG SET maxmemory 1 -> OK
         QUOTA.REMAINDECR k 30 ONCE r 600 -> OOM...
         QUOTA.CHARGE a 30 r -> OOM...
         CONFIG SET maxmemory 0 -> OK
         QUOTA.REMAINDECR k 30 ONCE r 600 -> 70
         QUOTA.CHARGE a 30 r -> 1 70",
    );
}

#[test]
fn volatile_eviction_removes_receipts_but_not_accounts_or_inboxes() {
    Config::new("maxmemory-policy volatile-lru")
        .start()
        .client()
        .assert_replies(
            "SET k 100 -> OK
         QUOTA.REMAININCR k 30 ONCE r 600 -> 130
         QUOTA.OPEN a IDLE 600 -> 0 0
         QUOTA.GRANT a plan 100 -> 0 100
         QUOTA.CHARGE a 30 r -> 0 70
         UNREAD.POST inbox room 1 -> 1 1
         CONFIG SET maxmemory 1 -> OK
         EXISTS r ~> 0
         CONFIG SET maxmemory 0 -> OK
         QUOTA.REMAININCR k 30 ONCE r 600 -> 160
         QUOTA.CHARGE a 30 r -> 1 70
         UNREAD.GET inbox -> 1",
        );
}

#[test]
fn script_disables_replication_of_a_settlement_only_since_redis_8_12() {
    let primary = create_strict_config("").start();
    let replica = primary.add_replica(create_strict_config(""));
    let script = "redis.set_repl(redis.REPL_NONE)
                  redis.call('QUOTA.OPEN', 'a')
                  return redis.call('QUOTA.SETTLE', 'a', 5, 'r')";
    assert_eq!(
        primary
            .client()
            .send(parse_command("EVAL").arg(script).arg(0)),
        "0 -5"
    );
    if primary.client().is_redis_at_least(8, 12) {
        replica.wait_for_offset_of(&primary);
        replica.client().assert_replies("EXISTS a -> 0");
    } else {
        assert_replica_and_aof_match(&primary, &replica);
    }
}
