//! Starts and controls real servers for the tests and benchmarks.

mod client;
mod cluster;
mod idle_database;
mod program;
mod proxy;
mod sentinel;
mod server;
mod sql;
mod sync_fixture;
mod test_cases;

use std::process::Command;
use std::time::{Duration, Instant};

pub use client::{Client, format_reply, matches_pattern, parse_command, unquote_argument};
pub use cluster::Cluster;
pub use program::{Program, workspace_root};
pub use proxy::{FaultProxy, ProxyAction};
pub use sentinel::Sentinel;
pub use server::{Config, Server, find_free_port, module_path};
pub use sql::{Database, Engine, PgBouncer};
pub use sync_fixture::{
    APPLY_CONFIG, OTHER_TABLE_CONFIG, SqlSession, SyncFixture, TOTAL_USED_QUERY, account_key,
    assert_accepted, assert_contains, charge_accounts, format_redis_url, http_get, open_accounts,
    read_manual_line, read_sample_config, select_by_engine,
};

/// The maximum duration of any single wait.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls `condition` until it is true. Panics with `description` after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < TEST_TIMEOUT,
            "timed out after {TEST_TIMEOUT:?} waiting until {description}"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Runs `program`, asserts that it succeeds, and returns its stdout.
#[track_caller]
pub fn run_command(program: &mut Command) -> String {
    let output = program
        .output()
        .unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success(),
        "{program:?} failed:\n{stdout}\n{stderr}"
    );
    stdout.into_owned()
}
