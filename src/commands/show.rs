//! `QUOTA.SHOW`: an account as a map.

use quota_core::Result;
use quota_core::account::{Grant, GrantState, Journaling, Phase, Summary};
use quota_core::protocol::{Encode, MAX_REPLY_ITEMS};
use quota_core::time::NEVER;

use super::base_specs;
use crate::args::Args;
use crate::server::{Arg, Call, Command, Read, Reply, Spec};
use crate::store::account;
use crate::store::reconcile_hints::HintReason;

const DEFAULT_LIMIT: usize = 100;

pub struct Show;

impl Command for Show {
    const SPEC: Spec = Spec {
        name: c"quota.show",
        summary: c"Returns an account with its grants and holds, or nil if the key is missing.",
        complexity: c"O(N+M) for N grants and M listed holds",
        args: &[
            Arg::key(c"account"),
            Arg::integer(c"n").with_token(c"LIMIT").optional(),
        ],
        ..base_specs::ACCOUNT_READ
    };
    type Access = Read;
    type Request<'a> = usize;

    fn parse(args: &mut Args) -> Result<usize> {
        args.key("account")?;
        let mut limit = None;
        while args.option("LIMIT", &mut limit, |args| {
            args.integer_in_range("LIMIT", 1..=MAX_REPLY_ITEMS as i64)
        })? {}
        Ok(limit.unwrap_or(DEFAULT_LIMIT))
    }

    fn run(call: &mut Call<Read>, limit: &usize) -> Result<()> {
        account::add_reconcile_hint(call.key(0)?, HintReason::Read)?;
        match account::get(call.key(0)?)? {
            Some(account) => reply_account(call.reply(), &account.summary(call.now(), *limit)),
            None => _ = call.reply().nil(),
        }
        Ok(())
    }
}

fn reply_account(reply: Reply, account: &Summary) {
    let settings = account.settings;
    let fields = [
        ("balance", account.balance),
        ("held", account.held),
        ("available", account.available),
        ("journal", (settings.journaling != Journaling::Off).into()),
        ("remember", settings.id_retention.get()),
        ("idle", settings.idle_timeout.map_or(0, |idle| idle.get())),
        ("grant_count", account.grant_count as i64),
        ("hold_count", account.hold_count as i64),
        ("id_count", account.id_count as i64),
        ("entry_count", account.entry_count as i64),
    ];
    reply.map(fields.len().saturating_add(5));
    for (name, value) in fields {
        reply.bytes(name).integer(value);
    }
    reply.bytes("grants").array(account.grants.len());
    account
        .grants
        .iter()
        .for_each(|(grant, state)| reply_grant(reply, grant, state));
    reply.bytes("holds").array(account.holds.len());
    for hold in &account.holds {
        reply.map(4).bytes("id").bytes(hold.id);
        reply.bytes("amount").integer(hold.amount);
        reply.bytes("ttl_ms").integer(hold.ttl_ms);
        reply.bytes("kept").integer(hold.retained);
    }
    reply.bytes("debt").integer(account.debt);
    reply.bytes("kept").integer(account.retained);
    account.alerts.encode(&mut reply.bytes("alerts"));
}

fn reply_grant(reply: Reply, grant: &Grant, state: &GrantState) {
    let time = |time| Some(time).filter(|time| !matches!(*time, 0 | NEVER));
    let fields = [
        ("total", Some(grant.total.get())),
        ("used", Some(state.used)),
        ("period", Some(state.period.start)),
        (
            "renews",
            Some(state.period.end).filter(|end| *end < grant.until),
        ),
        ("live", Some((state.phase == Phase::Live).into())),
        ("from", time(grant.from)),
        ("until", time(grant.until)),
        ("priority", Some(grant.priority.into())),
        ("version", Some(grant.version.get())),
    ];
    reply
        .map(fields.len().saturating_add(7))
        .bytes("name")
        .bytes(&*grant.name);
    for (name, value) in fields {
        reply.bytes(name).integer_or_nil(value);
    }
    match grant.schedule() {
        Some(schedule) => reply
            .bytes("every")
            .bytes(schedule.every.to_string())
            .bytes("zone")
            .bytes(schedule.zone_label()),
        None => reply.bytes("every").nil().bytes("zone").nil(),
    };
    reply.bytes("soft").integer(grant.is_soft.into());
    reply.bytes("rollover").integer(grant.max_rollover().get());
    reply.bytes("carried").integer(state.carried.get());
    match grant.scope() {
        Some(scope) => reply.bytes("scope").bytes(scope),
        None => reply.bytes("scope").nil(),
    };
}
