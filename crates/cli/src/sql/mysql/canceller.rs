//! Cancels a statement that waits for a lock, because MySQL's shortest lock timeout is one second.

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use super::options::Options;
use crate::sql::error::{Error, Result};

/// Works through a second connection, which is opened on first use.
pub struct LockWaitCanceller {
    connection_id: u32,
    /// A named lock that only the watched session holds. Behind a load balancer, or after a
    /// restart, the second connection may reach a server on which the id is another client's.
    session_lock: String,
    options: Options,
    session: Option<Conn>,
}

impl LockWaitCanceller {
    pub fn new(connection_id: u32, session_lock: String, options: Options) -> Self {
        Self {
            connection_id,
            session_lock,
            options,
            session: None,
        }
    }

    /// Returns false if the statement is only slow, and true if it was cancelled.
    pub async fn cancel_if_waiting(&mut self) -> Result<bool> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => self.options.connect().await?,
        };
        let is_waiting = self.is_waiting(&mut session).await?;
        if is_waiting {
            let kill = format!("KILL QUERY {}", self.connection_id);
            session.query_drop(kill).await?;
        }
        self.session = Some(session);
        Ok(is_waiting)
    }

    /// Without the `PROCESS` privilege, only the total number of row lock waits is visible. So this
    /// is also true while another session waits for a row.
    async fn is_waiting(&self, session: &mut Conn) -> Result<bool> {
        let query = format!(
            "SELECT IS_USED_LOCK('{}'); SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits';
             SHOW PROCESSLIST",
            self.session_lock
        );
        let mut results = session.query_iter(query).await?;
        let lock_owner: Vec<Row> = results.collect().await?;
        let row_wait_count: Vec<Row> = results.collect().await?;
        let processes: Vec<Row> = results.collect().await?;

        let get_text = |row: &Row, index: usize| row.get_opt::<String, _>(index)?.ok();
        let connection_id = Some(self.connection_id.to_string());
        let has_our_id = |row: &&Row| get_text(row, 0) == connection_id;
        if !lock_owner.iter().any(|row| has_our_id(&row)) {
            return Err(Error::connection("connected to a different server"));
        }
        let state = processes.iter().find(has_our_id);
        let state = state.and_then(|row| get_text(row, 6)).unwrap_or_default();
        let row_wait_count = row_wait_count.first().and_then(|row| get_text(row, 1));
        Ok(state.starts_with("Waiting for") || row_wait_count.as_deref() != Some("0"))
    }
}
