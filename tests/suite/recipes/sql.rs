//! The recipes that read the sync's tables.

use test_support::{Database, Engine, Program};

use super::*;

fn drain_journals(server: &Server, database: &Database, extra_args: &[&str]) {
    let redis = format!("redis://127.0.0.1:{}", server.port);
    let args = [&["--drain"], extra_args].concat();
    Program::start_sync(&redis, &database.url(), &args).expect_exit_code(0);
}

/// Returns the page's SQL block that starts with `prefix`.
fn find_statement(prefix: &str) -> &'static str {
    let blocks = PAGE.split("```");
    let mut statements = blocks.filter_map(|block| block.strip_prefix("sql\n"));
    let statement = statements.find(|statement| statement.starts_with(prefix));
    statement.expect(prefix)
}

/// Drains the journals to `database`, and runs the page's SQL statement that starts with `prefix`.
fn sync_and_query(server: &Server, database: &Database, prefix: &str, renewal_time: i64) -> String {
    drain_journals(server, database, &[]);
    let format_time = |time| format!("datetime({time}, 'unixepoch')");
    let statement = find_statement(prefix)
        .replace(RENEWS, &renewal_time.to_string())
        .replace(
            "'2099-12-15 00:00:00'",
            &format_time(renewal_time - DAY_SECONDS),
        )
        .replace("'2100-01-15 00:00:00'", &format_time(renewal_time));
    database.query(&statement)
}

#[test]
fn invoices_count_packs_overage_late_settlements_and_refunds_once() {
    let server = Server::start();
    let database = Database::start(Engine::Sqlite);
    let mut ada = run_before_renewal(&server, |renewal_time| {
        let mut ada = Customer::new(&server, "ada", renewal_time);
        ada.apply_recipes(&[PLAN, PACK, OVERAGE]);
        ada.send("CHARGE", "1100 a");
        ada.send("RESERVE", "100 stream 600");
        ada
    });
    let mut billed = HashMap::new();
    let mut invoice = |end| {
        let mut lines = Vec::new();
        for row in sync_and_query(&server, &database, "SELECT grant_name", end).lines() {
            let (grant_and_period, used) = row.rsplit_once('|').unwrap();
            let (name, _) = grant_and_period.split_once('|').unwrap();
            let used: i64 = used.parse().unwrap();
            let before = billed.insert(grant_and_period.to_owned(), used);
            lines.push(format!("{name} {}", used - before.unwrap_or(0)));
        }
        let entries = sync_and_query(&server, &database, "SELECT parts", end);
        let pack_parts = entries.split(r#"["pay-81",0,"#).skip(1);
        let amounts = pack_parts.map(|part| part.split_once(']').unwrap().0.parse::<i64>());
        lines.push(format!(
            "pay-81 {}",
            amounts.map(Result::unwrap).sum::<i64>()
        ));
        lines.retain(|line| !line.ends_with(" 0"));
        lines.join(", ")
    };
    // This takes 250 from the pack after the period's end, but before its invoice.
    ada.send("CHARGE", "1250 b");
    assert_eq!(invoice(ada.renewal_time), "plan 1000, pay-81 100");

    // The settlement and the refund both change the period that was already invoiced.
    ada.send("SETTLE", "100 stream");
    ada.send("REFUND", "230 a");
    ada.send("SETTLE", "650 c");
    assert_eq!(
        invoice(ada.renewal_time + DAY_SECONDS),
        "overage 400, plan -30, plan 1000, pay-81 400"
    );
    assert_eq!(invoice(ada.renewal_time + 2 * DAY_SECONDS), "");
}

#[test]
fn chargeback_of_a_purged_pack_collects_the_usage_in_sql_once() {
    let server = Server::start();
    let database = Database::start(Engine::Sqlite);
    let mut ada = Customer::with_recipes(&server, &[PLAN]);
    drain_journals(&server, &database, &[]);
    // The usage of a pack that the account no longer has.
    database.query(
        "INSERT INTO quota_usage (account, grant_name, period, used) VALUES ('ada', 'pay-81', 0, 350)",
    );
    for _ in 0..2 {
        let used = sync_and_query(&server, &database, "SELECT used", ada.renewal_time);
        let call = ada.render_recipe(CHARGEBACK).replace("200", &used);
        apply_command(&mut ada.client, &call);
        ada.apply_recipes(&[PACK]);
        drain_journals(&server, &database, &[]);
        assert_eq!(ada.get_available(), 650);
    }
}

#[test]
fn late_refund_on_a_table_account_reaches_the_row_and_redis_once() {
    let server = Server::start();
    let database = Database::start(Engine::Sqlite);
    database.query(
        "CREATE TABLE quota (user_id BIGINT, type BIGINT, total BIGINT, used BIGINT,
                             PRIMARY KEY (user_id, type));
         CREATE TABLE refunds (request_id TEXT PRIMARY KEY);
         INSERT INTO quota VALUES (7, 1, 100, 0)",
    );
    let config_path = server.directory().join("sync.toml");
    let config = "[[table]]\nname = 'quota'\naccount = 'quota:remain:<user_id>:<type>'";
    std::fs::write(&config_path, config).unwrap();
    let config_args = ["--config", config_path.to_str().unwrap()];
    let mut client = server.client();
    client.assert_replies(
        "QUOTA.LOAD quota:remain:7:1 100 0 -> 0 100
         QUOTA.CHARGE quota:remain:7:1 30 req-1 -> 0 70",
    );
    drain_journals(&server, &database, &config_args);

    let refund = format!("BEGIN; {} COMMIT", find_statement("INSERT INTO refunds"));
    database.query(&refund);
    assert!(database.try_query(&refund).is_err());
    drain_journals(&server, &database, &config_args);
    assert_eq!(database.query("SELECT total - used FROM quota"), "100");
    client.assert_replies("QUOTA.REMAINGET quota:remain:7:1 -> 100");
}

#[test]
fn refund_after_id_expiry_returns_the_net_cost_once() {
    let server = Server::start();
    let database = Database::start(Engine::Sqlite);
    let mut ada = Customer::with_recipes(&server, &[PLAN]);
    ada.send("OPEN", "REMEMBER 2");
    ada.client.assert_replies(
        "MULTI -> OK
         QUOTA.CHARGE ada 100 req-1 -> QUEUED
         QUOTA.REFUND ada 70 req-1 -> QUEUED
         EXEC -> 0 900 0 970
         QUOTA.REFUND ada 70 req-1 ~> -3 1 0",
    );
    assert_eq!(
        sync_and_query(&server, &database, "SELECT sum", ada.renewal_time),
        "30"
    );
    let refund = ada.render_recipe(LATE_REFUND);
    assert_eq!(
        ada.run_concurrently(&server, |_, ada| apply_command(&mut ada.client, &refund)),
        1
    );
    assert_eq!(ada.get_available(), 1000);
}

/// The Python example's tests cover the payment, the crashes and the last step.
#[test]
fn workers_that_read_the_same_alert_top_up_once() {
    let server = Server::start();
    let database = Database::start(Engine::Sqlite);
    let mut ada = Customer::with_recipes(&server, &[PLAN, "ALERTS"]);
    ada.run_concurrently(&server, |worker, ada| {
        ada.send("CHARGE", &format!("125 {worker}"))
    });
    let rows = sync_and_query(&server, &database, "SELECT account", ada.renewal_time);
    let mut rows = Vec::from_iter(rows.lines().map(|row| Vec::from_iter(row.split('|'))));
    rows.sort_by_key(|row| row[3]);
    let crossings = Vec::from_iter(rows.iter().map(|row| (row[2], row[3])));
    assert_eq!(crossings, [("50", "0"), ("200", "125")]);

    let grant = ada.render_recipe("top-up").replace("ALERT_ID", rows[0][1]);
    assert_eq!(
        ada.run_concurrently(&server, |_, ada| apply_command(&mut ada.client, &grant)),
        1
    );
    assert_eq!(ada.get_available(), 550);
}
