//! `redis-quota show`: what one account has available and why, and its history. It changes nothing.

mod agreement;
mod credit;
mod event;
mod explanation;
mod grant_events;
mod history;
mod text;
mod time;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail, ensure};
use quota_core::protocol::MAX_REPLY_ITEMS;
use reconcile::{RedisSnapshot, SqlBackend, SqlState};
use redis::{FromRedisValue, Value, cmd};
use serde::Serialize;

use self::agreement::Agreement;
use self::credit::Credit;
use self::explanation::Status;
use self::history::History;
use self::time::Time;
use super::target::Target;
use crate::names::{encode_name, unescape};
use crate::pipeline::LiveBackend;
use crate::redis::{AccountKey, Journal, MapReply, Primary, REPLY_TIMEOUT, Response, Topology};
use crate::store::WriterPool;
use crate::store::history::Window;
use crate::terminal::print_json_line;

#[derive(clap::Args)]
pub struct Options {
    /// The account's key in Redis
    account: OsString,
    /// List the history from this time on: 2027-01-31, '2027-01-31 14:30', yesterday, 2h, '3 days ago'.
    /// A time without a zone is in UTC
    #[arg(long, value_name = "TIME", value_parser = Time::parse, allow_hyphen_values = true)]
    since: Option<Time>,
    /// List the history before this time
    #[arg(long, value_name = "TIME", value_parser = Time::parse, allow_hyphen_values = true)]
    before: Option<Time>,
    /// The number of rows in each list
    #[arg(long, value_name = "COUNT", default_value_t = 50)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

/// The output of `--json`.
#[derive(Serialize)]
struct Report {
    account: String,
    time: Time,
    status: Status,
    #[serde(flatten)]
    credit: Credit,
    explanation: Vec<String>,
    agreement: Agreement,
    pending_count: usize,
    history: History,
}

/// What the two servers have under one key.
struct Account {
    key: AccountKey,
    now: Time,
    /// Its grants are those of SQL if Redis lacks the account.
    credit: Credit,
    /// `None` if the key is missing or has another type.
    journal: Option<Journal>,
    has_other_type: bool,
    sql: SqlState,
}

pub fn run(options: &Options) -> Result<()> {
    let window = Window {
        range_ms: options.since.map_or(0, |time| time.0)
            ..options.before.map_or(i64::MAX, |time| time.0),
        limit: options.limit as usize,
    };
    ensure!(
        !window.range_ms.is_empty(),
        "--since must be earlier than --before"
    );
    let (mut topology, writer) = options.target.connect_read_only()?;
    let pool = WriterPool::new(writer);
    let key = AccountKey::new(parse_key(options.account.as_bytes()));
    let (mut primary, summary) = query_summary(&mut topology, &key)?;
    let account = Account::read(key, summary, &mut primary, &pool)?;

    let agreement = agreement::check_agreement(&account, &options.target, &mut primary, &pool)?;
    let history = history::read_history(&account, &window, &pool)?;
    let status = Status::of(&account);
    let mut report = Report {
        time: account.now,
        status,
        explanation: explanation::explain_status(status, &account),
        agreement,
        pending_count: account.journal.map_or(0, |journal| journal.pending_count),
        history,
        account: account.key.name,
        credit: account.credit,
    };
    ensure!(
        status != Status::Unknown || !report.history.events.is_empty(),
        "neither Redis nor SQL has an account with the key '{}'. Give the whole key, with its prefix",
        report.account
    );
    report.credit.grants.truncate(window.limit);
    report.credit.holds.truncate(window.limit);
    match options.json {
        true => Ok(print_json_line(&report)?),
        false => Ok(text::print_report(&report)?),
    }
}

/// Accepts a key as SQL and `audit` print it, because an argument cannot have every byte.
fn parse_key(argument: &[u8]) -> Vec<u8> {
    let unescaped = str::from_utf8(argument).map(unescape).ok();
    let unescaped = unescaped.filter(|key| encode_name(key).as_bytes() == argument);
    unescaped.unwrap_or_else(|| argument.into())
}

/// Returns the primary that serves the key, and its reply to `QUOTA.SHOW`, which is `None` for a
/// key of another type.
fn query_summary(topology: &mut Topology, key: &AccountKey) -> Result<(Primary, Option<Value>)> {
    let owner = topology.find_owner(&key.key)?.address();
    let mut primaries = topology.create_clients();
    // The others are asked only while the slot is migrating.
    primaries.sort_by_key(|primary| primary.node.address() != owner);
    for mut primary in primaries {
        primary.min_read_timeout = REPLY_TIMEOUT;
        let request = cmd("QUOTA.SHOW")
            .arg((&key.key, "LIMIT", MAX_REPLY_ITEMS))
            .take();
        match primary.send_pipeline([request])?.pop() {
            Some(Response::Reply(reply)) => return Ok((primary, Some(reply))),
            Some(Response::WrongType) => return Ok((primary, None)),
            Some(Response::Rejected(error)) => return Err(error.into()),
            Some(Response::Moved | Response::Migrating) | None => {}
        }
    }
    bail!(
        "no primary serves the key '{}', as its slot is migrating. Run this again",
        key.name
    )
}

impl Account {
    /// Redis is read first, so an entry that the sync stores meanwhile is found in SQL.
    fn read(
        key: AccountKey,
        summary: Option<Value>,
        primary: &mut Primary,
        pool: &WriterPool,
    ) -> Result<Self> {
        let mut batch = primary.read_journals(vec![key.key.clone()])?;
        if let Some((_, error)) = batch.failures.pop() {
            return Err(error.into());
        }
        let journal = batch.journals.pop();
        let absent;
        let snapshot = match &journal {
            Some(journal) => &journal.snapshot,
            None => {
                absent = RedisSnapshot {
                    key: key.key.clone(),
                    now_ms: primary.get_time_ms(),
                    ..RedisSnapshot::default()
                };
                &absent
            }
        };
        let now = Time(snapshot.now_ms);
        let sql = LiveBackend::new(primary, pool)
            .read_states(&[snapshot])?
            .pop()
            .unwrap_or_default();
        let has_other_type = summary.is_none();
        let credit = match summary.filter(|reply| *reply != Value::Nil) {
            Some(reply) => Credit::from_reply(&MapReply::from_redis_value(reply)?, now)?,
            None if snapshot.is_closing => Credit::default(),
            None => Credit::from_sql(&sql, now),
        };
        Ok(Self {
            key,
            now,
            credit,
            journal,
            has_other_type,
            sql,
        })
    }
}
