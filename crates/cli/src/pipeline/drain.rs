//! Decides when `--drain` is finished.

use std::time::Instant;

use quota_core::protocol::MAX_REPLY_ITEMS;

/// Consecutive iterations in which a worker found no work.
#[derive(Clone, Copy)]
pub struct IdleStreak {
    iteration_count: usize,
    first_ended_at: Instant,
    last_started_at: Instant,
}

impl IdleStreak {
    /// Adds an idle iteration that has just ended.
    pub fn extend(streak: Option<Self>, started_at: Instant) -> Self {
        Self {
            iteration_count: streak.map_or(0, |streak| streak.iteration_count) + 1,
            first_ended_at: streak.map_or_else(Instant::now, |streak| streak.first_ended_at),
            last_started_at: started_at,
        }
    }
}

/// Takes each worker's streak and number of blocked accounts. Once only blocked accounts have
/// pending entries, returns their total.
///
/// One iteration can miss an account that is migrating between primaries, or that is queued behind
/// more blocked accounts than fit in a reply. So every worker must have had another idle iteration
/// after all had their first.
pub fn count_blocked_if_drained(
    workers: impl Iterator<Item = (Option<IdleStreak>, usize)>,
) -> Option<usize> {
    let mut streaks = Vec::new();
    let mut total_blocked = 0;
    for (streak, blocked_count) in workers {
        let min_iterations = 2 + blocked_count / MAX_REPLY_ITEMS;
        streaks.push(streak.filter(|streak| streak.iteration_count >= min_iterations)?);
        total_blocked += blocked_count;
    }
    let all_idle_since = streaks.iter().map(|streak| streak.first_ended_at).max()?;
    let is_drained = streaks
        .iter()
        .all(|streak| streak.last_started_at >= all_idle_since);
    is_drained.then_some(total_blocked)
}
