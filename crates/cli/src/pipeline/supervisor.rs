//! The event loop on the main thread. It starts and stops workers as the primaries change, and
//! decides when the sync exits.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use crossbeam_channel::{Sender, select, tick};
use log::{error, info, warn};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::discovery;
use super::drain::{IdleStreak, count_blocked_if_drained};
use super::events::{self, Event, EventSender, TopologyReport, WorkerId};
use super::pruner::Pruner;
use super::recent_accounts::RecentAccounts;
use super::settings::Settings;
use super::shutdown::{self, ShutdownGuard};
use super::worker::Worker;
use crate::mapping::CorrectionCause;
use crate::redis::{Primary, Topology};
use crate::store::WriterPool;
use crate::telemetry::{Health, LOST_COMMITS_MESSAGE, SyncLog, metrics_server};

const TICK_INTERVAL: Duration = Duration::from_millis(20);
/// How often the topology is refreshed, normally and when a primary may have been replaced.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const URGENT_REFRESH_INTERVAL: Duration = Duration::from_millis(100);
/// How long a batch in progress may take after a signal.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

struct WorkerHandle {
    id: WorkerId,
    idle_streak: Option<IdleStreak>,
    /// `None` once the worker has been asked to stop.
    shutdown: Option<ShutdownGuard>,
}

#[derive(Clone, Copy)]
enum StopReason {
    Signal,
    Drained { blocked_count: usize },
}

enum Refresh {
    Idle {
        finished_at: Option<Instant>,
    },
    /// A drain ends only if a refresh that began after it was detected finds the same primaries.
    InFlight {
        blocked_if_drained: Option<usize>,
    },
}

struct Supervisor {
    settings: Settings,
    events: EventSender,
    /// `None` during startup.
    pool: Option<WriterPool>,
    health: Health,
    log: SyncLog,
    recent_accounts: RecentAccounts,

    /// By the address of the primary.
    workers: BTreeMap<String, WorkerHandle>,
    next_generation: u64,
    refresh: Refresh,
    refresh_requests: Sender<()>,
    has_sentinels: bool,
    pruner_shutdown: Option<ShutdownGuard>,
    pruning_result: Option<Result<()>>,

    stop_reason: Option<StopReason>,
    shutdown_deadline: Option<Instant>,
}

/// Runs the sync until a signal, a fatal error or the end of a drain. `connect` runs on another
/// thread, so that signals and health checks are handled even while it blocks.
pub fn run(
    settings: Settings,
    connect: impl FnOnce() -> Result<(Topology, WriterPool)> + Send + 'static,
) -> Result<()> {
    let (events, receiver) = events::create_channel();
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    events.spawn("signal handler", move |events| {
        signals.forever().for_each(|_| events.send(Event::Signal));
    });
    if let Some(address) = &settings.listen_address {
        let events = events.clone();
        metrics_server::spawn(address, move || events.request(Event::GetHealth))?;
    }
    let (refresh_requests, requests) = crossbeam_channel::unbounded();
    events.spawn("discovery", |events| {
        discovery::run(connect, requests, events)
    });

    let mut supervisor = Supervisor::new(settings, events, refresh_requests);
    let ticks = tick(TICK_INTERVAL);
    loop {
        select! {
            recv(receiver) -> event => supervisor.handle_event(event?)?,
            recv(ticks) -> _ => supervisor.handle_tick(),
        }
        if let Some(result) = supervisor.take_exit_result() {
            return result;
        }
    }
}

impl Supervisor {
    fn new(settings: Settings, events: EventSender, refresh_requests: Sender<()>) -> Self {
        Self {
            log: create_log(&settings),
            settings,
            events,
            pool: None,
            health: Health::default(),
            recent_accounts: RecentAccounts::default(),
            workers: BTreeMap::new(),
            next_generation: 0,
            refresh: Refresh::Idle { finished_at: None },
            refresh_requests,
            has_sentinels: false,
            pruner_shutdown: None,
            pruning_result: None,
            stop_reason: None,
            shutdown_deadline: None,
        }
    }

    fn handle_event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Connected(result) => {
                let (pool, topology) = result?;
                self.start_threads(pool, topology);
            }
            Event::TopologyRefreshed(topology) => self.handle_topology(topology),
            Event::Signal => self.handle_signal(),
            Event::Panicked { thread_name } => bail!("the {thread_name} thread has panicked"),

            Event::WorkerStatus {
                worker,
                status,
                idle_streak,
            } => {
                if let Some(handle) = self.find_worker(&worker) {
                    handle.idle_streak = idle_streak;
                    self.health.primaries.insert(worker.address, status);
                }
            }
            Event::WorkerExited(worker) => self.workers.retain(|_, handle| handle.id != worker),
            Event::Committed {
                keys,
                inserted_count,
                duplicate_count,
            } => {
                self.health.inserted_count += inserted_count;
                self.health.duplicate_count += duplicate_count;
                let now = Instant::now();
                for key in keys {
                    self.recent_accounts.insert(key, now);
                }
            }
            Event::Reconciled {
                correction_count,
                has_lost_commits,
            } => {
                let has_lost_commits = has_lost_commits.unwrap_or(self.health.has_lost_commits);
                match (self.health.has_lost_commits, has_lost_commits) {
                    (false, true) => error!("{LOST_COMMITS_MESSAGE}"),
                    (true, false) => info!("the loss has been accepted, and corrections resume"),
                    _ => {}
                }
                self.health.has_lost_commits = has_lost_commits;
                self.health.correction_count += correction_count;
            }
            Event::Corrected {
                cause,
                name,
                differences,
            } => {
                self.health.drift_count += usize::from(cause == CorrectionCause::Drift);
                self.log.log_correction(cause, &name, &differences);
            }
            Event::Recovered { account_count } => self.health.recovered_count += account_count,
            Event::AccountLog(topic, message) => self.log.log_account_event(topic, &message),
            Event::MultiRowMatch(description) => self.log.log_multi_row_match(&description),

            Event::Pruned { entry_count } => self.health.pruned_count += entry_count,
            Event::PruningFailing(is_failing) => self.health.is_pruning_failing = is_failing,
            Event::PruningFinished(result) => self.pruning_result = Some(result),

            Event::GetHealth(reply) => _ = reply.send(self.health.clone()),
            Event::GetHasLostCommits(reply) => _ = reply.send(self.health.has_lost_commits),
            Event::GetRecentAccounts(reply) => {
                _ = reply.send(self.recent_accounts.list_oldest_first())
            }
        }
        Ok(())
    }

    /// Returns `None` for a worker that has been replaced.
    fn find_worker(&mut self, id: &WorkerId) -> Option<&mut WorkerHandle> {
        self.workers
            .get_mut(&id.address)
            .filter(|handle| handle.id == *id)
    }

    fn start_threads(&mut self, pool: WriterPool, topology: TopologyReport) {
        let addresses = list_addresses(&topology).join(", ");
        info!(
            "syncing Redis at {addresses} to {}, with {}",
            pool.database, pool.router
        );
        let database = pool.database.clone();
        self.pool = Some(pool);
        self.has_sentinels = topology.has_sentinels;
        // The first summary's rate must not include the startup time.
        self.log = create_log(&self.settings);
        if self.stop_reason.is_some() {
            return;
        }
        if let Some(retention) = self.settings.retention {
            let (guard, signal) = shutdown::create_channel();
            let pruner = Pruner {
                database,
                retention,
                is_single_pass: self.settings.is_draining,
                shutdown: signal,
            };
            self.events
                .spawn("pruner", move |events| pruner.run(events));
            self.pruner_shutdown = Some(guard);
        }
        self.assign_workers(topology.primaries);
    }

    /// Starts a worker for each new primary, and stops those whose primary is gone.
    fn assign_workers(&mut self, primaries: Vec<Primary>) {
        let Some(pool) = &self.pool else { return };
        let mut previous = std::mem::take(&mut self.workers);
        let primary_count = primaries.len();
        for primary in primaries {
            let address = primary.node.address();
            let handle = previous.remove(&address).unwrap_or_else(|| {
                let id = WorkerId {
                    address: address.clone(),
                    generation: self.next_generation,
                };
                self.next_generation += 1;
                let (guard, signal) = shutdown::create_channel();
                let worker = Worker::new(
                    id.clone(),
                    primary,
                    primary_count,
                    pool.clone(),
                    &self.settings,
                    self.events.clone(),
                    signal,
                );
                self.events.spawn("worker", |_| worker.run());
                WorkerHandle {
                    id,
                    idle_streak: None,
                    shutdown: Some(guard),
                }
            });
            self.health.primaries.entry(address.clone()).or_default();
            self.workers.insert(address, handle);
        }
        self.health
            .primaries
            .retain(|address, _| !previous.contains_key(address));
    }

    fn handle_tick(&mut self) {
        if self.pool.is_some() && self.stop_reason.is_none() {
            self.request_refresh_if_due();
            self.log.log_summary_if_due(&self.health);
        }
    }

    fn request_refresh_if_due(&mut self) {
        let Refresh::Idle { finished_at } = self.refresh else {
            return;
        };
        // Both maps have the same keys until the workers stop.
        let workers = self.workers.values().zip(self.health.primaries.values());
        let workers = workers.map(|(handle, status)| (handle.idle_streak, status.blocked_count));
        let blocked_if_drained =
            count_blocked_if_drained(workers).filter(|_| self.settings.is_draining);
        // A primary that Sentinel has demoted keeps responding, so no error would reveal that.
        let may_have_changed = self.has_sentinels
            || self
                .health
                .primaries
                .values()
                .any(|status| status.is_failing);
        let interval = if blocked_if_drained.is_some() || may_have_changed {
            URGENT_REFRESH_INTERVAL
        } else {
            REFRESH_INTERVAL
        };
        if finished_at.is_none_or(|finished_at| finished_at.elapsed() >= interval) {
            self.refresh = Refresh::InFlight { blocked_if_drained };
            _ = self.refresh_requests.send(());
        }
    }

    fn handle_topology(&mut self, topology: TopologyReport) {
        let finished_at = Some(Instant::now());
        let refresh = std::mem::replace(&mut self.refresh, Refresh::Idle { finished_at });
        if self.stop_reason.is_some() {
            return;
        }
        self.health.is_discovery_failing = !topology.is_complete;
        let addresses = list_addresses(&topology);
        if !addresses.iter().eq(self.workers.keys()) {
            info!("now syncing Redis at {}", addresses.join(", "));
            self.assign_workers(topology.primaries);
        } else if topology.is_complete
            && let Refresh::InFlight {
                blocked_if_drained: Some(blocked_count),
            } = refresh
        {
            self.shutdown_workers(StopReason::Drained { blocked_count });
        }
    }

    fn handle_signal(&mut self) {
        if self.shutdown_deadline.is_none() {
            info!("stopping");
            self.shutdown_deadline = Some(Instant::now() + SHUTDOWN_TIMEOUT);
            self.pruner_shutdown = None;
            self.shutdown_workers(StopReason::Signal);
        }
    }

    /// Each worker finishes its current transaction, and then reports its exit.
    fn shutdown_workers(&mut self, reason: StopReason) {
        self.stop_reason.get_or_insert(reason);
        for handle in self.workers.values_mut() {
            handle.shutdown.take();
        }
    }

    /// Returns the result of the sync once it is time to exit.
    fn take_exit_result(&mut self) -> Option<Result<()>> {
        let stop_reason = self.stop_reason?;
        if self
            .shutdown_deadline
            .is_some_and(|deadline| Instant::now() >= deadline)
        {
            warn!("abandoned the batch in progress, whose entries stay in Redis");
            return Some(self.check_interruption());
        }
        if self.pool.is_none() || !self.workers.is_empty() {
            return None;
        }
        let statuses = self.health.primaries.values();
        let section_problem = statuses.flat_map(|status| &status.section_problems).next();
        let result = match stop_reason {
            StopReason::Signal => self.check_interruption(),
            StopReason::Drained { .. } if self.health.has_lost_commits => {
                Err(anyhow!(LOST_COMMITS_MESSAGE))
            }
            StopReason::Drained { blocked_count: 0 } if let Some(problem) = section_problem => {
                Err(anyhow!("{problem}"))
            }
            StopReason::Drained { blocked_count: 0 } => match self.settings.retention {
                Some(_) => self.pruning_result.take()?,
                None => Ok(()),
            },
            StopReason::Drained { blocked_count } => Err(anyhow!(
                "the entries of {blocked_count} account(s) could not be stored or acknowledged"
            )),
        };
        self.log.log_final_summary(&self.health);
        Some(result)
    }

    /// A signal is a normal way to stop a service, but fails a drain.
    fn check_interruption(&self) -> Result<()> {
        ensure!(
            !self.settings.is_draining,
            "stopped before the journals were drained"
        );
        Ok(())
    }
}

fn create_log(settings: &Settings) -> SyncLog {
    SyncLog::new(Duration::from_secs(if settings.is_draining {
        2
    } else {
        60
    }))
}

fn list_addresses(topology: &TopologyReport) -> Vec<String> {
    topology
        .primaries
        .iter()
        .map(|primary| primary.node.address())
        .collect()
}
