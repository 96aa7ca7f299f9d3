//! The key patterns that `audit` and `restore` take.

use regex::bytes::Regex;

#[derive(clap::Args)]
pub struct KeyPatterns {
    /// Only the accounts whose key matches one of these, with the wildcards * and ?
    #[arg(value_name = "PATTERN", value_parser = parse_pattern)]
    patterns: Vec<Regex>,
}

impl KeyPatterns {
    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Without a pattern, every key matches.
    pub fn matches(&self, key: &[u8]) -> bool {
        self.patterns.is_empty() || self.patterns.iter().any(|pattern| pattern.is_match(key))
    }
}

fn parse_pattern(pattern: &str) -> Result<Regex, regex::Error> {
    let wildcards = regex::escape(pattern)
        .replace(r"\*", "(?-u:.)*")
        .replace(r"\?", "(?-u:.)");
    Regex::new(&format!("(?s)^{wildcards}$"))
}
