//! The inbox storage format.

use std::collections::BTreeMap;

use test_support::{Client, Server, parse_command};

use super::{assert_rejected, decode_hex, generate_corruptions};

/// What the module of 0.2.0 wrote for `POST in room 5 hall 300 clock 1799000000000 done 40`,
/// `POST in room 9 clock 1799000060000` and `READ in room 6 early 12 done 40`.
const VERSION_1: [(&[u8], &str); 6] = [
    (b"", "01 e5d403 05 f69c332e"),
    (b"room", "01 05 09 06 484e84f2"),
    (b"hall", "01 ac02 ac02 00 f66ed757"),
    (b"clock", "01 808c86e6ad34 e0e089e6ad34 00 b08b791d"),
    (b"done", "01 28 28 28 1e8c8844"),
    (b"early", "01 00 00 0c 3322da0f"),
];

const PAGE: &[u8] = b"\xff\x00page\xc1\xf5\x01";
const INDEX: &[u8] = b"\xff\x00page\xc1\xf5\x02";

/// `hall` is one run, `mixed` has a span of each form, and `room` has a page.
const VERSION_2: [(&[u8], &str); 6] = [
    (b"", "02 ad01030202 4d7d4f81"),
    (b"hall", "01 ac02 ac02 00 f66ed757"),
    (
        b"mixed",
        "02 41c801008b010500000246c80001020000ff07000aa8 c559d6d0",
    ),
    (b"room", "02 00e4190021210102333364 1026b905"),
    (
        PAGE,
        "02 01640148006c015000740158007c016001440068014c007001540078015c0140 \
         00640148006c015000740158007c016001440068014c007001540078015c0140 f8d185d4",
    ),
    (INDEX, "02 0001 85297b41"),
];
const CORRUPT_INBOX_ERROR: &str = "ERR the inbox key holds a foreign or damaged value";

type Fields = BTreeMap<Vec<u8>, Vec<u8>>;

fn decode_fields(fixture: &[(&[u8], &str)]) -> Fields {
    let field = |(name, hex): &(&[u8], &str)| (name.to_vec(), decode_hex(hex));
    fixture.iter().map(field).collect()
}

#[test]
fn version_1_inbox_loads_with_the_same_counts() {
    let server = Server::start();
    let mut client = server.client();
    client.send(parse_command("HSET in").arg(decode_fields(&VERSION_1)));
    client.assert_replies(
        "UNREAD.GET in -> 60005
         UNREAD.LIST in -> clock 60001 1799000060000 hall 1 300 room 3 9
         UNREAD.POST in room 8 done 40 early 12 clock 1799000000001 -> 60005 3 0 0 60001",
    );
    assert_eq!(
        client.query::<Fields>("HGETALL in"),
        decode_fields(&VERSION_1)
    );
    client.assert_replies(
        "UNREAD.POST in hall 298 done 45 early 13 clock 1799000120000 -> 60009 2 1 1 60002
         UNREAD.REMOVE in room 8 clock 1799000030000 -> 60007 2 60001
         UNREAD.READ in clock 1799000060000 -> 7 1",
    );
}

#[test]
fn long_runs_are_exact_and_total_overflow_is_an_error() {
    let server = Server::start();
    let mut client = server.client();
    // What 0.2.0 wrote for `POST in a 1` and `POST in a 9223372036854775804`.
    let fixture: [(&[u8], _); 2] = [
        (b"", "01 fcffffffffffffff7f 01 df7cb585"),
        (b"a", "01 01 fcffffffffffffff7f 00 a0b84b48"),
    ];
    client.send(parse_command("HSET in").arg(decode_fields(&fixture)));
    client.assert_replies(
        "UNREAD.POST in a 9223372036854775807 -> 9223372036854775805 9223372036854775805
         UNREAD.POST in b 1 b 2 c 1 -> ERR ...overflow...
         UNREAD.REMOVE in a 1000000 -> 9223372036854775804 9223372036854775804
         UNREAD.POST in b 1 b 2 c 1 -> 9223372036854775807 2 2 1",
    );
}

#[test]
fn version_2_round_trips() {
    let server = Server::start();
    let mut client = server.client();
    let pairs = |name, ids: Vec<i64>| Vec::from_iter(ids.into_iter().map(|id| (name, id)));
    let mixed = pairs("mixed", [70, 72].into_iter().chain(128..266).collect());
    let room = pairs("room", (1..=33).map(|n| n * 100).collect());
    client.send(
        parse_command("UNREAD.POST in hall 300")
            .arg(mixed)
            .arg(room),
    );
    client.assert_replies(
        "UNREAD.REMOVE in mixed 72 mixed 1000 -> 173 139 139
         UNREAD.READ in mixed 65 -> 173 139",
    );
    assert_eq!(
        client.query::<Fields>("HGETALL in"),
        decode_fields(&VERSION_2)
    );
    client.send(parse_command("HSET old").arg(decode_fields(&VERSION_2)));
    client.assert_replies(
        "UNREAD.LIST old -> hall 1 300 mixed 139 265 room 33 3300
         UNREAD.POST old mixed 72 mixed 1000 room 200 room 250 -> 174 139 139 34 34
         UNREAD.READ old mixed 260 room 1000 -> 29 5 23",
    );
}

/// Stores one inbox per element of `values`, in `field`, and asserts that all `calls` fail on each.
fn assert_each_rejected(client: &mut Client, field: &[u8], values: Vec<Vec<u8>>, calls: &[&str]) {
    client.call("FLUSHALL");
    let store = |(key, value)| {
        parse_command("HSET")
            .arg(key)
            .arg(decode_fields(&VERSION_2))
            .arg(field)
            .arg(value)
            .clone()
    };
    client.pipeline(values.iter().enumerate().map(store));
    let keys = (0..values.len()).map(|key| key.to_string());
    let calls = keys.flat_map(|key| {
        calls
            .iter()
            .map(move |call| parse_command(&call.replace('$', &key)))
    });
    assert_rejected(client, calls, CORRUPT_INBOX_ERROR);
}

#[test]
fn foreign_or_corrupt_inbox_is_rejected_and_unmodified() {
    let server = Server::start();
    let mut client = server.client();
    let calls = [
        "UNREAD.GET $",
        "UNREAD.DROP $ hall room",
        "UNREAD.LIST $",
        "UNREAD.POST $ hall 301 room 10",
        "UNREAD.READ $ hall 301 room 10",
        "UNREAD.REMOVE $ hall 301 room 10",
    ];
    let valid = decode_fields(&VERSION_2);
    let hall = &valid[&b"hall"[..]];
    // Each field, with the index of the first element of `calls` that reads it.
    for (field, first_call_index) in [(&b""[..], 0), (b"room", 1), (INDEX, 1), (PAGE, 2)] {
        let values = [generate_corruptions(&valid[field]), vec![hall.clone()]].concat();
        assert_each_rejected(&mut client, field, values, &calls[first_call_index..]);
    }
    let foreign_values = vec![b"1".into(), hall.clone()];
    assert_each_rejected(&mut client, b"foreign", foreign_values, &calls);

    client.send(parse_command("HSET in").arg(decode_fields(&VERSION_2)));
    client.assert_replies("HDEL in hall -> 1");
    assert_rejected(
        &mut client,
        calls.map(|call| parse_command(&call.replace('$', "in"))),
        CORRUPT_INBOX_ERROR,
    );
    client.send(parse_command("HSET in").arg(decode_fields(&VERSION_2)));
    client.send(parse_command("HDEL in").arg(""));
    assert_rejected(
        &mut client,
        calls.map(|call| parse_command(&call.replace('$', "in"))),
        "WRONGTYPE ...",
    );
}
