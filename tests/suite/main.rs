//! Integration tests of the module, grouped by feature. Every test starts real servers.

mod accounts;
mod batches;
mod builtin;
mod command_cases;
mod counters;
mod docs;
mod formats;
mod inboxes;
mod introspection;
mod invalid_input;
mod keys;
mod lua;
mod models;
mod module_loading;
mod recipes;
mod replication;
mod retries;
mod spend;

use std::collections::BTreeSet;

use test_support::{Client, Server, format_reply};

/// Runs a script of `COMMAND -> reply` lines on a fresh server.
#[track_caller]
fn assert_replies(script: &str) {
    Server::start().client().assert_replies(script);
}

/// Returns the command names that `COMMAND DOCS` attributes to the module.
fn list_module_commands(client: &mut Client) -> BTreeSet<String> {
    let docs: Vec<(String, redis::Value)> = client.query("COMMAND DOCS");
    let module_docs = docs
        .into_iter()
        .filter(|(_, doc)| format_reply(doc).contains("module quota"));
    module_docs.map(|(name, _)| name).collect()
}

/// Returns whether the module uses only the documented module API on this server.
fn is_fast_path_disabled(client: &mut Client) -> bool {
    client.get_info_field("quota_shortcuts") == "none"
}
