//! An account's credit, summed by scope.

#![expect(
    clippy::arithmetic_side_effects,
    reason = "sums of 64-bit numbers fit in 128 bits"
)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use smallvec::SmallVec;

use super::grant::{Grant, GrantState, Phase};
use crate::account::types::scope::Scope;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Credit {
    pub general: i128,
    /// Sorted by scope.
    pub scoped: SmallVec<(Scope, i128), 1>,
    pub debt: i128,
    /// Whether a live `SOFT` grant takes the usage that no credit covers.
    pub has_soft_grant: bool,
}

impl Credit {
    #[inline]
    pub fn add_grant(&mut self, grant: &Grant, state: &GrantState) {
        if state.phase != Phase::Live {
            return;
        }
        self.has_soft_grant |= grant.is_soft;
        match grant.remaining(state) {
            remaining @ ..=0 if !grant.renews() => self.debt -= remaining,
            ..=0 => {}
            remaining => self.add_credit(grant.scope_id(), remaining),
        }
    }

    /// Returns what is available to `scope` after usage of `total`, of which each scope has
    /// `get_scoped_usage`.
    #[inline]
    pub fn get_available(
        &self,
        scope: Scope,
        total: i128,
        get_scoped_usage: impl Fn(Scope) -> i128,
    ) -> i128 {
        let mut general = self.general - total;
        let mut scoped = 0;
        for &(other, credit) in &self.scoped {
            let covered = credit.min(get_scoped_usage(other));
            general += covered;
            if other == scope {
                scoped = credit - covered;
            }
        }
        if self.has_soft_grant {
            general = general.max(0);
        }
        scoped + general - self.debt
    }

    pub fn get_scoped(&self, scope: Scope) -> i128 {
        let index = self.scoped.binary_search_by_key(&scope, |(key, _)| *key);
        let entry = index.ok().and_then(|index| self.scoped.get(index));
        entry.map_or(0, |(_, credit)| *credit)
    }

    #[inline]
    pub fn add_credit(&mut self, scope: Scope, amount: i128) {
        if scope.is_general() {
            return self.general += amount;
        }
        match self.scoped.binary_search_by_key(&scope, |(key, _)| *key) {
            Ok(index) => {
                if let Some((_, credit)) = self.scoped.get_mut(index) {
                    *credit += amount;
                }
            }
            Err(index) => self.scoped.insert(index, (scope, amount)),
        }
    }
}

/// Adds `amount` to the sum for `key`, and keeps only nonzero sums in `sums`.
pub fn add_to_sum<K: Ord>(sums: &mut BTreeMap<K, i128>, key: K, amount: i128) {
    match sums.entry(key) {
        Entry::Occupied(sum) if *sum.get() + amount == 0 => _ = sum.remove(),
        Entry::Occupied(sum) => *sum.into_mut() += amount,
        Entry::Vacant(sum) if amount != 0 => _ = sum.insert(amount),
        Entry::Vacant(_) => {}
    }
}
