//! Compares the sync with bulk writes to the same database, and prints the manual's tables.
//!
//! `make bench-sync` runs it. `ONLY=` selects the parts whose path contains it. A path is `sync/`,
//! a database, and `/backlog`, `/writers`, `/start` or `/lag`.

mod backlog;
mod bulk;
mod lag;

use std::time::Duration;
use std::{env, slice};

use redis_quota_cli::sql::{Address, SqlConnection};
use test_support::{Cluster, Config, Engine, SyncFixture};

use self::backlog::{Deployment, Workload};

const TICK: Duration = Duration::from_millis(10);
const MAX_TOP_UP_LATENCY: Duration = Duration::from_millis(200);
const MAX_MEGABYTES: u64 = 150;
const MAX_FIRST_START_TIME: Duration = Duration::from_secs(2);

const REMOTE: Workload = Workload {
    entries_per_account: 2,
    latency: Some(Duration::from_millis(5)),
};
/// Each with its name, and its minimum percentage of the bulk rate.
const WORKLOADS: [(&str, Workload, f64); 3] = [
    ("1, loopback", create_local_workload(1), 55.0),
    ("5, loopback", create_local_workload(5), 55.0),
    ("2, 5 ms away", REMOTE, 40.0),
];

/// The rows of each table, and a description of each limit that was missed.
#[derive(Default)]
struct Report {
    backlog: Vec<String>,
    writers: Vec<String>,
    start: Vec<String>,
    lag: Vec<String>,
    misses: Vec<String>,
}

fn main() {
    let filter = env::var("ONLY").unwrap_or_default();
    let mut report = Report::default();
    for (database, engine) in [("PostgreSQL", Engine::Postgres), ("MySQL", Engine::Mysql)] {
        let parts = ["backlog", "writers", "start", "lag"];
        let selection = parts.map(|part| format!("sync/{database}/{part}").contains(&filter));
        if !selection.contains(&true) {
            continue;
        }
        let fixture = SyncFixture::start(engine);
        let measurements = [
            Report::measure_backlogs,
            Report::measure_writers,
            Report::measure_first_start,
            Report::measure_lag,
        ];
        for (measure, is_selected) in measurements.into_iter().zip(selection) {
            if is_selected {
                measure(&mut report, database, &fixture);
            }
        }
    }
    print_table(
        "Database | Entries per account | Bulk | Sync | Share | Max top-up latency | Memory",
        &report.backlog,
    );
    print_table("5 ms away | 1 writer | 2 | 4 | 8", &report.writers);
    print_table("First start | Until an entry is stored", &report.start);
    print_table(
        "Max lag | No fault | 30 locked rows | The same with `[[apply]]` | A locked table | A missing table",
        &report.lag,
    );
    assert!(report.misses.is_empty(), "missed: {:#?}", report.misses);
}

impl Report {
    fn measure_backlogs(&mut self, database: &str, fixture: &SyncFixture) {
        let deployment = Deployment::create(fixture, slice::from_ref(&fixture.redis));
        for (name, workload, min_share) in WORKLOADS {
            let result = deployment.measure(workload, &[]);
            let share = 100.0 * result.sync_rate / result.bulk_rate;
            self.backlog.push(format!(
                "{database} | {name} | {:.0}/s | {:.0}/s | {share:.0}% | {} ms | {} MB",
                result.bulk_rate,
                result.sync_rate,
                result.max_top_up_latency.as_millis(),
                result.peak_megabytes
            ));
            for (is_missed, limit) in [
                (share < min_share, "share"),
                (result.max_top_up_latency > MAX_TOP_UP_LATENCY, "latency"),
                (result.peak_megabytes > MAX_MEGABYTES, "memory"),
            ] {
                let miss = is_missed.then(|| format!("{database}, {name}: {limit}"));
                self.misses.extend(miss);
            }
        }
    }

    fn measure_writers(&mut self, database: &str, fixture: &SyncFixture) {
        let cluster = Cluster::start(&Config::new(""), 3);
        for (name, primaries) in [
            ("1 shard", slice::from_ref(&fixture.redis)),
            ("3 shards", &cluster.nodes),
        ] {
            let deployment = Deployment::create(fixture, primaries);
            let rates = ["1", "2", "4", "8"].map(|count| {
                let result = deployment.measure_once(REMOTE, &["--writers", count]);
                format!("{:.0}/s", result.sync_rate)
            });
            (self.writers).push(format!("{database}, {name} | {}", rates.join(" | ")));
        }
    }

    fn measure_first_start(&mut self, database: &str, fixture: &SyncFixture) {
        let time = backlog::time_first_start(fixture);
        (self.start).push(format!("{database} | {} ms", time.as_millis()));
        let miss = (time > MAX_FIRST_START_TIME).then(|| format!("{database}: first start"));
        self.misses.extend(miss);
    }

    fn measure_lag(&mut self, database: &str, fixture: &SyncFixture) {
        let lags = lag::measure_lag_per_fault(fixture).join(" ms | ");
        self.lag.push(format!("{database} | {lags} ms"));
    }
}

const fn create_local_workload(entries_per_account: u32) -> Workload {
    Workload {
        entries_per_account,
        latency: None,
    }
}

fn print_table(header: &str, rows: &[String]) {
    if !rows.is_empty() {
        let separator = "|---".repeat(header.split('|').count());
        println!("| {header} |\n{separator}|\n| {} |\n", rows.join(" |\n| "));
    }
}

fn connect(url: &str) -> SqlConnection {
    SqlConnection::connect(&Address::parse(url).unwrap()).unwrap()
}

fn generate_request_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}
