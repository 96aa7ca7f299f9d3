//! One transaction, which stores the journals of many accounts in a few statements.

mod applies;
mod own_tables;
mod user_rows;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use reconcile::{CommitCounter, CommitId, LockScope, Run, SqlState};

use super::requests::Deduplicated;
use super::schema;
use crate::error::{Error, Result, Scope, SectionId};
use crate::mapping::{Route, Router, RowKey, RowUpdate, UsageDelta};
use crate::redis::{Entry, Journal};
use crate::sql::{self, Dialect, SqlConnection};

#[derive(Clone, Copy, PartialEq)]
pub enum WriteMode {
    /// Assumes that no row is locked, and fails the batch otherwise. It locks the
    /// user's rows last, and so for the shortest time.
    Optimistic,
    /// Checks that first, and skips blocked accounts.
    Pessimistic,
}

/// The sections whose table is missing or locked, each with the error and when it occurred.
pub type UnavailableSections = BTreeMap<SectionId, (Error, Instant)>;

pub enum JournalOutcome {
    Committed,
    Blocked(Error),
    /// The transaction was full or ran out of time, so the journal needs another.
    Deferred,
}

impl JournalOutcome {
    pub fn is_committed(&self) -> bool {
        matches!(self, Self::Committed)
    }
}

#[derive(Default)]
pub struct CommitSummary {
    /// One for each journal.
    pub outcomes: Vec<JournalOutcome>,
    /// `None` if every journal was blocked before the transaction began.
    pub commit_id: Option<CommitId>,
    /// One for each committed journal, as of the commit.
    pub states: Vec<SqlState>,
    /// The runs that their tokens name, as of the commit.
    pub runs: Vec<Run>,
    /// How long the user's rows were locked.
    pub row_lock_time: Duration,
    pub inserted_count: usize,
    /// Entries that SQL already had.
    pub duplicate_count: usize,
    /// The account and id of each request that Redis has applied more than once.
    pub reapplied: Vec<(String, String)>,
    /// Describes an `[[apply]]` that matched several rows.
    pub multi_row_match: Option<String>,
}

pub struct Transaction<'a> {
    pub sql: &'a mut SqlConnection,
    pub router: &'a Router,
    pub unavailable: &'a UnavailableSections,
    pub commit_counter: &'a mut CommitCounter,
    pub source: &'a str,
    pub mode: WriteMode,
    /// How often these accounts have failed before.
    pub failure_count: u32,
    /// How long the user's rows should stay locked at most.
    pub target_time: Duration,
    /// The duration of the last `[[apply]]`, or initially a round trip.
    pub statement_time: &'a mut Duration,
}

/// One account's part of the transaction.
struct AccountWrite<'j> {
    journal: &'j Journal,
    route: Route,
    entries: Deduplicated<'j>,
    deltas: Vec<UsageDelta<'j>>,
    /// By the table's index.
    row_updates: BTreeMap<usize, RowUpdate>,
    state: SqlState,
    outcome: JournalOutcome,
}

impl AccountWrite<'_> {
    fn is_included(&self) -> bool {
        self.outcome.is_committed()
    }

    /// Returns the key of the account's row in a table, unless the account is blocked.
    fn get_row_key(&self, table_index: usize) -> Option<&RowKey> {
        let (_, key) = self.route.rows.iter().find(|row| row.0 == table_index)?;
        self.is_included().then_some(key)
    }
}

impl Transaction<'_> {
    /// After an error, the caller must roll back.
    pub fn run(mut self, journals: &[&Journal]) -> Result<CommitSummary> {
        let copies = Vec::from_iter(journals.iter().map(|_| OnceCell::new()));
        let mut writes: Vec<_> = journals
            .iter()
            .map(|journal| self.plan_write(journal))
            .collect();
        let mut summary = CommitSummary::default();
        if writes.iter().any(AccountWrite::is_included) {
            let keys = Vec::from_iter(journals.iter().map(|journal| &*journal.account.key));
            let start = Instant::now();
            schema::begin_with_writer_lock(self.sql, LockScope::Accounts(&keys))
                .map_err(Error::sql_connection)?;
            let commit_id = self.commit_counter.allocate_id(self.sql)?;
            self.select_new_entries(journals, &copies, &mut writes)?;
            self.probe_sections(&writes)?;
            self.skip_missing_rows_of_closed(&mut writes)?;
            if !self.is_pessimistic() {
                summary.runs = self.write_own_tables(&mut writes)?;
            }
            // SQLite locks the whole file when the transaction begins.
            let rows_locked_at = match self.sql.dialect {
                Dialect::Sqlite => start,
                _ => Instant::now(),
            };
            self.lock_user_rows(&mut writes)?;
            self.run_applies(&mut writes, &mut summary)?;
            if self.is_pessimistic() {
                summary.runs = self.write_own_tables(&mut writes)?;
            }
            self.update_user_rows(&writes)?;
            self.sql.commit()?;
            summary.row_lock_time = rows_locked_at.elapsed();
            self.commit_counter.confirm_commit(commit_id);
            summary.commit_id = Some(commit_id);
        }

        for write in writes {
            if write.is_included() {
                let Deduplicated { new, reapplied, .. } = &write.entries;
                summary.inserted_count += new.len();
                summary.duplicate_count += write.journal.entries.len() - new.len();
                let with_account =
                    |entry: &&Entry| (write.journal.account.name.clone(), entry.id.clone());
                summary.reapplied.extend(reapplied.iter().map(with_account));
                summary.states.push(write.state);
            }
            summary.outcomes.push(write.outcome);
        }
        Ok(summary)
    }

    fn is_pessimistic(&self) -> bool {
        self.mode == WriteMode::Pessimistic
    }

    fn plan_write<'j>(&self, journal: &'j Journal) -> AccountWrite<'j> {
        let (route, error) = match self.router.route(journal) {
            Ok(route) => {
                let failure = route
                    .sections()
                    .find_map(|section| self.unavailable.get(&section));
                (route, failure.map(|(error, _)| error.clone()))
            }
            Err(reason) => (Route::default(), Some(Error::account(reason))),
        };
        AccountWrite {
            journal,
            state: self.router.create_unread_state(&route.rows),
            route,
            entries: Deduplicated::default(),
            deltas: Vec::new(),
            row_updates: BTreeMap::new(),
            outcome: error.map_or(JournalOutcome::Committed, JournalOutcome::Blocked),
        }
    }

    /// An optimistic transaction can deadlock with another writer, which a pessimistic one cannot.
    fn classify_connection_error(&self, error: sql::Error) -> Error {
        match error.is_deadlock() && !self.is_pessimistic() {
            true => Error::new(Scope::Batch, error),
            false => Error::sql_connection(error),
        }
    }

    /// Excludes an account. An optimistic transaction fails instead, because it may already have
    /// inserted the account's entries.
    fn block_account(&self, write: &mut AccountWrite, error: Error) -> Result<()> {
        if !self.is_pessimistic() {
            return Err(Error::new(Scope::Batch, error));
        }
        write.outcome = JournalOutcome::Blocked(error);
        Ok(())
    }
}
