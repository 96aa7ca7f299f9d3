//! Rewinds a ledger to an earlier interval, and applies the history again with edits.

use smallvec::SmallVec;

use super::boundaries::{Redo, SegmentBuilder};
use super::ledger::Ledger;
use super::timeline::Timeline;
use crate::Amount;
use crate::account::state::segment::{SegmentHeader, Sums, Usage};
use crate::account::types::IntervalNumber;
use crate::account::types::idempotency::Allocations;
use crate::account::types::scope::Scope;
use crate::time::{NEVER, UnixSeconds};

// A replay's work is counted in steps, each about the time to scan one loaded grant.
const STEPS_PER_GRANT_CHANGE: usize = 10;
const STEPS_PER_SEGMENT: usize = 100;

/// One interval of a replay. The ledger is at its start until usage is added.
pub struct IntervalEditor<'l, 'a> {
    pub ledger: &'l mut Ledger<'a>,
    pub number: IntervalNumber,
    pub start: UnixSeconds,
    /// [`NEVER`] for the current interval.
    pub end: UnixSeconds,
    /// Whether this is the oldest interval of the history.
    pub is_oldest: bool,
    /// Intervals without usage that precede this number may be skipped. It starts as the next one.
    pub next_edit: IntervalNumber,
    /// The recorded usage that has not been applied yet.
    unapplied: i128,
    by_scope: Sums<Scope>,
    allocations: Allocations,
}

impl IntervalEditor<'_, '_> {
    pub fn is_current(&self) -> bool {
        self.end == NEVER
    }

    /// Lowers the recorded usage. It must precede `add_usage`.
    pub fn remove_usage(&mut self, scope: Scope, amount: Amount) {
        self.unapplied -= amount.to_i128();
        if !scope.is_general() {
            self.by_scope
                .add(scope, amount.get().cast_unsigned().wrapping_neg());
        }
    }

    /// Applies `amount` as the last usage of the interval, and appends to `allocations`.
    pub fn add_usage(&mut self, scope: Scope, amount: Amount, allocations: &mut Allocations) {
        self.apply_recorded_usage();
        let first = self.allocations.len();
        self.ledger
            .apply_usage(scope, amount.to_i128(), &mut self.allocations);
        allocations.extend(self.allocations.iter().skip(first));
        if !scope.is_general() {
            self.by_scope.add(scope, amount.get().cast_unsigned());
        }
    }

    fn apply_recorded_usage(&mut self) {
        let total = std::mem::take(&mut self.unapplied);
        if total > 0 {
            let scoped = self.by_scope.iter().map(|(scope, sum)| (scope, sum.into()));
            self.ledger
                .apply_usage_sums(total, scoped, &mut self.allocations);
        }
    }

    fn finish(mut self) -> Usage {
        self.apply_recorded_usage();
        let amounts = self.allocations.iter();
        let mut by_grant = Sums::default();
        by_grant.extend(amounts.map(|part| (part.serial, part.amount.get().cast_unsigned())));
        Usage {
            by_grant,
            by_scope: self.by_scope,
        }
    }
}

/// An undone segment.
struct Undone<'a> {
    header: SegmentHeader,
    usage: Usage,
    redo: Redo<'a>,
}

struct Replay<'r, 'a, F> {
    ledger: &'r mut Ledger<'a>,
    timeline: &'r mut Timeline<'a>,
    edit: F,
    min_number: IntervalNumber,
    window_start: UnixSeconds,
    /// Whether the oldest interval of the history has yet to be reached.
    is_before_history: bool,
    next_edit: IntervalNumber,
    segment: Option<SegmentBuilder>,
}

/// Replays from the segment that contains interval `first_number`, or from the start of the
/// history if that is later. Calls `edit` for each interval, oldest first.
pub fn replay<'a>(
    ledger: &mut Ledger<'a>,
    timeline: &mut Timeline<'a>,
    first_number: IntervalNumber,
    edit: impl FnMut(&mut IntervalEditor<'_, 'a>),
) {
    timeline.prune();
    let (number, start) = (timeline.number(), timeline.start());
    let debt_carriers = ledger.list_debt_carriers();
    let usage = timeline.take_usage();
    ledger.undo_usage(&usage);
    let mut undone = SmallVec::<Undone, 1>::new();
    while undone.last().map_or(number, |last| last.header.number) > first_number
        && let Some(segment) = timeline.pop_segment()
    {
        let redo = ledger.undo_boundaries(&segment);
        ledger.undo_usage(&segment.usage);
        undone.push(Undone {
            header: segment.header,
            usage: segment.usage,
            redo,
        });
    }
    let segment_count = undone.len();
    if segment_count > 0 {
        ledger.grants.load_renewing();
    }

    let is_before_history = timeline.iter_headers().next().is_none();
    let mut replay = Replay {
        ledger,
        edit,
        min_number: timeline.get_min_number(),
        window_start: timeline.get_window_start(),
        is_before_history,
        timeline,
        next_edit: 0,
        segment: None,
    };
    while let Some(segment) = undone.pop() {
        replay.redo_segment(segment);
    }
    replay.end_segment(number, start);
    let usage = replay.apply_interval(number, start, NEVER, usage);
    timeline.set_current(number, start, usage);
    ledger.restore_debt_carriers(&debt_carriers);
    if segment_count > 0 {
        let grant_steps = ledger.grants.as_slice().len() * STEPS_PER_GRANT_CHANGE;
        timeline.add_replay_steps(segment_count * STEPS_PER_SEGMENT + 3 * grant_steps);
    }
}

impl<'a, F: FnMut(&mut IntervalEditor<'_, 'a>)> Replay<'_, 'a, F> {
    fn redo_segment(&mut self, mut undone: Undone<'a>) {
        let SegmentHeader { mut start, end, .. } = undone.header;
        let numbers = undone.header.number..undone.header.next_number();
        self.end_segment(numbers.start, start);
        for number in numbers.clone() {
            let is_last = number.saturating_add(1) == numbers.end;
            let boundary = if is_last {
                end
            } else {
                let next = self.ledger.find_next_boundary(undone.redo.transitions());
                next.min(end)
            };
            let was_before_history = self.is_before_history;
            let recorded = std::mem::take(&mut undone.usage);
            let usage = self.apply_interval(number, start, boundary, recorded);
            if was_before_history && !self.is_before_history {
                // An edit may have changed the state here, which no earlier segment reproduces.
                self.segment = None;
            } else if !usage.is_empty() {
                self.end_segment(number, start);
            }
            let change_count = undone.redo.transitions().len();
            let grant_count = self.ledger.grants.as_slice().len();
            (self.timeline).add_replay_steps(grant_count + change_count * STEPS_PER_GRANT_CHANGE);
            // As in `catch_up`, boundaries that move no units are crossed as one.
            let can_skip_rest =
                self.next_edit >= numbers.end && !self.ledger.has_pending_transfer(boundary);
            let segment = self.segment.get_or_insert_with(|| {
                self.ledger.closed_periods.clear();
                SegmentBuilder::new(self.ledger, number, start, usage)
            });
            if is_last || can_skip_rest {
                return undone.redo.finish(self.ledger, segment, end);
            }
            self.ledger
                .cross_boundary(undone.redo.transitions(), boundary);
            start = boundary;
        }
    }

    fn apply_interval(
        &mut self,
        number: IntervalNumber,
        start: UnixSeconds,
        end: UnixSeconds,
        recorded: Usage,
    ) -> Usage {
        let is_in_history = number >= self.min_number && end >= self.window_start;
        let is_oldest = self.is_before_history && is_in_history;
        self.is_before_history &= !is_in_history;
        let mut interval = IntervalEditor {
            ledger: self.ledger,
            number,
            start,
            end,
            is_oldest,
            next_edit: number.saturating_add(1),
            unapplied: recorded.by_grant.total(),
            by_scope: recorded.by_scope,
            allocations: Allocations::new(),
        };
        if !self.is_before_history {
            (self.edit)(&mut interval);
        }
        self.next_edit = interval.next_edit;
        interval.finish()
    }

    /// Ends the segment that is being built where interval `number` starts.
    fn end_segment(&mut self, number: IntervalNumber, start: UnixSeconds) {
        if let Some(segment) = self.segment.take() {
            let segment = segment.finish(self.ledger, number, start);
            self.timeline.push_segment(segment);
        }
    }
}
