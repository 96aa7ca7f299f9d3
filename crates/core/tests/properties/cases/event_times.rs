//! Late usage with `$time`.

use crate::script::assert_script;

#[test]
fn queued_usage_of_february_is_billed_in_february() {
    assert_script(
        r#"at 2100-02-01T00:00[Etc/UTC]
           OPEN a JOURNAL -> 0 0
           GRANT a plan 1000 FROM 2100-02-01T00:00[Etc/UTC] EVERY 1 MONTH -> 0 1000
           GRANT a overage 0 FROM 2100-02-01T00:00[Etc/UTC] EVERY 1 MONTH SOFT PRIORITY 9 -> 0 1000
           at 2100-03-01T00:10[Etc/UTC]
           CHARGE a 900 r-march -> 0 100
           SETTLE a 700 r-february {"$time":"2100-02-28T23:55:00Z"} -> 0 100
           LEDGER a -> plan@43200 700, plan@2462400 900"#,
    );
}

#[test]
fn wallet_pays_only_what_the_period_of_a_late_event_cannot() {
    assert_script(
        r#"OPEN a -> 0 0
           GRANT a plan 100 FROM T EVERY 2 SECONDS -> 0 100
           GRANT a wallet 50 -> 0 150
           CHARGE a 20 r1 -> 0 130
           wait 2
           SETTLE a 70 r2 {"$time":T+1} -> 0 150
           SETTLE a 30 r3 {"$time":T+1,"model":"small"} -> 0 130
           SETTLE a 30 r3 -> 1 130
           SETTLE a 5 r4 {"$time":T+900} -> 0 125
           CHARGE a 1 r5 {"$time":T+1} -> ERR"#,
    );
}

#[test]
fn event_older_than_its_account_counts_as_now() {
    assert_script(
        r#"OPEN a -> 0 0
           GRANT a wallet 50 -> 0 50
           GRANT a plan 100 FROM T EVERY 1 SECOND -> 0 150
           SETTLE a 40 r1 {"$time":T-30} -> 0 110
           wait 1
           REMAINGET a -> 150"#,
    );
}

#[test]
fn event_follows_every_boundary_of_its_second() {
    assert_script(
        r#"OPEN a JOURNAL -> 0 0
           GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
           wait 120
           SETTLE a 1 r1 {"$time":T+59} -> 0 100
           SETTLE a 2 r2 {"$time":T+60} -> 0 100
           LEDGER a -> plan@0 1, plan@60 2"#,
    );
}

#[test]
fn event_time_dates_only_the_excess_over_the_hold() {
    assert_script(
        r#"OPEN a JOURNAL -> 0 0
           GRANT a plan 100 FROM T EVERY 1 MINUTE -> 0 100
           wait 60
           RESERVE a 30 r1 600 -> 0 70
           wait 60
           SETTLE a 50 r1 {"$time":T+5} -> 0 100
           LEDGER a -> plan@0 20, plan@60 30
           REFUND a 35 r1 -> 0 100
           LEDGER a -> plan@0 15"#,
    );
}
