//! The error type of the sync. Its [`Scope`] says how far a failure reaches, and so how to recover.
//!
//! Errors that end the program at startup, such as an invalid config, are `anyhow` errors.

use std::fmt;

use crate::sql;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub struct Error {
    pub scope: Scope,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// The connection to one Redis primary. The iteration is abandoned.
    RedisConnection,
    /// The connection to the database. An open transaction may or may not have committed.
    SqlConnection,
    /// One of the user's tables is missing or locked, which blocks all of its accounts.
    Table(SectionId),
    /// An unidentified account failed a whole batch. Bisection finds it.
    Batch,
    /// One account is blocked until an operator fixes the cause.
    Account,
    /// One account is blocked by a row lock, which is routine unless it lasts.
    LockedAccount,
}

/// A `[[table]]` or an `[[apply]]`, by its index in the config.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SectionId {
    Table(usize),
    Apply(usize),
}

impl Error {
    pub fn new(scope: Scope, message: impl fmt::Display) -> Self {
        Self {
            scope,
            message: message.to_string(),
        }
    }

    pub fn account(message: impl fmt::Display) -> Self {
        Self::new(Scope::Account, message)
    }

    /// For a statement whose failure no account can have caused.
    pub fn sql_connection(error: sql::Error) -> Self {
        Self::new(Scope::SqlConnection, error)
    }
}

/// For a statement on the sync's own tables, where an account can only cause a data error.
impl From<sql::Error> for Error {
    fn from(error: sql::Error) -> Self {
        match error.kind {
            sql::ErrorKind::Data => Self::new(Scope::Batch, error),
            _ => Self::sql_connection(error),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
