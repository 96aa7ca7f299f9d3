//! One invocation of a command: its arguments, its open keys and its timestamp.

use std::cell::{Cell, OnceCell};
use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::{HashMap, HashMapExt};
use quota_core::time::Millis;
use quota_core::{Error, Outcome, Result};
use redis_module::raw;
use smallvec::SmallVec;

use super::string::RawString;
use super::{
    Access, Ctx, Event, Key, Keyspace, OwnedRedisString, Read, RedisStr, Reply, fast_path,
};
use crate::stats;

/// Up to this many key names are checked for duplicates without a heap allocation.
const MAX_INLINE_KEYS: usize = 8;

pub struct Call<'a, A> {
    pub(super) ctx: Ctx,
    /// The client's `argv`, which the `replicate` fast path temporarily rewrites.
    pub(super) argv: &'a [Cell<RawString>],
    /// The bytes of each element of `argv`.
    pub(super) arguments: &'a [&'a [u8]],
    pub(super) keys: SmallVec<Key<'a>, 4>,
    /// For `Keys::Repeatable`, the index in `keys` of each key argument.
    pub(super) key_indexes: SmallVec<u32, 4>,
    /// Whether the reply confirms a write that `WAIT` would not cover yet.
    pub(super) needs_ping: Cell<bool>,
    now: OnceCell<Millis>,
    access: PhantomData<A>,
}

impl<'a, A: Access> Call<'a, A> {
    /// # Safety
    ///
    /// The parameters must come from the running command handler, and the call must be dropped
    /// before the handler returns.
    #[inline(always)]
    pub(super) unsafe fn new(
        ctx: Ctx,
        argv: &'a [Cell<RawString>],
        arguments: &'a [&'a [u8]],
    ) -> Self {
        Self {
            ctx,
            argv,
            arguments,
            keys: SmallVec::new(),
            key_indexes: SmallVec::new(),
            needs_ping: Cell::new(A::WRITES),
            now: OnceCell::new(),
            access: PhantomData,
        }
    }

    /// Opens all keys before any write, because opening an expired key replicates its deletion.
    #[inline(always)]
    pub(super) fn open_keys(&mut self, positions: &[usize]) -> Result<()> {
        if positions.len() > 1 && has_duplicate_keys(positions, self.arguments) {
            return Err(Error::Duplicate("key"));
        }
        // SAFETY: the names are distinct.
        positions
            .iter()
            .for_each(|position| unsafe { self.open_key(*position) });
        Ok(())
    }

    /// Like `open_keys`, but allows duplicate names, and opens each at its first occurrence.
    pub(super) fn open_repeatable_keys(&mut self, positions: &[usize]) {
        self.keys.reserve(positions.len());
        let mut opened = HashMap::with_capacity(positions.len());
        for &position in positions {
            let name = self.arguments.get(position).copied().unwrap_or_default();
            let next = self.keys.len();
            let index = *opened.entry(name).or_insert(next);
            self.key_indexes.push(index as u32);
            if index == next {
                // SAFETY: no open key has this name.
                unsafe { self.open_key(position) };
            }
        }
    }

    /// # Safety
    ///
    /// The key must not be open already.
    #[inline(always)]
    unsafe fn open_key(&mut self, position: usize) {
        let mode = raw::REDISMODULE_READ | if A::WRITES { raw::REDISMODULE_WRITE } else { 0 };
        if let Some(name) = self.argument(position)
            && let Some(bytes) = self.arguments.get(position)
        {
            // SAFETY: the caller guarantees that the key is not open, and `drop` closes the handle.
            self.keys
                .push(unsafe { Key::open(self.ctx, name, bytes, position, mode as c_int) });
        }
    }

    /// The open keys, in argument order.
    pub fn keys(&self) -> &[Key<'a>] {
        &self.keys
    }

    #[inline(always)]
    pub fn key(&self, index: usize) -> Result<&Key<'a>> {
        self.keys.get(index).ok_or(Error::Missing("key"))
    }

    /// Returns the argument at `position`. Position 0 is the command name.
    #[inline(always)]
    pub fn argument(&self, position: usize) -> Option<RedisStr<'a>> {
        // SAFETY: `argv` is valid for the whole call.
        self.argv
            .get(position)
            .map(|raw| unsafe { RedisStr::new(raw.get()) })
    }

    /// Creates a server string, for a hash field or its value.
    pub fn create_string(&self, bytes: &[u8]) -> OwnedRedisString {
        OwnedRedisString::new(bytes)
    }

    pub fn reply(&self) -> Reply<'a> {
        // SAFETY: the context is valid for `'a`.
        unsafe { Reply::new(self.ctx) }
    }

    /// Counts the outcome for `INFO`. A rejection confirms no write, so `WAIT` need not cover it.
    #[inline]
    pub fn record_outcome(&self, result: &Result<Outcome>) {
        stats::record_outcome(result);
        if matches!(result, Ok(Outcome::Rejected { .. })) {
            self.skip_ping();
        }
    }

    /// Declares that the reply confirms no earlier write, so a no-op replicates nothing.
    #[inline]
    pub fn skip_ping(&self) {
        self.needs_ping.set(false);
    }

    /// Makes `WAIT` and `WAITAOF` cover a call that succeeded without writing.
    ///
    /// The call may be a retry whose original came over another connection and has not reached a
    /// replica yet. Since Redis 7.2, `WAIT` covers only the client's own last replicated command.
    /// So this replicates a `PING`, which changes no key and needs no module.
    #[inline]
    pub(super) fn replicate_ping_if_needed(&self) {
        if self.needs_ping.get() {
            // SAFETY: the context is valid, and the empty format takes no arguments.
            unsafe { api!(RedisModule_Replicate)(self.ctx, c"PING".as_ptr(), c"".as_ptr()) };
        }
    }

    /// The call's timestamp. The clock is read at most once per call.
    #[inline]
    pub fn now(&self) -> Millis {
        // SAFETY: takes no arguments.
        *self
            .now
            .get_or_init(|| unsafe { api!(RedisModule_Milliseconds)() })
    }
}

/// Returns a number that is unique across servers: a counter with a random 128-bit start. The
/// increment is not atomic, because commands and background steps never run concurrently.
#[inline]
pub fn generate_nonce() -> u128 {
    static START: OnceLock<u128> = OnceLock::new();
    static ISSUED_COUNT: AtomicU64 = AtomicU64::new(0);
    let start = START.get_or_init(|| {
        let mut bytes = [0; 16];
        // SAFETY: the server writes exactly `bytes.len()` bytes.
        unsafe { api!(RedisModule_GetRandomBytes)(bytes.as_mut_ptr(), bytes.len()) };
        u128::from_le_bytes(bytes)
    });
    let issued_count = ISSUED_COUNT.load(Relaxed);
    ISSUED_COUNT.store(issued_count.wrapping_add(1), Relaxed);
    start.wrapping_add(issued_count.into())
}

impl Call<'_, Read> {
    /// Returns read access to arbitrary keys, for a keyless command.
    pub fn keyspace(&mut self) -> Keyspace<'_, Read> {
        // SAFETY: `&mut self` excludes any borrow of a value, and a read-only call modifies none.
        unsafe { Keyspace::new(self.ctx) }
    }
}

impl<A> Drop for Call<'_, A> {
    /// For each modified key, invalidates `WATCH` and client caches, and sends notifications. Other
    /// modules' notification handlers may write keys, so all handles are closed first.
    #[inline]
    fn drop(&mut self) {
        for key in &mut self.keys {
            if key.events[0].is_some() {
                // SAFETY: the key was opened with this context.
                unsafe { close_modified_key(self.ctx, key) }
            } else {
                key.close();
            }
        }
        for key in &self.keys {
            for Event { class, name } in key.events.iter().flatten() {
                // SAFETY: the key name is an element of `argv`, and the event name is a C string.
                unsafe {
                    api!(RedisModule_NotifyKeyspaceEvent)(
                        self.ctx,
                        *class,
                        name.as_ptr(),
                        key.name.0,
                    )
                };
            }
        }
    }
}

/// # Safety
///
/// `key` must have been opened with `ctx`.
#[inline(always)]
unsafe fn close_modified_key(ctx: Ctx, key: &mut Key) {
    // SAFETY: the caller guarantees `ctx`, and the key name is an element of `argv`.
    unsafe {
        if !fast_path::close_and_signal(ctx, || key.close()) {
            key.close();
            api!(RedisModule_SignalModifiedKey)(ctx, key.name.0);
        }
    }
}

/// Two handles to one key would spend the same units twice, and a write through one could free the
/// value that the other references.
fn has_duplicate_keys(positions: &[usize], arguments: &[&[u8]]) -> bool {
    let get_name = |position: &usize| arguments.get(*position).copied().unwrap_or_default();
    let mut names: SmallVec<_, MAX_INLINE_KEYS> = positions.iter().map(get_name).collect();
    names.sort_unstable();
    names.array_windows().any(|[a, b]| a == b)
}
