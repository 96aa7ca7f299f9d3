//! An account's grants. Up to `MAX_INLINE_GRANTS` are scanned on every request. Larger sets are
//! indexed, so that a request's cost depends only on the grants that it accesses.

use std::slice;

use super::credit::Credit;
use super::grant::{Grant, TOMBSTONE_TTL_SECONDS};
use super::indexed_grants::IndexedGrants;
use super::pages;
use crate::account::types::scope::Scope;
use crate::time::{NEVER, UnixSeconds};

pub const MAX_INLINE_GRANTS: usize = 4;

#[derive(Clone)]
pub enum GrantSet {
    /// Sorted by serial.
    Inline(Box<[Grant]>),
    Indexed(Box<IndexedGrants>),
}

impl Default for GrantSet {
    fn default() -> Self {
        Self::Inline(Box::default())
    }
}

impl GrantSet {
    /// Iterates in serial order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Grant> {
        self.pages().iter().flatten()
    }

    pub fn len(&self) -> usize {
        self.pages().iter().map(|page| page.len()).sum()
    }

    pub fn with_serial(&self, serial: u32) -> Option<&Grant> {
        match self {
            Self::Inline(inline) => inline.get(pages::position(inline, serial).ok()?),
            Self::Indexed(indexed) => indexed.get(serial),
        }
    }

    pub fn with_name(&self, name: &[u8]) -> Option<&Grant> {
        match self {
            Self::Inline(inline) => inline.iter().find(|grant| *grant.name == *name),
            Self::Indexed(indexed) => indexed.with_name(name),
        }
    }

    /// Returns whether any grant, live or not, has `scope`.
    #[inline]
    pub fn has_scope(&self, scope: Scope) -> bool {
        match self {
            _ if scope.is_general() => false,
            Self::Inline(inline) => inline.iter().any(|grant| grant.scope_id() == scope),
            Self::Indexed(indexed) => indexed.has_scope(scope),
        }
    }

    /// Returns the credit at `time`, assuming no transfer since the last write. It may omit scopes
    /// other than `only`, if that is given.
    #[inline]
    pub fn get_credit(&self, time: UnixSeconds, only: Option<Scope>) -> Credit {
        match self {
            Self::Inline(inline) => {
                let mut credit = Credit::default();
                for grant in inline {
                    credit.add_grant(grant, &grant.state(time));
                }
                credit
            }
            Self::Indexed(indexed) => indexed.get_credit(time, only),
        }
    }

    /// Returns the serial for a new grant. A serial is reused only after its grant is purged.
    pub fn next_serial(&self) -> Option<u32> {
        self.iter()
            .next_back()
            .map_or(Some(0), |grant| grant.serial.checked_add(1))
    }

    /// Returns whether any grant has a pending transfer at `written`, the time of the last write.
    #[inline]
    pub fn have_pending_transfer(&self, written: UnixSeconds) -> bool {
        match self {
            Self::Inline(inline) => inline
                .iter()
                .any(|grant| grant.has_pending_transfer(written)),
            Self::Indexed(indexed) => indexed.have_pending_transfer(),
        }
    }

    /// Returns a lower bound on the first start, renewal or expiry after `time`.
    #[inline]
    pub fn find_next_boundary(&self, time: UnixSeconds) -> UnixSeconds {
        match self {
            Self::Inline(inline) => inline
                .iter()
                .map(|grant| grant.next_change(&grant.state(time)))
                .fold(NEVER, UnixSeconds::min),
            Self::Indexed(indexed) => indexed.find_next_boundary(time),
        }
    }

    /// Returns the instants after `written` at which the balance can fall without a write, in
    /// order: all up to `time`, and the next one if there is any.
    pub fn list_credit_drops(&self, written: UnixSeconds, time: UnixSeconds) -> Vec<UnixSeconds> {
        let mut instants = Vec::new();
        match self {
            Self::Inline(inline) => {
                instants.extend(inline.iter().flat_map(Grant::list_credit_drops));
            }
            Self::Indexed(indexed) => {
                indexed.order(time, |order| {
                    let others = order.others().iter();
                    let others = others.filter_map(|serial| indexed.get(*serial));
                    instants.extend(others.flat_map(Grant::list_credit_drops));
                });
                let expired = indexed.iter_expiring_after(written);
                let expired = expired.take_while(|grant| grant.until <= time);
                let next = indexed.iter_expiring_after(time).next();
                instants.extend(expired.chain(next).map(|grant| grant.until));
            }
        }
        let later = instants.iter().copied().filter(|instant| *instant > time);
        let last = later.min().unwrap_or(time);
        instants.retain(|instant| written < *instant && *instant <= last && *instant != NEVER);
        instants.sort_unstable();
        instants.dedup();
        instants
    }

    /// Iterates over the grants whose tombstones have expired at `time`. Clients cannot observe
    /// them.
    pub fn purgeable(&self, time: UnixSeconds) -> impl Iterator<Item = &Grant> {
        let (inline, indexed) = match self {
            Self::Inline(inline) => (&inline[..], None),
            Self::Indexed(indexed) => (&[][..], Some(indexed)),
        };
        let expiring = indexed
            .into_iter()
            .flat_map(|indexed| indexed.iter_expiring_after(UnixSeconds::MIN));
        let long_expired = expiring.take_while(move |grant| {
            grant.until.saturating_add(TOMBSTONE_TTL_SECONDS) <= time.max(grant.seen)
        });
        inline
            .iter()
            .chain(long_expired)
            .filter(move |grant| grant.is_purgeable(time))
    }

    /// Inserts `grant`, replacing any grant with the same serial.
    pub fn put(&mut self, grant: Grant, written: UnixSeconds) {
        let inline = match self {
            Self::Inline(inline) => inline,
            Self::Indexed(indexed) => return indexed.put(grant),
        };
        match inline.iter_mut().find(|old| old.serial == grant.serial) {
            Some(old) => *old = grant,
            None => pages::insert(inline, grant),
        }
        if inline.len() > MAX_INLINE_GRANTS {
            let mut indexed = Box::new(IndexedGrants::new(written));
            std::mem::take(inline)
                .into_iter()
                .for_each(|grant| indexed.put(grant));
            *self = Self::Indexed(indexed);
        }
    }

    /// Applies `edit` to a grant. It must not change the name or the terms, which are indexed.
    #[inline]
    pub fn edit(&mut self, serial: u32, edit: impl FnOnce(&mut Grant)) {
        match self {
            Self::Inline(inline) => {
                _ = inline
                    .iter_mut()
                    .find(|grant| grant.serial == serial)
                    .map(edit)
            }
            Self::Indexed(indexed) => indexed.edit(serial, edit),
        }
    }

    /// Records a write at `written`. After a clock regression, raises each grant's `seen` to
    /// `previous`.
    #[inline]
    pub fn tick(&mut self, previous: UnixSeconds, written: UnixSeconds) {
        match self {
            Self::Inline(inline) if written < previous => {
                inline.iter_mut().for_each(|grant| grant.observe(previous));
            }
            Self::Inline(_) => {}
            Self::Indexed(indexed) => indexed.tick(previous, written),
        }
    }

    pub fn remove(&mut self, serial: u32) {
        match self {
            Self::Inline(inline) => pages::resize(inline, |inline| {
                inline.retain(|grant| grant.serial != serial)
            }),
            Self::Indexed(indexed) => indexed.remove(serial),
        }
    }

    /// Estimates the heap usage in bytes from a sample of the grants.
    pub fn heap_bytes(&self) -> usize {
        let sample = self.len().min(1000);
        let bytes: usize = self.iter().take(sample).map(Grant::heap_bytes).sum();
        bytes
            .saturating_mul(self.len())
            .checked_div(sample)
            .unwrap_or(0)
    }

    fn pages(&self) -> &[Box<[Grant]>] {
        match self {
            Self::Inline(inline) => slice::from_ref(inline),
            Self::Indexed(indexed) => indexed.pages(),
        }
    }
}
