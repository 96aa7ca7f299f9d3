//! The outbox `quota_alerts`, and `quota_alert_history`, which keeps a deleted row from coming back.

use std::collections::BTreeMap;

use super::tables::{ALERT_HISTORY, ALERTS};
use crate::redis::Journal;
use crate::sql::{self, SqlConnection};

/// Inserts the alerts that SQL has never had. Requires the writer lock.
pub fn insert_alerts<'j>(
    sql: &mut SqlConnection,
    journals: impl Iterator<Item = &'j Journal>,
) -> sql::Result<()> {
    // After a clock regression, one journal can have two alerts for the same instant.
    let mut rows = BTreeMap::new();
    for journal in journals {
        for alert in &journal.alerts {
            let (account, id) = (&journal.account.name, &alert.id);
            let row = (account, id, alert.threshold, alert.balance, alert.time_ms);
            rows.entry((account, id)).or_insert(row);
        }
    }
    if rows.is_empty() {
        return Ok(());
    }
    let insert_new = format!(
        "{} AND {}",
        ALERTS.build_insert_missing(sql.dialect),
        ALERT_HISTORY.build_absence_condition()
    );
    for insert in [insert_new, ALERT_HISTORY.build_insert_missing(sql.dialect)] {
        sql.execute_batch(&insert, rows.values())?;
    }
    Ok(())
}
