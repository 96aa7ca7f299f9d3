//! Replicas and dumps reproduce the primary's state.

use crate::keyspace::{Keyspace, show};
use crate::run::runs;
use reference_model::ACCOUNTS;

#[test]
fn replicas_and_dumps_match_the_primary() {
    let mut debts_paid = 0;
    for mut run in runs() {
        let mut keyspace = Keyspace::default();
        for _ in 0..300 {
            let command = run.next_command(&keyspace);
            keyspace.execute(&command, run.now);
            let key = run.rng.choice(ACCOUNTS).unwrap();
            if run.one_in(10) {
                run.run_maintenance(&mut keyspace, key, 1);
            }
            keyspace.assert_consistent(command.get_first_key(), run.now);
            let Some(reloaded) = keyspace.assert_consistent(key, run.now) else {
                continue;
            };
            let primary = &keyspace.accounts[key];
            if run.one_in(5) {
                let later = run.now + run.span_ms();
                let summary = show(primary, later);
                assert_eq!(show(&keyspace.replicas[key], later), summary);
                assert_eq!(show(&reloaded, later), summary);
                debts_paid += usize::from(summary.debt < show(primary, run.now).debt);
            }
            // A replica may do a full resync at any point.
            if run.one_in(10) {
                keyspace.replicas.insert(key, reloaded);
            }
        }
    }
    assert!(debts_paid > 20, "{debts_paid}");
}
