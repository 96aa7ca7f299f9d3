//! A SQL connection that reconnects after a failure.

use std::time::{Duration, Instant};

use crate::error::{Error, Result, Scope};
use crate::sql::{self, Address, SqlConnection};
use crate::telemetry::ErrorLogThrottle;

const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);
/// An idle connection is pinged this often, which also keeps MySQL from closing it.
const PING_INTERVAL: Duration = Duration::from_secs(2);

pub struct ReconnectingConnection {
    pub address: Address,
    sql: Option<SqlConnection>,
    error_log: ErrorLogThrottle,
    /// The connection error of the last operation, and when it occurred.
    failure: Option<(Error, Instant)>,
    last_used_at: Instant,
    /// The shortest round trip of the last successful ping.
    pub round_trip: Duration,
}

impl ReconnectingConnection {
    pub fn new(address: Address, sql: SqlConnection) -> Self {
        let mut connection = Self::new_disconnected(address, Duration::ZERO);
        connection.sql = Some(sql);
        connection.ping();
        connection
    }

    pub(super) fn new_disconnected(address: Address, round_trip: Duration) -> Self {
        Self {
            error_log: ErrorLogThrottle::new(address.to_string()),
            address,
            sql: None,
            failure: None,
            last_used_at: Instant::now(),
            round_trip,
        }
    }

    /// Unlike `run`, this does not treat a failure as an outage.
    pub(super) fn connect(&mut self) -> sql::Result<()> {
        self.sql = Some(SqlConnection::connect(&self.address)?);
        Ok(())
    }

    pub(super) fn disconnect(&mut self) {
        *self = Self::new_disconnected(self.address.clone(), self.round_trip);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub(super) fn get_idle_time(&self) -> Duration {
        self.last_used_at.elapsed()
    }

    /// Returns whether the last operation reached the database. Pings first if that is not recent.
    pub fn check_availability(&mut self) -> bool {
        if self.last_used_at.elapsed() >= PING_INTERVAL {
            self.ping();
        }
        self.failure.is_none()
    }

    /// Rolls back if `operation` fails, and logs connection errors.
    pub fn run<T, E: Into<Error>>(
        &mut self,
        operation: impl FnOnce(&mut SqlConnection) -> std::result::Result<T, E>,
    ) -> Result<T> {
        self.last_used_at = Instant::now();
        if let Some((error, failed_at)) = &self.failure
            && failed_at.elapsed() < RECONNECT_INTERVAL
        {
            return Err(error.clone());
        }
        let mut result = self.attempt(|sql| operation(sql).map_err(Into::into));
        self.last_used_at = Instant::now();
        match &mut result {
            Err(error) if error.scope == Scope::SqlConnection => {
                error.message = format!("{}: {error}", self.address);
                self.error_log.record_failure(error);
                self.failure = Some((error.clone(), Instant::now()));
            }
            _ => {
                self.error_log.record_success();
                self.failure = None;
            }
        }
        result
    }

    fn attempt<T>(&mut self, operation: impl FnOnce(&mut SqlConnection) -> Result<T>) -> Result<T> {
        let mut sql = match self.sql.take() {
            Some(sql) => sql,
            None => SqlConnection::connect(&self.address).map_err(Error::sql_connection)?,
        };
        let result = operation(&mut sql);
        match &result {
            Ok(_) => {}
            // Closing the connection rolls back.
            Err(error) if error.scope == Scope::SqlConnection => return result,
            Err(_) => sql.rollback().map_err(Error::sql_connection)?,
        }
        self.sql = Some(sql);
        result
    }

    fn ping(&mut self) {
        let round_trip = self.run(|sql| -> Result<_> {
            let mut shortest = Duration::MAX;
            for _ in 0..3 {
                let start = Instant::now();
                sql.execute_script("SELECT 1")
                    .map_err(Error::sql_connection)?;
                shortest = shortest.min(start.elapsed());
            }
            Ok(shortest)
        });
        self.round_trip = round_trip.unwrap_or(self.round_trip);
    }
}
