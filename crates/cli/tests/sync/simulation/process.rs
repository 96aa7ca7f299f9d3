//! A sync with two writers. Its iteration is a set of tasks, which run in any order.

use clap::{Args, Command, FromArgMatches};
use reconcile::{MissingPolicy, Mode, ReconcileReport, Reconciler, RedisSnapshot};
use redis_quota_cli::error::Result;
use redis_quota_cli::mapping::Config;
use redis_quota_cli::pipeline::LiveBackend;
use redis_quota_cli::redis::{ACCOUNT_TYPE, Journal, Primary, RedisOptions, Topology};
use redis_quota_cli::sql::Address;
use redis_quota_cli::store::{AccountScan, CommitSummary, SchemaMode, SqlWriter, WriterPool};
use test_support::format_redis_url;

use super::backend::{INTERRUPTED, SimulatedBackend, redact_snapshot};
use super::history::History;
use super::servers::SHARD_COUNT;

const WRITER_COUNT: usize = 2;

enum Task {
    Write(Vec<Journal>),
    Acknowledge(Vec<Journal>, CommitSummary),
    ResolveRenames(Vec<Journal>),
    /// It starts once all of the above are done.
    Sweep,
    Recover,
}

pub struct Process {
    primaries: [Primary; SHARD_COUNT + 1],
    pub writers: [WriterPool; WRITER_COUNT],
    /// Each with the index of its writer.
    tasks: Vec<(usize, Task)>,
    /// The index of the server that the current iteration reads, and its epoch at the start.
    server: usize,
    epoch: i64,
}

fn connect(port: u16) -> Primary {
    let arguments = ["sync", "--redis", &format_redis_url(port)];
    let matches = RedisOptions::augment_args(Command::new("sync")).get_matches_from(arguments);
    let topology = Topology::connect(&RedisOptions::from_arg_matches(&matches).unwrap());
    topology.unwrap().create_clients().remove(0)
}

fn open_writer(database: &str) -> WriterPool {
    let (address, config) = (
        Address::parse(database).unwrap(),
        Config::load(None).unwrap(),
    );
    let mut writer = SqlWriter::open(address, config, SchemaMode::Migrate, "").unwrap();
    let result = (writer.connection).run(|sql| sql.execute_script("PRAGMA synchronous = OFF"));
    result.unwrap();
    WriterPool::new(writer)
}

fn list_snapshots(journals: &[Journal]) -> Vec<&RedisSnapshot> {
    journals.iter().map(|journal| &journal.snapshot).collect()
}

impl Process {
    pub fn new(ports: [u16; SHARD_COUNT + 1], database: &str) -> Self {
        Self {
            primaries: ports.map(connect),
            writers: std::array::from_fn(|_| open_writer(database)),
            tasks: Vec::new(),
            server: 0,
            epoch: 0,
        }
    }

    pub fn kill(&mut self) {
        self.tasks.clear();
    }

    /// Runs a whole iteration on `server`, and returns whether it had pending accounts.
    pub fn run_iteration(&mut self, history: &mut History, server: usize) -> bool {
        self.kill();
        let has_pending = self.start_iteration(history, server);
        while !self.tasks.is_empty() {
            self.run_step(history, server);
        }
        has_pending
    }

    /// Runs one task, or starts an iteration on `next_server`.
    pub fn run_step(&mut self, history: &mut History, next_server: usize) {
        if self.tasks.is_empty() {
            self.start_iteration(history, next_server);
            return;
        }
        let first_ready = usize::from(self.tasks.len() > 1);
        let index = history.random.usize(first_ready..self.tasks.len());
        let (writer, task) = self.tasks.remove(index);
        match self.run_task(history, writer, task) {
            Ok(next) => self.tasks.extend(next.map(|task| (writer, task))),
            Err(error) => {
                assert_eq!(error.message, INTERRUPTED);
                history.trace("the sync dies");
                self.kill();
            }
        }
        history.erase_removed_rows(&self.writers[0]);
    }

    fn start_iteration(&mut self, history: &History, server: usize) -> bool {
        if history.servers.topology.down_shard == Some(server) {
            return false;
        }
        let primary = &mut self.primaries[server];
        (self.server, self.epoch) = (server, primary.take_hints(0).unwrap().epoch);
        let keys = primary.list_pending(100).unwrap();
        let mut journals = primary.read_journals(keys).unwrap().journals;
        history.trace(&format!("read {} journals on {server}", journals.len()));
        let has_pending = !journals.is_empty();
        for journal in &mut journals {
            redact_snapshot(&mut journal.snapshot, history.removed);
        }
        let renamed = journals.extract_if(.., |journal| journal.snapshot.is_renamed());
        self.tasks = vec![
            (0, Task::Sweep),
            (0, Task::ResolveRenames(renamed.collect())),
        ];
        journals.retain(|journal| journal.read_count > 0 && !journal.snapshot.awaits_predecessor());
        let second_half = journals.split_off(journals.len() / 2);
        (self.tasks).extend([(0, Task::Write(journals)), (1, Task::Write(second_half))]);
        self.tasks.retain(|(_, task)| {
            !matches!(task, Task::Write(journals) | Task::ResolveRenames(journals) if journals.is_empty())
        });
        has_pending
    }

    /// Returns the task that follows.
    fn run_task(
        &mut self,
        history: &mut History,
        writer: usize,
        task: Task,
    ) -> Result<Option<Task>> {
        let reconciler = Reconciler::new(Mode::Repair, Some(String::new()));
        let (report, next) = match task {
            Task::Write(journals) => {
                let summary = self.writers[writer]
                    .acquire()
                    .write_batch(&Vec::from_iter(&journals), 0)?;
                assert_eq!(summary.states.len(), journals.len());
                history.trace(&format!(
                    "write {:?}",
                    Vec::from_iter(journals.iter().map(|journal| &journal.account.name))
                ));
                return Ok(Some(Task::Acknowledge(journals, summary)));
            }
            Task::Acknowledge(journals, summary) => {
                history.trace("acknowledge");
                let backend = &mut self.create_backend(history, writer);
                let (snapshots, commit_id) =
                    (list_snapshots(&journals), summary.commit_id.unwrap());
                (
                    reconciler.acknowledge(backend, &snapshots, &summary.states, commit_id)?,
                    None,
                )
            }
            Task::ResolveRenames(journals) => {
                history.trace("resolve renames");
                let backend = &mut self.create_backend(history, writer);
                (
                    reconciler.resolve_renames(backend, &list_snapshots(&journals))?,
                    None,
                )
            }
            Task::Sweep => {
                history.trace(&format!("sweep {}", self.server));
                let mut journals = self.read_accounts();
                journals.retain(|journal| !journal.snapshot.is_renamed());
                let backend = &mut self.create_backend(history, writer);
                (
                    reconciler.check(backend, &list_snapshots(&journals))?,
                    Some(Task::Recover),
                )
            }
            Task::Recover => {
                let now_ms = self.primaries[self.server].get_time_ms();
                let policy = MissingPolicy::RecreateLost { epoch: self.epoch };
                let mut scan = AccountScan::new("", now_ms);
                loop {
                    let page = (self.writers[writer].acquire().connection)
                        .run(|sql| scan.read_page(sql))?;
                    if page.is_empty() {
                        return Ok(None);
                    }
                    let backend = &mut self.create_backend(history, writer);
                    let report = reconciler.check_existence(backend, &page, policy, now_ms)?;
                    backend
                        .history
                        .record_repairs(report.resolved.iter().map(|key| (key, "recreated")));
                }
            }
        };
        history.record_repairs(
            report
                .corrected
                .iter()
                .map(|(key, differences)| (key, differences)),
        );
        Ok(next)
    }

    /// Does what `audit --repair --trust-redis` does. Returns the accounts that still differ.
    pub fn trust_redis(&mut self, history: &mut History) -> Result<ReconcileReport> {
        let mut reconciler = Reconciler::new(Mode::Repair, None);
        reconciler.trust_redis();
        let mut total = ReconcileReport::default();
        for server in 0..SHARD_COUNT {
            self.server = server;
            let journals = self.read_accounts();
            let (backend, snapshots) = (
                &mut self.create_backend(history, 0),
                list_snapshots(&journals),
            );
            total
                .differing
                .extend(reconciler.check(backend, &snapshots)?.differing);
            reconciler.import_ids(backend, &snapshots)?;
        }
        reconciler.accept_loss(&mut self.create_backend(history, 0))?;
        Ok(total)
    }

    fn read_accounts(&mut self) -> Vec<Journal> {
        let primary = &mut self.primaries[self.server];
        let (_, keys) = primary.scan(0, ACCOUNT_TYPE).unwrap();
        primary.peek_journals(keys).unwrap().journals
    }

    fn create_backend<'a, 'h>(
        &'a mut self,
        history: &'a mut History<'h>,
        writer: usize,
    ) -> SimulatedBackend<'a, 'h> {
        SimulatedBackend {
            live: LiveBackend::new(&mut self.primaries[self.server], &self.writers[writer]),
            history,
            server: self.server,
            in_transaction: false,
        }
    }
}
