//! Cheaper replication of string writes and account changes, by reusing the client's `argv`.

use std::cell::Cell;
use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicPtr, AtomicU16, Ordering::Relaxed};
use std::{iter, ptr};

use quota_core::parse_integer;
use redis_module::raw;

use super::flags::REPLICATE;
use crate::server::Ctx;
use crate::server::effect::Effect;
use crate::server::string::{OwnedRedisString, RawString, RedisStr};

/// Replicates a string write more cheaply than `Effect::replicate`. Returns `false` if this fast
/// path does not apply.
///
/// # Safety
///
/// The parameters must belong to the running call.
#[inline(always)]
pub unsafe fn replicate_string_write(
    ctx: Ctx,
    argv: &[Cell<RawString>],
    arguments: &[&[u8]],
    key: RedisStr,
    key_position: usize,
    effect: &Effect,
) -> bool {
    let Effect::Set {
        value,
        expiry,
        existed,
        delta,
    } = *effect
    else {
        return false;
    };
    if !REPLICATE.is_enabled() {
        return false;
    }
    let replicator = Replicator {
        ctx,
        argv,
        key: key.0,
    };

    // If the delta equals the argument after the key, reuse that argument and allocate no string. A
    // call with `LIMIT` or `ONCE` gains more from a `SET` with the same argument count.
    if let Some(delta) = delta
        && expiry.is_none()
        && !matches!(replicator.tail_length(), 3 | 4)
    {
        let (next, magnitude) = (
            key_position.saturating_add(1),
            i64::try_from(delta.abs()).ok(),
        );
        match (arguments.get(next), argv.get(next)) {
            (Some(argument), Some(amount))
                if magnitude.is_some() && parse_integer(argument) == magnitude =>
            {
                return replicator.send(if delta > 0 { &INCRBY } else { &DECRBY }, [amount.get()]);
            }
            (None, _) if magnitude == Some(1) => {
                return replicator.send(if delta > 0 { &INCR } else { &DECR }, []);
            }
            _ => {}
        }
    }

    // The padding options do not change the result, and only match the call's argument count. On a
    // missing key, `GET` would make a replica count a keyspace miss.
    let (value, padding) = (
        OwnedRedisString::new(value),
        if existed { &XX } else { &NX },
    );
    match (
        expiry.map(OwnedRedisString::integer),
        replicator.tail_length(),
    ) {
        (None, 3) => replicator.send(&SET, [value.0, KEEPTTL.raw(), padding.raw()]),
        (None, 4) if existed => {
            replicator.send(&SET, [value.0, KEEPTTL.raw(), padding.raw(), GET.raw()])
        }
        (None, _) => replicator.send(&SET, [value.0, KEEPTTL.raw()]),
        (Some(at), 4) => replicator.send(&SET, [value.0, PXAT.raw(), at.0, padding.raw()]),
        (Some(at), _) => replicator.send(&SET, [value.0, PXAT.raw(), at.0]),
    }
}

/// Replicates a change to one account more cheaply than `Replicate`. Returns `false` if this fast
/// path does not apply.
///
/// The key is repeated to match the call's argument count. More than two repeats would cost as much
/// as the swap saves. With the AOF on, a `CHARGE` takes 16,700 instructions instead of 19,200, and
/// a `REMAINDECR` on an account 13,300 instead of 16,200.
///
/// # Safety
///
/// The parameters must belong to the running call.
#[inline(always)]
pub unsafe fn replicate_change(
    ctx: Ctx,
    argv: &[Cell<RawString>],
    names: &[RawString],
    change: &[u8],
) -> bool {
    let (&[key], true) = (names, REPLICATE.is_enabled()) else {
        return false;
    };
    let replicator = Replicator { ctx, argv, key };
    let change = || OwnedRedisString::new(change);
    match replicator.tail_length() {
        1 => replicator.send(&APPLY, [change().0]),
        2 => replicator.send(&APPLY, [key, change().0]),
        3 => replicator.send(&APPLY, [key, key, change().0]),
        _ => false,
    }
}

struct Replicator<'a> {
    ctx: Ctx,
    argv: &'a [Cell<RawString>],
    key: RawString,
}

impl Replicator<'_> {
    /// The number of arguments after the call's first key.
    fn tail_length(&self) -> usize {
        self.argv.len().saturating_sub(2)
    }

    /// Replicates `command key args...` and returns `true`. `args` must be valid strings.
    ///
    /// `Replicate` looks up the command and builds an `argv`, even with no replica or AOF.
    /// `ReplicateVerbatim` does neither, but sends the client's `argv`. If the lengths match, the
    /// command is temporarily swapped into that array, as built-in commands rewrite theirs.
    #[inline(always)]
    fn send<const N: usize>(&self, command: &CachedString, mut args: [RawString; N]) -> bool {
        if N != self.tail_length() {
            // SAFETY: format `s` takes a string, and `v` takes a string array and its length.
            unsafe {
                let (replicate, name) = (api!(RedisModule_Replicate), command.text.as_ptr());
                match *args.as_slice() {
                    [only] => replicate(self.ctx, name, c"ss".as_ptr(), self.key, only),
                    _ => replicate(self.ctx, name, c"sv".as_ptr(), self.key, args.as_ptr(), N),
                }
            };
            return true;
        }
        let mut head = [command.raw(), self.key];
        let mut swap = || {
            iter::zip(self.argv, &mut head)
                .for_each(|(slot, swapped)| *swapped = slot.replace(*swapped));
            iter::zip(self.argv.iter().skip(2), &mut args)
                .for_each(|(slot, swapped)| *swapped = slot.replace(*swapped));
        };
        swap();
        // SAFETY: the server retains the strings, so the client's arguments can be restored.
        unsafe { api!(RedisModule_ReplicateVerbatim)(self.ctx) };
        swap();
        true
    }
}

/// A constant argument of a replicated command, cached as one server string that calls share.
struct CachedString {
    text: &'static CStr,
    string: AtomicPtr<raw::RedisModuleString>,
    use_count: AtomicU16,
}

static APPLY: CachedString = CachedString::new(c"QUOTA.APPLY");
static DECR: CachedString = CachedString::new(c"DECR");
static DECRBY: CachedString = CachedString::new(c"DECRBY");
static INCR: CachedString = CachedString::new(c"INCR");
static INCRBY: CachedString = CachedString::new(c"INCRBY");
static SET: CachedString = CachedString::new(c"SET");
static GET: CachedString = CachedString::new(c"GET");
static KEEPTTL: CachedString = CachedString::new(c"KEEPTTL");
static NX: CachedString = CachedString::new(c"NX");
static PXAT: CachedString = CachedString::new(c"PXAT");
static XX: CachedString = CachedString::new(c"XX");

impl CachedString {
    const fn new(text: &'static CStr) -> Self {
        Self {
            text,
            string: AtomicPtr::new(ptr::null_mut()),
            use_count: AtomicU16::new(0),
        }
    }

    /// Returns the cached string, which is valid until the next call of this method.
    fn raw(&self) -> RawString {
        // Each replicated command holds a reference until its script or transaction ends, and Redis
        // 8.12 aborts at a reference count of 2^22. So the string is recreated whenever `use_count`
        // wraps.
        let use_count = self.use_count.load(Relaxed);
        self.use_count.store(use_count.wrapping_add(1), Relaxed);
        if use_count == 0 {
            self.recreate();
        }
        self.string.load(Relaxed)
    }

    #[cold]
    fn recreate(&self) {
        let old = self.string.swap(
            ManuallyDrop::new(OwnedRedisString::new(self.text.to_bytes())).0,
            Relaxed,
        );
        if !old.is_null() {
            drop(OwnedRedisString(old));
        }
    }
}
