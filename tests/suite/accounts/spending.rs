//! Charges, holds, settlements and refunds.

use test_support::{Server, parse_command};

use super::{FUNDED_ACCOUNT_SCRIPT, assert_funded_replies, run_timeline};
use crate::assert_replies;

#[test]
fn charge_requires_an_account_and_is_idempotent() {
    assert_replies(
        "QUOTA.CHARGE a 30 r1 -> -1 1 0
         QUOTA.GRANT a plan 100 -> ERR ...QUOTA.OPEN...
         QUOTA.OPEN a -> 0 0
         QUOTA.GRANT a plan 100 -> 0 100
         QUOTA.CHARGE a 30 r1 -> 0 70
         QUOTA.CHARGE a 30 r1 -> 1 70
         QUOTA.CHARGE a 31 r1 -> CONFLICT ...
         QUOTA.CHARGE a 71 r2 -> -2 1 70
         QUOTA.CHARGE a 70 r2 -> 0 0
         QUOTA.CHARGE a 30 r1 -> 1 0",
    );
}

#[test]
fn debits_cannot_spend_held_credit() {
    assert_funded_replies(
        "QUOTA.RESERVE a 100 r1 600 -> 0 0
         QUOTA.REMAINGET a -> 0
         QUOTA.REMAINDECR a 100 -> -2
         QUOTA.CHARGE a 1 r2 -> -2 1 0
         QUOTA.RESERVE a 1 r2 600 -> -2 1 0
         QUOTA.SETTLE a 100 r1 -> 0 0",
    );
}

#[test]
fn remaindecr_works_on_an_account_but_rejects_once() {
    assert_funded_replies(
        "QUOTA.REMAINDECR a 30 -> 70
         QUOTA.REMAINDECR a 30 -> 40
         QUOTA.REMAINDECR a 41 -> -2
         QUOTA.REMAINDECR a 1 ONCE r 60 -> ERR ...QUOTA.CHARGE...
         QUOTA.SHOW a -> balance 40 ... id_count 0 ...",
    );
}

#[test]
fn repeated_reserve_extends_hold_amount_and_ttl() {
    let extend_script = format!(
        "{FUNDED_ACCOUNT_SCRIPT}QUOTA.RESERVE a 60 r1 1 -> 0 40
         QUOTA.RESERVE a 90 r1 600 -> 1 10
         QUOTA.RESERVE a 101 r1 600 -> -2 1 10
         QUOTA.RESERVE a 5 r1 1 -> 1 10"
    );
    run_timeline(&[
        (0, &extend_script),
        (2, "QUOTA.RESERVE a 50 r2 60 -> -2 1 10"),
    ]);
}

#[test]
fn expired_hold_and_expired_id_are_treated_as_new_requests() {
    run_timeline(&[
        (
            0,
            "QUOTA.OPEN a REMEMBER 1 -> 0 0
             QUOTA.GRANT a plan 100 -> 0 100
             QUOTA.CHARGE a 10 brief -> 0 90
             QUOTA.OPEN a REMEMBER 600 -> 0 90
             QUOTA.CHARGE a 10 lasting -> 0 80
             QUOTA.RESERVE a 60 stream 1 -> 0 20
             QUOTA.RESERVE a 81 stream 600 -> -2 1 20",
        ),
        (
            2,
            "QUOTA.REMAINGET a -> 80
             QUOTA.REFUND a 10 brief -> -3 1 0
             QUOTA.CHARGE a 10 brief -> 0 70
             QUOTA.CHARGE a 10 lasting -> 1 70
             QUOTA.RELEASE a stream -> 1 70
             QUOTA.RESERVE a 71 stream 600 -> -2 1 70
             QUOTA.RESERVE a 5 stream 600 -> 0 65",
        ),
    ]);
}

#[test]
fn settle_succeeds_after_release() {
    assert_funded_replies(
        "QUOTA.RESERVE a 80 r1 600 -> 0 20
         QUOTA.RELEASE a r1 -> 0 100
         QUOTA.RELEASE a r1 -> 1 100
         QUOTA.SETTLE a 70 r1 -> 0 30",
    );
}

#[test]
fn multi_account_reserve_and_settle_are_atomic() {
    run_timeline(&[(
        0,
        "QUOTA.OPEN {t}:team -> 0 0
         QUOTA.OPEN {t}:day -> 0 0
         QUOTA.GRANT {t}:team budget 5000 -> 0 5000
         QUOTA.GRANT {t}:day cap 1000 FROM T-60 EVERY 1 DAY -> 0 1000
         QUOTA.RESERVE {t}:team 800 {t}:day 800 r1 60 -> 0 4200 200
         QUOTA.RESERVE {t}:team 800 {t}:day 800 r2 60 -> -2 2 200
         QUOTA.SETTLE {t}:team 350 {t}:day 350 r1 -> 0 4650 650
         QUOTA.SETTLE {t}:day 350 {t}:team 350 r1 -> 1 650 4650",
    )]);
}

#[test]
fn reusing_an_id_for_another_request_conflicts() {
    assert_funded_replies(
        "QUOTA.OPEN b -> 0 0
         QUOTA.CHARGE a 10 charged -> 0 90
         QUOTA.SETTLE a 10 charged -> CONFLICT ...
         QUOTA.RESERVE a 10 charged 600 -> CONFLICT ...
         QUOTA.CHARGE a 10 b 0 charged -> CONFLICT ...
         QUOTA.RESERVE a 10 holding 600 -> 0 80
         QUOTA.CHARGE a 10 holding -> CONFLICT ...
         QUOTA.REFUND a 4 charged -> 0 84
         QUOTA.REFUND a 6 charged -> CONFLICT ...
         QUOTA.CHARGE a 10 charged -> 1 84",
    );
}

#[test]
fn reply_precedence_is_error_missing_account_replay_rejection() {
    assert_funded_replies(
        "QUOTA.OPEN b -> 0 0
         QUOTA.GRANT b plan 5 -> 0 5
         QUOTA.CHARGE a 500 gone 1 lost 1 r1 -> -1 2 0
         QUOTA.CHARGE a 1 b 5 r1 -> 0 99 0
         DEL b -> 1
         QUOTA.CHARGE b 6 a 1 r1 -> CONFLICT ...
         QUOTA.CHARGE a 1 b 5 r1 -> -1 2 0
         QUOTA.OPEN b -> 0 0
         QUOTA.CHARGE b 5 a 1 r1 -> 1 0 99",
    );
}

#[test]
fn upto_reserves_the_available_amount_of_a_single_account() {
    assert_funded_replies(
        "QUOTA.OPEN b -> 0 0
         QUOTA.RESERVE a 500 b 0 r1 600 UPTO -> ERR ...UPTO...
         QUOTA.RESERVE gone 500 r1 600 UPTO -> -1 1 0
         QUOTA.RESERVE a 500 r1 600 upto -> 0 100
         QUOTA.RESERVE a 500 r1 600 UPTO -> 1 100
         QUOTA.RESERVE a 1 UPTO 600 UPTO -> -2 1 0
         QUOTA.RESERVE a 100 b 0 r1 600 -> 1 0 0
         QUOTA.SETTLE a 65 b 0 r1 -> 0 35 0",
    );
}

#[test]
fn settlement_without_grants_creates_the_debt_grant() {
    assert_replies(
        "QUOTA.OPEN a -> 0 0
         QUOTA.SETTLE a 70 r1 -> 0 -70
         QUOTA.SHOW a -> ... name debt total 0 used 70 ...
         QUOTA.CHARGE a 1 r2 -> -2 1 -70
         QUOTA.GRANT a debt 5 VERSION 1 -> ERR ...debt...
         QUOTA.GRANT a debt 0 UNTIL 4000000000 VERSION 1 -> ERR ...debt...
         QUOTA.GRANT a debt 0 USED 70 VERSION 1 -> 0 -70
         QUOTA.GRANT a pack 100 -> 0 30
         QUOTA.SHOW a -> ... name pack total 100 used 70 ... name debt total 0 used 0 ...",
    );
}

#[test]
fn keys_ids_and_grant_names_are_binary_safe() {
    let server = Server::start();
    let mut client = server.client();
    let names: [&[u8]; 7] = [
        b"a\0b",
        b"a\0c",
        b"\xff\xfe",
        b"\xff\xfd",
        b"%s%n\r\n",
        b"x",
        b"X",
    ];
    for key in names.into_iter().chain([&b""[..]]) {
        assert_eq!(
            client.send(parse_command("QUOTA.OPEN").arg(key).arg("JOURNAL")),
            "0 0"
        );
        for (count, name) in (1..).zip(names) {
            let grant = parse_command("QUOTA.GRANT")
                .arg(key)
                .arg(name)
                .arg(10)
                .clone();
            let charge = parse_command("QUOTA.CHARGE")
                .arg(key)
                .arg(10)
                .arg(name)
                .clone();
            assert_eq!(
                client.pipeline([grant, charge.clone(), charge]),
                ["0 10", "0 0", "1 0"]
            );
            let entries: Vec<Vec<redis::Value>> = parse_command("QUOTA.ENTRIES")
                .arg(key)
                .arg(2 * count)
                .query(&mut client.0)
                .unwrap();
            let entry = entries.last().unwrap();
            let allocations: Vec<(Vec<u8>, i64, i64)> =
                redis::from_redis_value_ref(&entry[5]).unwrap();
            assert_eq!(entry[2], redis::Value::BulkString(name.into()));
            assert_eq!(allocations, [(name.to_vec(), 0, 10)]);
        }
    }
    let mut pending: Vec<Vec<u8>> = client.query("QUOTA.PENDING 100");
    let mut keys: Vec<Vec<u8>> = client.query("KEYS *");
    pending.sort();
    keys.sort();
    assert_eq!((keys.len(), pending), (8, keys));
}

#[test]
fn concurrent_charges_with_shared_ids_apply_once_and_never_overdraw() {
    let server = Server::start();
    server
        .client()
        .assert_replies("QUOTA.OPEN a JOURNAL -> 0 0\nQUOTA.GRANT a plan 1000 -> 0 1000");
    let accepted_count: usize = std::thread::scope(|scope| {
        let run_worker = || {
            let mut client = server.client();
            let replies = (0..400).map(|id| client.call(&format!("QUOTA.CHARGE a 3 {id}")));
            replies.filter(|reply| reply.starts_with("0 ")).count()
        };
        [(); 10]
            .map(|()| scope.spawn(run_worker))
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .sum()
    });
    assert_eq!(accepted_count, 333);
    server
        .client()
        .assert_replies("QUOTA.SHOW a -> balance 1 ... entry_count 334 ...");
}
