//! The metrics and the packaged alert rules.

use std::fs;
use std::process::Command;

use test_support::{
    Engine, SyncFixture, assert_contains, http_get, run_command, wait_until, workspace_root,
};

#[test]
fn alert_rules_and_metrics_pass_promtool() {
    let packaging = workspace_root().join("packaging");
    run_command(
        Command::new("promtool")
            .args(["check", "rules"])
            .arg(packaging.join("sync-alerts.yml")),
    );
    run_command(
        Command::new("promtool")
            .args(["test", "rules"])
            .arg(workspace_root().join("crates/cli/tests/sync/alerts.yml")),
    );

    let fixture = SyncFixture::start(Engine::Sqlite);
    let (_sync, port) = fixture.start_sync_with_metrics();
    wait_until("the sync is healthy", || {
        http_get(port, "/healthz").0 == 200
    });
    let metrics = http_get(port, "/metrics").1;
    fs::write(fixture.path("metrics"), &metrics).unwrap();
    run_command(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(fs::File::open(fixture.path("metrics")).unwrap()),
    );
    let rules = fs::read_to_string(packaging.join("sync-alerts.yml")).unwrap();
    let tokens = rules.split(|character: char| !character.is_alphanumeric() && character != '_');
    for name in tokens.filter(|token| token.starts_with("quota_sync_")) {
        assert_contains(&metrics, &format!("\n{name}"));
    }
}
