//! Reads the tickets and holds of version 0.1.0. `tests/migrate/old.txt` has examples. Each is made
//! of records:
//!
//! ```text
//! "Q"  kind  "1"  [digest: 12 bytes]  [number: 8 bytes]...  checksum: 4 bytes
//! ```
//!
//! Numbers are signed and little-endian. The checksum is the first 4 bytes of 64-bit SipHash-1-3 over
//! all before it. A digest is the first 12 bytes of 128-bit SipHash-1-3 over a sequence of strings,
//! each given as its length, as a number, and then its bytes. Both use the all-zero key.
//!
//! | Record | Kind | Digest of | Numbers |
//! |---|---|---|---|
//! | Open ticket | `T` | Each leg's balance and holds key | Each leg's amount, then each leg's reply |
//! | Settled ticket | `S` | The same | Each leg's cost, then each leg's reply |
//! | Hold | `H` | The ticket's name | The amount |
//! | Header | `L` | None | The sum and number of counted holds, the number of dead ones, and the time up to which holds are dead |
//!
//! A ticket is a string. A holds key is a sorted set, with the header at score 0 and each hold at its
//! deadline in Unix milliseconds.

use std::collections::HashMap;
use std::hash::Hasher;

use anyhow::{Context, Result, bail, ensure};
use quota_core::Amount;
use quota_core::time::{Millis, NEVER};
use redis::{Pipeline, Value, cmd, pipe};
use siphasher::sip128::Hasher128;
use siphasher::{sip, sip128};

use super::replies::filter_errors;
use crate::redis::{ACCOUNT_TYPE, Connection};

/// Above the largest record, a ticket of 64 legs.
const MAX_RECORD_BYTES: usize = 2048;

pub const SWAPPED_KEYS_HINT: &str =
    "Are the two swapped? The balance comes first, then its holds key";

/// Identifies a ticket's name, or the keys of its legs.
pub type Digest = [u8; 12];

/// By the digest of their names, which is how a hold references its ticket.
pub type Tickets = HashMap<Digest, Ticket>;

/// The keys found by scanning the servers.
#[derive(Default)]
pub struct KeyInventory {
    pub tickets: Tickets,
    pub holds_keys: Vec<Vec<u8>>,
    pub accounts: Vec<Vec<u8>>,
}

pub struct Ticket {
    pub name: Vec<u8>,
    pub is_settled: bool,
    /// Of each leg's balance and holds key, in order.
    pub keys: Digest,
    /// What each leg holds, or what it cost.
    pub amounts: Vec<Amount>,
    pub expires: Millis,
}

pub struct Hold {
    pub ticket: Digest,
    pub amount: Amount,
    pub deadline: Millis,
}

pub fn compute_digest<'a>(items: impl IntoIterator<Item = &'a [u8]>) -> Digest {
    let mut hasher = sip128::SipHasher13::new();
    for item in items {
        hasher.write(&(item.len() as u64).to_le_bytes());
        hasher.write(item);
    }
    let [digest @ .., _, _, _, _] = hasher.finish128().as_bytes();
    digest
}

impl KeyInventory {
    /// Adds one server's keys. Clients chose the key names, so only the values identify their kind.
    pub fn scan_server(&mut self, redis: &mut Connection) -> Result<()> {
        let read = |reads: &mut Pipeline, name: &[u8]| {
            reads
                .cmd("GETRANGE")
                .arg((name, 0, MAX_RECORD_BYTES))
                .cmd("PEXPIRETIME")
                .arg(name);
        };
        scan_keys(redis, Some("string"), read, |name, replies| {
            if let [Value::BulkString(bytes), Value::Int(expires)] = replies {
                let expires = if *expires == -1 { NEVER } else { *expires };
                let ticket = Ticket::decode(name, bytes, expires);
                self.tickets
                    .extend(ticket.map(|ticket| (compute_digest([&*ticket.name]), ticket)));
            }
        })?;
        let read = |reads: &mut Pipeline, name: &[u8]| _ = reads.cmd("ZRANGE").arg((name, 0, 0));
        scan_keys(redis, Some("zset"), read, |name, replies| {
            if let [Value::Array(first)] = replies
                && let [Value::BulkString(header)] = &first[..]
            {
                self.holds_keys
                    .extend(decode::<0>(b'L', header).map(|_| name));
            }
        })?;
        // Some servers fail a scan for a type that they do not know.
        let read = |reads: &mut Pipeline, name: &[u8]| _ = reads.cmd("TYPE").arg(name);
        scan_keys(redis, None, read, |name, replies| {
            if matches!(replies, [Value::SimpleString(kind)] if kind == ACCOUNT_TYPE) {
                self.accounts.push(name);
            }
        })
    }
}

/// Calls `visit` for each key, or each of type `kind`, with the replies to the commands that `read`
/// queues.
fn scan_keys(
    redis: &mut Connection,
    kind: Option<&str>,
    read: impl Fn(&mut Pipeline, &[u8]),
    mut visit: impl FnMut(Vec<u8>, &[Value]),
) -> Result<()> {
    let mut cursor = 0;
    loop {
        let (next, names): (u64, Vec<Vec<u8>>) = cmd("SCAN")
            .arg((cursor, "COUNT", 1000))
            .arg(kind.map(|kind| ("TYPE", kind)))
            .query(redis)?;
        let mut reads = pipe();
        names.iter().for_each(|name| read(&mut reads, name));
        if !names.is_empty() {
            let replies: Vec<Value> = reads.ignore_errors().query(redis)?;
            let replies = replies.chunks(reads.len() / names.len());
            for (name, replies) in names.into_iter().zip(replies) {
                // WRONGTYPE means that a concurrent run has just converted this counter to an
                // account.
                if let Some(reason) =
                    filter_errors(replies).find(|error| error.code() != "WRONGTYPE")
                {
                    bail!("cannot read {}: {reason}", name.escape_ascii());
                }
                visit(name, replies);
            }
        }
        if next == 0 {
            return Ok(());
        }
        cursor = next;
    }
}

/// The holds of a holds key that are live at `now`. A missing key has none.
pub fn read_holds(connection: &mut Connection, key: &[u8], now: Millis) -> Result<Vec<Hold>> {
    match cmd("TYPE").arg(key).query::<String>(connection)?.as_str() {
        "zset" | "none" => {}
        kind => bail!("it is a {kind}, not a holds key. {SWAPPED_KEYS_HINT}"),
    }
    let members: Vec<(Vec<u8>, f64)> = cmd("ZRANGE")
        .arg((key, 0, -1, "WITHSCORES"))
        .query(connection)?;
    let Some(((header, _), holds)) = members.split_first() else {
        return Ok(Vec::new());
    };

    const CORRUPT: &str = "it is corrupt, or is not a holds key";
    let ([], header) = decode(b'L', header).context(CORRUPT)?;
    let [_sum, counted, dead, swept] = header[..] else {
        bail!(CORRUPT)
    };
    ensure!(
        counted.checked_add(dead) == Some(holds.len() as i64),
        CORRUPT
    );
    let hold = |(member, deadline): &(Vec<u8>, f64)| {
        let (ticket, numbers) = decode(b'H', member)?;
        let [amount] = numbers[..] else { return None };
        Some(Hold {
            ticket,
            amount: Amount::new(amount)?,
            deadline: *deadline as Millis,
        })
    };
    let live = holds
        .iter()
        .filter(|(_, deadline)| *deadline > now.max(swept) as f64);
    live.map(hold).collect::<Option<_>>().context(CORRUPT)
}

impl Ticket {
    fn decode(name: Vec<u8>, bytes: &[u8], expires: Millis) -> Option<Self> {
        let is_settled = bytes.starts_with(b"QS");
        let (keys, numbers) = decode(if is_settled { b'S' } else { b'T' }, bytes)?;
        let (amounts, replies) = numbers.split_at(numbers.len() / 2);
        let amounts: Vec<_> = amounts
            .iter()
            .map(|n| Amount::new(*n))
            .collect::<Option<_>>()?;
        let is_valid = !amounts.is_empty() && amounts.len() == replies.len();
        is_valid.then_some(Self {
            name,
            is_settled,
            keys,
            amounts,
            expires,
        })
    }
}

/// Returns the digest and the numbers, if `record` is a valid record of this `kind`.
fn decode<const DIGEST: usize>(kind: u8, record: &[u8]) -> Option<([u8; DIGEST], Vec<i64>)> {
    let (covered, checksum) = record.split_last_chunk()?;
    let (digest, numbers) = covered
        .strip_prefix(&[b'Q', kind, b'1'])?
        .split_first_chunk()?;
    let (numbers, []) = numbers.as_chunks() else {
        return None;
    };
    let is_valid = u32::from_le_bytes(*checksum) == sip::SipHasher13::new().hash(covered) as u32;
    is_valid.then(|| {
        (
            *digest,
            numbers.iter().map(|n| i64::from_le_bytes(*n)).collect(),
        )
    })
}
