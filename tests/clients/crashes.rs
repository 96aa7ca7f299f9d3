//! The Go example keeps MySQL exact while every process is killed under load.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use quota_core::keys;
use test_support::{Cluster, Config, Database, Server, TEST_TIMEOUT, wait_until};

use crate::service::{Response, Service, send_post};
use crate::{start_mysql, start_program};

const DURABLE_CONFIG: &str = "appendonly yes\nappendfsync always";
const ID_RETENTION: Duration = Duration::from_secs(5);
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const TOP_UP: i64 = 100;

/// One group of users is active while the accounts of the other reach their idle timeout.
const GROUPS: [[usize; 4]; 2] = [[0, 1, 2, 3], [4, 5, 6, 7]];
const NO_GROUP: usize = GROUPS.len();

/// The responses that the clients received for one user.
#[derive(Default)]
struct Ledger {
    webhook_count: i64,
    accepted_amount: i64,
    /// Idempotency does not cover a retry later than `ID_RETENTION`, which a slow machine can
    /// cause. Redis may then reject a request that it had accepted.
    late_rejections: Vec<(String, i64)>,
}

impl Ledger {
    /// Each payment's webhook is delivered twice.
    fn get_total(&self) -> i64 {
        (self.webhook_count + 1) / 2 * TOP_UP
    }
}

#[derive(Default)]
struct Clients {
    port: u16,
    busy_group: AtomicUsize,
    ledgers: Mutex<[Ledger; 8]>,
    response_count: AtomicUsize,
    rejection_count: AtomicUsize,
    retry_count: AtomicUsize,
}

impl Clients {
    fn run_worker(&self, seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for request in 0.. {
            let Some(group) = GROUPS.get(self.busy_group.load(Relaxed)) else {
                return;
            };
            let (user, n) = (group[rng.usize(..group.len())], rng.i64(1..40));
            let id = format!("{seed}-{request}");
            match rng.u8(..5) {
                0 => self.top_up(user),
                1 if self.send_with_retries("reserve", user, n, &id).0.is_none() => {}
                1 => self.spend("settle", user, rng.i64(0..=n), id),
                _ => self.spend("debit", user, n, id),
            }
            thread::sleep(Duration::from_millis(rng.u64(..20)));
        }
    }

    fn top_up(&self, user: usize) {
        let payment = {
            let ledger = &mut self.ledgers.lock().unwrap()[user];
            ledger.webhook_count += 1;
            format!("{user}-{}", ledger.get_total())
        };
        self.send_with_retries("top-up", user, TOP_UP, &payment)
            .0
            .unwrap();
    }

    fn spend(&self, action: &str, user: usize, n: i64, id: String) {
        let (available, is_late) = self.send_with_retries(action, user, n, &id);
        let ledger = &mut self.ledgers.lock().unwrap()[user];
        ledger.accepted_amount += available.map_or(0, |_| n);
        if is_late && available.is_none() {
            ledger.late_rejections.push((id, n));
        }
    }

    /// Retries a request until it gets a response. Returns the available amount, or `None` if it
    /// was rejected, and whether a retry exceeded `ID_RETENTION`.
    fn send_with_retries(
        &self,
        action: &str,
        user: usize,
        n: i64,
        id: &str,
    ) -> (Option<i64>, bool) {
        let start = Instant::now();
        let mut is_retry = false;
        let available = loop {
            match send_post(self.port, &format!("/{action}/{user}/1/{n}/{id}")) {
                Response::Accepted(available) => break Some(available),
                Response::Rejected => break None,
                Response::Unknown(reason) => {
                    assert!(start.elapsed() < 2 * TEST_TIMEOUT, "{reason}")
                }
            }
            is_retry = true;
            thread::sleep(Duration::from_millis(20));
        };
        self.response_count.fetch_add(1, Relaxed);
        self.rejection_count
            .fetch_add(available.is_none().into(), Relaxed);
        self.retry_count.fetch_add(is_retry.into(), Relaxed);
        (available, is_retry && start.elapsed() >= ID_RETENTION)
    }

    fn wait_for_progress(&self) {
        let target_count = self.response_count.load(Relaxed) + 200;
        wait_until("requests are answered", || {
            self.response_count.load(Relaxed) >= target_count
        });
    }

    /// Switches the active group, and returns the previous one.
    fn switch_groups(&self) -> [usize; 4] {
        GROUPS[self.busy_group.fetch_xor(1, Relaxed)]
    }
}

/// Stops the clients on drop, including when the test panics.
struct StopGuard<'a>(&'a Clients);

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        self.0.busy_group.store(NO_GROUP, Relaxed);
    }
}

fn wait_until_deleted(nodes: &[Server], key: &str) {
    let mut nodes: Vec<_> = nodes.iter().map(Server::client).collect();
    wait_until(&format!("idle account {key} is deleted"), || {
        nodes
            .iter_mut()
            .any(|node| node.call(&format!("EXISTS {key}")) == "0")
    });
}

fn wait_until_group_deleted(nodes: &[Server], group: [usize; 4]) {
    group
        .iter()
        .for_each(|user| wait_until_deleted(nodes, &keys::remain(*user as i64, 1)));
}

fn assert_exact_after_kills(mut nodes: Vec<Server>) {
    let mut database = start_mysql();
    let flags = format!("-remember={ID_RETENTION:?} -idle={IDLE_TIMEOUT:?}");
    let mut service = Service::start(&nodes, &database, &flags);
    let mut sync = start_program("sync", &nodes[0], &database);
    let clients = Clients {
        port: service.port,
        ..Clients::default()
    };

    thread::scope(|scope| {
        let clients = &clients;
        let _stop = StopGuard(clients);
        for seed in 0..8 {
            scope.spawn(move || clients.run_worker(seed));
        }
        let mut kill_service = || {
            clients.wait_for_progress();
            service.restart();
        };
        (0..3).for_each(|_| kill_service());

        // While the sync is down, accounts with pending entries must outlive the empty canary
        // account. Otherwise their next load would restore spent credit.
        sync.kill();
        clients.wait_for_progress();
        clients.switch_groups();
        let open = format!(
            "QUOTA.OPEN canary IDLE {}",
            (ID_RETENTION + IDLE_TIMEOUT).as_secs()
        );
        assert!(nodes.iter().any(|node| node.client().call(&open) == "0 0"));
        wait_until_deleted(&nodes, "canary");
        let idle_group = clients.switch_groups();
        clients.wait_for_progress();
        sync = start_program("sync", &nodes[0], &database);
        wait_until_group_deleted(&nodes, idle_group);

        // The group whose accounts were deleted becomes active while MySQL is down.
        database.kill();
        let idle_group = clients.switch_groups();
        database.restart();
        clients.wait_for_progress();
        wait_until_group_deleted(&nodes, idle_group);

        clients.switch_groups();
        for _ in 0..2 {
            clients.wait_for_progress();
            nodes.iter_mut().for_each(Server::restart);
            kill_service();
        }
        clients.wait_for_progress();
    });

    for mut node in nodes.iter().map(Server::client) {
        wait_until("the sync has caught up", || {
            node.get_info_integer("quota_entries_waiting") == 0
        });
    }
    for (user, ledger) in clients.ledgers.lock().unwrap().iter().enumerate() {
        let remaining = assert_row_matches_ledger(&database, user, ledger);
        wait_until("Redis agrees with the row", || {
            clients.send_with_retries("debit", user, 0, "last").0 == Some(remaining)
        });
    }
    start_program("audit", &nodes[0], &database).expect_exit_code(0);
    assert!(clients.rejection_count.load(Relaxed) > 0 && clients.retry_count.load(Relaxed) > 0);
}

/// Asserts that the SQL row of `user` matches `ledger`, and returns its remaining credit.
fn assert_row_matches_ledger(database: &Database, user: usize, ledger: &Ledger) -> i64 {
    let was_billed = |id: &str| {
        database.query(&format!(
            "SELECT COUNT(*) FROM quota_entries WHERE request_id = '{id}'"
        ))
    };
    let billed_rejections = ledger
        .late_rejections
        .iter()
        .filter(|(id, _)| was_billed(id) != "0");
    let used = ledger.accepted_amount + billed_rejections.map(|(_, n)| n).sum::<i64>();
    let total = ledger.get_total();
    let row = database.query(&format!(
        "SELECT total, used FROM quota WHERE user_id = {user}"
    ));
    assert_eq!(row, format!("{total}|{used}"), "user {user}");
    assert!(
        (1..=total).contains(&used),
        "user {user} used {used} of {total}"
    );
    total - used
}

#[test]
fn go_service_stays_exact_on_a_standalone_server() {
    assert_exact_after_kills(vec![Config::new(DURABLE_CONFIG).start()]);
}

#[test]
fn go_service_stays_exact_on_a_cluster() {
    assert_exact_after_kills(Cluster::start(&Config::new(DURABLE_CONFIG), 3).nodes);
}
