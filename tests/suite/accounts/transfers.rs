//! The journal entries of transfers that time alone causes.

use std::collections::BTreeSet;

use redis::Value;
use test_support::{Server, format_reply};

#[test]
fn each_debt_payment_by_one_scoped_grant_has_its_own_id() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies(
        "QUOTA.OPEN a -> 0 0
         QUOTA.GRANT a promo 100 SCOPE small -> 0 0
         QUOTA.GRANT a boundaries 0 FROM 1700000000 EVERY 1 SECOND -> 0 0
         QUOTA.OPEN a JOURNAL -> 0 0
         QUOTA.SETTLE a 10 r1 -> 0 -10
         QUOTA.SHOW a ~> ... entry_count 2 ...
         QUOTA.SETTLE a 10 r2 -> 0 -10
         QUOTA.SHOW a ~> ... entry_count 4 ...",
    );
    let entries: Vec<Vec<Value>> = client.query("QUOTA.ENTRIES a 10");
    let ids = BTreeSet::from_iter(entries.iter().map(|entry| format_reply(&entry[2])));
    assert_eq!(ids.len(), 4, "{ids:?}");
}
