//! Scenarios that are too large or too long for the reference model.

use std::collections::HashMap;

use fastrand::Rng;

use crate::keyspace::{Keyspace, dump, load};
use crate::script::{T, assert_script_on, build_keyspace, parse};
use reference_model::{Command, GrantArguments, Reply, Request, RequestKind, Settings, Terms};

const START: i64 = T * 1000;

fn set_id_retention(seconds: i64) -> Command {
    let settings = Settings {
        id_retention: Some(seconds),
        ..Settings::default()
    };
    Command::Open("a", settings)
}

fn spend(kind: RequestKind, n: i64, id: impl ToString, seconds: i64) -> Command {
    Command::Spend(Request {
        seconds,
        ..Request::new(kind, "a", n, id)
    })
}

/// Creates account `a` with a balance of 2^40.
fn create_funded_keyspace() -> Keyspace {
    build_keyspace("OPEN a\nGRANT a plan 1099511627776")
}

#[test]
fn idempotency_records_expire_individually_and_free_their_memory() {
    let mut keyspace = create_funded_keyspace();
    let mut rng = Rng::with_seed(1);
    let mut now = START;
    let mut deadlines = HashMap::new();
    let mut ttl = 3600;
    let mut left = 1 << 40;
    let empty = keyspace.accounts["a"].heap_bytes();
    for step in 0..60_000 {
        now += rng.i64(0..20) + if step % 25_000 == 24_999 { 250_000 } else { 0 };
        if step % 3000 == 0 {
            ttl = rng.choice([2, 40, 300, 600]).unwrap();
            keyspace.execute(&set_id_retention(ttl), now);
            keyspace.run_maintenance("a", now, rng.usize(0..5));
        }
        if step % 17_000 == 0 {
            keyspace
                .accounts
                .entry("a")
                .and_modify(|account| *account = load(&dump(account)).unwrap());
        }
        let id = rng.u32(0..40_000);
        let deadline = deadlines.entry(id).or_insert(0);
        let replay = now < *deadline;
        if !replay {
            *deadline = now + ttl * 1000;
            left -= 1;
        }
        let reply = keyspace.execute(&spend(RequestKind::Charge, 1, id, 0), now);
        assert_eq!(
            reply,
            Reply::Numbers(vec![replay.into(), left]),
            "step {step}"
        );
    }
    let remembered = deadlines
        .values()
        .filter(|deadline| now < **deadline)
        .count();
    assert_eq!(keyspace.accounts["a"].summary(now, 1).id_count, remembered);
    assert_eq!(dump(&keyspace.accounts["a"]), dump(&keyspace.replicas["a"]));
    keyspace.run_maintenance("a", now + 600_000, usize::MAX);
    assert!(keyspace.accounts["a"].heap_bytes() < empty + 200);
}

#[test]
fn hold_totals_exclude_expired_holds() {
    let mut keyspace = create_funded_keyspace();
    let mut rng = Rng::with_seed(2);
    let mut now = START;
    let mut holds = HashMap::<u32, (i64, i64)>::new();
    for step in 0..30_000 {
        now += rng.i64(0..10) + if step % 9000 == 8999 { 120_000 } else { 0 };
        let id = rng.u32(0..15_000);
        let n = rng.i64(0..1000);
        let seconds = rng.i64(1..200);
        let live = holds.remove(&id).filter(|(_, deadline)| now < *deadline);
        let kind = if rng.u8(0..5) == 0 {
            RequestKind::Release
        } else {
            RequestKind::Reserve
        };
        if kind == RequestKind::Reserve {
            let (amount, deadline) = live.unwrap_or_default();
            holds.insert(id, (amount.max(n), deadline.max(now + seconds * 1000)));
        }
        let Reply::Numbers(reply) = keyspace.execute(&spend(kind, n, id, seconds), now) else {
            panic!()
        };
        assert_eq!(
            reply[0] == 1,
            live.is_some() == (kind == RequestKind::Reserve),
            "step {step}"
        );
        if step % 150 == 0 {
            for time in [now, now + rng.i64(0..200_000)] {
                let held: i64 = holds
                    .values()
                    .filter(|hold| time < hold.1)
                    .map(|hold| hold.0)
                    .sum();
                assert_eq!(
                    keyspace.accounts["a"].available(time),
                    (1 << 40) - held,
                    "step {step}"
                );
            }
            keyspace.run_maintenance("a", now, rng.usize(0..2));
        }
    }
    assert_eq!(dump(&keyspace.accounts["a"]), dump(&keyspace.replicas["a"]));
}

#[test]
fn exhausted_grants_do_not_count_toward_the_limit() {
    let mut keyspace = build_keyspace("OPEN a");
    for number in 0..200_000 {
        let pack = GrantArguments {
            name: format!("pack-{number}"),
            terms: Terms {
                total: 3,
                ..Terms::default()
            },
            ..GrantArguments::default()
        };
        let reply = keyspace.execute(&Command::Grant("a", pack), START);
        assert_eq!(reply, Reply::Numbers(vec![0, 3]), "pack {number}");
        assert_eq!(
            keyspace.execute(&Command::Debit("a", 3), START),
            Reply::from_number(0)
        );
    }
    let account = load(&dump(&keyspace.accounts["a"])).unwrap();
    assert_eq!(account.summary(START, 1).grant_count, 200_000);
}

/// Makes `count` holds of `amount` on `a`, with the IDs 0 to `count - 1`.
fn add_holds(keyspace: &mut Keyspace, count: i64, amount: i64, seconds: i64) {
    for id in 0..count {
        let reply = keyspace.execute(&spend(RequestKind::Reserve, amount, id, seconds), START);
        assert_eq!(reply.get_status(), Some(0), "hold {id}");
    }
}

#[test]
fn expired_promotion_pays_for_3000_holds() {
    let mut keyspace = build_keyspace("OPEN a JOURNAL\nGRANT a promo 30000 UNTIL T+10");
    add_holds(&mut keyspace, 3000, 10, 600);
    for id in 0..3000 {
        let reply = keyspace.execute(&spend(RequestKind::Settle, 10, id, 0), START + 20_000);
        assert_eq!(reply, Reply::Numbers(vec![0, 0]), "settlement {id}");
    }
    assert_script_on(&keyspace, "wait 20\nLEDGER a -> promo 30000");
}

#[test]
fn holds_older_than_the_history_limit_charges_after_a_day_of_inactivity() {
    let mut keyspace = build_keyspace("OPEN a JOURNAL\nGRANT a plan 1000 FROM T EVERY 1 MINUTE");
    add_holds(&mut keyspace, 1000, 1, 100_000);
    for id in 1000..2000 {
        let reply = keyspace.execute(&spend(RequestKind::Charge, 1001, id, 0), START + 86_400_000);
        assert_eq!(reply, Reply::Numbers(vec![-2, 1, 1000]), "charge {id}");
    }
    assert_script_on(
        &keyspace,
        "wait 86400
         SETTLE a 1 999 -> 0 1000
         LEDGER a -> plan@80400 1",
    );
}

fn build_plan(index: i64) -> Command {
    let Command::Grant(key, mut arguments) = parse("GRANT a plan 1 FROM T EVERY 1 DAY") else {
        unreachable!()
    };
    arguments.name = format!("plan-{index}");
    Command::Grant(key, arguments)
}

#[test]
fn account_accepts_100_renewing_grants_and_settles_into_debt() {
    let mut keyspace = build_keyspace("OPEN a");
    for index in 0..100 {
        assert_eq!(
            keyspace.execute(&build_plan(index), START),
            Reply::Numbers(vec![0, index + 1])
        );
    }
    for id in 1..=1000 {
        let reply = keyspace.execute(&spend(RequestKind::Settle, 1, id, 0), START);
        assert_eq!(reply, Reply::Numbers(vec![0, 100 - id]));
    }
    assert_script_on(
        &keyspace,
        "GRANT a extra 1 FROM T EVERY 1 DAY -> ERR
         GRANT a plan-0 1 FROM T UNTIL T EVERY 1 DAY VERSION 1 -> 0 -900
         GRANT a extra 1 FROM T EVERY 1 DAY -> 0 -899
         GRANT a plan-0 1 FROM T EVERY 1 DAY VERSION 2 -> ERR
         GRANT a pack 99 -> 0 -800
         wait 86400
         REMAINGET a -> -700",
    );
}
