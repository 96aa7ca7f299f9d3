//! `QUOTA.MCHARGE` and `MSETTLE`: batches of independent charges or settlements.

use quota_core::account::SpendKind;
use quota_core::protocol::{MAX_BATCH_SIZE, MAX_ID_BYTES};
use quota_core::{Error, Result};

use super::common;
use crate::args::Args;
use crate::server::{Arg, Call, Command, Event, Keys, Spec, Write};
use crate::store::batch::{self, Item};

const ACCOUNT: Arg = Arg::key(c"account");
const ID: Arg = Arg::string(c"id");
const LABELS: Arg = Arg::string(c"labels");

pub struct Charges;

impl Command for Charges {
    const SPEC: Spec = Spec {
        name: c"quota.mcharge",
        summary: c"Applies independent charges in order. Returns a status and a value for each.",
        complexity: c"O(N) for N charges",
        since: c"0.3.0",
        arity: -5,
        flags: "deny-oom",
        acl_categories: c"write slow",
        keys: Keys::Repeatable {
            step: 4,
            trailing: 3,
        },
        args: &[Arg::block(c"charge", &[ACCOUNT, Arg::integer(c"n"), ID, LABELS]).repeated()],
    };
    type Access = Write;
    type Request<'a> = Vec<Item<'a>>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<Vec<Item<'a>>> {
        parse(args, SpendKind::Charge, "n")
    }

    fn run(call: &mut Call<Write>, items: &Vec<Item>) -> Result<()> {
        const EVENT: &Event = &Event::for_module(Charges::SPEC.name);
        run(call, EVENT, SpendKind::Charge, items)
    }
}

pub struct Settlements;

impl Command for Settlements {
    const SPEC: Spec = Spec {
        name: c"quota.msettle",
        summary:
            c"Applies independent settlements in order. Returns a status and a value for each.",
        complexity: c"O(N) for N settlements",
        args: &[
            Arg::block(c"settlement", &[ACCOUNT, Arg::integer(c"cost"), ID, LABELS]).repeated(),
        ],
        ..Charges::SPEC
    };
    type Access = Write;
    type Request<'a> = Vec<Item<'a>>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<Vec<Item<'a>>> {
        parse(args, SpendKind::Settle, "cost")
    }

    fn run(call: &mut Call<Write>, items: &Vec<Item>) -> Result<()> {
        const EVENT: &Event = &Event::for_module(Settlements::SPEC.name);
        run(call, EVENT, SpendKind::Settle, items)
    }
}

fn parse<'a>(args: &mut Args<'a>, kind: SpendKind, amount: &'static str) -> Result<Vec<Item<'a>>> {
    let count = args.remaining() / 4;
    if !args.remaining().is_multiple_of(4) {
        return Err(Error::Syntax(
            "each call needs an account, an amount, an id and labels, which may be empty",
        ));
    }
    if count > MAX_BATCH_SIZE {
        return Err(Error::TooMany("calls in a batch", MAX_BATCH_SIZE));
    }
    let mut items = Vec::with_capacity(count);
    for number in 1..=count {
        items.push(parse_item(args, kind, amount).inspect_err(|_| args.set_error_item(number))?);
    }
    Ok(items)
}

#[inline(always)]
fn parse_item<'a>(args: &mut Args<'a>, kind: SpendKind, amount: &'static str) -> Result<Item<'a>> {
    args.key("account")?;
    let amount = args.amount(amount)?;
    let id = args.bytes("id", MAX_ID_BYTES)?;
    let labels = if args.consume_token("") {
        common::check_unlabeled_id(id)?;
        None
    } else {
        Some(args.labels(kind)?)
    };
    Ok(Item { amount, id, labels })
}

fn run(
    call: &mut Call<Write>,
    event: &'static Event,
    kind: SpendKind,
    items: &[Item],
) -> Result<()> {
    let results = batch::spend(call, event, kind, items)?;
    if results.iter().all(|(status, _)| *status < 0) {
        call.skip_ping();
    }
    let reply = call.reply().array(results.len().saturating_mul(2));
    for (status, value) in results {
        reply.integer(status).integer(value);
    }
    Ok(())
}
