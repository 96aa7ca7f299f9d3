//! An account's state in SQL.

use std::collections::BTreeMap;

use crate::grant_comparer::create_grant_from_row;
use crate::snapshot::{Grant, Part, RedisSnapshot, Settings};
use crate::stored_grant::StoredGrant;

#[derive(Clone, Debug, Default)]
pub struct SqlState {
    /// Its row of `quota_accounts`.
    pub record: Option<AccountRecord>,
    pub relation: Relation,
    /// Its rows of `quota_grants`, by name.
    pub grants: BTreeMap<Vec<u8>, StoredGrant>,
    /// Rows of `quota_usage`, by name and period. Includes those of `list_usage_ranges`.
    pub usage: BTreeMap<(Vec<u8>, i64), i64>,
    /// Its rows in the user's tables, by the name of the grant that each holds.
    pub rows: BTreeMap<Vec<u8>, UserRow>,
    /// The parts of the pending entries that Redis has applied a second time, and SQL never bills.
    pub reapplied: Vec<Part>,
}

/// How the incarnation in Redis relates to the account in SQL.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Relation {
    /// SQL has no account under the key, or one that was closed or could have idled out.
    #[default]
    New,
    Current,
    /// Redis lost the account, and the service has opened it again.
    Reopened,
    /// An earlier incarnation of the open account, from an old dump or a stale read.
    Past,
    Closed,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AccountRecord {
    pub incarnation: i64,
    /// The name of the sync that reads the account's Redis.
    pub source: String,
    pub settings: Settings,
    /// The digest of the last stored entry's cursor. An account in Redis that has it neither in its
    /// token nor in its journal lacks something that SQL has. `None` until an entry is stored.
    pub head: Option<u32>,
    /// The epoch of the primary on which it was last seen. `None` if it is not to be recreated.
    pub epoch: Option<i64>,
    /// The times of its last entry and its last billed entry, by the Redis clock.
    pub active_ms: i64,
    pub billed_ms: i64,
    pub is_closed: bool,
    /// When it was last closed, or 0.
    pub closed_ms: i64,
}

/// The total of a grant whose row is unlimited.
pub const UNLIMITED_TOTAL: i64 = 1 << 62;

/// A row of one of the user's tables.
#[derive(Clone, Debug)]
pub enum UserRow {
    Missing,
    /// Contains the reason.
    Unreadable(String),
    /// No row passes the table's `where`, so the account is suspended.
    Excluded,
    /// A row with a balance, for which `unlimited` holds.
    Unlimited,
    /// Not read yet, or its table is temporarily unreadable.
    Unread,
    Total {
        total: i64,
        used: i64,
    },
    Balance(i64),
}

/// The changes to write to SQL for one account.
#[derive(Clone, Debug, Default)]
pub struct SqlUpdate {
    pub key: Vec<u8>,
    /// An incarnation to add to `quota_lives`, unless it is there.
    pub incarnation: Option<i64>,
    pub closure: Option<Closure>,
    /// Whether to delete the account's rows of `quota_grants` first.
    pub deletes_grants: bool,
    pub record: Option<AccountRecord>,
    pub grants: BTreeMap<Vec<u8>, StoredGrant>,
    /// Each grant after each change of its terms, oldest first.
    pub versions: Vec<(Vec<u8>, StoredGrant)>,
    /// Usage that SQL has lost, for `quota_usage` and the user's rows.
    pub usage: Vec<Part>,
}

/// The rows of `quota_lives` to mark as closed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Closure {
    AllIncarnations,
    Incarnation(i64),
}

impl SqlState {
    /// Sets `relation`, once all else is read. `is_closed` is `None` if `quota_lives` lacks the
    /// snapshot's incarnation.
    pub fn set_relation(&mut self, snapshot: &RedisSnapshot, is_closed: Option<bool>) {
        let opened_ms = snapshot
            .entry_times_ms
            .map_or(snapshot.now_ms, |(oldest, _)| oldest);
        // An old dump can have an incarnation that no sync has read.
        let predates_close = snapshot.token.is_empty()
            && !snapshot.is_closing
            && !snapshot.is_renamed()
            && (self.record.as_ref()).is_some_and(|record| {
                opened_ms < record.closed_ms && record.incarnation != snapshot.incarnation
            });
        self.relation = match (self.get_open_record(), is_closed) {
            (_, Some(true)) => Relation::Closed,
            (_, None) if predates_close => Relation::Closed,
            (None, _) => Relation::New,
            (Some(record), _) if record.incarnation == snapshot.sql_incarnation() => {
                Relation::Current
            }
            (Some(_), Some(false)) => Relation::Past,
            (Some(_), None) if self.could_idle_out(opened_ms) => Relation::New,
            (Some(_), None) => Relation::Reopened,
        };
    }

    pub(crate) fn get_open_record(&self) -> Option<&AccountRecord> {
        self.record.as_ref().filter(|record| !record.is_closed)
    }

    /// Whether the account of `snapshot` had everything that SQL has stored.
    pub fn is_included_in(&self, snapshot: &RedisSnapshot) -> bool {
        let has_head = |head| {
            snapshot.get_token_head() == Some(head) || snapshot.cursor_digests.contains(&head)
        };
        match self.relation {
            Relation::New => true,
            Relation::Current => self.record.as_ref().is_none_or(|record| {
                record.head.is_none_or(has_head)
                    && record.settings.changed_ms <= snapshot.settings.changed_ms
            }),
            Relation::Reopened | Relation::Past | Relation::Closed => false,
        }
    }

    /// Whether `IDLE` may have deleted the account by `time_ms`.
    pub fn could_idle_out(&self, time_ms: i64) -> bool {
        let Some(AccountRecord {
            settings,
            active_ms,
            billed_ms,
            ..
        }) = self.record
        else {
            return false;
        };
        let prevents_deletion = |(name, stored): (&Vec<u8>, &StoredGrant)| {
            let has_debt = stored.terms.every.is_none()
                && self.get_latest_grant(name, stored).used > stored.terms.total;
            if settings.is_loaded {
                !stored.may_be_purged(time_ms)
            } else {
                !stored.has_ended(time_ms) && (has_debt || stored.terms.rollover.is_some())
            }
        };
        settings.idle > 0
            && time_ms >= active_ms + settings.idle * 1000
            && time_ms >= billed_ms + settings.remember * 1000
            && !self.grants.iter().any(prevents_deletion)
    }

    /// Returns each grant whose usage a comparison needs, with its first and last period.
    pub fn list_usage_ranges(&self, snapshot: &RedisSnapshot) -> Vec<(Vec<u8>, i64, i64)> {
        let unmapped = snapshot
            .grants
            .iter()
            .filter(|grant| !self.rows.contains_key(&grant.name));
        let present: BTreeMap<_, _> = unmapped.map(|grant| (&grant.name, grant)).collect();
        let mut ranges: Vec<_> = present
            .values()
            .map(|grant| (grant.name.clone(), grant.period, grant.period))
            .collect();
        for (name, stored) in &self.grants {
            let is_present = present
                .get(name)
                .is_some_and(|grant| grant.terms.has_same_schedule(&stored.terms));
            if stored.terms.rollover.is_some() || stored.carried != 0 {
                ranges.push((name.clone(), stored.period, i64::MAX));
            } else if !is_present {
                let current = stored.to_grant(name, 0).project(snapshot.now_ms / 1000);
                ranges.push((name.clone(), current.period, i64::MAX));
            }
        }
        ranges
    }

    /// Returns the period by SQL's schedule, for an entry's part that names `period`.
    pub fn resolve_period(
        &self,
        snapshot: &RedisSnapshot,
        name: &[u8],
        period: i64,
        time_ms: i64,
    ) -> i64 {
        let is_merged = !matches!(self.relation, Relation::New | Relation::Closed);
        let Some(stored) = self
            .grants
            .get(name)
            .filter(|stored| is_merged && !stored.may_be_purged(time_ms))
        else {
            return period;
        };
        let find_period = |time| {
            Grant {
                period: 0,
                ..stored.to_grant(name, 0)
            }
            .project(time)
            .period
        };
        let has_other_schedule =
            |grant: &Grant| grant.name == name && !grant.terms.has_same_schedule(&stored.terms);
        // Only a copy that lacks SQL's history can have another schedule.
        let is_contested = stored.is_contested
            || !self.is_included_in(snapshot) && {
                let upserted = snapshot.grant_entries.iter().map(|(_, grant)| grant);
                snapshot
                    .grants
                    .iter()
                    .chain(upserted)
                    .any(has_other_schedule)
            };
        if !is_contested || find_period(period) == period {
            period
        } else {
            find_period(time_ms / 1000)
        }
    }

    pub fn add_usage(&mut self, name: &[u8], period: i64, amount: i64) {
        let used = self.usage.entry((name.to_vec(), period)).or_default();
        *used = used.wrapping_add(amount);
    }

    pub(crate) fn sum_reapplied(&self, grant: &Grant) -> i64 {
        let is_of_grant = |part: &&Part| part.grant == grant.name && part.period == grant.period;
        let parts = self.reapplied.iter().filter(is_of_grant);
        parts.fold(0, |sum, part| sum.wrapping_add(part.amount))
    }

    pub(crate) fn get_usage(&self, name: &[u8], period: i64) -> i64 {
        let row = self.usage.get(&(name.to_vec(), period));
        row.copied().unwrap_or(0)
    }

    /// The usage of a stored grant in `period`, if SQL can determine it.
    pub(crate) fn compute_used(
        &self,
        name: &[u8],
        stored: &StoredGrant,
        period: i64,
    ) -> Option<i64> {
        let base = stored.base.filter(|_| period >= stored.period)?;
        let base = if period == stored.period { base } else { 0 };
        Some(base.wrapping_add(self.get_usage(name, period)))
    }

    /// The state of a stored grant in the latest period that SQL has.
    pub(crate) fn get_latest_grant(&self, name: &[u8], stored: &StoredGrant) -> Grant {
        self.replay_periods(name, stored, i64::MAX)
    }

    /// The state of a stored grant at `time`, with the rollover that its usage has left.
    pub(crate) fn project_grant(&self, name: &[u8], stored: &StoredGrant, time: i64) -> Grant {
        self.replay_periods(name, stored, time).project(time)
    }

    /// Returns the stored and the mapped grants as they are at `time`.
    pub fn project_grants(&self, time: i64) -> Vec<Grant> {
        let stored = self.grants.iter();
        let stored = stored.filter(|(name, _)| !self.rows.contains_key(*name));
        let rows = self.rows.iter();
        stored
            .map(|(name, stored)| self.project_grant(name, stored, time))
            .chain(rows.filter_map(|(name, row)| create_grant_from_row(name, row)))
            .collect()
    }

    /// Takes the grant through each period with usage that starts by `time`.
    fn replay_periods(&self, name: &[u8], stored: &StoredGrant, time: i64) -> Grant {
        let used = stored
            .base
            .unwrap_or(0)
            .wrapping_add(self.get_usage(name, stored.period));
        let mut grant = stored.to_grant(name, used);
        if stored.terms.every.is_some() && time > stored.period {
            let later = (name.to_vec(), stored.period + 1)..=(name.to_vec(), time);
            for (&(_, period), &used) in self.usage.range(later) {
                let next = grant.project(period);
                // A row is skipped if it belongs to another schedule, as before a `CLOSE`.
                if next.period == period {
                    grant = Grant { used, ..next };
                }
            }
        }
        grant
    }
}

impl SqlUpdate {
    /// Closes the account that has `record`.
    pub(crate) fn close(key: &[u8], record: AccountRecord, time_ms: i64) -> Self {
        Self {
            key: key.to_vec(),
            incarnation: Some(record.incarnation),
            closure: Some(Closure::AllIncarnations),
            deletes_grants: true,
            record: Some(AccountRecord {
                is_closed: true,
                closed_ms: time_ms,
                head: None,
                epoch: None,
                ..record
            }),
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.record.is_none()
            && self.closure.is_none()
            && self.grants.is_empty()
            && self.usage.is_empty()
    }
}
