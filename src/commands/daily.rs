//! `QUOTA.DAILY*`: a counter with an optional cap and a mandatory TTL.

use quota_core::counter::{self, CounterOperation};
use quota_core::time::Seconds;
use quota_core::{Error, Result};

use super::base_specs;
use super::common::{self, CounterRequest};
use crate::args::Args;
use crate::server::{Arg, Call, Command, Keys, Read, Spec, Write};
use crate::store::counter::Leg;

pub struct Incr;

impl Command for Incr {
    const SPEC: Spec = Spec {
        name: c"quota.dailyincr",
        summary: c"Increments an expiring counter by n. Returns -2 if it would exceed the cap.",
        keys: Keys::First,
        args: &[
            Arg::key(c"key"),
            Arg::integer(c"n"),
            Arg::integer(c"cap").with_token(c"LIMIT").optional(),
            Arg::integer(c"seconds").with_token(c"EX").optional(),
        ],
        ..base_specs::COUNTER_WRITE
    };
    type Access = Write;
    type Request<'a> = CounterRequest;

    fn parse(args: &mut Args) -> Result<CounterRequest> {
        args.key("key")?;
        let (n, mut cap, mut ttl) = (args.amount("n")?, None, None);
        while args.option("LIMIT", &mut cap, |args| args.amount("cap"))?
            || args.option("EX", &mut ttl, Args::seconds)?
        {}
        if args.consume_token("ONCE") {
            return Err(Error::Syntax(
                "a daily count takes no ONCE: use an account with a daily grant",
            ));
        }
        let leg = Leg {
            n,
            operation: CounterOperation::CountUp { cap },
            ttl: ttl.or(Some(Seconds::TWO_DAYS)),
        };
        Ok(CounterRequest { leg, once: None })
    }

    fn run(call: &mut Call<Write>, increment: &CounterRequest) -> Result<()> {
        increment.run(call, common::reply_value_or_code)
    }
}

pub struct Get;

impl Command for Get {
    const SPEC: Spec = Spec {
        name: c"quota.dailyget",
        summary: c"Returns a daily counter, or 0 if the key is missing.",
        ..base_specs::COUNTER_READ
    };
    type Access = Read;
    type Request<'a> = ();

    fn parse(args: &mut Args) -> Result<()> {
        args.key("key")
    }

    fn run(call: &mut Call<Read>, (): &()) -> Result<()> {
        call.reply()
            .integer(counter::count(call.key(0)?.integer()?));
        Ok(())
    }
}
