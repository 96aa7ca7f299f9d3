//! Combinations of recipes on one account, before and after a renewal.

use test_support::test_cases;

use super::*;

/// The credit that each recipe adds to a plan of 1,000 with 600 used: in this period, and in the
/// next.
const EFFECTS: [(&[&str], i64, i64); 9] = [
    (&[PACK], 500, 500),
    (&[PACK, CHARGEBACK], 0, 0),
    (&[UPGRADE], 4000, 4000),
    (&[UPGRADE, DOWNGRADE], 4000, 0),
    (&[OVERAGE], 300, 300),
    (&[METERED], 10_i64.pow(15), 10_i64.pow(15)),
    (&[RESET], 600, 0),
    (&[LATE_REFUND], 30, 30),
    (&[ROLLOVER], 0, 400),
];

#[test]
fn recipe_pairs_are_additive_commutative_and_idempotent() {
    let server = Server::start();
    let outcomes = run_before_renewal(&server, |renewal_time| {
        let mut outcomes = Vec::new();
        for first in EFFECTS {
            // Recipes that upsert the same grant overwrite each other.
            for second in EFFECTS.iter().filter(|second| second.0[0] != first.0[0]) {
                let recipes = [first.0, second.0].concat();
                let mut customer =
                    Customer::new(&server, &outcomes.len().to_string(), renewal_time);
                customer.apply_recipes(&[PLAN]);
                customer.send("CHARGE", "600 a");
                customer.apply_recipes(&recipes.repeat(2));

                // Credit that a reset restores to the plan also rolls over.
                let is_carried = recipes.contains(&RESET) && recipes.contains(&ROLLOVER);
                let now = 400 + first.1 + second.1;
                let next = 1000 + first.2 + second.2 + 600 * i64::from(is_carried);
                outcomes.push((recipes, customer.get_available(), customer, [now, next]));
            }
        }
        outcomes
    });
    for (recipes, before, mut customer, expected) in outcomes {
        assert_eq!([before, customer.get_available()], expected, "{recipes:?}");
    }
}

/// Creates a customer with `PLAN`, runs `before`, and returns the customer after the renewal.
fn create_renewed_customer(server: &Server, before: impl Fn(&mut Customer)) -> Customer {
    run_before_renewal(server, |renewal_time| {
        let mut customer = Customer::new(server, "ada", renewal_time);
        customer.apply_recipes(&[PLAN]);
        before(&mut customer);
        customer
    })
}

fn upgrade_again(customer: &mut Customer) {
    let call = customer
        .render_recipe(UPGRADE)
        .replace("VERSION 1", "VERSION 3");
    apply_command(&mut customer.client, &call);
}

/// Sends the payment `call` for the period after the renewal.
fn pay_next_period(customer: &mut Customer, call: &str) {
    let until = customer.renewal_time;
    let call = call.replace(&until.to_string(), &(until + DAY_SECONDS).to_string());
    assert_eq!(apply_command(&mut customer.client, &call), 1);
}

#[test]
fn upgrade_cancels_downgrade_despite_duplicate_webhook() {
    let server = Server::start();
    let mut ada = create_renewed_customer(&server, |ada| {
        ada.apply_recipes(&[UPGRADE, DOWNGRADE]);
        upgrade_again(ada);
        ada.apply_recipes(&[DOWNGRADE]);
    });
    assert_eq!(ada.get_available(), 5000);
}

#[test]
fn hold_across_downgrade_preserves_pack_and_later_upgrade_merges_usage() {
    let server = Server::start();
    let mut ada = create_renewed_customer(&server, |ada| {
        ada.apply_recipes(&[PACK, UPGRADE, DOWNGRADE]);
        ada.send("CHARGE", "2000 a");
        ada.send("RESERVE", "2500 stream 600");
    });
    ada.send("SETTLE", "2500 stream");
    assert_eq!(ada.get_available(), 1500);
    ada.send("CHARGE", "100 b");
    upgrade_again(&mut ada);
    assert_eq!(ada.get_available(), 5400);
}

test_cases! {
    overage_is_reduced_by_upgrade_reset_or_refund_but_not_pack:
    upgrade(&[UPGRADE], 0, 0),
    reset(&[RESET], 0, 0),
    refund(&[], 150, 50),
    pack(&[PACK], 0, 200),
}

fn overage_is_reduced_by_upgrade_reset_or_refund_but_not_pack(
    recipes: &[&str],
    refund: i64,
    expected_overage: i64,
) {
    let server = Server::start();
    let mut ada = Customer::with_recipes(&server, &[PLAN, OVERAGE]);
    ada.send("CHARGE", "900 a");
    ada.send("CHARGE", "300 b");
    ada.apply_recipes(recipes);
    ada.send("REFUND", &format!("{refund} a"));
    assert_eq!(ada.get_usage("overage"), expected_overage, "{recipes:?}");
}

#[test]
fn overage_overrun_does_not_reduce_the_next_period() {
    let server = Server::start();
    let mut ada = create_renewed_customer(&server, |ada| {
        ada.apply_recipes(&[OVERAGE]);
        ada.send("SETTLE", "2000 a");
    });
    assert_eq!(ada.get_available(), 1300);
}

#[test]
fn chargeback_debt_is_repaid_before_rollover() {
    let server = Server::start();
    let mut ada = create_renewed_customer(&server, |ada| {
        ada.apply_recipes(&[ROLLOVER, PACK]);
        ada.send("CHARGE", "1400 a");
        ada.send("CHARGE", "50 b");
        ada.apply_recipes(&[CHARGEBACK]);
    });
    assert_eq!(ada.get_available(), 550);
}

test_cases! {
    chargeback_applies_before_or_after_pack_expiry:
    before_expiry(true, 1000),
    after_expiry(false, 620),
}

fn chargeback_applies_before_or_after_pack_expiry(is_early: bool, expected_after_refund: i64) {
    let server = Server::start();
    let mut ada = create_renewed_customer(&server, |ada| {
        ada.send("GRANT", &format!("pay-81 500 UNTIL {}", ada.renewal_time));
        ada.send("CHARGE", "1500 a");
        if is_early {
            ada.apply_recipes(&[CHARGEBACK]);
        }
    });
    // The recipe's `USED 200` is stale, as if the sync were behind.
    ada.apply_recipes(&[CHARGEBACK, CHARGEBACK]);
    assert_eq!(ada.get_available(), 500);
    // This leaves 380 on the pack, which only an early chargeback takes from the old period's plan.
    ada.send("REFUND", "1120 a");
    assert_eq!(ada.get_available(), expected_after_refund);
}

test_cases! {
    upgraded_rollover_plan_carries_up_to_its_whole_total:
    light_usage(2000, 10_000),
    half_used(5000, 10_000),
    heavy_usage(9000, 6000),
}

fn upgraded_rollover_plan_carries_up_to_its_whole_total(usage: i64, expected: i64) {
    let server = Server::start();
    let mut ada = run_before_renewal(&server, |renewal_time| {
        let mut ada = Customer::new(&server, "ada", renewal_time);
        let schedule = format!("FROM {renewal_time} EVERY 1 SECOND");
        for recipe in [ROLLOVER, ROLLOVER_UPGRADE] {
            let call = find_documented_call(recipe)
                .replace(&format!("FROM {SUBSCRIBED} EVERY 1 MONTH"), &schedule);
            apply_command(&mut ada.client, &call);
        }
        ada
    });
    // The usage is dated in a period that follows an unused one, and the reply is for the next.
    test_support::wait_until("the settlement has run in the expected second", || {
        let second = (ada.client.get_time_ms() / 1000 + 1).max(ada.renewal_time + 2);
        ada.client.wait_until_time(second * 1000);
        ada.client.assert_replies("COPY ada copy REPLACE -> 1");
        let call = format!(r#"QUOTA.SETTLE copy {usage} a {{"$time":{}}}"#, second - 1);
        let reply: Vec<i64> = ada.client.query(&call);
        let is_on_time = ada.client.get_time_ms() / 1000 == second;
        assert!(!is_on_time || reply == [0, expected], "{reply:?}");
        is_on_time
    });
}

#[test]
fn downgrade_after_renewal_keeps_carried_credit_and_counts_earlier_usage() {
    let server = Server::start();
    let mut ada = create_renewed_customer(&server, |ada| {
        ada.apply_recipes(&[ROLLOVER_UPGRADE]);
        ada.send("CHARGE", "2000 a");
    });
    ada.send("CHARGE", "100 b");
    let downgrade = ada
        .render_recipe(ROLLOVER)
        .replace("VERSION 1", "VERSION 4");
    apply_command(&mut ada.client, &downgrade);
    ada.apply_recipes(&[ROLLOVER_UPGRADE]);
    assert_eq!(ada.get_available(), 3000 + 1000 - 100);
}

#[test]
fn unpaid_plan_ends_with_its_overage_and_late_payment_restores_rollover() {
    let server = Server::start();
    let payment = |ada: &Customer| {
        let paid = format!("UNTIL {0} VERSION {0}", ada.renewal_time);
        [
            format!("{} ROLLOVER 1000", ada.render_recipe(PAID)),
            format!("{} {paid}", ada.render_recipe(OVERAGE)),
        ]
    };
    let mut ada = create_renewed_customer(&server, |ada| {
        ada.apply_recipes(&[PACK]);
        for call in payment(ada) {
            apply_command(&mut ada.client, &call);
        }
        ada.send("CHARGE", "600 a");
    });
    assert_eq!(ada.get_available(), 500);
    for call in payment(&ada) {
        pay_next_period(&mut ada, &call);
        assert_eq!(apply_command(&mut ada.client, &call), 0);
    }
    assert_eq!(ada.get_available(), 500 + 1400 + 300);
}

#[test]
fn hold_outlasting_a_paid_period_is_charged_to_that_period() {
    let server = Server::start();
    let mut ada = create_renewed_customer(&server, |ada| {
        ada.apply_recipes(&[PAID, PACK]);
        ada.send("RESERVE", "800 stream 600");
    });
    let payment = ada.render_recipe(PAID);
    pay_next_period(&mut ada, &payment);
    ada.send("SETTLE", "800 stream");
    assert_eq!(ada.get_available(), 1500);
}

#[test]
fn overrun_is_forgiven_by_member_cap_but_not_team_budget() {
    let server = Server::start();
    let mut ada = create_renewed_customer(&server, |ada| {
        ada.apply_recipes(&["OPEN {acme}", "budget", "OPEN {acme}:ada", "ada cap"]);
        apply_command(
            &mut ada.client,
            "QUOTA.SETTLE {acme} 5200 {acme}:ada 5200 a",
        );
    });
    ada.client.assert_replies(
        "QUOTA.REMAINGET {acme}:ada -> 1000
         QUOTA.REMAINGET {acme} -> -200
         QUOTA.ENTRIES {acme} 9 -> ... settle a 5200 ...
         QUOTA.ENTRIES {acme}:ada 9 -> ... settle a 5200 ...",
    );
}
