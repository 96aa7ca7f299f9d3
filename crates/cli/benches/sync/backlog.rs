//! Times the sync on a backlog of charges.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use quota_core::keys::slot;
use redis_quota_cli::sql::SqlConnection;
use test_support::{
    FaultProxy, Program, Server, SyncFixture, TOTAL_USED_QUERY, account_key, assert_accepted,
    format_redis_url, wait_until,
};

use crate::{TICK, bulk, connect, generate_request_id};

const ACCOUNT_COUNT: u32 = 20_000;
const FIRST_START_ACCOUNT_COUNT: u32 = 300_000;
const RUN_COUNT: usize = 3;

/// A charge of 1 unit.
pub struct Charge {
    pub user: u32,
    pub id: String,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub entries_per_account: u32,
    /// What a proxy adds to each round trip to the database.
    pub latency: Option<Duration>,
}

/// The rates are in entries per second.
pub struct Measurement {
    pub bulk_rate: f64,
    pub sync_rate: f64,
    pub max_top_up_latency: Duration,
    pub peak_megabytes: u64,
}

/// Accounts that the sync has already stored, on primaries that share the hash slots evenly.
pub struct Deployment<'a> {
    fixture: &'a SyncFixture,
    primaries: &'a [Server],
}

impl<'a> Deployment<'a> {
    pub fn create(fixture: &'a SyncFixture, primaries: &'a [Server]) -> Self {
        let deployment = Self::load_accounts(fixture, primaries, ACCOUNT_COUNT);
        deployment
            .start_sync(&fixture.sql.url(), &["--drain"])
            .expect_exit_code(0);
        bulk::create_tables(fixture);
        deployment
    }

    fn load_accounts(fixture: &'a SyncFixture, primaries: &'a [Server], count: u32) -> Self {
        let deployment = Self { fixture, primaries };
        fixture.reset();
        for primary in primaries {
            primary.client().assert_replies("FLUSHALL -> OK");
        }
        fixture.add_rows(0..count);
        deployment.send_commands("QUOTA.LOAD", (0..count).map(|user| (user, "1000000 0")));
        deployment
    }

    /// Sends `command` for each user's account, with the arguments that follow the key.
    fn send_commands(&self, command: &str, calls: impl Iterator<Item = (u32, impl AsRef<str>)>) {
        let mut lines = vec![Vec::new(); self.primaries.len()];
        for (user, arguments) in calls {
            let key = account_key(user);
            let shard = ((usize::from(slot(key.as_bytes())) + 1) * lines.len() - 1) / 16_384;
            lines[shard].push(format!("{command} {key} {}", arguments.as_ref()));
        }
        for (primary, lines) in self.primaries.iter().zip(lines) {
            assert_accepted(&mut primary.client(), lines);
        }
    }

    fn charge_accounts(&self, account_count: u32, entries_per_account: u32) -> Vec<Charge> {
        let create_charge = |index| Charge {
            user: index % account_count,
            id: generate_request_id(),
        };
        let charges = Vec::from_iter((0..account_count * entries_per_account).map(create_charge));
        let to_call = |charge: &Charge| (charge.user, format!("1 {}", charge.id));
        self.send_commands("QUOTA.CHARGE", charges.iter().map(to_call));
        charges
    }

    fn start_sync(&self, sql_url: &str, options: &[&str]) -> Program {
        let redis_url = format_redis_url(self.primaries[0].port);
        (self.fixture).start_sync_with_urls(&redis_url, sql_url, options)
    }

    /// Returns the median rates, and the worst latency and memory, of `RUN_COUNT` runs.
    pub fn measure(&self, workload: Workload, options: &[&str]) -> Measurement {
        let runs = [(); RUN_COUNT].map(|()| self.measure_once(workload, options));
        let find_median = |get_rate: fn(&Measurement) -> f64| {
            let mut rates = runs.each_ref().map(get_rate);
            rates.sort_by(f64::total_cmp);
            rates[RUN_COUNT / 2]
        };
        Measurement {
            bulk_rate: find_median(|run| run.bulk_rate),
            sync_rate: find_median(|run| run.sync_rate),
            max_top_up_latency: runs.iter().map(|run| run.max_top_up_latency).max().unwrap(),
            peak_megabytes: runs.iter().map(|run| run.peak_megabytes).max().unwrap(),
        }
    }

    pub fn measure_once(&self, workload: Workload, options: &[&str]) -> Measurement {
        let sql = &self.fixture.sql;
        sql.query("TRUNCATE quota_entries; TRUNCATE bulk_entries");
        let connection = connect(&sql.url());
        let used_before: usize = sql.query(TOTAL_USED_QUERY).parse().unwrap();
        let charges = self.charge_accounts(ACCOUNT_COUNT, workload.entries_per_account);
        let bulk_time = bulk::time_write(self.fixture, &charges);

        let proxy = (workload.latency).map(|latency| FaultProxy::with_delay(sql.port, latency));
        let sql_url = sql.url_with_port(proxy.as_ref().map_or(sql.port, |proxy| proxy.port));
        let is_done = AtomicBool::new(false);
        let measurement = thread::scope(|scope| {
            let top_ups = scope.spawn(|| measure_max_top_up_latency(connection, &is_done));
            let start = Instant::now();
            let sync = self.start_sync(&sql_url, options);
            for mut client in self.primaries.iter().map(Server::client) {
                while client.get_info_integer("quota_entries_waiting") > 0 {
                    thread::sleep(TICK);
                }
            }
            let sync_time = start.elapsed();
            is_done.store(true, Relaxed);
            Measurement {
                bulk_rate: charges.len() as f64 / bulk_time.as_secs_f64(),
                sync_rate: charges.len() as f64 / sync_time.as_secs_f64(),
                peak_megabytes: sync.read_peak_megabytes().unwrap(),
                max_top_up_latency: top_ups.join().unwrap(),
            }
        });
        let expected = (used_before + charges.len()).to_string();
        assert_eq!(sql.query(TOTAL_USED_QUERY), expected);
        assert_eq!(sql.query("SELECT sum(used) FROM bulk_quota"), expected);
        measurement
    }
}

/// Returns the time from the first start of a sync until it has stored an entry.
pub fn time_first_start(fixture: &SyncFixture) -> Duration {
    let primaries = std::slice::from_ref(&fixture.redis);
    let deployment = Deployment::load_accounts(fixture, primaries, FIRST_START_ACCOUNT_COUNT);
    deployment.charge_accounts(FIRST_START_ACCOUNT_COUNT, 1);
    let mut sql = connect(&fixture.sql.url());
    let start = Instant::now();
    let _sync = deployment.start_sync(&fixture.sql.url(), &[]);
    wait_until("an entry is stored", || {
        let result = sql.query_integer("SELECT 1 FROM quota_entries LIMIT 1");
        result.is_ok_and(|value| value == 1)
    });
    start.elapsed()
}

/// Returns the maximum latency of an `UPDATE` of a random row, excluding the commit.
fn measure_max_top_up_latency(mut sql: SqlConnection, is_done: &AtomicBool) -> Duration {
    let mut max_duration = Duration::ZERO;
    while !is_done.load(Relaxed) {
        let user = fastrand::u32(..ACCOUNT_COUNT);
        let top_up =
            format!("UPDATE quota SET total = total + 1 WHERE user_id = {user} AND type = 1");
        sql.begin().unwrap();
        let start = Instant::now();
        sql.execute_script(&top_up).unwrap();
        max_duration = max_duration.max(start.elapsed());
        sql.rollback().unwrap();
        thread::sleep(TICK);
    }
    max_duration
}
