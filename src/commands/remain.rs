//! `QUOTA.REMAIN*`: commands on one balance. `REMAINDECR` and `REMAINGET` also accept an account.

use quota_core::account::SpendKind;
use quota_core::counter::CounterOperation;
use quota_core::time::Seconds;
use quota_core::{Error, Result};

use super::base_specs;
use super::common::{self, CounterRequest};
use crate::args::Args;
use crate::server::{Arg, Call, Command, Event, Keys, Read, Spec, Write};
use crate::store::reconcile_hints::HintReason;
use crate::store::{account, counter};

const ARGS: &[Arg] = &[Arg::key(c"key"), Arg::integer(c"n"), common::ONCE];

pub struct Decr;

impl Command for Decr {
    const SPEC: Spec = Spec {
        name: c"quota.remaindecr",
        summary: c"Debits n from a balance. Returns -1 if the key is missing, -2 if the balance is insufficient.",
        args: ARGS, ..base_specs::COUNTER_WRITE
    };
    type Access = Write;
    type Request<'a> = CounterRequest;

    fn parse(args: &mut Args) -> Result<CounterRequest> {
        CounterRequest::parse(args, Self::SPEC.name, CounterOperation::Debit, None)
    }

    fn run(call: &mut Call<Write>, debit: &CounterRequest) -> Result<()> {
        if call.key(0)?.is_module_type() {
            debit_account(call, debit)
        } else {
            debit.run(call, common::reply_value_or_code)
        }
    }
}

#[inline(never)]
fn debit_account(call: &mut Call<Write>, debit: &CounterRequest) -> Result<()> {
    const EVENT: &Event = &Event::for_module(Decr::SPEC.name);
    if debit.once.is_some() {
        account::get(call.key(0)?)?;
        return Err(Error::Invalid(
            "ONCE is not supported on an account: use QUOTA.CHARGE with an id",
        ));
    }
    call.skip_ping();
    let request = account::SpendArguments {
        kind: SpendKind::Debit,
        amounts: [debit.leg.n].into(),
        id: b"",
        labels: None,
    };
    account::spend(call, EVENT, &request, common::reply_value_or_code)
}

pub struct Incr;

impl Command for Incr {
    const SPEC: Spec = Spec {
        name: c"quota.remainincr",
        summary: c"Credits n to an existing balance. Returns nil if the key is missing.",
        args: ARGS,
        ..base_specs::COUNTER_WRITE
    };
    type Access = Write;
    type Request<'a> = CounterRequest;

    fn parse(args: &mut Args) -> Result<CounterRequest> {
        CounterRequest::parse(args, Self::SPEC.name, CounterOperation::Credit, None)
    }

    fn run(call: &mut Call<Write>, credit: &CounterRequest) -> Result<()> {
        // A credit can leave a balance of -1, so a missing key replies nil instead.
        credit.run(call, |reply, _, balance| {
            _ = reply.integer_or_nil(balance.first().copied())
        })
    }
}

pub struct Set {
    balance: i64,
    only_if_missing: bool,
    ttl: Option<Seconds>,
}

impl Command for Set {
    const SPEC: Spec = Spec {
        name: c"quota.remainset",
        summary: c"Sets a balance, or with NX only a missing one. Returns the resulting balance.",
        keys: Keys::First,
        args: &[
            Arg::key(c"key"),
            Arg::integer(c"balance"),
            Arg::flag(c"nx", c"NX").optional(),
            Arg::integer(c"seconds").with_token(c"EX").optional(),
        ],
        ..base_specs::COUNTER_WRITE
    };
    type Access = Write;
    type Request<'a> = Self;

    fn parse(args: &mut Args) -> Result<Self> {
        args.key("key")?;
        let (balance, mut nx, mut ttl) = (args.integer("balance")?, None, None);
        while args.option("NX", &mut nx, |_| Ok(()))?
            || args.option("EX", &mut ttl, Args::seconds)?
        {}
        Ok(Self {
            balance,
            only_if_missing: nx.is_some(),
            ttl,
        })
    }

    fn run(call: &mut Call<Write>, set: &Self) -> Result<()> {
        let balance = counter::set_balance(call, set.balance, set.only_if_missing, set.ttl)?;
        call.reply().integer(balance);
        Ok(())
    }
}

pub struct Get;

impl Command for Get {
    const SPEC: Spec = Spec {
        name: c"quota.remainget",
        summary:
            c"Returns a balance or an account's available credit, or nil if the key is missing.",
        ..base_specs::COUNTER_READ
    };
    type Access = Read;
    type Request<'a> = ();

    fn parse(args: &mut Args) -> Result<()> {
        args.key("key")
    }

    fn run(call: &mut Call<Read>, (): &()) -> Result<()> {
        let key = call.key(0)?;
        call.reply().integer_or_nil(if key.is_module_type() {
            account::add_reconcile_hint(key, HintReason::Read)?;
            account::get_available(call)?
        } else {
            key.integer()?
        });
        Ok(())
    }
}
