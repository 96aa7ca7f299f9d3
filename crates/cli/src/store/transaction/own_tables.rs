//! Selects the entries that are new to SQL, and writes them to the sync's own tables.

use std::cell::OnceCell;
use std::collections::HashMap;

use reconcile::{Run, StoredBatch};

use super::{AccountWrite, Transaction};
use crate::error::{Error, Result};
use crate::mapping::sum_usage;
use crate::names::encode_name;
use crate::redis::Journal;
use crate::sql;
use crate::store::{accounts, alerts, corrections, entries, requests, runs};

impl Transaction<'_> {
    /// Finds each account's new entries, and sums them.
    pub(super) fn select_new_entries<'j>(
        &mut self,
        journals: &[&'j Journal],
        copies: &'j [OnceCell<Journal>],
        writes: &mut [AccountWrite<'j>],
    ) -> Result<()> {
        let snapshots: Vec<_> = journals.iter().map(|journal| &journal.snapshot).collect();
        let mut states: Vec<_> = writes.iter_mut().map(|write| &mut write.state).collect();
        accounts::read_states(self.sql, &snapshots, &mut states)?;
        let billed = requests::find_billed(self.sql, journals)?;
        for ((write, billed), copy) in writes.iter_mut().zip(billed).zip(copies) {
            if !write.is_included() {
                continue;
            }
            // An account that Redis has lost gets its mapped grants back from their rows.
            if write.state.is_included_in(&write.journal.snapshot)
                && let Err(reason) = self
                    .router
                    .ensure_mapped_grants(write.journal, &write.route)
            {
                self.block_account(write, Error::account(reason))?;
                continue;
            }
            (write.journal, write.entries) = billed.deduplicate(write.journal, &write.state, copy);
            write.state.reapplied = write
                .entries
                .list_reapplied_parts(write.journal, &write.state);
            let deltas = match write.entries.possibly_pruned {
                Some(entry) => Err(Error::account(format!(
                    "entry '{}' is no newer than those that were pruned, so it may be billed already",
                    entry.id
                ))),
                None => sum_usage(&write.journal.account.name, &write.entries.new),
            };
            match deltas {
                Ok(deltas) => write.deltas = deltas,
                Err(error) => self.block_account(write, error)?,
            }
        }
        Ok(())
    }

    /// Returns the runs that the accounts' tokens name.
    pub(super) fn write_own_tables(
        &mut self,
        writes: &mut [AccountWrite],
    ) -> sql::Result<Vec<Run>> {
        let writes: Vec<_> = writes
            .iter_mut()
            .filter(|write| write.is_included())
            .collect();
        let new_entries = writes.iter().flat_map(|write| {
            let account = write.journal.account.name.as_str();
            write.entries.new.iter().map(move |entry| (account, *entry))
        });
        entries::insert_entries(self.sql, new_entries)?;
        entries::add_usage(self.sql, writes.iter().flat_map(|write| &write.deltas))?;
        alerts::insert_alerts(self.sql, writes.iter().map(|write| write.journal))?;
        corrections::insert_corrections(self.sql, writes.iter().map(|write| write.journal))?;

        let snapshots: Vec<_> = writes.iter().map(|write| &write.journal.snapshot).collect();
        let runs = runs::read_runs(self.sql, &reconcile::collect_run_ids(&snapshots))?;
        let mut activities = Vec::new();
        let build_update = |write: &mut AccountWrite| {
            let snapshot = &write.journal.snapshot;
            let new_grants = reconcile::list_new_grants(snapshot, &write.state);
            let names = snapshot
                .grants
                .iter()
                .map(|grant| &grant.name)
                .chain(write.state.grants.keys());
            let names: HashMap<_, _> = names
                .map(|name| (encode_name(name), name.clone()))
                .collect();
            for delta in &write.deltas {
                if let Some(name) = names.get(delta.grant) {
                    write.state.add_usage(name, delta.period, delta.amount);
                }
            }
            let newest = write.entries.new.last();
            let batch = StoredBatch {
                new_grants,
                billed_ms: newest.map(|entry| entry.time_ms),
                has_new_close: newest.is_some_and(|entry| entry.kind == "close"),
            };
            let previous = write.state.record.clone();
            let mut update =
                reconcile::build_sql_update(snapshot, &mut write.state, &runs, batch, self.source);
            if update.is_empty() {
                return None;
            }
            let activity = (update.record)
                .take_if(|record| accounts::differs_only_in_activity(previous, record));
            activities.extend(activity.map(|record| (write.journal.account.name.clone(), record)));
            Some(update)
        };
        let updates = Vec::from_iter(writes.into_iter().filter_map(build_update));
        accounts::write_activities(self.sql, &activities)?;
        accounts::write_updates(self.sql, &updates)?;
        Ok(runs)
    }
}
