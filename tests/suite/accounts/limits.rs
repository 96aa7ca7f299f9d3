//! Size and range limits of an account.

use test_support::{Server, matches_pattern, parse_command};

use super::{FUNDED_ACCOUNT_SCRIPT, assert_funded_replies, get_show_field};

#[test]
fn id_and_grant_name_lengths_are_limited() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(FUNDED_ACCOUNT_SCRIPT);
    for (prefix, suffix, limit) in [
        ("QUOTA.GRANT a", "5", 128),
        ("QUOTA.RESERVE a 1", "600", 256),
        ("QUOTA.RELEASE a", "", 256),
        ("QUOTA.SETTLE a 1", "", 256),
        ("QUOTA.REFUND a 1", "", 256),
    ] {
        let mut send = |len| {
            let tail: Vec<_> = suffix.split_whitespace().collect();
            client.send(parse_command(prefix).arg("x".repeat(len)).arg(tail))
        };
        for len in [0, limit + 1] {
            let reply = send(len);
            assert!(
                matches_pattern(&reply, &format!("ERR ...1 to {limit} bytes...")),
                "{prefix}: {reply}"
            );
        }
        assert!(send(limit).starts_with("0 "), "{prefix}");
    }
    client.assert_replies(&format!(
        "QUOTA.CHARGE a 1 {} -> ERR ...1 to 256 bytes...",
        "y".repeat(257)
    ));
}

#[test]
fn account_is_limited_to_10000_active_grants() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(
        "QUOTA.OPEN a JOURNAL -> 0 0\nQUOTA.GRANT a ended 1 UNTIL 1700000000 -> 0 0",
    );
    client.pipeline((0..10_000).map(|i| parse_command(&format!("QUOTA.GRANT a g{i} 1"))));
    client.assert_replies(
        "QUOTA.GRANT a extra 1 -> ERR ...10000...
         QUOTA.GRANT a extra 1 FROM 9000000000 -> ERR ...10000...
         QUOTA.GRANT a ended 1 VERSION 1 -> ERR ...10000...
         QUOTA.GRANT a g0 2 VERSION 1 -> 0 10001
         QUOTA.GRANT a g0 2 UNTIL 1700000000 VERSION 2 -> 0 9999
         QUOTA.GRANT a extra 1 -> 0 10000
         QUOTA.CHARGE a 10000 all -> 0 0
         DEBUG RELOAD -> OK
         QUOTA.GRANT a next 1 -> 0 1
         QUOTA.REFUND a 10000 all -> 0 10001",
    );
}

#[test]
fn account_is_limited_to_100000_live_holds() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a -> 0 0\nQUOTA.GRANT a plan 500000 -> 0 500000");
    let reserve_script =
        "for id = ARGV[1], ARGV[1] + 4999 do redis.call('QUOTA.RESERVE', 'a', 1, id, 6000) end";
    client.pipeline((0..20).map(|i| {
        parse_command("EVAL")
            .arg(reserve_script)
            .arg(0)
            .arg(i * 5000)
            .clone()
    }));
    assert_eq!(get_show_field(&mut client, "a", "hold_count"), 100_000);
    client.assert_replies(
        "QUOTA.RESERVE a 1 extra 600 -> ERR ...100000...
         QUOTA.RESERVE a 2 7 9000 -> 1 399999
         QUOTA.RELEASE a 8 -> 0 400000
         QUOTA.RESERVE a 1 extra 600 -> 0 399999",
    );
}

#[test]
fn credit_cannot_overflow_i64() {
    assert_funded_replies(
        "QUOTA.GRANT a huge 9223372036854775708 -> ERR ...
         QUOTA.GRANT a huge 9223372036854775708 FROM 1700000000 EVERY 99 YEARS USED 50 PERIOD 1700000000 -> ERR ...
         QUOTA.GRANT a huge 9223372036854775708 FROM 9000000000 -> ERR ...
         QUOTA.GRANT a huge 0 USED -9223372036854775808 -> ERR ...
         QUOTA.GRANT a huge 1 FROM 1700000000 EVERY 1 DAY ROLLOVER 9223372036854775707 -> ERR ...
         QUOTA.GRANT a ended 9223372036854775807 UNTIL 1700000000 -> 0 100
         QUOTA.GRANT a huge 9223372036854775707 -> 0 9223372036854775807
         QUOTA.CHARGE a 9223372036854775806 r1 -> 0 1
         QUOTA.REFUND a 9223372036854775806 r1 -> 0 9223372036854775807",
    );
}

#[test]
fn debt_and_holds_cannot_overflow_i64() {
    assert_funded_replies(
        "QUOTA.RESERVE a 100 held 600 -> 0 0
         QUOTA.GRANT a plan 0 VERSION 1 -> 0 -100
         QUOTA.SETTLE a 9223372036854775708 r1 -> ERR ...
         QUOTA.SETTLE a 9223372036854775707 r1 -> 0 -9223372036854775807
         QUOTA.SETTLE gone 1 a 1 r2 -> ERR ...
         QUOTA.GRANT a loaded 0 USED 1 -> ERR ...
         QUOTA.SETTLE a 100 held -> 0 -9223372036854775807",
    );
}
