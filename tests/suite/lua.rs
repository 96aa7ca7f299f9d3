//! Differential tests against the Lua scripts that the module replaces.

use test_support::{Server, parse_command};

const DEBIT: &str = include_str!("../../benches/lua/debit.lua");
const UNREAD_DECR: &str = include_str!("../../benches/lua/unread_decr.lua");

#[test]
fn module_matches_lua_reply_value_and_ttl_below_2_pow_53() {
    let server = Server::start();
    let mut client = server.client();
    let mut rng = fastrand::Rng::with_seed(53);
    let expiry = client.get_time_ms() + 3_600_000;
    for _ in 0..3000 {
        let bits = rng.u32(0..=53);
        let value = rng.i64(-(1 << bits) / 8..1 << bits);
        let n = [0, value, value + 1, rng.i64(0..1 << bits)][rng.usize(0..4)].max(0);
        let setup = match rng.u8(0..8) {
            0 => "DEL $".to_owned(),
            1..4 => format!("SET $ {value}"),
            _ => format!("SET $ {value} PXAT {expiry}"),
        };
        let (native, script) = match rng.bool() {
            true => (format!("QUOTA.REMAINDECR $ {n}"), DEBIT),
            false => ("UNREAD.DECR $".to_owned(), UNREAD_DECR),
        };
        let eval = parse_command("EVAL")
            .arg(script)
            .arg(1)
            .arg("lua")
            .arg(n)
            .clone();
        let [module_replies, lua_replies] = [
            ("native", parse_command(&native.replace('$', "native"))),
            ("lua", eval),
        ]
        .map(|(key, call)| {
            let on_key = |line: &str| parse_command(&line.replace('$', key));
            client
                .pipeline([
                    on_key(&setup),
                    call,
                    on_key("GET $"),
                    on_key("PEXPIRETIME $"),
                ])
                .split_off(1)
        });
        assert_eq!(module_replies, lua_replies, "{setup}; {native}");
    }
}

#[test]
fn fifty_concurrent_connections_never_overdraw() {
    let server = Server::start();
    server.client().assert_replies("SET k 10000 -> OK");
    let mut balances: Vec<i64> = std::thread::scope(|scope| {
        let run_worker = || {
            let mut client = server.client();
            let debits = std::iter::repeat_with(move || client.query("QUOTA.REMAINDECR k 3"));
            debits
                .take_while(|remaining: &i64| *remaining != -2)
                .collect::<Vec<_>>()
        };
        let workers: Vec<_> = (0..50).map(|_| scope.spawn(run_worker)).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap())
            .collect()
    });
    balances.sort_unstable();
    assert_eq!(balances, (1..10_000).step_by(3).collect::<Vec<_>>());
    server.client().assert_replies("GET k -> 1");
}
