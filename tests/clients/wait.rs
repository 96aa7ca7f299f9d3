//! The Go example sends `WAIT` to the account's current primary.

use quota_core::keys;
use test_support::{Cluster, Config, Server, wait_until};

use crate::service::{Response, Service, send_post};
use crate::start_mysql;

const USER_COUNT: i64 = 9;

#[test]
fn debit_is_confirmed_only_by_its_own_shard_replica_after_failover() {
    let mut nodes = Cluster::with_replicas(&Config::new(""), 3).nodes;
    let database = start_mysql();
    for user in 0..USER_COUNT {
        database.query(&format!("INSERT INTO quota VALUES ({user}, 1, 100, 0)"));
    }
    let service = Service::start(&nodes, &database, "-replicas=1");
    let debit = |user, id| send_post(service.port, &format!("/debit/{user}/1/10/{id}"));
    let wait_for_debit = |user, id, remaining| {
        wait_until("the debit is confirmed", || {
            debit(user, id) == Response::Accepted(remaining)
        });
    };
    (0..USER_COUNT).for_each(|user| wait_for_debit(user, "a", 90));

    nodes[3].client().assert_replies("CLUSTER FAILOVER -> OK");
    nodes[0]
        .client()
        .assert_replies("ROLE ~> slave ... connected ...");
    (0..USER_COUNT).for_each(|user| wait_for_debit(user, "b", 80));

    // The first shard loses its replica, and the other two keep theirs.
    nodes[0].kill();
    let find_key = |node: &Server, user| {
        node.client()
            .call(&format!("KEYS {}", keys::remain(user, 1)))
    };
    let (unreplicated_users, replicated_users): (Vec<_>, Vec<_>) =
        (0..USER_COUNT).partition(|user| !find_key(&nodes[3], *user).is_empty());
    assert!(!unreplicated_users.is_empty() && !replicated_users.is_empty());
    for user in unreplicated_users {
        let unconfirmed = "quota: too few replicas have confirmed the change";
        assert_eq!(debit(user, "c"), Response::Unknown(unconfirmed.into()));
    }
    replicated_users
        .into_iter()
        .for_each(|user| wait_for_debit(user, "c", 70));
}
