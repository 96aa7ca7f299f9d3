//! `QUOTA.APPLY`: the replicated form of every change to accounts.

use quota_core::protocol::MAX_BATCH_SIZE;
use quota_core::{Error, Result};

use super::base_specs;
use crate::args::Args;
use crate::server::{Arg, Call, Command, Event, Keys, Spec, Write};
use crate::store::account;

pub struct Apply;

impl Command for Apply {
    const SPEC: Spec = Spec {
        name: c"quota.apply",
        summary: c"Internal. Applies a replicated change to accounts.",
        complexity: c"O(N) for a change of N bytes",
        arity: -3,

        keys: Keys::Repeatable {
            step: 1,
            trailing: 1,
        },
        args: &[Arg::key(c"account").repeated(), Arg::string(c"change")],
        // No `deny-oom`, because changes that free memory also use this command.
        ..base_specs::ADMIN_WRITE
    };
    type Access = Write;
    type Request<'a> = &'a [u8];

    fn parse<'a>(args: &mut Args<'a>) -> Result<&'a [u8]> {
        let accounts = args.remaining().saturating_sub(1).max(1);
        if accounts > MAX_BATCH_SIZE {
            return Err(Error::TooMany("accounts", MAX_BATCH_SIZE));
        }
        (0..accounts).try_for_each(|_| args.key("account"))?;
        args.next_argument("change")
    }

    fn run(call: &mut Call<Write>, change: &&[u8]) -> Result<()> {
        const EVENT: &Event = &Event::for_module(Apply::SPEC.name);
        account::apply(call, EVENT, change)?;
        call.reply().ok();
        Ok(())
    }
}
