//! A dump is a sequence of changes that recreates one account.

use super::change::{CORRUPT, Change, ChangeBuilder};
use super::operation::Operation;
use crate::Result;
use crate::account::state::account::Account;
use crate::account::state::segment::Usage;

/// A part ends with the first operation that reaches this size.
const PART_BYTES: usize = 60_000;

impl Account {
    /// Passes each part of the dump to `emit`, in order. Equal accounts produce equal bytes.
    pub fn dump(&self, mut emit: impl FnMut(&[u8])) {
        let usage = self.history.get_usage();
        let mut operations = self.operations(&usage).peekable();
        while operations.peek().is_some() {
            let mut builder = ChangeBuilder::new();
            while let Some(operation) = operations.next_if(|_| builder.len() < PART_BYTES) {
                builder.push(&operation);
            }
            builder.end_account();
            emit(builder.finish().bytes());
        }
    }

    /// Returns a last part for a dump of `key`, if the account has pending entries. Loading it has
    /// the effect of `leave_key`, so it must be skipped under the same key.
    pub fn dump_key(&self, key: &[u8]) -> Option<Vec<u8>> {
        (self.entry_count() > 0).then(|| {
            let (mut builder, entry_count) = (ChangeBuilder::new(), u32::MAX as usize);
            builder.push(&Operation::FormerKey { key, entry_count });
            builder.end_account();
            builder.finish().bytes().to_vec()
        })
    }

    /// Applies the next `part` of a dump. `account` is `None` before the first part.
    pub fn load(account: &mut Option<Self>, part: &[u8]) -> Result<()> {
        let mut change = Change::validate(part, [account.as_ref()])?;
        if change.skip_if_unchanged() {
            return Err(CORRUPT);
        }
        change.apply_next(account.get_or_insert_default());
        Ok(())
    }

    fn operations(&self, usage: &Usage) -> impl Iterator<Item = Operation<'_>> {
        let create = Operation::Create {
            written: self.clock.written,
            regression_ms: self.clock.regression_ms,
        };
        let holds = self.holds.iter().flat_map(|holds| holds.iter(None));
        let blocks = self.ids.blocks().filter(|_| !self.ids.is_empty());
        let entries = self.journal.iter().flat_map(|journal| journal.records());
        let incarnation = self.journal.as_ref().map(|journal| Operation::Incarnation {
            incarnation: journal.incarnation,
            fencing_token: journal.fencing_token(),
        });
        let journal = self
            .journal
            .as_ref()
            .filter(|_| self.is_closed() || self.is_closing());
        let closed = journal.map(|journal| Operation::Closed {
            is_closed: journal.is_closed,
            entry_count: journal.closed_entry_count,
        });
        let alerts = self.get_alerts().map(|alerts| Operation::alerts(alerts));
        let changed_ms = Some(self.get_settings_changed_ms()).filter(|time| *time != 0);
        let to_operation = |(key, entry_count)| Operation::FormerKey { key, entry_count };
        let history = &self.history;
        let interval = history.has_begun().then(|| Operation::BeginInterval {
            number: history.number(),
            start: history.start(),
        });
        let segments = history.segments().iter();
        let floor = Some(history.floor()).filter(|floor| *floor != 0);
        [create, Operation::settings(self.settings)]
            .into_iter()
            .chain(self.uses_v1_rules.then_some(Operation::UsesV1Rules))
            .chain(self.grants.iter().map(Operation::grant))
            .chain(holds.map(Operation::Hold))
            .chain(blocks.map(Operation::Block))
            .chain(interval)
            .chain(Operation::add_usage(
                usage.by_grant.iter(),
                usage.by_scope.iter(),
            ))
            .chain(segments.map(|segment| Operation::Segment(segment)))
            .chain(floor.map(Operation::RaiseFloor))
            .chain(entries.map(Operation::Entry))
            .chain(incarnation)
            .chain(closed)
            .chain(alerts)
            .chain(changed_ms.map(Operation::SettingsChanged))
            .chain(self.former_keys().map(to_operation))
    }
}
