//! The sync accepts and rejects the same certificates and URLs as psql and mysql.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use test_support::{
    Database, Engine, Program, SyncFixture, assert_contains, find_free_port, format_redis_url,
    run_command, select_by_engine, workspace_root,
};

/// Creates `NAME.pem` for each name, all with the key `key.pem`. `openssl ca` is the only command
/// that can backdate a certificate in every version.
const CERTIFICATE_SCRIPT: &str = r#"
    set -e
    openssl ecparam -name prime256v1 -genkey -noout -out key.pem
    for ca in ca other; do
        openssl ecparam -name prime256v1 -genkey -noout -out $ca.key
        openssl req -x509 -key $ca.key -subj /CN=$ca -out $ca.pem
    done
    cat other.pem ca.pem >bundle.pem
    v1=$(openssl req -help 2>&1 | grep -o -m1 -e -x509v1 || echo -x509)
    : >empty.cnf
    sign="-key key.pem -CA ca.pem -CAkey ca.key"
    openssl req $v1 -config empty.cnf $sign -subj /CN=localhost -out v1.pem
    openssl x509 -in v1.pem -text | grep -q 'Version: 1'
    openssl req -x509 $sign -subj /CN=127.0.0.1 -out address.pem
    openssl req -x509 $sign -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1,DNS:db.test -out names.pem
    openssl req -x509 -key key.pem -subj /CN=localhost -out self.pem

    : >index
    printf '[ca]\ndefault_ca=d\n[d]\ndatabase=index\nserial=serial\npolicy=p\n[p]\nCN=supplied\n' >ca.cnf
    ca="openssl ca -config ca.cnf -batch -md sha256"
    openssl req -new -key key.pem -subj /CN=localhost -out request
    $ca -create_serial -outdir . -selfsign -keyfile key.pem -in request -notext \
        -startdate 20200101000000Z -enddate 20210101000000Z -out expired.pem
    : >index
    $ca -cert ca.pem -keyfile ca.key -revoke v1.pem
    $ca -cert ca.pem -keyfile ca.key -gencrl -crldays 1 -out crl.pem
"#;

/// The server's certificate, and the cases for it: host, mode, CA file, and whether it connects.
/// The system's CAs are `ca.pem`.
type Case = (&'static str, &'static str, &'static str, bool);
const CERTIFICATE_CASES: &[(&str, &[Case])] = &[
    (
        "v1",
        &[
            ("127.0.0.1", "", "", true),
            ("127.0.0.1", "require", "", true),
            ("127.0.0.1", "verify-ca", "bundle", true),
            ("127.0.0.1", "verify-ca", "other", false),
            ("127.0.0.1", "verify-full", "ca", false),
            ("localhost", "verify-full", "ca", true),
            ("localhost", "verify-full", "other", false),
            ("localhost", "verify-full", "", false),
        ],
    ),
    (
        "names",
        &[
            ("127.0.0.1", "verify-full", "ca", true),
            ("localhost", "verify-full", "ca", false),
            ("localhost", "verify-ca", "names", false),
        ],
    ),
    ("self", &[("localhost", "verify-full", "self", true)]),
    (
        "expired",
        &[
            ("localhost", "require", "", true),
            ("localhost", "verify-ca", "expired", false),
            ("localhost", "verify-full", "expired", false),
        ],
    ),
];

fn start_with_certificates(engine: Engine) -> SyncFixture {
    let fixture = SyncFixture::start(engine);
    let mut shell = Command::new("sh");
    run_command(
        shell
            .args(["-c", CERTIFICATE_SCRIPT])
            .current_dir(fixture.path("")),
    );
    fs::set_permissions(fixture.path("key.pem"), PermissionsExt::from_mode(0o600)).unwrap();
    fixture
}

fn serve_certificate(fixture: &mut SyncFixture, name: &str) {
    let (certificate, key) = (
        fixture.path(&format!("{name}.pem")),
        fixture.path("key.pem"),
    );
    fixture.sql.enable_tls(&certificate, &key);
}

/// Builds the real client's command for `url`. mysql takes its parts as options.
fn build_client_command(fixture: &SyncFixture, url: &str) -> Command {
    let servers = workspace_root().join(".servers");
    if fixture.sql.engine == Engine::Postgres {
        let mut psql = Command::new(servers.join("postgresql/bin/psql"));
        psql.args(["-Xw", "-c", "SELECT 1", url]);
        return psql;
    }
    let url = url::Url::parse(url).unwrap();
    let mut mysql = Command::new(servers.join("mysql/bin/mysql"));
    mysql.args(["--no-defaults", "--protocol=tcp", "-e", "SELECT 1", "quota"]);
    mysql.args(["-u", url.username(), "-h", url.host_str().unwrap()]);
    mysql.arg(format!("-p{}", url.password().unwrap()));
    mysql.arg(format!("-P{}", url.port().unwrap()));
    mysql.args(
        url.query_pairs()
            .map(|(name, value)| format!("--{name}={value}")),
    );
    mysql
}

/// Asserts that both the real client and the sync connect, or that neither does. The fixture's
/// directory is their working and home directory. Returns the sync's log.
#[track_caller]
fn assert_same_outcome(
    fixture: &SyncFixture,
    url: &str,
    environment: &[(&str, &str)],
    should_connect: bool,
) -> String {
    let mut client = build_client_command(fixture, url);
    let mut sync = Program::command();
    let redis_url = format_redis_url(fixture.redis.port);
    sync.args(["sync", "--drain", "--redis", &redis_url, "--sql", url]);
    for command in [&mut client, &mut sync] {
        command.current_dir(fixture.path("")).env_clear();
        command.envs([("HOME", "."), ("SSL_CERT_FILE", "ca.pem")]);
        command.envs(environment.iter().copied());
    }
    let output = client.output().unwrap();
    assert_eq!(output.status.success(), should_connect, "{url}: {output:?}");
    let mut sync = Program::spawn(&mut sync);
    assert_eq!(sync.wait().code(), Some((!should_connect).into()), "{url}");
    sync.log()
}

fn assert_certificate_cases(fixture: &mut SyncFixture) {
    let require_tls = select_by_engine(fixture, "?sslmode=require", "?ssl-mode=required");
    if fixture.sql.engine != Engine::Mysql {
        // Only MySQL generates a certificate by default.
        assert_same_outcome(fixture, &(fixture.sql.url() + require_tls), &[], false);
    }
    for (certificate, cases) in CERTIFICATE_CASES {
        serve_certificate(fixture, certificate);
        for &(host, mode, ca, should_connect) in *cases {
            let mysql_mode = (mode.replace("require", "required"))
                .replace("-full", "_identity")
                .replace('-', "_");
            let mode_option = select_by_engine(
                fixture,
                format!("sslmode={mode}"),
                format!("ssl-mode={mysql_mode}"),
            );
            let ca_option = select_by_engine(fixture, "sslrootcert", "ssl-ca");
            let mut url = fixture.sql.url().replace("127.0.0.1", host);
            if !mode.is_empty() {
                url += &format!("?{mode_option}");
            }
            if !ca.is_empty() {
                url += &format!("&{ca_option}={ca}.pem");
            }
            let log = assert_same_outcome(fixture, &url, &[], should_connect);
            if !should_connect && !ca.is_empty() {
                assert_contains(&log, "certificate verify failed");
            }
        }
    }
}

#[test]
fn postgresql_verifies_certificates_like_psql() {
    let fixture = &mut start_with_certificates(Engine::Postgres);
    assert_certificate_cases(fixture);
    let url = fixture.sql.url();
    let assert_options = |fixture: &SyncFixture, options: &str, should_connect| {
        assert_same_outcome(fixture, &format!("{url}?{options}"), &[], should_connect);
    };

    serve_certificate(fixture, "address");
    assert_options(fixture, "sslmode=verify-full&sslrootcert=ca.pem", true);
    assert_options(fixture, "sslmode=verify-full&sslrootcert=other.pem", false);
    assert_options(fixture, "sslrootcert=system", true);
    assert_options(fixture, "sslmode=require&sslnegotiation=direct", true);
    assert_options(
        fixture,
        "sslmode=verify-ca&sslrootcert=ca.pem&sslcrl=crl.pem",
        true,
    );

    serve_certificate(fixture, "v1");
    assert_options(fixture, "sslrootcert=system", false);
    assert_options(
        fixture,
        "sslmode=verify-ca&sslrootcert=ca.pem&sslcrl=crl.pem",
        false,
    );
    fs::create_dir(fixture.path(".postgresql")).unwrap();
    let default_ca = fixture.path(".postgresql/root.crt");
    fs::copy(fixture.path("other.pem"), &default_ca).unwrap();
    assert_options(fixture, "sslmode=require", false);
    assert_options(fixture, "sslmode=prefer", true);
    fs::copy(fixture.path("ca.pem"), &default_ca).unwrap();
    assert_options(fixture, "sslmode=verify-ca", true);

    let ca = fixture.path("ca.pem");
    fixture
        .sql
        .query(&format!("ALTER SYSTEM SET ssl_ca_file = '{ca}'"));
    let rules = "hostssl all all all scram-sha-256\n";
    let rules = format!("hostssl all other all trust clientcert=verify-ca\n{rules}");
    fixture.sql.query("CREATE USER other SUPERUSER");
    fs::write(fixture.sql.socket().join("pg_hba.conf"), rules).unwrap();
    fixture.sql.restart();
    assert_options(fixture, "sslmode=allow", true);
    assert_options(fixture, "sslmode=disable", false);
    assert_options(fixture, "user=other", false);
    assert_options(fixture, "user=other&sslcert=v1.pem&sslkey=key.pem", true);
}

#[test]
fn mysql_verifies_certificates_like_its_client() {
    let fixture = &mut start_with_certificates(Engine::Mysql);
    assert_certificate_cases(fixture);

    let [ca, certificate, key] = ["ca.pem", "v1.pem", "key.pem"].map(|name| fixture.path(name));
    fixture.sql.query(&format!(
        "SET GLOBAL ssl_ca = '{ca}', GLOBAL ssl_cert = '{certificate}', GLOBAL ssl_key = '{key}';
         ALTER INSTANCE RELOAD TLS; ALTER USER quota REQUIRE X509"
    ));
    let url = fixture.sql.url();
    assert_same_outcome(fixture, &url, &[], false);
    assert_same_outcome(
        fixture,
        &(url + "?ssl-cert=v1.pem&ssl-key=key.pem"),
        &[],
        true,
    );
}

#[test]
fn mariadb_verifies_certificates_like_mysql_client() {
    assert_certificate_cases(&mut start_with_certificates(Engine::Mariadb));
}

#[test]
fn postgresql_resolves_urls_like_psql() {
    SyncFixture::run_with_shared_database(Engine::Postgres, |fixture| {
        let (port, closed_port) = (fixture.sql.port, find_free_port());
        let silent_server = TcpListener::bind("127.0.0.1:0").unwrap();
        let silent = silent_server.local_addr().unwrap();
        let login = format!("postgres://quota:{}@", Database::PASSWORD);
        let (up, down) = (
            format!("127.0.0.1:{port}"),
            format!("127.0.0.1:{closed_port}"),
        );
        for (rest, should_connect) in [
            (
                format!("{down},{up}/quota?target_session_attrs=primary"),
                true,
            ),
            (format!("{down},[::1]:{port}/quota"), true),
            (format!("{silent},{up}/quota?connect_timeout=2"), true),
            (format!("{down},{down}/quota"), false),
            (format!("{up},127.0.0.1:x/typo"), false),
            (
                format!("/quota?host=127.0.0.1,127.0.0.1&port={closed_port},{port}"),
                true,
            ),
            (
                format!("/quota?host=127.0.0.1&port={closed_port},{port}"),
                false,
            ),
            (format!("db.invalid:{port}/quota?hostaddr=127.0.0.1"), true),
            (format!("{down}?port={port}"), true),
        ] {
            assert_same_outcome(fixture, &format!("{login}{rest}"), &[], should_connect);
        }

        let (socket, port_text) = (fixture.sql.socket().display().to_string(), port.to_string());
        let environment = [("PGHOST", socket.as_str()), ("PGPORT", &port_text)];
        for rest in ["/quota".into(), format!(":{port}/quota")] {
            let log = assert_same_outcome(fixture, &format!("{login}{rest}"), &environment, true);
            assert_contains(&log, &format!("PostgreSQL at {socket}"));
        }

        fixture
            .sql
            .query(r"CREATE USER other SUPERUSER PASSWORD 'a+b:c\'");
        let url = format!("postgres://other@{up}/quota");
        assert_same_outcome(fixture, &format!("{url}?password=a+b:c%5C"), &[], true);
        let lines = format!("*:1:*:*:wrong\n127.0.0.1:{port}:*:other:a+b\\:c\\\\\n");
        fs::write(fixture.path(".pgpass"), lines).unwrap();
        for (mode, should_connect) in [(0o644, false), (0o600, true)] {
            fs::set_permissions(fixture.path(".pgpass"), PermissionsExt::from_mode(mode)).unwrap();
            assert_same_outcome(fixture, &url, &[], should_connect);
        }
    });
}
