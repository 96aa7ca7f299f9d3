//! A fixture with a Redis server, a database with the user's table, and helpers to run the sync.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use redis::cmd;
use tempfile::TempDir;

use crate::idle_database::IdleDatabase;
use crate::{
    Client, Config, Database, Engine, Program, Server, find_free_port, parse_command, run_command,
    workspace_root,
};

pub const TOTAL_USED_QUERY: &str = "SELECT sum(used) FROM quota";
/// An `[[apply]]` config that is equivalent to the sample config.
pub const APPLY_CONFIG: &str = r#"
[[apply]]
accounts = '^quota:remain:(?<user>\d+):(?<type>\d+)$'
sql = "UPDATE quota SET used = used + ? WHERE user_id = ? AND type = ?"
params = ["amount", "user:int", "type:int"]
"#;
pub const OTHER_TABLE_CONFIG: &str = "\n[[table]]\nname = 'other'\naccount = 'other:<id>'\n";
const TABLES: &str = "quota other quota_entries quota_usage quota_schema quota_pruned quota_runs \
                      quota_accounts quota_lives quota_grants quota_corrections quota_shapes \
                      quota_grant_versions quota_imported_ids quota_locks quota_alerts \
                      quota_alert_history";

pub struct SyncFixture {
    pub redis: Server,
    pub sql: Database,
    directory: TempDir,
}

impl SyncFixture {
    pub fn start(engine: Engine) -> Self {
        Self::with_redis(engine, Config::new(""))
    }

    pub fn with_redis(engine: Engine, redis: Config) -> Self {
        Self::new(redis.start(), Database::start(engine))
    }

    /// Runs `scenario` on a database server that tests reuse one at a time, because a server is
    /// slow to initialize. A failed test stops the server, and the next test starts a new one.
    pub fn run_with_shared_database(engine: Engine, scenario: fn(&mut Self)) {
        static IDLE_DATABASES: [Mutex<Option<IdleDatabase>>; 4] = [const { Mutex::new(None) }; 4];
        let mut slot = IDLE_DATABASES[engine as usize]
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let sql = slot
            .take()
            .map_or_else(|| Database::start(engine), IdleDatabase::into_database);
        let mut fixture = Self::new(Server::start(), sql);
        scenario(&mut fixture);
        *slot = IdleDatabase::new(fixture.sql);
    }

    fn new(redis: Server, sql: Database) -> Self {
        let directory = TempDir::new().unwrap();
        let fixture = Self {
            redis,
            sql,
            directory,
        };
        fixture.reset();
        fixture
    }

    /// Deletes all data, recreates the empty `quota` table, and writes the sample config.
    pub fn reset(&self) {
        self.redis.client().assert_replies("FLUSHALL -> OK");
        let drop_statement = |table| format!("DROP TABLE IF EXISTS {table};");
        self.sql.query(&format!(
            "{} CREATE TABLE quota (user_id int, type int, total bigint, used bigint,
                                    PRIMARY KEY (user_id, type))",
            TABLES.split(' ').map(drop_statement).collect::<String>()
        ));
        self.write_config(&read_sample_config());
    }

    /// Writes the config file. For PostgreSQL, each ` ?` becomes a numbered placeholder.
    pub fn write_config(&self, config: &str) {
        let number_placeholders = |line: &str| {
            let part = |(index, part)| {
                if index == 0 {
                    String::from(part)
                } else {
                    format!(" ${index}{part}")
                }
            };
            line.split(" ?").enumerate().map(part).collect::<String>() + "\n"
        };
        let numbered: String = config.lines().map(number_placeholders).collect();
        let is_postgres = self.sql.engine == Engine::Postgres;
        fs::write(
            self.config_path(),
            if is_postgres { &numbered } else { config },
        )
        .unwrap();
    }

    pub fn config_path(&self) -> String {
        self.path("sync.toml")
    }

    pub fn path(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }

    /// Creates a CA and a certificate for 127.0.0.1. Returns the CA, certificate and key paths.
    pub fn create_certificates(&self) -> [String; 3] {
        for arguments in [
            "-subj /CN=ca -keyout ca.key -out ca.pem",
            "-subj /CN=redis -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        ] {
            let request =
                format!("req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 {arguments}");
            run_command(
                Command::new("openssl")
                    .args(request.split_whitespace())
                    .current_dir(&self.directory),
            );
        }
        ["ca.pem", "cert.pem", "key.pem"].map(|name| self.path(name))
    }

    pub fn add_rows(&self, users: Range<u32>) {
        let rows: Vec<_> = users
            .map(|user| format!("({user}, 1, 1000000, 0)"))
            .collect();
        self.sql
            .query(&format!("INSERT INTO quota VALUES {}", rows.join(",")));
    }

    /// Creates for each user a row and an account.
    pub fn add_users(&self, users: Range<u32>) {
        self.add_rows(users.clone());
        open_accounts(&mut self.redis.client(), users);
    }

    /// Creates the table of `OTHER_TABLE_CONFIG`, with one row and the account `other:1`.
    pub fn add_other_table(&self) {
        self.sql.query(
            "CREATE TABLE other (id int PRIMARY KEY, total int, used int);
             INSERT INTO other VALUES (1, 100, 0)",
        );
        self.load_account("other:1", 100, 0);
    }

    /// Drops the index on time, and inserts `entry_count` entries of 0 with random ids, a millisecond
    /// apart from the start of 2026. Every tenth belongs to `key`.
    pub fn replace_index_with_entries(&self, key: &str, entry_count: u32) {
        let (table_clause, id, time) = match self.sql.engine {
            Engine::Postgres => (
                "",
                "md5(n::text)",
                "timestamptz '2026-01-01Z' + n * interval '1 ms'",
            ),
            Engine::Sqlite => (
                "",
                "hex(randomblob(16))",
                "strftime('%Y-%m-%d %H:%M:%f', 1767225600 + n / 1000.0, 'unixepoch')",
            ),
            _ => (
                "ON quota_entries",
                "hex(random_bytes(16))",
                "TIMESTAMP '2026-01-01 00:00:00' + INTERVAL n * 1000 MICROSECOND",
            ),
        };
        let digit_count = (entry_count - 1).ilog10() + 1;
        let digits =
            Vec::from_iter((0..10).map(|digit| format!("SELECT {digit} AS d"))).join(" UNION ALL ");
        let tables =
            Vec::from_iter((0..digit_count).map(|index| format!("({digits}) AS t{index}")));
        let terms = Vec::from_iter(
            (0..digit_count).map(|index| format!("t{index}.d * {}", 10_u32.pow(index))),
        );
        let other_key = match self.sql.engine {
            Engine::Sqlite => "'other:' || (n % 1000)",
            _ => "concat('other:', n % 1000)",
        };
        self.sql.query(&format!(
            r#"DROP INDEX quota_entries_by_time {table_clause};
               INSERT INTO quota_entries (account, kind, request_id, amount, at, parts, labels)
               SELECT CASE WHEN n % 10 = 0 THEN '{key}' ELSE {other_key} END, 'charge', {id}, 0, {time},
                      '[["quota",0,0]]', '{{"model":"large"}}'
               FROM (SELECT {} AS n FROM {}) AS numbers WHERE n < {entry_count}"#,
            terms.join(" + "),
            tables.join(", ")
        ));
    }

    pub fn load_account(&self, key: &str, total: i64, used: i64) {
        let request = cmd("QUOTA.LOAD").arg((key, total, used)).take();
        let reply = self.redis.client().send(&request);
        assert_eq!(reply, format!("0 {}", total - used));
    }

    pub fn charge_users(&self, users: Range<u32>, ids: Range<u32>) {
        charge_accounts(&mut self.redis.client(), users, ids);
    }

    pub fn start_sync(&self, extra_args: &[&str]) -> Program {
        self.start_sync_with_urls(
            &format_redis_url(self.redis.port),
            &self.sql.url(),
            extra_args,
        )
    }

    pub fn start_sync_with_urls(
        &self,
        redis_url: &str,
        sql_url: &str,
        extra_args: &[&str],
    ) -> Program {
        Program::start_sync(
            redis_url,
            sql_url,
            &[&["--config", &self.config_path()], extra_args].concat(),
        )
    }

    /// Starts `audit` or `restore`. `arguments` is the subcommand and its options, space-separated.
    pub fn start_subcommand(&self, redis_url: &str, arguments: &str) -> Program {
        let connection_args = [
            "--redis",
            redis_url,
            "--sql",
            &self.sql.url(),
            "--config",
            &self.config_path(),
        ];
        Program::start(arguments.split(' ').chain(connection_args))
    }

    /// Runs a subcommand, asserts its exit code, and returns its log.
    #[track_caller]
    pub fn run_subcommand(&self, arguments: &str, exit_code: i32) -> String {
        self.start_subcommand(&format_redis_url(self.redis.port), arguments)
            .expect_exit_code(exit_code)
    }

    /// Writes the sample config with `unmatched = 'store'`.
    pub fn write_store_unmatched_config(&self) {
        self.write_config(&format!("unmatched = 'store'\n{}", read_sample_config()));
    }

    /// Starts a sync with `--listen`, and returns it with its HTTP port.
    pub fn start_sync_with_metrics(&self) -> (Program, u16) {
        let port = find_free_port();
        let sync = self.start_sync(&["--listen", &format!("127.0.0.1:{port}")]);
        sync.wait_for_log("syncing");
        (sync, port)
    }

    /// Starts `sync --drain` with `sql_url` as the database URL.
    pub fn start_drain_to(&self, sql_url: &str) -> Program {
        self.start_sync_with_urls(&format_redis_url(self.redis.port), sql_url, &["--drain"])
    }

    /// Runs `sync --drain`, asserts its exit code, and returns its log.
    #[track_caller]
    pub fn run_drain(&self, exit_code: i32) -> String {
        self.start_sync(&["--drain"]).expect_exit_code(exit_code)
    }

    /// Asserts that exactly `user_count` users have usage, each `charge_count`, in all three tables.
    #[track_caller]
    pub fn assert_usage_totals(&self, user_count: u32, charge_count: u32) {
        let expected = format!("{user_count}|{charge_count}|{charge_count}");
        for (table, column) in [
            ("quota WHERE used <> 0", "used"),
            ("quota_usage", "used"),
            (
                "(SELECT sum(amount) AS n FROM quota_entries GROUP BY account) AS sums",
                "n",
            ),
        ] {
            let query = format!("SELECT count(*), min({column}), max({column}) FROM {table}");
            assert_eq!(self.sql.query(&query), expected, "{table}");
        }
    }

    /// Counts unacknowledged journal entries of every kind, including one per created grant.
    pub fn get_pending_entry_count(&self) -> i64 {
        self.redis
            .client()
            .get_info_integer("quota_entries_waiting")
    }
}

pub fn read_sample_config() -> String {
    fs::read_to_string(workspace_root().join("packaging/sync.toml")).unwrap()
}

/// Returns the remainder of the line of docs/sync.md that starts with `prefix`.
pub fn read_manual_line(prefix: &str) -> String {
    let manual = fs::read_to_string(workspace_root().join("docs/sync.md")).unwrap();
    manual
        .lines()
        .find_map(|line| line.strip_prefix(prefix))
        .expect(prefix)
        .into()
}

pub fn format_redis_url(port: u16) -> String {
    format!("redis://127.0.0.1:{port}")
}

/// Returns the status code and body of the response.
pub fn http_get(port: u16, path: &str) -> (u16, String) {
    let mut server = TcpStream::connect(("127.0.0.1", port)).unwrap();
    write!(server, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    let reply = io::read_to_string(server).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    let status = head.split(' ').nth(1).unwrap();
    (status.parse().unwrap(), body.into())
}

pub fn account_key(user: u32) -> String {
    format!("quota:remain:{user}:1")
}

pub fn open_accounts(redis: &mut Client, users: Range<u32>) {
    let lines = users.map(account_key).flat_map(|key| {
        [
            format!("QUOTA.OPEN {key} JOURNAL"),
            format!("QUOTA.GRANT {key} quota 1000000"),
        ]
    });
    assert_accepted(redis, lines);
}

/// Charges each user 1 unit per request id in `ids`.
pub fn charge_accounts(redis: &mut Client, users: Range<u32>, ids: Range<u32>) {
    let line = |user, id| format!("QUOTA.CHARGE {} 1 r{id}", account_key(user));
    assert_accepted(
        redis,
        ids.flat_map(|id| users.clone().map(move |user| line(user, id))),
    );
}

/// Pipelines the commands in `lines`, and asserts that each reply has status 0.
#[track_caller]
pub fn assert_accepted(redis: &mut Client, lines: impl IntoIterator<Item = String>) {
    for reply in redis.pipeline(lines.into_iter().map(|line| parse_command(&line))) {
        assert!(reply.starts_with("0 "), "{reply}");
    }
}

#[track_caller]
pub fn assert_contains(log: &str, text: &str) {
    assert!(log.contains(text), "expected {text:?} in:\n{log}");
}

/// A persistent SQL connection that simulates the user's application.
pub struct SqlSession(Child);

impl SqlSession {
    pub fn open(fixture: &SyncFixture) -> Self {
        Self(
            fixture
                .sql
                .client()
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    pub fn execute(&mut self, statements: &str) {
        writeln!(
            self.0.stdin.as_mut().unwrap(),
            "{statements}; SELECT 'done';"
        )
        .unwrap();
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert_eq!(line, "done\n", "{statements}");
    }
}

impl Drop for SqlSession {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// Returns `postgres` for PostgreSQL, and `mysql` for any other engine.
pub fn select_by_engine<T>(fixture: &SyncFixture, postgres: T, mysql: T) -> T {
    if fixture.sql.engine == Engine::Postgres {
        postgres
    } else {
        mysql
    }
}
