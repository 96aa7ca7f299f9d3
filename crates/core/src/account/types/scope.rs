//! The scope of a grant or a request.

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

/// The 64-bit SipHash of a scope's name, or [`Self::GENERAL`].
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Scope(#[serde(with = "postcard::fixint::le")] u64);

impl Scope {
    /// No scope. It sorts before all others.
    pub const GENERAL: Self = Self(0);

    pub fn from_name(name: &[u8]) -> Self {
        Self(SipHasher13::new().hash(name).max(1))
    }

    pub fn is_general(self) -> bool {
        self == Self::GENERAL
    }
}
