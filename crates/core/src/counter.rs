//! Operations on plain integer counters.

use crate::{Amount, Error, RejectionReason, Result};

#[derive(Clone, Copy)]
pub enum CounterOperation {
    /// Subtracts from a balance, unless the balance is insufficient.
    Debit,
    /// Adds to a balance.
    Credit,
    /// Increments a count, unless the result would exceed `cap`.
    CountUp { cap: Option<Amount> },
    /// Decrements a count, saturating at 0.
    CountDown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CounterDecision {
    /// `value` is the resulting value. It needs writing only if `is_changed`.
    Accept {
        value: i64,
        is_changed: bool,
    },
    Reject(RejectionReason),
}

/// Interprets `stored` as a count: a missing or negative value is 0.
pub fn count(stored: Option<i64>) -> i64 {
    stored.unwrap_or(0).max(0)
}

impl CounterOperation {
    #[inline]
    pub fn decide(self, amount: Amount, stored: Option<i64>) -> Result<CounterDecision> {
        let accept = |before: i64, after: Option<i64>| {
            let value = after.ok_or(Error::Overflow)?;
            Ok(CounterDecision::Accept {
                value,
                is_changed: value != before,
            })
        };
        let reject = |reason| Ok(CounterDecision::Reject(reason));
        let (amount, count) = (amount.get(), count(stored));

        match (self, stored) {
            (Self::CountUp { cap: Some(cap) }, _) if amount > cap.get().saturating_sub(count) => {
                reject(RejectionReason::CapExceeded(count))
            }
            (Self::CountUp { .. }, _) => accept(count, count.checked_add(amount)),
            (Self::CountDown, _) => accept(count, count.checked_sub(amount.min(count))),
            (_, None) => reject(RejectionReason::Missing),
            (Self::Debit, Some(balance)) if balance < amount => {
                reject(RejectionReason::InsufficientBalance(balance))
            }
            (Self::Debit, Some(balance)) => accept(balance, balance.checked_sub(amount)),
            (Self::Credit, Some(balance)) => accept(balance, balance.checked_add(amount)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{CounterDecision::*, CounterOperation::*, RejectionReason::*, *};

    #[test]
    fn decides_boundary_values() {
        let (to, unchanged) = (
            |value| {
                Ok(Accept {
                    value,
                    is_changed: true,
                })
            },
            |value| {
                Ok(Accept {
                    value,
                    is_changed: false,
                })
            },
        );
        let up_to = |cap| CountUp {
            cap: Amount::new(cap),
        };
        for (row, (rule, amount, stored, expected)) in [
            (Debit, 1, None, Ok(Reject(Missing))),
            (Debit, 5, Some(5), to(0)),
            (Debit, 6, Some(5), Ok(Reject(InsufficientBalance(5)))),
            (Debit, 0, Some(5), unchanged(5)),
            (Debit, 0, Some(-1), Ok(Reject(InsufficientBalance(-1)))),
            (Credit, 1, None, Ok(Reject(Missing))),
            (Credit, 3, Some(-4), to(-1)),
            (Credit, 1, Some(i64::MAX), Err(Error::Overflow)),
            (up_to(5), 5, Some(-4), to(5)),
            (up_to(5), 2, Some(4), Ok(Reject(CapExceeded(4)))),
            (
                up_to(i64::MAX),
                i64::MAX,
                Some(1),
                Ok(Reject(CapExceeded(1))),
            ),
            (
                CountUp { cap: None },
                i64::MAX,
                Some(1),
                Err(Error::Overflow),
            ),
            (CountDown, 9, Some(2), to(0)),
            (CountDown, 1, Some(-4), unchanged(0)),
            (CountDown, 1, None, unchanged(0)),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(
                rule.decide(Amount::new(amount).unwrap(), stored),
                expected,
                "row {row}"
            );
        }
    }
}
