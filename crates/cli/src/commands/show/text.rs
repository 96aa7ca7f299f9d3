//! Prints a report as aligned tables.

use std::fmt::Display;
use std::io;

use comfy_table::{CellAlignment, Table, presets};
use reconcile::UNLIMITED_TOTAL;

use super::Report;
use super::agreement::Outcome;
use super::credit::{GrantPhase, GrantSummary};
use super::event::{Detail, Event, GrantVersion, Part};
use super::history::History;
use crate::terminal::{escape_controls, print_line};

/// These columns have numbers.
const RIGHT_ALIGNED: [&str; 5] = ["TOTAL", "USED", "REMAINING", "AMOUNT", "CHANGE"];

pub fn print_report(report: &Report) -> io::Result<()> {
    print_table(
        None,
        list_summary_rows(report)
            .into_iter()
            .map(|(label, value)| [label.into(), value]),
    )?;

    let credit = &report.credit;
    if !credit.grants.is_empty() {
        print_heading("Grants", credit.grants.len(), credit.grant_count)?;
        let header = ["NAME", "STATE", "TOTAL", "USED", "REMAINING", "TERMS"];
        print_table(Some(header), credit.grants.iter().map(format_grant))?;
    }
    if !credit.holds.is_empty() {
        print_heading("Holds", credit.holds.len(), credit.hold_count)?;
        let rows = credit.holds.iter().map(|hold| {
            [
                hold.id.clone(),
                hold.amount.to_string(),
                hold.expires.to_string(),
            ]
        });
        print_table(Some(["ID", "AMOUNT", "EXPIRES"]), rows)?;
    }
    print_history(&report.history)
}

fn list_summary_rows(report: &Report) -> Vec<(&'static str, String)> {
    let mut rows = vec![
        ("Account", report.account.clone()),
        ("As of", format!("{} (all times are UTC)", report.time)),
        ("Status", report.status.get_label().into()),
    ];
    if let Some(amounts) = report.credit.amounts {
        rows.push(("Available", format_amount(amounts.available)));
        if amounts.balance != amounts.available {
            rows.push(("Balance", format_amount(amounts.balance)));
        }
    }
    rows.extend(
        report
            .credit
            .next_renewal
            .map(|time| ("Next renewal", time.to_string())),
    );
    let thresholds = Vec::from_iter(report.credit.alerts.iter().map(i64::to_string));
    if !thresholds.is_empty() {
        rows.push(("Alerts at", thresholds.join(", ")));
    }
    let labels = ["Why"].into_iter().chain(std::iter::repeat(""));
    rows.extend(labels.zip(report.explanation.iter().cloned()));
    let result = match report.agreement.result {
        Outcome::Agree => "agree",
        Outcome::Differ => "DIFFER",
        Outcome::NotCompared => "not compared",
    };
    rows.push(("Redis and SQL", result.into()));
    rows.extend(
        report
            .agreement
            .details
            .iter()
            .map(|detail| ("", detail.clone())),
    );
    if report.pending_count > 0 {
        rows.push((
            "Pending entries",
            format!(
                "{}, which are in Redis until the sync stores them",
                report.pending_count
            ),
        ));
    }
    rows
}

fn print_heading(title: &str, listed_count: usize, total_count: usize) -> io::Result<()> {
    print_line("")?;
    match listed_count < total_count {
        true => print_line(&format!(
            "{title}: {listed_count} of {total_count}. For more, raise --limit"
        )),
        false => print_line(title),
    }
}

fn print_history(history: &History) -> io::Result<()> {
    print_line("")?;
    print_line("History, latest first")?;
    if history.unlisted_pending_count > 0 {
        let count = history.unlisted_pending_count;
        print_line(&format!(
            "The latest {count} pending entries are listed once the sync has stored them."
        ))?;
    }
    match &history.events[..] {
        [] => print_line("No event is recorded in this time range.")?,
        events => print_table(
            Some(["TIME", "EVENT", "CHANGE", "ID OR GRANT", "DETAILS"]),
            events.iter().map(format_event),
        )?,
    }
    match (history.next_before, history.pruned_until) {
        (Some(time), _) => print_line(&format!(
            "For older events, add --before {}, or raise --limit.",
            time.to_rfc3339()
        )),
        (None, Some(time)) => print_line(&format!(
            "The sync's --retain has deleted entries up to {time}."
        )),
        (None, None) => Ok(()),
    }
}

fn print_table<const N: usize>(
    header: Option<[&str; N]>,
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(header);
    table.add_rows(rows.map(|row| row.map(|cell| escape_controls(&cell))));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if header.is_some_and(|header| RIGHT_ALIGNED.contains(&header[index])) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table
        .lines()
        .try_for_each(|line| print_line(line.trim_end()))
}

/// Charges lower an unlimited total, but never by half.
fn format_amount(amount: i64) -> String {
    match amount > UNLIMITED_TOTAL / 2 {
        true => "unlimited".into(),
        false => amount.to_string(),
    }
}

fn format_term(label: &str, value: Option<impl Display>) -> Option<String> {
    value.map(|value| format!("{label} {value}"))
}

fn join_terms(terms: impl IntoIterator<Item = Option<String>>) -> String {
    Vec::from_iter(terms.into_iter().flatten()).join(", ")
}

fn format_grant(grant: &GrantSummary) -> [String; 6] {
    let state = match grant.state {
        GrantPhase::Live if grant.remaining <= 0 => "spent",
        GrantPhase::Live => "live",
        GrantPhase::NotStarted => "not started",
        GrantPhase::Expired => "expired",
    };
    let terms = [
        format_term("only for scope", grant.scope.as_ref()),
        format_term("from", grant.from),
        format_term("until", grant.until),
        format_term("every", grant.every.as_deref().map(format_interval)),
        format_term("renews", grant.renews),
        format_term(
            "carries over up to",
            Some(grant.rollover).filter(|limit| *limit != 0),
        ),
        format_term(
            "carried over",
            Some(grant.carried).filter(|carried| *carried != 0),
        ),
        grant.soft.then(|| "allows overage".into()),
    ];
    [
        grant.name.clone(),
        state.into(),
        format_amount(grant.total),
        grant.used.to_string(),
        format_amount(grant.remaining),
        join_terms(terms),
    ]
}

/// Turns `1 DAY` into `day`, and `7 DAY` into `7 days`.
fn format_interval(every: &str) -> String {
    let every = every.to_lowercase();
    every
        .strip_prefix("1 ")
        .map_or_else(|| format!("{every}s"), String::from)
}

fn format_event(event: &Event) -> [String; 5] {
    let (subject, details) = match &event.detail {
        Detail::Request { .. } if event.kind == "close" => (
            "",
            "the account was closed, and its grants and holds were dropped".into(),
        ),
        Detail::Request { id, parts, labels } => {
            let parts = join_terms(
                parts
                    .iter()
                    .map(|part| Some(format_part(part, parts.len()))),
            );
            let labels = labels
                .as_ref()
                .map_or_else(String::new, |labels| format!("  {labels}"));
            (&**id, parts + &labels)
        }
        Detail::Alert { threshold, balance } => (
            "",
            format!("the balance fell to {balance}, which reached the threshold {threshold}"),
        ),
        Detail::Grant(version) => (&*version.grant, format_version(version)),
        Detail::Expiry {
            grant,
            period,
            total,
            used,
            rollover,
        } => {
            let terms = [
                Some(period.map_or_else(
                    || "ended".into(),
                    |start| format!("renewed with {total} after the period from {start}"),
                )),
                used.map(|used| format!("{used} of {total} was used")),
                format_term("unused credit is carried over up to", *rollover),
            ];
            (&**grant, join_terms(terms))
        }
        Detail::Correction {
            grant,
            total_before,
            used_before,
            total_after,
            used_after,
        } => {
            let format_usage = |used, total| format!("{used} used of {}", format_amount(total));
            let before = used_before.zip(*total_before).map_or_else(
                || "missing".into(),
                |(used, total)| format_usage(used, total),
            );
            (
                &**grant,
                format!(
                    "set from SQL: was {before}, now {}",
                    format_usage(*used_after, *total_after)
                ),
            )
        }
    };
    [
        event.time.to_string(),
        if event.pending {
            format!("{} (pending)", event.kind)
        } else {
            event.kind.clone()
        },
        event.change.map_or_else(String::new, format_change),
        subject.into(),
        details,
    ]
}

fn format_change(change: i64) -> String {
    let sign = if change > 0 { "+" } else { "" };
    format!("{sign}{change}")
}

fn format_part(Part { grant, amount, .. }: &Part, part_count: usize) -> String {
    let direction = if *amount < 0 { "to" } else { "from" };
    match part_count {
        1 => format!("{direction} {grant}"),
        _ => format!("{} {direction} {grant}", amount.unsigned_abs()),
    }
}

fn format_version(version: &GrantVersion) -> String {
    let nonzero = |number: i64| (number != 0).then_some(number);
    join_terms([
        format_term("total", Some(format_amount(version.total))),
        format_term(
            "was",
            version
                .total_before
                .filter(|total| *total != version.total)
                .map(format_amount),
        ),
        format_term("only for scope", version.scope.as_ref()),
        format_term("from", version.from),
        format_term("until", version.until),
        format_term("every", version.every.as_deref().map(format_interval)),
        format_term("rollover up to", version.rollover),
        version.soft.then(|| "allows overage".into()),
        format_term("priority", nonzero(version.priority)),
        format_term("version", nonzero(version.version)),
    ])
}
