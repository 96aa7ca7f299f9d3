//! Decides a spend request: detects replays, then dispatches each leg to its operation.

use super::request::{Decision, LegResult, Request};
use super::{charge, reserve};
use crate::account::format::change::ChangeBuilder;
use crate::account::state::account::Account;
use crate::account::types::SpendKind;
use crate::account::types::idempotency::RefundState;
use crate::{Amount, Error, Outcome, RejectionReason, Result, Values};

/// What an account knows of a request.
#[derive(Clone, Copy, PartialEq)]
enum Precedent {
    None,
    /// It applied the request, atomically with all other legs.
    Applied,
    /// SQL billed this leg before Redis lost it. Other legs may have been lost before reaching SQL.
    Recovered,
}

impl<'a> Request<'a> {
    /// Decides the request into an empty `builder`, which stays empty if nothing changes. The
    /// precedence is: errors, a missing account, a replay, then other rejections.
    #[inline]
    pub fn decide(&self, builder: &mut ChangeBuilder) -> Result<Decision> {
        let mut decision = Decision {
            outcome: Outcome::Done,
            values: Values::new(),
            legs_with_new_debt: 0,
            had_hold: false,
            is_time_too_old: false,
            scope: self.scope,
            now: self.context.now,
        };
        let (mut is_applied, mut recovered_legs) = (false, Vec::new());
        for (leg, account, amount) in self.accounts() {
            let has_hold = self.has_hold(account);
            decision.had_hold |= has_hold;
            match self.find_precedent(account, amount, has_hold)? {
                Precedent::None => {}
                Precedent::Applied => is_applied = true,
                Precedent::Recovered => recovered_legs.push(leg),
            }
        }

        if is_applied || recovered_legs.len() == self.legs.len() {
            decision.outcome = Outcome::Repeated;
        } else {
            self.decide_legs(&recovered_legs, &mut decision, builder)
                .inspect_err(|_| builder.clear())?;
        }
        if let Some(leg) = self.legs.iter().position(|leg| leg.account.is_none()) {
            decision.outcome = Outcome::Rejected {
                leg,
                reason: RejectionReason::Missing,
            };
        }

        match (decision.outcome, self.kind) {
            (Outcome::Rejected { .. }, _) => builder.clear(),
            (_, SpendKind::Reserve(_) | SpendKind::ReserveUpTo(_)) if decision.had_hold => {
                decision.outcome = Outcome::Repeated
            }
            (_, SpendKind::Release) if !decision.had_hold => decision.outcome = Outcome::Repeated,
            _ => {}
        }
        Ok(decision)
    }

    /// Continues after a rejection, because an error on a later leg takes precedence.
    #[inline]
    fn decide_legs(
        &self,
        skipped_legs: &[usize],
        decision: &mut Decision,
        builder: &mut ChangeBuilder,
    ) -> Result<()> {
        for (leg, account, amount) in self.accounts() {
            let result = match self.kind {
                SpendKind::Charge if skipped_legs.contains(&leg) => {
                    LegResult::accept(account.get_available(self.context.now, self.scope))
                }
                _ if skipped_legs.contains(&leg) => Ok(LegResult::Applied),
                SpendKind::Charge | SpendKind::Debit => {
                    charge::charge(self, account, amount, builder)
                }
                SpendKind::Settle => charge::settle(self, account, amount, builder),
                SpendKind::Reserve(seconds) | SpendKind::ReserveUpTo(seconds) => {
                    reserve::reserve(self, account, amount, seconds, builder)
                }
                SpendKind::Release => reserve::release(self, account, builder),
                SpendKind::Refund => charge::refund(self, account, amount, builder),
            };
            match result? {
                LegResult::Accepted(value) => decision.values.push(value),
                LegResult::Settled {
                    has_new_debt,
                    is_time_too_old,
                } => {
                    decision.legs_with_new_debt += usize::from(has_new_debt);
                    decision.is_time_too_old |= is_time_too_old;
                }
                LegResult::Rejected(reason) if decision.outcome == Outcome::Done => {
                    decision.outcome = Outcome::Rejected { leg, reason };
                }
                LegResult::Applied | LegResult::Rejected(_) => {}
            }
            builder.end_account();
        }
        Ok(())
    }

    /// Fails if a different request used the ID on `account`.
    #[inline]
    fn find_precedent(
        &self,
        account: &Account,
        amount: Amount,
        has_hold: bool,
    ) -> Result<Precedent> {
        if self.kind == SpendKind::Charge && has_hold {
            return Err(Error::Conflict("the id has a hold: settle or release it"));
        }
        let Some(record) = self.find_record(account) else {
            return Ok(Precedent::None);
        };
        let amounts = self.fingerprint(amount);
        let conflict = match (self.kind, &record.refund) {
            (SpendKind::Release, _) => return Ok(Precedent::None),
            (SpendKind::Refund, RefundState::Refunded(first)) if first.is_recovered() => {
                return Ok(Precedent::Recovered);
            }
            (SpendKind::Refund, RefundState::Refunded(first)) if *first == amounts => {
                return Ok(Precedent::Applied);
            }
            (SpendKind::Refund, RefundState::Refunded(_)) => {
                "the id has been refunded by another request"
            }
            (SpendKind::Refund, _) => return Ok(Precedent::None),
            (SpendKind::Reserve(_) | SpendKind::ReserveUpTo(_), _) => {
                "the id has already been charged or settled"
            }
            _ if record.charged.is_recovered() => return Ok(Precedent::Recovered),
            _ if record.charged == amounts
                && record.is_settlement == (self.kind == SpendKind::Settle) =>
            {
                return Ok(Precedent::Applied);
            }
            _ if record.is_settlement => "the id has been settled by another request",
            _ => "the id has been charged by another request",
        };
        Err(Error::Conflict(conflict))
    }

    /// Iterates over `(leg index, account, amount)` for the accounts that exist.
    fn accounts(&self) -> impl Iterator<Item = (usize, &'a Account, Amount)> {
        let legs = self.legs.iter().enumerate();
        legs.filter_map(|(number, leg)| Some((number, leg.account?, leg.amount)))
    }
}
