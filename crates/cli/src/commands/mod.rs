//! The subcommands, each in a module of its own.

mod audit;
mod database_guard;
mod key_patterns;
mod migrate;
mod restore;
mod scan;
mod show;
mod sync;
mod target;

use std::io::{self, ErrorKind, Write};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::telemetry::LogOptions;
use crate::urls::redact_credentials;

const PROGRAM_NAME: &str = "redis-quota";
const EXAMPLES: &str = "\
Examples, with REDIS_URL and DATABASE_URL set:
  redis-quota show user:7 --since 2d --config sync.toml
  redis-quota sync --config sync.toml
  redis-quota audit 'user:*' --config sync.toml";

/// Tools for the accounts of the redis-quota module
#[derive(Parser)]
#[command(name = PROGRAM_NAME, version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    log: LogOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Explain what one account has available, and list its history
    Show(show::Options),
    /// Store the accounts' journals in a SQL database, and reconcile Redis with it
    Sync(sync::Options),
    /// List the accounts on which Redis and SQL disagree
    Audit(audit::Options),
    /// List, recreate or close the accounts that SQL has and Redis lacks
    Restore(restore::Options),
    /// Print the completion script for a shell
    Completions { shell: Shell },
    /// Only for data of version 0.1.0: convert its balances, holds and tickets to accounts
    Migrate(migrate::Options),
}

impl Arguments {
    /// Parses the process's arguments. A usage error is printed without credentials.
    pub fn parse_or_exit() -> Self {
        Self::try_parse().unwrap_or_else(|error| {
            if error.use_stderr() {
                eprint!("{}", redact_credentials(&error.to_string()));
                std::process::exit(error.exit_code());
            }
            error.exit()
        })
    }

    pub fn run(self) -> Result<()> {
        self.log.install_logger();
        match self.command {
            Command::Show(options) => show::run(&options).or_else(ignore_broken_pipe),
            Command::Sync(options) => sync::run(options),
            Command::Audit(options) => audit::run(&options),
            Command::Restore(options) => restore::run(&options),
            Command::Completions { shell } => print_completions(shell).or_else(ignore_broken_pipe),
            Command::Migrate(options) => migrate::run(&options),
        }
    }
}

fn print_completions(shell: Shell) -> Result<()> {
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), PROGRAM_NAME, &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// A reader such as `head` may close the pipe once it has enough.
fn ignore_broken_pipe(error: anyhow::Error) -> Result<()> {
    match error.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::BrokenPipe) => Ok(()),
        _ => Err(error),
    }
}
