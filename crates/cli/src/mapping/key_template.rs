//! The template of the keys that a section covers, such as `quota:<user_id>:<type>`.
//!
//! A key must be in canonical form. If `007` and `7` both matched one row, two accounts would each
//! offer all of its credit.

use anyhow::{Context, Result, bail, ensure};
use regex::bytes::{Captures, Regex};

use crate::sql::ColumnKind;

/// The values of a row's key columns, in template order.
pub type RowKey = Vec<String>;

pub struct KeyTemplate {
    /// These match text columns lazily and greedily. They agree unless the key is ambiguous.
    lazy: Regex,
    greedy: Regex,
    glob: String,
    kinds: Vec<ColumnKind>,
}

/// Returns the literals around the columns, of which there is one more, and the column names.
pub fn split_template(template: &str) -> Result<(Vec<&str>, Vec<&str>)> {
    let mut segments = template.split('<');
    let mut literals = Vec::from_iter(segments.next());
    let mut columns = Vec::new();
    for segment in segments {
        let (column, text) = segment.split_once('>').context("a < has no > after it")?;
        ensure!(
            columns.is_empty() || literals.last() != Some(&""),
            "<{column}> needs a separator from the column before it"
        );
        ensure!(!columns.contains(&column), "<{column}> appears twice");
        columns.push(column);
        literals.push(text);
    }
    ensure!(
        !columns.is_empty(),
        "the template {template:?} names no column. Use one such as \"quota:<user_id>\""
    );
    Ok((literals, columns))
}

impl KeyTemplate {
    pub fn new(literals: &[&str], kinds: Vec<ColumnKind>) -> Result<Self> {
        let pattern = |any_text| {
            let mut pattern = format!("^{}", regex::escape(literals[0]));
            for (kind, text) in kinds.iter().zip(&literals[1..]) {
                pattern += match kind {
                    ColumnKind::Integer => "([-+]?[0-9]+)",
                    ColumnKind::Uuid | ColumnKind::UuidBytes => "([-0-9a-fA-F]{32,36})",
                    ColumnKind::Text | ColumnKind::Other => any_text,
                };
                pattern += &regex::escape(text);
            }
            Regex::new(&(pattern + "$"))
        };
        let escape_glob = |text: &&str| {
            let escape = |text: String, special| text.replace(special, &format!("\\{special}"));
            ['\\', '*', '?', '[']
                .into_iter()
                .fold(text.to_string(), escape)
        };
        Ok(Self {
            glob: Vec::from_iter(literals.iter().map(escape_glob)).join("*"),
            lazy: pattern("((?s-u:.*?))")?,
            greedy: pattern("((?s-u:.*))")?,
            kinds,
        })
    }

    /// A regular expression for the keys that match the template.
    pub fn pattern(&self) -> &str {
        self.lazy.as_str()
    }

    /// A pattern for `SCAN`, which matches at least the keys that match the template.
    pub fn glob(&self) -> &str {
        &self.glob
    }

    /// Returns `None` if `key` does not match, and an error if it matches but cannot identify a
    /// row.
    pub fn parse_row_key(&self, key: &[u8]) -> Result<Option<RowKey>> {
        let Some(values) = self.lazy.captures(key).map(collect_groups) else {
            return Ok(None);
        };
        if self.kinds.contains(&ColumnKind::Text) {
            let greedy_values = self.greedy.captures(key).map(collect_groups);
            ensure!(
                greedy_values.as_ref() == Some(&values),
                "the key can be split into columns in several ways"
            );
        }
        let values = values.into_iter().zip(&self.kinds);
        let row = values.map(|(value, kind)| parse_canonical(value, *kind));
        row.collect::<Result<_>>().map(Some)
    }
}

fn collect_groups(captures: Captures<'_>) -> Vec<&[u8]> {
    let groups = captures.iter().skip(1).flatten();
    groups.map(|group| group.as_bytes()).collect()
}

fn parse_canonical(value: &[u8], kind: ColumnKind) -> Result<String> {
    let Some(text) = str::from_utf8(value)
        .ok()
        .filter(|text| !text.contains('\0'))
    else {
        bail!("the key is not text: it contains NUL or invalid UTF-8");
    };
    match kind {
        ColumnKind::Integer => {
            let int = text.parse::<i128>().ok();
            let int = int.filter(|int| (i64::MIN.into()..=u64::MAX.into()).contains(int));
            let int = int.with_context(|| format!("{text:.40} is not a 64-bit integer"))?;
            ensure!(
                int.to_string() == text,
                "the key must have {int} for {text:.40}"
            );
        }
        ColumnKind::Uuid | ColumnKind::UuidBytes => ensure!(
            text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text == text.to_lowercase(),
            "the UUID {text:?} in the key must be lowercase and hyphenated"
        ),
        ColumnKind::Text | ColumnKind::Other => {}
    }
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_row_key(template: &str, kinds: &[ColumnKind], key: &[u8]) -> String {
        let template =
            KeyTemplate::new(&split_template(template).unwrap().0, kinds.into()).unwrap();
        match template.parse_row_key(key) {
            Ok(row) => row.map_or("no match".into(), |row| row.join("|")),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn key_matches_a_row_only_in_canonical_form() {
        let mixed = |key| {
            parse_row_key(
                "q.{<team>}:<n>",
                &[ColumnKind::Text, ColumnKind::Integer],
                key,
            )
        };
        assert_eq!(mixed("q.{a}:é\n}:-7".as_bytes()), "a}:é\n|-7");
        assert_eq!(mixed(b"qx{a}:7"), "no match");
        assert_eq!(mixed(b"q.{a}:7\n"), "no match");
        assert_eq!(mixed(b"q.{a}:007"), "the key must have 7 for 007");
        assert_eq!(mixed(b"q.{a}:+7"), "the key must have 7 for +7");
        assert_eq!(mixed(b"q.{a}:-0"), "the key must have 0 for -0");
        assert!(mixed(b"q.{a}:99999999999999999999").contains("not a 64-bit"));
        assert!(mixed(b"q.{\xff}:7").contains("not text"));

        let literals = |key| parse_row_key("<a>:<b>", &[ColumnKind::Text; 2], key);
        assert_eq!(literals(b"x:"), "x|");
        assert!(literals(b"x:y:z").contains("several ways"));
    }
}
