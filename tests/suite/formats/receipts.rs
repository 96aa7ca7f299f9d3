//! Receipts, as 0.1.0 wrote them.

use test_support::{Server, parse_command};

use super::{assert_rejected, decode_hex, generate_corruptions};

/// Calls that follow `MSET k 100 other 5`, with their replies and receipts.
const RECEIPTS: [(&str, &str, &str); 5] = [
    (
        "QUOTA.REMAINDECR k 30",
        "70",
        "515231 066dd4e1a5782b51f349302a 4600000000000000 ce6ab3af",
    ),
    (
        "QUOTA.SPEND k 1 AND other 2",
        "0 69 3",
        "515231 e228271104275aee5b096a91 4500000000000000 0300000000000000 ebef162a",
    ),
    (
        "QUOTA.REMAININCR k 6",
        "75",
        "515231 9fe5f505af2269182aaec48d 4b00000000000000 4db18907",
    ),
    (
        "UNREAD.INCR u 4",
        "4",
        "515231 83a38485475f80593298c611 0400000000000000 11ac2155",
    ),
    (
        "UNREAD.DECR u 1",
        "3",
        "515231 7096454db192a8057b5f4b81 0300000000000000 3d676f65",
    ),
];

/// The receipt of `QUOTA.SPEND k 1 HOLDS h AND d 2 DAILY`, a syntax that only 0.1.0 had.
const LEGACY_HOLDS_RECEIPT: &str =
    "515231 e055007b60d335770b465f06 4500000000000000 0200000000000000 95096f7b";

/// A future version, a receipt without values and a 0.1.0 ticket, all with valid checksums; and a
/// plain integer.
const FOREIGN_VALUES: [&str; 4] = [
    "515232 066dd4e1a5782b51f349302a 4600000000000000 eef12856",
    "515231 066dd4e1a5782b51f349302a b2f3b70e",
    "515431 4efa7a377bdd7f2c2793f5ea 5000000000000000 1400000000000000 66091249",
    "3730",
];

#[test]
fn written_receipts_match_golden_bytes() {
    let server = Server::start();
    let mut client = server.client();
    client.assert_replies("MSET k 100 other 5 -> OK");
    for (call, reply, receipt) in RECEIPTS {
        client.assert_replies(&format!("{call} ONCE r 60 -> {reply}"));
        assert_eq!(
            client.query::<Vec<u8>>("GETDEL r"),
            decode_hex(receipt),
            "{call}"
        );
    }
}

#[test]
fn golden_receipts_are_replayed() {
    let server = Server::start();
    let mut client = server.client();
    for (call, reply, receipt) in RECEIPTS {
        client.send(parse_command("SET r").arg(decode_hex(receipt)));
        client.assert_replies(&format!(
            "{call} ONCE r 60 -> {}\nDBSIZE -> 1",
            reply.replace("0 ", "1 ")
        ));
    }
    client.send(parse_command("MSET k 9 d 9 r").arg(decode_hex(LEGACY_HOLDS_RECEIPT)));
    client.assert_replies("QUOTA.SPEND k 1 AND d 2 ONCE r 60 -> CONFLICT ...");
}

#[test]
fn foreign_or_corrupt_receipt_is_rejected_and_unmodified() {
    let server = Server::start();
    let mut client = server.client();
    let (call, _, receipt) = RECEIPTS[0];
    let values = generate_corruptions(&decode_hex(receipt))
        .into_iter()
        .chain(FOREIGN_VALUES.map(decode_hex));
    let stored = client.pipeline(
        values
            .enumerate()
            .map(|(i, value)| parse_command("MSET k 100").arg(i).arg(value).clone()),
    );
    let calls = (0..stored.len()).map(|key| parse_command(&format!("{call} ONCE {key} 60")));
    assert_rejected(
        &mut client,
        calls,
        "ERR the receipt key holds a foreign or damaged value",
    );
}
