//! Reads one account's history from the sync's tables, latest first.

use std::ops::Range;

use reconcile::{Grant, Terms};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::history_index::{INDEX, warn_missing};
use crate::names::{encode_name, unescape};
use crate::sql::{self, Param, SqlConnection};

/// Selects the latest `limit` rows whose time is in `range_ms`.
#[derive(Clone)]
pub struct Window {
    pub range_ms: Range<i64>,
    pub limit: usize,
}

#[derive(Deserialize)]
pub struct EntryRow {
    pub time_ms: i64,
    pub kind: String,
    pub request_id: String,
    pub amount: i64,
    pub parts: String,
    pub labels: Option<String>,
}

#[derive(Deserialize)]
pub struct CorrectionRow {
    pub time_ms: i64,
    pub grant: String,
    pub total_before: Option<i64>,
    pub used_before: Option<i64>,
    pub total_after: i64,
    pub used_after: i64,
}

#[derive(Deserialize)]
pub struct AlertRow {
    pub time_ms: i64,
    pub threshold: i64,
    pub balance: i64,
}

#[derive(Deserialize)]
struct VersionRow {
    time_ms: i64,
    grant: String,
    version: i64,
    total: i64,
    priority: i64,
    starts: Option<String>,
    ends: Option<i64>,
    renews: Option<String>,
    soft: i64,
    rollover: Option<i64>,
    scope: Option<String>,
}

pub struct HistoryReader<'a> {
    sql: &'a mut SqlConnection,
    /// The encoded name.
    account: &'a str,
    index_hint: String,
}

impl<'a> HistoryReader<'a> {
    pub fn new(sql: &'a mut SqlConnection, account: &'a str) -> sql::Result<Self> {
        let mut index_hint = String::new();
        if INDEX.is_valid(sql)? {
            index_hint = sql.dialect.build_index_hint(INDEX.name);
        } else {
            warn_missing(sql.dialect, "the sync has not built it yet");
        }
        Ok(Self {
            sql,
            account,
            index_hint,
        })
    }

    pub fn read_entries(&mut self, window: &Window) -> sql::Result<Vec<EntryRow>> {
        let [parts, labels] = ["parts", "labels"].map(|name| self.sql.dialect.cast_to_text(name));
        let columns = format!("kind, request_id, amount, {parts}, {labels}");
        self.read_window(
            &format!("quota_entries {}", self.index_hint),
            &columns,
            window,
        )
    }

    pub fn read_corrections(&mut self, window: &Window) -> sql::Result<Vec<CorrectionRow>> {
        let columns = "grant_name, total_before, used_before, total_after, used_after";
        self.read_window("quota_corrections", columns, window)
    }

    /// Includes the alerts that users have deleted from the outbox.
    pub fn read_alerts(&mut self, window: &Window) -> sql::Result<Vec<AlertRow>> {
        self.read_window("quota_alert_history", "threshold, balance", window)
    }

    /// Returns every version of every grant with its time. None has usage.
    pub fn read_versions(&mut self) -> sql::Result<Vec<(i64, Grant)>> {
        let rows = self.select::<VersionRow>(
            "stated_ms, grant_name, version, total, priority, starts, ends, renews, soft, rollover, scope
             FROM quota_grant_versions",
            "",
        )?;
        let convert = |row: VersionRow| {
            let grant = Grant {
                name: unescape(&row.grant),
                version: row.version,
                terms: Terms {
                    total: row.total,
                    priority: row.priority,
                    from: row.starts,
                    until: row.ends,
                    every: row.renews,
                    soft: row.soft != 0,
                    rollover: row.rollover,
                    scope: row.scope.as_deref().map(unescape),
                },
                ..Grant::default()
            };
            (row.time_ms, grant)
        };
        Ok(rows.into_iter().map(convert).collect())
    }

    /// Returns the start and the usage of the grant's latest periods that began before the end of
    /// `window`. That includes one more than its limit, as the first may not have ended.
    pub fn read_periods(&mut self, grant: &[u8], window: &Window) -> sql::Result<Vec<(i64, i64)>> {
        let [account, name] = [1, 2].map(|number| self.sql.dialect.placeholder(number));
        let query = format!(
            "SELECT period, used FROM quota_usage WHERE account = {account} AND grant_name = {name}
             AND period BETWEEN 1 AND {} ORDER BY period DESC LIMIT {}",
            window.range_ms.end / 1000,
            window.limit + 2
        );
        let name = encode_name(grant);
        let params = [self.account, &name].map(|text| Param::Text(Some(text)));
        self.sql.query(&query, &params)
    }

    /// Returns the time of the newest entry that `--retain` has deleted.
    pub fn read_pruned_time(&mut self) -> sql::Result<Option<i64>> {
        let rows = self.select::<(i64,)>("up_to_ms FROM quota_pruned", "")?;
        Ok(rows.first().map(|row| row.0))
    }

    /// Each row has its time, and then `columns`.
    fn read_window<Row: DeserializeOwned>(
        &mut self,
        table: &str,
        columns: &str,
        Window { range_ms, limit }: &Window,
    ) -> sql::Result<Vec<Row>> {
        let dialect = self.sql.dialect;
        let [start, end] = [range_ms.start, range_ms.end].map(|ms| dialect.format_time_literal(ms));
        self.select(
            &format!("{}, {columns} FROM {table}", dialect.to_unix_ms("at")),
            &format!("AND at >= {start} AND at < {end} ORDER BY at DESC LIMIT {limit}"),
        )
    }

    fn select<Row: DeserializeOwned>(
        &mut self,
        source: &str,
        suffix: &str,
    ) -> sql::Result<Vec<Row>> {
        let account = self.sql.dialect.placeholder(1);
        let query = format!("SELECT {source} WHERE account = {account} {suffix}");
        self.sql.query(&query, &[Param::Text(Some(self.account))])
    }
}
