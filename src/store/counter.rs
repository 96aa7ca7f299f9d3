//! A counter is a plain string that holds a signed 64-bit integer, compatible with `INCRBY`.

use std::ffi::CStr;

use quota_core::codec::Buffer;
use quota_core::counter::{CounterDecision, CounterOperation};
use quota_core::receipt::Request;
use quota_core::time::Seconds;
use quota_core::{Amount, Outcome, Result, Values};

use crate::server::{Call, Edit, Plan, Write};

/// An amount to apply to one counter. Leg `i` applies to the call's key `i`.
#[derive(Clone, Copy)]
pub struct Leg {
    pub n: Amount,
    pub operation: CounterOperation,
    /// The TTL to set on a write if the counter has none.
    pub ttl: Option<Seconds>,
}

/// The `ONCE` option: the call's last key stores a receipt for `command` that expires after `ttl`.
#[derive(Clone, Copy)]
pub struct Once {
    pub command: &'static CStr,
    pub ttl: Seconds,
}

impl Leg {
    pub fn new(n: Amount, operation: CounterOperation) -> Self {
        Self {
            n,
            operation,
            ttl: None,
        }
    }
}

/// Applies all legs or none, unless a receipt shows that the call is a retry. Unless the call is
/// rejected, `values` receives each counter's resulting value. An error takes precedence over a
/// rejection.
#[inline(always)]
pub fn apply(
    call: &mut Call<Write>,
    legs: &[Leg],
    once: Option<Once>,
    values: &mut Values,
) -> Result<Outcome> {
    let result = match once {
        None => apply_without_receipt(call, legs, values),
        Some(once) => apply_once(call, legs, once, values),
    };
    call.record_outcome(&result);
    result
}

#[inline(always)]
fn apply_without_receipt(
    call: &mut Call<Write>,
    legs: &[Leg],
    values: &mut Values,
) -> Result<Outcome> {
    call.skip_ping();
    let mut plan = Plan::new();
    let outcome = decide(call, legs, &mut plan, values)?;
    if outcome == Outcome::Done {
        call.commit(&plan)?;
    }
    Ok(outcome)
}

fn apply_once(
    call: &mut Call<Write>,
    legs: &[Leg],
    once: Once,
    values: &mut Values,
) -> Result<Outcome> {
    let requested = call
        .keys()
        .iter()
        .zip(legs)
        .map(|(key, leg)| (key.name(), leg.n));
    let request = Request::new(once.command.to_bytes(), requested);
    if let Some(original_values) = call
        .key(legs.len())?
        .with_string(|receipt| request.replay(receipt))?
    {
        *values = original_values?;
        return Ok(Outcome::Repeated);
    }
    let mut receipt = Buffer::new();
    let mut plan = Plan::new();
    let outcome = decide(call, legs, &mut plan, values)?;
    if outcome == Outcome::Done {
        request.encode(values, &mut receipt);
        plan.push((
            legs.len(),
            Edit::Set {
                value: &receipt,
                expiry: Some(once.ttl.after(call.now())),
            },
        ));
        call.commit(&plan)?;
    }
    Ok(outcome)
}

#[inline(always)]
fn decide(
    call: &Call<Write>,
    legs: &[Leg],
    plan: &mut Plan,
    values: &mut Values,
) -> Result<Outcome> {
    let mut outcome = Outcome::Done;
    for (index, (key, leg)) in call.keys().iter().zip(legs).enumerate() {
        let stored = key.integer()?;
        match leg.operation.decide(leg.n, stored)? {
            CounterDecision::Accept {
                value,
                is_changed: changes,
            } => {
                values.push(value);
                if changes {
                    let expiry = leg
                        .ttl
                        .filter(|_| key.expiry().is_none())
                        .map(|ttl| ttl.after(call.now()));
                    plan.push((
                        index,
                        Edit::Count {
                            from: stored.unwrap_or(0),
                            to: value,
                            expiry,
                        },
                    ));
                }
            }
            CounterDecision::Reject(reason) if outcome == Outcome::Done => {
                outcome = Outcome::Rejected { leg: index, reason }
            }
            CounterDecision::Reject(_) => {}
        }
    }
    Ok(outcome)
}

/// Sets a balance, and returns the resulting value. An unchanged value is not rewritten.
pub fn set_balance(
    call: &mut Call<Write>,
    balance: i64,
    only_if_missing: bool,
    ttl: Option<Seconds>,
) -> Result<i64> {
    let stored = call.key(0)?.integer()?;
    if let Some(existing) = stored.filter(|_| only_if_missing) {
        return Ok(existing);
    }
    let (mut digits, expiry) = (itoa::Buffer::new(), ttl.map(|ttl| ttl.after(call.now())));
    let edit = match stored == Some(balance) {
        true => expiry.map(Edit::Expire),
        false => Some(Edit::Set {
            value: digits.format(balance).as_bytes(),
            expiry,
        }),
    };
    call.commit(edit.map(|edit| (0, edit)).as_slice())?;
    call.record_outcome(&Ok(Outcome::Done));
    Ok(balance)
}
