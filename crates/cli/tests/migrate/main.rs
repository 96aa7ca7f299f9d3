//! Tests of `redis-quota migrate` on the exact bytes that version 0.1.0 wrote.

mod conversion;
mod deployment;
mod validation;

use test_support::{Client, Program, Server, matches_pattern, parse_command};

/// `old.txt` documents how its keys were generated.
const LEGACY_KEYS: &str = include_str!("old.txt");

const SOLO_KEYS: &str = "solo {solo}:holds";

const ADA_KEYS: &str = "{c}ada {c}ada/holds {c}team {c}team/holds";

const BOB_KEYS: &str = "{c}bob {c}bob/holds {c}team {c}team/holds";

/// Stores the 0.1.0 keys whose slots this server owns. Holds and tickets expire at `deadline`.
fn store_legacy_keys(client: &mut Client, deadline: i64) {
    let decode_hex = |hex: &str| -> Vec<u8> {
        (0..hex.len())
            .step_by(2)
            .map(|i| u8::from_str_radix(&hex[i..i + 2], 16).unwrap())
            .collect()
    };
    for line in LEGACY_KEYS
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["counter", key, value] => client.call(&format!("SET {key} {value}")),
            ["string", key, hex] => {
                client.send(parse_command("SET").arg((key, decode_hex(hex), "PXAT", deadline)))
            }
            ["holds", key, header, ref holds @ ..] => {
                let holds: Vec<_> = holds
                    .iter()
                    .map(|hex| (deadline, decode_hex(hex)))
                    .collect();
                client.send(parse_command("ZADD").arg((key, 0, decode_hex(header), holds)));
                client.call(&format!("PEXPIREAT {key} {deadline}"))
            }
            _ => panic!("{line}"),
        };
    }
}

fn start_legacy_server() -> (Server, Client) {
    let server = Server::start();
    let mut client = server.client();
    let deadline = client.get_time_ms() + 600_000;
    store_legacy_keys(&mut client, deadline);
    (server, client)
}

/// Runs `migrate`, asserts its exit code, and returns its log.
#[track_caller]
fn run_migrate(server: &Server, args: &str, exit_code: i32) -> String {
    run_migrate_at(
        &format!("redis://127.0.0.1:{}", server.port),
        args,
        exit_code,
    )
}

#[track_caller]
fn run_migrate_at(url: &str, args: &str, exit_code: i32) -> String {
    Program::start(format!("migrate --redis {url} {args}").split_whitespace())
        .expect_exit_code(exit_code)
}

#[track_caller]
fn assert_log_matches(log: &str, pattern: &str) {
    assert!(
        matches_pattern(log, &format!("...{pattern}...")),
        "expected {pattern:?} in:\n{log}"
    );
}
