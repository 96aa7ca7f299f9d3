//! Checks the manual's transcripts, links, command reference and test citations.

use std::collections::BTreeSet;
use std::fs;
use std::path::{self, Path};
use std::process::Command;

use redis::{Cmd, ConnectionLike, Value};
use test_support::{Client, Program, Server, format_reply, matches_pattern, run_command};

use crate::list_module_commands;

const PROMPT: &str = "127.0.0.1:6390> ";
const TUTORIAL: &str = "docs/tutorial.md";

fn read_file(path: impl AsRef<Path>) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"))
}

/// Formats `value` as `redis-cli` does.
fn format_like_cli(value: &Value) -> String {
    match value {
        Value::Nil => "(nil)".into(),
        Value::Int(n) => format!("(integer) {n}"),
        Value::BulkString(bytes) => {
            format!(
                "\"{}\"",
                bytes.escape_ascii().to_string().replace("\\'", "'")
            )
        }
        Value::ServerError(_) => format!("(error) {}", format_reply(value)),
        Value::Array(items) if items.is_empty() => "(empty array)".into(),
        Value::Array(items) => {
            format_numbered_list(')', items.iter().map(format_like_cli).collect())
        }
        Value::Map(pairs) => {
            let pair = |(key, value): &(Value, Value)| {
                let value = format_like_cli(value);
                let separator = if value.contains('\n') { '\n' } else { ' ' };
                format!("{} =>{separator}{value}", format_like_cli(key))
            };
            format_numbered_list('#', pairs.iter().map(pair).collect())
        }
        _ => format_reply(value),
    }
}

/// Right-aligns the item numbers, and indents each item's continuation lines.
fn format_numbered_list(delimiter: char, items: Vec<String>) -> String {
    let width = items.len().to_string().len();
    let indent = format!("\n{}", " ".repeat(width + 2));
    let lines = (1..)
        .zip(items)
        .map(|(n, item)| format!("{n:width$}{delimiter} {}", item.replace('\n', &indent)));
    lines.collect::<Vec<_>>().join("\n")
}

/// Sends `line`, and returns the output that `redis-cli` would print.
fn run_cli_line(client: &mut Client, line: &str) -> String {
    let arguments = shlex::split(line).expect(line);
    let reply = client.0.req_command(Cmd::new().arg(&arguments)).unwrap();
    match arguments[0].eq_ignore_ascii_case("INFO") {
        true => format_reply(&reply).lines().collect::<Vec<_>>().join("\n"),
        false => format_like_cli(&reply),
    }
}

fn extract_transcripts(path: impl AsRef<Path>) -> Vec<String> {
    let page = read_file(path)
        .replace("6390(TX)> ", "6390> ")
        .replace(" \n", "\n");
    let blocks = page.split("```").filter(|block| block.contains(PROMPT));
    blocks.map(String::from).collect()
}

/// Runs the commands of `transcript`. In an expected reply, `...` matches any text.
fn assert_transcript_matches(client: &mut Client, path: &str, transcript: &str) {
    for step in transcript.split(PROMPT).skip(1) {
        let (line, expected) = step.trim_end().split_once('\n').expect(step);
        let reply = run_cli_line(client, line);
        assert!(
            matches_pattern(&reply, expected),
            "{path}: {line}\nexpected:\n{expected}\nactual:\n{reply}"
        );
    }
}

/// Runs each transcript of the page on an empty server.
fn assert_transcripts_match(path: &str) {
    let transcripts = extract_transcripts(path);
    assert!(!transcripts.is_empty(), "{path} has no transcript");
    for transcript in transcripts {
        let server = Server::start();
        assert_transcript_matches(&mut server.client(), path, &transcript);
    }
}

/// Defines one test per page, and `TESTED_PAGES`.
macro_rules! transcript_tests {
    ($($name:ident: $path:literal,)*) => {
        const TESTED_PAGES: &[&str] = &[TUTORIAL, $($path),*];

        mod transcripts {
            $(#[test]
            fn $name() {
                super::assert_transcripts_match($path);
            })*
        }
    };
}

transcript_tests! {
    readme: "README.md",
    accounts: "docs/accounts.md",
    counters: "docs/counters.md",
    inboxes: "docs/inboxes.md",
    operations: "docs/operations.md",
}

/// The tutorial's steps build on each other, so they share a server and a working directory.
#[test]
fn tutorial_steps_have_the_documented_output() {
    let server = Server::start();
    let mut client = server.client();
    let directory = tempfile::tempdir().unwrap();
    let program = path::absolute(Program::command().get_program()).unwrap();
    for block in read_file(TUTORIAL).split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("", transcript) => assert_transcript_matches(&mut client, TUTORIAL, transcript),
            ("toml", config) => fs::write(directory.path().join("sync.toml"), config).unwrap(),
            ("console", session) => {
                for step in session.split("$ ").skip(1) {
                    let (line, expected) = step.split_once('\n').unwrap();
                    let line = line
                        .replace("6390", &server.port.to_string())
                        .replace("target/release/redis-quota", r#""$0""#);
                    let mut shell = Command::new("sh");
                    shell.args(["-c", &line]).arg(&program);
                    assert_eq!(run_command(shell.current_dir(&directory)), expected);
                }
            }
            (language, _) => panic!("{TUTORIAL} has an untested {language} block"),
        }
    }
}

/// Returns the paths of the README and of the pages in `docs/`.
fn list_pages() -> Vec<String> {
    let docs = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap();
    let paths = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    let pages = paths.filter(|path| path.ends_with(".md"));
    pages.chain(["README.md".into()]).collect()
}

/// Returns the anchor that GitHub generates for `line`, if it is a heading.
fn build_anchor(line: &str) -> Option<String> {
    let heading = line.strip_prefix('#')?.trim_start_matches('#').trim();
    let mut anchor = heading.to_lowercase().replace(' ', "-");
    anchor.retain(|character| character.is_alphanumeric() || "-_".contains(character));
    Some(anchor)
}

#[test]
fn relative_links_resolve() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut broken_links = Vec::new();
    for page in list_pages().into_iter().chain(["CHANGELOG.md".into()]) {
        for suffix in read_file(&page).split("](").skip(1) {
            let (link, _) = suffix.split_once(')').unwrap();
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => root.join(&page),
                _ => root.join(&page).with_file_name(file),
            };
            let has_anchor = || {
                let text = read_file(&target);
                text.lines().filter_map(build_anchor).any(|id| id == anchor)
            };
            if !link.contains("://") && !(target.exists() && (anchor.is_empty() || has_anchor())) {
                broken_links.push(format!("{page}: {link}"));
            }
        }
    }
    assert!(broken_links.is_empty(), "broken links: {broken_links:#?}");
}

#[test]
fn every_transcript_is_tested() {
    for path in list_pages() {
        assert!(
            TESTED_PAGES.contains(&path.as_str()) || extract_transcripts(&path).is_empty(),
            "{path} has a transcript, but is not listed in transcript_tests!"
        );
    }
    let transcript_count = TESTED_PAGES.iter().flat_map(extract_transcripts).count();
    assert!(
        transcript_count >= 12,
        "found {transcript_count} transcripts, expected at least 12"
    );
}

/// Returns the command name in an "Internal" table row. Such commands have no heading.
fn parse_internal_command(line: &str) -> Option<&str> {
    Some(line.strip_prefix("| `")?.split_once("` | Internal")?.0)
}

#[test]
fn command_reference_matches_command_docs() {
    let pages = [
        "docs/counters.md",
        "docs/accounts.md",
        "docs/inboxes.md",
        "docs/operations.md",
    ]
    .map(read_file);
    let headings = pages
        .iter()
        .flat_map(|page| page.lines())
        .filter_map(|line| line.strip_prefix("### ").or(parse_internal_command(line)));
    let documented: BTreeSet<_> = headings
        .filter(|heading| heading.starts_with("QUOTA.") || heading.starts_with("UNREAD."))
        .map(str::to_lowercase)
        .collect();
    assert_eq!(
        documented,
        list_module_commands(&mut Server::start().client())
    );
}

#[test]
fn tests_cited_by_guarantees_exist() {
    let page = read_file("docs/guarantees.md");
    let cited: Vec<_> = page
        .split('`')
        .filter_map(|code| code.split_once(".rs: "))
        .collect();
    for (file, test) in &cited {
        assert!(
            read_file(format!("tests/{file}.rs")).contains(&format!("fn {test}")),
            "{file}: {test}"
        );
    }
    assert!(!cited.is_empty());
}
