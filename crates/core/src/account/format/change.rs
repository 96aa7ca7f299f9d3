//! A change is a checksummed list of operations for each account of a request.

use std::borrow::Cow;

use super::operation::{self, Operation};
use super::v1;
use crate::account::state::account::Account;
use crate::account::types::entry::Entry;
use crate::account::types::idempotency::IdempotencyRecord;
use crate::codec::{self, Buffer};
use crate::{Error, Result};

pub const CORRUPT: Error = Error::Invalid("the change is damaged, or of an unknown version");
const ACCOUNT_MISMATCH: Error =
    Error::Invalid("the change does not match the state of its accounts");

/// Accumulates the operations of a [`Change`].
pub struct ChangeBuilder {
    bytes: Buffer,
    /// The offset of the current request's operations. Earlier bytes belong to previous batch
    /// items.
    start: usize,
    has_operations: bool,
}

/// A change that is valid for its accounts, so applying it cannot fail.
#[derive(Clone)]
pub struct Change<'a> {
    encoded: &'a [u8],
    /// Encoded in the current format version.
    pub(super) operations: Cow<'a, [u8]>,
    /// The offset of the first unapplied operation.
    pub(super) applied: usize,
}

impl ChangeBuilder {
    #[inline]
    #[expect(clippy::new_without_default, reason = "`new` is the only constructor")]
    pub fn new() -> Self {
        let mut builder = Self {
            bytes: Buffer::new(),
            start: 1,
            has_operations: false,
        };
        codec::write_version(&mut builder.bytes, operation::VERSION);
        builder
    }

    /// Returns whether the current request has added no operations.
    pub fn is_empty(&self) -> bool {
        !self.has_operations
    }

    /// Appends the checksum and returns the change. The builder must not be used afterwards.
    #[inline]
    pub fn finish(&mut self) -> Change<'_> {
        codec::append_checksum(&mut self.bytes, 0);
        Change {
            encoded: &self.bytes,
            operations: codec::payload(&self.bytes).into(),
            applied: 0,
        }
    }

    /// Passes the current batch item's operations to `apply`, and retains them if it returns true.
    /// The next item must be for the same account, or follow [`Self::end_batch_account`], so that a
    /// replica receives each account's operations contiguously.
    #[inline]
    pub fn apply_batch_item(&mut self, apply: impl FnOnce(&mut Change) -> bool) -> bool {
        let mut change = Change {
            encoded: &[],
            operations: Cow::Borrowed(&self.bytes),
            applied: self.start,
        };
        let is_applied = self.has_operations && apply(&mut change);
        if is_applied {
            // Retain everything except the trailing `End`.
            self.start = self.bytes.len().saturating_sub(1);
        }
        self.clear();
        is_applied
    }

    pub fn end_batch_account(&mut self) {
        self.end_account();
        self.start = self.bytes.len();
    }

    pub(in crate::account) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Returns the bytes that follow the first `offset`.
    pub(in crate::account) fn get_from(&self, offset: usize) -> &[u8] {
        self.bytes.get(offset..).unwrap_or_default()
    }

    #[inline(always)]
    pub(in crate::account) fn push(&mut self, operation: &Operation) {
        codec::encode(&mut self.bytes, operation);
        self.has_operations = true;
    }

    #[inline]
    pub(in crate::account) fn push_all<'a>(
        &mut self,
        operations: impl Iterator<Item = Operation<'a>>,
    ) {
        operations.for_each(|operation| self.push(&operation));
    }

    #[inline]
    pub(in crate::account) fn push_id_record(&mut self, id: &IdempotencyRecord) {
        let mut record = Buffer::new();
        codec::encode(&mut record, id);
        self.push(&Operation::StoreId(&record));
    }

    #[inline]
    pub(in crate::account) fn push_entry(&mut self, entry: &Entry) {
        let mut record = Buffer::new();
        entry.write(&mut record);
        self.push(&Operation::Entry(&record));
    }

    #[inline]
    pub(in crate::account) fn end_account(&mut self) {
        codec::encode(&mut self.bytes, &Operation::End);
    }

    pub(in crate::account) fn clear(&mut self) {
        self.bytes.truncate(self.start);
        self.has_operations = false;
    }
}

impl<'a> Change<'a> {
    /// Validates the untrusted bytes `encoded` against `accounts`, in order.
    pub fn validate<'b>(
        encoded: &'a [u8],
        accounts: impl IntoIterator<Item = Option<&'b Account>>,
    ) -> Result<Self> {
        let operations: Cow<[u8]> = match codec::verify_checksum(encoded, 0) {
            Some((operation::MIN_VERSION..=operation::VERSION, operations)) => operations.into(),
            Some((v1::VERSION, operations)) => v1::upgrade(operations).ok_or(CORRUPT)?.into(),
            _ => return Err(CORRUPT),
        };
        let mut rest = &*operations;
        for account in accounts {
            validate_operations(&mut rest, account)?;
        }
        if !rest.is_empty() {
            return Err(ACCOUNT_MISMATCH);
        }
        Ok(Self {
            encoded,
            operations,
            applied: 0,
        })
    }

    /// Returns the bytes to replicate or persist.
    pub fn bytes(&self) -> &'a [u8] {
        self.encoded
    }

    /// Skips the next account and returns true if it has no operations.
    #[inline]
    pub fn skip_if_unchanged(&mut self) -> bool {
        // `End` is the first variant, so it encodes as 0.
        let is_end = self.operations.get(self.applied) == Some(&0);
        self.applied = self.applied.saturating_add(is_end.into());
        is_end
    }
}

/// Validates one account's operations, and advances `operations` past them.
fn validate_operations(operations: &mut &[u8], mut stored: Option<&Account>) -> Result<()> {
    let mut exists = stored.is_some();
    let mut new_grant = None;
    loop {
        if operations.is_empty() {
            return Err(ACCOUNT_MISMATCH);
        }
        let has_grant = |serial| {
            new_grant == Some(serial)
                || stored.is_some_and(|account| account.grants.with_serial(serial).is_some())
        };
        match codec::decode_next(operations)
            .filter(Operation::is_valid)
            .ok_or(CORRUPT)?
        {
            Operation::End => return Ok(()),
            Operation::Create { .. } => {
                exists = true;
                stored = None;
                new_grant = None;
            }
            _ if !exists => return Err(ACCOUNT_MISMATCH),
            Operation::Clear { .. } => (stored, new_grant) = (None, None),
            Operation::Grant(grant) | Operation::ScopedGrant(grant, _) => {
                new_grant = Some(grant.serial);
            }
            Operation::SetUsed { serial, .. }
            | Operation::Consume { serial, .. }
            | Operation::Period { serial, .. }
                if !has_grant(serial) =>
            {
                return Err(ACCOUNT_MISMATCH);
            }
            _ => {}
        }
    }
}
