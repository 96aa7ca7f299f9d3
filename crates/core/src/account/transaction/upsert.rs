//! Creates grants and changes their terms, which is a boundary in the history.

use super::AccountTransaction;
use super::boundaries::SegmentBuilder;
use super::journal::ChangeWriter;
use super::ledger::Ledger;
use super::working_set::{GrantRef, WorkingGrant};
use crate::account::state::grant::{Grant, GrantState, GrantTotals, Phase};
use crate::account::state::segment::Usage;
use crate::account::types::entry::EntryDetail;
use crate::account::types::idempotency::Allocations;
use crate::protocol::EntryKind;
use crate::time;
use crate::{Amount, Error, Result};

/// The changes to grants that make up one boundary.
pub struct Upsert<'t, 'a> {
    ledger: &'t mut Ledger<'a>,
    writer: &'t mut ChangeWriter<'a>,
    segment: SegmentBuilder,
    /// `(serial, amount)` for each `used` that was corrected.
    corrections: Vec<(u32, i64)>,
    /// `(serial, amount)` for each renewing grant whose credit may have been spent twice.
    overspent: Vec<(u32, i128)>,
}

impl<'a> AccountTransaction<'a> {
    /// Applies `body` as one boundary, after which credit pays debt. Returns the new totals.
    pub fn upsert_grants(
        &mut self,
        body: impl FnOnce(&mut Upsert<'_, 'a>) -> Result<()>,
    ) -> Result<GrantTotals> {
        let held = self.get_held();
        let (ledger, timeline) = (&mut self.copy.ledger, &mut self.copy.timeline);
        let (number, start, time) = (timeline.number(), timeline.start(), ledger.grants.time());
        // No request can be placed in an empty first second, so it needs no segment.
        let is_unreachable = timeline.is_empty() && held == 0 && start >= time;
        let mut upsert = Upsert {
            segment: SegmentBuilder::new(ledger, number, start, timeline.take_usage()),
            ledger,
            writer: &mut self.writer,
            corrections: Vec::new(),
            overspent: Vec::new(),
        };
        body(&mut upsert)?;
        upsert.transfer_overspent_usage();
        upsert.ledger.rebalance();

        if !upsert.corrections.is_empty() {
            upsert.undo_duplicate_transfers();
            timeline.restart(time);
        } else if !is_unreachable {
            let next_number = number.saturating_add(1);
            timeline.push_segment(upsert.segment.finish(upsert.ledger, next_number, time));
            timeline.set_current(next_number, time, Usage::default());
            timeline.prune();
        }
        let totals = self.check_totals(held)?;
        self.writer.journal_transfers(&mut self.copy.ledger)?;
        Ok(totals)
    }

    /// Returns what grant `serial` contributes to the account's totals.
    pub fn get_grant_totals(&mut self, serial: u32) -> GrantTotals {
        let working = self.copy.ledger.grants.get_mut(serial);
        working.map_or_else(GrantTotals::default, |working| {
            working.grant.totals(&working.state)
        })
    }
}

impl Upsert<'_, '_> {
    /// Adds `grant` with its initial usage, which is not journaled as usage. Returns its serial.
    pub fn add_grant(&mut self, mut grant: Grant) -> u32 {
        // Reuse the serial of a grant with this name: a purgeable one, or a new debt grant.
        let mut loaded = self.ledger.grants.as_slice().iter();
        let existing = (self.ledger.grants.stored().with_name(&grant.name))
            .or_else(|| Some(&*loaded.find(|other| *other.grant.name == *grant.name)?.grant));
        let serial = existing.map(|existing| existing.serial);
        let serial = serial.unwrap_or_else(|| self.ledger.allocate_serial());
        grant.serial = serial;

        // Use the server time: a clock regression pauses only grants that observed the later time.
        let time = time::unix(self.writer.now());
        let mut new = WorkingGrant::new(GrantRef::New(Box::new(grant)), time);
        // Before this boundary, a replay treats the grant as expired.
        let GrantState { phase, period, .. } = new.state;
        new.state.phase = Phase::Expired;
        let carried_debt = self.ledger.grants.get_mut(serial).map_or(0, |old| old.debt);
        new.debt = carried_debt;
        new.journaled = new.journaled.saturating_add(carried_debt);
        self.ledger.grants.put(new);
        if let Some(index) = self.ledger.grants.load(serial) {
            self.segment.record_upsert(self.ledger, index);
            self.ledger.enter_period(index, phase, period);
        }
        serial
    }

    /// Gives the stored grant `old` the terms of `new`. Its schedule and usage remain.
    pub fn update_grant(&mut self, old: &Grant, mut new: Grant) {
        new.serial = old.serial;
        new.seen = old.seen.max(self.ledger.grants.time());
        new.retained_until = old.retained_until;
        if old.renews() {
            (new.from, new.from_offset) = (old.from, old.from_offset);
            new.renewal.clone_from(&old.renewal);
        }
        if let Some(index) = self.ledger.grants.load(old.serial)
            && let Some(working) = self.ledger.grants.as_slice().get(index)
        {
            let GrantState { phase, period, .. } = new.advance(working.state, new.seen);
            self.segment.record_upsert(self.ledger, index);
            self.ledger
                .replace_terms(index, GrantRef::New(Box::new(new)), phase, period);
        }
    }

    /// Returns the state of grant `serial`, with the `used` that the journal accounts for.
    pub fn get_journaled_state(&mut self, serial: u32) -> Result<GrantState> {
        let working = self.ledger.grants.get_mut(serial).ok_or(Error::Overflow)?;
        Ok(GrantState {
            used: working.journaled,
            ..working.state
        })
    }

    /// Adds `amount` to the `used` of grant `serial` without billing it. The history restarts,
    /// because replaying it would undo the correction.
    pub fn correct_usage(&mut self, serial: u32, amount: i64) -> Result<()> {
        if let Some(working) = self.ledger.grants.get_mut(serial).filter(|_| amount != 0) {
            let add_amount = |used: i64| used.checked_add(amount).ok_or(Error::Overflow);
            working.state.used = add_amount(working.state.used)?;
            working.journaled = add_amount(working.journaled)?;
            self.corrections.push((serial, amount));
        }
        Ok(())
    }

    /// Sets what grant `serial` has carried into its current period, and restarts the history.
    pub fn correct_rollover(&mut self, serial: u32, carried: Amount) {
        if let Some(working) = self.ledger.grants.get_mut(serial) {
            working.state.carried = carried;
            self.corrections.push((serial, 0));
        }
    }

    /// Moves up to `amount` of what the renewing grant `serial` has used beyond its limit to other
    /// credit or to debt, once all grants are corrected. Its renewal would otherwise forgive that.
    pub fn mark_overspent(&mut self, serial: u32, amount: i128) {
        self.overspent.push((serial, amount));
    }

    fn transfer_overspent_usage(&mut self) {
        for (serial, limit) in std::mem::take(&mut self.overspent) {
            let Some(working) = self.ledger.grants.get_mut(serial) else {
                continue;
            };
            let amount = limit.min(-working.grant.remaining(&working.state));
            if amount > 0 && working.is_live() {
                let (scope, period) = (working.grant.scope_id(), working.state.period.start);
                self.ledger.add_usage(serial, period, -amount);
                (self.ledger).apply_usage(scope, amount, &mut Allocations::new());
            }
        }
    }

    /// Journals the terms and usage of grant `serial`.
    pub fn journal_grant(&mut self, serial: u32, has_journal: bool) {
        if let Some(working) = self.ledger.grants.get_mut(serial).filter(|_| has_journal) {
            let snapshot = working.grant.snapshot(&working.state_with_debt());
            self.journal_detail(EntryKind::Grant, EntryDetail::Grant(Box::new(snapshot)));
        }
    }

    pub fn journal_detail(&mut self, kind: EntryKind, detail: EntryDetail) {
        self.writer.journal_detail(kind, detail);
    }

    /// If a failover duplicated a transfer, SQL subtracted it from the source grant twice. This
    /// moves usage back until that grant reaches 0, first from grants that were corrected upwards.
    fn undo_duplicate_transfers(&mut self) {
        self.corrections.sort_unstable();
        let was_raised = |serial| {
            let found = self
                .corrections
                .binary_search_by_key(&serial, |(key, _)| *key);
            let correction = found.ok().and_then(|index| self.corrections.get(index));
            correction.is_some_and(|(_, amount)| *amount > 0)
        };
        for &(serial, amount) in &self.corrections {
            if let Some(state) = self
                .ledger
                .grants
                .get_mut(serial)
                .map(|working| working.state)
                && amount < 0
                && state.used < 0
            {
                let deficit = -i128::from(state.used);
                let time = self.ledger.grants.time();
                let moved = deficit - self.ledger.cancel_latest_usage(time, deficit, was_raised);
                self.ledger.add_usage(serial, state.period.start, moved);
                self.ledger.rebalance();
            }
        }
    }
}
