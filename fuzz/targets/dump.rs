//! A mutated dump is rejected, or loads a usable account.

#![no_main]

use fuzz::{Call, Edit, Store, corrupt};
use quota_core::account::Account;

libfuzzer_sys::fuzz_target!(|input: (Vec<Call>, Vec<Vec<Edit>>, Vec<Call>)| {
    let (before, versions, after) = input;
    let (mut store, mut account) = (Store::from_calls(&before), None);
    // Mutated copies of one part simulate a multi-part dump.
    for (part, edits) in store.dump_of_first().iter().cycle().zip(&versions) {
        if Account::load(&mut account, &corrupt(part, edits, 0)).is_err() {
            return;
        }
    }
    store.accounts[0] = account;
    store.exercise(&after);
});
