//! Encodes the module's internal commands.

use reconcile::CorrectionRequest;
use redis::{Cmd, cmd};

/// Requests an account with up to `entry_limit` entries, and its grants from `grant_offset` on.
pub fn build_read(key: &[u8], entry_limit: usize, grant_offset: usize) -> Cmd {
    cmd("QUOTA.BOOKS")
        .arg((key, entry_limit, grant_offset))
        .take()
}

/// Requests a page of an account's idempotency records.
pub fn build_read_ids(key: &[u8], cursor: i64) -> Cmd {
    build_read(key, 0, 0).arg(cursor).take()
}

pub fn build_correction(request: &CorrectionRequest) -> Cmd {
    let mut command = cmd("QUOTA.MEND");
    command.arg((&request.key, request.incarnation, &request.token));
    command.arg((&request.new_token, &request.cursor));
    append_items(command, request)
}

/// Creates an account, unless its key exists.
pub fn build_recreate(request: &CorrectionRequest) -> Cmd {
    let mut command = cmd("QUOTA.REMAKE");
    let remember = request.settings.unwrap_or_default().remember;
    command.arg((
        &request.key,
        request.incarnation,
        &request.new_token,
        remember,
    ));
    command.arg(("EXPIRED", request.expired_credit));
    append_items(command, request)
}

fn append_items(mut command: Cmd, request: &CorrectionRequest) -> Cmd {
    for correction in &request.corrections {
        command.arg(correction.expected_version.unwrap_or(-1));
        command.arg(correction.grant.to_row().to_arguments());
    }
    if let Some(settings) = request.settings {
        command.arg((
            "SETTINGS",
            settings.remember,
            settings.idle,
            i64::from(settings.is_loaded),
            settings.changed_ms,
        ));
        command.arg(("ALERTS", settings.alerts.len(), &*settings.alerts));
    }
    for stored in &request.requests {
        command.arg((
            "ID",
            &stored.id_digest[..],
            stored.time_ms,
            stored.amount.saturating_abs(),
        ));
        command.arg((i64::from(stored.amount < 0), stored.parts.len()));
        for part in &stored.parts {
            command.arg((&part.grant, part.period, part.amount));
        }
    }
    for name in &request.deleted_grants {
        command.arg(("DELETE", name));
    }
    command.arg(request.closes_if_drained.then_some("CLOSE"));
    command
}
