//! Consistency checks between a primary, its replica and their AOFs.

use test_support::{Config, Server, wait_until};

/// Enables the AOF, and makes a failed replicated command abort the server instead of being logged.
pub fn create_strict_config(lines: &str) -> Config {
    Config::new(&format!(
        "appendonly yes\npropagation-error-behavior panic\n{lines}"
    ))
}

/// Requires that clients and maintenance have stopped writing.
#[track_caller]
pub fn assert_replica_and_aof_match(primary: &Server, replica: &Server) {
    let digest = |server: &Server| server.client().call("DEBUG DIGEST");
    wait_until("the replica's digest equals the primary's", || {
        digest(primary) == digest(replica)
    });
    let expected = digest(primary);
    // A replica rejects its primary's pings while it reloads.
    replica
        .client()
        .assert_replies("CONFIG SET propagation-error-behavior ignore -> OK");
    for server in [primary, replica] {
        let mut client = server.client();
        wait_until("no AOF rewrite is running or scheduled", || {
            client.get_info_integer("aof_rewrite_in_progress")
                + client.get_info_integer("aof_rewrite_scheduled")
                == 0
        });
        client.assert_replies(&format!("DEBUG LOADAOF -> OK\nDEBUG DIGEST -> {expected}"));
    }
}
