//! Detects when the general balance falls to an alert threshold.
//!
//! An account does not store which thresholds it has crossed. Each write compares the balances
//! around every instant since the last write at which credit may have been lost, and then those
//! around its own change. A write is the only thing that moves the start of that range, so a
//! crossing is found exactly once, whether by maintenance or by a request.

use super::journal::ChangeWriter;
use super::ledger::Ledger;
use super::{AccountTransaction, GrantRef, WorkingCopy};
use crate::Amount;
use crate::account::state::account::Account;
use crate::account::state::grant_set::GrantSet;
use crate::account::types::saturate_to_i64;
use crate::account::types::scope::Scope;
use crate::time::{Millis, UnixSeconds};

/// Bounds the work of a write after an outage. Earlier instants are evaluated together, as one.
const MAX_EXACT_INSTANTS: usize = 16;

impl ChangeWriter<'_> {
    /// Fires the alerts that time alone has caused between the last write of `account` and `now`.
    #[cold]
    pub(super) fn fire_elapsed_alerts(&mut self, account: &Account, thresholds: &[i64]) {
        let written = account.clock.last_write();
        let time = account.clock.calendar_seconds(self.now());
        let mut instants = account.grants.list_credit_drops(written, time);
        instants.pop_if(|instant| *instant > time);
        let merged_count = instants.len().saturating_sub(MAX_EXACT_INSTANTS);
        for (index, &instant) in instants.iter().enumerate().skip(merged_count) {
            let is_merged = index == merged_count && merged_count > 0;
            let start = if is_merged { written } else { instant - 1 };
            let balances = [start, instant].map(|time| account.get_balance_at(time));
            self.fire_alerts(thresholds, balances, Some(instant));
        }
    }

    /// Fires an alert for each threshold that the balance crossed on its way from `before` to
    /// `after`: at `instant`, or else by the request.
    #[inline]
    pub(super) fn fire_alerts(
        &mut self,
        thresholds: &[i64],
        [before, after]: [i128; 2],
        instant: Option<UnixSeconds>,
    ) {
        for &threshold in thresholds {
            if after > threshold.into() {
                break;
            } else if before > threshold.into() {
                self.journal_alert(threshold, saturate_to_i64(after), instant);
            }
        }
    }
}

impl AccountTransaction<'_> {
    /// Fires the alerts for a balance that has fallen by `amount` to its present value.
    pub fn fire_alerts_for_loss(&mut self, thresholds: &[i64], amount: Amount) {
        let balance = self.copy.ledger.get_balance();
        (self.writer).fire_alerts(thresholds, [balance + amount.to_i128(), balance], None);
    }
}

impl Account {
    /// Returns the general balance at `time`, which must not precede the last write.
    fn get_balance_at(&self, time: UnixSeconds) -> i128 {
        if !self.grants.have_pending_transfer(self.clock.last_write()) {
            let credit = self.grants.get_credit(time, Some(Scope::GENERAL));
            return credit.general - credit.debt;
        }
        let now: Millis = time.saturating_mul(1000);
        let mut copy = WorkingCopy::new(self, now);
        copy.load(now);
        copy.ledger.get_balance()
    }
}

impl Ledger<'_> {
    /// Returns the general credit of all grants, loaded or not, less the debt.
    #[inline(never)]
    pub(super) fn get_balance(&self) -> i128 {
        let loaded = self.grants.as_slice().iter();
        let general = loaded.filter(|working| working.grant.scope_id().is_general());
        let mut balance = general.map(|working| working.credit()).sum::<i128>();
        if let GrantSet::Indexed(indexed) = self.grants.stored() {
            let time = self.grants.time();
            balance += indexed.order(time, |order| order.general_credit);
            for working in self.grants.as_slice() {
                let stored = match working.grant {
                    GrantRef::Stored(grant) => Some(grant),
                    GrantRef::New(ref grant) => indexed.get(grant.serial),
                };
                if let Some(grant) = stored.filter(|grant| grant.scope_id().is_general()) {
                    balance -= grant.credit(&grant.state(time));
                }
            }
        }
        balance - self.debt
    }
}
