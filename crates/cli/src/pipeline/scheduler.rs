//! Decides when the accounts of one primary are reconciled, other than when their entries are stored.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::recent_accounts::RecentAccounts;
use crate::error::Result;
use crate::redis::{ACCOUNT_TYPE, Keys, Primary};

const BATCH_SIZE: usize = 1000;
/// An account whose charges keep being rejected is checked at most this often.
const COOLDOWN: Duration = Duration::from_secs(1);
const MAX_PENDING_KEYS: usize = 50_000;

pub struct ReconcileScheduler {
    sweep_interval: Duration,
    /// The module changes its epoch when it may have lost writes. `None` after any connection error.
    epoch: Option<i64>,
    /// The accounts that need a check, each with the time at which it is due.
    pending_keys: HashMap<Vec<u8>, Instant>,
    cooldown_started_at: HashMap<Vec<u8>, Instant>,
    /// The recently stored accounts, which an urgent sweep checks first, from the end.
    priority_keys: Keys,
    sweep: Sweep,
}

/// One scan of all accounts.
struct Sweep {
    started_at: Instant,
    cursor: u64,
    step_count: u32,
    /// The previous sweep's step count, or `None` for an urgent sweep, which is not paced.
    expected_step_count: Option<u32>,
    /// The accounts that an urgent sweep skips, as they were checked with their entries meanwhile.
    already_checked: RecentAccounts,
}

impl Sweep {
    fn new(expected_step_count: Option<u32>) -> Self {
        Self {
            started_at: Instant::now(),
            cursor: 0,
            step_count: 0,
            expected_step_count,
            already_checked: RecentAccounts::default(),
        }
    }

    fn is_urgent(&self) -> bool {
        self.expected_step_count.is_none()
    }

    /// The steps are spread over 90% of `interval`, which leaves time for new keys.
    fn is_step_due(&self, interval: Duration) -> bool {
        self.expected_step_count.is_none_or(|expected| {
            let progress = f64::from(self.step_count + 1) / f64::from(expected);
            self.started_at.elapsed() >= interval.mul_f64(0.9 * progress.min(1.0))
        })
    }
}

impl ReconcileScheduler {
    pub fn new(sweep_interval: Duration) -> Self {
        Self {
            sweep_interval,
            epoch: None,
            pending_keys: HashMap::new(),
            cooldown_started_at: HashMap::new(),
            priority_keys: Vec::new(),
            sweep: Sweep::new(None),
        }
    }

    /// Forces an urgent sweep, because either server may have lost writes during an outage.
    pub fn invalidate_epoch(&mut self) {
        self.epoch = None;
    }

    /// Schedules the accounts that the module suggests, and returns whether its epoch has changed,
    /// and the keys that were opened, loaded or removed.
    pub fn poll_hints(&mut self, primary: &mut Primary) -> Result<(bool, Keys)> {
        let now = Instant::now();
        let capacity = MAX_PENDING_KEYS.saturating_sub(self.pending_keys.len());
        let hints = primary.take_hints(capacity.clamp(1, BATCH_SIZE))?;
        self.cooldown_started_at
            .retain(|_, started_at| now < *started_at + COOLDOWN);
        for key in hints.rejected {
            let cooldown = self.cooldown_started_at.get(&key);
            let due_at = cooldown.map_or(now, |started_at| *started_at + COOLDOWN);
            self.pending_keys.entry(key).or_insert(due_at);
        }
        self.pending_keys
            .extend(hints.loaded.iter().cloned().map(|key| (key, now)));
        Ok((
            self.epoch.replace(hints.epoch) != Some(hints.epoch),
            hints.loaded,
        ))
    }

    pub fn get_epoch(&self) -> Option<i64> {
        self.epoch
    }

    pub fn start_urgent_sweep(&mut self, priority_keys: Keys) {
        self.priority_keys = priority_keys;
        self.sweep = Sweep::new(None);
    }

    /// Schedules an account whose check could not be completed.
    pub fn requeue(&mut self, key: Vec<u8>) {
        if self.pending_keys.len() < MAX_PENDING_KEYS {
            self.pending_keys
                .entry(key)
                .or_insert(Instant::now() + COOLDOWN);
        }
    }

    /// Records that an account's entries were stored, which checks it if `is_complete`.
    pub fn record_stored(&mut self, key: &[u8], is_complete: bool, now: Instant) {
        if self.sweep.is_urgent() {
            self.sweep.already_checked.insert(key.to_vec(), now);
        }
        if is_complete && let Some((key, _)) = self.pending_keys.remove_entry(key) {
            self.cooldown_started_at.insert(key, now);
        }
    }

    /// Takes the pending keys that are due, and the next batch of priority keys.
    pub fn take_due_keys(&mut self) -> Keys {
        let now = Instant::now();
        let due = self.pending_keys.extract_if(|_, due_at| *due_at <= now);
        let mut keys: Keys = due.take(BATCH_SIZE).map(|(key, _)| key).collect();
        self.cooldown_started_at
            .extend(keys.iter().map(|key| (key.clone(), now)));
        keys.extend(self.take_priority_keys());
        keys
    }

    pub fn take_priority_keys(&mut self) -> Keys {
        let start = self.priority_keys.len().saturating_sub(BATCH_SIZE);
        self.priority_keys.split_off(start)
    }

    /// Returns the keys of the sweep's next step, or none if that is not due.
    pub fn advance_sweep(&mut self, primary: &mut Primary) -> Result<Keys> {
        if !self.priority_keys.is_empty() || !self.sweep.is_step_due(self.sweep_interval) {
            return Ok(Vec::new());
        }
        let (cursor, mut keys) = primary.scan(self.sweep.cursor, ACCOUNT_TYPE)?;
        keys.retain(|key| !self.sweep.already_checked.contains(key));
        self.sweep.cursor = cursor;
        self.sweep.step_count += 1;
        if cursor == 0 {
            self.sweep = Sweep::new(Some(self.sweep.step_count));
        }
        Ok(keys)
    }

    pub fn has_due_checks(&self) -> bool {
        let now = Instant::now();
        self.sweep.is_step_due(self.sweep_interval)
            || self.pending_keys.values().any(|due_at| *due_at <= now)
    }

    /// Whether every account has been checked since the epoch last changed.
    pub fn has_completed_sweep(&self) -> bool {
        self.epoch.is_some() && !self.sweep.is_urgent()
    }
}
