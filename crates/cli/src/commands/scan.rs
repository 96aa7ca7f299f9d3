//! The scans of Redis and of SQL that `audit` and `restore` share.

use anyhow::Result;
use reconcile::{ExistenceReport, MissingPolicy, Reconciler, RedisSnapshot};

use super::key_patterns::KeyPatterns;
use crate::names::encode_name;
use crate::pipeline::LiveBackend;
use crate::redis::{ACCOUNT_TYPE, Keys, Primary};
use crate::store::{AccountScan, WriterPool};

/// Passes each page of the keys of `key_type` to `visit`.
pub fn scan_keys(
    primary: &mut Primary,
    key_type: &str,
    mut visit: impl FnMut(&mut Primary, Keys) -> Result<()>,
) -> Result<()> {
    let mut cursor = 0;
    loop {
        let keys;
        (cursor, keys) = primary.scan(cursor, key_type)?;
        visit(primary, keys)?;
        if cursor == 0 {
            return Ok(());
        }
    }
}

/// Finds the accounts of one `--name` that SQL has and a primary lacks.
pub struct MissingAccountScan<'a> {
    pub pool: &'a WriterPool,
    pub reconciler: &'a Reconciler,
    pub source: &'a str,
    pub policy: MissingPolicy,
    pub patterns: &'a KeyPatterns,
}

impl MissingAccountScan<'_> {
    /// Applies the policy, and passes the report of each page to `visit`.
    pub fn run(
        &self,
        primary: &mut Primary,
        mut visit: impl FnMut(ExistenceReport) -> Result<()>,
    ) -> Result<()> {
        let mut scan = AccountScan::new(self.source, primary.get_time_ms());
        loop {
            let mut page = self
                .pool
                .acquire()
                .connection
                .run(|sql| scan.read_page(sql))?;
            if page.is_empty() {
                return Ok(());
            }
            page.retain(|(key, _)| self.patterns.matches(key));
            let now_ms = primary.get_time_ms();
            let mut backend = LiveBackend::new(primary, self.pool);
            let mut report =
                self.reconciler
                    .check_existence(&mut backend, &page, self.policy, now_ms)?;
            for (key, error) in backend.finish().0 {
                log::warn!("account '{}' is not restored: {error}", encode_name(&key));
            }

            let journals = primary.peek_journals(report.incomplete.clone())?.journals;
            let snapshots: Vec<_> = journals.iter().map(|journal| &journal.snapshot).collect();
            let mut backend = LiveBackend::new(primary, self.pool);
            report
                .undecided
                .extend(self.reconciler.check(&mut backend, &snapshots)?.unfinished);
            drop(backend);
            visit(report)?;
        }
    }
}

/// Moves each renamed account in SQL, whose former key would otherwise count as missing.
pub fn record_renames(
    primary: &mut Primary,
    pool: &WriterPool,
    reconciler: &Reconciler,
) -> Result<()> {
    let mut renamed = Vec::new();
    scan_keys(primary, ACCOUNT_TYPE, |primary, keys| {
        let journals = primary.peek_journals(keys)?.journals;
        let snapshots = journals.into_iter().map(|journal| journal.snapshot);
        renamed.extend(snapshots.filter(RedisSnapshot::is_renamed));
        Ok(())
    })?;
    reconciler.resolve_renames(
        &mut LiveBackend::new(primary, pool),
        &Vec::from_iter(&renamed),
    )?;
    Ok(())
}
