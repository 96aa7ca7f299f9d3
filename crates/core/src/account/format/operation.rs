//! The operations of formats 2 and 3, and their conversions to and from the in-memory types.

use std::borrow::Cow;
use std::num::NonZeroU8;

use serde::{Deserialize, Serialize};

use crate::account::state::grant;
use crate::account::state::segment::Segment;
use crate::account::types::entry::Entry;
use crate::account::types::hold::Hold;
use crate::account::types::idempotency::{Allocation, IdDigest, IdempotencyRecord, IntervalAmount};
use crate::account::types::scope::Scope;
use crate::account::types::{self, IntervalNumber};
use crate::protocol::{
    MAX_FENCING_TOKEN_BYTES, MAX_ID_BYTES, MAX_NAME_BYTES, MAX_SCOPE_BYTES, MAX_THRESHOLDS,
};
use crate::schedule::{self, Interval, Period};
use crate::time::{DAY, Millis, Seconds, UnixSeconds, VALID_TIMES};
use crate::{Amount, codec};

pub const VERSION: u8 = 3;
/// The oldest version that [`Operation`] decodes.
pub const MIN_VERSION: u8 = 2;

#[derive(Serialize, Deserialize)]
pub enum Operation<'a> {
    /// Terminates one account's operations.
    End,
    /// Creates an empty account, replacing any existing one.
    Create {
        written: Millis,
        regression_ms: Millis,
    },
    Settings(Settings),
    /// Records a write at this time, and frees a bounded amount of expired data.
    Tick(Millis),
    /// Frees expired data. Format 2 also has it free up to `grants` purgeable grants.
    Cleanup {
        now: Millis,
        grants: u32,
    },
    Grant(#[serde(borrow)] Box<Grant<'a>>),
    SetUsed {
        serial: u32,
        used: i64,
    },
    V2Hold(#[serde(borrow)] Box<V2Hold<'a>>),
    Release(IdDigest),
    /// An encoded [`IdempotencyRecord`].
    StoreId(#[serde(with = "serde_bytes")] &'a [u8]),
    /// A block of encoded idempotency records.
    Block(#[serde(with = "serde_bytes")] &'a [u8]),
    /// An encoded [`Entry`].
    Entry(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Removes this number of the oldest journal entries.
    Acknowledge(usize),
    /// Sets the period to which a grant's `used` belongs. Version 1 did not store `end`.
    Period {
        serial: u32,
        start: UnixSeconds,
        end: Option<UnixSeconds>,
        carried: Amount,
    },
    /// Format 2 recorded transfers for its refunds. They are ignored.
    V2Transfers {
        deadline: Millis,
        unchanged: usize,
        added: Vec<V2Transfer>,
    },
    Incarnation {
        incarnation: u64,
        #[serde(with = "serde_bytes")]
        fencing_token: &'a [u8],
    },
    /// Marks the last write as made under the rules of version 1.
    UsesV1Rules,
    /// A grant and the name of its scope.
    ScopedGrant(
        #[serde(borrow)] Box<Grant<'a>>,
        #[serde(with = "serde_bytes")] &'a [u8],
    ),
    PurgeGrant(u32),
    Hold(#[serde(borrow)] Hold<'a>),
    /// Starts the current interval of the history, with no usage.
    BeginInterval {
        number: IntervalNumber,
        start: UnixSeconds,
    },
    /// Adds to what a grant has paid in the current interval, modulo 2^64.
    AddUsage {
        serial: u32,
        amount: i64,
    },
    /// Adds to the usage of a scope in the current interval, modulo 2^64.
    AddScopedUsage {
        scope: Scope,
        amount: i64,
    },
    /// Inserts or replaces an encoded [`Segment`].
    Segment(#[serde(with = "serde_bytes")] &'a [u8]),
    DropSegments {
        before: IntervalNumber,
    },
    /// Prevents the history from starting before this time.
    RaiseFloor(UnixSeconds),
    /// The short form of `SetUsed` and `AddUsage` for a charge: adds `amount` to both.
    Consume {
        serial: u32,
        amount: u64,
    },
    /// Like `Create`, but retains the journal and the settings other than alerts.
    Clear {
        written: Millis,
    },
    /// `entry_count` counts the oldest entries up to the last `close`, and is capped at their total.
    Closed {
        is_closed: bool,
        entry_count: u32,
    },
    /// Replaces the alert thresholds.
    Alerts(Cow<'a, [i64]>),
    /// Changes nothing, and fires the keyspace event `quota.alert`.
    NotifyAlert,
    /// Dates the settings, so that the sync can tell a change from an old dump.
    SettingsChanged(Millis),
    /// Records that the next `entry_count` entries, capped at those that remain, were made under `key`.
    FormerKey {
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
        entry_count: usize,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Settings {
    pub journaling: Journaling,
    pub id_retention: Seconds,
    pub idle_timeout: Option<Seconds>,
    pub is_loaded: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Journaling {
    Off,
    EnabledLater,
    Always,
}

#[derive(Serialize, Deserialize)]
pub struct Grant<'a> {
    pub serial: u32,
    #[serde(with = "serde_bytes")]
    pub name: &'a [u8],
    pub version: Amount,
    pub total: Amount,
    pub priority: u8,
    pub from: UnixSeconds,
    pub until: UnixSeconds,
    pub from_offset: Option<NonZeroU8>,
    pub until_offset: Option<NonZeroU8>,
    #[serde(borrow)]
    pub renewal: Option<Renewal<'a>>,
    pub used: i64,
    pub seen: UnixSeconds,
    pub retained_until: UnixSeconds,
}

#[derive(Serialize, Deserialize)]
pub struct Renewal<'a> {
    pub every: Interval,
    pub offset: i32,
    pub zone: &'a str,
    pub start: UnixSeconds,
    pub end: Option<UnixSeconds>,
    pub is_soft: bool,
    pub rollover: Amount,
    pub carried: Amount,
}

#[derive(Serialize, Deserialize)]
pub struct V2Hold<'a> {
    #[serde(with = "serde_bytes")]
    pub id: &'a [u8],
    pub held: Amount,
    pub deadline: Millis,
    pub sequence: u64,
    pub retained: Cow<'a, [Allocation]>,
}

#[derive(Serialize, Deserialize)]
pub enum V2Transfer {
    Received(Allocation),
    PaidGrantDebt(Allocation),
    Source(Allocation),
    ReceivedFromGrant(Allocation, u32),
}

impl<'a> Operation<'a> {
    pub fn grant(grant: &'a grant::Grant) -> Self {
        let state = grant.stored_state();
        let renewal = grant.schedule().map(|schedule| Renewal {
            every: schedule.every,
            offset: schedule.offset,
            zone: schedule.zone_name(),
            start: state.period.start,
            end: Some(state.period.end),
            is_soft: grant.is_soft,
            rollover: grant.max_rollover(),
            carried: state.carried,
        });
        let stored = Box::new(Grant {
            serial: grant.serial,
            name: &grant.name,
            version: grant.version,
            total: grant.total,
            priority: grant.priority,
            from: grant.from,
            until: grant.until,
            from_offset: grant.from_offset.map(|offset| offset.0),
            until_offset: grant.until_offset.map(|offset| offset.0),
            renewal,
            used: grant.used,
            seen: grant.seen,
            retained_until: grant.retained_until,
        });
        match grant.scope() {
            Some(scope) => Self::ScopedGrant(stored, scope),
            None => Self::Grant(stored),
        }
    }

    /// Returns the operations that add to the usage of the current interval.
    #[inline]
    pub fn add_usage(
        by_grant: impl Iterator<Item = (u32, u64)>,
        by_scope: impl Iterator<Item = (Scope, u64)>,
    ) -> impl Iterator<Item = Self> {
        let by_grant = by_grant.map(|(serial, amount)| Self::AddUsage {
            serial,
            amount: amount.cast_signed(),
        });
        by_grant.chain(by_scope.map(|(scope, amount)| Self::AddScopedUsage {
            scope,
            amount: amount.cast_signed(),
        }))
    }

    pub fn alerts(thresholds: &'a [i64]) -> Self {
        Self::Alerts(thresholds.into())
    }

    pub fn settings(settings: types::Settings) -> Self {
        Self::Settings(Settings {
            journaling: match settings.journaling {
                types::Journaling::Off => Journaling::Off,
                types::Journaling::EnabledLater => Journaling::EnabledLater,
                types::Journaling::Always => Journaling::Always,
            },
            id_retention: settings.id_retention,
            idle_timeout: settings.idle_timeout,
            is_loaded: settings.is_loaded,
        })
    }

    /// Returns false for maintenance, whose effect clients cannot observe.
    #[inline]
    pub fn is_write(&self) -> bool {
        !matches!(
            self,
            Self::Cleanup { .. }
                | Self::PurgeGrant(_)
                | Self::BeginInterval { .. }
                | Self::DropSegments { .. }
        )
    }

    /// Checks the invariants that the types do not enforce.
    pub fn is_valid(&self) -> bool {
        let is_id = |record: &[u8]| {
            codec::decode_exact::<IdempotencyRecord>(record).is_some_and(|record| record.is_valid())
        };
        match *self {
            Self::Grant(ref grant) => grant.is_valid(),
            Self::ScopedGrant(ref grant, scope) => {
                grant.is_valid()
                    && (1..=MAX_SCOPE_BYTES).contains(&scope.len())
                    && grant
                        .renewal
                        .as_ref()
                        .is_none_or(|renewal| !renewal.is_soft)
            }
            Self::V2Hold(ref hold) => (1..=MAX_ID_BYTES).contains(&hold.id.len()),
            Self::Hold(ref hold) => (1..=MAX_ID_BYTES).contains(&hold.id.len()),
            Self::Alerts(ref thresholds) => thresholds.len() <= MAX_THRESHOLDS,
            Self::Segment(record) => Segment::is_valid(record),
            Self::StoreId(record) => is_id(record),
            Self::Block(mut records) => {
                while !records.is_empty() {
                    if !codec::decode_next(&mut records).is_some_and(is_id) {
                        return false;
                    }
                }
                true
            }
            Self::Entry(record) => Entry::read(record).is_some_and(|entry| entry.is_valid()),
            Self::Incarnation {
                incarnation,
                fencing_token,
            } => {
                i64::try_from(incarnation).is_ok() && fencing_token.len() <= MAX_FENCING_TOKEN_BYTES
            }
            _ => true,
        }
    }
}

impl Grant<'_> {
    fn is_valid(&self) -> bool {
        let is_valid_renewal = |renewal: &Renewal| {
            VALID_TIMES.contains(&self.from) && i64::from(renewal.offset).abs() <= 2 * DAY
        };
        (1..=MAX_NAME_BYTES).contains(&self.name.len())
            && self.renewal.as_ref().is_none_or(is_valid_renewal)
    }
}

/// Rebuilds a stored period. A missing `end` is computed from the bundled time zone rules.
pub fn period(grant: &grant::Grant, start: UnixSeconds, end: Option<UnixSeconds>) -> Period {
    match (end, grant.schedule()) {
        (Some(end), _) => Period { start, end },
        (None, Some(schedule)) if start != 0 => schedule.period_starting_at(grant.from, start),
        (None, _) => Period::default(),
    }
}

impl From<Grant<'_>> for grant::Grant {
    fn from(stored: Grant) -> Self {
        let mut grant = Self {
            version: stored.version,
            priority: stored.priority,
            from: stored.from,
            until: stored.until,
            from_offset: stored.from_offset.map(grant::ZoneOffset),
            until_offset: stored.until_offset.map(grant::ZoneOffset),
            used: stored.used,
            seen: stored.seen,
            retained_until: stored.retained_until,
            ..Self::new(stored.serial, stored.name, stored.total)
        };
        if let Some(renewal) = stored.renewal {
            let schedule = schedule::Schedule::restore(renewal.every, renewal.offset, renewal.zone);
            grant.renewal = Some(Box::new(grant::Renewal {
                schedule,
                period: Period::default(),
            }));
            grant.is_soft = renewal.is_soft;
            grant.store_rollover(renewal.rollover, Amount::ZERO);
            grant.store_period(period(&grant, renewal.start, renewal.end), renewal.carried);
        }
        grant
    }
}

impl<'a> From<V2Hold<'a>> for Hold<'a> {
    fn from(stored: V2Hold<'a>) -> Self {
        let increment = IntervalAmount {
            interval: 0,
            amount: stored.held,
        };
        Self {
            id: stored.id,
            deadline: stored.deadline,
            created: 0,
            scope: Scope::GENERAL,
            increments: [increment].into(),
            retained: stored.retained,
        }
    }
}

impl From<Settings> for types::Settings {
    fn from(stored: Settings) -> Self {
        Self {
            journaling: match stored.journaling {
                Journaling::Off => types::Journaling::Off,
                Journaling::EnabledLater => types::Journaling::EnabledLater,
                Journaling::Always => types::Journaling::Always,
            },
            id_retention: stored.id_retention,
            idle_timeout: stored.idle_timeout,
            is_loaded: stored.is_loaded,
        }
    }
}
