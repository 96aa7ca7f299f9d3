//! Runs the Go example's HTTP service, and sends it requests.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use tempfile::TempDir;
use test_support::{Database, Program, Server, TEST_TIMEOUT, find_free_port, run_command};

use crate::{format_addresses, format_dsn};

pub struct Service {
    pub port: u16,
    command: Command,
    process: Program,
    _directory: TempDir,
}

#[derive(Debug, PartialEq)]
pub enum Response {
    /// Contains the available amount.
    Accepted(i64),
    Rejected,
    /// The outcome is unknown for this reason, so the request must be retried.
    Unknown(String),
}

impl Service {
    pub fn start(nodes: &[Server], database: &Database, flags: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let binary = directory.path().join("service");
        let build = ["build", "-C", "examples/go/service", "-o"];
        run_command(Command::new("go").args(build).arg(&binary));

        let port = find_free_port();
        let mut command = Command::new(binary);
        command.arg(format!("-listen=127.0.0.1:{port}"));
        command.args(flags.split(' '));
        command.env("REDIS_NODES", format_addresses(nodes));
        command.env("MYSQL_DSN", format_dsn(database));
        Self {
            port,
            process: Program::spawn(&mut command),
            command,
            _directory: directory,
        }
    }

    /// Kills and restarts the service.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Program::spawn(&mut self.command);
    }
}

pub fn send_post(port: u16, path: &str) -> Response {
    let reply = send_http_request(port, path).unwrap_or_default();
    match (reply.split(' ').nth(1), reply.lines().last()) {
        (Some("200"), Some(body)) => Response::Accepted(body.parse().unwrap()),
        (Some("402"), _) => Response::Rejected,
        (Some("503") | None, reason) => Response::Unknown(reason.unwrap_or_default().into()),
        _ => panic!("{reply}"),
    }
}

fn send_http_request(port: u16, path: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(TEST_TIMEOUT))?;
    stream.write_all(format!("POST {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).map(|_| reply)
}
