//! Commands, and their text form.

use std::collections::BTreeSet;
use std::fmt::Display;

use crate::{Every, Time};

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub journal: bool,
    pub id_retention: Option<i64>,
    pub idle_timeout: Option<i64>,
    pub alerts: Option<&'static [i64]>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    pub total: i64,
    pub from: Option<Time>,
    pub until: Option<i64>,
    pub every: Option<Every>,
    pub is_soft: bool,
    pub rollover: i64,
    pub priority: u8,
    pub scope: Option<&'static str>,
}

impl Terms {
    /// Returns the same terms, with `every` in seconds, days or months.
    pub fn normalize(&self) -> Self {
        Self {
            every: self.every.map(Every::normalize),
            ..self.clone()
        }
    }

    pub fn get_schedule(&self) -> Option<(Every, Time)> {
        self.every.map(Every::normalize).zip(self.from)
    }
}

#[derive(Clone, Debug, Default)]
pub struct GrantArguments {
    pub name: String,
    pub terms: Terms,
    /// The zone in which `UNTIL` is formatted.
    pub until_zone: &'static str,
    pub used: Option<i64>,
    pub period: Option<i64>,
    pub version: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestKind {
    Charge,
    Reserve,
    ReserveUpTo,
    Release,
    Settle,
    Refund,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub kind: RequestKind,
    pub legs: Vec<(&'static str, i64)>,
    pub id: String,
    /// The TTL of a `RESERVE`.
    pub seconds: i64,
    /// A JSON object. Must be `None` for `Release` and `ReserveUpTo`.
    pub labels: Option<String>,
}

impl Request {
    pub fn new(kind: RequestKind, key: &'static str, amount: i64, id: impl ToString) -> Self {
        Self {
            kind,
            legs: vec![(key, amount)],
            id: id.to_string(),
            seconds: 0,
            labels: None,
        }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.kind == other.kind
            && BTreeSet::from_iter(&self.legs) == BTreeSet::from_iter(&other.legs)
    }

    fn to_line(&self) -> String {
        let Self { id, seconds, .. } = self;
        let mut keys = String::new();
        let mut legs = String::new();
        for (key, n) in &self.legs {
            keys += &format!("{key} ");
            legs += &format!("{key} {n} ");
        }
        let labels = format_option("", self.labels.as_ref());
        match self.kind {
            RequestKind::Charge => format!("QUOTA.CHARGE {legs}{id}{labels}"),
            RequestKind::Reserve => format!("QUOTA.RESERVE {legs}{id} {seconds}{labels}"),
            RequestKind::ReserveUpTo => format!("QUOTA.RESERVE {legs}{id} {seconds} UPTO"),
            RequestKind::Release => format!("QUOTA.RELEASE {keys}{id}"),
            RequestKind::Settle => format!("QUOTA.SETTLE {legs}{id}{labels}"),
            RequestKind::Refund => format!("QUOTA.REFUND {legs}{id}{labels}"),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Command {
    Open(&'static str, Settings),
    /// Has the key, `total` and `used`.
    Load(&'static str, i64, i64, Settings),
    Grant(&'static str, GrantArguments),
    Spend(Request),
    Debit(&'static str, i64),
    Get(&'static str),
    Show(&'static str),
    Entries(&'static str),
    /// Acknowledges the entries before this index, which does not count transfers or alerts.
    Ack(&'static str, usize),
    Delete(&'static str),
}

impl Command {
    pub fn get_first_key(&self) -> &'static str {
        match self {
            Self::Spend(request) => request.legs[0].0,
            Self::Open(key, _) | Self::Load(key, ..) | Self::Grant(key, _) => key,
            Self::Debit(key, _) | Self::Ack(key, _) => key,
            Self::Get(key) | Self::Show(key) | Self::Entries(key) | Self::Delete(key) => key,
        }
    }

    /// For `Ack`, the index replaces the cursor.
    pub fn to_line(&self) -> String {
        match self {
            Self::Open(key, settings) => format!("QUOTA.OPEN {key}{}", settings.format_options()),
            Self::Load(key, total, used, settings) => {
                format!(
                    "QUOTA.LOAD {key} {total} {used}{}",
                    settings.format_options()
                )
            }
            Self::Grant(key, arguments) => {
                format!("QUOTA.GRANT {key} {}", arguments.format_options())
            }
            Self::Spend(request) => request.to_line(),
            Self::Debit(key, n) => format!("QUOTA.REMAINDECR {key} {n}"),
            Self::Get(key) => format!("QUOTA.REMAINGET {key}"),
            Self::Show(key) => format!("QUOTA.SHOW {key} LIMIT 10000"),
            Self::Entries(key) => format!("QUOTA.ENTRIES {key} 10000"),
            Self::Ack(key, index) => format!("QUOTA.ACK {key} {index}"),
            Self::Delete(key) => format!("DEL {key}"),
        }
    }
}

impl Settings {
    fn format_options(&self) -> String {
        let alerts = self.alerts.map(|thresholds| {
            let values = String::from_iter(thresholds.iter().map(|value| format!(" {value}")));
            format!("{}{values}", thresholds.len())
        });
        let options = [
            format_option("ALERTS ", alerts),
            format_option("", self.journal.then_some("JOURNAL")),
            format_option("REMEMBER ", self.id_retention),
            format_option("IDLE ", self.idle_timeout),
        ];
        options.concat()
    }
}

impl GrantArguments {
    pub fn get_until(&self) -> Option<Time> {
        let zone = self.until_zone;
        self.terms.until.map(|unix| Time { unix, zone })
    }

    fn format_options(&self) -> String {
        let terms = &self.terms;
        let if_nonzero = |n: i64| (n != 0).then_some(n);
        let every = terms.every.map(|Every(n, unit)| format!("{n} {unit:?}"));
        let options = [
            format!("{} {}", self.name, terms.total),
            format_option("FROM ", terms.from.map(Time::to_text)),
            format_option("UNTIL ", self.get_until().map(Time::to_text)),
            format_option("EVERY ", every),
            format_option("", terms.is_soft.then_some("SOFT")),
            format_option("ROLLOVER ", if_nonzero(terms.rollover)),
            format_option("PRIORITY ", if_nonzero(terms.priority.into())),
            format_option("SCOPE ", terms.scope),
            format_option("USED ", self.used),
            format_option("PERIOD ", self.period),
            format_option("VERSION ", if_nonzero(self.version)),
        ];
        options.concat()
    }
}

fn format_option(keyword: &str, value: Option<impl Display>) -> String {
    value.map_or(String::new(), |value| format!(" {keyword}{value}"))
}
