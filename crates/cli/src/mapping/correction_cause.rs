//! Tells an edit of the user's row, which is routine, from drift after a fault.

use reconcile::Difference;

use super::router::Router;

/// Ordered by severity.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CorrectionCause {
    Edit,
    /// An edit that lowered `used` in a table without `reset_at`.
    UndatedReset,
    Drift,
}

impl Router {
    /// Only the user's tables are edited. There, lost charges look like a raised `used` or a lowered
    /// `balance`, so those count as drift if the account `may_have_lost_writes` since its last check.
    pub fn classify_correction(
        &self,
        key: &[u8],
        differences: &[Difference],
        may_have_lost_writes: bool,
    ) -> CorrectionCause {
        let rows = self.find_rows(key).unwrap_or_default();
        let classify = |difference: &Difference| {
            if matches!(difference, Difference::Closed) {
                return CorrectionCause::Drift;
            }
            let Difference::Grant { redis, sql } = difference else {
                return CorrectionCause::Edit;
            };
            let mut tables = rows.iter().map(|(index, _)| &self.tables[*index]);
            let table = tables.find(|table| table.grant_name == sql.name);
            let (Some(redis), Some(table)) = (redis, table) else {
                return CorrectionCause::Drift;
            };
            let format = &table.format;
            let lacks_usage = sql.used > redis.used
                || (format.has_balance && sql.terms.total < redis.terms.total);
            if lacks_usage && may_have_lost_writes {
                CorrectionCause::Drift
            } else if sql.used < redis.used && !format.has_balance && format.reset_at.is_none() {
                CorrectionCause::UndatedReset
            } else {
                CorrectionCause::Edit
            }
        };
        let causes = differences.iter().map(classify);
        causes.max().unwrap_or(CorrectionCause::Edit)
    }
}
