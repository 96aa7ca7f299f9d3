//! Tests of `docs/recipes.md`. The commands are read from that page, so the two cannot diverge. The
//! examples' own tests cover the quota that is stored in SQL.

mod combinations;
mod inboxes;
mod races;
mod sql;

use std::collections::HashMap;
use std::sync::Barrier;
use std::thread;

use redis::{FromRedisValue, Value};
use test_support::{Client, Server};

const PAGE: &str = include_str!("../../../docs/recipes.md");

/// The subscription time and the next renewal time that the page uses.
const SUBSCRIBED: &str = "2025-01-15T00:00Z";
const RENEWS: &str = "4103654400";
const BEFORE_RENEWAL: &str = "4103654399";

/// Each recipe is the first command on the page that contains this substring.
const PLAN: &str = "ada plan 1000";
const ROLLOVER: &str = "ROLLOVER";
const PACK: &str = "pay-81 500";
const CHARGEBACK: &str = "pay-81 0";
const UPGRADE: &str = "ada pro";
const DOWNGRADE: &str = "VERSION 2";
const ROLLOVER_UPGRADE: &str = "ada plan 5000";
const PAID: &str = "VERSION 4103654400";
const OVERAGE: &str = "ada overage";
const METERED: &str = "ada metered";
const RESET: &str = "goodwill";
const LATE_REFUND: &str = "refund-req-1";

const DAY_SECONDS: i64 = 86_400;
const WORKER_COUNT: usize = 8;

type Fields = HashMap<String, Value>;

fn list_documented_calls() -> impl Iterator<Item = String> {
    let indented = PAGE.lines().filter(|line| line.starts_with("    "));
    indented.map(|line| line.trim().replace('\'', ""))
}

fn find_documented_call(substring: &str) -> String {
    let call = list_documented_calls().find(|call| call.contains(substring));
    call.expect(substring)
}

/// A customer whose billing period is one day, ending at a time that the test can wait for.
struct Customer {
    client: Client,
    name: String,
    /// In Unix seconds.
    renewal_time: i64,
}

impl Customer {
    /// Opens the account, with no grant yet.
    fn new(server: &Server, name: &str, renewal_time: i64) -> Self {
        let mut customer = Self {
            client: server.client(),
            name: name.into(),
            renewal_time,
        };
        customer.apply_recipes(&["OPEN ada"]);
        customer
    }

    /// Creates `ada` and applies `recipes`. Her renewal is 12 hours away.
    fn with_recipes(server: &Server, recipes: &[&str]) -> Self {
        let renewal_time = server.client().get_time_ms() / 1000 + DAY_SECONDS / 2;
        let mut customer = Self::new(server, "ada", renewal_time);
        customer.apply_recipes(recipes);
        customer
    }

    /// Returns the command of `recipe`, with this customer's name and timestamps.
    fn render_recipe(&self, recipe: &str) -> String {
        find_documented_call(recipe)
            .replace("ada", &self.name)
            .replace(SUBSCRIBED, &(self.renewal_time - DAY_SECONDS).to_string())
            .replace(RENEWS, &self.renewal_time.to_string())
            .replace(BEFORE_RENEWAL, &(self.renewal_time - 1).to_string())
            .replace("1 MONTH", "1 DAY")
    }

    fn apply_recipes(&mut self, recipes: &[&str]) {
        for recipe in recipes {
            let call = self.render_recipe(recipe);
            apply_command(&mut self.client, &call);
        }
    }

    /// Sends `QUOTA.{operation} {name} {arguments}`. Returns 1 if it was applied, and otherwise 0.
    fn send(&mut self, operation: &str, arguments: &str) -> i64 {
        let call = format!("QUOTA.{operation} {} {arguments}", self.name);
        apply_command(&mut self.client, &call)
    }

    fn get_available(&mut self) -> i64 {
        self.client.query(&format!("QUOTA.REMAINGET {}", self.name))
    }

    fn get_details(&mut self) -> Fields {
        self.client.query(&format!("QUOTA.SHOW {}", self.name))
    }

    fn get_usage(&mut self, name: &str) -> i64 {
        get_field(&find_grant(&self.get_details(), name).expect(name), "used")
    }

    /// Runs `work` as this customer on `WORKER_COUNT` concurrent connections, and sums the results.
    fn run_concurrently(
        &self,
        server: &Server,
        work: impl Fn(usize, &mut Self) -> i64 + Sync,
    ) -> i64 {
        let start = Barrier::new(WORKER_COUNT);
        let run = |worker| {
            let mut customer = Self::new(server, &self.name, self.renewal_time);
            start.wait();
            work(worker, &mut customer)
        };
        thread::scope(|scope| {
            let spawn = |worker| scope.spawn(move || run(worker));
            let workers: Vec<_> = (0..WORKER_COUNT).map(spawn).collect();
            workers
                .into_iter()
                .map(|worker| worker.join().unwrap())
                .sum()
        })
    }
}

/// Calls `before` with a renewal time, and returns after that time. If `before` finishes too late,
/// flushes the server and retries with twice the delay.
fn run_before_renewal<T>(server: &Server, before: impl Fn(i64) -> T) -> T {
    let mut client = server.client();
    let mut seconds = 2;
    loop {
        let renewal_time = client.get_time_ms() / 1000 + seconds;
        let outcome = before(renewal_time);
        if client.get_time_ms() < renewal_time * 1000 {
            client.wait_until_time(renewal_time * 1000);
            return outcome;
        }
        client.assert_replies("FLUSHALL -> OK");
        seconds *= 2;
    }
}

/// Sends `line`. Returns 1 if it was applied, and 0 if it was replayed or rejected.
fn apply_command(client: &mut Client, line: &str) -> i64 {
    (client.query::<Vec<i64>>(line)[0] == 0).into()
}

fn get_field<T: FromRedisValue>(fields: &Fields, name: &str) -> T {
    T::from_redis_value_ref(&fields[name]).unwrap()
}

fn find_grant(details: &Fields, name: &str) -> Option<Fields> {
    let grants: Vec<Fields> = get_field(details, "grants");
    let mut grants = grants.into_iter();
    grants.find(|grant| get_field::<String>(grant, "name") == name)
}

#[test]
fn every_documented_call_succeeds() {
    let server = Server::start();
    let mut client = server.client();
    for call in list_documented_calls() {
        let reply = client.call(&call);
        let is_success = reply.starts_with(|first: char| first.is_ascii_digit())
            || ["OK", "nil"].contains(&reply.as_str());
        assert!(is_success, "{call} returned {reply}");
    }
    client.assert_replies("QUOTA.REMAINGET {acme}:ada -> 200");
}
