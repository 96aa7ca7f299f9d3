//! Fault injection: balances stay exact through crashes, failover, resharding and OOM.
//!
//! `make/faults.mk` selects the servers for each test. The prefix `needs_` names a required kind of
//! server, and the prefix `long_` marks a slow test that runs on one server only.

mod account_queues;
mod cluster;
mod crashes;
mod documented_limits;
mod failover;
mod guards;
mod invariants;
mod io_threads;
mod maintenance;
mod memory;
mod replica_consistency;
mod request_generator;
mod runbooks;
mod server_builds;
mod sync_process;
mod workload;

use test_support::{Engine, Server, test_cases};
use workload::{ClientOptions, Endpoint, Workload};

test_cases! {
    lost_replies_and_sync_kills_duplicate_only_writes_without_receipts:
    without_receipts(false),
    with_receipts(true),
}

fn lost_replies_and_sync_kills_duplicate_only_writes_without_receipts(use_receipts: bool) {
    let server = Server::start();
    let endpoint = Endpoint::Direct(server.port);
    let mut workload = Workload::start(
        endpoint,
        ClientOptions {
            use_receipts,
            ..ClientOptions::default()
        },
    );
    for _ in 0..3 {
        workload.wait_for_calls(1000);
        workload.sync_process.wait_for_new_entries();
        workload.redirect(endpoint);
    }
    let final_state = workload.stop();
    if use_receipts {
        final_state.assert_exact();
    } else {
        final_state
            .check_against_acknowledgements()
            .expect_err("the invariant check missed the duplicated calls");
    }
}

test_cases! {
    long_sql_stays_exact_when_database_and_sync_are_killed:
    postgresql(Engine::Postgres),
    mysql(Engine::Mysql),
}

fn long_sql_stays_exact_when_database_and_sync_are_killed(engine: Engine) {
    let server = Server::start();
    let endpoint = Endpoint::Direct(server.port);
    let mut workload = Workload::start(
        endpoint,
        ClientOptions {
            engine,
            ..ClientOptions::default()
        },
    );
    workload.sync_process.wait_for_new_entries();
    workload.sync_process.database.restart();
    workload.sync_process.wait_for_new_entries();
    workload.redirect(endpoint);
    workload.sync_process.wait_for_new_entries();
    workload.stop().assert_exact();
}
