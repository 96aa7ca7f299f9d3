//! Small helpers for the replies that a migration reads.

use anyhow::Result;
use quota_core::time::Millis;
use redis::{ServerError, Value, cmd};

use crate::redis::Connection;

/// Deadlines follow the server's clock, not this machine's.
pub fn query_server_time(redis: &mut Connection) -> Result<Millis> {
    let (seconds, micros): (i64, i64) = cmd("TIME").query(redis)?;
    Ok(seconds * 1000 + micros / 1000)
}

pub fn filter_errors(replies: &[Value]) -> impl Iterator<Item = &ServerError> {
    replies.iter().filter_map(|reply| match reply {
        Value::ServerError(error) => Some(error),
        _ => None,
    })
}
