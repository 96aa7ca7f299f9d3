//! Turns the changes of a ledger into journal entries and operations.

use std::io::Write as _;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::ledger::Ledger;
use super::timeline::Timeline;
use super::working_set::GrantRef;
use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::types::RequestContext;
use crate::account::types::entry::{Cursor, Entry, EntryDetail, EntryPart, EntryParts};
use crate::protocol::EntryKind;
use crate::time::{Millis, UnixSeconds};
use crate::{Error, Result};

const INCONSISTENT_HISTORY: Error = Error::Corrupt("account");

/// The fields of an entry other than its parts.
pub struct EntryHeader<'a> {
    pub kind: EntryKind,
    /// `None` generates an ID.
    pub id: Option<&'a [u8]>,
    pub amount: i64,
    pub detail: Option<EntryDetail<'a>>,
}

/// Appends entries and operations to a change.
pub struct ChangeWriter<'a> {
    pub(super) builder: &'a mut ChangeBuilder,
    account: &'a Account,
    context: RequestContext,
    entry_count: u64,
    is_caused_by_time: bool,
}

impl<'a> EntryHeader<'a> {
    /// Returns the header of an entry that belongs to no request ID.
    pub fn generated(kind: EntryKind, detail: Option<EntryDetail<'a>>) -> Self {
        Self {
            kind,
            id: None,
            amount: 0,
            detail,
        }
    }
}

impl<'a> ChangeWriter<'a> {
    #[inline(always)]
    pub fn new(
        account: &'a Account,
        context: RequestContext,
        builder: &'a mut ChangeBuilder,
    ) -> Self {
        Self {
            builder,
            account,
            context,
            entry_count: 0,
            is_caused_by_time: false,
        }
    }

    /// Journals the units that have moved between grants as a settlement of 0.
    #[inline(never)]
    pub fn journal_transfers(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.journal_usage(ledger, EntryHeader::generated(EntryKind::Settle, None))
    }

    /// Like `journal_transfers`, with an ID that is the same on any primary that repeats them.
    #[inline(never)]
    pub fn journal_elapsed_time(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.is_caused_by_time = true;
        let result = self.journal_transfers(ledger);
        self.is_caused_by_time = false;
        result
    }

    pub fn journal_close(&mut self) {
        if self.account.has_journal() {
            self.push_entry(
                EntryHeader::generated(EntryKind::Close, None),
                [].into_iter(),
            );
        }
    }

    /// Requests the keyspace event, and journals the alert. One that time caused at `instant` has
    /// that time, and an ID that is the same on any primary that repeats it.
    #[cold]
    pub fn journal_alert(&mut self, threshold: i64, balance: i64, instant: Option<UnixSeconds>) {
        self.builder.push(&Operation::NotifyAlert);
        if self.account.has_journal() {
            let id = instant.map(|instant| format!("{instant}:{threshold}"));
            let detail = EntryDetail::Alert { threshold, balance };
            let header = EntryHeader {
                id: id.as_ref().map(String::as_bytes),
                ..EntryHeader::generated(EntryKind::Alert, Some(detail))
            };
            let now = self.context.now;
            self.context.now = instant.map_or(now, |instant| instant.saturating_mul(1000));
            self.push_entry(header, [].into_iter());
            self.context.now = now;
        }
    }

    /// Journals each change of `used` since the last entry, if there is any. Fails unless the
    /// changes add up to the header's amount.
    #[inline]
    pub fn journal_usage(&mut self, ledger: &mut Ledger, header: EntryHeader) -> Result<()> {
        ledger.assign_debt();
        let mut changes = take_past_changes(ledger);
        for (working, index) in ledger.grants.as_mut_slice().iter_mut().zip(0..) {
            let used = working.state_with_debt().used;
            if used != working.journaled {
                let amount = i128::from(used) - i128::from(working.journaled);
                changes.push((index, working.state.period.start, amount));
                working.journaled = used;
                working.is_changed = true;
            }
        }
        let is_too_large = |(.., amount): &(_, _, i128)| i64::try_from(*amount).is_err();
        if ledger.has_overflowed || changes.iter().any(is_too_large) {
            return Err(Error::Overflow);
        }
        if changes.iter().map(|(.., amount)| amount).sum::<i128>() != header.amount.into() {
            return Err(INCONSISTENT_HISTORY);
        }
        if self.account.has_journal() && !changes.is_empty() {
            let parts = changes.iter().filter_map(|&(index, period, amount)| {
                Some(EntryPart {
                    grant: &ledger.grants.as_slice().get(index)?.grant.name,
                    period,
                    amount: amount as i64,
                })
            });
            if self.is_caused_by_time {
                let id = derive_transfer_id(self.account, ledger, &changes);
                self.push_entry(
                    EntryHeader {
                        id: Some(id.as_bytes()),
                        ..header
                    },
                    parts,
                );
            } else {
                self.push_entry(header, parts);
            }
        }
        Ok(())
    }

    /// Journals an event that changes no `used`.
    pub fn journal_detail(&mut self, kind: EntryKind, detail: EntryDetail) {
        if self.account.has_journal() {
            self.push_entry(EntryHeader::generated(kind, Some(detail)), [].into_iter());
        }
    }

    /// Appends the operations that store the grants of `ledger`, whose changes are all journaled.
    #[inline]
    pub fn store_grants(&mut self, ledger: &mut Ledger, timeline: &mut Timeline) {
        let time = ledger.grants.time();
        for working in ledger.grants.as_mut_slice() {
            let state = working.state_with_debt();
            match &mut working.grant {
                GrantRef::New(grant) => {
                    grant.used = state.used;
                    grant.store_period(state.period, state.carried);
                    let retention = self.account.settings.id_retention.get();
                    let seconds = if working.is_changed { retention } else { 0 };
                    grant.extend_tombstone_ttl(self.context.now, seconds);
                    self.builder.push(&Operation::grant(grant));
                }
                GrantRef::Stored(grant) => {
                    let is_rollover_changed =
                        || grant.extension.is_some() && state.carried != grant.state(time).carried;
                    if !working.is_changed && !is_rollover_changed() {
                        continue;
                    }
                    let (serial, stored) = (grant.serial, grant.stored_state());
                    if stored.period != state.period || stored.carried != state.carried {
                        self.builder.push(&Operation::Period {
                            serial,
                            start: state.period.start,
                            end: Some(state.period.end),
                            carried: state.carried,
                        });
                    }
                    let used = state.used;
                    let amount = used.wrapping_sub(stored.used).cast_unsigned();
                    if timeline.take_added_usage(serial, amount) {
                        self.builder.push(&Operation::Consume { serial, amount });
                    } else {
                        self.builder.push(&Operation::SetUsed { serial, used });
                    }
                }
            }
        }
    }

    pub fn now(&self) -> Millis {
        self.context.now
    }

    #[inline]
    pub(super) fn push_entry<'p>(
        &mut self,
        header: EntryHeader,
        parts: impl Iterator<Item = EntryPart<'p>>,
    ) {
        let journal = self.account.journal.as_ref();
        let first_number = journal.map_or(0, |journal| journal.next_number());
        let mut id_buffer = [0; 64];
        let mut entry = Entry {
            cursor: Cursor {
                number: first_number.wrapping_add(self.entry_count),
                nonce: self.context.nonce as u64,
            },
            kind: header.kind,
            id: header
                .id
                .unwrap_or_else(|| self.generate_id(&mut id_buffer)),
            amount: header.amount,
            time: self.context.now,
            parts: EntryParts::new(),
            detail: header.detail,
        };
        parts.for_each(|part| entry.parts.push(EntryPart { ..part }));
        debug_assert!(entry.is_valid(), "{entry:?}");
        self.builder.push_entry(&entry);
        self.entry_count += 1;
    }

    /// Returns the request's nonce in hex, with a suffix for each entry after the first.
    fn generate_id<'b>(&self, buffer: &'b mut [u8; 64]) -> &'b [u8] {
        let mut id = std::io::Cursor::new(&mut buffer[..]);
        _ = write!(id, "{:032x}", self.context.nonce);
        if self.entry_count > 0 {
            _ = write!(id, "-{}", self.entry_count);
        }
        let len = id.position() as usize;
        buffer.get(..len).unwrap_or_default()
    }
}

/// Identifies a transfer by its earliest source and destination, each a grant in one period.
#[cold]
fn derive_transfer_id(
    account: &Account,
    ledger: &Ledger,
    changes: &[(usize, UnixSeconds, i128)],
) -> String {
    let first_boundary = account
        .grants
        .find_next_boundary(account.clock.last_write());
    let hash_earliest = |sign: i128| {
        let side = changes
            .iter()
            .filter(|(.., amount)| amount.signum() == sign);
        let side = side.filter_map(|&(index, period, _)| {
            let grant = &ledger.grants.as_slice().get(index)?.grant;
            // Scoped credit can pay new debt at any boundary, and so repeatedly in one period.
            let earliest = grant.scope().map_or(0, |_| first_boundary);
            Some((period.max(grant.from).max(earliest), &*grant.name))
        });
        let (start, name) = side.min().unwrap_or_default();
        xxh3_64(&[&start.to_le_bytes(), name].concat())
    };
    format!("{:016x}{:016x}", hash_earliest(1), hash_earliest(-1))
}

/// Returns `(index, period start, amount)` for each earlier period whose usage has changed. What a
/// replay has recorded for a current period is merged into that grant's `journaled`.
#[inline]
fn take_past_changes(ledger: &mut Ledger) -> SmallVec<(usize, UnixSeconds, i128), 3> {
    let mut changes = SmallVec::new();
    if ledger.past_usage.is_empty() {
        return changes;
    }
    let mut past = std::mem::take(&mut ledger.past_usage);
    past.sort_unstable_by_key(|(serial, period, _)| (*period, *serial));
    for group in past.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
        let amount: i128 = group.iter().map(|(.., amount)| amount).sum();
        if let Some(&(serial, period, _)) = group.first()
            && let Some(index) = ledger.grants.load(serial)
            && let Some(working) = ledger.grants.as_mut_slice().get_mut(index)
        {
            if period == working.state.period.start {
                let journaled = i64::try_from(i128::from(working.journaled) - amount);
                ledger.has_overflowed |= journaled.is_err();
                working.journaled = journaled.unwrap_or(0);
            } else if amount != 0 {
                working.is_changed = true;
                changes.push((index, period, amount));
            }
        }
    }
    changes
}
