//! Encodes keys, ids and grant names for SQL and the log. This is a stored format.
//!
//! Redis names are arbitrary bytes, while SQL needs text short enough to index. Ordinary names are
//! unchanged, and the encoding is injective.
//!
//! An ASCII control character, a byte that is not UTF-8, and a backslash before an `x` become `\xNN`.
//! A name that is then longer than 380 bytes keeps the whole characters of its first 300, followed by
//! `\x~` and its SHA-256. The `accounts` pattern of an `[[apply]]` also sees the escapes.

use std::fmt::Write;

use sha2::{Digest, Sha256};

/// The maximum at which two such columns fit in one MySQL index.
const MAX_ENCODED_BYTES: usize = 380;
const TRUNCATED_PREFIX_BYTES: usize = 300;

/// Escapes control characters, invalid UTF-8, and a `\` before an `x`, as `\xNN`.
pub fn escape(name: &[u8]) -> String {
    let mut text = String::with_capacity(name.len());
    let hex = |text: &mut String, byte: u8| _ = write!(text, "\\x{byte:02x}");
    for chunk in name.utf8_chunks() {
        let mut characters = chunk.valid().chars();
        while let Some(character) = characters.next() {
            if character.is_ascii_control()
                || (character == '\\' && characters.as_str().starts_with('x'))
            {
                hex(&mut text, character as u8);
            } else {
                text.push(character);
            }
        }
        chunk
            .invalid()
            .iter()
            .for_each(|byte| hex(&mut text, *byte));
    }
    text
}

/// Returns the escaped name in full if `encode_name` truncates it.
pub fn escape_if_truncated(name: &[u8]) -> Option<String> {
    Some(escape(name)).filter(|escaped| escaped.len() > MAX_ENCODED_BYTES)
}

/// Whether `encode_name` has replaced the end of `encoded` with a digest.
pub fn is_truncated(encoded: &str) -> bool {
    encoded.contains("\\x~")
}

/// In `quota_entries`, this and a time follow an id that would otherwise repeat a primary key.
pub const REUSE_MARKER: &str = "\\x@";

/// Returns the prefix that all reuses of the encoded `id` share. It leaves room for the time.
pub fn build_reuse_prefix(id: &str) -> String {
    if id.len() + 30 <= MAX_ENCODED_BYTES {
        format!("{id}{REUSE_MARKER}")
    } else {
        format!("\\x~{}{REUSE_MARKER}", hex::encode(Sha256::digest(id)))
    }
}

/// The inverse of `escape`.
pub fn unescape(text: &str) -> Vec<u8> {
    let mut segments = text.split("\\x");
    let mut name = Vec::from(segments.next().unwrap_or_default());
    for segment in segments {
        let (hex, rest) = segment.split_at_checked(2).unwrap_or(("", segment));
        name.extend(u8::from_str_radix(hex, 16));
        name.extend(rest.bytes());
    }
    name
}

/// Parses `--name`, which must need no encoding.
pub fn parse_sync_name(name: &str) -> Result<String, &'static str> {
    let is_plain = encode_name(name.as_bytes()) == name;
    is_plain
        .then(|| name.into())
        .ok_or("must be printable text of at most 380 bytes")
}

/// Returns the escaped name or, if that is too long, its prefix, `\x~` and the name's SHA-256.
pub fn encode_name(name: &[u8]) -> String {
    let text = escape(name);
    if text.len() <= MAX_ENCODED_BYTES {
        return text;
    }
    let prefix = (0..=TRUNCATED_PREFIX_BYTES)
        .rev()
        .find_map(|len| text.get(..len))
        .unwrap_or_default();
    format!("{prefix}\\x~{}", hex::encode(Sha256::digest(name)))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn encodings_are_pinned() {
        for name in [
            "quota:remain:7:1",
            "Zoë's \"plan\" ",
            "租户:1",
            r"DOMAIN\user",
            "",
        ] {
            assert_eq!(encode_name(name.as_bytes()), name);
        }
        assert_eq!(encode_name(b"a\0b\n\xff\\x00"), r"a\x00b\x0a\xff\x5cx00");
        assert_eq!(encode_name(&[b'a'; 380]), "a".repeat(380));
        let digest = "41edece42d63e8d9bf515a9ba6932e1c20cbc9f5a5d134645adb5db1b9737ea3";
        assert_eq!(
            encode_name(&[b'a'; 1000]),
            format!(r"{}\x~{digest}", "a".repeat(300))
        );
        assert!(encode_name(format!("a{}", "é".repeat(400)).as_bytes()).len() <= MAX_ENCODED_BYTES);
    }

    #[test]
    fn encoding_is_injective_for_short_names_of_special_bytes() {
        let (mut names, mut seen) = (vec![Vec::new()], HashSet::new());
        for _ in 0..5 {
            let extensions =
                |name: &Vec<u8>| b"\\x05c\0\xc3\xa9".map(|byte| [name, &[byte][..]].concat());
            names = names.iter().flat_map(extensions).collect();
            assert!(names.iter().all(|name| seen.insert(encode_name(name))));
            assert!(names.iter().all(|name| unescape(&escape(name)) == *name));
        }
    }
}
