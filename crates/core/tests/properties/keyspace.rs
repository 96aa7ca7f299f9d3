//! Executes the model's commands on real accounts, as the module does.

use std::collections::{BTreeMap, BTreeSet};

use quota_core::account::{
    self, Account, Change, ChangeBuilder, EntryDetail, GrantSpec, Journaling, Labels, Leg,
    LoadOptions, MaintenanceAction, OpenOptions, Phase, RequestContext, SpendKind,
};
use quota_core::protocol::Thresholds;
use quota_core::schedule::Interval;
use quota_core::time::{NEVER, Seconds, ZonedTime};
use quota_core::{Amount, Outcome};

use reference_model::{
    AccountSummary, Alert, Command, Entry, GrantSummary, HoldSummary, Part, Reply, Request,
};

type Accounts = BTreeMap<&'static str, Account>;

#[derive(Clone, Default)]
pub struct Keyspace {
    pub accounts: Accounts,
    /// Updated only from the encoded changes.
    pub replicas: Accounts,
    /// The keys and the bytes of the latest change.
    pub last_change: (Vec<&'static str>, Vec<u8>),
    /// The number of settlements whose `$time` was before the history.
    pub too_old_count: usize,
    nonce: u128,
}

pub fn dump(account: &Account) -> Vec<Vec<u8>> {
    let mut parts = Vec::new();
    account.dump(|part| parts.push(part.to_vec()));
    parts
}

pub fn load(parts: &[Vec<u8>]) -> quota_core::Result<Account> {
    let mut account = None;
    for part in parts {
        Account::load(&mut account, part)?;
    }
    Ok(account.unwrap())
}

fn apply(accounts: &mut Accounts, keys: &[&'static str], mut change: Change) {
    for key in keys {
        if !change.skip_if_unchanged() {
            change.apply_next(accounts.entry(key).or_default());
        }
    }
}

fn check_and_apply(
    accounts: &mut Accounts,
    keys: &[&'static str],
    bytes: &[u8],
) -> quota_core::Result<()> {
    let change = Change::validate(bytes, keys.iter().map(|key| accounts.get(key)))?;
    apply(accounts, keys, change);
    Ok(())
}

fn amount(n: i64) -> Amount {
    Amount::new(n).unwrap()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Keyspace {
    pub fn execute(&mut self, command: &Command, now: i64) -> Reply {
        let error_code =
            |error: quota_core::Error| error.to_string().split(' ').next().unwrap().into();
        self.try_execute(command, now)
            .unwrap_or_else(|error| Reply::Error(error_code(error)))
    }

    /// Validates and applies `change`, like `QUOTA.APPLY`.
    pub fn apply_replicated(
        &mut self,
        keys: &[&'static str],
        change: &[u8],
    ) -> quota_core::Result<()> {
        check_and_apply(&mut self.accounts, keys, change)?;
        check_and_apply(&mut self.replicas, keys, change)
    }

    /// Applies up to `steps` maintenance changes, and returns the next action.
    pub fn run_maintenance(
        &mut self,
        key: &'static str,
        now: i64,
        steps: usize,
    ) -> Option<MaintenanceAction> {
        let mut builder = ChangeBuilder::new();
        let context = self.context(now);
        let action = self
            .accounts
            .get(key)?
            .plan_maintenance(context, &mut builder);
        if action != MaintenanceAction::Apply || steps == 0 {
            return Some(action);
        }
        self.commit(&[key], builder);
        self.run_maintenance(key, now, steps - 1)
    }

    /// Returns the names of the grants of `key` that are not purgeable.
    pub fn list_grant_names(&self, key: &str, now: i64) -> BTreeSet<String> {
        let summary = self
            .accounts
            .get(key)
            .map(|account| account.summary(now, usize::MAX));
        let grants = summary.iter().flat_map(|summary| &summary.grants);
        grants.map(|(grant, _)| text(&grant.name)).collect()
    }

    /// Returns a keyspace with a copy of only the account `key`.
    pub fn clone_account(&self, key: &'static str) -> Self {
        let accounts = Accounts::from([(key, self.accounts[key].clone())]);
        Self {
            replicas: accounts.clone(),
            accounts,
            nonce: self.nonce,
            ..Self::default()
        }
    }

    /// Asserts that the account `key` is valid, and that its replica and a reload equal it. Returns
    /// the reloaded account.
    pub fn assert_consistent(&self, key: &str, now: i64) -> Option<Account> {
        let primary = self.accounts.get(key)?;
        primary.check_invariants();
        let summary = primary.summary(now, usize::MAX);
        let kept_amounts = summary.holds.iter().map(|hold| i128::from(hold.retained));
        assert_eq!(kept_amounts.sum::<i128>(), summary.retained.into());
        assert!(
            summary
                .holds
                .iter()
                .all(|hold| (0..=hold.amount).contains(&hold.retained))
        );
        let parts = dump(primary);
        let reloaded = load(&parts).expect("the dump does not load");
        let expected = show(primary, now);
        for (name, copy) in [("replica", &self.replicas[key]), ("reload", &reloaded)] {
            assert!(
                dump(copy) == parts,
                "the dump of the {name} of {key} differs"
            );
            assert_eq!(show(copy, now), expected, "the {name} of {key}");
        }
        Some(reloaded)
    }

    fn context(&mut self, now: i64) -> RequestContext {
        self.nonce += 1;
        RequestContext {
            now,
            nonce: self.nonce,
        }
    }

    fn commit(&mut self, keys: &[&'static str], mut builder: ChangeBuilder) {
        if !builder.is_empty() {
            let change = builder.finish();
            let bytes = change.bytes().to_vec();
            apply(&mut self.accounts, keys, change);
            check_and_apply(&mut self.replicas, keys, &bytes)
                .expect("the replica rejected a change");
            self.last_change = (keys.to_vec(), bytes);
        }
    }

    fn spend(
        &mut self,
        mut kind: SpendKind,
        request: &Request,
        context: RequestContext,
    ) -> quota_core::Result<Vec<i64>> {
        let leg = |&(key, n): &(&'static str, i64)| Leg {
            name: key.as_bytes(),
            account: self.accounts.get(key),
            amount: amount(if kind == SpendKind::Release { 0 } else { n }),
        };
        let legs = Vec::from_iter(request.legs.iter().map(leg));
        let labels = request
            .labels
            .as_ref()
            .map(|labels| Labels::parse(labels.as_bytes()))
            .transpose()?;
        if let Some(labels) = &labels {
            labels.check_supported(kind)?;
            if let (SpendKind::Reserve(ttl), true) = (kind, labels.is_upto()) {
                kind = SpendKind::ReserveUpTo(ttl);
            }
        }
        let mut builder = ChangeBuilder::new();
        let decision = account::Request::new(kind, request.id.as_bytes(), &legs, context)
            .with_labels(labels)
            .decide(&mut builder)?;
        let keys = Vec::from_iter(request.legs.iter().map(|leg| leg.0));
        self.commit(&keys, builder);
        if let Outcome::Rejected { leg, reason } = decision.outcome {
            let (code, value) = reason.code_and_value();
            return Ok(vec![code, leg as i64 + 1, value]);
        }
        let code = (decision.outcome == Outcome::Repeated).into();
        self.too_old_count += usize::from(decision.is_time_too_old);
        let values = keys
            .iter()
            .enumerate()
            .map(|(leg, key)| decision.get_value(leg, &self.accounts[key]));
        Ok(std::iter::once(code).chain(values).collect())
    }

    fn try_execute(&mut self, command: &Command, now: i64) -> quota_core::Result<Reply> {
        let key = command.get_first_key();
        let context = self.context(now);
        let account = self.accounts.get(key);
        let mut builder = ChangeBuilder::new();
        let outcome = match command {
            Command::Open(_, settings) => {
                account::open(account, &open_options(settings), context, &mut builder)?
            }
            Command::Load(_, total, used, settings) => {
                let load_options = LoadOptions {
                    total: *total,
                    used: *used,
                    id_retention: open_options(settings).id_retention,
                    idle_timeout: open_options(settings).idle_timeout,
                    alerts: open_options(settings).alerts,
                };
                account::load(account, &load_options, context, &mut builder)?
            }
            Command::Grant(_, arguments) => match account {
                Some(account) => account.grant(&to_grant_spec(arguments), context, &mut builder)?,
                None => return Ok(Reply::Error("ERR".into())),
            },
            Command::Spend(request) => {
                return self
                    .spend(to_spend_kind(request), request, context)
                    .map(Reply::Numbers);
            }
            Command::Debit(_, n) => {
                let request = Request::new(reference_model::RequestKind::Charge, key, *n, "");
                return Ok(match self.spend(SpendKind::Debit, &request, context)?[..] {
                    [0, available] => Reply::from_number(available.max(0)),
                    ref rejection => Reply::from_number(rejection[0]),
                });
            }
            Command::Get(_) => {
                return Ok(account.map_or(Reply::Nil, |account| {
                    Reply::from_number(account.available(now))
                }));
            }
            Command::Show(_) => {
                return Ok(account.map_or(Reply::Nil, |account| {
                    Reply::Summary(show(account, now).normalize())
                }));
            }
            Command::Entries(_) => {
                return Ok(Reply::from_entries(
                    account.map(entries).unwrap_or_default(),
                ));
            }
            Command::Ack(_, index) => {
                if let Some(account) = account {
                    let count = Entry::count_before(&entries(account), *index);
                    if let Some(last) = account.entries().take(count).last() {
                        account.acknowledge(last.cursor, context, &mut builder)?;
                    }
                }
                self.commit(&[key], builder);
                return Ok(Reply::Nil);
            }
            Command::Delete(_) => {
                self.replicas.remove(key);
                return Ok(Reply::from_number(
                    self.accounts.remove(key).is_some().into(),
                ));
            }
        };
        self.commit(&[key], builder);
        let code = (outcome == Outcome::Repeated).into();
        Ok(Reply::Numbers(vec![
            code,
            self.accounts[key].available(now),
        ]))
    }
}

fn open_options(settings: &reference_model::Settings) -> OpenOptions {
    OpenOptions {
        journal: settings.journal,
        id_retention: settings.id_retention.and_then(Seconds::new),
        idle_timeout: settings.idle_timeout.map(Seconds::new),
        alerts: (settings.alerts).map(|values| Thresholds::new(values.into()).unwrap()),
    }
}

fn to_grant_spec(arguments: &reference_model::GrantArguments) -> GrantSpec<'_> {
    let terms = &arguments.terms;
    let parse_time =
        |time: reference_model::Time| ZonedTime::parse(time.to_text().as_bytes()).unwrap();
    let every =
        |reference_model::Every(n, unit)| Interval::new(n, format!("{unit:?}").as_bytes()).unwrap();
    GrantSpec {
        name: arguments.name.as_bytes(),
        total: amount(terms.total),
        from: terms.from.map(parse_time),
        until: arguments.get_until().map(parse_time),
        every: terms.every.map(every),
        is_soft: terms.is_soft,
        rollover: (terms.rollover > 0).then(|| amount(terms.rollover)),
        priority: terms.priority,
        scope: terms.scope.map(str::as_bytes),
        used: arguments.used,
        period: arguments.period,
        version: amount(arguments.version),
    }
}

fn to_spend_kind(request: &Request) -> SpendKind {
    let ttl = Seconds::new(request.seconds);
    match request.kind {
        reference_model::RequestKind::Charge => SpendKind::Charge,
        reference_model::RequestKind::Reserve => SpendKind::Reserve(ttl.unwrap()),
        reference_model::RequestKind::ReserveUpTo => SpendKind::ReserveUpTo(ttl.unwrap()),
        reference_model::RequestKind::Release => SpendKind::Release,
        reference_model::RequestKind::Settle => SpendKind::Settle,
        reference_model::RequestKind::Refund => SpendKind::Refund,
    }
}

pub fn entries(account: &Account) -> Vec<Entry> {
    let part = |grant: &[u8], period, amount: i64| Part {
        grant: text(grant),
        period,
        amount: amount.into(),
    };
    let entry = |real: account::Entry| {
        let parts = Vec::from_iter(
            real.parts
                .iter()
                .map(|item| part(item.grant, item.period, item.amount)),
        );
        let mut entry = Entry::new(real.kind.name(), &text(real.id), real.amount, parts);
        entry.time_ms = real.time;
        match real.detail {
            Some(EntryDetail::Labels(labels)) => entry.labels = Some(text(labels)),
            Some(EntryDetail::Grant(row)) => {
                entry.grant_usage = Some(part(&row.name, row.period, row.used))
            }
            Some(EntryDetail::Correction(_) | EntryDetail::Alert { .. }) | None => {}
        }
        entry
    };
    account.entries().map(entry).collect()
}

/// Returns the alerts among the oldest `count` entries.
pub fn list_alerts(account: &Account, count: usize) -> Vec<Alert> {
    let to_alert = |entry: account::Entry| match entry.detail? {
        EntryDetail::Alert { threshold, balance } => Some(Alert {
            time_ms: entry.time,
            threshold,
            balance,
        }),
        _ => None,
    };
    account.entries().take(count).filter_map(to_alert).collect()
}

pub fn show(account: &Account, now: i64) -> AccountSummary {
    let summary = account.summary(now, usize::MAX);
    assert_eq!(summary.hold_count, summary.holds.len());
    assert_eq!(summary.available, account.available(now));
    assert!(summary.holds.is_sorted_by_key(|hold| hold.ttl_ms));
    let time = |time| Some(time).filter(|time| ![0, NEVER].contains(time));
    let grants = summary.grants.iter().map(|(grant, state)| GrantSummary {
        name: text(&grant.name),
        total: grant.total.get(),
        used: state.used,
        period: state.period.start,
        renews: time(state.period.end).filter(|end| *end < grant.until),
        is_live: state.phase == Phase::Live,
        from: time(grant.from),
        until: time(grant.until),
        priority: grant.priority.into(),
        version: grant.version.get(),
        is_soft: grant.is_soft,
        rollover: grant.max_rollover().get(),
        carried: state.carried.get(),
        scope: grant.scope().map(text),
    });
    let holds = summary.holds.iter().map(|hold| HoldSummary {
        ttl_ms: hold.ttl_ms,
        id: text(hold.id),
        amount: hold.amount,
    });
    AccountSummary {
        balance: summary.balance,
        debt: summary.debt,
        held: summary.held,
        kept: summary.retained,
        available: summary.available,
        journal: summary.settings.journaling != Journaling::Off,
        id_retention: summary.settings.id_retention.get(),
        idle_timeout: summary.settings.idle_timeout.map_or(0, Seconds::get),
        alerts: summary.alerts.to_vec(),
        grants: grants.collect(),
        holds: holds.collect(),
    }
}
