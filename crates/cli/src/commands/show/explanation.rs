//! Says in sentences why an account has what it has available.

use std::collections::BTreeMap;

use reconcile::{UNLIMITED_TOTAL, UserRow};
use serde::Serialize;

use super::Account;
use super::credit::{Amounts, GrantPhase, GrantSummary};
use super::time::Time;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Open,
    /// No row passes the `where` of its table.
    Suspended,
    Closed,
    /// Redis lacks it, and the service can load it.
    NotLoaded,
    /// Redis lacks it, although SQL has it open.
    Missing,
    NotAnAccount,
    Unknown,
}

impl Status {
    pub fn of(account: &Account) -> Self {
        let (sql, snapshot) = (
            &account.sql,
            account.journal.as_ref().map(|journal| &journal.snapshot),
        );
        if account.credit.amounts.is_some() {
            let is_suspended = snapshot.is_some_and(|snapshot| snapshot.is_suspended());
            return if is_suspended {
                Self::Suspended
            } else {
                Self::Open
            };
        }
        match &sql.record {
            _ if account.has_other_type => Self::NotAnAccount,
            _ if snapshot.is_some_and(|snapshot| snapshot.is_closing) => Self::Closed,
            Some(record) if record.is_closed => Self::Closed,
            Some(record)
                if sql.grants.is_empty() && (record.settings.is_loaded || !sql.rows.is_empty()) =>
            {
                Self::NotLoaded
            }
            Some(_) if sql.could_idle_out(account.now.0) => Self::NotLoaded,
            Some(_) => Self::Missing,
            None if !account.credit.grants.is_empty() => Self::NotLoaded,
            None => Self::Unknown,
        }
    }

    pub fn get_label(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Suspended => "suspended",
            Self::Closed => "closed",
            Self::NotLoaded => "not loaded",
            Self::Missing => "missing in Redis",
            Self::NotAnAccount => "not an account",
            Self::Unknown => "unknown",
        }
    }
}

pub fn explain_status(status: Status, account: &Account) -> Vec<String> {
    let record = account.sql.record.as_ref();
    let mut lines = vec![match status {
        Status::Open => match account.credit.amounts.map_or(0, |amounts| amounts.available) {
            ..=0 => "Every charge without a scope is rejected, as nothing is available.".into(),
            available if available > UNLIMITED_TOTAL / 2 => "No charge is rejected, as it is unlimited.".into(),
            available => format!("A charge of more than {available} is rejected."),
        },
        Status::Suspended => "Every charge is rejected, because no row of its table passes the config's `where`, as after a soft delete.".into(),
        Status::Closed => {
            let time = record.filter(|record| record.is_closed);
            let time = time.map_or_else(String::new, |record| format!(" at {}", Time(record.closed_ms)));
            format!("Every charge is rejected, because it was closed or renamed{time}. Opening it again starts an empty account.")
        }
        Status::NotLoaded => "It is not in Redis, which is normal while it is idle. The service loads it at its next request.".into(),
        Status::Missing if record.is_some_and(|record| record.epoch.is_some()) => "Every charge is rejected, because Redis lacks it. After a restart, a failover or a flush, a running sync recreates it. Otherwise run `redis-quota restore --yes` with this key.".into(),
        Status::Missing => "Every charge is rejected, because Redis lacks it. To recreate it, run `redis-quota restore --yes` with this key.".into(),
        Status::NotAnAccount => "The key has another type, such as a counter, which has no grants and no history. QUOTA.REMAINGET reads a counter.".into(),
        Status::Unknown => "Redis lacks it, and SQL has only its entries.".into(),
    }];
    let is_excluded = account
        .sql
        .rows
        .values()
        .any(|row| matches!(row, UserRow::Excluded));
    if status == Status::NotLoaded && is_excluded {
        lines.push(
            "No row of its table passes the config's `where`, so it would be suspended.".into(),
        );
    }
    match account.credit.amounts {
        Some(amounts) => {
            lines.extend(explain_amounts(amounts, status));
            lines.extend(explain_grants(&account.credit.grants));
        }
        None if account.credit.grants.is_empty() => {}
        None => lines.push("The grants below are those that SQL has.".into()),
    }
    lines
}

fn explain_amounts(
    Amounts { held, debt, .. }: Amounts,
    status: Status,
) -> impl Iterator<Item = String> {
    let lines = [
        (debt > 0).then(|| format!("It has a debt of {debt}, which new credit pays first.")),
        (held > 0 && status == Status::Open).then(|| {
            format!("Holds reserve {held}, until they are settled, are released or expire.")
        }),
    ];
    lines.into_iter().flatten()
}

/// Names the credit that a customer may expect to have, but that a charge cannot use now.
fn explain_grants(grants: &[GrantSummary]) -> Vec<String> {
    let select = |state| grants.iter().filter(move |grant| grant.state == state);
    let mut lines = Vec::new();
    if !select(GrantPhase::Live).any(|grant| grant.scope.is_none()) {
        lines.push("It has no live grant without a scope.".into());
    }
    let spent = select(GrantPhase::Live).filter(|grant| grant.remaining <= 0 && grant.total > 0);
    if let Some(grant) = spent.min_by_key(|grant| (grant.renews.is_none(), grant.renews)) {
        lines.push(match grant.renews {
            Some(time) => format!("Grant '{}' is spent, and renews at {time}.", grant.name),
            None => format!("Grant '{}' is spent, and does not renew.", grant.name),
        });
    }
    let upcoming =
        select(GrantPhase::NotStarted).filter_map(|grant| Some((grant.from?, &grant.name)));
    if let Some((time, name)) = upcoming.min() {
        lines.push(format!("Grant '{name}' starts only at {time}."));
    }
    let mut expired = select(GrantPhase::Expired).filter(|grant| grant.remaining > 0);
    if let Some(GrantSummary {
        name,
        remaining,
        until: Some(time),
        ..
    }) = expired.next()
    {
        lines.push(format!(
            "Grant '{name}' expired at {time}, with {remaining} unused."
        ));
    }
    let mut scoped = BTreeMap::<_, i128>::new();
    for grant in select(GrantPhase::Live).filter(|grant| grant.remaining > 0) {
        if let Some(scope) = &grant.scope {
            *scoped.entry(scope).or_default() += i128::from(grant.remaining);
        }
    }
    match scoped.first_key_value() {
        Some((scope, amount)) if scoped.len() == 1 => lines.push(format!(
            "Another {amount} serves only requests with the scope '{scope}'."
        )),
        Some(_) => lines.push(format!(
            "Another {} serves only requests with the scopes below.",
            scoped.values().sum::<i128>()
        )),
        None => {}
    }
    lines
}
