//! Charges, holds, settlements and refunds on one account.

use serde_json::Value;

use crate::RequestKind::{Charge, Refund, Release, Reserve, ReserveUpTo, Settle};
use crate::account::{Account, Hold, IdempotencyRecord};
use crate::balances::Allocation;
use crate::history::Usage;
use crate::{CONFLICT, ERR, Entry, Error, Request};

pub struct Rejection {
    pub status: i64,
    pub value: i64,
}

#[derive(Default)]
pub struct ReservedLabels {
    pub scope: Option<String>,
    pub time: Option<i64>,
    /// Also set by the argument `UPTO`.
    pub is_upto: bool,
}

impl ReservedLabels {
    pub fn parse(request: &Request) -> Result<Self, Error> {
        let mut labels = Self {
            is_upto: request.kind == ReserveUpTo,
            ..Self::default()
        };
        let object: Value = request.labels.as_deref().unwrap_or("{}").parse().unwrap();
        for (name, value) in object.as_object().unwrap() {
            match (name.as_str(), value, request.kind) {
                ("$scope", Value::String(scope), Charge | Reserve | Settle)
                    if (1..=128).contains(&scope.len()) =>
                {
                    labels.scope = Some(scope.clone());
                }
                ("$time", Value::Number(time), Settle) => {
                    labels.time = Some(time.as_i64().ok_or(ERR)?);
                }
                ("$time", Value::String(time), Settle) => {
                    let timestamp = time.parse().map(jiff::Timestamp::as_second);
                    labels.time = Some(timestamp.or(time.parse()).or(Err(ERR))?);
                }
                ("$upto", Value::Bool(is_upto), Reserve) => labels.is_upto = *is_upto,
                ("$scope" | "$time" | "$upto", ..) => return Err(ERR),
                _ => {}
            }
        }
        Ok(labels)
    }
}

impl Account {
    /// Returns whether `request` has been applied. Fails if another request used its ID.
    pub fn is_replay(&self, request: &Request, labels: &ReservedLabels) -> Result<bool, Error> {
        let record = self.records.get(&request.id);
        let previous = match (request.kind, self.find_hold(&request.id)) {
            (Charge, Some(_)) => return Err(CONFLICT),
            (Reserve | ReserveUpTo, Some(hold)) if hold.scope != labels.scope => {
                return Err(CONFLICT);
            }
            (Release, _) => None,
            (Refund, _) => record.and_then(|record| record.refund.as_ref()),
            _ => record.map(|record| &record.request),
        };
        match previous {
            Some(previous) if !previous.is_same_as(request) => Err(CONFLICT),
            _ => Ok(previous.is_some()),
        }
    }

    /// Returns whether the `$time` value `time` is not after the start of the history.
    pub fn is_too_old(&self, time: i64) -> bool {
        let start = self.window_start.max(self.history.intervals[0].start);
        time < self.get_second() && time <= start.max(self.created)
    }

    /// Applies this account's leg of `request`, which must not be a replay.
    pub fn apply_request(
        &mut self,
        request: &Request,
        labels: &ReservedLabels,
        amount: i64,
    ) -> Result<(), Rejection> {
        let baseline = self.list_usage();
        let entry = match request.kind {
            Reserve | ReserveUpTo => self.reserve_credit(request, labels, amount).map(|()| None),
            Release => {
                self.remove_hold(&request.id);
                Ok(None)
            }
            Charge => {
                self.check_available(labels, amount)?;
                self.record_usage(request, labels, amount);
                Ok(Some(("charge", amount)))
            }
            Settle => {
                self.record_usage(request, labels, amount);
                Ok(Some(("settle", amount)))
            }
            Refund => self
                .refund_usage(request, amount)
                .map(|()| Some(("refund", -amount))),
        }?;
        self.replay_history();
        if let Some((kind, amount)) = entry.filter(|_| amount != 0) {
            self.append_entry(Entry {
                parts: self.diff_usage(&baseline),
                labels: request.labels.clone(),
                ..Entry::new(kind, &request.id, amount, [])
            });
            self.record_write();
        }
        Ok(())
    }

    fn check_available(&self, labels: &ReservedLabels, amount: i64) -> Result<(), Rejection> {
        let value = self.get_available(labels.scope.as_deref());
        if amount > value.max(0) {
            return Err(Rejection { status: -2, value });
        }
        Ok(())
    }

    fn allocate_serial(&mut self) -> u64 {
        self.next_serial += 1;
        self.next_serial
    }

    fn reserve_credit(
        &mut self,
        request: &Request,
        labels: &ReservedLabels,
        amount: i64,
    ) -> Result<(), Rejection> {
        let held = self.find_hold(&request.id).map_or(0, |hold| hold.amount);
        let available = self.get_available(labels.scope.as_deref()).max(0);
        let mut increase = (amount - held).max(0);
        if labels.is_upto && (held > 0 || available > 0) {
            increase = increase.min(available);
        }
        self.check_available(labels, increase)?;
        if self.find_hold(&request.id).is_none() {
            let serial = self.allocate_serial();
            self.holds.push(Hold {
                id: request.id.clone(),
                serial,
                scope: labels.scope.clone(),
                amount: 0,
                created: self.get_second(),
                deadline_ms: 0,
            });
        }
        let hold = self
            .holds
            .iter_mut()
            .find(|hold| hold.id == request.id)
            .unwrap();
        hold.amount += increase;
        hold.deadline_ms = hold.deadline_ms.max(self.now_ms + request.seconds * 1000);
        let usage = Usage {
            serial: hold.serial,
            scope: hold.scope.clone(),
            amount: increase.into(),
            is_hold: true,
            allocations: Vec::new(),
        };
        self.history
            .add_usage(self.history.get_current_index(), usage);
        Ok(())
    }

    /// Removes the hold `id`, if any, and returns its amount in each interval.
    fn remove_hold(&mut self, id: &str) -> Vec<i128> {
        match self.holds.iter().position(|hold| hold.id == id) {
            Some(index) => self.history.remove_hold(self.holds.remove(index).serial),
            None => vec![0; self.history.intervals.len()],
        }
    }

    /// Replaces the request's hold with `cost`, oldest increase first, and dates the excess.
    fn record_usage(&mut self, request: &Request, labels: &ReservedLabels, cost: i64) {
        let mut amounts = self.remove_hold(&request.id);
        let mut excess = i128::from(cost);
        for amount in &mut amounts {
            *amount = excess.min(*amount);
            excess -= *amount;
        }
        let time = labels.time.filter(|time| !self.is_too_old(*time));
        let mut intervals = self.history.intervals.iter();
        let index = intervals.rposition(|interval| time.is_none_or(|time| interval.start <= time));
        amounts[index.unwrap()] += excess;

        let serial = self.allocate_serial();
        for (index, amount) in amounts
            .into_iter()
            .enumerate()
            .filter(|(_, amount)| *amount > 0)
        {
            let usage = Usage {
                serial,
                scope: labels.scope.clone(),
                amount,
                is_hold: false,
                allocations: Vec::new(),
            };
            self.history.add_usage(index, usage);
        }
        // A debit has no ID.
        if !request.id.is_empty() {
            let record = IdempotencyRecord {
                serial,
                request: request.clone(),
                amount: cost,
                refund: None,
                deadline_ms: self.now_ms + self.id_retention * 1000,
            };
            self.records.insert(request.id.clone(), record);
        }
    }

    /// Lowers the request's usage by `amount`, newest part first.
    fn refund_usage(&mut self, request: &Request, amount: i64) -> Result<(), Rejection> {
        let Some(record) = self.records.get_mut(&request.id) else {
            return Err(Rejection {
                status: -3,
                value: 0,
            });
        };
        if amount > record.amount {
            return Err(Rejection {
                status: -2,
                value: record.amount,
            });
        }
        record.refund = Some(request.clone());
        record.deadline_ms = record
            .deadline_ms
            .max(self.now_ms + self.id_retention * 1000);

        let mut remaining = i128::from(amount);
        let mut take_up_to = |limit: i128| {
            let refunded = remaining.min(limit);
            remaining -= refunded;
            refunded
        };
        let history = &mut self.history;
        let revisable = history
            .intervals
            .iter_mut()
            .flat_map(|interval| &mut interval.usage);
        for usage in revisable
            .rev()
            .filter(|usage| usage.serial == record.serial)
        {
            usage.amount -= take_up_to(usage.amount);
        }
        let archived = history
            .archived_usage
            .iter()
            .filter(|usage| usage.serial == record.serial);
        let allocations = Vec::from_iter(archived.flat_map(|usage| usage.allocations.clone()));
        for allocation in allocations.into_iter().rev() {
            match allocation {
                Allocation::Usage(mut part) => {
                    part.amount = take_up_to(part.amount);
                    self.history.base.refund_part(&part);
                }
                Allocation::Debt(amount) => self.refund_archived_debt(take_up_to(amount)),
            }
        }
        self.history.base.rebalance_grants();
        Ok(())
    }

    /// If past periods have paid the debt, the remainder becomes credit on a permanent grant.
    fn refund_archived_debt(&mut self, amount: i128) {
        let remainder = self.history.base.cancel_usage(amount);
        if remainder > 0 {
            let name = self
                .history
                .base
                .select_debt_grant(self.debt_grant.as_slice());
            self.ensure_debt_grant(&name);
            let mut grants = self.history.base.grants.iter_mut();
            grants.find(|grant| grant.name == name).unwrap().used -= remainder;
        }
    }
}
