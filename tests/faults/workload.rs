//! Concurrent clients that retry each call until it gets a reply, while the sync writes the
//! journals to SQL.

use std::sync::Arc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;
use redis::cluster::ClusterClient;
use redis::{ConnectionLike, RedisResult};
use test_support::{Client, Engine, Sentinel, format_reply, parse_command, wait_until};

use crate::invariants::FinalState;
use crate::request_generator::{self, Record, RequestGenerator};
use crate::sync_process::SyncProcess;

const WORKER_COUNT: u64 = 12;
/// Workers run at full speed for this many calls past `target_count`, which is when a test injects
/// its fault. They are then throttled, so that a long wait does not lengthen the final check.
const UNTHROTTLED_CALL_COUNT: usize = 500;

type Connection = Box<dyn ConnectionLike + Send>;

/// How clients locate the primary, given the port of a server.
#[derive(Clone, Copy)]
pub enum Endpoint {
    Direct(u16),
    Cluster(u16),
    Sentinel(u16),
}

impl Endpoint {
    pub fn connect(self) -> RedisResult<Connection> {
        Ok(match self {
            Self::Direct(port) => Box::new(Client::connect(port)?.0),
            Self::Cluster(port) => {
                let client = ClusterClient::builder([("127.0.0.1", port)]);
                Box::new(
                    client
                        .min_retry_wait(1)
                        .max_retry_wait(10)
                        .build()?
                        .get_connection()?,
                )
            }
            Self::Sentinel(port) => {
                let request = parse_command(&format!(
                    "SENTINEL GET-MASTER-ADDR-BY-NAME {}",
                    Sentinel::NAME
                ));
                let (_, primary): (String, u16) = request.query(&mut Client::connect(port)?.0)?;
                return Self::Direct(primary).connect();
            }
        })
    }
}

#[derive(Clone, Copy)]
pub struct ClientOptions {
    /// Whether counter writes use `ONCE`.
    pub use_receipts: bool,
    /// A `WAIT` or `WAITAOF` command that must confirm each call before it counts as completed.
    pub wait: Option<&'static str>,
    pub engine: Engine,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            use_receipts: true,
            wait: None,
            engine: Engine::Sqlite,
        }
    }
}

struct SharedState {
    options: ClientOptions,
    endpoint: Mutex<Endpoint>,
    completed_count: AtomicUsize,
    target_count: AtomicUsize,
    retry_count: AtomicUsize,
    is_stopping: AtomicBool,
}

impl SharedState {
    fn connect(&self) -> RedisResult<Connection> {
        let endpoint = *self.endpoint.lock().unwrap();
        endpoint.connect()
    }
}

/// Stops the workers on drop, including when a test panics.
struct Workers(Arc<SharedState>, Vec<JoinHandle<Vec<Record>>>);

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.is_stopping.store(true, SeqCst);
    }
}

pub struct Workload {
    shared: Arc<SharedState>,
    workers: Workers,
    pub sync_process: SyncProcess,
}

impl Workload {
    pub fn start(endpoint: Endpoint, options: ClientOptions) -> Self {
        let sync_process = SyncProcess::start(options.engine, endpoint);
        let (completed_count, target_count, retry_count, is_stopping) = Default::default();
        let shared = Arc::new(SharedState {
            options,
            endpoint: endpoint.into(),
            completed_count,
            target_count,
            retry_count,
            is_stopping,
        });
        let client = |seed: u64| RetryingClient {
            shared: shared.clone(),
            rng: Rng::with_seed(!seed),
            connection: None,
        };
        request_generator::create_initial_state(&mut client(WORKER_COUNT));
        let worker = |seed| {
            let (shared, mut generator) = (
                shared.clone(),
                RequestGenerator::new(client(seed), seed, options.use_receipts),
            );
            thread::spawn(move || {
                while !shared.is_stopping.load(SeqCst) {
                    generator.send_next_request();
                    if shared.completed_count.load(SeqCst)
                        > shared.target_count.load(SeqCst) + UNTHROTTLED_CALL_COUNT
                    {
                        thread::sleep(Duration::from_millis(50));
                    }
                }
                generator.records
            })
        };
        let workers = Workers(shared.clone(), (0..WORKER_COUNT).map(worker).collect());
        Self {
            shared,
            workers,
            sync_process,
        }
    }

    /// Waits until `calls` more calls have completed.
    pub fn wait_for_calls(&self, calls: usize) {
        let target = self.shared.completed_count.load(SeqCst) + calls;
        self.shared.target_count.store(target, SeqCst);
        wait_until("the workload has completed more calls", || {
            assert!(
                !self.workers.1.iter().any(JoinHandle::is_finished),
                "a worker has failed"
            );
            self.shared.completed_count.load(SeqCst) >= target
        });
    }

    /// Waits until a fault makes a worker retry.
    pub fn wait_for_retry(&self) {
        let before = self.shared.retry_count.load(SeqCst);
        wait_until("a worker has retried", || {
            self.shared.retry_count.load(SeqCst) > before
        });
    }

    /// Redirects the workers to `endpoint`, and restarts the sync against it.
    pub fn redirect(&mut self, endpoint: Endpoint) {
        *self.shared.endpoint.lock().unwrap() = endpoint;
        self.sync_process.restart(endpoint);
    }

    pub fn stop(mut self) -> FinalState {
        self.shared.is_stopping.store(true, SeqCst);
        let records = self
            .workers
            .1
            .drain(..)
            .flat_map(|worker| worker.join().unwrap())
            .collect();
        let billed = self.sync_process.drain();
        FinalState::read(records, billed, &mut *self.shared.connect().unwrap())
    }
}

/// One worker's connection.
pub struct RetryingClient {
    shared: Arc<SharedState>,
    rng: Rng,
    connection: Option<Connection>,
}

pub struct Response {
    pub reply: String,
    /// Whether an earlier attempt failed with an unknown outcome.
    pub hit_fault: bool,
}

impl RetryingClient {
    /// Sends `line` until it gets a reply. Also discards 10% of replies and retries, to simulate
    /// loss.
    pub fn send(&mut self, line: &str) -> Response {
        let mut hit_fault = false;
        let mut reply = None;
        for _ in 0..if self.rng.u8(0..10) == 0 { 2 } else { 1 } {
            wait_until(line, || {
                reply = self.attempt(line);
                if reply.is_none() {
                    (self.connection, hit_fault) = (None, true);
                    self.shared.retry_count.fetch_add(1, SeqCst);
                }
                reply.is_some()
            });
        }
        self.shared.completed_count.fetch_add(1, SeqCst);
        Response {
            reply: reply.unwrap(),
            hit_fault,
        }
    }

    fn attempt(&mut self, line: &str) -> Option<String> {
        const TRANSIENT_ERRORS: [&str; 7] = [
            "LOADING",
            "READONLY",
            "OOM",
            "TRYAGAIN",
            "CLUSTERDOWN",
            "MOVED",
            "ASK",
        ];
        if self.connection.is_none() {
            self.connection = self.shared.connect().ok();
        }
        let connection = self.connection.as_mut()?;
        let mut call = |line: &str| match connection.req_command(&parse_command(line)) {
            Ok(reply) => Some(format_reply(&reply)),
            // A cluster connection returns server errors as `Err`.
            Err(error) => error.code().map(String::from),
        };
        let reply = call(line).filter(|reply| {
            !TRANSIENT_ERRORS
                .iter()
                .any(|error| reply.starts_with(error))
        })?;
        if let Some(wait) = self.shared.options.wait {
            call(wait).filter(|confirmations| confirmations.starts_with('1'))?;
        }
        Some(reply)
    }
}
