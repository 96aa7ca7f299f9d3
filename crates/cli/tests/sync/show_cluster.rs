//! The `show` subcommand on a Redis Cluster.

use test_support::{
    Cluster, Config, Engine, SyncFixture, account_key, assert_contains, charge_accounts,
    format_redis_url, open_accounts,
};

use crate::cluster::run_on_slot_owners;

#[test]
fn show_finds_accounts_on_every_primary() {
    let fixture = SyncFixture::start(Engine::Sqlite);
    let cluster = Cluster::start(&Config::new(""), 3);
    fixture.add_rows(0..6);
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    run_on_slot_owners(&nodes, 0..6, open_accounts);
    let seed_url = format_redis_url(nodes[0].port);
    let drain = fixture.start_sync_with_urls(&seed_url, &fixture.sql.url(), &["--drain"]);
    drain.expect_exit_code(0);
    run_on_slot_owners(&nodes, 0..6, |node, user| charge_accounts(node, user, 0..1));
    for user in 0..6 {
        let show = fixture.start_subcommand(&seed_url, &format!("show {}", account_key(user)));
        let output = show.expect_exit_code(0);
        for text in ["more than 999999", " agree", "charge (pending)"] {
            assert_contains(&output, text);
        }
    }
}
