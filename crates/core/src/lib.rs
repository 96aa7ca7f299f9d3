//! The rules and stored formats of redis-quota. This crate has no Redis dependency and reads no
//! clock.
//!
//! - [`counter`] and [`receipt`]: operations on plain counters, and stored replies for retries.
//! - [`account`]: a state machine of grants, holds, idempotency records and a journal.
//! - [`inbox`]: unread counts per conversation.
//! - [`protocol`]: the rows and limits that the module and the sync program exchange.
//! - [`time`] and [`schedule`]: time parsing, and the periods of a renewing grant.
//! - [`keys`]: conventional key names for clients.
//! - [`codec`] and [`queue`]: serialization, and a queue of serialized records.

// A panic would abort the Redis server.
#![cfg_attr(
    not(test),
    warn(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unreachable,
        clippy::unwrap_used
    )
)]
#![forbid(unsafe_code)]

pub mod account;
mod amount;
pub mod codec;
pub mod counter;
mod error;
pub mod inbox;
pub mod keys;
mod outcome;
pub mod protocol;
pub mod queue;
pub mod receipt;
pub mod schedule;
pub mod time;

pub use amount::{Amount, parse_integer};
pub use error::{Error, Result};
pub use outcome::{Outcome, RejectionReason, Values};
