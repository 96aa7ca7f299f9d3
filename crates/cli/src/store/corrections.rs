//! The table `quota_corrections`.

use super::tables::CORRECTIONS;
use crate::redis::Journal;
use crate::sql::{self, SqlConnection};

/// Inserts the correction entries that SQL lacks. Requires the writer lock.
pub fn insert_corrections<'j>(
    sql: &mut SqlConnection,
    journals: impl Iterator<Item = &'j Journal>,
) -> sql::Result<()> {
    let rows = journals.flat_map(|journal| {
        let account = &journal.account.name;
        journal.corrections.iter().map(move |entry| {
            let [total_before, used_before] = entry.before;
            let [total_after, used_after] = entry.after;
            (
                account,
                &entry.id,
                entry.time_ms,
                &entry.grant,
                entry.period,
                total_before,
                used_before,
                total_after,
                used_after,
            )
        })
    });
    let insert = CORRECTIONS.build_insert_missing(sql.dialect);
    sql.execute_batch(&insert, rows).map(drop)
}
