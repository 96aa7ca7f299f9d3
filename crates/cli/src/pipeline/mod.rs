//! A running sync: read entries, store those that SQL lacks, commit, and only then acknowledge.
//!
//! The process has no state of its own, so it may stop at any point. Unacknowledged entries are
//! read again, and SQL detects the duplicates.
//!
//! Threads do blocking I/O, and share nothing but channels and the pool of SQL writers:
//!
//! - The supervisor runs on the main thread and never waits for a server. It owns the health state
//!   and the per-account log, which every other thread reaches by sending it an event.
//! - Each primary has a worker, so a frozen primary delays no other. It starts a thread for
//!   each partition that it writes. A thread leases a SQL writer from the pool for one statement
//!   or one transaction.
//! - Topology discovery, the pruner, the signal handler and the metrics server have a thread each,
//!   and so has each primary's sweep of counters.
//! - The supervisor stops a thread by closing its shutdown channel.

mod backend;
mod batch_queue;
mod counter_sweep;
mod discovery;
mod drain;
mod events;
mod pruner;
mod recent_accounts;
mod reconciliation;
mod recovery;
mod retry_queue;
mod scheduler;
mod settings;
mod shutdown;
mod supervisor;
mod worker;

pub use self::backend::LiveBackend;
pub use self::settings::Settings;
pub use self::supervisor::run;
