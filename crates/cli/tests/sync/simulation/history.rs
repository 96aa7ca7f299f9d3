//! One seeded sequence of requests, steps of the syncs, and faults.

use std::fmt::Debug;

use fastrand::Rng;
use redis_quota_cli::store::WriterPool;
use tempfile::TempDir;

use super::backend::Safeguard;
use super::clients::ClientLog;
use super::process::Process;
use super::servers::{DEPOSED, Dump, SHARD_COUNT, SLOT_COUNT, Servers};

const EVENT_COUNT: usize = 80;
const MAX_CATCH_UP_ITERATIONS: usize = 6;
const BACKED_UP_TABLES: [&str; 9] = [
    "entries",
    "usage",
    "runs",
    "accounts",
    "lives",
    "grants",
    "grant_versions",
    "corrections",
    "imported_ids",
];

pub struct History<'a> {
    pub random: Rng,
    pub servers: &'a mut Servers,
    pub removed: Option<Safeguard>,
    has_faults: bool,
    directory: TempDir,
    /// `None` while the process runs a step.
    processes: [Option<Process>; 2],
    log: ClientLog,
    dumps: Vec<Dump>,
    /// If SQL has a backup, the number of dumps that precede it.
    backup_dump_count: Option<usize>,
    /// Whether Redis has lost data since the last checkpoint.
    has_lost_data: bool,
    /// Whether a change that no client retries was made since the last checkpoint.
    has_unretried_change: bool,
    /// Whether a copy or a dump has an account under a key that SQL may not know. The manual's limits
    /// exclude a further rename until it does.
    has_unseen_copy: bool,
    /// Likewise for a key that was reopened after a rename, whose slot must not migrate yet.
    has_reopened_key: bool,
    /// Whether events occur between the calls of a step.
    is_interleaving: bool,
    is_tracing: bool,
    repair_count: usize,
    /// Since the last race or loss of data.
    repaired_keys: Vec<Vec<u8>>,
    /// A violation that a later repair would hide from the checkpoint.
    pub transient_violation: Option<String>,
}

fn execute_script(pool: &WriterPool, script: &str) {
    let result = pool
        .acquire()
        .connection
        .run(|sql| sql.execute_script(script));
    result.unwrap();
}

impl<'a> History<'a> {
    pub fn new(
        servers: &'a mut Servers,
        seed: u64,
        has_faults: bool,
        removed: Option<Safeguard>,
    ) -> Self {
        servers.reset();
        let mut history = Self {
            random: Rng::with_seed(seed),
            servers,
            removed,
            has_faults,
            directory: TempDir::new().unwrap(),
            processes: [None, None],
            log: ClientLog::new(),
            dumps: vec![Dump::new()],
            backup_dump_count: None,
            has_lost_data: false,
            has_unretried_change: false,
            has_unseen_copy: false,
            has_reopened_key: false,
            is_interleaving: true,
            is_tracing: std::env::var_os("TRACE").is_some(),
            repair_count: 0,
            repaired_keys: Vec::new(),
            transient_violation: None,
        };
        history.start_processes();
        history
    }

    /// Returns the number of corrections and recreated accounts, or the first violation.
    pub fn run(mut self) -> Result<usize, String> {
        for _ in 0..EVENT_COUNT {
            self.run_event()?;
            self.transient_violation.take().map_or(Ok(()), Err)?;
        }
        self.run_checkpoint()?;
        Ok(self.repair_count)
    }

    fn run_event(&mut self) -> Result<(), String> {
        let shard = self.random.usize(..SHARD_COUNT);
        let is_intact = !self.has_lost_data && self.servers.topology.is_stable();
        match self.random.u8(..100) {
            0..36 => self.send_request(),
            36..64 => (0..self.random.u8(1..4)).for_each(|_| self.run_step()),
            64..66 => self.get_process(shard).kill(),
            66..72 => {
                if !is_intact || self.has_unseen_copy {
                    self.run_checkpoint()?;
                }
                let script = self.log.change_account(self.servers, &mut self.random);
                self.trace(&script);
                self.has_unseen_copy = script.starts_with("COPY");
                self.has_reopened_key |= script.contains("trial");
                (self.has_unretried_change, self.backup_dump_count) = (true, None);
            }
            72..74 => {
                self.run_checkpoint()?;
                self.trace("a day passes");
                self.servers.advance_clock(86_400);
                self.log.start_day(self.servers);
                (self.has_unretried_change, self.backup_dump_count) = (true, None);
            }
            74..79
                if !self.servers.topology.is_split
                    && self.servers.topology.down_shard.is_none() =>
            {
                if self.has_reopened_key {
                    self.run_checkpoint()?;
                }
                self.trace("a migration advances");
                self.servers
                    .advance_migration(self.random.usize(..SLOT_COUNT));
            }
            79..81 => {
                self.trace(&format!("shard {shard} restarts with all its data"));
                self.servers.clients[shard].assert_replies("DEBUG RELOAD -> OK");
            }
            81..83 => {
                self.trace(&format!("shard {shard} goes down, or one comes up"));
                let down_shard = &mut self.servers.topology.down_shard;
                *down_shard = down_shard.xor(Some(shard));
            }
            _ if self.has_faults => self.run_fault(shard, is_intact)?,
            _ => {}
        }
        Ok(())
    }

    fn run_fault(&mut self, shard: usize, is_intact: bool) -> Result<(), String> {
        let choice = self.random.u8(..17);
        if choice < 5 {
            self.trace("dump");
            self.has_unseen_copy |= self.has_unretried_change;
            let dumps = (0..SHARD_COUNT).flat_map(|shard| self.servers.create_dump(shard));
            let dump = dumps.collect();
            self.dumps.push(dump);
            return Ok(());
        }
        // Only what has reached SQL or is retried is promised to survive.
        if self.has_unretried_change || choice >= 14 && !is_intact {
            self.run_checkpoint()?;
        }
        match (choice, self.backup_dump_count) {
            (..11, _) => self.lose_data(shard),
            (11..14, _) => {
                self.trace(&format!("shard {shard} fails over"));
                self.servers.complete_migration();
                self.servers.depose(shard);
                self.lose_data(shard);
            }
            (_, None) => {
                self.trace("back up SQL");
                self.run_for_each_table(
                    "DROP TABLE IF EXISTS #_old; CREATE TABLE #_old AS SELECT * FROM #",
                );
                self.backup_dump_count = Some(self.dumps.len());
            }
            (_, Some(dump_count)) => self.restore_backup(dump_count)?,
        }
        Ok(())
    }

    /// Runs the events between two calls of a step. Returns whether the step goes on.
    pub fn interleave(&mut self, server: usize, in_transaction: bool) -> bool {
        if !self.is_interleaving {
            return true;
        }
        match self.random.u8(..100) {
            0..6 => self.send_request(),
            6..8 => return false,
            // SQLite would make the other process wait for this transaction.
            8..14 if !in_transaction => (0..self.random.u8(1..6)).for_each(|_| self.run_step()),
            14 if self.has_faults && !self.has_unretried_change && server != DEPOSED => {
                // The connection does not survive a restart.
                self.lose_data(server);
                return false;
            }
            _ => {}
        }
        self.servers.topology.down_shard != Some(server)
    }

    /// Sometimes lets the other sync run a whole iteration on `server` just before a correction.
    /// Returns the keys that it has repaired, unless Redis has lost data since.
    pub fn race_correction(&mut self, server: usize) -> Vec<Vec<u8>> {
        self.repaired_keys.clear();
        let index = self.processes.iter().position(Option::is_some);
        if let Some(index) = index.filter(|_| self.is_interleaving && self.random.bool()) {
            self.trace(&format!("sync {index} overtakes:"));
            let mut process = self.processes[index].take().unwrap();
            process.run_iteration(self, server);
            self.processes[index] = Some(process);
        }
        std::mem::take(&mut self.repaired_keys)
    }

    fn send_request(&mut self) {
        let description = self.log.send_request(self.servers, &mut self.random);
        self.trace(&description);
    }

    fn run_step(&mut self) {
        let index = self.random.usize(..2);
        let server_count = SHARD_COUNT + usize::from(self.servers.topology.is_split);
        let next_server = self.random.usize(..server_count);
        if let Some(mut process) = self.processes[index].take() {
            self.trace(&format!("sync {index}:"));
            process.run_step(self, next_server);
            self.processes[index] = Some(process);
        }
    }

    /// Flushes `shard`, or restarts it from an old dump.
    fn lose_data(&mut self, shard: usize) {
        self.servers.complete_migration();
        let index = self.random.usize(..self.dumps.len());
        self.trace(&format!("shard {shard} loads dump {index}"));
        self.servers.load_dump(shard, &self.dumps[index]);
        self.has_lost_data = true;
        self.repaired_keys.clear();
    }

    /// Follows the manual's procedure for a database that has lost commits.
    fn restore_backup(&mut self, dump_count: usize) -> Result<(), String> {
        self.trace("restore SQL");
        self.run_for_each_table("DELETE FROM #; INSERT INTO # SELECT * FROM #_old");
        // A later dump has tokens of lost commits, for which the operator must repeat the procedure.
        self.dumps.truncate(dump_count);
        self.backup_dump_count = None;
        self.start_processes();
        let report = self.run_undisturbed(|history, process| {
            for server in 0..history.random.usize(..=SHARD_COUNT) {
                process.run_iteration(history, server);
                history.send_request();
            }
            process.trust_redis(history).unwrap()
        });
        match report.differing.first() {
            Some((key, differences)) => Err(format!(
                "{} still differs: {differences:?}",
                key.escape_ascii()
            )),
            None => Ok(()),
        }
    }

    /// Ends all faults, lets the clients retry, and checks the accounts. The second sync stays stalled.
    fn run_checkpoint(&mut self) -> Result<(), String> {
        self.trace("checkpoint");
        self.servers.complete_migration();
        (
            self.servers.topology.is_split,
            self.servers.topology.down_shard,
        ) = (false, None);
        (self.has_lost_data, self.has_unretried_change) = (false, false);
        (self.has_unseen_copy, self.has_reopened_key) = (false, false);
        self.run_undisturbed(|history, process| {
            let pool = process.writers[0].clone();
            let query = |query: &str| {
                let result = pool
                    .acquire()
                    .connection
                    .run(|sql| sql.query_integer(query));
                result.unwrap()
            };
            history.log.reopen_idle_accounts(history.servers);
            history.catch_up(process);
            history.log.retry_all(history.servers, &query)?;
            history.catch_up(process);
            history.log.check_accounts(history.servers, &query)
        })
    }

    fn catch_up(&mut self, process: &mut Process) {
        for server in 0..SHARD_COUNT {
            (0..MAX_CATCH_UP_ITERATIONS).find(|_| !process.run_iteration(self, server));
        }
    }

    fn run_undisturbed<T>(&mut self, run: impl FnOnce(&mut Self, &mut Process) -> T) -> T {
        let mut process = self.processes[0].take().unwrap();
        self.is_interleaving = false;
        let result = run(self, &mut process);
        self.is_interleaving = true;
        self.processes[0] = Some(process);
        result
    }

    fn start_processes(&mut self) {
        let database = format!("sqlite:{}/quota.db", self.directory.path().display());
        let ports = self.servers.get_ports();
        self.processes = std::array::from_fn(|_| Some(Process::new(ports, &database)));
    }

    fn get_process(&mut self, index: usize) -> &mut Process {
        self.processes[index].as_mut().unwrap()
    }

    /// Runs `script` with `#` replaced by each table's name.
    fn run_for_each_table(&mut self, script: &str) {
        let scripts = BACKED_UP_TABLES.map(|table| script.replace('#', &format!("quota_{table}")));
        execute_script(&self.get_process(0).writers[0], &scripts.join(";"));
    }

    pub fn erase_removed_rows(&self, pool: &WriterPool) {
        if let Some(Safeguard::Rows(statement)) = self.removed {
            execute_script(pool, statement);
        }
    }

    pub fn record_repairs<'k>(&mut self, repairs: impl Iterator<Item = (&'k Vec<u8>, impl Debug)>) {
        for (key, repair) in repairs {
            self.repair_count += 1;
            self.repaired_keys.push(key.clone());
            self.trace(&format!("repaired {}: {repair:?}", key.escape_ascii()));
        }
    }

    pub fn trace(&self, event: &str) {
        if self.is_tracing {
            println!("{event}");
        }
    }
}
