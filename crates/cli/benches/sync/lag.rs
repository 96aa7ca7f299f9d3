//! Measures how long a fault in one table delays the accounts of another.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use test_support::{
    APPLY_CONFIG, OTHER_TABLE_CONFIG, SqlSession, SyncFixture, account_key, assert_accepted,
    read_sample_config, select_by_engine,
};

use crate::{TICK, connect, generate_request_id};

const LAG_DURATION: Duration = Duration::from_secs(3);

/// Returns the milliseconds for each column of the table.
pub fn measure_lag_per_fault(fixture: &SyncFixture) -> [String; 5] {
    let lock_row = |n| format!("UPDATE quota SET total = total WHERE user_id = {n} AND type = 1");
    let lock_rows: Vec<_> = (0..30).map(|n| lock_row(n * 6)).collect();
    let lock_rows = format!("BEGIN; {}", lock_rows.join(";"));
    let lock_table = select_by_engine(fixture, "BEGIN; LOCK quota", "LOCK TABLES quota WRITE");
    let table = read_sample_config();
    [
        (&*table, "BEGIN"),
        (&table, &lock_rows),
        (APPLY_CONFIG, &lock_rows),
        (&table, lock_table),
        (&table, "DROP TABLE quota"),
    ]
    .map(|(config, fault_sql)| {
        measure_max_lag(fixture, config, fault_sql)
            .as_millis()
            .to_string()
    })
}

/// Returns the maximum time from a charge of an unaffected account to the update of its row, while
/// 200 other accounts are charged ten times per second.
fn measure_max_lag(fixture: &SyncFixture, config: &str, fault_sql: &str) -> Duration {
    fixture.reset();
    fixture.add_users(0..200);
    fixture.run_drain(0);
    fixture.add_other_table();
    fixture.write_config(&format!("{config}{OTHER_TABLE_CONFIG}"));
    let sync = fixture.start_sync(&[]);
    sync.wait_for_log("syncing");
    let mut session = SqlSession::open(fixture);
    session.execute(fault_sql);

    let mut redis = fixture.redis.client();
    let (sender, charges) = mpsc::channel();
    let load_thread = thread::spawn(move || {
        let start = Instant::now();
        while start.elapsed() < LAG_DURATION {
            let keys = (0..200).map(account_key).chain(["other:1".into()]);
            let charge = |key| format!("QUOTA.CHARGE {key} 1 {}", generate_request_id());
            assert_accepted(&mut redis, keys.map(charge));
            sender.send(Instant::now()).unwrap();
            thread::sleep(10 * TICK);
        }
    });
    let mut sql = connect(&fixture.sql.url());
    let mut max_duration = Duration::ZERO;
    for (charged_at, count) in charges.iter().zip(1..) {
        while sql.query_integer("SELECT used FROM other").unwrap() < count {
            thread::sleep(TICK);
        }
        max_duration = max_duration.max(charged_at.elapsed());
    }
    load_thread.join().unwrap();
    max_duration
}
