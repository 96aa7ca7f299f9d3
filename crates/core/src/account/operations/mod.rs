//! The logic of each command. An operation validates its request, computes the result on an
//! `AccountTransaction`, and appends to a `ChangeBuilder`. It never mutates the account.

#![expect(
    clippy::arithmetic_side_effects,
    reason = "sums of 64-bit numbers fit in 128 bits"
)]

mod charge;
pub mod export;
pub mod grant;
pub mod maintenance;
pub mod open;
pub mod reconcile;
pub mod recover;
pub mod request;
mod reserve;
pub mod show;
mod spend;
