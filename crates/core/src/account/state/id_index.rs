//! Maps request IDs to the blocks that may contain them. Sharding bounds the latency of a rehash.

use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::sync::LazyLock;

use hashbrown::HashTable;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::account::types::idempotency::IdDigest;

/// Above this number of IDs, the single table is split into 256.
pub const MAX_SINGLE_TABLE_IDS: usize = 3500;

/// Clients choose the IDs and digests are deterministic, so a random seed prevents hash flooding.
static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

#[derive(Clone, Default)]
pub struct Index {
    tables: SmallVec<HashTable<Slot>, 1>,
}

/// A seeded hash of an ID's digest, and the low 32 bits of its block number.
#[derive(Clone, Copy, PartialEq)]
struct Slot {
    id: u32,
    block: u32,
}

impl Slot {
    fn new(id: IdDigest, block: u64) -> Self {
        Self {
            id: xxh3_64_with_seed(&id.low.to_le_bytes(), *SEED) as u32,
            block: block as u32,
        }
    }

    /// Mixes the bits, because `HashTable` uses both the highest and the lowest.
    fn hash(&self) -> u64 {
        u64::from(self.id).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    fn table(self, tables: usize) -> usize {
        if tables > 1 {
            (self.id >> 24) as usize
        } else {
            0
        }
    }
}

impl Index {
    /// Returns the numbers of the blocks that may contain `id`. `newest` is the highest block
    /// number.
    #[inline]
    pub fn blocks_of(&self, id: IdDigest, newest: u64) -> impl Iterator<Item = u64> {
        let target = Slot::new(id, newest);
        let table = self.tables.get(target.table(self.tables.len()));
        let slots = table
            .into_iter()
            .flat_map(move |table| table.iter_hash(target.hash()));
        let age = move |slot: &Slot| u64::from(target.block.wrapping_sub(slot.block));
        slots
            .filter(move |slot| slot.id == target.id)
            .map(move |slot| newest.wrapping_sub(age(slot)))
    }

    #[inline]
    pub fn add(&mut self, id: IdDigest, block: u64) {
        self.insert(Slot::new(id, block));
    }

    pub fn heap_bytes(&self) -> usize {
        self.tables.iter().map(HashTable::allocation_size).sum()
    }

    #[inline]
    fn insert(&mut self, slot: Slot) {
        match &*self.tables {
            [] => self.tables.push(HashTable::with_capacity(56)),
            [only] if only.len() >= MAX_SINGLE_TABLE_IDS => self.split(),
            _ => {}
        }
        if let Some(table) = self.table_of(slot) {
            table.insert_unique(slot.hash(), slot, Slot::hash);
        }
    }

    #[cold]
    fn split(&mut self) {
        let only = mem::replace(
            &mut self.tables,
            SmallVec::from_elem(HashTable::with_capacity(28), 256),
        );
        only.into_iter()
            .flatten()
            .for_each(|slot| self.insert(slot));
    }

    pub fn remove(&mut self, id: IdDigest, block: u64) {
        let slot = Slot::new(id, block);
        let Some(table) = self.table_of(slot) else {
            return;
        };
        if let Ok(entry) = table.find_entry(slot.hash(), |other| *other == slot) {
            entry.remove();
        }
        if table.len() < table.capacity() / 8 {
            table.shrink_to(table.len().saturating_mul(2), Slot::hash);
        }
    }

    fn table_of(&mut self, slot: Slot) -> Option<&mut HashTable<Slot>> {
        let table = slot.table(self.tables.len());
        self.tables.get_mut(table)
    }
}
