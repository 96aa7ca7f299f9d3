//! The data that the module stores in Redis. Each kind of value has a module that reads its keys,
//! applies the rules of `quota_core`, and commits one plan.

pub mod account;
pub mod account_queue;
pub mod account_value;
pub mod batch;
pub mod counter;
pub mod inbox;
pub mod lost_entries;
mod read_hints;
pub mod reconcile_hints;
pub mod renamed_accounts;
mod unread_hints;
