//! One grant in one period. Times are Unix seconds.

use std::rc::Rc;

use crate::{Part, Terms};

pub const DEBT_GRANT: &str = "debt";

#[derive(Clone)]
pub struct Grant {
    pub name: Rc<str>,
    pub terms: Terms,
    /// The start of the current period, or of the last one if the grant has expired.
    pub period: i64,
    period_end: Option<i64>,
    /// Excludes debt.
    pub used: i128,
    pub carried: i128,
}

impl Grant {
    pub fn new(name: &str, terms: &Terms, now: i64) -> Self {
        let mut grant = Self {
            name: name.into(),
            terms: terms.clone(),
            period: 0,
            period_end: None,
            used: 0,
            carried: 0,
        };
        // No period starts after `until`.
        grant.set_period(terms.until.map_or(now, |until| now.min(until - 1)));
        grant
    }

    /// Selects the period that contains `time`.
    pub fn set_period(&mut self, time: i64) {
        if let Some((every, from)) = self.terms.get_schedule() {
            let (start, end) = every.get_period_bounds(from, time);
            (self.period, self.period_end) = (start, Some(end));
        }
    }

    /// Starts the period that contains `time`, and returns the usage of the previous one.
    pub fn renew(&mut self, time: i64, unused: i128) -> Part {
        let usage = self.to_part(self.used);
        self.carried = unused.clamp(0, self.terms.rollover.into());
        self.used = 0;
        self.set_period(time);
        usage
    }

    pub fn to_part(&self, amount: i128) -> Part {
        Part {
            grant: self.name.to_string(),
            period: self.period,
            amount,
        }
    }

    pub fn is_renewing(&self) -> bool {
        self.period_end.is_some()
    }

    pub fn is_expired(&self, now: i64) -> bool {
        self.terms.until.is_some_and(|until| until <= now)
    }

    pub fn is_live(&self, now: i64) -> bool {
        !self.is_expired(now) && self.terms.from.is_none_or(|from| from.unix <= now)
    }

    /// Returns whether `UNTIL` is not after `FROM`.
    pub fn is_cancelled(&self) -> bool {
        let from = self.terms.from;
        from.is_some_and(|from| self.is_expired(from.unix))
    }

    pub fn get_remaining(&self) -> i128 {
        i128::from(self.terms.total) + self.carried - self.used
    }

    pub fn get_credit(&self, now: i64) -> i128 {
        if self.is_live(now) {
            self.get_remaining().max(0)
        } else {
            0
        }
    }

    pub fn get_renewal_time(&self) -> Option<i64> {
        self.period_end.filter(|end| !self.is_expired(*end))
    }

    /// Returns the first time after `now` at which the grant starts, renews or expires.
    pub fn get_next_boundary(&self, now: i64) -> Option<i64> {
        match self.terms.from {
            _ if self.is_expired(now) || self.is_cancelled() => None,
            Some(from) if now < from.unix => Some(from.unix),
            _ => self.get_renewal_time().or(self.terms.until),
        }
    }
}
