//! Benchmarks the module against minimal Lua scripts and built-in commands, and prints Markdown
//! tables.
//!
//! - `SERVERS`: server binaries to measure, separated by spaces (default: `REDIS_SERVER`).
//! - `ONLY`: comma-separated substrings that select rows by their name or their table's title.
//! - `ROUNDS`: the number of iterations of each comparison.
//! - `BASELINE`: another build of the module to compare with.
//! - `REPORT`: the output file for all tables.
//! - `DOCS`: unless `ONLY` is set, measures only what the page and chart in this directory show,
//!   and regenerates them.

mod chart;
mod environment;
mod jobs;
mod load;
mod maintenance;
mod measure;
mod memory;
mod publish;
mod report;
mod template;
mod worst_case;

use std::time::Instant;
use std::{env, fs};

use jobs::Job;
use report::{Bound, Report, Row, Table};
use test_support::Config;

const MAIN: Table = Table {
    title: "Main jobs",
    description: "Each cell shows **the baseline's server CPU time divided by the module's** (median over \
        iterations), the quartiles of that ratio, and the nanoseconds per job for the module / \
        the baseline. Steady jobs use 10,000 keys and accumulate 16-byte ids, with the AOF \
        enabled only for accounts. Fresh jobs make three calls on each of 5,000 new keys, with \
        8-byte ids and the AOF enabled. In a batch, each charge counts as one job. `built-in` is \
        the ratio that built-in commands without any check reach.",
};
const COUNTERS: Table = Table {
    title: "Counters",
    description: "Cells are as in the main jobs. Jobs are steady, and persistence is disabled.",
};
const ACCOUNTS: Table = Table {
    title: "Accounts",
    description: "Jobs are steady, and the AOF is enabled. Where the baseline is the module itself, a \
        ratio of 0.8 means 25% more CPU time, and 0.5 twice as much.",
};
const INBOXES: Table = Table {
    title: "Inboxes",
    description: "Persistence is disabled. Calls use many small inboxes or one large inbox, and every \
        write changes a count.",
};
const SETTINGS: Table = Table {
    title: "Other settings",
    description: "Pipelines of 1 and of 16 use 50 connections, unless the row says otherwise. Without \
        pipelining, a cell ends with the 99th percentile of the round trip. The CPU of a replica is \
        not counted, and no client waits for it.",
};
const BUILDS: Table = Table {
    title: "Baseline build: CPU",
    description: "The baseline is the build that `BASELINE` names, so a ratio below 1 means that this \
        build is slower. The target allows 3% for noise.",
};

fn main() {
    let start = Instant::now();
    let default = Config::new("");
    let binaries = env::var("SERVERS").unwrap_or(default.binary.clone());
    let config = |binary: &str| Config {
        binary: binary.into(),
        ..default.clone()
    };
    let configs: Vec<_> = binaries.split_whitespace().map(config).collect();
    let only = env::var("ONLY").unwrap_or_default();
    let mut report = Report::new(
        configs.iter().map(environment::describe_server).collect(),
        &only,
    );

    add_comparisons(&mut report, &configs, &MAIN, jobs::list_main_jobs());
    memory::measure(&mut report, &configs);
    match env::var_os("DOCS").filter(|_| only.is_empty()) {
        Some(docs) => publish::write(docs.as_ref(), &report),
        None => add_unpublished_tables(&mut report, &configs),
    }

    assert!(!report.is_empty(), "no row matches ONLY={only}");
    let summary = format!(
        "The run took {} seconds on {}. {}",
        start.elapsed().as_secs(),
        environment::describe_machine(),
        report.summarize_targets()
    );
    println!("\n{summary}");
    if let Some(path) = env::var_os("REPORT") {
        let page = format!("# Benchmark results\n\n{summary}\n{}", report.to_markdown());
        fs::write(path, page).unwrap();
    }
}

fn add_unpublished_tables(report: &mut Report, configs: &[Config]) {
    for (table, jobs) in [
        (&COUNTERS, jobs::counters::list_additional_jobs()),
        (&ACCOUNTS, jobs::accounts::list_additional_jobs()),
        (&INBOXES, jobs::inboxes::list_jobs()),
        (&SETTINGS, jobs::list_option_variants()),
    ] {
        add_comparisons(report, configs, table, jobs);
    }
    worst_case::measure(report, configs);
    maintenance::measure(report, configs);
    if let Some(path) = env::var_os("BASELINE") {
        let build = fs::canonicalize(path).expect("BASELINE must be the path of an existing file");
        add_comparisons(
            report,
            configs,
            &BUILDS,
            jobs::list_build_comparisons(&build),
        );
        memory::compare_builds(report, configs, &build);
    }
}

fn add_comparisons(report: &mut Report, configs: &[Config], table: &'static Table, jobs: Vec<Job>) {
    let iteration_count =
        env::var("ROUNDS").map_or(7, |text| text.parse().expect("ROUNDS must be an integer"));
    for job in jobs {
        let row = Row::new(&job.name, job.min_ratio.map(Bound::AtLeast));
        report.add(table, row, || {
            measure::compare(configs, &job, iteration_count)
        });
    }
}
