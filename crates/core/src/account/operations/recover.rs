//! What the sync restores beside grants: settings and idempotency records.

use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::types::idempotency::{
    Allocation, Allocations, DEBT_SERIAL, IdDigest, IdempotencyRecord, RecordHeader, RefundState,
    RequestFingerprint,
};
use crate::account::types::{RequestContext, Settings};
use crate::protocol::{PartRow, Thresholds};
use crate::time::{Millis, Seconds};
use crate::{Amount, Result};

#[derive(Default)]
pub struct Recovery<'a> {
    pub settings: Option<RecoveredSettings>,
    pub alerts: Option<Thresholds>,
    /// The general credit that has expired since SQL last heard of an account that is recreated.
    pub expired_credit: Amount,
    pub requests: Vec<RecoveredRequest<'a>>,
    /// The grants of a closed account, which an old dump has brought back.
    pub deleted_grants: Vec<&'a [u8]>,
    /// Closes the account without an entry, unless any entry stays unacknowledged.
    pub closes_if_drained: bool,
}

#[derive(Clone, Copy)]
pub struct RecoveredSettings {
    pub id_retention: Seconds,
    pub idle_timeout: Option<Seconds>,
    pub is_loaded: bool,
    pub changed_ms: Millis,
}

/// A charge or settlement that SQL has stored.
pub struct RecoveredRequest<'a> {
    pub id: IdDigest,
    /// The time of its refund, or else its own.
    pub time: Millis,
    pub amount: Amount,
    pub is_refunded: bool,
    pub parts: Vec<PartRow<'a>>,
}

impl Recovery<'_> {
    pub fn is_empty(&self) -> bool {
        self.settings.is_none()
            && self.alerts.is_none()
            && self.requests.is_empty()
            && self.deleted_grants.is_empty()
            && !self.closes_if_drained
    }

    /// `serials` has the grants that the same change corrects or creates, by name.
    pub(super) fn push_operations(
        &self,
        account: &Account,
        mut serials: Vec<(&[u8], u32)>,
        now: Millis,
        builder: &mut ChangeBuilder,
    ) {
        let mut settings = account.settings;
        // A client may have changed the settings since the sync read them.
        let old_changed_ms = account.get_settings_changed_ms();
        let is_stale = (self.settings).is_some_and(|new| new.changed_ms < old_changed_ms);
        if let Some(RecoveredSettings {
            id_retention,
            idle_timeout,
            is_loaded,
            changed_ms,
        }) = self.settings.filter(|_| !is_stale)
        {
            if changed_ms != old_changed_ms {
                builder.push(&Operation::SettingsChanged(changed_ms));
            }
            settings = Settings {
                id_retention,
                idle_timeout,
                is_loaded,
                ..settings
            };
            if settings != account.settings {
                builder.push(&Operation::RaiseFloor(account.get_window_start(now)));
                builder.push(&Operation::settings(settings));
            }
        }

        if let Some(alerts) = &self.alerts
            && !is_stale
            && *alerts != account.get_alerts().copied().unwrap_or_default()
        {
            builder.push(&Operation::alerts(alerts));
        }

        serials.sort_unstable();
        let find_serial = |name: &[u8]| match serials.binary_search_by_key(&name, |(name, _)| name)
        {
            Ok(index) => serials.get(index).map(|(_, serial)| *serial),
            Err(_) => account.find_grant(name, now).map(|grant| grant.serial),
        };
        let time = account.clock.monotonic_ms(now);
        for request in &self.requests {
            let id = request.id;
            let deadline = settings
                .id_retention
                .after(request.time.saturating_add(account.clock.regression_ms));
            let is_up_to_date = |record: IdempotencyRecord| match record.refund {
                RefundState::Refunded(_) => true,
                _ if request.is_refunded || record.charged.amount != request.amount => false,
                RefundState::Refundable(old) if record.charged.is_recovered() => {
                    old == request.to_allocations(find_serial)
                }
                _ => true,
            };
            if deadline <= time || account.ids.find(id, time).is_some_and(is_up_to_date) {
                continue;
            }
            if account
                .holds
                .as_ref()
                .is_some_and(|holds| holds.contains(id, time))
            {
                builder.push(&Operation::Release(id));
            }
            let charged = RequestFingerprint::recovered(request.amount);
            builder.push_id_record(&IdempotencyRecord {
                header: RecordHeader { id, deadline },
                is_settlement: false,
                charged,
                refund: if request.is_refunded {
                    RefundState::Refunded(charged)
                } else {
                    RefundState::Refundable(request.to_allocations(find_serial))
                },
            });
        }
    }
}

impl RecoveredRequest<'_> {
    /// What no grant of the account covers counts as debt, so a refund lowers the latest usage.
    fn to_allocations(&self, find_serial: impl Fn(&[u8]) -> Option<u32>) -> Allocations {
        let mut allocations = Allocations::new();
        let mut remaining = self.amount;
        for part in self.parts.iter().filter(|part| part.amount > 0) {
            let amount = remaining.capped_at(part.amount.into());
            if let Some(serial) = find_serial(part.grant).filter(|_| amount > Amount::ZERO) {
                allocations.push(Allocation {
                    serial,
                    period: part.period,
                    amount,
                });
                remaining = remaining.saturating_sub(amount);
            }
        }
        if remaining > Amount::ZERO {
            allocations.push(Allocation {
                serial: DEBT_SERIAL,
                period: 0,
                amount: remaining,
            });
        }
        allocations
    }
}

impl Account {
    pub(super) fn delete_grants(
        &self,
        names: &[&[u8]],
        context: RequestContext,
        builder: &mut ChangeBuilder,
    ) -> Result<()> {
        self.transact(context, builder, |transaction| {
            transaction.restart_history();
            Ok(())
        })?;
        let grants = names.iter().filter_map(|name| self.grants.with_name(name));
        builder.push_all(grants.map(|grant| Operation::PurgeGrant(grant.serial)));
        Ok(())
    }
}
