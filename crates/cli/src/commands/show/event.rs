//! One row of an account's history.

use serde::Serialize;
use serde_json::{Value, json};

use super::time::Time;
use crate::names::REUSE_MARKER;
use crate::store::history::{AlertRow, CorrectionRow, EntryRow};

#[derive(Serialize)]
pub struct Event {
    pub time: Time,
    pub kind: String,
    /// The credit that it added, which is negative for a charge. `None` if that is unknown.
    pub change: Option<i64>,
    /// Whether only Redis has it so far.
    pub pending: bool,
    #[serde(flatten)]
    pub detail: Detail,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Detail {
    Request {
        id: String,
        parts: Vec<Part>,
        labels: Option<Value>,
    },
    Grant(GrantVersion),
    Expiry {
        grant: String,
        /// The start of the period that ended, if the grant renews.
        period: Option<Time>,
        total: i64,
        used: Option<i64>,
        rollover: Option<i64>,
    },
    Correction {
        grant: String,
        total_before: Option<i64>,
        used_before: Option<i64>,
        total_after: i64,
        used_after: i64,
    },
    Alert {
        threshold: i64,
        balance: i64,
    },
}

/// The usage that a request added to one grant.
#[derive(Serialize)]
pub struct Part {
    pub grant: String,
    pub period: Option<Time>,
    pub amount: i64,
}

#[derive(Serialize)]
pub struct GrantVersion {
    pub grant: String,
    pub version: i64,
    pub total: i64,
    pub total_before: Option<i64>,
    pub scope: Option<String>,
    pub from: Option<Time>,
    pub until: Option<Time>,
    pub every: Option<String>,
    pub rollover: Option<i64>,
    pub priority: i64,
    pub soft: bool,
}

impl Event {
    pub fn new(time: Time, kind: &str, change: Option<i64>, detail: Detail) -> Self {
        Self {
            time,
            kind: kind.into(),
            change,
            pending: false,
            detail,
        }
    }

    /// SQL has no order within a millisecond, so this puts causes before their effects.
    pub fn get_sort_key(&self) -> (Time, u8, String) {
        let rank = match &*self.kind {
            "expiry" => 0,
            "grant" | "load" => 1,
            "refund" => 3,
            "correction" => 4,
            "alert" => 5,
            "close" => 6,
            _ => 2,
        };
        let tie_breaker = match &self.detail {
            Detail::Request { id, .. } => id.clone(),
            Detail::Grant(grant) => format!("{:020}", grant.version),
            // A falling balance crosses the highest threshold first.
            Detail::Alert { threshold, .. } => format!("{:020}", threshold.abs_diff(i64::MAX)),
            _ => String::new(),
        };
        (self.time, rank, tie_breaker)
    }
}

impl From<EntryRow> for Event {
    fn from(row: EntryRow) -> Self {
        let parts: Vec<(String, i64, i64)> = serde_json::from_str(&row.parts).unwrap_or_default();
        let to_part = |(grant, period, amount)| Part {
            grant,
            period: (period != 0).then(|| Time::from_seconds(period)),
            amount,
        };
        let parse_labels =
            |text: String| serde_json::from_str(&text).unwrap_or_else(|_| json!({ "raw": text }));
        let id = row
            .request_id
            .split(REUSE_MARKER)
            .next()
            .unwrap_or_default();
        let detail = Detail::Request {
            id: id.into(),
            parts: parts.into_iter().map(to_part).collect(),
            labels: row.labels.map(parse_labels),
        };
        let change = (row.kind != "close").then(|| row.amount.saturating_neg());
        Self::new(Time(row.time_ms), &row.kind, change, detail)
    }
}

impl From<CorrectionRow> for Event {
    fn from(row: CorrectionRow) -> Self {
        let before = row
            .total_before
            .unwrap_or(0)
            .saturating_sub(row.used_before.unwrap_or(0));
        let change = row
            .total_after
            .saturating_sub(row.used_after)
            .saturating_sub(before);
        let detail = Detail::Correction {
            grant: row.grant,
            total_before: row.total_before,
            used_before: row.used_before,
            total_after: row.total_after,
            used_after: row.used_after,
        };
        Self::new(Time(row.time_ms), "correction", Some(change), detail)
    }
}

impl From<AlertRow> for Event {
    fn from(
        AlertRow {
            time_ms,
            threshold,
            balance,
        }: AlertRow,
    ) -> Self {
        Self::new(
            Time(time_ms),
            "alert",
            None,
            Detail::Alert { threshold, balance },
        )
    }
}
