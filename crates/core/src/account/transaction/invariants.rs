//! Consistency checks for tests and fuzzers.

use super::WorkingCopy;
use super::replay::replay;
use crate::account::state::account::Account;
use crate::account::state::credit::Credit;
use crate::account::state::grant::GrantState;
use crate::account::types::scope::Scope;
use crate::time::NEVER;

impl Account {
    /// Panics unless the indexes and cached totals match the grants and holds, and replaying the
    /// whole history reproduces the state as of the last write.
    pub fn check_invariants(&self) {
        let (now, time) = (self.clock.written, self.clock.last_write());
        let mut credit = Credit::default();
        let mut next_boundary = NEVER;
        for grant in self.grants.iter() {
            let state = grant.state(time);
            credit.add_grant(grant, &state);
            next_boundary = next_boundary.min(grant.next_change(&state));
        }
        assert_eq!(self.grants.get_credit(time, None), credit, "indexed credit");
        assert!(self.grants.find_next_boundary(time) <= next_boundary);

        let holds = self.holds.iter();
        let live = holds.flat_map(|holds| holds.iter(Some(self.clock.monotonic_ms(now))));
        assert_eq!(self.get_held(now), live.map(|hold| hold.amount()).sum());

        let mut uncached = self.clone();
        uncached.history.invalidate_cache();
        assert_eq!(
            self.get_available(now, Scope::GENERAL),
            uncached.get_available(now, Scope::GENERAL),
            "cached credit"
        );

        let mut copy = WorkingCopy::new(self, now);
        copy.load(now);
        for grant in self.grants.iter() {
            copy.ledger.grants.load(grant.serial);
        }
        let before = copy.list_states();
        replay(&mut copy.ledger, &mut copy.timeline, 0, |_| {});
        assert_eq!(copy.list_states(), before, "replayed grants and debt");
    }
}

impl WorkingCopy<'_> {
    fn list_states(&self) -> (Vec<GrantState>, i128) {
        let grants = self.ledger.grants.as_slice().iter();
        (
            grants.map(|working| working.state).collect(),
            self.ledger.debt,
        )
    }
}
