//! Divides a primary's pending accounts into partitions that can be written at the same time.

use crate::redis::Keys;
use crate::store::schema::get_bucket;

const MAX_ACCOUNTS_PER_PARTITION: usize = 1250;
/// A smaller load is not worth another transaction.
const MIN_ENTRIES_PER_PARTITION: usize = 1000;
const MAX_ENTRIES_PER_PARTITION: usize = 30_000;
/// These bound the program's memory, over all primaries.
const MAX_ACCOUNTS_IN_MEMORY: usize = 30_000;
const MAX_ENTRIES_IN_MEMORY: usize = 60_000;

/// One primary's share of the writers and of the memory.
#[derive(Clone, Copy)]
pub struct Partitioner {
    writer_count: usize,
    primary_count: usize,
    /// How many partitions may be in memory. Over all primaries, at least one more than there are
    /// writers, so that a writer need not wait for a read.
    pub max_in_flight: usize,
}

impl Partitioner {
    pub fn new(total_writer_count: usize, primary_count: usize) -> Self {
        Self {
            writer_count: total_writer_count.div_ceil(primary_count),
            primary_count,
            max_in_flight: (total_writer_count + 1).div_ceil(primary_count),
        }
    }

    /// How many accounts one iteration stores at most.
    pub fn get_key_limit(self) -> usize {
        2 * self.writer_count * self.get_account_limit()
    }

    /// How many entries may be read for each of `partition_count` partitions.
    pub fn get_entry_budget(self, partition_count: usize) -> usize {
        let in_flight = partition_count.clamp(1, self.max_in_flight) * self.primary_count;
        (MAX_ENTRIES_IN_MEMORY / in_flight)
            .clamp(MIN_ENTRIES_PER_PARTITION, MAX_ENTRIES_PER_PARTITION)
    }

    fn get_account_limit(self) -> usize {
        let in_flight = self.max_in_flight * self.primary_count;
        (MAX_ACCOUNTS_IN_MEMORY.div_ceil(in_flight)).min(MAX_ACCOUNTS_PER_PARTITION)
    }

    /// Returns partitions of similar sizes, whose ranges of writer locks are disjoint.
    pub fn split(self, keys: Keys, expected_entry_count: usize) -> Vec<Keys> {
        let mut count = keys.len().div_ceil(self.get_account_limit());
        if count > self.writer_count {
            count = count.next_multiple_of(self.writer_count);
        }
        let count_by_load = expected_entry_count / MIN_ENTRIES_PER_PARTITION;
        let count = count.max(count_by_load.clamp(1, self.writer_count));

        let key_count = keys.len();
        let mut keys = Vec::from_iter(keys.into_iter().map(|key| (get_bucket(&key), key)));
        keys.sort_by_key(|(bucket, _)| *bucket);
        let mut partitions = vec![Keys::new(); count];
        let (mut current_bucket, mut current_partition) = (None, 0);
        for (index, (bucket, key)) in keys.into_iter().enumerate() {
            if current_bucket.replace(bucket) != Some(bucket) {
                current_partition = index * count / key_count;
            }
            partitions[current_partition].push(key);
        }
        partitions.retain(|keys| !keys.is_empty());
        partitions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_keys(prefix: &str, count: usize) -> Keys {
        (0..count).map(|n| format!("{prefix}{n}").into()).collect()
    }

    #[test]
    fn partitions_have_every_key_and_disjoint_lock_ranges() {
        for (prefix, key_count, entry_count, expected_count) in [
            ("a", 0, 9000, 0),
            ("a", 900, 900, 1),
            ("a", 100, 9000, 4),
            ("a", 6000, 6000, 8),
            ("{tag}", 6000, 6000, 1),
        ] {
            let mut keys = create_keys(prefix, key_count);
            let partitions = Partitioner::new(4, 1).split(keys.clone(), entry_count);
            assert_eq!(partitions.len(), expected_count);
            for [first, second] in partitions.array_windows() {
                let last_bucket = first.iter().map(|key| get_bucket(key)).max();
                assert!(last_bucket < second.iter().map(|key| get_bucket(key)).min());
            }
            let mut merged = partitions.concat();
            merged.sort();
            keys.sort();
            assert_eq!(merged, keys);
        }
    }
}
