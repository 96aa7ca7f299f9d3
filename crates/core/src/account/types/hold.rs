//! One hold. Field order is part of the stored format.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::idempotency::{Allocation, IntervalAmount};
use super::scope::Scope;
use crate::time::Millis;

#[derive(Clone, Serialize, Deserialize)]
pub struct Hold<'a> {
    #[serde(with = "serde_bytes")]
    pub id: &'a [u8],
    /// In monotonic time.
    pub deadline: Millis,
    /// In server time, or 0 if a release before format 3 stored the hold.
    pub created: Millis,
    pub scope: Scope,
    /// The amount that was added in each interval, oldest first.
    pub increments: SmallVec<IntervalAmount, 1>,
    /// Expired credit that format 2 reserved for the hold. The settlement uses it first.
    pub retained: Cow<'a, [Allocation]>,
}

impl<'a> Hold<'a> {
    /// Creates a hold with no amount and no deadline yet.
    pub fn new(id: &'a [u8], created: Millis, scope: Scope) -> Self {
        Self {
            id,
            deadline: Millis::MIN,
            created,
            scope,
            increments: SmallVec::new(),
            retained: Cow::Borrowed(&[]),
        }
    }

    /// Returns the sum of the increments and the retained credit.
    pub fn amount(&self) -> i128 {
        let increments = self.increments.iter().map(|increment| increment.amount);
        let retained = self.retained.iter().map(|allocation| allocation.amount);
        increments
            .chain(retained)
            .map(|amount| amount.to_i128())
            .sum()
    }
}
