//! Measures how much users overspend when Redis loses charges, and prints the manual's table.
//! `make bench-sync` runs it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use quota_core::keys;
use redis::{Connection, RedisResult};
use test_support::{Client, Config, Database, Engine, Program, Sentinel, Server, wait_until};

const USER_COUNT: usize = 100;
const UNITS_PER_USER: i64 = 300;
const TOTAL_CREDIT: i64 = USER_COUNT as i64 * UNITS_PER_USER;

/// Each active user requests one unit per tick, even after a rejection.
const TICK: Duration = Duration::from_millis(10);
/// Start times are staggered, so that some user exhausts its credit at any time. If all did so long
/// after the fault, reconciliation latency would not affect the result.
const TICKS_BETWEEN_USERS: usize = 7;
/// Faults are scheduled in ticks, so that their position in the workload is machine-independent.
const FAULT_TICK: usize = 500;

/// The workload's progress.
static CURRENT_TICK: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Failover,
    Crash,
    Restore,
}

#[derive(Clone, Copy, PartialEq)]
enum Mitigation {
    /// The sync is stopped from the fault until the workload ends.
    None,
    Reconciliation,
    /// Reconciliation, and a request is served only after the replica acknowledges it.
    Wait,
}

struct Overspend {
    /// Units served in excess of `TOTAL_CREDIT`.
    served: i64,
    /// Units billed in SQL in excess of `TOTAL_CREDIT`.
    billed: i64,
}

fn main() {
    if !"reconciliation".contains(&env::var("ONLY").unwrap_or_default()) {
        return;
    }
    println!("| Event | Without reconciliation | With reconciliation | With `WAIT` too |");
    println!("|---|---|---|---|");
    let mut min_reduction = 1_f64;
    for (name, fault) in [
        ("`SENTINEL FAILOVER`, all healthy", Fault::Failover),
        ("`kill -9`, replica 1 s behind", Fault::Crash),
        ("Restoring a dump 1.5 s old", Fault::Restore),
    ] {
        let baseline = measure_overspend(fault, Mitigation::None);
        let reconciled = measure_overspend(fault, Mitigation::Reconciliation);
        // WAIT cannot protect against an operator who restores an old dump.
        let served_with_wait = (fault != Fault::Restore)
            .then(|| measure_overspend(fault, Mitigation::Wait).served.max(0));
        println!(
            "| {name} | {} ({}) | {} ({}) | {} |",
            baseline.served,
            baseline.billed,
            reconciled.served,
            reconciled.billed,
            served_with_wait.map_or(String::new(), |served| served.to_string()),
        );
        assert_eq!(
            served_with_wait.unwrap_or(0),
            0,
            "expected no overspend with WAIT"
        );
        if fault != Fault::Failover {
            assert!(
                baseline.billed > 0,
                "expected the fault to lose charges that SQL had billed"
            );
            min_reduction =
                min_reduction.min(1.0 - reconciled.billed as f64 / baseline.billed as f64);
        }
    }
    assert!(
        min_reduction >= 0.85,
        "billed overspend fell by {min_reduction:.2}, expected at least 0.85"
    );
}

fn measure_overspend(fault: Fault, mitigation: Mitigation) -> Overspend {
    let mut primary = Server::start();
    let database = load_users(&primary);
    let replica = (fault != Fault::Restore).then(|| primary.add_replica(Config::new("")));
    let sentinel = Sentinel::start(&primary);
    let start_sync = |extra_args: &[&str]| {
        let redis = format!("redis://{}", Sentinel::NAME);
        let sentinel = format!("--sentinel=redis://127.0.0.1:{}", sentinel.server.port);
        let config = format!(
            "--config={}/examples/go/sync.toml",
            test_support::workspace_root().display()
        );
        let options = [&[&*sentinel, &*config], extra_args].concat();
        Program::start_sync(&redis, &database.url(), &options)
    };
    let mut sync = start_sync(&[]);
    sync.wait_for_log("syncing");

    CURRENT_TICK.store(0, Relaxed);
    let served = thread::scope(|scope| {
        let users = scope.spawn(|| run_workload(&sentinel, mitigation));
        match &replica {
            Some(replica) if fault == Fault::Crash => {
                crash_with_lagging_replica(&mut primary, replica)
            }
            Some(replica) => fail_over(&sentinel, replica),
            None => save_and_crash(&mut primary),
        }
        if mitigation == Mitigation::None {
            sync.kill();
        }
        let _new_replica = match &replica {
            Some(replica) => {
                wait_for_promotion(&sentinel, replica);
                Some(replica.add_replica(Config::new("")))
            }
            None => {
                primary.restart();
                None
            }
        };
        users.join().unwrap()
    });

    sync.kill();
    start_sync(&["--drain"]).expect_exit_code(0);
    let billed = database.query("SELECT sum(used) FROM quota");
    Overspend {
        served: served - TOTAL_CREDIT,
        billed: billed.parse::<i64>().unwrap() - TOTAL_CREDIT,
    }
}

fn account_key(user: usize) -> String {
    keys::remain(user as i64, 1)
}

fn load_users(primary: &Server) -> Database {
    let database = Database::start(Engine::Postgres);
    database.query(&format!(
        "CREATE TABLE quota (user_id BIGINT, type BIGINT, total BIGINT NOT NULL,
                             used BIGINT NOT NULL, PRIMARY KEY (user_id, type));
         INSERT INTO quota SELECT n - 1, 1, {UNITS_PER_USER}, 0 FROM generate_series(1, {USER_COUNT}) AS n"
    ));
    let mut client = primary.client();
    for user in 0..USER_COUNT {
        client.assert_replies(&format!(
            "QUOTA.LOAD {} {UNITS_PER_USER} 0 -> 0 ...",
            account_key(user)
        ));
    }
    database
}

fn fail_over(sentinel: &Sentinel, replica: &Server) {
    wait_for_tick(FAULT_TICK);
    let request = format!("SENTINEL FAILOVER {} ~> OK", Sentinel::NAME);
    sentinel.server.client().assert_replies(&request);
    wait_for_promotion(sentinel, replica);
}

fn crash_with_lagging_replica(primary: &mut Server, replica: &Server) {
    wait_for_tick(FAULT_TICK - 100);
    // The invalid password prevents the replica from reconnecting.
    replica.client().assert_replies(
        "CONFIG SET masterauth wrong -> OK
         CLIENT KILL TYPE master -> 1",
    );
    // Ticks cannot time this, because a workload that uses WAIT is now blocked.
    thread::sleep(100 * TICK);
    primary.kill();
}

fn save_and_crash(primary: &mut Server) {
    wait_for_tick(FAULT_TICK - 150);
    primary.client().assert_replies("SAVE -> OK");
    wait_for_tick(FAULT_TICK);
    primary.kill();
}

fn wait_for_tick(tick: usize) {
    wait_until("the workload reaches the tick", || {
        CURRENT_TICK.load(Relaxed) >= tick
    });
}

fn wait_for_promotion(sentinel: &Sentinel, replica: &Server) {
    wait_until("the replica is promoted", || {
        sentinel.get_primary_port() == replica.port
    });
}

/// Charges until every user is rejected, and returns the number of requests served.
fn run_workload(sentinel: &Sentinel, mitigation: Mitigation) -> i64 {
    let mut served = 0;
    for tick in 0.. {
        CURRENT_TICK.store(tick, Relaxed);
        let users = USER_COUNT.min(1 + tick / TICKS_BETWEEN_USERS);
        let start = Instant::now();
        let mut accepted = None;
        // A request without a reply or a replica acknowledgement is retried with the same id.
        wait_until("every request has a reply", || {
            let client = Client::connect(sentinel.get_primary_port());
            let result =
                client.and_then(|mut client| charge_users(&mut client.0, users, tick, mitigation));
            accepted = result.ok().flatten();
            accepted.is_some()
        });
        if users == USER_COUNT && accepted == Some(0) {
            break;
        }
        served += accepted.unwrap();
        thread::sleep(TICK.saturating_sub(start.elapsed()));
    }
    served
}

/// Charges one unit to each of the first `users`. Returns the number of accepted charges, or
/// `None` if WAIT timed out.
fn charge_users(
    redis: &mut Connection,
    users: usize,
    id: usize,
    mitigation: Mitigation,
) -> RedisResult<Option<i64>> {
    let mut charges = redis::pipe();
    for user in 0..users {
        charges.cmd("QUOTA.CHARGE").arg((account_key(user), 1, id));
    }
    let replies: Vec<Vec<i64>> = charges.query(redis)?;
    if mitigation == Mitigation::Wait && redis::cmd("WAIT").arg((1, 100)).query::<i64>(redis)? == 0
    {
        return Ok(None);
    }
    let accepted = replies.iter().filter(|reply| reply[0] >= 0);
    Ok(Some(accepted.count() as i64))
}
