//! The reconciler's backends on a real primary and a real database.
//!
//! A writer is leased for each statement, or for a whole transaction. So the only Redis call that
//! can delay another primary's worker is the read under the writer lock.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::mem;

use reconcile::{
    Backend, CommitId, CorrectionRequest, FoundAccount, IdPage, LockScope, Presence, RedisBackend,
    RedisSnapshot, RequestPage, Run, RunTable, SqlBackend, SqlState, SqlUpdate, StoredRequest,
    UnstoredParts, UserRow,
};
use redis::Value;

use crate::error::{Error, Result, Scope};
use crate::redis::{
    AccountKey, Journal, Keys, Primary, Response, build_correction, build_recreate,
};
use crate::sql::{self, SqlConnection};
use crate::store::{
    JournalOutcome, SqlWriter, WriterLease, WriterPool, accounts, imported_ids, requests, runs,
    schema, write_lost_usage,
};

/// By the account's key.
pub type AccountFailures = HashMap<Vec<u8>, Error>;

pub struct LiveBackend<'a> {
    primary: &'a mut Primary,
    pool: &'a WriterPool,
    /// The writer that has an open transaction.
    transaction: Option<WriterLease<'a>>,
    /// The result of the next `read_runs`, if a commit has just read it.
    pub(super) known_runs: Option<Vec<Run>>,
    failures: AccountFailures,
    postponed: Keys,
}

impl<'a> LiveBackend<'a> {
    pub fn new(primary: &'a mut Primary, pool: &'a WriterPool) -> Self {
        Self {
            primary,
            pool,
            transaction: None,
            known_runs: None,
            failures: HashMap::new(),
            postponed: Vec::new(),
        }
    }

    /// Returns the accounts whose command Redis rejected, and those whose table was unreadable.
    pub fn finish(mut self) -> (AccountFailures, Keys) {
        (
            mem::take(&mut self.failures),
            mem::take(&mut self.postponed),
        )
    }

    fn with_writer<T>(&mut self, operation: impl FnOnce(&mut SqlWriter) -> Result<T>) -> Result<T> {
        let result = match &mut self.transaction {
            Some(writer) => operation(writer),
            None => operation(&mut self.pool.acquire()),
        };
        // After an error, the writer has rolled back.
        result.inspect_err(|_| self.transaction = None)
    }

    fn with_sql<T>(
        &mut self,
        operation: impl FnOnce(&mut SqlConnection) -> sql::Result<T>,
    ) -> Result<T> {
        self.with_writer(|writer| writer.connection.run(operation))
    }

    /// Fails if the account is blocked.
    fn write_journal(&mut self, journal: &Journal) -> Result<Option<CommitId>> {
        let mut summary = self.with_writer(|writer| writer.write_batch(&[journal], 0))?;
        match summary.outcomes.pop() {
            Some(JournalOutcome::Committed) => Ok(summary.commit_id),
            Some(JournalOutcome::Blocked(error)) => Err(error),
            Some(JournalOutcome::Deferred) | None => Ok(None),
        }
    }

    /// Returns whether each request was applied, and records those that Redis rejected.
    fn collect_results(
        &mut self,
        requests: &[CorrectionRequest],
        responses: Vec<Response>,
    ) -> Vec<bool> {
        let mut applied = Vec::new();
        for (request, response) in requests.iter().zip(responses) {
            applied.push(matches!(response, Response::Reply(Value::Int(1))));
            if let Response::Rejected(error) = response {
                self.failures.insert(request.key.clone(), error);
            }
        }
        applied
    }

    /// Fills in the rows of the user's tables that `states` has as unread.
    pub fn read_user_rows(
        &mut self,
        snapshots: &[&RedisSnapshot],
        states: &mut [SqlState],
    ) -> Result<()> {
        let in_transaction = self.transaction.is_some();
        for (index, table) in self.pool.router.tables.iter().enumerate() {
            let mut row_keys = Vec::new();
            let mut unread = Vec::new();
            for (snapshot, state) in snapshots.iter().zip(&mut *states) {
                if let Some(row @ UserRow::Unread) = state.rows.get_mut(&table.grant_name)
                    && let Ok(Some(row_key)) = table.parse_row_key(&snapshot.key)
                {
                    row_keys.push(row_key);
                    unread.push((&snapshot.key, row));
                }
            }
            if row_keys.is_empty() {
                continue;
            }
            let row_keys = Vec::from_iter(&row_keys);
            match self
                .with_writer(|writer| writer.read_user_rows(index, &row_keys, in_transaction))?
            {
                Some(rows) => {
                    for ((_, target), row) in unread.into_iter().zip(rows) {
                        *target = row;
                    }
                }
                None => self
                    .postponed
                    .extend(unread.into_iter().map(|(key, _)| key.clone())),
            }
        }
        Ok(())
    }
}

impl Drop for LiveBackend<'_> {
    fn drop(&mut self) {
        if self.transaction.is_some() {
            _ = self.rollback();
        }
    }
}

impl Backend for LiveBackend<'_> {
    type Error = Error;
    type Entries = Journal;
}

impl RedisBackend for LiveBackend<'_> {
    fn read_snapshots(&mut self, keys: &[&[u8]]) -> Result<Vec<(RedisSnapshot, Journal)>> {
        let keys = keys.iter().map(|key| key.to_vec()).collect();
        let mut journals = self.primary.read_snapshots_with_timeout(keys)?;
        // A rename must reach SQL even if the new key is blocked, because the former key waits for it.
        journals.retain(|journal| {
            journal.has_journal
                && (journal.snapshot.is_renamed() || self.pool.router.route(journal).is_ok())
        });
        Ok(journals
            .into_iter()
            .map(|journal| (journal.snapshot.clone(), journal))
            .collect())
    }

    fn apply_corrections(&mut self, requests: &[CorrectionRequest]) -> Result<Vec<bool>> {
        let responses = self
            .primary
            .send_pipeline(requests.iter().map(build_correction))?;
        Ok(self.collect_results(requests, responses))
    }

    fn recreate(&mut self, requests: &[CorrectionRequest]) -> Result<Vec<bool>> {
        let responses = self
            .primary
            .send_to_owner(requests.iter().map(build_recreate))?;
        Ok(self.collect_results(requests, responses))
    }

    fn read_ids(&mut self, cursors: &[(&[u8], i64)]) -> Result<Vec<Option<IdPage>>> {
        self.primary.read_ids(cursors)
    }

    fn probe(&mut self, keys: &[&[u8]]) -> Result<Vec<Presence>> {
        let results = self.primary.probe(keys)?;
        let record_failure = |(key, result): (&&[u8], Result<Presence>)| {
            result.unwrap_or_else(|error| {
                self.failures.insert(key.to_vec(), error);
                Presence::Unknown
            })
        };
        Ok(keys.iter().zip(results).map(record_failure).collect())
    }

    fn read_epoch(&mut self) -> Result<i64> {
        Ok(self.primary.take_hints(0)?.epoch)
    }
}

impl SqlBackend for LiveBackend<'_> {
    fn begin(&mut self, scope: LockScope) -> Result<()> {
        self.transaction = Some(self.pool.acquire());
        self.with_sql(|sql| schema::begin_with_writer_lock(sql, scope))
    }

    fn allocate_commit_id(&mut self) -> Result<CommitId> {
        self.with_writer(SqlWriter::allocate_commit_id)
    }

    fn commit(&mut self, commit_id: CommitId) -> Result<()> {
        self.with_writer(|writer| writer.commit(commit_id))?;
        self.transaction = None;
        Ok(())
    }

    fn rollback(&mut self) -> Result<()> {
        self.with_sql(SqlConnection::rollback)?;
        self.transaction = None;
        Ok(())
    }

    fn store_former_entries(
        &mut self,
        former: &RedisSnapshot,
        journal: &Journal,
    ) -> Result<Option<CommitId>> {
        let mut moved = Journal {
            account: AccountKey::new(former.key.clone()),
            snapshot: former.clone(),
            ..journal.clone()
        };
        let mut result = self.write_journal(&moved);
        // The user's row may have been renamed with the key. The sync's own tables still get the
        // former key, by which they detect a duplicate.
        if result
            .as_ref()
            .is_err_and(|error| error.scope == Scope::Account)
            && self.probe(&[&former.key])? == [Presence::Missing]
        {
            moved.account.key.clone_from(&journal.account.key);
            result = self.write_journal(&moved);
        }
        match result {
            Err(error) if error.scope != Scope::SqlConnection => {
                self.failures.insert(journal.account.key.clone(), error);
                Ok(None)
            }
            result => result,
        }
    }

    fn find_unstored_parts(
        &mut self,
        journals: &[Journal],
        states: &mut [SqlState],
    ) -> Result<Vec<UnstoredParts>> {
        let copies = Vec::from_iter(journals.iter().map(|_| OnceCell::new()));
        let journals = Vec::from_iter(journals);
        let billed = self.with_sql(|sql| requests::find_billed(sql, &journals))?;
        let mut unstored = Vec::new();
        for (index, billed) in billed.into_iter().enumerate() {
            let (journal, entries) =
                billed.deduplicate(journals[index], &states[index], &copies[index]);
            let state = &mut states[index];
            state.reapplied = entries.list_reapplied_parts(journal, state);
            let parts = entries.list_new_parts(journal, state);
            unstored.push(parts.filter(|_| entries.possibly_pruned.is_none()));
        }
        Ok(unstored)
    }

    fn read_states(&mut self, snapshots: &[&RedisSnapshot]) -> Result<Vec<SqlState>> {
        let router = &self.pool.router;
        let create_state = |snapshot: &&RedisSnapshot| {
            router.create_unread_state(&router.find_rows(&snapshot.key).unwrap_or_default())
        };
        let mut states: Vec<_> = snapshots.iter().map(create_state).collect();
        self.read_user_rows(snapshots, &mut states)?;
        self.with_sql(|sql| {
            accounts::read_states(sql, snapshots, &mut Vec::from_iter(&mut states))
        })?;
        Ok(states)
    }

    fn write_updates(&mut self, updates: &[SqlUpdate]) -> Result<()> {
        let router = &self.pool.router;
        for update in updates.iter().filter(|update| !update.usage.is_empty()) {
            self.with_writer(|writer| {
                writer
                    .connection
                    .run(|sql| write_lost_usage(sql, router, update))
            })?;
        }
        self.with_sql(|sql| accounts::write_updates(sql, updates))
    }

    fn write_epochs(&mut self, epochs: &[(&[u8], Option<i64>)]) -> Result<()> {
        self.with_sql(|sql| accounts::write_epochs(sql, epochs))
    }

    fn find_accounts(&mut self, incarnations: &[i64]) -> Result<Vec<FoundAccount>> {
        self.with_sql(|sql| accounts::find_accounts(sql, incarnations))
    }

    fn read_requests(
        &mut self,
        accounts: &[(&[u8], i64)],
        cursor: Option<&str>,
    ) -> Result<RequestPage> {
        self.with_sql(|sql| requests::read_requests(sql, accounts, cursor))
    }

    fn import_requests(&mut self, accounts: &[(&[u8], &[StoredRequest])]) -> Result<()> {
        self.with_sql(|sql| imported_ids::insert_requests(sql, accounts))
    }

    fn read_runs(&mut self, run_ids: &[i64]) -> Result<Vec<Run>> {
        match self.known_runs.take() {
            Some(runs) if self.transaction.is_none() => Ok(runs),
            _ => self.with_sql(|sql| runs::read_runs(sql, run_ids)),
        }
    }

    fn record_losses(&mut self, lost: &[CommitId]) -> Result<()> {
        self.with_sql(|sql| {
            lost.iter()
                .try_for_each(|commit_id| sql.record_loss(*commit_id))
        })
    }

    fn accept_losses(&mut self) -> Result<()> {
        self.with_sql(runs::accept_losses)
    }
}
