//! `SHOW`, and the conditions of `IDLE`.

use crate::account::{Account, Hold};
use crate::grant::{DEBT_GRANT, Grant};
use crate::setup::LOADED_GRANT;
use crate::{AccountSummary, GrantSummary, HoldSummary, Terms};

impl Account {
    fn list_grants(&self) -> impl Iterator<Item = &Grant> {
        let grants = self.balances.grants.iter();
        grants.filter(|grant| !self.purged.contains(&*grant.name))
    }

    pub fn summarize(&self) -> AccountSummary {
        let balance = self.balances.get_balance(None) as i64;
        let available = self.get_available(None);
        let held = balance - available;
        let kept = self.holds.iter().map(|hold| hold.amount).sum::<i64>() - held;
        let now = self.get_second();
        let mut grants = Vec::from_iter(self.list_grants());
        grants.sort_by_key(|grant| {
            let is_active =
                grant.is_live(now) && (grant.is_renewing() || grant.get_remaining() > 0);
            let boundary = grant.get_next_boundary(now).unwrap_or(i64::MAX);
            let Terms {
                scope, priority, ..
            } = grant.terms;
            let rank = is_active.then_some((scope.is_none(), scope, priority, boundary));
            (!is_active, rank, &grant.name)
        });
        let summary = AccountSummary {
            balance,
            debt: self.balances.debt as i64,
            held,
            kept,
            available,
            journal: self.has_journal,
            id_retention: self.id_retention,
            idle_timeout: self.idle_timeout,
            alerts: self.thresholds.iter().rev().copied().collect(),
            grants: grants
                .into_iter()
                .map(|grant| self.summarize_grant(grant))
                .collect(),
            holds: self
                .holds
                .iter()
                .map(|hold| self.summarize_hold(hold))
                .collect(),
        };
        summary.normalize()
    }

    fn summarize_grant(&self, grant: &Grant) -> GrantSummary {
        let terms = &grant.terms;
        GrantSummary {
            name: grant.name.to_string(),
            total: terms.total,
            used: self.get_used(grant) as i64,
            period: grant.period,
            renews: grant.get_renewal_time(),
            is_live: grant.is_live(self.get_second()),
            from: terms.from.map(|from| from.unix),
            until: terms.until,
            priority: terms.priority.into(),
            version: self.versions[&*grant.name],
            is_soft: terms.is_soft,
            rollover: terms.rollover,
            carried: grant.carried as i64,
            scope: terms.scope.map(String::from),
        }
    }

    fn summarize_hold(&self, hold: &Hold) -> HoldSummary {
        HoldSummary {
            ttl_ms: hold.deadline_ms - self.now_ms,
            id: hold.id.clone(),
            amount: hold.amount,
        }
    }

    pub fn is_deletable(&self) -> bool {
        self.idle_timeout > 0
            && self.now_ms - self.last_write_ms >= self.idle_timeout * 1000
            && self.holds.is_empty()
            && self.records.is_empty()
            && self.entries.is_empty()
            && self.balances.debt == 0
            && self.list_grants().all(|grant| self.is_reloadable(grant))
    }

    fn is_reloadable(&self, grant: &Grant) -> bool {
        let now = self.get_second();
        if self.is_loaded && *grant.name != *LOADED_GRANT {
            return false;
        }
        if grant.is_expired(now) || grant.is_cancelled() {
            return grant.terms.rollover == 0 || grant.get_remaining() <= 0;
        }
        let is_current = grant.is_live(now) && grant.period <= now;
        let is_usage_in_sql = is_current && self.is_always_journaled && *grant.name != *DEBT_GRANT;
        grant.terms.rollover == 0 && grant.carried == 0 && (grant.used == 0 || is_usage_in_sql)
    }
}
