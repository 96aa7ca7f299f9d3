//! Alternates a job's two implementations, each on its own server, and compares their CPU time.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use test_support::{Client, Config, Server, wait_until};

use crate::environment::{append_config, get_process_cpu_seconds, map_concurrently};
use crate::jobs::{Implementation, Job, JobOptions};
use crate::load::{LoadGenerator, LoadResult, send_setup_commands};
use crate::report::{Cell, format_thousands};
use crate::template::{Template, into_batches};

/// The target CPU time of the slower implementation in a steady iteration.
const TARGET_ITERATION_NS: f64 = 30e6;

/// Each iteration of a job with a renewal waits three seconds for it.
const MAX_RENEWAL_ITERATIONS: usize = 3;

/// An implementation with its server and measurements.
struct Runner<'a> {
    implementation: &'a Implementation,
    options: JobOptions,
    load: LoadGenerator,
    client: Client,
    /// The server's CPU time that is already accounted for.
    cpu_seconds: f64,
    /// The CPU time per call in each iteration.
    cpu_ns: Vec<f64>,
    round_trips: Vec<Duration>,
    replica: Option<Server>,
    server: Server,
}

/// A job's runners on one kind of server.
struct Comparison<'a> {
    job: &'a Job,
    /// The module's, the baseline's, and then that of any built-in commands.
    runners: Vec<Runner<'a>>,
    next_call: usize,
}

pub fn compare(configs: &[Config], job: &Job, iteration_count: usize) -> Vec<Cell> {
    let iteration_count = if job.module.has_renewal() {
        iteration_count.min(MAX_RENEWAL_ITERATIONS)
    } else {
        iteration_count
    };
    let measure = |config| {
        let mut comparison = Comparison::start(config, job);
        let calls = if job.options.fresh {
            3 * job.options.keys
        } else {
            comparison.warm_up()
        };
        for _ in 0..iteration_count {
            comparison.run_iteration(calls);
        }
        comparison.to_cell()
    };
    configs.iter().map(measure).collect()
}

impl<'a> Comparison<'a> {
    fn start(config: &Config, job: &'a Job) -> Self {
        let implementations: Vec<_> = [&job.module, &job.baseline]
            .into_iter()
            .chain(&job.built_in)
            .collect();
        Self {
            job,
            runners: map_concurrently(&implementations, |implementation| {
                Runner::start(config, implementation, job.options)
            }),
            next_call: 0,
        }
    }

    /// Calls every key, and returns the call count that takes about `TARGET_ITERATION_NS`.
    fn warm_up(&mut self) -> usize {
        let Implementation { before, after, .. } = &self.job.module;
        // `before` and `after` commands can run only once per key in an iteration.
        let prepared = !before.is_empty() || !after.is_empty();
        let max_calls = if prepared { 10_000 } else { 40_000 };
        let mut call_count = self.job.options.keys;
        loop {
            self.run_iteration(call_count);
            let mut slower_ns = 0.0_f64;
            for runner in &mut self.runners {
                slower_ns = slower_ns.max(runner.cpu_ns.remove(0));
                runner.round_trips.clear();
            }
            let target_count = ((TARGET_ITERATION_NS / slower_ns) as usize).clamp(1, max_calls);
            if target_count < 2 * call_count {
                return target_count;
            }
            call_count = target_count;
        }
    }

    fn run_iteration(&mut self, min_calls: usize) {
        let job = self.job;
        let count = min_calls.next_multiple_of(job.options.connections * job.module.batch);
        let calls = self.next_call..self.next_call + count;
        self.next_call = calls.end;
        // Alternates which implementation runs first.
        let first = self.runners[0].cpu_ns.len() % 2;
        let [one, other] = [first, 1 - first].map(|index| {
            let runner = &mut self.runners[index];
            let result = runner.run_iteration(calls.clone());
            assert_eq!(
                result.has_rejection(),
                job.expects_rejection,
                "{}: has_rejection must equal expects_rejection",
                job.name
            );
            hash_replies(&result, runner.implementation)
        });
        assert_eq!(
            one, other,
            "{}: the module's and the baseline's replies differ",
            job.name
        );
        if let Some(built_in) = self.runners.get_mut(2) {
            built_in.run_iteration(calls);
        }
    }

    /// Reports the baseline-to-module CPU ratio over iterations, and each implementation's time.
    fn to_cell(&self) -> Cell {
        let [low, ratio, high] =
            [25, 50, 75].map(|rank| self.compute_ratio(&self.runners[0], rank));
        let ns = self.format_both(|runner| format_thousands(percentile(&runner.cpu_ns, 50)));
        let mut detail = format!("({low:.2}-{high:.2}), {ns}");
        if self.job.options.pipeline_depth == 1 {
            let p99 = self.format_both(|runner| {
                let seconds = runner.round_trips.iter().map(Duration::as_secs_f64);
                format!("{:.3}", percentile(&seconds.collect::<Vec<_>>(), 99) * 1e3)
            });
            detail += &format!(", {p99} ms");
        }
        let limit = self
            .runners
            .get(2)
            .map(|built_in| self.compute_ratio(built_in, 50));
        detail.extend(limit.map(|limit| format!(", built-in {limit:.2}")));
        Cell::new(ratio, format!("{ratio:.2}"))
            .with_detail(detail)
            .with_limit(limit)
    }

    /// Returns a percentile of the ratio of the baseline's CPU time to that of `runner`.
    fn compute_ratio(&self, runner: &Runner, rank: usize) -> f64 {
        let iterations = self.runners[1].cpu_ns.iter().zip(&runner.cpu_ns);
        let ratios: Vec<_> = iterations
            .map(|(baseline, other)| baseline / other)
            .collect();
        // Rounded down, so that a ratio below its target never prints as the target.
        (percentile(&ratios, rank) * 100.0).floor() / 100.0
    }

    fn format_both(&self, format_runner: impl Fn(&Runner) -> String) -> String {
        format!(
            "{} / {}",
            format_runner(&self.runners[0]),
            format_runner(&self.runners[1])
        )
    }
}

impl<'a> Runner<'a> {
    fn start(config: &Config, implementation: &'a Implementation, options: JobOptions) -> Self {
        let aof = if options.aof { "yes" } else { "no" };
        let lines = format!("appendonly {aof}\nauto-aof-rewrite-percentage 0");
        let server = implementation.start(&append_config(config, &lines));
        let replica = options.replica.then(|| server.add_replica(config.clone()));
        if !options.fresh {
            implementation.prepare(&server, options.keys);
        }
        let mut client = server.client();
        Self {
            implementation,
            options,
            load: LoadGenerator::connect(
                &server,
                options.connections,
                options.pipeline_depth / implementation.batch,
            ),
            cpu_seconds: get_process_cpu_seconds(&client.query("INFO cpu")),
            client,
            cpu_ns: Vec::new(),
            round_trips: Vec::new(),
            replica,
            server,
        }
    }

    /// Background CPU time since the previous iteration counts toward this one.
    fn run_iteration(&mut self, calls: Range<usize>) -> LoadResult {
        // The setup must end two seconds before a renewal, so that the history has a second for
        // late events.
        let renewal = Timestamp::now().as_second() + 3;
        let renewing = self.implementation.with_renewal_at(renewal);
        let implementation = renewing.as_ref().unwrap_or(self.implementation);
        let distribution = implementation.get_distribution(self.options.keys);
        let background = self.take_cpu_seconds();
        if self.options.fresh {
            self.client.assert_replies("FLUSHALL SYNC -> OK");
            implementation.prepare(&self.server, self.options.keys);
        }
        send_setup_commands(
            &self.server,
            &implementation.before,
            calls.clone(),
            distribution,
        );
        let mut commands = Template::new(&implementation.timed).render(calls.clone(), distribution);
        if implementation.batch > 1 {
            commands = into_batches(&commands, implementation.batch);
        }

        if renewing.is_some() {
            assert!(
                Timestamp::now().as_second() < renewal,
                "the setup passed the renewal"
            );
            wait_until("the renewal", || Timestamp::now().as_second() >= renewal);
        }

        self.skip_untimed_work();
        let result = self.load.run(commands);
        let seconds = background + self.take_cpu_seconds();
        if renewing.is_some() {
            self.client
                .assert_replies("INFO quota -> ...quota_settled_too_late:0...");
        }
        self.cpu_ns.push(seconds * 1e9 / calls.len() as f64);
        self.round_trips.extend(&result.round_trips);

        send_setup_commands(&self.server, &implementation.after, calls, distribution);
        self.skip_untimed_work();
        result
    }

    fn skip_untimed_work(&mut self) {
        if let Some(replica) = &self.replica {
            replica.wait_for_offset_of(&self.server);
        }
        self.take_cpu_seconds();
    }

    fn take_cpu_seconds(&mut self) -> f64 {
        let now = get_process_cpu_seconds(&self.client.query("INFO cpu"));
        now - std::mem::replace(&mut self.cpu_seconds, now)
    }
}

/// Hashes the compared values of all replies. The hash is order-independent, because connections
/// that share a key can interleave.
fn hash_replies(result: &LoadResult, implementation: &Implementation) -> u64 {
    let mut sum = 0_u64;
    for reply in result.replies() {
        for item in reply.chunks(reply.len() / implementation.batch) {
            let compared = item.iter().take(implementation.compared.end);
            for value in compared.skip(implementation.compared.start).enumerate() {
                let mut hasher = DefaultHasher::new();
                value.hash(&mut hasher);
                sum = sum.wrapping_add(hasher.finish());
            }
        }
    }
    sum
}

fn percentile(values: &[f64], rank: usize) -> f64 {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values[values.len() * rank / 100]
}
