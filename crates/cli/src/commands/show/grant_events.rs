//! Derives events from the versions of grants. No entry records an expiry, so it follows from the
//! terms and the usage.

use std::collections::HashMap;

use reconcile::Grant;

use super::Account;
use super::credit::{compute_remaining, parse_start, project_state};
use super::event::{Detail, Event, GrantVersion};
use super::time::Time;
use crate::names::encode_name;
use crate::sql;
use crate::store::history::{HistoryReader, Window};

struct Version {
    time: Time,
    grant: Grant,
    is_pending: bool,
}

/// Returns every version and expiry of a grant, and the ends of the latest periods in `window`.
pub fn list_grant_events(
    account: &Account,
    reader: &mut HistoryReader,
    window: &Window,
) -> sql::Result<Vec<Event>> {
    let stored = reader
        .read_versions()?
        .into_iter()
        .map(|entry| (entry, false));
    let pending = account
        .journal
        .iter()
        .flat_map(|journal| &journal.snapshot.grant_entries);
    let mut versions: Vec<_> = stored
        .chain(pending.map(|entry| (entry.clone(), true)))
        .map(|((time_ms, grant), is_pending)| Version {
            time: Time(time_ms),
            grant,
            is_pending,
        })
        .collect();
    versions.sort_by_cached_key(|version| {
        (
            version.grant.name.clone(),
            version.time,
            version.grant.version,
        )
    });
    versions.dedup_by(|a, b| {
        (&a.grant.name, a.time, a.grant.version) == (&b.grant.name, b.time, b.grant.version)
    });

    // Redis forgets a grant 30 days after its end.
    let mut remaining = HashMap::new();
    for grant in account.sql.project_grants(account.now.0 / 1000) {
        remaining.insert(encode_name(&grant.name), (grant.carried, grant.used));
    }
    for grant in &account.credit.grants {
        remaining.insert(grant.name.clone(), (grant.carried, grant.used));
    }

    let closed_at = Time(
        account
            .sql
            .record
            .as_ref()
            .map_or(0, |record| record.closed_ms),
    );
    let is_same_grant = |a: &Version, b: &Version| {
        a.grant.name == b.grant.name && (a.time > closed_at) == (b.time > closed_at)
    };
    let mut events = Vec::new();
    for versions in versions.chunk_by(is_same_grant) {
        let name = &versions[0].grant.name;
        let is_current = versions[0].time > closed_at;
        let end = if is_current { account.now } else { closed_at };
        let usage = remaining
            .get(&encode_name(name))
            .copied()
            .filter(|_| is_current);
        let is_mapped = account.sql.rows.contains_key(name)
            || name == b"quota"
                && account
                    .sql
                    .record
                    .as_ref()
                    .is_some_and(|record| record.settings.is_loaded);
        for (index, version) in versions.iter().enumerate() {
            let previous = index.checked_sub(1).map(|index| &versions[index]);
            events.push(build_version_event(version, previous, is_mapped));
            let has_ended = |version: &Version, time| {
                version
                    .grant
                    .terms
                    .until
                    .map(Time::from_seconds)
                    .filter(|until| *until <= time)
            };
            let next = versions.get(index + 1);
            if let Some(until) = has_ended(version, next.map_or(end, |next| next.time))
                && previous.is_none_or(|previous| {
                    has_ended(previous, version.time).is_none() || until > version.time
                })
            {
                events.push(build_expiry_event(
                    version,
                    until,
                    usage.filter(|_| next.is_none()),
                ));
            }
        }
        if is_current
            && versions
                .iter()
                .any(|version| version.grant.terms.every.is_some())
        {
            let periods = reader.read_periods(name, window)?.into_iter();
            events
                .extend(periods.filter_map(|(start, used)| {
                    build_period_event(account, versions, start, used)
                }));
        }
    }
    Ok(events)
}

/// The grant of a `[[table]]` has a version for each load, which adds no credit.
fn build_version_event(version: &Version, previous: Option<&Version>, is_mapped: bool) -> Event {
    let (grant, terms) = (&version.grant, &version.grant.terms);
    let total_before = previous
        .filter(|_| !is_mapped)
        .map(|previous| previous.grant.terms.total);
    let detail = Detail::Grant(GrantVersion {
        grant: encode_name(&grant.name),
        version: grant.version,
        total: terms.total,
        total_before,
        scope: terms.scope.as_deref().map(encode_name),
        from: parse_start(grant),
        until: terms.until.map(Time::from_seconds),
        every: terms.every.clone(),
        rollover: terms.rollover,
        priority: terms.priority,
        soft: terms.soft,
    });
    let change = (!is_mapped).then(|| terms.total.saturating_sub(total_before.unwrap_or(0)));
    Event {
        pending: version.is_pending,
        ..Event::new(
            version.time,
            if is_mapped { "load" } else { "grant" },
            change,
            detail,
        )
    }
}

/// `usage` is the grant's final rollover and usage, if those are known.
fn build_expiry_event(version: &Version, until: Time, usage: Option<(i64, i64)>) -> Event {
    let total = version.grant.terms.total;
    let detail = Detail::Expiry {
        grant: encode_name(&version.grant.name),
        period: None,
        total,
        used: usage.map(|(_, used)| used),
        rollover: None,
    };
    let change = usage.map(|(carried, used)| -compute_remaining(total, carried, used).max(0));
    // An `UNTIL` in the past takes effect just after the `GRANT` that sets it.
    Event::new(
        until.max(Time(version.time.0 + 1)),
        "expiry",
        change,
        detail,
    )
}

/// Returns the end of the period that began at `start`, if the grant has renewed then.
fn build_period_event(
    account: &Account,
    versions: &[Version],
    start: i64,
    used: i64,
) -> Option<Event> {
    let latest = &versions.last()?.grant;
    let period = project_state(
        &Grant {
            period: 0,
            ..latest.clone()
        },
        start,
    )?
    .period;
    let end = Time::from_seconds(period.end);
    let terms = &versions
        .iter()
        .rfind(|version| version.time < end)?
        .grant
        .terms;
    if period.start != start
        || end > account.now
        || terms.until.is_some_and(|until| until <= period.end)
    {
        return None;
    }
    let name = encode_name(&latest.name);
    let stored = account
        .sql
        .grants
        .get(&latest.name)
        .filter(|stored| stored.period == start);
    let used = used.saturating_add(stored.and_then(|stored| stored.base).unwrap_or(0));
    let mut pending_parts = account
        .journal
        .iter()
        .flat_map(|journal| &journal.entries)
        .flat_map(|entry| &entry.parts);
    let is_final = !pending_parts.any(|(grant, period, _)| *grant == name && *period == start);
    let used = is_final.then_some(used);
    // SQL does not keep what was carried into past periods.
    let change = used
        .filter(|_| terms.rollover.is_none())
        .map(|used| -compute_remaining(terms.total, 0, used).max(0));
    let detail = Detail::Expiry {
        grant: name,
        period: Some(Time::from_seconds(start)),
        total: terms.total,
        used,
        rollover: terms.rollover,
    };
    Some(Event::new(end, "expiry", change, detail))
}
