//! An account's alert thresholds, and the last element of an `alert` entry.

use std::fmt;
use std::ops::Deref;

use super::MAX_THRESHOLDS;
use super::field::{Decode, Encode, Encoder, Source, decode_array, decode_next, encode_slice};
use crate::{Error, Result};

/// A set of balances, highest first, which is the order in which a falling balance crosses them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Thresholds {
    values: [i64; MAX_THRESHOLDS],
    len: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AlertRow {
    pub threshold: i64,
    /// The balance after the call or the instant that crossed `threshold`.
    pub balance: i64,
}

impl Thresholds {
    /// Accepts `values` in any order, and ignores duplicates.
    pub fn new(mut values: Vec<i64>) -> Result<Self> {
        values.sort_unstable_by(|a, b| b.cmp(a));
        values.dedup();
        let mut thresholds = Self::default();
        (thresholds.values.get_mut(..values.len()))
            .ok_or(Error::TooMany("thresholds", MAX_THRESHOLDS))?
            .copy_from_slice(&values);
        thresholds.len = values.len() as u8;
        Ok(thresholds)
    }
}

impl Deref for Thresholds {
    type Target = [i64];

    #[inline]
    fn deref(&self) -> &[i64] {
        self.values.get(..self.len.into()).unwrap_or_default()
    }
}

/// Separates the values by spaces.
impl fmt::Display for Thresholds {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.iter().map(i64::to_string)).join(" "))
    }
}

impl Encode for Thresholds {
    fn encode(&self, encoder: &mut impl Encoder) {
        encode_slice(self, encoder);
    }
}

impl<'a> Decode<'a> for Thresholds {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        Self::new(Decode::decode(source, name)?)
    }
}

impl Encode for AlertRow {
    fn encode(&self, encoder: &mut impl Encoder) {
        encode_slice(&[self.threshold, self.balance], encoder);
    }
}

impl<'a> Decode<'a> for AlertRow {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        let fields = &mut decode_array(source, name)?;
        Ok(Self {
            threshold: decode_next(fields, "threshold")?,
            balance: decode_next(fields, "balance")?,
        })
    }
}
