//! Replaces a counter with an account, without losing a concurrent debit.

use anyhow::{Context, Result, anyhow, bail};
use quota_core::parse_integer;
use quota_core::time::Millis;
use redis::{Value, cmd, pipe};

use super::rebuild::LegacyBalance;
use super::replies::{filter_errors, query_server_time};
use crate::redis::Connection;

/// How often the optimistic transaction is retried if the balance changes.
const MAX_ATTEMPTS: usize = 1000;

/// Replaces the counter atomically, and returns the account's available credit.
pub fn replace_with_account(
    redis: &mut Connection,
    source: &LegacyBalance,
    dry_run: bool,
) -> Result<i64> {
    let key = source.name;
    for _ in 0..MAX_ATTEMPTS {
        let mut read = pipe();
        read.cmd("WATCH").arg(key).ignore();
        read.cmd("GET").arg(key);
        read.cmd("PEXPIRETIME").arg(key);
        let (value, expires): (Option<Vec<u8>>, Millis) = read.query(redis)?;
        let balance = parse_integer(&value.context("it was deleted concurrently")?);
        let balance = balance.context("its value is not an integer")?;
        let expires = (expires >= 0).then_some(expires);
        let now = query_server_time(redis)?;
        let account = source.build_account(balance, expires, now)?;
        if dry_run {
            return Ok(account.available(now));
        }

        let mut transaction = pipe();
        transaction.atomic().ignore_errors().cmd("DEL").arg(key);
        account.dump(|part| _ = transaction.cmd("QUOTA.APPLY").arg(key).arg(part));
        let Some(replies) = transaction.query::<Option<Vec<Value>>>(redis)? else {
            continue;
        };
        // Redis has no rollback. Only a module of another version would reject these bytes.
        if let Some(reason) = filter_errors(&replies).next() {
            let mut undo = cmd("SET");
            undo.arg((key, balance)).arg(expires.map(|at| ("PXAT", at)));
            undo.exec(redis)
                .map_err(|error| anyhow!("{error}. Set it back to {balance}"))?;
            bail!("the module rejected the account: {reason}");
        }
        return Ok(account.available(now));
    }
    bail!("it keeps changing. Pause its callers, and run this again")
}
