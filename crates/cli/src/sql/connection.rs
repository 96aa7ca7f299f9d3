//! A blocking connection over any of the asynchronous drivers.

use std::sync::LazyLock;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use super::address::{self, Address};
use super::dialect::Dialect;
use super::encoding::Encoding;
use super::error::{Error, ErrorKind, Result};
use super::param::Param;
use super::{mysql, postgres, sqlite};

const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// A larger row set is split into chunks.
const MAX_CHUNK_BYTES: usize = 2 << 20;

/// Shared by all connections. It has no threads of its own: each caller polls its own request, and
/// one of the blocked callers drives the I/O and timers for all.
static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build());

pub struct SqlConnection {
    driver: Driver,
    pub dialect: Dialect,
    pub encoding: Encoding,
    /// Whether each transaction reads one snapshot and cannot write. The user then needs only `SELECT`.
    pub is_read_only: bool,
}

enum Driver {
    Postgres(postgres::Connection),
    Mysql(Box<mysql::Connection>),
    Sqlite(sqlite::Connection),
}

/// Calls a method on the active driver, and blocks until it completes.
macro_rules! dispatch {
    ($sql:ident.$method:ident($($argument:expr),*)) => {
        dispatch!($sql.$method($($argument),*), REPLY_TIMEOUT)
    };
    ($sql:ident.$method:ident($($argument:expr),*), $timeout:expr) => {
        block_on($timeout, async {
            match &mut $sql.driver {
                Driver::Postgres(driver) => driver.$method($($argument),*).await,
                Driver::Mysql(driver) => driver.$method($($argument),*).await,
                Driver::Sqlite(driver) => driver.$method($($argument),*).await,
            }
        })
    };
}

impl SqlConnection {
    pub fn connect(address: &Address) -> Result<Self> {
        let timeout = address.connect_timeout;
        let mut encoding = Encoding::Unicode;
        let (driver, dialect) = match &address.server {
            address::Server::Postgres(options) => {
                // This applies the timeout to each host.
                let open = postgres::Connection::open(options, timeout);
                let mut driver = block_on(Duration::MAX, open)?;
                encoding = block_on(REPLY_TIMEOUT, driver.load_encoding())?;
                (Driver::Postgres(driver), Dialect::Postgres)
            }
            address::Server::Mysql(options) => {
                let (driver, dialect) = block_on(timeout, mysql::Connection::open(options))?;
                (Driver::Mysql(Box::new(driver)), dialect)
            }
            address::Server::Sqlite(options) => {
                let driver = block_on(timeout, sqlite::Connection::open(options))?;
                (Driver::Sqlite(driver), Dialect::Sqlite)
            }
        };
        Ok(Self {
            driver,
            dialect,
            encoding,
            is_read_only: address.is_read_only,
        })
    }

    /// Runs statements that take no parameters.
    pub fn execute_script(&mut self, statements: &str) -> Result<()> {
        dispatch!(self.execute_script(statements))
    }

    pub(super) fn execute_without_timeout(&mut self, statement: &str) -> Result<()> {
        dispatch!(self.execute_script(statement), Duration::MAX)
    }

    pub fn begin(&mut self) -> Result<()> {
        self.execute_script(match self.is_read_only {
            true => self.dialect.begin_read_only_statement(),
            false => self.dialect.begin_statement(),
        })
    }

    pub fn commit(&mut self) -> Result<()> {
        self.end_transaction("COMMIT")
    }

    pub fn rollback(&mut self) -> Result<()> {
        match self.end_transaction("ROLLBACK") {
            // SQLite returns an error if it has already rolled back automatically.
            Err(error) if error.kind != ErrorKind::Connection => Ok(()),
            result => result,
        }
    }

    fn end_transaction(&mut self, statement: &str) -> Result<()> {
        match self.driver {
            Driver::Mysql(_) => {
                self.execute_script(&format!("{statement}; {}", mysql::RESET_IDLE_TIMEOUT))
            }
            Driver::Postgres(_) | Driver::Sqlite(_) => self.execute_script(statement),
        }
    }

    /// Returns the number of matched rows, including unchanged ones.
    pub fn execute(&mut self, statement: &str, params: &[Param]) -> Result<u64> {
        dispatch!(self.execute(statement, params))
    }

    /// Like `execute`, but on MySQL, whose shortest lock timeout is one second, cancels a statement
    /// that appears to wait for a lock after `timeout`. A `timeout` above 500 ms is rounded up to
    /// the server's own. PostgreSQL relies on `set_lock_timeout`.
    pub fn execute_with_timeout(
        &mut self,
        statement: &str,
        params: &[Param],
        timeout: Duration,
    ) -> Result<u64> {
        let Driver::Mysql(driver) = &mut self.driver else {
            return self.execute(statement, params);
        };
        let request = driver.execute_with_timeout(statement, params, timeout);
        block_on(REPLY_TIMEOUT, request)
    }

    /// Each row is read as a tuple or struct. Its columns must be integers, text or null.
    pub fn query<Row: DeserializeOwned>(
        &mut self,
        statement: &str,
        params: &[Param],
    ) -> Result<Vec<Row>> {
        let rows = dispatch!(self.query(statement, params))?;
        let decode = |row| serde_json::from_value(Value::Array(row)).map_err(Error::data);
        rows.into_iter().map(decode).collect()
    }

    /// Returns the first column of the first row, or 0 if that is missing or null.
    pub fn query_integer(&mut self, statement: &str) -> Result<i64> {
        let rows = self.query::<(Option<i64>,)>(statement, &[])?;
        Ok(rows.first().and_then(|row| row.0).unwrap_or(0))
    }

    /// Executes a statement on a [`Dialect::row_set`] of `rows`. Does nothing if there are none.
    pub fn execute_batch(
        &mut self,
        statement: &str,
        rows: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<u64> {
        encode_chunks(rows, self.get_chunk_size(), self.encoding.clone())
            .map(|chunk| self.execute(statement, &[Param::Text(Some(&chunk))]))
            .sum()
    }

    /// Runs a query on a [`Dialect::row_set`] of `rows`. Does nothing if there are none.
    pub fn query_batch<Row: DeserializeOwned>(
        &mut self,
        statement: &str,
        rows: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<Vec<Row>> {
        let mut results = Vec::new();
        for chunk in encode_chunks(rows, self.get_chunk_size(), self.encoding.clone()) {
            results.extend(self.query(statement, &[Param::Text(Some(&chunk))])?);
        }
        Ok(results)
    }

    /// A chunk exceeds this size by at most one row.
    fn get_chunk_size(&self) -> usize {
        match &self.driver {
            Driver::Mysql(driver) => (driver.max_allowed_packet / 2).clamp(1, MAX_CHUNK_BYTES),
            Driver::Postgres(_) | Driver::Sqlite(_) => MAX_CHUNK_BYTES,
        }
    }

    /// Counts the placeholders of a statement without executing it.
    pub fn count_placeholders(&mut self, statement: &str, params: &[Param]) -> Result<usize> {
        dispatch!(self.count_placeholders(statement, params))
    }
}

fn encode_chunks(
    rows: impl IntoIterator<Item = impl Serialize>,
    chunk_size: usize,
    encoding: Encoding,
) -> impl Iterator<Item = String> {
    let mut rows = rows.into_iter().peekable();
    std::iter::from_fn(move || {
        rows.peek()?;
        let mut json = Vec::new();
        while let Some(row) = rows.next_if(|_| json.len() < chunk_size) {
            json.push(if json.is_empty() { b'[' } else { b',' });
            serde_json::to_writer(&mut json, &row)
                .expect("a tuple of strings and integers serializes");
        }
        json.push(b']');
        let json = String::from_utf8(json).expect("JSON is UTF-8");
        Some(encoding.escape_json(json).into_owned())
    })
}

fn block_on<T>(timeout: Duration, request: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = RUNTIME.as_ref().map_err(Error::connection)?;
    let result = runtime.block_on(async { tokio::time::timeout(timeout, request).await });
    result.map_err(|_| Error::timeout(timeout))?
}
