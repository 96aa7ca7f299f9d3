//! `QUOTA.BOOKS`, `MEND` and `REMAKE`: how the sync snapshots, corrects and restores an account.

use std::iter;

use quota_core::account::{
    self as core_account, Account, ApplyCorrectionArguments, Cursor, GrantCorrection, IdDigest,
    RecoveredRequest, RecoveredSettings, Recovery,
};
use quota_core::protocol::{
    AccountHeader, Encode, EntryKind, GrantRow, MAX_FENCING_TOKEN_BYTES, MAX_GRANTS_PER_CALL,
    MAX_IDS_PER_CALL, MAX_REPLY_ITEMS, PartRow, RequestPageRow, RequestRow, encode_account,
};
use quota_core::time::{Millis, Seconds};
use quota_core::{Amount, Error, Result};

use super::{base_specs, journal};
use crate::args::Args;
use crate::server::{Arg, Call, Command, Event, Read, Reply, Spec, Write};
use crate::store::{account, renamed_accounts};

const ACCOUNT: Arg = Arg::key(c"account");
const INCARNATION: Arg = Arg::integer(c"life");
const FENCING_TOKEN: Arg = Arg::string(c"note");

pub struct ReadSnapshot {
    entries: usize,
    skip: usize,
    /// Selects a page of idempotency records instead.
    ids_cursor: Option<u64>,
}

impl Command for ReadSnapshot {
    const SPEC: Spec = Spec {
        name: c"quota.books",
        summary:
            c"Internal. Returns a snapshot of an account's settings, grants and oldest entries.",
        complexity: c"O(N+M) for N grants and M listed entries",
        since: c"0.3.0",
        arity: -4,
        args: &[
            ACCOUNT,
            Arg::integer(c"entries"),
            Arg::integer(c"skip"),
            Arg::integer(c"ids-cursor").optional(),
        ],
        ..base_specs::ACCOUNT_READ
    };
    type Access = Read;
    type Request<'a> = Self;

    fn parse(args: &mut Args) -> Result<Self> {
        args.key("account")?;
        Ok(Self {
            entries: args.integer_in_range("entries", 0..=MAX_REPLY_ITEMS as i64)?,
            skip: args.integer_in_range("skip", 0..=u32::MAX.into())?,
            ids_cursor: (args.remaining() > 0)
                .then(|| args.integer_in_range("ids-cursor", 0..=i64::MAX))
                .transpose()?,
        })
    }

    fn run(call: &mut Call<Read>, request: &Self) -> Result<()> {
        let mut reply = call.reply();
        let key = call.key(0)?;
        let Some(account) = account::get_stored(key)? else {
            reply.nil();
            return Ok(());
        };
        if let Some(cursor) = request.ids_cursor {
            reply_with_requests(reply, account, cursor, call.now());
            return Ok(());
        }
        // The listed entries were all made under one key.
        let former = account.former_keys().next();
        let count = former
            .map_or(usize::MAX, |(_, count)| count)
            .min(request.entries);
        let unread_usage = (count > 0)
            .then(|| account.sum_unread_usage(count))
            .flatten();
        let view = account.view(call.now(), request.skip);
        let header = AccountHeader {
            has_journal: account.has_journal() || account.is_closing(),
            is_loaded: view.settings.is_loaded,
            incarnation: view.incarnation.cast_signed(),
            fencing_token: view.fencing_token,
            id_retention_seconds: view.settings.id_retention.get(),
            idle_timeout_seconds: view.settings.idle_timeout.map_or(0, Seconds::get),
            now_ms: call.now(),
            entry_count: account.entry_count(),
            grant_count: view.grant_count,
            is_closing: account.is_closing(),
            alerts: account.get_alerts().copied().unwrap_or_default(),
            settings_changed_ms: account.get_settings_changed_ms(),
            former_key: former.map(|(key, _)| key),
            has_renamed_predecessor: renamed_accounts::has_left_key(key.database(), key.name()),
            unread_usage: unread_usage.as_ref().map(|sums| {
                let sums = sums.iter();
                sums.map(|(grant, &amount)| PartRow {
                    grant,
                    period: 0,
                    amount,
                })
                .collect()
            }),
        };
        let entries = journal::OldestEntries {
            account,
            count,
            get_kind_name: EntryKind::internal_name,
        };
        encode_account(&mut reply, &header, &view.grants, &entries);
        Ok(())
    }
}

fn reply_with_requests(mut reply: Reply, account: &Account, cursor: u64, now: Millis) {
    let Some((requests, next_cursor)) = account.export_requests(cursor, now) else {
        reply.nil();
        return;
    };
    let digests = Vec::from_iter(requests.iter().map(|request| request.id.to_bytes()));
    let rows = requests.into_iter().zip(&digests);
    let rows = rows.map(|(request, id_digest)| RequestRow {
        id_digest,
        time_ms: request.time,
        amount: request.amount,
        parts: request.parts,
    });
    let page = RequestPageRow {
        next_cursor: next_cursor.map(u64::cast_signed),
        requests: rows.collect(),
    };
    page.encode(&mut reply);
}

pub struct ApplyCorrections;

impl Command for ApplyCorrections {
    const SPEC: Spec = Spec {
        name: c"quota.mend",
        summary:
            c"Internal. Corrects grants and deletes entries if the account matches the snapshot.",
        complexity: c"O(N+M) for N grants corrected and M entries deleted",
        since: c"0.3.0",
        arity: -6,
        args: &[
            ACCOUNT,
            INCARNATION,
            FENCING_TOKEN,
            Arg::string(c"new-note"),
            Arg::string(c"cursor"),
            Arg::string(c"fixes").optional().repeated(),
        ],
        ..base_specs::ADMIN_WRITE
    };
    type Access = Write;
    type Request<'a> = ApplyCorrectionArguments<'a>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<ApplyCorrectionArguments<'a>> {
        args.key("account")?;
        let incarnation = parse_incarnation(args)?;
        let fencing_token = parse_fencing_token(args)?;
        let new_fencing_token = parse_fencing_token(args)?;
        let cursor = Cursor::parse(args.next_argument("cursor")?);
        let (corrections, recovery) = parse_items(args)?;
        Ok(ApplyCorrectionArguments {
            incarnation,
            fencing_token,
            new_fencing_token,
            cursor,
            corrections,
            recovery,
        })
    }

    fn run(call: &mut Call<Write>, request: &ApplyCorrectionArguments) -> Result<()> {
        const EVENT: &Event = &Event::for_module(ApplyCorrections::SPEC.name);
        let is_applied = account::update(call, EVENT, |account, context, builder| {
            account.map_or(Ok(false), |account| {
                account.apply_corrections(request, context, builder)
            })
        })?;
        call.reply().integer(is_applied.into());
        Ok(())
    }
}

pub struct Recreate;

pub struct RestoreArguments<'a> {
    incarnation: u64,
    fencing_token: &'a [u8],
    id_retention: Seconds,
    grants: Vec<GrantCorrection<'a>>,
    recovery: Recovery<'a>,
}

impl Command for Recreate {
    const SPEC: Spec = Spec {
        name: c"quota.remake",
        summary: c"Internal. Restores a missing account from its state in SQL.",
        complexity: c"O(N) for N grants",
        arity: -5,
        flags: "admin deny-oom",
        args: &[
            ACCOUNT,
            INCARNATION,
            FENCING_TOKEN,
            Arg::integer(c"remember"),
            Arg::string(c"grants").optional().repeated(),
        ],
        ..ApplyCorrections::SPEC
    };
    type Access = Write;
    type Request<'a> = RestoreArguments<'a>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<RestoreArguments<'a>> {
        args.key("account")?;
        let incarnation = parse_incarnation(args)?;
        let fencing_token = parse_fencing_token(args)?;
        let id_retention = args.seconds()?;
        let (grants, recovery) = parse_items(args)?;
        Ok(RestoreArguments {
            incarnation,
            fencing_token,
            id_retention,
            grants,
            recovery,
        })
    }

    fn run(call: &mut Call<Write>, request: &RestoreArguments) -> Result<()> {
        const EVENT: &Event = &Event::for_module(Recreate::SPEC.name);
        let key = call.key(0)?;
        // A renamed account is not missing.
        let is_missing = matches!(account::get_stored(key), Ok(None))
            && !renamed_accounts::has_left_key(key.database(), key.name());
        if is_missing {
            account::update(call, EVENT, |_, context, builder| {
                core_account::recreate(
                    request.incarnation,
                    request.fencing_token,
                    request.id_retention,
                    &request.grants,
                    &request.recovery,
                    context,
                    builder,
                )
            })?;
        }
        call.reply().integer(is_missing.into());
        Ok(())
    }
}

fn parse_incarnation(args: &mut Args) -> Result<u64> {
    args.integer_in_range("life", 0..=i64::MAX)
}

fn parse_fencing_token<'a>(args: &mut Args<'a>) -> Result<&'a [u8]> {
    let token =
        Some(args.next_argument("note")?).filter(|token| token.len() <= MAX_FENCING_TOKEN_BYTES);
    token.ok_or(Error::TooMany("bytes in a note", MAX_FENCING_TOKEN_BYTES))
}

/// Parses any sequence of these items, in which an empty argument represents nil:
///
/// - The version that the sync has read or -1, and a grant row in the format of `BOOKS`.
/// - `SETTINGS remember idle loaded changed_ms`
/// - `ALERTS count [threshold ...]`
/// - `EXPIRED amount`
/// - `ID digest time_ms amount refunded count [grant period amount ...]`
/// - `DELETE grant`
/// - `CLOSE`
fn parse_items<'a>(args: &mut Args<'a>) -> Result<(Vec<GrantCorrection<'a>>, Recovery<'a>)> {
    let (mut grants, mut recovery) = (Vec::new(), Recovery::default());
    while args.remaining() > 0 {
        if args.consume_token("ID") {
            recovery.requests.push(parse_request(args)?);
        } else if args.consume_token("SETTINGS") {
            recovery.settings = Some(RecoveredSettings {
                id_retention: args.seconds()?,
                idle_timeout: Seconds::new(args.integer_in_range("idle", 0..=Seconds::MAX)?),
                is_loaded: args.integer("loaded")? != 0,
                changed_ms: args.integer("changed")?,
            });
        } else if args.consume_token("EXPIRED") {
            recovery.expired_credit = args.amount("amount")?;
        } else if args.consume_token("ALERTS") {
            recovery.alerts = Some(args.thresholds()?);
        } else if args.consume_token("DELETE") {
            recovery.deleted_grants.push(args.next_argument("grant")?);
        } else if args.consume_token("CLOSE") {
            recovery.closes_if_drained = true;
        } else {
            let expected_version = Amount::new(args.integer("seen")?);
            let row =
                GrantRow::decode_fields(&mut iter::from_fn(|| args.next_argument("row").ok()))?;
            grants.push(GrantCorrection::from_row(&row, expected_version)?);
        }
        if grants.len() > MAX_GRANTS_PER_CALL {
            return Err(Error::TooMany("grants in one call", MAX_GRANTS_PER_CALL));
        }
        if recovery.requests.len() > MAX_IDS_PER_CALL {
            return Err(Error::TooMany("ids in one call", MAX_IDS_PER_CALL));
        }
    }
    Ok((grants, recovery))
}

fn parse_request<'a>(args: &mut Args<'a>) -> Result<RecoveredRequest<'a>> {
    let mut request = RecoveredRequest {
        id: IdDigest::from_bytes(args.next_argument("digest")?)
            .ok_or(Error::Invalid("the digest of an id must have 12 bytes"))?,
        time: args.integer("time")?,
        amount: args.amount("amount")?,
        is_refunded: args.integer("refunded")? != 0,
        parts: Vec::new(),
    };
    for _ in 0..args.integer("count")? {
        let fields = &mut iter::from_fn(|| args.next_argument("part").ok());
        request.parts.push(PartRow::decode_fields(fields)?);
    }
    Ok(request)
}
