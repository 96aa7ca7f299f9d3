//! The rows of `QUOTA.BOOKS`, `QUOTA.ENTRIES`, `QUOTA.MEND` and `QUOTA.REMAKE`.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::alerts::{AlertRow, Thresholds};
use super::field::{Decode, Encode, Encoder, Source, decode_array, decode_next, encode_slice};
use crate::Result;

/// Declares a struct that is sent as an array of its fields, in declaration order. Decoding ignores
/// additional trailing elements.
macro_rules! row {
    (
        $(#[$meta:meta])*
        pub struct $row:ident<$a:lifetime> {
            $($(#[$field_meta:meta])* pub $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $row<$a> {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl<$a> $row<$a> {
            pub const FIELD_COUNT: usize = [$(stringify!($field)),*].len();

            /// Writes the fields without an enclosing array.
            pub fn encode_fields(&self, encoder: &mut impl Encoder) {
                $(self.$field.encode(encoder);)*
            }

            /// Consumes the next `FIELD_COUNT` of `fields`.
            pub fn decode_fields(fields: &mut impl Iterator<Item = impl Source<$a>>) -> Result<Self> {
                Ok(Self { $($field: decode_next(fields, stringify!($field))?,)* })
            }
        }

        impl Encode for $row<'_> {
            fn encode(&self, encoder: &mut impl Encoder) {
                encoder.begin_array(Self::FIELD_COUNT);
                self.encode_fields(encoder);
            }
        }

        impl<$a> Decode<$a> for $row<$a> {
            fn decode(source: impl Source<$a>, name: &'static str) -> Result<Self> {
                Self::decode_fields(&mut decode_array(source, name)?)
            }
        }
    };
}

row! {
    /// A grant's terms, and its usage in one period.
    pub struct GrantRow<'a> {
        pub name: &'a [u8],
        pub version: i64,
        pub total: i64,
        pub priority: i64,
        /// In `FROM` syntax, with the zone or offset if the grant has a calendar schedule.
        pub from: Option<&'a str>,
        /// Unix seconds.
        pub until: Option<i64>,
        /// A count and a unit, such as `1 MONTH`.
        pub every: Option<&'a str>,
        pub soft: bool,
        pub rollover: Option<i64>,
        /// The amount rolled over into `period`.
        pub carried: i64,
        /// The period's start in Unix seconds, or 0 if the grant does not renew.
        pub period: i64,
        pub used: i64,
        /// `None` for a general grant.
        pub scope: Option<&'a [u8]>,
    }
}

row! {
    /// The effect of a correction on one grant. The `_before` fields are `None` if it was missing.
    pub struct CorrectionRow<'a> {
        pub grant: &'a [u8],
        pub period: i64,
        pub total_before: Option<i64>,
        pub used_before: Option<i64>,
        pub total_after: i64,
        pub used_after: i64,
    }
}

row! {
    /// The amount that an entry adds to the usage of one grant in one period.
    pub struct PartRow<'a> {
        pub grant: &'a [u8],
        pub period: i64,
        pub amount: i64,
    }
}

row! {
    /// The fields common to all journal entries.
    pub struct EntryRow<'a> {
        pub cursor: &'a [u8],
        /// An [`EntryKind::name`]. A newer module may send other values.
        pub kind: &'a str,
        pub id: &'a [u8],
        pub amount: i64,
        pub time_ms: i64,
        pub parts: SmallVec<PartRow<'a>, 2>,
        pub labels: Option<&'a [u8]>,
    }
}

row! {
    /// The leading fields of a `QUOTA.BOOKS` reply.
    pub struct AccountHeader<'a> {
        pub has_journal: bool,
        /// Whether `QUOTA.LOAD` created the account.
        pub is_loaded: bool,
        pub incarnation: i64,
        pub fencing_token: &'a [u8],
        pub id_retention_seconds: i64,
        /// 0 if the account has no idle timeout.
        pub idle_timeout_seconds: i64,
        pub now_ms: i64,
        /// The number of entries in the journal. The reply may list fewer.
        pub entry_count: usize,
        /// The number of grants in the account. The reply may list fewer.
        pub grant_count: usize,
        /// Whether a `close` entry is pending. The grants are then those of a later account.
        pub is_closing: bool,
        pub alerts: Thresholds,
        /// When `QUOTA.OPEN` last changed the settings, or 0.
        pub settings_changed_ms: i64,
        /// The key under which the listed entries were made, if the account has left it since.
        pub former_key: Option<&'a [u8]>,
        /// Whether an account that has left this key exists under another, and the sync has not
        /// acknowledged that.
        pub has_renamed_predecessor: bool,
        /// The usage in the entries that are not listed, of each grant that does not renew. `None`
        /// until further calls have summed a long journal.
        pub unread_usage: Option<SmallVec<PartRow<'a>, 1>>,
    }
}

row! {
    /// A retained charge, settlement or refund.
    pub struct RequestRow<'a> {
        pub id_digest: &'a [u8],
        pub time_ms: i64,
        /// Negative for a refund.
        pub amount: i64,
        pub parts: SmallVec<PartRow<'a>, 2>,
    }
}

row! {
    /// The reply to `QUOTA.BOOKS` with a cursor of ids.
    pub struct RequestPageRow<'a> {
        pub next_cursor: Option<i64>,
        pub requests: SmallVec<RequestRow<'a>, 1>,
    }
}

/// The variant order is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum EntryKind {
    Charge,
    Settle,
    Refund,
    Grant,
    Correction,
    Close,
    /// A settlement that replaced a live hold.
    SettleHold,
    Alert,
}

/// A journal entry: the fields of `row`, followed by `detail` if present.
#[derive(Clone, Debug, PartialEq)]
pub struct EntryReply<'a> {
    pub row: EntryRow<'a>,
    pub detail: Option<DetailRow<'a>>,
}

/// The last element of a `grant`, `correction` or `alert` entry.
#[derive(Clone, Debug, PartialEq)]
pub enum DetailRow<'a> {
    Grant(GrantRow<'a>),
    Correction(CorrectionRow<'a>),
    Alert(AlertRow),
}

/// A decoded `QUOTA.BOOKS` reply. [`encode_account`] writes it.
#[derive(Clone, Debug, PartialEq)]
pub struct AccountReply<'a> {
    pub header: AccountHeader<'a>,
    pub grants: Vec<GrantRow<'a>>,
    /// Oldest first.
    pub entries: Vec<EntryReply<'a>>,
}

impl GrantRow<'_> {
    /// Returns the row as arguments of `QUOTA.MEND` or `QUOTA.REMAKE`.
    pub fn to_arguments(&self) -> Vec<Vec<u8>> {
        let mut arguments = Vec::with_capacity(Self::FIELD_COUNT);
        self.encode_fields(&mut arguments);
        arguments
    }
}

impl EntryKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Charge => "charge",
            Self::Settle | Self::SettleHold => "settle",
            Self::Close => "close",
            Self::Refund => "refund",
            Self::Grant => "grant",
            Self::Correction => "correction",
            Self::Alert => "alert",
        }
    }

    /// The name in `QUOTA.BOOKS`, which distinguishes the two kinds of settlement.
    pub fn internal_name(self) -> &'static str {
        match self {
            Self::SettleHold => "settle-hold",
            _ => self.name(),
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        [
            Self::Charge,
            Self::Settle,
            Self::Refund,
            Self::Grant,
            Self::Correction,
            Self::Close,
            Self::SettleHold,
            Self::Alert,
        ]
        .into_iter()
        .find(|kind| kind.internal_name() == name)
    }
}

impl Encode for EntryReply<'_> {
    fn encode(&self, encoder: &mut impl Encoder) {
        encoder.begin_array(EntryRow::FIELD_COUNT.saturating_add(self.detail.is_some().into()));
        self.row.encode_fields(encoder);
        match &self.detail {
            Some(DetailRow::Grant(grant)) => grant.encode(encoder),
            Some(DetailRow::Correction(correction)) => correction.encode(encoder),
            Some(DetailRow::Alert(alert)) => alert.encode(encoder),
            None => {}
        }
    }
}

impl<'a> Decode<'a> for EntryReply<'a> {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        let fields = &mut decode_array(source, name)?;
        let row = EntryRow::decode_fields(fields)?;
        let detail = match EntryKind::from_name(row.kind) {
            Some(EntryKind::Grant) => Some(DetailRow::Grant(decode_next(fields, "grant")?)),
            Some(EntryKind::Correction) => {
                Some(DetailRow::Correction(decode_next(fields, "correction")?))
            }
            Some(EntryKind::Alert) => Some(DetailRow::Alert(decode_next(fields, "alert")?)),
            _ => None,
        };
        Ok(Self { row, detail })
    }
}

/// Writes a `QUOTA.BOOKS` reply. `entries` must encode as an array, which lets the module stream
/// them from the journal.
pub fn encode_account(
    encoder: &mut impl Encoder,
    header: &AccountHeader,
    grants: &[impl Encode],
    entries: &impl Encode,
) {
    encoder.begin_array(AccountHeader::FIELD_COUNT + 2);
    header.encode_fields(encoder);
    encode_slice(grants, encoder);
    entries.encode(encoder);
}

impl<'a> Decode<'a> for AccountReply<'a> {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        let fields = &mut decode_array(source, name)?;
        Ok(Self {
            header: AccountHeader::decode_fields(fields)?,
            grants: decode_next(fields, "grants")?,
            entries: decode_next(fields, "entries")?,
        })
    }
}
