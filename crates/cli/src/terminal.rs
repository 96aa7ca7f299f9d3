//! Keeps users' text from acting on the terminal that prints it.

use std::fmt::Write as _;
use std::io::{Write, stdout};

use serde::Serialize;

/// Writes control characters, line separators and bidirectional controls as `\uNNNN`, which is
/// also valid within a JSON string.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let is_layout_control = matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        );
        if character.is_control() || is_layout_control {
            _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

pub fn print_line(line: &str) -> std::io::Result<()> {
    writeln!(stdout(), "{}", escape_controls(line))
}

pub fn print_json_line(value: &impl Serialize) -> std::io::Result<()> {
    print_line(&serde_json::to_string(value)?)
}
