//! Accounts, against the reference model and on the server's own clock.

use std::collections::{BTreeSet, HashMap};
use std::time::{SystemTime, UNIX_EPOCH};

use redis::{ConnectionLike, FromRedisValue, Value};
use reference_model::{
    AccountSummary, Command, CommandGenerator, Entry, Every, GrantSummary, HoldSummary, Model,
    Part, Reply, TimeScale, Unit,
};
use test_support::{Client, Config, format_reply, parse_command, wait_until};

/// An iteration runs within an even second. Holds and ids last an odd number of seconds, so none ends
/// during an iteration, whatever its millisecond.
const TIME_SCALE: TimeScale = TimeScale {
    spans: &[1, 1, 3, 5, 7001],
    periods: &[
        Every(1, Unit::Second),
        Every(3, Unit::Second),
        Every(1, Unit::Minute),
        Every(1, Unit::Day),
        Every(1, Unit::Month),
    ],
};

pub fn generate_commands(seed: u64) -> impl Iterator<Item = String> {
    let now = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs() as i64;
    let mut generator = CommandGenerator::new(seed, TimeScale::STATIC);
    std::iter::repeat_with(move || generator.generate_command(now).to_line())
}

/// A hold that is made within a second outlasts the start of the second in which it expires.
fn to_model_time_ms(second: i64) -> i64 {
    second * 1000 + 1
}

fn parse<T: FromRedisValue>(value: &Value) -> T {
    redis::from_redis_value_ref(value).unwrap()
}

type Map = HashMap<String, Value>;

fn parse_show_reply(map: &Map) -> AccountSummary {
    let grant = |grant: &Map| GrantSummary {
        name: parse(&grant["name"]),
        total: parse(&grant["total"]),
        used: parse(&grant["used"]),
        period: parse(&grant["period"]),
        renews: parse(&grant["renews"]),
        is_live: parse(&grant["live"]),
        from: parse(&grant["from"]),
        until: parse(&grant["until"]),
        priority: parse(&grant["priority"]),
        version: parse(&grant["version"]),
        is_soft: parse(&grant["soft"]),
        rollover: parse::<Option<i64>>(&grant["rollover"]).unwrap_or(0),
        carried: parse(&grant["carried"]),
        scope: parse(&grant["scope"]),
    };
    // To the model an iteration takes no time, and what it leaves of a hold is always odd seconds.
    let hold = |hold: &Map| HoldSummary {
        ttl_ms: (parse::<i64>(&hold["ttl_ms"]) / 2000 * 2 + 1) * 1000,
        id: parse(&hold["id"]),
        amount: parse(&hold["amount"]),
    };
    AccountSummary {
        balance: parse(&map["balance"]),
        debt: parse(&map["debt"]),
        held: parse(&map["held"]),
        kept: parse(&map["kept"]),
        available: parse(&map["available"]),
        journal: parse(&map["journal"]),
        id_retention: parse(&map["remember"]),
        idle_timeout: parse(&map["idle"]),
        alerts: parse(&map["alerts"]),
        grants: parse::<Vec<Map>>(&map["grants"])
            .iter()
            .map(grant)
            .collect(),
        holds: parse::<Vec<Map>>(&map["holds"]).iter().map(hold).collect(),
    }
    .normalize()
}

fn parse_entry(entry: &Value) -> Entry {
    let fields: Vec<Value> = parse(entry);
    let part = |(grant, period, amount): (String, i64, i64)| Part {
        grant,
        period,
        amount: amount.into(),
    };
    let parse_grant_usage = |row: &Value| {
        let row: Vec<Value> = parse(row);
        part((parse(&row[0]), parse(&row[10]), parse(&row[11])))
    };
    let parts = Vec::from_iter(parse::<Vec<_>>(&fields[5]).into_iter().map(part));
    Entry {
        time_ms: to_model_time_ms(parse::<i64>(&fields[4]) / 1000),
        labels: parse(&fields[6]),
        grant_usage: (format_reply(&fields[1]) == "grant").then(|| parse_grant_usage(&fields[7])),
        ..Entry::new(
            &format_reply(&fields[1]),
            &format_reply(&fields[2]),
            parse(&fields[3]),
            parts,
        )
    }
}

fn send_command(client: &mut Client, command: &Command) -> Value {
    let mut request = parse_command(&command.to_line());
    if let Command::Ack(key, index) = command {
        let values: Vec<Value> = client.query(&Command::Entries(key).to_line());
        let entries = Vec::from_iter(values.iter().map(parse_entry));
        let last = values[..Entry::count_before(&entries, *index)].last();
        let cursor = last.map_or("none".into(), |last| {
            format_reply(&parse::<Vec<_>>(last)[0])
        });
        request = parse_command(&format!("QUOTA.ACK {key} {cursor}"));
    }
    client.0.req_command(&request).unwrap()
}

fn parse_reply(command: &Command, value: &Value) -> Reply {
    match (command, value) {
        (_, Value::Nil) | (Command::Ack(..), Value::Int(_)) => Reply::Nil,
        (_, Value::ServerError(error)) => Reply::Error(error.code().into()),
        (_, Value::Int(n)) => Reply::from_number(*n),
        (Command::Show(_), _) => Reply::Summary(parse_show_reply(&parse(value))),
        (Command::Entries(_), Value::Array(entries)) => {
            Reply::from_entries(entries.iter().map(parse_entry).collect())
        }
        _ => Reply::Numbers(parse(value)),
    }
}

struct Run {
    seed: u64,
    generator: CommandGenerator,
    model: Model,
    iteration_count: u32,
    log: String,
}

impl Run {
    fn new(seed: u64) -> Self {
        let generator = CommandGenerator::new(seed, TIME_SCALE);
        Self {
            seed,
            generator,
            model: Model::default(),
            iteration_count: 0,
            log: String::new(),
        }
    }

    /// Makes some commands, and checks them if they all fell within the given second.
    fn run_iteration(
        &mut self,
        client: &mut Client,
        second: i64,
        seen: &mut BTreeSet<String>,
    ) -> bool {
        let mut commands: Vec<_> = (0..60)
            .map(|_| self.generator.generate_command(second))
            .collect();
        for command in &mut commands {
            // When an idle account goes is up to the server.
            if let Command::Open(_, settings) | Command::Load(.., settings) = command {
                settings.idle_timeout = settings.idle_timeout.map(|idle| idle * 600);
            }
        }
        let values: Vec<_> = commands
            .iter()
            .map(|command| send_command(client, command))
            .collect();
        if client.get_time_ms() / 1000 != second {
            return false;
        }
        for (command, value) in commands.iter().zip(&values) {
            let (line, text) = (command.to_line(), format_reply(value));
            self.log += &format!("{second}: {line} -> {text}\n");
            let expected = self.model.execute(command, to_model_time_ms(second));
            assert_eq!(
                parse_reply(command, value),
                expected,
                "seed {}:\n{}",
                self.seed,
                self.log
            );
            seen.insert(
                [&line, &text]
                    .map(|arguments| arguments.split(' ').next().unwrap())
                    .join(" "),
            );
        }
        self.iteration_count += 1;
        true
    }
}

#[test]
fn random_calls_match_the_model_and_the_replica() {
    const RUNS: u64 = 24;
    let server = Config::new(&format!("databases {RUNS}")).start();
    let replica = server.add_replica(Config::new(&format!("databases {RUNS}")));
    let (mut client, mut seen) = (server.client(), BTreeSet::new());
    let mut runs: Vec<_> = (0..RUNS).map(Run::new).collect();
    wait_until(
        "enough iterations have completed within their second",
        || {
            let second = client.get_time_ms() / 2000 * 2 + 2;
            client.wait_until_time(second * 1000);
            for (database, run) in runs
                .iter_mut()
                .enumerate()
                .filter(|(_, run)| run.iteration_count < 3)
            {
                client.call(&format!("SELECT {database}"));
                if client.get_time_ms() > second * 1000 + 700 {
                    break;
                }
                if !run.run_iteration(&mut client, second, &mut seen) {
                    client.call("FLUSHDB");
                    *run = Run::new(run.seed);
                }
            }
            runs.iter().filter(|run| run.iteration_count == 3).count() >= 6
        },
    );
    let outcomes = [
        ("CHARGE", "0 1 -2 CONFLICT"),
        ("RESERVE", "0 1 -2 CONFLICT"),
        ("SETTLE", "0 1 CONFLICT"),
        ("REFUND", "0 -3"),
        ("GRANT", "0 1 CONFLICT ERR"),
    ];
    for (name, codes) in outcomes {
        for code in codes.split(' ') {
            assert!(
                seen.contains(&format!("QUOTA.{name} {code}")),
                "no {name} got {code}"
            );
        }
    }
    replica.wait_for_digest_of(&server);
}
