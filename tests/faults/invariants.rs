//! Checks the final state of Redis and SQL against the replies that the workload received.

use std::collections::{BTreeMap, BTreeSet};

use redis::ConnectionLike;
use test_support::{format_reply, parse_command, wait_until};

use crate::request_generator::{
    ACCOUNTS, COUNTERS, Call, Evidence, Message, OPENING_BALANCE, Record, TENANT_COUNT, format_key,
};
use crate::sync_process::BilledEntries;

pub struct FinalState {
    /// Each call, and whether Redis has evidence that it was applied.
    calls: Vec<(Call, bool)>,
    /// The net change of each counter and long-lived account since the start.
    deltas: BTreeMap<String, i64>,
    billed: BilledEntries,
    leaked_hold_count: usize,
    has_lost_message: bool,
}

impl FinalState {
    /// Reads the final state, and asserts the invariants that hold even after data loss: no
    /// overdraft, every surviving call is in SQL exactly once, inboxes converge when their messages
    /// are redelivered, and idle accounts are deleted.
    pub fn read(
        records: Vec<Record>,
        billed: BilledEntries,
        redis: &mut dyn ConnectionLike,
    ) -> Self {
        let mut query =
            |line: &str| format_reply(&redis.req_command(&parse_command(line)).unwrap());
        let (mut calls, mut messages, mut ephemeral_accounts, mut leaked_hold_count) =
            (vec![], vec![], vec![], 0);
        for record in records {
            match record {
                Record::Call(call) => calls.push(call),
                Record::ClosedHold(release) => {
                    leaked_hold_count += usize::from(query(&release).starts_with("0"))
                }
                Record::EphemeralAccount(account) => ephemeral_accounts.push(account),
                Record::Message(message) => messages.push(message),
            }
        }
        let mut deltas = BTreeMap::new();
        for tenant in 0..TENANT_COUNT {
            let mut read = |command, name, opening_balance| {
                let value: i64 = query(&format!("{command} {}", format_key(tenant, name)))
                    .parse()
                    .unwrap();
                deltas.insert(format_key(tenant, name), value - opening_balance);
            };
            read("UNREAD.GET", "unread", 0);
            for name in COUNTERS.into_iter().chain(ACCOUNTS) {
                read("QUOTA.REMAINGET", name, OPENING_BALANCE);
            }
            for account in ACCOUNTS.map(|name| format_key(tenant, name)) {
                let show_reply = query(&format!("QUOTA.SHOW {account} LIMIT 10000"));
                *deltas.get_mut(&account).unwrap() -= get_plan_overrun(&show_reply);
            }
        }
        let has_lost_message = check_inboxes(&messages, &mut query).is_err();
        if has_lost_message {
            messages
                .iter()
                .for_each(|message| _ = query(&message.to_command_line()));
            check_inboxes(&messages, &mut query).unwrap();
        }
        // A retry that is not a replay modifies the account, so this runs after the balances are
        // read.
        let calls = calls.into_iter().map(|call| {
            assert!(!call.is_overdraft, "overdraft: {}", call.line);
            let has_evidence = match call.evidence {
                Evidence::Receipt => query(&format!("EXISTS {}", call.id)) == "1",
                Evidence::Replay => query(&call.line).starts_with("1 "),
                Evidence::Unavailable => false,
            };
            (call, has_evidence)
        });
        let final_state = Self {
            calls: calls.collect(),
            deltas,
            billed,
            leaked_hold_count,
            has_lost_message,
        };
        for account in ephemeral_accounts {
            wait_until(&format!("idle account {account} is deleted"), || {
                query(&format!("EXISTS {account}")) == "0"
            });
        }
        final_state
            .check_billed_entries(|_, has_evidence| has_evidence, |_| true)
            .unwrap();
        final_state
    }

    /// Checks that a call is applied, on all its legs, if and only if its receipt, id or SQL entry
    /// survived.
    pub fn check_against_evidence(&self) -> Result<(), String> {
        self.check_deltas(|_, has_evidence| has_evidence)
    }

    /// Checks that exactly the acknowledged calls are applied, once on each leg.
    pub fn check_against_acknowledgements(&self) -> Result<(), String> {
        self.check_deltas(|call, _| call.is_accepted)
    }

    /// Asserts that no call was lost or duplicated, and that the sync made no correction.
    #[track_caller]
    pub fn assert_exact(&self) {
        assert_eq!(self.billed.corrected, "");
        self.assert_exact_in_redis();
        self.check_billed_entries(|call, _| call.is_accepted, |call| call.is_accepted)
            .unwrap();
    }

    /// Like `assert_exact`, for a run in which the server lost unacknowledged calls that the sync
    /// had already read. SQL may contain such a call although its retry was rejected.
    #[track_caller]
    pub fn assert_exact_except_unacknowledged_entries(&self) {
        self.assert_exact_in_redis();
        self.check_billed_entries(
            |call, _| call.is_accepted,
            |call| call.is_accepted || call.hit_fault,
        )
        .unwrap();
    }

    #[track_caller]
    fn assert_exact_in_redis(&self) {
        self.check_against_acknowledgements()
            .and(self.check_against_evidence())
            .unwrap();
        for (call, has_evidence) in self
            .calls
            .iter()
            .filter(|(call, _)| call.evidence != Evidence::Unavailable)
        {
            assert_eq!(call.is_accepted, *has_evidence, "{}", call.line);
        }
        assert!(
            self.calls.iter().any(|(call, _)| !call.is_accepted),
            "no call was rejected"
        );
        assert_eq!((self.leaked_hold_count, self.has_lost_message), (0, false));
    }

    /// Calls in SQL always count, because the sync restores those that a fault removed from Redis.
    fn check_deltas(&self, is_counted: impl Fn(&Call, bool) -> bool) -> Result<(), String> {
        let mut expected_deltas = BTreeMap::<_, i64>::new();
        for (call, has_evidence) in &self.calls {
            for (key, change) in &call.changes {
                let entry_key = call
                    .get_entry_kind()
                    .map(|kind| [key, kind, &call.id].map(String::from));
                let is_billed =
                    entry_key.is_some_and(|entry_key| self.billed.amounts.contains_key(&entry_key));
                if is_billed || is_counted(call, *has_evidence) {
                    *expected_deltas.entry(key).or_default() += change;
                }
            }
        }
        for (key, actual) in &self.deltas {
            let expected = expected_deltas.get(key).copied().unwrap_or(0);
            if *actual != expected {
                return Err(format!("{key} changed by {actual}, expected {expected}"));
            }
        }
        Ok(())
    }

    fn check_billed_entries(
        &self,
        is_required: impl Fn(&Call, bool) -> bool,
        is_allowed: impl Fn(&Call) -> bool,
    ) -> Result<(), String> {
        let mut unmatched = self.billed.amounts.clone();
        for (call, has_evidence) in &self.calls {
            let Some(kind) = call.get_entry_kind() else {
                continue;
            };
            for (account, change) in &call.changes {
                match unmatched.remove(&[account, kind, &call.id].map(String::from)) {
                    Some(amount) if amount == -change && is_allowed(call) => {}
                    None if !is_required(call, *has_evidence) => {}
                    billed => {
                        return Err(format!("SQL has {billed:?} of {account}: {}", call.line));
                    }
                }
            }
        }
        unmatched.pop_first().map_or(Ok(()), |entry_key| {
            Err(format!("SQL entry {entry_key:?} matches no call"))
        })
    }
}

/// A correction can raise a plan's usage above its total. That excess is not debt, so the balance
/// excludes it.
fn get_plan_overrun(show_reply: &str) -> i64 {
    let plan = format!("name plan total {OPENING_BALANCE} used ");
    let (_, rest) = show_reply.split_once(&plan).expect(show_reply);
    let (used, _) = rest.split_once(' ').unwrap();
    (used.parse::<i64>().unwrap() - OPENING_BALANCE).max(0)
}

fn check_inboxes(
    messages: &[Message],
    query: &mut impl FnMut(&str) -> String,
) -> Result<(), String> {
    for inbox in (0..TENANT_COUNT).map(|tenant| format_key(tenant, "inbox")) {
        let mut conversations = BTreeMap::<_, Vec<_>>::new();
        for message in messages.iter().filter(|message| message.inbox == inbox) {
            conversations
                .entry(&message.conversation)
                .or_default()
                .push(message);
        }
        let (mut list, mut total) = (Vec::new(), 0);
        for (name, messages) in conversations {
            let seqs = |is_read| {
                messages
                    .iter()
                    .filter(move |m| m.is_read == is_read)
                    .map(|m| m.seq)
            };
            let Some(last) = seqs(false).max() else {
                continue;
            };
            let is_unread = |seq: &_| seqs(true).all(|read| read < *seq);
            let unread = seqs(false).filter(is_unread).collect::<BTreeSet<_>>().len();
            list.extend((unread > 0).then(|| format!("{name} {unread} {last}")));
            total += unread;
        }
        let actual = ["LIST", "GET"].map(|command| query(&format!("UNREAD.{command} {inbox}")));
        if actual != [list.join(" "), total.to_string()] {
            return Err(format!("{inbox} has {actual:?}, expected {list:?}"));
        }
    }
    Ok(())
}
