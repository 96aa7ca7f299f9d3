//! Takes a ledger across boundaries, and records how to undo that.

use smallvec::SmallVec;

use super::ledger::Ledger;
use super::working_set::GrantRef;
use crate::Amount;
use crate::account::state::grant::{GrantState, Phase, Terms};
use crate::account::state::segment::{Segment, SegmentHeader, Usage};
use crate::account::types::IntervalNumber;
use crate::account::types::idempotency::DEBT_SERIAL;
use crate::schedule::Period;
use crate::time::{NEVER, UnixSeconds};

/// Where a run of boundaries takes one grant. That does not depend on usage.
pub struct Transition {
    pub index: usize,
    pub phase: Phase,
    pub period: Period,
}

pub type Transitions = SmallVec<Transition, 2>;

/// The boundaries of an undone segment.
pub struct Redo<'a> {
    transitions: Transitions,
    /// The index and the later terms of each upserted grant.
    upserts: Vec<(usize, GrantRef<'a>)>,
}

/// A segment whose usage has been applied, and whose boundaries are being crossed.
pub struct SegmentBuilder {
    number: IntervalNumber,
    start: UnixSeconds,
    usage: Usage,
    debt: i128,
    /// The states of the grants that were loaded when the segment began, by index.
    states: SmallVec<GrantState, 4>,
    previous_terms: Vec<(u32, Terms)>,
}

impl<'a> Ledger<'a> {
    /// Returns the next time at which one of `transitions` has a boundary.
    pub(super) fn find_next_boundary(&self, transitions: &[Transition]) -> UnixSeconds {
        let grants = self.grants.as_slice();
        transitions
            .iter()
            .filter_map(|transition| grants.get(transition.index))
            .fold(NEVER, |next, working| next.min(working.next_change()))
    }

    /// Crosses the boundary at `instant`, which precedes the last one of `transitions`.
    pub(super) fn cross_boundary(&mut self, transitions: &[Transition], instant: UnixSeconds) {
        for transition in transitions {
            if let Some(working) = self.grants.as_slice().get(transition.index)
                && working.next_change() <= instant
            {
                let GrantState { phase, period, .. } =
                    working.grant.advance(working.state, instant);
                // The last period keeps its stored limits, even if the zone's rules have changed.
                let last = transition.period;
                let is_last = period.end > last.start.midpoint(last.end);
                self.enter_period(transition.index, phase, if is_last { last } else { period });
            }
        }
        self.rebalance_at(instant);
    }

    /// Crosses the last boundary of `transitions`, at `instant`.
    pub(super) fn finish_transitions(&mut self, transitions: &[Transition], instant: UnixSeconds) {
        for transition in transitions {
            self.enter_period(transition.index, transition.phase, transition.period);
        }
        self.rebalance_at(instant);
    }

    /// Gives the grant at `index` the terms of `new`, and moves it to `phase` and `period`.
    pub(super) fn replace_terms(
        &mut self,
        index: usize,
        new: GrantRef<'a>,
        phase: Phase,
        period: Period,
    ) {
        let Some(working) = self.grants.as_slice().get(index) else {
            return;
        };
        // An expired grant that returns in a later period carries what it had left.
        let was_live = working.grant.from < working.grant.until;
        let remaining = working.grant.remaining(&working.state);
        let carried = (period != working.state.period).then(|| {
            new.max_rollover()
                .capped_at(if was_live { remaining } else { 0 })
        });
        self.enter_period(index, phase, period);
        if let Some(working) = self.grants.as_mut_slice().get_mut(index) {
            working.state.carried = carried.unwrap_or(working.state.carried);
            working.grant = new;
        }
    }

    pub(super) fn undo_usage(&mut self, usage: &Usage) {
        for (serial, amount) in usage.by_grant.iter() {
            if serial == DEBT_SERIAL {
                self.debt -= i128::from(amount);
            } else if let Some(working) = self.grants.get_mut(serial) {
                working.state.used = working.state.used.wrapping_sub_unsigned(amount);
            }
        }
    }

    /// Restores the state before the boundaries of `segment`.
    pub(super) fn undo_boundaries(&mut self, segment: &Segment) -> Redo<'a> {
        let mut redo = Redo {
            transitions: Transitions::new(),
            upserts: Vec::new(),
        };
        for &(serial, previous) in &segment.previous_states {
            let Some(index) = self.grants.load(serial) else {
                continue;
            };
            let Some(working) = self.grants.as_mut_slice().get_mut(index) else {
                continue;
            };
            let GrantState { phase, period, .. } = std::mem::replace(&mut working.state, previous);
            redo.transitions.push(Transition {
                index,
                phase,
                period,
            });
            if period != previous.period && working.journaled != 0 {
                let journaled = std::mem::take(&mut working.journaled);
                self.past_usage
                    .push((serial, period.start, -i128::from(journaled)));
            }
        }
        for &(serial, period, used) in &segment.closed_periods {
            self.past_usage.push((serial, period, -i128::from(used)));
        }
        for &(serial, terms) in &segment.previous_terms {
            if let Some(index) = self.grants.load(serial)
                && let Some(working) = self.grants.as_mut_slice().get_mut(index)
            {
                let previous = GrantRef::New(Box::new(working.grant.with_terms(terms)));
                redo.upserts
                    .push((index, std::mem::replace(&mut working.grant, previous)));
            }
        }
        self.debt = segment.debt.to_i128();
        redo
    }
}

impl<'a> Redo<'a> {
    pub fn transitions(&self) -> &[Transition] {
        &self.transitions
    }

    /// Crosses the last boundary, at `instant`.
    pub fn finish(
        &mut self,
        ledger: &mut Ledger<'a>,
        builder: &mut SegmentBuilder,
        instant: UnixSeconds,
    ) {
        if self.upserts.is_empty() {
            return ledger.finish_transitions(&self.transitions, instant);
        }
        self.transitions
            .sort_unstable_by_key(|transition| transition.index);
        for (index, grant) in self.upserts.drain(..) {
            let found = self
                .transitions
                .binary_search_by_key(&index, |transition| transition.index);
            if let Some(transition) = found.ok().and_then(|found| self.transitions.get(found)) {
                builder.record_upsert(ledger, index);
                ledger.replace_terms(index, grant, transition.phase, transition.period);
            }
        }
        ledger.rebalance();
    }
}

impl SegmentBuilder {
    pub fn new(
        ledger: &mut Ledger,
        number: IntervalNumber,
        start: UnixSeconds,
        usage: Usage,
    ) -> Self {
        let grants = ledger.grants.as_slice().iter();
        Self {
            number,
            start,
            usage,
            debt: ledger.debt,
            states: grants.map(|working| working.state).collect(),
            previous_terms: Vec::new(),
        }
    }

    /// Records the terms and state of the grant at `index`, which an upsert is about to change.
    pub fn record_upsert(&mut self, ledger: &Ledger, index: usize) {
        self.add_loaded_states(ledger);
        if let Some(working) = ledger.grants.as_slice().get(index)
            && let Some(state) = self.states.get_mut(index)
        {
            *state = working.state;
            self.previous_terms
                .push((working.grant.serial, working.grant.get_terms()));
        }
    }

    /// Returns the segment that ends where interval `next_number` starts, at `end`.
    pub fn finish(
        mut self,
        ledger: &mut Ledger,
        next_number: IntervalNumber,
        end: UnixSeconds,
    ) -> Segment {
        self.add_loaded_states(ledger);
        self.previous_terms
            .sort_unstable_by_key(|(serial, _)| *serial);
        let is_upserted = |serial| {
            let terms = &self.previous_terms;
            terms.binary_search_by_key(&serial, |(key, _)| *key).is_ok()
        };
        let previous_states = (ledger.grants.as_slice().iter().zip(self.states))
            .filter(|(working, state)| working.state != *state || is_upserted(working.grant.serial))
            .map(|(working, state)| (working.grant.serial, state))
            .collect();
        ledger.has_overflowed |= self.debt > i64::MAX.into();
        Segment {
            header: SegmentHeader {
                number: self.number,
                boundary_count: next_number.saturating_sub(self.number).max(1) as u8,
                start: self.start,
                end,
            },
            usage: self.usage,
            debt: Amount::MAX.capped_at(self.debt),
            previous_states,
            previous_terms: self.previous_terms,
            closed_periods: std::mem::take(&mut ledger.closed_periods),
        }
    }

    /// A grant that was loaded after the segment began was in its stored state until then.
    fn add_loaded_states(&mut self, ledger: &Ledger) {
        let loaded = ledger.grants.as_slice().iter().skip(self.states.len());
        self.states
            .extend(loaded.map(|working| working.grant.state(ledger.grants.time())));
    }
}
