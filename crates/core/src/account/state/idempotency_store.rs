//! An account's idempotency records.
//!
//! Records of about 30 bytes are packed into blocks in creation order. A block is freed when its
//! last record expires. A single small block is searched linearly, and multiple blocks through an
//! index.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::id_index::Index;
use crate::account::types::idempotency::{
    IdDigest, IdempotencyRecord, RecordHeader, decode_header,
};
use crate::codec::{self, BLOCK_BYTES};
use crate::time::{Millis, NEVER};

const FIRST_BLOCK_BYTES: usize = 512;

#[derive(Clone, Default)]
pub struct IdempotencyStore {
    open: Block,
    /// `Some` while at least one full block exists.
    archive: Option<Box<Archive>>,
}

#[derive(Clone)]
struct Block {
    records: Vec<u8>,
    last_deadline: Millis,
    /// A Bloom filter of the block's IDs, which avoids the scan for most new IDs.
    bloom_filter: u64,
}

#[derive(Clone, Default)]
struct FullBlock {
    block: Block,
    first_deadline: Millis,
    count: usize,
}

#[derive(Clone, Default)]
struct Archive {
    /// Keyed by block number.
    full: BTreeMap<u64, FullBlock>,
    by_last_deadline: BTreeSet<(Millis, u64)>,
    /// Caches the first deadline of `by_last_deadline`, which saves a cache miss on every write.
    next_due_ms: Millis,
    open_number: u64,
    /// Includes the open block.
    index: Index,
}

impl IdempotencyStore {
    pub fn is_empty(&self) -> bool {
        self.open.records.is_empty() && self.archive.is_none()
    }

    /// Returns the latest record for `id` that is unexpired at `time`.
    #[inline]
    pub fn find(&self, id: IdDigest, time: Millis) -> Option<IdempotencyRecord> {
        codec::decode_exact(self.find_encoded(id, time)?)
    }

    #[inline]
    fn find_encoded(&self, id: IdDigest, time: Millis) -> Option<&[u8]> {
        let Some(archive) = &self.archive else {
            return self.open.find(id, time);
        };
        let block = |number| {
            archive
                .full
                .get(&number)
                .map_or(&self.open, |full| &full.block)
        };
        let numbers = archive.index.blocks_of(id, archive.open_number);
        numbers
            .filter_map(|number| Some((number, block(number).find(id, time)?)))
            .max_by_key(|(number, _)| *number)
            .map(|(_, record)| record)
    }

    /// Returns the number of records that are unexpired at `time`.
    pub fn count(&self, time: Millis) -> usize {
        let scan = |block: &Block| {
            block
                .headers()
                .filter(|header| header.deadline > time)
                .count()
        };
        let full = self
            .archive
            .iter()
            .flat_map(|archive| archive.full.values());
        let full = full.map(|full| match full {
            _ if full.first_deadline > time => full.count,
            _ if full.block.last_deadline <= time => 0,
            _ => scan(&full.block),
        });
        full.chain([scan(&self.open)]).sum()
    }

    /// Returns whether the records use about as little memory as scheduling their cleanup would.
    pub fn is_small(&self) -> bool {
        self.archive.is_none() && self.open.records.capacity() <= 128
    }

    /// Returns the earliest time at which a block can be freed.
    #[inline]
    pub fn next_due_ms(&self) -> Millis {
        self.archive
            .as_ref()
            .map_or(NEVER, |archive| archive.next_due_ms)
            .min(self.open.next_due_ms())
    }

    #[inline]
    pub fn push(&mut self, record: &[u8]) {
        let limit = if self.archive.is_some() {
            BLOCK_BYTES
        } else {
            FIRST_BLOCK_BYTES
        };
        if !codec::has_capacity(&self.open.records, record, limit) {
            self.close_block();
        }
        self.append(record);
    }

    /// Iterates over the encoded blocks, the open block last.
    pub fn blocks(&self) -> impl Iterator<Item = &[u8]> {
        let full = self
            .archive
            .iter()
            .flat_map(|archive| archive.full.values());
        full.map(|full| &full.block)
            .chain([&self.open])
            .map(|block| &*block.records)
    }

    /// Like `blocks`, from the one with `first_number` on. Each comes with its number.
    pub fn blocks_from(&self, first_number: u64) -> impl Iterator<Item = (u64, &[u8])> {
        let archives = self.archive.iter();
        let full = archives.flat_map(move |archive| archive.full.range(first_number..));
        let open_number = self
            .archive
            .as_ref()
            .map_or(0, |archive| archive.open_number);
        full.map(|(number, full)| (*number, &full.block))
            .chain([(open_number, &self.open)])
            .map(|(number, block)| (number, &*block.records))
    }

    /// Restores a block from [`Self::blocks`]. Preserving block boundaries preserves cleanup times.
    pub fn push_block(&mut self, records: &[u8]) {
        self.close_block();
        codec::records(records).for_each(|record| self.append(record));
    }

    /// Frees at most one block whose records have all expired at `time`.
    #[inline]
    pub fn sweep(&mut self, time: Millis) {
        if self.next_due_ms() <= time {
            self.free_block(time);
        }
    }

    pub fn allocation_count(&self) -> usize {
        self.archive
            .as_ref()
            .map_or(0, |archive| archive.full.len())
    }

    pub fn heap_bytes(&self) -> usize {
        let index = self
            .archive
            .as_ref()
            .map_or(0, |archive| archive.index.heap_bytes());
        [
            index,
            self.open.records.capacity(),
            self.allocation_count().saturating_mul(BLOCK_BYTES),
        ]
        .iter()
        .sum()
    }

    #[inline]
    fn append(&mut self, record: &[u8]) {
        let Some(RecordHeader { id, deadline }) = decode_header(record) else {
            return;
        };
        codec::append_record(&mut self.open.records, record);
        self.open.bloom_filter |= bloom_bits(id);
        self.open.last_deadline = self.open.last_deadline.max(deadline);
        if let Some(archive) = &mut self.archive {
            archive.index.add(id, archive.open_number);
        }
    }

    fn close_block(&mut self) {
        if self.open.records.is_empty() {
            return;
        }
        let block = mem::take(&mut self.open);
        let archive = self.archive.get_or_insert_with(|| {
            let mut archive = Box::<Archive>::default();
            block
                .headers()
                .for_each(|header| archive.index.add(header.id, 0));
            archive
        });
        let (number, mut full) = (
            archive.open_number,
            FullBlock {
                block,
                first_deadline: NEVER,
                count: 0,
            },
        );
        for header in full.block.headers() {
            (full.first_deadline, full.count) = (
                full.first_deadline.min(header.deadline),
                full.count.saturating_add(1),
            );
        }
        archive.open_number = number.wrapping_add(1);
        archive
            .by_last_deadline
            .insert((full.block.last_deadline, number));
        archive.full.insert(number, full);
        archive.update_next_due();
        self.open.records.reserve_exact(FIRST_BLOCK_BYTES);
    }

    fn free_block(&mut self, time: Millis) {
        let Some(archive) = &mut self.archive else {
            return self.open = Block::default();
        };
        let (number, block) = match archive.by_last_deadline.first() {
            Some(&(deadline, number)) if deadline <= time => {
                archive.by_last_deadline.pop_first();
                archive.update_next_due();
                (
                    number,
                    archive.full.remove(&number).unwrap_or_default().block,
                )
            }
            _ => (archive.open_number, mem::take(&mut self.open)),
        };
        block
            .headers()
            .for_each(|header| archive.index.remove(header.id, number));
        if archive.full.is_empty() {
            self.archive = None;
            if self.open.records.is_empty() {
                self.open = Block::default();
            }
        }
    }
}

/// Returns the 2 Bloom filter bits for `id`.
fn bloom_bits(id: IdDigest) -> u64 {
    1_u64.rotate_left(id.low as u32) | 1_u64.rotate_left((id.low >> 32) as u32)
}

impl Archive {
    fn update_next_due(&mut self) {
        self.next_due_ms = self
            .by_last_deadline
            .first()
            .map_or(NEVER, |(deadline, _)| *deadline);
    }
}

impl Default for Block {
    fn default() -> Self {
        Self {
            records: Vec::new(),
            last_deadline: Millis::MIN,
            bloom_filter: 0,
        }
    }
}

impl Block {
    fn next_due_ms(&self) -> Millis {
        if self.records.is_empty() {
            NEVER
        } else {
            self.last_deadline
        }
    }

    fn headers(&self) -> impl Iterator<Item = RecordHeader> {
        codec::records(&self.records).filter_map(decode_header)
    }

    #[inline]
    fn find(&self, id: IdDigest, time: Millis) -> Option<&[u8]> {
        if self.bloom_filter & bloom_bits(id) != bloom_bits(id) {
            return None;
        }
        let is_match = |header: RecordHeader| header.id == id && header.deadline > time;
        codec::records(&self.records)
            .filter(|record| id.is_prefix_of(record) && decode_header(record).is_some_and(is_match))
            .last()
    }
}

#[cfg(test)]
mod tests {
    use super::super::id_index::MAX_SINGLE_TABLE_IDS;
    use super::*;
    use crate::Amount;
    use crate::account::types::idempotency::{RefundState, RequestFingerprint};

    #[test]
    fn finds_records_until_expiry_and_frees_all_memory() {
        let (mut ids, count) = (IdempotencyStore::default(), 2 * MAX_SINGLE_TABLE_IDS as i64);
        let id = |n: i64| IdDigest::of(&n.to_le_bytes());
        // The later half of the records expires before the earlier half.
        let deadline = |n: i64| 1 + (n + count / 2) % count;
        for n in 0..count {
            let (header, charge) = (
                RecordHeader {
                    id: id(n),
                    deadline: deadline(n),
                },
                RequestFingerprint {
                    amount: Amount::ONE,
                    legs_digest: 0,
                },
            );
            let mut record = codec::Buffer::new();
            codec::encode(
                &mut record,
                &IdempotencyRecord {
                    header,
                    is_settlement: false,
                    charged: charge,
                    refund: RefundState::Refunded(charge),
                },
            );
            ids.push(&record);
        }
        let full = ids.heap_bytes();
        for time in [0, count / 2, count] {
            while ids.next_due_ms() <= time {
                ids.sweep(time);
            }
            assert!((0..count).all(|n| ids.find(id(n), time).is_some() == (deadline(n) > time)));
            assert_eq!(ids.count(time) as i64, count - time);
            assert_eq!(ids.heap_bytes() < full, time > 0);
        }
        assert!(ids.is_empty() && ids.heap_bytes() == 0);
    }
}
