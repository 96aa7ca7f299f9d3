//! The sync's own tables, and the transaction that stores journals in them and in the user's.

mod account_row;
mod account_scan;
pub mod accounts;
mod alerts;
mod connection;
pub mod corrections;
pub mod entries;
mod grant_row;
pub mod history;
pub mod history_index;
pub mod imported_ids;
mod key_templates;
mod lost_usage;
mod pool;
pub mod prune;
pub mod requests;
pub mod runs;
pub mod schema;
pub mod tables;
mod transaction;
mod writer;
mod writer_state;

pub use self::account_scan::AccountScan;
pub use self::lost_usage::write_lost_usage;
pub use self::pool::{WriterLease, WriterPool};
pub use self::schema::SchemaMode;
pub use self::transaction::{CommitSummary, JournalOutcome};
pub use self::writer::SqlWriter;
