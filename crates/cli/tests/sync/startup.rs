//! An invalid URL or config fails at startup, with an error that names the cause and no password.

use std::fs;

use test_support::{
    APPLY_CONFIG, Config, Engine, Program, SyncFixture, assert_contains, find_free_port,
    format_redis_url, read_sample_config,
};

#[track_caller]
fn assert_fails(program: Program, exit_code: i32, expected_error: &str) {
    let log = program.expect_exit_code(exit_code);
    assert_contains(&log, expected_error);
    assert!(!log.contains("hunter") && !log.contains("4242"), "{log}");
}

#[test]
fn rejects_invalid_redis_url() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let password_protected = Config::new("requirepass right\nuser weak on >hunter2 +ping").start();
    let (without_module, replica) = (
        Config::new("").without_module().start(),
        Config::new("").start(),
    );
    let (port, unused_port) = (password_protected.port, find_free_port());
    replica
        .client()
        .assert_replies(&format!("REPLICAOF 127.0.0.1 {unused_port} -> OK"));
    for (url, expected_error) in [
        (format!("127.0.0.1:{port}"), "invalid --redis URL"),
        (
            format!("http://:hunter2@127.0.0.1:{port}"),
            "invalid --redis URL",
        ),
        (
            format!("redis://user:4242/hunter2@127.0.0.1:{port}"),
            "write / ? # @ as",
        ),
        (
            format!("redis://:hunter2@127.0.0.1:{port}/zero"),
            "database number",
        ),
        (
            format!("redis://:hunter2@127.0.0.1:{unused_port}"),
            "Connection refused",
        ),
        (format!("redis://:hunter2@127.0.0.1:{port}"), "WRONGPASS"),
        (
            format!("redis://weak:hunter2@127.0.0.1:{port}"),
            "no permissions",
        ),
        (
            format!("redis://:right@127.0.0.1:{port}/99"),
            "out of range",
        ),
        (
            format_redis_url(port) + "?ssl=true",
            "option \"ssl\" is not supported",
        ),
        (
            format_redis_url(port) + "?db=2",
            "option \"db\" is not supported",
        ),
        (format_redis_url(port), "NOAUTH"),
        (
            format_redis_url(without_module.port),
            "needs the quota module",
        ),
        (format_redis_url(replica.port), "is a replica"),
    ] {
        assert_fails(
            Program::start_sync(&url, &fixture.sql.url(), &[]),
            1,
            expected_error,
        );
    }
    assert_fails(
        fixture.start_sync(&["--redis-ca", "ca.pem"]),
        1,
        "does not start with rediss://",
    );
}

#[test]
fn rejects_invalid_sql_url() {
    let (fixture, unused_port) = (SyncFixture::start(Engine::Sqlite), find_free_port());
    fs::write(
        fixture.path("text"),
        "This is not a database, though it is long enough.",
    )
    .unwrap();
    for (sql, expected_error) in [
        (
            format!("quota:hunter2@tcp(127.0.0.1:{unused_port})/quota"),
            "must start with postgres://",
        ),
        (
            format!("postgres://u:hunter2@127.0.0.1:{unused_port}/db"),
            "Connection refused",
        ),
        (
            format!("mysql://u:hunter2@127.0.0.1:{unused_port}/db"),
            "Connection refused",
        ),
        (
            format!("postgres://u:4242/hunter2@127.0.0.1:{unused_port}/db"),
            "write / ? # @ as",
        ),
        (
            format!("mysql://u:a@hunter2#b@127.0.0.1:{unused_port}/db"),
            "write / ? # @ as",
        ),
        ("mysql://u:hunter2@127.0.0.1:port/db".into(), "invalid port"),
        (
            format!("mysql://127.0.0.1:{unused_port}/db?charset=utf8&tls=true"),
            "option \"tls\" is not supported",
        ),
        (
            format!("postgres://127.0.0.1:{unused_port}/db?password=a&hunter2"),
            "option number 2 is not supported",
        ),
        (
            format!("postgres://127.0.0.1:{unused_port}/db?sslmode=yes"),
            "invalid --sql URL: unknown value \"yes\"",
        ),
        (
            format!("postgres://127.0.0.1:{unused_port}/db?sslmode=require&sslrootcert=system"),
            "needs sslmode=verify-full",
        ),
        (
            format!("postgres://127.0.0.1:{unused_port}/db?sslmode=verify-ca"),
            "needs sslrootcert",
        ),
        (
            format!("mysql://127.0.0.1:{unused_port}/db?ssl-mode=verify_ca"),
            "needs ssl-ca",
        ),
        ("sqlite:x?vfs=memdb".into(), "\"vfs\" is not supported"),
        ("sqlite:x?mode=%6demory".into(), "must name a file"),
        ("sqlite::memory:".into(), "must name a file"),
        ("sqlite://quota?mode=memory".into(), "must name a file"),
        ("sqlite:".into(), "must name a file"),
        (
            format!("sqlite:{}", fixture.path("no/directory")),
            "unable to open",
        ),
        (format!("sqlite:{}", fixture.path("text")), "not a database"),
    ] {
        assert_fails(
            Program::start_sync(&format_redis_url(fixture.redis.port), &sql, &[]),
            1,
            expected_error,
        );
    }
}

#[test]
fn rejects_invalid_arguments() {
    assert_fails(Program::start(["sync"]), 2, "--redis <URL>");
    assert_fails(
        Program::start(["sync", "redis://:hunter2@127.0.0.1"]),
        2,
        "unexpected argument",
    );
    assert_fails(
        Program::start(["sync", "postgres:///db?password=hunter2"]),
        2,
        "unexpected",
    );
    let mut help = Program::command();
    help.args(["sync", "--help"])
        .env("REDIS_URL", "redis://:hunter2@127.0.0.1");
    assert_fails(Program::spawn(&mut help), 0, "REDIS_URL");
}

#[test]
fn rejects_invalid_config() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    for (original, replacement, expected_error) in [
        ("\n[[apply]]", "\n[[aply]]", "unknown field `aply`"),
        ("\n[[apply]]", "\n[apply]", "in double brackets"),
        ("\nsql =", "\nquery =", "unknown field `query`"),
        ("(?<user>", "((?<user>", "unclosed group"),
        (
            "\"user:int\"",
            "\"usr:int\"",
            "the param \"usr:int\": expected amount",
        ),
        ("\"user:int\"", "\"user:integer\"", "only :int"),
        ("(?<user>", "(?<amount>", "that name is built in"),
        (
            APPLY_CONFIG,
            "\nDATABASE_URL=mysql://u:hunter2@host",
            "line 2 is invalid",
        ),
        (APPLY_CONFIG, "", "the file has no [[table]] or [[apply]]"),
        (
            "\nsql =",
            "\nunmatched = 'store'\nsql =",
            "above the first section",
        ),
    ] {
        fixture.write_config(&APPLY_CONFIG.replace(original, replacement));
        assert_fails(fixture.start_sync(&[]), 1, expected_error);
    }
    let url_as_config = ["--config", "mysql://u:hunter2@host"];
    assert_fails(
        Program::start_sync("", "", &url_as_config),
        1,
        "No such file",
    );
    fs::remove_file(fixture.config_path()).unwrap();
    assert_fails(fixture.start_sync(&[]), 1, "sync.toml\": No such file");
}

#[test]
fn accepts_environment_urls_and_config_with_bom_and_crlf() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    fixture.add_users(0..2);
    fixture.charge_users(0..2, 0..3);
    fixture.write_config(&format!(
        "\u{feff}{}",
        read_sample_config().replace('\n', "\r\n")
    ));
    let mut command = Program::command();
    command.args(["sync", "--drain", "--config", &fixture.config_path()]);
    command
        .env("REDIS_URL", format_redis_url(fixture.redis.port) + "\r")
        .env("DATABASE_URL", fixture.sql.url() + "\r");
    Program::spawn(&mut command).expect_exit_code(0);
    fixture.assert_usage_totals(2, 3);
}
