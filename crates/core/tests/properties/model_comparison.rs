//! Differential tests against the reference model.

use std::collections::{BTreeMap, BTreeSet};

use quota_core::account::MaintenanceAction;
use reference_model::{ACCOUNTS, Alert, Command, Entry, Model, Reply, Settings, UsageSums};

use crate::keyspace::{Keyspace, entries, list_alerts, show};
use crate::run::{Run, monotonic_runs};

#[derive(Default)]
struct Comparison {
    keyspace: Keyspace,
    model: Model,
    /// The sums of the parts that each account's journal has deleted.
    acknowledged: BTreeMap<&'static str, UsageSums>,
    acknowledged_alerts: BTreeMap<&'static str, Vec<Alert>>,
}

fn add_parts(sums: &mut UsageSums, entries: &[Entry]) {
    for (usage_key, amount) in entries.iter().flat_map(|entry| &entry.parts) {
        *sums.entry(usage_key.clone()).or_default() += amount;
    }
    sums.retain(|_, sum| *sum != 0);
}

impl Comparison {
    /// Compares the replies to `command`, and the resulting state of each of its accounts.
    fn execute(&mut self, command: &Command, now: i64) -> Reply {
        let keys = match command {
            Command::Spend(request) => request.legs.iter().map(|leg| leg.0).collect(),
            _ => vec![command.get_first_key()],
        };
        for key in &keys {
            self.advance_model(key, now);
        }
        match (command, self.keyspace.accounts.get(keys[0])) {
            (Command::Ack(key, index), Some(account)) => {
                let entries = entries(account);
                let count = Entry::count_before(&entries, *index);
                add_parts(self.acknowledged.entry(key).or_default(), &entries[..count]);
                let alerts = self.acknowledged_alerts.entry(key).or_default();
                alerts.extend(list_alerts(account, count));
            }
            (Command::Delete(key), _) => {
                self.acknowledged.remove(key);
                self.acknowledged_alerts.remove(key);
            }
            _ => {}
        }
        let reply = self.compare_replies(command, now);
        assert_eq!(
            self.keyspace.too_old_count, self.model.too_old_count,
            "too_old_count"
        );
        for key in keys {
            self.advance_model(key, now);
            self.compare_replies(&Command::Show(key), now);
            self.compare_journals(key, now);
            self.keyspace.assert_consistent(key, now);
        }
        reply
    }

    fn advance_model(&mut self, key: &str, now: i64) {
        self.model.advance_to(now);
        self.model
            .retain_grants(key, &self.keyspace.list_grant_names(key, now));
    }

    fn compare_replies(&mut self, command: &Command, now: i64) -> Reply {
        let reply = self.keyspace.execute(command, now);
        assert_eq!(
            reply,
            self.model.execute(command, now),
            "{}",
            command.to_line()
        );
        reply
    }

    /// Runs maintenance on a copy, so that transfers and alerts caused by time are journaled.
    fn compare_journals(&self, key: &'static str, now: i64) {
        let Some(expected) = self.model.get_journal_sums(key) else {
            return;
        };
        let mut copy = self.keyspace.clone_account(key);
        copy.run_maintenance(key, now, usize::MAX);
        let mut sums = self.acknowledged.get(key).cloned().unwrap_or_default();
        add_parts(&mut sums, &entries(&copy.accounts[key]));
        assert_eq!(sums, expected, "the journal of {key}");
        let mut alerts = (self.acknowledged_alerts.get(key).cloned()).unwrap_or_default();
        alerts.extend(list_alerts(&copy.accounts[key], usize::MAX));
        assert_eq!(alerts, self.model.list_alerts(key), "the alerts of {key}");
    }
}

#[test]
fn replies_summaries_and_journals_match_the_model() {
    let mut outcomes = BTreeSet::new();
    for mut run in monotonic_runs() {
        let mut comparison = Comparison::default();
        for _ in 0..300 {
            let command = run.next_exact_command(&comparison.keyspace, &comparison.model);
            if run.one_in(12) {
                let key = run.rng.choice(ACCOUNTS).unwrap();
                let steps = run.rng.choice([1, usize::MAX]).unwrap();
                run.run_maintenance(&mut comparison.keyspace, key, steps);
            }
            let reply = comparison.execute(&command, run.now);
            if let Command::Spend(request) = command {
                outcomes.insert(match reply {
                    Reply::Numbers(numbers) => format!("{:?} {}", request.kind, numbers[0]),
                    other => format!("{:?} {other:?}", request.kind),
                });
            }
        }
    }
    // Each of the six request kinds returns 0, 1 and -1. The other 11 are four -2, one -3, five
    // conflicts and an error.
    assert!(outcomes.len() >= 29, "{outcomes:#?}");
}

#[test]
fn idle_deletion_matches_the_model() {
    let mut deletion_count = 0;
    for mut run in monotonic_runs() {
        let mut comparison = Comparison::default();
        for _ in 0..100 {
            let command = run.next_exact_command(&comparison.keyspace, &comparison.model);
            comparison.execute(&command, run.now);
            let key = command.get_first_key();
            if run.one_in(12) && wait_until_idle(&mut run, &mut comparison, key) {
                comparison.execute(&Command::Delete(key), run.now);
                comparison.execute(&Command::Open(key, Settings::default()), run.now);
                deletion_count += 1;
            }
        }
    }
    assert!(deletion_count > 3, "{deletion_count}");
}

/// Advances the clock, running only scheduled maintenance. Returns whether the account is to be
/// deleted.
fn wait_until_idle(run: &mut Run, comparison: &mut Comparison, key: &'static str) -> bool {
    comparison.execute(&Command::Ack(key, usize::MAX), run.now);
    for _ in 0..8 {
        let action = run.run_maintenance(&mut comparison.keyspace, key, usize::MAX);
        comparison.advance_model(key, run.now);
        let Some(MaintenanceAction::SleepUntil(time)) = action else {
            assert_eq!(
                action.is_some(),
                comparison.model.is_deletable(key),
                "{action:?}"
            );
            return action.is_some();
        };
        assert!(time > run.now);
        // The model has neither the entries nor the writes of maintenance.
        let account = &comparison.keyspace.accounts[key];
        let idle_deadline = run.now + show(account, run.now).idle_timeout * 1000;
        let is_blocked = time > idle_deadline && account.entry_count() == 0;
        assert!(
            !(is_blocked && comparison.model.is_deletable(key)),
            "idle deletion is overdue: SleepUntil({time})"
        );
        let target_time = time.min(run.now + 2 * run.span_ms());
        run.now = comparison.model.limit_time(target_time, 150).max(run.now);
    }
    false
}
