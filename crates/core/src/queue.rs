//! A FIFO queue of byte records, packed into small blocks. This minimizes per-record overhead, and
//! bounds the memory that one operation copies or frees.

use std::collections::LinkedList;

use crate::codec::{self, BLOCK_BYTES};

#[derive(Clone, Default)]
pub struct Queue {
    blocks: LinkedList<Vec<u8>>,
    /// The offset of the oldest record in the first block.
    popped_bytes: u32,
    len: u32,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns a queue that has the length of this one, but none of its records.
    pub fn clone_len(&self) -> Self {
        Self {
            len: self.len,
            ..Self::default()
        }
    }

    pub fn push(&mut self, record: &[u8]) {
        self.len = self.len.saturating_add(1);
        match self.blocks.back_mut() {
            Some(block) if codec::has_capacity(block, record, BLOCK_BYTES) => {
                codec::append_record(block, record)
            }
            last => {
                // Preallocate every block but the first: a queue that filled one will likely fill
                // the next.
                let mut block = Vec::with_capacity(last.map_or(0, |_| BLOCK_BYTES));
                codec::append_record(&mut block, record);
                self.blocks.push_back(block);
            }
        }
    }

    /// Removes the oldest record.
    pub fn pop(&mut self) {
        let Some(block) = self.blocks.front() else {
            return;
        };
        self.len = self.len.saturating_sub(1);
        let mut rest = block.get(self.popped_bytes as usize..).unwrap_or_default();
        if codec::decode_next::<&[u8]>(&mut rest).is_none() || rest.is_empty() {
            self.blocks.pop_front();
            self.popped_bytes = 0;
        } else {
            self.popped_bytes = block.len().saturating_sub(rest.len()) as u32;
        }
    }

    /// Iterates over the records, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut popped_bytes = self.popped_bytes as usize;
        let unread = self
            .blocks
            .iter()
            .filter_map(move |block| block.get(std::mem::take(&mut popped_bytes)..));
        unread.flat_map(codec::records)
    }

    /// Iterates over the records, newest first.
    pub fn iter_newest(&self) -> impl Iterator<Item = &[u8]> {
        let blocks = self.blocks.iter().rev();
        let records =
            blocks.flat_map(|block| Vec::from_iter(codec::records(block)).into_iter().rev());
        records.take(self.len())
    }

    pub fn allocation_count(&self) -> usize {
        self.blocks.len()
    }

    /// Estimates the heap usage in bytes.
    pub fn heap_bytes(&self) -> usize {
        let first = self.blocks.front().map_or(0, Vec::capacity);
        self.blocks
            .len()
            .saturating_sub(1)
            .saturating_mul(BLOCK_BYTES)
            .saturating_add(first)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn preserves_fifo_order_for_any_record_size() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut queue, mut model) = (Queue::default(), VecDeque::new());
        for step in 0..3000 {
            if rng.bool() {
                let record = vec![step as u8; [0, 40, 200, 9000][rng.usize(0..4)]];
                queue.push(&record);
                model.push_back(record);
            } else {
                queue.pop();
                model.pop_front();
            }
            assert!(queue.iter_newest().eq(model.iter().rev()));
            assert!(queue.iter().eq(&model) && queue.len() == model.len());
        }
    }
}
