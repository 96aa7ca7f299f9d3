//! A text format for scenarios.
//!
//! A line is `COMMAND -> reply` without the `QUOTA.` prefix, `wait SECONDS` or `at TIME`. `T` is
//! the start time in seconds. `SHOW` returns `used` per grant, sorted by name. `LEDGER` returns the
//! usage per grant and period, computed from the journal. `ENTRIES` returns the parts of each entry
//! that has an amount. `ALERTS` returns each alert as `threshold: balance@seconds after T`.

use jiff::ZonedDateTime;

use crate::keyspace::{Keyspace, dump, list_alerts, load};
use crate::ledger::Ledger;
use reference_model::{
    Alert, Command, Entry, Every, GrantArguments, Model, Reply, Request, RequestKind, Settings,
    Terms, Time, Unit, UsageSums,
};

/// 2100-01-31T12:00Z, the write time of the golden accounts. It is in the future for a server that
/// loads them, so their clocks stay paused.
pub const T: i64 = 4_105_080_000;

pub fn time(argument: &'static str) -> Time {
    if let Some((_, zone)) = argument.split_once('[') {
        let zoned: ZonedDateTime = argument.parse().unwrap();
        return Time {
            unix: zoned.timestamp().as_second(),
            zone: zone.trim_end_matches(']'),
        };
    }
    let unix = match argument.strip_prefix('T') {
        Some("") => T,
        Some(offset) => T + number(offset),
        None => number(argument),
    };
    Time { unix, zone: "" }
}

fn number(argument: &str) -> i64 {
    argument.parse().expect(argument)
}

fn unit(argument: &str) -> Unit {
    use Unit::{Day, Hour, Minute, Month, Second, Week, Year};
    let units = [Second, Minute, Hour, Day, Week, Month, Year];
    let is_named = |unit: &Unit| argument.starts_with(&format!("{unit:?}").to_uppercase());
    units.into_iter().find(is_named).expect(argument)
}

/// Replaces a `$time` of the form `T+n` with Unix seconds.
fn expand_labels(labels: &'static str) -> String {
    let Some(start) = labels.find(":T").map(|index| index + 1) else {
        return labels.into();
    };
    let end = start + labels[start..].find([',', '}']).unwrap();
    let seconds = time(&labels[start..end]).unix;
    format!("{}{seconds}{}", &labels[..start], &labels[end..])
}

pub fn parse(line: &'static str) -> Command {
    let mut arguments = Vec::from_iter(line.split_whitespace());
    let labels = arguments.pop_if(|last| last.starts_with('{'));
    let after =
        |option| Some(&arguments[arguments.iter().position(|argument| *argument == option)? + 1..]);
    let value = |option| after(option).map(|rest| rest[0]);
    let settings = Settings {
        journal: after("JOURNAL").is_some(),
        id_retention: value("REMEMBER").map(number),
        idle_timeout: value("IDLE").map(number),
        alerts: after("ALERTS").map(|rest| {
            let thresholds = rest[1..=number(rest[0]) as usize].iter().copied();
            &*Vec::from_iter(thresholds.map(number)).leak()
        }),
    };
    let spend = |kind, rest: &[&'static str], seconds| {
        let (id, legs) = rest.split_last().unwrap();
        Command::Spend(Request {
            kind,
            legs: legs.chunks(2).map(|leg| (leg[0], number(leg[1]))).collect(),
            id: id.to_string(),
            seconds,
            labels: labels.map(expand_labels),
        })
    };
    match arguments[..] {
        ["OPEN", key, ..] => Command::Open(key, settings),
        ["LOAD", key, total, used, ..] => Command::Load(key, number(total), number(used), settings),
        ["GRANT", key, name, total, ..] => {
            let terms = Terms {
                total: number(total),
                from: value("FROM").map(time),
                until: value("UNTIL").map(|argument| time(argument).unix),
                every: after("EVERY").map(|rest| Every(number(rest[0]), unit(rest[1]))),
                is_soft: after("SOFT").is_some(),
                rollover: value("ROLLOVER").map_or(0, number),
                scope: value("SCOPE"),
                priority: value("PRIORITY").map_or(0, number) as u8,
            };
            let arguments = GrantArguments {
                name: name.into(),
                terms,
                until_zone: value("UNTIL").map_or("", |argument| time(argument).zone),
                used: value("USED").map(number),
                period: value("PERIOD").map(|argument| time(argument).unix),
                version: value("VERSION").map_or(0, number),
            };
            Command::Grant(key, arguments)
        }
        ["CHARGE", ref rest @ ..] => spend(RequestKind::Charge, rest, 0),
        ["SETTLE", ref rest @ ..] => spend(RequestKind::Settle, rest, 0),
        ["REFUND", ref rest @ ..] => spend(RequestKind::Refund, rest, 0),
        ["RESERVE", ref rest @ .., ttl, "UPTO"] => {
            spend(RequestKind::ReserveUpTo, rest, number(ttl))
        }
        ["RESERVE", ref rest @ .., ttl] => spend(RequestKind::Reserve, rest, number(ttl)),
        ["RELEASE", key, id] => Command::Spend(Request::new(RequestKind::Release, key, 0, id)),
        ["REMAINDECR", key, n] => Command::Debit(key, number(n)),
        ["REMAINGET", key] => Command::Get(key),
        ["ENTRIES", key] => Command::Entries(key),
        ["SHOW", key] => Command::Show(key),
        ["ACK", key, index] => Command::Ack(key, number(index) as usize),
        _ => panic!("no such command: {line}"),
    }
}

fn text(reply: Reply) -> String {
    match reply {
        Reply::Numbers(numbers) => Vec::from_iter(numbers.iter().map(i64::to_string)).join(" "),
        Reply::Error(argument) => argument,
        Reply::Summary(mut summary) => {
            summary.grants.sort_by_key(|grant| grant.name.clone());
            let grants = summary.grants.iter();
            Vec::from_iter(grants.map(|grant| format!("{} {}", grant.name, grant.used))).join(", ")
        }
        Reply::Entries(entries) => {
            let format_entry = |entry: &Entry| {
                format!(
                    "{} {}: {}",
                    entry.kind,
                    entry.amount,
                    format_usage(&entry.parts)
                )
            };
            Vec::from_iter(
                entries
                    .iter()
                    .filter(|entry| entry.amount != 0)
                    .map(format_entry),
            )
            .join("; ")
        }
        Reply::Nil => "nil".into(),
    }
}

fn ledger_text(keyspace: &Keyspace, key: &'static str, now: i64) -> String {
    let mut ledger = Ledger::default();
    ledger.collect(&mut keyspace.clone_account(key), key, now);
    format_usage(&ledger.usage)
}

/// Includes the alerts that maintenance has yet to journal.
fn list_due_alerts(keyspace: &Keyspace, key: &'static str, now: i64) -> Vec<Alert> {
    let mut copy = keyspace.clone_account(key);
    copy.run_maintenance(key, now, usize::MAX);
    list_alerts(&copy.accounts[key], usize::MAX)
}

fn format_alerts(alerts: &[Alert]) -> String {
    let format_alert = |alert: &Alert| {
        let seconds = alert.time_ms / 1000 - T;
        format!("{}: {}@{seconds}", alert.threshold, alert.balance)
    };
    format!(
        "[{}]",
        Vec::from_iter(alerts.iter().map(format_alert)).join(", ")
    )
}

fn format_usage(usage: &UsageSums) -> String {
    let format_row = |((grant, period), used): (&(String, i64), &i128)| match period {
        0 => format!("{grant} {used}"),
        _ => format!("{grant}@{} {used}", period - T),
    };
    Vec::from_iter(usage.iter().filter(|(_, used)| **used != 0).map(format_row)).join(", ")
}

/// Runs `script` starting at `T`. Lines for which `execute` returns `None` are not checked.
#[track_caller]
fn run_script(
    script: &'static str,
    target_name: &str,
    mut execute: impl FnMut(&'static str, i64) -> Option<String>,
) {
    let mut now = T * 1000;
    for line in script.lines().map(str::trim) {
        if let Some(seconds) = line.strip_prefix("wait ") {
            now += number(seconds) * 1000;
        } else if let Some(argument) = line.strip_prefix("at ") {
            now = time(argument).unix * 1000;
        } else {
            let (command, expected) = line.split_once(" -> ").unwrap_or((line, "no reply"));
            if let Some(reply) = execute(command, now) {
                assert_eq!(reply, expected, "{command}, on {target_name}");
            }
        }
    }
}

/// Runs `script` on `keyspace` twice: as is, and with a reload and maintenance before each line.
#[track_caller]
pub fn assert_script_on(keyspace: &Keyspace, script: &'static str) {
    for target_name in ["a plain server", "a restarting server"] {
        let mut keyspace = keyspace.clone();
        run_script(script, target_name, |line, now| {
            if target_name == "a restarting server" {
                for (key, account) in keyspace.accounts.clone() {
                    keyspace
                        .accounts
                        .insert(key, load(&dump(&account)).unwrap());
                    keyspace.run_maintenance(key, now, usize::MAX);
                }
            }
            Some(match line.split_once(' ') {
                Some(("LEDGER", key)) => ledger_text(&keyspace, key, now),
                Some(("ALERTS", key)) => format_alerts(&list_due_alerts(&keyspace, key, now)),
                _ => {
                    let command = parse(line);
                    let reply = keyspace.execute(&command, now);
                    keyspace.assert_consistent(command.get_first_key(), now);
                    text(reply)
                }
            })
        });
    }
}

/// Runs `script` on an empty keyspace, and on the reference model.
#[track_caller]
pub fn assert_script(script: &'static str) {
    let mut model = Model::default();
    run_script(script, "the model", |line, now| {
        match line.split_once(' ') {
            Some(("LEDGER", _)) => None,
            Some(("ALERTS", key)) => {
                model.advance_to(now);
                Some(format_alerts(model.list_alerts(key)))
            }
            _ => Some(text(model.execute(&parse(line), now))),
        }
    });
    assert_script_on(&Keyspace::default(), script);
}

/// Returns the keyspace that `calls` create. Each call must succeed, and has no expected reply.
pub fn build_keyspace(calls: &'static str) -> Keyspace {
    let mut keyspace = Keyspace::default();
    run_script(calls, "setting up", |line, now| {
        assert_eq!(
            keyspace.execute(&parse(line), now).get_status(),
            Some(0),
            "{line}"
        );
        None
    });
    keyspace
}
