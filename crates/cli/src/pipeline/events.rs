//! The messages that other threads send to the supervisor.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use crossbeam_channel::{Receiver, Sender};

use super::drain::IdleStreak;
use crate::mapping::CorrectionCause;
use crate::redis::{Keys, Primary};
use crate::store::WriterPool;
use crate::telemetry::{Health, LogTopic, PrimaryStatus};

/// Distinguishes a worker from an earlier one for the same address that has yet to exit.
#[derive(Clone, PartialEq)]
pub struct WorkerId {
    pub address: String,
    pub generation: u64,
}

pub struct TopologyReport {
    pub primaries: Vec<Primary>,
    pub has_sentinels: bool,
    /// Whether discovery succeeded, and every slot has a primary.
    pub is_complete: bool,
}

pub enum Event {
    /// Startup has finished.
    Connected(anyhow::Result<(WriterPool, TopologyReport)>),
    TopologyRefreshed(TopologyReport),
    /// SIGTERM or SIGINT.
    Signal,
    Panicked {
        thread_name: &'static str,
    },

    WorkerStatus {
        worker: WorkerId,
        status: PrimaryStatus,
        idle_streak: Option<IdleStreak>,
    },
    WorkerExited(WorkerId),
    Committed {
        keys: Keys,
        inserted_count: usize,
        duplicate_count: usize,
    },
    Reconciled {
        correction_count: usize,
        /// `None` if the check has no current evidence.
        has_lost_commits: Option<bool>,
    },
    Corrected {
        cause: CorrectionCause,
        name: String,
        differences: String,
    },
    Recovered {
        account_count: usize,
    },
    AccountLog(LogTopic, String),
    MultiRowMatch(String),

    Pruned {
        entry_count: usize,
    },
    PruningFailing(bool),
    /// The single pass of a drain has ended.
    PruningFinished(anyhow::Result<()>),

    GetHealth(Sender<Health>),
    GetHasLostCommits(Sender<bool>),
    /// The reply has the least recently stored account first.
    GetRecentAccounts(Sender<Keys>),
}

#[derive(Clone)]
pub struct EventSender(Sender<Event>);

pub fn create_channel() -> (EventSender, Receiver<Event>) {
    let (sender, receiver) = crossbeam_channel::unbounded();
    (EventSender(sender), receiver)
}

impl EventSender {
    pub fn send(&self, event: Event) {
        // This fails only once the supervisor has returned and the process is exiting.
        _ = self.0.send(event);
    }

    /// Waits for the supervisor's reply. Returns `None` if the supervisor has returned.
    pub fn request<T>(&self, create_event: fn(Sender<T>) -> Event) -> Option<T> {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        self.send(create_event(sender));
        receiver.recv().ok()
    }

    pub fn log(&self, topic: LogTopic, message: String) {
        self.send(Event::AccountLog(topic, message));
    }

    /// Runs `body` on a new thread, and reports a panic as an event.
    pub fn spawn(&self, thread_name: &'static str, body: impl FnOnce(&Self) + Send + 'static) {
        let events = self.clone();
        thread::spawn(move || {
            if catch_unwind(AssertUnwindSafe(|| body(&events))).is_err() {
                events.send(Event::Panicked { thread_name });
            }
        });
    }
}
