//! Reconciles Redis with SQL. The invariant is that usage in Redis equals usage in SQL, plus the
//! entries that SQL has not stored yet.
//!
//! This crate has no I/O and no clock. It reaches the servers through [`RedisBackend`] and
//! [`SqlBackend`], so the simulation can interleave faults with its steps.
//!
//! - `snapshot` is an account's state in Redis, and `sql_state` with `stored_grant` its state in SQL.
//! - `identity` decides which entries are the same request.
//! - `compare` derives corrections and SQL updates from the two, with `grant_comparer`.
//! - `reconciler` selects the accounts that may differ, `repair` compares them exactly and corrects
//!   them, and `requests` builds its commands.
//! - `recovery` brings back lost accounts, and `ids` their idempotency keys.
//! - `renames` moves a renamed account in SQL.
//! - `fencing_token` is what the sync stores in an account, and `runs` detects lost commits.

mod backend;
mod compare;
mod fencing_token;
mod grant_comparer;
mod identity;
mod ids;
mod reconciler;
mod recovery;
mod renames;
mod repair;
mod requests;
mod runs;
mod snapshot;
mod sql_state;
mod stored_grant;

pub use backend::{
    Backend, FoundAccount, IdPage, LockScope, Presence, RedisBackend, RequestPage, SqlBackend,
    UnstoredParts,
};
pub use compare::{Difference, StoredBatch, build_sql_update, list_new_grants};
pub use fencing_token::{CommitId, FencingToken};
pub use identity::{Classification, RequestEvent, RequestKind};
pub use reconciler::{Mode, ReconcileReport, Reconciler};
pub use recovery::{ExistenceReport, MissingPolicy};
pub use runs::{CommitCounter, Run, RunTable, collect_run_ids, compute_run_cutoff};
pub use snapshot::{
    CorrectionRequest, Grant, GrantCorrection, Part, RedisSnapshot, Settings, StoredRequest, Terms,
};
pub use sql_state::{
    AccountRecord, Closure, Relation, SqlState, SqlUpdate, UNLIMITED_TOTAL, UserRow,
};
pub use stored_grant::StoredGrant;
