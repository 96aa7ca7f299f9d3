//! The results of requests that do not fail with an error.

use smallvec::SmallVec;

/// One value per leg of a request.
pub type Values = SmallVec<i64, 4>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Done,
    /// The request is a retry or a no-op.
    Repeated,
    /// `leg` is the zero-based index of the first rejected leg.
    Rejected {
        leg: usize,
        reason: RejectionReason,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RejectionReason {
    Missing,
    /// Contains the available amount or, for a refund, the charged amount.
    InsufficientBalance(i64),
    /// Contains the current count.
    CapExceeded(i64),
    /// The account has no idempotency record of the charge to refund.
    UnknownId,
}

impl RejectionReason {
    /// Returns the status code and the value for the reply.
    pub fn code_and_value(self) -> (i64, i64) {
        match self {
            Self::Missing => (-1, 0),
            Self::InsufficientBalance(value) | Self::CapExceeded(value) => (-2, value),
            Self::UnknownId => (-3, 0),
        }
    }
}
