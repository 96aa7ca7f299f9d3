//! The config, which maps accounts and counters to the user's tables and statements.

mod apply;
mod columns;
mod config;
mod correction_cause;
mod counter;
mod key_template;
mod keyed_table;
mod lookup;
mod read_failures;
mod router;
mod row;
mod table;
mod table_reads;
mod table_writes;
mod usage;

pub use self::config::Config;
pub use self::correction_cause::CorrectionCause;
pub use self::counter::{Count, Counter};
pub use self::key_template::RowKey;
pub use self::read_failures::ReadFailures;
pub use self::router::{Route, Router};
pub use self::table_writes::{RowEntries, RowUpdate};
pub use self::usage::{UsageDelta, sum_usage};
