//! Argument parsers and replies that several command families share.

use std::ffi::CStr;
use std::slice;

use quota_core::account::Labels;
use quota_core::counter::CounterOperation;
use quota_core::protocol::{MAX_LEGS, MAX_REPLY_ITEMS};
use quota_core::{Amount, Error, Outcome, Result, Values};

use crate::args::Args;
use crate::server::{Arg, Call, Reply, Write};
use crate::store::counter::{self, Leg, Once};

pub const TOO_MANY_LEGS: Error = Error::TooMany("legs", MAX_LEGS);

pub const ONCE: Arg = Arg::block(c"once", &[Arg::key(c"receipt"), Arg::integer(c"seconds")])
    .with_token(c"ONCE")
    .optional();

/// `[ONCE receipt seconds]`
#[inline(always)]
pub fn parse_once(args: &mut Args, command: &'static CStr) -> Result<Option<Once>> {
    let mut once = None;
    while args.option("ONCE", &mut once, |args| {
        args.key("receipt")?;
        Ok(Once {
            command,
            ttl: args.seconds()?,
        })
    })? {}
    Ok(once)
}

/// Validates the id of a request without labels. If labels were used as the id, every later call
/// with the same labels would be a free replay.
#[inline(always)]
pub fn check_unlabeled_id(id: &[u8]) -> Result<()> {
    if Labels::is_json_object(id) {
        return Err(Error::Syntax(
            "the id is missing before the labels; an id that is a JSON object needs labels after it",
        ));
    }
    Ok(())
}

/// Parses the `count` argument of a command that lists entries or key names.
pub fn parse_count(args: &mut Args) -> Result<usize> {
    args.integer_in_range("count", 1..=MAX_REPLY_ITEMS as i64)
}

/// A request on a single counter.
pub struct CounterRequest {
    pub leg: Leg,
    pub once: Option<Once>,
}

impl CounterRequest {
    /// Parses `key n [ONCE receipt seconds]`. If `default` is set, `n` is optional.
    #[inline(always)]
    pub fn parse(
        args: &mut Args,
        command: &'static CStr,
        operation: CounterOperation,
        default: Option<Amount>,
    ) -> Result<Self> {
        args.key("key")?;
        // The key specification declares argument 4 as the receipt, so `n` cannot be omitted here.
        if args.consume_token("ONCE") {
            return Err(Error::Syntax("n must come before ONCE"));
        }
        let n = default
            .filter(|_| args.remaining() == 0)
            .map_or_else(|| args.amount("n"), Ok)?;
        Ok(Self {
            leg: Leg::new(n, operation),
            once: parse_once(args, command)?,
        })
    }

    #[inline(always)]
    pub fn run(
        &self,
        call: &mut Call<Write>,
        reply: impl FnOnce(Reply, Outcome, &[i64]),
    ) -> Result<()> {
        let mut values = Values::new();
        let outcome = counter::apply(call, slice::from_ref(&self.leg), self.once, &mut values)?;
        reply(call.reply(), outcome, &values);
        Ok(())
    }
}

/// Replies with the single leg's value, or with its rejection code.
#[inline(always)]
pub fn reply_value_or_code(reply: Reply, outcome: Outcome, values: &[i64]) {
    match outcome {
        Outcome::Rejected { reason, .. } => reply.integer(reason.code_and_value().0),
        _ => reply.integer_or_nil(values.first().copied()),
    };
}

/// Replies with a status, followed by each leg's value, or by the rejected leg's number and value.
#[inline]
pub fn reply_outcome(reply: Reply, outcome: Outcome, values: &[i64]) {
    if let Outcome::Rejected { leg, reason } = outcome {
        let (code, value) = reason.code_and_value();
        reply
            .array(3)
            .integer(code)
            .count(leg.saturating_add(1))
            .integer(value);
    } else {
        reply_integer_array(reply, (outcome == Outcome::Repeated).into(), values);
    }
}

#[inline]
pub fn reply_integer_array(reply: Reply, first: i64, rest: &[i64]) {
    let reply = reply.array(rest.len().saturating_add(1)).integer(first);
    rest.iter().copied().fold(reply, Reply::integer);
}
