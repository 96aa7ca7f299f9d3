//! Sums the entries of an account by grant and period.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::redis::Entry;

/// What a transaction adds to the usage of one grant in one period.
pub struct UsageDelta<'a> {
    pub account: &'a str,
    pub grant: &'a str,
    pub period: i64,
    pub amount: i64,
}

pub fn sum_usage<'j>(account: &'j str, entries: &[&'j Entry]) -> Result<Vec<UsageDelta<'j>>> {
    let mut sums = BTreeMap::<(&str, i64), i128>::new();
    for (grant, period, amount) in entries.iter().flat_map(|entry| &entry.parts) {
        *sums.entry((grant, *period)).or_default() += i128::from(*amount);
    }
    let to_delta = |((grant, period), sum)| match i64::try_from(sum) {
        Ok(amount) => Ok(UsageDelta {
            account,
            grant,
            period,
            amount,
        }),
        Err(_) => Err(Error::account(format!(
            "the sum {sum} for grant '{grant}' overflows i64"
        ))),
    };
    sums.into_iter().map(to_delta).collect()
}
