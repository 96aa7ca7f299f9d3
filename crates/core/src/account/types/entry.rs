//! Journal entries. Field and variant order is part of the stored format.

use std::fmt;
use std::io::Write as _;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::Amount;
use crate::codec::{self, Buffer};
use crate::protocol::{self, DetailRow, Encode, Encoder, EntryKind};
use crate::protocol::{MAX_ID_BYTES, MAX_NAME_BYTES, MAX_SCOPE_BYTES};
use crate::schedule::Interval;
use crate::time::{Millis, UnixSeconds};

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry<'a> {
    pub cursor: Cursor,
    pub kind: EntryKind,
    #[serde(with = "serde_bytes")]
    pub id: &'a [u8],
    pub amount: i64,
    pub time: Millis,
    #[serde(borrow)]
    pub parts: EntryParts<'a>,
    /// Encoded after the other fields only if present, so `None` takes no bytes.
    #[serde(skip)]
    pub detail: Option<EntryDetail<'a>>,
}

pub type EntryParts<'a> = SmallVec<EntryPart<'a>, 2>;

/// The amount that an entry adds to `used` of one grant in one period.
#[derive(Debug, Serialize, Deserialize)]
pub struct EntryPart<'a> {
    #[serde(with = "serde_bytes")]
    pub grant: &'a [u8],
    pub period: UnixSeconds,
    pub amount: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum EntryDetail<'a> {
    Labels(#[serde(with = "serde_bytes")] &'a [u8]),
    Grant(Box<GrantSnapshot>),
    Correction(Box<Correction>),
    Alert { threshold: i64, balance: i64 },
}

/// A grant's terms and usage, which the sync stores in SQL.
#[derive(Debug, Serialize, Deserialize)]
pub struct GrantSnapshot {
    #[serde(with = "serde_bytes")]
    pub name: Box<[u8]>,
    pub version: Amount,
    pub total: Amount,
    pub priority: u8,
    /// In `FROM` syntax, with the zone or offset if the grant has a calendar schedule.
    pub from: Option<String>,
    pub until: Option<UnixSeconds>,
    pub every: Option<Interval>,
    pub is_soft: bool,
    pub rollover: Option<Amount>,
    pub carried: Amount,
    pub period: UnixSeconds,
    pub used: i64,
    /// Encoded at the end of an entry only if present, as format 2 has no scopes.
    #[serde(skip)]
    pub scope: Option<Box<[u8]>>,
}

/// A change that the sync made to a grant.
#[derive(Debug, Serialize, Deserialize)]
pub struct Correction {
    #[serde(with = "serde_bytes")]
    pub grant: Box<[u8]>,
    pub period: UnixSeconds,
    /// `(total, used)`, or `None` if the grant was missing.
    pub before: Option<(Amount, i64)>,
    pub after: (Amount, i64),
}

/// Identifies an entry. `number` locates it. `nonce` distinguishes entries with the same number
/// after a failover, or after the journal was drained or the account recreated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub(in crate::account) number: u64,
    #[serde(with = "postcard::fixint::le")]
    pub(in crate::account) nonce: u64,
}

impl<'a> Entry<'a> {
    pub(in crate::account) fn read(mut record: &'a [u8]) -> Option<Self> {
        let mut entry: Self = codec::decode_next(&mut record)?;
        if !record.is_empty() {
            entry.detail = Some(codec::decode_next(&mut record)?);
        }
        match &mut entry.detail {
            _ if record.is_empty() => {}
            Some(EntryDetail::Grant(grant)) if record.len() <= MAX_SCOPE_BYTES => {
                grant.scope = Some(record.into());
            }
            _ => return None,
        }
        Some(entry)
    }

    #[inline]
    pub(in crate::account) fn write(&self, record: &mut Buffer) {
        codec::encode(record, self);
        if let Some(detail) = &self.detail {
            codec::encode(record, detail);
        }
        if let Some(EntryDetail::Grant(grant)) = &self.detail {
            record.extend_from_slice(grant.scope.as_deref().unwrap_or_default());
        }
    }

    /// Checks the invariants that the types do not enforce.
    pub(in crate::account) fn is_valid(&self) -> bool {
        let sum: i128 = self.parts.iter().map(|part| i128::from(part.amount)).sum();
        let is_named = |part: &EntryPart| (1..=MAX_NAME_BYTES).contains(&part.grant.len());
        let detail_matches_kind = match self.detail {
            Some(EntryDetail::Grant(_)) => self.kind == EntryKind::Grant,
            Some(EntryDetail::Correction(_)) => self.kind == EntryKind::Correction,
            Some(EntryDetail::Alert { .. }) => self.kind == EntryKind::Alert,
            _ => !matches!(
                self.kind,
                EntryKind::Grant | EntryKind::Correction | EntryKind::Alert
            ),
        };
        (1..=MAX_ID_BYTES).contains(&self.id.len())
            && self.parts.iter().all(is_named)
            && sum == self.amount.into()
            && detail_matches_kind
    }
}

impl Cursor {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (number, nonce) = str::from_utf8(text.get(..64).unwrap_or(text))
            .ok()?
            .split_once('-')?;
        let cursor = Self {
            number: number.parse().ok()?,
            nonce: u64::from_str_radix(nonce, 16).ok()?,
        };
        (cursor.to_string().as_bytes() == text).then_some(cursor)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{:x}", self.number, self.nonce)
    }
}

impl GrantSnapshot {
    /// Passes the protocol row to `visit`. The row borrows a temporary for `every`.
    fn with_row(&self, visit: impl FnOnce(protocol::GrantRow)) {
        let every = self.every.map(|every| every.to_string());
        visit(protocol::GrantRow {
            name: &self.name,
            version: self.version.get(),
            total: self.total.get(),
            priority: self.priority.into(),
            from: self.from.as_deref(),
            until: self.until,
            every: every.as_deref(),
            soft: self.is_soft,
            rollover: self.rollover.map(Amount::get),
            carried: self.carried.get(),
            period: self.period,
            used: self.used,
            scope: self.scope.as_deref(),
        });
    }
}

impl Correction {
    fn to_row(&self) -> protocol::CorrectionRow<'_> {
        protocol::CorrectionRow {
            grant: &self.grant,
            period: self.period,
            total_before: self.before.map(|(total, _)| total.get()),
            used_before: self.before.map(|(_, used)| used),
            total_after: self.after.0.get(),
            used_after: self.after.1,
        }
    }
}

impl Encode for GrantSnapshot {
    fn encode(&self, encoder: &mut impl Encoder) {
        self.with_row(|row| row.encode(encoder));
    }
}

impl Encode for Entry<'_> {
    fn encode(&self, encoder: &mut impl Encoder) {
        self.encode_with_kind(self.kind.name(), encoder);
    }
}

impl Entry<'_> {
    pub fn encode_with_kind(&self, kind: &str, encoder: &mut impl Encoder) {
        // A cursor has at most 20 decimal digits, a hyphen and 16 hex digits.
        let mut cursor = std::io::Cursor::new([0; 37]);
        _ = write!(cursor, "{}", self.cursor);
        let parts = self.parts.iter().map(|part| protocol::PartRow {
            grant: part.grant,
            period: part.period,
            amount: part.amount,
        });
        let labels = match self.detail {
            Some(EntryDetail::Labels(labels)) => Some(labels),
            _ => None,
        };
        let encode_with = |detail: Option<DetailRow>| {
            let row = protocol::EntryRow {
                cursor: cursor
                    .get_ref()
                    .get(..cursor.position() as usize)
                    .unwrap_or_default(),
                kind,
                id: self.id,
                amount: self.amount,
                time_ms: self.time,
                parts: parts.collect(),
                labels,
            };
            protocol::EntryReply { row, detail }.encode(encoder);
        };
        match &self.detail {
            Some(EntryDetail::Grant(grant)) => {
                grant.with_row(|row| encode_with(Some(DetailRow::Grant(row))))
            }
            Some(EntryDetail::Correction(correction)) => {
                encode_with(Some(DetailRow::Correction(correction.to_row())))
            }
            &Some(EntryDetail::Alert { threshold, balance }) => {
                let row = protocol::AlertRow { threshold, balance };
                encode_with(Some(DetailRow::Alert(row)))
            }
            _ => encode_with(None),
        }
    }
}
