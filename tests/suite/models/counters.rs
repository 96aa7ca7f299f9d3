//! The reference model of counters. It uses 128-bit arithmetic, and stores complete requests.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use test_support::{Config, parse_command};

/// Expires between iterations, while `LONG_TTL_SECONDS` outlasts the test.
const SHORT_TTL_SECONDS: u32 = 2;
const LONG_TTL_SECONDS: u32 = 6000;
const KEYS: [&str; 6] = ["k1", "k2", "k3", "k4", "k5", "k6"];

#[derive(Clone)]
struct Call {
    name: &'static str,
    legs: Vec<(String, i128)>,
    receipt: Option<String>,
    seconds: u32,
    cap: Option<i128>,
    nx: bool,
    ex: bool,
}

impl Call {
    fn to_command_line(&self) -> String {
        let Self {
            name,
            legs,
            receipt,
            seconds,
            cap,
            ..
        } = self;
        let ex = if self.ex {
            format!("EX {seconds}")
        } else {
            String::new()
        };
        let options = match *name {
            "DEL" | "QUOTA.DAILYGET" | "UNREAD.GET" | "QUOTA.REMAINGET" => {
                return format!("{name} {}", legs[0].0);
            }
            "QUOTA.REMAINSET" if self.nx => format!("NX {ex}"),
            "QUOTA.REMAINSET" => ex,
            "QUOTA.DAILYINCR" => cap.map_or(ex.clone(), |cap| format!("LIMIT {cap} {ex}")),
            _ => receipt
                .as_ref()
                .map(|key| format!("ONCE {key} {seconds}"))
                .unwrap_or_default(),
        };
        let legs: Vec<_> = legs.iter().map(|(key, n)| format!("{key} {n}")).collect();
        format!("{name} {} {options}", legs.join(" AND "))
    }
}

pub fn generate_commands(seed: u64) -> impl Iterator<Item = String> {
    generate_calls(seed, [LONG_TTL_SECONDS, LONG_TTL_SECONDS + 1])
        .map(|call| call.to_command_line())
}

fn generate_calls(seed: u64, ttls: [u32; 2]) -> impl Iterator<Item = Call> {
    let mut rng = Rng::with_seed(seed);
    let mut recent: Vec<Call> = Vec::new();
    std::iter::repeat_with(move || {
        let retry = rng
            .choice(recent.iter().rev().take(12))
            .filter(|_| rng.u8(0..5) == 0);
        let mut call = retry.cloned().unwrap_or_else(|| generate_call(&mut rng));
        call.seconds = ttls[rng.usize(0..2)];
        recent.push(call.clone());
        call
    })
}

fn generate_amount(rng: &mut Rng) -> i128 {
    match rng.u8(0..30) {
        0 => i128::from(i64::MAX) - rng.i128(0..20),
        1..4 => 0,
        _ => rng.i128(1..20),
    }
}

fn generate_call(rng: &mut Rng) -> Call {
    const NAMES: &str = "QUOTA.REMAINDECR QUOTA.REMAININCR QUOTA.REMAINSET QUOTA.REMAINSET \
        QUOTA.REMAINGET QUOTA.DAILYINCR QUOTA.DAILYGET UNREAD.INCR UNREAD.DECR UNREAD.GET \
        QUOTA.SPEND QUOTA.SPEND DEL";
    let name = rng.choice(NAMES.split(' ').collect::<Vec<_>>()).unwrap();
    let mut keys = KEYS;
    rng.shuffle(&mut keys);
    let count = if name == "QUOTA.SPEND" {
        [1, 1, 2, 3, 6][rng.usize(0..5)]
    } else {
        1
    };
    let mut legs: Vec<_> = keys[..count]
        .iter()
        .map(|key| (key.to_string(), generate_amount(rng)))
        .collect();
    let (receipt, (key, n)) = (format!("receipt{}", rng.u8(0..100)), &mut legs[0]);
    match name {
        "QUOTA.REMAINSET" if *n < 20 => *n = rng.i128(-20..200),
        "QUOTA.REMAINSET" if rng.bool() => *n = -*n - 1,
        "DEL" if rng.bool() => *key = receipt.clone(),
        _ => {}
    }
    let takes_receipt = name.ends_with("DECR")
        || matches!(name, "QUOTA.SPEND" | "QUOTA.REMAININCR" | "UNREAD.INCR");
    Call {
        name,
        legs,
        receipt: (takes_receipt && rng.bool()).then_some(receipt),
        seconds: 0,
        cap: rng.bool().then(|| rng.i128(0..200)),
        nx: rng.bool(),
        ex: rng.bool(),
    }
}

#[derive(Clone, Default)]
struct Model {
    /// Each value with its TTL in seconds.
    counters: BTreeMap<String, (i128, Option<u32>)>,
    receipts: BTreeMap<String, (Call, Vec<i128>)>,
}

impl Model {
    fn expire_short_ttls(&mut self) {
        self.counters
            .retain(|_, (_, seconds)| *seconds != Some(SHORT_TTL_SECONDS));
        self.receipts
            .retain(|_, (call, _)| call.seconds != SHORT_TTL_SECONDS);
    }

    /// Returns the expected reply, or only the code of an error.
    fn execute(&mut self, call: &Call) -> String {
        let (key, n) = &call.legs[0];
        let stored = self.counters.get(key).copied();
        match (call.name, stored) {
            ("DEL", _) => {
                let found =
                    self.counters.remove(key).is_some() | self.receipts.remove(key).is_some();
                u8::from(found).to_string()
            }
            ("QUOTA.DAILYGET" | "UNREAD.GET", _) => stored.map_or(0, |(n, _)| n.max(0)).to_string(),
            ("QUOTA.REMAINGET", None) => "nil".into(),
            ("QUOTA.REMAINGET", Some((balance, _))) => balance.to_string(),
            ("QUOTA.REMAINSET", Some((balance, _))) if call.nx => balance.to_string(),
            ("QUOTA.REMAINSET", _) => {
                let ttl = call
                    .ex
                    .then_some(call.seconds)
                    .or(stored.and_then(|(_, ttl)| ttl));
                self.counters.insert(key.clone(), (*n, ttl));
                n.to_string()
            }
            _ => match (call.name, self.write(call)) {
                (_, Err(error)) => error.into(),
                ("QUOTA.SPEND", Ok(reply)) => reply
                    .iter()
                    .map(i128::to_string)
                    .collect::<Vec<_>>()
                    .join(" "),
                ("QUOTA.REMAININCR", Ok(reply)) if reply[0] < 0 => "nil".into(),
                (_, Ok(reply)) => reply[usize::from(reply[0] >= 0)].to_string(),
            },
        }
    }

    /// Applies `call` to a copy, and commits the copy if every leg is accepted.
    fn write(&mut self, call: &Call) -> Result<Vec<i128>, &'static str> {
        if let Some((first, values)) = call.receipt.as_ref().and_then(|key| self.receipts.get(key))
        {
            let is_same_request = (first.name, &first.legs) == (call.name, &call.legs);
            return if is_same_request {
                Ok([&[1], &values[..]].concat())
            } else {
                Err("CONFLICT")
            };
        }
        let (mut next, mut values) = (self.clone(), Vec::new());
        for (position, (key, n)) in (1..).zip(&call.legs) {
            match next.write_leg(call, key, *n) {
                Ok(value) if value > i64::MAX.into() => return Err("ERR"),
                Ok(value) => values.push(value),
                Err((code, value)) => return Ok(vec![code, position, value]),
            }
        }
        next.receipts.extend(
            call.receipt
                .clone()
                .map(|key| (key, (call.clone(), values.clone()))),
        );
        *self = next;
        Ok([vec![0], values].concat())
    }

    fn write_leg(&mut self, call: &Call, key: &str, n: i128) -> Result<i128, (i128, i128)> {
        let (stored, daily) = (
            self.counters.get(key).copied(),
            call.name == "QUOTA.DAILYINCR",
        );
        let before = match stored {
            _ if daily || call.name.starts_with("UNREAD") => stored.map_or(0, |(n, _)| n.max(0)),
            Some((balance, _)) => balance,
            None => return Err((-1, 0)),
        };
        let after = match call.name {
            _ if daily && call.cap.is_some_and(|cap| before + n > cap) => return Err((-2, before)),
            "QUOTA.DAILYINCR" | "QUOTA.REMAININCR" | "UNREAD.INCR" => before + n,
            "UNREAD.DECR" => (before - n).max(0),
            _ if before < n => return Err((-2, before)),
            _ => before - n,
        };
        if after != before {
            let default = daily.then_some(if call.ex { call.seconds } else { 172_800 });
            self.counters.insert(
                key.into(),
                (after, stored.and_then(|(_, ttl)| ttl).or(default)),
            );
        }
        Ok(after)
    }
}

#[test]
fn random_calls_match_the_model_replies_and_keys() {
    const RUN_COUNT: u64 = 32;
    let server = Config::new(&format!("databases {RUN_COUNT}")).start();
    let mut client = server.client();
    let mut runs: Vec<_> = (0..RUN_COUNT)
        .map(|seed| {
            (
                seed,
                generate_calls(seed, [SHORT_TTL_SECONDS, LONG_TTL_SECONDS]),
                Model::default(),
            )
        })
        .collect();
    let (short_ms, mut seen) = (i64::from(SHORT_TTL_SECONDS) * 1000, BTreeSet::new());
    for iteration in 0..3 {
        let now = client.get_time_ms();
        client.wait_until_time(now + if iteration > 0 { short_ms + 1 } else { 0 });
        runs.retain_mut(|(seed, calls, model)| {
            client.call(&format!("SELECT {seed}"));
            model.expire_short_ttls();
            let calls: Vec<_> = calls.take(250).collect();
            let state_queries = [
                parse_command("KEYS *"),
                parse_command("MGET").arg(&KEYS).clone(),
            ];
            let start = client.get_time_ms();
            let mut replies = client.pipeline(
                calls
                    .iter()
                    .map(|call| parse_command(&call.to_command_line()))
                    .chain(state_queries),
            );
            // Discards the run if a stall let short TTLs expire within the iteration.
            if client.get_time_ms() - start >= short_ms {
                return false;
            }
            let (values, keys) = (replies.pop().unwrap(), replies.pop().unwrap());
            for (call, reply) in calls.iter().zip(&replies) {
                let first = reply.split(' ').next().unwrap();
                let reply = if first.starts_with(char::is_uppercase) {
                    first
                } else {
                    reply
                };
                assert_eq!(
                    reply,
                    model.execute(call),
                    "seed {seed}, iteration {iteration}: {}",
                    call.to_command_line()
                );
                seen.insert(format!("{} {first}", call.name));
            }
            let value = |key| {
                model
                    .counters
                    .get(key)
                    .map_or("nil".into(), |(n, _)| n.to_string())
            };
            assert_eq!(values, KEYS.map(value).join(" "), "seed {seed}");
            let expected = model
                .counters
                .keys()
                .chain(model.receipts.keys())
                .map(String::as_str);
            assert_eq!(
                BTreeSet::from_iter(keys.split_whitespace()),
                expected.collect(),
                "{seed}"
            );
            true
        });
    }
    assert!(!runs.is_empty());
    let spends = ["0", "1", "-1", "-2", "CONFLICT"].map(|outcome| format!("QUOTA.SPEND {outcome}"));
    for outcome in spends
        .iter()
        .map(String::as_str)
        .chain(["QUOTA.REMAININCR ERR"])
    {
        assert!(seen.contains(outcome), "no call returned {outcome}");
    }
}
