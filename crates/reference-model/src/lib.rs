//! A reference model of accounts, and a generator of random commands.
//!
//! The model shares no code with the product. It stores each event, computes in 128 bits, visits
//! every boundary, and replays the history after every change. It requires a monotonic clock. The
//! core crate's property tests compare it with the rules, and `tests/suite` with real servers.

mod account;
mod balances;
mod calendar;
mod command;
mod generator;
mod grant;
mod history;
mod reply;
mod setup;
mod spend;
mod summary;

use std::collections::{BTreeMap, BTreeSet};

use account::Account;
pub use calendar::{Every, Time, Unit};
pub use command::{Command, GrantArguments, Request, RequestKind, Settings, Terms};
pub use generator::{ACCOUNTS, CommandGenerator, TimeScale};
pub use reply::{AccountSummary, Alert, Entry, GrantSummary, HoldSummary, Part, Reply, UsageSums};
use spend::{Rejection, ReservedLabels};

/// The prefix of an error reply.
type Error = &'static str;
const ERR: Error = "ERR";
const CONFLICT: Error = "CONFLICT";

#[derive(Default)]
pub struct Model {
    accounts: BTreeMap<&'static str, Account>,
    /// The number of settlements whose `$time` was before the history.
    pub too_old_count: usize,
}

impl Model {
    pub fn execute(&mut self, command: &Command, now_ms: i64) -> Reply {
        self.advance_to(now_ms);
        let accounts = self.accounts.iter();
        let old_balances = Vec::from_iter(
            accounts.map(|(key, account)| (*key, account.balances.get_balance(None))),
        );
        let reply = self.try_execute(command, now_ms);
        for (key, old_balance) in old_balances {
            if let Some(account) = self.accounts.get_mut(key) {
                account.journal_alerts(old_balance, now_ms);
            }
        }
        reply.unwrap_or_else(|error| Reply::Error(error.into()))
    }

    pub fn advance_to(&mut self, now_ms: i64) {
        for account in self.accounts.values_mut() {
            account.advance_to(now_ms);
        }
    }

    /// Purges the grants of `key` that are not in `names`, if their minimum retention has elapsed.
    /// The manual specifies no maximum, so the model follows the product.
    pub fn retain_grants(&mut self, key: &str, names: &BTreeSet<String>) {
        if let Some(account) = self.accounts.get_mut(key) {
            account.retain_grants(names);
        }
    }

    /// Returns whether `IDLE` allows the deletion of `key`.
    pub fn is_deletable(&self, key: &str) -> bool {
        self.accounts.get(key).is_some_and(Account::is_deletable)
    }

    /// Returns the expected sums of all parts that `key` has journaled.
    pub fn get_journal_sums(&self, key: &str) -> Option<UsageSums> {
        self.accounts.get(key)?.get_journal_sums()
    }

    /// Returns every alert that `key` has journaled, oldest first.
    pub fn list_alerts(&self, key: &str) -> &[Alert] {
        self.accounts
            .get(key)
            .map_or(&[], |account| &account.alerts)
    }

    /// Lowers `time_ms` so that no account is more than `boundary_count` boundaries past its last
    /// write.
    pub fn limit_time(&self, time_ms: i64, boundary_count: usize) -> i64 {
        let accounts = self.accounts.values();
        accounts.fold(time_ms, |time_ms, account| {
            account.limit_time(time_ms, boundary_count)
        })
    }

    /// Stores `account` if `is_changed`, and returns the reply of a setup command.
    fn commit(&mut self, key: &'static str, mut account: Account, is_changed: bool) -> Reply {
        let reply = Reply::Numbers(vec![(!is_changed).into(), account.get_available(None)]);
        if is_changed {
            account.trim_history();
            self.accounts.insert(key, account);
        }
        reply
    }

    fn try_execute(&mut self, command: &Command, now_ms: i64) -> Result<Reply, Error> {
        let key = command.get_first_key();
        Ok(match (command, self.accounts.get(key)) {
            (Command::Open(_, settings), stored) => {
                let mut account = stored
                    .cloned()
                    .unwrap_or_else(|| Account::new(settings.journal, now_ms));
                let is_changed = account.configure(settings) || stored.is_none();
                self.commit(key, account, is_changed)
            }
            (Command::Load(_, total, used, settings), None) => {
                let mut account = Account::load(*total, *used, now_ms)?;
                account.configure(settings);
                self.commit(key, account, true)
            }
            (Command::Load(..), Some(account)) if account.has_journal => {
                Reply::Numbers(vec![1, account.get_available(None)])
            }
            (Command::Load(..), Some(_)) | (Command::Grant(..), None) => return Err(ERR),
            (Command::Grant(_, arguments), Some(account)) => {
                let mut account = account.clone();
                let is_changed = account.upsert_grant(arguments)?;
                self.commit(key, account, is_changed)
            }
            (Command::Spend(request), _) => Reply::Numbers(self.execute_request(request)?),
            (Command::Debit(_, amount), _) => {
                let request = Request::new(RequestKind::Charge, key, *amount, "");
                Reply::from_number(match self.execute_request(&request)?[..] {
                    [0, available] => available.max(0),
                    ref rejection => rejection[0],
                })
            }
            (Command::Get(_) | Command::Show(_) | Command::Ack(..), None) => Reply::Nil,
            (Command::Get(_), Some(account)) => Reply::from_number(account.get_available(None)),
            (Command::Show(_), Some(account)) => Reply::Summary(account.summarize()),
            (Command::Entries(_), account) => {
                Reply::Entries(account.map_or(Vec::new(), |account| account.entries.clone()))
            }
            (Command::Ack(_, count), Some(_)) => {
                let account = self.accounts.get_mut(key).unwrap();
                account.acknowledge_entries(*count);
                Reply::Nil
            }
            (Command::Delete(_), _) => {
                Reply::from_number(self.accounts.remove(key).is_some().into())
            }
        })
    }

    /// The precedence is: an error, a missing account, a replay, then other rejections.
    fn execute_request(&mut self, request: &Request) -> Result<Vec<i64>, Error> {
        let labels = ReservedLabels::parse(request)?;
        let mut legs = Vec::new();
        let mut rejection = None;
        for (leg, &(key, amount)) in (1..).zip(&request.legs) {
            match self.accounts.get(key) {
                Some(account) => legs.push((leg, key, amount, account.clone())),
                None => rejection = rejection.or(Some(vec![-1, leg, 0])),
            }
        }
        let (mut is_replay, mut had_hold, mut is_too_old) = (false, false, false);
        for (.., account) in &legs {
            is_replay |= account.is_replay(request, &labels)?;
            had_hold |= account.find_hold(&request.id).is_some();
            is_too_old |= labels.time.is_some_and(|time| account.is_too_old(time));
        }
        for (leg, _, amount, account) in legs.iter_mut().filter(|_| !is_replay) {
            match account.apply_request(request, &labels, *amount) {
                Ok(()) => account.check_limits()?,
                Err(Rejection { status, value }) => {
                    rejection = rejection.or(Some(vec![status, *leg, value]));
                }
            }
        }
        if let Some(rejection) = rejection {
            return Ok(rejection);
        }
        self.too_old_count += usize::from(is_too_old && !is_replay);
        let is_repeated = match request.kind {
            RequestKind::Reserve | RequestKind::ReserveUpTo => had_hold,
            RequestKind::Release => !had_hold,
            _ => is_replay,
        };
        let mut reply = vec![is_repeated.into()];
        for (_, key, _, mut account) in legs {
            account.trim_history();
            reply.push(match account.find_hold(&request.id) {
                Some(hold) if labels.is_upto => hold.amount,
                _ => account.get_available(labels.scope.as_deref()),
            });
            self.accounts.insert(key, account);
        }
        Ok(reply)
    }
}
