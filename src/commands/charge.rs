//! `QUOTA.CHARGE`, `RESERVE`, `RELEASE`, `SETTLE` and `REFUND`: idempotent spending on accounts.

use quota_core::account::{Labels, SpendKind};
use quota_core::protocol::{MAX_ID_BYTES, MAX_LEGS};
use quota_core::{Amount, Error, Result};
use smallvec::SmallVec;

use super::{base_specs, common};
use crate::args::Args;
use crate::server::{Arg, Call, Command, Event, Keys, Spec, Write};
use crate::store::account::{self, SpendArguments};

const ID: Arg = Arg::string(c"id");
const LEGS: Arg = Arg::block(c"leg", &[Arg::key(c"account"), Arg::integer(c"n")]).repeated();
const LABELS: Arg = Arg::string(c"labels").optional();

pub struct Charge;

impl Command for Charge {
    const SPEC: Spec = Spec {
        name: c"quota.charge",
        summary: c"Debits n from each account if it is available. Idempotent per id.",
        complexity: c"O(1) for each account and each grant that pays",
        arity: -4,
        keys: Keys::Range {
            step: 2,
            trailing: 2,
        },
        args: &[LEGS, ID, LABELS],
        ..base_specs::ACCOUNT_WRITE
    };
    type Access = Write;
    type Request<'a> = SpendArguments<'a>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<SpendArguments<'a>> {
        parse_with_labels(args, SpendKind::Charge, "n")
    }

    fn run(call: &mut Call<Write>, request: &SpendArguments) -> Result<()> {
        run::<Self>(call, request)
    }
}

pub struct Reserve;

impl Command for Reserve {
    const SPEC: Spec = Spec {
        name: c"quota.reserve",
        summary: c"Holds at least n on each account under an id, for at least the given seconds.",
        complexity: c"O(log(N)) per account, for N holds",
        arity: -5,
        keys: Keys::Range {
            step: 2,
            trailing: 3,
        },
        args: &[
            LEGS,
            ID,
            Arg::integer(c"seconds"),
            Arg::string(c"upto-or-labels").optional(),
        ],
        ..Charge::SPEC
    };
    type Access = Write;
    type Request<'a> = SpendArguments<'a>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<SpendArguments<'a>> {
        let has_option = args.remaining() % 2 == 1;
        let is_option = |last: &[u8]| {
            last.eq_ignore_ascii_case(b"UPTO") || last.trim_ascii_start().starts_with(b"{")
        };
        if has_option && !args.last().is_some_and(is_option) {
            return Err(Error::Syntax(
                "each account needs an amount, and then come the id, the seconds and perhaps UPTO or labels",
            ));
        }
        if !has_option && args.last().is_some_and(is_option) {
            return Err(Error::Syntax(
                "the seconds must precede UPTO or labels; to give both, use the label \"$upto\":true",
            ));
        }
        let mut request = parse_up_to_id(
            args,
            SpendKind::Charge,
            Some("n"),
            if has_option { 3 } else { 2 },
        )?;
        let seconds = args.seconds()?;
        let has_flag = args.consume_token("UPTO");
        if has_option && !has_flag {
            request.labels = Some(args.labels(SpendKind::Reserve(seconds))?);
        } else {
            common::check_unlabeled_id(request.id)?;
        }
        request.kind = match has_flag || request.labels.is_some_and(Labels::is_upto) {
            true if request.amounts.len() > 1 => {
                return Err(Error::Syntax("UPTO takes one account"));
            }
            true => SpendKind::ReserveUpTo(seconds),
            false => SpendKind::Reserve(seconds),
        };
        Ok(request)
    }

    fn run(call: &mut Call<Write>, request: &SpendArguments) -> Result<()> {
        run::<Self>(call, request)
    }
}

pub struct Release;

impl Command for Release {
    const SPEC: Spec = Spec {
        name: c"quota.release",
        summary: c"Releases an id's holds as if they had expired.",
        arity: -3,
        flags: "fast",
        keys: Keys::Range {
            step: 1,
            trailing: 1,
        },
        args: &[Arg::key(c"account").repeated(), ID],
        ..Reserve::SPEC
    };
    type Access = Write;
    type Request<'a> = SpendArguments<'a>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<SpendArguments<'a>> {
        let request = parse_up_to_id(args, SpendKind::Release, None, 1)?;
        common::check_unlabeled_id(request.id).map(|()| request)
    }

    fn run(call: &mut Call<Write>, request: &SpendArguments) -> Result<()> {
        run::<Self>(call, request)
    }
}

pub struct Settle;

impl Command for Settle {
    const SPEC: Spec = Spec {
        name: c"quota.settle",
        summary: c"Releases an id's holds and debits each cost in full, into debt if necessary.",
        complexity: c"O(log(N)) per account, for N holds, and O(1) for each grant that pays",
        args: &[
            Arg::block(c"leg", &[Arg::key(c"account"), Arg::integer(c"cost")]).repeated(),
            ID,
            LABELS,
        ],
        ..Charge::SPEC
    };
    type Access = Write;
    type Request<'a> = SpendArguments<'a>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<SpendArguments<'a>> {
        parse_with_labels(args, SpendKind::Settle, "cost")
    }

    fn run(call: &mut Call<Write>, request: &SpendArguments) -> Result<()> {
        run::<Self>(call, request)
    }
}

pub struct Refund;

impl Command for Refund {
    const SPEC: Spec = Spec {
        name: c"quota.refund",
        summary: c"Refunds up to the amount charged under an id. Idempotent per id.",
        ..Charge::SPEC
    };
    type Access = Write;
    type Request<'a> = SpendArguments<'a>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<SpendArguments<'a>> {
        parse_with_labels(args, SpendKind::Refund, "n")
    }

    fn run(call: &mut Call<Write>, request: &SpendArguments) -> Result<()> {
        run::<Self>(call, request)
    }
}

/// `account amount [account amount ...] id [labels]`
#[inline(always)]
fn parse_with_labels<'a>(
    args: &mut Args<'a>,
    kind: SpendKind,
    amount: &'static str,
) -> Result<SpendArguments<'a>> {
    let has_labels = args.remaining().is_multiple_of(2);
    let mut request = parse_up_to_id(args, kind, Some(amount), if has_labels { 2 } else { 1 })?;
    if has_labels {
        request.labels = Some(args.labels(kind)?);
    } else {
        common::check_unlabeled_id(request.id)?;
    }
    Ok(request)
}

/// Parses `account [amount] ... id`. `trailing` counts the arguments after the legs, including the
/// id.
#[inline(always)]
fn parse_up_to_id<'a>(
    args: &mut Args<'a>,
    kind: SpendKind,
    amount: Option<&'static str>,
    trailing: usize,
) -> Result<SpendArguments<'a>> {
    let mut amounts = SmallVec::new();
    while amounts.is_empty() || args.remaining() > trailing {
        if amounts.len() == MAX_LEGS {
            return Err(common::TOO_MANY_LEGS);
        }
        args.key("account")?;
        amounts.push(amount.map_or(Ok(Amount::ZERO), |name| args.amount(name))?);
    }
    Ok(SpendArguments {
        kind,
        amounts,
        id: args.bytes("id", MAX_ID_BYTES)?,
        labels: None,
    })
}

#[inline(always)]
fn run<C: Command>(call: &mut Call<Write>, request: &SpendArguments) -> Result<()> {
    let event = const { &Event::for_module(C::SPEC.name) };
    account::spend(call, event, request, common::reply_outcome)
}
