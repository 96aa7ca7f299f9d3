//! A Redis client that formats replies as text and asserts on them.

use std::collections::BTreeMap;

use redis::{Cmd, Connection, ConnectionLike, FromRedisValue, RedisResult, Value};

use super::wait_until;

/// Parses a command from whitespace-separated arguments.
pub fn parse_command(line: &str) -> Cmd {
    let mut cmd = Cmd::new();
    cmd.arg(
        line.split_whitespace()
            .map(unquote_argument)
            .collect::<Vec<_>>(),
    );
    cmd
}

/// Converts `''` to the empty argument.
pub fn unquote_argument(argument: &str) -> &str {
    if argument == "''" { "" } else { argument }
}

/// Formats a reply on one line. Arrays and maps are flattened, and an error is its code and message.
pub fn format_reply(value: &Value) -> String {
    let join = |parts: Vec<String>| parts.join(" ");
    match value {
        Value::Nil => "nil".into(),
        Value::Okay => "OK".into(),
        Value::Int(n) => n.to_string(),
        Value::Double(n) => n.to_string(),
        Value::SimpleString(text) | Value::VerbatimString { text, .. } => text.clone(),
        Value::BulkString(bytes) => {
            String::from_utf8(bytes.clone()).unwrap_or_else(|_| bytes.escape_ascii().to_string())
        }
        Value::Array(items) | Value::Set(items) | Value::Push { data: items, .. } => {
            join(items.iter().map(format_reply).collect())
        }
        Value::Map(pairs) => join(
            pairs
                .iter()
                .flat_map(|(k, v)| [format_reply(k), format_reply(v)])
                .collect(),
        ),
        Value::ServerError(error) => format!("{} {}", error.code(), error.details().unwrap_or("")),
        other => panic!("unexpected reply {other:?}"),
    }
}

pub struct Client(pub Connection);

impl Client {
    /// With `QUOTA_TEST_TRACKING` set, the server tracks every key that the client reads.
    ///
    /// No read timeout is set, because SIGCHLD could then interrupt a read.
    pub fn connect(port: u16) -> RedisResult<Self> {
        let mut connection = redis::Client::open(("127.0.0.1", port))?.get_connection()?;
        if std::env::var_os("QUOTA_TEST_TRACKING").is_some() {
            connection.req_command(&parse_command("CLIENT TRACKING ON"))?;
        }
        Ok(Self(connection))
    }

    pub fn is_ready(&mut self) -> bool {
        let reply = parse_command("PING").exec(&mut self.0);
        reply
            .err()
            .is_none_or(|error| error.code() == Some("NOAUTH"))
    }

    #[track_caller]
    pub fn send(&mut self, cmd: &Cmd) -> String {
        format_reply(&self.0.req_command(cmd).unwrap())
    }

    #[track_caller]
    pub fn call(&mut self, line: &str) -> String {
        self.send(&parse_command(line))
    }

    #[track_caller]
    pub fn query<T: FromRedisValue>(&mut self, line: &str) -> T {
        parse_command(line).query(&mut self.0).unwrap()
    }

    /// Sends commands in batches, and returns the formatted replies.
    pub fn pipeline(&mut self, commands: impl IntoIterator<Item = Cmd>) -> Vec<String> {
        let (mut commands, mut replies) = (commands.into_iter().peekable(), Vec::new());
        while commands.peek().is_some() {
            let batch: Vec<_> = commands
                .by_ref()
                .take(1000)
                .map(|cmd| cmd.get_packed_command())
                .collect();
            self.0.send_packed_command(&batch.concat()).unwrap();
            let received = std::iter::repeat_with(|| self.0.recv_response().unwrap());
            let responses = received.filter(|value| !matches!(value, Value::Push { .. }));
            replies.extend(
                responses
                    .take(batch.len())
                    .map(|value| format_reply(&value)),
            );
        }
        replies
    }

    /// Runs lines of `COMMAND -> reply`. A reply of `A..B` matches any integer from A to B, and
    /// `...` matches any text. `COMMAND ~> reply` repeats the command until its reply matches.
    #[track_caller]
    pub fn assert_replies(&mut self, script: &str) {
        if let Err(mismatch) = self.check_replies(script) {
            panic!("{mismatch}");
        }
    }

    /// Like `assert_replies`, but returns the first mismatch as an error.
    #[track_caller]
    pub fn check_replies(&mut self, script: &str) -> Result<(), String> {
        for line in script
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
        {
            if let Some((request, expected)) = line.split_once(" ~> ") {
                wait_until(line, || matches_reply(&self.call(request), expected));
            } else {
                let (request, expected) = line.split_once(" -> ").expect(line);
                let reply = self.call(request);
                if !matches_reply(&reply, expected) {
                    return Err(format!("\n{line}\nactual reply: {reply}\n"));
                }
            }
        }
        Ok(())
    }

    pub fn get_info_field(&mut self, field: &str) -> String {
        let info = self.call("INFO everything");
        let value = info
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value
            .unwrap_or_else(|| panic!("INFO has no {field}"))
            .to_owned()
    }

    /// Compares `redis_version`, which is 7.2 on every Valkey.
    pub fn is_redis_at_least(&mut self, major: u32, minor: u32) -> bool {
        let version = self.get_info_field("redis_version");
        let numbers = version.split('.').flat_map(str::parse::<u32>);
        numbers.ge([major, minor])
    }

    pub fn get_info_integer(&mut self, field: &str) -> i64 {
        self.get_info_field(field).parse().unwrap()
    }

    /// Acknowledges up to 500 of the oldest journal entries of `account`, and returns their count.
    pub fn acknowledge_entries(&mut self, account: &str) -> usize {
        let entries: Vec<Vec<Value>> = self.query(&format!("QUOTA.ENTRIES {account} 500"));
        entries.last().map_or(0, |entry| {
            self.query(&format!("QUOTA.ACK {account} {}", format_reply(&entry[0])))
        })
    }

    /// Returns the server's Unix time in milliseconds.
    pub fn get_time_ms(&mut self) -> i64 {
        let (seconds, micros): (i64, i64) = self.query("TIME");
        seconds * 1000 + micros / 1000
    }

    /// Waits until the server's clock reaches `time_ms`.
    pub fn wait_until_time(&mut self, time_ms: i64) {
        wait_until("the server clock reaches time_ms", || {
            self.get_time_ms() >= time_ms
        });
    }

    /// Waits until no AOF rewrite is running or scheduled.
    pub fn wait_for_aof_rewrite(&mut self) {
        wait_until("the AOF is rewritten", || {
            self.get_info_integer("aof_rewrite_scheduled")
                + self.get_info_integer("aof_rewrite_in_progress")
                == 0
        });
    }

    /// Returns each key's expiry time and value digest.
    pub fn snapshot_keyspace(&mut self) -> BTreeMap<Vec<u8>, [String; 2]> {
        let keys: Vec<Vec<u8>> = self.query("KEYS *");
        let build_queries = |key| {
            ["PEXPIRETIME", "DEBUG DIGEST-VALUE"].map(|line| parse_command(line).arg(key).clone())
        };
        let replies = self.pipeline(keys.iter().flat_map(build_queries));
        assert!(
            !replies.iter().any(|reply| reply.starts_with("ERR")),
            "{replies:?}"
        );
        keys.into_iter()
            .zip(replies.as_chunks().0.iter().cloned())
            .collect()
    }
}

fn matches_reply(reply: &str, expected: &str) -> bool {
    let range = expected
        .split_once("..")
        .map(|(low, high)| (low.parse::<i64>(), high.parse()));
    match range {
        Some((Ok(low), Ok(high))) => reply.parse().is_ok_and(|n| (low..=high).contains(&n)),
        _ => matches_pattern(reply, expected),
    }
}

/// Returns whether `text` matches `pattern`, in which `...` is a wildcard.
pub fn matches_pattern(text: &str, pattern: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once("...") else {
        return text == pattern;
    };
    let (middle, end) = pattern.rsplit_once("...").unwrap_or(("", pattern));
    let between = text
        .strip_prefix(start)
        .and_then(|rest| rest.strip_suffix(end));
    middle
        .split("...")
        .fold(between, |rest, part| Some(rest?.split_once(part)?.1))
        .is_some()
}
