//! Server configuration, CPU time readings and machine description.

use std::{env, fs, thread};

use redis::InfoDict;
use test_support::Config;

/// Returns the server's product name and version.
pub fn describe_server(config: &Config) -> String {
    let server = config.clone().start();
    let mut client = server.client();
    if client.call("INFO server").contains("valkey_version") {
        format!("Valkey {}", client.get_info_field("valkey_version"))
    } else {
        format!("Redis {}", client.get_info_field("redis_version"))
    }
}

pub fn describe_machine() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(env::consts::ARCH, |(_, model)| model);
    format!(
        "{} cores ({model})",
        thread::available_parallelism().unwrap()
    )
}

pub fn append_config(config: &Config, lines: &str) -> Config {
    Config {
        lines: format!("{}\n{lines}", config.lines),
        ..config.clone()
    }
}

/// Returns the user and system CPU time of the server process, from `INFO cpu`.
pub fn get_process_cpu_seconds(info: &InfoDict) -> f64 {
    sum_fields(info, ["used_cpu_user", "used_cpu_sys"])
}

pub fn get_main_thread_cpu_seconds(info: &InfoDict) -> f64 {
    sum_fields(
        info,
        ["used_cpu_user_main_thread", "used_cpu_sys_main_thread"],
    )
}

fn sum_fields(info: &InfoDict, fields: [&str; 2]) -> f64 {
    fields
        .iter()
        .map(|field| info.get::<f64>(field).unwrap())
        .sum()
}

/// Maps `work` over `items`, one thread each. Use it for setup, not for timed sections.
pub fn map_concurrently<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items
            .iter()
            .map(|item| scope.spawn(|| work(item)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}
