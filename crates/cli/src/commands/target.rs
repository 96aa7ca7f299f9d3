//! The options that `show`, `sync`, `audit` and `restore` share.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::mapping::Config;
use crate::names::parse_sync_name;
use crate::redis::{RedisOptions, Topology};
use crate::sql::Address;
use crate::store::{SchemaMode, SqlWriter};

#[derive(clap::Args)]
pub struct Target {
    #[command(flatten)]
    redis: RedisOptions,
    /// postgres://user:password@host/database, mysql://user:password@host/database or sqlite:FILE
    #[arg(long, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    sql: String,
    /// A TOML file that maps keys to your own tables, with [[table]], [[apply]] or [[counter]]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Identifies this Redis deployment among those that share the database
    #[arg(long, default_value = "", hide_default_value = true, value_parser = parse_sync_name)]
    pub name: String,
}

impl Target {
    /// Connects to Redis and to the database.
    pub fn connect(&self, schema_mode: SchemaMode) -> Result<(Topology, SqlWriter)> {
        let (config, mut database) = self.parse()?;
        if schema_mode == SchemaMode::RequireCurrent {
            database.disable_file_creation();
        }
        let topology = Topology::connect(&self.redis)?;
        if let Some(primary) = topology.create_clients().first_mut() {
            primary.ensure_module()?;
        }
        Ok((topology, self.open_writer(database, config, schema_mode)?))
    }

    /// Like `connect`, for users who may only read.
    pub fn connect_read_only(&self) -> Result<(Topology, SqlWriter)> {
        let (mut config, mut database) = self.parse()?;
        config.counters.clear();
        database.disable_file_creation();
        database.set_read_only();
        let topology = Topology::connect(&self.redis)?;
        Ok((
            topology,
            self.open_writer(database, config, SchemaMode::RequireCurrent)?,
        ))
    }

    pub fn has_config(&self) -> bool {
        self.config.is_some()
    }

    fn parse(&self) -> Result<(Config, Address)> {
        let config = Config::load(self.config.as_deref())?;
        Ok((
            config,
            Address::parse(&self.sql).context("invalid --sql URL")?,
        ))
    }

    fn open_writer(
        &self,
        database: Address,
        config: Config,
        schema_mode: SchemaMode,
    ) -> Result<SqlWriter> {
        let writer = SqlWriter::open(database.clone(), config, schema_mode, &self.name);
        writer.with_context(|| database.to_string())
    }
}
