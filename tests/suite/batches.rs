//! `QUOTA.MCHARGE` and `MSETTLE`.

use fastrand::Rng;
use test_support::{Client, Config, Server, parse_command};

use crate::assert_replies;

#[test]
fn batch_items_observe_earlier_items() {
    assert_replies(
        "QUOTA.LOAD a 100 0 -> 0 100
         QUOTA.MCHARGE a 30 r1 '' b 1 r2 '' a 30 r1 '' a 31 r1 '' a 71 r3 '' a 5 r4 {\"n\":1} -> 0 70 -1 0 1 70 -4 0 -2 70 0 65
         QUOTA.ENTRIES a 9 -> ... charge r1 30 ... nil ... charge r4 5 ... {\"n\":1}
         QUOTA.MSETTLE a 70 r5 '' a 9223372036854775807 r6 '' a 1 r7 '' -> 0 -5 -5 0 0 -6
         EXISTS b -> 0",
    );
}

#[test]
fn invalid_item_aborts_the_whole_batch() {
    let too_many = " a 1 r ''".repeat(1001);
    assert_replies(&format!(
        "QUOTA.LOAD a 100 0 -> 0 100
         SET counter 5 -> OK
         QUOTA.MCHARGE a 1 r1 '' counter 1 r2 '' -> WRONGTYPE...
         QUOTA.MSETTLE a 1 r1 '' a -1 r2 '' -> ERR cost must not be negative, got '-1', in item 2 of the batch
         QUOTA.MCHARGE a 1 r1 '' a 1 r2 [] -> ERR syntax error: ...JSON object..., in item 2 of the batch
         QUOTA.MCHARGE a 1 r1 '' a 1 r2 -> ERR syntax error: each call needs...
         QUOTA.MCHARGE{too_many} -> ERR too many calls in a batch: the limit is 1000
         QUOTA.REMAINGET a -> 100"
    ));
}

/// Runs `line`, and returns the status and value that its batch item must produce.
fn run_single_call(client: &mut Client, line: &str) -> [i64; 2] {
    let reply = client.call(line);
    match reply.split(' ').flat_map(str::parse).collect::<Vec<i64>>()[..] {
        _ if reply.starts_with("CONFLICT") => [-4, 0],
        [status, .., value] => [status, value],
        _ => panic!("{line}: {reply}"),
    }
}

#[test]
fn batch_matches_single_calls_and_replicates_as_one_command() {
    let primary = Config::new("appendonly yes").start();
    let replica = primary.add_replica(Config::new(""));
    let reference_server = Server::start();
    let mut batch_client = primary.client();
    let mut reference_client = reference_server.client();
    let mut rng = Rng::with_seed(1);
    // Every fifth account is missing. Some others have no grant, so settlements create the debt
    // grant.
    for account in (0..1200).filter(|account| account % 5 > 0) {
        for client in [&mut batch_client, &mut reference_client] {
            client.call(&format!("QUOTA.OPEN a{account} JOURNAL"));
            if account % 3 > 0 {
                client.call(&format!(
                    "QUOTA.GRANT a{account} plan 60 FROM 1767225600 EVERY 1000 YEARS"
                ));
            }
            client.call(&format!("QUOTA.RESERVE a{account} 9 r0 600"));
        }
    }

    let mut applied_batch_count = 0;
    for (accounts, calls) in [(3, 2), (7, 60), (1200, 1000), (40, 1000)] {
        for operation in ["CHARGE", "SETTLE"] {
            let mut batch = parse_command(&format!("QUOTA.M{operation}"));
            let mut expected = Vec::new();
            for _ in 0..calls {
                let call = format!(
                    "a{} {} r{}",
                    rng.u32(0..accounts),
                    rng.u32(0..3) * 20,
                    rng.u32(0..30)
                );
                batch.arg(Vec::from_iter(call.split(' '))).arg("");
                expected.extend(run_single_call(
                    &mut reference_client,
                    &format!("QUOTA.{operation} {call}"),
                ));
            }
            replica.wait_for_offset_of(&primary);
            replica.client().call("CONFIG RESETSTAT");
            assert_eq!(batch.query(&mut batch_client.0), Ok(expected.clone()));
            replica.wait_for_offset_of(&primary);
            if expected.iter().step_by(2).any(|status| *status == 0) {
                assert!(
                    replica
                        .client()
                        .call("INFO commandstats")
                        .contains("quota.apply:calls=1,")
                );
                applied_batch_count += 1;
            }
        }
    }
    assert!(applied_batch_count >= 6);
    let digest = batch_client.call("DEBUG DIGEST");
    assert_eq!(replica.client().call("DEBUG DIGEST"), digest);
    batch_client.assert_replies("DEBUG LOADAOF -> OK");
    assert_eq!(batch_client.call("DEBUG DIGEST"), digest);
}

#[test]
fn batch_defers_requests_after_long_replays_and_retries_complete_it() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a -> 0 0");
    let grant = |index| parse_command(&format!("QUOTA.GRANT a pack-{index:04} 1"));
    client.pipeline((0..1900).map(grant));
    client.assert_replies("QUOTA.CHARGE a 1800 first -> 0 100");
    let reserve = |index| parse_command(&format!("QUOTA.RESERVE a 1 r{index} 600"));
    client.pipeline((0..10).map(reserve));
    client.pipeline((1900..2000).map(grant));

    let items = (0..10).map(|index| format!(" a 1 r{index} ''"));
    let batch = parse_command(&format!("QUOTA.MSETTLE{}", String::from_iter(items)));
    let (mut applied_count, mut call_count) = (0, 0);
    while applied_count < 10 {
        let reply: Vec<(i64, i64)> = batch.query(&mut client.0).unwrap();
        let count_status = |status| reply.iter().filter(|item| item.0 == status).count();
        assert_eq!(count_status(1), applied_count);
        assert!(count_status(0) > 0);
        applied_count += count_status(0);
        assert_eq!(count_status(-6), 10 - applied_count);
        call_count += 1;
    }
    assert!(call_count > 1);
    client.assert_replies("QUOTA.SHOW a -> balance 190 held 0 ...");
}
