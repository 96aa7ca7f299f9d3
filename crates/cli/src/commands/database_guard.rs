//! Prevents a mistyped URL from draining Redis into a new database.

use anyhow::{Context, Result, ensure};

use crate::error::Error;
use crate::redis::{ACCOUNT_TYPE, AccountKey, Primary, Topology};
use crate::store::{SqlWriter, runs};

/// How many accounts with a journal are read, over all primaries. `SCAN` returns keys in hash order,
/// so they are a random sample. A synced account that it misses later raises the lost commits alarm.
const SAMPLE_SIZE: usize = 20_000;

/// Fails if no sync has ever committed to this database, although an account has been synced.
pub fn ensure_same_database(topology: &Topology, writer: &mut SqlWriter) -> Result<()> {
    if has_commits(writer)? {
        return Ok(());
    }
    let primaries = topology.create_clients();
    let sample_size = SAMPLE_SIZE.div_ceil(primaries.len().max(1));
    for mut primary in primaries {
        // A primary that is down must not prevent syncing the others.
        let Ok(Some(account)) = find_synced_account(&mut primary, sample_size) else {
            continue;
        };
        // Another sync may have started on this database meanwhile.
        ensure!(
            has_commits(writer)?,
            "the account '{}' has been synced to another database, and this one is new. Check the \
             --sql URL. If the change is intended, start once with --new-database",
            account.name
        );
        break;
    }
    Ok(())
}

fn has_commits(writer: &mut SqlWriter) -> Result<bool> {
    let result = writer
        .connection
        .run(|sql| runs::has_commits(sql).map_err(Error::sql_connection));
    result.context("cannot read quota_runs")
}

fn find_synced_account(primary: &mut Primary, sample_size: usize) -> Result<Option<AccountKey>> {
    let (mut cursor, mut read_count) = (0, 0);
    loop {
        let (next_cursor, keys) = primary.scan(cursor, ACCOUNT_TYPE)?;
        let journals = primary.peek_journals(keys)?.journals;
        read_count += journals
            .iter()
            .filter(|journal| journal.has_journal)
            .count();
        let synced = journals
            .into_iter()
            .find(|journal| !journal.snapshot.token.is_empty());
        if synced.is_some() || next_cursor == 0 || read_count >= sample_size {
            return Ok(synced.map(|journal| journal.account));
        }
        cursor = next_cursor;
    }
}
