//! Keeps a database server running between tests.

use std::process::{Child, Command, Stdio};

use crate::Database;

/// `read` returns when the test process exits and so closes the pipe. The delay lets the server
/// exit before its files are deleted.
const WATCHDOG_SCRIPT: &str = r#"read -r line; kill -s "$1" "$2"; sleep 1; rm -rf "$3""#;

/// A server that no test is using. It is stored in a static, which is never dropped, so a watchdog
/// process stops the server when the test process exits.
pub struct IdleDatabase {
    database: Database,
    watchdog: Child,
}

impl IdleDatabase {
    /// Drops `database` and returns `None` if it cannot be reused.
    pub fn new(database: Database) -> Option<Self> {
        let process_id = database.reusable_process_id()?;
        let watchdog = Command::new("sh")
            .args(["-c", WATCHDOG_SCRIPT, "watchdog", database.kill_signal()])
            .arg(process_id.to_string())
            .arg(database.directory())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Some(Self { database, watchdog })
    }

    /// Stops the watchdog. The returned `Database` stops the server when it is dropped.
    pub fn into_database(mut self) -> Database {
        self.watchdog.kill().unwrap();
        self.watchdog.wait().unwrap();
        self.database
    }
}
