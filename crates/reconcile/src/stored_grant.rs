//! A row of `quota_grants`, and the rules by which its terms change.

use crate::snapshot::{Grant, Terms};

/// Redis keeps an ended grant at least this long, and only then can its name be reused.
const GRANT_RETENTION_SECONDS: i64 = 30 * 86_400;

#[derive(Clone, Debug, PartialEq)]
pub struct StoredGrant {
    pub version: i64,
    pub terms: Terms,
    pub carried: i64,
    /// The period to which `carried` and `base` belong.
    pub period: i64,
    /// Usage in that period that `quota_usage` does not count, such as the `USED` of a load. `None`
    /// until a baseline has been taken from Redis.
    pub base: Option<i64>,
    /// When Redis had these terms, by the Redis clock.
    pub updated_ms: i64,
    /// Whether Redis has ever had it on another schedule, so that entries may name wrong periods.
    pub is_contested: bool,
}

impl StoredGrant {
    /// For a grant that SQL does not have yet.
    pub(crate) fn new(grant: &Grant, time_ms: i64) -> Self {
        Self {
            version: grant.version,
            terms: grant.terms.clone(),
            carried: grant.carried,
            period: grant.period,
            base: None,
            updated_ms: time_ms,
            is_contested: false,
        }
    }

    pub(crate) fn to_grant(&self, name: &[u8], used: i64) -> Grant {
        Grant {
            name: name.to_vec(),
            version: self.version,
            terms: self.terms.clone(),
            carried: self.carried,
            period: self.period,
            used,
        }
    }

    /// As in `GRANT`, the higher version wins, and so does an equal one above 0 if `wins_tie`.
    /// Nothing changes the schedule.
    pub(crate) fn upsert(&mut self, grant: &Grant, time_ms: i64, wins_tie: bool) {
        let has_same_schedule = self.terms.has_same_schedule(&grant.terms);
        self.is_contested |= !has_same_schedule;
        let is_tie =
            grant.version == self.version && grant.version > 0 && grant.terms != self.terms;
        if grant.version > self.version || is_tie && wins_tie {
            let Terms {
                total,
                priority,
                until,
                ..
            } = grant.terms;
            self.terms = if has_same_schedule {
                grant.terms.clone()
            } else {
                Terms {
                    total,
                    priority,
                    until,
                    ..self.terms.clone()
                }
            };
            self.version = grant.version;
            self.updated_ms = time_ms;
        }
    }

    pub(crate) fn is_recent(&self, time_ms: i64) -> bool {
        time_ms - self.updated_ms < GRANT_RETENTION_SECONDS * 1000
    }

    pub(crate) fn has_ended(&self, time_ms: i64) -> bool {
        let until = self.terms.until;
        until.is_some_and(|until| until <= time_ms / 1000)
    }

    /// Whether Redis may have purged this grant by `time_ms`, so that its name may have been
    /// reused.
    pub(crate) fn may_be_purged(&self, time_ms: i64) -> bool {
        time_ms > self.updated_ms
            && self.has_ended(time_ms.saturating_sub(GRANT_RETENTION_SECONDS * 1000))
    }
}
