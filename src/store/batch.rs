//! Batches of charges or settlements. Each item is decided like a separate call, and sees the
//! effects of earlier items.

use std::cell::Cell;

use quota_core::account::{Account, ChangeBuilder, Decision, Labels, Leg, Request, SpendKind};
use quota_core::protocol::MAX_BATCH_REPLAY_STEPS;
use quota_core::time::Millis;
use quota_core::{Amount, Error, Outcome, Result};

use super::account;
use super::account_value::AccountValue;
use crate::server::{Call, Event, Key, Write};
use crate::stats;

const STATUS_CONFLICT: i64 = -4;
/// Earlier items are already applied, so an overflow cannot fail the whole batch.
const STATUS_OVERFLOW: i64 = -5;
/// The item was not tried, because earlier items exceeded `MAX_BATCH_REPLAY_STEPS`.
const STATUS_DEFERRED: i64 = -6;

/// One item of a batch, excluding its key.
pub struct Item<'a> {
    pub amount: Amount,
    pub id: &'a [u8],
    pub labels: Option<Labels<'a>>,
}

/// Decides and commits `items`, and returns a status and a value for each.
pub fn spend(
    call: &mut Call<Write>,
    event: &'static Event,
    kind: SpendKind,
    items: &[Item],
) -> Result<Vec<(i64, i64)>> {
    // A key of the wrong type fails the whole batch, so check all keys before applying any item.
    for key in call.keys() {
        // The replays of earlier calls do not count toward the limit.
        account::get(key)?.map(Account::take_replay_steps);
    }

    let now = call.now();
    let replay_steps = Cell::new(0);
    let mut results = vec![(STATUS_DEFERRED, 0); items.len()];
    call.commit_batch::<AccountValue, _>(
        event,
        |index, key, builder| {
            let item = items.get(index)?;
            (replay_steps.get() <= MAX_BATCH_REPLAY_STEPS)
                .then(|| decide(key, kind, item, now, builder))
        },
        |index, key, decision| {
            if let Some((decision, result)) = decision.zip(results.get_mut(index)) {
                *result = get_status_and_value(&decision, key);
                // Only a settlement edits the history, and so causes repeated replays.
                if kind == SpendKind::Settle
                    && let Ok(Some(account)) = account::get(key)
                {
                    replay_steps.update(|steps| steps.saturating_add(account.take_replay_steps()));
                }
            }
        },
    );
    Ok(results)
}

#[inline]
fn decide(
    key: &Key,
    kind: SpendKind,
    item: &Item,
    now: Millis,
    builder: &mut ChangeBuilder,
) -> Result<Decision> {
    let legs = [Leg {
        name: key.name(),
        account: account::get(key)?,
        amount: item.amount,
    }];
    let request = Request::new(kind, item.id, &legs, account::new_request_context(now))
        .with_labels(item.labels);
    let decision = request
        .decide(builder)
        .inspect_err(|error| stats::record_outcome(&Err(*error)))?;
    stats::record_outcome(&Ok(decision.outcome));
    account::record_decision(kind, &decision, |_| Ok(key))?;
    Ok(decision)
}

#[inline]
fn get_status_and_value(decision: &Result<Decision>, key: &Key) -> (i64, i64) {
    match decision {
        Ok(decision) => match decision.outcome {
            Outcome::Rejected { reason, .. } => reason.code_and_value(),
            outcome => (
                (outcome == Outcome::Repeated).into(),
                account::get_value(decision, 0, key),
            ),
        },
        Err(Error::Conflict(_)) => (STATUS_CONFLICT, 0),
        Err(_) => (STATUS_OVERFLOW, 0),
    }
}
