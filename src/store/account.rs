//! Reads and updates the accounts that are a call's keys.

use quota_core::account::{
    Account, Change, ChangeBuilder, Decision, Labels, Leg, Request, RequestContext, SpendKind,
};
use quota_core::time::Millis;
use quota_core::{Amount, Outcome, RejectionReason, Result, Values};
use smallvec::SmallVec;

use super::account_value::AccountValue;
use super::reconcile_hints::{self, HintReason};
use crate::server::{self, Access, Call, Event, Key, Reply, Write};
use crate::stats;

/// The arguments of a spending command, excluding its keys.
pub struct SpendArguments<'a> {
    pub kind: SpendKind,
    /// One amount per key.
    pub amounts: SmallVec<Amount, 4>,
    pub id: &'a [u8],
    pub labels: Option<Labels<'a>>,
}

/// Returns the account at `key`, or `None` if it is missing or closed.
#[inline]
pub fn get<'k>(key: &'k Key) -> Result<Option<&'k Account>> {
    Ok(get_stored(key)?.filter(|account| !account.is_closed()))
}

/// Like `get`, but also returns a closed account, whose entries are pending.
#[inline]
pub fn get_stored<'k>(key: &'k Key) -> Result<Option<&'k Account>> {
    Ok(key.value::<AccountValue>()?.map(|value| &value.account))
}

/// Returns the available credit of the call's first account, or `None` if it is missing.
pub fn get_available(call: &Call<impl Access>) -> Result<Option<i64>> {
    Ok(get(call.key(0)?)?.map(|account| account.available(call.now())))
}

/// Commits the change that `decide` builds for the call's only account, which may be closed. Deletes
/// the key if that leaves a closed account without entries.
pub fn update<T>(
    call: &mut Call<Write>,
    event: &'static Event,
    decide: impl FnOnce(Option<&Account>, RequestContext, &mut ChangeBuilder) -> Result<T>,
) -> Result<T> {
    let mut builder = ChangeBuilder::new();
    let decision = decide(
        get_stored(call.key(0)?)?,
        new_request_context(call.now()),
        &mut builder,
    )?;
    commit(call, &mut builder, event)?;
    let is_drained = |account: &Account| account.is_closed() && account.entry_count() == 0;
    if get_stored(call.key(0)?)?.is_some_and(is_drained) {
        call.delete_first_key()?;
    }
    Ok(decision)
}

/// Decides and commits a spending request. `reply` receives the outcome and each account's
/// resulting available credit.
#[inline(always)]
pub fn spend(
    call: &mut Call<Write>,
    event: &'static Event,
    request: &SpendArguments,
    reply: impl FnOnce(Reply, Outcome, &[i64]),
) -> Result<()> {
    let kind = request.kind;
    let mut builder = ChangeBuilder::new();
    let mut legs = SmallVec::<Leg, 4>::new();
    for (key, amount) in call.keys().iter().zip(&request.amounts) {
        legs.push(Leg {
            name: key.name(),
            account: get(key)?,
            amount: *amount,
        });
    }
    let decision = Request::new(kind, request.id, &legs, new_request_context(call.now()))
        .with_labels(request.labels)
        .decide(&mut builder);
    drop(legs);
    let decision = decision.as_ref().map_err(|error| *error);
    // Increasing a hold replies as a retry does, but counts as applied instead of as a replay.
    call.record_outcome(&decision.map(|decision| {
        if builder.is_empty() {
            decision.outcome
        } else {
            Outcome::Done
        }
    }));
    let decision = decision?;
    record_decision(kind, decision, |leg| call.key(leg))?;
    commit(call, &mut builder, event)?;
    let mut values = Values::new();
    if !matches!(decision.outcome, Outcome::Rejected { .. }) {
        for (index, key) in call.keys().iter().enumerate() {
            values.push(get_value(decision, index, key));
        }
    }
    if matches!(kind, SpendKind::ReserveUpTo(_)) {
        for ((key, held), requested) in call.keys().iter().zip(&values).zip(&request.amounts) {
            if *held < requested.get() {
                add_reconcile_hint(key, HintReason::Read)?;
            }
        }
    }
    reply(call.reply(), decision.outcome, &values);
    Ok(())
}

/// Returns the reply value of leg `index`, whose `key` has the change applied.
#[inline(always)]
pub fn get_value(decision: &Decision, index: usize, key: &Key) -> i64 {
    decision.get_known_value(index).unwrap_or_else(|| {
        let account = get(key).ok().flatten();
        account.map_or(0, |account| decision.get_value(index, account))
    })
}

/// Updates the settlement counters, and adds a reconcile hint if the balance was insufficient.
#[inline(always)]
pub fn record_decision<'k>(
    kind: SpendKind,
    decision: &Decision,
    key: impl FnOnce(usize) -> Result<&'k Key<'k>>,
) -> Result<()> {
    match (kind, decision.outcome) {
        (SpendKind::Settle, Outcome::Done) => {
            stats::SETTLED_INTO_DEBT.add(decision.legs_with_new_debt);
            stats::SETTLED_TOO_LATE.add(decision.is_time_too_old.into());
            stats::SETTLED_WITHOUT_HOLD.add((!decision.had_hold).into());
        }
        (SpendKind::Refund, _) => {}
        (
            _,
            Outcome::Rejected {
                leg,
                reason: RejectionReason::InsufficientBalance(_),
            },
        ) => add_reconcile_hint(key(leg)?, HintReason::Rejected)?,
        _ => {}
    }
    Ok(())
}

/// Asks the sync to reconcile the account. The sync manages only accounts with a journal.
pub fn add_reconcile_hint(key: &Key, reason: HintReason) -> Result<()> {
    if get(key)?.is_some_and(Account::has_journal) {
        reconcile_hints::add(key, reason);
    }
    Ok(())
}

/// Validates and commits a serialized change from a primary, an AOF or a migration.
pub fn apply(call: &mut Call<Write>, event: &'static Event, bytes: &[u8]) -> Result<()> {
    let change = {
        let accounts: SmallVec<_, 4> = call.keys().iter().map(get_stored).collect::<Result<_>>()?;
        Change::validate(bytes, accounts)?
    };
    call.commit_change::<AccountValue>(change, event)
}

#[inline]
fn commit(
    call: &mut Call<Write>,
    builder: &mut ChangeBuilder,
    event: &'static Event,
) -> Result<()> {
    if builder.is_empty() {
        Ok(())
    } else {
        call.commit_change::<AccountValue>(builder.finish(), event)
    }
}

pub fn new_request_context(now: Millis) -> RequestContext {
    RequestContext {
        now,
        nonce: server::generate_nonce(),
    }
}
