//! The outbox `quota_alerts`, and the recovery of `ALERTS`, on each database.

use redis::cmd;
use test_support::{Client, SyncFixture, wait_until};

use crate::recovery::run_and_drain;

database_tests!(
    deleted_alert_is_not_stored_again,
    expiry_on_two_primaries_is_stored_once,
    thresholds_are_recovered_and_merged,
    edit_of_row_causes_alert,
    expiry_while_account_is_lost_causes_alert,
);

const ALERTS_QUERY: &str = "SELECT account, threshold, balance FROM quota_alerts ORDER BY 1, 2, 3";
const FUNDED_ACCOUNT: &str = "QUOTA.OPEN ada JOURNAL ALERTS 2 20 -5 -> 0 0
    QUOTA.GRANT ada pack 100 -> 0 100";

fn restore_dump(redis: &mut Client, dump: &[u8]) {
    let reply = redis.send(cmd("RESTORE").arg(("ada", 0, dump, "REPLACE")));
    assert_eq!(reply, "OK");
}

fn deleted_alert_is_not_stored_again(fixture: &mut SyncFixture) {
    let mut redis = run_and_drain(fixture, FUNDED_ACCOUNT);
    redis.assert_replies("QUOTA.SETTLE ada 110 a -> 0 -10");
    let dump: Vec<u8> = redis.query("DUMP ada");
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query(ALERTS_QUERY), "ada|-5|-10\nada|20|-10");

    fixture
        .sql
        .query("DELETE FROM quota_alerts WHERE threshold = 20");
    restore_dump(&mut redis, &dump);
    fixture.run_drain(0);
    for (query, expected) in [
        (ALERTS_QUERY, "ada|-5|-10"),
        ("SELECT count(*), sum(amount) FROM quota_entries", "1|110"),
        (
            "SELECT count(*) FROM quota_alert_history AS a JOIN quota_entries AS e ON a.at = e.at",
            "2",
        ),
    ] {
        assert_eq!(fixture.sql.query(query), expected, "{query}");
    }
}

fn expiry_on_two_primaries_is_stored_once(fixture: &mut SyncFixture) {
    let mut redis = fixture.redis.client();
    let mut dump: Vec<u8> = Vec::new();
    wait_until("the dump precedes the expiry", || {
        let until = redis.get_time_ms() / 1000 + 2;
        redis.call("DEL ada");
        redis.call("QUOTA.OPEN ada JOURNAL ALERTS 1 0");
        redis.call(&format!("QUOTA.GRANT ada pack 100 UNTIL {until}"));
        dump = redis.query("DUMP ada");
        redis.get_time_ms() / 1000 < until
    });
    let has_alert = "QUOTA.ENTRIES ada 9 ~> ... alert ...";
    run_and_drain(fixture, has_alert);
    assert_eq!(fixture.sql.query(ALERTS_QUERY), "ada|0|0");

    fixture.sql.query("DELETE FROM quota_alerts");
    restore_dump(&mut redis, &dump);
    run_and_drain(fixture, has_alert);
    assert_eq!(fixture.sql.query(ALERTS_QUERY), "");
}

fn thresholds_are_recovered_and_merged(fixture: &mut SyncFixture) {
    let script = format!("{FUNDED_ACCOUNT}\nQUOTA.CHARGE ada 70 a -> 0 30");
    for key in ["ada", "bob", "eve", "joe"] {
        run_and_drain(fixture, &script.replace("ada", key));
    }
    run_and_drain(fixture, "QUOTA.OPEN joe ALERTS 0 -> 0 30");
    let mut redis = run_and_drain(
        fixture,
        "FLUSHALL -> OK
         QUOTA.OPEN bob JOURNAL -> 0 0
         QUOTA.GRANT bob pack 100 -> 0 100
         QUOTA.CHARGE bob 15 b -> 0 85
         QUOTA.OPEN eve JOURNAL ALERTS 1 7 -> 0 0",
    );
    redis.assert_replies(
        "QUOTA.SHOW ada -> balance 30 ... alerts 20 -5
         QUOTA.SHOW bob -> balance 15 ... alerts 20 -5
         QUOTA.SHOW eve -> balance 30 ... alerts 7",
    );
    run_and_drain(
        fixture,
        "QUOTA.CHARGE ada 10 b -> 0 20\nQUOTA.CHARGE joe 30 b -> 0 0",
    );
    // Only the merge shows that the charge of `bob` has crossed a threshold.
    assert_eq!(fixture.sql.query(ALERTS_QUERY), "ada|20|20\nbob|20|15");
    fixture.run_subcommand("audit", 0);
}

fn edit_of_row_causes_alert(fixture: &mut SyncFixture) {
    fixture.add_rows(7..8);
    let load = "QUOTA.LOAD quota:remain:7:1 1000000 0 ALERTS 1 50 -> 0 1000000";
    run_and_drain(fixture, load);
    fixture.sql.query("UPDATE quota SET total = 40");
    fixture.run_drain(0);
    assert_eq!(fixture.sql.query(ALERTS_QUERY), "quota:remain:7:1|50|40");
}

fn expiry_while_account_is_lost_causes_alert(fixture: &mut SyncFixture) {
    let mut redis = run_and_drain(fixture, FUNDED_ACCOUNT);
    // This dates the account's last entry and the grant's end in the past, without a wait.
    fixture.sql.query(&format!(
        "UPDATE quota_accounts SET active_ms = active_ms - 60000, settings_ms = 0;
         UPDATE quota_grants SET ends = {}",
        redis.get_time_ms() / 1000 - 30
    ));
    for _ in 0..2 {
        run_and_drain(fixture, "FLUSHALL -> OK");
        assert_eq!(fixture.sql.query(ALERTS_QUERY), "ada|20|0");
    }
}
