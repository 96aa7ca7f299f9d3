//! The state that results from applying a sequence of events.

use std::rc::Rc;

use crate::grant::{DEBT_GRANT, Grant};
use crate::{Part, Terms};

/// The effect of a `GRANT` that changes more than a version.
#[derive(Clone)]
pub enum Upsert {
    Insert(Grant),
    /// The new terms, in the period that they select at the time of the `GRANT`.
    Update(Grant),
}

/// The amount that a request added to one grant and period, or to the debt.
#[derive(Clone)]
pub enum Allocation {
    Usage(Part),
    Debt(i128),
}

#[derive(Clone, Default)]
pub struct Balances {
    /// The second of the last boundary.
    pub time: i64,
    /// Sorted by scope, with general grants first, and then in consumption order.
    pub grants: Vec<Grant>,
    pub debt: i128,
    /// The usage of past periods and of purged grants.
    pub past_usage: Vec<Part>,
    /// The maximum that the debt, or the `used` of a `SOFT` grant, has reached.
    pub peak_usage: i128,
}

impl Balances {
    pub fn find_grant(&self, name: &str) -> Option<&Grant> {
        self.grants.iter().find(|grant| *grant.name == *name)
    }

    /// Returns the indexes of the live grants that `scope` may use, in consumption order.
    fn list_usable_grants(&self, scope: Option<&str>) -> Vec<usize> {
        let mut indexes = Vec::from_iter((0..self.grants.len()).filter(|index| {
            let grant = &self.grants[*index];
            grant.is_live(self.time) && [None, scope].contains(&grant.terms.scope)
        }));
        indexes.sort_by_key(|index| self.grants[*index].terms.scope.is_none());
        indexes
    }

    pub fn get_balance(&self, scope: Option<&str>) -> i128 {
        let indexes = self.list_usable_grants(scope).into_iter();
        let credits = indexes.map(|index| self.grants[index].get_credit(self.time));
        credits.sum::<i128>() - self.debt
    }

    pub fn get_next_boundary(&self) -> Option<i64> {
        let grants = self.grants.iter();
        grants
            .filter_map(|grant| grant.get_next_boundary(self.time))
            .min()
    }

    /// Consumes credit, overruns the last `SOFT` grant, or else adds debt. Calls `on_allocation`
    /// with each grant and amount, or with `None` for debt.
    pub fn apply_usage(
        &mut self,
        scope: Option<&str>,
        mut amount: i128,
        mut on_allocation: impl FnMut(Option<&Grant>, i128),
    ) {
        let indexes = self.list_usable_grants(scope);
        for &index in &indexes {
            let grant = &mut self.grants[index];
            let covered = amount.min(grant.get_credit(self.time));
            grant.used += covered;
            amount -= covered;
            on_allocation(Some(grant), covered);
        }
        let is_soft = |index: &usize| self.grants[*index].terms.is_soft;
        if let Some(index) = indexes.into_iter().rfind(is_soft) {
            self.grants[index].used += amount;
            self.peak_usage = self.peak_usage.max(self.grants[index].used);
            on_allocation(Some(&self.grants[index]), amount);
        } else {
            self.debt += amount;
            self.peak_usage = self.peak_usage.max(self.debt);
            on_allocation(None, amount);
        }
    }

    /// Applies the boundary at `time`, and returns the names of the grants that it overdraws.
    pub fn apply_boundary(&mut self, time: i64, upsert: Option<&Upsert>) -> Vec<Rc<str>> {
        self.time = time;
        for grant in &mut self.grants {
            if grant.get_renewal_time() == Some(time) {
                let usage = grant.renew(time, grant.get_remaining());
                self.past_usage.extend((usage.amount != 0).then_some(usage));
            }
        }
        if let Some(upsert) = upsert {
            self.apply_upsert(upsert);
        }
        self.rebalance_grants()
    }

    pub fn apply_upsert(&mut self, upsert: &Upsert) {
        let (Upsert::Insert(new) | Upsert::Update(new)) = upsert;
        let old = self.grants.iter_mut().find(|grant| grant.name == new.name);
        match (upsert, old) {
            (_, None) => self.grants.push(new.clone()),
            (Upsert::Insert(_), Some(purged)) => {
                self.past_usage.push(purged.to_part(purged.used));
                *purged = new.clone();
            }
            (Upsert::Update(_), Some(grant)) => {
                let unused = if grant.is_cancelled() {
                    0
                } else {
                    grant.get_remaining()
                };
                grant.terms = new.terms.clone();
                if new.period > grant.period {
                    self.past_usage.push(grant.renew(new.period, unused));
                }
            }
        }
    }

    /// Converts overdrafts to debt, pays debt and transfers overage. Returns the names of the
    /// overdrawn grants.
    pub fn rebalance_grants(&mut self) -> Vec<Rc<str>> {
        let now = self.time;
        let get_rank = |grant: &Grant| {
            let boundary = grant.get_next_boundary(now).unwrap_or(i64::MAX);
            (grant.terms.scope, grant.terms.priority, boundary)
        };
        self.grants
            .sort_by(|a, b| (get_rank(a), &a.name).cmp(&(get_rank(b), &b.name)));
        let mut overdrawn = Vec::new();
        for grant in &mut self.grants {
            let remaining = grant.get_remaining();
            if remaining < 0 && grant.is_live(now) && !grant.is_renewing() {
                grant.used += remaining;
                self.debt -= remaining;
                overdrawn.push(grant.name.clone());
            }
        }
        for grant in &mut self.grants {
            let payment = self.debt.min(grant.get_credit(now));
            grant.used += payment;
            self.debt -= payment;
        }
        self.peak_usage = self.peak_usage.max(self.debt);
        self.transfer_overage();
        overdrawn
    }

    fn transfer_overage(&mut self) {
        let now = self.time;
        let is_renewing = |grant: &&mut Grant| grant.is_renewing() && grant.is_live(now);
        let mut renewing = Vec::from_iter(self.grants.iter_mut().filter(is_renewing));
        let mut rest = &mut renewing[..];
        while let Some((target, later)) = rest.split_first_mut() {
            for source in later.iter_mut().rev() {
                if source.terms.scope == target.terms.scope && source.period >= target.period {
                    let amount = source.used.clamp(0, target.get_credit(now));
                    source.used -= amount;
                    target.used += amount;
                }
            }
            rest = later;
        }
    }

    /// Refunds `part`, whose usage is outside the history.
    pub fn refund_part(&mut self, part: &Part) {
        let is_origin = |grant: &Grant| *grant.name == part.grant && grant.period == part.period;
        let Some(index) = self.grants.iter().position(is_origin) else {
            let amount = -part.amount;
            return self.past_usage.push(Part {
                amount,
                ..part.clone()
            });
        };
        // No transfer has lowered a negative `used`, so it is no limit.
        let used = self.grants[index].used;
        let refunded = if used < 0 {
            part.amount
        } else {
            used.min(part.amount)
        };
        self.grants[index].used -= refunded;
        let remainder = self.cancel_usage(part.amount - refunded);
        self.grants[index].used -= remainder;
    }

    /// Cancels up to `amount` of debt, and then of usage in reverse consumption order. Returns the
    /// remainder.
    pub fn cancel_usage(&mut self, mut amount: i128) -> i128 {
        let mut grants = Vec::from_iter(&mut self.grants);
        grants.sort_by_cached_key(|grant| {
            let Terms {
                scope, priority, ..
            } = grant.terms;
            let boundary = grant.get_next_boundary(self.time).unwrap_or(i64::MAX);
            (
                grant.is_live(self.time),
                scope.is_none(),
                priority,
                boundary,
                grant.name.clone(),
            )
        });
        let usage = grants.into_iter().map(|grant| &mut grant.used);
        for used in usage.chain([&mut self.debt]).rev() {
            let canceled = (*used).clamp(0, amount);
            *used -= canceled;
            amount -= canceled;
        }
        amount
    }

    /// Returns the last grant that can carry the debt, among `preferred` if possible. The last
    /// resort is the grant `debt`, which may not exist yet.
    pub fn select_debt_grant(&self, preferred: &[Rc<str>]) -> Rc<str> {
        let eligible = self.grants.iter().filter(|grant| {
            let terms = &grant.terms;
            let is_permanent = !grant.is_renewing() && terms.until.is_none();
            let fits = i64::try_from(self.debt + i128::from(terms.total)).is_ok();
            grant.is_live(self.time) && is_permanent && terms.scope.is_none() && fits
        });
        let selected = eligible
            .max_by_key(|grant| (preferred.contains(&grant.name), *grant.name != *DEBT_GRANT));
        selected.map_or(DEBT_GRANT.into(), |grant| grant.name.clone())
    }
}
