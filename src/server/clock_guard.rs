//! Suspends background writes after the wall clock jumps forward, because a renewal or a deletion at
//! a wrong time cannot be undone.

use std::cell::Cell;
use std::time::{Duration, Instant};

use quota_core::time::Millis;

use super::log_warning;

/// The largest change of the wall clock, relative to the monotonic clock, that is not a jump.
const MAX_DRIFT_MS: Millis = 60_000;
/// How long the time after a jump must hold before it is trusted.
const CONFIRMATION_PERIOD: Duration = Duration::from_secs(300);
/// A sample that took longer to read is discarded, because the process was suspended.
const MAX_SAMPLE_DURATION: Duration = Duration::from_secs(1);

/// Simultaneous readings of both clocks.
#[derive(Clone, Copy)]
struct Sample {
    monotonic: Instant,
    wall: Millis,
}

impl Sample {
    /// Returns how much further the wall clock has advanced than the monotonic clock.
    fn measure_drift_since(self, earlier: Self) -> Millis {
        let elapsed = self.monotonic.duration_since(earlier.monotonic).as_millis() as Millis;
        self.wall
            .saturating_sub(earlier.wall)
            .saturating_sub(elapsed)
    }
}

thread_local! {
    static LAST_TRUSTED: Cell<Option<Sample>> = const { Cell::new(None) };
    /// The first sample after an unconfirmed jump.
    static JUMP: Cell<Option<Sample>> = const { Cell::new(None) };
}

/// Records the time `wall`, which was read just after `monotonic`, and returns whether it is trusted.
pub(super) fn check_time(monotonic: Instant, wall: Millis) -> bool {
    if monotonic.elapsed() > MAX_SAMPLE_DURATION {
        return false;
    }
    let sample = Sample { monotonic, wall };
    let drift = sample.measure_drift_since(LAST_TRUSTED.get().unwrap_or(sample));
    if drift > MAX_DRIFT_MS {
        let is_same_jump =
            |jump: &Sample| sample.measure_drift_since(*jump).saturating_abs() <= MAX_DRIFT_MS;
        let Some(jump) = JUMP.get().filter(is_same_jump) else {
            JUMP.set(Some(sample));
            log_warning(&format!(
                "The clock jumped forward by {} seconds. Background writes are suspended until the new time has held for {} seconds",
                drift.saturating_add(500) / 1000,
                CONFIRMATION_PERIOD.as_secs()
            ));
            return false;
        };
        if monotonic.duration_since(jump.monotonic) < CONFIRMATION_PERIOD {
            return false;
        }
    }
    if JUMP.take().is_some() {
        let outcome = if drift > MAX_DRIFT_MS {
            "has held"
        } else {
            "was undone"
        };
        log_warning(&format!(
            "The clock jump {outcome}. Background writes resume"
        ));
    }
    LAST_TRUSTED.set(Some(sample));
    true
}
