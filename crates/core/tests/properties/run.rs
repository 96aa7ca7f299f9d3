//! Random command sequences on time scales from seconds to years.

use fastrand::Rng;
use quota_core::account::MaintenanceAction;

use crate::keyspace::{Keyspace, show};
use reference_model::Unit::{Day, Hour, Minute, Month, Second, Week, Year};
use reference_model::{Command, CommandGenerator, Every, Model, TimeScale};

/// With more boundaries between two writes, debt may be paid in aggregate, unlike in the model.
const MAX_BOUNDARIES_PER_SILENCE: usize = 250;

pub const DAY: i64 = 86_400;
pub const TIME_SCALES: [TimeScale; 3] = [
    TimeScale {
        spans: &[1, 2, 5, 30, 200],
        periods: &[
            Every(1, Second),
            Every(7, Second),
            Every(60, Second),
            Every(1, Minute),
        ],
    },
    TimeScale {
        spans: &[600, 3600, DAY, 3 * DAY, 20 * DAY],
        periods: &[
            Every(5, Hour),
            Every(1, Day),
            Every(2, Day),
            Every(1, Week),
            Every(1, Month),
        ],
    },
    TimeScale {
        spans: &[DAY, 10 * DAY, 29 * DAY, 31 * DAY, 365 * DAY],
        periods: &[
            Every(1, Day),
            Every(1, Month),
            Every(3, Month),
            Every(1, Year),
        ],
    },
];

/// Start times shortly before: Samoa's skipped day, a leap day, a DST transition, 2^31, 2^32, and
/// February 2100, which has no leap day.
const STARTS: [i64; 6] = [
    1_325_100_000,
    1_706_659_200,
    1_804_900_000,
    2_147_483_500,
    4_294_967_200,
    4_105_036_800,
];

/// A random command generator and its simulated clock.
pub struct Run {
    pub seed: u64,
    pub time_scale: TimeScale,
    pub generator: CommandGenerator,
    pub rng: Rng,
    pub now: i64,
    /// The lower bound for clock regressions.
    floor: i64,
    log: Vec<String>,
}

/// Returns runs at every time scale, with amounts up to the limits and a monotonic clock.
pub fn monotonic_runs() -> impl Iterator<Item = Run> {
    crate::seeds().map(|seed| Run::new(seed, TIME_SCALES[seed as usize % 3]))
}

/// Like `monotonic_runs`, but half include clock regressions.
pub fn runs() -> impl Iterator<Item = Run> {
    monotonic_runs().map(|mut run| {
        if run.seed / 12 % 2 == 0 {
            run.floor = run.now - 1000 * DAY * 1000;
        }
        run
    })
}

/// Returns runs at the time scales `time_scales`, with small amounts and a monotonic clock.
pub fn small_amount_runs(time_scales: &[TimeScale]) -> impl Iterator<Item = Run> {
    crate::seeds().map(|seed| {
        let mut run = Run::new(seed, time_scales[seed as usize % time_scales.len()]);
        run.generator = run.generator.clone().with_small_amounts();
        run
    })
}

impl Run {
    fn new(seed: u64, time_scale: TimeScale) -> Self {
        let mut rng = Rng::with_seed(!seed);
        Self {
            seed,
            time_scale,
            generator: CommandGenerator::new(seed, time_scale),
            now: rng.choice(STARTS).unwrap() * 1000,
            rng,
            floor: i64::MAX,
            log: Vec::new(),
        }
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(0..odds) == 0
    }

    pub fn span_ms(&mut self) -> i64 {
        self.rng.choice(self.time_scale.spans).unwrap() * 1000
    }

    /// Appends `line` to the log that is printed on failure.
    pub fn log_line(&mut self, line: &str) {
        self.log.push(format!("{}: {line}", self.now));
    }

    pub fn move_clock(&mut self, keyspace: &Keyspace) {
        let span = self.span_ms();
        let floor = self.floor.min(self.now);
        self.now = match self.rng.u8(0..100) {
            0..2 => self.now - self.rng.i64(0..span),
            2..4 => self.now + self.rng.i64(0..span),
            4..8 => self.next_boundary(keyspace).min(self.now + span) - self.rng.i64(0..2),
            8..30 => self.now + self.rng.i64(0..self.time_scale.spans[0] * 300),
            30..40 => self.now + 1,
            40 if self.one_in(3) => self.now + self.rng.choice([span * 3, DAY * 1000]).unwrap(),
            _ => self.now,
        }
        .max(floor);
    }

    pub fn generate_command(&mut self) -> Command {
        let command = self.generator.generate_command(self.now / 1000);
        self.log_line(&command.to_line());
        command
    }

    pub fn next_command(&mut self, keyspace: &Keyspace) -> Command {
        self.move_clock(keyspace);
        self.generate_command()
    }

    /// Like `next_command`, but limits the clock jump so that catch-up replays each instant
    /// separately.
    pub fn next_exact_command(&mut self, keyspace: &Keyspace, model: &Model) -> Command {
        self.move_clock(keyspace);
        self.now = model.limit_time(self.now, MAX_BOUNDARIES_PER_SILENCE);
        self.generate_command()
    }

    /// Like `next_command`, but every account is created with a journal, and none is deleted.
    pub fn next_journaled_command(&mut self, keyspace: &Keyspace) -> Command {
        let mut command = self.next_command(keyspace);
        match &mut command {
            Command::Open(_, settings) => settings.journal = true,
            Command::Delete(key) | Command::Ack(key, _) => command = Command::Get(key),
            _ => {}
        }
        command
    }

    /// Returns the next time at which a grant or a hold starts, renews or expires.
    pub fn next_boundary(&self, keyspace: &Keyspace) -> i64 {
        let mut boundaries = vec![i64::MAX];
        for account in keyspace.accounts.values() {
            let summary = show(account, self.now);
            for grant in summary.grants {
                let times = [grant.from, grant.renews, grant.until];
                boundaries.extend(times.into_iter().flatten().map(|time| time * 1000));
            }
            boundaries.extend(summary.holds.iter().map(|hold| self.now + hold.ttl_ms));
        }
        boundaries.retain(|boundary| *boundary > self.now);
        boundaries.into_iter().min().unwrap()
    }

    /// Runs maintenance. Behavior after a regression to an earlier time is unspecified, so this
    /// raises `floor`.
    pub fn run_maintenance(
        &mut self,
        keyspace: &mut Keyspace,
        key: &'static str,
        steps: usize,
    ) -> Option<MaintenanceAction> {
        self.floor = self.floor.max(self.now);
        self.log_line(&format!("background work on {key}"));
        keyspace.run_maintenance(key, self.now, steps)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let calls = self.log.join("\n");
            eprintln!("{calls}\nEnd of the command log for seed {}.", self.seed);
        }
    }
}
