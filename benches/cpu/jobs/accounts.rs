//! Account jobs, all with the AOF enabled.

use super::counters::{BALANCE, DEBIT, LUA_DEBIT};
use super::{Implementation, Job, repeat_per_leg};

pub const ACCOUNT: &str = "QUOTA.OPEN $key\nQUOTA.GRANT $key wallet 5000000000";
pub const JOURNALED: &str = "QUOTA.OPEN $key JOURNAL\nQUOTA.GRANT $key wallet 5000000000";
pub const PLAN_AND_PACKS: &str = "QUOTA.OPEN $key
    QUOTA.GRANT $key plan 1000000 FROM 1577836800 EVERY 30 DAYS
    QUOTA.GRANT $key promo 500 UNTIL 4102444800
    QUOTA.GRANT $key pack 20000 UNTIL 4133980800";
const RENEWING_PLAN: &str = "QUOTA.OPEN $key
    QUOTA.GRANT $key plan 1000000 FROM $day_before EVERY 1 DAY
    QUOTA.GRANT $key pack 20000";
pub const CHARGE: &str = "QUOTA.CHARGE $key 3 $id";
pub const RESERVE: &str = "QUOTA.RESERVE $key 80 $id 3600";
pub const LUA_RESERVE: &str = "reserve.lua 3 $ticket $key $holds 3600 80";
const LUA_CHARGE: &str = "debit_once.lua 2 $key $receipt 3 3600";
const SETTLE: &str = "QUOTA.SETTLE $key 35 $id";

/// The account jobs that are not main jobs.
pub fn list_additional_jobs() -> Vec<Job> {
    let recurring = create_batch_job("CHARGE").with_variant("50 repeated accounts");
    vec![
        create_charge_split_job().with_min_ratio(5.0),
        create_charge_journaled_job()
            .with_baseline("none", Implementation::new(ACCOUNT, CHARGE))
            .with_min_ratio(0.8),
        create_many_grants_job()
            .with_baseline("3", charge_among_grants(3))
            .with_min_ratio(0.5),
        recurring
            .with_options(|options| options.keys = 50)
            .with_min_ratio(2.5),
        create_labels_job(),
        create_rollover_job(),
        create_alerts_job().with_min_ratio(0.95),
        create_up_to_job(),
        create_load_job(),
        create_many_holds_job(),
        create_refund_job(),
        create_release_job(),
        create_grant_job(),
        create_read_job().with_baseline("GET", Implementation::new(BALANCE, "GET $key")),
        create_show_job(),
    ]
}

pub fn create_debit_job() -> Job {
    create_wallet_job("REMAINDECR on an account", DEBIT, LUA_DEBIT)
}

pub fn create_read_job() -> Job {
    create_wallet_job("REMAINGET", "QUOTA.REMAINGET $key", "GET $key")
}

/// The script replies with the balance alone, so the module's status is not compared.
pub fn create_charge_job() -> Job {
    let module = Implementation::new(ACCOUNT, CHARGE).with_compared_values(1..2);
    create_job("CHARGE", module, Implementation::new(BALANCE, LUA_CHARGE))
}

pub fn create_charge_journaled_job() -> Job {
    let module = Implementation::new(JOURNALED, CHARGE);
    create_job("CHARGE with a journal", module.clone(), module)
}

pub fn create_charge_legs_job(legs: usize) -> Job {
    let keys = repeat_per_leg(legs, "$key", " ");
    let amounts = "3 ".repeat(legs);
    let module = format!("QUOTA.CHARGE {} $id", repeat_per_leg(legs, "$key 3", " "));
    let lua = format!("spend_once.lua {} {keys} $receipt {amounts} 3600", legs + 1);
    create_job(
        &format!("CHARGE, {legs} accounts"),
        Implementation::new(&repeat_per_leg(legs, ACCOUNT, "\n"), &module),
        Implementation::new(&repeat_per_leg(legs, BALANCE, "\n"), &lua),
    )
}

/// The plan covers every charge, which is the common case.
pub fn create_charge_plan_job() -> Job {
    create_plan_job(
        "CHARGE, plan and packs",
        CHARGE,
        "plan.lua 2 $key $receipt 3 3600",
    )
}

/// The account is recreated before each charge, which exhausts the plan and the first pack.
pub fn create_charge_split_job() -> Job {
    let module = "QUOTA.CHARGE $key 1000600 $id";
    let lua = "plan.lua 2 $key $receipt 1000600 3600";
    create_plan_job("CHARGE, split over three grants", module, lua).map_implementations(
        |implementation| {
            implementation
                .clone()
                .with_before(&format!("DEL $key\n{}", implementation.setup))
        },
    )
}

pub fn create_many_grants_job() -> Job {
    create_job(
        "CHARGE with 10,000 grants",
        charge_among_grants(10_000),
        charge_among_grants(10_000),
    )
    .with_single_key()
}

pub fn create_replay_job() -> Job {
    create_charge_job()
        .with_name("CHARGE retried")
        .map_implementations(|implementation| {
            let timed = implementation.timed.replace("$id", "again");
            Implementation {
                setup: format!("{}\n{timed}", implementation.setup),
                timed,
                ..implementation
            }
        })
}

/// The account has a journal, so the rejection also records a reconciliation hint.
pub fn create_rejection_job() -> Job {
    let low_balance = "QUOTA.OPEN $key JOURNAL\nQUOTA.GRANT $key wallet 2";
    let module = Implementation::new(low_balance, CHARGE).with_compared_values(0..1);
    create_job(
        "CHARGE rejected",
        module,
        Implementation::new("SET $key 2", LUA_CHARGE),
    )
    .expecting_rejection()
}

/// Batches of 1,000 with a journal, against pipelines of as many single calls. There is one
/// connection, because two batches that name the same account would race.
pub fn create_batch_job(operation: &str) -> Job {
    let single = Implementation::new(JOURNALED, &format!("QUOTA.{operation} $key 3 $id"));
    let batched = Implementation {
        batch: 1000,
        ..Implementation::new(JOURNALED, &format!("QUOTA.M{operation} $key 3 $id \"\""))
    };
    create_job(
        &format!("M{operation}, against {operation}"),
        batched,
        single,
    )
    .with_options(|options| {
        options.connections = 1;
        options.pipeline_depth = 1000;
    })
}

pub fn create_batch_against_lua_job(operation: &str) -> Job {
    let batch = create_batch_job(operation);
    Job {
        options: batch.options,
        ..create_job_against_charge(&format!("M{operation} of 1,000"), batch.module)
    }
}

pub fn create_reserve_and_settle_job() -> Job {
    let lua = format!("{LUA_RESERVE}\nsettle.lua 3 $ticket $key $holds 3600 35");
    create_wallet_job("RESERVE and SETTLE", &format!("{RESERVE}\n{SETTLE}"), &lua)
}

pub fn create_many_holds_job() -> Job {
    let mut job = create_reserve_and_settle_job().with_variant("with 99,999 holds");
    job.module = job
        .module
        .fill(99_999, "QUOTA.RESERVE $key 80 held-$id 3600");
    job.baseline = job
        .baseline
        .fill(99_999, "reserve.lua 3 $ticket-held $key $holds 3600 80");
    job.with_single_key()
}

pub fn create_refund_job() -> Job {
    create_job(
        "REFUND",
        Implementation::new(ACCOUNT, "QUOTA.REFUND $key 2 $id").with_before(CHARGE),
        Implementation::new(BALANCE, "refund.lua 2 $key $receipt 2 3600").with_before(LUA_CHARGE),
    )
}

pub fn create_release_job() -> Job {
    create_job(
        "RELEASE",
        Implementation::new(ACCOUNT, "QUOTA.RELEASE $key $id").with_before(RESERVE),
        Implementation::new(BALANCE, "release.lua 3 $ticket $key $holds").with_before(LUA_RESERVE),
    )
}

pub fn create_grant_job() -> Job {
    create_plan_job(
        "GRANT, a new version of a pack",
        "QUOTA.GRANT $key pack $seq UNTIL 4133980800 VERSION $seq",
        "grant.lua 1 $key pack $seq 4133980800 $seq",
    )
}

pub fn create_show_job() -> Job {
    create_plan_job("SHOW, plan and packs", "QUOTA.SHOW $key", "show.lua 1 $key")
        .map_implementations(|implementation| implementation.with_compared_values(0..2))
}

pub fn create_scoped_job() -> Job {
    let setup = format!("{ACCOUNT}\nQUOTA.GRANT $key promo 1000000 SCOPE small");
    let scoped = format!(r#"{CHARGE} {{"$scope":"small"}}"#);
    create_job_against_charge("CHARGE with $scope", Implementation::new(&setup, &scoped))
}

pub fn create_late_event_job() -> Job {
    let late = r#"QUOTA.SETTLE $key 3 $id {"$time":$second_before}"#;
    let module = Implementation::new(RENEWING_PLAN, late);
    create_job_against_charge("SETTLE with $time before a renewal", module)
}

pub fn create_refund_after_renewal_job() -> Job {
    let module = Implementation::new(RENEWING_PLAN, "QUOTA.REFUND $key 2 $id").with_before(CHARGE);
    create_job_against_charge("REFUND across a renewal", module)
}

/// The script has no such feature, so it makes a plain safe charge, and no values are compared.
fn create_job_against_charge(name: &str, module: Implementation) -> Job {
    create_job(name, module, Implementation::new(BALANCE, LUA_CHARGE))
        .map_implementations(|implementation| implementation.with_compared_values(0..0))
}

fn create_labels_job() -> Job {
    let labeled = format!(r#"{CHARGE} {{"model":"small","tokens":812}}"#);
    create_job(
        "CHARGE with labels, against none",
        Implementation::new(JOURNALED, &labeled),
        Implementation::new(JOURNALED, CHARGE),
    )
}

fn create_rollover_job() -> Job {
    let rolling = PLAN_AND_PACKS.replace("DAYS", "DAYS ROLLOVER 1000000");
    create_job(
        "CHARGE with ROLLOVER, against none",
        Implementation::new(&rolling, CHARGE),
        Implementation::new(PLAN_AND_PACKS, CHARGE),
    )
}

fn create_alerts_job() -> Job {
    let with_alerts = format!("{PLAN_AND_PACKS}\nQUOTA.OPEN $key ALERTS 2 200 0");
    create_job(
        "CHARGE with ALERTS, against none",
        Implementation::new(&with_alerts, CHARGE),
        Implementation::new(PLAN_AND_PACKS, CHARGE),
    )
}

/// `UPTO` replies with what is held, so only the statuses are compared.
fn create_up_to_job() -> Job {
    create_job(
        "RESERVE UPTO and SETTLE, against plain RESERVE",
        Implementation::new(ACCOUNT, &format!("{RESERVE} UPTO\n{SETTLE}")),
        Implementation::new(ACCOUNT, &format!("{RESERVE}\n{SETTLE}")),
    )
    .map_implementations(|implementation| implementation.with_compared_values(0..1))
}

/// The baseline has two replies, so no values are compared.
fn create_load_job() -> Job {
    let open_and_grant = "QUOTA.OPEN $key JOURNAL IDLE 86400\nQUOTA.GRANT $key quota 1000 USED 400";
    create_job(
        "LOAD, against OPEN and GRANT",
        Implementation::new("", "QUOTA.LOAD $key 1000 400"),
        Implementation::new("", open_and_grant),
    )
    .map_implementations(|implementation| {
        implementation
            .with_before("DEL $key")
            .with_compared_values(0..0)
    })
}

fn create_wallet_job(name: &str, module: &str, baseline: &str) -> Job {
    create_job(
        name,
        Implementation::new(ACCOUNT, module),
        Implementation::new(BALANCE, baseline),
    )
}

fn create_plan_job(name: &str, module: &str, lua: &str) -> Job {
    let hash = "HSET $key plan 1000000,1577836800,1000000,2592000,0 \
        promo 500,4102444800,500,0,0 pack 20000,4133980800,20000,0,0";
    create_job(
        name,
        Implementation::new(PLAN_AND_PACKS, module),
        Implementation::new(hash, lua),
    )
}

/// A charge on a grant that follows exhausted grants and precedes unused ones in consumption order.
/// The balance is independent of `count`.
fn charge_among_grants(count: usize) -> Implementation {
    let pairs = (count - 1) / 2;
    let mut setup = format!(
        "QUOTA.OPEN $key\nQUOTA.GRANT $key wallet {} PRIORITY 1",
        5_000_000_000 - 100 * pairs
    );
    if count.is_multiple_of(2) {
        setup += "\nQUOTA.GRANT $key spent 100 USED 100";
    }
    let pair = "QUOTA.GRANT $key spent-$item 100 USED 100
        QUOTA.GRANT $key fresh-$item 100 PRIORITY 2";
    Implementation::new(&setup, CHARGE).fill(pairs, pair)
}

fn create_job(name: &str, module: Implementation, baseline: Implementation) -> Job {
    Job::new(name, module, baseline).with_options(|options| options.aof = true)
}
