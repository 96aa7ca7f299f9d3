//! Decides whether a journal entry is a request that SQL has already billed.
//!
//! Redis rejects most retries itself. These rules cover those that it cannot: after it has lost the
//! first attempt, after `REMEMBER`, and when an entry is read twice.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RequestKind {
    #[default]
    Charge,
    /// A settlement without a live hold, as from a queue.
    Settlement,
    HeldSettlement,
    Refund,
}

/// One entry under an idempotency key.
#[derive(Clone, Copy, Debug)]
pub struct RequestEvent {
    pub kind: RequestKind,
    /// Negative for a refund.
    pub amount: i64,
    pub time_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Classification {
    /// Bill this amount. It differs from the entry's only for a refund that exceeds its charge.
    New(i64),
    /// SQL has this very entry.
    Stored,
    /// Redis has applied the request a second time.
    Reapplied,
}

impl RequestEvent {
    /// `billed` has the events that SQL has billed under the same account and id.
    pub fn classify(self, billed: &[Self], remember_ms: i64) -> Classification {
        let same_side = || {
            billed
                .iter()
                .filter(|other| other.is_refund() == self.is_refund())
        };
        if same_side().any(|other| other.time_ms == self.time_ms) {
            return Classification::Stored;
        }
        if self.is_refund() {
            let charge = find_charge(billed, self.time_ms);
            let charge_time =
                |refund: &Self| find_charge(billed, refund.time_ms).map(|charge| charge.time_ms);
            if same_side().any(|other| charge_time(other) == charge_time(&self)) {
                return Classification::Reapplied;
            }
            // The refund may be that of a retry with a higher amount.
            return Classification::New(
                charge.map_or(self.amount, |charge| self.amount.max(-charge.amount)),
            );
        }
        // A refund extends the retention of its id.
        let is_retained =
            |other: &Self| other.time_ms.abs_diff(self.time_ms) < remember_ms.unsigned_abs();
        let is_redelivery = self.kind == RequestKind::Settlement
            && same_side().any(|other| other.amount == self.amount);
        if is_redelivery || billed.iter().any(is_retained) {
            Classification::Reapplied
        } else {
            Classification::New(self.amount)
        }
    }

    fn is_refund(self) -> bool {
        self.kind == RequestKind::Refund
    }
}

/// Returns the latest charge or settlement by `time_ms`, or else the earliest.
fn find_charge(billed: &[RequestEvent], time_ms: i64) -> Option<&RequestEvent> {
    let charges = billed.iter().filter(|event| !event.is_refund());
    charges.min_by_key(|charge| (charge.time_ms > time_ms, charge.time_ms.abs_diff(time_ms)))
}
