//! An account's state in Redis, and the correction that the sync can apply to it.

use quota_core::account;
use quota_core::protocol::{
    AccountReply, DetailRow, EntryKind, EntryReply, GrantRow, ID_DIGEST_BYTES, PartRow, Thresholds,
};

use crate::fencing_token::{FencingToken, derive_incarnation, hash_parts};

/// The state of an account at one instant.
#[derive(Clone, Debug, Default)]
pub struct RedisSnapshot {
    pub key: Vec<u8>,
    /// A random number, assigned when the journal was enabled.
    pub incarnation: i64,
    pub token: Vec<u8>,
    pub settings: Settings,
    /// An epoch that its primary had no later than the read.
    pub epoch: i64,
    pub now_ms: i64,
    pub grants: Vec<Grant>,
    /// The `grant` entries that were read, oldest first, each with its time.
    pub grant_entries: Vec<(i64, Grant)>,
    /// Identifies the newest entry that was read. Empty if none was.
    pub cursor: Vec<u8>,
    /// Whether every grant and pending entry was read. Usage can be compared only if so.
    pub is_complete: bool,
    /// The digest of each cursor that was read, oldest first.
    pub cursor_digests: Vec<u32>,
    /// The times of the oldest and the newest entry that were read.
    pub entry_times_ms: Option<(i64, i64)>,
    /// Whether a `close` entry is pending. The snapshot then has no grants, and no later entry.
    pub is_closing: bool,
    /// Whether the newest entry that was read is a `close`.
    pub ends_with_close: bool,
    /// What `subtract_unstored` has subtracted.
    pub unstored: Vec<Part>,
    /// The usage in the pending entries that were not read, of the grants that do not renew. `None`
    /// if it is unknown.
    pub unread_usage: Option<Vec<Part>>,
    /// The key under which the entries that were read were made, if the account has left it since.
    pub former_key: Option<Vec<u8>>,
    /// Whether an account that has left this key exists under another, and is still renamed.
    pub has_renamed_predecessor: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Settings {
    /// Whether `QUOTA.LOAD` created the account.
    pub is_loaded: bool,
    pub remember: i64,
    pub idle: i64,
    pub alerts: Thresholds,
    /// When `QUOTA.OPEN` last changed the settings, or 0.
    pub changed_ms: i64,
}

/// A charge, settlement or refund in SQL, whose idempotency key Redis may have lost.
#[derive(Clone, Debug)]
pub struct StoredRequest {
    pub id_digest: [u8; ID_DIGEST_BYTES],
    pub time_ms: i64,
    /// Negative for a refund.
    pub amount: i64,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    pub name: Vec<u8>,
    pub version: i64,
    pub terms: Terms,
    /// The rollover into `period`.
    pub carried: i64,
    pub period: i64,
    /// The usage in `period`.
    pub used: i64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    pub total: i64,
    pub priority: i64,
    pub from: Option<String>,
    pub until: Option<i64>,
    pub every: Option<String>,
    pub soft: bool,
    pub rollover: Option<i64>,
    pub scope: Option<Vec<u8>>,
}

/// The amount that an entry adds to the usage of one grant in one period.
#[derive(Clone, Debug)]
pub struct Part {
    pub grant: Vec<u8>,
    pub period: i64,
    pub amount: i64,
}

/// Applied atomically, and only if the account still has this `incarnation` and `token`.
#[derive(Clone, Debug, Default)]
pub struct CorrectionRequest {
    pub key: Vec<u8>,
    pub incarnation: i64,
    pub token: Vec<u8>,
    pub new_token: Vec<u8>,
    /// Entries up to and including this one are acknowledged.
    pub cursor: Vec<u8>,
    pub corrections: Vec<GrantCorrection>,
    pub settings: Option<Settings>,
    /// For the alerts of a recreated account: the general credit that has expired unnoticed.
    pub expired_credit: i64,
    /// The idempotency keys to restore.
    pub requests: Vec<StoredRequest>,
    pub deleted_grants: Vec<Vec<u8>>,
    /// Deletes the account if that leaves it without entries.
    pub closes_if_drained: bool,
}

impl CorrectionRequest {
    /// A request that only replaces the token of `snapshot`.
    pub fn new(snapshot: &RedisSnapshot, new_token: FencingToken) -> Self {
        Self {
            key: snapshot.key.clone(),
            incarnation: snapshot.incarnation,
            token: snapshot.token.clone(),
            new_token: new_token.to_bytes(),
            ..Self::default()
        }
    }
}

/// The correction of one grant.
#[derive(Clone, Debug)]
pub struct GrantCorrection {
    /// The version that the grant must still have, or `None` if it must still be missing.
    pub expected_version: Option<i64>,
    /// `used` is a delta, so that concurrent charges are preserved.
    pub grant: Grant,
}

impl RedisSnapshot {
    pub fn from_reply(key: &[u8], reply: &AccountReply) -> Self {
        let AccountReply {
            header,
            grants,
            entries,
        } = reply;
        let is_close = |entry: &EntryReply| entry.row.kind == EntryKind::Close.name();
        let close_index = entries.iter().position(is_close);
        let entries = close_index.map_or(&entries[..], |index| &entries[..=index]);
        let grants = if header.is_closing { &[] } else { &grants[..] };
        let to_grant_entry = |entry: &EntryReply| match &entry.detail {
            Some(DetailRow::Grant(row)) => Some((entry.row.time_ms, Grant::from_row(row))),
            _ => None,
        };
        Self {
            key: key.to_vec(),
            incarnation: header.incarnation,
            token: header.fencing_token.to_vec(),
            settings: Settings {
                is_loaded: header.is_loaded,
                remember: header.id_retention_seconds,
                idle: header.idle_timeout_seconds,
                alerts: header.alerts,
                changed_ms: header.settings_changed_ms,
            },
            epoch: 0,
            now_ms: header.now_ms,
            grants: grants.iter().map(Grant::from_row).collect(),
            grant_entries: entries.iter().filter_map(to_grant_entry).collect(),
            cursor: entries
                .last()
                .map_or_else(Vec::new, |entry| entry.row.cursor.to_vec()),
            is_complete: entries.len() == header.entry_count
                && grants.len() == header.grant_count
                && !header.is_closing
                && header.former_key.is_none(),
            cursor_digests: entries
                .iter()
                .map(|entry| hash_parts(&[entry.row.cursor]) as u32)
                .collect(),
            entry_times_ms: entries
                .first()
                .zip(entries.last())
                .map(|(oldest, newest)| (oldest.row.time_ms, newest.row.time_ms)),
            is_closing: header.is_closing,
            ends_with_close: close_index.is_some(),
            unstored: Vec::new(),
            unread_usage: (header.unread_usage.as_ref())
                .map(|parts| parts.iter().map(Part::from_row).collect()),
            former_key: header.former_key.map(Vec::from),
            has_renamed_predecessor: header.has_renamed_predecessor,
        }
    }

    /// Whether the account was renamed or copied, and SQL does not know it under its key yet.
    pub fn is_renamed(&self) -> bool {
        self.former_key.is_some()
            || FencingToken::parse(&self.token).is_some_and(|token| !token.matches_key(&self.key))
    }

    /// Whether the key was reopened after a rename that SQL does not have yet. Storing or checking
    /// the account would merge it with the renamed account's credit.
    pub fn awaits_predecessor(&self) -> bool {
        self.has_renamed_predecessor && self.token.is_empty() && !self.is_renamed()
    }

    pub fn is_suspended(&self) -> bool {
        FencingToken::parse(&self.token).is_some_and(|token| token.is_suspended)
    }

    /// The incarnation under which SQL stores the account. A rename starts a new one.
    pub fn sql_incarnation(&self) -> i64 {
        match FencingToken::parse(&self.token) {
            None => self.incarnation,
            Some(token) if token.matches_key(&self.key) => token.incarnation,
            // An old dump must derive the same number, so the commit id is left out.
            Some(token) => derive_incarnation(&[
                &token.incarnation.to_le_bytes(),
                &token.head.to_le_bytes(),
                &self.key,
            ]),
        }
    }

    pub(crate) fn get_token_head(&self) -> Option<u32> {
        FencingToken::parse(&self.token).map(|token| token.head)
    }

    /// Returns a `head` that neither this copy of the account nor any other includes.
    pub(crate) fn derive_fork_head(&self) -> u32 {
        let fields = [
            self.epoch,
            self.sql_incarnation(),
            self.get_token_head().unwrap_or(0).into(),
            self.cursor_digests.last().copied().unwrap_or(0).into(),
        ];
        hash_parts(&[fields.map(i64::to_le_bytes).as_flattened()]) as u32
    }

    /// Subtracts from each grant's usage the `parts` that SQL has not stored yet.
    pub(crate) fn subtract_unstored(&mut self, parts: &[Part]) {
        self.grants.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        self.unstored = parts.to_vec();
        for part in parts {
            let found = self
                .grants
                .binary_search_by_key(&&part.grant, |grant| &grant.name);
            match found.map(|index| &mut self.grants[index]) {
                Ok(grant) if grant.period != part.period => {}
                Ok(grant) => grant.used = grant.used.wrapping_sub(part.amount),
                // The entry's grant has been purged, and SQL may have another with that name.
                Err(_) => self.is_complete = false,
            }
        }
    }
}

impl Part {
    pub fn from_row(row: &PartRow) -> Self {
        Self {
            grant: row.grant.to_vec(),
            period: row.period,
            amount: row.amount,
        }
    }
}

impl Grant {
    pub fn from_row(row: &GrantRow) -> Self {
        Self {
            name: row.name.to_vec(),
            version: row.version,
            terms: Terms {
                total: row.total,
                priority: row.priority,
                from: row.from.map(String::from),
                until: row.until,
                every: row.every.map(String::from),
                soft: row.soft,
                rollover: row.rollover,
                scope: row.scope.map(Vec::from),
            },
            carried: row.carried,
            period: row.period,
            used: row.used,
        }
    }

    /// Returns the grant as it is at `time`, if it has no further usage. Terms that the module
    /// would reject leave it unchanged.
    pub(crate) fn project(&self, time: i64) -> Self {
        let Ok(grant) = account::GrantCorrection::from_row(&self.to_row(), None) else {
            return self.clone();
        };
        let state = grant.project(time);
        Self {
            period: state.period.start,
            carried: state.carried.get(),
            used: state.used,
            ..self.clone()
        }
    }

    pub fn to_row(&self) -> GrantRow<'_> {
        let terms = &self.terms;
        GrantRow {
            name: &self.name,
            version: self.version,
            total: terms.total,
            priority: terms.priority,
            from: terms.from.as_deref(),
            until: terms.until,
            every: terms.every.as_deref(),
            soft: terms.soft,
            rollover: terms.rollover,
            carried: self.carried,
            period: self.period,
            used: self.used,
            scope: terms.scope.as_deref(),
        }
    }
}

impl Terms {
    /// A grant's schedule and scope are immutable, so other values mean a different grant.
    pub(crate) fn has_same_schedule(&self, other: &Self) -> bool {
        self.scope == other.scope
            && self.every == other.every
            && (self.every.is_none() || self.from == other.from)
    }
}
