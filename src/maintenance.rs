//! Incremental background maintenance of accounts.
//!
//! Each step processes the account that is most overdue. If none is due, it scans a few keys and
//! repairs their queue entries. The scan runs every 1 ms while a queue has entries with an unknown
//! key name, and otherwise once per cron tick, to find accounts whose cleanup was never scheduled.

use quota_core::account::{ChangeBuilder, MaintenanceAction};
use quota_core::time::{self, Millis};

use crate::server::{DataType, Hooks, KeyContext, Keyspace, NextRun, Write, WriteError};
use crate::store::account_queue::{self, MAINTENANCE_QUEUE};
use crate::store::account_value::{self, AccountValue};
use crate::store::{account, lost_entries, reconcile_hints, renamed_accounts};

/// The delay before retrying a write that the server rejected, as it does during slot migration.
const RETRY_DELAY_MS: Millis = 2000;

pub const HOOKS: Hooks = Hooks {
    has_work: || account_value::account_count() > 0,
    step: run_step,
    on_tick: lost_entries::report_losses,
    on_swap: |first, second| {
        account_queue::swap(first, second);
        renamed_accounts::swap(first, second);
        reconcile_hints::advance_epoch();
    },
    on_flush: |database| {
        account_queue::flush(database);
        reconcile_hints::advance_epoch();
        lost_entries::clear_unlinked();
    },
    on_reset: || {
        reconcile_hints::advance_epoch();
        lost_entries::clear_unlinked();
    },
};

fn run_step(keyspace: &mut Keyspace<Write>, is_time_trusted: bool) -> NextRun {
    if keyspace.is_loading() {
        return NextRun::NextCronTick;
    }
    // A replica keeps its queue entries, and processes them after a promotion.
    if is_time_trusted
        && keyspace.can_write()
        && let Some((database, name)) = MAINTENANCE_QUEUE.take_due(time::unix(keyspace.now))
        && (!keyspace.select(database) || maintain_account(keyspace, &name))
    {
        return NextRun::Immediate;
    }
    let is_pass_complete = keyspace.scan_step(if is_time_trusted {
        check_account
    } else {
        AccountValue::repair
    });
    if !is_pass_complete && account_queue::max_unlisted_count() > 0 {
        NextRun::Delayed
    } else {
        NextRun::NextCronTick
    }
}

/// Returns `false` if the server rejects all writes, so that no other account should be tried yet.
fn maintain_account(keyspace: &mut Keyspace<Write>, name: &[u8]) -> bool {
    let now = keyspace.now;
    let mut builder = ChangeBuilder::new();
    let decide = |value: &AccountValue, _: KeyContext| plan_maintenance(value, now, &mut builder);
    let Some(action) = keyspace.with_value(name, decide) else {
        return true;
    };
    let result = match action {
        MaintenanceAction::SleepUntil(due) => Ok(due.max(now.saturating_add(1))),
        MaintenanceAction::Delete => match keyspace.call_write_command(c"UNLINK", &[name]) {
            Ok(()) => return true,
            Err(error) => Err(error),
        },
        // Reschedule immediately, because one step may not finish the work.
        MaintenanceAction::Apply => keyspace
            .call_write_command(AccountValue::COMMAND, &[name, builder.finish().bytes()])
            .map(|()| now),
    };
    let can_continue = !matches!(result, Err(WriteError::WritesDisabled));
    let next_due = result.unwrap_or(now.saturating_add(RETRY_DELAY_MS));
    keyspace.with_value(name, |value: &AccountValue, key_context| {
        value.schedule_maintenance(next_due, key_context)
    });
    can_continue
}

/// Repairs the account's queue entries, and schedules it if it has work due. Writes no memory if
/// nothing changes, so the scan causes no copy-on-write during a snapshot.
fn check_account(value: &AccountValue, key_context: KeyContext) {
    value.repair(key_context);
    if !matches!(
        plan_maintenance(value, key_context.now, &mut ChangeBuilder::new()),
        MaintenanceAction::SleepUntil(_)
    ) {
        value.schedule_maintenance_by(key_context.now, key_context);
    }
}

fn plan_maintenance(
    value: &AccountValue,
    now: Millis,
    builder: &mut ChangeBuilder,
) -> MaintenanceAction {
    value
        .account
        .plan_maintenance(account::new_request_context(now), builder)
}
