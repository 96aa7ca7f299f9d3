//! Lists an account's idempotency records, for a database that has lost their entries.

use foldhash::HashSet;
use smallvec::SmallVec;

use crate::account::state::account::Account;
use crate::account::types::idempotency::{IdDigest, IdempotencyRecord, RefundState};
use crate::codec;
use crate::protocol::{EntryKind, MAX_IDS_PER_CALL, MAX_REPLY_ITEMS, PartRow};
use crate::time::Millis;

/// A charge, settlement or refund.
pub struct ExportedRequest<'a> {
    pub id: IdDigest,
    /// Derived from its deadline and the current `REMEMBER`.
    pub time: Millis,
    /// Negative for a refund.
    pub amount: i64,
    pub parts: SmallVec<PartRow<'a>, 2>,
}

impl Account {
    /// Returns a page of the retained requests that have no pending entry, and the next page's
    /// cursor. The first cursor is 0. Returns `None` if too many entries are pending.
    pub fn export_requests(
        &self,
        cursor: u64,
        now: Millis,
    ) -> Option<(Vec<ExportedRequest<'_>>, Option<u64>)> {
        if self.entry_count() > MAX_REPLY_ITEMS {
            return None;
        }
        let entries = self.entries();
        let pending = entries.map(|entry| {
            (
                IdDigest::of(entry.id).to_bytes(),
                entry.kind == EntryKind::Refund,
            )
        });
        let pending: HashSet<_> = pending.collect();
        let time = self.clock.monotonic_ms(now);
        let (mut requests, mut visited_count) = (Vec::new(), 0);
        for (number, block) in self.ids.blocks_from(cursor) {
            if visited_count >= MAX_IDS_PER_CALL {
                return Some((requests, Some(number)));
            }
            for record in codec::records(block).filter_map(codec::decode_exact::<IdempotencyRecord>)
            {
                visited_count += 1;
                let is_refund = matches!(record.refund, RefundState::Refunded(_));
                // Recovery replaces the record of a reapplied request with the original, which is older.
                let is_replaced = (self.ids.find(record.header.id, time))
                    .is_some_and(|current| current.header.deadline < record.header.deadline);
                if record.header.deadline > time
                    && !is_replaced
                    && !pending.contains(&(record.header.id.to_bytes(), is_refund))
                {
                    requests.push(self.export_record(&record));
                }
            }
        }
        Some((requests, None))
    }

    fn export_record(&self, record: &IdempotencyRecord) -> ExportedRequest<'_> {
        let allocations = record.get_placement().unwrap_or_default().allocations;
        let parts = allocations.iter().filter_map(|allocation| {
            Some(PartRow {
                grant: &self.grants.with_serial(allocation.serial)?.name,
                period: allocation.period,
                amount: allocation.amount.get(),
            })
        });
        let retention_ms = self.settings.id_retention.after(self.clock.regression_ms);
        ExportedRequest {
            id: record.header.id,
            time: record.header.deadline.saturating_sub(retention_ms),
            amount: match record.refund {
                RefundState::Refunded(refund) => -refund.amount.get(),
                _ => record.charged.amount.get(),
            },
            parts: parts.collect(),
        }
    }
}
