//! `kill -9` under `appendfsync always`.

use std::fs::{self, File};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use fastrand::Rng;
use test_support::{Server, run_command, wait_until};

use crate::replica_consistency::create_strict_config;
use crate::workload::{ClientOptions, Endpoint, Workload};

const CRASH_COUNT: usize = 8;
const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";

fn start_server_and_workload() -> (Server, Workload) {
    let server = create_strict_config("appendfsync always\naof-load-truncated no").start();
    let wait = may_reply_before_fsync(&server).then_some("WAITAOF 1 0 500");
    let workload = Workload::start(
        Endpoint::Direct(server.port),
        ClientOptions {
            wait,
            ..ClientOptions::default()
        },
    );
    (server, workload)
}

/// With I/O threads, Redis 8 can reply before it has written the AOF.
fn may_reply_before_fsync(server: &Server) -> bool {
    let mut client = server.client();
    client.get_info_field("redis_version").starts_with("8.")
        && client.call("CONFIG GET io-threads") != "io-threads 1"
}

/// Delays AOF flushes and then kills `server`, to expose any reply that precedes its write.
fn crash_server(server: &mut Server, workload: &Workload) {
    server
        .client()
        .assert_replies("DEBUG AOF-FLUSH-SLEEP 5000 -> OK");
    workload.wait_for_calls(30);
    server.kill();
}

#[track_caller]
fn stop_and_assert_exact(server: &Server, workload: Workload) {
    if may_reply_before_fsync(server) {
        workload.stop().assert_exact_except_unacknowledged_entries();
    } else {
        workload.stop().assert_exact();
    }
}

/// Returns the current incremental AOF file. Each rewrite starts a new one.
pub fn get_aof_path(server: &Server) -> PathBuf {
    let directory = server.directory().join("appendonlydir");
    let manifest = fs::read_to_string(directory.join("appendonly.aof.manifest")).unwrap();
    directory.join(
        manifest
            .split_whitespace()
            .rfind(|argument| argument.ends_with(".incr.aof"))
            .unwrap(),
    )
}

/// Runs `redis-check-aof --fix`, as any kill can leave a partial write, and restarts `server`.
/// Returns whether the repair truncated the file.
fn repair_and_restart(server: &mut Server) -> bool {
    let (path, confirmation_path) = (get_aof_path(server), server.directory().join("yes"));
    let len = || path.metadata().unwrap().len();
    let before = len();
    fs::write(&confirmation_path, "y\n").unwrap();
    // `redis-check-aof` is the server's binary under another name.
    let mut check = Command::new(&server.config.binary);
    run_command(
        check
            .arg0("redis-check-aof")
            .arg("--fix")
            .arg(&path)
            .stdin(File::open(confirmation_path).unwrap()),
    );
    let was_truncated = len() < before;
    server.restart();
    was_truncated
}

/// Kills `server` `CRASH_COUNT` times, and applies `corrupt` to the AOF before each restart. Also
/// returns how many repairs truncated the file.
fn crash_and_corrupt_aof(corrupt: impl Fn(&mut Vec<u8>, &mut Rng)) -> (Server, Workload, usize) {
    let (mut server, workload) = start_server_and_workload();
    let (mut rng, mut truncation_count) = (Rng::with_seed(9), 0);
    for _ in 0..CRASH_COUNT {
        workload.sync_process.wait_for_new_entries();
        workload.wait_for_calls(rng.usize(200..400));
        crash_server(&mut server, &workload);
        let path = get_aof_path(&server);
        let mut aof = fs::read(&path).unwrap();
        corrupt(&mut aof, &mut rng);
        fs::write(path, aof).unwrap();
        truncation_count += usize::from(repair_and_restart(&mut server));
    }
    (server, workload, truncation_count)
}

fn find_last(needle: &[u8], bytes: &[u8]) -> usize {
    bytes
        .windows(needle.len())
        .rposition(|window| window == needle)
        .unwrap()
}

#[test]
fn acknowledged_calls_are_neither_lost_nor_duplicated() {
    let (server, workload, _) = crash_and_corrupt_aof(|_, _| {});
    stop_and_assert_exact(&server, workload);
}

#[test]
fn partially_written_transaction_is_not_applied() {
    let (server, workload, truncation_count) = crash_and_corrupt_aof(|aof, rng| {
        // Appends a prefix of the last transaction. Any part of it that was applied would count
        // twice.
        let exec = find_last(EXEC, aof);
        let multi = find_last(MULTI, &aof[..exec]);
        aof.extend_from_within(multi..rng.usize(multi + 1..exec + EXEC.len() - 2));
    });
    assert_eq!(truncation_count, CRASH_COUNT);
    stop_and_assert_exact(&server, workload);
}

#[test]
fn aof_truncation_loses_calls_atomically() {
    let (_server, workload, truncation_count) =
        crash_and_corrupt_aof(|aof, rng| aof.truncate(aof.len() - rng.usize(1..3000)));
    assert!(truncation_count > 0);
    let final_state = workload.stop();
    final_state.check_against_evidence().unwrap();
    final_state
        .check_against_acknowledgements()
        .expect_err("the truncations lost no acknowledged call");
}

#[test]
fn crash_during_or_after_aof_rewrite_loses_nothing() {
    let (mut server, workload) = start_server_and_workload();
    for (should_finish, preamble) in [(false, "yes"), (true, "no"), (false, "no"), (true, "yes")] {
        workload.wait_for_calls(400);
        let mut client = server.client();
        let delay = if should_finish { 0 } else { 500_000 };
        client.assert_replies(&format!(
            "CONFIG SET rdb-key-save-delay {delay} aof-use-rdb-preamble {preamble} -> OK
             BGREWRITEAOF -> Background..."
        ));
        workload.wait_for_calls(100);
        wait_until("the AOF rewrite is in the expected state", || {
            (client.get_info_integer("aof_rewrite_in_progress") == 0) == should_finish
        });
        server.kill();
        if !should_finish {
            let log = server.log();
            let child = log
                .rsplit("rewriting started by pid ")
                .next()
                .unwrap()
                .lines()
                .next()
                .unwrap();
            run_command(Command::new("sh").args(["-c", &format!("kill -9 {child} || true")]));
            wait_until("the port is closed", || {
                TcpStream::connect(("127.0.0.1", server.port)).is_err()
            });
        }
        repair_and_restart(&mut server);
    }
    stop_and_assert_exact(&server, workload);
}
