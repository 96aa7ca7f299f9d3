//! `QUOTA.DOUBTS`: drains the reconcile hints.
//!
//! The reply is `[epoch, loaded, rejected]`. The first list has the accounts of this database that
//! were opened, loaded or removed, and the second those that had insufficient credit or were read.
//! The epoch changes at each restart, failover, flush and `SWAPDB`.

use quota_core::Result;
use quota_core::protocol::MAX_REPLY_ITEMS;

use super::base_specs;
use crate::args::Args;
use crate::server::{Call, Command, Read, Spec};
use crate::store::reconcile_hints;

pub struct TakeHints;

impl Command for TakeHints {
    const SPEC: Spec = Spec {
        name: c"quota.doubts",
        summary: c"Removes and returns the names of accounts that were loaded, rejected or read.",
        complexity: c"O(count)",
        since: c"0.3.0",
        ..base_specs::ADMIN_LIST
    };
    type Access = Read;
    type Request<'a> = usize;

    fn parse(args: &mut Args) -> Result<usize> {
        // 0 reads only the epoch.
        args.integer_in_range("count", 0..=MAX_REPLY_ITEMS as i64)
    }

    fn run(call: &mut Call<Read>, count: &usize) -> Result<()> {
        let lists = reconcile_hints::take(call.keyspace().database(), *count, call.now());
        let reply = call
            .reply()
            .array(3)
            .integer(reconcile_hints::epoch().into());
        for names in &lists {
            reply.bytes_array(names);
        }
        Ok(())
    }
}
