//! Connections to a database server: URLs, authentication, privileges, pooling and TLS.

use std::fs;

use test_support::{
    APPLY_CONFIG, Database, Engine, PgBouncer, Program, SyncFixture, assert_contains,
    format_redis_url, read_sample_config, select_by_engine, workspace_root,
};

database_tests!(
    invalid_login_fails_at_startup,
    accepts_common_url_formats,
    verifies_certificate_against_configured_ca,
    documented_privileges_suffice,
);

fn invalid_login_fails_at_startup(fixture: &mut SyncFixture) {
    let wrong_password = fixture.sql.url().replace("@", "-not@");
    let login_error = select_by_engine(fixture, "authentication failed", "Access denied");
    let wrong_database = fixture.sql.url() + "_typo";
    for (sql, expected_error) in [
        (wrong_password, login_error),
        (wrong_database, "quota_typo"),
    ] {
        let log = fixture.start_drain_to(&sql).expect_exit_code(1);
        assert_contains(&log, expected_error);
        assert!(!log.contains(Database::PASSWORD), "{log}");
    }
}

fn accepts_common_url_formats(fixture: &mut SyncFixture) {
    fixture.add_users(0..1);
    let base_url = fixture.sql.url();
    let socket = fixture.sql.socket().display().to_string();
    let port = fixture.sql.port;
    let credentials = format!("quota:{}", Database::PASSWORD);
    let mut urls = vec![
        base_url.replace("127.0.0.1", "[::1]"),
        format!("{base_url}?connect_timeout=5"),
    ];
    urls.extend(select_by_engine(
        fixture,
        vec![
            format!("postgresql://{credentials}@/quota?host={socket}&port={port}&sslmode=require"),
            format!(
                "postgres://{credentials}@{}:{port}/quota",
                socket.replace('/', "%2F")
            ),
            format!("{base_url}?channel_binding=prefer&target_session_attrs=read-write"),
            format!("{base_url}?options=-c%20search_path%3Dpublic&application_name=it's"),
        ],
        vec![format!("mysql://{credentials}@/quota?socket={socket}")],
    ));
    for (sql, count) in urls.iter().zip(1..) {
        fixture.charge_users(0..1, count..count + 1);
        fixture.start_drain_to(sql).expect_exit_code(0);
        fixture.assert_usage_totals(1, count);
    }
}

#[test]
fn works_through_pgbouncer_in_transaction_mode() {
    SyncFixture::run_with_shared_database(Engine::Postgres, |fixture| {
        let pooler = PgBouncer::start(&fixture.sql);
        let sql = fixture.sql.url_with_port(pooler.port);
        fixture.add_users(0..50);
        for (config, iteration) in [&read_sample_config(), APPLY_CONFIG, APPLY_CONFIG]
            .into_iter()
            .zip(0..)
        {
            fixture.write_config(config);
            fixture.charge_users(0..50, iteration * 20..(iteration + 1) * 20);
            for drain in [fixture.start_drain_to(&sql), fixture.start_drain_to(&sql)] {
                let log = drain.expect_exit_code(0);
                assert!(
                    !log.contains("retrying") && !log.contains("blocked"),
                    "{log}"
                );
            }
        }
        fixture.assert_usage_totals(50, 60);
    });
}

fn verifies_certificate_against_configured_ca(fixture: &mut SyncFixture) {
    let unrelated_ca = fixture.path("unrelated-ca.pem");
    fs::rename(&fixture.create_certificates()[0], &unrelated_ca).unwrap();
    let [ca, cert, key] = fixture.create_certificates();
    fixture.sql.enable_tls(&cert, &key);
    fixture.add_users(0..2);
    fixture.charge_users(0..2, 0..1000);

    let base_url = fixture.sql.url();
    // The certificate is not valid for this host name.
    let localhost_url = base_url.replace("127.0.0.1", "localhost");
    let ca_option = select_by_engine(fixture, "sslrootcert", "ssl-ca");
    let [require, verify_ca, verify_identity] = select_by_engine(
        fixture,
        [
            "sslmode=require",
            "sslmode=verify-ca",
            "sslmode=verify-full",
        ],
        [
            "ssl-mode=required",
            "ssl-mode=verify_ca",
            "ssl-mode=VERIFY_IDENTITY",
        ],
    );
    for sql in [
        format!("{base_url}?{ca_option}={unrelated_ca}"),
        format!("{base_url}?{ca_option}={unrelated_ca}&{require}"),
        format!("{base_url}?{ca_option}={unrelated_ca}&{verify_ca}"),
        format!("{localhost_url}?{ca_option}={ca}&{verify_identity}"),
    ] {
        assert_contains(
            &fixture.start_drain_to(&sql).expect_exit_code(1),
            "certificate verify failed",
        );
    }
    for sql in [
        format!("{base_url}?{require}"),
        format!("{base_url}?{ca_option}={ca}&{verify_identity}"),
        format!("{localhost_url}?{ca_option}={ca}&{verify_ca}"),
        format!("{localhost_url}?{ca_option}={ca}"),
    ] {
        fixture.start_drain_to(&sql).expect_exit_code(0);
    }
    fixture.assert_usage_totals(2, 1000);

    // The system's CAs are trusted only when the URL selects them.
    let start_with_system_ca = |sql: String| {
        let mut command = Program::command();
        command.args([
            "sync",
            "--drain",
            "--redis",
            &format_redis_url(fixture.redis.port),
            "--sql",
            &sql,
        ]);
        Program::spawn(command.env("SSL_CERT_FILE", &ca))
    };
    start_with_system_ca(format!("{base_url}?{ca_option}={unrelated_ca}")).expect_exit_code(1);
    if fixture.sql.engine == Engine::Postgres {
        start_with_system_ca(format!("{base_url}?sslrootcert=system")).expect_exit_code(0);
        start_with_system_ca(format!("{localhost_url}?sslrootcert=system")).expect_exit_code(1);

        let start_with_channel_binding = |mode| {
            fixture.start_drain_to(&format!(
                "{base_url}?sslmode={mode}&channel_binding=require"
            ))
        };
        start_with_channel_binding("require").expect_exit_code(0);
        assert_contains(
            &start_with_channel_binding("disable").expect_exit_code(1),
            "channel binding",
        );
    }
}

fn documented_privileges_suffice(fixture: &mut SyncFixture) {
    fixture.add_users(0..2);
    fixture.run_drain(0);
    let password_clause = select_by_engine(fixture, "PASSWORD", "IDENTIFIED BY");
    fixture.sql.query(&format!(
        "CREATE USER quota_sync {password_clause} '{}'",
        Database::PASSWORD
    ));
    let sql = fixture.sql.url().replace("//quota:", "//quota_sync:");
    let grant = |privileges: &str, table: &str| {
        fixture
            .sql
            .query(&format!("GRANT {privileges} ON {table} TO quota_sync"))
    };
    grant("SELECT", "quota");
    let log = fixture.start_drain_to(&sql).expect_exit_code(1);
    assert_contains(&log, "[[table]] quota: cannot SELECT and UPDATE the table");
    grant("UPDATE", "quota");

    let manual = fs::read_to_string(workspace_root().join("docs/sync.md")).unwrap();
    for line in manual.lines().filter(|line| line.starts_with("| `SELECT")) {
        let mut quoted = line.split('`').skip(1).step_by(2);
        let privileges = quoted.next().unwrap();
        quoted.for_each(|table| _ = grant(privileges, table));
    }
    fixture.charge_users(0..2, 0..3);
    fixture.start_drain_to(&sql).expect_exit_code(0);
    fixture.assert_usage_totals(2, 3);
    let prune = ["--drain", "--retain", "1e-9"];
    let pruner = fixture.start_sync_with_urls(&format_redis_url(fixture.redis.port), &sql, &prune);
    assert_contains(&pruner.expect_exit_code(0), "pruned 6 entries");
}
