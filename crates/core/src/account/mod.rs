//! An account is a state machine that takes the time as an argument. A request is first *decided*,
//! which appends operations to a [`ChangeBuilder`] and mutates nothing. The operations are then
//! *applied*. A primary does both. Replicas, the AOF and dumps receive only operations, which need
//! no clock, time zone or admission check.
//!
//! Each layer imports only those listed before it:
//!
//! - `types`: value types, journal entries and idempotency records.
//! - `state`: the in-memory data structures.
//! - `format`: encodes operations, and applies them.
//! - `transaction`: the working copy on which a request is decided.
//! - `operations`: the logic of each command.
//!
//! ```
//! use quota_core::account::{self, Account, ChangeBuilder, Leg, OpenOptions, Request, RequestContext, GrantSpec, SpendKind};
//! use quota_core::{Amount, Outcome};
//!
//! let amount = |n| Amount::new(n).unwrap();
//! let context = |nonce| RequestContext { now: 1_800_000_000_000, nonce };
//! let mut account = Account::default();
//! let mut builder = ChangeBuilder::new();
//! account::open(None, &OpenOptions::default(), context(1), &mut builder)?;
//! builder.finish().apply_next(&mut account);
//!
//! let mut builder = ChangeBuilder::new();
//! account.grant(&GrantSpec::new(b"plan", amount(100)), context(2), &mut builder)?;
//! builder.finish().apply_next(&mut account);
//!
//! let mut builder = ChangeBuilder::new();
//! let legs = [Leg { name: b"a", account: Some(&account), amount: amount(30) }];
//! let request = Request::new(SpendKind::Charge, b"r1", &legs, context(3));
//! assert_eq!(request.decide(&mut builder)?.outcome, Outcome::Done);
//! builder.finish().apply_next(&mut account);
//! assert_eq!(account.available(context(4).now), 70);
//! # Ok::<(), quota_core::Error>(())
//! ```

mod format;
mod operations;
mod state;
mod transaction;
mod types;

pub use format::apply::Applied;
pub use format::change::{CORRUPT, Change, ChangeBuilder};
pub use operations::export::ExportedRequest;
pub use operations::grant::GrantSpec;
pub use operations::maintenance::MaintenanceAction;
pub use operations::open::{LoadOptions, OpenOptions, load, open};
pub use operations::reconcile::{AccountView, ApplyCorrectionArguments, GrantCorrection, recreate};
pub use operations::recover::{RecoveredRequest, RecoveredSettings, Recovery};
pub use operations::request::{Decision, Leg, Request};
pub use operations::show::{HoldSummary, Summary};
pub use state::account::Account;
pub use state::grant::{Grant, GrantState, Phase};
pub use types::entry::{Correction, Cursor, Entry, EntryDetail, EntryPart, GrantSnapshot};
pub use types::idempotency::IdDigest;
pub use types::labels::Labels;
pub use types::{Journaling, RequestContext, Settings, SpendKind};
