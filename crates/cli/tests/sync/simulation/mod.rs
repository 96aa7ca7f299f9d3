//! Seeded histories that run the program's own write, acknowledge, reconcile and recovery code on
//! real Redis servers and SQLite. Clients, faults and the other sync act between any two of its calls.
//! The clients' log is the oracle: it determines every bill and balance of a run with no fault.
//!
//! `HISTORIES=500 FIRST_SEED=1000 cargo test --test sync simulation` runs more of them, and
//! `TRACE=1` prints their events.

mod backend;
mod clients;
mod history;
mod process;
mod servers;

use self::backend::Safeguard;
use self::history::History;
use self::servers::Servers;

/// Each has a seed that fails without it, from which the search starts.
const SAFEGUARDS: [(Safeguard, u64); 15] = [
    (Safeguard::Rows("DELETE FROM quota_entries"), 0),
    (Safeguard::Rows("DELETE FROM quota_imported_ids"), 0),
    (
        Safeguard::Rows("UPDATE quota_accounts SET idle = 1, active_ms = 0, billed_ms = 0"),
        0,
    ),
    (Safeguard::Rows("UPDATE quota_accounts SET head = NULL"), 0),
    (
        Safeguard::Rows("UPDATE quota_accounts SET billed_ms = 0"),
        0,
    ),
    (Safeguard::Rows("UPDATE quota_accounts SET epoch = NULL"), 0),
    (
        Safeguard::Rows("UPDATE quota_accounts SET settings_ms = 0"),
        4,
    ),
    (Safeguard::Rows("UPDATE quota_lives SET closed = 0"), 0),
    (Safeguard::Rows("UPDATE quota_grants SET base = NULL"), 0),
    (Safeguard::Rows("UPDATE quota_grants SET carried = 0"), 0),
    (Safeguard::FencingToken, 1),
    (Safeguard::UnstoredEntries, 0),
    (Safeguard::CommitIds, 0),
    (Safeguard::FormerKey, 10),
    (Safeguard::RenamedPredecessor, 1),
];
const MAX_SEARCH_LENGTH: u64 = 500;

fn read_variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Returns the number of corrections and recreated accounts.
fn count_repairs(has_faults: bool, default_history_count: u64) -> usize {
    let mut servers = Servers::start();
    let first_seed = read_variable("FIRST_SEED", 0);
    let seeds = first_seed..first_seed + read_variable("HISTORIES", default_history_count);
    let (mut repair_count, mut failures) = (0, Vec::new());
    for seed in seeds {
        match History::new(&mut servers, seed, has_faults, None).run() {
            Ok(count) => repair_count += count,
            Err(reason) => failures.push(format!("seed {seed}: {reason}")),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    repair_count
}

#[test]
fn corrects_nothing_without_fault() {
    assert_eq!(count_repairs(false, 3), 0);
}

#[test]
fn bills_and_balances_survive_faults() {
    assert!(count_repairs(true, 8) > 0);
}

#[test]
fn removing_any_safeguard_fails() {
    let mut servers = Servers::start();
    for (safeguard, first_seed) in SAFEGUARDS {
        let run = |seed| {
            let result = History::new(&mut servers, seed, true, Some(safeguard)).run();
            Some((seed, result.err()?))
        };
        let (seed, reason) = (first_seed..first_seed + MAX_SEARCH_LENGTH)
            .find_map(run)
            .unwrap_or_else(|| panic!("no history fails without {safeguard:?}"));
        println!("without {safeguard:?}, seed {seed}: {reason}");
    }
}
