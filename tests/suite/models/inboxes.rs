//! The reference model of inboxes: the sets of posted and removed ids, and the highest id read.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use test_support::{Client, Server, parse_command, test_cases};

const CONVERSATIONS: [&str; 6] = ["room", "Room", "room2", "7", "total", "\u{e9}\0"];
/// The limit that the manual documents.
const MAX_TRACKED_IDS: usize = 12_000;

#[derive(Clone, Copy)]
struct Event {
    operation: &'static str,
    conversation: &'static str,
    seq: i64,
}

#[derive(Default)]
struct Conversation {
    unread: BTreeSet<i64>,
    removed: BTreeSet<i64>,
    read: i64,
    highest: i64,
}

#[derive(Default)]
struct Model(BTreeMap<&'static str, Conversation>);

impl Model {
    fn apply(&mut self, event: &Event) {
        let conversation = self.0.entry(event.conversation).or_default();
        let seq = event.seq;
        match event.operation {
            "POST" => {
                conversation.highest = conversation.highest.max(seq);
                if seq > conversation.read && !conversation.removed.contains(&seq) {
                    conversation.unread.insert(seq);
                }
            }
            "REMOVE" => {
                conversation.removed.insert(seq);
                conversation.unread.remove(&seq);
            }
            _ => {
                conversation.read = conversation.read.max(seq);
                conversation.unread.retain(|id| *id > seq);
            }
        }
    }

    fn total(&self) -> usize {
        self.0.values().map(|state| state.unread.len()).sum()
    }

    fn execute(&mut self, call: &[Event]) -> String {
        call.iter().for_each(|event| self.apply(event));
        let counts = call.iter().map(|e| self.0[e.conversation].unread.len());
        let numbers = [self.total()].into_iter().chain(counts);
        Vec::from_iter(numbers.map(|n| n.to_string())).join(" ")
    }

    fn assert_counts(&self, client: &mut Client) {
        let rows = self.0.iter().filter(|(_, state)| !state.unread.is_empty());
        let rows = rows.map(|(name, state)| (name.to_string(), state.unread.len(), state.highest));
        let listed: Vec<(String, usize, i64)> = client.query("UNREAD.LIST in");
        assert_eq!(listed, Vec::from_iter(rows));
        assert_eq!(client.query::<usize>("UNREAD.GET in"), self.total());
    }
}

/// Generates `count` ascending ids in segments, each with gaps up to one element of `max_gaps`.
fn generate_ids(rng: &mut Rng, count: usize, max_gaps: &[i64]) -> Vec<i64> {
    let mut gaps = Vec::new();
    while gaps.len() < count {
        let max_gap = *rng.choice(max_gaps).unwrap();
        gaps.extend((0..rng.usize(1..300)).map(|_| rng.i64(1..=max_gap)));
    }
    gaps.truncate(count);
    let last_start = i64::MAX - gaps.iter().sum::<i64>();
    let mut id = rng.choice([0, 0, 120, 1 << 53, last_start]).unwrap();
    let step = |gap| {
        id += gap;
        id
    };
    gaps.into_iter().map(step).collect()
}

/// Generates posts for most `ids`, removals for some, and reads around the first `read` of them.
fn generate_events(
    rng: &mut Rng,
    conversation: &'static str,
    ids: &[i64],
    read: usize,
) -> Vec<Event> {
    let mut events = Vec::new();
    let one_in = rng.choice([3, 50, u32::MAX]).unwrap();
    for (index, &id) in ids.iter().enumerate() {
        let mut add = |operation, seq| {
            events.push(Event {
                operation,
                conversation,
                seq,
            })
        };
        if rng.u32(..one_in) > 0 {
            add("POST", id);
        }
        if rng.u32(..one_in) == 0 {
            add("REMOVE", id);
        }
        if index < read && rng.usize(..read) < 2 {
            add("READ", id.saturating_add(rng.i64(-1..=1)).max(1));
        }
    }
    events
}

/// Generates up to `max_count` messages per conversation.
fn generate_history(rng: &mut Rng, max_count: usize) -> Vec<Event> {
    let max_gaps: [&[i64]; 5] = [&[1], &[3], &[100], &[1 << 38], &[1, 1, 20, 60_000]];
    let of_conversation = |conversation| {
        let count = rng.usize(..=max_count);
        let max_gaps = rng.choice(max_gaps).unwrap();
        let ids = generate_ids(rng, count, max_gaps);
        let read = rng.choice([0, count / 4, count]).unwrap();
        generate_events(rng, conversation, &ids, read)
    };
    CONVERSATIONS.map(of_conversation).concat()
}

/// Delivers each event once or twice, in calls of up to `max_count` events. `order` 0 keeps their
/// order, 1 reverses it, and any other value shuffles them.
fn generate_deliveries(
    rng: &mut Rng,
    history: &[Event],
    order: u8,
    max_count: usize,
) -> Vec<Vec<Event>> {
    let repeat = |event: &Event| vec![*event; rng.usize(1..3)];
    let mut events: Vec<_> = history.iter().flat_map(repeat).collect();
    match order {
        0 => {}
        1 => events.reverse(),
        _ => rng.shuffle(&mut events),
    }
    let mut calls: Vec<Vec<Event>> = Vec::new();
    for event in events {
        match calls.last_mut() {
            Some(call)
                if call[0].operation == event.operation
                    && call.len() < rng.usize(1..=max_count) =>
            {
                call.push(event)
            }
            _ => calls.push(vec![event]),
        }
    }
    calls
}

fn format_command(call: &[Event]) -> String {
    let pairs = call.iter().map(|e| format!("{} {}", e.conversation, e.seq));
    let pairs = Vec::from_iter(pairs).join(" ");
    format!("UNREAD.{} in {pairs}", call[0].operation)
}

fn send_calls(client: &mut Client, calls: &[Vec<Event>]) -> Vec<String> {
    client.pipeline(
        calls
            .iter()
            .map(|call| parse_command(&format_command(call))),
    )
}

pub fn generate_commands(seed: u64) -> impl Iterator<Item = String> {
    let mut rng = Rng::with_seed(seed);
    std::iter::repeat_with(move || {
        let max_count = rng.choice([15, 150]).unwrap();
        let history = generate_history(&mut rng, max_count);
        let calls = generate_deliveries(&mut rng, &history, 2, max_count);
        let mut lines: Vec<_> = calls.iter().map(|call| format_command(call)).collect();
        lines.extend(CONVERSATIONS.map(|name| format!("UNREAD.DROP in {name} gone")));
        lines.extend(["UNREAD.LIST in", "UNREAD.GET in"].map(String::from));
        rng.shuffle(&mut lines);
        lines.push(format!("UNREAD.DROP in {}", CONVERSATIONS.join(" ")));
        lines
    })
    .flatten()
}

#[test]
fn reordered_and_duplicated_events_match_the_model() {
    let server = Server::start();
    let mut client = server.client();
    for seed in 0..24 {
        let mut rng = Rng::with_seed(seed);
        let history = generate_history(&mut rng, [15, 15, 150, 800][seed as usize % 4]);
        for order in 0..3 {
            let max_count = rng.choice([2, 10, 1000]).unwrap();
            let calls = generate_deliveries(&mut rng, &history, order, max_count);
            let mut model = Model::default();
            for (call, reply) in calls.iter().zip(send_calls(&mut client, &calls)) {
                assert_eq!(
                    reply,
                    model.execute(call),
                    "seed {seed}: {}",
                    format_command(call)
                );
            }
            model.assert_counts(&mut client);

            while let Some((name, _)) = model.0.pop_first() {
                client.assert_replies(&format!("UNREAD.DROP in {name} -> {}", model.total()));
                model.assert_counts(&mut client);
            }
            client.assert_replies("EXISTS in -> 0");
        }
    }
}

test_cases! {
    counts_above_the_limit_are_order_independent_and_exact_after_read:
    sparse_ids(0, 16_000, &[1 << 38]),
    mixed_ids(1, 26_000, &[1, 60_000, 60_000]),
}

fn counts_above_the_limit_are_order_independent_and_exact_after_read(
    seed: u64,
    count: usize,
    max_gaps: &[i64],
) {
    let server = Server::start();
    let mut client = server.client();
    let mut rng = Rng::with_seed(seed);
    let ids = generate_ids(&mut rng, count, max_gaps);
    let event = |operation, seq: &i64| Event {
        operation,
        conversation: "room",
        seq: *seq,
    };
    let mut history: Vec<_> = ids.iter().map(|id| event("POST", id)).collect();
    history.extend(ids.iter().step_by(23).map(|id| event("REMOVE", id)));
    history.push(event("READ", &ids[200]));
    let reads = ids.iter().step_by(499).chain(ids.last());
    let reads: Vec<_> = reads.map(|id| vec![event("READ", id)]).collect();

    let mut outcomes = BTreeSet::new();
    for order in 0..3 {
        client.call("DEL in");
        send_calls(
            &mut client,
            &generate_deliveries(&mut rng, &history, order, 1000),
        );
        let mut model = Model::default();
        history.iter().for_each(|event| model.apply(event));
        let replies = send_calls(&mut client, &reads);
        let mut inexact_count = 0;
        for (read, reply) in reads.iter().zip(&replies) {
            model.apply(&read[0]);
            let actual_total: usize = reply.split(' ').next().unwrap().parse().unwrap();
            let ids_above_read = ids.iter().filter(|id| **id > model.0["room"].read).count();
            if ids_above_read <= MAX_TRACKED_IDS {
                assert_eq!(actual_total, model.total());
            } else {
                assert!(
                    actual_total >= MAX_TRACKED_IDS.min(model.total()),
                    "{actual_total}"
                );
                assert!(
                    actual_total <= MAX_TRACKED_IDS.max(model.total()),
                    "{actual_total}"
                );
            }
            inexact_count += usize::from(actual_total != model.total());
        }
        assert!(inexact_count > 0, "seed {seed} does not reach the limit");
        client.assert_replies("HLEN in -> 2");
        outcomes.insert(replies);
    }
    assert_eq!(outcomes.len(), 1, "seed {seed}");
}
