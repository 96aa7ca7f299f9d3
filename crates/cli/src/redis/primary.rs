//! The module's commands on one primary.
//!
//! An account that has moved or been deleted meanwhile is skipped. If it still has entries, its new
//! primary lists it as pending.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{anyhow, bail};
use log::warn;
use quota_core::protocol::{Decode, RequestPageRow};
use reconcile::{IdPage, Presence};
use redis::{Cmd, FromRedisValue, InfoDict, RedisError, Value, cmd};

use super::connection::Connection;
use super::journal::{AccountKey, Journal};
use super::node::{Node, REPLY_TIMEOUT};
use super::raw_reply::RawReply;
use super::requests::{build_read, build_read_ids};
use crate::error::{Error, Result};

/// Bounds the program's memory.
const MAX_ENTRIES_PER_READ: usize = 30_000;
/// No transaction splits the entries that were read from one account.
const MAX_ENTRIES_PER_ACCOUNT: usize = 4000;
/// The number of accounts that can each get `MAX_ENTRIES_PER_ACCOUNT` in one read.
pub const MAX_FULL_READS: usize = MAX_ENTRIES_PER_READ / MAX_ENTRIES_PER_ACCOUNT;
/// The name of the module's data type.
pub const ACCOUNT_TYPE: &str = "quota-acc";
const SCAN_COUNT: usize = 1000;

pub type Keys = Vec<Vec<u8>>;

pub struct Primary {
    pub node: Node,
    in_cluster: bool,
    /// For reads under the writer lock, which block other writers.
    pub min_read_timeout: Duration,
    read_timeout: Duration,
    /// As of the last `take_hints`.
    epoch: i64,
}

/// The result of a command on one account.
pub enum Response {
    Reply(Value),
    /// The account's slot has moved.
    Moved,
    Migrating,
    WrongType,
    Rejected(Error),
}

#[derive(Default)]
pub struct JournalBatch {
    /// Sorted by key.
    pub journals: Vec<Journal>,
    pub failures: Vec<(AccountKey, Error)>,
}

/// The accounts that the module suggests reconciling.
pub struct ReconcileHints {
    /// Changes whenever the server may have lost writes.
    pub epoch: i64,
    pub loaded: Keys,
    pub rejected: Keys,
}

impl Primary {
    pub(super) fn new(node: Node, in_cluster: bool) -> Self {
        Self {
            node,
            in_cluster,
            min_read_timeout: Duration::from_secs(1),
            read_timeout: Duration::ZERO,
            epoch: 0,
        }
    }

    /// Fails only on permanent problems: a missing or outdated module, or a missing privilege.
    pub fn ensure_module(&mut self) -> anyhow::Result<()> {
        let rejection = self.node.with_connection(|connection| {
            // A count of 0 takes no hints, and modules before 0.4.0 reject it.
            let probes = [("QUOTA.PENDING", 1), ("QUOTA.DOUBTS", 0)];
            let module_error = probes
                .into_iter()
                .filter_map(|(name, count)| cmd(name).arg(count).exec(connection).err())
                .find(|error| matches!(error.code(), Some("ERR" | "NOPERM")));
            // The server checks a command's name and ACL before its cursor, which is invalid here.
            let scan_error = cmd("SCAN").arg("?").exec(connection).err();
            let is_about_command = |error: &RedisError| {
                let text = error.to_string();
                text.contains("unknown command") || text.contains("no permissions to run")
            };
            Ok(module_error.or(scan_error.filter(is_about_command)))
        });
        if let Ok(Some(error)) = rejection {
            let address = self.node.address();
            bail!(
                "Redis at {address} needs the quota module, 0.4.0 or later, and a user who may use it: {error}"
            );
        }
        Ok(())
    }

    /// Warns about settings under which Redis can lose entries before they are stored.
    pub fn warn_about_durability(&mut self) {
        let address = self.node.address();
        let policy: Option<String> = self.get_info_field("memory", "maxmemory_policy");
        if let Some(policy) = policy.filter(|policy| policy.starts_with("allkeys")) {
            warn!(
                "Redis at {address} has maxmemory-policy {policy}, so it can evict an account with its entries"
            );
        }
        if self.get_info_field("persistence", "aof_enabled") == Some(0) {
            warn!("Redis at {address} has no AOF, so a restart loses pending entries");
        }
    }

    /// Returns `None` if the field is missing, or the user may not run `INFO`.
    pub fn get_info_field<T: FromRedisValue>(&mut self, section: &str, field: &str) -> Option<T> {
        let query =
            |connection: &mut Connection| Ok(cmd("INFO").arg(section).query(connection).ok());
        self.node
            .with_connection::<Option<InfoDict>>(query)
            .ok()??
            .get(field)
    }

    /// Returns up to `count` accounts with pending entries, sorted by key.
    pub fn list_pending(&mut self, count: usize) -> Result<Keys> {
        let mut keys: Keys = self.node.query(cmd("QUOTA.PENDING").arg(count))?;
        keys.sort_unstable();
        keys.dedup();
        Ok(keys)
    }

    pub fn take_hints(&mut self, count: usize) -> Result<ReconcileHints> {
        let (epoch, loaded, rejected) = self.node.query(cmd("QUOTA.DOUBTS").arg(count))?;
        self.epoch = epoch;
        Ok(ReconcileHints {
            epoch,
            loaded,
            rejected,
        })
    }

    /// Returns the server's time, or the local one if the user may not run `INFO`.
    pub fn get_time_ms(&mut self) -> i64 {
        let local = || UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        self.get_info_field("server", "server_time_usec")
            .unwrap_or_else(local)
            / 1000
    }

    /// Unlike a read, this sends no `ASKING`, so only a slot's owner can report a missing key. An
    /// inner error concerns only its key.
    pub fn probe(&mut self, keys: &[&[u8]]) -> Result<Vec<Result<Presence>>> {
        // Skipping every grant keeps the replies small.
        let requests = keys.iter().map(|key| build_read(key, 0, u32::MAX as usize));
        let responses = self.send_to_owner(requests)?;
        let classify = |response| match response {
            Response::Reply(Value::Nil) => Ok(Presence::Missing),
            Response::Reply(Value::Array(fields)) if fields.first() == Some(&Value::Int(1)) => {
                Ok(Presence::Present)
            }
            Response::Reply(_) | Response::WrongType => Ok(Presence::Occupied),
            Response::Moved => Ok(Presence::Foreign),
            Response::Migrating => Ok(Presence::Unknown),
            Response::Rejected(error) => Err(error),
        };
        Ok(responses.into_iter().map(classify).collect())
    }

    /// See [`reconcile::RedisBackend::read_ids`].
    pub fn read_ids(&mut self, cursors: &[(&[u8], i64)]) -> Result<Vec<Option<IdPage>>> {
        let requests = cursors
            .iter()
            .map(|(key, cursor)| build_read_ids(key, *cursor));
        self.exchange(requests, |reply| {
            if !reply.is_array() {
                return classify_reply(reply.to_value()?).map(|_| None);
            }
            let row = RequestPageRow::decode(reply.as_source(), "reply")?;
            Ok(IdPage::from_row(&row))
        })
    }

    /// Like `send_pipeline`, but a primary that is only importing a slot does not serve it.
    pub fn send_to_owner(
        &mut self,
        requests: impl IntoIterator<Item = Cmd>,
    ) -> Result<Vec<Response>> {
        let in_cluster = std::mem::take(&mut self.in_cluster);
        let responses = self.send_pipeline(requests);
        self.in_cluster = in_cluster;
        responses
    }

    /// Returns the next cursor and a page of keys.
    pub fn scan(&mut self, cursor: u64, key_type: &str) -> Result<(u64, Keys)> {
        let arguments = (cursor, "COUNT", SCAN_COUNT, "TYPE", key_type);
        self.node.query(cmd("SCAN").arg(arguments))
    }

    /// Like `scan`, for the strings whose key matches `glob`.
    pub fn scan_strings(&mut self, cursor: u64, glob: &str) -> Result<(u64, Keys)> {
        let arguments = (cursor, "MATCH", glob, "COUNT", SCAN_COUNT, "TYPE", "string");
        self.node.query(cmd("SCAN").arg(arguments))
    }

    pub fn clone_disconnected(&self) -> Self {
        Self::new(self.node.clone_disconnected(), self.in_cluster)
    }

    /// Reads those of the accounts that exist, with a batch of their entries.
    pub fn read_journals(&mut self, keys: Keys) -> Result<JournalBatch> {
        self.read_with_budget(keys, MAX_ENTRIES_PER_READ)
    }

    /// Like `read_journals`, with only the oldest entry of each.
    pub fn peek_journals(&mut self, keys: Keys) -> Result<JournalBatch> {
        self.read_with_budget(keys, 0)
    }

    /// Reads all grants too, within `read_timeout`. A failure doubles the timeout for the next
    /// call, in case the server is slow and not frozen.
    pub fn read_snapshots_with_timeout(&mut self, keys: Keys) -> Result<Vec<Journal>> {
        let timeout = self.read_timeout.max(self.min_read_timeout);
        self.node.set_timeout(timeout)?;
        self.read_timeout = REPLY_TIMEOUT.min(2 * timeout);
        let mut journals = self.read_journals(keys)?.journals;
        for journal in journals
            .iter_mut()
            .filter(|journal| journal.has_all_entries())
        {
            while !journal.has_all_grants() && self.read_more_grants(journal)? {}
        }
        self.read_timeout = Duration::ZERO;
        self.node.set_timeout(REPLY_TIMEOUT)?;
        Ok(journals)
    }

    /// Returns whether any grants were added.
    fn read_more_grants(&mut self, journal: &mut Journal) -> Result<bool> {
        let request = build_read(&journal.account.key, 0, journal.snapshot.grants.len());
        let parse = |reply: &RawReply| {
            if !reply.is_array() {
                return classify_reply(reply.to_value()?).map(|_| None);
            }
            Journal::parse(journal.account.clone(), reply).map(Some)
        };
        let Some(page) = self.exchange([request], parse)?.pop().flatten() else {
            return Ok(false);
        };
        Ok(journal.append_grants(page))
    }

    /// Divides `entry_budget` equally, and reads again with what short journals left unused, so
    /// that one busy account among many does not fall behind.
    pub fn read_with_budget(
        &mut self,
        keys: Keys,
        mut entry_budget: usize,
    ) -> Result<JournalBatch> {
        let mut accounts: Vec<_> = keys.into_iter().map(AccountKey::new).collect();
        let mut batch = JournalBatch::default();
        let mut truncated = Vec::new();
        let mut previous_limit = 0;
        while let Some(limit) = entry_budget.checked_div(accounts.len()) {
            let limit = limit.clamp(1, MAX_ENTRIES_PER_ACCOUNT);
            if limit < 2 * previous_limit {
                break;
            }
            truncated.clear();
            let requests = accounts
                .iter()
                .map(|account| build_read(&account.key, limit, 0));
            let mut remaining = accounts.iter();
            let journals = self.exchange(requests, |reply| match remaining.next() {
                Some(account) => parse_journal(account, reply),
                None => Ok(None),
            })?;
            for (account, journal) in accounts.into_iter().zip(journals) {
                let Some(journal) = journal else { continue };
                match journal {
                    Ok(journal) if !journal.has_all_entries() => truncated.push(journal),
                    Ok(journal) => {
                        entry_budget = entry_budget.saturating_sub(journal.read_count);
                        batch.journals.push(journal);
                    }
                    Err(error) => batch.failures.push((account, error)),
                }
            }
            accounts = truncated
                .iter()
                .map(|journal| journal.account.clone())
                .collect();
            previous_limit = limit;
        }
        batch.journals.append(&mut truncated);
        for journal in &mut batch.journals {
            journal.snapshot.epoch = self.epoch;
        }
        let by_key = |a: &Journal, b: &Journal| a.account.key.cmp(&b.account.key);
        batch.journals.sort_unstable_by(by_key);
        Ok(batch)
    }

    /// Pipelines commands that each concern one account, and returns a response for each.
    pub fn send_pipeline(
        &mut self,
        requests: impl IntoIterator<Item = Cmd>,
    ) -> Result<Vec<Response>> {
        self.exchange(requests, |reply| classify_reply(reply.to_value()?))
    }

    /// Like `send_pipeline`, but `decode` converts each raw reply.
    fn exchange<T>(
        &mut self,
        requests: impl IntoIterator<Item = Cmd>,
        mut decode: impl FnMut(&RawReply) -> anyhow::Result<T>,
    ) -> Result<Vec<T>> {
        // With ASKING, a primary also serves the keys of a slot that it is still importing.
        let asking = self.in_cluster.then(|| cmd("ASKING").get_packed_command());
        let mut packed = Vec::new();
        let mut request_count = 0;
        for request in requests {
            packed.extend(asking.iter().flatten());
            request.write_packed_command(&mut packed);
            request_count += 1;
        }
        if request_count == 0 {
            return Ok(Vec::new());
        }
        self.node.with_connection(|connection| {
            connection.send_packed(&packed)?;
            let receive = |_| {
                if asking.is_some() {
                    connection.receive_reply()?.to_value()?.extract_error()?;
                }
                decode(connection.receive_reply()?)
            };
            (0..request_count).map(receive).collect()
        })
    }
}

/// Returns `None` if this server has no such account. The inner error concerns only the account.
fn parse_journal(
    account: &AccountKey,
    reply: &RawReply,
) -> anyhow::Result<Option<Result<Journal>>> {
    if !reply.is_array() {
        match classify_reply(reply.to_value()?)? {
            Response::Reply(Value::Nil)
            | Response::Moved
            | Response::Migrating
            | Response::WrongType => return Ok(None),
            Response::Rejected(error) => return Ok(Some(Err(error))),
            Response::Reply(_) => {}
        }
    }
    Ok(Some(
        Journal::parse(account.clone(), reply).map_err(Error::account),
    ))
}

/// Fails on an error that concerns the whole server, such as `LOADING`.
fn classify_reply(reply: Value) -> anyhow::Result<Response> {
    let Value::ServerError(error) = reply else {
        return Ok(Response::Reply(reply));
    };
    match error.code() {
        "MOVED" => Ok(Response::Moved),
        "ASK" | "TRYAGAIN" => Ok(Response::Migrating),
        "WRONGTYPE" => Ok(Response::WrongType),
        "NOPERM" | "ERR" | "OOM" | "CONFLICT" => Ok(Response::Rejected(Error::account(format!(
            "Redis: {error}"
        )))),
        _ => Err(anyhow!("{error}")),
    }
}
