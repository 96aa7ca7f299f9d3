//! Adds the entries of a transaction to the rows of a `[[table]]`.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use reconcile::UserRow;

use super::key_template::RowKey;
use super::keyed_table::encode_row;
use super::lookup::Lookup;
use super::row::{Row, RowDelta, Usage};
use super::table::Table;
use super::usage::UsageDelta;
use crate::error::{Error, Scope};
use crate::names::build_reuse_prefix;
use crate::redis::{Entry, Journal};
use crate::sql::{self, ErrorKind, SqlConnection, Type};

/// How long an update waits for a lock that a trigger needs. Each step of a bisection waits again.
const UPDATE_LOCK_TIMEOUT: Duration = Duration::from_millis(30);
/// More than the bisection of a batch needs to isolate one row.
const MAX_FAILURE_STREAK: u32 = 16;

/// Outlives a transaction, because each step of a bisection is one.
#[derive(Default)]
pub(super) struct UpdateFailures {
    /// How many updates of several rows have failed since one succeeded.
    streak: AtomicU32,
    /// How many further updates expect a lock wait, and so are cancelled early on MySQL.
    cancellable_count: AtomicU32,
}

/// An account's row, and those of its entries that are new to SQL.
#[derive(Clone, Copy)]
pub struct RowEntries<'a> {
    pub key: &'a RowKey,
    pub journal: &'a Journal,
    pub entries: &'a [&'a Entry],
}

/// The pending change to a locked row.
#[derive(Clone, Copy)]
pub struct RowUpdate {
    delta: RowDelta,
    passes_filter: bool,
}

/// A locked row, and whether it passes `where`.
type LockResult = Result<(Row, bool), Error>;

/// The time of the charge that each refund returns, by the indexes of its row and its entry.
type ChargeTimes = HashMap<(usize, usize), i64>;

impl Table {
    /// Whether an account with these sums needs its row.
    pub fn is_affected_by(&self, deltas: &[UsageDelta]) -> bool {
        let counts_all_grants = self.format.has_balance && self.format.used.is_some();
        (deltas.iter()).any(|delta| counts_all_grants || delta.grant == self.grant)
    }

    /// Locks the rows without waiting. Returns for each the row as it will be after `update_rows`
    /// and the update, or the error that blocks its account.
    pub fn plan_updates(
        &self,
        sql: &mut SqlConnection,
        rows: &[RowEntries],
    ) -> sql::Result<Vec<Result<(UserRow, RowUpdate), Error>>> {
        let keys: Vec<_> = rows.iter().map(|row| row.key).collect();
        let locked = self.lock_rows(sql, &keys)?;
        let charge_times = match self.format.reset_at {
            Some(_) => find_charge_times(sql, rows)?,
            None => ChargeTimes::new(),
        };
        let plan_update = |(index, locked): (usize, LockResult)| {
            let (row, passes_filter) = locked?;
            let RowEntries {
                key,
                journal,
                entries,
            } = rows[index];
            let is_after_reset = |(entry_index, entry): &(usize, &Entry)| {
                let charge_time = charge_times.get(&(index, *entry_index));
                *charge_time.unwrap_or(&entry.time_ms) >= row.reset_ms
            };
            let entries = entries.iter().copied().enumerate().filter(is_after_reset);
            let mut entries: Vec<_> = entries.map(|(_, entry)| entry).collect();
            entries.sort_by_key(|entry| journal.entries.element_offset(entry));
            let usages = entries.into_iter().map(|entry| self.measure_usage(entry));
            let (row, delta) = (self.format.add_usage(row, usages, journal.snapshot.now_ms))
                .map_err(|reason| Error::account(format!("{self}: row {key:?}: {reason}")))?;
            let row = match passes_filter {
                true => self.format.to_user_row(row),
                false => UserRow::Excluded,
            };
            let update = RowUpdate {
                delta,
                passes_filter,
            };
            Ok((row, update))
        };
        Ok(locked.into_iter().enumerate().map(plan_update).collect())
    }

    fn measure_usage(&self, entry: &Entry) -> Usage {
        let parts = entry.parts.iter().filter(|part| part.0 == self.grant);
        Usage {
            of_grant: parts.map(|part| i128::from(part.2)).sum(),
            of_all_grants: entry.amount.into(),
        }
    }

    /// Locks for each key the row that passes `where`, or else its only row.
    fn lock_rows(&self, sql: &mut SqlConnection, keys: &[&RowKey]) -> sql::Result<Vec<LockResult>> {
        let block = |scope, reason| Some(Err(Error::new(scope, format!("{self}: {reason}"))));
        let block_locked = |key| {
            block(
                Scope::LockedAccount,
                format!("the row is locked for {key:?}"),
            )
        };
        let block_missing = |key| block(Scope::Account, format!("there is no row {key:?}"));

        // Each query decides some keys, and leaves the others to the next.
        let mut results: Vec<Option<LockResult>> = vec![None; keys.len()];
        let mut run_query = |select: &str, decide: &dyn Fn(usize, Option<Row>) -> _| {
            let indexes = (0..keys.len()).filter(|index| results[*index].is_none());
            let (indexes, keys): (Vec<_>, Vec<_>) =
                indexes.map(|index| (index, keys[index])).unzip();
            for (index, lookup) in indexes
                .into_iter()
                .zip(self.look_up_rows(sql, select, &keys)?)
            {
                results[index] = match lookup {
                    Lookup::Found(row) => decide(index, Some(row)),
                    Lookup::Missing => decide(index, None),
                    Lookup::Unusable(reason) => block(Scope::Account, reason),
                };
            }
            sql::Result::Ok(())
        };
        run_query(&self.statements.lock, &|_, row| Some(Ok((row?, true))))?;
        // SKIP LOCKED omits locked and missing rows alike, so a plain read tells them apart.
        run_query(&self.statements.select, &|index, row| match row {
            Some(_) => block_locked(keys[index]),
            None if self.unfiltered_statements.is_none() => block_missing(keys[index]),
            None => None,
        })?;
        if let Some(statements) = &self.unfiltered_statements {
            run_query(&statements.select, &|index, row| match row {
                Some(_) => None,
                None => block_missing(keys[index]),
            })?;
            run_query(&statements.lock, &|index, row| match row {
                Some(row) => Some(Ok((row, false))),
                None => block_locked(keys[index]),
            })?;
        }
        Ok(results.into_iter().flatten().collect())
    }

    /// Requires a successful probe of the table, and `plan_updates`. An error is therefore
    /// attributed to one of the rows, unless bisection keeps failing, which suggests all of them.
    pub fn update_rows(
        &self,
        sql: &mut SqlConnection,
        updates: &[(&RowKey, RowUpdate)],
    ) -> sql::Result<()> {
        if updates.is_empty() {
            return Ok(());
        }
        let error = match self.execute_updates(sql, updates) {
            Ok(()) => {
                self.update_failures.streak.store(0, Relaxed);
                return Ok(());
            }
            Err(error) if matches!(error.kind, ErrorKind::Lock | ErrorKind::Table) => error,
            Err(error) => return Err(error),
        };
        if error.kind == ErrorKind::Lock {
            (self.update_failures.cancellable_count).store(MAX_FAILURE_STREAK, Relaxed);
        }
        if updates.len() > 1
            && self.update_failures.streak.fetch_add(1, Relaxed) >= MAX_FAILURE_STREAK
        {
            self.update_failures.streak.store(0, Relaxed);
            return Err(error);
        }
        Err(match error.kind {
            ErrorKind::Lock => sql::Error::data("the update needs another row, which is locked"),
            _ => sql::Error::data(error),
        })
    }

    fn execute_updates(
        &self,
        sql: &mut SqlConnection,
        updates: &[(&RowKey, RowUpdate)],
    ) -> sql::Result<()> {
        sql.set_lock_timeout(UPDATE_LOCK_TIMEOUT)?;
        let is_cancellable = (self.update_failures.cancellable_count)
            .try_update(Relaxed, Relaxed, |count| count.checked_sub(1))
            .is_ok();
        let unfiltered = self.unfiltered_statements.iter();
        for (statements, passes_filter) in [&self.statements]
            .into_iter()
            .chain(unfiltered)
            .zip([true, false])
        {
            let is_selected = |(_, update): &&(_, RowUpdate)| {
                update.passes_filter == passes_filter && update.delta != RowDelta::default()
            };
            let rows = updates.iter().filter(is_selected);
            let expected = rows.clone().count() as u64;
            let rows = rows.map(|(key, RowUpdate { delta, .. })| {
                encode_row(&[delta.used, delta.balance], key)
            });
            let update = &statements.update;
            let matched = match is_cancellable {
                true => sql.execute_batch_with_timeout(
                    update,
                    &Vec::from_iter(rows),
                    UPDATE_LOCK_TIMEOUT,
                )?,
                false => sql.execute_batch(update, rows)?,
            };
            if matched != expected {
                return Err(sql::Error::data(format!(
                    "UPDATE matched {matched} rows, expected {expected}; check triggers and row-level security policies"
                )));
            }
        }
        Ok(())
    }
}

/// Dates each refund by the latest earlier charge or settlement of its id, which may be stored or
/// among the new entries.
fn find_charge_times(sql: &mut SqlConnection, rows: &[RowEntries]) -> sql::Result<ChargeTimes> {
    let mut charge_times = ChargeTimes::new();
    let record_charge =
        |charge_times: &mut ChargeTimes, row_index: usize, entry_index: usize, time_ms| {
            if time_ms <= rows[row_index].entries[entry_index].time_ms {
                let latest = charge_times
                    .entry((row_index, entry_index))
                    .or_insert(time_ms);
                *latest = time_ms.max(*latest);
            }
        };
    let mut refunds = Vec::new();
    for (row_index, row) in rows.iter().enumerate() {
        let mut refund_indexes = HashMap::<_, Vec<_>>::new();
        for (index, entry) in row.entries.iter().enumerate() {
            if entry.kind == "refund" {
                refunds.push((row_index, index, &row.journal.account.name, &entry.id));
                refund_indexes.entry(&entry.id).or_default().push(index);
            }
        }
        for charge in row.entries.iter().filter(|entry| entry.kind != "refund") {
            for index in refund_indexes.get(&charge.id).into_iter().flatten() {
                record_charge(&mut charge_times, row_index, *index, charge.time_ms);
            }
        }
    }
    refunds.retain(|(row_index, index, ..)| !charge_times.contains_key(&(*row_index, *index)));

    // The charges of a reused id are stored under a range of `request_id`.
    let ranges = refunds
        .into_iter()
        .flat_map(|(row_index, index, account, id)| {
            let prefix = build_reuse_prefix(id);
            [
                (id.clone(), id.clone()),
                (format!("{prefix}0"), format!("{prefix}:")),
            ]
            .map(|(low, high)| (row_index, index, account, low, high))
        });
    let dialect = sql.dialect;
    let query = format!(
        "SELECT v.row_index, v.entry_index, {} FROM {} {} quota_entries AS t
         ON t.account = v.account AND t.request_id BETWEEN v.low AND v.high AND t.kind <> 'refund'",
        dialect.to_unix_ms("t.at"),
        dialect.row_set(&[
            ("row_index", Type::Int),
            ("entry_index", Type::Int),
            ("account", Type::Name),
            ("low", Type::Name),
            ("high", Type::Name),
        ]),
        dialect.lookup_join()
    );
    for (row_index, entry_index, time_ms) in sql.query_batch(&query, ranges)? {
        record_charge(&mut charge_times, row_index, entry_index, time_ms);
    }
    Ok(charge_times)
}
