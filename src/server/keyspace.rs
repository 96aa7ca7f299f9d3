//! Access to keys that are not command arguments. It does not affect LRU, LFU or hit statistics.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use quota_core::time::Millis;
use redis_module::{CallOptionsBuilder, CallReply, CallResult, Context, ContextFlags, raw};

use super::key::get_module_value;
use super::string::RawString;
use super::{Access, Ctx, DataType, Key, KeyContext, OK, OwnedRedisString, RedisStr, Write};

thread_local! {
    /// The position of the module's single keyspace scan, which runs only on the main thread.
    static SCAN_DATABASE: Cell<i32> = const { Cell::new(0) };
    static SCAN_CURSOR: *mut raw::RedisModuleScanCursor =
        // SAFETY: takes no arguments. The cursor is never freed.
        unsafe { api!(RedisModule_ScanCursorCreate)() };
}

static DETACHED_CONTEXT: AtomicPtr<raw::RedisModuleCtx> = AtomicPtr::new(ptr::null_mut());

pub(super) fn init_detached_context(ctx: &Context) {
    // SAFETY: `ctx` is the context of `OnLoad`.
    let detached = unsafe { api!(RedisModule_GetDetachedThreadSafeContext)(ctx.ctx) };
    DETACHED_CONTEXT.store(detached, Relaxed);
}

/// Returns a context that is independent of any call and is never freed.
pub(super) fn detached_context() -> Ctx {
    DETACHED_CONTEXT.load(Relaxed)
}

/// Returns `false` on a replica, during loading and in a forked child.
pub fn is_active_primary() -> bool {
    let inactive = ContextFlags::SLAVE
        | ContextFlags::LOADING
        | ContextFlags::ASYNC_LOADING
        | ContextFlags::IS_CHILD;
    !Context::new(detached_context())
        .get_flags()
        .intersects(inactive)
}

pub enum WriteError {
    /// The server rejects writes to this key, as it does during slot migration.
    KeyUnavailable,
    /// The server rejects all writes, because it has too few replicas or cannot persist.
    WritesDisabled,
}

pub struct Keyspace<'a, A> {
    ctx: Context,
    pub now: Millis,
    call: PhantomData<&'a A>,
}

impl<A: Access> Keyspace<'_, A> {
    /// # Safety
    ///
    /// `ctx` must outlive the keyspace, and no key's value may be borrowed.
    pub(super) unsafe fn new(ctx: Ctx) -> Self {
        Self {
            ctx: Context::new(ctx),
            // SAFETY: takes no arguments.
            now: unsafe { api!(RedisModule_Milliseconds)() },
            call: PhantomData,
        }
    }

    pub fn database(&mut self) -> i32 {
        self.with_key(b"", |key| key.database())
    }

    pub fn is_loading(&self) -> bool {
        self.has_any_flag(ContextFlags::LOADING | ContextFlags::ASYNC_LOADING)
    }

    /// Returns whether a failed lookup proves that a key is missing. A replica hides an expired key
    /// whose TTL the primary may have extended, and serves stale keys while it loads. In a
    /// transaction or a script, a cluster node looks up every key in that transaction's slot.
    pub fn is_lookup_reliable(&self) -> bool {
        let is_nested = self.has_any_flag(ContextFlags::MULTI | ContextFlags::LUA);
        let sees_one_slot = is_nested && self.has_any_flag(ContextFlags::CLUSTER);
        !(self.has_any_flag(ContextFlags::SLAVE) || self.is_loading() || sees_one_slot)
    }

    /// Passes the value of key `name` to `read` if it is a `T`, even if its slot is being imported.
    /// Opening a key may expire it, so `&mut self` prevents nested lookups.
    pub fn with_value<T: DataType, R>(
        &mut self,
        name: &[u8],
        read: impl FnOnce(&T, KeyContext) -> R,
    ) -> Option<R> {
        let now = self.now;
        self.with_key(name, |key| {
            let value = key.value().ok().flatten()?;
            Some(read(value, key.context(now)))
        })
    }

    /// Advances the scan of all databases by a few buckets, and calls `visit` for each `T` found.
    /// Returns `true` when a full pass is complete.
    ///
    /// The crate's `KeysCursor` is unusable here: its key type check panics on an unknown type.
    pub fn scan_step<T: DataType>(&self, visit: fn(&T, KeyContext)) -> bool {
        const BUCKETS_PER_STEP: usize = 32;
        struct ScanState<T> {
            visit: fn(&T, KeyContext),
            database: i32,
            now: Millis,
        }
        unsafe extern "C" fn on_key<T: DataType>(
            _: Ctx,
            name: RawString,
            key: *mut raw::RedisModuleKey,
            state: *mut c_void,
        ) {
            // SAFETY: `name` and `key` are valid during the callback, and `state` is a
            // `ScanState<T>`.
            unsafe {
                let state = &*state.cast::<ScanState<T>>();
                if let Some(value) = get_module_value::<T>(key) {
                    let context = KeyContext {
                        name: RedisStr::new(name).bytes(),
                        database: state.database,
                        now: state.now,
                    };
                    (state.visit)(&*value, context);
                }
            }
        }

        // During a failover, two nodes can briefly be each other's replica in a cluster's table.
        // Redis 8.8 follows that cycle forever if a replica scans its keys then.
        if (self.ctx.get_flags()).contains(ContextFlags::CLUSTER | ContextFlags::SLAVE) {
            return true;
        }
        let mut state = ScanState {
            visit,
            database: SCAN_DATABASE.get(),
            now: self.now,
        };
        // The detached context leaves the caller's selected database unchanged.
        let ctx = detached_context();
        let cursor = SCAN_CURSOR.with(|cursor| *cursor);
        // SAFETY: the context and the cursor are never freed, and `state` outlives the scan.
        unsafe {
            if api!(RedisModule_SelectDb)(ctx, state.database) != OK {
                SCAN_DATABASE.set(0);
                return true;
            }
            let data = ptr::from_mut(&mut state).cast();
            if (0..BUCKETS_PER_STEP)
                .any(|_| api!(RedisModule_Scan)(ctx, cursor, Some(on_key::<T>), data) == 0)
            {
                api!(RedisModule_ScanCursorRestart)(cursor);
                SCAN_DATABASE.set(state.database.saturating_add(1));
            }
        }
        false
    }

    fn with_key<R>(&mut self, name: &[u8], read: impl FnOnce(&Key) -> R) -> R {
        // Redis 7.0 supports only `NOTOUCH`, but counts no hit or miss for a key opened for
        // writing.
        let no_side_effects =
            raw::REDISMODULE_OPEN_KEY_NOTOUCH | raw::REDISMODULE_OPEN_KEY_NOEFFECTS;
        let mode =
            raw::REDISMODULE_WRITE | no_side_effects | raw::REDISMODULE_OPEN_KEY_ACCESS_TRIMMED;
        let string = OwnedRedisString::new(name);
        // SAFETY: the context is valid, and the key is closed below.
        let mut key =
            unsafe { Key::open(self.ctx.ctx, string.as_redis_str(), name, 0, mode as c_int) };
        let result = read(&key);
        key.close();
        result
    }

    fn has_any_flag(&self, flags: ContextFlags) -> bool {
        self.ctx.get_flags().intersects(flags)
    }
}

/// Background work writes only by calling commands, so the server rejects a write to a key whose
/// cluster slot is being imported or has been migrated away.
impl Keyspace<'_, Write> {
    pub fn select(&mut self, database: i32) -> bool {
        // SAFETY: the context is valid.
        unsafe { api!(RedisModule_SelectDb)(self.ctx.ctx, database) == OK }
    }

    /// Returns `false` on a replica, and while writes are paused.
    pub fn can_write(&self) -> bool {
        !self.has_any_flag(ContextFlags::SLAVE) && !self.ctx.avoid_replication_traffic()
    }

    /// Returns `false` if the cluster slot of key `name` is not served by this node.
    pub fn serves_key(&mut self, name: &[u8]) -> bool {
        let options = CallOptionsBuilder::new().build();
        !self.has_any_flag(ContextFlags::CLUSTER)
            || matches!(
                self.ctx
                    .call_ext::<_, CallResult>("EXISTS", &options, &[name]),
                Ok(CallReply::I64(_))
            )
    }

    /// Calls `command` with replication. `&mut self` excludes any borrow of a value.
    pub fn call_write_command(
        &mut self,
        command: &CStr,
        arguments: &[&[u8]],
    ) -> Result<(), WriteError> {
        if !self.can_write() {
            return Err(WriteError::WritesDisabled);
        }
        // Only script mode enforces `min-replicas-to-write`.
        let options = CallOptionsBuilder::new()
            .replicate()
            .script_mode()
            .errors_as_replies()
            .build();
        let reply: CallResult = self
            .ctx
            .call_ext(&command.to_string_lossy(), &options, arguments);
        match reply {
            Err(error)
                if [&b"NOREPLICAS"[..], b"MISCONF"]
                    .iter()
                    .any(|code| error.as_bytes().starts_with(code)) =>
            {
                Err(WriteError::WritesDisabled)
            }
            Err(_) | Ok(CallReply::Unknown) => Err(WriteError::KeyUnavailable),
            Ok(_) => Ok(()),
        }
    }
}
