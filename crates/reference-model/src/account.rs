//! The state of an account, and the passage of time.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::balances::Balances;
use crate::grant::{DEBT_GRANT, Grant};
use crate::history::History;
use crate::reply::sum_parts;
use crate::{Alert, ERR, Entry, Error, Part, Request, Terms, UsageSums};

pub const DAY: i64 = 86_400;

#[derive(Clone)]
pub struct Hold {
    pub id: String,
    pub serial: u64,
    pub scope: Option<String>,
    pub amount: i64,
    /// In Unix seconds.
    pub created: i64,
    pub deadline_ms: i64,
}

#[derive(Clone)]
pub struct IdempotencyRecord {
    pub serial: u64,
    pub request: Request,
    pub amount: i64,
    pub refund: Option<Request>,
    pub deadline_ms: i64,
}

#[derive(Clone)]
pub struct Account {
    pub now_ms: i64,
    pub created: i64,
    pub last_write_ms: i64,
    pub boundaries_since_write: usize,
    pub has_journal: bool,
    pub is_always_journaled: bool,
    pub is_loaded: bool,
    pub id_retention: i64,
    pub idle_timeout: i64,
    pub thresholds: BTreeSet<i64>,
    /// Every alert that has been journaled.
    pub alerts: Vec<Alert>,
    /// By grant name.
    pub versions: BTreeMap<String, i64>,
    /// The names of the expired grants that commands no longer see.
    pub purged: BTreeSet<String>,
    pub history: History,
    pub window_start: i64,
    /// The result of replaying `history` without holds.
    pub balances: Balances,
    pub balances_with_holds: Balances,
    /// The grant whose `used` includes the debt.
    pub debt_grant: Option<Rc<str>>,
    /// Oldest first.
    pub holds: Vec<Hold>,
    pub records: BTreeMap<String, IdempotencyRecord>,
    pub next_serial: u64,
    /// Pending entries, excluding transfers and alerts.
    pub entries: Vec<Entry>,
    /// Usage that came from `USED`, or preceded the journal.
    pub unjournaled_usage: Vec<Part>,
}

impl Account {
    pub fn new(has_journal: bool, now_ms: i64) -> Self {
        let history = History::new(now_ms / 1000);
        Self {
            now_ms,
            created: now_ms / 1000,
            last_write_ms: now_ms,
            boundaries_since_write: 0,
            has_journal,
            is_always_journaled: has_journal,
            is_loaded: false,
            id_retention: 3600,
            idle_timeout: 0,
            thresholds: BTreeSet::new(),
            alerts: Vec::new(),
            versions: BTreeMap::new(),
            purged: BTreeSet::new(),
            window_start: 0,
            balances: history.base.clone(),
            balances_with_holds: history.base.clone(),
            history,
            debt_grant: None,
            holds: Vec::new(),
            records: BTreeMap::new(),
            next_serial: 0,
            entries: Vec::new(),
            unjournaled_usage: Vec::new(),
        }
    }

    pub fn get_second(&self) -> i64 {
        self.now_ms / 1000
    }

    pub fn get_available(&self, scope: Option<&str>) -> i64 {
        let available = self.balances_with_holds.get_balance(scope);
        available.clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    pub fn find_hold(&self, id: &str) -> Option<&Hold> {
        self.holds.iter().find(|hold| hold.id == id)
    }

    pub fn record_write(&mut self) {
        self.last_write_ms = self.now_ms;
        self.boundaries_since_write = 0;
    }

    pub fn advance_to(&mut self, now_ms: i64) {
        assert!(now_ms >= self.now_ms, "now_ms {now_ms} is a regression");
        self.now_ms = now_ms;
        let mut is_changed = false;
        while let Some(time) = self.balances.get_next_boundary()
            && time <= self.get_second()
        {
            self.history.add_boundary(time, None);
            let old_balance = self.balances.get_balance(None);
            let overdrawn = self.balances.apply_boundary(time, None);
            self.journal_alerts(old_balance, time * 1000);
            self.assign_debt(overdrawn);
            self.boundaries_since_write += 1;
            is_changed = true;
        }
        self.records.retain(|_, record| now_ms < record.deadline_ms);
        for hold in self.holds.extract_if(.., |hold| hold.deadline_ms <= now_ms) {
            self.history.remove_hold(hold.serial);
            is_changed = true;
        }
        if is_changed {
            self.replay_history();
        }
        self.trim_history();
    }

    pub fn limit_time(&self, time_ms: i64, boundary_count: usize) -> i64 {
        let mut balances = self.balances.clone();
        let mut count = self.boundaries_since_write;
        while let Some(time) = balances.get_next_boundary()
            && time * 1000 <= time_ms
        {
            if count >= boundary_count {
                return time * 1000 - 1;
            }
            balances.apply_boundary(time, None);
            count += 1;
        }
        time_ms
    }

    pub fn trim_history(&mut self) {
        let retention_start = self.get_second() - self.id_retention.max(DAY);
        let hold_start = self.holds.first().map_or(i64::MAX, |hold| hold.created);
        self.window_start = self.window_start.max(retention_start.min(hold_start));
        let interval_count = self.history.intervals.len();
        self.history.archive_intervals(self.window_start);
        if self.history.intervals.len() < interval_count {
            self.replay_history();
        }
    }

    pub fn replay_history(&mut self) {
        let index = self.history.get_current_index();
        self.balances = self.history.replay_events(index, false);
        self.balances_with_holds = self.history.replay_events(index, true);
        self.assign_debt(Vec::new());
    }

    /// Selects the grant that carries the debt, preferring the current one and `overdrawn`.
    pub fn assign_debt(&mut self, mut overdrawn: Vec<Rc<str>>) {
        overdrawn.extend(self.debt_grant.take());
        if self.balances.debt > 0 {
            let name = self.balances.select_debt_grant(&overdrawn);
            self.ensure_debt_grant(&name);
            self.debt_grant = Some(name);
        }
    }

    /// Creates the grant `debt`, if that is `name` and it is missing. This is not a boundary.
    pub fn ensure_debt_grant(&mut self, name: &str) {
        self.versions.entry(name.into()).or_insert(0);
        for balances in [&mut self.history.base, &mut self.balances] {
            if balances.find_grant(name).is_none() && name == DEBT_GRANT {
                balances.grants.push(Grant::new(name, &Terms::default(), 0));
            }
        }
    }

    /// Returns the `used` of `grant`, including the debt that it carries.
    pub fn get_used(&self, grant: &Grant) -> i128 {
        let has_debt = self.debt_grant.as_ref() == Some(&grant.name);
        grant.used + if has_debt { self.balances.debt } else { 0 }
    }

    /// Returns the usage of every grant in every period.
    pub fn list_usage(&self) -> Vec<Part> {
        let grants = self.balances.grants.iter();
        let current = grants.map(|grant| grant.to_part(self.get_used(grant)));
        current.chain(self.balances.past_usage.clone()).collect()
    }

    /// Returns the current usage minus `baseline`.
    pub fn diff_usage(&self, baseline: &[Part]) -> UsageSums {
        let negated = baseline.iter().map(|part| Part {
            amount: -part.amount,
            ..part.clone()
        });
        sum_parts(negated.chain(self.list_usage()))
    }

    pub fn get_journal_sums(&self) -> Option<UsageSums> {
        self.has_journal
            .then(|| self.diff_usage(&self.unjournaled_usage))
    }

    pub fn append_entry(&mut self, entry: Entry) {
        if self.has_journal {
            let time_ms = self.now_ms;
            self.entries.push(Entry { time_ms, ..entry });
        }
    }

    /// Journals an alert for each threshold between `old_balance` and the current balance.
    pub fn journal_alerts(&mut self, old_balance: i128, time_ms: i64) {
        let balance = self.balances.get_balance(None);
        for &threshold in self.thresholds.iter().rev() {
            if self.has_journal && (balance..old_balance).contains(&threshold.into()) {
                self.alerts.push(Alert {
                    time_ms,
                    threshold,
                    balance: balance as i64,
                });
            }
        }
    }

    pub fn acknowledge_entries(&mut self, count: usize) {
        self.entries.drain(..count.min(self.entries.len()));
    }

    pub fn retain_grants(&mut self, names: &BTreeSet<String>) {
        let cutoff = (self.get_second() - 30 * DAY).min(self.window_start);
        let expired = self
            .balances
            .grants
            .iter()
            .filter(|grant| grant.is_expired(cutoff));
        self.purged = expired.map(|grant| grant.name.to_string()).collect();
        self.purged.retain(|name| !names.contains(name));
    }

    /// Fails unless each `used`, the maximum credit, and debt plus holds all fit in 64 bits.
    /// Debt and `used` must also fit throughout the history.
    pub fn check_limits(&self) -> Result<(), Error> {
        let mut max_credit = 0;
        let mut max_debt = self.balances.debt;
        max_debt += self
            .holds
            .iter()
            .map(|hold| i128::from(hold.amount))
            .sum::<i128>();
        for grant in &self.balances.grants {
            i64::try_from(self.get_used(grant)).or(Err(ERR))?;
            let remaining = grant.get_remaining();
            if grant.is_expired(self.get_second()) || grant.is_cancelled() {
                continue;
            } else if grant.is_renewing() {
                let allowance = i128::from(grant.terms.total) + i128::from(grant.terms.rollover);
                max_credit += remaining.max(allowance);
            } else {
                max_credit += remaining.max(0);
                max_debt -= remaining.min(0);
            }
        }
        i64::try_from(max_credit.max(max_debt).max(self.balances.peak_usage)).or(Err(ERR))?;
        Ok(())
    }
}
