//! Serialization for accounts and inboxes. A checksummed value is a version byte, a `postcard`
//! payload and a 4-byte checksum. The encoding is stable and platform-independent.
//!
//! The checksum is the low 32 bits of a seeded 64-bit XXH3 over all preceding bytes, little-endian.

use std::iter;
use std::ops::Deref;

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Maximum size of a block of records, which is one allocation.
pub const BLOCK_BYTES: usize = 2048;

/// A growable byte buffer that stays on the stack up to 256 bytes.
#[derive(Clone)]
pub struct Buffer {
    /// Zero-filled beyond `len`, so that a value is serialized without a capacity check per byte.
    storage: SmallVec<u8, 256>,
    len: usize,
}

impl Buffer {
    #[inline(always)]
    pub fn new() -> Self {
        Self {
            storage: SmallVec::inline([0; 256]),
            len: 0,
        }
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    #[inline(always)]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.append(|storage| {
            storage
                .get_mut(..bytes.len())
                .map(|to| to.copy_from_slice(bytes))
                .map(|()| bytes.len())
        });
    }

    /// `write` returns the number of bytes written, or `None` if its slice is too short.
    #[inline(always)]
    fn append(&mut self, write: impl Fn(&mut [u8]) -> Option<usize>) {
        loop {
            match self.storage.get_mut(self.len..).and_then(&write) {
                Some(written) => return self.len = self.len.wrapping_add(written),
                None => self.grow(),
            }
        }
    }

    #[cold]
    fn grow(&mut self) {
        // Grow 8x while small, then by 25%, because zeroing unused capacity comes to dominate.
        let len = self.storage.len();
        let more = len.saturating_mul(7).min(1 << 14).max(len / 4);
        self.storage.reserve_exact(more);
        self.storage.extend_from_slice_copy(&vec![0; more]);
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self::new()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.storage.get(..self.len).unwrap_or_default()
    }
}

/// Appends `value` to `buffer`.
#[inline(always)]
pub fn encode(buffer: &mut Buffer, value: &impl Serialize) {
    buffer.append(|storage| match postcard::to_slice(value, storage) {
        Err(postcard::SerializerError::PushError(_)) => None,
        // The only other error is a sequence of unknown length, which no stored type contains.
        written => Some(written.map_or(0, |written| written.len())),
    });
}

pub(crate) fn encode_to_buffer(value: &impl Serialize) -> Buffer {
    let mut buffer = Buffer::new();
    encode(&mut buffer, value);
    buffer
}

/// Decodes a value from the start of `bytes`, and advances `bytes` past it.
#[inline]
pub fn decode_next<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

/// Decodes a value, and rejects trailing bytes.
pub fn decode_exact<'a, T: Deserialize<'a>>(mut bytes: &'a [u8]) -> Option<T> {
    decode_next(&mut bytes).filter(|_| bytes.is_empty())
}

/// Appends `record` to `block` with a length prefix.
#[inline]
pub fn append_record(block: &mut Vec<u8>, record: &[u8]) {
    let mut length = [0; 10];
    let length = postcard::to_slice(&record.len(), &mut length).unwrap_or_default();
    let needed = block
        .len()
        .saturating_add(length.len())
        .saturating_add(record.len());
    if needed > block.capacity() {
        // Reallocation is expensive relative to a charge, so use few, large size classes.
        let capacity = [32, 48, 128, 512, BLOCK_BYTES]
            .into_iter()
            .find(|size| *size >= needed);
        block.reserve_exact(capacity.unwrap_or(needed).saturating_sub(block.len()));
    }
    block.extend_from_slice(length);
    block.extend_from_slice(record);
}

/// Returns whether appending `record` keeps `block` within `limit` bytes.
pub fn has_capacity(block: &[u8], record: &[u8], limit: usize) -> bool {
    // For every `limit` in use, the length prefix takes at most 2 bytes.
    block.len().saturating_add(record.len()).saturating_add(2) <= limit
}

/// Iterates over the length-prefixed records in `block`.
pub fn records(mut block: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || match *block {
        // Most lengths take one byte, which is much cheaper to read directly.
        [length @ ..0x80, ref rest @ ..] => {
            let record;
            (record, block) = rest.split_at_checked(length.into())?;
            Some(record)
        }
        _ => decode_next::<&Bytes>(&mut block).map(AsRef::as_ref),
    })
}

/// Starts a checksummed value in an empty `buffer`. Each format has its own version numbers.
#[inline]
pub fn write_version(buffer: &mut Buffer, version: u8) {
    buffer.extend_from_slice(&[version]);
}

/// Ends a checksummed value. Verification requires the same `seed`.
#[inline]
pub fn append_checksum(buffer: &mut Buffer, seed: u64) {
    buffer.extend_from_slice(&checksum(buffer, seed));
}

/// Returns the version and payload of `encoded`, or `None` if its checksum does not match.
pub fn verify_checksum(encoded: &[u8], seed: u64) -> Option<(u8, &[u8])> {
    let (covered, sum) = encoded.split_last_chunk()?;
    let (version, payload) = covered.split_first()?;
    (*sum == checksum(covered, seed)).then_some((*version, payload))
}

/// Returns the payload of `encoded` without verifying its checksum.
pub(crate) fn payload(encoded: &[u8]) -> &[u8] {
    match encoded {
        [_, payload @ .., _, _, _, _] => payload,
        _ => &[],
    }
}

fn checksum(bytes: &[u8], seed: u64) -> [u8; 4] {
    (xxh3_64_with_seed(bytes, seed) as u32).to_le_bytes()
}
