//! Value types that every other layer of an account uses.

pub mod entry;
pub mod grant_name;
pub mod hold;
pub mod idempotency;
pub mod labels;
pub mod scope;

use crate::time::{Millis, Seconds};

/// Numbers the intervals between an account's boundaries consecutively.
pub type IntervalNumber = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpendKind {
    Charge,
    /// A charge without an ID. It stores no idempotency record, and its entry gets a generated ID.
    Debit,
    Reserve(Seconds),
    /// Holds the lesser of the amount and the available balance.
    ReserveUpTo(Seconds),
    Release,
    Settle,
    Refund,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    pub journaling: Journaling,
    pub id_retention: Seconds,
    pub idle_timeout: Option<Seconds>,
    /// Whether `LOAD` created the account.
    pub is_loaded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Journaling {
    Off,
    /// Enabled after creation, so earlier usage may not be recorded in SQL.
    EnabledLater,
    Always,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            journaling: Journaling::Off,
            id_retention: Seconds::HOUR,
            idle_timeout: None,
            is_loaded: false,
        }
    }
}

/// The time and unique nonce of a request.
#[derive(Clone, Copy)]
pub struct RequestContext {
    pub now: Millis,
    /// Unique across all servers. The low 64 bits should also be unique.
    pub nonce: u128,
}

/// The limits on an account's totals keep every value within `i64`. Only forged operations
/// saturate.
pub fn saturate_to_i64(n: i128) -> i64 {
    n.clamp(i64::MIN.into(), i64::MAX.into()) as i64
}
