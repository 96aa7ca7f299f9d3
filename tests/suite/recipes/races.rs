//! Each recipe under the race condition that it claims to prevent.

use std::time::Duration;

use test_support::test_cases;

use super::*;

#[test]
fn charges_concurrent_with_renewal_get_one_allowance_per_period() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[]);
    ada.send("GRANT", "plan 50 FROM 2025-01-01T00:00Z EVERY 1 SECOND");
    let end = ada.client.get_time_ms() + 2100;
    let accepted_count = ada.run_concurrently(&server, |worker, ada| {
        let mut accepted_count = 0;
        while ada.client.get_time_ms() < end {
            accepted_count += ada.send("CHARGE", &format!("1 {worker}-{accepted_count}"));
            thread::sleep(Duration::from_millis(5));
        }
        accepted_count
    });
    let entries: Vec<Vec<Value>> = ada.client.query("QUOTA.ENTRIES ada 10000");
    let mut used = HashMap::<i64, i64>::new();
    for entry in entries {
        let allocations: Vec<(String, i64, i64)> = redis::from_redis_value_ref(&entry[5]).unwrap();
        for (_, period, amount) in allocations {
            *used.entry(period).or_default() += amount;
        }
    }
    assert!(used.values().all(|used| *used <= 50), "{used:?}");
    assert_eq!(used.values().sum::<i64>(), accepted_count);
}

#[test]
fn duplicate_webhooks_and_concurrent_charges_spend_each_grant_once() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[PLAN]);
    let accepted_count = ada.run_concurrently(&server, |worker, ada| {
        let step = |i| {
            ada.apply_recipes(&[PACK]);
            ada.send("CHARGE", &format!("7 {worker}-{i}"))
        };
        (0..50).map(step).sum()
    });
    assert_eq!(accepted_count, 1500 / 7);
    assert_eq!(
        [ada.get_usage("plan"), ada.get_usage("pay-81")],
        [1000, 498]
    );
}

#[test]
fn latest_payment_wins_in_any_order_and_preserves_usage() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[]);
    ada.run_concurrently(&server, |worker, ada| {
        let until = (ada.renewal_time + worker as i64 * DAY_SECONDS).to_string();
        let call = ada
            .render_recipe(PAID)
            .replace(&ada.renewal_time.to_string(), &until);
        apply_command(&mut ada.client, &call);
        ada.send("CHARGE", &format!("10 {worker}"))
    });
    let plan = find_grant(&ada.get_details(), "plan").unwrap();
    assert_eq!(
        get_field::<i64>(&plan, "until"),
        ada.renewal_time + 7 * DAY_SECONDS
    );
    assert_eq!(ada.get_available(), 920);
}

test_cases! {
    overage_is_consumed_after_plan_and_packs:
    capped(OVERAGE, "overage"),
    metered(METERED, "metered"),
}

fn overage_is_consumed_after_plan_and_packs(recipe: &str, name: &str) {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[PLAN, recipe, PACK]);
    ada.run_concurrently(&server, |worker, ada| {
        ada.send("CHARGE", &format!("200 {worker}"))
    });
    assert_eq!(ada.get_usage(name), 100);
}

#[test]
fn repeated_reset_applies_once_and_preserves_concurrent_charges() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[PLAN]);
    ada.send("CHARGE", "600 a");
    let forgiven = ada.run_concurrently(&server, |worker, ada| {
        let used = ada.get_usage("plan");
        ada.send("CHARGE", &format!("10 {worker}"));
        let call = ada
            .render_recipe(RESET)
            .replace(" 600 ", &format!(" {used} "));
        used * i64::from(ada.client.call(&call).starts_with("0 "))
    });
    assert!((600..680).contains(&forgiven), "{forgiven}");
    assert_eq!(ada.get_usage("plan"), 680 - forgiven);
    assert_eq!(ada.get_available(), 1000 - 680 + forgiven);
}

#[test]
fn small_charges_are_exact_on_a_large_balance() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[]);
    ada.send("GRANT", "pay 9000000000000000000");
    ada.run_concurrently(&server, |worker, ada| {
        ada.send("CHARGE", &format!("151 {worker}"))
    });
    assert_eq!(ada.get_available(), 8_999_999_999_999_998_792);
}

#[test]
fn concurrent_members_exceed_neither_caps_nor_budget() {
    let server = Server::start();
    let mut team = Customer::with_recipes(&server, &["OPEN {acme}", "budget"]);
    let accepted_count = team.run_concurrently(&server, |worker, member| {
        member.name = worker.to_string();
        member.apply_recipes(&["OPEN {acme}:ada", "ada cap"]);
        let call = member.render_recipe("CHARGE {acme}").replace("800", "100");
        let charge = |i| apply_command(&mut member.client, &format!("{call}-{worker}-{i}"));
        let accepted_count = (0..15).map(charge).sum();
        let cap = format!("QUOTA.REMAINGET {{acme}}:{worker}");
        assert_eq!(
            member.client.query::<i64>(&cap),
            1000 - 100 * accepted_count
        );
        assert!(accepted_count <= 10);
        accepted_count
    });
    assert_eq!(accepted_count, 50);
    team.client.assert_replies("QUOTA.REMAINGET {acme} -> 0");
}

/// Charges as in the five-hour window recipe. `ada.renewal_time` is the proposed end of the window.
fn charge_in_window(ada: &mut Customer, id: &str) -> i64 {
    let charge = format!("QUOTA.CHARGE {{ada}}:window 10 {id}");
    if apply_command(&mut ada.client, &charge) == 1 {
        return 1;
    }
    let proposal = ada.render_recipe("window:end");
    let existing_end: Option<i64> = ada.client.query(&proposal);
    ada.renewal_time = existing_end.unwrap_or(ada.renewal_time);
    ada.apply_recipes(&["window until"]);
    apply_command(&mut ada.client, &charge)
}

#[test]
fn one_window_opens_at_a_time_and_the_next_repays_its_overrun() {
    let server = Server::start();
    let mut ada = run_before_renewal(&server, |end| {
        let mut ada = Customer::new(&server, "ada", end);
        ada.apply_recipes(&["OPEN {ada}:window"]);
        // Simulates a worker that crashes between its proposal and its grant.
        ada.client.call(&ada.render_recipe("window:end"));
        ada.renewal_time += 18_000;
        charge_in_window(&mut ada, "first");
        apply_command(&mut ada.client, "QUOTA.SETTLE {ada}:window 120 overrun");
        ada
    });
    ada.client.assert_replies("EXISTS {ada}:window:end ~> 0");
    ada.renewal_time += 18_000;
    let accepted_count = ada.run_concurrently(&server, |worker, ada| {
        ada.renewal_time += worker as i64;
        let charge = |i| charge_in_window(ada, &format!("{worker}-{i}"));
        (0..5).map(charge).sum()
    });
    assert_eq!(accepted_count, 7);
}

#[test]
fn reordered_heartbeats_never_shrink_or_recreate_a_hold() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[PLAN]);
    let heartbeat_arguments = |worker| format!("{} a {}", 100 * (worker + 1), 800 - 50 * worker);
    let opened = ada.run_concurrently(&server, |worker, ada| {
        ada.send("RESERVE", &heartbeat_arguments(worker))
    });
    assert_eq!(opened, 1);
    ada.client
        .assert_replies("QUOTA.RESERVE ada 100 a 1 -> 1 200");
    let holds: Vec<Fields> = get_field(&ada.get_details(), "holds");
    assert!(get_field::<i64>(&holds[0], "ttl_ms") > 750_000);

    ada.run_concurrently(&server, |worker, ada| {
        ada.client.call(&format!(
            "QUOTA.RESERVE ada {}",
            heartbeat_arguments(worker)
        ));
        ada.send("SETTLE", "730 a")
    });
    assert_eq!(ada.get_available(), 270);
}

#[test]
fn concurrent_upto_reservations_never_exceed_the_balance() {
    let server = Server::start();
    let ada = Customer::with_recipes(&server, &[PLAN]);
    let held = ada.run_concurrently(&server, |worker, ada| {
        let call = format!("QUOTA.RESERVE ada 300 {worker} 600 UPTO");
        let reply: Vec<i64> = ada.client.query(&call);
        if reply[0] < 0 { 0 } else { reply[1] }
    });
    assert_eq!(held, 1000);
}

#[test]
fn releasing_listed_holds_never_cancels_a_settlement() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[PLAN]);
    for id in 0..50 {
        ada.send("RESERVE", &format!("20 {id} 600"));
    }
    let holds: Vec<Fields> = get_field(&ada.get_details(), "holds");
    ada.run_concurrently(&server, |worker, ada| {
        let end = |id: String| match worker % 2 {
            0 => ada.send("RELEASE", &id),
            _ => ada.send("SETTLE", &format!("7 {id}")),
        };
        holds
            .iter()
            .map(|hold| get_field(hold, "id"))
            .map(end)
            .sum()
    });
    assert_eq!(ada.get_available(), 650);
}

#[test]
fn refund_applies_once_despite_delayed_duplicate_charges() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[PLAN]);
    let refunds = ada.run_concurrently(&server, |worker, ada| {
        let step = |id| {
            ada.send("CHARGE", &format!("3 {id}"));
            // Odd workers only send delayed duplicates of the charge.
            match worker % 2 {
                0 => ada.send("REFUND", &format!("3 {id}")),
                _ => 0,
            }
        };
        (0..50).map(step).sum()
    });
    assert_eq!(refunds, 50);
    assert_eq!(ada.get_available(), 1000);
}

#[test]
fn changes_of_terms_between_payments_apply_in_any_order() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[]);
    // Each worker has one state of the row. Every other change is a payment or a higher cap.
    ada.run_concurrently(&server, |worker, ada| {
        let (payment_count, change_count) = (worker as i64 / 2, (worker as i64 + 1) / 2);
        let until = ada.renewal_time + payment_count * DAY_SECONDS;
        let cap = format!(" {} ", 300 + 100 * change_count);
        let overage = ada.render_recipe(OVERAGE).replace(" 300 ", &cap);
        let call = format!("{overage} UNTIL {until} VERSION {}", until + change_count);
        apply_command(&mut ada.client, &call)
    });
    let overage = find_grant(&ada.get_details(), "overage").unwrap();
    assert_eq!(
        ["total", "until"].map(|name| get_field::<i64>(&overage, name)),
        [700, ada.renewal_time + 3 * DAY_SECONDS]
    );
}

#[test]
fn retried_scoped_charges_are_paid_once_across_promotion_and_plan() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[PLAN, "SCOPE small"]);
    ada.send("CHARGE", r#"5 other {"$scope":"large"}"#);
    assert_eq!(ada.get_usage("promo"), 0);
    let accepted_count = ada.run_concurrently(&server, |_, ada| {
        let call = ada.render_recipe("$scope");
        let charge = |i| apply_command(&mut ada.client, &call.replace("req-2", &format!("{i}")));
        (0..10).map(charge).sum()
    });
    assert_eq!(accepted_count, 10);
    assert_eq!([ada.get_usage("promo"), ada.get_usage("plan")], [200, 105]);
}

#[test]
fn redelivered_events_are_billed_once_in_their_own_periods() {
    let server = Server::start();
    let mut ada = run_before_renewal(&server, |renewal_time| {
        // An event from the second in which the account was opened would count as now.
        let mut ada = Customer::new(&server, "ada", renewal_time + 1);
        ada.apply_recipes(&[PLAN, OVERAGE]);
        ada.send("CHARGE", "950 a");
        ada
    });
    ada.client.wait_until_time(ada.renewal_time * 1000);
    ada.run_concurrently(&server, |_, ada| {
        let call = ada.render_recipe("MSETTLE");
        apply_command(&mut ada.client, &call)
    });
    assert_eq!(ada.get_available(), 1300 - 50);
    let period = ada.renewal_time - DAY_SECONDS;
    ada.client.assert_replies(&format!(
        "QUOTA.ENTRIES ada 9 -> ... event-1 70 ... plan {period} 50 overage {period} 20 ..."
    ));
}

#[test]
fn slots_are_limited_and_freed_by_settlement_or_timeout() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &["OPEN slots", "slots limit"]);
    let render_job =
        |recipe, worker| find_documented_call(recipe).replace("job-1", &format!("job-{worker}"));
    let running_count = ada.run_concurrently(&server, |worker, ada| {
        let call = render_job("RESERVE slots", worker);
        apply_command(&mut ada.client, &call) + apply_command(&mut ada.client, &call)
    });
    assert_eq!(running_count, 3);
    ada.run_concurrently(&server, |worker, ada| {
        apply_command(&mut ada.client, &render_job("SETTLE slots", worker));
        let late_heartbeat = ada.client.call(&render_job("RESERVE slots", worker));
        assert!(late_heartbeat.starts_with("CONFLICT"), "{late_heartbeat}");
        0
    });
    ada.client.assert_replies(
        "QUOTA.RESERVE slots 1 crashed 1 -> 0 2
         QUOTA.REMAINGET slots ~> 3",
    );
}

#[test]
fn retried_uploads_and_deletions_count_once() {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[]);
    // Every worker sends the call for each of `file_count` files.
    let send_all = |recipe, file_count| {
        ada.run_concurrently(&server, |_, ada| {
            ada.client.call(&find_documented_call("REMAINSET"));
            let call = find_documented_call(recipe);
            let send = |i| {
                ada.client
                    .query(&call.replace("file-1", &format!("file-{i}")))
            };
            let accepted = (0..file_count).map(send).filter(|reply: &i64| *reply >= 0);
            accepted.count() as i64
        })
    };
    assert_eq!(send_all(":upload:", 5), 3 * WORKER_COUNT as i64);
    send_all(":delete:", 2);
    ada.client.assert_replies("GET {ada}:bytes -> 700");
}
