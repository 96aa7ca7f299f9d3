//! A per-account clock that tolerates the server clock moving backwards.

use crate::time::{self, Millis, NEVER, UnixSeconds};

#[derive(Clone, Copy, Default)]
pub struct Clock {
    /// The server time of the last write.
    pub written: Millis,
    /// The cumulative amount by which the server clock has moved backwards.
    pub regression_ms: Millis,
}

impl Clock {
    /// Returns the time for grants, which pauses while `now` is before the last write.
    pub fn calendar_seconds(self, now: Millis) -> UnixSeconds {
        time::unix(now.max(self.written))
    }

    /// Returns the time of the last write, in seconds.
    pub fn last_write(self) -> UnixSeconds {
        time::unix(self.written)
    }

    /// Returns the time for holds and idempotency records. It never decreases, and resumes at the
    /// next write after a clock regression, so TTLs keep their duration.
    pub fn monotonic_ms(self, now: Millis) -> Millis {
        now.max(self.written).saturating_add(self.regression_ms)
    }

    /// Converts the monotonic time `deadline` to server time.
    pub fn to_server_time(self, deadline: Millis) -> Millis {
        if deadline == NEVER {
            NEVER
        } else {
            deadline.saturating_sub(self.regression_ms)
        }
    }

    /// Records a write at `now`.
    pub fn tick(&mut self, now: Millis) {
        *self = Self {
            written: now,
            regression_ms: self.monotonic_ms(now).saturating_sub(now),
        };
    }
}
