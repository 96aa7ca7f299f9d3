//! Command templates, one per line. They are packed once, so rendering a call only copies bytes.
//!
//! - `$user` is the index of the call's key, and `$item` the index of an item within that key.
//! - `$id` is the call's 16-byte request id, and `$seq` increments with each call.
//! - `$visit` increments with each call on a key, and `$ahead` is that plus the item count.
//! - `""` is an empty argument.
//! - A command name such as `debit.lua` expands to `EVALSHA` of that file in `benches/lua`.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::ops::Range;
use std::sync::LazyLock;

use redis::{Cmd, Script};

/// The name and width of each placeholder. During packing, placeholder `i` is a run of the byte
/// `i`.
const PLACEHOLDERS: [(&str, usize); 6] = [
    ("$user", 7),
    ("$item", 7),
    ("$seq", 8),
    ("$id", 16),
    ("$visit", 7),
    ("$ahead", 7),
];

/// The baselines, by file name.
pub static SCRIPTS: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/lua")).unwrap();
    let read = |file: fs::DirEntry| {
        (
            file.file_name().into_string().unwrap(),
            fs::read_to_string(file.path()).unwrap(),
        )
    };
    files.map(Result::unwrap).map(read).collect()
});

/// The number of keys that the calls use, and of items per key.
#[derive(Clone, Copy)]
pub struct KeyDistribution {
    pub keys: usize,
    pub items: usize,
}

/// The packed commands of one call.
pub type Commands = Vec<Vec<u8>>;

pub struct Template(Vec<PackedCommand>);

struct PackedCommand {
    bytes: Vec<u8>,
    /// The byte offset and `PLACEHOLDERS` index of each placeholder.
    placeholders: Vec<(usize, usize)>,
}

impl Template {
    pub fn new(lines: &str) -> Self {
        Self(lines.lines().map(PackedCommand::new).collect())
    }

    pub fn render(&self, calls: Range<usize>, distribution: KeyDistribution) -> Vec<Commands> {
        calls
            .map(|call| self.render_call(call, distribution))
            .collect()
    }

    /// A prime stride visits every key, then every item, in an order that defeats prefetching.
    fn render_call(
        &self,
        call: usize,
        KeyDistribution { keys, items }: KeyDistribution,
    ) -> Commands {
        let user = call * 7919 % keys;
        let item = call / keys * 7919 % items;
        let fill = |PackedCommand {
                        bytes,
                        placeholders,
                    }: &PackedCommand| {
            let mut bytes = bytes.clone();
            for &(offset, placeholder) in placeholders {
                let mut out = &mut bytes[offset..][..PLACEHOLDERS[placeholder].1];
                match PLACEHOLDERS[placeholder].0 {
                    "$user" => write!(out, "{}", 1_000_000 + user),
                    "$item" => write!(out, "{}", 1_000_000 + item),
                    "$seq" => write!(out, "{}", 10_000_000 + call),
                    "$visit" => write!(out, "{}", 1_000_000 + call / keys),
                    "$ahead" => write!(out, "{}", 1_000_000 + call / keys + items),
                    _ => write!(
                        out,
                        "{:016x}",
                        (call as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
                    ),
                }
                .unwrap();
            }
            bytes
        };
        self.0.iter().map(fill).collect()
    }
}

/// Joins every `size` calls of one command into a single call that has all their arguments.
pub fn into_batches(calls: &[Commands], size: usize) -> Vec<Commands> {
    let join = |batch: &[Commands]| {
        let mut name = "";
        let mut argument_count = 1;
        let mut arguments = String::new();
        for command in batch.iter().flatten() {
            // A RESP command is the argument count, the name's length, the name, and the other
            // arguments.
            let parts: Vec<_> = str::from_utf8(command).unwrap().splitn(4, "\r\n").collect();
            argument_count += parts[0][1..].parse::<usize>().unwrap() - 1;
            name = parts[2];
            arguments += parts[3];
        }
        vec![
            format!(
                "*{argument_count}\r\n${}\r\n{name}\r\n{arguments}",
                name.len()
            )
            .into_bytes(),
        ]
    };
    calls.chunks(size).map(join).collect()
}

impl PackedCommand {
    fn new(line: &str) -> Self {
        let (first, rest) = line.trim().split_once(' ').expect(line);
        let mut line = match SCRIPTS.get(first) {
            Some(script) => format!("EVALSHA {} {rest}", Script::new(script).get_hash()),
            None => line.to_owned(),
        };
        for (byte, (name, width)) in (0u8..).zip(PLACEHOLDERS) {
            line = line.replace(name, &char::from(byte).to_string().repeat(width));
        }
        let mut command = Cmd::new();
        for argument in line.split_whitespace() {
            command.arg(if argument == "\"\"" { "" } else { argument });
        }
        let bytes = command.get_packed_command();
        let mut placeholders = Vec::new();
        let mut offset = 0;
        while let Some(&byte) = bytes.get(offset) {
            let placeholder = PLACEHOLDERS.get(usize::from(byte));
            placeholders.extend(placeholder.map(|_| (offset, usize::from(byte))));
            offset += placeholder.map_or(1, |(_, width)| *width);
        }
        Self {
            bytes,
            placeholders,
        }
    }
}
