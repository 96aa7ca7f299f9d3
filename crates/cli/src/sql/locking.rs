//! Lock timeouts and advisory locks.

use std::time::Duration;

use super::connection::SqlConnection;
use super::dialect::Dialect::{Mariadb, Mysql, Postgres, Sqlite};
use super::error::{ErrorKind, Result};
use super::mysql::RELEASE_ADVISORY_LOCKS;
use super::param::EMPTY_ROW_SET;

/// The `lock_timeout` of [`SqlConnection::try_read`] on PostgreSQL.
const READ_LOCK_TIMEOUT: Duration = Duration::from_millis(100);
const CANCELLABLE_ROW_COUNT: usize = 100;

impl SqlConnection {
    /// Limits lock waits for the rest of the transaction. MySQL's resolution is one second, and
    /// SQLite already holds the lock on the whole file.
    pub fn set_lock_timeout(&mut self, timeout: Duration) -> Result<()> {
        let setting = match self.dialect {
            Postgres => format!("LOCAL lock_timeout = {}", timeout.as_millis()),
            Mysql | Mariadb => format!("innodb_lock_wait_timeout = {}", timeout.as_secs().max(1)),
            Sqlite => return Ok(()),
        };
        self.execute_script(&format!("SET {setting}"))
    }

    /// Like `execute_batch`, with the early cancellation of `execute_with_timeout`. The chunks are
    /// small, so that a slow one is rarely mistaken for a lock wait.
    pub fn execute_batch_with_timeout(
        &mut self,
        statement: &str,
        rows: &[Vec<serde_json::Value>],
        timeout: Duration,
    ) -> Result<u64> {
        if matches!(self.dialect, Postgres | Sqlite) {
            return self.execute_batch(statement, rows);
        }
        let execute_chunk = |chunk: &[_]| {
            let json = serde_json::Value::from(chunk).to_string();
            self.execute_with_timeout(statement, &[super::Param::Text(Some(&json))], timeout)
        };
        rows.chunks(CANCELLABLE_ROW_COUNT).map(execute_chunk).sum()
    }

    /// Runs `read`, whose failure is the inner error unless the connection is lost. It is quick
    /// and leaves an open transaction usable. `probe` is a row set query on the same table, which
    /// MySQL runs first with `probe_timeout`, because its own shortest lock timeout is one second.
    pub fn try_read<T>(
        &mut self,
        in_transaction: bool,
        probe: &str,
        probe_timeout: Duration,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Result<T>> {
        // PostgreSQL has no default lock timeout, and any error aborts its transaction.
        let (begin, rollback) = match in_transaction {
            true => ("SAVEPOINT reading", "ROLLBACK TO SAVEPOINT reading"),
            false => ("BEGIN", "ROLLBACK"),
        };
        let result = match self.dialect {
            Postgres => {
                let timeout_ms = READ_LOCK_TIMEOUT.as_millis();
                self.execute_script(&format!(
                    "{begin}; SET LOCAL lock_timeout = {timeout_ms}; SET LOCAL jit = off"
                ))?;
                read(self)
            }
            Mysql | Mariadb => self
                .execute_with_timeout(probe, EMPTY_ROW_SET, probe_timeout)
                .and_then(|_| read(self)),
            Sqlite => read(self),
        };
        let value = match result {
            Err(error) if error.kind == ErrorKind::Connection => return Err(error),
            result => result,
        };
        if self.dialect == Postgres {
            self.execute_script(rollback)?;
        }
        Ok(value)
    }

    /// Begins a transaction that holds the advisory lock `name`, which must be a plain identifier.
    pub fn begin_with_advisory_lock(&mut self, name: &str) -> Result<()> {
        self.begin()?;
        match self.dialect {
            Postgres => {
                self.execute_script(&format!("SELECT pg_advisory_xact_lock(hashtext('{name}'))"))
            }
            Mysql | Mariadb => self.execute_script(&format!("DO GET_LOCK('{name}', 45)")),
            Sqlite => Ok(()),
        }
    }

    /// MySQL's advisory locks belong to the session, so a commit alone does not release them.
    pub fn commit_and_release_advisory_lock(&mut self) -> Result<()> {
        self.commit()?;
        match self.dialect {
            Mysql | Mariadb => self.execute_script(RELEASE_ADVISORY_LOCKS),
            Postgres | Sqlite => Ok(()),
        }
    }
}
