//! Parses the config file, with the validation that needs no database.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::apply::{self, ApplyConfig};
use super::{counter, table};
use crate::urls;

pub struct Config {
    pub tables: Vec<table::Section>,
    pub applies: Vec<ApplyConfig>,
    pub counters: Vec<counter::Section>,
    /// Whether accounts that match no section are still stored in the sync's own tables.
    pub stores_unmatched: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    unmatched: Option<Unmatched>,
    #[serde(default)]
    table: Vec<table::Section>,
    #[serde(default)]
    apply: Vec<apply::Section>,
    #[serde(default)]
    counter: Vec<counter::Section>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Unmatched {
    Hold,
    Store,
}

impl Config {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Ok(Self {
                tables: Vec::new(),
                applies: Vec::new(),
                counters: Vec::new(),
                stores_unmatched: true,
            });
        };
        let config = fs::read_to_string(path).map_err(Into::into);
        let config = config.and_then(|text| Self::parse(&text));
        config
            .with_context(|| urls::redact_credentials(&format!("the config {path:?}")).into_owned())
    }

    fn parse(text: &str) -> Result<Self> {
        // The parser's own message quotes the line, which may contain a password if the wrong file
        // was given.
        let file: File = toml::from_str(text).map_err(|error| {
            let preceding = text.bytes().take(error.span().unwrap_or_default().start);
            let line = 1 + preceding.filter(|byte| *byte == b'\n').count();
            let message = error.message();
            let hint = if message.contains("field `unmatched`") {
                ". Put `unmatched` above the first section"
            } else if message.contains("map, expected a sequence") {
                ". Write a section's name in double brackets, as in [[table]]"
            } else {
                ""
            };
            anyhow!("line {line} is invalid: {message}{hint}")
        })?;
        let maps_accounts = !file.table.is_empty() || !file.apply.is_empty();
        // A config of counters alone treats accounts as no config does.
        let stores_unmatched = match file.unmatched {
            Some(unmatched) => unmatched == Unmatched::Store,
            None => !maps_accounts && !file.counter.is_empty(),
        };
        ensure!(
            stores_unmatched || maps_accounts || !file.counter.is_empty(),
            "the file has no [[table]] or [[apply]], and no [[counter]]. To run without one, omit --config"
        );
        let applies = file.apply.into_iter().zip(1..);
        let applies = applies.map(|(section, number)| ApplyConfig::new(section, number));
        Ok(Self {
            tables: file.table,
            counters: file.counter,
            applies: applies.collect::<Result<_>>()?,
            stores_unmatched,
        })
    }
}
