//! `QUOTA.PENDING`: lists the accounts with unacknowledged journal entries.

use quota_core::Result;

use super::{base_specs, common};
use crate::args::Args;
use crate::server::{Call, Command, KeyContext, Read, Spec};
use crate::store::account_queue::PENDING_JOURNAL_QUEUE;
use crate::store::account_value::AccountValue;

const MAX_SCAN_STEPS: usize = 100;

pub struct Pending;

impl Command for Pending {
    const SPEC: Spec = Spec {
        name: c"quota.pending",
        summary: c"Lists accounts in this database with unacknowledged entries, round-robin.",
        complexity: c"Amortised O(count)",
        ..base_specs::ADMIN_LIST
    };
    type Access = Read;
    type Request<'a> = usize;

    fn parse(args: &mut Args) -> Result<usize> {
        common::parse_count(args)
    }

    fn run(call: &mut Call<Read>, count: &usize) -> Result<()> {
        let mut keyspace = call.keyspace();
        // In a small keyspace this finds a renamed account immediately. Otherwise maintenance does.
        for _ in 0..MAX_SCAN_STEPS {
            if !PENDING_JOURNAL_QUEUE.has_unlisted() {
                break;
            }
            keyspace.scan_step(AccountValue::repair);
        }
        let can_validate = keyspace.is_lookup_reliable();
        let names = PENDING_JOURNAL_QUEUE.list_round_robin(
            keyspace.database(),
            *count,
            |position, name| {
                let owns_entry =
                    |value: &AccountValue, _: KeyContext| value.has_journal_position(position);
                !can_validate || keyspace.with_value(name, owns_entry) == Some(true)
            },
        );
        call.reply().bytes_array(&names);
        Ok(())
    }
}
