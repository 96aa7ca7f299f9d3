//! Runs the `[[apply]]` statements of a transaction.

use std::time::{Duration, Instant};

use super::{AccountWrite, CommitSummary, JournalOutcome, Transaction};
use crate::error::{Error, Result, Scope, SectionId};
use crate::names::escape;
use crate::sql::{self, ErrorKind, Param};
use crate::store::schema::TABLE_LOCK_TIMEOUT;

/// How long an `[[apply]]` waits for a lock. It is short because the sync holds other row locks.
const APPLY_LOCK_TIMEOUT: Duration = Duration::from_millis(15);
/// Below MySQL's own lock timeout of one second.
const MAX_APPLY_LOCK_TIMEOUT: Duration = Duration::from_millis(800);

impl Transaction<'_> {
    /// Lock waits can make this slow, so a pessimistic transaction defers the remaining accounts
    /// after `target_time`.
    pub(super) fn run_applies(
        &mut self,
        writes: &mut [AccountWrite],
        summary: &mut CommitSummary,
    ) -> Result<()> {
        let has_statements = |write: &&mut AccountWrite| {
            write.is_included() && !write.route.applies.is_empty() && !write.deltas.is_empty()
        };
        let writes: Vec<_> = writes.iter_mut().filter(has_statements).collect();
        if writes.is_empty() {
            return Ok(());
        }
        let deadline = Instant::now() + self.target_time;
        self.sql.set_lock_timeout(APPLY_LOCK_TIMEOUT)?;
        if self.is_pessimistic() {
            self.sql.execute_script("SAVEPOINT account")?;
        }
        for (index, write) in writes.into_iter().enumerate() {
            if self.is_pessimistic() && index > 0 && Instant::now() > deadline {
                write.outcome = JournalOutcome::Deferred;
                continue;
            }
            match self.run_account_applies(write, summary) {
                Ok(()) if self.is_pessimistic() => {
                    self.sql
                        .execute_script("RELEASE SAVEPOINT account; SAVEPOINT account")?;
                }
                Ok(()) => {}
                Err(error) if error.scope == Scope::SqlConnection => return Err(error),
                Err(error) => {
                    self.block_account(write, error.clone())?;
                    match self.sql.execute_script("ROLLBACK TO SAVEPOINT account") {
                        Ok(()) => {}
                        Err(error) if error.kind == ErrorKind::Connection => {
                            return Err(Error::sql_connection(error));
                        }
                        // A trigger has rolled back the whole transaction.
                        Err(_) => return Err(Error::new(Scope::Batch, error)),
                    }
                }
            }
        }
        Ok(self.sql.set_lock_timeout(TABLE_LOCK_TIMEOUT)?)
    }

    /// Fails if a statement fails or matches no row.
    fn run_account_applies(
        &mut self,
        write: &AccountWrite,
        summary: &mut CommitSummary,
    ) -> Result<()> {
        let key = escape(&write.journal.account.key);
        for &index in &write.route.applies {
            let apply = &self.router.applies[index];
            let name = &apply.name;
            let fail = |scope, reason: String| Err(Error::new(scope, format!("{name}: {reason}")));
            for delta in &write.deltas {
                let params = match apply.bind_params(&key, delta) {
                    Ok(params) => params,
                    Err(reason) => return fail(Scope::Account, reason.to_string()),
                };
                match self.execute_apply(&apply.statement.text, &params) {
                    Ok(0) => return fail(Scope::Account, format!("matched no row for {params:?}")),
                    Ok(row_count @ 2..) if !apply.statement.is_insert => {
                        summary.multi_row_match =
                            Some(format!("{name} matched {row_count} rows for {params:?}"));
                    }
                    Ok(_) => {}
                    Err(error) => {
                        return match error.kind {
                            ErrorKind::Connection => Err(self.classify_connection_error(error)),
                            ErrorKind::Lock => fail(
                                Scope::LockedAccount,
                                format!("the row is locked for {params:?}"),
                            ),
                            ErrorKind::Table => {
                                fail(Scope::Table(SectionId::Apply(index)), error.message)
                            }
                            ErrorKind::Data => fail(Scope::Account, error.message),
                        };
                    }
                }
            }
        }
        Ok(())
    }

    fn execute_apply(&mut self, statement: &str, params: &[Param]) -> sql::Result<u64> {
        let start = Instant::now();
        let timeout = self.compute_apply_timeout();
        let row_count = self.sql.execute_with_timeout(statement, params, timeout)?;
        *self.statement_time = start.elapsed();
        Ok(row_count)
    }

    /// MySQL cannot distinguish a slow statement from a lock wait, so each failure doubles this.
    pub(super) fn compute_apply_timeout(&self) -> Duration {
        let backoff = APPLY_LOCK_TIMEOUT * 2_u32.pow(self.failure_count.min(6));
        (backoff + 2 * *self.statement_time).min(MAX_APPLY_LOCK_TIMEOUT)
    }
}
