//! The operations that the reconciler needs from one Redis primary and from the database.

use quota_core::protocol::{RequestPageRow, RequestRow};

use crate::fencing_token::CommitId;
use crate::runs::Run;
use crate::snapshot::{CorrectionRequest, Part, RedisSnapshot, StoredRequest};
use crate::sql_state::{AccountRecord, SqlState, SqlUpdate};

/// The parts that storing an account's pending entries would add to its usage in SQL, or `None` if
/// pruning makes that impossible to determine.
pub type UnstoredParts = Option<Vec<Part>>;

/// The index of an incarnation, and the key and record of the account that has had it.
pub type FoundAccount = (usize, Vec<u8>, AccountRecord);

/// What a primary says about a key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Presence {
    Present,
    Missing,
    /// The key has another type, or is an account without a journal.
    Occupied,
    /// Another primary owns its slot.
    Foreign,
    /// Its slot is migrating, or the primary rejects the read.
    Unknown,
}

/// The accounts that a transaction excludes other writers from.
#[derive(Clone, Copy)]
pub enum LockScope<'a> {
    Accounts(&'a [&'a [u8]]),
    All,
}

#[derive(Default)]
pub struct RequestPage {
    /// Each with the index of its account, oldest first.
    pub requests: Vec<(usize, StoredRequest)>,
    /// Set if the page is full. For a single account, it is the cursor of the next page.
    pub next: Option<String>,
}

/// Some of the idempotency records of one account in Redis.
pub struct IdPage {
    pub requests: Vec<StoredRequest>,
    pub next_cursor: Option<i64>,
}

impl IdPage {
    /// Returns `None` if a digest has the wrong length.
    pub fn from_row(row: &RequestPageRow) -> Option<Self> {
        let to_request = |row: &RequestRow| {
            Some(StoredRequest {
                id_digest: row.id_digest.try_into().ok()?,
                time_ms: row.time_ms,
                amount: row.amount,
                parts: row.parts.iter().map(Part::from_row).collect(),
            })
        };
        Some(Self {
            requests: row.requests.iter().map(to_request).collect::<Option<_>>()?,
            next_cursor: row.next_cursor,
        })
    }
}

/// The types that [`RedisBackend`] and [`SqlBackend`] share.
pub trait Backend {
    type Error;
    /// The pending entries of one account.
    type Entries;
}

pub trait RedisBackend: Backend {
    /// Reads those of the accounts that exist, have a journal and are not blocked.
    fn read_snapshots(
        &mut self,
        keys: &[&[u8]],
    ) -> Result<Vec<(RedisSnapshot, Self::Entries)>, Self::Error>;
    /// Sends the requests in order, and returns whether each was applied.
    fn apply_corrections(
        &mut self,
        requests: &[CorrectionRequest],
    ) -> Result<Vec<bool>, Self::Error>;
    /// Like `apply_corrections`, but creates each account unless its key exists.
    fn recreate(&mut self, requests: &[CorrectionRequest]) -> Result<Vec<bool>, Self::Error>;
    /// Reads a page of each account's acknowledged requests from its cursor, which is 0 at first.
    /// `None` if the account is missing, or has too many pending entries.
    fn read_ids(&mut self, cursors: &[(&[u8], i64)]) -> Result<Vec<Option<IdPage>>, Self::Error>;
    fn probe(&mut self, keys: &[&[u8]]) -> Result<Vec<Presence>, Self::Error>;
    /// Returns the number that changes at each restart, failover and flush.
    fn read_epoch(&mut self) -> Result<i64, Self::Error>;
}

/// After an error, the reconciler's caller must roll back any open transaction.
pub trait SqlBackend: Backend {
    /// Begins a transaction that holds the writer lock, which every sync needs to store an entry.
    fn begin(&mut self, scope: LockScope) -> Result<(), Self::Error>;
    /// Numbers the open transaction with the writer's [`CommitCounter`](crate::CommitCounter).
    fn allocate_commit_id(&mut self) -> Result<CommitId, Self::Error>;
    fn commit(&mut self, commit_id: CommitId) -> Result<(), Self::Error>;
    fn rollback(&mut self) -> Result<(), Self::Error>;

    /// Stores `entries` under the key of `former`, in a transaction of its own. Returns `None` if
    /// the account is blocked.
    fn store_former_entries(
        &mut self,
        former: &RedisSnapshot,
        entries: &Self::Entries,
    ) -> Result<Option<CommitId>, Self::Error>;
    /// Also sets `reapplied` in each state.
    fn find_unstored_parts(
        &mut self,
        entries: &[Self::Entries],
        states: &mut [SqlState],
    ) -> Result<Vec<UnstoredParts>, Self::Error>;
    fn read_states(&mut self, snapshots: &[&RedisSnapshot]) -> Result<Vec<SqlState>, Self::Error>;
    fn write_updates(&mut self, updates: &[SqlUpdate]) -> Result<(), Self::Error>;
    /// Sets the epoch in which each account was last seen.
    fn write_epochs(&mut self, epochs: &[(&[u8], Option<i64>)]) -> Result<(), Self::Error>;
    /// Finds the open accounts that have had any of these incarnations.
    fn find_accounts(&mut self, incarnations: &[i64]) -> Result<Vec<FoundAccount>, Self::Error>;
    /// Reads the billed requests of each account that are later than its time in milliseconds.
    fn read_requests(
        &mut self,
        accounts: &[(&[u8], i64)],
        cursor: Option<&str>,
    ) -> Result<RequestPage, Self::Error>;
    /// Records requests as billed that an account has no rows of `quota_entries` for.
    fn import_requests(
        &mut self,
        accounts: &[(&[u8], &[StoredRequest])],
    ) -> Result<(), Self::Error>;

    /// Reads the rows of `run_ids`, and of every run that has lost a commit.
    fn read_runs(&mut self, run_ids: &[i64]) -> Result<Vec<Run>, Self::Error>;
    /// Raises the `lost_commit` of each of these runs.
    fn record_losses(&mut self, lost: &[CommitId]) -> Result<(), Self::Error>;
    /// Raises every run's `commits` to its `lost_commit`.
    fn accept_losses(&mut self) -> Result<(), Self::Error>;
}
