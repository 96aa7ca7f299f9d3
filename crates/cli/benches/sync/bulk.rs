//! The baseline: the entries, usage rows and row updates of a backlog, written in one transaction
//! over one local connection, into copies of the sync's tables.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use test_support::{Engine, SqlSession, SyncFixture, account_key};

use crate::backlog::Charge;

const ROWS_PER_STATEMENT: usize = 5000;
const TIME: &str = "2027-01-01 00:00:00.123";
const PARTS: &str = r#"[["quota",0,1]]"#;

pub fn create_tables(fixture: &SyncFixture) {
    for (copy, original) in [
        ("bulk_entries", "quota_entries"),
        ("bulk_usage", "quota_usage"),
        ("bulk_quota", "quota"),
    ] {
        let definition = match fixture.sql.engine {
            Engine::Postgres => format!("(LIKE {original} INCLUDING ALL)"),
            _ => format!("LIKE {original}"),
        };
        fixture.sql.query(&format!(
            "DROP TABLE IF EXISTS {copy}; CREATE TABLE {copy} {definition};
             INSERT INTO {copy} SELECT * FROM {original}"
        ));
    }
}

/// Connecting, grouping by account, summing and formatting are excluded from the time.
pub fn time_write(fixture: &SyncFixture, charges: &[Charge]) -> Duration {
    let mut entries = Vec::new();
    let mut sums = BTreeMap::new();
    for Charge { user, id } in charges {
        entries.push((account_key(*user), id.as_str()));
        *sums.entry((account_key(*user), *user)).or_insert(0) += 1;
    }
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    let script = match fixture.sql.engine {
        Engine::Postgres => build_copy_script(&entries, &sums),
        _ => build_multi_row_script(&entries, &sums),
    };
    let mut session = SqlSession::open(fixture);
    session.execute("BEGIN");
    let start = Instant::now();
    session.execute(&(script + "COMMIT"));
    start.elapsed()
}

/// By the account's key and its user.
type Sums = BTreeMap<(String, u32), u32>;

fn build_copy_script(entries: &[(String, &str)], sums: &Sums) -> String {
    let entries = (entries.iter())
        .map(|(account, id)| format!("{account}\tcharge\t{id}\t1\t{TIME}\t{PARTS}\t\\N\n"));
    let sums = (sums.iter()).map(|((account, user), sum)| format!("{account}\t{user}\t{sum}\n"));
    format!(
        "COPY bulk_entries FROM STDIN;\n{}\\.
         CREATE TEMPORARY TABLE sums (account text, user_id int, amount bigint);
         COPY sums FROM STDIN;\n{}\\.
         INSERT INTO bulk_usage SELECT account, 'quota', 0, amount FROM sums
         ON CONFLICT (account, grant_name, period) DO UPDATE SET used = bulk_usage.used + excluded.used;
         UPDATE bulk_quota AS t SET used = used + amount FROM sums
         WHERE t.user_id = sums.user_id AND type = 1;",
        String::from_iter(entries),
        String::from_iter(sums)
    )
}

fn build_multi_row_script(entries: &[(String, &str)], sums: &Sums) -> String {
    let entries = (entries.iter())
        .map(|(account, id)| format!("('{account}','charge','{id}',1,'{TIME}','{PARTS}',NULL)"));
    let usage = (sums.iter()).map(|((account, _), sum)| format!("('{account}','quota',0,{sum})"));
    let rows = (sums.iter()).map(|((_, user), sum)| format!("({user},1,0,{sum})"));
    let add_used = "AS v ON DUPLICATE KEY UPDATE used = {table}.used + v.used";
    let mut script = String::new();
    for (table, rows, suffix) in [
        ("bulk_entries", Vec::from_iter(entries), ""),
        ("bulk_usage", Vec::from_iter(usage), add_used),
        ("bulk_quota", Vec::from_iter(rows), add_used),
    ] {
        let suffix = suffix.replace("{table}", table);
        for chunk in rows.chunks(ROWS_PER_STATEMENT) {
            script += &format!("INSERT INTO {table} VALUES {} {suffix};\n", chunk.join(","));
        }
    }
    script
}
