//! `QUOTA.ENTRIES` and `ACK`: reading and acknowledging journal entries.

use quota_core::Result;
use quota_core::account::{Account, Cursor};
use quota_core::protocol::{Encode, Encoder, EntryKind};

use super::{base_specs, common};
use crate::args::Args;
use crate::server::{Arg, Call, Command, Event, Read, Spec, Write};
use crate::store::account;

pub struct Entries;

impl Command for Entries {
    const SPEC: Spec = Spec {
        name: c"quota.entries",
        summary: c"Returns the oldest journal entries of an account.",
        complexity: c"O(count)",
        arity: 3,
        args: &[Arg::key(c"account"), Arg::integer(c"count")],
        ..base_specs::ACCOUNT_READ
    };
    type Access = Read;
    type Request<'a> = usize;

    fn parse(args: &mut Args) -> Result<usize> {
        args.key("account")?;
        common::parse_count(args)
    }

    fn run(call: &mut Call<Read>, count: &usize) -> Result<()> {
        match account::get_stored(call.key(0)?)? {
            Some(account) => OldestEntries {
                account,
                count: *count,
                get_kind_name: EntryKind::name,
            }
            .encode(&mut call.reply()),
            None => _ = call.reply().array(0),
        }
        Ok(())
    }
}

pub struct Ack;

impl Command for Ack {
    const SPEC: Spec = Spec {
        name: c"quota.ack",
        summary: c"Deletes the journal entries up to a cursor. Returns the number deleted.",
        complexity: c"O(N) for N entries deleted",
        arity: 3,
        flags: "",
        acl_categories: c"write slow",
        args: &[Arg::key(c"account"), Arg::string(c"cursor")],
        ..base_specs::ACCOUNT_WRITE
    };
    type Access = Write;
    type Request<'a> = Option<Cursor>;

    fn parse(args: &mut Args) -> Result<Option<Cursor>> {
        args.key("account")?;
        Ok(Cursor::parse(args.next_argument("cursor")?))
    }

    fn run(call: &mut Call<Write>, cursor: &Option<Cursor>) -> Result<()> {
        const EVENT: &Event = &Event::for_module(Ack::SPEC.name);
        // An acknowledgement that is lost only causes a redelivery.
        call.skip_ping();
        let deleted_count =
            account::update(call, EVENT, |account, context, builder| {
                match account.zip(*cursor) {
                    Some((account, cursor)) => account.acknowledge(cursor, context, builder),
                    None => Ok(0),
                }
            })?;
        call.reply().count(deleted_count);
        Ok(())
    }
}

/// The oldest `count` entries of `account`, encoded as an array.
pub struct OldestEntries<'a> {
    pub account: &'a Account,
    pub count: usize,
    pub get_kind_name: fn(EntryKind) -> &'static str,
}

impl Encode for OldestEntries<'_> {
    fn encode(&self, encoder: &mut impl Encoder) {
        encoder.begin_array(self.account.entry_count().min(self.count));
        for entry in self.account.entries().take(self.count) {
            entry.encode_with_kind((self.get_kind_name)(entry.kind), encoder);
        }
    }
}
