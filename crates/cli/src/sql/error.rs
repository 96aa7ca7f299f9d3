//! Classifies the errors of the drivers.

use std::fmt;
use std::time::Duration;

use mysql_async::IoError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    pub kind: ErrorKind,
    /// The SQLSTATE, or SQLite's own code.
    pub code: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    /// The server or the connection failed. The transaction is lost, or its outcome is unknown.
    Connection,
    /// A table, a column or a privilege is missing.
    Table,
    /// A lock wait timed out.
    Lock,
    /// A parameter value, or a row that it selects, was rejected.
    Data,
}

impl Error {
    pub fn connection(cause: impl fmt::Display) -> Self {
        Self {
            kind: ErrorKind::Connection,
            code: String::new(),
            message: cause.to_string(),
        }
    }

    pub(super) fn timeout(timeout: Duration) -> Self {
        Self::connection(format!("timed out after {timeout:?}"))
    }

    /// The transaction is lost, although the connection is still usable.
    pub fn is_deadlock(&self) -> bool {
        self.kind == ErrorKind::Connection && matches!(&*self.code, "40001" | "40P01")
    }

    pub fn data(cause: impl fmt::Display) -> Self {
        Self {
            kind: ErrorKind::Data,
            ..Self::connection(cause)
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(db_error) = error.as_db_error() else {
            return Self::connection(format_chain(&error));
        };
        let code = db_error.code().code();
        let kind = match (code, code.get(..2).unwrap_or_default()) {
            ("55P03", _) => ErrorKind::Lock,
            // `statement_timeout` expired.
            ("57014", _) => ErrorKind::Data,
            (_, "08" | "25" | "28" | "40" | "53" | "57" | "58" | "XX") => ErrorKind::Connection,
            (_, "0A" | "3F" | "42" | "55") => ErrorKind::Table,
            _ => ErrorKind::Data,
        };
        Self {
            kind,
            code: code.into(),
            message: db_error.message().into(),
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let Some(db_error) = error.as_database_error() else {
            return Self::connection(error);
        };
        let code = db_error.code().unwrap_or_default().into_owned();
        Self {
            kind: classify_sqlite_error(code.parse().unwrap_or_default()),
            code,
            message: db_error.message().into(),
        }
    }
}

impl From<mysql_async::Error> for Error {
    fn from(error: mysql_async::Error) -> Self {
        match error {
            mysql_async::Error::Server(error) => Self {
                kind: classify_mysql_error(error.code, &error.state),
                code: error.state,
                message: error.message,
            },
            mysql_async::Error::Io(IoError::Io(error)) => Self::connection(error),
            mysql_async::Error::Io(error) => Self::connection(error),
            mysql_async::Error::Driver(error) => Self::connection(error),
            error => Self::connection(error),
        }
    }
}

/// Joins an error and its causes, except those that it already quotes.
fn format_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut message = error.to_string();
    for cause in anyhow::Chain::new(error).map(ToString::to_string) {
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

fn classify_mysql_error(number: u16, state: &str) -> ErrorKind {
    match (number, state.get(..2).unwrap_or_default()) {
        // Lock wait timeout, or cancellation by `execute_with_timeout`.
        (1205 | 1317, _) => ErrorKind::Lock,
        // A full disk or table, a read-only server, a killed connection, statement-based binlog.
        (1021 | 1114 | 1290 | 1665 | 1836 | 1927 | 4031, _) => ErrorKind::Connection,
        (_, "08" | "25" | "28" | "40") => ErrorKind::Connection,
        (_, "42") => ErrorKind::Table,
        _ => ErrorKind::Data,
    }
}

fn classify_sqlite_error(extended_code: u32) -> ErrorKind {
    match extended_code & 0xff {
        // SQLITE_ERROR
        1 => ErrorKind::Table,
        // SQLITE_TOOBIG, SQLITE_CONSTRAINT and SQLITE_MISMATCH
        18..=20 => ErrorKind::Data,
        _ => ErrorKind::Connection,
    }
}
