//! A Redis or Valkey server process and its configuration.

use std::ffi::OsString;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs};

use tempfile::TempDir;

use super::{Client, wait_until};

/// Returns the most recently built module of the test executable's profile. Cargo writes each build
/// unit to `build/PACKAGE/HASH/out`, and `cargo test` does not link the library anywhere else.
fn find_built_module() -> PathBuf {
    let name = format!("libredis_quota{}", env::consts::DLL_SUFFIX);
    let executable = env::current_exe().unwrap();
    let build_directory = executable.ancestors().nth(4).unwrap();
    let units = fs::read_dir(build_directory.join("redis-quota"))
        .into_iter()
        .flatten();
    units
        .map(|unit| unit.unwrap().path().join("out").join(&name))
        .filter(|path| path.exists())
        .max_by_key(|path| path.metadata().unwrap().modified().unwrap())
        .unwrap_or_else(|| {
            panic!("no {name} in {build_directory:?}: build it, or set QUOTA_MODULE")
        })
}

/// Returns `QUOTA_MODULE`, or by default the module that Cargo built for the tests.
pub fn module_path() -> PathBuf {
    let path = env::var_os("QUOTA_MODULE").map_or_else(find_built_module, PathBuf::from);
    path.canonicalize()
        .unwrap_or_else(|error| panic!("no module at {path:?}: {error}"))
}

#[derive(Clone)]
pub struct Config {
    pub binary: String,
    pub module: Option<PathBuf>,
    /// Arguments of `loadmodule`, after the module's path.
    pub module_args: String,
    /// Lines of `redis.conf`.
    pub lines: String,
    /// Command-line arguments, after the config file.
    pub args: Vec<String>,
    pub env: Vec<(&'static str, OsString)>,
}

impl Config {
    /// Configures `REDIS_SERVER` (default: `redis-server`) with the module. The `redis.conf` lines in
    /// `QUOTA_TEST_CONFIG` come first, so `lines` overrides them. The module's arguments are
    /// `QUOTA_TEST_MODULE_ARGS`.
    pub fn new(lines: &str) -> Self {
        let binary = env::var("REDIS_SERVER").unwrap_or("redis-server".into());
        let extra = env::var("QUOTA_TEST_CONFIG").unwrap_or_default();
        let lines =
            format!("enable-debug-command yes\nenable-module-command yes\n{extra}\n{lines}");
        Self {
            binary,
            module: Some(module_path()),
            module_args: env::var("QUOTA_TEST_MODULE_ARGS").unwrap_or_default(),
            lines,
            args: Vec::new(),
            env: Vec::new(),
        }
    }

    pub fn without_module(self) -> Self {
        Self {
            module: None,
            ..self
        }
    }

    /// Enables cluster mode, with the cluster bus on the loopback port `bus_port`.
    pub fn with_cluster_bus(mut self, bus_port: u16) -> Self {
        // Redis 8.12 requires this setting for a bus without TLS, and older servers reject its name.
        const PROTECTED_MODE: &str = "cluster-bus-port-protected-mode";
        let probe = Self {
            binary: self.binary.clone(),
            ..Self::new("").without_module()
        };
        let reply = probe
            .start()
            .client()
            .call(&format!("CONFIG GET {PROTECTED_MODE}"));
        if reply.ends_with("yes") {
            self.lines += &format!("\n{PROTECTED_MODE} no");
        }
        self.lines += &format!("\ncluster-enabled yes\ncluster-port {bus_port}");
        self
    }

    pub fn start(self) -> Server {
        self.try_start()
            .unwrap_or_else(|log| panic!("the server did not start:\n{log}"))
    }

    /// Returns the log as the error if the server exits during startup.
    pub fn try_start(self) -> Result<Server, String> {
        let directory = TempDir::new().unwrap();
        let mut server = Server {
            config: self,
            port: find_free_port(),
            directory,
            process: None,
        };
        server.try_spawn().map(|()| server)
    }
}

/// A server on a loopback port with its own temporary directory. Dropping it stops it.
pub struct Server {
    pub config: Config,
    pub port: u16,
    directory: TempDir,
    process: Option<Child>,
}

impl Server {
    pub fn start() -> Self {
        Config::new("").start()
    }

    /// Starts a replica of this server, and waits until it receives the replication stream.
    pub fn add_replica(&self, mut config: Config) -> Self {
        config.lines += &format!("\nreplicaof 127.0.0.1 {}", self.port);
        let replica = config.start();
        replica.wait_for_replication_from(self);
        replica
    }

    /// Waits until this replica receives the replication stream of `source`.
    pub fn wait_for_replication_from(&self, source: &Self) {
        let (mut primary, mut client) = (source.client(), self.client());
        wait_until("the replication link is up", || {
            client.get_info_field("master_link_status") == "up"
        });
        // Redis 8 streams before it has reaped the child that sent the RDB file, and rejects SAVE until then.
        wait_until("the RDB transfer is complete", || {
            primary.get_info_integer("rdb_bgsave_in_progress") == 0
        });
        // The stream starts only after the replica's first acknowledgement.
        primary.call("PUBLISH linked yes");
        self.wait_for_offset_of(source);
    }

    pub fn wait_for_offset_of(&self, primary: &Self) {
        let (target_offset, mut client) = (
            primary.client().get_info_integer("master_repl_offset"),
            self.client(),
        );
        wait_until("the replica has caught up", || {
            client.get_info_integer("master_repl_offset") >= target_offset
        });
    }

    /// Waits until this replica has the digest of `primary`, which may free expired state at any time.
    pub fn wait_for_digest_of(&self, primary: &Self) {
        let mut clients = [self.client(), primary.client()];
        wait_until("the replica has the primary's digest", || {
            self.wait_for_offset_of(primary);
            let [replica_digest, primary_digest] =
                clients.each_mut().map(|client| client.call("DEBUG DIGEST"));
            replica_digest == primary_digest
        });
    }

    pub fn client(&self) -> Client {
        Client::connect(self.port).unwrap_or_else(|error| panic!("{error}:\n{}", self.log()))
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory().join("log")).unwrap_or_default())
            .into_owned()
    }

    /// Waits for the server to exit.
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        let process = self.process.as_mut().unwrap();
        wait_until("the server exits", || process.try_wait().unwrap().is_some());
        process.wait().unwrap()
    }

    /// Sends SIGKILL, and reaps the process.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    /// Kills the server if it runs, and starts it on the same port and directory.
    pub fn restart(&mut self) {
        self.kill();
        self.try_spawn()
            .unwrap_or_else(|log| panic!("the server did not restart:\n{log}"));
    }

    fn try_spawn(&mut self) -> Result<(), String> {
        let Config {
            binary,
            module,
            module_args,
            lines,
            args,
            env,
        } = &self.config;
        let (port, directory) = (self.port, self.directory().display());
        let mut conf = format!(
            "bind 127.0.0.1\nport {port}\ndir \"{directory}\"\nlogfile log\nsave \"\"\n\
             repl-diskless-sync-delay 0\n{lines}\n"
        );
        if let Some(module) = module {
            conf += &format!("loadmodule \"{}\" {module_args}\n", module.display());
        }
        let conf_path = self.directory().join("redis.conf");
        fs::write(&conf_path, conf).unwrap();
        let process = Command::new(binary)
            .arg(conf_path)
            .args(args)
            .envs(env.iter().cloned())
            .stdout(Stdio::null())
            .spawn();
        let process = process.unwrap_or_else(|error| panic!("cannot run {binary}: {error}"));
        let process = self.process.insert(process);

        let mut has_exited = false;
        wait_until("the server accepts commands", || {
            has_exited = process.try_wait().unwrap().is_some();
            has_exited || Client::connect(port).is_ok_and(|mut client| client.is_ready())
        });
        if has_exited { Err(self.log()) } else { Ok(()) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("Log of the server on port {}:\n{}", self.port, self.log());
        }
        self.kill();
    }
}

/// Returns an unused port below the ephemeral range, so that it stays free across a restart.
pub fn find_free_port() -> u16 {
    static ATTEMPT_COUNT: AtomicU32 = AtomicU32::new(0);
    let next = || {
        std::process::id()
            .wrapping_mul(997)
            .wrapping_add(ATTEMPT_COUNT.fetch_add(1, Ordering::Relaxed))
    };
    std::iter::repeat_with(|| 10_000 + (next() % 20_000) as u16)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}
