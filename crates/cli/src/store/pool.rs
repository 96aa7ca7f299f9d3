//! Lends SQL writers to threads, and connects further ones while all are in use.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::writer::SqlWriter;
use super::writer_state::SharedWriterState;
use crate::mapping::Router;
use crate::sql::Address;
use crate::telemetry::ErrorLogThrottle;

/// The delay after the database has rejected a further connection.
const CONNECT_BACKOFF: Duration = Duration::from_secs(5);
/// A further connection is closed after this long without use, because nothing pings it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Clones share the same writers.
#[derive(Clone)]
pub struct WriterPool {
    pub database: Address,
    pub router: Arc<Router>,
    pub max_writer_count: usize,
    pub shared_state: Arc<SharedWriterState>,
    writers: Arc<Mutex<Writers>>,
    released: Arc<Condvar>,
}

struct Writers {
    /// A stack, so that a light load uses only one connection.
    idle: Vec<SqlWriter>,
    /// At least one writer is always idle or leased. It reconnects and logs during an outage.
    disconnected: Vec<SqlWriter>,
    next_connect_at: Instant,
    connect_log: ErrorLogThrottle,
    /// As of the last release.
    is_database_available: bool,
}

/// Returns the writer to its pool when dropped.
pub struct WriterLease<'a> {
    writer: Option<SqlWriter>,
    pool: &'a WriterPool,
}

impl WriterPool {
    /// A pool of one.
    pub fn new(writer: SqlWriter) -> Self {
        Self::with_max_writers(writer, 1)
    }

    pub fn with_max_writers(writer: SqlWriter, max_writer_count: usize) -> Self {
        let database = writer.connection.address.clone();
        let disconnected = (1..max_writer_count).map(|_| writer.clone_disconnected());
        Self {
            router: writer.router.clone(),
            max_writer_count,
            shared_state: writer.shared_state.clone(),
            writers: Arc::new(Mutex::new(Writers {
                disconnected: disconnected.collect(),
                idle: vec![writer],
                next_connect_at: Instant::now(),
                connect_log: ErrorLogThrottle::new(format!("connecting a writer to {database}")),
                is_database_available: true,
            })),
            released: Arc::default(),
            database,
        }
    }

    /// Blocks until a writer is idle. A thread must not hold two leases.
    pub fn acquire(&self) -> WriterLease<'_> {
        let mut writers = self.lock_writers();
        loop {
            if let Some(writer) = writers.idle.pop() {
                return self.lease(writer);
            }
            let may_connect =
                writers.is_database_available && Instant::now() >= writers.next_connect_at;
            let Some(mut writer) = writers.disconnected.pop_if(|_| may_connect) else {
                writers = (self.released.wait(writers)).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(writers);
            let result = writer.connection.connect().map_err(|error| {
                format!("{}: cannot connect another writer: {error}", self.database)
            });
            writers = self.lock_writers();
            if writers.connect_log.record(result).is_some() {
                return self.lease(writer);
            }
            writers.next_connect_at = Instant::now() + CONNECT_BACKOFF;
            writers.disconnected.push(writer);
        }
    }

    /// Never waits for a writer that is in use.
    pub fn is_database_available(&self) -> bool {
        let mut writers = self.lock_writers();
        let Some(writer) = writers.idle.pop() else {
            return writers.is_database_available;
        };
        writers.disconnect_idle(IDLE_TIMEOUT);
        drop(writers);
        self.lease(writer).connection.check_availability()
    }

    fn lease(&self, writer: SqlWriter) -> WriterLease<'_> {
        WriterLease {
            writer: Some(writer),
            pool: self,
        }
    }

    fn release(&self, writer: SqlWriter) {
        let mut writers = self.lock_writers();
        writers.is_database_available = !writer.connection.has_failed();
        if !writers.is_database_available {
            // The cause has probably broken the other connections too.
            writers.disconnect_idle(Duration::ZERO);
        }
        writers.idle.push(writer);
        self.released.notify_all();
    }

    fn lock_writers(&self) -> MutexGuard<'_, Writers> {
        self.writers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Writers {
    fn disconnect_idle(&mut self, min_idle_time: Duration) {
        let is_expired =
            |writer: &mut SqlWriter| writer.connection.get_idle_time() >= min_idle_time;
        for mut writer in self.idle.extract_if(.., is_expired) {
            writer.connection.disconnect();
            self.disconnected.push(writer);
        }
    }
}

impl Deref for WriterLease<'_> {
    type Target = SqlWriter;

    fn deref(&self) -> &SqlWriter {
        self.writer.as_ref().expect("present until dropped")
    }
}

impl DerefMut for WriterLease<'_> {
    fn deref_mut(&mut self) -> &mut SqlWriter {
        self.writer.as_mut().expect("present until dropped")
    }
}

impl Drop for WriterLease<'_> {
    fn drop(&mut self) {
        if let Some(writer) = self.writer.take() {
            self.pool.release(writer);
        }
    }
}
