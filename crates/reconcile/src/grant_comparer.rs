//! Computes the expected state of each grant, from the sync's own tables or from a row of the user's.

use std::collections::BTreeSet;

use crate::compare::{Difference, Rules, StoredGrants, get_known_grant};
use crate::snapshot::{Grant, Part, RedisSnapshot};
use crate::sql_state::{Relation, SqlState, UNLIMITED_TOTAL, UserRow};
use crate::stored_grant::StoredGrant;

pub(crate) struct GrantComparer<'a> {
    pub snapshot: &'a RedisSnapshot,
    pub state: &'a SqlState,
    pub rules: Rules<'a>,
    pub is_exact: bool,
    pub is_diverged: bool,
    /// SQL's grants, which receive the values that Redis owns.
    pub stored: StoredGrants,
    /// What SQL must add to equal a trusted Redis.
    pub usage: Vec<Part>,
}

impl GrantComparer<'_> {
    pub fn list_differences(&mut self) -> Vec<Difference> {
        let mut differences = Vec::new();
        for grant in &self.snapshot.grants {
            let mut sql = match self.state.rows.get(&grant.name) {
                Some(row) if self.is_exact => expect_from_row(grant, row),
                Some(row @ UserRow::Balance(_)) => self.expect_from_balance(grant, row),
                Some(row) => Grant {
                    used: grant.used,
                    ..expect_from_row(grant, row)
                },
                None if self.is_exact => self.expect_from_stored(grant),
                None => self.expect_terms(grant),
            };
            if self.rules.trusts_redis && sql.used != grant.used {
                let amount = grant.used.wrapping_sub(sql.used);
                self.usage.push(Part {
                    grant: grant.name.clone(),
                    period: grant.period,
                    amount,
                });
                sql.used = grant.used;
            }
            if sql != *grant {
                differences.push(Difference::Grant {
                    redis: Some(grant.clone()),
                    sql,
                });
            }
        }
        if self.is_diverged {
            let missing = list_missing_row_grants(self.snapshot, self.state).flatten();
            differences.extend(missing.map(|sql| Difference::Grant { redis: None, sql }));
        }
        if self.is_exact {
            differences.extend(
                self.find_missing_grants()
                    .map(|sql| Difference::Grant { redis: None, sql }),
            );
        }
        differences
    }

    /// A balance can be compared while the account has a backlog, as the module sums its usage.
    fn expect_from_balance(&self, grant: &Grant, row: &UserRow) -> Grant {
        let parts = self.snapshot.unread_usage.as_ref();
        let Some(parts) = parts.filter(|_| self.state.is_included_in(self.snapshot)) else {
            return grant.clone();
        };
        let part = parts.iter().find(|part| part.grant == grant.name);
        let unread_amount = part.map_or(0, |part| part.amount);
        let stored = Grant {
            used: grant.used.wrapping_sub(unread_amount),
            ..grant.clone()
        };
        let mut expected = expect_from_row(&stored, row);
        expected.used = expected.used.wrapping_add(unread_amount);
        expected
    }

    /// Terms can be compared even while the account has a backlog.
    fn expect_terms(&mut self, grant: &Grant) -> Grant {
        let known = self.stored.get(&grant.name).filter(|known| {
            known.version >= grant.version
                && known.terms.has_same_schedule(&grant.terms)
                && !known.may_be_purged(self.snapshot.now_ms)
                && self.state.is_included_in(self.snapshot)
        });
        known.map_or_else(
            || grant.clone(),
            |known| Grant {
                version: known.version,
                terms: known.terms.clone(),
                ..grant.clone()
            },
        )
    }

    /// Returns the expected state of a grant by the sync's own tables.
    fn expect_from_stored(&mut self, grant: &Grant) -> Grant {
        let (state, now_ms, loss) = (self.state, self.snapshot.now_ms, self.rules.loss);
        let is_known = get_known_grant(state, &grant.name).is_some();
        let known = self
            .stored
            .entry(grant.name.clone())
            .or_insert_with(|| StoredGrant {
                // SQL may have lost this grant, and still bill another for usage transferred to it.
                base: (loss.affects_account && state.relation != Relation::New).then_some(0),
                ..StoredGrant::new(grant, now_ms)
            });
        if self.rules.trusts_redis {
            (known.version, known.terms) = (grant.version, grant.terms.clone());
            // SQL may have lost the record of a merge that changed the schedule.
            known.is_contested |= loss.affects_account && grant.terms.every.is_some();
        }
        known.upsert(grant, now_ms, false);

        // No baseline is taken from a side that has lost data.
        let is_suspect = loss.is_unaccepted && (loss.affects_account || is_known);
        let usage = state.get_usage(&grant.name, grant.period);
        if known.base.is_none()
            && (self.is_diverged && is_known && !loss.is_unaccepted && known.is_contested
                || self.rules.trusts_redis && is_suspect)
        {
            known.base = Some(0);
        } else if known.base.is_none() && !is_suspect {
            let base = (grant.used.wrapping_sub(usage)).wrapping_sub(state.sum_reapplied(grant));
            let has_lost_usage = self.is_diverged && is_known && !loss.affects_account;
            known.base = Some(if has_lost_usage { base.max(0) } else { base });
            (known.period, known.carried) = (grant.period, grant.carried);
        }
        if !known.terms.has_same_schedule(&grant.terms) {
            let mut expected = state.project_grant(&grant.name, known, now_ms / 1000);
            // These parts have SQL's period, so the snapshot still includes them.
            let is_moved = |part: &&Part| {
                part.grant == grant.name
                    && part.period == expected.period
                    && part.period != grant.period
            };
            let moved: i64 = self
                .snapshot
                .unstored
                .iter()
                .filter(is_moved)
                .map(|part| part.amount)
                .sum();
            expected.used = expected.used.wrapping_add(moved);
            return expected;
        }

        let mut carried = grant.carried;
        let has_rollover = grant.terms.rollover.is_some() || grant.carried != known.carried;
        if has_rollover && grant.period >= known.period {
            if self.is_diverged && !loss.is_unaccepted {
                let mut billed = state.clone();
                for part in &self.snapshot.unstored {
                    billed.add_usage(&part.grant, part.period, part.amount);
                }
                carried = billed
                    .project_grant(&grant.name, known, grant.period)
                    .carried;
            }
            if grant.period > known.period {
                known.base = known.base.map(|_| 0);
            }
            (known.period, known.carried) = (grant.period, carried);
        }
        let used = match known.base {
            Some(_) => state.compute_used(&grant.name, known, grant.period),
            None => Some(usage),
        };
        Grant {
            version: known.version,
            terms: known.terms.clone(),
            used: used.unwrap_or(grant.used),
            carried,
            ..grant.clone()
        }
    }

    /// Returns the grants that Redis has lost. Ended and empty ones matter only after a loss, when
    /// they keep a repeated `GRANT` from adding credit.
    fn find_missing_grants(&self) -> impl Iterator<Item = Grant> {
        let now_ms = self.snapshot.now_ms;
        let present: BTreeSet<_> = self
            .snapshot
            .grants
            .iter()
            .map(|grant| &grant.name)
            .collect();
        self.stored
            .iter()
            .filter(move |(name, _)| {
                !present.contains(name) && !self.state.rows.contains_key(*name)
            })
            .filter(move |(_, known)| {
                !known.has_ended(now_ms) || self.is_diverged && !known.may_be_purged(now_ms)
            })
            .map(move |(name, known)| {
                self.state
                    .get_latest_grant(name, known)
                    .project(now_ms / 1000)
            })
            .filter(|grant| self.is_diverged || grant.terms.total != 0 || grant.used != 0)
    }
}

/// An account is suspended if any of its rows is excluded, and resumed once none can be.
pub(crate) fn compare_suspension(snapshot: &RedisSnapshot, state: &SqlState) -> Option<Difference> {
    let mut rows = state.rows.values();
    let is_unknown = |row: &UserRow| matches!(row, UserRow::Unread | UserRow::Unreadable(_));
    let expected = rows.clone().any(|row| matches!(row, UserRow::Excluded))
        || (snapshot.is_suspended() && rows.any(is_unknown));
    (expected != snapshot.is_suspended()).then_some(Difference::Suspension(expected))
}

/// Returns each mapped grant that `snapshot` lacks, or `None` for one whose row is not usable.
pub(crate) fn list_missing_row_grants(
    snapshot: &RedisSnapshot,
    state: &SqlState,
) -> impl Iterator<Item = Option<Grant>> {
    let rows = state.rows.iter();
    rows.filter(|(name, _)| snapshot.grants.iter().all(|grant| grant.name != **name))
        .map(|(name, row)| create_grant_from_row(name, row))
}

/// Returns the grant that `QUOTA.LOAD` would create from `row`, or `None` if `row` has no amounts.
pub(crate) fn create_grant_from_row(name: &[u8], row: &UserRow) -> Option<Grant> {
    let grant = Grant {
        name: name.to_vec(),
        ..Grant::default()
    };
    let has_amounts = matches!(
        row,
        UserRow::Total { .. } | UserRow::Balance(_) | UserRow::Unlimited
    );
    has_amounts.then(|| expect_from_row(&grant, row))
}

/// Returns the expected state of a grant by its row in the user's table.
fn expect_from_row(grant: &Grant, row: &UserRow) -> Grant {
    let (total, used) = match *row {
        UserRow::Missing | UserRow::Unread | UserRow::Unreadable(_) | UserRow::Excluded => {
            (grant.terms.total, grant.used)
        }
        UserRow::Unlimited => (UNLIMITED_TOTAL, grant.used),
        UserRow::Total { total, used } => (total, used),
        UserRow::Balance(balance) => (balance.saturating_add(grant.used), grant.used),
    };
    // A grant's total cannot be negative, so the deficit counts as usage, as in `LOAD`.
    let mut sql = grant.clone();
    sql.terms.total = total.max(0);
    sql.used = used.saturating_sub(total.min(0));
    sql
}
