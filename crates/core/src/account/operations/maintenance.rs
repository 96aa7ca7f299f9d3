//! Background maintenance: journaling due transfers and alerts, freeing expired data and deleting
//! idle accounts.

use super::open::LOADED_GRANT;
use crate::Amount;
use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::state::grant::{DEBT_GRANT, Grant, Phase};
use crate::account::state::segment::SegmentHeader;
use crate::account::types::Journaling;
use crate::account::types::RequestContext;
use crate::time::{Millis, NEVER, UnixSeconds};

const GRANTS_PER_CLEANUP: usize = 32;
const CLEANUP_HORIZON_MS: Millis = 600_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaintenanceAction {
    /// Apply the change, which does a bounded amount of work, and plan again.
    Apply,
    /// The account is idle, and all of its state can be reloaded.
    Delete,
    /// No work is due before this time, unless the account is written. Purging grants, and freeing
    /// the history or a small idempotency store, are not scheduled, and happen at the next visit.
    SleepUntil(Millis),
}

impl Account {
    /// Returns the earliest time at which maintenance may be due. Cheap enough to call after every
    /// write.
    #[inline]
    pub fn next_due_ms(&self) -> Millis {
        let due_ms = self.next_due_ms_without_alerts();
        if self.get_alerts().is_none() {
            return due_ms;
        }
        let boundary = self.grants.find_next_boundary(self.clock.last_write());
        due_ms.min(boundary.saturating_mul(1000))
    }

    #[inline]
    fn next_due_ms_without_alerts(&self) -> Millis {
        let next_expiry_ms = self.next_expiry_ms();
        // Most inactive accounts have few records. Scheduling their cleanup would use as much
        // memory as it frees.
        let can_defer = self.ids.is_small()
            && self.holds.is_none()
            && next_expiry_ms > self.clock.written.saturating_add(CLEANUP_HORIZON_MS);
        let next_expiry_ms = if can_defer { NEVER } else { next_expiry_ms };
        next_expiry_ms
            .min(self.next_transfer_ms())
            .min(self.idle_deadline_ms())
    }

    pub fn plan_maintenance(
        &self,
        context: RequestContext,
        builder: &mut ChangeBuilder,
    ) -> MaintenanceAction {
        let now = context.now;
        let time = self.clock.calendar_seconds(now);
        let next_drop = self.find_next_credit_drop(time);
        let next_drop_ms = next_drop.saturating_mul(1000);
        // The write is made even if no threshold is crossed, so that no instant is evaluated twice.
        if next_drop <= time || self.has_unwritten_boundary(now) && self.next_transfer_ms() != NEVER
        {
            if self.transact(context, builder, |_| Ok(())).is_err() {
                builder.clear();
                return MaintenanceAction::SleepUntil(NEVER);
            }
        } else {
            self.plan_cleanup(now, builder);
        }
        if !builder.is_empty() {
            builder.end_account();
            return MaintenanceAction::Apply;
        }
        if now < self.idle_deadline_ms() {
            return MaintenanceAction::SleepUntil(
                self.next_due_ms_without_alerts().min(next_drop_ms),
            );
        }

        let next_work_ms = self
            .next_expiry_ms()
            .min(self.next_transfer_ms())
            .min(next_drop_ms);
        if self.holds.is_some() || !self.ids.is_empty() || self.entry_count() > 0 {
            return MaintenanceAction::SleepUntil(next_work_ms);
        }
        match self
            .grants
            .iter()
            .rev()
            .find_map(|grant| self.required_until(grant, time))
        {
            Some(until) => {
                MaintenanceAction::SleepUntil(until.saturating_mul(1000).min(next_work_ms))
            }
            None => MaintenanceAction::Delete,
        }
    }

    /// Appends operations that free a bounded amount of expired data, if there is any.
    fn plan_cleanup(&self, now: Millis, builder: &mut ChangeBuilder) {
        if self.next_expiry_ms() <= now.max(self.clock.written) {
            builder.push(&Operation::Cleanup { now, grants: 0 });
        }
        let mut last_expiry = None;
        for grant in self.iter_purgeable(now).take(GRANTS_PER_CLEANUP) {
            builder.push(&Operation::PurgeGrant(grant.serial));
            last_expiry = last_expiry.max(Some(grant.until));
        }

        let (history, window_start) = (&self.history, self.get_window_start(now));
        let mut number = history.number();
        // Purging a grant that expired after the last write erases the boundary that ended the
        // stored interval, whose usage may refer to that grant.
        if let Some(start) = last_expiry.filter(|until| *until > self.clock.last_write())
            && history.has_begun()
        {
            number = number.saturating_add(1);
            builder.push(&Operation::BeginInterval { number, start });
        }
        let mut headers = history
            .segments()
            .iter()
            .map(|old| SegmentHeader::decode(old));
        let retained = headers.find(|header| header.end >= window_start);
        // Trimming a history that is still in use is left to its next boundary.
        let before = retained.map_or(number, |header| header.number);
        // With corrupt numbers, a drop that frees nothing would be repeated forever.
        let can_drop = (history.segments().first())
            .is_some_and(|oldest| SegmentHeader::decode_number(oldest) < before);
        if can_drop && (retained.is_none() || last_expiry.is_some()) {
            builder.push(&Operation::DropSegments { before });
        }
    }

    /// If a reload could not restore `grant`, returns the earliest time at which that may change.
    fn required_until(&self, grant: &Grant, time: UnixSeconds) -> Option<UnixSeconds> {
        let state = grant.state(time);
        let has_rollover = grant.max_rollover() > Amount::ZERO;
        // A reload would forget the grant, so that a repeated `GRANT` would add its credit again.
        let is_extra_on_loaded_account = self.settings.is_loaded && *grant.name != *LOADED_GRANT;
        if state.phase == Phase::Expired {
            // Extending the grant would restore its remaining credit.
            let could_carry = has_rollover && grant.remaining(&state) > 0;
            return (could_carry || is_extra_on_loaded_account).then(|| grant.tombstone_deadline());
        }
        let is_live = state.phase == Phase::Live;
        let has_unjournaled_usage = is_live
            && state.used != 0
            && (*grant.name == *DEBT_GRANT || self.settings.journaling != Journaling::Always);
        let is_needed = has_rollover
            || state.carried > Amount::ZERO
            || grant.has_pending_transfer(time)
            || has_unjournaled_usage
            || is_extra_on_loaded_account;
        is_needed.then(|| grant.next_change(&state))
    }

    /// Returns the earliest time at which idempotency records or a hold can be freed.
    #[inline]
    fn next_expiry_ms(&self) -> Millis {
        let hold = self
            .holds
            .as_ref()
            .map_or(NEVER, |holds| holds.first_deadline());
        self.clock.to_server_time(self.ids.next_due_ms().min(hold))
    }

    /// Returns the next time at which a transfer may need journaling.
    #[inline]
    fn next_transfer_ms(&self) -> Millis {
        let written = self.clock.last_write();
        if self.uses_v1_rules || !self.grants.have_pending_transfer(written) {
            return NEVER;
        }
        self.grants.find_next_boundary(written).saturating_mul(1000)
    }

    /// Returns the first instant after the last write at which time alone may cause an alert.
    fn find_next_credit_drop(&self, time: UnixSeconds) -> UnixSeconds {
        let list_drops = |_| self.grants.list_credit_drops(self.clock.last_write(), time);
        let instants = self.get_alerts().map(list_drops).unwrap_or_default();
        instants.first().copied().unwrap_or(NEVER)
    }

    fn idle_deadline_ms(&self) -> Millis {
        self.settings
            .idle_timeout
            .map_or(NEVER, |idle_timeout| idle_timeout.after(self.clock.written))
    }
}
