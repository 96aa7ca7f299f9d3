//! Resolves the legs of tickets. A ticket has only a digest of its keys, so candidates are tried.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};
use log::{error, warn};

use super::legacy::{self, Digest, KeyInventory};

/// The limit for one search over tickets with the same number of legs.
const MAX_COMBINATIONS: usize = 2_000_000;
/// The limit on naming patterns for holds keys that are inferred from the arguments.
const MAX_PATTERNS: usize = 4;
/// The prefixes and suffixes that `keys::holds` of 0.1.0 added to a balance's name.
const DEFAULT_PATTERNS: [(&[u8], &[u8]); 2] = [(b"", b":holds"), (b"{", b"}:holds")];

/// A balance and its holds key.
pub type Pair<'a> = [&'a [u8]; 2];

/// The balances of a ticket, in order, by the digest of its keys.
pub type Legs = HashMap<Digest, Vec<Vec<u8>>>;

#[derive(Default)]
struct Search<'a> {
    /// The number of legs of each unresolved digest.
    unknown: HashMap<Digest, usize>,
    known: HashMap<Digest, Vec<Pair<'a>>>,
    is_truncated: bool,
}

/// The legs of the tickets that belong to `given`. Fails if a ticket shows that a given balance
/// has a holds key that was not given with it.
pub fn resolve_legs(given: &[Pair], inventory: &KeyInventory) -> Result<Legs> {
    let distinct: BTreeSet<_> = given.iter().copied().collect();
    let named: Vec<_> = distinct.iter().copied().collect();
    let balances: BTreeSet<_> = named.iter().map(|[balance, _]| *balance).collect();
    let accounts = inventory.accounts.iter().map(Vec::as_slice);
    let migrated = guess_holds_keys(accounts.filter(|key| !balances.contains(key)), &named);
    let guessed = guess_holds_keys(balances.iter().copied(), &named);

    let unknown = inventory
        .tickets
        .values()
        .map(|ticket| (ticket.keys, ticket.amounts.len()));
    let mut search = Search {
        unknown: unknown.collect(),
        ..Search::default()
    };
    for leg_count in search.list_leg_counts() {
        given
            .windows(leg_count)
            .for_each(|legs| search.try_legs(legs));
    }
    search.try_combinations(&named, &named);
    // Earlier runs may have migrated the other legs, so no later run would resolve the ticket.
    let with_migrated: Vec<_> = named
        .iter()
        .copied()
        .chain(iterate_pairs(&migrated))
        .collect();
    search.try_combinations(&named, &with_migrated);

    // A ticket that fits only with another holds key shows that the given one is wrong.
    let crossed = balances
        .iter()
        .flat_map(|&key| inventory.holds_keys.iter().map(move |holds| [key, holds]));
    let others = iterate_pairs(&guessed)
        .chain(crossed)
        .filter(|pair| !distinct.contains(pair));
    let all: Vec<_> = named
        .iter()
        .copied()
        .chain(others.take(MAX_COMBINATIONS + 1))
        .collect();
    // The smaller search comes first, as the larger may be skipped.
    search.try_combinations(&all[named.len()..], &named);
    search.try_combinations(&all[named.len()..], &all);

    let is_missed = |pair: &&Pair| balances.contains(pair[0]) && !distinct.contains(*pair);
    let missed: BTreeSet<_> = search.known.values().flatten().filter(is_missed).collect();
    for [balance, holds] in &missed {
        error!(
            "{}: a ticket says its holds key is {}",
            balance.escape_ascii(),
            holds.escape_ascii()
        );
    }
    ensure!(
        missed.is_empty(),
        "nothing was changed. Give each balance with that holds key"
    );
    if search.is_truncated && !search.unknown.is_empty() {
        warn!("too many keys to try every order and holds key, so a mistake may go unnoticed");
    }
    let names = |legs: Vec<Pair>| legs.iter().map(|[balance, _]| balance.to_vec()).collect();
    Ok(search
        .known
        .into_iter()
        .map(|(digest, legs)| (digest, names(legs)))
        .collect())
}

/// Returns each balance with the holds keys that the naming patterns of `examples` produce.
fn guess_holds_keys<'a>(
    balances: impl Iterator<Item = &'a [u8]>,
    examples: &[Pair],
) -> Vec<(&'a [u8], Vec<u8>)> {
    let patterns = examples.iter().filter_map(|[balance, holds]| {
        let start = (0..holds.len()).find(|start| holds[*start..].starts_with(balance))?;
        Some((&holds[..start], &holds[start + balance.len()..]))
    });
    let patterns: BTreeSet<_> = patterns.collect();
    let patterns: BTreeSet<_> = patterns
        .into_iter()
        .take(MAX_PATTERNS)
        .chain(DEFAULT_PATTERNS)
        .collect();
    let name = |key| {
        patterns
            .iter()
            .map(move |&(start, end)| (key, [start, key, end].concat()))
    };
    balances.flat_map(name).take(MAX_COMBINATIONS).collect()
}

fn iterate_pairs<'a>(guesses: &'a [(&[u8], Vec<u8>)]) -> impl Iterator<Item = Pair<'a>> {
    guesses.iter().map(|(balance, holds)| [*balance, holds])
}

impl<'a> Search<'a> {
    fn list_leg_counts(&self) -> BTreeSet<usize> {
        self.unknown.values().copied().collect()
    }

    fn try_legs(&mut self, legs: &[Pair<'a>]) {
        let digest = legacy::compute_digest(legs.as_flattened().iter().copied());
        if self.unknown.get(&digest) == Some(&legs.len()) {
            self.unknown.remove(&digest);
            self.known.insert(digest, legs.into());
        }
    }

    /// Tries each of `required` in each position, with every choice of `rest` in the other
    /// positions.
    fn try_combinations(&mut self, required: &[Pair<'a>], rest: &[Pair<'a>]) {
        let mut legs = Vec::new();
        for leg_count in self.list_leg_counts() {
            let choices = rest.len().saturating_pow(leg_count as u32 - 1);
            if choices.saturating_mul(leg_count * required.len()) > MAX_COMBINATIONS {
                self.is_truncated = true;
                continue;
            }
            for (pair, choice) in required
                .iter()
                .flat_map(|pair| (0..choices).map(move |n| (pair, n)))
            {
                let digit = |position| choice / rest.len().pow(position as u32) % rest.len();
                legs.clear();
                legs.push(*pair);
                legs.extend((0..leg_count - 1).map(|position| rest[digit(position)]));
                for _ in 0..leg_count {
                    self.try_legs(&legs);
                    legs.rotate_right(1);
                }
            }
        }
    }
}
