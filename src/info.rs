//! The `INFO quota` section.

use redis_module::{InfoContext, RedisResult};
use redis_module_macros::info_command_handler;

use crate::store::{account_queue, account_value};
use crate::{server, stats};

#[info_command_handler]
fn add_info_section(ctx: &InfoContext, _for_crash_report: bool) -> RedisResult<()> {
    let mut section = ctx.builder().add_section("");
    for (name, counter) in [
        ("applied", &stats::APPLIED),
        ("refused_missing", &stats::REJECTED_MISSING),
        ("refused_not_enough", &stats::REJECTED_INSUFFICIENT_BALANCE),
        ("refused_over_cap", &stats::REJECTED_CAP_EXCEEDED),
        ("refused_unknown_id", &stats::REJECTED_UNKNOWN_ID),
        ("replays", &stats::REPLAYS),
        ("conflicts", &stats::CONFLICTS),
        ("holds_timed_out", &stats::HOLDS_TIMED_OUT),
        ("settled_into_debt", &stats::SETTLED_INTO_DEBT),
        ("settled_without_hold", &stats::SETTLED_WITHOUT_HOLD),
        ("settled_too_late", &stats::SETTLED_TOO_LATE),
        ("entries_lost", &stats::ENTRIES_LOST),
    ] {
        section = section.field(name, counter.get() as u64)?;
    }
    for (name, gauge) in [
        ("accounts", account_value::account_count()),
        ("accounts_unlisted", account_queue::max_unlisted_count()),
        ("entries_waiting", account_value::pending_entry_count()),
    ] {
        section = section.field(name, gauge as i64)?;
    }
    section = section.field("shortcuts", server::format_enabled_fast_paths())?;
    section.build_section()?.build_info().map(drop)
}
