//! Lists the open accounts of one `--name`, the most recently active first.
//!
//! An index on `active_ms` would slow every write, so this scans the primary key once for each of a
//! few ranges of age.

use reconcile::AccountRecord;

use super::account_row::AccountsTableRow;
use crate::sql::{self, Param, SqlConnection};

const PAGE_SIZE: usize = 2000;
/// The upper ends of all ranges but the last.
const AGES_MS: [i64; 4] = [60_000, 600_000, 3_600_000, 86_400_000];

pub struct AccountScan {
    source: String,
    /// The remaining ranges of `active_ms` lie between these, and the current one is at the end.
    bounds: Vec<i64>,
    last_account: Option<String>,
}

impl AccountScan {
    pub fn new(source: &str, now_ms: i64) -> Self {
        let inner_bounds = AGES_MS.iter().rev().map(|age| now_ms - age);
        Self {
            source: source.into(),
            bounds: [i64::MIN]
                .into_iter()
                .chain(inner_bounds)
                .chain([i64::MAX])
                .collect(),
            last_account: None,
        }
    }

    /// Returns an empty page only at the end.
    pub fn read_page(
        &mut self,
        sql: &mut SqlConnection,
    ) -> sql::Result<Vec<(Vec<u8>, AccountRecord)>> {
        while let [.., low, high] = self.bounds[..] {
            let [account, source, low_ms, high_ms] =
                [1, 2, 3, 4].map(|number| sql.dialect.placeholder(number));
            let query = format!(
                "SELECT 0{} FROM quota_accounts AS t
                 WHERE account {} {account} AND source = {source} AND coalesce(closed, 0) = 0
                 AND coalesce(active_ms, 0) BETWEEN {low_ms} AND {high_ms} ORDER BY account LIMIT {PAGE_SIZE}",
                AccountsTableRow::list_columns(),
                if self.last_account.is_some() { ">" } else { ">=" },
            );
            let params = [
                Param::Text(self.last_account.as_deref().or(Some(""))),
                Param::Text(Some(&self.source)),
                Param::Int(Some(low)),
                Param::Int(Some(high - 1)),
            ];
            let rows: Vec<AccountsTableRow> = sql.query(&query, &params)?;
            self.last_account = rows.get(PAGE_SIZE - 1).map(|row| row.account.clone());
            if self.last_account.is_none() {
                self.bounds.pop();
            }
            if !rows.is_empty() {
                return Ok(rows.into_iter().map(AccountsTableRow::into_parts).collect());
            }
        }
        Ok(Vec::new())
    }
}
