//! Accounts.

mod alerts;
mod examples;
mod grants;
mod history;
mod journal;
mod labels;
mod limits;
mod load;
mod maintenance;
mod persistence;
mod reserved_labels;
mod show;
mod spending;
mod transfers;
mod upgrade;

use std::collections::HashMap;

use redis::Value;
use test_support::{Client, Server, wait_until};

/// Creates account `a` with 100 units in grant `plan`.
const FUNDED_ACCOUNT_SCRIPT: &str = "QUOTA.OPEN a -> 0 0\nQUOTA.GRANT a plan 100 -> 0 100\n";

/// Runs `FUNDED_ACCOUNT_SCRIPT` and then `script` on a fresh server.
#[track_caller]
fn assert_funded_replies(script: &str) {
    crate::assert_replies(&format!("{FUNDED_ACCOUNT_SCRIPT}{script}"));
}

/// Runs each `(offset, script)` step within Unix second `T + offset`. The arguments `T`, `T+n` and
/// `T-n` are replaced by timestamps, also in labels. If a step overruns its second, flushes the server and retries
/// from the first step.
#[track_caller]
fn run_timeline(steps: &[(i64, &str)]) {
    const DELIMITERS: [char; 4] = [' ', ':', ',', '}'];
    let server = Server::start();
    let mut client = server.client();
    let mut result = Ok(());
    wait_until("every step has run in its second", || {
        client.call("FLUSHALL");
        let start = (client.get_time_ms() + 200) / 1000;
        let substitute_time = |argument: &str| match argument
            .strip_prefix('T')
            .map(|rest| (rest, rest.parse::<i64>()))
        {
            Some(("", _)) => start.to_string(),
            Some((_, Ok(offset))) => (start + offset).to_string(),
            _ => argument.to_owned(),
        };
        for (second, script) in steps {
            let lines = script.lines().map(|line| {
                let tokens = line.split_inclusive(DELIMITERS).map(|token| {
                    let argument = token.trim_end_matches(DELIMITERS);
                    substitute_time(argument) + &token[argument.len()..]
                });
                tokens.collect::<String>()
            });
            client.wait_until_time((start + second) * 1000);
            result = client.check_replies(&lines.collect::<Vec<_>>().join("\n"));
            if client.get_time_ms() / 1000 != start + second {
                return false;
            } else if result.is_err() {
                break;
            }
        }
        true
    });
    result.unwrap_or_else(|mismatch| panic!("{mismatch}"));
}

/// Returns the integer `field` of `QUOTA.SHOW account`.
fn get_show_field(client: &mut Client, account: &str, field: &str) -> i64 {
    let map: HashMap<String, Value> = client.query(&format!("QUOTA.SHOW {account} LIMIT 1"));
    redis::from_redis_value_ref(&map[field]).unwrap()
}
