//! A call for each outcome of each command, for tests of properties that all commands share.

use redis::{Cmd, Value};
use test_support::{Client, format_reply, parse_command, unquote_argument};

/// Creates the initial state of every call below.
pub const SETUP_SCRIPT: &str = "
    FLUSHALL -> OK
    MSET k 100 other 100 low -4 text abc -> OK
    QUOTA.REMAINDECR k 0 ONCE used 600 -> 100
    QUOTA.OPEN a JOURNAL -> 0 0
    QUOTA.GRANT a plan 100 VERSION 2 -> 0 100
    QUOTA.OPEN b -> 0 0
    QUOTA.GRANT b plan 100 -> 0 100
    QUOTA.CHARGE a 10 paid -> 0 90
    QUOTA.CHARGE b 10 undone -> 0 90
    QUOTA.REFUND b 10 undone -> 0 100
    QUOTA.RESERVE a 10 held 600 -> 0 80
    UNREAD.READ in quiet 1 -> 0 0
    UNREAD.POST in room 5 -> 1 1";
pub const KEYS: &str = "k other low text used a b in new r";

/// Each write, with its expected keyspace notifications.
pub const WRITES: &[(&str, &str)] = &[
    ("QUOTA.REMAINDECR k 1", "incrby k"),
    ("QUOTA.REMAININCR k 1", "incrby k"),
    ("QUOTA.REMAINSET k 5", "set k"),
    ("QUOTA.REMAINSET k 100 EX 60", "expire k"),
    ("QUOTA.REMAINSET new 5 NX EX 60", "set new, expire new"),
    ("QUOTA.DAILYINCR new 1", "incrby new, expire new"),
    ("UNREAD.INCR low", "incrby low"),
    ("UNREAD.DECR k", "incrby k"),
    ("UNREAD.DECR new 1 ONCE r 60", "set r, expire r"),
    ("QUOTA.SPEND k 1 AND other 0", "incrby k"),
    (
        "QUOTA.SPEND k 1 AND other 2 ONCE r 60",
        "incrby k, incrby other, set r, expire r",
    ),
    ("QUOTA.OPEN new", "quota.open new"),
    ("QUOTA.OPEN a IDLE 600", "quota.open a"),
    ("QUOTA.LOAD new 5 1", "quota.load new"),
    (
        "QUOTA.REMAKE new 1 note 60 -1 pack 0 5 0 '' '' '' 0 '' 0 0 1 ''",
        "quota.remake new",
    ),
    ("QUOTA.MEND a INCARNATION '' note CURSOR", "quota.mend a"),
    ("QUOTA.CLOSE a", "quota.close a"),
    ("QUOTA.CLOSE b", "quota.close b, del b"),
    ("QUOTA.GRANT a pack 5", "quota.grant a"),
    ("QUOTA.GRANT a plan 100 VERSION 3", "quota.grant a"),
    ("QUOTA.CHARGE a 1 b 0 id", "quota.charge a, quota.charge b"),
    ("QUOTA.REMAINDECR b 1", "quota.remaindecr b"),
    (
        "QUOTA.RESERVE a 1 b 1 id 60",
        "quota.reserve a, quota.reserve b",
    ),
    ("QUOTA.RESERVE a 10 held 900", "quota.reserve a"),
    ("QUOTA.RESERVE a 10 b 1 held 60", "quota.reserve b"),
    ("QUOTA.RELEASE a b held", "quota.release a"),
    ("QUOTA.SETTLE a 500 held", "quota.settle a"),
    ("QUOTA.REFUND a 5 paid", "quota.refund a"),
    (
        "QUOTA.MCHARGE b 1 id {} a 99 id {} new 1 id {} b 1 next {}",
        "quota.mcharge b",
    ),
    (
        "QUOTA.MSETTLE a 500 held {} b 1 id {}",
        "quota.msettle a, quota.msettle b",
    ),
    ("QUOTA.ACK a CURSOR", "quota.ack a"),
    ("UNREAD.POST new room 1", "hset new"),
    ("UNREAD.POST in room 6 hall 1", "hset in"),
    ("UNREAD.READ in room 5", "hset in"),
    ("UNREAD.REMOVE in room 5", "hset in"),
    ("UNREAD.DROP in quiet", "hdel in, hset in"),
    ("UNREAD.DROP in room quiet", "hdel in, del in"),
];

/// Writes that are allowed above `maxmemory`.
pub const OOM_ALLOWED_COMMANDS: [&str; 5] = [
    "QUOTA.CLOSE",
    "QUOTA.RELEASE",
    "QUOTA.ACK",
    "QUOTA.MEND",
    "UNREAD.DROP",
];

/// Each read, with its expected reply.
pub const READS: &[(&str, &str)] = &[
    ("QUOTA.REMAINGET k", "100"),
    ("QUOTA.DAILYGET k", "100"),
    ("UNREAD.GET low", "0"),
    ("QUOTA.REMAINGET a", "80"),
    ("QUOTA.SHOW b", "balance 100 held 0 available 100 ..."),
    ("QUOTA.ENTRIES b 5", ""),
    ("UNREAD.GET in", "1"),
    ("UNREAD.LIST in", "room 1 5"),
];

/// Rejections, errors, replays and zero-amount writes.
const NO_OP_CALLS: &[&str] = &[
    "QUOTA.REMAINDECR k 101",
    "QUOTA.REMAINDECR new 1 ONCE r 60",
    "QUOTA.REMAINDECR k 0",
    "QUOTA.REMAINDECR k 0 ONCE used 60",
    "QUOTA.REMAINDECR k 1 ONCE used 60",
    "QUOTA.REMAINDECR text 1",
    "QUOTA.REMAININCR new 1",
    "QUOTA.REMAININCR k 9223372036854775807",
    "QUOTA.REMAINSET k 5 NX EX 60",
    "QUOTA.REMAINSET k 100",
    "QUOTA.DAILYINCR k 1 LIMIT 100",
    "QUOTA.DAILYINCR k 0",
    "UNREAD.INCR low 0",
    "UNREAD.DECR low",
    "UNREAD.DECR new",
    "QUOTA.SPEND k 1 AND other 101 ONCE r 60",
    "QUOTA.SPEND k 1 AND text 1",
    "QUOTA.OPEN a JOURNAL",
    "QUOTA.OPEN k",
    "QUOTA.CLOSE new",
    "QUOTA.LOAD a 5 1",
    "QUOTA.LOAD b 5 1",
    "QUOTA.REMAKE k 1 note 60",
    "QUOTA.MEND a INCARNATION other note CURSOR",
    "QUOTA.GRANT new plan 1",
    "QUOTA.GRANT a plan 100 VERSION 2",
    "QUOTA.GRANT a plan 500 VERSION 1",
    "QUOTA.GRANT a plan 500 VERSION 2",
    "QUOTA.GRANT a pack 9223372036854775807",
    "QUOTA.CHARGE a 10 paid",
    "QUOTA.CHARGE b 1 a 10 paid",
    "QUOTA.CHARGE b 1 a 81 id",
    "QUOTA.CHARGE a 1 new 1 id",
    "QUOTA.CHARGE a 1 k 1 id",
    "QUOTA.REMAINDECR a 0",
    "QUOTA.REMAINDECR a 81",
    "QUOTA.REMAINDECR a 1 ONCE r 60",
    "QUOTA.RESERVE a 10 held 60",
    "QUOTA.RESERVE b 1 a 91 held 900",
    "QUOTA.RELEASE a b id",
    "QUOTA.RELEASE a new held",
    "QUOTA.SETTLE a 1 new 1 held",
    "QUOTA.REFUND b 10 undone",
    "QUOTA.REFUND a 11 paid",
    "QUOTA.REFUND a 1 b 1 paid",
    "QUOTA.MCHARGE a 10 paid {} a 11 paid {} a 81 id {} new 1 id {}",
    "QUOTA.MSETTLE a 1 id {} k 1 id {}",
    "QUOTA.MSETTLE a 1 id {} b 1 id nonsense",
    "QUOTA.ACK b CURSOR",
    "QUOTA.ACK new CURSOR",
    "QUOTA.BOOKS new 5 0",
    "QUOTA.PENDING 5",
    "QUOTA.DOUBTS 5",
    "QUOTA.APPLY a nonsense",
    "UNREAD.POST in room 5",
    "UNREAD.POST in hall 1 room 0",
    "UNREAD.REMOVE in quiet 1",
    "UNREAD.DROP in hall",
    "UNREAD.DROP new room",
];

/// Returns the calls that must not modify the keyspace.
pub fn list_non_writes() -> impl Iterator<Item = &'static str> {
    READS
        .iter()
        .map(|(line, _)| *line)
        .chain(NO_OP_CALLS.iter().copied())
}

/// Returns every call, with its expected keyspace notifications.
pub fn list_all() -> impl Iterator<Item = (&'static str, &'static str)> {
    WRITES
        .iter()
        .copied()
        .chain(list_non_writes().map(|line| (line, "")))
}

/// Runs `SETUP_SCRIPT`, and returns the arguments of `line` with `INCARNATION` and `CURSOR`
/// replaced by those of account `a`.
pub fn prepare_arguments(client: &mut Client, line: &str) -> Vec<String> {
    client.assert_replies(SETUP_SCRIPT);
    let [entry]: [Vec<Value>; 1] = client.query("QUOTA.ENTRIES a 1");
    let account_view: Vec<Value> = client.query("QUOTA.BOOKS a 0 0");
    line.split(' ')
        .map(unquote_argument)
        .map(|argument| {
            argument
                .replace("CURSOR", &format_reply(&entry[0]))
                .replace("INCARNATION", &format_reply(&account_view[2]))
        })
        .collect()
}

/// Like `prepare_arguments`, but returns a command.
pub fn prepare_command(client: &mut Client, line: &str) -> Cmd {
    parse_command("")
        .arg(prepare_arguments(client, line))
        .clone()
}

/// Returns the part of `reply` that is the same after each reset of the keyspace. A flush advances
/// the epoch, with which the reply of `QUOTA.DOUBTS` starts.
pub fn strip_epoch<'a>(line: &str, reply: &'a str) -> &'a str {
    if line.starts_with("QUOTA.DOUBTS") {
        reply.trim_start_matches(|character: char| character.is_ascii_digit())
    } else {
        reply
    }
}
