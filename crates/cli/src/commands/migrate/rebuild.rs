//! Builds an account in memory with the module's own rules, by replaying a history that ends in the
//! state of a legacy balance. Commands take whole seconds, so each is backdated to make its
//! deadline exact.

use anyhow::{Context, Result, ensure};
use quota_core::account::{
    self, Account, ChangeBuilder, GrantSpec, Leg, OpenOptions, Request, RequestContext, SpendKind,
};
use quota_core::time::{self, Millis, Seconds, ZonedTime};
use quota_core::{Amount, Outcome};

/// A legacy balance, and the state to migrate with it.
pub struct LegacyBalance<'a> {
    pub name: &'a [u8],
    pub grant: &'a [u8],
    pub total: Option<Amount>,
    pub journal: bool,
    pub holds: &'a [NamedHold],
    pub settlements: &'a [Settlement<'a>],
}

pub struct NamedHold {
    pub id: Vec<u8>,
    pub amount: Amount,
    pub deadline: Millis,
}

#[derive(Clone)]
pub struct Settlement<'a> {
    pub id: &'a [u8],
    /// Each balance with its cost.
    pub legs: Vec<(&'a [u8], Amount)>,
    pub expires: Millis,
}

impl LegacyBalance<'_> {
    pub fn build_account(
        &self,
        balance: i64,
        expires: Option<Millis>,
        now: Millis,
    ) -> Result<Account> {
        let mut account = Account::default();
        let options = OpenOptions {
            journal: self.journal,
            ..OpenOptions::default()
        };
        // Settlements are backdated by up to a second.
        let context = create_context(now - 1000);
        let grant = self.build_grant_spec(balance, expires)?;
        apply_change(&mut account, |_, builder| {
            account::open(None, &options, context, builder)
        })?;
        apply_change(&mut account, |account, builder| {
            account.grant(&grant, context, builder)
        })?;
        for NamedHold {
            id,
            amount,
            deadline,
        } in self.holds
        {
            apply_change(&mut account, |account, builder| {
                account.import_hold(id, *amount, *deadline, context, builder)
            })?;
        }
        self.restore_settlements(&mut account, now)?;
        // The balance had paid these settlements, so the journal must not bill them.
        if let Some(cursor) = account.entries().last().map(|entry| entry.cursor) {
            apply_change(&mut account, |account, builder| {
                account.acknowledge(cursor, create_context(now), builder)
            })?;
        }

        // With a journal, a TTL could lose entries. IDLE waits for them.
        let idle = expires
            .filter(|_| self.journal)
            .map(|expires| backdate(expires, now).1);
        let options = OpenOptions {
            id_retention: Some(Seconds::HOUR),
            idle_timeout: Some(idle),
            ..options
        };
        update_options(&mut account, &options, now)?;
        Ok(account)
    }

    /// The grant as it was before the settlements.
    fn build_grant_spec(&self, balance: i64, expires: Option<Millis>) -> Result<GrantSpec<'_>> {
        let total = self.total.or(Amount::new(balance)).unwrap_or_default();
        let legs = self
            .settlements
            .iter()
            .flat_map(|settlement| &settlement.legs);
        let costs = legs
            .filter(|(name, _)| *name == self.name)
            .map(|(_, cost)| cost.to_i128());
        let used = total.to_i128() - i128::from(balance) - costs.sum::<i128>();
        // Without the real total, a later load that upserted it would create credit.
        let version = self.total.map_or(Amount::MAX, |_| Amount::ZERO);
        Ok(GrantSpec {
            used: Some(
                used.try_into()
                    .ok()
                    .context("its sums do not fit in 64 bits")?,
            ),
            until: expires
                .filter(|_| !self.journal)
                .map(|at| ZonedTime::from_unix(time::unix(at.saturating_add(999)))),
            version,
            ..GrantSpec::new(self.grant, total)
        })
    }

    fn restore_settlements(&self, account: &mut Account, now: Millis) -> Result<()> {
        for (now, seconds, settlement) in
            schedule_items(self.settlements, |settlement| settlement.expires, now)
        {
            let options = OpenOptions {
                id_retention: Some(seconds),
                ..OpenOptions::default()
            };
            update_options(account, &options, now)?;
            self.spend(
                account,
                SpendKind::Settle,
                settlement.id,
                now,
                &settlement.legs,
            )?;
        }
        Ok(())
    }

    /// Applies this account's leg of a request, with empty accounts for the other legs.
    fn spend(
        &self,
        account: &mut Account,
        kind: SpendKind,
        id: &[u8],
        now: Millis,
        amounts: &[(&[u8], Amount)],
    ) -> Result<()> {
        let decision = apply_change(account, |account, builder| {
            let other = Account::default();
            let leg = |&(name, amount)| Leg {
                name,
                amount,
                account: Some(if name == self.name { account } else { &other }),
            };
            let mut legs: Vec<_> = amounts.iter().map(leg).collect();
            legs.sort_by_key(|leg| leg.name != self.name);
            Request::new(kind, id, &legs, create_context(now)).decide(builder)
        })?;
        ensure!(
            decision.outcome == Outcome::Done,
            "{} does not fit",
            id.escape_ascii()
        );
        Ok(())
    }
}

/// The nonce only has to distinguish this incarnation from earlier ones under the same key.
fn create_context(now: Millis) -> RequestContext {
    RequestContext {
        now,
        nonce: now.unsigned_abs().into(),
    }
}

fn update_options(account: &mut Account, options: &OpenOptions, now: Millis) -> Result<Outcome> {
    apply_change(account, |account, builder| {
        account::open(Some(account), options, create_context(now), builder)
    })
}

/// Applies the change that `decide` builds for its first account.
fn apply_change<T>(
    account: &mut Account,
    decide: impl FnOnce(&Account, &mut ChangeBuilder) -> quota_core::Result<T>,
) -> Result<T> {
    let mut builder = ChangeBuilder::new();
    let decision = decide(account, &mut builder)?;
    builder.finish().apply_next(account);
    Ok(decision)
}

/// Backdates each item and sorts by time, so that the account's clock is monotonic.
fn schedule_items<T>(
    items: &[T],
    deadline: impl Fn(&T) -> Millis,
    latest: Millis,
) -> Vec<(Millis, Seconds, &T)> {
    let date = |item| {
        let (start, seconds) = backdate(deadline(item), latest);
        (start, seconds, item)
    };
    let mut items: Vec<_> = items.iter().map(date).collect();
    items.sort_by_key(|(start, ..)| *start);
    items
}

/// Returns a start time within the second before `latest`, and the TTL from then to `deadline`,
/// capped at the maximum TTL.
fn backdate(deadline: Millis, latest: Millis) -> (Millis, Seconds) {
    let remaining_ms = deadline
        .saturating_sub(latest)
        .clamp(1, Seconds::MAX * 1000);
    let seconds = Seconds::new((remaining_ms + 999) / 1000).unwrap_or(Seconds::HOUR);
    (latest + remaining_ms - seconds.get() * 1000, seconds)
}
