//! The tables `quota_accounts`, `quota_lives`, `quota_grants` and `quota_grant_versions`.

use reconcile::{AccountRecord, Closure, FoundAccount, RedisSnapshot, SqlState, SqlUpdate};

use super::account_row::{AccountsTableRow, encode_account_row};
use super::grant_row::{GrantsTableRow, encode_grant_row, encode_version_row};
use super::tables::{ACCOUNTS, GRANT_VERSIONS, GRANTS, INCARNATIONS};
use crate::names::encode_name;
use crate::sql::Type::{Int, Name};
use crate::sql::{self, Dialect, SqlConnection};

/// Fills in `states` from the sync's own tables. Their `rows` must already name the mapped grants.
/// The records come first, so that without a lock no `head` is newer than the usage.
pub fn read_states(
    sql: &mut SqlConnection,
    snapshots: &[&RedisSnapshot],
    states: &mut [&mut SqlState],
) -> sql::Result<()> {
    let names: Vec<_> = snapshots
        .iter()
        .map(|snapshot| encode_name(&snapshot.key))
        .collect();
    for (state, record) in states.iter_mut().zip(read_records(sql, &names)?) {
        state.record = record;
    }
    let is_known = |(index, _): &(usize, _)| states[*index].record.is_some();
    let known: Vec<_> = names.iter().enumerate().filter(is_known).collect();
    read_grants(sql, known.iter().copied(), states)?;
    read_usage(sql, snapshots, &names, states)?;

    // The incarnation of an open account's record is never closed.
    let incarnations = known
        .iter()
        .map(|&(index, name)| (index, name, snapshots[index].sql_incarnation()));
    let incarnations = incarnations.filter(|&(index, _, incarnation)| {
        let record = states[index].record.as_ref();
        record.is_some_and(|record| record.is_closed || record.incarnation != incarnation)
    });
    let query = format!(
        "SELECT v.n, t.closed FROM {} {} quota_lives AS t ON t.account = v.account AND t.life = v.life",
        sql.dialect
            .row_set(&[("n", Int), ("account", Name), ("life", Int)]),
        sql.dialect.lookup_join()
    );
    let mut is_closed = vec![None; snapshots.len()];
    for (index, closed) in sql.query_batch::<(usize, Option<i64>)>(&query, incarnations)? {
        is_closed[index] = Some(closed == Some(1));
    }
    for ((state, snapshot), is_closed) in states.iter_mut().zip(snapshots).zip(is_closed) {
        state.set_relation(snapshot, is_closed);
    }
    Ok(())
}

/// Takes the encoded names of accounts.
pub fn read_records(
    sql: &mut SqlConnection,
    names: &[String],
) -> sql::Result<Vec<Option<AccountRecord>>> {
    let query = format!(
        "SELECT v.n{} FROM {} {} quota_accounts AS t ON t.account = v.account",
        AccountsTableRow::list_columns(),
        sql.dialect.row_set(&[("n", Int), ("account", Name)]),
        sql.dialect.lookup_join()
    );
    let mut records = vec![None; names.len()];
    for row in sql.query_batch::<AccountsTableRow>(&query, names.iter().enumerate())? {
        let index = row.number;
        records[index] = Some(row.into_parts().1);
    }
    Ok(records)
}

/// Finds the open accounts that have had these incarnations, each with its index. It scans
/// `quota_lives`, as only a rename needs it.
pub fn find_accounts(
    sql: &mut SqlConnection,
    incarnations: &[i64],
) -> sql::Result<Vec<FoundAccount>> {
    let query = format!(
        "SELECT v.n{} FROM {} JOIN quota_lives AS l ON l.life = v.life
         JOIN quota_accounts AS t ON t.account = l.account
         WHERE coalesce(l.closed, 0) = 0 AND coalesce(t.closed, 0) = 0",
        AccountsTableRow::list_columns(),
        sql.dialect.row_set(&[("n", Int), ("life", Int)])
    );
    let to_account = |row: AccountsTableRow| {
        let index = row.number;
        let (key, record) = row.into_parts();
        (index, key, record)
    };
    let rows = sql.query_batch(&query, incarnations.iter().enumerate())?;
    Ok(rows.into_iter().map(to_account).collect())
}

fn read_grants<'a>(
    sql: &mut SqlConnection,
    accounts: impl Iterator<Item = (usize, &'a String)>,
    states: &mut [&mut SqlState],
) -> sql::Result<()> {
    let columns = GRANTS.columns[1..].iter();
    let columns: String = columns.map(|(name, _)| format!(", t.{name}")).collect();
    let query = format!(
        "SELECT v.n{columns} FROM {} {} quota_grants AS t ON t.account = v.account",
        sql.dialect.row_set(&[("n", Int), ("account", Name)]),
        sql.dialect.lookup_join()
    );
    for row in sql.query_batch::<GrantsTableRow>(&query, accounts)? {
        let (index, name, grant) = row.into_parts();
        states[index].grants.insert(name, grant);
    }
    Ok(())
}

fn read_usage(
    sql: &mut SqlConnection,
    snapshots: &[&RedisSnapshot],
    names: &[String],
    states: &mut [&mut SqlState],
) -> sql::Result<()> {
    let mut ranges = Vec::new();
    for (index, (snapshot, state)) in snapshots.iter().zip(&*states).enumerate() {
        ranges.extend(
            state
                .list_usage_ranges(snapshot)
                .into_iter()
                .map(|range| (index, range)),
        );
    }
    let query = format!(
        "SELECT v.n, t.period, t.used FROM {} {} quota_usage AS t ON t.account = v.account
         AND t.grant_name = v.grant_name AND t.period BETWEEN v.low AND v.high",
        sql.dialect.row_set(&[
            ("n", Int),
            ("account", Name),
            ("grant_name", Name),
            ("low", Int),
            ("high", Int)
        ]),
        sql.dialect.lookup_join()
    );
    let rows = ranges.iter().enumerate();
    let rows = rows.map(|(position, (index, (name, low, high)))| {
        (position, &names[*index], encode_name(name), low, high)
    });
    for (position, period, used) in sql.query_batch::<(usize, _, _)>(&query, rows)? {
        let (index, (name, ..)) = &ranges[position];
        states[*index].usage.insert((name.clone(), period), used);
    }
    Ok(())
}

/// Writes everything but `usage`. Requires the writer lock.
pub fn write_updates(sql: &mut SqlConnection, updates: &[SqlUpdate]) -> sql::Result<()> {
    let dialect = sql.dialect;
    let replace = |_: &str, new: &str| new.to_string();
    let named: Vec<_> = updates
        .iter()
        .map(|update| (encode_name(&update.key), update))
        .collect();
    let select_names = |filter: fn(&SqlUpdate) -> bool| {
        named
            .iter()
            .filter(move |(_, update)| filter(update))
            .map(|(name, _)| (name,))
    };

    let incarnations = named
        .iter()
        .filter_map(|(name, update)| Some((name, update.incarnation?, 0)));
    sql.execute_batch(&INCARNATIONS.build_insert_missing(dialect), incarnations)?;
    let closed = named
        .iter()
        .filter_map(|(name, update)| match update.closure? {
            Closure::Incarnation(incarnation) => Some((name, incarnation, 1)),
            Closure::AllIncarnations => None,
        });
    sql.execute_batch(&INCARNATIONS.build_upsert(dialect, replace), closed)?;
    let close_all = dialect.build_update(
        INCARNATIONS.name,
        &dialect.row_set(&[("account", Name)]),
        "t.account = v.account",
        &[("closed", "1".into())],
    );
    sql.execute_batch(
        &close_all,
        select_names(|update| update.closure == Some(Closure::AllIncarnations)),
    )?;

    let records = updates
        .iter()
        .filter_map(|update| Some(encode_account_row(&update.key, update.record.as_ref()?)));
    sql.execute_batch(&ACCOUNTS.build_upsert(dialect, replace), records)?;
    let delete_grants = dialect.build_delete(GRANTS.name, &GRANTS.columns[..1]);
    sql.execute_batch(&delete_grants, select_names(|update| update.deletes_grants))?;
    let grants = named.iter().flat_map(|(account, update)| {
        let grants = update.grants.iter();
        grants.map(move |(name, grant)| encode_grant_row(account, name, grant))
    });
    sql.execute_batch(&GRANTS.build_upsert(dialect, replace), grants)?;
    let versions = named.iter().flat_map(|(account, update)| {
        let versions = update.versions.iter();
        versions.map(move |(name, grant)| encode_version_row(account, name, grant))
    });
    sql.execute_batch(&GRANT_VERSIONS.build_insert_missing(dialect), versions)?;
    Ok(())
}

/// Whether `write_activities` suffices to change `previous` into `record`.
pub fn differs_only_in_activity(previous: Option<AccountRecord>, record: &AccountRecord) -> bool {
    let with_activity = |previous| AccountRecord {
        head: record.head,
        epoch: record.epoch,
        active_ms: record.active_ms,
        billed_ms: record.billed_ms,
        ..previous
    };
    previous.map(with_activity).as_ref() == Some(record)
}

/// Writes the columns that any stored entry changes, which is cheaper than upserting whole rows.
/// Takes the encoded names of accounts, and requires the writer lock.
pub fn write_activities(
    sql: &mut SqlConnection,
    records: &[(String, AccountRecord)],
) -> sql::Result<()> {
    let rows = records.iter().map(|(name, record)| {
        (
            name,
            record.head,
            record.epoch,
            record.active_ms,
            record.billed_ms,
        )
    });
    let update = build_update(sql.dialect, &["head", "epoch", "active_ms", "billed_ms"]);
    sql.execute_batch(&update, rows).map(drop)
}

/// Sets integer columns of `quota_accounts`, from a row set that has the account and then those.
fn build_update(dialect: Dialect, names: &[&str]) -> String {
    let mut columns = vec![("account", Name)];
    columns.extend(names.iter().map(|name| (*name, Int)));
    let assignments = Vec::from_iter(names.iter().map(|name| (*name, format!("v.{name}"))));
    let row_set = dialect.row_set(&columns);
    dialect.build_update(
        ACCOUNTS.name,
        &row_set,
        "t.account = v.account",
        &assignments,
    )
}

/// Requires the writer lock.
pub fn write_epochs(sql: &mut SqlConnection, epochs: &[(&[u8], Option<i64>)]) -> sql::Result<()> {
    let update = build_update(sql.dialect, &["epoch"]);
    let rows = epochs.iter().map(|(key, epoch)| (encode_name(key), epoch));
    sql.execute_batch(&update, rows).map(drop)
}
