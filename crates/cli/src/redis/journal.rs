//! An account and its oldest entries, parsed from the reply to `QUOTA.BOOKS`.

use anyhow::{Result, bail};
use quota_core::protocol::{AccountReply, Decode, DetailRow, EntryKind, EntryReply, PartRow};
use reconcile::{RedisSnapshot, RequestKind};

use super::raw_reply::RawReply;
use crate::names::encode_name;

#[derive(Clone, Default)]
pub struct AccountKey {
    pub key: Vec<u8>,
    /// The key, encoded for SQL and the log.
    pub name: String,
}

impl AccountKey {
    pub fn new(key: Vec<u8>) -> Self {
        let name = encode_name(&key);
        Self { key, name }
    }
}

#[derive(Clone, Default)]
pub struct Journal {
    pub account: AccountKey,
    pub has_journal: bool,
    /// May have only the first page of grants.
    pub snapshot: RedisSnapshot,
    pub grant_count: usize,
    /// The number of pending entries, including unread ones.
    pub pending_count: usize,
    pub corrections: Vec<CorrectionEntry>,
    pub alerts: Vec<AlertEntry>,
    /// The charges, settlements and refunds that were read, oldest first.
    pub entries: Vec<Entry>,
    /// The number of entries of any kind that were read.
    pub read_count: usize,
    pub oldest_ms: Option<i64>,
}

#[derive(Clone)]
pub struct CorrectionEntry {
    pub id: String,
    pub time_ms: i64,
    pub grant: String,
    pub period: i64,
    /// Total and usage, which are `None` if the grant was missing.
    pub before: [Option<i64>; 2],
    pub after: [i64; 2],
}

#[derive(Clone)]
pub struct AlertEntry {
    pub id: String,
    pub time_ms: i64,
    pub threshold: i64,
    pub balance: i64,
}

#[derive(Clone, Default)]
pub struct Entry {
    pub kind: &'static str,
    pub request_kind: RequestKind,
    /// Whether an earlier request had the same id, kind and amount.
    pub is_reused: bool,
    pub id: String,
    pub amount: i64,
    pub time_ms: i64,
    /// Grant, period and amount.
    pub parts: Vec<(String, i64, i64)>,
    pub labels: Option<String>,
}

impl Entry {
    /// Raises the negative `amount` of a refund, by returning less to the last grants.
    pub fn reduce_refund(&mut self, amount: i64) {
        let mut excess = amount - self.amount;
        self.amount = amount;
        for (_, _, part) in self.parts.iter_mut().rev() {
            let reduction = excess.min(part.saturating_neg().max(0));
            *part += reduction;
            excess -= reduction;
        }
    }

    /// The approximate size in SQL, in bytes.
    pub fn estimate_size(&self) -> usize {
        let parts: usize = self.parts.iter().map(|part| part.0.len() + 20).sum();
        self.id.len() + parts + self.labels.as_ref().map_or(0, String::len)
    }
}

impl Journal {
    pub fn parse(account: AccountKey, reply: &RawReply) -> Result<Self> {
        let reply = AccountReply::decode(reply.as_source(), "reply")?;
        let snapshot = RedisSnapshot::from_reply(&account.key, &reply);
        // The snapshot ends at a `close`.
        let entries = &reply.entries[..snapshot.cursor_digests.len()];
        let mut journal = Self {
            snapshot,
            account,
            has_journal: reply.header.has_journal,
            grant_count: reply.header.grant_count,
            pending_count: reply.header.entry_count,
            corrections: Vec::new(),
            alerts: Vec::new(),
            entries: Vec::with_capacity(reply.entries.len()),
            read_count: entries.len(),
            oldest_ms: reply.entries.first().map(|entry| entry.row.time_ms),
        };
        for entry in entries {
            journal.add_entry(entry)?;
        }
        Ok(journal)
    }

    pub fn has_all_entries(&self) -> bool {
        self.read_count == self.pending_count
    }

    pub fn has_all_grants(&self) -> bool {
        self.snapshot.grants.len() == self.grant_count && !self.snapshot.is_closing
    }

    /// Appends the next page of grants, unless the account has changed since the first. Returns
    /// whether any were appended.
    pub fn append_grants(&mut self, page: Self) -> bool {
        let state = |journal: &Self| {
            (
                journal.snapshot.incarnation,
                journal.pending_count,
                journal.grant_count,
            )
        };
        let is_unchanged =
            state(self) == state(&page) && self.snapshot.token == page.snapshot.token;
        let has_more = is_unchanged && !page.snapshot.grants.is_empty();
        if has_more {
            self.snapshot.grants.extend(page.snapshot.grants);
            self.snapshot.is_complete = self.has_all_entries() && self.has_all_grants();
        }
        has_more
    }

    fn add_entry(&mut self, EntryReply { row, detail }: &EntryReply) -> Result<()> {
        let Some(kind) = EntryKind::from_name(row.kind) else {
            bail!("unknown entry kind {:?}. Upgrade this program", row.kind);
        };
        let to_part = |part: &PartRow| (encode_name(part.grant), part.period, part.amount);
        match detail {
            // The snapshot has these.
            Some(DetailRow::Grant(_)) => {}
            Some(DetailRow::Alert(alert)) => self.alerts.push(AlertEntry {
                id: encode_name(row.id),
                time_ms: row.time_ms,
                threshold: alert.threshold,
                balance: alert.balance,
            }),
            Some(DetailRow::Correction(correction)) => self.corrections.push(CorrectionEntry {
                id: encode_name(row.id),
                time_ms: row.time_ms,
                grant: encode_name(correction.grant),
                period: correction.period,
                before: [correction.total_before, correction.used_before],
                after: [correction.total_after, correction.used_after],
            }),
            None => self.entries.push(Entry {
                kind: kind.name(),
                request_kind: match kind {
                    EntryKind::Charge => RequestKind::Charge,
                    EntryKind::SettleHold => RequestKind::HeldSettlement,
                    EntryKind::Refund => RequestKind::Refund,
                    _ => RequestKind::Settlement,
                },
                is_reused: false,
                id: encode_name(row.id),
                amount: row.amount,
                time_ms: row.time_ms,
                parts: row.parts.iter().map(to_part).collect(),
                labels: row
                    .labels
                    .map(str::from_utf8)
                    .transpose()?
                    .map(String::from),
            }),
        }
        Ok(())
    }
}
