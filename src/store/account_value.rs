//! The module data type: an account and its queue handles.

use std::cell::OnceCell;
use std::ffi::CStr;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use quota_core::account::{Account, Applied, Change};
use quota_core::protocol::{digest_key, read_key_digest};
use quota_core::time::{self, Millis, NEVER, UnixSeconds};

use super::account_queue::{MAINTENANCE_QUEUE, PENDING_JOURNAL_QUEUE, Position, QueueHandle};
use super::{lost_entries, reconcile_hints, renamed_accounts};
use crate::server::{DataType, KeyContext};
use crate::stats;

// Decremented when an account is freed, which the server may do on a background thread.
static ACCOUNT_COUNT: AtomicIsize = AtomicIsize::new(0);
static PENDING_ENTRY_COUNT: AtomicIsize = AtomicIsize::new(0);

/// The number of accounts in all databases.
pub fn account_count() -> isize {
    ACCOUNT_COUNT.load(Relaxed)
}

/// The number of unacknowledged journal entries in all accounts.
pub fn pending_entry_count() -> isize {
    PENDING_ENTRY_COUNT.load(Relaxed)
}

pub struct AccountValue {
    pub account: Account,
    /// Allocated lazily, which keeps an account without maintenance or a journal at 128 bytes.
    handles: OnceCell<Box<QueueHandles>>,
}

struct QueueHandles {
    maintenance: QueueHandle,
    journal: QueueHandle,
}

impl AccountValue {
    fn new(account: Account) -> Self {
        ACCOUNT_COUNT.fetch_add(1, Relaxed);
        PENDING_ENTRY_COUNT.fetch_add(account.entry_count().cast_signed(), Relaxed);
        Self {
            account,
            handles: OnceCell::new(),
        }
    }

    fn handles(&self) -> &QueueHandles {
        self.handles.get_or_init(|| {
            Box::new(QueueHandles {
                maintenance: QueueHandle::new(),
                journal: QueueHandle::new(),
            })
        })
    }

    pub fn has_journal_position(&self, position: Position) -> bool {
        self.handles
            .get()
            .is_some_and(|handles| handles.journal.is_at(position))
    }

    /// Schedules the next maintenance for `due`, replacing any previous schedule.
    pub fn schedule_maintenance(&self, due: Millis, key_context: KeyContext) {
        MAINTENANCE_QUEUE.insert(
            &self.handles().maintenance,
            to_queue_time(due, key_context.now),
            key_context,
        );
    }

    /// Schedules maintenance for `due`, unless it is already scheduled by then.
    #[inline]
    pub fn schedule_maintenance_by(&self, due: Millis, key_context: KeyContext) {
        if due != NEVER
            && !self
                .handles()
                .maintenance
                .is_listed_by(to_queue_time(due, key_context.now))
        {
            self.schedule_maintenance(due, key_context);
        }
    }

    /// Restores the account's key name in any queue where it is missing or stale.
    pub fn repair(&self, key_context: KeyContext) {
        if let Some(handles) = self.handles.get() {
            MAINTENANCE_QUEUE.repair(&handles.maintenance, key_context);
            PENDING_JOURNAL_QUEUE.repair(&handles.journal, key_context);
            lost_entries::cancel_unlink(handles.journal.serial());
            if self.is_renamed() {
                self.update_rename(key_context);
            }
        }
    }

    #[inline]
    fn is_renamed(&self) -> bool {
        let handles = self.handles.get();
        handles.is_some_and(|handles| renamed_accounts::contains(handles.journal.serial()))
    }

    /// Lists the digests of the keys under which the account has entries, or has been synced.
    fn list_key_digests(&self, except: Option<&[u8]>) -> Vec<u32> {
        let synced = read_key_digest(self.account.fencing_token());
        let synced = synced.filter(|digest| except.is_none_or(|name| digest_key(name) != *digest));
        let former_keys = self.account.former_keys();
        former_keys
            .map(|(key, _)| digest_key(key))
            .chain(synced)
            .collect()
    }

    /// A renamed account is pending even without entries, so that the sync finds it at once.
    #[cold]
    fn update_rename(&self, key_context: KeyContext) {
        let digests = self.list_key_digests(Some(key_context.name));
        if digests.is_empty() && !self.is_renamed() {
            return;
        }
        let handle = &self.handles().journal;
        if digests.is_empty() && self.account.entry_count() == 0 {
            PENDING_JOURNAL_QUEUE.cancel(handle);
        } else if !handle.is_listed_by(0) {
            PENDING_JOURNAL_QUEUE.insert(handle, 0, key_context);
        }
        renamed_accounts::set_former_keys(handle.serial(), key_context.database, digests);
    }

    #[inline]
    fn enqueue(&self, key_context: KeyContext) {
        if self.account.entry_count() > 0 && !self.handles().journal.is_listed_by(0) {
            PENDING_JOURNAL_QUEUE.insert(&self.handles().journal, 0, key_context);
        }
        self.schedule_maintenance_by(self.account.next_due_ms(), key_context);
    }
}

/// Converts `due` to a queue time in Unix seconds. A future time is rounded up.
#[inline]
fn to_queue_time(due: Millis, now: Millis) -> UnixSeconds {
    if due <= now {
        time::unix(now)
    } else {
        time::unix(due.saturating_add(999))
    }
}

impl DataType for AccountValue {
    const NAME: &CStr = c"quota-acc";
    const COMMAND: &CStr = c"QUOTA.APPLY";

    #[inline]
    fn apply(&mut self, change: &mut Change, key_context: KeyContext) -> Applied {
        let old_entry_count = self.account.entry_count();
        let had_no_token = self.account.fencing_token().is_empty();
        let applied = change.apply_next(&mut self.account);
        stats::HOLDS_TIMED_OUT.add(applied.holds_timed_out);

        let new_entry_count = self.account.entry_count();
        if new_entry_count != old_entry_count {
            PENDING_ENTRY_COUNT.fetch_add(
                new_entry_count.wrapping_sub(old_entry_count).cast_signed(),
                Relaxed,
            );
        }
        if new_entry_count == 0
            && let Some(handles) = self.handles.get()
        {
            PENDING_JOURNAL_QUEUE.cancel(&handles.journal);
        }
        // A rewritten AOF loads a renamed account through changes.
        if self.is_renamed()
            || had_no_token && !self.account.fencing_token().is_empty()
            || self.account.former_keys().next().is_some()
        {
            self.update_rename(key_context);
        }
        self.enqueue(key_context);
        applied
    }

    fn dump(&self, name: Option<&[u8]>, mut emit: impl FnMut(&[u8])) {
        self.account.dump(&mut emit);
        if let Some(part) = name.and_then(|name| self.account.dump_key(name)) {
            emit(&part);
        }
    }

    fn load(
        name: Option<&[u8]>,
        mut next: impl FnMut(&mut dyn FnMut(&[u8])) -> bool,
    ) -> Option<Self> {
        let mut account: Option<Account> = None;
        let mut is_valid = true;
        let mut load_part = |part: &[u8]| {
            let own_key = account.as_ref().zip(name);
            let own_key = own_key.and_then(|(account, name)| account.dump_key(name));
            own_key.as_deref() == Some(part) || Account::load(&mut account, part).is_ok()
        };
        while next(&mut |part| is_valid = load_part(part)) && is_valid {}
        account.filter(|_| is_valid).map(Self::new)
    }

    fn copy(&self, name: &[u8]) -> Self {
        let mut account = self.account.clone();
        account.leave_key(name);
        Self::new(account)
    }

    fn on_insert(&self, key_context: KeyContext) {
        self.update_rename(key_context);
        self.enqueue(key_context);
    }

    fn on_serialize(&self) {
        if let Some(handles) = self.handles.get() {
            lost_entries::record_serialization(
                handles.journal.serial(),
                self.account.entry_count(),
            );
        }
    }

    fn on_unlink(&mut self, database: i32, name: &[u8]) {
        // The server does not say whether it deletes or renames the key. A deletion frees the value.
        self.account.leave_key(name);
        let digests = self.list_key_digests(None);
        if !digests.is_empty() {
            let (handle, now) = (&self.handles().journal, 0);
            PENDING_JOURNAL_QUEUE.insert(
                handle,
                0,
                KeyContext {
                    name,
                    database,
                    now,
                },
            );
            renamed_accounts::set_former_keys(handle.serial(), database, digests);
        }
        // Only an account with a fencing token is known to SQL.
        if !self.account.fencing_token().is_empty() {
            reconcile_hints::add_removed(database, name);
        }
        if let Some(handles) = self.handles.get() {
            lost_entries::record_unlink(handles.journal.serial(), self.account.entry_count(), name);
            MAINTENANCE_QUEUE.mark_unlisted(&handles.maintenance);
            PENDING_JOURNAL_QUEUE.mark_unlisted(&handles.journal);
        }
    }

    fn reallocate(&mut self) {
        self.account = self.account.clone();
        if let Some(handles) = self.handles.take() {
            MAINTENANCE_QUEUE.reallocate(&handles.maintenance);
            PENDING_JOURNAL_QUEUE.reallocate(&handles.journal);
            self.handles = Box::new(*handles).into();
        }
    }

    fn heap_bytes(&self) -> usize {
        self.account.heap_bytes()
    }

    fn allocation_count(&self) -> usize {
        self.account.allocation_count()
    }
}

impl Default for AccountValue {
    fn default() -> Self {
        Self::new(Account::default())
    }
}

impl Drop for AccountValue {
    fn drop(&mut self) {
        if let Some(handles) = self.handles.get() {
            renamed_accounts::remove(handles.journal.serial());
            lost_entries::record_free(handles.journal.serial(), self.account.entry_count());
            MAINTENANCE_QUEUE.cancel(&handles.maintenance);
            PENDING_JOURNAL_QUEUE.cancel(&handles.journal);
        }
        ACCOUNT_COUNT.fetch_sub(1, Relaxed);
        PENDING_ENTRY_COUNT.fetch_sub(self.account.entry_count().cast_signed(), Relaxed);
    }
}
