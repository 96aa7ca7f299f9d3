//! The sync and its SQL database, attached to a workload.

use std::collections::BTreeMap;

use test_support::{Database, Engine, Program, Sentinel, wait_until};

use crate::workload::Endpoint;

/// After logging this, the sync retries through outages instead of exiting.
const STARTUP_LOG_MESSAGE: &str = "syncing Redis at";

pub struct BilledEntries {
    /// The amount in SQL for each account, entry kind and request id.
    pub amounts: BTreeMap<[String; 3], i64>,
    /// The accounts that the sync has corrected, one per line.
    pub corrected: String,
}

pub struct SyncProcess {
    sync: Program,
    endpoint: Endpoint,
    pub database: Database,
}

impl SyncProcess {
    pub fn start(engine: Engine, endpoint: Endpoint) -> Self {
        let database = Database::start(engine);
        let sync = start_program("sync", endpoint, &database);
        database.wait_for_rows("SELECT COUNT(*) FROM quota_entries", "0");
        sync.wait_for_log(STARTUP_LOG_MESSAGE);
        Self {
            sync,
            endpoint,
            database,
        }
    }

    /// Kills the sync, and starts another.
    pub fn restart(&mut self, endpoint: Endpoint) {
        assert!(self.sync.is_running(), "the sync has exited");
        self.sync.kill();
        self.sync = start_program("sync", endpoint, &self.database);
        self.endpoint = endpoint;
        self.sync.wait_for_log(STARTUP_LOG_MESSAGE);
    }

    /// Waits until the sync has stored more entries.
    pub fn wait_for_new_entries(&self) {
        let count = || self.database.query("SELECT COUNT(*) FROM quota_entries");
        let before = count();
        wait_until("the sync has stored more entries", || count() != before);
    }

    /// Drains the journals, waits until `audit` succeeds, and asserts that no id is billed twice
    /// and that `quota_usage` equals the sum of `quota_entries`.
    pub fn drain(mut self) -> BilledEntries {
        start_program("sync --drain", self.endpoint, &self.database).expect_exit_code(0);
        let mut audit = start_program("audit", self.endpoint, &self.database);
        wait_until("the audit succeeds", || {
            let is_clean = audit.wait().success();
            if !is_clean {
                eprintln!("{}", audit.log());
                audit = start_program("audit", self.endpoint, &self.database);
            }
            is_clean
        });
        assert!(self.sync.terminate().success());

        let query = |sql| self.database.query(sql);
        let mut amounts = BTreeMap::new();
        // Zero-amount entries only transfer debt, and a correction can cause them.
        let entries =
            "SELECT account, kind, request_id, amount FROM quota_entries WHERE amount <> 0";
        for row in query(entries).lines() {
            let [account, kind, id, amount] = row.split('|').collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            // An ephemeral account retains ids for 1 second, so a later retry is billed as new work.
            if account.ends_with(":ephemeral") && id.contains("\\x@") {
                continue;
            }
            let duplicate = amounts.insert(
                [account, kind, id].map(String::from),
                amount.parse().unwrap(),
            );
            assert_eq!(duplicate, None, "billed twice: {row}");
        }
        assert_eq!(
            query("SELECT account, SUM(used) FROM quota_usage GROUP BY account ORDER BY account"),
            query(
                "SELECT account, SUM(amount) FROM quota_entries GROUP BY account ORDER BY account"
            ),
        );
        // An ephemeral account can idle out and be reopened during an outage, and is then corrected.
        let corrected =
            "SELECT account FROM quota_corrections WHERE account NOT LIKE '%:ephemeral'";
        BilledEntries {
            amounts,
            corrected: query(corrected),
        }
    }
}

/// Starts `redis-quota` with `arguments`, connected to `endpoint` and `database`.
fn start_program(arguments: &str, endpoint: Endpoint, database: &Database) -> Program {
    let redis = match endpoint {
        Endpoint::Direct(port) | Endpoint::Cluster(port) => format!("redis://127.0.0.1:{port}"),
        Endpoint::Sentinel(port) => {
            let name = Sentinel::NAME;
            format!("redis://{name} --sentinel redis://127.0.0.1:{port}")
        }
    };
    let line = format!("{arguments} --redis {redis} --sql");
    Program::start(line.split(' ').chain([&*database.url()]))
}
