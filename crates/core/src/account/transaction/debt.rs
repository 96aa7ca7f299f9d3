//! Chooses the grant on which an account's debt is stored and shown.

use smallvec::SmallVec;

use super::ledger::Ledger;
use super::working_set::{GrantRef, WorkingGrant};
use crate::Amount;
use crate::account::state::grant::{DEBT_GRANT, Grant};
use crate::account::state::grant_set::GrantSet;
use crate::account::types::idempotency::DEBT_SERIAL;

impl Ledger<'_> {
    /// Assigns all debt to one grant.
    #[inline]
    pub(super) fn assign_debt(&mut self) {
        let carrier = (self.debt > 0).then(|| self.choose_debt_carrier());
        self.has_overflowed |= self.debt > i64::MAX.into();
        for working in self.grants.as_mut_slice() {
            let is_carrier = carrier == Some(working.grant.serial);
            working.debt = if is_carrier { self.debt as i64 } else { 0 };
            self.has_overflowed |= working.state.used.checked_add(working.debt).is_none();
        }
    }

    pub(super) fn list_debt_carriers(&self) -> SmallVec<u32, 1> {
        let grants = self.grants.as_slice().iter();
        let carriers = grants.filter(|working| working.debt > 0);
        carriers.map(|working| working.grant.serial).collect()
    }

    /// Forgets which other grants had debt during a replay, so that the past does not affect where
    /// the present debt is shown.
    pub(super) fn restore_debt_carriers(&mut self, serials: &[u32]) {
        for working in self.grants.as_mut_slice() {
            if !serials.contains(&working.grant.serial) {
                working.debt = 0;
            }
        }
    }

    /// Returns the serial for a grant that the request creates.
    pub(super) fn allocate_serial(&mut self) -> u32 {
        let loaded = self.grants.as_slice().iter();
        let next = loaded
            .map(|working| working.grant.serial.saturating_add(1))
            .fold(0, u32::max)
            .max(self.grants.stored().next_serial().unwrap_or(DEBT_SERIAL));
        self.has_overflowed |= next == DEBT_SERIAL;
        next
    }

    /// Returns the grant that has debt already, or else the last in consumption order that neither
    /// renews nor expires, or else the grant named `debt`.
    #[cold]
    pub(super) fn choose_debt_carrier(&mut self) -> u32 {
        let debt = self.debt;
        let can_carry = |working: &WorkingGrant| {
            working.is_live()
                && working.grant.can_carry_debt()
                && working.grant.total.to_i128() + debt <= i64::MAX.into()
        };
        if let Some(serial) = self.find_last(|working| working.debt > 0 && can_carry(working)) {
            return serial;
        }

        let stored = self.grants.stored();
        if let GrantSet::Indexed(indexed) = stored {
            let candidates = indexed.iter_debt_carriers().rev();
            for grant in candidates.filter(|grant| *grant.name != *DEBT_GRANT) {
                if let Some(working) = self.grants.get_mut(grant.serial)
                    && can_carry(working)
                    && matches!(working.grant, GrantRef::Stored(_))
                {
                    break;
                }
            }
        }
        if let Some(grant) = stored.with_name(DEBT_GRANT) {
            self.grants.load(grant.serial);
        }
        self.find_last(|working| can_carry(working) || *working.grant.name == *DEBT_GRANT)
            .unwrap_or_else(|| {
                let grant = Grant::new(self.allocate_serial(), DEBT_GRANT, Amount::ZERO);
                let (serial, time) = (grant.serial, self.grants.time());
                self.grants
                    .put(WorkingGrant::new(GrantRef::New(Box::new(grant)), time));
                serial
            })
    }

    /// Returns the last loaded grant in consumption order that passes `filter`. The grant named
    /// `debt` counts as the first.
    fn find_last(&self, filter: impl Fn(&WorkingGrant) -> bool) -> Option<u32> {
        let grants = self.grants.as_slice().iter();
        grants
            .filter(|working| filter(working))
            .max_by_key(|working| (*working.grant.name != *DEBT_GRANT, working.order_key()))
            .map(|working| working.grant.serial)
    }
}
