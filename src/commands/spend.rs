//! `QUOTA.SPEND`: an atomic debit of several balances.

use quota_core::counter::CounterOperation;
use quota_core::protocol::MAX_LEGS;
use quota_core::{Error, Result, Values};
use smallvec::SmallVec;

use super::{base_specs, common};
use crate::args::Args;
use crate::server::{Arg, Call, Command, Spec, Write};
use crate::store::counter::{self, Leg, Once};

const LEG: &[Arg] = &[Arg::key(c"key"), Arg::integer(c"n")];

pub struct Spend {
    legs: SmallVec<Leg, 4>,
    once: Option<Once>,
}

impl Command for Spend {
    const SPEC: Spec = Spec {
        name: c"quota.spend",
        summary: c"Atomically debits several balances.",
        complexity: c"O(1) per leg",
        args: &[
            Arg::block(c"leg", LEG),
            Arg::block(c"more", LEG)
                .with_token(c"AND")
                .optional()
                .repeated(),
            common::ONCE,
        ],
        ..base_specs::COUNTER_WRITE
    };
    type Access = Write;
    type Request<'a> = Self;

    #[inline(always)]
    fn parse(args: &mut Args) -> Result<Self> {
        let mut spend = Self {
            legs: SmallVec::new(),
            once: None,
        };
        while spend.legs.is_empty() || args.consume_token("AND") {
            if spend.legs.len() == MAX_LEGS {
                return Err(common::TOO_MANY_LEGS);
            }
            args.key("key")?;
            spend
                .legs
                .push(Leg::new(args.amount("n")?, CounterOperation::Debit));
        }
        spend.once = common::parse_once(args, Self::SPEC.name)?;
        if args.consume_token("AND") {
            Err(Error::Syntax("ONCE must come last"))
        } else if spend.once.is_none() && args.remaining() >= 2 {
            Err(Error::Syntax("expected AND before the next key"))
        } else {
            Ok(spend)
        }
    }

    fn run(call: &mut Call<Write>, spend: &Self) -> Result<()> {
        let mut values = Values::new();
        let outcome = counter::apply(call, &spend.legs, spend.once, &mut values)?;
        common::reply_outcome(call.reply(), outcome, &values);
        Ok(())
    }
}
