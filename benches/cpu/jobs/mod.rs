//! Benchmark jobs. Each implements the same operation with the module and with a baseline.

pub mod accounts;
pub mod counters;
pub mod inboxes;

use std::ops::Range;
use std::path::{Path, PathBuf};

use redis_quota::keys;
use test_support::{Config, Server, parse_command};

use crate::load::send_setup_commands;
use crate::template::{KeyDistribution, SCRIPTS};

const DECRBY: &str = "DECRBY $key 3";

#[derive(Clone)]
pub struct Job {
    pub name: String,
    pub module: Implementation,
    pub baseline: Implementation,
    /// The cheapest built-in commands on as many keys, which check nothing.
    pub built_in: Option<Implementation>,
    pub options: JobOptions,
    /// The target: the minimum ratio of the baseline's CPU time to the module's.
    pub min_ratio: Option<f64>,
    /// Whether the calls are expected to be rejected.
    pub expects_rejection: bool,
}

/// One implementation of a job. All commands are [templates](crate::template).
#[derive(Clone)]
pub struct Implementation {
    /// Overrides the module's path.
    build: Option<PathBuf>,
    /// Runs once per key.
    setup: String,
    /// Runs once for each of a key's `items`.
    fill: String,
    pub items: usize,
    /// Runs for each call of an iteration, before the timed section.
    pub before: String,
    pub timed: String,
    /// How many calls are joined into one command.
    pub batch: usize,
    /// Runs for each call of an iteration, after the timed section.
    pub after: String,
    /// The values in each reply that must equal those of the other implementation.
    pub compared: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct JobOptions {
    /// A multiple of `connections`, or else calls on one key race.
    pub keys: usize,
    pub connections: usize,
    pub pipeline_depth: usize,
    pub aof: bool,
    pub replica: bool,
    /// Whether each iteration recreates its keys, and then calls each three times.
    pub fresh: bool,
}

/// The jobs that the manual publishes, most in a steady and a fresh variant.
pub fn list_main_jobs() -> Vec<Job> {
    let decrement = Implementation::new(counters::BALANCE, DECRBY);
    let on_counter = |command| Implementation::new(counters::BALANCE, command);
    let on_three_counters = Implementation::new(
        &repeat_per_leg(3, counters::BALANCE, "\n"),
        &repeat_per_leg(3, DECRBY, "\n"),
    );
    let unread_decr = Implementation::new("SET $unread 900", "DECR $unread");
    let daily_incr = Implementation::new("SET $daily 100 EX 86400", "INCRBY $daily 3");
    let post = Implementation::new("HSET $unread room 5", "HINCRBY $unread room 1");
    let unpipelined = accounts::create_charge_job()
        .with_name("CHARGE without pipelining")
        .with_pipeline_depth(1);
    let against_lua = [
        (counters::create_debit_job(), 3.0, &decrement),
        (counters::create_unread_decr_job(), 3.0, &unread_decr),
        (counters::create_daily_job(), 3.0, &daily_incr),
        (inboxes::create_typical_post_job(), 2.0, &post),
        (accounts::create_debit_job(), 2.0, &decrement),
        (accounts::create_charge_job(), 3.0, &decrement),
        (accounts::create_charge_legs_job(3), 3.0, &on_three_counters),
        (accounts::create_charge_plan_job(), 5.0, &decrement),
        (accounts::create_scoped_job(), 3.0, &decrement),
        (
            accounts::create_rejection_job(),
            3.0,
            &on_counter("GET $key"),
        ),
        (accounts::create_replay_job(), 3.0, &on_counter("GET $key")),
        (unpipelined, 1.0, &decrement),
        (
            accounts::create_reserve_and_settle_job(),
            5.0,
            &on_counter("DECRBY $key 80\nINCRBY $key 45"),
        ),
        (accounts::create_late_event_job(), 3.0, &decrement),
        (accounts::create_refund_after_renewal_job(), 3.0, &decrement),
        (
            accounts::create_batch_against_lua_job("CHARGE"),
            5.0,
            &decrement,
        ),
        (
            accounts::create_batch_against_lua_job("SETTLE"),
            5.0,
            &decrement,
        ),
    ]
    .map(|(job, min_ratio, built_in)| Job {
        built_in: Some(built_in.clone()),
        ..job.with_min_ratio(min_ratio)
    });
    let others = [
        accounts::create_batch_job("CHARGE").with_min_ratio(2.5),
        accounts::create_batch_job("SETTLE").with_min_ratio(2.5),
        counters::create_debit_job()
            .with_baseline("DECRBY", decrement)
            .with_min_ratio(0.78),
    ];
    let list_variants = |job: Job| {
        // A renewal happens once to an account.
        let steady = (!job.module.has_renewal()).then(|| job.clone().with_variant("steady"));
        steady.into_iter().chain([job.with_fresh_keys()])
    };
    against_lua
        .into_iter()
        .chain(others)
        .flat_map(list_variants)
        .collect()
}

pub fn list_option_variants() -> Vec<Job> {
    let replicated = accounts::create_charge_job().with_options(|options| options.replica = true);
    let hot = replicated.clone().with_pipeline_depth(1).with_single_key();
    vec![
        counters::create_debit_job()
            .with_variant("no pipelining")
            .with_pipeline_depth(1),
        counters::create_debit_job()
            .with_variant("pipelines of 16")
            .with_pipeline_depth(16),
        accounts::create_charge_job()
            .with_variant("pipelines of 16")
            .with_pipeline_depth(16),
        replicated.with_variant("a replica"),
        hot.with_variant("a replica, one account and one client"),
    ]
}

/// Jobs that builds since 0.2.0 support, with the same commands on `build` as their baseline.
pub fn list_build_comparisons(build: &Path) -> Vec<Job> {
    let jobs = [
        counters::create_debit_job(),
        counters::create_debit_once_job(),
        counters::create_spend_job(),
        accounts::create_debit_job(),
        accounts::create_debit_job().with_fresh_keys(),
        accounts::create_charge_job(),
        accounts::create_charge_job().with_fresh_keys(),
        accounts::create_charge_legs_job(3),
        accounts::create_charge_journaled_job(),
        accounts::create_charge_plan_job(),
        accounts::create_charge_split_job(),
        accounts::create_many_grants_job(),
        accounts::create_replay_job(),
        accounts::create_rejection_job(),
        accounts::create_reserve_and_settle_job(),
        accounts::create_reserve_and_settle_job().with_fresh_keys(),
        accounts::create_many_holds_job(),
        accounts::create_refund_job(),
        accounts::create_release_job(),
        accounts::create_grant_job(),
        accounts::create_read_job(),
        accounts::create_show_job(),
    ];
    let on_both = |job: Job| Job {
        baseline: job.module.clone().with_build(build),
        ..job.with_min_ratio(0.97)
    };
    jobs.into_iter().map(on_both).collect()
}

impl Job {
    fn new(name: &str, module: Implementation, baseline: Implementation) -> Self {
        let options = JobOptions {
            keys: 10_000,
            connections: 4,
            pipeline_depth: 500,
            aof: false,
            replica: false,
            fresh: false,
        };
        Self {
            name: name.into(),
            module,
            baseline,
            built_in: None,
            options,
            min_ratio: None,
            expects_rejection: false,
        }
    }

    fn with_name(self, name: &str) -> Self {
        Self {
            name: name.into(),
            ..self
        }
    }

    fn with_min_ratio(self, min_ratio: f64) -> Self {
        Self {
            min_ratio: Some(min_ratio),
            ..self
        }
    }

    fn with_variant(self, variant: &str) -> Self {
        let name = format!("{}: {variant}", self.name);
        self.with_name(&name)
    }

    /// Replaces the Lua baseline, and appends `label` to the name.
    fn with_baseline(self, label: &str, baseline: Implementation) -> Self {
        Self {
            name: format!("{}, against {label}", self.name),
            baseline,
            ..self
        }
    }

    fn with_fresh_keys(self) -> Self {
        let short_ids = |implementation: Implementation| Implementation {
            before: implementation.before.replace("$id", "$seq"),
            timed: implementation.timed.replace("$id", "$seq"),
            ..implementation
        };
        self.with_variant("fresh")
            .map_implementations(short_ids)
            .with_options(|options| {
                options.fresh = true;
                options.keys = 5000;
                options.aof = true;
            })
    }

    fn with_pipeline_depth(self, pipeline_depth: usize) -> Self {
        self.with_options(|options| {
            options.connections = 50;
            options.pipeline_depth = pipeline_depth;
        })
    }

    fn expecting_rejection(self) -> Self {
        Self {
            expects_rejection: true,
            ..self
        }
    }

    fn with_options(mut self, change: impl Fn(&mut JobOptions)) -> Self {
        change(&mut self.options);
        self
    }

    fn with_single_key(self) -> Self {
        self.with_options(|options| {
            options.keys = 1;
            options.connections = 1;
        })
    }

    fn map_implementations(self, change: impl Fn(Implementation) -> Implementation) -> Self {
        Self {
            module: change(self.module),
            baseline: change(self.baseline),
            ..self
        }
    }
}

impl Implementation {
    pub fn new(setup: &str, timed: &str) -> Self {
        Self {
            build: None,
            setup: expand_key_names(setup),
            fill: String::new(),
            items: 1,
            before: String::new(),
            timed: expand_key_names(timed),
            batch: 1,
            after: String::new(),
            compared: 0..usize::MAX,
        }
    }

    /// Starts a server with this implementation's build, and loads the scripts.
    pub fn start(&self, config: &Config) -> Server {
        let module = self.build.clone().or(config.module.clone());
        let server = Config {
            module,
            ..config.clone()
        }
        .start();
        let load = |script| parse_command("SCRIPT LOAD").arg(script).clone();
        server.client().pipeline(SCRIPTS.values().map(load));
        server
    }

    pub fn has_renewal(&self) -> bool {
        self.setup.contains("$day_before")
    }

    /// Returns the commands for a renewal at `time`, if they refer to one. `$day_before` is the
    /// previous renewal of a daily plan, and `$second_before` a time in the period that ends.
    pub fn with_renewal_at(&self, time: i64) -> Option<Self> {
        let expand = |lines: &str| {
            lines
                .replace("$day_before", &(time - 86_400).to_string())
                .replace("$second_before", &(time - 1).to_string())
        };
        self.has_renewal().then(|| Self {
            setup: expand(&self.setup),
            timed: expand(&self.timed),
            ..self.clone()
        })
    }

    /// Creates the initial data.
    pub fn prepare(&self, server: &Server, keys: usize) {
        send_setup_commands(server, &self.setup, 0..keys, self.get_distribution(keys));
        send_setup_commands(
            server,
            &self.fill,
            0..keys * self.items,
            self.get_distribution(keys),
        );
    }

    pub fn get_distribution(&self, keys: usize) -> KeyDistribution {
        KeyDistribution {
            keys,
            items: self.items,
        }
    }

    pub fn with_build(self, build: &Path) -> Self {
        Self {
            build: Some(build.into()),
            ..self
        }
    }

    pub fn fill(self, items: usize, fill: &str) -> Self {
        Self {
            items,
            fill: expand_key_names(fill),
            ..self
        }
    }

    fn with_before(self, before: &str) -> Self {
        Self {
            before: expand_key_names(before),
            ..self
        }
    }

    fn with_after(self, after: &str) -> Self {
        Self {
            after: expand_key_names(after),
            ..self
        }
    }

    fn with_compared_values(self, compared: Range<usize>) -> Self {
        Self { compared, ..self }
    }
}

/// Expands placeholders such as `$key` to the names of a user's keys.
fn expand_key_names(lines: &str) -> String {
    const USER: i64 = 7_654_321;
    let balance = keys::remain(USER, 1);
    lines
        .replace("$receipt", &keys::receipt(&balance, "$id"))
        .replace("$ticket", "{$key}:ticket:$id")
        .replace("$holds", "{$key}:holds")
        .replace("$key", &balance)
        .replace("$unread", &keys::unread(USER))
        .replace("$daily", &keys::daily("chat", USER, 20270102).unwrap())
        .replace(&USER.to_string(), "$user")
}

/// Repeats `text` for each leg, with `$key` replaced by that leg's key.
fn repeat_per_leg(legs: usize, text: &str, separator: &str) -> String {
    let leg = |leg| text.replace("$key", &format!("{{$key}}:{leg}"));
    (1..=legs).map(leg).collect::<Vec<_>>().join(separator)
}
