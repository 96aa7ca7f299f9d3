//! Logs a recurring failure immediately, and then with exponential backoff.

use std::fmt::Display;
use std::time::{Duration, Instant};

use log::{info, warn};

const MIN_LOG_INTERVAL: Duration = Duration::from_secs(1);
const MAX_LOG_INTERVAL: Duration = Duration::from_secs(60);

pub struct ErrorLogThrottle {
    /// What is failing, for the message on recovery.
    subject: String,
    outage: Option<Outage>,
}

struct Outage {
    started_at: Instant,
    next_log_at: Instant,
}

impl ErrorLogThrottle {
    pub fn new(subject: String) -> Self {
        Self {
            subject,
            outage: None,
        }
    }

    pub fn record<T>(&mut self, result: Result<T, impl Display>) -> Option<T> {
        match &result {
            Ok(_) => self.record_success(),
            Err(error) => self.record_failure(error),
        }
        result.ok()
    }

    pub fn record_success(&mut self) {
        if self.outage.take().is_some() {
            info!("{} has recovered", self.subject);
        }
    }

    pub fn record_failure(&mut self, error: &impl Display) {
        let now = Instant::now();
        match &mut self.outage {
            None => {
                warn!("{error:#}; retrying");
                self.outage = Some(Outage {
                    started_at: now,
                    next_log_at: now + MIN_LOG_INTERVAL,
                });
            }
            Some(outage) if now >= outage.next_log_at => {
                let elapsed = now - outage.started_at;
                warn!("{error:#}; still retrying after {} s", elapsed.as_secs());
                outage.next_log_at = now + elapsed.min(MAX_LOG_INTERVAL);
            }
            Some(_) => {}
        }
    }
}
