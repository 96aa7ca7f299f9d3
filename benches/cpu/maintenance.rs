//! How quickly maintenance deletes idle accounts, and how long it blocks the main thread.

use std::cell::LazyCell;
use std::thread::sleep;
use std::time::{Duration, Instant};

use test_support::{Config, TEST_TIMEOUT};

use crate::environment::{append_config, get_main_thread_cpu_seconds};
use crate::jobs::Implementation;
use crate::report::{Bound, Cell, Report, Row, Table};

const TABLE: Table = Table {
    title: "Background maintenance",
    description: "Each of 100,000 accounts has a grant, an expiring hold and `IDLE`. The time runs from \
        when the first is due until the last is deleted. A client polls the main thread's CPU \
        time every 0.25 ms. A stall is the CPU time between two replies, capped at the poll \
        interval plus the round trip. It includes the server's cron work, except active \
        rehashing, which is disabled.",
};

const ACCOUNT_COUNT: usize = 100_000;
/// Approximately the time needed to create all accounts.
const IDLE_SECONDS: u64 = 2;
const POLL_INTERVAL: Duration = Duration::from_micros(250);

struct CleanupResult {
    seconds: f64,
    longest_stall_ms: f64,
}

pub fn measure(report: &mut Report, configs: &[Config]) {
    let runs = LazyCell::new(|| configs.iter().map(measure_cleanup).collect::<Vec<_>>());
    let mut add = |name, maximum, get_value: fn(&CleanupResult) -> f64| {
        let cell = |value| Cell::new(value, format!("{value:.2}"));
        let row = Row::new(name, Some(Bound::AtMost(maximum)));
        report.add(&TABLE, row, || {
            runs.iter().map(get_value).map(cell).collect()
        });
    };
    add("Seconds to delete idle accounts", 12.0, |run| run.seconds);
    add("Maximum stall, ms", 1.0, |run| run.longest_stall_ms);
}

fn measure_cleanup(config: &Config) -> CleanupResult {
    let server = append_config(config, "activerehashing no").start();
    let setup = format!(
        "QUOTA.OPEN $key IDLE {IDLE_SECONDS}
        QUOTA.GRANT $key wallet 9
        QUOTA.RESERVE $key 1 $id {IDLE_SECONDS}"
    );
    let first_due_at = Instant::now() + Duration::from_secs(IDLE_SECONDS);
    Implementation::new(&setup, "").prepare(&server, ACCOUNT_COUNT);

    let mut client = server.client();
    let mut cpu = get_main_thread_cpu_seconds(&client.query("INFO cpu"));
    let mut longest_stall = 0.0_f64;
    while client.call("DBSIZE") != "0" {
        assert!(
            first_due_at.elapsed() < TEST_TIMEOUT,
            "timed out waiting for idle accounts to be deleted"
        );
        for _ in 0..64 {
            sleep(POLL_INTERVAL);
            let sent_at = Instant::now();
            let now = get_main_thread_cpu_seconds(&client.query("INFO cpu"));
            // If this thread was descheduled, the CPU delta may span several maintenance batches.
            let waited = (POLL_INTERVAL + sent_at.elapsed()).as_secs_f64();
            longest_stall = longest_stall.max(waited.min(now - cpu));
            cpu = now;
        }
    }
    CleanupResult {
        seconds: first_due_at.elapsed().as_secs_f64(),
        longest_stall_ms: longest_stall * 1e3,
    }
}
