//! Reads the rows of a `[[table]]` for reconciliation, without row locks.

use std::time::Duration;

use reconcile::UserRow;

use super::key_template::RowKey;
use super::lookup::{Lookup, look_up_rows};
use super::row::Row;
use super::table::Table;
use crate::sql::{self, ErrorKind, SqlConnection};

impl Table {
    pub fn read_rows(
        &self,
        sql: &mut SqlConnection,
        keys: &[&RowKey],
    ) -> sql::Result<Vec<UserRow>> {
        let convert = |lookup| match lookup {
            Lookup::Found(row) => self.format.to_user_row(row),
            Lookup::Missing if self.unfiltered_statements.is_some() => UserRow::Excluded,
            Lookup::Missing => UserRow::Missing,
            Lookup::Unusable(reason) => UserRow::Unreadable(format!("{self}: {reason}")),
        };
        let lookups = self.look_up_rows(sql, &self.statements.select, keys)?;
        Ok(lookups.into_iter().map(convert).collect())
    }

    /// Whether `key` has a row that passes `where`, or else exactly one row.
    pub fn has_row(&self, sql: &mut SqlConnection, key: &RowKey) -> sql::Result<bool> {
        let mut look_up = |select: &str| look_up_rows(sql, select, &[key], |_| Ok(()));
        if !matches!(look_up(&self.statements.select)?[..], [Lookup::Missing]) {
            return Ok(true);
        }
        let Some(unfiltered) = &self.unfiltered_statements else {
            return Ok(false);
        };
        Ok(matches!(
            look_up(&unfiltered.select)?[..],
            [Lookup::Found(())]
        ))
    }

    /// Like `read_rows`, but leaves the connection usable. The inner error concerns the whole table.
    /// A key or row that the database rejects is found by bisection, and is the only one unread.
    pub fn try_read_rows(
        &self,
        sql: &mut SqlConnection,
        keys: &[&RowKey],
        in_transaction: bool,
        timeout: Duration,
    ) -> sql::Result<sql::Result<Vec<UserRow>>> {
        let mut rows = Vec::with_capacity(keys.len());
        let mut batches = vec![keys];
        while let Some(keys) = batches.pop() {
            let read = |sql: &mut SqlConnection| self.read_rows(sql, keys);
            match sql.try_read(in_transaction, &self.statements.select, timeout, read)? {
                Ok(batch) => rows.extend(batch),
                Err(error) if error.kind != ErrorKind::Data => return Ok(Err(error)),
                Err(error) if keys.len() == 1 => {
                    let reason = format!("{self}: row {:?}: {error}", keys[0]);
                    rows.push(UserRow::Unreadable(reason));
                }
                Err(_) => {
                    let (first, second) = keys.split_at(keys.len() / 2);
                    batches.extend([second, first].into_iter().filter(|keys| !keys.is_empty()));
                }
            }
        }
        Ok(Ok(rows))
    }

    pub(super) fn look_up_rows(
        &self,
        sql: &mut SqlConnection,
        select: &str,
        keys: &[&RowKey],
    ) -> sql::Result<Vec<Lookup<Row>>> {
        look_up_rows(sql, select, keys, |values| self.format.parse_row(values))
    }
}
