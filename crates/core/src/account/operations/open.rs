//! `OPEN` and `LOAD`, which create accounts, and `CLOSE`.

use super::grant::GrantSpec;
use crate::account::format::change::ChangeBuilder;
use crate::account::format::operation::Operation;
use crate::account::state::account::Account;
use crate::account::types::RequestContext;
use crate::account::types::{Journaling, Settings};
use crate::protocol::Thresholds;
use crate::time::{self, Millis, Seconds};
use crate::{Amount, Error, Outcome, Result};

/// The name of the grant that `LOAD` creates.
pub const LOADED_GRANT: &[u8] = b"quota";

/// The options of `OPEN`. Omitted options keep their current values.
#[derive(Clone, Copy, Default)]
pub struct OpenOptions {
    pub journal: bool,
    pub id_retention: Option<Seconds>,
    /// `Some(None)` disables the timeout.
    pub idle_timeout: Option<Option<Seconds>>,
    pub alerts: Option<Thresholds>,
}

/// The arguments of `LOAD`: a row of the user's table, and settings.
#[derive(Clone, Copy, Default)]
pub struct LoadOptions {
    pub total: i64,
    pub used: i64,
    pub id_retention: Option<Seconds>,
    pub idle_timeout: Option<Option<Seconds>>,
    pub alerts: Option<Thresholds>,
}

/// Builds the change that creates an account, or updates the settings of `account`.
pub fn open(
    account: Option<&Account>,
    options: &OpenOptions,
    context: RequestContext,
    builder: &mut ChangeBuilder,
) -> Result<Outcome> {
    let closed = account.filter(|account| account.is_closed());
    let account = account.filter(|_| closed.is_none());
    let old = account.map(|account| account.settings).unwrap_or_default();
    let new = Settings {
        journaling: match (old.journaling, account) {
            (Journaling::Off, None) if options.journal => Journaling::Always,
            (Journaling::Off, Some(_)) if options.journal => Journaling::EnabledLater,
            (journaling, _) => journaling,
        },
        id_retention: options.id_retention.unwrap_or(old.id_retention),
        idle_timeout: options.idle_timeout.unwrap_or(old.idle_timeout),
        ..old
    };
    let old_alerts = account.and_then(Account::get_alerts).copied();
    let new_alerts = (options.alerts).filter(|alerts| *alerts != old_alerts.unwrap_or_default());
    if account.is_some() && new == old && new_alerts.is_none() {
        return Ok(Outcome::Repeated);
    }

    if let Some(account) = account {
        account.transact(context, builder, |_| Ok(()))?;
        if new.id_retention.get() > old.id_retention.get() {
            // A longer window must not move the start of the history back.
            builder.push(&Operation::RaiseFloor(
                account.get_window_start(context.now),
            ));
        }
        builder.push(&Operation::settings(new));
        if account.has_journal() {
            let next_ms = account.get_settings_changed_ms().saturating_add(1);
            builder.push(&Operation::SettingsChanged(context.now.max(next_ms)));
        }
    } else {
        create(new, closed, context.now, builder);
    }
    if let Some(alerts) = &new_alerts {
        builder.push(&Operation::alerts(alerts));
    }
    // Pending entries belong to the incarnation of a closed account, which the sync then replaces.
    if new.journaling != old.journaling
        && account.or(closed).is_none_or(|old| old.entry_count() == 0)
    {
        builder.push(&new_incarnation(context));
    }
    builder.end_account();
    Ok(Outcome::Done)
}

/// Builds the change that creates an account with one grant, if `account` is `None`.
pub fn load(
    account: Option<&Account>,
    options: &LoadOptions,
    context: RequestContext,
    builder: &mut ChangeBuilder,
) -> Result<Outcome> {
    let closed = account.filter(|account| account.is_closed());
    match account.filter(|_| closed.is_none()) {
        Some(account) if account.has_journal() => return Ok(Outcome::Repeated),
        Some(_) => {
            return Err(Error::Invalid(
                "the account has no journal, so its charges would never reach SQL: use QUOTA.OPEN with JOURNAL",
            ));
        }
        None => {}
    }
    // A negative total is debt, which is stored as usage above a total of 0.
    let used = options
        .used
        .checked_sub(options.total.min(0))
        .ok_or(Error::Overflow)?;
    let total = Amount::new(options.total).unwrap_or_default();
    let spec = GrantSpec {
        used: Some(used),
        ..GrantSpec::new(LOADED_GRANT, total)
    };
    let settings = Settings {
        journaling: Journaling::Always,
        id_retention: options.id_retention.unwrap_or(Seconds::HOUR),
        idle_timeout: options.idle_timeout.unwrap_or(Some(Seconds::DAY)),
        is_loaded: true,
    };

    let account = create(settings, closed, context.now, builder);
    if account.entry_count() == 0 {
        builder.push(&new_incarnation(context));
    }
    // `account` lacks these, as the first balance of an account crosses no threshold.
    if let Some(alerts) = &options.alerts {
        builder.push(&Operation::alerts(alerts));
    }
    account.grant(&spec, context, builder)
}

impl Account {
    /// Builds the change that empties the account. It may be deleted once it has no entries.
    pub fn close(&self, context: RequestContext, builder: &mut ChangeBuilder) -> Result<()> {
        self.transact(context, builder, |transaction| {
            transaction.journal_close();
            Ok(())
        })?;
        push_close(context.now, builder);
        builder.end_account();
        Ok(())
    }
}

pub(super) fn push_close(now: Millis, builder: &mut ChangeBuilder) {
    builder.push(&Operation::Clear { written: now });
    builder.push(&Operation::Closed {
        is_closed: true,
        entry_count: u32::MAX,
    });
}

/// Appends the creation of an empty account, and returns that account for further decisions. It
/// inherits the pending entries of the `closed` account under its key.
pub(super) fn create(
    settings: Settings,
    closed: Option<&Account>,
    now: Millis,
    builder: &mut ChangeBuilder,
) -> Account {
    let start = time::unix(now);
    let journal = closed.and_then(|closed| closed.journal.as_ref());
    let journal = journal.filter(|journal| journal.len() > 0);
    builder.push(&match journal {
        Some(_) => Operation::Clear { written: now },
        None => Operation::Create {
            written: now,
            regression_ms: 0,
        },
    });
    builder.push(&Operation::settings(settings));
    builder.push(&Operation::BeginInterval { number: 0, start });
    let mut account = Account {
        settings,
        journal: journal.map(|journal| Box::new(journal.clone_numbering())),
        ..Account::default()
    };
    account.clock.tick(now);
    account.history.begin_interval(0, start);
    account
}

fn new_incarnation(context: RequestContext) -> Operation<'static> {
    Operation::Incarnation {
        incarnation: (context.nonce as u64 & Amount::MAX.get().cast_unsigned()).max(1),
        fencing_token: &[],
    }
}
