//! Creates the index by which `show` reads an account's latest entries.
//!
//! It is no part of the schema version, because it takes long to build on a large table, and the
//! sync works without it.

use std::thread;
use std::time::Duration;

use log::{info, warn};

use super::schema::TABLE_LOCK_TIMEOUT;
use super::tables::ENTRIES;
use super::writer::SqlWriter;
use crate::sql::{self, Address, Dialect, ErrorKind, SqlConnection, TimeIndex};

pub const INDEX: TimeIndex = TimeIndex {
    name: "quota_entries_by_time",
    table: ENTRIES.name,
};
/// A table with fewer rows is indexed at once, which blocks its writers for a fraction of a second.
const ONLINE_BUILD_ROW_COUNT: i64 = 100_000;
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Creates the index if it is missing, in the background if the table is large. A failure is only logged.
pub fn ensure_index(writer: &mut SqlWriter) {
    let address = writer.connection.address.clone();
    // A connection that has failed is logged, and the next start tries again.
    _ = writer.connection.run(|sql| -> sql::Result<()> {
        let dialect = sql.dialect;
        let result = create_if_table_is_small(sql);
        sql.rollback()?;
        match result {
            Ok(true) => {}
            Err(error) if error.kind == ErrorKind::Connection => return Err(error),
            _ if dialect.can_build_index_online() => {
                thread::spawn(move || create_online(&address, dialect));
            }
            Ok(false) => warn_missing(dialect, "building it would lock the database"),
            Err(error) => warn_missing(dialect, &error.message),
        }
        Ok(())
    });
}

/// Returns whether the index exists afterwards.
fn create_if_table_is_small(sql: &mut SqlConnection) -> sql::Result<bool> {
    if INDEX.is_valid(sql)? {
        return Ok(true);
    }
    let row_count = sql.query_integer(&format!(
        "SELECT count(*) FROM (SELECT 1 AS n FROM {} LIMIT {ONLINE_BUILD_ROW_COUNT}) AS t",
        INDEX.table
    ))?;
    if row_count == ONLINE_BUILD_ROW_COUNT {
        return Ok(false);
    }
    sql.begin_with_advisory_lock(INDEX.name)?;
    sql.set_lock_timeout(TABLE_LOCK_TIMEOUT)?;
    let result = match INDEX.is_valid(sql)? {
        true => Ok(()),
        false => sql.execute_script(&INDEX.build_create(sql.dialect, false)),
    };
    sql.commit_and_release_advisory_lock()?;
    result.map(|()| true)
}

/// The server continues the build if the sync exits meanwhile.
fn create_online(address: &Address, dialect: Dialect) {
    info!("building the index {} in the background", INDEX.name);
    loop {
        match SqlConnection::connect(address).and_then(|mut sql| INDEX.create_online(&mut sql)) {
            Ok(()) => return info!("built the index {}", INDEX.name),
            Err(error) if error.kind == ErrorKind::Lock => thread::sleep(RETRY_INTERVAL),
            Err(error) => return warn_missing(dialect, &error.message),
        }
    }
}

pub fn warn_missing(dialect: Dialect, reason: &str) {
    warn!(
        "the index {} is missing ({reason}), so show reads every entry of an account. To create it, run: {}",
        INDEX.name,
        INDEX.build_create(dialect, true)
    );
}
