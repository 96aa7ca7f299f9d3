//! `GRANT`, which upserts a grant.

use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::state::grant::{DEBT_GRANT, Grant, Renewal, ZoneOffset};
use crate::account::types::RequestContext;
use crate::protocol::{MAX_GRANTS, MAX_RENEWING_GRANTS};
use crate::schedule::{Interval, Period, Schedule};
use crate::time::{self, NEVER, UnixSeconds, ZonedTime};
use crate::{Amount, Error, Outcome, Result};

const TERMS_CONFLICT: Error =
    Error::Conflict("the grant has other terms at this VERSION: raise VERSION, or use a new name");
const SCOPE_CONFLICT: Error =
    Error::Conflict("SCOPE cannot change: expire the grant and use a new name");
const SCHEDULE_CONFLICT: Error = Error::Conflict(
    "EVERY cannot change, nor can the FROM time or zone of a renewing grant: expire the grant and use a new name",
);

/// The arguments of `GRANT`.
#[derive(Clone, Default)]
pub struct GrantSpec<'a> {
    pub name: &'a [u8],
    pub total: Amount,
    pub from: Option<ZonedTime>,
    pub until: Option<ZonedTime>,
    pub every: Option<Interval>,
    pub is_soft: bool,
    pub rollover: Option<Amount>,
    pub priority: u8,
    pub used: Option<i64>,
    /// Any time in the period to which `used` belongs, or 0 for a non-renewing grant.
    pub period: Option<UnixSeconds>,
    pub version: Amount,
    pub scope: Option<&'a [u8]>,
}

impl Account {
    /// Builds the change that inserts the grant `spec`, or updates its terms.
    pub fn grant(
        &self,
        spec: &GrantSpec,
        context: RequestContext,
        builder: &mut ChangeBuilder,
    ) -> Result<Outcome> {
        spec.validate()?;
        let time = time::unix(context.now);
        spec.check_period(time)?;
        let old = self.find_grant(spec.name, context.now);
        if let Some(old) = old {
            if spec.version < old.version {
                return Ok(Outcome::Repeated);
            }
            match (spec.version == old.version, spec.has_same_terms(old)) {
                (true, true) => return Ok(Outcome::Repeated),
                (true, false) => return Err(TERMS_CONFLICT),
                (false, true) => return Ok(raise_version(old, spec, context, builder)),
                (false, false) => spec.check_immutable_terms(old)?,
            }
        }

        self.transact(context, builder, |transaction| {
            let before = old.map(|old| transaction.get_grant_totals(old.serial));
            let mut serial = old.map_or(0, |old| old.serial);
            let totals = transaction.upsert_grants(|upsert| {
                match old {
                    Some(old) => upsert.update_grant(old, spec.to_grant()),
                    None => serial = upsert.add_grant(spec.to_new_grant(time)),
                }
                upsert.journal_grant(serial, self.has_journal());
                Ok(())
            })?;
            // Refunds and stored accounts can exceed the limits, so reject only additions.
            let added = transaction.get_grant_totals(serial) - before.unwrap_or_default();
            if added.count > 0 && totals.count > MAX_GRANTS as i64 {
                let counted = "grants that are neither exhausted nor expired";
                return Err(Error::TooMany(counted, MAX_GRANTS));
            }
            if added.renewing_count > 0 && totals.renewing_count > MAX_RENEWING_GRANTS as i64 {
                let counted = "renewing grants that have not expired";
                return Err(Error::TooMany(counted, MAX_RENEWING_GRANTS));
            }
            Ok(())
        })?;
        builder.end_account();
        Ok(Outcome::Done)
    }
}

/// Updates only the version. A loader may do so at any time, so it affects neither `IDLE` nor the
/// journal.
fn raise_version(
    old: &Grant,
    spec: &GrantSpec,
    context: RequestContext,
    builder: &mut ChangeBuilder,
) -> Outcome {
    let mut grant = Grant {
        version: spec.version,
        ..old.clone()
    };
    grant.extend_tombstone_ttl(context.now, 0);
    builder.push(&Operation::grant(&grant));
    builder.end_account();
    Outcome::Done
}

impl<'a> GrantSpec<'a> {
    pub fn new(name: &'a [u8], total: Amount) -> Self {
        Self {
            name,
            total,
            ..Self::default()
        }
    }

    /// Checks that the options are consistent.
    pub fn validate(&self) -> Result<()> {
        let renews = self.every.is_some();
        // A loader that finds no usage may pass `USED 0 PERIOD 0`.
        let is_period_missing = |used| self.period.is_none_or(|period| period == 0 && used != 0);
        let is_plain = self.total == Amount::ZERO
            && self.from.is_none()
            && self.until.is_none()
            && self.scope.is_none();
        let message = match () {
            _ if renews && self.from.is_none() => "EVERY needs FROM",
            _ if !renews && self.is_soft => "SOFT needs EVERY",
            _ if self.is_soft && self.scope.is_some() => "a grant with SCOPE cannot be SOFT",
            _ if !renews && self.rollover.is_some() => "ROLLOVER needs EVERY",
            _ if self.period.is_some() && self.used.is_none() => "PERIOD needs USED",
            _ if renews && self.used.is_some_and(is_period_missing) => {
                "USED on a renewing grant needs PERIOD, a time in the period that it belongs to"
            }
            _ if self.name == DEBT_GRANT && !is_plain => {
                return Err(Error::Invalid(
                    "the grant named debt must have total 0, and no FROM, UNTIL or SCOPE",
                ));
            }
            _ => return Ok(()),
        };
        Err(Error::Syntax(message))
    }

    /// Creates the grant with no usage and a placeholder serial.
    pub(super) fn to_grant(&self) -> Grant {
        let renewal = |schedule| {
            Box::new(Renewal {
                schedule,
                period: Period::default(),
            })
        };
        let mut grant = Grant {
            version: self.version,
            priority: self.priority,
            is_soft: self.is_soft,
            from: self.from.as_ref().map_or(0, |from| from.unix),
            until: self.until.as_ref().map_or(NEVER, |until| until.unix),
            from_offset: self.from.as_ref().and_then(ZoneOffset::of),
            until_offset: self.until.as_ref().and_then(ZoneOffset::of),
            renewal: self.schedule().map(renewal),
            ..Grant::new(0, self.name, self.total)
        };
        grant.store_rollover(self.rollover.unwrap_or_default(), Amount::ZERO);
        if let Some(scope) = self.scope {
            grant.store_scope(scope);
        }
        grant
    }

    /// Fails if `period` is later than the period after the one at `time`.
    fn check_period(&self, time: UnixSeconds) -> Result<()> {
        if let Some(period) = self.period
            && let Some((schedule, from)) = self.schedule().zip(self.from.as_ref())
            && period > time
        {
            let current = schedule.period(from.unix, time);
            if period >= schedule.period(from.unix, current.end).end {
                return Err(Error::Invalid(
                    "PERIOD is more than one period ahead: give a time in the period that USED belongs to",
                ));
            }
        }
        Ok(())
    }

    /// Fails if the schedule or the scope differs from that of `old`.
    pub(super) fn check_immutable_terms(&self, old: &Grant) -> Result<()> {
        if !self.has_same_schedule(old) {
            return Err(SCHEDULE_CONFLICT);
        }
        if self.scope != old.scope() {
            return Err(SCOPE_CONFLICT);
        }
        Ok(())
    }

    /// Creates the grant with usage `used`, unless `period` has ended by `time`.
    fn to_new_grant(&self, time: UnixSeconds) -> Grant {
        let mut grant = self.to_grant();
        let current = grant.state(time).period;
        let specified_period = match grant.schedule().zip(self.period) {
            Some((schedule, time)) => Some(schedule.resolve_period(grant.from, time))
                .filter(|period| period.start <= time && period.end >= current.end),
            None => Some(current),
        };
        grant.used = specified_period.and(self.used).unwrap_or(0);
        grant.store_period(specified_period.unwrap_or(current), Amount::ZERO);
        grant
    }

    fn schedule(&self) -> Option<Schedule> {
        Some(Schedule::new(self.every?, self.from.as_ref()?))
    }

    fn has_same_schedule(&self, old: &Grant) -> bool {
        match (self.schedule(), old.schedule()) {
            (Some(new), Some(stored)) => {
                new.is_equivalent(stored)
                    && matches_stored(&self.from, old.from, old.from_offset, 0)
            }
            (new, stored) => new.is_none() && stored.is_none(),
        }
    }

    fn has_same_terms(&self, old: &Grant) -> bool {
        self.has_same_schedule(old)
            && self.scope == old.scope()
            && self.total == old.total
            && self.priority == old.priority
            && self.is_soft == old.is_soft
            && self.rollover.unwrap_or_default() == old.max_rollover()
            && matches_stored(&self.from, old.from, old.from_offset, 0)
            && matches_stored(&self.until, old.until, old.until_offset, NEVER)
    }
}

/// Returns whether `time` matches `stored`. `none` is the stored value for an absent time.
fn matches_stored(
    time: &Option<ZonedTime>,
    stored: UnixSeconds,
    offset: Option<ZoneOffset>,
    none: UnixSeconds,
) -> bool {
    time.as_ref().map_or(stored == none, |time| {
        time.matches_stored(stored, offset.map(ZoneOffset::seconds))
    })
}
