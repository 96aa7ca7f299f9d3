//! A mutated change is rejected, or leaves the accounts usable.

#![no_main]

use fuzz::{Call, Edit, Store, corrupt};

libfuzzer_sys::fuzz_target!(|input: (Vec<Call>, Call, Vec<Edit>, Vec<Call>)| {
    let (before, call, edits, after) = input;
    let mut store = Store::from_calls(&before);
    let Some((change, legs)) = store.decide(&call) else {
        return;
    };
    if store.apply(&corrupt(&change, &edits, 0), legs).is_ok() {
        store.exercise(&after);
    }
});
