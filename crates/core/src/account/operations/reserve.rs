//! `RESERVE` and `RELEASE` on one account.

use smallvec::SmallVec;

use super::request::{LegResult, Request};
use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::types::hold::Hold;
use crate::account::types::idempotency::IntervalAmount;
use crate::account::types::scope::Scope;
use crate::account::types::{IntervalNumber, RequestContext, SpendKind};
use crate::protocol::{MAX_HISTORY_BOUNDARIES, MAX_HOLDS};
use crate::time::{Millis, Seconds};
use crate::{Amount, Error, Result};

pub(super) fn reserve(
    request: &Request,
    account: &Account,
    requested: Amount,
    ttl: Seconds,
    builder: &mut ChangeBuilder,
) -> Result<LegResult> {
    let now = request.context.now;
    let old = request.find_hold(account);
    if old.as_ref().is_some_and(|hold| hold.scope != request.scope) {
        return Err(Error::Conflict("the id has a hold with another $scope"));
    }
    if old.is_none() {
        account.check_hold_capacity(now)?;
    }
    let available = account.get_available(now, request.scope);
    let old_amount = old.as_ref().map_or(0, Hold::amount);
    let is_upto = matches!(request.kind, SpendKind::ReserveUpTo(_));
    let missing = requested.capped_at(requested.to_i128() - old_amount);
    let increase = missing.capped_at(available);
    let new_amount = old_amount + increase.to_i128();
    // A heartbeat needs no increase, so it succeeds even in debt.
    if increase < missing && !(is_upto && new_amount > 0) {
        return LegResult::insufficient_balance(available);
    }
    let value = if is_upto {
        new_amount
    } else {
        available - increase.to_i128()
    };
    let deadline = ttl.after(account.clock.monotonic_ms(now));
    if increase == Amount::ZERO && old.as_ref().is_some_and(|hold| hold.deadline >= deadline) {
        return LegResult::accept(value);
    }

    let mut hold = old.unwrap_or_else(|| Hold::new(request.id, now, request.scope));
    hold.deadline = hold.deadline.max(deadline);
    account.store_hold(hold, increase, request.context, builder)?;
    LegResult::accept(value)
}

impl Account {
    /// Builds the change that adds a hold from an older data format, even if the balance has since
    /// fallen below `amount`. `deadline` is in server time.
    pub fn import_hold(
        &self,
        id: &[u8],
        amount: Amount,
        deadline: Millis,
        context: RequestContext,
        builder: &mut ChangeBuilder,
    ) -> Result<()> {
        self.check_hold_capacity(context.now)?;
        let mut hold = Hold::new(id, context.now, Scope::GENERAL);
        hold.deadline = self.clock.monotonic_ms(deadline);
        self.store_hold(hold, amount, context, builder)?;
        builder.end_account();
        Ok(())
    }

    #[inline]
    fn check_hold_capacity(&self, now: Millis) -> Result<()> {
        if self.get_hold_count(now) >= MAX_HOLDS {
            return Err(Error::TooMany("live holds", MAX_HOLDS));
        }
        Ok(())
    }

    /// Appends a write that stores `hold`, raised by `increase` in the current interval.
    #[inline]
    fn store_hold(
        &self,
        mut hold: Hold,
        increase: Amount,
        context: RequestContext,
        builder: &mut ChangeBuilder,
    ) -> Result<()> {
        let interval = self.transact(context, builder, |transaction| {
            transaction.check_totals(self.get_held(context.now) + increase.to_i128())?;
            Ok(transaction.get_interval())
        })?;
        hold.increments = add_increment(&hold.increments, interval, increase);
        builder.push(&Operation::Hold(hold));
        Ok(())
    }
}

pub(super) fn release(
    request: &Request,
    account: &Account,
    builder: &mut ChangeBuilder,
) -> Result<LegResult> {
    if let Some(digest) = request.digest
        && request.has_hold(account)
    {
        account.transact(request.context, builder, |_| Ok(()))?;
        builder.push(&Operation::Release(digest));
    }
    Ok(LegResult::Applied)
}

/// Returns `increments` with `amount` added in the current `interval`. Increments that precede the
/// history are merged, which bounds their number.
#[inline]
fn add_increment(
    increments: &[IntervalAmount],
    interval: IntervalNumber,
    amount: Amount,
) -> SmallVec<IntervalAmount, 1> {
    let oldest = interval.saturating_sub(MAX_HISTORY_BOUNDARIES as u64);
    let mut merged = SmallVec::<IntervalAmount, 1>::new();
    for next in increments
        .iter()
        .chain([&IntervalAmount { interval, amount }])
    {
        match merged.last_mut() {
            Some(last)
                if next.interval <= last.interval.max(oldest) || next.amount == Amount::ZERO =>
            {
                last.amount = Amount::MAX.capped_at(last.amount.to_i128() + next.amount.to_i128());
            }
            _ => merged.push(*next),
        }
    }
    merged
}
