//! The options that select the log's level and format.

use std::io::Write;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use log::LevelFilter;
use serde_json::json;

use crate::terminal::escape_controls;

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct LogOptions {
    /// The least severe messages to log
    #[arg(long, global = true, env = "QUOTA_LOG_LEVEL", value_name = "LEVEL")]
    #[arg(default_value = "info", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(["error", "warn", "info", "debug"]).try_map(|level| level.parse::<LevelFilter>()))]
    log_level: LevelFilter,
    /// The format of the log, which goes to standard error
    #[arg(long, global = true, env = "QUOTA_LOG_FORMAT", value_name = "FORMAT")]
    #[arg(default_value = "text", ignore_case = true)]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogOptions {
    pub fn install_logger(&self) {
        let mut builder = env_logger::Builder::new();
        // Libraries do not log, because their messages can quote a URL with its password.
        builder
            .filter_module("redis_quota", self.log_level)
            .format_target(false);
        if self.log_format == LogFormat::Json {
            builder.format(|output, record| {
                let line = json!({
                    "time": output.timestamp_millis().to_string(),
                    "level": record.level().as_str(),
                    "message": record.args().to_string(),
                });
                writeln!(output, "{}", escape_controls(&line.to_string()))
            });
        }
        builder.init();
    }
}
