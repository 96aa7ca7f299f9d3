//! Quotas, prepaid accounts and unread counts as native Redis commands.
//!
//! A call parses its arguments, opens its keys, decides, commits and replies. Each module below
//! imports only those listed after it.
//!
//! - `commands`: the syntax, metadata and reply of each command, one file per family.
//! - `maintenance` runs the background work on accounts, and `info` is `INFO quota`.
//! - `store`: reads counters, accounts and inboxes, and turns a request into a write plan.
//! - `server`: a thin layer over the module API, and the only `unsafe`. It commits the plans.
//! - `args` parses arguments, and `stats` counts outcomes.
//! - The `quota_core` crate has the rules, the storage formats and [`keys`].

// A panic aborts the user's server.
#![warn(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unreachable,
    clippy::unwrap_used
)]

mod args;
mod commands;
mod info;
mod maintenance;
#[allow(unsafe_code)]
mod server;
mod stats;
mod store;

#[doc(hidden)]
pub use commands::parsed_keys;
pub use quota_core::keys;
use redis_module::{Context, RedisString, Status, redis_module};

redis_module! {
    name: "quota",
    version: module_version(),
    allocator: (server::Allocator, server::Allocator),
    data_types: [],
    init: load,
}

fn load(ctx: &Context, args: &[RedisString]) -> Status {
    let Err(reason) = try_load(ctx, args) else {
        return Status::Ok;
    };
    ctx.log_warning(&format!("Not loading: the module {reason}"));
    Status::Err
}

/// An error is the predicate of a log message that starts with "the module".
fn try_load(ctx: &Context, args: &[RedisString]) -> Result<(), String> {
    server::prepare(ctx, parse_load_arguments(args)?)?;
    commands::register(ctx)?;
    server::register_type::<store::account_value::AccountValue>(ctx)?;
    server::register_hooks(ctx, maintenance::HOOKS)
}

/// Returns whether the load arguments enable the fast paths.
fn parse_load_arguments(args: &[RedisString]) -> Result<bool, String> {
    let arguments: Vec<_> = args
        .iter()
        .map(|argument| argument.to_ascii_lowercase())
        .collect();
    match arguments.join(&b' ').as_slice() {
        b"" | b"shortcuts yes" => Ok(true),
        b"shortcuts no" => Ok(false),
        _ => Err("accepts only the arguments `shortcuts yes` or `shortcuts no`".to_owned()),
    }
}

/// Returns the crate's version in the format of `MODULE LIST`: 1.2.3 is 10203.
fn module_version() -> i32 {
    let parts = env!("CARGO_PKG_VERSION")
        .split(['.', '-'])
        .take(3)
        .flat_map(str::parse);
    parts.fold(0, |version, part| {
        version.saturating_mul(100).saturating_add(part)
    })
}
