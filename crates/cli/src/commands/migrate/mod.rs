//! `redis-quota migrate`: converts balances of version 0.1.0 to accounts, with their holds and
//! tickets.
//!
//! The current module never writes a ticket or a holds key, so only the balance can change
//! concurrently. Each balance is replaced in its own transaction, and nothing else is written.

mod legacy;
mod legs;
mod rebuild;
mod replies;
mod swap;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use log::{error, info, warn};
use quota_core::protocol::{MAX_ID_BYTES, MAX_NAME_BYTES};
use quota_core::{Amount, parse_integer};
use redis::{ConnectionLike, Value, cmd};

use crate::redis::{ACCOUNT_TYPE, Connection, RedisOptions, Topology};
use legacy::{Digest, KeyInventory, SWAPPED_KEYS_HINT, Tickets};
use legs::{Legs, Pair};
use rebuild::{LegacyBalance, NamedHold, Settlement};
use replies::query_server_time;

/// How many unrecognized tickets the log lists.
const MAX_LISTED_TICKETS: usize = 10;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    redis: RedisOptions,
    /// Report what a run would do, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Enable each account's journal, for `redis-quota sync`
    #[arg(long)]
    journal: bool,
    /// The name of the grant that gets the balance. If SQL loads the account, use the load's name
    #[arg(long, value_name = "NAME", default_value = "quota")]
    grant: String,
    /// The total that SQL has for a balance. Without it, a later GRANT of that name changes nothing
    #[arg(long, value_name = "BALANCE=N", value_parser = OsStringValueParser::new().try_map(parse_total))]
    total: Vec<(Vec<u8>, Amount)>,
    /// Each balance and its holds key. Give the legs of a reservation together, in their order
    #[arg(required = true, value_name = "BALANCE HOLDS")]
    keys: Vec<OsString>,
}

fn parse_total(text: OsString) -> Result<(Vec<u8>, Amount), &'static str> {
    let mut parts = text.as_bytes().rsplitn(2, |byte| *byte == b'=');
    let total = parts.next().and_then(parse_integer).and_then(Amount::new);
    parts
        .next()
        .map(Vec::from)
        .zip(total)
        .ok_or("expected the balance's key, =, and a non-negative integer")
}

/// What the arguments and the tickets say about one balance.
#[derive(Default)]
struct Balance<'a> {
    holds_keys: BTreeSet<&'a [u8]>,
    total: Option<Amount>,
    settlements: Vec<Settlement<'a>>,
}

struct Migration<'a> {
    options: &'a Options,
    tickets: &'a Tickets,
    /// The names of the tickets that belong to the given keys.
    recognized: HashSet<&'a [u8]>,
    /// The names of the settled tickets that an account retains as idempotency keys.
    retained_ids: HashSet<&'a [u8]>,
    failure_count: usize,
}

pub fn run(options: &Options) -> Result<()> {
    let keys: Vec<_> = options.keys.iter().map(|key| key.as_bytes()).collect();
    let (pairs, []) = keys.as_chunks() else {
        bail!("give each balance with its holds key")
    };
    let mut balances = collect_balances(options, pairs)?;
    let mut topology = Topology::connect(&options.redis)?;
    let inventory = scan_servers(&mut topology, pairs)?;
    let legs = legs::resolve_legs(pairs, &inventory)?;

    let mut migration = Migration {
        options,
        tickets: &inventory.tickets,
        recognized: HashSet::new(),
        retained_ids: HashSet::new(),
        failure_count: 0,
    };
    let settlements = migration.match_tickets(&legs);
    for settlement in &settlements {
        for (name, _) in &settlement.legs {
            let balance = balances.entry(name).or_default();
            balance.settlements.push(settlement.clone());
        }
    }
    for (name, balance) in &balances {
        let node = topology.find_owner(name)?;
        if let Err(reason) =
            node.with_connection(|connection| migration.migrate_balance(connection, name, balance))
        {
            migration.report_failure(name, &format!("not migrated. {reason}"));
        }
    }
    migration.finish(&settlements)
}

fn collect_balances<'a>(
    options: &'a Options,
    pairs: &[Pair<'a>],
) -> Result<BTreeMap<&'a [u8], Balance<'a>>> {
    let is_valid_name =
        (1..=MAX_NAME_BYTES).contains(&options.grant.len()) && options.grant != "debt";
    ensure!(
        is_valid_name,
        "--grant takes 1 to {MAX_NAME_BYTES} bytes, and not the name debt"
    );
    let mut balances = BTreeMap::<_, Balance>::new();
    for [name, holds] in pairs {
        balances.entry(*name).or_default().holds_keys.insert(holds);
    }
    for (name, total) in &options.total {
        let display_name = name.escape_ascii();
        let balance = balances.get_mut(&name[..]);
        let balance = balance
            .with_context(|| format!("--total names {display_name}, not a given balance"))?;
        ensure!(
            *balance.total.get_or_insert(*total) == *total,
            "{display_name} has two totals"
        );
    }
    if !options.total.is_empty() && !options.journal {
        warn!(
            "--total without --journal: charges will create no entries for SQL, and the accounts \
             will have no idle timeout, so no -1 will trigger a load"
        );
    }
    Ok(balances)
}

/// A ticket is in the slot of its balances, so only their servers are scanned.
fn scan_servers(topology: &mut Topology, pairs: &[Pair]) -> Result<KeyInventory> {
    let mut inventory = KeyInventory::default();
    let mut searched = HashSet::new();
    for [balance, _] in pairs {
        let node = topology.find_owner(balance)?;
        if searched.insert(node.address()) {
            node.with_connection(|connection| {
                let known: Value = cmd("COMMAND")
                    .arg(("INFO", "QUOTA.APPLY"))
                    .query(connection)?;
                ensure!(
                    known != Value::Array(vec![Value::Nil]),
                    "upgrade its module first"
                );
                inventory.scan_server(connection)
            })?;
        }
    }
    Ok(inventory)
}

impl<'a> Migration<'a> {
    /// Marks the tickets with known legs as recognized, and returns the settled ones.
    fn match_tickets(&mut self, legs: &'a Legs) -> Vec<Settlement<'a>> {
        let mut settlements = Vec::new();
        for ticket in self.tickets.values() {
            let Some(balances) = legs.get(&ticket.keys) else {
                continue;
            };
            self.recognized.insert(&ticket.name);
            if ticket.is_settled && self.validate_id(&ticket.name) {
                let balances = balances.iter().map(Vec::as_slice);
                settlements.push(Settlement {
                    id: &ticket.name,
                    legs: balances.zip(ticket.amounts.iter().copied()).collect(),
                    expires: ticket.expires,
                });
            }
        }
        settlements
    }

    /// Converts one balance to an account, unless it is one already or is missing.
    fn migrate_balance(
        &mut self,
        redis: &mut Connection,
        name: &[u8],
        balance: &Balance<'a>,
    ) -> Result<()> {
        let display_name = name.escape_ascii();
        let holds = self.read_holds(redis, balance)?;
        match cmd("TYPE").arg(name).query::<String>(redis)?.as_str() {
            "string" if balance.holds_keys.is_empty() => bail!("it is no longer an account"),
            "string" => {}
            ACCOUNT_TYPE => {
                info!("{display_name}: already an account");
                return self.probe_retained_ids(redis, name, &balance.settlements);
            }
            "none" if holds.is_empty() => {
                info!("{display_name}: missing, and has no holds");
                return Ok(());
            }
            "none" => bail!("it is missing but has live holds. Set it, and run this again"),
            "zset" => bail!("it is a zset, not a balance. {SWAPPED_KEYS_HINT}"),
            other => bail!("it is a {other}, not a balance"),
        }
        self.check_owner(name, balance, &holds)?;

        let options = self.options;
        let source = LegacyBalance {
            name,
            grant: options.grant.as_bytes(),
            total: balance.total,
            journal: options.journal,
            holds: &self.name_holds(name, &holds),
            settlements: &balance.settlements,
        };
        let available = swap::replace_with_account(redis, &source, options.dry_run)?;
        let ids = balance.settlements.iter().map(|settlement| settlement.id);
        self.retained_ids.extend(ids);

        let state_verb = if options.dry_run { "would be" } else { "now" };
        let holds = holds.len();
        let settled = balance.settlements.len();
        info!(
            "{display_name}: {state_verb} an account; available {available}, holds {holds}, settled {settled}"
        );
        if options.journal && balance.total.is_none() {
            warn!(
                "{display_name}: no --total, so no GRANT can top it up. \
                 A load must name its grant {:?}, or it adds the credit again",
                options.grant
            );
        }
        Ok(())
    }

    /// Returns a balance's live holds, and marks their tickets as recognized.
    fn read_holds(
        &mut self,
        redis: &mut Connection,
        balance: &Balance,
    ) -> Result<Vec<legacy::Hold>> {
        let now = query_server_time(redis)?;
        let mut holds = Vec::new();
        for key in &balance.holds_keys {
            let key_holds = legacy::read_holds(redis, key, now);
            holds.extend(key_holds.map_err(|reason| anyhow!("{}: {reason}", key.escape_ascii()))?);
        }
        let tickets = self.tickets;
        let tickets = holds.iter().filter_map(|hold| tickets.get(&hold.ticket));
        self.recognized.extend(tickets.map(|ticket| &*ticket.name));
        Ok(holds)
    }

    /// A ticket with one leg shows whether its hold is on this balance.
    fn check_owner(&self, name: &[u8], balance: &Balance, holds: &[legacy::Hold]) -> Result<()> {
        let keys = balance.holds_keys.iter();
        let own_digests: Vec<_> = keys
            .map(|key| legacy::compute_digest([name, key]))
            .collect();
        for hold in holds {
            if let Some(ticket) = self.tickets.get(&hold.ticket) {
                ensure!(
                    ticket.amounts.len() > 1 || own_digests.contains(&ticket.keys),
                    "its holds key has {}, a hold on another balance",
                    ticket.name.escape_ascii()
                );
            }
        }
        Ok(())
    }

    /// Assigns an id to each hold. One without an open ticket still reserves credit until its
    /// deadline.
    fn name_holds(&mut self, balance: &[u8], holds: &[legacy::Hold]) -> Vec<NamedHold> {
        let mut taken = HashSet::<Digest>::new();
        let mut named = Vec::new();
        for (number, hold) in (1..).zip(holds) {
            let ticket = self.tickets.get(&hold.ticket);
            let ticket =
                ticket.filter(|ticket| !ticket.is_settled && ticket.amounts.contains(&hold.amount));
            let id = match ticket {
                Some(ticket) if taken.insert(hold.ticket) && self.validate_id(&ticket.name) => {
                    ticket.name.clone()
                }
                _ => {
                    let id = format!("unnamed-hold-{number}");
                    let balance = balance.escape_ascii();
                    let amount = hold.amount.get();
                    warn!("{balance}: a hold of {amount} has no ticket to name it, and is {id}");
                    id.into()
                }
            };
            named.push(NamedHold {
                id,
                amount: hold.amount,
                deadline: hold.deadline,
            });
        }
        named
    }

    /// A refund above the charged amount is rejected, and the reply shows whether the id is
    /// retained.
    fn probe_retained_ids(
        &mut self,
        redis: &mut Connection,
        account: &[u8],
        settlements: &[Settlement<'a>],
    ) -> Result<()> {
        for Settlement { id, legs, expires } in settlements {
            if self.retained_ids.contains(id) || legs.iter().any(|(_, cost)| cost.get() == i64::MAX)
            {
                continue;
            }
            let is_known =
                match redis.req_command(cmd("QUOTA.REFUND").arg((account, i64::MAX, id)))? {
                    Value::ServerError(error) => error.code() == "CONFLICT",
                    reply => redis::from_redis_value::<(i64, i64, i64)>(reply)?.0 == -2,
                };
            if is_known || *expires <= query_server_time(redis)? {
                self.retained_ids.insert(id);
            }
        }
        Ok(())
    }

    fn validate_id(&mut self, ticket: &[u8]) -> bool {
        let fits = (1..=MAX_ID_BYTES).contains(&ticket.len());
        if !fits {
            self.report_failure(
                ticket,
                &format!("this ticket's name is not an id of 1 to {MAX_ID_BYTES} bytes"),
            );
        }
        fits
    }

    fn report_failure(&mut self, key: &[u8], reason: &str) {
        error!("{}: {reason}", key.escape_ascii());
        self.failure_count += 1;
    }

    fn finish(mut self, settlements: &[Settlement]) -> Result<()> {
        for Settlement { id, .. } in settlements {
            if !self.retained_ids.contains(id) {
                self.report_failure(
                    id,
                    "no account took this settled ticket, so a retry would be charged",
                );
            }
        }
        let names = self.tickets.values().map(|ticket| &*ticket.name);
        let others: BTreeSet<_> = names
            .filter(|name| !self.recognized.contains(name))
            .collect();
        if !others.is_empty() {
            let examples = others
                .iter()
                .take(MAX_LISTED_TICKETS)
                .map(|name| name.escape_ascii().to_string());
            let examples = examples.collect::<Vec<_>>().join(" ");
            let count = others.len();
            warn!(
                "tickets not recognized: {count}, such as {examples}. If one is of these balances, \
                 give all its legs in their order, or a retry of its settlement is charged again"
            );
        }
        ensure!(
            self.failure_count == 0,
            "{} key(s) were not migrated, as listed above",
            self.failure_count
        );
        Ok(())
    }
}
