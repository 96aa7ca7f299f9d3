//! Jobs on plain counters.

use super::{Implementation, Job, repeat_per_leg};

pub const BALANCE: &str = "SET $key 5000000000";
pub const DEBIT: &str = "QUOTA.REMAINDECR $key 3";
pub const LUA_DEBIT: &str = "debit.lua 1 $key 3";

/// The counter jobs that are not main jobs.
pub fn list_additional_jobs() -> Vec<Job> {
    vec![
        create_spend_job().with_min_ratio(2.4),
        create_debit_once_job().with_min_ratio(2.0),
        create_job("REMAINDECR rejected", "SET $key 2", DEBIT, LUA_DEBIT).expecting_rejection(),
        create_job(
            "REMAINGET, against GET",
            BALANCE,
            "QUOTA.REMAINGET $key",
            "GET $key",
        ),
    ]
}

pub fn create_debit_job() -> Job {
    create_job("REMAINDECR on a counter", BALANCE, DEBIT, LUA_DEBIT)
}

pub fn create_debit_once_job() -> Job {
    let module = "QUOTA.REMAINDECR $key 3 ONCE $receipt 600";
    let lua = "debit_once.lua 2 $key $receipt 3 600";
    create_job("REMAINDECR ONCE", BALANCE, module, lua)
}

pub fn create_unread_decr_job() -> Job {
    let lua = "unread_decr.lua 1 $unread";
    create_job("UNREAD.DECR", "SET $unread 900", "UNREAD.DECR $unread", lua)
}

pub fn create_daily_job() -> Job {
    let module = "QUOTA.DAILYINCR $daily 3 LIMIT 1000000";
    let lua = "daily.lua 1 $daily 3 1000000";
    create_job("DAILYINCR", "SET $daily 100 EX 86400", module, lua)
}

pub fn create_spend_job() -> Job {
    let module = format!("QUOTA.SPEND {}", repeat_per_leg(3, "$key 3", " AND "));
    let lua = format!("spend.lua 3 {} 3 3 3", repeat_per_leg(3, "$key", " "));
    create_job(
        "SPEND, 3 legs",
        &repeat_per_leg(3, BALANCE, "\n"),
        &module,
        &lua,
    )
}

fn create_job(name: &str, setup: &str, module: &str, baseline: &str) -> Job {
    Job::new(
        name,
        Implementation::new(setup, module),
        Implementation::new(setup, baseline),
    )
}
