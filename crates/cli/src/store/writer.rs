//! Writes batches over one connection, and sizes them so that each transaction is short.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use reconcile::{CommitCounter, CommitId, UserRow};

use super::connection::ReconnectingConnection;
use super::key_templates;
use super::schema::{self, SchemaMode};
use super::transaction::{CommitSummary, JournalOutcome, Transaction, WriteMode};
use super::writer_state::{SharedWriterState, count_fitting, estimate_cost};
use crate::error::{Result, Scope, SectionId};
use crate::mapping::{Config, Router, RowKey};
use crate::redis::Journal;
use crate::sql::{Address, SqlConnection};

/// How long the user's rows stay locked. It is short, because a top-up of such a row waits.
const TARGET_ROW_LOCK_TIME: Duration = Duration::from_millis(90);
/// Raises the target for a distant database, where latency alone would exceed it.
const TARGET_ROUND_TRIPS: u32 = 18;
/// A whole transaction may take this many times as long.
const TRANSACTION_TIME_FACTOR: u32 = 5;
/// How long writes stay pessimistic after a conflict.
const PESSIMISTIC_PERIOD: Duration = Duration::from_secs(2);
/// How long writes, and reads for reconciliation, skip a missing or locked table.
const TABLE_WRITE_BACKOFF: Duration = Duration::from_secs(1);
const TABLE_READ_BACKOFF: Duration = Duration::from_secs(2);

pub struct SqlWriter {
    pub router: Arc<Router>,
    pub connection: ReconnectingConnection,
    commit_counter: CommitCounter,
    /// The sync's `--name`.
    source: String,
    pub(super) shared_state: Arc<SharedWriterState>,
    statement_time: Duration,
}

impl SqlWriter {
    /// Validates the config against the database, and prepares the sync's own tables.
    pub fn open(
        address: Address,
        config: Config,
        schema_mode: SchemaMode,
        source: &str,
    ) -> anyhow::Result<Self> {
        let mut sql = SqlConnection::connect(&address)?;
        let mut router = Router::new(config, &mut sql)?;
        schema::prepare_tables(&mut sql, schema_mode)?;
        let retired = key_templates::register(&mut sql, &router.list_templates(), schema_mode)?;
        router.set_retired_templates(retired)?;
        let connection = ReconnectingConnection::new(address, sql);
        Ok(Self {
            shared_state: Arc::new(SharedWriterState::new(&router)),
            router: Arc::new(router),
            statement_time: connection.round_trip,
            connection,
            commit_counter: CommitCounter::new(crate::random::generate_seed()),
            source: source.into(),
        })
    }

    /// Another writer for the same database, which numbers its commits separately.
    pub(super) fn clone_disconnected(&self) -> Self {
        let (address, round_trip) = (self.connection.address.clone(), self.connection.round_trip);
        Self {
            router: self.router.clone(),
            connection: ReconnectingConnection::new_disconnected(address, round_trip),
            commit_counter: CommitCounter::new(crate::random::generate_seed()),
            source: self.source.clone(),
            shared_state: self.shared_state.clone(),
            statement_time: self.statement_time,
        }
    }

    /// Commits one transaction, and defers the journals that do not fit into it. `failure_count` is
    /// how often these accounts have failed before. An error's scope is `SqlConnection` or `Batch`.
    pub fn write_batch(
        &mut self,
        journals: &[&Journal],
        failure_count: u32,
    ) -> Result<CommitSummary> {
        let mut state = self.shared_state.lock();
        (state.unavailable).retain(|_, (_, since)| since.elapsed() < TABLE_WRITE_BACKOFF);
        let mut mode = if failure_count > 0 || Instant::now() < state.pessimistic_until {
            WriteMode::Pessimistic
        } else {
            WriteMode::Optimistic
        };
        drop(state);
        loop {
            let error = match self.run_transaction(journals, mode, failure_count) {
                Ok(summary) => return Ok(summary),
                Err(error) => error,
            };
            let mut state = self.shared_state.lock();
            match error.scope {
                Scope::Table(section) => {
                    _ = state.unavailable.insert(section, (error, Instant::now()))
                }
                Scope::Batch if mode == WriteMode::Optimistic => {}
                _ => return Err(error),
            }
            mode = WriteMode::Pessimistic;
            state.pessimistic_until = Instant::now() + PESSIMISTIC_PERIOD;
        }
    }

    fn run_transaction(
        &mut self,
        journals: &[&Journal],
        mode: WriteMode,
        failure_count: u32,
    ) -> Result<CommitSummary> {
        let costs = (journals.iter()).map(|journal| estimate_cost(&self.router, journal));
        let costs = Vec::from_iter(costs);
        let lock = &self.shared_state.transaction_lock;
        let _guards = match mode {
            WriteMode::Optimistic => (
                Some(lock.read().unwrap_or_else(PoisonError::into_inner)),
                None,
            ),
            WriteMode::Pessimistic => (
                None,
                Some(lock.write().unwrap_or_else(PoisonError::into_inner)),
            ),
        };
        let state = self.shared_state.lock();
        let count = count_fitting(&costs, state.get_capacity(mode));
        let unavailable = state.unavailable.clone();
        drop(state);

        let target_time = TARGET_ROW_LOCK_TIME.max(TARGET_ROUND_TRIPS * self.connection.round_trip);
        let start = Instant::now();
        let mut summary = self.connection.run(|sql| {
            let transaction = Transaction {
                sql,
                router: &self.router,
                commit_counter: &mut self.commit_counter,
                source: &self.source,
                unavailable: &unavailable,
                mode,
                failure_count,
                target_time,
                statement_time: &mut self.statement_time,
            };
            transaction.run(&journals[..count])
        })?;
        if failure_count == 0 && summary.outcomes.iter().all(JournalOutcome::is_committed) {
            let time = (summary.row_lock_time).max(start.elapsed() / TRANSACTION_TIME_FACTOR);
            let cost = costs[..count].iter().sum();
            let time_share = time.div_duration_f64(target_time);
            (self.shared_state.lock()).adjust_capacity(mode, cost, time_share);
        }
        (summary.outcomes).resize_with(journals.len(), || JournalOutcome::Deferred);
        Ok(summary)
    }

    /// Reads rows of one of the user's tables for reconciliation. Returns `None` if the table is
    /// missing or locked, so that the accounts of other tables do not wait for it.
    pub fn read_user_rows(
        &mut self,
        table_index: usize,
        keys: &[&RowKey],
        in_transaction: bool,
    ) -> Result<Option<Vec<UserRow>>> {
        let state = self.shared_state.lock();
        let write_failure = state.unavailable.get(&SectionId::Table(table_index));
        let failed_at = state
            .read_failures
            .get_last_failure_time(table_index)
            .max(write_failure.map(|(_, since)| *since));
        drop(state);
        if failed_at.is_some_and(|failed_at| failed_at.elapsed() < TABLE_READ_BACKOFF) {
            return Ok(None);
        }
        let table = &self.router.tables[table_index];
        let timeout = schema::TABLE_LOCK_TIMEOUT + self.statement_time;
        let rows = self
            .connection
            .run(|sql| table.try_read_rows(sql, keys, in_transaction, timeout))?;
        (self.shared_state.lock().read_failures).record(table_index, table, &rows);
        Ok(rows.ok())
    }

    /// Numbers the open transaction, which must hold the writer lock.
    pub fn allocate_commit_id(&mut self) -> Result<CommitId> {
        self.connection
            .run(|sql| self.commit_counter.allocate_id(sql))
    }

    pub fn commit(&mut self, commit_id: CommitId) -> Result<()> {
        self.connection.run(SqlConnection::commit)?;
        self.commit_counter.confirm_commit(commit_id);
        Ok(())
    }
}
