//! Blocking connections to PostgreSQL, MySQL, MariaDB and SQLite. Every difference between the
//! dialects is in this directory.
//!
//! Statements operate on row sets. A row set is sent as one JSON parameter, which
//! [`Dialect::row_set`] expands into a table, so a statement costs one round trip for any row count.

mod address;
mod catalog;
mod column_types;
mod connection;
mod dialect;
mod encoding;
mod error;
mod history;
mod locking;
mod mysql;
mod param;
mod postgres;
mod sqlite;
mod statement;

pub use self::address::Address;
pub use self::catalog::{Column, ColumnKind, TableDescription};
pub use self::column_types::{NumberType, TimeType};
pub use self::connection::SqlConnection;
pub use self::dialect::{Dialect, Type};
pub use self::encoding::Encoding;
pub use self::error::{Error, ErrorKind, Result};
pub use self::history::TimeIndex;
pub use self::param::{EMPTY_ROW_SET, Param};
pub use self::statement::UserStatement;
