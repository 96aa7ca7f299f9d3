//! Takes an account across the boundaries that time alone has caused since its last write.

use smallvec::SmallVec;

use super::boundaries::{SegmentBuilder, Transition, Transitions};
use super::ledger::Ledger;
use super::timeline::Timeline;
use super::working_set::WorkingGrant;
use crate::Amount;
use crate::account::state::grant::{GrantState, Phase};
use crate::account::state::segment::Usage;
use crate::protocol::MAX_HISTORY_BOUNDARIES;
use crate::time::UnixSeconds;

/// The maximum number of boundaries before the history that are crossed one by one.
const MAX_EXACT_BOUNDARIES: usize = 1000;
/// The maximum product of that number and the number of loaded grants.
const MAX_EXACT_STEPS: usize = 20_000;

type Instants = SmallVec<UnixSeconds, 4>;

/// Advances `ledger` from `since` to the present, and adds the boundaries to `timeline`.
#[cold]
pub fn catch_up(ledger: &mut Ledger, timeline: &mut Timeline, since: UnixSeconds) {
    let time = ledger.grants.time();
    let mut transitions = Transitions::new();
    let mut instants = Instants::new();
    for (working, index) in ledger.grants.as_slice().iter().zip(0..) {
        if working.next_change() <= time {
            let present = working.grant.state(time);
            list_recent_boundaries(working, &present, &mut instants);
            transitions.push(Transition {
                index,
                phase: present.phase,
                period: present.period,
            });
        }
    }
    for instant in &mut instants {
        *instant = (*instant).max(since).min(time);
    }
    instants.sort_unstable();
    instants.dedup();

    // Boundaries before the history are not recorded.
    let window_start = timeline.get_window_start();
    let skipped_count = instants
        .partition_point(|instant| *instant < window_start)
        .max(instants.len().saturating_sub(MAX_HISTORY_BOUNDARIES));
    let (skipped, recorded) = instants.split_at_checked(skipped_count).unwrap_or_default();
    if ledger.grants.stored().have_pending_transfer(since) {
        ledger.grants.load_renewing();
    }
    if let Some(&start) = skipped.last() {
        skip_to(ledger, &transitions, since, start);
        if recorded.is_empty() {
            ledger.finish_transitions(&transitions, start);
        }
        ledger.closed_periods.clear();
        timeline.restart(start);
    }

    if let Some((&end, earlier)) = recorded.split_last() {
        let usage = timeline.take_usage();
        let segment = SegmentBuilder::new(ledger, timeline.number(), timeline.start(), usage);
        for &instant in earlier {
            if !ledger.has_pending_transfer(instant) {
                break;
            }
            ledger.cross_boundary(&transitions, instant);
            // As a write at `instant` would, so that the carrier does not depend on maintenance.
            ledger.assign_debt();
        }
        ledger.finish_transitions(&transitions, end);
        let number = timeline.number().saturating_add(recorded.len() as u64);
        timeline.push_segment(segment.finish(ledger, number, end));
        timeline.set_current(number, end, Usage::default());
        timeline.prune();
    }
}

/// Appends the boundaries that take `working` to `present`, as far back as the history can reach.
fn list_recent_boundaries(working: &WorkingGrant, present: &GrantState, instants: &mut Instants) {
    let (grant, first) = (&working.grant, working.state);
    instants.extend((first.phase == Phase::Pending).then_some(grant.from));
    instants.extend((present.phase == Phase::Expired).then_some(grant.until));
    let Some(schedule) = grant.schedule() else {
        return;
    };
    let mut period = present.period;
    for _ in 0..=MAX_HISTORY_BOUNDARIES {
        // The midpoint tolerates a change of the zone's rules.
        if period.start < first.period.start.midpoint(first.period.end) || period == first.period {
            break;
        }
        instants.push(period.start);
        if period.start <= first.period.end {
            break;
        }
        period = schedule.period(grant.from, period.start.saturating_sub(1));
    }
}

/// Advances `ledger` to `time` without recording the boundaries.
fn skip_to(ledger: &mut Ledger, transitions: &[Transition], since: UnixSeconds, time: UnixSeconds) {
    let max_boundaries = MAX_EXACT_STEPS / ledger.grants.as_slice().len().max(1);
    for _ in 0..max_boundaries.clamp(1, MAX_EXACT_BOUNDARIES) {
        let instant = ledger.find_next_boundary(transitions).max(since);
        if instant > time || !ledger.has_pending_transfer(instant) {
            break;
        }
        ledger.cross_boundary(transitions, instant);
        ledger.assign_debt();
    }
    // The rest is crossed as one boundary, which is exact if no transfer is pending.
    if ledger.find_next_boundary(transitions) <= time {
        if ledger.debt > 0 {
            pay_debt_from_missed_periods(ledger, transitions, time);
        }
        ledger.cross_boundary(transitions, time);
    }
}

/// Lets the periods that end before `time` pay debt, each grant's as if they were the last of them.
fn pay_debt_from_missed_periods(
    ledger: &mut Ledger,
    transitions: &[Transition],
    time: UnixSeconds,
) {
    for &Transition { index, .. } in transitions {
        let Some(working) = ledger.grants.as_slice().get(index) else {
            continue;
        };
        let (grant, first) = (&working.grant, working.next_change());
        let end = match grant.advance(working.state, time) {
            state if state.phase == Phase::Expired => grant.until,
            state => state.period.start,
        };
        if first >= end {
            continue;
        }
        let last = grant.advance(working.state, end - 1);
        let missed_count = grant.schedule().map_or(0, |schedule| {
            schedule.periods_between(first, last.period.start)
        });
        let missed_credit = Amount::MAX.capped_at(i128::from(missed_count) * grant.total.to_i128());
        ledger.enter_period(index, last.phase, last.period);
        if let Some(working) = ledger.grants.as_mut_slice().get_mut(index) {
            working.state.carried = missed_credit;
        }
    }
    ledger.pay_debt();
    for working in ledger.grants.as_mut_slice() {
        if working.grant.until <= time && working.is_live() {
            working.state.carried = working.state.carried.min(working.grant.max_rollover());
        }
    }
}

impl Ledger<'_> {
    /// Returns whether the boundary at `instant`, or a later one, can move units between grants.
    pub(super) fn has_pending_transfer(&self, instant: UnixSeconds) -> bool {
        let has_usage_ahead = |working: &WorkingGrant| {
            working.state.used != 0 && working.grant.from.max(working.state.period.start) >= instant
        };
        self.debt > 0 || self.grants.as_slice().iter().any(has_usage_ahead)
    }
}
