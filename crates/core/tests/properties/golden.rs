//! Reads files of golden bytes, whose lines are `KIND KEY... HEX`.

use crate::keyspace::Keyspace;
use crate::script::assert_script_on;

type Change = (Vec<&'static str>, Vec<u8>);

/// Returns the keys and bytes of each line of `file` with the prefix `kind`.
pub fn read_golden_lines(file: &'static str, kind: &'static str) -> impl Iterator<Item = Change> {
    file.lines().filter_map(move |line| {
        let (keys, hex) = line.strip_prefix(kind)?.rsplit_once(' ')?;
        let decode_byte = |index| u8::from_str_radix(&hex[index..index + 2], 16).unwrap();
        let bytes = (0..hex.len()).step_by(2).map(decode_byte).collect();
        Some((keys.split_whitespace().collect(), bytes))
    })
}

/// Returns the keyspace after applying `changes`, as from a primary or an AOF.
pub fn apply_replicated(changes: impl Iterator<Item = Change>) -> Keyspace {
    let mut keyspace = Keyspace::default();
    for (keys, change) in changes {
        keyspace.apply_replicated(&keys, &change).unwrap();
    }
    keyspace
}

/// Runs `script` on the accounts from the changes in `file`, and on those from its dumps.
#[track_caller]
pub fn assert_script_on_golden(file: &'static str, script: &'static str) {
    for kind in ["change", "dump"] {
        assert_script_on(&apply_replicated(read_golden_lines(file, kind)), script);
    }
}
