//! An account's amounts, grants and holds, from `QUOTA.SHOW` or else from SQL.

use anyhow::Result;
use quota_core::account::{GrantCorrection, GrantState, Phase};
use quota_core::time::{NEVER, ZonedTime};
use reconcile::{Grant, SqlState};
use serde::Serialize;

use super::time::Time;
use crate::names::encode_name;
use crate::redis::MapReply;

#[derive(Default, Serialize)]
pub struct Credit {
    /// `None` if Redis lacks the account.
    pub amounts: Option<Amounts>,
    /// The thresholds, highest first.
    pub alerts: Vec<i64>,
    pub next_renewal: Option<Time>,
    pub grant_count: usize,
    pub grants: Vec<GrantSummary>,
    pub hold_count: usize,
    pub holds: Vec<Hold>,
}

/// For requests without a scope.
#[derive(Clone, Copy, Serialize)]
pub struct Amounts {
    pub available: i64,
    pub balance: i64,
    pub held: i64,
    pub debt: i64,
}

#[derive(Serialize)]
pub struct GrantSummary {
    pub name: String,
    pub state: GrantPhase,
    pub total: i64,
    pub rollover: i64,
    pub carried: i64,
    pub used: i64,
    pub remaining: i64,
    pub scope: Option<String>,
    pub from: Option<Time>,
    pub until: Option<Time>,
    pub every: Option<String>,
    pub renews: Option<Time>,
    pub soft: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum GrantPhase {
    Live,
    NotStarted,
    Expired,
}

#[derive(Serialize)]
pub struct Hold {
    pub id: String,
    pub amount: i64,
    pub expires: Time,
}

impl Credit {
    pub fn from_reply(reply: &MapReply, now: Time) -> Result<Self> {
        let parse_grant = |grant| GrantSummary::from_reply(grant, now);
        let parse_hold = |hold: &MapReply| {
            Ok(Hold {
                id: encode_name(&hold.get::<Vec<u8>>("id")?),
                amount: hold.get("amount")?,
                expires: Time(now.0.saturating_add(hold.get("ttl_ms")?)),
            })
        };
        let (grants, holds): (Vec<_>, Vec<_>) = (reply.get("grants")?, reply.get("holds")?);
        Ok(Self {
            amounts: Some(Amounts {
                available: reply.get("available")?,
                balance: reply.get("balance")?,
                held: reply.get("held")?,
                debt: reply.get("debt")?,
            }),
            alerts: reply.get("alerts")?,
            grant_count: reply.get("grant_count")?,
            hold_count: reply.get("hold_count")?,
            holds: holds.iter().map(parse_hold).collect::<Result<_>>()?,
            ..Self::from_grants(grants.iter().map(parse_grant).collect::<Result<_>>()?)
        })
    }

    pub fn from_sql(state: &SqlState, now: Time) -> Self {
        let grants = state.project_grants(now.0 / 1000);
        let summarize = |grant| GrantSummary::from_grant(grant, now);
        Self::from_grants(grants.iter().filter_map(summarize).collect())
    }

    fn from_grants(mut grants: Vec<GrantSummary>) -> Self {
        // Live grants keep their consumption order, and the latest to expire come first.
        grants.sort_by_key(|grant| {
            let expiry = grant.until.filter(|_| grant.state == GrantPhase::Expired);
            (grant.state, std::cmp::Reverse(expiry))
        });
        Self {
            next_renewal: grants.iter().filter_map(|grant| grant.renews).min(),
            grant_count: grants.len(),
            grants,
            ..Self::default()
        }
    }
}

impl GrantSummary {
    fn from_reply(reply: &MapReply, now: Time) -> Result<Self> {
        let get_time =
            |field| -> Result<_> { Ok(reply.get::<Option<i64>>(field)?.map(Time::from_seconds)) };
        let (total, carried, used) = (
            reply.get("total")?,
            reply.get("carried")?,
            reply.get("used")?,
        );
        let (from, until) = (get_time("from")?, get_time("until")?);
        let state = match reply.get("live")? {
            true => GrantPhase::Live,
            false if until.is_some_and(|until| until <= now || Some(until) <= from) => {
                GrantPhase::Expired
            }
            false => GrantPhase::NotStarted,
        };
        Ok(Self {
            name: encode_name(&reply.get::<Vec<u8>>("name")?),
            state,
            total,
            rollover: reply.get("rollover")?,
            carried,
            used,
            remaining: compute_remaining(total, carried, used),
            scope: reply
                .get::<Option<Vec<u8>>>("scope")?
                .as_deref()
                .map(encode_name),
            from,
            until,
            every: reply.get("every")?,
            renews: get_time("renews")?.filter(|_| state == GrantPhase::Live),
            soft: reply.get("soft")?,
        })
    }

    fn from_grant(grant: &Grant, now: Time) -> Option<Self> {
        let (terms, state) = (&grant.terms, project_state(grant, now.0 / 1000)?);
        let renews = Some(state.period.end).filter(|end| *end < terms.until.unwrap_or(NEVER));
        Some(Self {
            name: encode_name(&grant.name),
            state: match state.phase {
                Phase::Live => GrantPhase::Live,
                Phase::Pending => GrantPhase::NotStarted,
                Phase::Expired => GrantPhase::Expired,
            },
            total: terms.total,
            rollover: terms.rollover.unwrap_or(0),
            carried: grant.carried,
            used: grant.used,
            remaining: compute_remaining(terms.total, grant.carried, grant.used),
            scope: terms.scope.as_deref().map(encode_name),
            from: parse_start(grant),
            until: terms.until.map(Time::from_seconds),
            every: terms.every.clone(),
            renews: renews
                .filter(|_| state.phase == Phase::Live)
                .map(Time::from_seconds),
            soft: terms.soft,
        })
    }
}

pub fn compute_remaining(total: i64, carried: i64, used: i64) -> i64 {
    total.saturating_add(carried).saturating_sub(used)
}

/// Returns the grant's state at `time` in Unix seconds, unless the module would reject its terms.
pub fn project_state(grant: &Grant, time: i64) -> Option<GrantState> {
    Some(
        GrantCorrection::from_row(&grant.to_row(), None)
            .ok()?
            .project(time),
    )
}

pub fn parse_start(grant: &Grant) -> Option<Time> {
    let start = ZonedTime::parse_stored(grant.terms.from.as_ref()?.as_bytes()).ok()?;
    Some(Time::from_seconds(start.unix))
}
