//! Limits the reconcile hints that reads cause, to one per account and cooldown.
//!
//! A read costs one hash lookup and reads no clock, because a cooldown starts when the sync takes
//! the hint. A read during the cooldown gets its check at the end, so no edit stays unseen.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use quota_core::time::Millis;

use super::reconcile_hints::estimate_bytes;

const COOLDOWN_MS: u64 = 5000;
/// About 10,000 accounts, which also limits the sync to 2,000 such checks per second.
const MAX_BYTES: usize = 1 << 20;

/// Each tracked account is either in `due` or in `cooling`.
#[derive(Default)]
pub struct ReadHints {
    /// Whether each account has been read since its hint was last taken.
    was_read: HashMap<Arc<[u8]>, bool>,
    due: VecDeque<Arc<[u8]>>,
    /// With the time at which the hint was taken, oldest first.
    cooling: VecDeque<(Millis, Arc<[u8]>)>,
    bytes: usize,
}

impl ReadHints {
    pub fn add(&mut self, name: &[u8]) {
        if let Some(was_read) = self.was_read.get_mut(name) {
            *was_read = true;
            return;
        }
        let bytes = self.bytes.saturating_add(estimate_bytes(name));
        if bytes <= MAX_BYTES {
            let name = Arc::<[u8]>::from(name);
            self.was_read.insert(name.clone(), true);
            self.due.push_back(name);
            self.bytes = bytes;
        }
    }

    pub fn take(&mut self, count: usize, now: Millis) -> Vec<Arc<[u8]>> {
        // A clock that steps back ends the cooldowns too.
        let has_ended = |(start, _): &mut (Millis, _)| now.abs_diff(*start) >= COOLDOWN_MS;
        while let Some((_, name)) = self.cooling.pop_front_if(has_ended) {
            // Frequent readers may keep only half of the memory, so that others do not starve.
            if self.was_read.get(&name) == Some(&true) && self.bytes <= MAX_BYTES / 2 {
                self.due.push_back(name);
            } else {
                self.was_read.remove(&name);
                self.bytes = self.bytes.saturating_sub(estimate_bytes(&name));
            }
        }
        let names: Vec<_> = self.due.drain(..count.min(self.due.len())).collect();
        for name in &names {
            self.was_read.insert(name.clone(), false);
            self.cooling.push_back((now, name.clone()));
        }
        if self.was_read.is_empty() {
            // Release the collections' capacity.
            *self = Self::default();
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_during_cooldown_is_deferred_to_its_end() {
        let mut hints = ReadHints::default();
        for name in [b"a", b"b", b"a"] {
            hints.add(name);
        }
        assert_eq!(hints.take(9, 0).concat(), b"ab");
        hints.add(b"a");
        assert!(hints.take(9, 4999).is_empty());
        assert_eq!(hints.take(9, 5000).concat(), b"a");
        assert!(hints.take(9, 10_000).is_empty());
        assert_eq!(hints.bytes, 0);
    }

    #[test]
    fn memory_is_bounded_and_frequent_readers_starve_no_others() {
        let mut hints = ReadHints::default();
        for now in [0, 5000] {
            (0..50_000_u32).for_each(|number| hints.add(&number.to_le_bytes()));
            assert!(hints.bytes <= MAX_BYTES);
            assert!(hints.take(usize::MAX, now).len() < 15_000);
        }
        hints.add(b"rare");
        assert_eq!(hints.take(9, 5001).concat(), b"rare");
    }
}
