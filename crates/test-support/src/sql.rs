//! Real SQL databases, queried through their command-line clients.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::program::{send_signal, workspace_root};
use super::server::find_free_port;
use super::{run_command, wait_until};

const NOBODY_UID: u32 = 65_534;
const MYSQL_CLIENT_OPTIONS: &str =
    "--no-defaults,-BNrn,-uroot,-Sdata/socket,--default-character-set=utf8mb4";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Sqlite,
    Postgres,
    Mysql,
    Mariadb,
}

/// An empty database named `quota`, with the default, durable settings. Dropping it stops it.
pub struct Database {
    pub engine: Engine,
    pub port: u16,
    directory: TempDir,
    process: Option<Child>,
    /// Extra command-line arguments for the server.
    options: Vec<String>,
}

impl Database {
    /// The password of the user `quota`, which `url` logs in as.
    pub const PASSWORD: &str = "sql-secret";

    pub fn start(engine: Engine) -> Self {
        let directory = TempDir::new().unwrap();
        let mut database = Self {
            engine,
            port: find_free_port(),
            directory,
            process: None,
            options: Vec::new(),
        };
        let password = Self::PASSWORD;
        match engine {
            Engine::Sqlite => {}
            Engine::Postgres => {
                if database.runs_as_root() {
                    chown(
                        database.directory.path(),
                        Some(NOBODY_UID),
                        Some(NOBODY_UID),
                    )
                    .unwrap();
                }
                fs::write(database.path("password"), password).unwrap();
                let options = "-D data -U quota -A scram-sha-256 --pwfile password -E UTF8 -N";
                run_command(
                    database
                        .postgres_command("initdb")
                        .args(options.split(' '))
                        .arg("--no-locale"),
                );
                database.restart();
                database
                    .run_sql_client("postgres", "CREATE DATABASE quota")
                    .unwrap();
            }
            Engine::Mysql | Engine::Mariadb => {
                run_command(&mut database.mysql_install_command());
                database.restart();
                let setup = format!(
                    "CREATE DATABASE quota; CREATE USER quota IDENTIFIED BY '{password}';
                     GRANT ALL ON quota.* TO quota"
                );
                database.run_sql_client("mysql", &setup).unwrap();
            }
        }
        database
    }

    pub fn url(&self) -> String {
        let location = format!("quota:{}@127.0.0.1:{}/quota", Self::PASSWORD, self.port);
        match self.engine {
            Engine::Sqlite => format!("sqlite://{}?mode=rwc", self.path("quota").display()),
            Engine::Postgres => format!("postgres://{location}"),
            Engine::Mysql | Engine::Mariadb => format!("mysql://{location}"),
        }
    }

    /// Returns the URL for a proxy or connection pooler on `port`.
    pub fn url_with_port(&self, port: u16) -> String {
        let server_port = format!(":{}/", self.port);
        self.url().replace(&server_port, &format!(":{port}/"))
    }

    /// Returns MySQL's Unix socket path, or PostgreSQL's socket directory.
    pub fn socket(&self) -> PathBuf {
        match self.engine {
            Engine::Postgres => self.path("data"),
            _ => self.path("data/socket"),
        }
    }

    /// Runs `sql`, and returns one line per row, with `|` between columns.
    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        self.try_query(sql)
            .unwrap_or_else(|error| panic!("{sql}\n{error}"))
    }

    pub fn try_query(&self, sql: &str) -> Result<String, String> {
        self.run_sql_client("quota", sql)
    }

    /// Polls `sql` until it returns `rows`. Errors, such as a missing table, are retried.
    #[track_caller]
    pub fn wait_for_rows(&self, sql: &str, rows: &str) {
        wait_until(&format!("{sql} returns {rows}"), || {
            self.try_query(sql).as_deref() == Ok(rows)
        });
    }

    /// Returns a command for the database's CLI client, which reads statements from stdin.
    pub fn client(&self) -> Command {
        self.client_command("quota")
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into_owned()
    }

    /// Stops the server abruptly, to simulate a crash. Does nothing for SQLite.
    pub fn kill(&mut self) {
        let Some(mut process) = self.process.take() else {
            return;
        };
        send_signal(&process, self.kill_signal());
        process.wait().unwrap();
    }

    /// SIGQUIT stops PostgreSQL and its child processes without a checkpoint.
    pub(crate) fn kill_signal(&self) -> &'static str {
        if self.engine == Engine::Postgres {
            "QUIT"
        } else {
            "KILL"
        }
    }

    /// Returns the server's process id, if it is running with its default options.
    pub(crate) fn reusable_process_id(&self) -> Option<u32> {
        self.process
            .as_ref()
            .filter(|_| self.options.is_empty())
            .map(Child::id)
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Kills the server if it runs, and starts it on the same port and data directory.
    pub fn restart(&mut self) {
        self.kill();
        let (mut server, options, system_database) = match self.engine {
            Engine::Sqlite => return,
            Engine::Postgres => (
                self.postgres_command("postgres"),
                "-D data -h 127.0.0.1,::1 -k .",
                "postgres",
            ),
            Engine::Mysql => (
                self.mysqld_command(),
                "--bind-address=127.0.0.1,::1 --socket=socket --mysqlx=OFF",
                "mysql",
            ),
            Engine::Mariadb => (
                self.mysqld_command(),
                "--bind-address=127.0.0.1,::1 --socket=socket --skip-name-resolve",
                "mysql",
            ),
        };
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path("log"))
            .unwrap();
        server
            .args(options.split(' '))
            .args(&self.options)
            .arg(format!("--port={}", self.port));
        self.process = Some(server.stdout(Stdio::null()).stderr(log).spawn().unwrap());
        wait_until("the database accepts queries", || {
            let exit = self.process.as_mut().unwrap().try_wait().unwrap();
            assert!(exit.is_none(), "the database did not start");
            self.run_sql_client(system_database, "SELECT 1").is_ok()
        });
    }

    /// Restarts the server with this certificate and key.
    pub fn enable_tls(&mut self, certificate: &str, key: &str) {
        self.options = match self.engine {
            Engine::Postgres => vec![
                "--ssl=on".into(),
                format!("--ssl_cert_file={certificate}"),
                format!("--ssl_key_file={key}"),
            ],
            _ => vec![
                format!("--ssl-cert={certificate}"),
                format!("--ssl-key={key}"),
            ],
        };
        self.restart();
    }

    fn run_sql_client(&self, name: &str, sql: &str) -> Result<String, String> {
        let mut input = tempfile::tempfile().unwrap();
        writeln!(input, "{sql};")
            .and_then(|()| input.rewind())
            .unwrap();
        let mut client = self.client_command(name);
        let output = client.stdin(input).output();
        let output = output.unwrap_or_else(|error| panic!("cannot run {client:?}: {error}"));
        let text = |bytes| {
            String::from_utf8_lossy(bytes)
                .trim_end_matches('\n')
                .replace('\t', "|")
        };
        if output.status.success() {
            Ok(text(&output.stdout))
        } else {
            Err(text(&output.stderr))
        }
    }

    fn client_command(&self, name: &str) -> Command {
        let (program, options) = match self.engine {
            Engine::Sqlite => (
                "sqlite3".into(),
                "-init,/dev/null,-bail,-cmd,.timeout 60000".into(),
            ),
            Engine::Postgres => (
                resolve_installed_path("postgresql/bin/psql"),
                format!(
                    "-XAtq,-vON_ERROR_STOP=1,-h127.0.0.1,-p{},-Uquota",
                    self.port
                ),
            ),
            Engine::Mysql => (
                resolve_installed_path("mysql/bin/mysql"),
                MYSQL_CLIENT_OPTIONS.into(),
            ),
            Engine::Mariadb => ("mariadb".into(), MYSQL_CLIENT_OPTIONS.into()),
        };
        let mut client = Command::new(program);
        client.args(options.split(',')).arg(name);
        client
            .env("PGPASSWORD", Self::PASSWORD)
            .current_dir(&self.directory);
        client
    }

    fn mysqld_command(&self) -> Command {
        self.mysql_base_command(match self.engine {
            Engine::Mariadb => "/usr/sbin/mariadbd".into(),
            _ => resolve_installed_path("mysql/bin/mysqld"),
        })
    }

    fn mysql_install_command(&self) -> Command {
        let (mut installer, options) = match self.engine {
            Engine::Mariadb => (
                self.mysql_base_command("mariadb-install-db".into()),
                "--auth-root-authentication-method=normal --skip-test-db",
            ),
            _ => (self.mysqld_command(), "--initialize-insecure"),
        };
        installer.args(options.split(' '));
        installer
    }

    fn mysql_base_command(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command
            .arg("--no-defaults")
            .arg(format!("--datadir={}", self.path("data").display()));
        // MariaDB deletes the temporary tables of any other server that shares its TMPDIR.
        command.env("TMPDIR", self.directory.path());
        command.args(self.runs_as_root().then_some("--user=root"));
        command
    }

    fn postgres_command(&self, program: &str) -> Command {
        self.unprivileged_command(resolve_installed_path("postgresql/bin").join(program))
    }

    /// PostgreSQL does not run as root, so root runs it as `nobody`, with access to the checkout.
    fn unprivileged_command(&self, program: PathBuf) -> Command {
        let mut command = Command::new("setpriv");
        if self.runs_as_root() {
            command.args([
                format!("--reuid={NOBODY_UID}"),
                format!("--regid={NOBODY_UID}"),
            ]);
            command.args(["--clear-groups", "--securebits=+no_setuid_fixup"]);
            command.args(["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]);
        }
        command.arg(program).current_dir(&self.directory);
        command
    }

    fn runs_as_root(&self) -> bool {
        fs::metadata("/proc/self").unwrap().uid() == 0
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("Log of {:?}:\n{}", self.engine, self.log());
        }
        self.kill();
    }
}

/// PgBouncer in transaction mode. It assigns three server connections round-robin, so a client that
/// relies on session state fails.
pub struct PgBouncer {
    pub port: u16,
    process: Child,
}

impl PgBouncer {
    pub fn start(postgres: &Database) -> Self {
        let port = find_free_port();
        let config = format!(
            "[databases]\nquota = host=127.0.0.1 port={}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n\
             min_pool_size = 3\ndefault_pool_size = 3\nserver_round_robin = 1\n",
            postgres.port
        );
        fs::write(postgres.path("pgbouncer.ini"), config).unwrap();
        let users = format!("\"quota\" \"{}\"\n", Database::PASSWORD);
        fs::write(postgres.path("users"), users).unwrap();
        let mut command = postgres.unprivileged_command("/usr/sbin/pgbouncer".into());
        let process = command.args(["-q", "pgbouncer.ini"]).spawn().unwrap();
        let pooler = Self { port, process };
        wait_until("PgBouncer listens", || {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        pooler
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Resolves `path` in `.servers`, where the Makefile's `$(DATABASES)` installs the servers.
fn resolve_installed_path(path: &str) -> PathBuf {
    workspace_root().join(".servers").join(path)
}
