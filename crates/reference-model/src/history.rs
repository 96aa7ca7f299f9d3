//! An account's events in time order, grouped by the boundaries between them.

use std::collections::VecDeque;

use crate::balances::{Allocation, Balances, Upsert};

const MAX_BOUNDARIES: usize = 100;

/// A charge, an increase of a hold, or the part of a settlement in one interval.
#[derive(Clone)]
pub struct Usage {
    /// Identifies the request or the hold. Unlike an ID, it is never reused.
    pub serial: u64,
    pub scope: Option<String>,
    pub amount: i128,
    pub is_hold: bool,
    /// What the usage added when it was recorded.
    pub allocations: Vec<Allocation>,
}

/// A boundary, and the usage between it and the next.
#[derive(Clone)]
pub struct Interval {
    pub start: i64,
    upsert: Option<Upsert>,
    pub usage: Vec<Usage>,
}

#[derive(Clone)]
pub struct History {
    /// The result of all events up to and including the boundary of `intervals[0]`.
    pub base: Balances,
    /// The intervals that can be revised. The last is the current one.
    pub intervals: VecDeque<Interval>,
    /// The usage that `base` includes.
    pub archived_usage: Vec<Usage>,
}

impl History {
    pub fn new(now: i64) -> Self {
        let mut history = Self {
            base: Balances::default(),
            intervals: VecDeque::new(),
            archived_usage: Vec::new(),
        };
        history.base.time = now;
        history.add_boundary(now, None);
        history
    }

    pub fn add_boundary(&mut self, start: i64, upsert: Option<Upsert>) {
        self.intervals.push_back(Interval {
            start,
            upsert,
            usage: Vec::new(),
        });
    }

    pub fn get_current_index(&self) -> usize {
        self.intervals.len() - 1
    }

    /// Returns the state at the end of the interval `last_index`.
    pub fn replay_events(&self, last_index: usize, include_holds: bool) -> Balances {
        let mut balances = self.base.clone();
        for (index, interval) in self.intervals.range(..=last_index).enumerate() {
            if index > 0 {
                balances.apply_boundary(interval.start, interval.upsert.as_ref());
            }
            for usage in &interval.usage {
                if include_holds || !usage.is_hold {
                    balances.apply_usage(usage.scope.as_deref(), usage.amount, |_, _| ());
                }
            }
        }
        balances
    }

    /// Appends `usage` to the interval `index`.
    pub fn add_usage(&mut self, index: usize, mut usage: Usage) {
        if !usage.is_hold {
            let mut balances = self.replay_events(index, false);
            balances.apply_usage(usage.scope.as_deref(), usage.amount, |grant, amount| {
                usage.allocations.extend(match grant {
                    _ if amount == 0 => None,
                    Some(grant) => Some(Allocation::Usage(grant.to_part(amount))),
                    None => Some(Allocation::Debt(amount)),
                });
            });
        }
        self.intervals[index].usage.push(usage);
    }

    /// Removes the increases of the hold `serial`, and returns their sum in each interval.
    pub fn remove_hold(&mut self, serial: u64) -> Vec<i128> {
        let remove_increases = |interval: &mut Interval| {
            let increases = interval
                .usage
                .extract_if(.., |usage| usage.serial == serial);
            increases.map(|usage| usage.amount).sum()
        };
        self.intervals.iter_mut().map(remove_increases).collect()
    }

    /// Archives the intervals that end before `window_start` or exceed `MAX_BOUNDARIES`. Their holds
    /// move to the oldest remaining interval.
    pub fn archive_intervals(&mut self, window_start: i64) {
        while let Some(next) = self.intervals.get(1)
            && (next.start < window_start || self.get_current_index() > MAX_BOUNDARIES)
        {
            self.base = self.replay_events(0, false);
            self.base.apply_boundary(next.start, next.upsert.as_ref());
            for usage in self.intervals.pop_front().unwrap().usage {
                if usage.is_hold {
                    self.intervals[0].usage.push(usage);
                } else {
                    self.archived_usage.push(usage);
                }
            }
        }
    }
}
