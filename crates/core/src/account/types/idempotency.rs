//! Idempotency records. Field and variant order is part of the stored format.

use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher13;
use smallvec::SmallVec;

use super::IntervalNumber;
use super::scope::Scope;
use crate::protocol::ID_DIGEST_BYTES;
use crate::time::{Millis, UnixSeconds};
use crate::{Amount, codec};

/// The first 96 bits of the SipHash of a request ID.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(Rust, packed(4))]
pub struct IdDigest {
    #[serde(with = "postcard::fixint::le")]
    pub low: u64,
    #[serde(with = "postcard::fixint::le")]
    pub high: u32,
}

impl IdDigest {
    pub const MAX: Self = Self {
        low: u64::MAX,
        high: u32::MAX,
    };

    pub fn of(id: &[u8]) -> Self {
        let hash = SipHasher13::new().hash(id);
        Self {
            low: hash.h1,
            high: hash.h2 as u32,
        }
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (low, high) = bytes.split_first_chunk()?;
        Some(Self {
            low: u64::from_le_bytes(*low),
            high: u32::from_le_bytes(high.try_into().ok()?),
        })
    }

    pub fn to_bytes(self) -> [u8; ID_DIGEST_BYTES] {
        let bytes = (u128::from(self.high) << 64 | u128::from(self.low)).to_le_bytes();
        bytes.first_chunk().copied().unwrap_or_default()
    }

    /// Returns whether the encoded `record` starts with the low 64 bits of this digest.
    pub fn is_prefix_of(self, record: &[u8]) -> bool {
        record.starts_with(&self.low.to_le_bytes())
    }
}

/// A charge or settlement, and its refund state.
#[derive(Serialize, Deserialize)]
pub struct IdempotencyRecord {
    pub header: RecordHeader,
    pub is_settlement: bool,
    pub charged: RequestFingerprint,
    pub refund: RefundState,
}

/// The prefix of a record, which scans decode without the rest.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RecordHeader {
    pub id: IdDigest,
    pub deadline: Millis,
}

/// Distinguishes a retry from a different request with the same ID.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RequestFingerprint {
    /// The amount requested of this account.
    pub amount: Amount,
    /// A digest of all accounts and amounts in the request, or 0 if it had one leg.
    pub legs_digest: u64,
}

impl RequestFingerprint {
    /// For a request that was recovered from SQL, which does not record its other legs.
    pub fn recovered(amount: Amount) -> Self {
        Self {
            amount,
            legs_digest: u64::MAX,
        }
    }

    /// Any retry matches a recovered request, because SQL bills the first whatever the amounts.
    pub fn is_recovered(self) -> bool {
        self == Self::recovered(self.amount)
    }
}

#[derive(Serialize, Deserialize)]
pub enum RefundState {
    /// Not refunded yet, and not in the history: a release before format 3 charged it.
    Refundable(Allocations),
    /// A refund appends a second record for the ID, which expires no earlier than the first.
    Refunded(RequestFingerprint),
    /// Like `Refundable`, but the last allocation was debt.
    RefundableWithDebt(Allocations),
    /// The short form of `Placed`, for general usage in one interval.
    PlacedInInterval(Allocations, IntervalNumber),
    /// Not refunded yet.
    Placed(Placement),
}

/// Where a request's usage is in the history, and what paid for it when it was applied.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Placement {
    /// Oldest first. A refund needs them only for usage that has left the history.
    pub allocations: Allocations,
    pub scope: Scope,
    /// Oldest first. Any remainder of the usage precedes the history.
    pub amounts: SmallVec<IntervalAmount, 1>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct IntervalAmount {
    pub interval: IntervalNumber,
    pub amount: Amount,
}

pub type Allocations = SmallVec<Allocation, 2>;

/// Takes the place of a grant's serial for usage that became debt.
pub const DEBT_SERIAL: u32 = u32::MAX;

/// An amount allocated to one grant in one period.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub serial: u32,
    pub period: UnixSeconds,
    pub amount: Amount,
}

impl IdempotencyRecord {
    /// Returns the placement of the charge, or `None` if it has been refunded.
    pub fn get_placement(&self) -> Option<Placement> {
        let mut placement = Placement::default();
        match &self.refund {
            RefundState::Refunded(_) => return None,
            RefundState::Refundable(allocations) => placement.allocations.clone_from(allocations),
            RefundState::RefundableWithDebt(allocations) => {
                placement.allocations.clone_from(allocations);
                if let Some(last) = placement.allocations.last_mut() {
                    last.serial = DEBT_SERIAL;
                }
            }
            RefundState::PlacedInInterval(allocations, interval) => {
                placement.allocations.clone_from(allocations);
                placement.amounts.push(IntervalAmount {
                    interval: *interval,
                    amount: self.charged.amount,
                });
            }
            RefundState::Placed(stored) => placement.clone_from(stored),
        }
        Some(placement)
    }

    /// Checks that the allocations sum to the charged amount, which refunds rely on.
    pub fn is_valid(&self) -> bool {
        self.get_placement().is_none_or(|placement| {
            let amounts = placement.allocations.iter().map(|part| part.amount);
            amounts.map(Amount::to_i128).sum::<i128>() == self.charged.amount.to_i128()
        })
    }
}

impl RefundState {
    /// Returns the state of a request that used `amount` at `placement`.
    #[inline]
    pub fn new(placement: Placement, amount: Amount) -> Self {
        match *placement.amounts {
            [only] if only.amount == amount && placement.scope.is_general() => {
                Self::PlacedInInterval(placement.allocations, only.interval)
            }
            _ => Self::Placed(placement),
        }
    }
}

/// Decodes a record's header. Faster than `codec::decode_next`, which reads the digest bytewise.
#[inline(always)]
pub fn decode_header(record: &[u8]) -> Option<RecordHeader> {
    let (low, rest) = record.split_first_chunk()?;
    let (high, mut rest) = rest.split_first_chunk()?;
    let id = IdDigest {
        low: u64::from_le_bytes(*low),
        high: u32::from_le_bytes(*high),
    };
    Some(RecordHeader {
        id,
        deadline: codec::decode_next(&mut rest)?,
    })
}
