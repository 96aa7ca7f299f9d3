//! The in-memory data structures of an account. Decisions are made in `operations`.

pub mod account;
pub mod clock;
pub mod credit;
pub mod grant;
pub mod grant_set;
pub mod history;
pub mod hold_totals;
pub mod holds;
mod id_index;
pub mod idempotency_store;
pub mod indexed_grants;
pub mod journal;
pub mod journal_extras;
pub mod order;
mod pages;
pub mod segment;
