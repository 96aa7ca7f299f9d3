//! The hash fields of an inbox: page names, and checksums seeded by the field name.

use xxhash_rust::xxh3::xxh3_64;

use crate::codec::{self, Buffer};
use crate::{Error, Result};

pub const CORRUPT: Error = Error::Corrupt("inbox");

/// The prefix reserved for page fields. It is invalid UTF-8, and unlikely in a binary ID.
const PAGE_PREFIX: &[u8] = b"\xff\x00page\xc1\xf5";

/// Exceeds every valid value. Longer values are rejected without hashing.
const MAX_VALUE_BYTES: usize = 16_384;

/// The Redis hash that stores an inbox. Writes are buffered until the command succeeds, so reads do
/// not observe them.
pub trait Hash {
    fn field_count(&self) -> Result<usize>;
    /// Calls `visit` with the value of field `name`, if it exists.
    fn get<T>(&self, name: &[u8], visit: impl FnOnce(&[u8]) -> T) -> Result<Option<T>>;
    fn set(&mut self, name: &[u8], value: &[u8]);
    fn remove(&mut self, name: &[u8]);
}

/// Returns whether `name` is reserved for pages.
pub fn is_page(name: &[u8]) -> bool {
    name.starts_with(PAGE_PREFIX)
}

pub(super) fn page_name(serial: u64) -> Buffer {
    let mut name = Buffer::new();
    name.extend_from_slice(PAGE_PREFIX);
    codec::encode(&mut name, &serial);
    name
}

/// Verifies the checksum of `value`, and returns its version and payload.
#[inline]
pub(super) fn verify<'v>(name: &[u8], value: &'v [u8]) -> Result<(u8, &'v [u8])> {
    if value.len() > MAX_VALUE_BYTES {
        return Err(CORRUPT);
    }
    codec::verify_checksum(value, xxh3_64(name)).ok_or(CORRUPT)
}

/// Passes the version and payload of field `name` to `decode`. Returns `None` if it is missing.
#[inline]
pub(super) fn read<T>(
    hash: &impl Hash,
    name: &[u8],
    decode: impl FnOnce(u8, &[u8]) -> Option<T>,
) -> Result<Option<T>> {
    let decoded = hash.get(name, |value| {
        let (version, content) = verify(name, value)?;
        decode(version, content).ok_or(CORRUPT)
    })?;
    decoded.transpose()
}

/// Sets field `name` to a checksummed value with the payload that `encode` appends.
#[inline]
pub(super) fn write(
    hash: &mut impl Hash,
    name: &[u8],
    version: u8,
    encode: impl FnOnce(&mut Buffer),
) {
    let mut value = Buffer::new();
    codec::write_version(&mut value, version);
    encode(&mut value);
    codec::append_checksum(&mut value, xxh3_64(name));
    hash.set(name, &value);
}
