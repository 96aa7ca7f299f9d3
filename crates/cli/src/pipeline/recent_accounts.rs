//! The accounts whose entries were stored recently, which a failover is most likely to affect.

use std::collections::HashMap;
use std::time::Instant;

use crate::redis::Keys;

/// At this size, the older half is evicted.
const MAX_ACCOUNTS: usize = 100_000;

#[derive(Default)]
pub struct RecentAccounts(HashMap<Vec<u8>, Instant>);

impl RecentAccounts {
    pub fn insert(&mut self, key: Vec<u8>, stored_at: Instant) {
        self.0.insert(key, stored_at);
        if self.0.len() >= MAX_ACCOUNTS {
            let mut times: Vec<_> = self.0.values().copied().collect();
            let median = *times.select_nth_unstable(MAX_ACCOUNTS / 2).1;
            self.0.retain(|_, stored_at| *stored_at > median);
        }
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.0.contains_key(key)
    }

    pub fn list_oldest_first(&self) -> Keys {
        let mut accounts = Vec::from_iter(&self.0);
        accounts.sort_unstable_by_key(|(_, stored_at)| **stored_at);
        accounts.into_iter().map(|(key, _)| key.clone()).collect()
    }
}
