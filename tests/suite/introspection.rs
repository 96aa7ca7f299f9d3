//! Command metadata, and how ACLs and cluster routing use it.

use std::collections::BTreeSet;

use redis::Value;
use test_support::{Cluster, Config, Server, format_reply, parse_command};

use crate::command_cases::{self, WRITES, prepare_command, strip_epoch};
use crate::invalid_input::generate_mutated_commands;
use crate::{assert_replies, list_module_commands};

/// Each command form that takes several keys. Every key starts with `k`.
const MULTI_KEY_CALLS: &[&str] = &[
    "QUOTA.REMAINDECR k1 1 ONCE k2 60",
    "QUOTA.REMAININCR k1 1 ONCE k2 60",
    "UNREAD.INCR k1 1 ONCE k2 60",
    "UNREAD.DECR k1 1 ONCE k2 60",
    "QUOTA.SPEND k1 1 AND k2 1 AND k3 1 ONCE k4 60",
    "QUOTA.SPEND k1 1 AND k2 1",
    "QUOTA.CHARGE k1 1 k2 1 k3 1 id",
    "QUOTA.RESERVE k1 1 k2 1 k3 1 id 60",
    "QUOTA.CHARGE k1 1 k2 1 id {}",
    "QUOTA.RELEASE k1 k2 k3 id",
    "QUOTA.SETTLE k1 1 k2 1 k3 1 id",
    "QUOTA.REFUND k1 1 k2 1 k3 1 id",
    "QUOTA.MCHARGE k1 1 id {} k2 1 id {}",
    "QUOTA.MSETTLE k1 1 id {} k2 1 id {}",
    "QUOTA.APPLY k1 k2 k3 change",
];

fn extract_keys(line: &str) -> Vec<&str> {
    line.split(' ')
        .filter(|argument| argument.starts_with('k'))
        .collect()
}

#[test]
fn each_command_declares_its_arity_flags_keys_and_arguments() {
    let (write, write_allow_oom, read) =
        ("write denyoom module", "write module", "readonly module");
    let server = Server::start();
    let mut client = server.client();
    let table = [
        ("quota.remaindecr", -3, write, "1 -1 3", "ONCE"),
        ("quota.remainincr", -3, write, "1 -1 3", "ONCE"),
        ("quota.remainset", -3, write, "1 1 1", "EX"),
        ("quota.remainget", 2, read, "1 1 1", "name key"),
        ("quota.dailyincr", -3, write, "1 1 1", "LIMIT"),
        ("quota.dailyget", 2, read, "1 1 1", "name key"),
        ("quota.spend", -3, write, "1 -1 3", "ONCE"),
        ("unread.incr", -2, write, "1 -1 3", "ONCE"),
        ("unread.decr", -2, write, "1 -1 3", "ONCE"),
        ("unread.get", 2, read, "1 1 1", "name key"),
        ("unread.post", -4, write, "1 1 1", "name seq"),
        ("unread.read", -4, write, "1 1 1", "name seq"),
        ("unread.remove", -4, write, "1 1 1", "name seq"),
        (
            "unread.drop",
            -3,
            write_allow_oom,
            "1 1 1",
            "name conversation",
        ),
        ("unread.list", 2, read, "1 1 1", "name inbox"),
        ("quota.open", -2, write, "1 1 1", "IDLE"),
        ("quota.load", -4, write, "1 1 1", "IDLE"),
        ("quota.close", 2, write_allow_oom, "1 1 1", "name account"),
        ("quota.grant", -4, write, "1 1 1", "VERSION"),
        ("quota.charge", -4, write, "1 -3 2", "name id"),
        ("quota.reserve", -5, write, "1 -4 2", "name seconds"),
        ("quota.release", -3, write_allow_oom, "1 -2 1", "name id"),
        ("quota.settle", -4, write, "1 -3 2", "name cost"),
        ("quota.refund", -4, write, "1 -3 2", "name id"),
        ("quota.mcharge", -5, write, "1 -4 4", "name labels"),
        ("quota.msettle", -5, write, "1 -4 4", "name cost"),
        ("quota.show", -2, read, "1 1 1", "LIMIT"),
        (
            "quota.pending",
            2,
            "readonly module admin",
            "0 0 0",
            "name count",
        ),
        (
            "quota.doubts",
            2,
            "readonly module admin",
            "0 0 0",
            "name count",
        ),
        ("quota.entries", 3, read, "1 1 1", "name count"),
        ("quota.books", -4, read, "1 1 1", "name ids-cursor"),
        (
            "quota.mend",
            -6,
            "write module admin",
            "1 1 1",
            "name fixes",
        ),
        (
            "quota.remake",
            -5,
            "write denyoom module admin",
            "1 1 1",
            "name grants",
        ),
        ("quota.ack", 3, write_allow_oom, "1 1 1", "name cursor"),
        (
            "quota.apply",
            -3,
            "write module admin",
            "1 -2 1",
            "name change",
        ),
    ];
    assert_eq!(
        list_module_commands(&mut client),
        table.iter().map(|row| row.0.into()).collect()
    );
    for (name, arity, flags, range, last_argument) in table {
        let [info]: [Vec<Value>; 1] = client.query(&format!("COMMAND INFO {name}"));
        // No command may be `movablekeys`: some servers extract such keys on an I/O thread.
        assert_eq!(
            format_reply(&Value::Array(info[..6].to_vec())).replace(" fast", ""),
            format!("{name} {arity} {flags} {range}")
        );
        let access = match flags {
            _ if range == "0 0 0" => "",
            "readonly module" => "flags RO access",
            _ => "flags RW access update",
        };
        assert!(
            format_reply(&info[8]).starts_with(access),
            "{name}: {:?}",
            info[8]
        );
        let docs = client.call(&format!("COMMAND DOCS {name}"));
        for part in ["summary", "complexity", "since", "arguments", last_argument] {
            assert!(docs.contains(part), "{docs} lacks {part}");
        }
    }
}

#[test]
fn parsed_keys_match_the_declared_key_range() {
    let server = Server::start();
    let mut client = server.client();
    let mut parsed = BTreeSet::new();
    let (mut queries, mut expected) = (Vec::new(), Vec::new());
    for arguments in generate_mutated_commands(9).take(20_000) {
        let borrowed: Vec<&[u8]> = arguments.iter().map(Vec::as_slice).collect();
        let Some(positions) = redis_quota::parsed_keys(&borrowed) else {
            continue;
        };
        let name = String::from_utf8_lossy(&arguments[0]).to_lowercase();
        // Key extraction depends only on the argument count, so each argument can be its own index.
        queries.push(
            parse_command("COMMAND GETKEYS")
                .arg(&name)
                .arg(Vec::from_iter(1..arguments.len()))
                .clone(),
        );
        let positions: Vec<_> = positions.iter().map(usize::to_string).collect();
        expected.push((
            positions.join(" "),
            arguments.join(&b' ').escape_ascii().to_string(),
        ));
        parsed.insert(name);
    }
    for (declared, (parsed_positions, call)) in client.pipeline(queries).iter().zip(&expected) {
        let declared = if declared.ends_with("has no key arguments") {
            ""
        } else {
            declared
        };
        assert_eq!(declared, parsed_positions, "{call}");
    }
    assert_eq!(parsed, list_module_commands(&mut client));

    let malformed = generate_mutated_commands(10)
        .take(3000)
        .filter(|arguments| {
            let borrowed: Vec<&[u8]> = arguments.iter().map(Vec::as_slice).collect();
            arguments[0] != b"DEL" && redis_quota::parsed_keys(&borrowed).is_none()
        });
    let replies =
        client.pipeline(malformed.map(|arguments| parse_command("").arg(arguments).clone()));
    assert_eq!(replies.iter().find(|reply| !reply.starts_with("ERR")), None);
}

#[test]
fn every_key_is_declared() {
    let server = Server::start();
    for line in MULTI_KEY_CALLS {
        server.client().assert_replies(&format!(
            "COMMAND GETKEYS {line} -> {}",
            extract_keys(line).join(" ")
        ));
    }
    server
        .client()
        .assert_replies("COMMAND GETKEYS QUOTA.SPEND AND 1 AND ONCE 1 ONCE 5 6 -> AND ONCE 5");
}

#[test]
fn acl_denying_any_key_denies_the_call() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("ACL SETUSER app on nopass +@all ~k* -> OK\nAUTH app x -> OK");
    for line in MULTI_KEY_CALLS {
        for key in extract_keys(line) {
            client.assert_replies(&format!("{} -> NOPERM...", line.replace(key, "secret")));
        }
        client.assert_replies("FLUSHALL -> OK");
        assert!(!client.call(line).starts_with("NOPERM"), "{line}");
    }
}

#[test]
fn user_needs_only_command_and_key_privileges() {
    let server = Server::start();
    let (mut admin, mut user) = (server.client(), server.client());
    admin.assert_replies("ACL SETUSER app on nopass ~* -> OK");
    user.assert_replies("AUTH app x -> OK");
    for (line, _) in command_cases::list_all() {
        let call = prepare_command(&mut admin, line);
        let expected = admin.send(&call);
        admin.assert_replies(&format!(
            "ACL SETUSER app -@all +{} -> OK",
            line.split(' ').next().unwrap()
        ));
        assert_eq!(
            strip_epoch(line, &user.send(&prepare_command(&mut admin, line))),
            strip_epoch(line, &expected),
            "{line}"
        );
    }
}

#[test]
fn read_only_key_access_allows_only_reads() {
    assert_replies(
        "ACL SETUSER reader on nopass +@all %R~* -> OK
         AUTH reader x -> OK
         QUOTA.REMAINGET k -> nil
         QUOTA.SHOW k -> nil
         QUOTA.DAILYGET k -> 0
         UNREAD.GET k -> 0
         UNREAD.INCR k -> NOPERM...
         UNREAD.READ k room 1 -> NOPERM...
         QUOTA.ACK k cursor -> NOPERM...
         QUOTA.RELEASE k id -> NOPERM...
         QUOTA.SPEND k 1 -> NOPERM...",
    );
}

#[test]
fn acl_categories_apply_except_on_redis_7_0() {
    let server = Server::start();
    let mut client = server.client();
    let has_categories = !client.get_info_field("redis_version").starts_with("7.0.");
    client.assert_replies("ACL SETUSER reader on nopass +@all -@write ~* -> OK\nAUTH reader x -> OK\nUNREAD.GET k -> 0");
    for (line, _) in WRITES {
        assert_eq!(
            client.call(line).starts_with("NOPERM"),
            has_categories,
            "{line}"
        );
    }
    client.assert_replies(
        "ACL SETUSER app on nopass +@all -@admin ~* -> OK\nAUTH app x -> OK\nQUOTA.OPEN own -> 0 0",
    );
    for line in [
        "QUOTA.PENDING 1",
        "QUOTA.APPLY a change",
        "QUOTA.MEND a 1 old new 0-0",
    ] {
        assert_eq!(
            client.call(line).starts_with("NOPERM"),
            has_categories,
            "{line}"
        );
    }
}

#[test]
fn cross_slot_calls_are_rejected_without_writes() {
    let cluster = Cluster::start(&Config::new(""), 1);
    let mut client = cluster.nodes[0].client();
    for line in MULTI_KEY_CALLS {
        let tagged = line.replace(" k", " {tag}k");
        for key in extract_keys(line) {
            client.assert_replies(&format!(
                "{} -> CROSSSLOT...",
                tagged.replace(&format!("{{tag}}{key}"), key)
            ));
        }
        client.assert_replies("DBSIZE -> 0");
        assert!(!client.call(&tagged).starts_with("CROSSSLOT"), "{tagged}");
        client.assert_replies("FLUSHALL -> OK");
    }
}
