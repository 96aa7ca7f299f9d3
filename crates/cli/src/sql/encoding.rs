//! Text for a PostgreSQL database whose encoding lacks some characters. This is a stored format.
//!
//! Such a character is stored as `\xNN` for each of its UTF-8 bytes. `crate::names` never produces
//! that sequence for a valid character, so names stay distinct. On `LATIN1`, `é東` is stored as
//! `é\xe6\x9d\xb1`. Such names must be unescaped if the database is converted to another encoding.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt::Write;
use std::sync::{Arc, LazyLock};

use regex::{Captures, Regex};

#[derive(Clone, Default)]
pub enum Encoding {
    #[default]
    Unicode,
    /// Stores any bytes, but rejects a JSON escape for a non-ASCII character.
    SqlAscii,
    /// Has ASCII and these characters.
    Limited(Arc<HashSet<char>>),
}

impl Encoding {
    /// Returns whether the database can parse the JSON text without losing a character.
    pub fn accepts_json(&self, json: &str) -> bool {
        let is_valid_escape = |rest: &str| {
            let hex = rest.get(..4).unwrap_or_default();
            let Ok(code @ 0x80..) = u32::from_str_radix(hex, 16) else {
                return true;
            };
            let character = char::from_u32(code);
            matches!(self, Self::Limited(_)) && character.is_some_and(|c| self.contains(c))
        };
        matches!(self, Self::Unicode)
            || json.chars().all(|character| self.contains(character))
                && json.split(r"\u").skip(1).all(is_valid_escape)
    }

    /// Escapes the strings in a JSON text. The value of a `Type::Json` column must pass through
    /// this before it is put in a row set.
    pub fn escape_json<'t>(&self, json: impl Into<Cow<'t, str>>) -> Cow<'t, str> {
        self.escape_with_prefix(json.into(), r"\\x")
    }

    pub(super) fn escape_text<'t>(&self, text: &'t str) -> Cow<'t, str> {
        self.escape_with_prefix(text.into(), r"\x")
    }

    /// The inverse of `escape_text`.
    pub(super) fn unescape_text(&self, text: String) -> String {
        static ESCAPED_CHARACTER: LazyLock<Regex> = LazyLock::new(|| {
            let next = r"(?:\\x[89ab][0-9a-f])";
            let pattern =
                format!(r"\\x(?:[cd][0-9a-f]{next}|e[0-9a-f]{next}{{2}}|f[0-4]{next}{{3}})");
            Regex::new(&pattern).expect("the pattern is valid")
        });
        if !matches!(self, Self::Limited(_)) {
            return text;
        }
        let unescape = |escaped: &Captures| {
            let character = String::from_utf8(crate::names::unescape(&escaped[0])).ok();
            let character = character.filter(|text| !text.chars().all(|c| self.contains(c)));
            character.unwrap_or_else(|| escaped[0].into())
        };
        ESCAPED_CHARACTER.replace_all(&text, unescape).into_owned()
    }

    fn contains(&self, character: char) -> bool {
        match self {
            Self::Limited(characters) => character.is_ascii() || characters.contains(&character),
            Self::Unicode | Self::SqlAscii => true,
        }
    }

    fn escape_with_prefix<'t>(&self, text: Cow<'t, str>, prefix: &str) -> Cow<'t, str> {
        if !matches!(self, Self::Limited(_)) || text.is_ascii() {
            return text;
        }
        let mut escaped = String::with_capacity(text.len());
        for character in text.chars() {
            if self.contains(character) {
                escaped.push(character);
                continue;
            }
            for byte in character.encode_utf8(&mut [0; 4]).bytes() {
                _ = write!(escaped, "{prefix}{byte:02x}");
            }
        }
        escaped.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::names::encode_name;

    #[test]
    fn escaping_is_pinned_and_reversible_for_encoded_names() {
        let encoding = Encoding::Limited(HashSet::from(['é']).into());
        assert_eq!(encoding.escape_text("é東"), r"é\xe6\x9d\xb1");
        assert_eq!(encoding.escape_json(r#"["東"]"#), r#"["\\xe6\\x9d\\xb1"]"#);

        let pieces = ["é", "ж", "東", "😀", "\\", r"\xe6", "x"].map(str::as_bytes);
        let pieces = [&pieces[..], &[b"\xe6", b"\x9d", b"\xed\xa0\x80"]].concat();
        let mut names = vec![Vec::new()];
        for _ in 0..3 {
            let extend = |name: &Vec<u8>| -> Vec<_> {
                pieces.iter().map(|piece| [name, *piece].concat()).collect()
            };
            names = names.iter().flat_map(extend).collect();
            for name in names.iter().map(|name| encode_name(name)) {
                let escaped = encoding.escape_text(&name).into_owned();
                assert_eq!(encoding.unescape_text(escaped), name);
            }
        }
    }
}
