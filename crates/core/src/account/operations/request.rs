//! Spend requests, which update all of their accounts atomically.

use xxhash_rust::xxh3::xxh3_64;

use crate::account::state::account::Account;
use crate::account::transaction::EntryHeader;
use crate::account::types::RequestContext;
use crate::account::types::entry::EntryDetail;
use crate::account::types::hold::Hold;
use crate::account::types::idempotency::{IdDigest, IdempotencyRecord, RequestFingerprint};
use crate::account::types::labels::Labels;
use crate::account::types::scope::Scope;
use crate::account::types::{SpendKind, saturate_to_i64};
use crate::protocol::EntryKind;
use crate::time::{Millis, UnixSeconds};
use crate::{Amount, Outcome, RejectionReason, Result, Values};

/// One account of a request. `account` is `None` if it is missing.
#[derive(Clone, Copy)]
pub struct Leg<'a> {
    pub name: &'a [u8],
    pub account: Option<&'a Account>,
    pub amount: Amount,
}

pub struct Request<'a> {
    pub(super) kind: SpendKind,
    pub(super) id: &'a [u8],
    labels: Option<&'a [u8]>,
    pub(super) scope: Scope,
    /// When the usage happened, if not in the present.
    pub(super) time: Option<UnixSeconds>,
    pub(super) context: RequestContext,
    /// `None` for a debit, which has no ID.
    pub(super) digest: Option<IdDigest>,
    pub(super) legs: &'a [Leg<'a>],
    legs_digest: u64,
}

#[derive(Clone, Debug)]
pub struct Decision {
    pub outcome: Outcome,
    /// The number of legs of a settlement that created debt.
    pub legs_with_new_debt: usize,
    /// Whether the ID had a live hold on any account.
    pub had_hold: bool,
    /// Whether `$time` preceded the history of any account, and so counted as the present.
    pub is_time_too_old: bool,
    /// The reply values of the legs, if they were known before the change was applied.
    pub(super) values: Values,
    pub(super) scope: Scope,
    pub(super) now: Millis,
}

/// The result of one leg.
pub(super) enum LegResult {
    /// Contains the reply value.
    Accepted(i64),
    /// The reply value is what is available once the change is applied.
    Applied,
    /// Like `Applied`, for a settlement.
    Settled {
        has_new_debt: bool,
        is_time_too_old: bool,
    },
    Rejected(RejectionReason),
}

impl Decision {
    /// Returns the reply value of leg `index`, whose `account` has the change applied. It is what
    /// is available to the request's scope or, for `UPTO`, the amount held.
    #[inline]
    pub fn get_value(&self, index: usize, account: &Account) -> i64 {
        self.get_known_value(index)
            .unwrap_or_else(|| saturate_to_i64(account.get_available(self.now, self.scope)))
    }

    /// Returns the reply value of leg `index` if it does not depend on the applied change.
    #[inline]
    pub fn get_known_value(&self, index: usize) -> Option<i64> {
        self.values.get(index).copied()
    }
}

impl LegResult {
    pub fn accept(value: i128) -> Result<Self> {
        Ok(Self::Accepted(saturate_to_i64(value)))
    }

    pub fn insufficient_balance(balance: i128) -> Result<Self> {
        Ok(Self::Rejected(RejectionReason::InsufficientBalance(
            saturate_to_i64(balance),
        )))
    }
}

impl<'a> Request<'a> {
    #[inline]
    pub fn new(
        kind: SpendKind,
        id: &'a [u8],
        legs: &'a [Leg<'a>],
        context: RequestContext,
    ) -> Self {
        Self {
            kind,
            id,
            labels: None,
            scope: Scope::GENERAL,
            time: None,
            context,
            digest: (kind != SpendKind::Debit).then(|| IdDigest::of(id)),
            legs,
            legs_digest: legs_digest(kind, legs),
        }
    }

    #[inline]
    pub fn with_labels(self, labels: Option<Labels<'a>>) -> Self {
        Self {
            labels: labels.map(Labels::bytes),
            scope: labels.map_or(Scope::GENERAL, Labels::scope),
            time: labels.and_then(Labels::time),
            ..self
        }
    }

    pub(super) fn fingerprint(&self, amount: Amount) -> RequestFingerprint {
        RequestFingerprint {
            amount,
            legs_digest: self.legs_digest,
        }
    }

    /// Returns the unexpired idempotency record for the request's ID in `account`.
    #[inline]
    pub(super) fn find_record(&self, account: &Account) -> Option<IdempotencyRecord> {
        account
            .ids
            .find(self.digest?, account.clock.monotonic_ms(self.context.now))
    }

    #[inline]
    pub(super) fn has_hold(&self, account: &Account) -> bool {
        let holds = account.holds.as_ref().zip(self.digest);
        holds.is_some_and(|(holds, id)| {
            holds.contains(id, account.clock.monotonic_ms(self.context.now))
        })
    }

    /// Returns the live hold for the request's ID in `account`.
    #[inline]
    pub(super) fn find_hold<'b>(&self, account: &'b Account) -> Option<Hold<'b>> {
        let time = account.clock.monotonic_ms(self.context.now);
        account.holds.as_ref()?.get(self.digest?, time)
    }

    /// Returns the monotonic time at which a record that is stored now expires.
    pub(super) fn record_deadline(&self, account: &Account) -> Millis {
        account
            .settings
            .id_retention
            .after(account.clock.monotonic_ms(self.context.now))
    }

    #[inline]
    pub(super) fn entry_header(&self, kind: EntryKind, amount: i64) -> EntryHeader<'a> {
        EntryHeader {
            kind,
            id: self.digest.and(Some(self.id)),
            amount,
            detail: self.labels.map(EntryDetail::Labels),
        }
    }
}

/// Returns an order-independent digest of the accounts and amounts. It is 0 for a single leg, so
/// that retries still match after the key is renamed.
fn legs_digest(kind: SpendKind, legs: &[Leg]) -> u64 {
    if legs.len() == 1
        || matches!(
            kind,
            SpendKind::Reserve(_) | SpendKind::ReserveUpTo(_) | SpendKind::Release
        )
    {
        return 0;
    }
    let each = |leg: &Leg| {
        let both = (u128::from(xxh3_64(leg.name)) << 64) | leg.amount.to_i128().cast_unsigned();
        xxh3_64(&both.to_le_bytes())
    };
    legs.iter().map(each).fold(0, u64::wrapping_add).max(1)
}
