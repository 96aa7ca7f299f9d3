//! Runs the `redis-quota` program.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::{env, fs};

use tempfile::NamedTempFile;

use super::wait_until;

/// Returns the root directory of the Cargo workspace.
pub fn workspace_root() -> &'static Path {
    let mut ancestors = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    ancestors
        .find(|directory| directory.join("Cargo.lock").exists())
        .unwrap()
}

/// Sends a signal, such as `TERM`, to a child that has not been waited for.
pub fn send_signal(process: &Child, name: &str) {
    Command::new("sh")
        .arg("-c")
        .arg(format!("kill -{name} {}", process.id()))
        .status()
        .unwrap();
}

/// A running program. Dropping it kills it.
pub struct Program {
    process: Child,
    log: NamedTempFile,
}

impl Program {
    /// Returns a command for `QUOTA_PROGRAM` (default: the debug build), without inherited URLs.
    pub fn command() -> Command {
        let default_path = || workspace_root().join("target/debug/redis-quota");
        let mut command =
            Command::new(env::var_os("QUOTA_PROGRAM").map_or_else(default_path, PathBuf::from));
        command.env_remove("REDIS_URL").env_remove("DATABASE_URL");
        command
    }

    pub fn start(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self::spawn(Self::command().args(args))
    }

    /// Starts `redis-quota sync`, which exits if Redis or the database is unreachable at startup.
    pub fn start_sync(redis_url: &str, sql_url: &str, extra_args: &[&str]) -> Self {
        Self::start(
            ["sync", "--redis", redis_url, "--sql", sql_url]
                .iter()
                .chain(extra_args),
        )
    }

    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        let process = command
            .stdin(Stdio::null())
            .stdout(output())
            .stderr(output())
            .spawn();
        let process = process.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { process, log }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Returns the combined stdout and stderr so far.
    /// Returns `None` once the process has exited.
    pub fn read_peak_megabytes(&self) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).ok()?;
        let mut lines = status.lines();
        let peak = lines.find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
        Some(peak.trim().parse::<u64>().ok()? / 1024)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the program logs {text:?}"), || {
            self.log().contains(text)
        });
    }

    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    /// Waits for the process to exit.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the program exits", || !self.is_running());
        self.process.wait().unwrap()
    }

    /// Waits for the process to exit, asserts its exit code, and returns its log.
    #[track_caller]
    pub fn expect_exit_code(mut self, code: i32) -> String {
        assert_eq!(self.wait().code(), Some(code));
        self.log()
    }

    pub fn signal(&mut self, name: &str) {
        assert!(self.is_running());
        send_signal(&self.process, name);
    }

    /// Sends SIGTERM, and waits for the process to exit.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal("TERM");
        self.wait()
    }

    /// Sends SIGKILL, and reaps the process.
    pub fn kill(&mut self) {
        self.process
            .kill()
            .and_then(|()| self.process.wait())
            .unwrap();
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("Log of redis-quota:\n{}", self.log());
        }
        self.kill();
    }
}
