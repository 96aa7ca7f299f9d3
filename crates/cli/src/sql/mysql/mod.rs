//! The driver for MySQL and MariaDB.
//!
//! This does not use sqlx, which trusts the system's CAs in addition to a configured one.

mod canceller;
mod options;

use std::pin::pin;
use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row, from_row_opt};
use serde_json::Value;

use self::canceller::LockWaitCanceller;
pub use self::options::{OPTIONS, Options, parse_options};
use super::dialect::Dialect;
use super::error::{Error, Result};
use super::param::Param;
use crate::random::generate_seed;

/// Without strict mode, MySQL silently truncates a sum that overflows the user's column.
const SESSION_SETUP: &str = "
    SET NAMES utf8mb4;
    SET autocommit = 1, completion_type = 0, sql_safe_updates = 0, lock_wait_timeout = 1,
        sql_mode = CONCAT(@@sql_mode, ',STRICT_ALL_TABLES,PIPES_AS_CONCAT,NO_ENGINE_SUBSTITUTION');
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";
/// Undoes the short `wait_timeout` of a transaction. Between transactions, a connection may be
/// idle for as long as a scan of Redis takes.
pub const RESET_IDLE_TIMEOUT: &str = "SET wait_timeout = 28800";
/// Keeps the lock that identifies the session to its `LockWaitCanceller`.
pub const RELEASE_ADVISORY_LOCKS: &str =
    "DO RELEASE_ALL_LOCKS(); DO GET_LOCK(@quota_session_lock, 0)";

/// A longer timeout is left to the server, which never mistakes a slow statement for a lock wait.
const MAX_CANCELLATION_TIMEOUT: Duration = Duration::from_millis(500);
/// An upper bound on the bytes of a packet that are not text parameters.
const PACKET_OVERHEAD_BYTES: usize = 512;

pub struct Connection {
    session: Conn,
    canceller: LockWaitCanceller,
    pub max_allowed_packet: usize,
}

impl Connection {
    pub async fn open(options: &Options) -> Result<(Self, Dialect)> {
        let mut session = options.connect().await?;
        let lock = format!("quota_session_{:016x}", generate_seed());
        let setup = format!(
            "{SESSION_SETUP}; {RESET_IDLE_TIMEOUT}; SET @quota_session_lock = '{lock}';
             {RELEASE_ADVISORY_LOCKS}"
        );
        session.query_drop(setup).await?;
        if let Some(zone) = &options.time_zone {
            session.exec_drop("SET time_zone = ?", (zone,)).await?;
        }
        let server_info = "SELECT VERSION(), @@max_allowed_packet";
        let row = session.query_first(server_info).await?;
        let Some(Ok((version, max_allowed_packet))) = row.map(from_row_opt::<(String, usize)>)
        else {
            return Err(Error::connection(format!("invalid reply to {server_info}")));
        };
        let dialect = if version.contains("MariaDB") {
            Dialect::Mariadb
        } else {
            Dialect::Mysql
        };
        let connection = Self {
            // `KILL` takes the id from the handshake. A proxy with ids of its own fails the
            // canceller's check, so nothing is killed through it.
            canceller: LockWaitCanceller::new(session.id(), lock, options.clone()),
            session,
            max_allowed_packet,
        };
        Ok((connection, dialect))
    }

    pub async fn execute_script(&mut self, statements: &str) -> Result<()> {
        Ok(self.session.query_drop(statements).await?)
    }

    pub async fn execute(&mut self, statement: &str, params: &[Param<'_>]) -> Result<u64> {
        let params = self.bind_params(params)?;
        run_statement(&mut self.session, statement, params).await
    }

    pub async fn execute_with_timeout(
        &mut self,
        statement: &str,
        params: &[Param<'_>],
        timeout: Duration,
    ) -> Result<u64> {
        if timeout > MAX_CANCELLATION_TIMEOUT {
            return self.execute(statement, params).await;
        }
        let params = self.bind_params(params)?;
        let result = {
            let mut request = pin!(run_statement(&mut self.session, statement, params));
            // If the check fails, the server's lock timeout ends any wait after one second.
            let mut interval = timeout;
            loop {
                if let Ok(result) = tokio::time::timeout(interval, &mut request).await {
                    return result;
                }
                if !matches!(self.canceller.cancel_if_waiting().await, Ok(false)) {
                    break request.await;
                }
                interval = MAX_CANCELLATION_TIMEOUT.min(2 * interval);
            }
        };
        // This absorbs a late cancellation, which would otherwise abort the next statement.
        _ = self.session.query_drop("DO 0").await;
        result
    }

    pub async fn query(&mut self, query: &str, params: &[Param<'_>]) -> Result<Vec<Vec<Value>>> {
        let params = self.bind_params(params)?;
        let rows: Vec<Row> = self.session.exec(query, params).await?;
        let decode_row = |row: Row| row.unwrap().into_iter().map(decode_column).collect();
        rows.into_iter().map(decode_row).collect()
    }

    pub async fn count_placeholders(&mut self, statement: &str, _: &[Param<'_>]) -> Result<usize> {
        Ok(self.session.prep(statement).await?.num_params().into())
    }

    /// Rejects an oversized packet, to which the server would respond by disconnecting.
    fn bind_params(&self, params: &[Param]) -> Result<Vec<mysql_async::Value>> {
        let mut packet_len = PACKET_OVERHEAD_BYTES;
        let bind = |param: &Param| match *param {
            Param::Int(int) => int.into(),
            Param::Text(text) => {
                packet_len += text.map_or(0, str::len);
                text.into()
            }
        };
        let values = params.iter().map(bind).collect();
        if packet_len > self.max_allowed_packet {
            return Err(Error::data(format!(
                "a row of {packet_len} bytes exceeds max_allowed_packet, which is {}",
                self.max_allowed_packet
            )));
        }
        Ok(values)
    }
}

async fn run_statement(
    session: &mut Conn,
    statement: &str,
    params: Vec<mysql_async::Value>,
) -> Result<u64> {
    session.exec_drop(statement, params).await?;
    Ok(session.affected_rows())
}

fn decode_column(value: mysql_async::Value) -> Result<Value> {
    use mysql_async::Value::{Bytes, Int, NULL, UInt};
    Ok(match value {
        NULL => Value::Null,
        Int(int) => int.into(),
        UInt(int) => int.into(),
        Bytes(bytes) => String::from_utf8(bytes).map_err(Error::data)?.into(),
        other => return Err(Error::data(format!("{other:?} is not an integer or text"))),
    })
}
