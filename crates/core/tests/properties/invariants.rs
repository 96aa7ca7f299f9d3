//! Invariants of the billing rule over random histories. None depends on the model's replies.

use std::collections::BTreeMap;

use quota_core::account::MaintenanceAction;

use crate::keyspace::{Keyspace, dump, load, show};
use crate::ledger::Ledger;
use crate::run::{DAY, Run, TIME_SCALES, runs, small_amount_runs};
use reference_model::{
    ACCOUNTS, AccountSummary, Command, GrantArguments, Model, Reply, Request, RequestKind, Settings,
};

/// Returns the amount that `command` added to the net charges of each account.
fn list_charges(command: &Command, reply: &Reply) -> Vec<(&'static str, i64)> {
    match (command, reply.get_status()) {
        (Command::Debit(key, n), Some(0..)) => vec![(key, *n)],
        (Command::Spend(request), Some(0)) => match request.kind {
            RequestKind::Charge | RequestKind::Settle => request.legs.clone(),
            RequestKind::Refund => request.legs.iter().map(|(key, n)| (*key, -n)).collect(),
            _ => Vec::new(),
        },
        _ => Vec::new(),
    }
}

/// Builds a ledger from each journal, and passes it to `check` after every command.
fn run_with_ledgers(mut run: Run, check: impl Fn(&Ledger)) {
    let mut keyspace = Keyspace::default();
    let mut ledgers = BTreeMap::from(ACCOUNTS.map(|key| (key, Ledger::default())));
    let mut net = BTreeMap::from(ACCOUNTS.map(|key| (key, 0)));
    for _ in 0..300 {
        if run.one_in(150) {
            // Thousands of periods pass in silence.
            run.now += run.time_scale.spans[0] * 3_000_000;
        }
        let command = run.next_journaled_command(&keyspace);
        let first = command.get_first_key();
        if let Command::Grant(..) = command {
            // The ledger must know whether the account has purged that grant.
            run.run_maintenance(&mut keyspace, first, 0);
            ledgers
                .get_mut(first)
                .unwrap()
                .collect(&mut keyspace, first, run.now);
        }
        let reply = keyspace.execute(&command, run.now);
        for (key, n) in list_charges(&command, &reply)
            .into_iter()
            .chain([(first, 0)])
        {
            *net.get_mut(key).unwrap() += i128::from(n);
            let ledger = ledgers.get_mut(key).unwrap();
            run.run_maintenance(&mut keyspace, key, 0);
            ledger.collect(&mut keyspace, key, run.now);
            assert_eq!(ledger.net, net[key]);
            check(ledger);
        }
    }
}

#[test]
fn units_are_conserved() {
    runs().for_each(|run| run_with_ledgers(run, |_| ()));
}

#[test]
fn no_used_goes_below_0_in_any_period() {
    for run in small_amount_runs(&TIME_SCALES) {
        run_with_ledgers(run, |ledger| {
            assert_eq!(ledger.usage.iter().find(|(_, used)| **used < 0), None);
        });
    }
}

#[test]
fn no_op_commands_maintenance_and_restarts_change_no_reply() {
    'runs: for mut run in small_amount_runs(&TIME_SCALES) {
        let mut baseline = Keyspace::default();
        let mut perturbed = Keyspace::default();
        let mut model = Model::default();
        let start = run.now;
        for step in 0..400 {
            let command = run.next_exact_command(&baseline, &model);
            model.execute(&command, run.now);
            let key = run.rng.choice(ACCOUNTS).unwrap();
            let spend = |kind, n| Command::Spend(Request::new(kind, key, n, step));
            match run.rng.u8(0..24) {
                0 => _ = run.run_maintenance(&mut perturbed, key, [1, 1000][step % 2]),
                1 => _ = perturbed.execute(&Command::Show(key), run.now + run.span_ms()),
                2 => _ = perturbed.execute(&spend(RequestKind::Charge, i64::MAX), run.now),
                3 | 4 => {
                    run.log_line(&format!("a settlement of 0 on {key}"));
                    perturbed.execute(&spend(RequestKind::Settle, 0), run.now);
                }
                5 => {
                    let account = perturbed.accounts.entry(key);
                    account.and_modify(|account| *account = load(&dump(account)).unwrap());
                }
                _ => {}
            }
            if let Some(account) = perturbed.accounts.get(key) {
                assert_eq!(
                    account.summary(run.now, 1).grant_count,
                    perturbed.list_grant_names(key, run.now).len()
                );
            }
            for command in [&command, &Command::Show(command.get_first_key())] {
                // The retention of an expired grant starts when its last transfer is journaled.
                let has_same_grants = |key| {
                    perturbed.list_grant_names(key, run.now)
                        == baseline.list_grant_names(key, run.now)
                };
                if run.now - start > 30 * DAY * 1000 && !ACCOUNTS.into_iter().all(has_same_grants) {
                    continue 'runs;
                }
                assert_eq!(
                    perturbed.execute(command, run.now),
                    baseline.execute(command, run.now)
                );
            }
        }
    }
}

/// One account's rows in SQL.
#[derive(Default)]
struct Rows {
    ledger: Ledger,
    grants: BTreeMap<String, GrantArguments>,
}

impl Rows {
    /// Returns the commands of the manual's load routine.
    fn load(&self, key: &'static str, settings: Settings) -> Vec<Command> {
        let mut rows = Vec::new();
        let mut grants = self.grants.clone();
        grants.entry("debt".into()).or_default().name = "debt".into();
        for arguments in grants.values() {
            let Some((period, used)) = self.ledger.latest(&arguments.name) else {
                continue;
            };
            rows.push(GrantArguments {
                used: Some(used),
                period: (period != 0).then_some(period),
                ..arguments.clone()
            });
        }
        rows.sort_by_key(|row| row.used > Some(row.terms.total));
        let grants = rows.into_iter().map(|row| Command::Grant(key, row));
        std::iter::once(Command::Open(key, settings))
            .chain(grants)
            .collect()
    }
}

/// A reload does not restore the period of a renewing grant that is not live.
fn clear_inactive_periods(mut reply: Reply) -> Reply {
    if let Reply::Summary(summary) = &mut reply {
        for grant in summary
            .grants
            .iter_mut()
            .filter(|grant| !grant.is_live && grant.period != 0)
        {
            (grant.period, grant.renews, grant.used, grant.carried) = (0, None, 0, 0);
        }
    }
    reply
}

#[test]
fn idle_deletion_and_reload_change_no_reply() {
    let mut loads = 0;
    // At this time scale no grant is purged, which a reload would delay.
    for mut run in small_amount_runs(&TIME_SCALES[..1]) {
        // A reload restarts the history.
        run.generator = run.generator.clone().without_event_times();
        let mut resident = Keyspace::default();
        let mut reloaded = Keyspace::default();
        let mut rows = BTreeMap::from(ACCOUNTS.map(|key| (key, Rows::default())));
        for _ in 0..300 {
            let mut command = run.next_journaled_command(&resident);
            match &mut command {
                Command::Open(key, settings) | Command::Load(key, _, _, settings) => {
                    let settings = Settings {
                        journal: true,
                        id_retention: settings.id_retention.or(Some(5)),
                        idle_timeout: Some(2),
                        alerts: None,
                    };
                    command = Command::Open(key, settings);
                }
                Command::Grant(_, arguments) if run.seed % 2 == 0 => arguments.terms.rollover = 0,
                Command::Entries(key) => command = Command::Show(key),
                _ => {}
            }
            let reply = reloaded.execute(&command, run.now);
            let expected = resident.execute(&command, run.now);
            assert_eq!(
                clear_inactive_periods(reply.clone()),
                clear_inactive_periods(expected)
            );
            let key = command.get_first_key();
            let rows = rows.get_mut(key).unwrap();
            if let (Command::Grant(_, arguments), Some(0)) = (&command, reply.get_status()) {
                rows.grants
                    .insert(arguments.name.clone(), arguments.clone());
            }
            if !run.one_in(15) || !reloaded.accounts.contains_key(key) {
                continue;
            }
            for pause in [250_000, 3000] {
                run.now += run.rng.i64(0..pause);
                rows.ledger.collect(&mut reloaded, key, run.now);
            }
            run.now += 2000;
            if run.run_maintenance(&mut reloaded, key, usize::MAX)
                == Some(MaintenanceAction::Delete)
            {
                let settings = Settings {
                    journal: true,
                    id_retention: Some(show(&reloaded.accounts[key], run.now).id_retention),
                    idle_timeout: Some(2),
                    alerts: None,
                };
                reloaded.execute(&Command::Delete(key), run.now);
                run.now += run.span_ms();
                for command in rows.load(key, settings) {
                    run.log_line(&format!("to load it, {}", command.to_line()));
                    assert_eq!(reloaded.execute(&command, run.now).get_status(), Some(0));
                }
                loads += 1;
            }
            // Keeps every catch-up short enough to be exact.
            for key in ACCOUNTS {
                resident.run_maintenance(key, run.now, usize::MAX);
                reloaded.run_maintenance(key, run.now, usize::MAX);
            }
        }
    }
    assert!(loads > 30, "{loads}");
}

/// Returns the summary of `key`, independent of which grant carries the debt.
fn grant_states(keyspace: &Keyspace, key: &str, now: i64) -> AccountSummary {
    let mut summary = show(&keyspace.accounts[key], now);
    summary.grants.retain(|grant| grant.name != "debt");
    for grant in summary.grants.iter_mut().filter(|grant| grant.period == 0) {
        grant.used = grant.used.min(grant.total);
    }
    summary
}

#[test]
fn a_refund_undoes_its_charge_whatever_grant_came_between() {
    for mut run in small_amount_runs(&TIME_SCALES) {
        let mut keyspace = Keyspace::default();
        for _ in 0..150 {
            let command = run.next_command(&keyspace);
            keyspace.execute(&command, run.now);
            let key = command.get_first_key();
            if !keyspace.accounts.contains_key(key) || !run.one_in(3) {
                continue;
            }
            let typical_limit = run.rng.choice([50, 400, 2000]).unwrap();
            let cost = run.generator.generate_amount(typical_limit);
            let spend = |kind| Command::Spend(Request::new(kind, key, cost, "r-refunded"));
            let mut arguments = run.generator.generate_grant(run.now / 1000);
            arguments.name = run.rng.choice(["A-new", "z-new"]).unwrap().into();
            let grant = Command::Grant(key, arguments);
            let mut refunded = keyspace.clone();
            let mut grant_only = keyspace.clone();
            if grant_only.execute(&grant, run.now).get_status().is_none() {
                continue;
            }
            for command in [
                spend(RequestKind::Settle),
                grant,
                spend(RequestKind::Refund),
            ] {
                run.log_line(&format!("on a copy, {}", command.to_line()));
                assert_eq!(refunded.execute(&command, run.now).get_status(), Some(0));
            }
            for time in [run.now, run.now + run.span_ms()] {
                assert_eq!(
                    grant_states(&refunded, key, time),
                    grant_states(&grant_only, key, time)
                );
            }
        }
    }
}

#[test]
fn no_refund_or_release_lowers_the_available_amount() {
    for mut run in small_amount_runs(&TIME_SCALES) {
        let mut keyspace = Keyspace::default();
        for _ in 0..400 {
            let command = run.next_command(&keyspace);
            let read = Command::Get(command.get_first_key());
            let before = keyspace.execute(&read, run.now).get_status();
            keyspace.execute(&command, run.now);
            if let Command::Spend(Request {
                kind: RequestKind::Refund | RequestKind::Release,
                ..
            }) = command
            {
                assert!(keyspace.execute(&read, run.now).get_status() >= before);
            }
        }
    }
}
