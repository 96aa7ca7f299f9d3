//! Format version 1, written by 0.2.0. It is read by conversion to version 2.

use std::borrow::Cow;

use serde::Deserialize;

use super::operation as v2;
use crate::Amount;
use crate::account::state::grant::ZoneOffset;
use crate::account::types::idempotency::IdDigest;
use crate::codec::{self, Buffer};
use crate::schedule::Interval;
use crate::time::{Millis, Seconds, UnixSeconds};

pub const VERSION: u8 = 1;

#[derive(Deserialize)]
enum Operation<'a> {
    End,
    Create {
        written: Millis,
        regression_ms: Millis,
    },
    Settings {
        journaling: v2::Journaling,
        id_retention: Seconds,
        idle_timeout: Option<Seconds>,
    },
    Tick(Millis),
    Cleanup(Millis),
    Grant(#[serde(borrow)] Grant<'a>),
    SetUsed {
        serial: u32,
        period: UnixSeconds,
        used: i64,
    },
    Hold {
        id: &'a [u8],
        amount: Amount,
        deadline: Millis,
    },
    Release(IdDigest),
    StoreId(&'a [u8]),
    Block(&'a [u8]),
    Entry(&'a [u8]),
    Acknowledge(usize),
}

#[derive(Deserialize)]
struct Grant<'a> {
    serial: u32,
    name: &'a [u8],
    version: Amount,
    total: Amount,
    priority: u8,
    from: UnixSeconds,
    until: UnixSeconds,
    #[serde(borrow)]
    schedule: Option<Schedule<'a>>,
    period: UnixSeconds,
    used: i64,
    seen: UnixSeconds,
    retained_until: UnixSeconds,
}

#[derive(Clone, Copy, Deserialize)]
struct Schedule<'a> {
    every: Interval,
    offset: i32,
    zone: &'a str,
}

/// Converts `operations` to version 2. Returns `None` if they are corrupt.
#[cold]
pub fn upgrade(mut operations: &[u8]) -> Option<Vec<u8>> {
    let mut upgraded = Buffer::new();
    while !operations.is_empty() {
        let operation: Operation = codec::decode_next(&mut operations)?;
        // Some operations convert to two.
        let second = match operation {
            Operation::Create { .. } | Operation::Tick(_) => Some(v2::Operation::UsesV1Rules),
            Operation::SetUsed { serial, used, .. } => {
                Some(v2::Operation::SetUsed { serial, used })
            }
            _ => None,
        };
        for operation in [operation.into()].into_iter().chain(second) {
            codec::encode(&mut upgraded, &operation);
        }
    }
    Some(upgraded.to_vec())
}

impl<'a> From<Operation<'a>> for v2::Operation<'a> {
    fn from(operation: Operation<'a>) -> Self {
        match operation {
            Operation::End => Self::End,
            Operation::Create {
                written,
                regression_ms,
            } => Self::Create {
                written,
                regression_ms,
            },
            Operation::Settings {
                journaling,
                id_retention,
                idle_timeout,
            } => Self::Settings(v2::Settings {
                journaling,
                id_retention,
                idle_timeout,
                is_loaded: false,
            }),
            Operation::Tick(now) => Self::Tick(now),
            // The primary purged all purgeable grants, and may reuse their names and serials.
            Operation::Cleanup(now) => Self::Cleanup {
                now,
                grants: u32::MAX,
            },
            Operation::Grant(grant) => Self::Grant(Box::new(grant.into())),
            Operation::SetUsed { serial, period, .. } => Self::Period {
                serial,
                start: period,
                end: None,
                carried: Amount::ZERO,
            },
            Operation::Hold {
                id,
                amount,
                deadline,
            } => Self::V2Hold(Box::new(v2::V2Hold {
                id,
                held: amount,
                deadline,
                sequence: 0,
                retained: Cow::default(),
            })),
            Operation::Release(id) => Self::Release(id),
            Operation::StoreId(record) => Self::StoreId(record),
            Operation::Block(records) => Self::Block(records),
            Operation::Entry(record) => Self::Entry(record),
            Operation::Acknowledge(count) => Self::Acknowledge(count),
        }
    }
}

impl<'a> From<Grant<'a>> for v2::Grant<'a> {
    fn from(grant: Grant<'a>) -> Self {
        let zoned = grant.schedule.filter(|schedule| !schedule.zone.is_empty());
        let from_offset = zoned.and_then(|schedule| ZoneOffset::from_seconds(schedule.offset));
        Self {
            serial: grant.serial,
            name: grant.name,
            version: grant.version,
            total: grant.total,
            priority: grant.priority,
            from: grant.from,
            until: grant.until,
            from_offset: from_offset.map(|offset| offset.0),
            until_offset: None,
            renewal: grant.schedule.map(|schedule| v2::Renewal {
                every: schedule.every,
                offset: schedule.offset,
                zone: schedule.zone,
                start: grant.period,
                end: None,
                is_soft: false,
                rollover: Amount::ZERO,
                carried: Amount::ZERO,
            }),
            used: grant.used,
            seen: grant.seen,
            retained_until: grant.retained_until,
        }
    }
}
