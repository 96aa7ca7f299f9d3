//! `QUOTA.OPEN`, `LOAD`, `CLOSE` and `GRANT`: creating and closing accounts, and upserting grants.

use quota_core::account::{
    self as core_account, Account, ChangeBuilder, GrantSpec, LoadOptions, OpenOptions,
    RequestContext,
};
use quota_core::protocol::{MAX_NAME_BYTES, MAX_SCOPE_BYTES};
use quota_core::schedule::Interval;
use quota_core::time::Seconds;
use quota_core::{Error, Outcome, RejectionReason, Result};

use super::{base_specs, common};
use crate::args::Args;
use crate::server::{Arg, Call, Command, Event, Spec, Write};
use crate::store::account;
use crate::store::reconcile_hints::HintReason;

const REMEMBER: Arg = Arg::integer(c"seconds").with_token(c"REMEMBER").optional();
const IDLE: Arg = Arg::integer(c"seconds").with_token(c"IDLE").optional();
const THRESHOLDS: &[Arg] = &[
    Arg::integer(c"count"),
    Arg::integer(c"threshold").optional().repeated(),
];
const ALERTS: Arg = Arg::block(c"alerts", THRESHOLDS)
    .with_token(c"ALERTS")
    .optional();

pub struct Open;

impl Command for Open {
    const SPEC: Spec = Spec {
        name: c"quota.open",
        summary: c"Creates an account, or updates the given settings of an existing one.",
        args: &[
            Arg::key(c"account"),
            Arg::flag(c"journal", c"JOURNAL").optional(),
            REMEMBER,
            IDLE,
            ALERTS,
        ],
        ..base_specs::ACCOUNT_WRITE
    };
    type Access = Write;
    type Request<'a> = OpenOptions;

    fn parse(args: &mut Args) -> Result<OpenOptions> {
        args.key("account")?;
        let mut options = OpenOptions::default();
        let mut journal = None;
        while args.option("JOURNAL", &mut journal, |_| Ok(()))?
            || parse_setting(args, &mut options.id_retention, &mut options.idle_timeout)?
            || args.option("ALERTS", &mut options.alerts, Args::thresholds)?
        {}
        options.journal = journal.is_some();
        Ok(options)
    }

    fn run(call: &mut Call<Write>, options: &OpenOptions) -> Result<()> {
        const EVENT: &Event = &Event::for_module(Open::SPEC.name);
        let mut has_changed = false;
        run(call, EVENT, |account, context, builder| {
            core_account::open(account, options, context, builder)
                .inspect(|outcome| has_changed = *outcome == Outcome::Done)
        })?;
        // This journals nothing, and SQL may have a lost account to merge.
        if has_changed {
            account::add_reconcile_hint(call.key(0)?, HintReason::Opened)?;
        }
        Ok(())
    }
}

pub struct Load;

impl Command for Load {
    const SPEC: Spec = Spec {
        name: c"quota.load",
        summary: c"Creates a missing account from a SQL row, and asks the sync to reconcile it.",
        since: c"0.3.0",
        arity: -4,
        args: &[
            Arg::key(c"account"),
            Arg::integer(c"total"),
            Arg::integer(c"used"),
            REMEMBER,
            IDLE,
            ALERTS,
        ],
        ..base_specs::ACCOUNT_WRITE
    };
    type Access = Write;
    type Request<'a> = LoadOptions;

    fn parse(args: &mut Args) -> Result<LoadOptions> {
        args.key("account")?;
        let mut options = LoadOptions {
            total: args.integer("total")?,
            used: args.integer("used")?,
            ..LoadOptions::default()
        };
        while parse_setting(args, &mut options.id_retention, &mut options.idle_timeout)?
            || args.option("ALERTS", &mut options.alerts, Args::thresholds)?
        {}
        Ok(options)
    }

    fn run(call: &mut Call<Write>, options: &LoadOptions) -> Result<()> {
        const EVENT: &Event = &Event::for_module(Load::SPEC.name);
        run(call, EVENT, |account, context, builder| {
            core_account::load(account, options, context, builder)
        })?;
        account::add_reconcile_hint(call.key(0)?, HintReason::Loaded)
    }
}

pub struct Close;

impl Command for Close {
    const SPEC: Spec = Spec {
        name: c"quota.close",
        summary: c"Closes an account, and deletes it once its journal has been collected.",
        complexity: c"O(N) for N grants, holds and idempotency keys",
        since: c"0.4.0",
        arity: 2,
        flags: "",
        acl_categories: c"write slow",
        args: &[Arg::key(c"account")],
        ..base_specs::ACCOUNT_WRITE
    };
    type Access = Write;
    type Request<'a> = ();

    fn parse(args: &mut Args) -> Result<()> {
        args.key("account")
    }

    fn run(call: &mut Call<Write>, (): &()) -> Result<()> {
        const EVENT: &Event = &Event::for_module(Close::SPEC.name);
        let outcome = account::update(call, EVENT, |account, context, builder| {
            match account.filter(|account| !account.is_closed()) {
                Some(account) => account.close(context, builder).map(|()| Outcome::Done),
                None => Ok(Outcome::Rejected {
                    leg: 0,
                    reason: RejectionReason::Missing,
                }),
            }
        });
        call.record_outcome(&outcome);
        common::reply_outcome(call.reply(), outcome?, &[0]);
        Ok(())
    }
}

pub struct Grant;

impl Command for Grant {
    const SPEC: Spec = Spec {
        name: c"quota.grant",
        summary: c"Creates or updates a grant of credit. Idempotent.",
        complexity: c"O(log(N)) for N grants, and O(1) for each that renews or pays debt",
        arity: -4,
        args: &[
            Arg::key(c"account"),
            Arg::string(c"name"),
            Arg::integer(c"total"),
            Arg::string(c"time").with_token(c"FROM").optional(),
            Arg::string(c"time").with_token(c"UNTIL").optional(),
            Arg::block(c"renewal", &[Arg::integer(c"n"), Arg::string(c"unit")])
                .with_token(c"EVERY")
                .optional(),
            Arg::flag(c"soft", c"SOFT").optional(),
            Arg::integer(c"max").with_token(c"ROLLOVER").optional(),
            Arg::string(c"scope").with_token(c"SCOPE").optional(),
            Arg::integer(c"p").with_token(c"PRIORITY").optional(),
            Arg::block(
                c"use",
                &[
                    Arg::integer(c"n"),
                    Arg::string(c"time").with_token(c"PERIOD").optional(),
                ],
            )
            .with_token(c"USED")
            .optional(),
            Arg::integer(c"v").with_token(c"VERSION").optional(),
        ],
        ..base_specs::ACCOUNT_WRITE
    };
    type Access = Write;
    type Request<'a> = GrantSpec<'a>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<GrantSpec<'a>> {
        args.key("account")?;
        let mut grant = GrantSpec::new(args.bytes("name", MAX_NAME_BYTES)?, args.amount("total")?);
        let mut soft = None;
        let mut priority = None;
        let mut version = None;
        // A loader passes the period stored in SQL, which is 0 for a grant that does not renew.
        let period = |args: &mut Args| {
            if args.consume_token("0") {
                Ok(0)
            } else {
                Ok(args.time("PERIOD")?.unix)
            }
        };
        while args.option("FROM", &mut grant.from, |args| args.time("FROM"))?
            || args.option("UNTIL", &mut grant.until, |args| args.time("UNTIL"))?
            || args.option("EVERY", &mut grant.every, |args| {
                Interval::new(
                    args.integer("the n of EVERY n unit")?,
                    args.next_argument("unit")?,
                )
            })?
            || args.option("SOFT", &mut soft, |_| Ok(()))?
            || args.option("ROLLOVER", &mut grant.rollover, |args| {
                args.amount("ROLLOVER")
            })?
            || args.option("SCOPE", &mut grant.scope, |args| {
                args.bytes("SCOPE", MAX_SCOPE_BYTES)
            })?
            || args.option("PRIORITY", &mut priority, |args| {
                args.integer_in_range("PRIORITY", 0..=255)
            })?
            || args.option("USED", &mut grant.used, |args| args.integer("USED"))?
            || args.option("PERIOD", &mut grant.period, period)?
            || args.option("VERSION", &mut version, |args| args.amount("VERSION"))?
        {}
        grant.is_soft = soft.is_some();
        grant.priority = priority.unwrap_or_default();
        grant.version = version.unwrap_or_default();
        args.finish()?;
        grant.validate().map(|()| grant)
    }

    fn run(call: &mut Call<Write>, grant: &GrantSpec) -> Result<()> {
        const EVENT: &Event = &Event::for_module(Grant::SPEC.name);
        const MISSING: Error =
            Error::Invalid("the account does not exist: create it with QUOTA.OPEN");
        run(call, EVENT, |account, context, builder| {
            let account = account.filter(|account| !account.is_closed());
            account.ok_or(MISSING)?.grant(grant, context, builder)
        })
    }
}

/// Consumes `REMEMBER seconds` or `IDLE seconds`, and returns whether one was next.
fn parse_setting(
    args: &mut Args,
    id_retention: &mut Option<Seconds>,
    idle_timeout: &mut Option<Option<Seconds>>,
) -> Result<bool> {
    let seconds_or_never = |args: &mut Args| {
        args.integer_in_range("IDLE", 0..=Seconds::MAX)
            .map(Seconds::new)
    };
    Ok(args.option("REMEMBER", id_retention, Args::seconds)?
        || args.option("IDLE", idle_timeout, seconds_or_never)?)
}

fn run(
    call: &mut Call<Write>,
    event: &'static Event,
    decide: impl FnOnce(Option<&Account>, RequestContext, &mut ChangeBuilder) -> Result<Outcome>,
) -> Result<()> {
    let result = account::update(call, event, decide);
    call.record_outcome(&result);
    common::reply_outcome(
        call.reply(),
        result?,
        account::get_available(call)?.as_slice(),
    );
    Ok(())
}
