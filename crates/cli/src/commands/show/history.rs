//! Merges the events from SQL and from the journal into one page, latest first.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde::Serialize;

use super::Account;
use super::event::Event;
use super::grant_events::list_grant_events;
use super::time::Time;
use crate::error::Result;
use crate::redis::Journal;
use crate::sql;
use crate::store::WriterPool;
use crate::store::history::{AlertRow, CorrectionRow, EntryRow, HistoryReader, Window};

#[derive(Serialize)]
pub struct History {
    pub events: Vec<Event>,
    /// The `--before` that lists the next page, if there is one.
    pub next_before: Option<Time>,
    /// The time of the newest entry that `--retain` has deleted.
    pub pruned_until: Option<Time>,
    /// Redis returns only its oldest pending entries.
    pub unlisted_pending_count: usize,
}

pub fn read_history(account: &Account, window: &Window, pool: &WriterPool) -> Result<History> {
    pool.acquire().connection.run(|sql| -> sql::Result<_> {
        sql.begin()?;
        let mut reader = HistoryReader::new(sql, &account.key.name)?;
        let (events, has_more) = read_page(account, &mut reader, window)?;
        let pruned_until = reader.read_pruned_time()?.map(Time);
        sql.rollback()?;
        let journal = account.journal.as_ref();
        Ok(History {
            next_before: events.last().filter(|_| has_more).map(|event| event.time),
            events,
            pruned_until,
            unlisted_pending_count: journal.map_or(0, |journal| {
                journal.pending_count.saturating_sub(journal.read_count)
            }),
        })
    })
}

/// Returns a page, and whether older events exist. A page ends with a whole millisecond, so that
/// `--before` neither repeats nor skips an event. It exceeds the limit only if its first millisecond does.
fn read_page(
    account: &Account,
    reader: &mut HistoryReader,
    window: &Window,
) -> sql::Result<(Vec<Event>, bool)> {
    let mut read_events =
        |range_ms, limit| list_events(account, reader, &Window { range_ms, limit });
    let mut events = read_events(window.range_ms.clone(), window.limit + 1)?;
    let Some(Time(cutoff_ms)) = events.get(window.limit).map(|event| event.time) else {
        return Ok((events, false));
    };
    events.retain(|event| event.time.0 > cutoff_ms);
    if !events.is_empty() {
        return Ok((events, true));
    }
    let has_more = !read_events(window.range_ms.start..cutoff_ms, 1)?.is_empty();
    Ok((
        read_events(cutoff_ms..cutoff_ms + 1, u32::MAX as usize)?,
        has_more,
    ))
}

/// Returns at least the latest `limit` events of `window`, latest first.
fn list_events(
    account: &Account,
    reader: &mut HistoryReader,
    window: &Window,
) -> sql::Result<Vec<Event>> {
    let mut events = Vec::from_iter(reader.read_entries(window)?.into_iter().map(Event::from));
    events.extend(
        reader
            .read_corrections(window)?
            .into_iter()
            .map(Event::from),
    );
    events.extend(reader.read_alerts(window)?.into_iter().map(Event::from));
    // An entry stays in Redis for a moment after SQL has stored it.
    let identify = |event: &Event| (event.get_sort_key(), event.change);
    let stored: HashSet<_> = events.iter().map(identify).collect();
    let pending = account.journal.iter().flat_map(list_pending_events);
    events.extend(pending.filter(|event| !stored.contains(&identify(event))));
    events.extend(list_grant_events(account, reader, window)?);
    events.retain(|event| window.range_ms.contains(&event.time.0));
    events.sort_by_cached_key(|event| Reverse(event.get_sort_key()));
    Ok(events)
}

fn list_pending_events(journal: &Journal) -> impl Iterator<Item = Event> {
    let entries = journal.entries.iter().map(|entry| {
        Event::from(EntryRow {
            time_ms: entry.time_ms,
            kind: entry.kind.into(),
            request_id: entry.id.clone(),
            amount: entry.amount,
            parts: serde_json::to_string(&entry.parts).unwrap_or_default(),
            labels: entry.labels.clone(),
        })
    });
    let corrections = journal.corrections.iter().map(|entry| {
        Event::from(CorrectionRow {
            time_ms: entry.time_ms,
            grant: entry.grant.clone(),
            total_before: entry.before[0],
            used_before: entry.before[1],
            total_after: entry.after[0],
            used_after: entry.after[1],
        })
    });
    let alerts = journal.alerts.iter().map(|entry| {
        Event::from(AlertRow {
            time_ms: entry.time_ms,
            threshold: entry.threshold,
            balance: entry.balance,
        })
    });
    entries.chain(corrections).chain(alerts).map(|event| Event {
        pending: true,
        ..event
    })
}
