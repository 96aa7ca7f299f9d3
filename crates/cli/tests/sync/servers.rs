//! Tests of the sync with PostgreSQL, MySQL, MariaDB, a cluster, Sentinel and TLS.
//! `make test-sync` runs them.

/// Defines the tests `SCENARIO::{postgresql, mysql, mariadb}` for each scenario function.
macro_rules! database_tests {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use test_support::{Engine, SyncFixture};

            #[test]
            fn postgresql() {
                SyncFixture::run_with_shared_database(Engine::Postgres, super::$scenario);
            }

            #[test]
            fn mysql() {
                SyncFixture::run_with_shared_database(Engine::Mysql, super::$scenario);
            }

            #[test]
            fn mariadb() {
                SyncFixture::run_with_shared_database(Engine::Mariadb, super::$scenario);
            }
        }
    )*};
}

mod alerts;
mod audit_restore;
mod closed_rows;
mod cluster;
mod counters;
mod entries;
mod failover;
mod failures;
mod lost_commits;
mod merges;
mod prometheus;
mod reconciliation;
mod recovery;
mod redis_connections;
mod renames;
mod request_identity;
mod schema;
mod show;
mod show_cluster;
mod sql_clients;
mod sql_connections;
mod sql_limits;
mod sql_locks;
mod sql_servers;
mod table_failures;
mod table_mapping;
mod table_policies;
mod table_recipes;
mod table_schemas;
mod table_settings;
mod writers;
