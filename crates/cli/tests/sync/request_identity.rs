//! Which entries SQL bills as the same request, on each database.

use test_support::SyncFixture;

use crate::recovery::run_and_drain;

database_tests!(
    retry_after_loss_is_billed_once_whatever_its_amount,
    id_reused_after_remember_is_new_work,
    retry_bills_the_legs_that_never_reached_sql
);

const USAGE_QUERY: &str = "SELECT sum(used) FROM quota_usage";

fn retry_after_loss_is_billed_once_whatever_its_amount(fixture: &mut SyncFixture) {
    run_and_drain(
        fixture,
        "QUOTA.OPEN ada JOURNAL -> 0 0
         QUOTA.GRANT ada wallet 1000 -> 0 1000
         QUOTA.CHARGE ada 100 refunded -> 0 900
         SAVE -> OK
         QUOTA.REFUND ada 100 refunded -> 0 1000
         QUOTA.CHARGE ada 100 charged -> 0 900
         QUOTA.SETTLE ada 100 settled -> 0 800
         QUOTA.SETTLE ada 100 raised -> 0 700",
    );
    fixture.redis.restart();
    let mut redis = run_and_drain(
        fixture,
        "QUOTA.REFUND ada 60 refunded -> 0 960
         QUOTA.SETTLE ada 100 charged -> 0 860
         QUOTA.SETTLE ada 101 settled -> 0 759
         QUOTA.SETTLE ada 150 raised -> 0 609
         QUOTA.REFUND ada 150 raised -> 0 759",
    );
    assert_eq!(fixture.sql.query(USAGE_QUERY), "200");
    redis.assert_replies("QUOTA.REMAINGET ada -> 800");
}

fn id_reused_after_remember_is_new_work(fixture: &mut SyncFixture) {
    let mut redis = run_and_drain(
        fixture,
        "QUOTA.OPEN ada JOURNAL REMEMBER 1 -> 0 0\nQUOTA.GRANT ada wallet 100 -> 0 100",
    );
    for (script, usage) in [
        (
            "QUOTA.CHARGE ada 30 a -> 0 70\nQUOTA.REFUND ada 5 a -> 0 75",
            25,
        ),
        (
            "QUOTA.CHARGE ada 30 a -> 0 45\nQUOTA.REFUND ada 5 a -> 0 50",
            50,
        ),
        (
            "QUOTA.RESERVE ada 30 a 60 -> 0 20\nQUOTA.SETTLE ada 30 a -> 0 20",
            80,
        ),
        // A queue's late redelivery.
        ("QUOTA.SETTLE ada 30 a -> 0 -10", 80),
    ] {
        run_and_drain(fixture, script);
        assert_eq!(fixture.sql.query(USAGE_QUERY), usage.to_string());
        redis.assert_replies(&format!("QUOTA.REMAINGET ada -> {}", 100 - usage));
        let expiry_ms = redis.get_time_ms() + 1001;
        redis.wait_until_time(expiry_ms);
    }
}

fn retry_bills_the_legs_that_never_reached_sql(fixture: &mut SyncFixture) {
    let mut redis = run_and_drain(
        fixture,
        "QUOTA.OPEN ada JOURNAL -> 0 0
         QUOTA.GRANT ada wallet 100 -> 0 100
         QUOTA.OPEN team JOURNAL -> 0 0
         QUOTA.GRANT team budget 1000 -> 0 1000",
    );
    // SQL cannot tell this from a request on both accounts whose other entry was lost.
    redis.assert_replies("QUOTA.CHARGE ada 30 r1 -> 0 70");
    fixture.run_drain(0);
    redis.assert_replies("FLUSHALL -> OK");
    fixture.run_drain(0);
    run_and_drain(
        fixture,
        "QUOTA.CHARGE ada 30 team 30 r1 -> 0 70 970
         QUOTA.CHARGE ada 30 team 30 r1 -> 1 70 970",
    );
    let usage = "SELECT account, used FROM quota_usage ORDER BY account";
    assert_eq!(fixture.sql.query(usage), "ada|30\nteam|30");
}
