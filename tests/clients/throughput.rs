//! Runs each example's benchmark on a new server. `make bench-clients` runs this.

use std::process::Command;

use test_support::{Config, run_command};

use crate::format_addresses;

#[test]
#[ignore = "a benchmark"]
fn measure_requests_per_second() {
    println!("| Client | Job | The module | Lua | Ratio |\n|---|---|--:|--:|--:|");
    for target in ["bench-go", "bench-node"] {
        let nodes = [Config::new("appendonly yes\nauto-aof-rewrite-percentage 0").start()];
        let mut make = Command::new("make");
        make.args(["--silent", "--no-print-directory", "-C", "examples", target]);
        let rows = run_command(make.env("REDIS_NODES", format_addresses(&nodes)));
        println!("{}", rows.trim_end());
    }
}
