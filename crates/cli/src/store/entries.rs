//! Adds rows to `quota_entries`, and their sums to `quota_usage`, in one transaction.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};

use super::tables::{ENTRIES, USAGE};
use crate::mapping::UsageDelta;
use crate::names::build_reuse_prefix;
use crate::redis::Entry;
use crate::sql::{self, Encoding, SqlConnection};

/// MariaDB rejects JSON that is nested deeper than 31 levels.
const MAX_LABEL_DEPTH: usize = 30;

/// Each entry is paired with the name of its account.
pub fn insert_entries<'j>(
    sql: &mut SqlConnection,
    entries: impl Iterator<Item = (&'j str, &'j Entry)>,
) -> sql::Result<()> {
    let encoding = sql.encoding.clone();
    let entries = entries.map(|(account, entry)| {
        let parts = serde_json::to_string(&entry.parts).expect("strings and integers serialize");
        let parts = encoding.escape_json(parts);
        let labels = (entry.labels.as_deref()).map(|labels| sanitize_labels(labels, &encoding));
        let kind = entry.kind;
        let id = match entry.is_reused {
            true => Cow::from(format!(
                "{}{}",
                build_reuse_prefix(&entry.id),
                entry.time_ms
            )),
            false => Cow::from(&entry.id),
        };
        (
            account,
            kind,
            id,
            entry.amount,
            entry.time_ms,
            parts,
            labels,
        )
    });
    sql.execute_batch(&ENTRIES.build_insert(sql.dialect), entries)
        .map(drop)
}

pub fn add_usage<'j>(
    sql: &mut SqlConnection,
    deltas: impl Iterator<Item = &'j UsageDelta<'j>>,
) -> sql::Result<()> {
    let upsert = USAGE.build_upsert(sql.dialect, |existing, new| format!("{existing} + {new}"));
    let rows = deltas.map(|delta| (delta.account, delta.grant, delta.period, delta.amount));
    sql.execute_batch(&upsert, rows).map(drop)
}

/// Labels must never block an account, so JSON that any supported database would reject is stored
/// as a string inside an object.
fn sanitize_labels<'l>(labels: &'l str, encoding: &Encoding) -> Cow<'l, str> {
    static NUL_OR_HUGE_EXPONENT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\\u0000|[:,\[]\s*-?[0-9.]+[eE][-+]?[0-9]{3}").expect("the pattern is valid")
    });
    // Parsing detects lone surrogates, and numbers outside the range of a float.
    let is_valid = serde_json::from_str::<Value>(labels).is_ok();
    if is_valid
        && encoding.accepts_json(labels)
        && measure_depth(labels) <= MAX_LABEL_DEPTH
        && !NUL_OR_HUGE_EXPONENT.is_match(labels)
    {
        labels.into()
    } else {
        encoding.escape_json(json!({ "raw": labels }).to_string())
    }
}

/// Returns the maximum nesting depth of a JSON text.
fn measure_depth(json: &str) -> usize {
    let mut bytes = json.bytes();
    let mut is_in_string = false;
    let mut depth = 0_usize;
    let mut max_depth = 0;
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'\\', true) => _ = bytes.next(),
            (b'"', _) => is_in_string = !is_in_string,
            (b'{' | b'[', false) => depth += 1,
            (b'}' | b']', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        max_depth = max_depth.max(depth);
    }
    max_depth
}
