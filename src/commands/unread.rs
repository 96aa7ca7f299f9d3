//! `UNREAD.INCR`, `DECR` and `GET`: a counter that saturates at zero.

use quota_core::counter::{self, CounterOperation};
use quota_core::{Amount, Result};

use super::base_specs;
use super::common::{self, CounterRequest};
use crate::args::Args;
use crate::server::{Arg, Call, Command, Read, Spec, Write};
use crate::store::inbox;

pub struct Incr;

impl Command for Incr {
    const SPEC: Spec = Spec {
        name: c"unread.incr",
        summary: c"Increments an unread count by n, or by 1.",
        arity: -2,
        args: &[
            Arg::key(c"key"),
            Arg::block(c"amount", &[Arg::integer(c"n"), common::ONCE]).optional(),
        ],
        ..base_specs::COUNTER_WRITE
    };
    type Access = Write;
    type Request<'a> = CounterRequest;

    fn parse(args: &mut Args) -> Result<CounterRequest> {
        CounterRequest::parse(
            args,
            Self::SPEC.name,
            CounterOperation::CountUp { cap: None },
            Some(Amount::ONE),
        )
    }

    fn run(call: &mut Call<Write>, increment: &CounterRequest) -> Result<()> {
        increment.run(call, common::reply_value_or_code)
    }
}

pub struct Decr;

impl Command for Decr {
    const SPEC: Spec = Spec {
        name: c"unread.decr",
        summary: c"Decrements an unread count by n, or by 1, saturating at 0.",
        ..Incr::SPEC
    };
    type Access = Write;
    type Request<'a> = CounterRequest;

    fn parse(args: &mut Args) -> Result<CounterRequest> {
        CounterRequest::parse(
            args,
            Self::SPEC.name,
            CounterOperation::CountDown,
            Some(Amount::ONE),
        )
    }

    fn run(call: &mut Call<Write>, decrement: &CounterRequest) -> Result<()> {
        decrement.run(call, common::reply_value_or_code)
    }
}

pub struct Get;

impl Command for Get {
    const SPEC: Spec = Spec {
        name: c"unread.get",
        summary: c"Returns an unread count or the total of an inbox, or 0 if missing.",
        ..base_specs::COUNTER_READ
    };
    type Access = Read;
    type Request<'a> = ();

    fn parse(args: &mut Args) -> Result<()> {
        args.key("key")
    }

    fn run(call: &mut Call<Read>, (): &()) -> Result<()> {
        let key = call.key(0)?;
        call.reply().integer(if key.is_hash() {
            inbox::total(call)?
        } else {
            counter::count(key.integer()?)
        });
        Ok(())
    }
}
