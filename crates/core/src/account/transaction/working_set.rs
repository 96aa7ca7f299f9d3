//! Mutable copies of the grants that a request accesses. An indexed grant set is loaded lazily.

use std::ops::Deref;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::account::state::grant::{Grant, GrantState, Phase};
use crate::account::state::grant_set::{GrantSet, MAX_INLINE_GRANTS};
use crate::account::state::indexed_grants::IndexedGrants;
use crate::account::state::order::RankedSerial;
use crate::account::types::scope::Scope;
use crate::time::UnixSeconds;

/// Up to this number of working grants are searched linearly.
const MAX_UNINDEXED: usize = 16;

pub struct WorkingSet<'a> {
    stored: &'a GrantSet,
    /// The present. A grant that is not loaded has the same state throughout the part of the
    /// history that the request replays.
    time: UnixSeconds,
    grants: SmallVec<WorkingGrant<'a>, MAX_INLINE_GRANTS>,
    lookup: Option<Box<Lookup>>,
}

/// Indexes into a prefix of `WorkingSet::grants`.
#[derive(Default)]
struct Lookup {
    len: usize,
    by_serial: HashMap<u32, usize>,
    by_scope: HashMap<Scope, Indexes>,
}

pub type Indexes = SmallVec<usize, 8>;

pub struct WorkingGrant<'a> {
    pub grant: GrantRef<'a>,
    /// Its `used` excludes debt.
    pub state: GrantState,
    /// The account's debt, if this grant carries it. It is stored as part of `used`.
    pub debt: i64,
    /// The part of `used` in this period that the journal already accounts for.
    pub journaled: i64,
    pub is_changed: bool,
}

/// A stored grant, or one whose terms the request has set.
pub enum GrantRef<'a> {
    Stored(&'a Grant),
    New(Box<Grant>),
}

impl Deref for GrantRef<'_> {
    type Target = Grant;

    #[inline]
    fn deref(&self) -> &Grant {
        match self {
            Self::Stored(grant) => grant,
            Self::New(grant) => grant,
        }
    }
}

impl<'a> WorkingGrant<'a> {
    #[inline]
    pub fn new(grant: GrantRef<'a>, time: UnixSeconds) -> Self {
        let state = grant.state(time);
        Self {
            grant,
            state,
            debt: 0,
            journaled: state.used,
            is_changed: false,
        }
    }

    #[inline]
    pub fn is_live(&self) -> bool {
        self.state.phase == Phase::Live
    }

    #[inline]
    pub fn credit(&self) -> i128 {
        self.grant.credit(&self.state)
    }

    pub fn next_change(&self) -> UnixSeconds {
        self.grant.next_change(&self.state)
    }

    /// Returns the sort key for the consumption order within a scope.
    #[inline]
    pub fn order_key(&self) -> (u64, &[u8]) {
        (self.grant.rank(&self.state), &self.grant.name)
    }

    /// Returns the state as it is stored and shown.
    #[inline]
    pub fn state_with_debt(&self) -> GrantState {
        GrantState {
            used: self.state.used.saturating_add(self.debt),
            ..self.state
        }
    }
}

impl<'a> WorkingSet<'a> {
    #[inline(always)]
    pub fn new(stored: &'a GrantSet, time: UnixSeconds) -> Self {
        Self {
            stored,
            time,
            grants: SmallVec::new(),
            lookup: None,
        }
    }

    pub fn stored(&self) -> &'a GrantSet {
        self.stored
    }

    pub fn time(&self) -> UnixSeconds {
        self.time
    }

    /// Returns the loaded grants. Their indexes never change.
    #[inline]
    pub fn as_slice(&self) -> &[WorkingGrant<'a>] {
        &self.grants
    }

    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [WorkingGrant<'a>] {
        &mut self.grants
    }

    /// Loads, as of `since`, the grants that have debt or that start, renew or expire after it.
    #[inline(always)]
    pub fn load_initial(&mut self, since: UnixSeconds) {
        match self.stored {
            GrantSet::Inline(inline) => {
                for grant in inline {
                    self.grants
                        .push(WorkingGrant::new(GrantRef::Stored(grant), since));
                }
            }
            GrantSet::Indexed(indexed) => self.load_initial_indexed(indexed, since),
        }
    }

    #[inline(never)]
    fn load_initial_indexed(&mut self, indexed: &'a IndexedGrants, since: UnixSeconds) {
        let time = self.time;
        indexed.order(time, |order| {
            if since < time {
                let others = order.others().iter();
                let others = others.filter_map(|serial| indexed.get(*serial));
                let expiring = indexed.iter_expiring_after(since);
                let changing = others
                    .filter(|grant| grant.next_change(&grant.state(since)) <= time)
                    .chain(expiring.take_while(|grant| grant.until <= time));
                for grant in changing {
                    self.load_as_of(grant.serial, since);
                }
            }
            for serial in order.overdrawn() {
                self.load_as_of(*serial, since);
            }
        });
    }

    /// Returns the index of grant `serial`, or `None` if the account has no such grant.
    #[inline]
    pub fn load(&mut self, serial: u32) -> Option<usize> {
        self.load_as_of(serial, self.time)
    }

    #[inline]
    pub fn get_mut(&mut self, serial: u32) -> Option<&mut WorkingGrant<'a>> {
        let index = self.load(serial)?;
        self.grants.get_mut(index)
    }

    /// Adds `working`, replacing any loaded grant with the same serial. Returns the replaced grant.
    pub fn put(&mut self, working: WorkingGrant<'a>) -> Option<WorkingGrant<'a>> {
        if let Some(old) = self.get_mut(working.grant.serial) {
            let old = std::mem::replace(old, working);
            // The scope may differ.
            self.lookup = None;
            return Some(old);
        }
        self.grants.push(working);
        None
    }

    pub fn load_renewing(&mut self) {
        if let GrantSet::Indexed(indexed) = self.stored {
            indexed.order(self.time, |order| {
                for serial in order.others() {
                    if indexed.get(*serial).is_some_and(Grant::renews) {
                        self.load(*serial);
                    }
                }
            });
        }
    }

    pub fn load_active(&mut self) {
        if let GrantSet::Indexed(indexed) = self.stored {
            indexed.order(self.time, |order| {
                order.iter_active().for_each(|serial| _ = self.load(serial));
            });
        }
    }

    /// Loads every scoped grant that has credit.
    pub fn load_scoped_credit(&mut self) {
        if let GrantSet::Indexed(indexed) = self.stored {
            indexed.order(self.time, |order| {
                for scope in order.scoped_credit.keys() {
                    self.load_until(order.iter_credit(*scope), |_| false);
                }
            });
        }
    }

    /// Loads the grants of exactly `scope` that consuming `amount` can reach.
    #[inline]
    pub fn load_credit(&mut self, scope: Scope, mut amount: i128) {
        if let GrantSet::Indexed(indexed) = self.stored {
            indexed.order(self.time, |order| {
                self.load_until(order.iter_credit(scope), |working| {
                    amount -= working.credit();
                    amount <= 0
                });
            });
        }
    }

    /// Loads the last live `SOFT` grant in consumption order.
    pub fn load_last_soft(&mut self) {
        if let GrantSet::Indexed(indexed) = self.stored {
            indexed.order(self.time, |order| {
                self.load_until(order.iter_soft(), |working| {
                    working.is_live() && working.grant.is_soft
                });
            });
        }
    }

    /// Returns the indexes of the loaded grants of exactly `scope` that have credit.
    pub fn find_with_credit(&mut self, scope: Scope) -> Indexes {
        self.update_lookup();
        let has_credit = |index: &usize| {
            let working = self.grants.get(*index);
            working.is_some_and(|working| working.credit() > 0 && working.grant.scope_id() == scope)
        };
        match &self.lookup {
            Some(lookup) => {
                let indexes = lookup.by_scope.get(&scope).into_iter().flatten();
                indexes.copied().filter(has_credit).collect()
            }
            None => (0..self.grants.len()).filter(has_credit).collect(),
        }
    }

    pub fn take_grants(&mut self) -> Vec<WorkingGrant<'a>> {
        self.lookup = None;
        std::mem::take(&mut self.grants).into_vec()
    }

    /// Loads `ranked` grants until `is_done`. A grant whose working rank differs from its stored
    /// rank says nothing about the grants that follow it, so `is_done` does not see it.
    #[inline]
    fn load_until(
        &mut self,
        ranked: impl Iterator<Item = RankedSerial>,
        mut is_done: impl FnMut(&WorkingGrant) -> bool,
    ) {
        for RankedSerial { rank, serial, .. } in ranked {
            if let Some(working) = self.get_mut(serial)
                && working.order_key().0 == rank
                && is_done(working)
            {
                return;
            }
        }
    }

    #[inline]
    fn load_as_of(&mut self, serial: u32, time: UnixSeconds) -> Option<usize> {
        self.update_lookup();
        let index = match &self.lookup {
            Some(lookup) => lookup.by_serial.get(&serial).copied(),
            None => self
                .grants
                .iter()
                .position(|working| working.grant.serial == serial),
        };
        index.or_else(|| {
            let grant = GrantRef::Stored(self.stored.with_serial(serial)?);
            self.grants.push(WorkingGrant::new(grant, time));
            Some(self.grants.len() - 1)
        })
    }

    #[inline]
    fn update_lookup(&mut self) {
        if self.grants.len() > MAX_UNINDEXED {
            self.lookup.get_or_insert_default().extend(&self.grants);
        }
    }
}

impl Lookup {
    fn extend(&mut self, grants: &[WorkingGrant]) {
        let added = grants.get(self.len..).unwrap_or_default();
        for (WorkingGrant { grant, .. }, index) in added.iter().zip(self.len..) {
            self.by_serial.insert(grant.serial, index);
            let indexes = self.by_scope.entry(grant.scope_id()).or_default();
            indexes.push(index);
        }
        self.len = grants.len();
    }
}
