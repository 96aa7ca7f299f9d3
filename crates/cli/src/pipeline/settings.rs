//! The options that affect a running sync.

use std::time::Duration;

pub struct Settings {
    /// The sync's `--name`.
    pub source: String,
    /// Whether to exit once nothing is pending.
    pub is_draining: bool,
    pub listen_address: Option<String>,
    /// Entries older than this are pruned.
    pub retention: Option<Duration>,
    pub sweep_interval: Duration,
}
