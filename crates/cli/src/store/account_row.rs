//! Converts between an account's record and its row in `quota_accounts`.

use quota_core::protocol::Thresholds;
use reconcile::{AccountRecord, Settings};
use serde::{Deserialize, Serialize};

use super::tables::ACCOUNTS;
use crate::names::{encode_name, escape_if_truncated, unescape};

/// A number that the query selects, and then the table's columns in order.
#[derive(Deserialize)]
pub struct AccountsTableRow {
    pub number: usize,
    pub account: String,
    raw_key: Option<String>,
    life: i64,
    source: String,
    loaded: i64,
    remember: i64,
    idle: i64,
    head: Option<u32>,
    epoch: Option<i64>,
    active_ms: Option<i64>,
    billed_ms: Option<i64>,
    closed: Option<i64>,
    closed_ms: Option<i64>,
    alerts: Option<String>,
    settings_ms: Option<i64>,
}

impl AccountsTableRow {
    /// Lists the columns of table `t`, each after a comma.
    pub fn list_columns() -> String {
        ACCOUNTS
            .columns
            .iter()
            .map(|(name, _)| format!(", t.{name}"))
            .collect()
    }

    /// Returns the account's key and record.
    pub fn into_parts(self) -> (Vec<u8>, AccountRecord) {
        let alerts = self.alerts.iter().flat_map(|text| text.split(' '));
        let alerts = alerts.filter_map(|value| value.parse().ok()).collect();
        let record = AccountRecord {
            incarnation: self.life,
            source: self.source,
            settings: Settings {
                is_loaded: self.loaded != 0,
                remember: self.remember,
                idle: self.idle,
                alerts: Thresholds::new(alerts).unwrap_or_default(),
                changed_ms: self.settings_ms.unwrap_or(0),
            },
            head: self.head,
            epoch: self.epoch,
            active_ms: self.active_ms.unwrap_or(0),
            billed_ms: self.billed_ms.unwrap_or(0),
            is_closed: self.closed == Some(1),
            closed_ms: self.closed_ms.unwrap_or(0),
        };
        (unescape(&self.raw_key.unwrap_or(self.account)), record)
    }
}

/// Returns the values of the table's columns, for a row set.
pub fn encode_account_row(key: &[u8], record: &AccountRecord) -> impl Serialize {
    let settings = record.settings;
    (
        encode_name(key),
        escape_if_truncated(key),
        record.incarnation,
        &record.source,
        i64::from(settings.is_loaded),
        settings.remember,
        settings.idle,
        record.head,
        record.epoch,
        record.active_ms,
        record.billed_ms,
        i64::from(record.is_closed),
        record.closed_ms,
        (!settings.alerts.is_empty()).then(|| settings.alerts.to_string()),
        settings.changed_ms,
    )
}
