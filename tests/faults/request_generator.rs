//! Generates the workload's requests, and records the expected effect of each.

use fastrand::Rng;

use crate::workload::RetryingClient;

pub const TENANT_COUNT: usize = 6;
/// Low enough that credit is exhausted and calls are rejected.
pub const OPENING_BALANCE: i64 = 100;
pub const COUNTERS: [&str; 2] = ["wallet", "pool"];
pub const ACCOUNTS: [&str; 2] = ["team", "user"];

/// A tenant's keys share a slot.
pub fn format_key(tenant: usize, name: &str) -> String {
    format!("{{tenant:{tenant}}}:{name}")
}

pub enum Record {
    Call(Call),
    /// The `QUOTA.RELEASE` command for a settled or released hold, which must no longer exist.
    ClosedHold(String),
    /// An account that its idle timeout must delete.
    EphemeralAccount(String),
    Message(Message),
}

/// A completed call that changes a balance.
pub struct Call {
    pub line: String,
    pub id: String,
    /// The change to the available amount of each key.
    pub changes: Vec<(String, i64)>,
    pub evidence: Evidence,
    pub is_accepted: bool,
    /// Whether it was accepted with a negative resulting balance.
    pub is_overdraft: bool,
    pub hit_fault: bool,
}

/// How to determine whether the server has applied a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    /// The id is a receipt key, which exists if the call was applied.
    Receipt,
    /// A retry returns status 1 if the call was applied.
    Replay,
    /// The id has expired, or its hold is closed.
    Unavailable,
}

impl Call {
    /// Returns the kind of journal entry that the call adds to each of its accounts.
    pub fn get_entry_kind(&self) -> Option<&'static str> {
        let command = self
            .line
            .split(' ')
            .next()
            .unwrap()
            .strip_prefix("QUOTA.")?;
        ["charge", "settle", "refund"]
            .into_iter()
            .find(|kind| kind.eq_ignore_ascii_case(command))
    }
}

pub struct Message {
    pub inbox: String,
    pub conversation: String,
    pub seq: i64,
    pub is_read: bool,
}

impl Message {
    pub fn to_command_line(&self) -> String {
        let Self {
            inbox,
            conversation,
            seq,
            is_read,
        } = self;
        format!(
            "UNREAD.{} {inbox} {conversation} {seq}",
            if *is_read { "READ" } else { "POST" }
        )
    }
}

pub fn create_initial_state(client: &mut RetryingClient) {
    for tenant in 0..TENANT_COUNT {
        for counter in COUNTERS.map(|name| format_key(tenant, name)) {
            client.send(&format!("QUOTA.REMAINSET {counter} {OPENING_BALANCE}"));
        }
        for account in ACCOUNTS.map(|name| format_key(tenant, name)) {
            let terms = "FROM 2020-01-31T00:00[Asia/Shanghai] EVERY 100 YEARS";
            client.send(&format!("QUOTA.OPEN {account} JOURNAL REMEMBER 6000"));
            client.send(&format!(
                "QUOTA.GRANT {account} plan {OPENING_BALANCE} {terms}"
            ));
        }
    }
}

/// One worker's seeded stream of requests.
pub struct RequestGenerator {
    client: RetryingClient,
    seed: u64,
    rng: Rng,
    use_receipts: bool,
    pub records: Vec<Record>,
}

impl RequestGenerator {
    pub fn new(client: RetryingClient, seed: u64, use_receipts: bool) -> Self {
        Self {
            client,
            seed,
            rng: Rng::with_seed(seed),
            use_receipts,
            records: Vec::new(),
        }
    }

    pub fn send_next_request(&mut self) {
        let (tenant, n) = (self.rng.usize(0..TENANT_COUNT), self.rng.i64(1..40));
        let id = format_key(
            tenant,
            &format!("request:{}:{}", self.seed, self.records.len()),
        );
        match self.rng.u8(0..20) {
            0..6 => self.send_counter_request(tenant, &id, n),
            6..15 => self.send_account_request(tenant, &id, n),
            15 => self.send_ephemeral_request(&id, n),
            _ => self.send_inbox_request(tenant, n),
        }
    }

    fn send_counter_request(&mut self, tenant: usize, id: &str, n: i64) {
        let ([wallet, pool], unread) = (
            COUNTERS.map(|name| format_key(tenant, name)),
            format_key(tenant, "unread"),
        );
        let counter = if self.rng.bool() { &wallet } else { &pool };
        let (line, changes) = match self.rng.u8(0..6) {
            0 => (format!("UNREAD.INCR {unread} {n}"), vec![(&unread, n)]),
            1 | 2 => (
                format!("QUOTA.REMAININCR {counter} {n}"),
                vec![(counter, n)],
            ),
            3 | 4 => (
                format!("QUOTA.REMAINDECR {counter} {n}"),
                vec![(counter, -n)],
            ),
            _ => (
                format!("QUOTA.SPEND {wallet} {n} AND {pool} {n}"),
                vec![(&wallet, -n), (&pool, -n)],
            ),
        };
        let line = if self.use_receipts {
            format!("{line} ONCE {id} 6000")
        } else {
            line
        };
        self.send_and_record(line, id, &changes, Evidence::Receipt);
    }

    fn send_account_request(&mut self, tenant: usize, id: &str, n: i64) {
        let mut accounts = ACCOUNTS.map(|name| format_key(tenant, name)).to_vec();
        self.rng.shuffle(&mut accounts);
        accounts.truncate(self.rng.usize(1..=2));
        let legs = |n| {
            accounts
                .iter()
                .map(|key| format!("{key} {n} "))
                .collect::<String>()
                + id
        };
        let changes_for =
            |change: i64| accounts.iter().map(|key| (key, change)).collect::<Vec<_>>();
        let partial_amount = self.rng.i64(1..=n);
        match self.rng.u8(0..10) {
            0..3 => {
                let line = format!(
                    "QUOTA.GRANT {} {id} {n} PRIORITY {}",
                    accounts[0],
                    partial_amount % 3
                );
                self.send_and_record(line, id, &[(&accounts[0], n)], Evidence::Replay);
            }
            3..6 => {
                let line = format!("QUOTA.CHARGE {}", legs(n));
                if self.send_and_record(line, id, &changes_for(-n), Evidence::Replay)
                    && self.rng.u8(0..3) == 0
                {
                    self.send_and_record(
                        format!("QUOTA.REFUND {}", legs(partial_amount)),
                        id,
                        &changes_for(partial_amount),
                        Evidence::Replay,
                    );
                }
            }
            // An abandoned hold.
            6 => {
                _ = self.send_and_record(
                    format!("QUOTA.RESERVE {} 6000", legs(1)),
                    id,
                    &changes_for(-1),
                    Evidence::Replay,
                )
            }
            // A streaming request: the hold is extended, and the cost never exceeds it.
            _ => {
                let release = format!("QUOTA.RELEASE {} {id}", accounts.join(" "));
                let mut reserve = |n| {
                    self.send_and_record(
                        format!("QUOTA.RESERVE {} 6000", legs(n)),
                        id,
                        &[],
                        Evidence::Unavailable,
                    )
                };
                if reserve(partial_amount) && reserve(n) && self.rng.u8(0..4) > 0 {
                    self.send_and_record(
                        format!("QUOTA.SETTLE {}", legs(partial_amount)),
                        id,
                        &changes_for(-partial_amount),
                        Evidence::Replay,
                    );
                } else {
                    self.client.send(&release);
                }
                self.records.push(Record::ClosedHold(release));
            }
        }
    }

    /// Keeps maintenance busy during every fault, with an account whose id, hold and idle timeout
    /// expire in 1 second. The account can be deleted between any two calls.
    fn send_ephemeral_request(&mut self, id: &str, n: i64) {
        let account = format!("{id}:ephemeral");
        self.records.push(Record::EphemeralAccount(account.clone()));
        loop {
            self.client
                .send(&format!("QUOTA.OPEN {account} JOURNAL REMEMBER 1 IDLE 1"));
            self.client
                .send(&format!("QUOTA.GRANT {account} trial 1000"));
            self.client
                .send(&format!("QUOTA.RESERVE {account} 1 abandoned 1"));
            let line = format!("QUOTA.CHARGE {account} {n} {id}");
            if self.send_and_record(line, id, &[(&account, -n)], Evidence::Unavailable) {
                return;
            }
            self.records.pop();
        }
    }

    /// Uses 256 conversations, so that a later message rarely masks the loss of an earlier one.
    fn send_inbox_request(&mut self, tenant: usize, seq: i64) {
        let (inbox, conversation) = (format_key(tenant, "inbox"), format!("c{}", self.rng.u8(..)));
        let message = Message {
            inbox,
            conversation,
            seq,
            is_read: self.rng.u8(0..3) == 0,
        };
        self.query_integers(&message.to_command_line());
        self.records.push(Record::Message(message));
    }

    /// Sends and records a call, and returns whether it was accepted.
    fn send_and_record(
        &mut self,
        line: String,
        id: &str,
        changes: &[(&String, i64)],
        evidence: Evidence,
    ) -> bool {
        let (numbers, hit_fault) = self.query_integers(&line);
        // A settlement or a replay may report a debt, once a fault has lost the hold before it.
        let checks_balance = ["CHARGE", "RESERVE"]
            .iter()
            .any(|command| line.contains(command));
        let is_overdraft = checks_balance && numbers[0] == 0 && numbers.iter().any(|n| *n < 0);
        let is_accepted = numbers[0] >= 0;
        let changes = changes
            .iter()
            .map(|(key, change)| (key.to_string(), *change))
            .collect();
        let call = Call {
            line,
            id: id.into(),
            changes,
            evidence,
            is_accepted,
            is_overdraft,
            hit_fault,
        };
        self.records.push(Record::Call(call));
        is_accepted
    }

    fn query_integers(&mut self, line: &str) -> (Vec<i64>, bool) {
        let response = self.client.send(line);
        let number = |text: &str| {
            text.parse()
                .unwrap_or_else(|_| panic!("{line} -> {}", response.reply))
        };
        (
            response.reply.split(' ').map(number).collect(),
            response.hit_fault,
        )
    }
}
