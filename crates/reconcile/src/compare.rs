//! Compares an account's snapshot from Redis with its state in SQL.

use std::collections::BTreeMap;

use crate::grant_comparer::{GrantComparer, compare_suspension, list_missing_row_grants};
use crate::runs::{Loss, Run};
use crate::snapshot::{Grant, GrantCorrection, RedisSnapshot, Settings};
use crate::sql_state::{AccountRecord, Closure, Relation, SqlState, SqlUpdate, UserRow};
use crate::stored_grant::StoredGrant;

const DEFAULT_REMEMBER_SECONDS: i64 = 3600;
const DEFAULT_LOAD_IDLE_SECONDS: i64 = 86_400;

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "the small variants are rare")]
pub enum Difference {
    /// The user's table has no row for the account, so its grant is not corrected.
    MissingRow,
    /// Likewise for a row that cannot be read, with the reason.
    UnreadableRow(String),
    /// Whether the account must be suspended, which Redis has the other way.
    Suspension(bool),
    /// Redis has an old copy of an account that was closed or renamed.
    Closed,
    /// Redis lacks a grant, or has different usage or terms for it.
    Grant { redis: Option<Grant>, sql: Grant },
}

#[derive(Default)]
pub(crate) struct Comparison {
    /// What SQL takes from Redis.
    pub update: SqlUpdate,
    /// Where Redis deviates from the system of record.
    pub differences: Vec<Difference>,
    /// Whether Redis has lost something that SQL has, and so needs its ids and settings back.
    pub is_diverged: bool,
}

/// What a transaction has billed from one snapshot.
pub struct StoredBatch<'a> {
    /// The result of [`list_new_grants`].
    pub new_grants: Vec<&'a Grant>,
    /// The time of the newest entry that was new to SQL, if any was.
    pub billed_ms: Option<i64>,
    /// Whether the snapshot ends with a `close` that was new to SQL.
    pub has_new_close: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Rules<'a> {
    pub loss: Loss,
    /// The sync's name, or `None` to keep the stored one.
    pub source: Option<&'a str>,
    /// Whether SQL takes usage and terms from Redis.
    pub trusts_redis: bool,
}

/// Returns the grants whose baseline is 0, if storing `snapshot` cannot take an exact one. A later
/// baseline would include the reapplied entries that have been acknowledged meanwhile. `state` must
/// not include the snapshot's entries yet.
pub fn list_new_grants<'a>(snapshot: &'a RedisSnapshot, state: &SqlState) -> Vec<&'a Grant> {
    if snapshot.is_complete && state.is_included_in(snapshot) {
        return Vec::new();
    }
    let entries = snapshot.grant_entries.iter().rev();
    let first_entries = BTreeMap::from_iter(entries.map(|(_, grant)| (&grant.name, grant)));
    let began_unused = |grant: &Grant| match first_entries.get(&grant.name) {
        Some(first) => first.used == 0 && first.period == grant.period,
        // The grant that holds debt is created without an entry.
        None => grant.terms.total == 0 && state.sum_reapplied(grant) != 0,
    };
    let is_new = |grant: &&Grant| {
        get_known_grant(state, &grant.name).is_none()
            && !state.rows.contains_key(&grant.name)
            && state.get_usage(&grant.name, grant.period) == 0
            && began_unused(grant)
    };
    snapshot.grants.iter().filter(is_new).collect()
}

/// Builds the update that must commit with a snapshot's entries, so that no usage is billed to a
/// grant that SQL lacks. `state` already includes those entries, and receives the update too.
pub fn build_sql_update(
    snapshot: &RedisSnapshot,
    state: &mut SqlState,
    runs: &[Run],
    batch: StoredBatch,
    source: &str,
) -> SqlUpdate {
    let rules = Rules {
        loss: Loss::detect(snapshot, runs),
        source: Some(source),
        trusts_redis: false,
    };
    if snapshot.ends_with_close {
        return build_close(snapshot, state, batch, rules);
    }
    // The snapshot or the state may be stale, which only `reconcile_with_lock` can resolve.
    let is_old = matches!(state.relation, Relation::Past | Relation::Closed);
    if snapshot.is_renamed() || is_old || rules.loss.affects_account {
        // Every copy of the account must still learn that SQL has new requests.
        let record = state.record.clone().zip(batch.billed_ms);
        let record = record.map(|(record, billed_ms)| AccountRecord {
            head: (!record.is_closed).then(|| snapshot.derive_fork_head()),
            billed_ms: record.billed_ms.max(billed_ms),
            ..record
        });
        state.record = record.clone().or(state.record.take());
        return SqlUpdate {
            key: snapshot.key.clone(),
            record,
            ..SqlUpdate::default()
        };
    }
    // Journals are stored in order, so SQL has no later entry if the snapshot includes its head.
    let is_included = state.is_included_in(snapshot);
    let mut update = compare(snapshot, snapshot.is_complete && is_included, state, rules).update;
    for grant in batch
        .new_grants
        .iter()
        .filter(|_| !rules.loss.is_unaccepted)
    {
        let stored = update.grants.entry(grant.name.clone());
        let stored = stored.or_insert_with(|| StoredGrant::new(grant, snapshot.now_ms));
        stored.base = Some(0);
    }
    let mut record = update
        .record
        .take()
        .or(state.record.clone())
        .unwrap_or_default();
    let has_grant_entries = snapshot.is_complete && !snapshot.grant_entries.is_empty();
    if is_included && (has_grant_entries || batch.billed_ms.is_some()) {
        record.head = snapshot.cursor_digests.last().copied().or(record.head);
    } else if batch.billed_ms.is_some() {
        record.head = Some(snapshot.derive_fork_head());
    }
    if is_included || batch.billed_ms.is_some() {
        record.epoch = Some(snapshot.epoch);
    }
    record.active_ms = record
        .active_ms
        .max(snapshot.entry_times_ms.map_or(0, |(_, newest)| newest));
    record.billed_ms = record.billed_ms.max(batch.billed_ms.unwrap_or(0));

    if state.relation == Relation::New {
        state.grants.clear();
    }
    state.relation = Relation::Current;
    state.grants.extend(update.grants.clone());
    update.record = Some(record.clone()).filter(|record| state.record.as_ref() != Some(record));
    state.record = Some(record);
    update
}

fn build_close(
    snapshot: &RedisSnapshot,
    state: &SqlState,
    batch: StoredBatch,
    rules: Rules,
) -> SqlUpdate {
    let incarnation = snapshot.sql_incarnation();
    if !batch.has_new_close {
        // The account may have been opened again since SQL first stored this entry.
        return SqlUpdate {
            key: snapshot.key.clone(),
            incarnation: Some(incarnation),
            closure: Some(Closure::Incarnation(incarnation)),
            ..SqlUpdate::default()
        };
    }
    let time_ms = snapshot.entry_times_ms.map_or(0, |(_, newest)| newest);
    let record = build_record(snapshot, state, rules.source);
    let (_, versions) = apply_grant_entries(snapshot, state);
    SqlUpdate {
        versions,
        ..SqlUpdate::close(&snapshot.key, record, time_ms)
    }
}

/// `is_exact` means that the snapshot excludes the entries that `state` lacks, and `state` has no
/// entry newer than the snapshot. Otherwise only terms are compared.
pub(crate) fn compare(
    snapshot: &RedisSnapshot,
    is_exact: bool,
    state: &SqlState,
    rules: Rules,
) -> Comparison {
    if snapshot.ends_with_close || snapshot.is_closing && state.relation == Relation::Closed {
        return Comparison::default();
    }
    if state.relation == Relation::Closed {
        return Comparison {
            differences: vec![Difference::Closed],
            ..Comparison::default()
        };
    }
    let (stored, mut versions) = apply_grant_entries(snapshot, state);
    let mut comparer = GrantComparer {
        snapshot,
        state,
        rules,
        is_exact,
        is_diverged: is_exact && !state.is_included_in(snapshot) && !rules.trusts_redis,
        stored,
        usage: Vec::new(),
    };
    let mut differences = Vec::new();
    if !snapshot.is_closing {
        differences.extend(compare_suspension(snapshot, state));
        differences.extend(comparer.list_differences());
        // These come last, after all that can be corrected.
        differences.extend(state.rows.values().filter_map(|row| match row {
            UserRow::Missing => Some(Difference::MissingRow),
            UserRow::Unreadable(reason) => Some(Difference::UnreadableRow(reason.clone())),
            _ => None,
        }));
    }

    let GrantComparer {
        mut stored,
        usage,
        mut is_diverged,
        ..
    } = comparer;
    // Recovery is postponed until every mapped grant that Redis lacks has a usable row.
    is_diverged &= list_missing_row_grants(snapshot, state).all(|grant| grant.is_some());
    stored.retain(|name, grant| get_known_grant(state, name) != Some(grant));
    for (name, grant) in &stored {
        let has_new_terms = get_known_grant(state, name).is_none_or(|old| old.terms != grant.terms);
        if has_new_terms && versions.iter().all(|(listed, _)| listed != name) {
            versions.push((name.clone(), grant.clone()));
        }
    }
    let mut record = build_record(snapshot, state, rules.source);
    // No older copy of the account may pass for one that has what SQL takes from this one.
    if rules.trusts_redis && (rules.loss.affects_account || !usage.is_empty()) {
        record.head = Some(snapshot.derive_fork_head());
    }
    let update = SqlUpdate {
        key: snapshot.key.clone(),
        incarnation: (state.relation != Relation::Current).then_some(record.incarnation),
        closure: None,
        deletes_grants: state.relation == Relation::New && !state.grants.is_empty(),
        record: Some(record).filter(|record| state.record.as_ref() != Some(record)),
        grants: stored,
        versions,
        usage,
    };
    Comparison {
        update,
        differences,
        is_diverged,
    }
}

/// Returns the account's record once SQL has seen the snapshot.
fn build_record(snapshot: &RedisSnapshot, state: &SqlState, source: Option<&str>) -> AccountRecord {
    let mut record = state.record.clone().unwrap_or_default();
    record.source = source.map_or(record.source, String::from);
    match state.relation {
        Relation::Current => {
            let is_current = state.is_included_in(snapshot)
                || snapshot.settings.changed_ms > record.settings.changed_ms;
            if is_current && !snapshot.is_closing {
                record.settings = snapshot.settings;
            }
            return record;
        }
        Relation::New | Relation::Closed => {
            record.settings = snapshot.settings;
            record.head = None;
        }
        Relation::Reopened => {
            record.settings = merge_settings(snapshot.settings, record.settings);
            record.head = Some(snapshot.derive_fork_head());
        }
        Relation::Past => {
            record.head = Some(snapshot.derive_fork_head());
            // The settings of an account that has idled out since must not pass for a change.
            let Settings {
                idle, changed_ms, ..
            } = snapshot.settings;
            if idle > 0 && changed_ms + idle * 1000 <= snapshot.now_ms {
                record.settings.changed_ms = record.settings.changed_ms.max(changed_ms);
            }
        }
    }
    AccountRecord {
        incarnation: snapshot.sql_incarnation(),
        epoch: Some(snapshot.epoch),
        active_ms: snapshot
            .entry_times_ms
            .map_or(snapshot.now_ms, |(oldest, _)| oldest)
            .max(record.active_ms),
        is_closed: false,
        ..record
    }
}

/// The service that reopened an account has passed the settings that differ from their defaults.
fn merge_settings(redis: Settings, sql: Settings) -> Settings {
    let default_idle = if redis.is_loaded {
        DEFAULT_LOAD_IDLE_SECONDS
    } else {
        0
    };
    Settings {
        is_loaded: redis.is_loaded || sql.is_loaded,
        changed_ms: redis.changed_ms.max(sql.changed_ms),
        remember: if redis.remember == DEFAULT_REMEMBER_SECONDS {
            sql.remember
        } else {
            redis.remember
        },
        idle: if redis.idle == default_idle {
            sql.idle
        } else {
            redis.idle
        },
        alerts: if redis.alerts.is_empty() {
            sql.alerts
        } else {
            redis.alerts
        },
    }
}

pub(crate) type StoredGrants = BTreeMap<Vec<u8>, StoredGrant>;

pub(crate) fn get_known_grant<'a>(state: &'a SqlState, name: &[u8]) -> Option<&'a StoredGrant> {
    state
        .grants
        .get(name)
        .filter(|_| state.relation != Relation::New)
}

/// Returns SQL's grants after the snapshot's `grant` entries, and each version that those made.
fn apply_grant_entries(
    snapshot: &RedisSnapshot,
    state: &SqlState,
) -> (StoredGrants, Vec<(Vec<u8>, StoredGrant)>) {
    let mut stored = if state.relation == Relation::New {
        StoredGrants::new()
    } else {
        state.grants.clone()
    };
    let mut versions = Vec::new();
    let closed_ms = state.record.as_ref().map_or(0, |record| record.closed_ms);
    let is_included = state.is_included_in(snapshot);
    for (time_ms, grant) in &snapshot.grant_entries {
        if *time_ms < closed_ms {
            continue;
        }
        // The user's row has the terms of a mapped grant, so SQL keeps only its history.
        if state.rows.contains_key(&grant.name) {
            versions.push((grant.name.clone(), StoredGrant::new(grant, *time_ms)));
            continue;
        }
        let old = stored.get(&grant.name).cloned();
        match stored.get_mut(&grant.name) {
            // The entry was processed before, and may belong to an earlier grant with that name.
            Some(known) if *time_ms < known.updated_ms && grant.version <= known.version => {}
            // After a loss, a grant that was recently changed is a repetition, however long ago it ended.
            Some(known)
                if !known.may_be_purged(*time_ms) || !is_included && known.is_recent(*time_ms) =>
            {
                known.upsert(grant, *time_ms, !is_included)
            }
            _ => _ = stored.insert(grant.name.clone(), StoredGrant::new(grant, *time_ms)),
        }
        let new = &stored[&grant.name];
        if old.is_none_or(|old| old.version != new.version || old.terms != new.terms) {
            versions.push((grant.name.clone(), new.clone()));
        }
    }
    (stored, versions)
}

impl Difference {
    pub(crate) fn to_correction(&self) -> Option<GrantCorrection> {
        let Self::Grant { redis, sql } = self else {
            return None;
        };
        let used_in_redis = redis.as_ref().map_or(0, |grant| grant.used);
        Some(GrantCorrection {
            expected_version: redis.as_ref().map(|grant| grant.version),
            grant: Grant {
                used: sql.used.saturating_sub(used_in_redis),
                ..sql.clone()
            },
        })
    }
}
