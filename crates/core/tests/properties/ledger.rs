//! Builds usage totals from one account's journal, as the sync does in SQL.

use std::collections::BTreeMap;

use crate::keyspace::{Keyspace, entries, show};
use reference_model::Command;

#[derive(Default)]
pub struct Ledger {
    /// Usage by grant name and period.
    pub usage: BTreeMap<(String, i64), i128>,
    /// The sum of all entries.
    pub net: i128,
    /// The account's grant names at the last `collect`.
    known: Vec<String>,
}

impl Ledger {
    /// Runs due maintenance, then records and acknowledges every entry.
    pub fn collect(&mut self, keyspace: &mut Keyspace, key: &'static str, now: i64) {
        keyspace.run_maintenance(key, now, usize::MAX);
        let Some(account) = keyspace.accounts.get(key) else {
            return;
        };
        for entry in entries(account) {
            assert_eq!(entry.parts.values().sum::<i128>(), entry.amount.into());
            self.net += i128::from(entry.amount);
            if let Some(new) = entry
                .grant_usage
                .filter(|row| !self.known.contains(&row.grant))
            {
                self.usage.retain(|(grant, _), _| *grant != new.grant);
                self.usage.insert((new.grant, new.period), new.amount);
            }
            for (usage_key, part) in entry.parts {
                *self.usage.entry(usage_key).or_default() += part;
            }
        }
        let grants = show(account, now).grants;
        for grant in &grants {
            let used = self.used(&grant.name, grant.period);
            assert_eq!(
                used,
                grant.used.into(),
                "the journal of {key} differs on {grant:?}"
            );
        }
        self.known = grants.into_iter().map(|grant| grant.name).collect();
        keyspace.execute(&Command::Ack(key, usize::MAX), now);
    }

    pub fn used(&self, grant: &str, period: i64) -> i128 {
        let usage_key = (grant.to_owned(), period);
        self.usage.get(&usage_key).copied().unwrap_or(0)
    }

    /// Returns the latest period of `grant`, and its usage in that period.
    pub fn latest(&self, grant: &str) -> Option<(i64, i64)> {
        let ((_, period), used) = self.usage.iter().rfind(|((name, _), _)| name == grant)?;
        Some((*period, *used as i64))
    }
}
