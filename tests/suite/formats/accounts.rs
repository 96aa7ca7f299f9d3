//! The replicated change and the RDB value. The property tests check that format 2 is what is
//! written.

use redis::Cmd;
use test_support::{Client, Server, parse_command, test_cases};

use super::{assert_rejected, decode_hex, generate_corruptions};

const FORMAT_1: &str = include_str!("../../../crates/core/tests/account-format-1.txt");
const FORMAT_2: &str = include_str!("../../../crates/core/tests/account-format-2.txt");
const ACCOUNTS_0_2_0: &str = include_str!("../../../crates/core/tests/accounts-of-0.2.0.txt");

/// Returns the keys and bytes of each line of `file` that starts with `kind`.
fn parse_fixtures<'a>(file: &'a str, kind: &'a str) -> impl Iterator<Item = (&'a str, Vec<u8>)> {
    let lines = file
        .lines()
        .filter_map(move |line| line.strip_prefix(kind)?.rsplit_once(' '));
    lines.map(|(keys, hex)| (keys.trim(), decode_hex(hex)))
}

fn build_apply_command(keys: &str, change: &[u8]) -> Cmd {
    parse_command(&format!("QUOTA.APPLY {keys}"))
        .arg(change)
        .clone()
}

/// Encodes an account as an RDB module value: the type id (`quota-acc` and its version), each
/// string as opcode 5, length and bytes, then opcode 0. An empty string terminates the chunks.
fn encode_rdb_value(chunk: &[u8]) -> Vec<u8> {
    let length = (0x4000 | chunk.len() as u16).to_be_bytes();
    [
        &decode_hex("07 81aaea2d6be69c7001 05"),
        &length[..],
        chunk,
        &decode_hex("05 00 00"),
    ]
    .concat()
}

/// Builds a `RESTORE` of `value`, with the RDB version of Redis 7.0 and a valid checksum.
fn build_restore_command(key: &str, value: &[u8]) -> Cmd {
    let mut payload = [value, &[10, 0]].concat();
    payload.extend(
        crc::Crc::<u64>::new(&crc::CRC_64_REDIS)
            .checksum(&payload)
            .to_le_bytes(),
    );
    parse_command("RESTORE")
        .arg(key)
        .arg(0)
        .arg(payload)
        .arg("REPLACE")
        .clone()
}

/// Loads the accounts in `file` from its changes and then from its dumps, and runs `script` on
/// each. Their last write is in 2100, which freezes their monotonic clocks.
fn assert_fixtures_load(client: &mut Client, file: &str, script: &str) {
    for (keys, change) in parse_fixtures(file, "change") {
        assert_eq!(client.send(&build_apply_command(keys, &change)), "OK");
    }
    let applied = client.snapshot_keyspace();
    client.assert_replies(script);
    client.call("FLUSHALL");
    for (key, chunk) in parse_fixtures(file, "dump") {
        assert_eq!(
            client.send(&build_restore_command(key, &encode_rdb_value(&chunk))),
            "OK"
        );
    }
    assert_eq!(client.snapshot_keyspace(), applied);
    client.assert_replies(&format!("DEBUG RELOAD -> OK\n{script}"));
}

#[test]
fn format_1_loads_completely() {
    let server = Server::start();
    let mut client = server.client();
    assert_fixtures_load(
        &mut client,
        FORMAT_1,
        "QUOTA.SHOW a -> balance 475 held 25 available 450 journal 1 remember 7200 idle 86400 \
            grant_count 2 hold_count 1 id_count 3 entry_count 2 grants \
            name plan total 100 used 90 period 4105008000 renews 4107427200 live 1 \
            from 4105008000 until nil priority 0 version 7 every 1 MONTH zone Asia/Shanghai ... \
            name pack total 500 used 35 period 0 renews nil live 1 \
            from nil until 4105017000 priority 2 version 7 every nil zone nil ... \
            holds id r3 amount 25 ttl_ms 599997 kept 0 debt 0 kept 0 alerts...
         QUOTA.ENTRIES a 9 -> ... settle r2 40 4105008000007 pack 0 40 nil \
            ... refund r1 -30 4105008000009 pack 0 -20 plan 4105008000 -10 nil
         QUOTA.SHOW b -> balance 159 ... name hourly total 100 used 41 period 4105008000 \
            renews 4105011600 ... name daily ... renews 4105094400 ... name debt total 0 used 0 ...
         QUOTA.CHARGE a 120 r1 -> 1 450
         QUOTA.CHARGE a 121 r1 -> CONFLICT ...
         QUOTA.REFUND a 30 r1 -> 1 450
         QUOTA.SETTLE b 40 a 40 r2 -> 1 159 450",
    );
    let (keys, change) = parse_fixtures(FORMAT_1, "tidy").next().unwrap();
    assert_eq!(client.send(&build_apply_command(keys, &change)), "OK");
    client.assert_replies("QUOTA.REMAINGET a -> 475");
}

#[test]
fn accounts_from_0_2_0_accept_retries_settlements_and_refunds() {
    assert_fixtures_load(
        &mut Server::start().client(),
        ACCOUNTS_0_2_0,
        "QUOTA.ENTRIES unmoved 9 -> ... settle r1 70 4105080000000 wallet 0 70 nil
         QUOTA.SETTLE unmoved 70 r1 -> 1 40
         QUOTA.REFUND unmoved 70 r1 -> 0 110
         QUOTA.REFUND overrun 150 r1 -> 0 100
         QUOTA.CHARGE holding 5 ended 5 r3 -> 1 25 41
         QUOTA.SETTLE holding 70 r1 -> 0 35",
    );
}

#[test]
fn format_2_loads_completely() {
    let server = Server::start();
    let mut client = server.client();
    assert_fixtures_load(
        &mut client,
        FORMAT_2,
        r#"QUOTA.SHOW a -> balance 10 held 10 ... name plan total 100 used 90 ... rollover 50 carried 0 ... holds id r3 amount 25 ttl_ms 599996 kept 15 debt 0 kept 15 alerts...
           QUOTA.SHOW b -> balance 59 ... name hourly total 100 used 41 ... soft 1 ...
           QUOTA.SHOW c -> balance -20 ... debt 20 kept 0 alerts...
           QUOTA.ENTRIES a 1 -> ... settle r2 40 4105080000008 pack 0 40 nil
           QUOTA.CHARGE a 120 r1 -> 1 0"#,
    );
    for (key, change) in parse_fixtures(FORMAT_2, "tidy") {
        assert_eq!(client.send(&build_apply_command(key, &change)), "OK");
    }
    client.assert_replies("QUOTA.REMAINGET a -> 10\nQUOTA.REMAINGET c -> 10");
}

#[test]
fn clock_rollback_repeats_no_period_and_preserves_hold_duration() {
    let server = Server::start();
    let mut client = server.client();
    client.pipeline(
        parse_fixtures(FORMAT_1, "dump")
            .map(|(key, chunk)| build_restore_command(key, &encode_rdb_value(&chunk))),
    );
    client.assert_replies(
        "QUOTA.RESERVE a 50 brief 1 -> 0 400
         QUOTA.REMAINGET a ~> 450
         QUOTA.SHOW a -> ... used 90 period 4105008000 ... holds id r3 amount 25 ttl_ms 5...
         QUOTA.CHARGE a 120 r1 -> 1 450",
    );
}

test_cases! {
    corrupt_or_mismatched_change_is_rejected:
    format_1(FORMAT_1),
    format_2(FORMAT_2),
}

fn corrupt_or_mismatched_change_is_rejected(file: &str) {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("SET k 5 -> OK");
    for (keys, change) in parse_fixtures(file, "change") {
        let calls = generate_corruptions(&change)
            .into_iter()
            .step_by(3)
            .map(|change| build_apply_command(keys, &change));
        assert_rejected(
            &mut client,
            calls,
            "ERR the change is damaged, or of an unknown version",
        );
        let mismatched_keys = [format!("{keys} extra"), "a".into()];
        let mismatched_keys = mismatched_keys
            .iter()
            .filter(|candidate| *candidate != keys)
            .take(keys.split(' ').count());
        assert_rejected(
            &mut client,
            mismatched_keys.map(|keys| build_apply_command(keys, &change)),
            "ERR the change ...",
        );
        assert_rejected(
            &mut client,
            [build_apply_command(
                &keys.replacen(['a', 'b', 'c'], "k", 1),
                &change,
            )],
            "WRONGTYPE ...",
        );
        assert_eq!(client.send(&build_apply_command(keys, &change)), "OK");
    }
    let (_, settlement) = parse_fixtures(file, "change")
        .filter(|(keys, _)| *keys == "a b")
        .last()
        .unwrap();
    assert_rejected(
        &mut client,
        [build_apply_command("a gone", &settlement)],
        "ERR the change does not match ...",
    );
}

test_cases! {
    corrupt_dump_is_rejected:
    format_1(FORMAT_1),
    format_2(FORMAT_2),
}

/// Each payload has a valid `RESTORE` checksum, so the module's own validation is what rejects it.
fn corrupt_dump_is_rejected(file: &str) {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a -> 0 0");
    let (_, chunk) = parse_fixtures(file, "dump").next().unwrap();
    let valid = encode_rdb_value(&chunk);
    let mut values: Vec<_> = generate_corruptions(&chunk)
        .iter()
        .filter(|chunk| chunk.len() < 9999)
        .map(|chunk| encode_rdb_value(chunk))
        .collect();
    values.extend((10..valid.len() - 3).map(|len| valid[..len].to_vec()));
    let (kind, rest) = valid.split_at(10);
    values.extend([
        // A future version, no chunks, an integer instead of a chunk, and a chunk of 2^62 bytes.
        [&kind[..9], &[2], rest].concat(),
        [kind, &decode_hex("05 00 00")].concat(),
        [kind, &decode_hex("02 07 00")].concat(),
        [kind, &decode_hex("05 81 4000000000000000 00")].concat(),
    ]);
    // A change that does not create an account.
    values.push(encode_rdb_value(
        &parse_fixtures(file, "change").nth(3).unwrap().1,
    ));
    assert_rejected(
        &mut client,
        values.iter().map(|value| build_restore_command("a", value)),
        "ERR Bad data format",
    );
    assert_eq!(client.get_info_integer("quota_accounts"), 1);
    assert_eq!(client.get_info_integer("quota_entries_waiting"), 0);
}
