//! `OPEN`, `LOAD` and `GRANT`.

use crate::account::{Account, DAY};
use crate::balances::Upsert;
use crate::grant::{DEBT_GRANT, Grant};
use crate::{CONFLICT, ERR, Entry, Error, GrantArguments, Settings, Terms};

pub const LOADED_GRANT: &str = "quota";

impl Account {
    pub fn load(total: i64, used: i64, now_ms: i64) -> Result<Self, Error> {
        let mut account = Self::new(true, now_ms);
        account.is_loaded = true;
        account.idle_timeout = DAY;
        account.upsert_grant(&GrantArguments {
            name: LOADED_GRANT.into(),
            terms: Terms {
                total: total.max(0),
                ..Terms::default()
            },
            used: Some(used.checked_sub(total.min(0)).ok_or(ERR)?),
            ..GrantArguments::default()
        })?;
        Ok(account)
    }

    /// Returns whether a setting changed.
    pub fn configure(&mut self, settings: &Settings) -> bool {
        let old = (self.has_journal, self.id_retention, self.idle_timeout);
        if !self.has_journal {
            self.unjournaled_usage = self.list_usage();
        }
        self.has_journal |= settings.journal;
        self.id_retention = settings.id_retention.unwrap_or(self.id_retention);
        self.idle_timeout = settings.idle_timeout.unwrap_or(self.idle_timeout);
        let old_thresholds = self.thresholds.clone();
        if let Some(thresholds) = settings.alerts {
            self.thresholds = thresholds.iter().copied().collect();
        }
        self.record_write();
        old != (self.has_journal, self.id_retention, self.idle_timeout)
            || old_thresholds != self.thresholds
    }

    /// Returns whether the grant changed.
    pub fn upsert_grant(&mut self, arguments: &GrantArguments) -> Result<bool, Error> {
        let GrantArguments { name, terms, .. } = arguments;
        validate_terms(name, terms)?;
        let grant = Grant::new(name, terms, self.get_second());
        let new_grant = set_initial_usage(grant.clone(), arguments, self.get_second())?;
        let was_purged = self.purged.remove(name);
        let old_version = self.versions.insert(name.clone(), arguments.version);
        let Some(old_version) = old_version.filter(|_| !was_purged) else {
            self.unjournaled_usage
                .push(new_grant.to_part(new_grant.used));
            self.apply_upsert(name, Upsert::Insert(new_grant))?;
            return Ok(true);
        };
        let old = &self.balances.find_grant(name).unwrap().terms;
        if arguments.version < old_version {
            return Ok(false);
        }
        if terms.normalize() == old.normalize() {
            return Ok(arguments.version > old_version);
        }
        if arguments.version == old_version
            || (terms.get_schedule(), terms.scope) != (old.get_schedule(), old.scope)
        {
            return Err(CONFLICT);
        }
        self.apply_upsert(name, Upsert::Update(grant))?;
        Ok(true)
    }

    fn apply_upsert(&mut self, name: &str, upsert: Upsert) -> Result<(), Error> {
        self.balances.time = self.get_second();
        self.balances.apply_upsert(&upsert);
        let grant = self.balances.find_grant(name).unwrap();
        self.append_entry(Entry {
            grant_usage: Some(grant.to_part(self.get_used(grant))),
            ..Entry::new("grant", "", 0, [])
        });
        let overdrawn = self.balances.rebalance_grants();
        self.assign_debt(overdrawn);
        self.history.add_boundary(self.get_second(), Some(upsert));
        self.replay_history();
        self.record_write();
        self.check_limits()
    }
}

fn validate_terms(name: &str, terms: &Terms) -> Result<(), Error> {
    let plain_terms = Terms {
        priority: terms.priority,
        ..Terms::default()
    };
    let is_invalid = (name == DEBT_GRANT && *terms != plain_terms)
        || (terms.every.is_none() && (terms.is_soft || terms.rollover > 0))
        || (terms.is_soft && terms.scope.is_some());
    if is_invalid { Err(ERR) } else { Ok(()) }
}

/// Applies `USED`, unless `PERIOD` is before the current period. Fails if it is after the next.
fn set_initial_usage(
    mut grant: Grant,
    arguments: &GrantArguments,
    now: i64,
) -> Result<Grant, Error> {
    if let Some((time, (every, from))) = arguments.period.zip(arguments.terms.get_schedule()) {
        if time < grant.period {
            return Ok(grant);
        }
        grant.set_period(time);
        let (_, next_start) = every.get_period_bounds(from, now);
        if grant.period > next_start {
            return Err(ERR);
        }
    }
    grant.used = arguments.used.unwrap_or(0).into();
    Ok(grant)
}
