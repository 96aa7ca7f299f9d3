//! Example scenarios for the billing rules.

mod alerts;
mod debt;
mod event_times;
mod history;
mod holds;
mod refunds;
mod renewal;
mod scopes;
mod tombstones;
