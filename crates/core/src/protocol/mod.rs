//! The rows and limits that the module and the sync program exchange.
//!
//! A row is a struct whose fields are sent in declaration order, so adding a field to its
//! declaration in `rows` changes both the encoder and the decoder. Rows borrow their strings.
//!
//! ```
//! use quota_core::protocol::GrantRow;
//!
//! let row = GrantRow { name: b"plan", total: 100, ..GrantRow::default() };
//! let arguments = row.to_arguments();
//! let mut arguments = arguments.iter().map(Vec::as_slice);
//! assert_eq!(GrantRow::decode_fields(&mut arguments), Ok(row));
//! ```

mod alerts;
mod field;
mod rows;

pub use alerts::{AlertRow, Thresholds};
pub use field::{Decode, Encode, Encoder, Source};
pub use rows::{
    AccountHeader, AccountReply, CorrectionRow, DetailRow, EntryKind, EntryReply, EntryRow,
    GrantRow, PartRow, RequestPageRow, RequestRow, encode_account,
};

/// Maximum length of a request ID.
pub const MAX_ID_BYTES: usize = 256;
/// The length of the digest by which an account retains a request ID.
pub const ID_DIGEST_BYTES: usize = 12;
/// Maximum length of a grant name.
pub const MAX_NAME_BYTES: usize = 128;
pub const MAX_SCOPE_BYTES: usize = 128;
pub const MAX_LABELS_BYTES: usize = 1024;
/// Maximum length of the fencing token that the sync stores in an account.
pub const MAX_FENCING_TOKEN_BYTES: usize = SUSPENDED_TOKEN_BYTES;
/// A fencing token of this length suspends its account, which then has nothing available. As part
/// of the token, the state changes atomically with a correction, and no stale sync overwrites it.
pub const SUSPENDED_TOKEN_BYTES: usize = 33;
/// Maximum number of grants per account that are neither exhausted nor expired.
pub const MAX_GRANTS: usize = 10_000;
/// Maximum number of renewing grants per account that have not expired.
pub const MAX_RENEWING_GRANTS: usize = 100;
/// Maximum number of boundaries in an account's history.
pub const MAX_HISTORY_BOUNDARIES: usize = 100;
/// Maximum number of alert thresholds per account.
pub const MAX_THRESHOLDS: usize = 8;
/// Maximum number of live holds per account.
pub const MAX_HOLDS: usize = 100_000;
/// Maximum number of grants, holds, entries or accounts in one reply.
pub const MAX_REPLY_ITEMS: usize = 10_000;
/// Maximum number of grants that the sync reads or corrects in one call.
pub const MAX_GRANTS_PER_CALL: usize = 1000;
/// Maximum number of request IDs that the sync restores in one call.
pub const MAX_IDS_PER_CALL: usize = 1000;
/// Maximum number of requests in a batch.
pub const MAX_BATCH_SIZE: usize = 1000;
/// The replay work after which a batch defers its remaining requests. A full batch on accounts with
/// 10 grants and a full history stays within it.
pub const MAX_BATCH_REPLAY_STEPS: usize = MAX_BATCH_SIZE * MAX_HISTORY_BOUNDARIES * 10;
/// Maximum number of balances or accounts that one request changes.
pub const MAX_LEGS: usize = 64;

/// Returns the digest by which a fencing token names the key for which it was issued.
pub fn digest_key(key: &[u8]) -> u32 {
    siphasher::sip::SipHasher13::new().hash(key) as u32
}

/// Returns the [`digest_key`] in a fencing token of the sync.
pub fn read_key_digest(fencing_token: &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(*fencing_token.get(24..)?.first_chunk()?))
}

#[cfg(test)]
mod tests;
