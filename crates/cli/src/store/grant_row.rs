//! Converts between a stored grant and its rows in `quota_grants` and `quota_grant_versions`.

use reconcile::{StoredGrant, Terms};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::names::{encode_name, escape, escape_if_truncated, unescape};

/// The table's columns in order, with the account replaced by its index in the query's row set.
#[derive(Deserialize)]
pub struct GrantsTableRow {
    account_index: usize,
    grant_name: String,
    raw_name: Option<String>,
    version: i64,
    total: i64,
    priority: i64,
    starts: Option<String>,
    ends: Option<i64>,
    renews: Option<String>,
    soft: i64,
    rollover: Option<i64>,
    carried: i64,
    period: i64,
    base: Option<i64>,
    stated_ms: i64,
    scope: Option<String>,
    contested: Option<i64>,
}

impl GrantsTableRow {
    /// Returns the account's index, the grant's name and the grant.
    pub fn into_parts(self) -> (usize, Vec<u8>, StoredGrant) {
        let grant = StoredGrant {
            version: self.version,
            terms: Terms {
                total: self.total,
                priority: self.priority,
                from: self.starts,
                until: self.ends,
                every: self.renews,
                soft: self.soft != 0,
                rollover: self.rollover,
                scope: self.scope.as_deref().map(unescape),
            },
            carried: self.carried,
            period: self.period,
            base: self.base,
            updated_ms: self.stated_ms,
            is_contested: self.contested == Some(1),
        };
        let name = unescape(&self.raw_name.unwrap_or(self.grant_name));
        (self.account_index, name, grant)
    }
}

/// Returns the values of the table's columns, for a row set.
pub fn encode_grant_row(account: &str, name: &[u8], grant: &StoredGrant) -> impl Serialize {
    let terms = &grant.terms;
    json!([
        account,
        encode_name(name),
        escape_if_truncated(name),
        grant.version,
        terms.total,
        terms.priority,
        &terms.from,
        terms.until,
        &terms.every,
        i64::from(terms.soft),
        terms.rollover,
        grant.carried,
        grant.period,
        grant.base,
        grant.updated_ms,
        terms.scope.as_deref().map(escape),
        i64::from(grant.is_contested),
    ])
}

/// Returns the values of a row of `quota_grant_versions`.
pub fn encode_version_row(account: &str, name: &[u8], grant: &StoredGrant) -> impl Serialize {
    let terms = &grant.terms;
    (
        account,
        encode_name(name),
        grant.updated_ms,
        grant.version,
        terms.total,
        terms.priority,
        &terms.from,
        terms.until,
        &terms.every,
        i64::from(terms.soft),
        terms.rollover,
        terms.scope.as_deref().map(escape),
    )
}
