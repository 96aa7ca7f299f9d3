//! Tests of the sync with a standalone Redis and SQLite. `make test` runs them.

/// Defines the test `SCENARIO::sqlite` for each scenario function.
macro_rules! database_tests {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use test_support::{Engine, SyncFixture};

            #[test]
            fn sqlite() {
                super::$scenario(&mut SyncFixture::start(Engine::Sqlite));
            }
        }
    )*};
}

mod alerts;
mod audit_restore;
mod closed_rows;
mod counters;
mod entries;
mod failures;
mod health;
mod lost_commits;
mod merges;
mod output;
mod pipeline;
mod reconciliation;
mod recovery;
mod recovery_faults;
mod renames;
mod request_identity;
mod schema;
mod show;
mod simulation;
mod startup;
mod table_failures;
mod table_mapping;
mod table_recipes;
mod table_schemas;
mod table_settings;
