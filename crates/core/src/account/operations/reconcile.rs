//! The sync's operations: reading an account, acknowledging entries and correcting grants.

use std::collections::BTreeMap;

use super::grant::GrantSpec;
use super::open;
use super::recover::Recovery;
use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::state::grant::{Grant, GrantState};
use crate::account::transaction::Upsert;
use crate::account::types::RequestContext;
use crate::account::types::entry::{Correction, Cursor, EntryDetail, GrantSnapshot};
use crate::account::types::{Journaling, Settings};
use crate::protocol::EntryKind;
use crate::protocol::{
    GrantRow, MAX_GRANTS_PER_CALL, MAX_NAME_BYTES, MAX_SCOPE_BYTES, SUSPENDED_TOKEN_BYTES,
};
use crate::time::{Millis, Seconds, UnixSeconds, ZonedTime};
use crate::{Amount, Error, Result};

/// An account's state as journaled. It excludes transfers that are due but not yet written.
pub struct AccountView<'a> {
    pub settings: Settings,
    pub incarnation: u64,
    pub fencing_token: &'a [u8],
    pub grant_count: usize,
    pub grants: Vec<GrantSnapshot>,
}

/// A conditional update, applied only if `incarnation`, `fencing_token` and each grant still match.
pub struct ApplyCorrectionArguments<'a> {
    pub incarnation: u64,
    pub fencing_token: &'a [u8],
    pub new_fencing_token: &'a [u8],
    /// Acknowledges the entries up to and including this cursor.
    pub cursor: Option<Cursor>,
    pub corrections: Vec<GrantCorrection<'a>>,
    pub recovery: Recovery<'a>,
}

/// New terms and a delta to `used` for an existing grant, or the full state of a missing grant.
pub struct GrantCorrection<'a> {
    /// The version that the sync read, or `None` if the grant must be missing.
    pub expected_version: Option<Amount>,
    pub spec: GrantSpec<'a>,
    /// The rollover into the period of `spec`.
    pub carried: Amount,
}

impl<'a> GrantCorrection<'a> {
    /// Validates a row of `QUOTA.MEND` or `QUOTA.REMAKE`.
    pub fn from_row(row: &GrantRow<'a>, expected_version: Option<Amount>) -> Result<Self> {
        if !(1..=MAX_NAME_BYTES).contains(&row.name.len()) {
            return Err(Error::Length("name", MAX_NAME_BYTES));
        }
        if row
            .scope
            .is_some_and(|scope| !(1..=MAX_SCOPE_BYTES).contains(&scope.len()))
        {
            return Err(Error::Length("scope", MAX_SCOPE_BYTES));
        }
        let to_amount = |name, value| Amount::new(value).ok_or(Error::Negative(name));
        let parse_time = |name, text: &str| {
            ZonedTime::parse_stored(text.as_bytes())
                .map_err(|reason| Error::InvalidTime(name, reason))
        };
        let parse_until = |until| parse_time("until", itoa::Buffer::new().format(until));
        let spec = GrantSpec {
            name: row.name,
            version: to_amount("version", row.version)?,
            total: to_amount("total", row.total)?,
            priority: u8::try_from(row.priority)
                .map_err(|_| Error::OutOfRange("priority", 0, 255))?,
            from: row.from.map(|from| parse_time("from", from)).transpose()?,
            until: row.until.map(parse_until).transpose()?,
            every: row.every.map(str::parse).transpose()?,
            is_soft: row.soft,
            rollover: row
                .rollover
                .map(|max| to_amount("rollover", max))
                .transpose()?,
            period: Some(row.period),
            used: Some(row.used),
            scope: row.scope,
        };
        Ok(Self {
            expected_version,
            spec,
            carried: to_amount("carried", row.carried)?,
        })
    }
}

impl Account {
    /// Returns a view with up to [`MAX_GRANTS_PER_CALL`] grants, after the first `skip`.
    pub fn view(&self, now: Millis, skip: usize) -> AccountView<'_> {
        let time = self.clock.calendar_seconds(now);
        let is_purgeable = self.create_purge_filter(now);
        let known = self.grants.iter().filter(|grant| !is_purgeable(grant));
        AccountView {
            settings: self.settings,
            incarnation: self.incarnation(),
            fencing_token: self.fencing_token(),
            grant_count: self.grants.len() - self.iter_purgeable(now).count(),
            grants: known
                .skip(skip)
                .take(MAX_GRANTS_PER_CALL)
                .map(|grant| grant.snapshot(&grant.state(time)))
                .collect(),
        }
    }

    /// Returns the usage of each grant that does not renew, in the entries after the oldest
    /// `read_count`. A long journal takes several calls, which return `None`.
    pub fn sum_unread_usage(&self, read_count: usize) -> Option<BTreeMap<Box<[u8]>, i64>> {
        Some(
            self.journal
                .as_ref()?
                .sum_unread_usage(read_count)?
                .by_grant,
        )
    }

    /// Builds the change that removes the entries up to `cursor`. Returns their number.
    pub fn acknowledge(
        &self,
        cursor: Cursor,
        context: RequestContext,
        builder: &mut ChangeBuilder,
    ) -> Result<usize> {
        let Some(count) = self.count_up_to(cursor) else {
            return Ok(0);
        };
        self.transact(context, builder, |_| Ok(()))?;
        builder.push(&Operation::Acknowledge(count));
        builder.end_account();
        Ok(count)
    }

    /// Builds the change for `arguments`. Returns false if the account changed since the sync read
    /// it.
    pub fn apply_corrections(
        &self,
        arguments: &ApplyCorrectionArguments,
        context: RequestContext,
        builder: &mut ChangeBuilder,
    ) -> Result<bool> {
        let time = self.clock.calendar_seconds(context.now);
        let is_unchanged = |correction: &GrantCorrection| match self
            .find_grant(correction.spec.name, context.now)
        {
            Some(old) => {
                correction.expected_version == Some(old.version)
                    && (correction.spec.period == Some(old.state(time).period.start)
                        || correction.spec.check_immutable_terms(old).is_err())
            }
            None => correction.expected_version.is_none(),
        };
        if !(self.has_journal() || self.is_closing())
            || self.incarnation() != arguments.incarnation
            || self.fencing_token() != arguments.fencing_token
            || !arguments.corrections.iter().all(is_unchanged)
            || self.is_closing()
                && !(arguments.corrections.is_empty() && arguments.recovery.is_empty())
        {
            return Ok(false);
        }
        check_unique_names(&arguments.corrections)?;

        let dropped = arguments.cursor.and_then(|cursor| self.count_up_to(cursor));
        // An older copy of the account may have the same token, and must not get the new one.
        if arguments.cursor.is_some() && dropped.is_none() {
            return Ok(false);
        }
        let recovery = &arguments.recovery;
        if !recovery.deleted_grants.is_empty() && !arguments.corrections.is_empty() {
            return Err(Error::Invalid("DELETE cannot be combined with corrections"));
        }
        let mut serials = Vec::new();
        // Updating only the fencing token is not a write, so it does not reset `IDLE`.
        if !arguments.corrections.is_empty() {
            // A merge can cross a threshold that only SQL has.
            let alerts = recovery.alerts.as_ref().or(self.get_alerts());
            self.transact_with_alerts(alerts, context, builder, |transaction| {
                transaction.upsert_grants(|upsert| {
                    for correction in &arguments.corrections {
                        let (serial, applied) = correction.apply(self, context.now, upsert)?;
                        serials.push((correction.spec.name, serial));
                        let detail = EntryDetail::Correction(Box::new(applied));
                        upsert.journal_detail(EntryKind::Correction, detail);
                    }
                    Ok(())
                })
            })?;
        } else if !recovery.deleted_grants.is_empty() {
            self.delete_grants(&recovery.deleted_grants, context, builder)?;
        } else if dropped.is_some() {
            self.transact(context, builder, |_| Ok(()))?;
        }
        recovery.push_operations(self, serials, context.now, builder);
        if recovery.closes_if_drained && dropped.unwrap_or(0) == self.entry_count() {
            open::push_close(context.now, builder);
        }
        if let Some(count) = dropped {
            builder.push(&Operation::Acknowledge(count));
        }
        if arguments.new_fencing_token != arguments.fencing_token {
            builder.push(&Operation::Incarnation {
                incarnation: arguments.incarnation,
                fencing_token: arguments.new_fencing_token,
            });
        }
        builder.end_account();
        Ok(true)
    }

    /// Whether the sync has suspended the account, because none of its rows passes `where`.
    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.fencing_token().len() == SUSPENDED_TOKEN_BYTES
    }

    fn incarnation(&self) -> u64 {
        self.journal
            .as_ref()
            .map_or(0, |journal| journal.incarnation)
    }

    /// Returns what the sync last stored in the account, which is empty before its first check.
    pub fn fencing_token(&self) -> &[u8] {
        self.journal
            .as_ref()
            .map_or(&[], |journal| journal.fencing_token())
    }

    fn count_up_to(&self, cursor: Cursor) -> Option<usize> {
        self.journal.as_ref()?.count_up_to(cursor)
    }
}

/// Builds the change that recreates a missing account from SQL. The grants are not journaled,
/// because SQL already has them.
pub fn recreate(
    incarnation: u64,
    fencing_token: &[u8],
    id_retention: Seconds,
    grants: &[GrantCorrection],
    recovery: &Recovery,
    context: RequestContext,
    builder: &mut ChangeBuilder,
) -> Result<()> {
    check_unique_names(grants)?;
    let account = open::create(
        Settings {
            journaling: Journaling::Always,
            id_retention,
            ..Settings::default()
        },
        None,
        context.now,
        builder,
    );
    builder.push(&Operation::Incarnation {
        incarnation,
        fencing_token,
    });
    let mut serials = Vec::new();
    account.transact(context, builder, |transaction| {
        transaction.upsert_grants(|upsert| {
            for grant in grants {
                serials.push((
                    grant.spec.name,
                    grant.apply(&account, context.now, upsert)?.0,
                ));
            }
            Ok(())
        })?;
        let thresholds = recovery.alerts.unwrap_or_default();
        transaction.fire_alerts_for_loss(&thresholds, recovery.expired_credit);
        Ok(())
    })?;
    recovery.push_operations(&account, serials, context.now, builder);
    builder.end_account();
    Ok(())
}

fn check_unique_names(corrections: &[GrantCorrection]) -> Result<()> {
    let mut names: Vec<_> = corrections
        .iter()
        .map(|correction| correction.spec.name)
        .collect();
    names.sort_unstable();
    if !names.is_sorted_by(|a, b| a != b) {
        return Err(Error::Duplicate("grant"));
    }
    Ok(())
}

impl GrantCorrection<'_> {
    /// Returns the grant's state at `time`, if it has no usage after that of this row.
    pub fn project(&self, time: UnixSeconds) -> GrantState {
        self.create_grant(time).state(time)
    }

    /// A `period` of 0 stands for the one at `time`.
    fn create_grant(&self, time: UnixSeconds) -> Grant {
        let mut grant = self.spec.to_grant();
        let time = self
            .spec
            .period
            .filter(|period| *period != 0)
            .unwrap_or(time);
        let period = grant
            .schedule()
            .map(|schedule| schedule.resolve_period(grant.from, time));
        grant.store_period(period.unwrap_or_default(), self.carried);
        grant.used = self.spec.used.unwrap_or(0);
        grant
    }

    /// Returns the grant's serial, and what has changed.
    fn apply(
        &self,
        account: &Account,
        now: Millis,
        upsert: &mut Upsert,
    ) -> Result<(u32, Correction)> {
        let (spec, delta) = (&self.spec, self.spec.used.unwrap_or(0));
        spec.validate()?;
        let time = account.clock.calendar_seconds(now);
        let mut before = None;
        let serial = match account.find_grant(spec.name, now) {
            None => upsert.add_grant(self.create_grant(time)),
            // A lost grant was created again on another schedule. Its usage moves to this one.
            Some(old) if spec.check_immutable_terms(old).is_err() => {
                let used = upsert.get_journaled_state(old.serial)?.used;
                before = Some((old.total, used));
                let serial = upsert.add_grant(Grant {
                    used: 0,
                    ..self.create_grant(time)
                });
                let state = upsert.get_journaled_state(serial)?;
                upsert.correct_rollover(serial, state.carried);
                let missing = used
                    .checked_sub(state.used)
                    .and_then(|used| used.checked_add(delta));
                upsert.correct_usage(serial, missing.ok_or(Error::Overflow)?)?;
                serial
            }
            Some(old) => {
                upsert.update_grant(old, spec.to_grant());
                let state = upsert.get_journaled_state(old.serial)?;
                before = Some((old.total, state.used));
                // The new terms may have moved an expired grant to a later period, to which the
                // delta does not apply.
                if spec.period == Some(state.period.start) {
                    upsert.correct_usage(old.serial, delta)?;
                    if old.renews() && self.carried != state.carried {
                        upsert.correct_rollover(old.serial, self.carried);
                    }
                }
                old.serial
            }
        };

        let state = upsert.get_journaled_state(serial)?;
        // After a downgrade, usage beyond the total is no sign of lost writes.
        if let Some(old) = account.find_grant(spec.name, now)
            && let Some((_, old_used)) = before
            && old.renews()
            && !old.is_soft
            && spec.total >= old.total
        {
            let lost_rollover = old.state(time).carried.to_i128() - state.carried.to_i128();
            let lost = i128::from(state.used) - i128::from(old_used) + lost_rollover;
            upsert.mark_overspent(serial, lost.min(old_used.into()));
        }
        let correction = Correction {
            grant: spec.name.into(),
            period: state.period.start,
            before,
            after: (spec.total, state.used),
        };
        Ok((serial, correction))
    }
}
