//! Shared code of the fuzz targets. Stored values are checksummed and deeply structured, so a
//! target generates valid ones, mutates them, and recomputes the checksum.

mod calls;

use arbitrary::Arbitrary;
pub use calls::{Call, Store};
use quota_core::Amount;
use quota_core::codec::{self, Buffer};

/// An amount biased toward small values and values near `i64::MAX`.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Number {
    Small(u8),
    Huge(u8),
    Any(i64),
}

impl Number {
    pub fn amount(self) -> Amount {
        let n = match self {
            Self::Small(n) => n.into(),
            Self::Huge(n) => i64::MAX - i64::from(n),
            Self::Any(n) => n & i64::MAX,
        };
        Amount::new(n).unwrap()
    }
}

/// Replaces a few bytes at an offset.
#[derive(Arbitrary, Debug)]
pub struct Edit {
    offset: u16,
    new: Replacement,
}

#[derive(Arbitrary, Debug)]
enum Replacement {
    Byte(u8),
    /// Replaces a varint with a valid one, which keeps the following bytes decodable.
    Number(u64),
    /// Replaces this number of bytes.
    Bytes(u8, Vec<u8>),
}

/// Applies `edits` to a checksummed value, including its version, and recomputes the checksum.
pub fn corrupt(encoded: &[u8], edits: &[Edit], seed: u64) -> Buffer {
    let mut bytes = encoded[..encoded.len() - 4].to_vec();
    for edit in edits {
        let (start, mut new) = (usize::from(edit.offset) % (bytes.len() + 1), Buffer::new());
        let old_len = match &edit.new {
            Replacement::Byte(byte) => {
                new.extend_from_slice(&[*byte]);
                1
            }
            Replacement::Number(n) => {
                codec::encode(&mut new, n);
                1 + bytes[start..]
                    .iter()
                    .take_while(|byte| **byte >= 0x80)
                    .count()
            }
            Replacement::Bytes(len, raw) => {
                new.extend_from_slice(raw);
                usize::from(*len)
            }
        };
        bytes.splice(start..bytes.len().min(start + old_len), new.iter().copied());
    }
    let mut corrupted = Buffer::new();
    corrupted.extend_from_slice(&bytes);
    codec::append_checksum(&mut corrupted, seed);
    corrupted
}
