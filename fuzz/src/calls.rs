//! Executes valid requests on two accounts, as the module does.

use arbitrary::Arbitrary;
use quota_core::account::{
    self, Account, ApplyCorrectionArguments, Change, ChangeBuilder, GrantCorrection, GrantSpec,
    Labels, Leg, LoadOptions, MaintenanceAction, OpenOptions, Request, RequestContext, SpendKind,
};
use quota_core::protocol::Thresholds;
use quota_core::schedule::Interval;
use quota_core::time::{Millis, Seconds, ZonedTime};
use quota_core::{Amount, Outcome, RejectionReason};

use crate::Number;

const IDS: u8 = 4;
/// Indexes into the spend kinds of `decide_spend`.
const CHARGE: u8 = 0;
const RESERVE: u8 = 2;
const SETTLE: u8 = 4;
const REFUND: u8 = 5;
const NAMES: [&[u8]; 4] = [b"plan", b"pack", b"p", b"debt"];
const SCOPES: [&str; 2] = ["small", "large"];
const UNITS: [&str; 5] = ["SECOND", "HOUR", "DAY", "MONTH", "YEAR"];
const TIMES: [&str; 5] = [
    "2000-01-01T00:00Z",
    "2026-03-08T02:30[America/New_York]",
    "2027-01-31T00:00+08:00",
    "2030-06-01T00:00[Australia/Lord_Howe]",
    "9999-12-30T00:00Z",
];

#[derive(Arbitrary, Debug)]
pub enum Call {
    Open {
        journal: bool,
        id_retention: u8,
        idle_timeout: u8,
    },
    Load(i64, i64),
    /// Sets the alert thresholds. Each is the amount minus 128.
    SetAlerts(Vec<Number>),
    Close,
    Grant(GrantInput),
    /// Corrects a grant, or recreates a missing one with this carried amount.
    Correct(GrantInput, Number),
    /// Deletes the first account.
    Delete,
    /// Spends on the first account, and on the second if `second` is set.
    Spend {
        kind: u8,
        id: u8,
        amount: Number,
        second: Option<Number>,
        labels: Option<LabelsInput>,
    },
    Acknowledge(u8),
    /// `Wait(ms, scale)` moves the clock by `ms << scale`, in either direction.
    Wait(i8, u8),
    Maintenance,
    /// Swaps the two accounts.
    Swap,
}

#[derive(Arbitrary, Debug, Default)]
pub struct GrantInput {
    name: u8,
    total: Option<Number>,
    from: Option<u8>,
    until: Option<u8>,
    every: Option<(Number, u8)>,
    is_soft: bool,
    rollover: Option<Number>,
    priority: u8,
    used: Option<i64>,
    period: Option<u8>,
    version: u8,
    scope: Option<u8>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct LabelsInput {
    scope: Option<u8>,
    /// `(seconds, scale)` gives a `$time` that is `seconds << scale` in the past.
    age: Option<(i8, u8)>,
    is_upto: Option<bool>,
}

#[derive(Clone)]
pub struct Store {
    pub accounts: [Option<Account>; 2],
    now: Millis,
    nonce: u128,
}

/// Returns a spend on the first account only.
fn spend(kind: u8, id: u8, amount: Number) -> Call {
    Call::Spend {
        kind,
        id,
        amount,
        second: None,
        labels: None,
    }
}

fn pick<T: Copy>(choices: &[T], number: u8) -> T {
    choices[usize::from(number) % choices.len()]
}

impl Store {
    /// Creates two funded accounts, one with a journal, and runs `calls`.
    pub fn from_calls(calls: &[Call]) -> Self {
        let mut store = Self {
            accounts: [None, None],
            now: 1_800_000_000_000,
            nonce: 0,
        };
        let open = |journal| Call::Open {
            journal,
            id_retention: 0,
            idle_timeout: 0,
        };
        let credit = || Call::Grant(GrantInput::default());
        store.run(&[open(false), credit(), Call::Swap, open(true), credit()]);
        store.run(&[
            Call::SetAlerts(vec![Number::Small(128), Number::Small(255)]),
            spend(CHARGE, 0, Number::Small(9)),
            spend(RESERVE, 1, Number::Small(9)),
        ]);
        store.run(calls);
        store
            .accounts
            .iter()
            .flatten()
            .for_each(Account::check_invariants);
        store
    }

    /// Runs `calls` and, on clones, fixed calls that access all stored state. The fuzzer would
    /// rarely find both a harmful mutation and the call that exposes it.
    pub fn exercise(mut self, calls: &[Call]) {
        let all = Number::Huge(0);
        let refunds = (0..IDS).map(|id| spend(REFUND, id, all));
        let settlements = (0..IDS).map(|id| spend(SETTLE, id, Number::Small(250)));
        let rest = [
            Call::Acknowledge(0),
            Call::Maintenance,
            Call::Wait(127, 30),
            Call::Maintenance,
        ];
        for calls in [refunds.chain(settlements).collect(), Vec::from(rest)] {
            self.clone().run(&calls);
        }
        self.run(calls);
    }

    /// Runs `calls`, and checks that every change validates and that every dump round-trips.
    fn run(&mut self, calls: &[Call]) {
        for call in calls {
            if let Some((change, legs)) = self.decide(call) {
                self.apply(&change, legs)
                    .expect("the replica rejected the primary's change");
            }
        }
        for account in self.accounts.iter().flatten() {
            let parts = dump(account);
            let mut copy = None;
            for part in &parts {
                Account::load(&mut copy, part).expect("a dump does not load");
            }
            let copy = copy.unwrap();
            assert_eq!(dump(&copy), parts);
            let observe = |account: &Account| {
                let summary = account.summary(self.now, 2);
                let counts = [summary.grant_count, summary.hold_count, summary.id_count];
                (
                    summary.balance,
                    summary.debt,
                    summary.held,
                    summary.available,
                    summary.alerts,
                    counts,
                    account.entries().count(),
                )
            };
            assert_eq!(observe(&copy), observe(account));
            assert_eq!(account.entries().count(), account.entry_count());
        }
    }

    /// Validates and applies `change`, like `QUOTA.APPLY`.
    pub fn apply(&mut self, change: &[u8], legs: usize) -> quota_core::Result<()> {
        let accounts = &mut self.accounts[..legs];
        let mut change = Change::validate(change, accounts.iter().map(Option::as_ref))?;
        for account in accounts {
            if !change.skip_if_unchanged() {
                change.apply_next(account.get_or_insert_default());
            }
        }
        Ok(())
    }

    fn context(&mut self) -> RequestContext {
        self.nonce += 1;
        RequestContext {
            now: self.now,
            nonce: self.nonce,
        }
    }

    /// Returns the change for `call`, if any, and its number of accounts.
    pub fn decide(&mut self, call: &Call) -> Option<(Vec<u8>, usize)> {
        let mut builder = ChangeBuilder::new();
        let mut legs = 1;
        let context = self.context();
        let stored = self.accounts[0].as_ref();
        let [first, other] = (self.accounts.each_ref())
            .map(|account| account.as_ref().filter(|account| !account.is_closed()));
        match *call {
            Call::Open {
                journal,
                id_retention,
                idle_timeout,
            } => {
                let options = OpenOptions {
                    journal,
                    id_retention: Seconds::new(id_retention.into()),
                    idle_timeout: Some(Seconds::new(idle_timeout.into())),
                    alerts: None,
                };
                account::open(stored, &options, context, &mut builder).ok()?;
            }
            Call::SetAlerts(ref numbers) => {
                let values = numbers.iter().map(|number| number.amount().get() - 128);
                let options = OpenOptions {
                    alerts: Some(Thresholds::new(values.collect()).ok()?),
                    ..OpenOptions::default()
                };
                account::open(stored, &options, context, &mut builder).ok()?;
            }
            Call::Close => first?.close(context, &mut builder).ok()?,
            Call::Load(total, used) => {
                let options = LoadOptions {
                    total,
                    used,
                    ..LoadOptions::default()
                };
                account::load(stored, &options, context, &mut builder).ok()?;
            }
            Call::Grant(ref input) => {
                _ = first?.grant(&input.to_spec(), context, &mut builder).ok()?
            }
            Call::Correct(ref input, carried) => {
                decide_correction(stored?, input, carried, context, &mut builder)?
            }
            Call::Spend {
                kind,
                id,
                amount,
                second,
                labels,
            } => {
                let leg = |name, account, n: Number| Leg {
                    name,
                    account,
                    amount: n.amount(),
                };
                let mut request_legs = vec![leg(b"a", first, amount)];
                request_legs.extend(second.map(|n| leg(b"b", other, n)));
                legs = request_legs.len();
                let labels = labels.map(|labels| labels.to_json(context.now));
                decide_spend(
                    kind,
                    id,
                    labels.as_deref(),
                    &mut request_legs,
                    context,
                    &mut builder,
                )?;
            }
            Call::Acknowledge(nth) => {
                let cursor = stored?.entries().nth(nth.into())?.cursor;
                stored?.acknowledge(cursor, context, &mut builder).ok()?;
            }
            Call::Wait(ms, scale) => {
                self.now = (self.now + (i64::from(ms) << (scale % 36))).clamp(0, 1 << 47);
            }
            Call::Maintenance => self.run_maintenance(),
            Call::Delete => self.accounts[0] = None,
            Call::Swap => self.accounts.swap(0, 1),
        }
        (!builder.is_empty()).then(|| (builder.finish().bytes().to_vec(), legs))
    }

    /// Runs maintenance, and checks that it terminates.
    fn run_maintenance(&mut self) {
        for _ in 0..10_000 {
            let mut builder = ChangeBuilder::new();
            let context = self.context();
            let Some(account) = &self.accounts[0] else {
                return;
            };
            match account.plan_maintenance(context, &mut builder) {
                MaintenanceAction::Apply => self.apply(builder.finish().bytes(), 1).unwrap(),
                MaintenanceAction::Delete => self.accounts[0] = None,
                MaintenanceAction::SleepUntil(time) => {
                    return assert!(time > self.now, "SleepUntil({time}) is not in the future");
                }
            }
        }
        panic!("maintenance did not finish in 10,000 steps");
    }

    pub fn dump_of_first(&self) -> Vec<Vec<u8>> {
        self.accounts[0].as_ref().map(dump).unwrap_or_default()
    }
}

/// Decides a spend. If the balance is insufficient, retries with the available amount.
fn decide_spend(
    kind: u8,
    id: u8,
    labels: Option<&str>,
    legs: &mut [Leg],
    context: RequestContext,
    builder: &mut ChangeBuilder,
) -> Option<()> {
    let ttl = Seconds::new(i64::from(kind) + 1)?;
    let kinds = [
        SpendKind::Charge,
        SpendKind::Debit,
        SpendKind::Reserve(ttl),
        SpendKind::Release,
        SpendKind::Settle,
        SpendKind::Refund,
        SpendKind::ReserveUpTo(ttl),
    ];
    let mut kind = pick(&kinds, kind);
    let labels = labels
        .map(|json| Labels::parse(json.as_bytes()))
        .transpose()
        .ok()?;
    if let Some(labels) = labels {
        labels.check_supported(kind).ok()?;
        if labels.is_upto() {
            kind = SpendKind::ReserveUpTo(ttl);
        }
    }
    let mut decide = |legs: &[Leg]| {
        let id = [id % IDS];
        let request = Request::new(kind, &id, legs, context);
        request.with_labels(labels).decide(builder).ok()
    };
    if let Outcome::Rejected {
        leg,
        reason: RejectionReason::InsufficientBalance(all),
    } = decide(legs)?.outcome
    {
        legs[leg].amount = Amount::new(all)?;
        decide(legs)?;
    }
    Some(())
}

fn decide_correction(
    account: &Account,
    input: &GrantInput,
    carried: Number,
    context: RequestContext,
    builder: &mut ChangeBuilder,
) -> Option<()> {
    let view = account.view(context.now, 0);
    let mut spec = input.to_spec();
    let row = view.grants.iter().find(|row| *row.name == *spec.name);
    spec.period = row.map(|row| row.period).or(spec.period);
    let correction = GrantCorrection {
        expected_version: row.map(|row| row.version),
        spec,
        carried: carried.amount(),
    };
    let arguments = ApplyCorrectionArguments {
        recovery: Default::default(),
        incarnation: view.incarnation,
        fencing_token: view.fencing_token,
        new_fencing_token: &[input.version],
        cursor: None,
        corrections: vec![correction],
    };
    account
        .apply_corrections(&arguments, context, builder)
        .ok()
        .map(drop)
}

fn dump(account: &Account) -> Vec<Vec<u8>> {
    let mut parts = Vec::new();
    account.dump(|part| parts.push(part.to_vec()));
    parts
}

impl LabelsInput {
    fn to_json(self, now: Millis) -> String {
        let to_time =
            |(seconds, scale): (i8, u8)| now / 1000 - (i64::from(seconds) << (scale % 24));
        let fields = [
            self.scope
                .map(|index| format!(r#""$scope":"{}""#, pick(&SCOPES, index))),
            self.age.map(|age| format!(r#""$time":{}"#, to_time(age))),
            self.is_upto.map(|is_upto| format!(r#""$upto":{is_upto}"#)),
        ];
        format!(
            "{{{}}}",
            Vec::from_iter(fields.into_iter().flatten()).join(",")
        )
    }
}

impl GrantInput {
    fn to_spec(&self) -> GrantSpec<'static> {
        let time = |number: Option<u8>| ZonedTime::parse(pick(&TIMES, number?).as_bytes()).ok();
        let every = |(n, unit): (Number, u8)| {
            Interval::new(n.amount().get(), pick(&UNITS, unit).as_bytes()).ok()
        };
        GrantSpec {
            from: time(self.from),
            until: time(self.until),
            is_soft: self.is_soft,
            rollover: self.rollover.map(Number::amount),
            every: self.every.and_then(every),
            priority: self.priority,
            scope: self.scope.map(|index| pick(&SCOPES, index).as_bytes()),
            used: self.used,
            period: time(self.period).map(|time| time.unix),
            version: Number::Small(self.version).amount(),
            ..GrantSpec::new(
                pick(&NAMES, self.name),
                self.total.unwrap_or(Number::Small(200)).amount(),
            )
        }
    }
}
