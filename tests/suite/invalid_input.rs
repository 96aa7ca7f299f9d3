//! Invalid input returns an error that names its cause, changes nothing, and never crashes the
//! server.

use fastrand::Rng;
use redis::Cmd;
use test_support::{Config, Server, parse_command, test_cases};

use crate::assert_replies;
use crate::models::generate_commands;

#[test]
fn counter_argument_errors_name_the_cause() {
    assert_replies(
        "QUOTA.REMAINDECR k -> ERR wrong number of arguments...
         UNREAD.GET a b -> ERR wrong number of arguments...
         QUOTA.REMAINDECR k 9223372036854775808 -> ERR n is not an integer or out of range...
         QUOTA.REMAINDECR k 1 TWICE r 60 -> ERR syntax error: unexpected argument at position 3...
         QUOTA.REMAINDECR k 1 ONCE -> ERR syntax error: receipt is missing...
         QUOTA.REMAINDECR k 1 ONCE r -> ERR syntax error: seconds is missing...
         QUOTA.REMAINDECR k 1 ONCE r 0 -> ERR seconds must be from 1 to 315360000...
         QUOTA.REMAINDECR k 1 ONCE r 315360001 -> ERR seconds must be from 1 to 315360000...
         QUOTA.REMAINDECR k 1 ONCE r 60 ONCE s 60 -> ERR syntax error: ONCE is given twice
         QUOTA.REMAINDECR k 1 ONCE k 60 -> ERR the same key is named twice
         UNREAD.INCR k ONCE r 60 -> ERR syntax error: n must come before ONCE
         QUOTA.REMAINSET k ten -> ERR balance is not an integer or out of range...
         QUOTA.REMAINSET k 1 NX nx -> ERR syntax error: NX is given twice
         QUOTA.REMAINSET k 1 PX 5 -> ERR syntax error: unexpected argument at position 3...
         QUOTA.REMAINGET k holds -> ERR wrong number of arguments...
         QUOTA.DAILYINCR k 1 LIMIT -1 -> ERR cap must not be negative...
         QUOTA.DAILYINCR k 1 EX 5 LIMIT 5 EX 5 -> ERR syntax error: EX is given twice
         DBSIZE -> 0",
    );
}

#[test]
fn spend_argument_errors_name_the_cause() {
    assert_replies(
        "QUOTA.SPEND k 1 AND -> ERR syntax error: key is missing
         QUOTA.SPEND k 1 other 1 -> ERR syntax error: expected AND before the next key
         QUOTA.DAILYINCR k 1 ONCE r 60 -> ERR syntax error: a daily count takes no ONCE...
         QUOTA.SPEND k 1 ONCE r 60 AND other 1 -> ERR syntax error: ONCE must come last
         QUOTA.SPEND k 1 AND other 1 ONCE k 60 -> ERR the same key is named twice
         DBSIZE -> 0",
    );
}

#[test]
fn open_argument_errors_name_the_cause() {
    assert_replies(
        "QUOTA.OPEN a JOURNAL journal -> ERR syntax error: JOURNAL is given twice
         QUOTA.OPEN a REMEMBER -> ERR syntax error: seconds is missing...
         QUOTA.OPEN a REMEMBER 0 -> ERR seconds must be from 1 to 315360000...
         QUOTA.OPEN a IDLE -1 -> ERR IDLE must be from 0 to 315360000...
         QUOTA.OPEN a IDLE 315360001 -> ERR IDLE must be from 0 to 315360000...
         QUOTA.OPEN a EX 60 -> ERR syntax error: unexpected argument at position 2...
         DBSIZE -> 0",
    );
}

#[test]
fn account_write_argument_errors_name_the_cause() {
    assert_replies(
        "QUOTA.CHARGE a 1 -> ERR wrong number of arguments...
         QUOTA.CHARGE a 1 b 1 -> ERR syntax error: each account needs an amount, and only labels, a JSON object, may follow the id...
         QUOTA.CHARGE a 1 {\"model\":1} -> ERR syntax error: the id is missing before the labels...
         QUOTA.CHARGE a 1 {\"id\":1} {} -> -1 1 0
         QUOTA.CHARGE a 1 {a}:id -> -1 1 0
         QUOTA.CHARGE a 1 id {model:1} -> ERR syntax error: the labels are not a valid JSON object...
         QUOTA.GRANT a plan 1 ROLLOVER -> ERR syntax error: ROLLOVER needs a value
         QUOTA.CHARGE a -1 id -> ERR n must not be negative...
         QUOTA.CHARGE a 1.5 id -> ERR n is not an integer or out of range...
         QUOTA.CHARGE a 1 b 1 a 1 id -> ERR the same key is named twice
         QUOTA.RESERVE a 1 id 0 -> ERR seconds must be from 1 to 315360000...
         QUOTA.RESERVE a 1 b 1 id -> ERR syntax error: each account needs an amount, and then come the id, the seconds and perhaps UPTO or labels
         QUOTA.RESERVE ticket 60 k holds 1 -> ERR syntax error: each account needs an amount, and then come the id, the seconds and perhaps UPTO or labels
         QUOTA.RELEASE a a id -> ERR the same key is named twice
         QUOTA.SETTLE a -1 id -> ERR cost must not be negative...
         QUOTA.SETTLE ticket 60 k holds 1 -> ERR cost is not an integer or out of range...
         QUOTA.REFUND a -1 id -> ERR n must not be negative...
         DBSIZE -> 0",
    );
}

#[test]
fn account_read_argument_errors_name_the_cause() {
    assert_replies(
        "QUOTA.SHOW a LIMIT 0 -> ERR LIMIT must be from 1 to 10000...
         QUOTA.SHOW a LIMIT 10001 -> ERR LIMIT must be from 1 to 10000...
         QUOTA.SHOW a 5 -> ERR syntax error: unexpected argument at position 2...
         QUOTA.ENTRIES a 0 -> ERR count must be from 1 to 10000...
         QUOTA.ENTRIES a 10001 -> ERR count must be from 1 to 10000...
         QUOTA.PENDING 0 -> ERR count must be from 1 to 10000...
         QUOTA.PENDING 10001 -> ERR count must be from 1 to 10000...
         DBSIZE -> 0",
    );
}

#[test]
fn inbox_argument_errors_name_the_cause() {
    assert_replies(
        "UNREAD.POST in room 0 -> ERR seq must be from 1 to 9223372036854775807...
         UNREAD.READ in room +1 -> ERR seq is not an integer or out of range...
         UNREAD.POST in room 1 hall -> ERR syntax error: seq is missing
         UNREAD.REMOVE in room 1 room -1 -> ERR seq must be from 1 to 9223372036854775807...
         DBSIZE -> 0",
    );
}

#[test]
fn errors_quote_the_option_and_its_value() {
    assert_replies(
        "QUOTA.OPEN a REMEMBER 0 -> ERR seconds must be from 1 to 315360000, got 'REMEMBER' '0'
         QUOTA.GRANT a plan 1 EVERY MONTH -> ERR the n of EVERY n unit is not an integer or out of range, got 'EVERY' 'MONTH'
         QUOTA.GRANT a plan 1 EVERY 0 DAYS -> ERR EVERY must be from 1 to 4294967295, got 'EVERY' '0' 'DAYS'
         QUOTA.GRANT a plan 1 EVERY 1 MOON -> ERR syntax error: the unit must be ..., got 'EVERY' '1' 'MOON'
         QUOTA.GRANT a plan 1 UNTIL 202701310000 -> ERR UNTIL is not a time: ...without separators..., got 'UNTIL' '202701310000'
         QUOTA.CHARGE a 1 b 1.0 id -> ERR n is not an integer or out of range, got '1.0'
         QUOTA.CHARGE a 1 id {x} -> ERR syntax error: the labels are not a valid JSON object, got '{x}'
         QUOTA.DAILYINCR k 1 LIMIT -1 -> ERR cap must not be negative, got 'LIMIT' '-1'
         QUOTA.REMAINSET k 1 PX 5 -> ERR syntax error: unexpected argument at position 3, got 'PX'",
    );
}

#[test]
fn errors_escape_and_truncate_client_bytes() {
    let server = Server::start();
    let mut client = server.client();
    for (value, expected) in [
        (
            b"\r\n+OK\0\xff'%s".to_vec(),
            r"'\r\n+OK\x00\xff\'%s'".to_owned(),
        ),
        (vec![b'x'; 100_000], format!("'{}'...", "x".repeat(64))),
    ] {
        assert_eq!(
            client.send(parse_command("UNREAD.INCR k").arg(value)),
            format!("ERR n is not an integer or out of range, got {expected}")
        );
    }
}

#[test]
fn labels_in_place_of_the_id_are_an_error_in_every_command() {
    let server = Server::start();
    let mut client = server.client();
    let expected = client.call("QUOTA.CHARGE a 10 {\"model\":1}");
    assert!(expected.contains("the id is missing"), "{expected}");
    for (prefix, suffix) in [
        ("QUOTA.MCHARGE a 10", Some("")),
        ("QUOTA.MSETTLE a 10", Some("")),
        ("QUOTA.RESERVE a 10", Some("60")),
        ("QUOTA.SETTLE a 10", None),
        ("QUOTA.REFUND a 10", None),
        ("QUOTA.RELEASE a", None),
    ] {
        let reply = client.send(parse_command(prefix).arg("{\"model\":1}").arg(suffix));
        assert!(reply.starts_with(&expected), "{prefix}: {reply}");
    }
}

#[test]
fn integer_parsing_matches_redis() {
    let server = Server::start();
    let mut client = server.client();
    let inputs = "0|7|-7|+2|02|00|-0|-02|2.0|1e3| 2|2 ||-|--2|0x10|2\0|٢|9223372036854775807|\
        9223372036854775808|-9223372036854775808|-9223372036854775809|18446744073709551617";
    for text in inputs.split('|') {
        let replies = client.pipeline([
            parse_command("SET k").arg(text).clone(),
            parse_command("INCRBY k 0"),
            parse_command("QUOTA.REMAINGET k"),
            parse_command("QUOTA.REMAINSET other").arg(text).clone(),
        ]);
        let [redis, stored, argument] = [1, 2, 3].map(|i| replies[i].parse::<i64>().ok());
        assert_eq!((stored, argument), (redis, redis), "{text:?}");
    }
}

const COUNTER_CALLS: &str = "QUOTA.REMAININCR $ 1, QUOTA.REMAINSET $ 1, QUOTA.REMAINSET $ 1 NX, \
    QUOTA.DAILYINCR $ 1, QUOTA.DAILYGET $, UNREAD.INCR $, UNREAD.DECR $, \
    UNREAD.INCR k 1 ONCE $ 60, QUOTA.SPEND k 1 AND $ 1, QUOTA.SPEND k 1 ONCE $ 60";
const ACCOUNT_CALLS: &str = "QUOTA.OPEN $, QUOTA.GRANT $ plan 1, QUOTA.CHARGE $ 0 id, QUOTA.CHARGE a 0 $ 0 id, \
    QUOTA.RESERVE gone 0 $ 0 id 60, QUOTA.RELEASE a $ id, QUOTA.SETTLE a 1 $ 1 id, \
    QUOTA.REFUND a 0 $ 0 id, QUOTA.SHOW $, QUOTA.ENTRIES $ 1, QUOTA.ACK $ cursor";
const INBOX_CALLS: &str = "UNREAD.POST $ room 1, UNREAD.READ $ room 1, UNREAD.REMOVE $ room 1, UNREAD.DROP $ room, UNREAD.LIST $";

test_cases! {
    wrong_key_type_is_an_error_in_every_position:
    counter_commands(COUNTER_CALLS, "", true),
    counter_or_account_commands("QUOTA.REMAINDECR $ 1, QUOTA.REMAINGET $", "account", true),
    counter_or_inbox_commands("UNREAD.GET $", "inbox", true),
    account_commands(ACCOUNT_CALLS, "account", false),
    inbox_commands(INBOX_CALLS, "inbox", false),
}

/// Runs `lines` with `$` replaced by each key but `accepted_key`. With `accepts_counter`, a string
/// is the right type, so a non-integer one returns `ERR` instead of `WRONGTYPE`.
fn wrong_key_type_is_an_error_in_every_position(
    lines: &str,
    accepted_key: &str,
    accepts_counter: bool,
) {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(
        "RPUSH list x -> 1
         SADD set x -> 1
         HSET hash x 1 -> 1
         XADD stream 1-1 x 1 -> 1-1
         ZADD zset 1 x -> 1
         MSET text abc k 100 -> OK
         QUOTA.OPEN account -> 0 0
         QUOTA.OPEN a -> 0 0
         UNREAD.POST inbox room 1 -> 1 1",
    );
    let before = client.snapshot_keyspace();
    let keys = [
        "list", "set", "hash", "stream", "zset", "text", "account", "inbox",
    ];
    for line in lines.split(", ") {
        for key in keys.into_iter().filter(|key| *key != accepted_key) {
            let error = if accepts_counter && key == "text" {
                "ERR the"
            } else {
                "WRONGTYPE"
            };
            client.assert_replies(&format!("{} -> {error}...", line.replace('$', key)));
        }
    }
    assert_eq!(client.snapshot_keyspace(), before);
}

#[test]
fn calls_are_limited_to_64_legs() {
    let server = Server::start();
    let mut client = server.client();
    let setup = |i| {
        [
            format!("SET k{i} 10"),
            format!("QUOTA.OPEN a{i}"),
            format!("QUOTA.GRANT a{i} plan 10"),
        ]
    };
    client.pipeline((0..65).flat_map(setup).map(|line| parse_command(&line)));
    for (name, leg, separator, tail, value) in [
        ("QUOTA.SPEND", "k$ 1", " AND ", "ONCE r 600", " 9"),
        ("QUOTA.CHARGE", "a$ 1", " ", "first", " 9"),
        ("QUOTA.RESERVE", "a$ 3", " ", "second 600", " 6"),
        ("QUOTA.RELEASE", "a$", " ", "second", " 9"),
        ("QUOTA.SETTLE", "a$ 2", " ", "second", " 7"),
        ("QUOTA.REFUND", "a$ 1", " ", "second", " 8"),
    ] {
        let line = |legs| {
            let legs: Vec<_> = (0..legs)
                .map(|i: usize| leg.replace('$', &i.to_string()))
                .collect();
            format!("{name} {} {tail}", legs.join(separator))
        };
        let values = value.repeat(64);
        for legs in [65, 20_000] {
            client.assert_replies(&format!(
                "{} -> ERR too many ...: the limit is 64",
                line(legs)
            ));
        }
        client.assert_replies(&format!("{0} -> 0{values}\n{0} -> 1{values}", line(64)));
    }
}

/// Replaces, removes or inserts up to 29 random arguments in `valid_command`.
fn mutate_command(rng: &mut Rng, valid_command: &str, dictionary: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut arguments: Vec<_> = valid_command
        .split_whitespace()
        .map(|argument| argument.as_bytes().to_vec())
        .collect();
    let edit_count = if rng.u8(0..5) == 0 {
        rng.usize(0..30)
    } else {
        rng.usize(0..3)
    };
    for _ in 0..edit_count {
        let index = rng.usize(1..=arguments.len());
        let argument = match rng.u16(0..400) {
            0 => vec![b'9'; 1 << 17],
            1..20 => (0..rng.usize(0..40)).map(|_| rng.u8(..)).collect(),
            _ => rng.choice(dictionary).unwrap().clone(),
        };
        match (rng.u8(0..4), arguments.get_mut(index)) {
            (0, Some(_)) => drop(arguments.remove(index)),
            (1 | 2, Some(slot)) => *slot = argument,
            _ => arguments.insert(index, argument),
        }
    }
    arguments
}

/// Generates calls of every command, most of them mutated.
pub fn generate_mutated_commands(seed: u64) -> impl Iterator<Item = Vec<Vec<u8>>> {
    let dictionary = "AND ONCE once LIMIT EX NX JOURNAL REMEMBER FROM UNTIL EVERY USED PERIOD VERSION DAYS \
        k1 k2 a b in room receipt1 req-1 debt list hash text 0 -1 -0 +1 1.5 7000 315360000 315360001 \
        9223372036854775807 9223372036854775808 -9223372036854775808 253402300799 \
        9999-12-31T23:59:59Z 2000-01-01T00:00[Pacific/Apia] %s%n \0 ";
    let dictionary: Vec<_> = dictionary
        .split(' ')
        .map(|argument| argument.as_bytes().to_vec())
        .collect();
    let mut rng = Rng::with_seed(seed);
    generate_commands(seed)
        .enumerate()
        .map(move |(index, call)| {
            let rare_command = [
                "QUOTA.PENDING 5",
                "QUOTA.DOUBTS 5",
                "QUOTA.CLOSE k1",
                "QUOTA.REMAKE k2 1 note 60 SETTINGS 60 0 0 0 ID twelve-bytes 1 5 0 1 pack 0 5",
                "QUOTA.APPLY a b change",
                "QUOTA.MCHARGE a 1 m1 {} b 2 m1 {} a 3 m2 {}",
                "QUOTA.MSETTLE a 1 m3 {} b 2 m3 {}",
                "QUOTA.BOOKS a 5 0",
                "QUOTA.BOOKS a 0 0 0",
                "QUOTA.MEND a 1 old new 0-0",
                "QUOTA.REMAKE k1 1 note 60",
            ]
            .get(index % 100);
            mutate_command(&mut rng, rare_command.unwrap_or(&&*call), &dictionary)
        })
}

#[test]
fn mutated_commands_that_fail_change_nothing() {
    let server = Config::new("notify-keyspace-events KEA").start();
    let replica = server.add_replica(Config::new(""));
    let (mut client, mut calls, mut error_count) =
        (server.client(), generate_mutated_commands(4), 0);
    for _ in 0..25 {
        client.assert_replies(
            "FLUSHALL -> OK\nMSET k1 50 k2 50 k3 50 text abc -> OK\nRPUSH list x -> 1",
        );
        client
            .assert_replies("HSET hash x 1 -> 1\nQUOTA.OPEN a JOURNAL -> 0 0\nQUOTA.OPEN b -> 0 0");
        client.assert_replies("QUOTA.GRANT a wallet 900 -> 0 900\nQUOTA.OPEN c -> 0 0");
        let calls: Vec<_> = calls.by_ref().take(200).collect();
        // The transaction prevents background writes between a call and the digests around it.
        let wrap_with_digests = |arguments| {
            let [multi, digest, exec] = ["MULTI", "DEBUG DIGEST", "EXEC"].map(parse_command);
            [
                multi,
                digest.clone(),
                Cmd::new().arg(arguments).clone(),
                digest,
                exec,
            ]
        };
        let replies = client.pipeline(calls.iter().flat_map(wrap_with_digests));
        for (arguments, [.., reply]) in calls.iter().zip(replies.as_chunks::<5>().0) {
            let (before, rest) = reply.split_once(' ').unwrap();
            if ["ERR ", "WRONGTYPE ", "CONFLICT "]
                .iter()
                .any(|code| rest.starts_with(code))
            {
                error_count += 1;
                assert!(
                    rest.ends_with(before),
                    "{}: {reply}",
                    arguments.join(&b' ').escape_ascii()
                );
            }
        }
        replica.wait_for_digest_of(&server);
    }
    assert!(
        (1500..4000).contains(&error_count),
        "{error_count} errors, expected 1500..4000"
    );
}
