//! Golden bytes of the storage formats. Every release must read what earlier ones stored, so these
//! bytes never change. Any other value returns an error and is not modified.

mod accounts;
mod inboxes;
mod receipts;

use redis::Cmd;
use test_support::{Client, matches_pattern};

pub fn decode_hex(hex: &str) -> Vec<u8> {
    let hex = hex.replace(' ', "");
    (0..hex.len())
        .step_by(2)
        .map(|i| u8::from_str_radix(&hex[i..i + 2], 16).unwrap())
        .collect()
}

/// Returns every truncation and single-bit flip of `valid`, and three zero-padded copies.
fn generate_corruptions(valid: &[u8]) -> Vec<Vec<u8>> {
    let mut corruptions: Vec<_> = (0..valid.len()).map(|len| valid[..len].to_vec()).collect();
    corruptions.extend([1, 8, 1 << 20].map(|extra| [valid, &vec![0; extra]].concat()));
    for bit in 0..valid.len() * 8 {
        corruptions.push(valid.to_vec());
        corruptions.last_mut().unwrap()[bit / 8] ^= 1 << (bit % 8);
    }
    corruptions
}

#[track_caller]
fn assert_rejected(client: &mut Client, calls: impl IntoIterator<Item = Cmd>, error: &str) {
    let before = client.snapshot_keyspace();
    for (index, reply) in client.pipeline(calls).iter().enumerate() {
        assert!(matches_pattern(reply, error), "call {index}: {reply}");
    }
    assert_eq!(client.snapshot_keyspace(), before);
}
