//! Worst-case calls on the largest accounts, in CPU time of the server's main thread.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use jiff::{Timestamp, ToSpan};
use redis::{Value, from_redis_value_ref};
use test_support::{Config, Server, format_reply, matches_pattern, parse_command, run_command};

use crate::environment::{append_config, get_main_thread_cpu_seconds};
use crate::load::{LoadGenerator, send_setup_commands};
use crate::report::{Bound, Cell, Report, Row, Table};
use crate::template::{KeyDistribution, Template};

const TABLE: Table = Table {
    title: "Worst-case calls",
    description: "Main-thread CPU milliseconds of each named call, on a fresh server. Clock jumps happen \
        in the same transaction as the calls, so maintenance cannot run first. Accounts have a \
        journal, except in the first row.",
};

/// Populates a fresh server, and returns the milliseconds of each measured call.
type Scenario = fn(&Server) -> Vec<f64>;

const SCENARIOS: &[(&str, Scenario)] = &[
    (
        "Growing to a million ids: maximum for 200 CHARGEs",
        measure_id_growth,
    ),
    (
        "100,000 holds, 99% expired: REMAINGET / SHOW / CHARGE",
        measure_expired_holds,
    ),
    (
        "A renewal with 100,000 holds: REMAINGET / SHOW / CHARGE",
        measure_renewal_with_holds,
    ),
    (
        "100 monthly grants at their renewal: REMAINGET / SHOW / CHARGE",
        measure_many_renewals,
    ),
    (
        "Debt on a plan that renews each second, after an idle day: REMAINGET / SHOW / SETTLE",
        |server| measure_catch_up_in_debt(server, 1),
    ),
    (
        "The same with 100 such plans: REMAINGET / SHOW / SETTLE",
        |server| measure_catch_up_in_debt(server, 100),
    ),
    (
        "49 holds on a plan that renews each second, after an idle day: REMAINGET / SHOW / CHARGE",
        |server| measure_catch_up_with_holds(server, 49),
    ),
    (
        "The same with 100,000 holds: REMAINGET / SHOW / CHARGE",
        |server| measure_catch_up_with_holds(server, 100_000),
    ),
    (
        "With 200,000 exhausted grants: GRANT / CHARGE / REFUND / SETTLE into debt / SHOW",
        measure_exhausted_grants,
    ),
    (
        "A split over 10,000 grants: CHARGE / REFUND",
        measure_split_charge,
    ),
    (
        "A batch of 1,000: MCHARGE / MSETTLE / MCHARGE with labels of 1 KB",
        measure_batches,
    ),
    (
        "1,000 accounts at their renewal: MSETTLE, plain / with ROLLOVER / in debt",
        measure_batches_at_renewal,
    ),
    (
        "1,000 on one account with 10 grants: MCHARGE / rejected / MSETTLE, 1 renewal late",
        |server| measure_batches_on_one_account(server, 10, 1),
    ),
    ("The same, 100 renewals late", |server| {
        measure_batches_on_one_account(server, 10, 100)
    }),
    (
        "MSETTLE of 1,000, late by 100 boundaries with usage between them",
        measure_batch_in_busy_history,
    ),
    (
        "1,000 holds on a plan that renews each minute, after an idle day: rejected MCHARGE of 1,000",
        measure_rejected_batch_with_holds,
    ),
    (
        "MSETTLE of 1,000 in debt, with 100 renewing grants",
        measure_batch_in_debt,
    ),
    (
        "Every limit at once: REMAINGET / SHOW / CHARGE / late SETTLE / REFUND / GRANT / late MSETTLE of 1,000",
        measure_all_limits,
    ),
    (
        "10,000 entries: ENTRIES 1000 / ENTRIES 10000",
        measure_entries,
    ),
    (
        "10,000 grants and holds: SHOW / SHOW LIMIT 10000",
        measure_show,
    ),
];

const ONE_KEY: KeyDistribution = KeyDistribution { keys: 1, items: 1 };
const DAY_SECONDS: u64 = 86_400;
const OPEN: &str = "QUOTA.OPEN a JOURNAL";

/// An `LD_PRELOAD` library that offsets the clock by the seconds in the file `clock` in the
/// server's working directory.
static FAKE_CLOCK_LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults/server_shim.c");
    let library = concat!(env!("CARGO_TARGET_TMPDIR"), "/movable_clock.so");
    run_command(Command::new("cc").args(["-shared", "-fPIC", "-o", library, source, "-ldl"]));
    library.into()
});

pub fn measure(report: &mut Report, configs: &[Config]) {
    for (name, scenario) in SCENARIOS {
        let cell = |config| {
            let mut config = append_config(config, "enable-protected-configs yes");
            config
                .env
                .push(("LD_PRELOAD", FAKE_CLOCK_LIBRARY.clone().into()));
            let times = scenario(&config.start());
            let texts: Vec<_> = times.iter().map(|ms| format!("{ms:.2}")).collect();
            Cell::new(times.into_iter().fold(0.0, f64::max), texts.join(" / "))
        };
        let row = Row::new(name, Some(Bound::AtMost(5.0)));
        report.add(&TABLE, row, || configs.iter().map(cell).collect());
    }
}

/// The slowest pipeline is an upper bound for any call in it.
fn measure_id_growth(server: &Server) -> Vec<f64> {
    send_repeatedly(server, 1, "QUOTA.OPEN a\nQUOTA.GRANT a wallet 1000000");
    let mut client = server.client();
    let mut load = LoadGenerator::connect(server, 1, 200);
    let charge = Template::new("QUOTA.CHARGE a 1 $id");
    let mut cpu = get_main_thread_cpu_seconds(&client.query("INFO cpu"));
    let mut max_seconds = 0.0_f64;
    for first in (0..1_000_000).step_by(200) {
        load.run(charge.render(first..first + 200, ONE_KEY));
        let now = get_main_thread_cpu_seconds(&client.query("INFO cpu"));
        max_seconds = max_seconds.max(now - cpu);
        cpu = now;
    }
    client.assert_replies("QUOTA.REMAINGET a -> 0");
    vec![max_seconds * 1e3]
}

fn measure_expired_holds(server: &Server) -> Vec<f64> {
    send_repeatedly(server, 1, &format!("{OPEN}\nQUOTA.GRANT a wallet 100000"));
    send_repeatedly(server, 1000, "QUOTA.RESERVE a 1 live-$id 6000");
    send_repeatedly(server, 99_000, "QUOTA.RESERVE a 1 lost-$id 600");
    time_first_calls(server, 1000, "CHARGE", "0 98999")
}

fn measure_renewal_with_holds(server: &Server) -> Vec<f64> {
    let from = Timestamp::now().as_second();
    send_repeatedly(
        server,
        1,
        &format!("{OPEN}\nQUOTA.GRANT a plan 100000 FROM {from} EVERY 1 HOUR"),
    );
    send_repeatedly(server, 100_000, "QUOTA.RESERVE a 1 $id 6000");
    time_first_calls(server, 3600, "CHARGE", "0 99999")
}

fn measure_many_renewals(server: &Server) -> Vec<f64> {
    let renewal = Timestamp::from_second(Timestamp::now().as_second() + 600).unwrap();
    let grant = |grant: i64| {
        // Whole leap cycles earlier, so that the day of the month is the same.
        let from = renewal.in_tz("America/New_York").unwrap() - (4 + grant % 6 * 4).years();
        parse_command(&format!(
            "QUOTA.GRANT a {grant} 1 FROM {from} EVERY 1 MONTH"
        ))
    };
    send_repeatedly(server, 1, OPEN);
    let mut client = server.client();
    client.pipeline((0..100).map(grant));
    client.assert_replies("QUOTA.CHARGE a 100 all -> 0 0");
    time_first_calls(server, DAY_SECONDS, "CHARGE", "0 99")
}

fn measure_catch_up_in_debt(server: &Server, plans: usize) -> Vec<f64> {
    send_repeatedly(server, 1, OPEN);
    send_repeatedly(
        server,
        plans,
        "QUOTA.GRANT a $id 1 FROM 1577836800 EVERY 1 SECOND",
    );
    send_repeatedly(server, 1, "QUOTA.SETTLE a 1000000000 debt");
    time_first_calls(server, DAY_SECONDS, "SETTLE", "0 -99...")
}

fn measure_catch_up_with_holds(server: &Server, holds: usize) -> Vec<f64> {
    send_repeatedly(server, 1, OPEN);
    send_repeatedly(
        server,
        1,
        "QUOTA.GRANT a plan 1 FROM 1577836800 EVERY 1 SECOND",
    );
    send_repeatedly(server, 1, "QUOTA.GRANT a wallet 1000000");
    send_repeatedly(server, holds, "QUOTA.RESERVE a 1 $id 100000");
    time_first_calls(server, DAY_SECONDS, "CHARGE", "0 ...")
}

fn measure_exhausted_grants(server: &Server) -> Vec<f64> {
    send_repeatedly(server, 1, OPEN);
    send_repeatedly(server, 200_000, "QUOTA.GRANT a $id 1\nQUOTA.CHARGE a 1 $id");
    let calls = "QUOTA.GRANT a pack 10 -> 0 10
        QUOTA.CHARGE a 3 one -> 0 7
        QUOTA.REFUND a 3 one -> 0 10
        QUOTA.SETTLE a 15 two -> 0 -5
        QUOTA.SHOW a -> balance -5 ...";
    time_commands(server, 0, calls)
}

fn measure_split_charge(server: &Server) -> Vec<f64> {
    send_repeatedly(server, 1, OPEN);
    send_repeatedly(server, 10_000, "QUOTA.GRANT a $id 1");
    let calls = "QUOTA.CHARGE a 10000 all -> 0 0\nQUOTA.REFUND a 10000 all -> 0 10000";
    time_commands(server, 0, calls)
}

fn measure_batches(server: &Server) -> Vec<f64> {
    send_repeatedly(server, 1000, "QUOTA.LOAD a$seq 100 0");
    let labels = format!(r#"{{"note":"{}"}}"#, "x".repeat(1000));
    let calls = [
        format_batch("MCHARGE", "a", "one {}", "0 99"),
        format_batch("MSETTLE", "a", "two {}", "0 98"),
        format_batch("MCHARGE", "a", &format!("three {labels}"), "0 97"),
    ];
    time_commands(server, 0, &calls.join("\n"))
}

fn measure_batches_at_renewal(server: &Server) -> Vec<f64> {
    let from = Timestamp::now().as_second();
    let mut calls = Vec::new();
    for (kind, option, spent, reply) in [
        ("plain", "", 40, "0 99"),
        ("rolling", "ROLLOVER 100", 40, "0 159"),
        ("owing", "", 140, "0 59"),
    ] {
        let account = format!(
            "QUOTA.OPEN {kind}$seq JOURNAL
            QUOTA.GRANT {kind}$seq plan 100 FROM {from} EVERY 1 DAY {option}
            QUOTA.SETTLE {kind}$seq {spent} one"
        );
        send_repeatedly(server, 1000, &account);
        calls.push(format_batch("MSETTLE", kind, "two {}", reply));
    }
    time_commands(server, DAY_SECONDS, &calls.join("\n"))
}

fn measure_batches_on_one_account(server: &Server, grants: usize, hours_late: u64) -> Vec<f64> {
    let from = Timestamp::now().as_second();
    let setup = format!(
        "{OPEN} REMEMBER 1000000\nQUOTA.GRANT a plan 100 FROM {from} EVERY 1 HOUR ROLLOVER 50"
    );
    send_repeatedly(server, 1, &setup);
    send_repeatedly(server, grants - 1, "QUOTA.GRANT a $id 1000");
    let late = format!(r#"{{"$time":{}}}"#, from + 1800);
    let calls = [
        format_single_account_batch("MCHARGE", 1, "{}", "0"),
        format_single_account_batch("MCHARGE", 1_000_000, "{}", "-2"),
        format_single_account_batch("MSETTLE", 2, &late, "0"),
    ];
    let times = time_commands(server, hours_late * 3600, &calls.join("\n"));
    assert_no_event_was_too_late(server);
    times
}

/// Each `GRANT` is a boundary, and the usage after it makes the history store its interval.
fn measure_batch_in_busy_history(server: &Server) -> Vec<f64> {
    send_repeatedly(server, 1, &format!("{OPEN}\nQUOTA.GRANT a wallet 1000000"));
    send_repeatedly(server, 1000, "QUOTA.RESERVE a 1 $seq 600");
    send_repeatedly(
        server,
        99,
        "QUOTA.GRANT a pack $seq VERSION $seq\nQUOTA.CHARGE a 1 $id",
    );
    let items: String = (10_000_000..10_001_000)
        .map(|id| format!(" a 1 {id} {{}}"))
        .collect();
    time_commands(server, 0, &format!("QUOTA.MSETTLE{items} -> 0 ..."))
}

fn measure_rejected_batch_with_holds(server: &Server) -> Vec<f64> {
    let plan = "QUOTA.GRANT a plan 1000 FROM 1577836800 EVERY 1 MINUTE";
    send_repeatedly(server, 1, &format!("{OPEN}\n{plan}"));
    send_repeatedly(server, 1000, "QUOTA.RESERVE a 1 $id 100000");
    let batch = format_single_account_batch("MCHARGE", 5000, "{}", "-2");
    time_commands(server, DAY_SECONDS, &batch)
}

fn measure_batch_in_debt(server: &Server) -> Vec<f64> {
    send_repeatedly(server, 1, OPEN);
    send_repeatedly(
        server,
        100,
        "QUOTA.GRANT a $id 1 FROM 1577836800 EVERY 1 YEAR",
    );
    time_commands(
        server,
        0,
        &format_single_account_batch("MSETTLE", 500, "{}", "0"),
    )
}

/// 10,000 grants, of which 100 renew, 100,000 holds, and edits at the far end of 100 boundaries.
fn measure_all_limits(server: &Server) -> Vec<f64> {
    let from = Timestamp::now().as_second();
    send_repeatedly(server, 1, &format!("{OPEN} REMEMBER 1000000"));
    let plan = format!("QUOTA.GRANT a plan-$id 10 FROM {from} EVERY 1 HOUR ROLLOVER 5");
    send_repeatedly(server, 100, &plan);
    send_repeatedly(server, 9899, "QUOTA.GRANT a $id 100");
    send_repeatedly(server, 100_000, "QUOTA.RESERVE a 1 $id 1000000");
    send_repeatedly(server, 1, "QUOTA.CHARGE a 500000 early");
    let late = format!(r#"{{"$time":{}}}"#, from + 1800);
    let calls = format!(
        "QUOTA.REMAINGET a -> ...
        QUOTA.SHOW a -> balance ...
        QUOTA.CHARGE a 1 first -> 0 ...
        QUOTA.SETTLE a 1000 late {late} -> 0 ...
        QUOTA.REFUND a 500000 early -> 0 ...
        QUOTA.GRANT a last 1 -> 0 ...
        {}",
        format_single_account_batch("MSETTLE", 1, &late, "0")
    );
    let times = time_commands(server, 99 * 3600, &calls);
    assert_no_event_was_too_late(server);
    times
}

fn assert_no_event_was_too_late(server: &Server) {
    let mut client = server.client();
    client.assert_replies("INFO quota -> ...quota_settled_too_late:0...");
}

/// Returns a [`time_commands`] line with 1,000 requests for `amount` on the account `a`.
fn format_single_account_batch(name: &str, amount: i64, labels: &str, status: &str) -> String {
    let item = |number| format!(" a {amount} {name}-{amount}-{number} {labels}");
    let items: String = (0..1000).map(item).collect();
    format!("QUOTA.{name}{items} -> {status} ...")
}

/// Returns a [`time_commands`] line that takes 1 unit from each of the 1,000 accounts
/// `{prefix}$seq`.
fn format_batch(name: &str, prefix: &str, id_and_labels: &str, reply: &str) -> String {
    let item = |number| format!(" {prefix}{} 1 {id_and_labels}", 10_000_000 + number);
    let items: String = (0..1000).map(item).collect();
    format!("QUOTA.{name}{items} -> {}", [reply; 1000].join(" "))
}

fn measure_entries(server: &Server) -> Vec<f64> {
    send_repeatedly(server, 1, &format!("{OPEN}\nQUOTA.GRANT a wallet 10000"));
    send_repeatedly(server, 10_000, "QUOTA.CHARGE a 1 $id");
    let calls = "QUOTA.ENTRIES a 1000 -> ... charge ...\nQUOTA.ENTRIES a 10000 -> ... charge ...";
    time_commands(server, 0, calls)
}

fn measure_show(server: &Server) -> Vec<f64> {
    send_repeatedly(server, 1, OPEN);
    send_repeatedly(
        server,
        10_000,
        "QUOTA.GRANT a $id 2\nQUOTA.RESERVE a 1 $id 600",
    );
    let calls = "QUOTA.SHOW a -> balance 20000 ...\nQUOTA.SHOW a LIMIT 10000 -> balance 20000 ...";
    time_commands(server, 0, calls)
}

/// Times two reads and a write as the first calls after `seconds_later` of inactivity.
fn time_first_calls(server: &Server, seconds_later: u64, operation: &str, reply: &str) -> Vec<f64> {
    let calls = format!(
        "QUOTA.REMAINGET a -> ...\nQUOTA.SHOW a -> balance ...\nQUOTA.{operation} a 1 first -> {reply}"
    );
    time_commands(server, seconds_later, &calls)
}

fn send_repeatedly(server: &Server, times: usize, lines: &str) {
    send_setup_commands(server, lines, 0..times, ONE_KEY);
}

/// Advances the clock and runs `COMMAND -> reply` lines in one transaction. Returns the
/// milliseconds of each line.
fn time_commands(server: &Server, seconds_later: u64, script: &str) -> Vec<f64> {
    // Only commands run inside a transaction, so `CONFIG SET dir` switches to another `clock` file.
    let later = server.directory().join("later");
    fs::create_dir(&later).unwrap();
    fs::write(later.join("clock"), seconds_later.to_string()).unwrap();
    let mut settings = parse_command("CONFIG SET dir");
    settings.arg(later.to_str());

    let lines: Vec<_> = script
        .lines()
        .map(|line| line.split_once(" -> ").unwrap())
        .collect();
    let mut transaction = redis::pipe();
    transaction.atomic().add_command(settings).ignore();
    // Valkey caches the system time briefly.
    transaction
        .add_command(parse_command("DEBUG SLEEP 0.02"))
        .ignore();
    transaction.add_command(parse_command("INFO cpu"));
    for (request, _) in &lines {
        transaction.add_command(parse_command(request));
        transaction.add_command(parse_command("INFO cpu"));
    }
    let replies: Vec<Value> = transaction.query(&mut server.client().0).unwrap();

    let seconds = |info| get_main_thread_cpu_seconds(&from_redis_value_ref(info).unwrap());
    let mut times = Vec::new();
    for ((request, expected), around) in lines.iter().zip(replies.windows(3).step_by(2)) {
        let reply = format_reply(&around[1]);
        assert!(
            matches_pattern(&reply, expected),
            "{request:.80} returned {reply:.200}"
        );
        times.push((seconds(&around[2]) - seconds(&around[0])) * 1e3);
    }
    times
}
