//! Creates and upgrades the sync's own tables, and takes the writer lock.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use log::{info, warn};
use reconcile::LockScope;

use super::tables::{
    ACCOUNTS, ALERT_HISTORY, ALERTS, CORRECTIONS, DATA_TABLES, GRANT_VERSIONS, GRANTS,
    IMPORTED_IDS, INCARNATIONS, LOCKS, PRUNED, RUNS, SCHEMA, Table,
};
use crate::sql::{self, EMPTY_ROW_SET, ErrorKind, Param, SqlConnection, Type};

const VERSION: i64 = 3;
const BUCKET_COUNT: u16 = 256;
const SLOTS_PER_BUCKET: u16 = 16_384 / BUCKET_COUNT;
const READ_VERSION: &str = "SELECT max(version) FROM quota_schema";
/// Kept short, because other accounts wait meanwhile, and every later query queues behind a waiting
/// `ALTER TABLE`.
pub const TABLE_LOCK_TIMEOUT: Duration = Duration::from_millis(250);
const UPGRADE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Whether a command may create or upgrade the tables.
#[derive(Clone, Copy, PartialEq)]
pub enum SchemaMode {
    Migrate,
    RequireCurrent,
}

/// Creates or upgrades the tables if `mode` allows it, and checks the privileges on them.
pub fn prepare_tables(sql: &mut SqlConnection, mode: SchemaMode) -> Result<()> {
    // Up-to-date tables need no DDL privileges.
    loop {
        let version = match sql.query_integer(READ_VERSION) {
            Err(error) if error.kind == ErrorKind::Table => 0,
            version => version?,
        };
        ensure!(
            version <= VERSION,
            "the tables have schema version {version}, and this program supports {VERSION}"
        );
        if version == VERSION {
            break;
        }
        ensure!(
            mode == SchemaMode::Migrate,
            "the sync's tables are missing or outdated (schema version {version}, expected {VERSION}). Run the sync first"
        );
        match upgrade_tables(sql) {
            Ok(()) if version > 0 => info!("upgraded the tables to version {VERSION}"),
            Ok(()) => {}
            Err(error) if error.kind == ErrorKind::Lock => {
                warn!("cannot upgrade the tables while they are in use: {error}; retrying");
                sql.rollback()?;
                thread::sleep(UPGRADE_RETRY_INTERVAL);
            }
            Err(error) => return Err(error).context("cannot create or upgrade the tables"),
        }
    }

    if sql.is_read_only {
        return Ok(());
    }
    check_privileges(sql)?;

    let (query, setting) = sql.dialect.durability_check();
    if sql.query_integer(query)? != 0 {
        warn!("{setting}, so a crash of the database can lose entries that Redis has deleted");
    }
    Ok(())
}

/// Exercises every privilege that the sync needs on its own tables, without changing them.
fn check_privileges(sql: &mut SqlConnection) -> Result<()> {
    let dialect = sql.dialect;
    let keep_existing = |existing: &str, _: &str| existing.to_string();
    let row_set = dialect.row_set(&[("n", Type::Int)]);
    let mut probes = Vec::new();
    for table in DATA_TABLES {
        probes.push(("INSERT into", table.name, table.build_insert(dialect)));
    }
    for Table { name, columns, .. } in [GRANTS, RUNS] {
        probes.push((
            "DELETE from",
            name,
            dialect.build_delete(name, &columns[..1]),
        ));
    }
    let assignment = [("bucket", "t.bucket".into())];
    let update = dialect.build_update(LOCKS.name, &row_set, "t.bucket = v.n", &assignment);
    probes.push(("SELECT and UPDATE", LOCKS.name, update));
    for table in [RUNS, ACCOUNTS, INCARNATIONS, GRANTS] {
        let upsert = table.build_upsert(dialect, keep_existing);
        probes.push(("SELECT and UPDATE", table.name, upsert));
    }
    for Table { name, .. } in [
        GRANT_VERSIONS,
        CORRECTIONS,
        IMPORTED_IDS,
        ALERTS,
        ALERT_HISTORY,
    ] {
        probes.push(("SELECT", name, format!("SELECT 1 FROM {row_set}, {name}")));
    }

    sql.begin()?;
    for (action, table, statement) in probes {
        let result = sql.execute(&statement, EMPTY_ROW_SET);
        result.with_context(|| format!("cannot {action} {table}"))?;
    }
    Ok(sql.rollback()?)
}

/// Upgrades from no tables or from any earlier version, without rewriting a table. MySQL commits each DDL
/// statement separately, so each is idempotent and the version is raised last.
fn upgrade_tables(sql: &mut SqlConnection) -> sql::Result<()> {
    let dialect = sql.dialect;
    sql.begin_with_advisory_lock(SCHEMA.name)?;
    sql.set_lock_timeout(TABLE_LOCK_TIMEOUT)?;
    for table in DATA_TABLES.iter().chain(&[PRUNED, LOCKS, SCHEMA]) {
        sql.execute_script(&table.build_create(dialect))?;
        // Every column that a later version added is nullable.
        let existing = sql.describe_table(None, table.name)?.columns;
        for (name, data_type) in table.columns {
            if !existing.iter().any(|column| column.name == *name) {
                sql.execute_script(&dialect.build_add_column(table.name, name, *data_type))?;
            }
        }
    }
    sql.execute_batch(
        &LOCKS.build_insert_missing(dialect),
        (0..BUCKET_COUNT).map(|bucket| (bucket,)),
    )?;
    let columns = Vec::from_iter(GRANT_VERSIONS.columns.iter().map(|(name, _)| *name)).join(", ");
    sql.execute_script(&format!(
        "INSERT INTO quota_grant_versions ({columns}) SELECT {columns} FROM quota_grants AS v WHERE {}",
        GRANT_VERSIONS.build_absence_condition()
    ))?;
    let version = sql.query_integer(READ_VERSION)?;
    sql.execute_script(&match version {
        0 => format!("INSERT INTO quota_schema VALUES ({VERSION})"),
        _ => format!("UPDATE quota_schema SET version = {VERSION} WHERE version < {VERSION}"),
    })?;
    sql.commit_and_release_advisory_lock()
}

/// Returns the row of `quota_locks` that guards an account. Buckets follow the hash slots, so the
/// primaries of a cluster rarely share one.
pub fn get_bucket(key: &[u8]) -> u16 {
    quota_core::keys::slot(key) / SLOTS_PER_BUCKET
}

/// Begins a transaction that excludes other writers from the accounts of `scope`. It locks one range
/// of buckets in ascending order, so writers never deadlock. None writes to a newer schema either.
/// A read-only connection cannot lock, and gets a snapshot instead.
pub fn begin_with_writer_lock(sql: &mut SqlConnection, scope: LockScope) -> sql::Result<()> {
    if sql.is_read_only {
        return sql.begin();
    }
    let range = match scope {
        LockScope::All => [0, BUCKET_COUNT - 1],
        LockScope::Accounts(keys) => {
            let buckets = keys.iter().map(|key| get_bucket(key));
            [buckets.clone().min(), buckets.max()].map(Option::unwrap_or_default)
        }
    };
    let [first, last] = [1, 2].map(|number| sql.dialect.placeholder(number));
    let bucket_count = range[1] - range[0] + 1;
    // Without a limit, InnoDB also waits for the row after the range, which is another writer's.
    let lock = format!(
        "SELECT bucket FROM quota_locks WHERE bucket BETWEEN {first} AND {last}
         ORDER BY bucket LIMIT {} {}",
        sql.dialect.placeholder(3),
        sql.dialect.lock_clause()
    );
    sql.begin()?;
    let params = [range[0], range[1], bucket_count].map(|value| Param::Int(Some(value.into())));
    let locked = sql.query::<(i64,)>(&lock, &params)?;
    if locked.len() != usize::from(bucket_count) {
        return Err(sql::Error::connection(
            "rows of quota_locks have been deleted",
        ));
    }
    if sql.query_integer(READ_VERSION)? != VERSION {
        let reason = format!("the schema version is no longer {VERSION}");
        return Err(sql::Error::connection(reason));
    }
    sql.set_lock_timeout(TABLE_LOCK_TIMEOUT)
}
