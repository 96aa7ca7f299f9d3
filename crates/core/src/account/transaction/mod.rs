//! The working copy on which a request is decided.
//!
//! An account's balance is the result of applying its usage to its grants in time order. `ledger`
//! has that rule for one instant, `catch_up` applies it to the time since the last write, and
//! `replay` applies it again to the past when a request edits the history. A request that adds to
//! the current interval replays nothing.

#![expect(
    clippy::arithmetic_side_effects,
    reason = "sums of 64-bit numbers fit in 128 bits"
)]

mod alerts;
mod boundaries;
mod catch_up;
mod debt;
#[cfg(debug_assertions)]
mod invariants;
mod journal;
mod ledger;
mod query;
mod replay;
mod sole_payer;
mod timeline;
mod upsert;
mod usage;
mod working_set;

pub use journal::EntryHeader;
pub use upsert::Upsert;
pub use usage::NewUsage;
pub use working_set::GrantRef;

use self::journal::ChangeWriter;
use self::ledger::Ledger;
use self::timeline::Timeline;
use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::state::grant::GrantTotals;
use crate::account::state::grant_set::GrantSet;
use crate::account::types::{IntervalNumber, RequestContext};
use crate::protocol::Thresholds;
use crate::time::Millis;
use crate::{Error, Result};

/// An account that has caught up with the present. Each method journals its own effect, and
/// [`Account::transact`] begins and commits the transaction, so there is no order to get wrong.
pub struct AccountTransaction<'a> {
    copy: WorkingCopy<'a>,
    writer: ChangeWriter<'a>,
}

struct WorkingCopy<'a> {
    account: &'a Account,
    ledger: Ledger<'a>,
    timeline: Timeline<'a>,
}

impl Account {
    /// Appends a write at `context.now` with the changes that `body` makes. After an error,
    /// `builder` must be discarded.
    #[inline(always)]
    pub(in crate::account) fn transact<T>(
        &self,
        context: RequestContext,
        builder: &mut ChangeBuilder,
        body: impl FnOnce(&mut AccountTransaction) -> Result<T>,
    ) -> Result<T> {
        self.transact_with_alerts(self.get_alerts(), context, builder, body)
    }

    /// Like `transact`, with `alerts` in place of the account's thresholds.
    #[inline(always)]
    pub(in crate::account) fn transact_with_alerts<T>(
        &self,
        alerts: Option<&Thresholds>,
        context: RequestContext,
        builder: &mut ChangeBuilder,
        body: impl FnOnce(&mut AccountTransaction) -> Result<T>,
    ) -> Result<T> {
        builder.push(&Operation::Tick(context.now));
        let mut transaction = AccountTransaction {
            copy: WorkingCopy::new(self, context.now),
            writer: ChangeWriter::new(self, context, builder),
        };
        // Loading in place avoids moving the working copy, which is large.
        let has_advanced = transaction.copy.load(context.now);
        let ledger = &mut transaction.copy.ledger;
        if has_advanced {
            if let Some(alerts) = alerts {
                transaction.writer.fire_elapsed_alerts(self, alerts);
            }
            transaction.writer.journal_elapsed_time(ledger)?;
        } else if ledger.debt > 0 {
            transaction.writer.journal_transfers(ledger)?;
        }
        let baseline = alerts.map(|alerts| (alerts, ledger.get_balance()));
        let result = body(&mut transaction)?;

        let AccountTransaction { copy, writer } = &mut transaction;
        if let Some((alerts, before)) = baseline {
            writer.fire_alerts(alerts, [before, copy.ledger.get_balance()], None);
        }
        writer.store_grants(&mut copy.ledger, &mut copy.timeline);
        copy.timeline.commit(writer.builder);
        if !self.history.has_begun() {
            let time = copy.ledger.grants.time();
            writer.builder.push(&Operation::RaiseFloor(time));
        }
        Ok(result)
    }
}

impl AccountTransaction<'_> {
    pub fn get_interval(&self) -> IntervalNumber {
        self.copy.timeline.number()
    }

    pub fn journal_close(&mut self) {
        self.writer.journal_close();
    }

    /// Starts a new history, so that no replay refers to a grant that is about to be deleted.
    pub fn restart_history(&mut self) {
        self.copy.timeline.restart(self.copy.ledger.grants.time());
    }

    /// Fails unless the credit, and the debt plus `held`, stay within `i64`.
    pub fn check_totals(&self, held: i128) -> Result<GrantTotals> {
        let ledger = &self.copy.ledger;
        let (stored, time) = (ledger.grants.stored(), ledger.grants.time());
        let mut totals = GrantTotals::default();
        if let GrantSet::Indexed(indexed) = stored {
            totals = indexed.order(time, |order| order.totals);
            let loaded = ledger.grants.as_slice().iter();
            for grant in loaded.filter_map(|working| indexed.get(working.grant.serial)) {
                totals = totals - grant.totals(&grant.state(time));
            }
        }
        for working in ledger.grants.as_slice() {
            totals = totals + working.grant.totals(&working.state);
        }
        if totals.ceiling.max(totals.debt + ledger.debt + held) > i64::MAX.into() {
            return Err(Error::Overflow);
        }
        Ok(totals)
    }

    /// Returns the sum of the live holds.
    fn get_held(&self) -> i128 {
        self.copy.account.get_held(self.writer.now())
    }
}

impl<'a> WorkingCopy<'a> {
    #[inline(always)]
    fn new(account: &'a Account, now: Millis) -> Self {
        let time = account.clock.calendar_seconds(now);
        // Format 1 had no rules for what time alone does, so its history starts in the present.
        let start = if account.uses_v1_rules {
            time
        } else {
            account.clock.last_write()
        };
        Self {
            account,
            ledger: Ledger::new(&account.grants, time),
            timeline: Timeline::new(account, now, start),
        }
    }

    /// Loads the account as of `now`. Returns whether that may differ from its last write.
    #[inline(always)]
    fn load(&mut self, now: Millis) -> bool {
        let has_boundary = self.account.has_unwritten_boundary(now);
        let since = if has_boundary {
            self.account.clock.last_write()
        } else {
            self.ledger.grants.time()
        };
        self.ledger.grants.load_initial(since);
        self.ledger.collect_debt();
        if has_boundary {
            catch_up::catch_up(&mut self.ledger, &mut self.timeline, since);
        } else if self.account.uses_v1_rules {
            self.ledger.rebalance();
        }
        has_boundary || self.account.uses_v1_rules
    }
}
