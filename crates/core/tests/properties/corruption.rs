//! Corrupt dumps and changes. With a recomputed checksum one may load, and must then cause no
//! panic.

use fastrand::Rng;
use quota_core::codec::{self, Buffer};

use crate::keyspace::{Keyspace, dump, load};
use reference_model::{Command, CommandGenerator, TimeScale};

const NOW: i64 = 1_800_000_000_000;

fn corrupt(rng: &mut Rng, original: &[u8]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    let at = rng.usize(0..original.len());
    match rng.u8(0..6) {
        0 => bytes.truncate(at),
        1 => drop(bytes.remove(at)),
        // Insert a large varint.
        2 => drop(bytes.splice(at..=at, vec![0xff; rng.usize(1..10)].into_iter().chain([1]))),
        3 => bytes[at] = bytes[at].wrapping_add(1),
        _ => bytes[at] ^= 1 << rng.u8(0..8),
    }
    bytes
}

fn corrupt_with_valid_checksum(rng: &mut Rng, encoded: &[u8]) -> Vec<u8> {
    let mut buffer = Buffer::new();
    let (version, content) = codec::verify_checksum(encoded, 0).unwrap();
    codec::write_version(&mut buffer, version);
    buffer.extend_from_slice(&corrupt(rng, content));
    codec::append_checksum(&mut buffer, 0);
    buffer.to_vec()
}

/// Checks that the accounts execute and replicate commands, and reload from their own dumps.
fn exercise(mut keyspace: Keyspace, generator: &mut CommandGenerator) {
    keyspace.replicas = keyspace.accounts.clone();
    for step in 0..12 {
        let now = NOW + step * step * 100_000_000;
        let command = generator.generate_command(now / 1000);
        keyspace.execute(&command, now);
        keyspace.execute(&Command::Show(command.get_first_key()), now);
        keyspace.execute(&Command::Entries(command.get_first_key()), now);
        keyspace.run_maintenance(command.get_first_key(), now, 3);
    }
    for parts in keyspace.accounts.values().map(dump) {
        assert_eq!(dump(&load(&parts).unwrap()), parts);
    }
}

#[test]
fn corruption_is_rejected_or_harmless() {
    let mut rejected_count = 0;
    let mut accepted_count = 0;
    for seed in crate::seeds().step_by(3) {
        let mut rng = Rng::with_seed(seed);
        let mut generator = CommandGenerator::new(seed, TimeScale::STATIC);
        let mut keyspace = Keyspace::default();
        for _ in 0..120 {
            let mut target = keyspace.clone();
            keyspace.execute(&generator.generate_command(NOW / 1000), NOW);
            let (keys, change) = &keyspace.last_change;
            let outcome = match target
                .accounts
                .get(keys[0])
                .map(dump)
                .filter(|_| rng.bool())
            {
                Some(mut parts) => {
                    let at = rng.usize(0..parts.len());
                    let original = parts[at].clone();
                    parts[at] = corrupt(&mut rng, &original);
                    assert!(load(&parts).is_err() || parts[at] == original);
                    parts[at] = corrupt_with_valid_checksum(&mut rng, &original);
                    load(&parts).map(|account| drop(target.accounts.insert(keys[0], account)))
                }
                None => {
                    let corrupted = corrupt(&mut rng, change);
                    let rechecksummed = corrupt_with_valid_checksum(&mut rng, change);
                    assert!(
                        target.apply_replicated(keys, &corrupted).is_err() || corrupted == *change
                    );
                    target.apply_replicated(keys, &rechecksummed)
                }
            };
            if outcome.is_ok() {
                accepted_count += 1;
                exercise(target, &mut generator.clone());
            } else {
                rejected_count += 1;
            }
        }
    }
    assert!(
        rejected_count > 100 && accepted_count > 100,
        "{rejected_count} rejected and {accepted_count} accepted"
    );
}
