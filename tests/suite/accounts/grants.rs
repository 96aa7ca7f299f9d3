//! `QUOTA.OPEN`, `QUOTA.GRANT` and timestamp parsing.

use test_support::Server;

use super::{assert_funded_replies, run_timeline};
use crate::assert_replies;

#[test]
fn reopening_changes_only_the_given_settings() {
    assert_funded_replies(
        "QUOTA.SHOW a -> ... journal 0 remember 3600 idle 0 ...
         quota.open a idle 900 Journal -> 0 100
         QUOTA.OPEN a REMEMBER 60 -> 0 100
         QUOTA.OPEN a -> 1 100
         QUOTA.SHOW a -> ... journal 1 remember 60 idle 900 ...
         QUOTA.OPEN a IDLE 0 -> 0 100
         QUOTA.SHOW a -> ... journal 1 remember 60 idle 0 ...",
    );
}

#[test]
fn top_up_delivered_twice_around_load_counts_once() {
    assert_replies(
        "QUOTA.OPEN a JOURNAL -> 0 0
         QUOTA.GRANT a quota 110 USED 0 VERSION 8 -> 0 110
         QUOTA.CHARGE a 30 r1 -> 0 80
         QUOTA.OPEN a JOURNAL -> 1 80
         QUOTA.GRANT a quota 110 USED 0 VERSION 9 -> 0 80",
    );
}

#[test]
fn grant_with_stale_version_is_ignored() {
    assert_replies(
        "QUOTA.OPEN a -> 0 0
         QUOTA.GRANT a plan 1 USED 0 VERSION 5 -> 0 1
         QUOTA.GRANT a plan 1000 USED 0 VERSION 4 -> 1 1
         QUOTA.GRANT a plan 1000 VERSION 5 -> CONFLICT ...
         QUOTA.GRANT a plan 1 USED 1 VERSION 5 -> 1 1",
    );
}

#[test]
fn lowered_total_creates_debt_that_outlives_the_grant() {
    assert_funded_replies(
        "QUOTA.CHARGE a 60 r1 -> 0 40
         QUOTA.GRANT a plan 50 VERSION 1 -> 0 -10
         QUOTA.GRANT a plan 50 UNTIL 1700000000 VERSION 2 -> 0 -10
         QUOTA.GRANT a plan 200 VERSION 3 -> 0 140",
    );
}

#[test]
fn recurring_grant_schedule_is_immutable() {
    assert_replies(
        "QUOTA.OPEN a -> 0 0
         QUOTA.GRANT a plan 100 FROM 1700000000 EVERY 1 WEEK -> 0 100
         QUOTA.GRANT a plan 100 every 7 days from 2023-11-14T22:13:20Z -> 1 100
         QUOTA.GRANT a plan 100 FROM 1700000000 EVERY 2 WEEKS VERSION 1 -> CONFLICT ...
         QUOTA.GRANT a plan 100 FROM 1700000001 EVERY 1 WEEK VERSION 1 -> CONFLICT ...
         QUOTA.GRANT a plan 100 FROM 2023-11-14T22:13:20[Europe/London] EVERY 1 WEEK VERSION 1 -> CONFLICT ...
         QUOTA.GRANT a plan 100 FROM 1700000000 VERSION 1 -> CONFLICT ...
         QUOTA.GRANT a plan 300 FROM 1700000000 EVERY 1 WEEK VERSION 1 -> 0 300",
    );
}

#[test]
fn renewal_forgives_only_soft_overrun_and_rolls_over_unused_credit() {
    run_timeline(&[
        (
            0,
            "QUOTA.OPEN hard -> 0 0
             QUOTA.OPEN soft -> 0 0
             QUOTA.OPEN rolling -> 0 0
             QUOTA.GRANT hard plan 100 FROM T EVERY 1 SECOND -> 0 100
             QUOTA.GRANT soft plan 100 soft FROM T EVERY 1 SECOND -> 0 100
             QUOTA.GRANT rolling plan 100 FROM T Rollover 25 EVERY 1 SECOND -> 0 100
             QUOTA.SETTLE hard 160 soft 160 rolling 60 r1 -> 0 -60 0 40",
        ),
        (1, "QUOTA.CHARGE hard 0 soft 0 rolling 0 r2 -> 0 40 100 125"),
    ]);
}

#[test]
fn used_option_applies_only_to_the_current_period() {
    run_timeline(&[(
        0,
        "QUOTA.OPEN a -> 0 0
         QUOTA.GRANT a past 100 FROM T-90 EVERY 1 MINUTE USED 7 PERIOD T-31 -> 0 100
         QUOTA.GRANT a present 100 FROM T-90 EVERY 1 MINUTE USED 7 PERIOD T-30 -> 0 193
         QUOTA.GRANT a refunded 100 USED -7 PERIOD 0 -> 0 300
         QUOTA.GRANT a first 0 FROM 2020-01-01T00:00Z EVERY 1 DAY USED 0 PERIOD 0 -> 0 300
         QUOTA.GRANT a lost 0 FROM 2020-01-01T00:00Z EVERY 1 DAY USED 1 PERIOD 0 -> ERR ...
         QUOTA.GRANT a later 100 FROM T+1 -> 0 300",
    )]);
}

#[test]
fn timestamps_accept_unix_seconds_and_rfc_3339() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a -> 0 0");
    for (version, (text, unix_seconds)) in [
        ("946684800", 946_684_800_i64),
        ("2000-01-01T00:00:00Z", 946_684_800),
        ("2027-01-31t00:00:00z", 1_801_353_600),
        ("2027-01-31T00:00:00.000Z", 1_801_353_600),
        ("2027-01-31T08:00:00+08:00", 1_801_353_600),
        ("2027-01-30T18:30:00-05:30", 1_801_353_600),
        ("2027-01-31T08:00[Asia/Shanghai]", 1_801_353_600),
        ("2027-01-31T08:00:00+08:00[Asia/Shanghai]", 1_801_353_600),
        ("2027-07-01T00:00[America/New_York]", 1_814_414_400),
        ("2028-02-29T00:00:00Z", 1_835_395_200),
        ("9999-12-31T23:59:59Z", 253_402_300_799),
        ("253402300799", 253_402_300_799),
    ]
    .into_iter()
    .enumerate()
    {
        client.assert_replies(&format!(
            "QUOTA.GRANT a plan 1 FROM {text} UNTIL {text} VERSION {version} -> 0 0
             QUOTA.SHOW a -> ... from {unix_seconds} until {unix_seconds} ..."
        ));
    }
}

#[test]
fn invalid_timestamp_errors_name_the_cause() {
    assert_funded_replies(
        "QUOTA.GRANT a g 1 UNTIL 1801353600000 -> ERR UNTIL is not a time: it looks like milliseconds; give the Unix time in seconds, got 'UNTIL' '1801353600000'
         QUOTA.GRANT a g 1 UNTIL 20270131 -> ERR UNTIL is not a time: it looks like a date; write 2027-01-31T00:00:00Z, got 'UNTIL' '20270131'
         QUOTA.GRANT a g 1 UNTIL 3600 -> ERR UNTIL is not a time: it looks like a duration; give the Unix time in seconds, got 'UNTIL' '3600'
         QUOTA.GRANT a g 1 UNTIL 2027-01-31T00:00:00 -> ERR UNTIL is not a time: it has no zone or offset; write 2027-01-31T00:00Z, ...
         QUOTA.GRANT a g 1 UNTIL 2027-01-31 -> ERR UNTIL is not a time: it has no zone or offset; write 2027-01-31T00:00Z, ...
         QUOTA.GRANT a g 1 UNTIL 2027-01-31T00:00[Mars/Olympus] -> ERR UNTIL is not a time: its zone is unknown, got 'UNTIL' '2027-01-31T00:00[Mars/Olympus]'
         QUOTA.GRANT a g 1 UNTIL 2027-01-31T00:00+01:00[Asia/Shanghai] -> ERR UNTIL is not a time: its offset is not the one that its zone has at that time, got 'UNTIL' '2027-01-31T00:00+01:00[Asia/Shanghai]'
         QUOTA.GRANT a g 1 UNTIL 2027-02-29T00:00:00Z -> ERR UNTIL is not a time: write Unix seconds, or a real day and time such as 2027-01-31T00:00:00Z or 2027-01-31T00:00[Asia/Shanghai], got 'UNTIL' '2027-02-29T00:00:00Z'
         QUOTA.GRANT a g 1 UNTIL 1801353600.5 -> ERR UNTIL is not a time: it has a fraction; give whole Unix seconds, got 'UNTIL' '1801353600.5'
         QUOTA.GRANT a g 1 UNTIL tomorrow -> ERR UNTIL is not a time: write Unix seconds, or a real day and time such as 2027-01-31T00:00:00Z or 2027-01-31T00:00[Asia/Shanghai], got 'UNTIL' 'tomorrow'
         QUOTA.GRANT a g 1 FROM 946684799 -> ERR FROM is not a time: it looks like a duration; give the Unix time in seconds, got 'FROM' '946684799'
         QUOTA.GRANT a g 1 FROM 1999-12-31T23:59:59Z -> ERR FROM is not a time: it must lie in the years 2000 to 9999, got 'FROM' '1999-12-31T23:59:59Z'
         QUOTA.GRANT a g 1 FROM 253402300800 -> ERR FROM is not a time: it looks like milliseconds; give the Unix time in seconds, got 'FROM' '253402300800'
         QUOTA.SHOW a -> ... grant_count 1 ...",
    );
}

#[test]
fn invalid_grant_option_errors_name_the_cause() {
    assert_funded_replies(
        "QUOTA.GRANT a g 1 EVERY 1 DAY -> ERR syntax error: EVERY needs FROM
         QUOTA.GRANT a g 1 FROM 1700000000 EVERY 0 DAYS -> ERR EVERY must be from 1 to 4294967295...
         QUOTA.GRANT a g 1 FROM 1700000000 EVERY 1 FORTNIGHT -> ERR syntax error: the unit must be SECOND, MINUTE, HOUR, DAY, WEEK, MONTH or YEAR...
         QUOTA.GRANT a g 1 FROM 1700000000 EVERY 1 DAY USED 5 -> ERR syntax error: USED on a renewing grant needs PERIOD, a time in the period that it belongs to
         QUOTA.GRANT a g 1 FROM 1700000000 EVERY 1 DAY PERIOD 1700000000 -> ERR syntax error: PERIOD needs USED
         QUOTA.GRANT a g 1 FROM 1700000000 FROM 1700000000 -> ERR syntax error: FROM is given twice
         QUOTA.GRANT a g 1 SOFT -> ERR ...SOFT...EVERY...
         QUOTA.GRANT a g 1 ROLLOVER 5 -> ERR ...ROLLOVER...EVERY...
         QUOTA.GRANT a g 1 FROM 1700000000 EVERY 1 DAY ROLLOVER -1 -> ERR ROLLOVER must not be negative...
         QUOTA.GRANT a g -1 -> ERR total must not be negative...
         QUOTA.GRANT a g 1 PRIORITY 256 -> ERR PRIORITY must be from 0 to 255...
         QUOTA.GRANT a g 1 VERSION -1 -> ERR VERSION must not be negative...
         QUOTA.SHOW a -> ... grant_count 1 ...",
    );
}

#[test]
fn period_units_accept_singular_plural_and_any_count() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a -> 0 0");
    // 2400 is a leap year.
    let from = "FROM 2400-01-31T00:00:00Z";
    for (unit, seconds) in [
        ("second", 1),
        ("MINUTE", 60),
        ("Hour", 3600),
        ("DAY", 86_400),
        ("week", 7 * 86_400),
        ("MONTH", 29 * 86_400),
        ("year", 366 * 86_400),
    ] {
        let renewal_time = 13_572_057_600_i64 + seconds;
        client.assert_replies(&format!(
            "QUOTA.GRANT a {unit} 1 {from} EVERY 1 {unit} -> 0 0
             QUOTA.GRANT a {unit} 1 {from} EVERY 1 {unit}s -> 1 0
             QUOTA.SHOW a -> ... name {unit} total 1 used 0 period 13572057600 renews {renewal_time} ..."
        ));
        for n in [9999, 315_360_000, i64::MAX] {
            let reply = client.call(&format!(
                "QUOTA.GRANT a {n}{unit} 0 FROM 1700000000 EVERY {n} {unit}"
            ));
            assert!(
                reply == "0 0" || reply.starts_with("ERR"),
                "{n} {unit}: {reply}"
            );
        }
    }
}
