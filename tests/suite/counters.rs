//! The nine single-counter commands.

use test_support::{Server, parse_command};

use crate::assert_replies;

#[test]
fn debit_requires_sufficient_balance_and_preserves_ttl() {
    assert_replies(
        "QUOTA.REMAINDECR quota:remain:7:1 1 -> -1
         EXISTS quota:remain:7:1 -> 0
         SET quota:remain:7:1 100 EX 500 -> OK
         QUOTA.REMAINDECR quota:remain:7:1 91 -> 9
         QUOTA.REMAINDECR quota:remain:7:1 10 -> -2
         QUOTA.REMAINDECR quota:remain:7:1 9 -> 0
         QUOTA.REMAINDECR quota:remain:7:1 0 -> 0
         GET quota:remain:7:1 -> 0
         TTL quota:remain:7:1 -> 490..500",
    );
}

#[test]
fn negative_amounts_are_rejected() {
    assert_replies(
        "SET k 10 -> OK
         QUOTA.REMAINDECR k -5 -> ERR n must not be negative...
         QUOTA.REMAININCR k -5 -> ERR n must not be negative...
         QUOTA.DAILYINCR k -5 -> ERR n must not be negative...
         UNREAD.INCR k -5 -> ERR n must not be negative...
         UNREAD.DECR k -5 -> ERR n must not be negative...
         GET k -> 10",
    );
}

#[test]
fn counters_are_exact_over_the_i64_range() {
    assert_replies(
        "SET k 9007199254740995 -> OK
         QUOTA.REMAINDECR k 9007199254740996 -> -2
         QUOTA.REMAINDECR k 2 -> 9007199254740993
         QUOTA.REMAINSET k -9223372036854775808 -> -9223372036854775808
         QUOTA.REMAININCR k 9223372036854775807 -> -1
         QUOTA.REMAINSET k 9223372036854775807 -> 9223372036854775807
         QUOTA.REMAININCR k 1 -> ERR the result would overflow...
         UNREAD.INCR k -> ERR the result would overflow...
         QUOTA.DAILYINCR k 1 -> ERR the result would overflow...
         QUOTA.DAILYINCR k 1 LIMIT 9223372036854775807 -> -2
         QUOTA.REMAINDECR k 9223372036854775807 -> 0
         SET k -9223372036854775808 -> OK
         UNREAD.INCR k 9223372036854775807 -> 9223372036854775807",
    );
}

#[test]
fn remainincr_requires_an_existing_key() {
    assert_replies(
        "QUOTA.REMAININCR k 30 -> nil
         QUOTA.REMAINGET k -> nil
         EXISTS k -> 0
         SET k -31 EX 500 -> OK
         QUOTA.REMAININCR k 30 -> -1
         QUOTA.REMAINGET k -> -1
         TTL k -> 490..500",
    );
}

#[test]
fn remainset_nx_keeps_the_first_value() {
    assert_replies(
        "QUOTA.REMAINSET k 100 NX EX 500 -> 100
         QUOTA.REMAINDECR k 30 -> 70
         QUOTA.REMAINSET k 100 NX EX 500 -> 70
         QUOTA.REMAINSET k 100 ex 9000 nx -> 70
         TTL k -> 490..500",
    );
}

#[test]
fn remainset_changes_ttl_only_with_ex() {
    assert_replies(
        "QUOTA.REMAINSET k 5 -> 5
         TTL k -> -1
         QUOTA.REMAINSET k 5 EX 500 -> 5
         QUOTA.REMAINSET k -6 -> -6
         TTL k -> 490..500
         QUOTA.REMAINSET k 7 EX 315360000 -> 7
         TTL k -> 315359990..315360000",
    );
}

#[test]
fn daily_count_enforces_its_limit_and_always_expires() {
    assert_replies(
        "QUOTA.DAILYGET d -> 0
         QUOTA.DAILYINCR d 6 LIMIT 5 -> -2
         QUOTA.DAILYINCR d 0 -> 0
         EXISTS d -> 0
         QUOTA.DAILYINCR d 4 LIMIT 5 EX 100 -> 4
         QUOTA.DAILYINCR d 2 LIMIT 5 EX 100 -> -2
         QUOTA.DAILYINCR d 1 ex 9000 limit 5 -> 5
         TTL d -> 90..100
         SET d -3 -> OK
         QUOTA.DAILYGET d -> 0
         QUOTA.DAILYINCR d 2 -> 2
         TTL d -> 172790..172800",
    );
}

#[test]
fn unread_count_saturates_at_zero() {
    assert_replies(
        "UNREAD.DECR u -> 0
         EXISTS u -> 0
         UNREAD.INCR u 3 -> 3
         UNREAD.DECR u -> 2
         UNREAD.DECR u 5 -> 0
         SET u -4 -> OK
         UNREAD.GET u -> 0
         UNREAD.DECR u -> 0
         GET u -> -4
         UNREAD.INCR u -> 1",
    );
}

#[test]
fn counters_interoperate_with_built_in_commands() {
    assert_replies(
        "MSET k 1000 other 1000 -> OK
         QUOTA.REMAINDECR k 1 -> 999
         INCRBY k 2 -> 1001
         COPY k copy -> 1
         QUOTA.REMAINDECR k 1 -> 1000
         APPEND k 0 -> 5
         QUOTA.REMAINDECR k 9991 -> 9
         MGET k other copy -> 9 1000 1001",
    );
}

#[test]
fn reads_preserve_int_encoding() {
    assert_replies(
        "SET k 123456 -> OK
         QUOTA.REMAINGET k -> 123456
         QUOTA.DAILYGET k -> 123456
         UNREAD.GET k -> 123456
         OBJECT ENCODING k -> int",
    );
}

#[test]
fn expired_counter_is_treated_as_missing() {
    assert_replies(
        "DEBUG SET-ACTIVE-EXPIRE 0 -> OK
         SET k 100 PX 1 -> OK
         SET d 100 PX 1 -> OK
         DEBUG SLEEP 0.003 -> OK
         QUOTA.REMAINDECR k 1 -> -1
         QUOTA.DAILYINCR d 1 EX 50 -> 1
         TTL d -> 40..50",
    );
}

#[test]
fn keys_are_binary_safe() {
    let server = Server::start();
    let mut client = server.client();
    let names: [&[u8]; 6] = [b"", b"a\0b", b"a\0c", b"\xff\xfe", b"\xff\xfd", b"%s%n\r\n"];
    for (balance, name) in (10..).zip(names) {
        client.send(parse_command("QUOTA.REMAINSET").arg(name).arg(balance));
    }
    for (remaining, name) in (9..).zip(names) {
        let receipt = [name, b"\0receipt"].concat();
        let debit = parse_command("QUOTA.REMAINDECR")
            .arg(name)
            .arg(1)
            .arg("ONCE")
            .arg(receipt)
            .arg(60)
            .clone();
        assert_eq!(
            client.pipeline([debit.clone(), debit]),
            [remaining.to_string(), remaining.to_string()]
        );
        assert_eq!(
            client.send(parse_command("GET").arg(name)),
            remaining.to_string()
        );
    }
}
