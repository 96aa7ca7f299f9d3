//! The cached consumption order of an indexed grant set, which makes a charge's cost independent of
//! the grant count. It is valid until a grant starts, renews or expires, and is not persisted.

#![expect(
    clippy::arithmetic_side_effects,
    reason = "sums of 64-bit numbers fit in 128 bits"
)]

use std::collections::BTreeMap;

use super::credit::add_to_sum;
use super::grant::{Grant, GrantTotals, Phase};
use super::pages::Pages;
use crate::account::types::scope::Scope;
use crate::time::{NEVER, UnixSeconds};

#[derive(Clone, Default)]
pub struct ConsumptionOrder {
    time: UnixSeconds,
    /// A lower bound on the next start, renewal or expiry of an active grant.
    pub next_change: UnixSeconds,
    pub totals: GrantTotals,
    /// An upper bound on the number of grants with a pending transfer as of the last write.
    pub pending_transfer_count: i64,
    pub general_credit: i128,
    /// Only scopes with credit.
    pub scoped_credit: BTreeMap<Scope, i128>,
    credit: RankedList,
    soft: RankedList,
    /// The live grants with debt, sorted by serial.
    overdrawn: Vec<u32>,
    /// The active grants that are not in `credit`, or that renew or were pending at the last
    /// write, sorted by serial.
    others: Vec<u32>,
}

/// Sorted by scope and consumption order, in reverse so that the next grant is cheap to remove.
#[derive(Clone, Default)]
struct RankedList(Vec<RankedSerial>);

/// Packed, because an account may have 10,000 grants.
#[derive(Clone, Copy, PartialEq)]
#[repr(Rust, packed(4))]
pub struct RankedSerial {
    scope: Scope,
    pub rank: u64,
    pub serial: u32,
}

/// One grant's contribution to the order.
#[derive(Default)]
pub struct OrderEntry {
    /// `None` unless the grant is live.
    ranked: Option<RankedSerial>,
    credit: i128,
    is_soft: bool,
    is_other: bool,
    has_pending_transfer: bool,
    totals: GrantTotals,
    next_change: Option<UnixSeconds>,
}

impl ConsumptionOrder {
    /// Creates an empty order for `time`.
    pub fn new(time: UnixSeconds) -> Self {
        Self {
            time,
            next_change: NEVER,
            ..Self::default()
        }
    }

    /// Iterates over the grants of exactly `scope` that have credit, in consumption order.
    #[inline]
    pub fn iter_credit(&self, scope: Scope) -> impl Iterator<Item = RankedSerial> {
        let all = &self.credit.0;
        let end = if scope.is_general() {
            all.len()
        } else {
            all.partition_point(|ranked| { ranked.scope } >= scope)
        };
        let ranked = all.get(..end).unwrap_or_default().iter().rev().copied();
        ranked.take_while(move |ranked| { ranked.scope } == scope)
    }

    /// Iterates over the live `SOFT` grants, in reverse consumption order.
    pub fn iter_soft(&self) -> impl Iterator<Item = RankedSerial> {
        self.soft.0.iter().copied()
    }

    pub fn overdrawn(&self) -> &[u32] {
        &self.overdrawn
    }

    /// Returns a superset of the grants that renew, or that were pending at the last write.
    pub fn others(&self) -> &[u32] {
        &self.others
    }

    /// Iterates over the active grants, some of them twice.
    pub fn iter_active(&self) -> impl Iterator<Item = u32> {
        let with_credit = self.credit.0.iter().rev().map(|ranked| ranked.serial);
        with_credit.chain(self.others.iter().copied())
    }

    /// Rebuilds the order if it is not valid at `time`. No later call may pass a time before
    /// `written`.
    #[inline]
    pub fn move_to(&mut self, time: UnixSeconds, written: UnixSeconds, grants: &Pages) {
        if !(self.time..self.next_change).contains(&time) {
            self.rebuild(time, written, grants);
        }
    }

    /// Records a write, so that the grants that it adds are evaluated at `written`.
    pub fn tick(&mut self, written: UnixSeconds, grants: &Pages) {
        self.move_to(written, written, grants);
        self.time = written;
    }

    #[cold]
    pub fn rebuild(&mut self, time: UnixSeconds, written: UnixSeconds, grants: &Pages) {
        let old = std::mem::replace(self, Self::new(time));
        let with_credit = old.credit.0.iter().map(|ranked| ranked.serial);
        let credit_only = with_credit.filter(|serial| old.others.binary_search(serial).is_err());
        let (mut credit, mut soft) = (Vec::new(), Vec::new());
        for grant in credit_only
            .chain(old.others.iter().copied())
            .filter_map(|serial| grants.get(serial))
        {
            let entry = self.order_entry(grant, written);
            self.add_to_totals(1, &entry);
            credit.extend(entry.ranked_credit().map(|ranked| (ranked, grant)));
            soft.extend(entry.ranked_soft().map(|ranked| (ranked, grant)));
            self.overdrawn
                .extend(entry.is_overdrawn().then_some(grant.serial));
            self.others.extend(entry.is_other.then_some(grant.serial));
        }
        self.credit = RankedList::new(credit);
        self.soft = RankedList::new(soft);
        self.overdrawn.sort();
        self.others.sort();
    }

    #[inline]
    pub fn order_entry(&self, grant: &Grant, written: UnixSeconds) -> OrderEntry {
        let state = grant.state(self.time);
        let credit = grant.credit(&state);
        let is_active = grant.is_active(&state);
        // A read may move the order past a boundary, and a later write may precede that boundary.
        let was_active = || grant.is_active(&grant.state(written));
        let is_other =
            (credit == 0 || grant.renews() || written < grant.from) && (is_active || was_active());
        OrderEntry {
            ranked: (state.phase == Phase::Live).then(|| RankedSerial {
                scope: grant.scope_id(),
                rank: grant.rank(&state),
                serial: grant.serial,
            }),
            credit,
            is_soft: grant.is_soft,
            is_other,
            has_pending_transfer: grant.has_pending_transfer(written),
            totals: grant.totals(&state),
            next_change: is_active.then(|| grant.next_change(&state)),
        }
    }

    /// Replaces the entry `old` of grant `serial` with `new`.
    #[inline]
    pub fn replace(&mut self, serial: u32, old: &OrderEntry, new: &OrderEntry, grants: &Pages) {
        self.add_to_totals(1, new);
        self.add_to_totals(-1, old);
        self.credit
            .replace(old.ranked_credit(), new.ranked_credit(), grants);
        self.soft
            .replace(old.ranked_soft(), new.ranked_soft(), grants);
        set_membership(&mut self.overdrawn, serial, new.is_overdrawn());
        set_membership(&mut self.others, serial, new.is_other);
    }

    #[inline]
    fn add_to_totals(&mut self, sign: i8, entry: &OrderEntry) {
        self.pending_transfer_count += i64::from(sign) * i64::from(entry.has_pending_transfer);
        if sign > 0 {
            self.totals = self.totals + entry.totals;
            self.next_change = self.next_change.min(entry.next_change.unwrap_or(NEVER));
        } else {
            self.totals = self.totals - entry.totals;
        }
        let credit = i128::from(sign) * entry.credit;
        match entry.ranked.map(|ranked| ranked.scope) {
            Some(Scope::GENERAL) | None => self.general_credit += credit,
            Some(scope) => add_to_sum(&mut self.scoped_credit, scope, credit),
        }
    }
}

impl OrderEntry {
    fn ranked_credit(&self) -> Option<RankedSerial> {
        self.ranked.filter(|_| self.credit > 0)
    }

    fn ranked_soft(&self) -> Option<RankedSerial> {
        self.ranked.filter(|_| self.is_soft)
    }

    fn is_overdrawn(&self) -> bool {
        self.ranked.is_some() && self.totals.debt > 0
    }
}

impl RankedSerial {
    fn sort_key(self, grant: Option<&Grant>) -> (Scope, u64, Option<&[u8]>, u32) {
        let name = grant.map(|grant| &*grant.name);
        (self.scope, self.rank, name, self.serial)
    }
}

impl RankedList {
    fn new(mut grants: Vec<(RankedSerial, &Grant)>) -> Self {
        // The input is mostly sorted, which the stable sort exploits.
        grants.sort_by_key(|(ranked, grant)| std::cmp::Reverse(ranked.sort_key(Some(grant))));
        Self(grants.into_iter().map(|(ranked, _)| ranked).collect())
    }

    #[inline]
    fn replace(&mut self, old: Option<RankedSerial>, new: Option<RankedSerial>, grants: &Pages) {
        if old == new {
            return;
        }
        if let Some(Ok(index)) = old.map(|ranked| self.search(ranked, grants)) {
            self.0.remove(index);
        }
        if let Some(ranked) = new {
            let (Ok(index) | Err(index)) = self.search(ranked, grants);
            self.0.insert(index, ranked);
        }
    }

    fn search(&self, ranked: RankedSerial, grants: &Pages) -> Result<usize, usize> {
        let key = |ranked: RankedSerial| ranked.sort_key(grants.get(ranked.serial));
        match self.0.split_last() {
            // Fast paths: a charge exhausts the next grant, and a refund reinserts it.
            Some((next, others)) if *next == ranked => Ok(others.len()),
            Some((next, _)) if key(ranked) < key(*next) => Err(self.0.len()),
            _ => {
                let target = key(ranked);
                self.0.binary_search_by(|other| target.cmp(&key(*other)))
            }
        }
    }
}

#[inline]
fn set_membership(sorted_serials: &mut Vec<u32>, serial: u32, is_member: bool) {
    match sorted_serials.binary_search(&serial) {
        Ok(index) if !is_member => _ = sorted_serials.remove(index),
        Err(index) if is_member => sorted_serials.insert(index, serial),
        _ => {}
    }
}
