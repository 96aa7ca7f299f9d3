//! Random commands that reuse a few accounts, grants and IDs, with retries and follow-ups.

use fastrand::Rng;

use crate::{Command, Every, GrantArguments, Request, RequestKind, Settings, Terms, Time, Unit};

pub const ACCOUNTS: [&str; 3] = ["a", "b", "c"];
const GRANTS: [&str; 7] = ["plan", "Plan", "plan2", "pack", "promo", "quota", "debt"];
const SCOPES: [&str; 2] = ["small", "large"];
const THRESHOLDS: [&[i64]; 5] = [
    &[],
    &[0],
    &[20, 100, 20],
    &[-1, i64::MIN, i64::MAX - 1],
    &[-100, 0, 10, 50, 100, 200, 300, 500],
];

/// Includes transitions at midnight, of 30 minutes, and of a whole day in 2011.
const ZONES: [&str; 9] = [
    "",
    "",
    "-5",
    "Asia/Shanghai",
    "America/New_York",
    "Europe/London",
    "America/Santiago",
    "Australia/Lord_Howe",
    "Pacific/Apia",
];

#[derive(Clone, Copy)]
pub struct TimeScale {
    /// Durations in seconds, for TTLs and for offsets from the current time.
    pub spans: &'static [i64],
    pub periods: &'static [Every],
}

impl TimeScale {
    /// No boundary or expiry occurs during a test.
    pub const STATIC: Self = Self {
        spans: &[50_001, 900_001],
        periods: &[Every(7, Unit::Day), Every(1, Unit::Month)],
    };
}

#[derive(Clone)]
pub struct CommandGenerator {
    pub rng: Rng,
    time_scale: TimeScale,
    /// One in `huge_odds` amounts is near 2^63, or near a half or a third of it.
    huge_odds: u32,
    has_scopes: bool,
    has_event_times: bool,
    has_many_grants: bool,
    recent: Vec<Command>,
}

impl CommandGenerator {
    pub fn new(seed: u64, time_scale: TimeScale) -> Self {
        let huge_odds = [3, 20, 1000, 1000][seed as usize % 4];
        Self {
            rng: Rng::with_seed(seed),
            time_scale,
            huge_odds,
            has_many_grants: seed.is_multiple_of(5),
            has_scopes: seed % 7 < 4,
            has_event_times: true,
            recent: Vec::new(),
        }
    }

    /// Disables huge amounts and negative `USED`.
    pub fn with_small_amounts(mut self) -> Self {
        self.huge_odds = u32::MAX;
        self
    }

    pub fn without_event_times(mut self) -> Self {
        self.has_event_times = false;
        self
    }

    /// `now` is in Unix seconds.
    pub fn generate_command(&mut self, now: i64) -> Command {
        let key = self.pick(&ACCOUNTS);
        let command = match (self.recent.len(), self.rng.u8(0..100)) {
            (0..3, _) => self.generate_open(ACCOUNTS[self.recent.len()]),
            (_, 0..4) => self.generate_open(key),
            (3..8, _) | (_, 4..14) => Command::Grant(key, self.generate_grant(now)),
            (8..60, _) if self.has_many_grants => Command::Grant(key, self.generate_grant(now)),
            (_, 14..36) => Command::Spend(self.generate_request(now)),
            (_, 36..76) => self.generate_follow_up(now),
            (_, 76..81) => Command::Debit(key, self.generate_amount(30)),
            (_, 81..83) => Command::Get(key),
            (_, 83..91) => Command::Show(key),
            (_, 91..95) => Command::Entries(key),
            (_, 99) if self.one_in(3) => Command::Delete(key),
            _ => Command::Ack(key, self.rng.usize(1..12)),
        };
        if matches!(
            command,
            Command::Open(..) | Command::Load(..) | Command::Grant(..) | Command::Spend(_)
        ) {
            self.recent.push(command.clone());
        }
        command
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(0..choices.len())]
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(0..odds) == 0
    }

    fn pick_span(&mut self) -> i64 {
        self.pick(self.time_scale.spans)
    }

    /// The result is too short to delay the purging of a grant.
    fn pick_ttl(&mut self) -> i64 {
        self.pick_span().min(29 * 86_400)
    }

    pub fn generate_amount(&mut self, typical_limit: i64) -> i64 {
        if self.one_in(self.huge_odds) {
            i64::MAX / self.rng.i64(1..4) - self.pick(&[0, 0, 1, 30, 200])
        } else if self.one_in(10) {
            0
        } else {
            self.rng.i64(1..typical_limit)
        }
    }

    fn generate_open(&mut self, key: &'static str) -> Command {
        let id_retention = self.rng.bool().then(|| self.pick_ttl());
        let idle_timeout = self
            .one_in(3)
            .then(|| self.pick_span() * self.pick(&[0, 1, 1]));
        let mut settings = Settings {
            journal: false,
            id_retention,
            idle_timeout,
            alerts: self.rng.bool().then(|| self.pick(&THRESHOLDS)),
        };
        if self.one_in(4) {
            let total = self.generate_amount(300) * self.pick(&[1, 1, 1, -1]);
            return Command::Load(key, total, self.generate_amount(200), settings);
        }
        settings.journal = self.rng.bool();
        Command::Open(key, settings)
    }

    fn pick_time(&mut self, now: i64) -> i64 {
        now + self.pick_span() * self.pick(&[-2, -1, 0, 1, 2])
    }

    pub fn generate_grant(&mut self, now: i64) -> GrantArguments {
        let name = match self.has_many_grants && self.rng.bool() {
            true => format!("pack{}", self.rng.u8(0..40)),
            false => self.pick(&GRANTS).into(),
        };
        let mut terms = Terms {
            priority: self.pick(&[0, 0, 0, 1, 255]),
            ..Terms::default()
        };
        if name != "debt" || self.one_in(4) {
            terms.total = self.generate_amount(300);
            terms.every = self.rng.bool().then(|| self.pick(self.time_scale.periods));
            if terms.every.is_some() || self.one_in(3) {
                let unix = self.pick_time(now) - self.pick_span();
                let by_calendar = terms.every.is_some_and(|e| e.normalize().1 != Unit::Second);
                let zone = if by_calendar { self.pick(&ZONES) } else { "" };
                terms.from = Some(Time { unix, zone });
            }
            terms.until = self
                .one_in(3)
                .then(|| self.pick_time(now) + self.pick_span());
            terms.scope = self.pick_scope();
            self.vary_renewal(&mut terms);
        }
        let used = self.one_in(3).then(|| match self.generate_amount(300) {
            n if self.one_in(4) && self.huge_odds < u32::MAX => -n - 1,
            n => n,
        });
        // In Samoa in 2011, a whole hour before a period may be its start under a retired offset.
        let is_samoan = terms.from.is_some_and(|from| from.zone == "Pacific/Apia");
        let period = used
            .and(terms.every)
            .map(|_| self.pick_time(now) + i64::from(is_samoan));
        GrantArguments {
            name,
            terms,
            until_zone: "",
            used,
            period,
            version: self.rng.i64(0..3),
        }
    }

    fn vary_renewal(&mut self, terms: &mut Terms) {
        if terms.every.is_some() {
            terms.is_soft = self.one_in(if terms.scope.is_some() { 30 } else { 4 });
            terms.rollover = self.generate_amount(300) * self.pick(&[0, 0, 1]);
        }
    }

    fn generate_request(&mut self, now: i64) -> Request {
        use RequestKind::{Charge, Refund, Release, Reserve, ReserveUpTo, Settle};
        let kind = self.pick(&[
            Charge,
            Charge,
            Reserve,
            Reserve,
            ReserveUpTo,
            Settle,
            Settle,
            Release,
            Refund,
        ]);
        let mut keys = ACCOUNTS;
        self.rng.shuffle(&mut keys);
        let count = match kind {
            ReserveUpTo => 1,
            _ => self.pick(&[1, 1, 1, 2, 3]),
        };
        let typical_limit = self.pick(&[80, 80, 600]);
        let leg = |key: &&'static str| (*key, self.generate_amount(typical_limit));
        let legs = keys[..count].iter().map(leg).collect();
        let id = format!("req-{}", self.rng.u8(0..120));
        let mut request = Request {
            kind,
            legs,
            id,
            seconds: self.pick_ttl(),
            labels: None,
        };
        let scope = self.pick_scope();
        self.generate_labels(&mut request, scope, now);
        request
    }

    fn pick_scope(&mut self) -> Option<&'static str> {
        (self.has_scopes && self.one_in(3)).then(|| self.pick(&SCOPES))
    }

    fn generate_labels(&mut self, request: &mut Request, scope: Option<&str>, now: i64) {
        let mut fields = Vec::new();
        if request.kind == RequestKind::ReserveUpTo && (scope.is_some() || self.one_in(4)) {
            request.kind = RequestKind::Reserve;
            fields.push(r#""$upto":true"#.into());
        }
        // Occasionally add a label that the command does not support.
        let is_unchecked = self.one_in(100);
        if let Some(scope) = scope.filter(|_| request.kind != RequestKind::Refund || is_unchecked) {
            fields.push(format!(r#""$scope":"{scope}""#));
        }
        let takes_time = request.kind == RequestKind::Settle || is_unchecked;
        if takes_time && self.has_event_times && self.rng.bool() {
            let span = self.pick_span();
            let random_age = self.rng.i64(0..=span);
            let age = self.pick(&[
                random_age, random_age, random_age, span, 1, -span, 86_399, 86_400,
            ]);
            let time = Time {
                unix: now - age,
                zone: self.pick(&ZONES),
            };
            fields.push(match time.zone {
                "" => format!(r#""$time":{}"#, time.unix),
                _ => format!(r#""$time":"{}""#, time.to_text()),
            });
        }
        if self.one_in(4) {
            fields.push(r#""model":"m1""#.into());
        }
        let takes_labels = !matches!(
            request.kind,
            RequestKind::Release | RequestKind::ReserveUpTo
        );
        let has_labels = takes_labels && (!fields.is_empty() || self.one_in(4));
        request.labels = has_labels.then(|| format!("{{{}}}", fields.join(",")));
    }

    /// Retries or continues a recent command.
    fn generate_follow_up(&mut self, now: i64) -> Command {
        let lookback = self.pick(&[3, 10, 60]).min(self.recent.len());
        let mut command = self.recent[self.recent.len() - self.rng.usize(1..=lookback)].clone();
        let is_retry = self.one_in(3);
        match &mut command {
            Command::Grant(_, arguments) if !is_retry => self.update_grant(arguments, now),
            Command::Spend(request) => {
                self.rng.shuffle(&mut request.legs);
                if !is_retry {
                    self.continue_request(request);
                }
                let labels = request.labels.as_deref().unwrap_or("");
                let scope = match self.one_in(6) {
                    true => self.pick_scope(),
                    false => SCOPES.into_iter().find(|scope| labels.contains(scope)),
                };
                self.generate_labels(request, scope, now);
            }
            _ => {}
        }
        command
    }

    fn update_grant(&mut self, arguments: &mut GrantArguments, now: i64) {
        arguments.version += self.pick(&[0, 1, 1, 1]);
        let terms = &mut arguments.terms;
        match self.rng.u8(0..10) {
            0 => terms.priority = self.pick(&[0, 1, 2]),
            _ if arguments.name == "debt" => {}
            1 => terms.until = Some(self.pick_time(now)),
            2 => terms.until = None,
            3 => terms.every = terms.every.map(Every::normalize),
            4 => terms.from.iter_mut().for_each(|from| from.unix += 1),
            5 => self.vary_renewal(terms),
            // A chargeback.
            6 => terms.total = 0,
            7 => terms.scope = self.pick_scope(),
            _ => terms.total = self.generate_amount(300),
        }
    }

    fn continue_request(&mut self, request: &mut Request) {
        use RequestKind::{Charge, Refund, Release, Reserve, ReserveUpTo, Settle};
        request.kind = match request.kind {
            Reserve | ReserveUpTo | Release => {
                self.pick(&[Settle, Settle, Reserve, ReserveUpTo, Release, Charge])
            }
            _ => self.pick(&[Refund, Refund, Refund, Refund, Settle, Reserve]),
        };
        request.seconds = self.pick_ttl();
        if self.one_in(5) || request.kind == ReserveUpTo {
            request.legs.truncate(1);
        }
        for (_, n) in &mut request.legs {
            let other = self.generate_amount(120);
            *n = self.pick(&[*n, *n, *n / 2, other]);
        }
    }
}
