//! The Grafana dashboard's queries, against a real sync and `redis_exporter`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use test_support::{
    Program, Server, assert_contains, find_free_port, http_get, run_command, wait_until,
};

use crate::{ROOT, charge_and_create_database, read_project_file, wait_for_healthy_sync};

fn read_queries() -> Vec<String> {
    let dashboard = read_project_file("packaging/grafana-dashboard.json");
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    targets
        .map(|target| {
            target["expr"]
                .as_str()
                .unwrap()
                .replace("$__rate_interval", "1m")
        })
        .collect()
}

#[test]
fn queries_are_valid_promql() {
    let rules: Vec<_> = read_queries()
        .iter()
        .enumerate()
        .map(|(index, query)| json!({"record": format!("query_{index}"), "expr": query}))
        .collect();
    let (file, groups) = (
        NamedTempFile::new().unwrap(),
        json!([{"name": "all", "rules": rules}]),
    );
    fs::write(&file, json!({"groups": groups}).to_string()).unwrap();
    run_command(
        Command::new("promtool")
            .args(["check", "rules"])
            .arg(file.path()),
    );
}

#[test]
fn each_metric_exists() {
    let server = Server::start();
    let redis_url = format!("redis://127.0.0.1:{}", server.port);
    let sql = charge_and_create_database(server.client());
    let (sync_port, exporter_port) = (find_free_port(), find_free_port());
    let _sync = Program::spawn(
        Command::new(format!("{ROOT}/target/release/redis-quota"))
            .args(["sync", "--redis", &redis_url, "--sql", &sql.url()])
            .arg(format!("--config={ROOT}/packaging/sync.toml"))
            .arg(format!("--listen=127.0.0.1:{sync_port}")),
    );
    let exporter = Program::spawn(
        Command::new("prometheus-redis-exporter")
            .arg(format!("--redis.addr={redis_url}"))
            .arg(format!("--script={ROOT}/packaging/redis-exporter.lua"))
            .arg(format!("--web.listen-address=127.0.0.1:{exporter_port}")),
    );
    wait_for_healthy_sync(sync_port, &sql);
    wait_until("the exporter listens", || {
        std::net::TcpStream::connect(("127.0.0.1", exporter_port)).is_ok()
    });
    let metrics = http_get(sync_port, "/metrics").1 + &http_get(exporter_port, "/metrics").1;
    drop(exporter);

    let samples: Vec<_> = metrics
        .lines()
        .filter(|line| !line.starts_with('#'))
        .collect();
    let samples = samples.join("\n");
    let exported_names: Vec<_> = split_identifiers(&samples).collect();
    assert_contains(&samples, "key=\"quota_applied\"} 3");
    for query in read_queries() {
        let names: Vec<_> = split_identifiers(&query)
            .filter(|name| name.contains('_'))
            .collect();
        assert!(!names.is_empty(), "{query} names no metric");
        for name in names {
            assert!(
                exported_names.contains(&name),
                "{name} is not in:\n{samples}"
            );
        }
    }
}

fn split_identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric() && character != '_')
}
