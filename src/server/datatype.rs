//! Registers a Rust type as a module data type.
//!
//! A value serializes to a sequence of parts. An RDB stores them as strings terminated by an empty
//! string, an AOF rewrite emits one command per part, and `DEBUG DIGEST` hashes them.

use std::any::TypeId;
use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

use quota_core::account::{Applied, Change};
use quota_core::time::Millis;
use redis_module::{Context, RedisModuleIO, raw};

use super::{RedisStr, allocator};

/// The server may free a value on any thread, and serializes it in a forked child.
pub trait DataType: Default + Send + 'static {
    /// The 9-character type name, which is stored in every dump.
    const NAME: &CStr;
    /// The command that applies a change or a serialized part. It takes the keys, then the bytes.
    const COMMAND: &CStr;

    /// Applies this value's section of `change`.
    fn apply(&mut self, change: &mut Change, key: KeyContext) -> Applied;
    /// `name` is the value's key, if the parts may be loaded under another.
    fn dump(&self, name: Option<&[u8]>, emit: impl FnMut(&[u8]));
    /// Deserializes a value for the key `name`. `next` passes the next part to its callback, or
    /// returns `false` at the end.
    fn load(name: Option<&[u8]>, next: impl FnMut(&mut dyn FnMut(&[u8])) -> bool) -> Option<Self>;
    /// Copies the value of the key `name`.
    fn copy(&self, name: &[u8]) -> Self;
    /// Called before a deserialized or copied value is stored under a key.
    fn on_insert(&self, key: KeyContext);
    /// Called when the value is removed from its key, before it is freed, renamed or moved.
    fn on_unlink(&mut self, database: i32, name: &[u8]);
    /// Called when the value is written to an RDB, or to a `DUMP` or `MIGRATE` payload.
    fn on_serialize(&self);
    /// Moves the value's heap data to new allocations.
    fn reallocate(&mut self);
    fn heap_bytes(&self) -> usize;
    /// The server frees a value with a high count on a background thread.
    fn allocation_count(&self) -> usize;
}

/// The key that holds a value, and the current time.
#[derive(Clone, Copy)]
pub struct KeyContext<'a> {
    pub name: &'a [u8],
    pub database: i32,
    pub now: Millis,
}

/// The RDB encoding version, which covers only the framing. Each part has its own format version.
const ENCODING_VERSION: c_int = 1;

/// The registered type, and the address of its `RedisModuleType`.
static REGISTERED: OnceLock<(TypeId, usize)> = OnceLock::new();

/// Returns the `RedisModuleType` of `T`, or null if `T` is not registered.
#[inline]
pub(super) fn module_type<T: DataType>() -> *mut raw::RedisModuleType {
    let registered = REGISTERED.get().filter(|(id, _)| *id == TypeId::of::<T>());
    registered.map_or(ptr::null_mut(), |(_, handle)| {
        ptr::with_exposed_provenance_mut(*handle)
    })
}

/// Registers no auxiliary data, so an RDB without values of this type loads without the module.
pub fn register_type<T: DataType>(ctx: &Context) -> Result<(), String> {
    let mut methods = raw::RedisModuleTypeMethods {
        // The first version with `copy2`.
        version: 4,
        rdb_load: Some(rdb_load::<T>),
        rdb_save: Some(rdb_save::<T>),
        aof_rewrite: Some(aof_rewrite::<T>),
        mem_usage: Some(mem_usage::<T>),
        digest: Some(digest::<T>),
        free: Some(free::<T>),
        free_effort: Some(free_effort::<T>),
        unlink2: Some(unlink::<T>),
        defrag: Some(defrag::<T>),
        copy2: Some(copy::<T>),
        // SAFETY: the struct holds only integers and optional functions.
        ..unsafe { mem::zeroed() }
    };
    // SAFETY: the name is a C string, and the server copies the methods.
    let handle = unsafe {
        api!(RedisModule_CreateDataType)(ctx.ctx, T::NAME.as_ptr(), ENCODING_VERSION, &mut methods)
    };
    let is_new = !handle.is_null()
        && REGISTERED
            .set((TypeId::of::<T>(), handle.expose_provenance()))
            .is_ok();
    is_new
        .then_some(())
        .ok_or_else(|| format!("cannot register the type {:?}", T::NAME))
}

// The server passes the callbacks below only values of the registered type, and handles that are
// valid until the callback returns.

unsafe extern "C" fn rdb_load<T: DataType>(
    io: *mut raw::RedisModuleIO,
    encoding: c_int,
) -> *mut c_void {
    let mut reader = RedisModuleIO::new(io);
    let mut is_truncated = false;
    let next = |visit: &mut dyn FnMut(&[u8])| {
        let part = reader.read_string_buffer();
        is_truncated = part.is_err();
        let part = part.ok().filter(|part| !part.as_ref().is_empty());
        part.map(|part| visit(part.as_ref())).is_some()
    };
    // SAFETY: the key name is null or lives as long as `io`.
    let (name, database) = unsafe {
        (
            read_name(api!(RedisModule_GetKeyNameFromIO)(io)),
            api!(RedisModule_GetDbIdFromIO)(io),
        )
    };
    let value = (encoding == ENCODING_VERSION)
        .then(|| T::load(name, next))
        .flatten();
    let Some(value) = value.filter(|_| !is_truncated) else {
        return ptr::null_mut();
    };
    into_server_value(value, name, database)
}

unsafe extern "C" fn rdb_save<T: DataType>(io: *mut raw::RedisModuleIO, value: *mut c_void) {
    let mut writer = RedisModuleIO::new(io);
    // SAFETY: the value is a `T`.
    let value = unsafe { &*value.cast::<T>() };
    value.on_serialize();
    // SAFETY: the key name is null or lives as long as `io`.
    let name = unsafe { read_name(api!(RedisModule_GetKeyNameFromIO)(io)) };
    value.dump(name, |part| writer.write_slice(part));
    writer.write_slice(b"");
}

unsafe extern "C" fn aof_rewrite<T: DataType>(
    io: *mut raw::RedisModuleIO,
    key: *mut raw::RedisModuleString,
    value: *mut c_void,
) {
    // SAFETY: the value is a `T`. Format `s` takes a string, and `b` a buffer and its length.
    unsafe {
        (*value.cast::<T>()).dump(None, |part| {
            api!(RedisModule_EmitAOF)(
                io,
                T::COMMAND.as_ptr(),
                c"sb".as_ptr(),
                key,
                part.as_ptr(),
                part.len(),
            )
        })
    }
}

unsafe extern "C" fn digest<T: DataType>(digest: *mut raw::RedisModuleDigest, value: *mut c_void) {
    // SAFETY: the value is a `T`, and the server only reads the slices.
    unsafe {
        (*value.cast::<T>()).dump(None, |part| {
            api!(RedisModule_DigestAddStringBuffer)(digest, part.as_ptr().cast(), part.len())
        });
        api!(RedisModule_DigestEndSequence)(digest);
    }
}

unsafe extern "C" fn mem_usage<T: DataType>(value: *const c_void) -> usize {
    // SAFETY: the value is a `T`.
    size_of::<T>().saturating_add(unsafe { &*value.cast::<T>() }.heap_bytes())
}

unsafe extern "C" fn free_effort<T: DataType>(
    _key: *mut raw::RedisModuleString,
    value: *const c_void,
) -> usize {
    // SAFETY: the value is a `T`.
    unsafe { &*value.cast::<T>() }.allocation_count()
}

unsafe extern "C" fn copy<T: DataType>(
    keys: *mut raw::RedisModuleKeyOptCtx,
    value: *const c_void,
) -> *mut c_void {
    // SAFETY: the value is a `T`, and the names live as long as `keys`.
    unsafe {
        let source = read_name(api!(RedisModule_GetKeyNameFromOptCtx)(keys));
        into_server_value(
            (*value.cast::<T>()).copy(source.unwrap_or_default()),
            read_name(api!(RedisModule_GetToKeyNameFromOptCtx)(keys)),
            api!(RedisModule_GetToDbIdFromOptCtx)(keys),
        )
    }
}

/// # Safety
///
/// `name` must be null, or valid for `'a`.
unsafe fn read_name<'a>(name: *const raw::RedisModuleString) -> Option<&'a [u8]> {
    // SAFETY: the caller guarantees that a non-null `name` is valid.
    (!name.is_null()).then(|| unsafe { RedisStr::new(name.cast_mut()) }.bytes())
}

/// Boxes `value` for the server, which stores it under `name`.
fn into_server_value<T: DataType>(value: T, name: Option<&[u8]>, database: c_int) -> *mut c_void {
    if let Some(name) = name {
        // SAFETY: takes no arguments.
        let now = unsafe { api!(RedisModule_Milliseconds)() };
        value.on_insert(KeyContext {
            name,
            database,
            now,
        });
    }
    Box::into_raw(Box::new(value)).cast()
}

unsafe extern "C" fn unlink<T: DataType>(
    ctx: *mut raw::RedisModuleKeyOptCtx,
    value: *const c_void,
) {
    // SAFETY: the value is an unborrowed `Box<T>`, and `ctx` describes its key.
    unsafe {
        let name = RedisStr::new(api!(RedisModule_GetKeyNameFromOptCtx)(ctx).cast_mut());
        (*value.cast::<T>().cast_mut())
            .on_unlink(api!(RedisModule_GetDbIdFromOptCtx)(ctx), name.bytes());
    }
}

/// Defragments a value by cloning it. That is not incremental, so a large value's data is not
/// moved.
unsafe extern "C" fn defrag<T: DataType>(
    ctx: *mut raw::RedisModuleDefragCtx,
    _key: *mut raw::RedisModuleString,
    slot: *mut *mut c_void,
) -> c_int {
    const MAX_DEFRAG_BYTES: usize = 512 << 10;
    const MAX_DEFRAG_ALLOCATIONS: usize = 1000;
    // SAFETY: `slot` holds an unborrowed `Box<T>`, which is replaced by a new one.
    unsafe {
        allocator::with_defrag_context(ctx, || {
            let mut moved = Box::<T>::new_uninit();
            let value = moved.write(*Box::from_raw(slot.read().cast::<T>()));
            if value.heap_bytes() <= MAX_DEFRAG_BYTES
                && value.allocation_count() <= MAX_DEFRAG_ALLOCATIONS
            {
                value.reallocate();
            }
            slot.write(Box::into_raw(moved).cast());
        });
    }
    0
}

unsafe extern "C" fn free<T: DataType>(value: *mut c_void) {
    // SAFETY: the value came from a `Box<T>`, and the server no longer references it.
    drop(unsafe { Box::from_raw(value.cast::<T>()) });
}
