//! Adds usage to an account, without a working copy if one grant's `used` is all that changes.
//!
//! That is most charges and settlements, and saves about 6% of their instructions. A debug build
//! also runs the transaction, and checks that it appends the same bytes.

use super::journal::{ChangeWriter, EntryHeader};
use super::usage::{NewUsage, Settlement};
use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::state::grant::{Grant, GrantState};
use crate::account::state::grant_set::GrantSet;
use crate::account::types::RequestContext;
use crate::account::types::entry::EntryPart;
use crate::account::types::idempotency::{Allocation, IntervalAmount};
use crate::codec::encode_to_buffer;
use crate::time::Millis;
use crate::{Amount, Result};

impl Account {
    /// Appends a write that adds `usage`, whose entry has the header that `create_header` returns.
    #[inline(always)]
    pub(in crate::account) fn add_usage<'h>(
        &self,
        usage: &NewUsage,
        create_header: impl Fn() -> EntryHeader<'h>,
        context: RequestContext,
        builder: &mut ChangeBuilder,
    ) -> Result<Settlement> {
        let Some(payer) = self.find_sole_payer(usage, context.now) else {
            return self.transact_usage(usage, create_header(), context, builder);
        };
        let start = builder.len();
        let settlement = self.bill_sole_payer(payer, usage, create_header(), context, builder);
        if cfg!(debug_assertions) {
            let mut expected = ChangeBuilder::new();
            let expected_start = expected.len();
            let result = self.transact_usage(usage, create_header(), context, &mut expected);
            assert!(result.is_ok_and(
                |expected| *encode_to_buffer(&expected) == *encode_to_buffer(&settlement)
            ));
            assert_eq!(builder.get_from(start), expected.get_from(expected_start));
        }
        Ok(settlement)
    }

    #[inline(never)]
    fn transact_usage(
        &self,
        usage: &NewUsage,
        header: EntryHeader,
        context: RequestContext,
        builder: &mut ChangeBuilder,
    ) -> Result<Settlement> {
        self.transact(context, builder, |transaction| {
            transaction.add_usage(usage, header)
        })
    }

    /// Returns the first grant in consumption order, if it covers `usage` in its stored period and
    /// the account has no debt, and no boundary or alert threshold to cross.
    #[inline(always)]
    fn find_sole_payer(&self, usage: &NewUsage, now: Millis) -> Option<&Grant> {
        let GrantSet::Inline(grants) = &self.grants else {
            return None;
        };
        if self.uses_v1_rules
            || usage.amount == Amount::ZERO
            || !self.is_in_current_interval(usage, now)
        {
            return None;
        }
        let (written, time) = (self.clock.last_write(), self.clock.calendar_seconds(now));
        let mut first: Option<(_, &Grant, GrantState)> = None;
        let mut balance = 0;
        for grant in grants {
            let state = grant.state(written);
            if grant.next_change(&state) <= time || grant.has_pending_transfer(written) {
                return None;
            }
            let scope = grant.scope_id();
            if scope.is_general() {
                balance += grant.credit(&state);
            }
            if grant.credit(&state) > 0 && (scope.is_general() || scope == usage.scope) {
                let key = (scope.is_general(), grant.rank(&state));
                if first.is_none_or(|(other_key, other, _)| {
                    (key, &*grant.name) < (other_key, &*other.name)
                }) {
                    first = Some((key, grant, state));
                }
            }
        }
        let (_, grant, state) = first?;
        let is_covered = grant.credit(&state) >= usage.amount.to_i128()
            && state.used.checked_add(usage.amount.get()).is_some();
        let spent = balance - usage.amount.to_i128()..balance;
        let may_alert = (self.get_alerts()).is_some_and(|alerts| {
            alerts
                .iter()
                .any(|alert| spent.contains(&i128::from(*alert)))
        });
        (is_covered && !may_alert && state == grant.stored_state()).then_some(grant)
    }

    #[inline(always)]
    fn is_in_current_interval(&self, usage: &NewUsage, now: Millis) -> bool {
        let history = &self.history;
        history.has_begun()
            && !usage.has_hold_before(history.number())
            && (usage.time)
                .is_none_or(|time| time > history.start().max(self.get_window_start(now)))
    }

    #[inline(always)]
    fn bill_sole_payer(
        &self,
        grant: &Grant,
        usage: &NewUsage,
        header: EntryHeader,
        context: RequestContext,
        builder: &mut ChangeBuilder,
    ) -> Settlement {
        let (serial, period) = (grant.serial, grant.stored_state().period.start);
        let amount = usage.amount;
        builder.push(&Operation::Tick(context.now));
        if self.has_journal() {
            let part = EntryPart {
                grant: &grant.name,
                period,
                amount: amount.get(),
            };
            ChangeWriter::new(self, context, builder).push_entry(header, [part].into_iter());
        }
        builder.push(&Operation::Consume {
            serial,
            amount: amount.get().cast_unsigned(),
        });
        let mut placement = self.create_placement(usage.scope);
        if !placement.scope.is_general() {
            builder.push(&Operation::AddScopedUsage {
                scope: placement.scope,
                amount: amount.get(),
            });
        }
        placement.allocations.push(Allocation {
            serial,
            period,
            amount,
        });
        let interval = self.history.number();
        placement.amounts.push(IntervalAmount { interval, amount });
        Settlement {
            placement,
            has_new_debt: false,
            is_time_too_old: false,
        }
    }
}
