//! Manual and Sentinel failover to a replica that lacks the primary's latest writes.

use test_support::{Sentinel, wait_until};

use crate::invariants::FinalState;
use crate::replica_consistency::{assert_replica_and_aof_match, create_strict_config};
use crate::workload::{ClientOptions, Endpoint, Workload};

/// A replica of Redis 8 with I/O threads takes 100 ms to confirm a write.
const WAIT: &str = "WAIT 1 500";

fn promote_three_times(wait: bool) -> FinalState {
    let mut primary = create_strict_config("").start();
    let mut replica = primary.add_replica(create_strict_config(""));
    let options = ClientOptions {
        wait: wait.then_some(WAIT),
        ..ClientOptions::default()
    };
    let mut workload = Workload::start(Endpoint::Direct(primary.port), options);
    for _ in 0..3 {
        workload.wait_for_calls(200);
        replica.client().assert_replies("REPLICAOF NO ONE -> OK");
        if wait {
            workload.wait_for_retry();
        } else {
            // SQL receives entries that the new primary lacks, or has not yet seen acknowledged.
            workload.wait_for_calls(200);
            workload.sync_process.wait_for_new_entries();
        }
        workload.redirect(Endpoint::Direct(replica.port));
        primary = replica;
        replica = primary.add_replica(create_strict_config(""));
    }
    workload.wait_for_calls(200);
    let final_state = workload.stop();
    assert_replica_and_aof_match(&primary, &replica);
    final_state
}

#[test]
fn failover_with_wait_loses_no_acknowledged_call() {
    promote_three_times(true).assert_exact_except_unacknowledged_entries();
}

#[test]
fn failover_without_wait_loses_calls_atomically() {
    let final_state = promote_three_times(false);
    final_state.check_against_evidence().unwrap();
    final_state
        .check_against_acknowledgements()
        .expect_err("the failovers lost no acknowledged call");
}

#[test]
fn sentinel_replaces_a_killed_primary() {
    let mut first = create_strict_config("").start();
    let second = first.add_replica(create_strict_config(""));
    let sentinel = Sentinel::start(&first);
    let options = ClientOptions {
        wait: Some(WAIT),
        ..ClientOptions::default()
    };
    let workload = Workload::start(Endpoint::Sentinel(sentinel.server.port), options);
    workload.wait_for_calls(400);
    workload.sync_process.wait_for_new_entries();

    first.kill();
    wait_until("the replica is promoted", || {
        sentinel.get_primary_port() == second.port
    });
    let third = second.add_replica(create_strict_config(""));
    workload.wait_for_calls(400);
    workload.sync_process.wait_for_new_entries();
    workload.stop().assert_exact_except_unacknowledged_entries();
    assert_replica_and_aof_match(&second, &third);
}
