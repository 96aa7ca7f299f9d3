//! The endpoint, credentials and options of a database, parsed from its URL.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use sqlx::sqlite::SqliteConnectOptions;

use super::{mysql, postgres, sqlite};
use crate::urls::{self, Settings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Address {
    pub(super) server: Server,
    /// For each host.
    pub(super) connect_timeout: Duration,
    pub(super) is_read_only: bool,
}

#[derive(Clone)]
pub(super) enum Server {
    Postgres(Box<postgres::Options>),
    Mysql(Box<mysql::Options>),
    Sqlite(Box<SqliteConnectOptions>),
}

impl Address {
    /// Errors never quote the URL, which may contain a password.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let scheme = text.split_once(':').unwrap_or_default().0;
        let mut connect_timeout = CONNECT_TIMEOUT;
        let server = match scheme.to_ascii_lowercase().as_str() {
            "postgres" | "postgresql" => {
                let mut settings = postgres::parse_settings(text)?;
                connect_timeout = take_connect_timeout(&mut settings)?;
                Server::Postgres(postgres::build_options(settings)?.into())
            }
            "mysql" | "mariadb" => {
                let url = urls::parse(text, mysql::OPTIONS)?;
                let mut settings = url.query_pairs().into_owned().collect();
                connect_timeout = take_connect_timeout(&mut settings)?;
                Server::Mysql(mysql::parse_options(&url, &settings)?.into())
            }
            "sqlite" => Server::Sqlite(sqlite::parse_options(text)?.into()),
            _ => bail!("the URL must start with postgres://, mysql:// or sqlite:"),
        };
        Ok(Self {
            server,
            connect_timeout,
            is_read_only: false,
        })
    }

    /// See [`SqlConnection::is_read_only`](super::SqlConnection::is_read_only).
    pub fn set_read_only(&mut self) {
        self.is_read_only = true;
        if let Server::Sqlite(options) = &mut self.server {
            **options = options.clone().read_only(true);
        }
    }

    /// SQLite locks the whole file for each transaction that writes.
    pub fn allows_concurrent_writes(&self) -> bool {
        !matches!(self.server, Server::Sqlite(_))
    }

    /// Makes a missing SQLite file an error.
    pub fn disable_file_creation(&mut self) {
        if let Server::Sqlite(options) = &mut self.server {
            **options = options.clone().create_if_missing(false);
        }
    }
}

fn take_connect_timeout(settings: &mut Settings) -> Result<Duration> {
    let Some(text) = settings.remove("connect_timeout") else {
        return Ok(CONNECT_TIMEOUT);
    };
    let seconds = (text.parse()).with_context(|| format!("connect_timeout={text:?}"))?;
    Ok(match seconds {
        0 => Duration::MAX,
        _ => Duration::from_secs(seconds),
    })
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.server {
            Server::Postgres(options) => {
                let endpoints: Vec<_> = options.hosts.iter().map(|host| &*host.endpoint).collect();
                write!(f, "PostgreSQL at {}", endpoints.join(","))
            }
            Server::Mysql(options) => write!(f, "MySQL at {}", options.endpoint),
            Server::Sqlite(options) => write!(f, "SQLite at {}", options.get_filename().display()),
        }
    }
}
