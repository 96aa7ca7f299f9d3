//! `--trust-redis`: adds usage that SQL has lost to `quota_usage` and to the user's rows.

use reconcile::{RedisSnapshot, SqlUpdate};

use super::entries::add_usage;
use crate::error::Result;
use crate::mapping::{Router, RowEntries, sum_usage};
use crate::names::encode_name;
use crate::redis::{AccountKey, Entry, Journal};
use crate::sql::SqlConnection;

/// Requires the writer lock. The amounts are added like a charge that has no row in `quota_entries`.
pub fn write_lost_usage(
    sql: &mut SqlConnection,
    router: &Router,
    update: &SqlUpdate,
) -> Result<()> {
    let entry = Entry {
        amount: update
            .usage
            .iter()
            .fold(0, |sum, part| part.amount.wrapping_add(sum)),
        // No reset of a row is later than this.
        time_ms: i64::MAX,
        parts: update
            .usage
            .iter()
            .map(|part| (encode_name(&part.grant), part.period, part.amount))
            .collect(),
        ..Entry::default()
    };
    let journal = Journal {
        account: AccountKey::new(update.key.clone()),
        snapshot: RedisSnapshot {
            now_ms: i64::MAX,
            ..RedisSnapshot::default()
        },
        entries: vec![entry],
        ..Journal::default()
    };
    let entries = Vec::from_iter(&journal.entries);
    let deltas = sum_usage(&journal.account.name, &entries)?;
    add_usage(sql, deltas.iter())?;
    for (index, key) in router.find_rows(&update.key).unwrap_or_default() {
        let table = &router.tables[index];
        if deltas.iter().any(|delta| delta.grant == table.grant) {
            let row = RowEntries {
                key: &key,
                journal: &journal,
                entries: &entries,
            };
            for plan in table.plan_updates(sql, &[row])? {
                table.update_rows(sql, &[(&key, plan?.1)])?;
            }
        }
    }
    Ok(())
}
