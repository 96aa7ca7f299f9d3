//! The `redis-quota` program. Each module imports only modules that are below it in this list.
//!
//! - `commands`: the options and top-level flow of each subcommand.
//! - `pipeline`: the threads of a running sync, and when they write, retry and reconcile.
//! - `store`: the sync's own tables, and the transaction that stores journals.
//! - `mapping`: the config, which maps accounts to the user's tables and statements.
//! - `redis`: topology discovery, and the module's commands on one primary.
//! - `telemetry`: health, metrics and rate-limited logging.
//! - `error`: the sync's error type.
//! - `sql`: drivers and dialects.
//! - `names`, `random`, `terminal`, `tls` and `urls`: small utilities.

pub mod commands;
pub mod error;
pub mod mapping;
mod names;
pub mod pipeline;
mod random;
pub mod redis;
pub mod sql;
pub mod store;
mod telemetry;
mod terminal;
mod tls;
mod urls;
