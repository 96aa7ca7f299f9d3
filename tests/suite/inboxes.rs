//! Inboxes.

use test_support::{Client, Config, Server, parse_command, test_cases};

use crate::assert_replies;

#[test]
fn read_and_post_are_commutative_and_idempotent() {
    assert_replies(
        "UNREAD.READ in room 1 -> 0 0
         UNREAD.POST in room 1 -> 0 0
         UNREAD.POST in room 2 -> 1 1
         UNREAD.READ in room 1 -> 1 1
         UNREAD.POST in room 2 -> 1 1",
    );
}

#[test]
fn repeated_read_does_not_affect_other_conversations() {
    assert_replies(
        "UNREAD.POST in a 1 b 1 -> 2 1 1
         UNREAD.POST in a 2 b 2 -> 4 2 2
         UNREAD.READ in a 3 -> 2 0
         UNREAD.READ in a 3 -> 2 0
         UNREAD.GET in -> 2",
    );
}

#[test]
fn mark_all_read_preserves_a_concurrent_message() {
    assert_replies(
        "UNREAD.POST in a 501 b 7 -> 2 1 1
         UNREAD.LIST in -> a 1 501 b 1 7
         UNREAD.POST in a 502 -> 3 2
         UNREAD.READ in a 501 b 7 -> 1 1 0
         UNREAD.LIST in -> a 1 502
         UNREAD.DROP in a b -> 0
         EXISTS in -> 0",
    );
}

#[test]
fn message_ids_may_be_sparse() {
    assert_replies(
        "UNREAD.POST in room 1799000000000 -> 1 1
         UNREAD.POST in room 1799000060000 room 1799000000000 -> 2 2 2
         UNREAD.READ in room 1799000030000 -> 1 1
         UNREAD.POST in room 9223372036854775807 hall 1 room 9223372036854775806 -> 4 3 1 3
         UNREAD.LIST in -> hall 1 1 room 3 9223372036854775807
         UNREAD.READ in room 9223372036854775807 room 1 -> 1 0 0",
    );
}

#[test]
fn removed_message_is_not_counted_in_either_order() {
    assert_replies(
        "UNREAD.POST in room 1 room 2 -> 2 2 2
         UNREAD.REMOVE in room 2 room 3 -> 1 1 1
         UNREAD.LIST in -> room 1 2
         UNREAD.POST in room 3 room 2 room 4 -> 2 2 2 2
         UNREAD.READ in room 1 -> 1 1",
    );
}

#[test]
fn post_after_drop_counts_as_one_message() {
    assert_replies(
        "UNREAD.POST in room 10 -> 1 1
         UNREAD.DROP in room room -> 0
         UNREAD.POST in room 10 -> 1 1
         UNREAD.POST in room 500 -> 2 2",
    );
}

#[test]
fn drop_resets_the_read_position() {
    assert_replies(
        "UNREAD.POST in a 5 b 5 -> 2 1 1
         UNREAD.READ in a 9 -> 1 0
         UNREAD.DROP in a never -> 1
         UNREAD.POST in a 7 -> 2 1
         TYPE in -> hash",
    );
}

#[test]
fn missing_or_expired_inbox_is_empty() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(
        "DEBUG SET-ACTIVE-EXPIRE 0 -> OK
         UNREAD.POST old room 1 -> 1 1
         PEXPIRE old 1 -> 1
         DEBUG SLEEP 0.003 -> OK
         UNREAD.GET old -> 0
         UNREAD.DROP never room -> 0
         DBSIZE -> 0",
    );
    assert_eq!(
        client.query::<redis::Value>("UNREAD.LIST never"),
        redis::Value::Array(vec![])
    );
}

#[test]
fn conversation_names_are_1_to_256_bytes_and_listed_in_byte_order() {
    let server = Server::start();
    let mut client = server.client();
    let names: [&[u8]; 8] = [
        b"\0",
        b"10",
        b"9",
        b"B",
        b"a\0b",
        b"a\0c",
        b"\xfe",
        &[0xff; 256],
    ];
    for name in names.iter().rev() {
        client.send(parse_command("UNREAD.POST in").arg(name).arg(3));
    }
    for name in [&b""[..], &[b'x'; 257]] {
        for call in [
            parse_command("UNREAD.POST in").arg(name).arg(1),
            parse_command("UNREAD.DROP in").arg(name),
        ] {
            let reply = client.send(call);
            assert!(
                reply.starts_with("ERR") && reply.contains("1 to 256 bytes"),
                "{reply}"
            );
        }
    }
    let listed: Vec<(Vec<u8>, i64, i64)> = client.query("UNREAD.LIST in");
    assert_eq!(listed, names.map(|name| (name.to_vec(), 1, 3)));
}

#[test]
fn conversations_are_limited_to_1000_per_call_and_50000_per_inbox() {
    let server = Server::start();
    let mut client = server.client();
    let arguments = |names: std::ops::Range<u32>, seq| {
        names
            .map(|name| format!("c{name}{seq}"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    for (name, seq) in [
        ("POST", " 1"),
        ("READ", " 1"),
        ("REMOVE", " 1"),
        ("DROP", ""),
    ] {
        client.assert_replies(&format!(
            "UNREAD.{name} in {} -> ERR ...1000",
            arguments(0..1001, seq)
        ));
    }
    for first in (0..50_000).step_by(1000) {
        let total = first + 1000;
        client.assert_replies(&format!(
            "UNREAD.POST in {} -> {total} 1 1 ...",
            arguments(first..total, " 1")
        ));
    }
    client.assert_replies(
        "UNREAD.POST in c0 2 extra 1 -> ERR ...50000...
         UNREAD.READ in extra 1 -> ERR ...50000...
         UNREAD.REMOVE in extra 1 -> ERR ...50000...
         UNREAD.POST in c0 2 c0 3 -> 50002 3 3
         UNREAD.DROP in c1 -> 50001
         UNREAD.POST in extra 1 more 1 -> ERR ...50000...
         UNREAD.POST in extra 1 -> 50002 1",
    );
    assert_eq!(
        client
            .query::<Vec<(String, i64, i64)>>("UNREAD.LIST in")
            .len(),
        50_000
    );
}

/// Sends `UNREAD.{operation} in room {id}` for `ids`, `ids_per_call` at a time. Returns the unread
/// total.
fn send_ids(
    client: &mut Client,
    operation: &str,
    ids: impl IntoIterator<Item = i64>,
    ids_per_call: usize,
) -> i64 {
    let pairs: Vec<_> = ids.into_iter().map(|id| ("room", id)).collect();
    let call = |pairs| {
        parse_command(&format!("UNREAD.{operation} in"))
            .arg(pairs)
            .clone()
    };
    client.pipeline(pairs.chunks(ids_per_call).map(call));
    client.query("UNREAD.GET in")
}

/// Returns the Snowflake id of message `n`, at about one message per minute.
fn get_snowflake_id(n: i64) -> i64 {
    ((1 << 38) + n * 60_000 + n * n % 50_000) << 22
}

fn generate_random_ids(count: usize) -> Vec<i64> {
    let mut rng = fastrand::Rng::with_seed(2);
    (0..count).map(|_| rng.i64(1..)).collect()
}

fn get_memory_usage(client: &mut Client) -> i64 {
    client.query("MEMORY USAGE in SAMPLES 0")
}

#[test]
fn consecutive_ids_use_one_short_field_in_any_order() {
    let server = Server::start();
    let mut client = server.client();
    let mut ids: Vec<_> = (1..=30_000).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut ids);
    assert_eq!(send_ids(&mut client, "POST", ids, 1000), 30_000);
    client.assert_replies("HLEN in -> 2\nHSTRLEN in room -> 10");
}

test_cases! {
    sparse_ids_use_at_most_12_bytes_each_until_read:
    ascending((0..10_000).map(get_snowflake_id).collect()),
    descending((0..10_000).rev().map(get_snowflake_id).collect()),
    random(generate_random_ids(10_000)),
}

fn sparse_ids_use_at_most_12_bytes_each_until_read(ids: Vec<i64>) {
    let server = Server::start();
    let mut client = server.client();
    assert_eq!(send_ids(&mut client, "POST", ids.clone(), 100), 10_000);
    assert_eq!(
        send_ids(&mut client, "REMOVE", ids[..1000].to_vec(), 100),
        9000
    );
    assert!(get_memory_usage(&mut client) <= 12 * 10_000);
    assert_eq!(send_ids(&mut client, "READ", [i64::MAX], 1), 0);
    client.assert_replies("HLEN in -> 2\nHSTRLEN in room -> 16");
}

#[test]
fn memory_is_bounded_and_count_saturates_above_the_id_limit() {
    let server = Server::start();
    let mut client = server.client();
    let mut send_ids = |operation, ids: std::ops::Range<i64>| {
        send_ids(&mut client, operation, ids.map(get_snowflake_id), 1000)
    };
    assert_eq!(send_ids("POST", 0..12_000), 12_000);
    let bytes_at_limit = get_memory_usage(&mut server.client());
    assert_eq!(send_ids("POST", 12_000..30_000), 12_000);
    assert_eq!(send_ids("REMOVE", 29_000..31_000), 12_000);
    assert!(get_memory_usage(&mut server.client()) < bytes_at_limit * 21 / 20);

    let mut watcher = server.client();
    watcher.assert_replies("WATCH in -> OK");
    send_ids("POST", 0..30_000);
    send_ids("REMOVE", 29_000..31_000);
    watcher.assert_replies("MULTI -> OK\nPING -> QUEUED\nEXEC -> PONG");
    assert_eq!(send_ids("READ", 18_998..18_999), 12_000);
    assert_eq!(send_ids("READ", 18_999..19_000), 10_000);
}

#[test]
fn removals_alone_keep_the_count_at_zero() {
    let server = Server::start();
    let mut client = server.client();
    assert_eq!(
        send_ids(
            &mut client,
            "REMOVE",
            (0..13_000).map(get_snowflake_id),
            1000
        ),
        0
    );
    assert_eq!(
        send_ids(&mut client, "POST", [get_snowflake_id(13_000)], 1),
        1
    );
}

#[test]
fn post_replication_size_is_bounded_and_needs_no_module() {
    let server = Server::start();
    let replica = server.add_replica(Config::new("").without_module());
    let mut client = server.client();
    let mut measure_bytes_per_post = |ids: Vec<i64>, ids_per_call| {
        let before = client.get_info_integer("master_repl_offset");
        send_ids(&mut client, "POST", ids.clone(), ids_per_call);
        (client.get_info_integer("master_repl_offset") - before) / ids.len() as i64
    };
    let in_order_ids = |from, count| Vec::from_iter((from..from + count).map(get_snowflake_id));
    let out_of_order_ids =
        |from| Vec::from_iter(in_order_ids(from, 200).iter().map(|id| id + 1000));
    let small_inbox_bytes =
        [in_order_ids(0, 500), out_of_order_ids(100)].map(|ids| measure_bytes_per_post(ids, 1));
    measure_bytes_per_post(in_order_ids(500, 10_000), 1000);
    let large_inbox_bytes = [in_order_ids(10_500, 500), out_of_order_ids(5000)]
        .map(|ids| measure_bytes_per_post(ids, 1));
    for (small, large) in small_inbox_bytes.into_iter().zip(large_inbox_bytes) {
        assert!(
            large < small * 5 / 4 && large < 700,
            "{small}, and then {large}"
        );
    }
    replica.wait_for_digest_of(&server);
    send_ids(&mut client, "READ", [get_snowflake_id(7000)], 1);
    replica.wait_for_digest_of(&server);
    client.assert_replies("UNREAD.DROP in room -> 0");
    replica.client().assert_replies("DBSIZE ~> 0");
}

#[test]
fn conversation_cannot_use_a_reserved_page_name() {
    let server = Server::start();
    let mut client = server.client();
    send_ids(&mut client, "POST", (0..100).map(get_snowflake_id), 100);
    let mut names: Vec<Vec<u8>> = client.query("HKEYS in");
    names.retain(|name| name.len() > "room".len());
    assert_eq!(names.len(), 2);
    for name in names {
        let reply = client.send(parse_command("UNREAD.DROP in").arg(name));
        assert!(reply.starts_with("ERR the conversation's name"), "{reply}");
    }
}

#[test]
fn removals_beyond_the_limit_do_not_inflate_the_count() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("UNREAD.POST in room 1 room 500 room 7000001 -> 3 3 3 3");
    for batch in 0..30_u64 {
        let mut command = parse_command("UNREAD.REMOVE in");
        for index in 1..=1000 {
            command.arg("room").arg((batch * 1000 + index) * 1000);
        }
        assert!(client.send(&command).starts_with("3 3 "));
    }
    client.assert_replies(
        "MEMORY USAGE in SAMPLES 0 -> 1..100000
         UNREAD.POST in room 200 room 30000000 -> 4 4 4
         UNREAD.REMOVE in room 500 -> 3 3
         UNREAD.READ in room 200 -> 1 1
         UNREAD.READ in room 30000000 -> 0 0
         HLEN in -> 2",
    );
    assert!(client.query::<Vec<String>>("UNREAD.LIST in").is_empty());
}

#[test]
fn list_of_a_large_inbox_is_exact_with_stale_or_missing_hints() {
    let server = Server::start();
    let mut client = server.client();
    let read = |index| parse_command(&format!("UNREAD.READ in room-{index} 1"));
    client.pipeline((0..1000).map(read));
    client.assert_replies(
        "UNREAD.POST in room-7 2 -> 1 1
         UNREAD.LIST in -> room-7 1 2
         COPY in copy -> 1
         UNREAD.READ in room-7 2 -> 0 0
         UNREAD.POST in room-9 2 room-8 2 room-9 3 -> 3 2 1 2
         UNREAD.LIST in -> room-8 1 2 room-9 2 3
         UNREAD.DROP in room-8 -> 2
         UNREAD.LIST in -> room-9 2 3
         UNREAD.LIST copy -> room-7 1 2
         RENAME copy in -> OK
         UNREAD.LIST in -> room-7 1 2
         UNREAD.POST in room-7 3 -> 2 2
         UNREAD.LIST in -> room-7 2 3",
    );
}
