//! Seeds for the random generators of the `reconcile` crate.

use std::hash::{BuildHasher, RandomState};

/// Derived from the operating system's randomness, and different on every call.
pub fn generate_seed() -> u64 {
    RandomState::new().hash_one(0)
}
