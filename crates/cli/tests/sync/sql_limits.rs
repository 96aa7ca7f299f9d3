//! A database's encoding, packet size and timeouts.

use std::io::copy;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use redis::cmd;
use redis_quota_cli::sql::{Address, ErrorKind, Param, SqlConnection};
use test_support::{APPLY_CONFIG, Database, Engine, SqlSession, SyncFixture, assert_contains};

/// Like `database_tests`, without PostgreSQL.
macro_rules! mysql_tests {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use test_support::{Engine, SyncFixture};

            #[test]
            fn mysql() {
                SyncFixture::run_with_shared_database(Engine::Mysql, super::$scenario);
            }

            #[test]
            fn mariadb() {
                SyncFixture::run_with_shared_database(Engine::Mariadb, super::$scenario);
            }
        }
    )*};
}

mysql_tests!(
    splits_batches_below_max_allowed_packet,
    slow_apply_succeeds,
    only_transactions_have_short_idle_timeout,
    cancels_lock_waits,
    latin1_database_stores_any_name_and_label,
);

const LOCKED_UPDATE: &str = "UPDATE quota SET used = used + 1 WHERE user_id = 0 AND type = 1";
const SHORT_TIMEOUT: Duration = Duration::from_millis(15);

fn connect(url: &str) -> SqlConnection {
    SqlConnection::connect(&Address::parse(url).unwrap()).unwrap()
}

fn charge_with_labels(fixture: &SyncFixture, key: &str, charges: &[(String, String)]) {
    let build_charge = |(id, labels)| cmd("QUOTA.CHARGE").arg((key, 1, id, labels)).take();
    let commands = charges
        .iter()
        .map(|(id, labels)| build_charge((id, labels)));
    for reply in fixture.redis.client().pipeline(commands) {
        assert!(reply.starts_with("0 "), "{reply}");
    }
}

fn splits_batches_below_max_allowed_packet(fixture: &mut SyncFixture) {
    fixture.sql.query("SET GLOBAL max_allowed_packet = 1048576");
    fixture.add_users(0..1);
    let labels = format!(r#"{{"prompt":"{}"}}"#, "x".repeat(900));
    let charges: Vec<_> = (0..3000)
        .map(|id| (id.to_string(), labels.clone()))
        .collect();
    charge_with_labels(fixture, "quota:remain:0:1", &charges);
    fixture.run_drain(0);
    fixture.assert_usage_totals(1, 3000);

    let mut sql = connect(&fixture.sql.url());
    let text = "x".repeat(1 << 20);
    let error = sql
        .execute("DO ?", &[Param::Text(Some(&text))])
        .unwrap_err();
    assert_eq!(error.kind, ErrorKind::Data);
    assert_contains(&error.message, "max_allowed_packet");
    assert_eq!(sql.query_integer("SELECT 1").unwrap(), 1);
    fixture.sql.query("SET GLOBAL max_allowed_packet = DEFAULT");
}

fn slow_apply_succeeds(fixture: &mut SyncFixture) {
    fixture.write_config(&APPLY_CONFIG.replace("SET", "SET total = total + SLEEP(1.2),"));
    fixture.add_users(0..2);
    fixture.charge_users(0..2, 0..1);
    let log = fixture.run_drain(0);
    assert!(!log.contains("locked"), "{log}");
    fixture.assert_usage_totals(2, 1);
}

fn only_transactions_have_short_idle_timeout(fixture: &mut SyncFixture) {
    let mut sql = connect(&fixture.sql.url());
    let get_timeout = |sql: &mut SqlConnection| sql.query_integer("SELECT @@wait_timeout").unwrap();
    assert_eq!(get_timeout(&mut sql), 28_800);
    for end_transaction in [SqlConnection::commit, SqlConnection::rollback] {
        sql.begin().unwrap();
        assert_eq!(get_timeout(&mut sql), 30);
        end_transaction(&mut sql).unwrap();
        assert_eq!(get_timeout(&mut sql), 28_800);
    }
    // `begin` and `commit` rely on the error of any statement in a script.
    assert!(sql.execute_script("DO 0; DO missing_column; DO 0").is_err());
}

fn cancels_lock_waits(fixture: &mut SyncFixture) {
    fixture.add_rows(0..1);
    let mut sql = connect(&fixture.sql.url());
    sql.begin_with_advisory_lock("test").unwrap();
    sql.commit_and_release_advisory_lock().unwrap();
    for lock in [
        format!("BEGIN; {LOCKED_UPDATE}"),
        "LOCK TABLES quota READ".into(),
    ] {
        let mut session = SqlSession::open(fixture);
        session.execute(&lock);
        sql.execute_script("SET lock_wait_timeout = 45").unwrap();
        let error = sql
            .execute_with_timeout(LOCKED_UPDATE, &[], SHORT_TIMEOUT)
            .unwrap_err();
        assert_contains(&error.message, "interrupted");
    }
}

/// Forwards one connection to each of `server_ports` in turn, and returns its own port.
fn start_load_balancer(server_ports: [u16; 2]) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for server_port in server_ports {
            let client = listener.accept().unwrap().0;
            let server = TcpStream::connect(("127.0.0.1", server_port)).unwrap();
            let reverse = (server.try_clone().unwrap(), client.try_clone().unwrap());
            for (mut from, mut to) in [(client, server), reverse] {
                thread::spawn(move || copy(&mut from, &mut to));
            }
        }
    });
    port
}

#[test]
fn mariadb_kills_nothing_on_another_server_behind_load_balancer() {
    SyncFixture::run_with_shared_database(Engine::Mariadb, |fixture| {
        let other_server = Database::start(Engine::Mariadb);
        let port = start_load_balancer([fixture.sql.port, other_server.port]);
        fixture.add_rows(0..1);
        let mut session = SqlSession::open(fixture);
        session.execute(&format!("BEGIN; {LOCKED_UPDATE}"));

        let mut sql = connect(&(fixture.sql.url_with_port(port) + "?ssl-mode=disabled"));
        sql.set_lock_timeout(SHORT_TIMEOUT).unwrap();
        let error = sql
            .execute_with_timeout(LOCKED_UPDATE, &[], SHORT_TIMEOUT)
            .unwrap_err();
        assert_contains(&error.message, "Lock wait timeout");
        other_server.wait_for_rows(
            "SHOW GLOBAL STATUS LIKE 'Com_show_processlist'",
            "Com_show_processlist|1",
        );
        assert_eq!(
            other_server.query("SHOW GLOBAL STATUS LIKE 'Com_kill'"),
            "Com_kill|0"
        );
    });
}

/// Charges an account whose key, grant, ids and labels are not ASCII, and checks that a second
/// charge and an audit find the stored rows.
fn store_non_ascii_entries(fixture: &SyncFixture) {
    fixture.write_store_unmatched_config();
    let mut redis = fixture.redis.client();
    redis.assert_replies("QUOTA.OPEN é東 JOURNAL -> 0 0\nQUOTA.GRANT é東 月 100 -> 0 100");
    let charges = [
        ("1é", r#"{"a":"é"}"#),
        ("2東", r#"{"a":"東"}"#),
        ("3😀", r#"{"a":"\u6771"}"#),
        ("4", r#"{"a":"\u0041"}"#),
    ];
    for charges in charges
        .map(|(id, labels)| (id.into(), labels.into()))
        .chunks(2)
    {
        charge_with_labels(fixture, "é東", charges);
        fixture.run_drain(0);
    }
    fixture.run_subcommand("audit", 0);
    assert_eq!(
        fixture
            .sql
            .query("SELECT count(*), sum(used) FROM quota_usage"),
        "1|4"
    );
    redis.assert_replies("DEL é東 -> 1");
    fixture.run_subcommand("restore --yes", 0);
    redis.assert_replies("QUOTA.CHARGE é東 1 5 -> 0 95");
}

fn latin1_database_stores_any_name_and_label(fixture: &mut SyncFixture) {
    fixture
        .sql
        .query("ALTER DATABASE quota CHARACTER SET latin1");
    store_non_ascii_entries(fixture);
    let query = "SELECT account, request_id, JSON_UNQUOTE(JSON_EXTRACT(labels, '$.a'))
                 FROM quota_entries ORDER BY request_id";
    assert_eq!(
        fixture.sql.query(query),
        "é東|1é|é\né東|2東|東\né東|3😀|東\né東|4|A"
    );
    fixture
        .sql
        .query("ALTER DATABASE quota CHARACTER SET utf8mb4");
}

#[test]
fn postgresql_stores_any_name_and_label_in_any_encoding() {
    let fixture = SyncFixture::start(Engine::Postgres);
    let escaped_rows = r#"é\xe6\x9d\xb1|\xe6\x9c\x88
1é|é|
2\xe6\x9d\xb1||{"a":"\xe6\x9d\xb1"}
3\xf0\x9f\x98\x80||{"a":"\u6771"}
4|A|"#;
    for (encoding, expected_rows) in [
        (
            "SQL_ASCII",
            "é東|月\n1é|é|\n2東|東|\n3😀||{\"a\":\"\\u6771\"}\n4|A|",
        ),
        ("LATIN1", escaped_rows),
        ("WIN1252", escaped_rows),
        (
            "EUC_JP",
            "é東|月\n1é|é|\n2東|東|\n3\\xf0\\x9f\\x98\\x80|東|\n4|A|",
        ),
    ] {
        fixture.sql.query(&format!(
            "\\c postgres\nDROP DATABASE quota WITH (FORCE);
             CREATE DATABASE quota TEMPLATE template0 ENCODING '{encoding}'"
        ));
        fixture.reset();
        store_non_ascii_entries(&fixture);
        let rows = fixture.sql.query(
            "SET client_encoding = UTF8; SELECT DISTINCT account, parts -> 0 ->> 0 FROM quota_entries;
             SELECT request_id, labels ->> 'a', labels ->> 'raw' FROM quota_entries ORDER BY 1",
        );
        assert_eq!(rows, expected_rows, "{encoding}");
    }
}
