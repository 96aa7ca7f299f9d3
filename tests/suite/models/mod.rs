//! Model-based tests: random calls on real servers, compared with independent reference models.

mod accounts;
mod counters;
mod inboxes;

/// Generates commands on the counters `k1` to `k6`, the accounts `a`, `b` and `c`, and the inbox
/// `in`. Nothing that they create expires during a test.
pub fn generate_commands(seed: u64) -> impl Iterator<Item = String> {
    generate_commands_without_accounts(seed)
        .zip(accounts::generate_commands(seed))
        .flat_map(<[String; 2]>::from)
}

/// Like `generate_commands`, without account commands.
pub fn generate_commands_without_accounts(seed: u64) -> impl Iterator<Item = String> {
    let (mut counters, mut inboxes) = (
        counters::generate_commands(seed),
        inboxes::generate_commands(seed),
    );
    (0..).filter_map(move |n| {
        if n % 4 == 0 {
            inboxes.next()
        } else {
            counters.next()
        }
    })
}
