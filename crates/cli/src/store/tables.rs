//! The definitions of the sync's own tables, and the statements that follow from them.

use crate::sql::Type::{Int, Json, Name, Text, Time};
use crate::sql::{Dialect, Type};

pub struct Table {
    pub name: &'static str,
    pub columns: &'static [(&'static str, Type<'static>)],
    pub(super) primary_key: &'static str,
    pub(super) nullable: &'static [&'static str],
}

pub const ENTRIES: Table = Table {
    name: "quota_entries",
    columns: &[
        ("account", Name),
        ("kind", Type::ShortName),
        ("request_id", Name),
        ("amount", Int),
        ("at", Time),
        ("parts", Json),
        ("labels", Json),
    ],
    primary_key: "account, request_id, kind, amount",
    nullable: &["labels"],
};

pub const USAGE: Table = Table {
    name: "quota_usage",
    columns: &[
        ("account", Name),
        ("grant_name", Name),
        ("period", Int),
        ("used", Int),
    ],
    primary_key: "account, grant_name, period",
    nullable: &[],
};

/// The time of the newest entry of each account that `--retain` has deleted.
pub const PRUNED: Table = Table {
    name: "quota_pruned",
    columns: &[("account", Name), ("up_to_ms", Int)],
    primary_key: "account",
    nullable: &[],
};

/// The key template of every `[[table]]` ever configured.
pub const KEY_TEMPLATES: Table = Table {
    name: "quota_shapes",
    columns: &[("shape", Name), ("pattern", Text)],
    primary_key: "shape",
    nullable: &[],
};

pub const RUNS: Table = Table {
    name: "quota_runs",
    columns: &[("run", Int), ("commits", Int), ("seen", Int)],
    primary_key: "run",
    nullable: &[],
};

pub const ACCOUNTS: Table = Table {
    name: "quota_accounts",
    columns: &[
        ("account", Name),
        ("raw_key", Text),
        ("life", Int),
        ("source", Name),
        ("loaded", Int),
        ("remember", Int),
        ("idle", Int),
        ("head", Int),
        ("epoch", Int),
        ("active_ms", Int),
        ("billed_ms", Int),
        ("closed", Int),
        ("closed_ms", Int),
        ("alerts", Text),
        ("settings_ms", Int),
    ],
    primary_key: "account",
    nullable: &[
        "raw_key",
        "head",
        "epoch",
        "active_ms",
        "billed_ms",
        "closed",
        "closed_ms",
        "alerts",
        "settings_ms",
    ],
};

pub const INCARNATIONS: Table = Table {
    name: "quota_lives",
    columns: &[("account", Name), ("life", Int), ("closed", Int)],
    primary_key: "account, life",
    nullable: &["closed"],
};

pub const GRANTS: Table = Table {
    name: "quota_grants",
    columns: &[
        ("account", Name),
        ("grant_name", Name),
        ("raw_name", Text),
        ("version", Int),
        ("total", Int),
        ("priority", Int),
        ("starts", Text),
        ("ends", Int),
        ("renews", Text),
        ("soft", Int),
        ("rollover", Int),
        ("carried", Int),
        ("period", Int),
        ("base", Int),
        ("stated_ms", Int),
        ("scope", Text),
        ("contested", Int),
    ],
    primary_key: "account, grant_name",
    nullable: &[
        "raw_name",
        "starts",
        "ends",
        "renews",
        "rollover",
        "base",
        "scope",
        "contested",
    ],
};

/// The terms of each grant after each change.
pub const GRANT_VERSIONS: Table = Table {
    name: "quota_grant_versions",
    columns: &[
        ("account", Name),
        ("grant_name", Name),
        ("stated_ms", Int),
        ("version", Int),
        ("total", Int),
        ("priority", Int),
        ("starts", Text),
        ("ends", Int),
        ("renews", Text),
        ("soft", Int),
        ("rollover", Int),
        ("scope", Text),
    ],
    primary_key: "account, grant_name, stated_ms, version",
    nullable: &["starts", "ends", "renews", "rollover", "scope"],
};

pub const CORRECTIONS: Table = Table {
    name: "quota_corrections",
    columns: &[
        ("account", Name),
        ("id", Name),
        ("at", Time),
        ("grant_name", Name),
        ("period", Int),
        ("total_before", Int),
        ("used_before", Int),
        ("total_after", Int),
        ("used_after", Int),
    ],
    primary_key: "account, id",
    nullable: &["total_before", "used_before"],
};

/// Billed requests that an account has no rows of [`ENTRIES`] for. A refund's amount is negative.
pub const IMPORTED_IDS: Table = Table {
    name: "quota_imported_ids",
    columns: &[
        ("account", Name),
        ("digest", Name),
        ("time_ms", Int),
        ("amount", Int),
        ("parts", Json),
    ],
    primary_key: "account, digest, time_ms, amount",
    nullable: &[],
};

/// An outbox, whose rows the user deletes.
pub const ALERTS: Table = Table {
    name: "quota_alerts",
    columns: &[
        ("account", Name),
        ("alert_id", Name),
        ("threshold", Int),
        ("balance", Int),
        ("at", Time),
    ],
    primary_key: "account, alert_id",
    nullable: &[],
};

/// Every alert that has been in [`ALERTS`].
pub const ALERT_HISTORY: Table = Table {
    name: "quota_alert_history",
    ..ALERTS
};

/// Each row is the writer lock of the accounts in a range of hash slots.
pub(super) const LOCKS: Table = Table {
    name: "quota_locks",
    columns: &[("bucket", Int)],
    primary_key: "bucket",
    nullable: &[],
};

pub(super) const SCHEMA: Table = Table {
    name: "quota_schema",
    columns: &[("version", Int)],
    primary_key: "version",
    nullable: &[],
};

/// The tables that a sync inserts into as it stores entries.
pub(super) const DATA_TABLES: [Table; 12] = [
    ENTRIES,
    USAGE,
    KEY_TEMPLATES,
    RUNS,
    ACCOUNTS,
    INCARNATIONS,
    GRANTS,
    GRANT_VERSIONS,
    CORRECTIONS,
    IMPORTED_IDS,
    ALERTS,
    ALERT_HISTORY,
];

impl Table {
    pub fn build_insert(&self, dialect: Dialect) -> String {
        dialect.build_insert(self.name, self.columns)
    }

    /// For a table whose primary key is its leading columns. See [`Dialect::build_upsert`].
    pub fn build_upsert(&self, dialect: Dialect, merge: impl Fn(&str, &str) -> String) -> String {
        let key_len = self.primary_key.split(',').count();
        dialect.build_upsert(self.name, self.columns, key_len, merge)
    }

    /// Inserts the rows of a row set whose primary key is new. Requires the writer lock.
    pub fn build_insert_missing(&self, dialect: Dialect) -> String {
        format!(
            "{} AND {}",
            self.build_insert(dialect),
            self.build_absence_condition()
        )
    }

    /// The condition that no row has the primary key of the row `v`.
    pub fn build_absence_condition(&self) -> String {
        let columns = self.primary_key.split(", ");
        let equalities = Vec::from_iter(columns.map(|name| format!("t.{name} = v.{name}")));
        format!(
            "NOT EXISTS (SELECT 1 FROM {} AS t WHERE {})",
            self.name,
            equalities.join(" AND ")
        )
    }

    pub(super) fn build_create(&self, dialect: Dialect) -> String {
        let column = |(name, data_type): &(&str, Type)| {
            let is_nullable = self.nullable.contains(name);
            let null = if is_nullable { "" } else { " NOT NULL" };
            let check = match *name {
                "used" => dialect.build_overflow_check(name),
                _ => String::new(),
            };
            format!("{name} {}{null}{check}, ", dialect.column_type(*data_type))
        };
        let columns: String = self.columns.iter().map(column).collect();
        let options = dialect.table_options();
        format!(
            "CREATE TABLE IF NOT EXISTS {} ({columns}PRIMARY KEY ({})) {options}",
            self.name, self.primary_key
        )
    }
}

/// A merge function for [`Table::build_upsert`].
pub fn keep_greater(existing: &str, new: &str) -> String {
    format!("CASE WHEN {new} > {existing} THEN {new} ELSE {existing} END")
}
