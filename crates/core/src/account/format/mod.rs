//! The stored format of accounts and changes.
//!
//! The order of variants and fields in `operation`, `v1`, `types` and `state::segment` defines the
//! format. Version 3 only appends variants to version 2, so one decoder reads both. Idempotency
//! records, entries and segments stay encoded in memory. Versions 1, 2 and 3 date from releases
//! 0.2.0, 0.3.0 and 0.4.0.
//!
//! A **change** is a checksummed value with the seed 0. For each distinct key of its `QUOTA.APPLY`,
//! it has a list of operations that ends with operation 0. A **dump** is a sequence of changes of
//! about 60 KB each. An RDB or `DUMP` stores them under the type `quota-acc`, encoding 1.
//!
//! - An idempotency key is stored as the first 12 bytes of its 128-bit SipHash-1-3, under the
//!   all-zero key.
//! - A request on several accounts is identified by the sum modulo 2^64, but at least 1, of one
//!   XXH3 per account, over its amount and the XXH3 of its name, each as 8 little-endian bytes.
//! - Deadlines are milliseconds on the account's own clock, which is in `state::clock`.
//! - A server that lacks a grant's time zone keeps its name, and uses the offset of its `FROM`.
//! - An account of version 2 has no history until its next write. Its holds count from its last
//!   write, and credit that they had kept still pays for them first.

pub mod apply;
pub mod change;
mod dump;
pub mod operation;
mod v1;
