//! `CHARGE`, `REMAINDECR`, `SETTLE` and `REFUND` on one account.

use super::request::{LegResult, Request};
use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::transaction::NewUsage;
use crate::account::types::SpendKind;
use crate::account::types::idempotency::{
    Allocation, DEBT_SERIAL, IdempotencyRecord, Placement, RecordHeader, RefundState,
};
use crate::protocol::EntryKind;
use crate::{Amount, RejectionReason, Result};

pub(super) fn charge(
    request: &Request,
    account: &Account,
    cost: Amount,
    builder: &mut ChangeBuilder,
) -> Result<LegResult> {
    let available = account.get_available(request.context.now, request.scope);
    if cost > Amount::ZERO && available < cost.to_i128() {
        return LegResult::insufficient_balance(available);
    }
    if cost == Amount::ZERO && request.kind == SpendKind::Debit {
        // A debit's reply has no status, so a debt of 1 or 2 would look like a rejection.
        return LegResult::accept(available.max(0));
    }

    let usage = NewUsage {
        amount: cost,
        scope: request.scope,
        hold: None,
        time: None,
    };
    let header = || request.entry_header(EntryKind::Charge, cost.get());
    let settlement = account.add_usage(&usage, header, request.context, builder)?;
    store_record(request, account, cost, settlement.placement, builder);
    LegResult::accept(available - cost.to_i128())
}

pub(super) fn settle(
    request: &Request,
    account: &Account,
    cost: Amount,
    builder: &mut ChangeBuilder,
) -> Result<LegResult> {
    let hold = request.find_hold(account);
    let kind = if hold.is_some() {
        EntryKind::SettleHold
    } else {
        EntryKind::Settle
    };
    let usage = NewUsage {
        amount: cost,
        scope: request.scope,
        hold: hold.as_ref(),
        time: request.time,
    };
    let header = || request.entry_header(kind, cost.get());
    let settlement = account.add_usage(&usage, header, request.context, builder)?;
    if let Some(digest) = request.digest.filter(|_| hold.is_some()) {
        builder.push(&Operation::Release(digest));
    }
    store_record(request, account, cost, settlement.placement, builder);
    Ok(LegResult::Settled {
        has_new_debt: settlement.has_new_debt,
        is_time_too_old: settlement.is_time_too_old,
    })
}

pub(super) fn refund(
    request: &Request,
    account: &Account,
    amount: Amount,
    builder: &mut ChangeBuilder,
) -> Result<LegResult> {
    const UNKNOWN_ID: Result<LegResult> = Ok(LegResult::Rejected(RejectionReason::UnknownId));
    let Some(mut record) = request.find_record(account) else {
        return UNKNOWN_ID;
    };
    let has_grant = |Allocation { serial, .. }: &Allocation| {
        *serial == DEBT_SERIAL || account.grants.with_serial(*serial).is_some()
    };
    let placement = record.get_placement();
    let Some(placement) = placement.filter(|found| found.allocations.iter().all(has_grant)) else {
        return UNKNOWN_ID;
    };
    if amount > record.charged.amount {
        return LegResult::insufficient_balance(record.charged.amount.to_i128());
    }

    let header = request.entry_header(EntryKind::Refund, -amount.get());
    account.transact(request.context, builder, |transaction| {
        transaction.refund(&placement, amount, header)
    })?;
    record.header.deadline = record.header.deadline.max(request.record_deadline(account));
    record.refund = RefundState::Refunded(request.fingerprint(amount));
    builder.push_id_record(&record);
    Ok(LegResult::Applied)
}

#[inline(always)]
fn store_record(
    request: &Request,
    account: &Account,
    cost: Amount,
    placement: Placement,
    builder: &mut ChangeBuilder,
) {
    if let Some(id) = request.digest {
        builder.push_id_record(&IdempotencyRecord {
            header: RecordHeader {
                id,
                deadline: request.record_deadline(account),
            },
            is_settlement: request.kind == SpendKind::Settle,
            charged: request.fingerprint(cost),
            refund: RefundState::new(placement, cost),
        });
    }
}
