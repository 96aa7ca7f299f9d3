//! The token that the sync stores in an account. The module reads only the key's digest, and the
//! length, which says whether the account is suspended. This is a stored format.

use quota_core::protocol::{SUSPENDED_TOKEN_BYTES, digest_key};
use siphasher::sip::SipHasher13;

/// Identifies one commit of a sync. If SQL does not have it, SQL has lost commits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CommitId {
    pub run: i64,
    pub commit: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FencingToken {
    /// A commit that includes every entry the account has deleted and every correction it has
    /// taken.
    pub commit_id: CommitId,
    /// The incarnation that SQL has for the account under this key.
    pub incarnation: i64,
    key_digest: u32,
    /// The last `head` of SQL's record that the account is known to include.
    pub head: u32,
    pub is_suspended: bool,
}

impl FencingToken {
    pub fn new(commit_id: CommitId, incarnation: i64, key: &[u8], head: u32) -> Self {
        Self {
            commit_id,
            incarnation,
            key_digest: digest_key(key),
            head,
            is_suspended: false,
        }
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[run, commit, incarnation, digests], [] | [_]) = bytes.as_chunks() else {
            return None;
        };
        let commit_id = CommitId {
            run: i64::from_le_bytes(run),
            commit: i64::from_le_bytes(commit),
        };
        Some(Self {
            commit_id,
            incarnation: i64::from_le_bytes(incarnation),
            // Release 0.3.0 stored 64 bits of the key's digest, so its `head` is arbitrary.
            key_digest: u64::from_le_bytes(digests) as u32,
            head: (u64::from_le_bytes(digests) >> 32) as u32,
            is_suspended: bytes.len() == SUSPENDED_TOKEN_BYTES,
        })
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let fields = [
            self.commit_id.run,
            self.commit_id.commit,
            self.incarnation,
            i64::from(self.head) << 32 | i64::from(self.key_digest),
        ];
        let mut bytes = fields.map(i64::to_le_bytes).concat();
        if self.is_suspended {
            bytes.resize(SUSPENDED_TOKEN_BYTES, 1);
        }
        bytes
    }

    pub(crate) fn matches_key(self, key: &[u8]) -> bool {
        self.key_digest == digest_key(key)
    }
}

pub(crate) fn hash_parts(parts: &[&[u8]]) -> u64 {
    SipHasher13::new().hash(&parts.concat())
}

/// Returns an incarnation on which all syncs agree.
pub(crate) fn derive_incarnation(parts: &[&[u8]]) -> i64 {
    (hash_parts(parts) >> 1).cast_signed()
}
