//! A lazily established connection to one server.

use std::io::{self, ErrorKind};
use std::time::Duration;

use anyhow::ensure;
use redis::{Cmd, ConnectionAddr, ConnectionLike, FromRedisValue, RedisError, RedisResult, cmd};

use super::connection::{Connection, Endpoint};
use super::reply::MapReply;
use crate::error::{Error, Result, Scope};

pub const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// For a topology query, which another server can answer too.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(1);

/// Connects on first use, and reconnects after any failure.
pub struct Node {
    endpoint: Endpoint,
    connection: Option<Connection>,
    /// In a cluster, the first and last slot of each range that the node serves.
    pub(super) slots: Vec<(u16, u16)>,
}

impl Node {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            connection: None,
            slots: Vec::new(),
        }
    }

    pub fn clone_disconnected(&self) -> Self {
        Self::new(self.endpoint.clone())
    }

    /// A node with the same credentials, database and TLS settings at another address.
    pub(super) fn clone_with_address(&self, host: String, port: u16) -> Self {
        let Endpoint { info, tls } = self.endpoint.clone();
        let info = info.set_addr(ConnectionAddr::Tcp(host, port));
        Self::new(Endpoint { info, tls })
    }

    pub(super) fn take_connection_from(&mut self, other: &mut Self) {
        self.connection = other.connection.take();
    }

    /// `host:port`.
    pub fn address(&self) -> String {
        self.endpoint.info.addr().to_string()
    }

    pub(super) fn host(&self) -> &str {
        match self.endpoint.info.addr() {
            ConnectionAddr::Tcp(host, _) => host,
            _ => "localhost",
        }
    }

    pub(super) fn uses_tls(&self) -> bool {
        self.endpoint.tls.is_some()
    }

    fn connect(&mut self) -> anyhow::Result<&mut Connection> {
        let connection = match self.connection.take().filter(Connection::is_open) {
            Some(connection) => connection,
            None => {
                let connection = Connection::open(&self.endpoint)?;
                connection.set_timeout(REPLY_TIMEOUT)?;
                connection
            }
        };
        Ok(self.connection.insert(connection))
    }

    /// An error names the server, and closes the connection so that no late reply is misread.
    pub fn with_connection<T>(
        &mut self,
        exchange: impl FnOnce(&mut Connection) -> anyhow::Result<T>,
    ) -> Result<T> {
        self.connect().and_then(exchange).map_err(|error| {
            self.connection = None;
            let cause = if is_timeout(&error) {
                "timed out. The server is blocked or unreachable, or rediss:// names a port without TLS".into()
            } else {
                error.to_string()
            };
            let message = format!("Redis at {}: {cause}", self.address());
            Error::new(Scope::RedisConnection, message)
        })
    }

    pub(super) fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        self.with_connection(|connection| Ok(command.query(connection)?))
    }

    /// Like `query`, with a short timeout in case the server is frozen.
    pub(super) fn query_topology<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        self.with_connection(|connection| {
            connection.set_timeout(DISCOVERY_TIMEOUT)?;
            let reply = command.query(connection)?;
            connection.set_timeout(REPLY_TIMEOUT)?;
            Ok(reply)
        })
    }

    /// Applies to the current connection only. A new one starts with [`REPLY_TIMEOUT`].
    pub(super) fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.with_connection(|connection| Ok(connection.set_timeout(timeout)?))
    }

    /// Returns `standalone`, `cluster` or `sentinel`.
    pub(super) fn query_mode(&mut self) -> Result<String> {
        self.with_connection(|connection| send_hello(connection)?.get("mode"))
    }

    /// A failure closes the connection, so a hostname that follows the primary is resolved again.
    pub fn ensure_primary(&mut self) -> Result<()> {
        self.with_connection(|connection| {
            let is_primary = send_hello(connection)?.has_value("role", "master");
            ensure!(is_primary, "the server is a replica");
            Ok(())
        })
    }
}

fn is_timeout(error: &anyhow::Error) -> bool {
    let io_kind = error.downcast_ref().map(io::Error::kind);
    matches!(io_kind, Some(ErrorKind::TimedOut | ErrorKind::WouldBlock))
        || error.downcast_ref().is_some_and(RedisError::is_timeout)
}

/// `HELLO` reports the mode and role, and every ACL user may send it.
fn send_hello(connection: &mut Connection) -> RedisResult<MapReply> {
    cmd("HELLO").arg(2).query(connection)
}
