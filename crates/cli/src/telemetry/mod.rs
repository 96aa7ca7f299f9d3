//! Health, metrics and rate-limited logging.

mod health;
mod log_options;
mod logging;
mod metrics;
pub mod metrics_server;
mod throttle;

pub use self::health::{Health, LOST_COMMITS_MESSAGE, MAX_ENTRY_AGE, PrimaryStatus};
pub use self::log_options::LogOptions;
pub use self::logging::{LogTopic, ProgressTimer, SyncLog, format_differences};
pub use self::throttle::ErrorLogThrottle;
