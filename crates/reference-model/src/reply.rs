//! Replies, without the details that the manual leaves unspecified.

use std::collections::BTreeMap;

/// Nonzero usage by grant name and period.
pub type UsageSums = BTreeMap<(String, i64), i128>;

/// An amount in one period of one grant.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub grant: String,
    pub period: i64,
    pub amount: i128,
}

pub fn sum_parts(parts: impl IntoIterator<Item = Part>) -> UsageSums {
    let mut sums = UsageSums::new();
    for part in parts {
        *sums.entry((part.grant, part.period)).or_default() += part.amount;
    }
    sums.retain(|_, sum| *sum != 0);
    sums
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Nil,
    Numbers(Vec<i64>),
    /// The error prefix.
    Error(String),
    Summary(AccountSummary),
    Entries(Vec<Entry>),
}

impl Reply {
    pub fn from_number(n: i64) -> Self {
        Self::Numbers(vec![n])
    }

    pub fn get_status(&self) -> Option<i64> {
        match self {
            Self::Numbers(numbers) => numbers.first().copied(),
            _ => None,
        }
    }

    /// Omits the entries that maintenance can write, as their position is unspecified.
    pub fn from_entries(mut entries: Vec<Entry>) -> Self {
        entries.retain(|entry| !entry.can_be_deferred());
        Self::Entries(entries)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AccountSummary {
    pub balance: i64,
    pub debt: i64,
    pub held: i64,
    pub kept: i64,
    pub available: i64,
    pub journal: bool,
    pub id_retention: i64,
    pub idle_timeout: i64,
    /// Highest first.
    pub alerts: Vec<i64>,
    pub grants: Vec<GrantSummary>,
    pub holds: Vec<HoldSummary>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GrantSummary {
    pub name: String,
    pub total: i64,
    pub used: i64,
    pub period: i64,
    pub renews: Option<i64>,
    pub is_live: bool,
    pub from: Option<i64>,
    pub until: Option<i64>,
    pub priority: i64,
    pub version: i64,
    pub is_soft: bool,
    pub rollover: i64,
    pub carried: i64,
    pub scope: Option<String>,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct HoldSummary {
    pub ttl_ms: i64,
    pub id: String,
    pub amount: i64,
}

impl AccountSummary {
    /// Sorts holds that have the same deadline by ID.
    pub fn normalize(mut self) -> Self {
        self.holds.sort();
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Alert {
    pub time_ms: i64,
    pub threshold: i64,
    pub balance: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub kind: String,
    /// Empty if the module generated it. Test IDs start with `r`.
    pub id: String,
    pub amount: i64,
    pub time_ms: i64,
    pub parts: UsageSums,
    pub labels: Option<String>,
    /// The grant's `used`, in an entry of the kind `grant`.
    pub grant_usage: Option<Part>,
}

impl Entry {
    pub fn new(kind: &str, id: &str, amount: i64, parts: impl IntoIterator<Item = Part>) -> Self {
        Self {
            kind: kind.into(),
            id: if id.starts_with('r') { id } else { "" }.into(),
            amount,
            time_ms: 0,
            parts: sum_parts(parts),
            labels: None,
            grant_usage: None,
        }
    }

    /// Returns whether the entry is a transfer or an alert, which time alone can cause.
    pub fn can_be_deferred(&self) -> bool {
        self.kind == "alert" || self.kind == "settle" && self.amount == 0
    }

    /// Returns how many of `entries` a `Command::Ack` with `index` deletes.
    pub fn count_before(entries: &[Self], index: usize) -> usize {
        let mut counted =
            (0..entries.len()).filter(|position| !entries[*position].can_be_deferred());
        counted.nth(index).unwrap_or(entries.len())
    }
}
