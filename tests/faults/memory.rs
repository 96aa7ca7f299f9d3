//! Behavior at `maxmemory`, and memory leak tests.

use test_support::{Client, Config, parse_command, wait_until};

use crate::replica_consistency::{assert_replica_and_aof_match, create_strict_config};
use crate::workload::{ClientOptions, Endpoint, Workload};

#[test]
fn reaching_maxmemory_rejects_calls_atomically() {
    let server = create_strict_config("maxmemory-policy noeviction").start();
    let replica = server.add_replica(create_strict_config(""));
    let workload = Workload::start(Endpoint::Direct(server.port), ClientOptions::default());
    let mut client = server.client();
    for _ in 0..3 {
        workload.wait_for_calls(500);
        let limit = client.get_info_integer("used_memory") + 50_000;
        client.assert_replies(&format!("CONFIG SET maxmemory {limit} -> OK"));
        workload.wait_for_retry();
        client.assert_replies("CONFIG SET maxmemory 0 -> OK");
    }
    // The sync can still drain the journals above `maxmemory`.
    client.assert_replies("CONFIG SET maxmemory 1 -> OK");
    wait_until("the journals are empty", || {
        client.get_info_integer("quota_entries_waiting") == 0
    });
    client.assert_replies("CONFIG SET maxmemory 0 -> OK");
    assert!(client.get_info_field("errorstat_OOM").starts_with("count="));
    workload.stop().assert_exact();
    assert_replica_and_aof_match(&server, &replica);
}

#[test]
fn long_memory_stays_flat_over_millions_of_charges() {
    const WORKLOAD_SCRIPT: &str = "
        for i = 1, 5000 do
          local id = ARGV[1] .. ':' .. i
          for k = 1, 8 do assert(redis.call('QUOTA.CHARGE', 'hot', 1, id .. ':' .. k)[1] == 0) end
          assert(redis.call('QUOTA.CHARGE', 'hot', 1, 'billed', 1, id)[1] == 0)
          if i % 2 == 0 then redis.call('QUOTA.REFUND', 'hot', 1, 'billed', 1, id) end
          redis.call('QUOTA.RESERVE', 'hot', 1, 'h' .. id, 1)
          if i % 2 == 0 then redis.call('QUOTA.SETTLE', 'hot', 1, 'h' .. id) end
          redis.call('QUOTA.OPEN', 'ephemeral' .. id, 'REMEMBER', 1, 'IDLE', 1)
          redis.call('QUOTA.CHARGE', 'ephemeral' .. id, 0, id)
          redis.call('QUOTA.SPEND', 'counter', 1, 'ONCE', 'r' .. id, 1)
          redis.call('UNREAD.POST', 'inbox', id, i)
          redis.call('UNREAD.DROP', 'inbox', id)
          redis.call('QUOTA.SHOW', 'hot', 'LIMIT', 1)
          assert(redis.pcall('QUOTA.CHARGE', 'hot', 2, id).err)
        end
        local entries = redis.call('QUOTA.ENTRIES', 'billed', 10000)
        return redis.call('QUOTA.ACK', 'billed', entries[#entries][1])";
    let server = Config::new("hz 100").start();
    let mut client = server.client();
    client.assert_replies(
        "SET counter 1000000000 -> OK
         QUOTA.OPEN hot REMEMBER 1 -> 0 0
         QUOTA.OPEN billed REMEMBER 1 JOURNAL -> 0 0
         QUOTA.GRANT hot plan 1000000000 -> 0 1000000000
         QUOTA.GRANT billed plan 1000000000 -> 0 1000000000",
    );
    let run_iteration = |client: &mut Client, iteration: usize| {
        for script in 0..10 {
            let id = format!("{iteration}:{script}");
            // The first script also acknowledges the grant's entry.
            let entries = if id == "0:0" { "7501" } else { "7500" };
            assert_eq!(
                client.send(parse_command("EVAL").arg(WORKLOAD_SCRIPT).arg(0).arg(id)),
                entries
            );
        }
        client.assert_replies("DBSIZE ~> 3\nMEMORY USAGE hot ~> 1..10000");
    };
    run_iteration(&mut client, 0);
    // Two million charges follow, among 3.6 million calls. A leak of 8 bytes per charge, or 32 per
    // deleted idle account, would exceed the `used_memory` limit.
    let limits = [("used_memory", 4 << 20), ("used_memory_rss", 32 << 20)]
        .map(|(field, tolerance)| (field, client.get_info_integer(field) + tolerance));
    (1..=4).for_each(|number| run_iteration(&mut client, number));
    // The server frees values and shrinks its tables in the background.
    for (field, limit) in limits {
        wait_until(&format!("{field} is below {limit}"), || {
            client.get_info_integer(field) < limit
        });
    }
}

/// A string's reference count has 23 bits, and the server aborts if it overflows.
#[test]
fn long_one_script_can_replicate_millions_of_calls() {
    const CALL_COUNT: u32 = 1 << 23;
    let script = format!("for _ = 1, {CALL_COUNT} do redis.call('UNREAD.INCR', 'u') end");
    let server =
        Config::new("appendonly yes\nappendfsync no\nauto-aof-rewrite-percentage 0").start();
    let mut client = server.client();
    assert_eq!(client.send(parse_command("EVAL").arg(script).arg(0)), "nil");
    client.assert_replies(&format!("GET u -> {CALL_COUNT}"));
}
