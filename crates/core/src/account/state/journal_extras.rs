//! The part of a journal that most accounts lack.

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::account::types::entry::Entry;
use crate::protocol::Thresholds;
use crate::time::Millis;

#[derive(Clone, Default)]
pub struct JournalExtras {
    pub alerts: Thresholds,
    /// When `OPEN` last changed the settings of an account with a journal, or 0.
    pub settings_changed_ms: Millis,
    /// The keys under which the oldest entries were made, oldest first.
    pub former_keys: Vec<FormerKey>,
    /// A cache, which only a read of a backlog fills.
    pub usage_sums: RefCell<UsageSums>,
}

#[derive(Clone)]
pub struct FormerKey {
    pub key: Box<[u8]>,
    /// Never 0.
    pub entry_count: usize,
}

/// The usage in the oldest `entry_count` entries, for each grant that does not renew.
#[derive(Clone, Default)]
pub struct UsageSums {
    pub entry_count: usize,
    pub by_grant: BTreeMap<Box<[u8]>, i64>,
}

impl JournalExtras {
    /// Returns whether nothing but the cache is set.
    pub fn is_default(&self) -> bool {
        self.alerts.is_empty() && self.settings_changed_ms == 0 && self.former_keys.is_empty()
    }

    /// Accounts for the removal of the oldest `count` of `entries`.
    pub fn drop_oldest<'a>(&mut self, entries: impl Iterator<Item = Entry<'a>>, count: usize) {
        let sums = self.usage_sums.get_mut();
        if count < sums.entry_count {
            entries.take(count).for_each(|entry| sums.add(&entry, -1));
        } else {
            *sums = UsageSums::default();
        }
        let mut remaining = count;
        self.former_keys.retain_mut(|former| {
            let old_count = former.entry_count;
            former.entry_count = old_count.saturating_sub(remaining);
            remaining = remaining.saturating_sub(old_count);
            former.entry_count > 0
        });
    }
}

impl UsageSums {
    /// Adds `entry` if `sign` is 1, and removes it if `sign` is -1.
    pub fn add(&mut self, entry: &Entry, sign: isize) {
        self.entry_count = self.entry_count.saturating_add_signed(sign);
        for part in entry.parts.iter().filter(|part| part.period == 0) {
            let amount = part.amount.wrapping_mul(sign as i64);
            match self.by_grant.get_mut(part.grant) {
                Some(sum) => *sum = sum.wrapping_add(amount),
                None => _ = self.by_grant.insert(part.grant.into(), amount),
            }
        }
    }
}
