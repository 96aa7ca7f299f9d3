//! Every command under pipelined load, while the server reads and parses on I/O threads.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use test_support::{Client, Cluster, Config, Server, parse_command, wait_until};

use crate::replica_consistency::{assert_replica_and_aof_match, create_strict_config};

const CONNECTION_COUNT: usize = 20;
const ITERATION_COUNT: usize = 70;
/// As many as fit in one server read. Redis 7 busy-waits between reads, which is slow on few cores.
const ITERATIONS_PER_WRITE: usize = 7;
const OPENING_BALANCE: usize = 1_000_000;

/// `@@` is the connection index and `######` the iteration. Fixed widths allow substitution in the
/// packed bytes, so that the server is the bottleneck.
const ITERATION_SCRIPT: &str = "
    QUOTA.REMAINSET {@@}a 1000000 NX
    QUOTA.REMAINSET {@@}b 1000000 NX
    QUOTA.REMAININCR {@@}a 2
    QUOTA.REMAINDECR {@@}a 1
    QUOTA.REMAINDECR {@@}b 1 ONCE {@@}d###### 600
    QUOTA.SPEND {@@}a 1
    QUOTA.SPEND {@@}a 1 AND {@@}b 2 ONCE {@@}s###### 600
    QUOTA.REMAINGET {@@}a
    QUOTA.DAILYINCR {@@}day 1 LIMIT 1000000
    QUOTA.DAILYGET {@@}day
    UNREAD.INCR {@@}unread 3
    UNREAD.DECR {@@}unread
    UNREAD.GET {@@}unread
    UNREAD.POST {@@}inbox kept 1###### c###### 1
    UNREAD.READ {@@}inbox c###### 1
    UNREAD.REMOVE {@@}inbox c###### 2
    UNREAD.LIST {@@}inbox
    UNREAD.DROP {@@}inbox c######
    UNREAD.GET {@@}inbox
    QUOTA.OPEN {@@}team JOURNAL
    QUOTA.OPEN {@@}user
    QUOTA.GRANT {@@}team plan 1000000 VERSION 1######
    QUOTA.GRANT {@@}user plan 1000000
    QUOTA.CHARGE {@@}team 3 {@@}user 3 c######
    QUOTA.REFUND {@@}team 1 {@@}user 1 c######
    QUOTA.RESERVE {@@}team 5 {@@}user 5 s###### 600
    QUOTA.SETTLE {@@}team 2 {@@}user 2 s######
    QUOTA.RESERVE {@@}team 5 {@@}user 5 r###### 600
    QUOTA.RELEASE {@@}team {@@}user r######
    QUOTA.REMAINDECR {@@}user 1
    QUOTA.MCHARGE {@@}user 1 m###### {} {@@}user 1 m###### {}
    QUOTA.MSETTLE {@@}user 1 n###### {}
    QUOTA.REMAINGET {@@}user
    QUOTA.SHOW {@@}team LIMIT 2
    QUOTA.LOAD {@@}loaded 5 1
    QUOTA.REMAKE {@@}remade 1 note 60
    QUOTA.MEND {@@}remade 1 note note 0-0
    QUOTA.CLOSE {@@}absent
    QUOTA.BOOKS {@@}team 1 0
    QUOTA.PENDING 2
    QUOTA.DOUBTS 2
    QUOTA.ENTRIES {@@}team 1";

/// Redis 7 reads on I/O threads only with `io-threads-do-reads`.
fn create_threaded_config() -> Config {
    create_strict_config("io-threads 4\nio-threads-do-reads yes")
}

#[test]
fn every_command_runs_on_io_threads() {
    let primary = create_threaded_config().start();
    let replica = primary.add_replica(create_strict_config(""));
    run_every_command(&primary, &replica);
}

#[test]
fn every_command_runs_on_io_threads_in_a_cluster() {
    let Cluster { nodes } = Cluster::with_replicas(&create_threaded_config(), 1);
    run_every_command(&nodes[0], &nodes[1]);
}

fn run_every_command(primary: &Server, replica: &Server) {
    let mut client = primary.client();
    force_io_threads(&mut client, true);
    client.assert_replies("CONFIG RESETSTAT -> OK");

    let mut acknowledged = 0;
    thread::scope(|scope| {
        let workers: Vec<_> = (0..CONNECTION_COUNT)
            .map(|connection_index| scope.spawn(move || send_load(primary, connection_index)))
            .collect();
        wait_until("the load is over and the journals are empty", || {
            let is_finished = workers.iter().all(|worker| worker.is_finished());
            let count = acknowledge_entries(&mut client);
            acknowledged += count;
            is_finished && count == 0
        });
    });

    assert!(
        client.get_info_integer("io_threaded_reads_processed") > 0,
        "no read ran on an I/O thread"
    );
    assert_eq!(
        client.get_info_integer("total_error_replies"),
        0,
        "{}",
        client.call("INFO errorstats")
    );
    force_io_threads(&mut client, false);
    // A charge, a refund and a settlement per iteration, and one entry for each of two new grants.
    assert_eq!(acknowledged, (3 * ITERATION_COUNT + 2) * CONNECTION_COUNT);
    let expected_balance =
        |spent_per_iteration| OPENING_BALANCE - spent_per_iteration * ITERATION_COUNT;
    for connection_index in 0..CONNECTION_COUNT {
        client.assert_replies(&format!(
            "MGET {{{connection_index:02}}}a {{{connection_index:02}}}b -> {} {}
             MGET {{{connection_index:02}}}day {{{connection_index:02}}}unread -> {ITERATION_COUNT} {}
             UNREAD.GET {{{connection_index:02}}}inbox -> {ITERATION_COUNT}
             QUOTA.REMAINGET {{{connection_index:02}}}team -> {}
             QUOTA.REMAINGET {{{connection_index:02}}}user -> {}",
            expected_balance(1),
            expected_balance(3),
            2 * ITERATION_COUNT,
            expected_balance(4),
            expected_balance(7),
        ));
    }
    // `QUOTA.APPLY` runs only on the replica.
    let stats = client.call("INFO commandstats") + &replica.client().call("INFO commandstats");
    for name in client.query::<Vec<String>>("COMMAND LIST FILTERBY MODULE quota") {
        let line = format!("cmdstat_{name}:").to_lowercase();
        assert!(
            stats.to_lowercase().contains(&line),
            "ITERATION_SCRIPT never calls {name}"
        );
    }
    assert_replica_and_aof_match(primary, replica);
}

/// Valkey activates I/O threads only under a load that a small machine may not reach. Each Valkey
/// version supports one of these settings, and Redis neither.
fn force_io_threads(client: &mut Client, is_forced: bool) {
    let (events, always) = if is_forced { (0, "yes") } else { (2, "no") };
    client.call(&format!("CONFIG SET events-per-io-thread {events}"));
    client.call(&format!("CONFIG SET io-threads-always-active {always}"));
}

fn send_load(server: &Server, connection_index: usize) {
    let packed = ITERATION_SCRIPT
        .trim()
        .lines()
        .flat_map(|line| parse_command(line).get_packed_command());
    let iteration = String::from_utf8(packed.collect())
        .unwrap()
        .replace("@@", &format!("{connection_index:02}"));
    let segments: Vec<_> = iteration.split("######").collect();
    let mut socket = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
    let mut buffer = [0; 1 << 14];
    for first in (0..ITERATION_COUNT).step_by(ITERATIONS_PER_WRITE) {
        let iterations = (first..first + ITERATIONS_PER_WRITE)
            .map(|iteration| segments.join(&format!("{iteration:06}")));
        socket
            .write_all((iterations.collect::<String>() + "ECHO the-end\r\n").as_bytes())
            .unwrap();
        let mut replies = Vec::new();
        while !replies.ends_with(b"the-end\r\n") {
            let len = socket.read(&mut buffer).unwrap();
            assert!(len > 0, "the server closed the connection");
            replies.extend_from_slice(&buffer[..len]);
        }
    }
}

/// Acknowledges pending entries as the sync would, and returns their count.
fn acknowledge_entries(client: &mut Client) -> usize {
    let pending: Vec<String> = client.query("QUOTA.PENDING 100");
    let counts = pending
        .iter()
        .map(|account| client.acknowledge_entries(account));
    counts.sum()
}
