//! Non-negative amounts, and integer parsing in Redis's canonical syntax.

use serde::{Deserialize, Serialize};

use crate::Error;

/// A quantity from 0 to 2^63-1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Amount(u64);

impl Amount {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(1);
    pub const MAX: Self = Self(i64::MAX.cast_unsigned());

    pub fn new(value: i64) -> Option<Self> {
        value.try_into().ok().map(Self)
    }

    pub fn get(self) -> i64 {
        self.0.cast_signed()
    }

    /// Widens to `i128`, in which sums of amounts cannot overflow.
    pub fn to_i128(self) -> i128 {
        self.0.into()
    }

    /// Returns `self - other`, or 0 if that is negative.
    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    /// Returns `min(self, limit)`, or 0 if `limit` is negative.
    pub fn capped_at(self, limit: i128) -> Self {
        Self(limit.clamp(0, self.to_i128()) as u64)
    }
}

impl TryFrom<u64> for Amount {
    type Error = Error;

    fn try_from(value: u64) -> Result<Self, Error> {
        Self::new(value.cast_signed()).ok_or(Error::Overflow)
    }
}

/// Parses a canonical Redis integer: no `+`, leading zero, whitespace or `-0`.
#[inline]
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    let magnitude = |digits: &[u8]| match digits {
        // 19 digits fit in a `u64`, so the arithmetic cannot wrap.
        [b'1'..=b'9', ..] if digits.len() <= 19 => digits.iter().try_fold(0_u64, |sum, byte| {
            let digit = char::from(*byte).to_digit(10)?;
            Some(sum.wrapping_mul(10).wrapping_add(digit.into()))
        }),
        _ => None,
    };
    match text {
        b"0" => Some(0),
        [b'-', digits @ ..] => 0_i64.checked_sub_unsigned(magnitude(digits)?),
        digits => magnitude(digits)?.try_into().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_only_canonical_integers() {
        for value in [0, 1, -1, 10, i64::MAX, i64::MIN] {
            assert_eq!(parse_integer(value.to_string().as_bytes()), Some(value));
        }
        let too_large = [
            "9223372036854775808",
            "-9223372036854775809",
            "18446744073709551617",
        ];
        for text in ["", "-", "-0", "+2", "02", "2.0", " 2", "1e3"]
            .iter()
            .chain(&too_large)
        {
            assert_eq!(parse_integer(text.as_bytes()), None, "{text}");
        }
    }

    #[test]
    fn rejects_negative_amounts() {
        assert_eq!(Amount::new(-1), None);
        assert_eq!(Amount::try_from(1 << 63), Err(Error::Overflow));
        assert_eq!(Amount::ZERO.saturating_sub(Amount::ONE), Amount::ZERO);
        assert_eq!(Amount::ONE.capped_at(-5), Amount::ZERO);
    }
}
