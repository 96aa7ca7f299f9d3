//! The program's help, completions and log options, and the output options of `audit`.

use serde_json::{Value, json};
use test_support::{Engine, Program, SyncFixture, assert_contains, run_command};

fn parse_json_lines(output: &str) -> Vec<Value> {
    output
        .lines()
        .map(|line| serde_json::from_str(line).expect(line))
        .collect()
}

#[test]
fn help_leads_with_show_and_completions_have_options() {
    let help = run_command(Program::command().arg("--help"));
    assert_contains(&help, "Commands:\n  show ");
    assert_contains(&help, "Only for data of version 0.1.0");
    for shell in ["bash", "zsh", "fish"] {
        assert_contains(
            &run_command(Program::command().args(["completions", shell])),
            "trust-redis",
        );
    }
}

#[test]
fn log_has_selected_level_and_format() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let run_drain = |options: [&str; 2]| {
        fixture
            .start_sync(&[&["--drain"], &options[..]].concat())
            .expect_exit_code(0)
    };
    let lines = parse_json_lines(&run_drain(["--log-format", "json"]));
    for level in ["INFO", "WARN"] {
        assert!(
            lines
                .iter()
                .any(|line| line["level"] == level && line["time"].is_string()),
            "{lines:?}"
        );
    }
    let log = run_drain(["--log-level", "WARN"]);
    assert!(log.contains("has no AOF") && !log.contains("INFO"), "{log}");
}

#[test]
fn audit_selects_keys_and_prints_json() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.write_store_unmatched_config();
    fixture.add_users(0..3);
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN ada JOURNAL -> 0 0\nQUOTA.GRANT ada pack 5 -> 0 5");
    fixture.run_drain(0);
    fixture
        .sql
        .query("UPDATE quota SET used = 8 WHERE user_id > 0");
    redis.assert_replies("DEL ada -> 1\nSET quota:remain:9:1 5 -> OK");

    let list_findings = |arguments, exit_code| {
        let arguments = format!("audit --json --log-format json {arguments}");
        let mut lines = parse_json_lines(&fixture.run_subcommand(&arguments, exit_code));
        lines.retain(|line| line["level"].is_null());
        Value::from_iter(
            lines
                .iter()
                .map(|line| json!([line["account"], line["status"]])),
        )
    };
    assert_eq!(list_findings("*:0:?", 0), json!([]));
    assert_eq!(
        list_findings("*:1:1 ada", 1),
        json!([["quota:remain:1:1", "problem"], ["ada", "missing"]])
    );
    assert_eq!(
        list_findings("--repair *:1:1", 0),
        json!([["quota:remain:1:1", "corrected"]])
    );
    redis.assert_replies("QUOTA.REMAINGET quota:remain:2:1 -> 1000000");
    // The alarm for lost commits may be cleared only after every account has been checked.
    fixture.run_subcommand("audit --repair --accept-loss ada", 2);
}
