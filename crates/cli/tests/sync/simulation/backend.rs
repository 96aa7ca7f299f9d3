//! Wraps the program's backend, to let the history act before each call, and to remove a safeguard.

use reconcile::{
    Backend, CommitId, CorrectionRequest, FoundAccount, IdPage, LockScope, Presence, RedisBackend,
    RedisSnapshot, RequestPage, Run, SqlBackend, SqlState, SqlUpdate, StoredRequest, UnstoredParts,
};
use redis_quota_cli::error::{Error, Result};
use redis_quota_cli::pipeline::LiveBackend;
use redis_quota_cli::redis::Journal;

use super::history::History;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    /// Something that SQL retains, which this statement erases after every step.
    Rows(&'static str),
    /// A correction applies only to the state from which it was computed.
    FencingToken,
    /// A comparison leaves out the entries that SQL has yet to store.
    UnstoredEntries,
    /// A commit that SQL has lost stops all corrections.
    CommitIds,
    /// An entry is billed to the key under which it was made.
    FormerKey,
    /// A reopened key waits until SQL has the rename of its former account.
    RenamedPredecessor,
}

pub struct SimulatedBackend<'a, 'h> {
    pub live: LiveBackend<'a>,
    pub history: &'a mut History<'h>,
    pub server: usize,
    pub in_transaction: bool,
}

/// Hides the fields of the `removed` safeguard.
pub fn redact_snapshot(snapshot: &mut RedisSnapshot, removed: Option<Safeguard>) {
    (snapshot.former_key).take_if(|_| removed == Some(Safeguard::FormerKey));
    snapshot.has_renamed_predecessor &= removed != Some(Safeguard::RenamedPredecessor);
}

impl<'a> SimulatedBackend<'a, '_> {
    /// Fails if the process dies, or its server is down.
    fn enter_call(&mut self) -> Result<&mut LiveBackend<'a>> {
        if self.history.interleave(self.server, self.in_transaction) {
            Ok(&mut self.live)
        } else {
            Err(Error::account(INTERRUPTED))
        }
    }

    fn is_removed(&self, safeguard: Safeguard) -> bool {
        self.history.removed == Some(safeguard)
    }

    fn redirect(&self, key: &[u8], presence: Presence) -> Presence {
        (self.history.servers.topology).redirect(self.server, key, presence)
    }
}

pub const INTERRUPTED: &str = "interrupted by the simulation";

impl Backend for SimulatedBackend<'_, '_> {
    type Error = Error;
    type Entries = Journal;
}

impl RedisBackend for SimulatedBackend<'_, '_> {
    fn read_snapshots(&mut self, keys: &[&[u8]]) -> Result<Vec<(RedisSnapshot, Journal)>> {
        let mut read = self.enter_call()?.read_snapshots(keys)?;
        for (snapshot, _) in &mut read {
            redact_snapshot(snapshot, self.history.removed);
        }
        Ok(read)
    }

    fn apply_corrections(&mut self, requests: &[CorrectionRequest]) -> Result<Vec<bool>> {
        if requests.is_empty() {
            return Ok(Vec::new());
        }
        let has_correction = |request: &CorrectionRequest| !request.corrections.is_empty();
        let mut repaired_keys = Vec::new();
        if requests.iter().any(has_correction) && !self.in_transaction {
            repaired_keys = self.history.race_correction(self.server);
        }
        self.enter_call()?;
        let mut requests = requests.to_vec();
        if self.is_removed(Safeguard::FencingToken) {
            for request in &mut requests {
                for (snapshot, _) in self.live.read_snapshots(&[&request.key])? {
                    request.token = snapshot.token;
                }
            }
        }
        let applied = self.live.apply_corrections(&requests)?;
        for (request, is_applied) in requests.iter().zip(&applied) {
            if *is_applied && has_correction(request) && repaired_keys.contains(&request.key) {
                let key = request.key.escape_ascii();
                self.history.transient_violation = Some(format!("{key} was corrected twice"));
            }
        }
        Ok(applied)
    }

    fn recreate(&mut self, requests: &[CorrectionRequest]) -> Result<Vec<bool>> {
        self.enter_call()?;
        let recreate = |request: &CorrectionRequest| {
            let is_served = self.redirect(&request.key, Presence::Missing) == Presence::Missing;
            Ok(is_served && self.live.recreate(std::slice::from_ref(request))?[0])
        };
        requests.iter().map(recreate).collect()
    }

    fn read_ids(&mut self, cursors: &[(&[u8], i64)]) -> Result<Vec<Option<IdPage>>> {
        self.enter_call()?.read_ids(cursors)
    }

    fn probe(&mut self, keys: &[&[u8]]) -> Result<Vec<Presence>> {
        let presences = self.enter_call()?.probe(keys)?;
        let redirect = |(key, presence): (&&[u8], _)| self.redirect(key, presence);
        Ok(keys.iter().zip(presences).map(redirect).collect())
    }

    fn read_epoch(&mut self) -> Result<i64> {
        self.enter_call()?.read_epoch()
    }
}

impl SqlBackend for SimulatedBackend<'_, '_> {
    fn begin(&mut self, scope: LockScope) -> Result<()> {
        self.enter_call()?.begin(scope)?;
        self.in_transaction = true;
        Ok(())
    }

    fn allocate_commit_id(&mut self) -> Result<CommitId> {
        self.live.allocate_commit_id()
    }

    fn commit(&mut self, commit_id: CommitId) -> Result<()> {
        self.enter_call()?.commit(commit_id)?;
        self.in_transaction = false;
        Ok(())
    }

    fn rollback(&mut self) -> Result<()> {
        self.in_transaction = false;
        self.live.rollback()
    }

    fn store_former_entries(
        &mut self,
        former: &RedisSnapshot,
        journal: &Journal,
    ) -> Result<Option<CommitId>> {
        self.enter_call()?.store_former_entries(former, journal)
    }

    fn find_unstored_parts(
        &mut self,
        journals: &[Journal],
        states: &mut [SqlState],
    ) -> Result<Vec<UnstoredParts>> {
        if self.is_removed(Safeguard::UnstoredEntries) {
            return Ok(vec![Some(Vec::new()); journals.len()]);
        }
        self.live.find_unstored_parts(journals, states)
    }

    fn read_states(&mut self, snapshots: &[&RedisSnapshot]) -> Result<Vec<SqlState>> {
        self.enter_call()?.read_states(snapshots)
    }

    fn write_updates(&mut self, updates: &[SqlUpdate]) -> Result<()> {
        self.live.write_updates(updates)
    }

    fn write_epochs(&mut self, epochs: &[(&[u8], Option<i64>)]) -> Result<()> {
        self.live.write_epochs(epochs)
    }

    fn find_accounts(&mut self, incarnations: &[i64]) -> Result<Vec<FoundAccount>> {
        self.live.find_accounts(incarnations)
    }

    fn read_requests(
        &mut self,
        accounts: &[(&[u8], i64)],
        cursor: Option<&str>,
    ) -> Result<RequestPage> {
        self.enter_call()?.read_requests(accounts, cursor)
    }

    fn import_requests(&mut self, accounts: &[(&[u8], &[StoredRequest])]) -> Result<()> {
        self.live.import_requests(accounts)
    }

    fn read_runs(&mut self, run_ids: &[i64]) -> Result<Vec<Run>> {
        if self.is_removed(Safeguard::CommitIds) {
            let to_whole_run = |run: &i64| Run {
                run: *run,
                commits: i64::MAX,
                lost_commit: 0,
            };
            return Ok(run_ids.iter().map(to_whole_run).collect());
        }
        self.enter_call()?.read_runs(run_ids)
    }

    fn record_losses(&mut self, lost: &[CommitId]) -> Result<()> {
        self.live.record_losses(lost)
    }

    fn accept_losses(&mut self) -> Result<()> {
        self.live.accept_losses()
    }
}
