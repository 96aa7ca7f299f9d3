//! The indexes of an account with many grants.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::credit::{Credit, add_to_sum};
use super::grant::Grant;
use super::order::{ConsumptionOrder, OrderEntry};
use super::pages::{Pages, SortedSerials};
use crate::account::types::scope::Scope;
use crate::time::{NEVER, UnixSeconds};

#[derive(Clone)]
pub struct IndexedGrants {
    all: Pages,
    by_name: SortedSerials,
    /// Grants that can carry debt, in consumption order: by priority, then name.
    debt_carriers: SortedSerials,
    /// Grants that expire, sorted by `until`.
    expiring: SortedSerials,
    /// The number of grants with each scope.
    scope_counts: BTreeMap<Scope, i128>,
    /// The time of the account's last write.
    written: UnixSeconds,
    /// A lower bound on the first boundary after `written`.
    next_boundary: UnixSeconds,
    order: RefCell<ConsumptionOrder>,
}

impl IndexedGrants {
    pub fn new(written: UnixSeconds) -> Self {
        Self {
            all: Pages::default(),
            by_name: SortedSerials::default(),
            debt_carriers: SortedSerials::default(),
            expiring: SortedSerials::default(),
            scope_counts: BTreeMap::new(),
            written,
            next_boundary: NEVER,
            order: RefCell::new(ConsumptionOrder::new(written)),
        }
    }

    #[inline]
    pub fn get(&self, serial: u32) -> Option<&Grant> {
        self.all.get(serial)
    }

    /// Calls `visit` with the consumption order at `time`. Not reentrant.
    #[inline]
    pub fn order<T>(&self, time: UnixSeconds, visit: impl FnOnce(&ConsumptionOrder) -> T) -> T {
        let mut order = self.order.borrow_mut();
        order.move_to(time, self.written, &self.all);
        visit(&order)
    }

    pub fn by_name(&self) -> impl Iterator<Item = &Grant> {
        self.grants_of(&self.by_name)
    }

    pub fn pages(&self) -> &[Box<[Grant]>] {
        self.all.pages()
    }

    pub fn with_name(&self, name: &[u8]) -> Option<&Grant> {
        let is_before = |serial| self.get(serial).is_some_and(|grant| *grant.name < *name);
        self.get(self.by_name.iter_from(is_before).next()?)
            .filter(|grant| *grant.name == *name)
    }

    pub fn has_scope(&self, scope: Scope) -> bool {
        self.scope_counts.contains_key(&scope)
    }

    /// Iterates over the grants that can carry debt, in consumption order.
    pub fn iter_debt_carriers(&self) -> impl DoubleEndedIterator<Item = &Grant> {
        self.grants_of(&self.debt_carriers)
    }

    /// Iterates by `until` over the grants that expire after `time`.
    pub fn iter_expiring_after(&self, time: UnixSeconds) -> impl Iterator<Item = &Grant> {
        let is_before = move |serial| self.get(serial).is_some_and(|grant| grant.until <= time);
        let serials = self.expiring.iter_from(is_before);
        serials.filter_map(|serial| self.get(serial))
    }

    pub fn have_pending_transfer(&self) -> bool {
        let order = self.order.try_borrow();
        order.is_ok_and(|order| order.pending_transfer_count > 0)
    }

    /// Returns a lower bound on the first boundary after `time`.
    pub fn find_next_boundary(&self, time: UnixSeconds) -> UnixSeconds {
        if (self.written..self.next_boundary).contains(&time) {
            return self.next_boundary;
        }
        let expiring = self.iter_expiring_after(time).next();
        self.order(time, |order| order.next_change)
            .min(expiring.map_or(NEVER, |grant| grant.until))
    }

    /// Returns the credit at `time`. It includes only the scope `only`, if that is given.
    #[inline]
    pub fn get_credit(&self, time: UnixSeconds, only: Option<Scope>) -> Credit {
        self.order(time, |order| {
            let mut credit = Credit {
                general: order.general_credit,
                has_soft_grant: order.iter_soft().next().is_some(),
                ..Credit::default()
            };
            let scoped = match only {
                Some(scope) => order.scoped_credit.range(scope..=scope),
                None => order.scoped_credit.range(..),
            };
            credit
                .scoped
                .extend(scoped.map(|(scope, sum)| (*scope, *sum)));
            for grant in order
                .overdrawn()
                .iter()
                .filter_map(|serial| self.get(*serial))
            {
                credit.add_grant(grant, &grant.state(time));
            }
            credit
        })
    }

    /// Records a write at `written`. After a clock regression, raises each grant's `seen` to
    /// `previous`.
    #[inline]
    pub fn tick(&mut self, previous: UnixSeconds, written: UnixSeconds) {
        if written < previous {
            self.all
                .iter_mut()
                .for_each(|grant| grant.observe(previous));
            self.order.get_mut().rebuild(written, written, &self.all);
        }
        self.order.get_mut().tick(written, &self.all);
        self.next_boundary = self.find_next_boundary(written);
        self.written = written;
    }

    pub fn remove(&mut self, serial: u32) {
        self.remove_from_indexes(serial);
        self.all.remove(serial);
    }

    fn grants_of(&self, serials: &SortedSerials) -> impl DoubleEndedIterator<Item = &Grant> {
        serials.iter().filter_map(|serial| self.all.get(serial))
    }

    pub fn put(&mut self, grant: Grant) {
        let serial = grant.serial;
        self.remove_from_indexes(serial);
        let next_change = grant.next_change(&grant.state(self.written));
        self.next_boundary = self.next_boundary.min(next_change);
        match self.all.get_mut(serial) {
            Some(old) => *old = grant,
            None => self.all.insert(grant),
        }
        self.update_indexes(serial, |list, is_before| list.insert(serial, is_before));
        self.count_scope(serial, 1);
        let order_entry = self.order_entry(serial);
        self.order
            .get_mut()
            .replace(serial, &OrderEntry::default(), &order_entry, &self.all);
    }

    fn remove_from_indexes(&mut self, serial: u32) {
        self.update_indexes(serial, |list, is_before| list.remove(serial, is_before));
        self.count_scope(serial, -1);
        let order_entry = self.order_entry(serial);
        self.order
            .get_mut()
            .replace(serial, &order_entry, &OrderEntry::default(), &self.all);
    }

    fn count_scope(&mut self, serial: u32, count: i128) {
        if let Some(scope) = self.get(serial).map(Grant::scope_id)
            && !scope.is_general()
        {
            add_to_sum(&mut self.scope_counts, scope, count);
        }
    }

    pub fn edit(&mut self, serial: u32, edit: impl FnOnce(&mut Grant)) {
        let Some(grant) = self.all.get_mut(serial) else {
            return;
        };
        let order = self.order.get_mut();
        let old = order.order_entry(grant, self.written);
        edit(grant);
        let new = order.order_entry(grant, self.written);
        order.replace(serial, &old, &new, &self.all);
    }

    fn order_entry(&mut self, serial: u32) -> OrderEntry {
        let order_entry = |grant| self.order.get_mut().order_entry(grant, self.written);
        self.all.get(serial).map(order_entry).unwrap_or_default()
    }

    /// Calls `change` with each index that covers grant `serial`, and a predicate for the serials
    /// that sort before it.
    fn update_indexes(
        &mut self,
        serial: u32,
        change: impl Fn(&mut SortedSerials, &dyn Fn(u32) -> bool),
    ) {
        let Some(grant) = self.all.get(serial) else {
            return;
        };
        let sort = |list: &mut SortedSerials, rank: fn(&Grant) -> i64| {
            let target = (rank(grant), &*grant.name, serial);
            let is_before = |other: &Grant| (rank(other), &*other.name, other.serial) < target;
            change(list, &|other| self.all.get(other).is_some_and(is_before));
        };
        sort(&mut self.by_name, |_| 0);
        if grant.can_carry_debt() {
            sort(&mut self.debt_carriers, |grant| grant.priority.into());
        }
        if grant.until != NEVER {
            sort(&mut self.expiring, |grant| grant.until);
        }
    }
}
