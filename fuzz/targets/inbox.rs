//! A valid inbox's total equals its conversation's count. A mutated field never causes a panic.

#![no_main]

use std::collections::BTreeMap;

use fuzz::{Edit, Number, corrupt};
use quota_core::inbox::{self, Event, Hash, Inbox};
use quota_core::{Amount, Result};
use xxhash_rust::xxh3::xxh3_64;

const NAME: &[u8] = b"room";

/// `(event, first ID, gap between IDs, number of further IDs)`.
type Call = (u8, Number, u16, u8);

#[derive(Default)]
struct Fields(BTreeMap<Vec<u8>, Vec<u8>>);

impl Hash for Fields {
    fn field_count(&self) -> Result<usize> {
        Ok(self.0.len())
    }

    fn get<T>(&self, name: &[u8], observe: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        Ok(self.0.get(name).map(|value| observe(value)))
    }

    fn set(&mut self, name: &[u8], value: &[u8]) {
        self.0.insert(name.into(), value.into());
    }

    fn remove(&mut self, name: &[u8]) {
        self.0.remove(name);
    }
}

impl Fields {
    /// Records the events, and returns the total minus the conversation's count.
    fn call(&mut self, &(event, first, gap, count): &Call) -> Result<i64> {
        let event = [Event::Posted, Event::Removed, Event::Read][usize::from(event % 3)];
        let id = |n| first.amount().get().saturating_add(n * i64::from(gap));
        let ids = (0..=count.into()).filter_map(|n| Amount::new(id(n).max(1)));
        let mut inbox = Inbox::open(self)?;
        let unread = inbox.record_event(NAME, event, ids)?;
        assert!(unread >= 0);
        Ok(inbox.finish() - unread)
    }
}

libfuzzer_sys::fuzz_target!(|input: (Vec<Call>, u8, Vec<Edit>, Vec<Call>)| {
    let (earlier, chosen, edits, later) = input;
    let mut fields = Fields::default();
    for call in &earlier {
        assert_eq!(fields.call(call), Ok(0));
    }
    let chosen = usize::from(chosen) % fields.0.len().max(1);
    if let Some((name, value)) = fields.0.iter_mut().nth(chosen) {
        *value = corrupt(value, &edits, xxh3_64(name)).to_vec();
        let _ = inbox::decode_counts(name, value).map(|counts| counts.map(|item| item.unread()));
    }
    for call in &later {
        let others = fields.call(call);
        assert!(others == Ok(0) || !edits.is_empty());
    }
    let _ = Inbox::open(&mut fields).and_then(|mut inbox| inbox.delete_conversation(NAME));
});
