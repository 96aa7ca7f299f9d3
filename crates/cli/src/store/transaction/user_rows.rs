//! Probes the user's tables, and locks and updates the rows of a transaction's accounts.

use std::collections::BTreeSet;

use reconcile::Relation;

use super::{AccountWrite, Transaction};
use crate::error::{Error, Result, Scope, SectionId};
use crate::mapping::RowEntries;
use crate::sql::{self, ErrorKind};
use crate::store::schema::TABLE_LOCK_TIMEOUT;

impl Transaction<'_> {
    /// The entries of a closed account do not wait for a row that has been deleted.
    pub(super) fn skip_missing_rows_of_closed(
        &mut self,
        writes: &mut [AccountWrite],
    ) -> Result<()> {
        for write in writes.iter_mut().filter(|write| write.is_included()) {
            if !write.journal.snapshot.is_closing && write.state.relation != Relation::Closed {
                continue;
            }
            for (index, key) in std::mem::take(&mut write.route.rows) {
                let has_row = (self.router.tables[index].has_row(self.sql, &key))
                    .map_err(|error| self.classify_section_error(SectionId::Table(index), error))?;
                if has_row {
                    write.route.rows.push((index, key));
                }
            }
        }
        Ok(())
    }

    /// Detects a missing or locked table up front, so that its accounts do not fail one by one.
    pub(super) fn probe_sections(&mut self, writes: &[AccountWrite]) -> Result<()> {
        let writes = writes.iter().filter(|write| write.is_included());
        let sections: BTreeSet<_> = writes.flat_map(|write| write.route.sections()).collect();
        let timeout = self.compute_apply_timeout().max(TABLE_LOCK_TIMEOUT);
        for section in sections {
            let (statement, params) = self.router.build_probe(section);
            match self.sql.execute_with_timeout(&statement, &params, timeout) {
                Ok(_) => {}
                // The server may only have been slow, so the pessimistic retry probes again.
                Err(error) if error.kind == ErrorKind::Lock && !self.is_pessimistic() => {
                    return Err(Error::new(Scope::Batch, error));
                }
                Err(error) => return Err(self.classify_section_error(section, error)),
            }
        }
        Ok(())
    }

    pub(super) fn lock_user_rows(&mut self, writes: &mut [AccountWrite]) -> Result<()> {
        for (index, table) in self.router.tables.iter().enumerate() {
            let is_affected = |write: &AccountWrite| table.is_affected_by(&write.deltas);
            let rows = writes.iter().filter(|write| is_affected(write));
            let rows = rows.filter_map(|write| {
                Some(RowEntries {
                    key: write.get_row_key(index)?,
                    journal: write.journal,
                    entries: &write.entries.new,
                })
            });
            let rows = table.plan_updates(self.sql, &Vec::from_iter(rows));
            let rows =
                rows.map_err(|error| self.classify_section_error(SectionId::Table(index), error))?;
            let has_row = |write: &&mut AccountWrite| {
                is_affected(write) && write.get_row_key(index).is_some()
            };
            for (write, row) in writes.iter_mut().filter(has_row).zip(rows) {
                match row {
                    Ok((row, update)) => {
                        write.state.rows.insert(table.grant_name.clone(), row);
                        write.row_updates.insert(index, update);
                    }
                    Err(error) => self.block_account(write, error)?,
                }
            }
        }
        Ok(())
    }

    pub(super) fn update_user_rows(&mut self, writes: &[AccountWrite]) -> Result<()> {
        for (index, table) in self.router.tables.iter().enumerate() {
            let updates = writes.iter().filter_map(|write| {
                Some((write.get_row_key(index)?, *write.row_updates.get(&index)?))
            });
            let result = table.update_rows(self.sql, &Vec::from_iter(updates));
            result.map_err(|error| self.classify_section_error(SectionId::Table(index), error))?;
        }
        Ok(())
    }

    /// For a statement on many rows of one of the user's tables.
    fn classify_section_error(&self, section: SectionId, error: sql::Error) -> Error {
        let (scope, reason) = match error.kind {
            ErrorKind::Connection => return self.classify_connection_error(error),
            ErrorKind::Data => (Scope::Batch, &*error.message),
            ErrorKind::Lock => (Scope::Table(section), "a table is locked"),
            ErrorKind::Table => (Scope::Table(section), &*error.message),
        };
        let name = self.router.describe_section(section);
        Error::new(scope, format!("{name}: {reason}"))
    }
}
