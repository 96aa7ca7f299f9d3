//! The service, and its log of acknowledged calls, from which every bill and balance follows.

use fastrand::Rng;
use test_support::{Client, wait_until};

use super::servers::{SLOT_COUNT, Servers};

/// It is used last, and never runs out.
const PLAN_TOTAL: i64 = 100_000;
/// The total of an account that is opened under the former key of a renamed one.
const TRIAL_TOTAL: i64 = 7;
/// By slot.
const PLANS: [Plan; SLOT_COUNT] = [Plan::Fixed, Plan::Fixed, Plan::Rollover, Plan::Idle];

/// Runs a SQL query that returns one integer.
pub type Query<'a> = &'a dyn Fn(&str) -> i64;

#[derive(Clone, Copy, PartialEq)]
enum Plan {
    Fixed,
    /// It renews daily, and carries everything.
    Rollover,
    /// The account idles out within a day, and the service then loads a full plan.
    Idle,
}

pub struct ClientLog {
    customers: [Customer; SLOT_COUNT],
    /// The accounts that get no more requests: the keys of each, its bill and its balance. The bill of
    /// a former key is part of its customer's.
    retired: Vec<(Vec<String>, Option<i64>, i64)>,
    last_number: i64,
}

struct Customer {
    plan: Plan,
    /// Every key that the account has had, the current one last.
    keys: Vec<String>,
    bill: i64,
    balance: i64,
    remember_seconds: i64,
    /// The calls of the current day.
    calls: Vec<Call>,
    /// How many of them SQL had at the last check.
    durable_count: usize,
    has_checked_account: bool,
}

struct Call {
    /// The command, with `#` for the key.
    command: String,
    /// A table and a condition, which select a row once SQL has stored the call.
    stored_rows: String,
    /// The id and amount of a charge that has no refund yet.
    refundable: Option<(String, i64)>,
}

impl Customer {
    fn new(slot: usize, number: i64) -> Self {
        Self {
            plan: PLANS[slot],
            keys: vec![format!("{slot}:{number}")],
            bill: 0,
            balance: PLAN_TOTAL,
            remember_seconds: 3600,
            calls: Vec::new(),
            durable_count: 0,
            has_checked_account: false,
        }
    }

    fn get_key(&self) -> &str {
        self.keys.last().unwrap()
    }

    /// After -1, opens the account, grants its plan "from now", and repeats `command`.
    fn send(&self, redis: &mut Client, command: &str, number: i64) -> String {
        let key = self.get_key();
        let reply = redis.call(&command.replace('#', key));
        if !reply.starts_with("-1 ") {
            return reply;
        }
        let from = redis.get_time_ms() / 1000 - 3600 - number;
        let (settings, terms) = match self.plan {
            Plan::Fixed => ("", format!("FROM {from} EVERY 100 YEARS")),
            Plan::Rollover => ("", format!("FROM {from} EVERY 1 DAY ROLLOVER 1000000000")),
            Plan::Idle => ("IDLE 3600", String::new()),
        };
        redis.call(&format!("QUOTA.OPEN {key} JOURNAL {settings}"));
        redis.call(&format!(
            "QUOTA.GRANT {key} plan {PLAN_TOTAL} {terms} PRIORITY 9"
        ));
        redis.call(&command.replace('#', key))
    }

    fn ensure_open(&self, redis: &mut Client, number: i64) {
        // A write, so that an old copy of the account does not idle out afterwards.
        self.send(redis, "QUOTA.RESERVE # 0 probe 60", number);
        self.send(redis, "QUOTA.RELEASE # probe", number);
    }

    /// Logs a new call, and returns its command.
    fn create_call(&mut self, random: &mut Rng, number: i64) -> String {
        let (choice, amount) = (random.u8(..6), random.i64(1..100));
        let refund = (random.choice(&mut self.calls))
            .filter(|_| choice == 0)
            .and_then(|call| call.refundable.take());
        let mut refundable = None;
        let (command, stored_rows, cost) = if let Some((id, cost)) = refund {
            let rows = format!("quota_entries WHERE request_id = '{id}' AND kind = 'refund'");
            (
                format!("QUOTA.REFUND # {} {id}", amount.min(cost)),
                rows,
                -amount.min(cost),
            )
        } else if choice == 1 && self.plan != Plan::Idle {
            self.balance += amount;
            let rows = format!("quota_grant_versions WHERE grant_name = 'pay{number}'");
            (format!("QUOTA.GRANT # pay{number} {amount}"), rows, 0)
        } else {
            refundable = Some((format!("r{number}"), amount));
            let name = if choice % 2 == 0 { "CHARGE" } else { "SETTLE" };
            let rows = format!("quota_entries WHERE request_id = 'r{number}'");
            (format!("QUOTA.{name} # {amount} r{number}"), rows, amount)
        };
        (self.bill, self.balance) = (self.bill + cost, self.balance - cost);
        self.calls.push(Call {
            command: command.clone(),
            stored_rows,
            refundable,
        });
        command
    }

    /// Repeats every call, as clients do that cannot know what Redis has lost.
    fn retry(&self, redis: &mut Client, query: Query) -> Result<(), String> {
        let key = self.get_key();
        if self.has_checked_account && redis.call(&format!("EXISTS {key}")) == "0" {
            return Err(format!("{key} was not recovered"));
        }
        self.ensure_open(redis, 0);
        for (index, call) in self.calls.iter().enumerate() {
            let reply = self.send(redis, &call.command, 0);
            let is_stored = || {
                index < self.durable_count
                    || query(&format!("SELECT count(*) FROM {}", call.stored_rows)) > 0
            };
            if !reply.starts_with("1 ") && is_stored() {
                return Err(format!(
                    "{key} replied {reply} to a retry of {}",
                    call.command
                ));
            }
        }
        Ok(())
    }
}

impl ClientLog {
    pub fn new() -> Self {
        Self {
            customers: std::array::from_fn(|slot| Customer::new(slot, 0)),
            retired: Vec::new(),
            last_number: 0,
        }
    }

    /// Returns a description of the request.
    pub fn send_request(&mut self, servers: &mut Servers, random: &mut Rng) -> String {
        self.last_number += 1;
        let customer = &mut self.customers[random.usize(..SLOT_COUNT)];
        let Some(redis) = servers.route(customer.get_key(), random.bool()) else {
            return "no request, as the shard is down".into();
        };
        let command = match random.choice(&customer.calls) {
            Some(call) if random.u8(..5) == 0 => call.command.clone(),
            _ => customer.create_call(random, self.last_number),
        };
        let reply = customer.send(redis, &command, self.last_number);
        format!("{} -> {reply}", command.replace('#', customer.get_key()))
    }

    /// Makes a change that no client retries: a `CLOSE`, `RENAME`, `COPY` or change of settings.
    /// Every shard must be up, and have lost nothing. Returns the commands.
    pub fn change_account(&mut self, servers: &mut Servers, random: &mut Rng) -> String {
        self.last_number += 1;
        let (slot, number) = (random.usize(..SLOT_COUNT), self.last_number);
        let customer = &mut self.customers[slot];
        let (key, new_key) = (customer.get_key().to_owned(), format!("{slot}:{number}"));
        let redis = servers.route(&key, false).unwrap();
        customer.ensure_open(redis, number);
        let script = match (random.u8(..6), customer.plan) {
            (0, _) => {
                let closed = std::mem::replace(customer, Customer::new(slot, number));
                self.retired.push((closed.keys, Some(closed.bill), 0));
                format!("QUOTA.CLOSE {key} -> 0 0")
            }
            (1, Plan::Fixed) => {
                let balance = redis.query(&format!("QUOTA.REMAINGET {key}"));
                self.retired.push((vec![new_key.clone()], Some(0), balance));
                format!("COPY {key} {new_key} -> 1")
            }
            (choice @ 2..5, Plan::Fixed | Plan::Rollover) => {
                customer.keys.push(new_key.clone());
                let mut script = format!("RENAME {key} {new_key} -> OK");
                if choice > 2 {
                    script += &format!(
                        "\nQUOTA.OPEN {key} JOURNAL -> 0 0
                         QUOTA.GRANT {key} trial {TRIAL_TOTAL} -> 0 {TRIAL_TOTAL}"
                    );
                }
                let balance = if choice > 2 { TRIAL_TOTAL } else { 0 };
                self.retired.push((vec![key], None, balance));
                script
            }
            _ => {
                customer.remember_seconds += 1;
                format!(
                    "QUOTA.OPEN {key} REMEMBER {} -> 0 ...",
                    customer.remember_seconds
                )
            }
        };
        // A removed safeguard can cause other replies, which the next check then detects.
        _ = redis.check_replies(&script);
        script
    }

    /// Call this when every call is in SQL, and the clock has then advanced by a day.
    pub fn start_day(&mut self, servers: &mut Servers) {
        for customer in &mut self.customers {
            (customer.calls, customer.durable_count) = (Vec::new(), 0);
            match customer.plan {
                Plan::Fixed => {}
                Plan::Rollover => customer.balance += PLAN_TOTAL,
                Plan::Idle => {
                    let redis = servers.route(customer.get_key(), false).unwrap();
                    let exists = format!("EXISTS {}", customer.get_key());
                    wait_until("the account idles out", || redis.call(&exists) == "0");
                    (customer.balance, customer.remember_seconds) = (PLAN_TOTAL, 3600);
                    customer.ensure_open(redis, 0);
                }
            }
        }
    }

    /// The service of an idle account opens it again, because an old copy idles out at once.
    pub fn reopen_idle_accounts(&self, servers: &mut Servers) {
        for customer in (self.customers.iter()).filter(|customer| customer.plan == Plan::Idle) {
            customer.ensure_open(servers.route(customer.get_key(), false).unwrap(), 0);
        }
    }

    pub fn retry_all(&self, servers: &mut Servers, query: Query) -> Result<(), String> {
        let retry = |customer: &Customer| {
            customer.retry(servers.route(customer.get_key(), false).unwrap(), query)
        };
        self.customers.iter().try_for_each(retry)
    }

    /// Checks every bill, balance and setting. From then on, SQL must retain all calls so far.
    pub fn check_accounts(&mut self, servers: &mut Servers, query: Query) -> Result<(), String> {
        let open = self.customers.iter();
        let open = open.map(|customer| (&customer.keys, Some(customer.bill), customer.balance));
        let retired = (self.retired.iter()).map(|(keys, bill, balance)| (keys, *bill, *balance));
        for (keys, bill, balance) in open.chain(retired) {
            let key = keys.last().unwrap();
            let billed = bill.map(|_| {
                let keys = keys.join("', '");
                query(&format!(
                    "SELECT sum(used) FROM quota_usage WHERE account IN ('{keys}')"
                ))
            });
            let redis = servers.route(key, false).unwrap();
            let available: Option<i64> = redis.query(&format!("QUOTA.REMAINGET {key}"));
            if (billed, available.unwrap_or(0)) != (bill, balance) {
                return Err(format!(
                    "{key} is billed {billed:?} and has {available:?}, expected {bill:?} and {balance}"
                ));
            }
        }
        for customer in &mut self.customers {
            let (key, seconds) = (customer.get_key(), customer.remember_seconds);
            let script = format!("QUOTA.SHOW {key} -> ...remember {seconds} ...");
            servers.route(key, false).unwrap().check_replies(&script)?;
            (customer.durable_count, customer.has_checked_account) = (customer.calls.len(), true);
        }
        Ok(())
    }
}
