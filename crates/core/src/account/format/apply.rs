//! Applies operations to an account. No other code mutates one.

use super::change::Change;
use super::operation::{self, Operation};
use crate::account::state::account::Account;
use crate::account::state::clock::Clock;
use crate::account::state::grant::Grant;
use crate::account::types::hold::Hold;
use crate::codec;
use crate::protocol::Thresholds;
use crate::time::Millis;

/// The number of expired holds freed per write. A write adds at most one, so they cannot
/// accumulate.
const HOLDS_PER_WRITE: usize = 2;
const HOLDS_PER_CLEANUP: usize = 100;

#[derive(Clone, Copy, Debug, Default)]
pub struct Applied {
    /// False if the change only freed expired data, which clients cannot observe.
    pub is_write: bool,
    /// The number of expired holds that were freed.
    pub holds_timed_out: usize,
    /// Whether the balance crossed an alert threshold.
    pub has_alert: bool,
}

impl Change<'_> {
    /// Applies the next account's operations. Pass `Account::default()` for an account to be
    /// created.
    #[inline]
    pub fn apply_next(&mut self, account: &mut Account) -> Applied {
        let mut applied = Applied::default();
        let mut rest = self.operations.get(self.applied..).unwrap_or_default();
        // Testing for `End`, which encodes as 0, before decoding spares moving each operation.
        while rest.first() != Some(&0)
            && let Some(operation) = codec::decode_next::<Operation>(&mut rest)
        {
            applied.is_write |= operation.is_write();
            account.apply(operation, &mut applied);
        }
        rest.split_off_first();
        self.applied = self.operations.len().saturating_sub(rest.len());
        account.holds.take_if(|holds| holds.len() == 0);
        account.journal.take_if(|journal| journal.is_default());
        applied
    }
}

impl Account {
    /// Records that the account leaves `key`, to which its pending entries still belong. It needs no
    /// change, because replicas and the AOF repeat the `RENAME` or `COPY`.
    pub fn leave_key(&mut self, key: &[u8]) {
        if let Some(journal) = &mut self.journal {
            journal.push_former_key(key, usize::MAX);
        }
    }

    #[inline(always)]
    fn apply(&mut self, operation: Operation, applied: &mut Applied) {
        // A refund needs the grant for as long as the idempotency record is retained.
        let id_retention = self.settings.id_retention.get();
        let written = self.clock.written;
        match operation {
            Operation::End | Operation::V2Transfers { .. } => {}
            Operation::Create {
                written,
                regression_ms,
            } => {
                *self = Self {
                    clock: Clock {
                        written,
                        regression_ms,
                    },
                    ..Self::default()
                }
            }
            Operation::Settings(settings) => self.settings = settings.into(),
            Operation::Tick(now) => {
                let previous = self.clock.last_write();
                self.clock.tick(now);
                self.grants.tick(previous, self.clock.last_write());
                self.history.tick(self.clock.monotonic_ms(now));
                self.uses_v1_rules = false;
                self.sweep(now, HOLDS_PER_WRITE, applied);
            }
            Operation::Cleanup { now, grants } => {
                self.sweep(now, HOLDS_PER_CLEANUP, applied);
                let purgeable = self.grants.purgeable(self.clock.calendar_seconds(now));
                let serials = purgeable.take(grants as usize).map(|grant| grant.serial);
                for serial in serials.collect::<Vec<_>>() {
                    self.grants.remove(serial);
                }
            }
            Operation::Grant(grant) => self.put_grant((*grant).into()),
            Operation::ScopedGrant(grant, scope) => {
                let mut grant = Grant::from(*grant);
                grant.store_scope(scope);
                self.put_grant(grant);
            }
            Operation::PurgeGrant(serial) => self.grants.remove(serial),
            Operation::SetUsed { serial, used } => self.grants.edit(serial, |grant| {
                grant.used = used;
                grant.extend_tombstone_ttl(written, id_retention);
            }),
            Operation::Consume { serial, amount } => {
                self.grants.edit(serial, |grant| {
                    grant.used = grant.used.wrapping_add_unsigned(amount);
                    grant.extend_tombstone_ttl(written, id_retention);
                });
                self.history.add_usage(serial, amount);
            }
            Operation::Period {
                serial,
                start,
                end,
                carried,
            } => self.grants.edit(serial, |grant| {
                grant.store_period(operation::period(grant, start, end), carried);
            }),
            Operation::V2Hold(hold) => self.put_hold(&(*hold).into()),
            Operation::Hold(hold) => self.put_hold(&hold),
            Operation::Release(id) => self.holds.iter_mut().for_each(|holds| holds.remove(id)),
            Operation::StoreId(record) => self.ids.push(record),
            Operation::Block(records) => self.ids.push_block(records),
            Operation::Entry(record) => self.journal.get_or_insert_default().push(record),
            Operation::Acknowledge(count) => {
                self.journal.get_or_insert_default().drop_oldest(count)
            }
            Operation::Incarnation {
                incarnation,
                fencing_token,
            } => {
                let journal = self.journal.get_or_insert_default();
                journal.incarnation = incarnation;
                journal.set_fencing_token(fencing_token);
            }
            Operation::Clear { written } => {
                *self = Self {
                    clock: Clock {
                        written,
                        regression_ms: 0,
                    },
                    settings: self.settings,
                    journal: self.journal.take(),
                    ..Self::default()
                };
                if let Some(journal) = &mut self.journal {
                    journal.is_closed = false;
                    journal.edit_extras(|extras| extras.alerts = Thresholds::default());
                }
            }
            Operation::Closed {
                is_closed,
                entry_count,
            } => {
                let journal = self.journal.get_or_insert_default();
                journal.is_closed = is_closed;
                journal.closed_entry_count =
                    entry_count.min(journal.len().try_into().unwrap_or(u32::MAX));
            }
            Operation::Alerts(values) => {
                let alerts = Thresholds::new(values.into_owned()).unwrap_or_default();
                (self.journal.get_or_insert_default()).edit_extras(|extras| extras.alerts = alerts);
            }
            Operation::SettingsChanged(time) => (self.journal.get_or_insert_default())
                .edit_extras(|extras| extras.settings_changed_ms = time),
            Operation::FormerKey { key, entry_count } => {
                (self.journal.get_or_insert_default()).push_former_key(key, entry_count)
            }
            Operation::NotifyAlert => applied.has_alert = true,
            Operation::UsesV1Rules => self.uses_v1_rules = true,
            Operation::BeginInterval { number, start } => {
                self.history.begin_interval(number, start)
            }
            Operation::AddUsage { serial, amount } => {
                self.history.add_usage(serial, amount.cast_unsigned());
            }
            Operation::AddScopedUsage { scope, amount } => {
                self.history.add_scoped_usage(scope, amount.cast_unsigned());
            }
            Operation::Segment(record) => self.history.put_segment(record),
            Operation::DropSegments { before } => self.history.drop_segments_before(before),
            Operation::RaiseFloor(floor) => self.history.raise_floor(floor),
        }
    }

    fn put_grant(&mut self, grant: Grant) {
        self.grants.put(grant, self.clock.last_write());
        self.history.invalidate_cache();
    }

    #[inline]
    fn put_hold(&mut self, hold: &Hold) {
        for allocation in &*hold.retained {
            self.grants
                .edit(allocation.serial, |grant| grant.retain_until(hold.deadline));
        }
        self.holds.get_or_insert_default().put(hold);
    }

    #[inline]
    fn sweep(&mut self, now: Millis, max_holds: usize, applied: &mut Applied) {
        let time = self.clock.monotonic_ms(now);
        self.ids.sweep(time);
        if let Some(holds) = &mut self.holds {
            let freed = holds.sweep(time, max_holds);
            applied.holds_timed_out = applied.holds_timed_out.saturating_add(freed);
        }
    }
}
