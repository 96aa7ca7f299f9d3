//! Read access to an open key. Reads preserve the value's encoding wherever the API allows it.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use quota_core::time::Millis;
use quota_core::{Error, Result, parse_integer};
use redis_module::{CallOptionsBuilder, CallReply, CallResult, Context, raw};

use super::datatype::{self, DataType, KeyContext};
use super::effect::Event;
use super::fast_path::peek::{self, StringValue};
use super::string::RawString;
use super::{Ctx, OK, OwnedRedisString, RedisStr};

/// Key types are raw integers, because the crate's enum panics on an unknown type.
pub(super) const EMPTY: c_int = raw::REDISMODULE_KEYTYPE_EMPTY as _;
pub(super) const STRING: c_int = raw::REDISMODULE_KEYTYPE_STRING as _;
const HASH: c_int = raw::REDISMODULE_KEYTYPE_HASH as _;
pub(super) const MODULE: c_int = raw::REDISMODULE_KEYTYPE_MODULE as _;

pub struct Key<'a> {
    /// Null after `close`, and for a missing key that was opened read-only.
    pub(super) raw: *mut raw::RedisModuleKey,
    pub(super) name: RedisStr<'a>,
    name_bytes: &'a [u8],
    /// The position of the key name in `argv`.
    pub(super) position: usize,
    pub(super) key_type: c_int,
    /// The context, if the key was opened read-only.
    read_only_ctx: Option<Ctx>,
    /// The keyspace notifications to send after the key is closed.
    pub(super) events: [Option<&'static Event>; 2],
}

impl<'a> Key<'a> {
    /// # Safety
    ///
    /// The key must be closed while `ctx` is valid, and must not be written through another handle.
    #[inline(always)]
    pub(super) unsafe fn open(
        ctx: Ctx,
        name: RedisStr<'a>,
        name_bytes: &'a [u8],
        position: usize,
        mode: c_int,
    ) -> Self {
        let read_only_ctx = (mode & raw::REDISMODULE_WRITE as c_int == 0).then_some(ctx);
        // SAFETY: `KeyType` accepts null.
        unsafe {
            let raw = api!(RedisModule_OpenKey)(ctx, name.0, mode);
            Self {
                raw,
                name,
                name_bytes,
                position,
                key_type: api!(RedisModule_KeyType)(raw),
                read_only_ctx,
                events: [None; 2],
            }
        }
    }

    #[inline(always)]
    pub(super) fn close(&mut self) {
        // SAFETY: `CloseKey` accepts null, so closing twice is harmless.
        unsafe { api!(RedisModule_CloseKey)(self.raw) };
        (self.raw, self.key_type) = (ptr::null_mut(), EMPTY);
    }

    pub fn name(&self) -> &'a [u8] {
        self.name_bytes
    }

    /// Returns the key's database. In a transaction, Valkey 9.1's `GetSelectedDb` can differ.
    #[inline]
    pub fn database(&self) -> i32 {
        // SAFETY: accepts a null handle.
        unsafe { api!(RedisModule_GetDbIdFromModuleKey)(self.raw) }
    }

    #[inline]
    pub(super) fn context(&self, now: Millis) -> KeyContext<'a> {
        KeyContext {
            name: self.name_bytes,
            database: self.database(),
            now,
        }
    }

    pub fn is_hash(&self) -> bool {
        self.key_type == HASH
    }

    pub fn is_module_type(&self) -> bool {
        self.key_type == MODULE
    }

    #[inline]
    pub fn expiry(&self) -> Option<Millis> {
        // SAFETY: called only for an existing key. Redis 8.2 and later can crash on an empty one.
        let at =
            (self.key_type != EMPTY).then(|| unsafe { api!(RedisModule_GetAbsExpire)(self.raw) });
        at.filter(|at| *at >= 0)
    }

    /// Parses a string value as an integer. Returns `None` if the key is missing.
    #[inline(always)]
    pub fn integer(&self) -> Result<Option<i64>> {
        let integer = self.with_string_value(|value| match value {
            StringValue::Integer(n) => Some(n),
            StringValue::Bytes(bytes) => parse_integer(bytes),
        })?;
        integer
            .map(|n| n.ok_or(Error::NotInteger("the counter's value")))
            .transpose()
    }

    /// Passes a string value to `read`. Returns `None` if the key is missing.
    #[inline]
    pub fn with_string<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        self.with_string_value(|value| match value {
            StringValue::Integer(n) => read(itoa::Buffer::new().format(n).as_bytes()),
            StringValue::Bytes(bytes) => read(bytes),
        })
    }

    /// The number of fields in a hash, or 0 if the key is missing.
    pub fn field_count(&self) -> Result<usize> {
        // SAFETY: accepts a null handle.
        self.exists_as(HASH)
            .map(|_| unsafe { api!(RedisModule_ValueLength)(self.raw) })
    }

    pub fn field(&self, name: RedisStr) -> Result<Option<OwnedRedisString>> {
        let mut value: RawString = ptr::null_mut();
        // SAFETY: the key is a hash, and the varargs are null-terminated. The caller owns the
        // result.
        let found = self.exists_as(HASH)?
            && unsafe {
                api!(RedisModule_HashGet)(
                    self.raw,
                    0,
                    name.0,
                    &raw mut value,
                    ptr::null::<c_void>(),
                ) == OK
            };
        Ok((found && !value.is_null()).then(|| OwnedRedisString(value)))
    }

    /// Calls `visit` at least once for each field of a hash, with its value.
    pub fn for_each_field<F: FnMut(&[u8], &[u8])>(&self, mut visit: F) -> Result<()> {
        unsafe extern "C" fn on_field<F: FnMut(&[u8], &[u8])>(
            _: *mut raw::RedisModuleKey,
            field: RawString,
            value: RawString,
            visit: *mut c_void,
        ) {
            // SAFETY: both strings are valid during the callback, and `visit` points to an `F`.
            unsafe {
                (*visit.cast::<F>())(RedisStr::new(field).bytes(), RedisStr::new(value).bytes())
            }
        }
        if self.exists_as(HASH)? {
            // SAFETY: the key is a hash, and the cursor is destroyed after its last use.
            unsafe {
                let cursor = api!(RedisModule_ScanCursorCreate)();
                while api!(RedisModule_ScanKey)(
                    self.raw,
                    cursor,
                    Some(on_field::<F>),
                    (&raw mut visit).cast(),
                ) != 0
                {}
                api!(RedisModule_ScanCursorDestroy)(cursor);
            }
        }
        Ok(())
    }

    /// Returns the module value, or `None` if the key is missing.
    #[inline]
    pub fn value<T: DataType>(&self) -> Result<Option<&T>> {
        // SAFETY: modifying a value requires `&mut` on the call that owns this key.
        Ok(self.value_pointer()?.map(|value| unsafe { &*value }))
    }

    #[inline]
    pub(super) fn value_pointer<T: DataType>(&self) -> Result<Option<*mut T>> {
        // SAFETY: the key is open.
        let value = || unsafe { get_module_value(self.raw) }.ok_or(Error::WrongType);
        self.exists_as(MODULE)?.then(value).transpose()
    }

    /// Returns whether the key exists, or `WrongType` if its type is not `key_type`.
    #[inline(always)]
    pub(super) fn exists_as(&self, key_type: c_int) -> Result<bool> {
        if self.key_type == key_type || self.key_type == EMPTY {
            Ok(self.key_type == key_type)
        } else {
            Err(Error::WrongType)
        }
    }

    #[inline(always)]
    fn with_string_value<T>(&self, read: impl FnOnce(StringValue) -> T) -> Result<Option<T>> {
        if !self.exists_as(STRING)? {
            return Ok(None);
        }
        let copy;
        // SAFETY: the key is an open string, and moving its bytes requires `&mut` on its call.
        let value = match unsafe { peek::read_string(self.raw) } {
            Some(value) => value,
            None => {
                copy = self.copy_string();
                let bytes = copy.as_deref().unwrap_or_else(|| self.borrow_string_dma());
                peek::validate_object_layout(self.raw, bytes);
                StringValue::Bytes(bytes)
            }
        };
        Ok(Some(read(value)))
    }

    /// Copies the value with `GET`, the only documented read that preserves a string's encoding.
    /// Returns `None` for a writable key, or if `GET` is renamed. The server's clock is frozen
    /// during a command, so `GET` cannot expire the open key.
    #[cold]
    fn copy_string(&self) -> Option<Vec<u8>> {
        let ctx = Context::new(self.read_only_ctx?);
        let options = CallOptionsBuilder::new().build();
        match ctx.call_ext::<_, CallResult>("GET", &options, &[self.name_bytes]) {
            Ok(CallReply::String(reply)) => Some(reply.as_bytes().to_vec()),
            _ => None,
        }
    }

    fn borrow_string_dma(&self) -> &[u8] {
        let mut len = 0;
        // SAFETY: as in `with_string_value`. This may re-encode the string, but only before its
        // first borrow.
        unsafe {
            let start = api!(RedisModule_StringDMA)(self.raw, &mut len, raw::REDISMODULE_READ as _);
            slice::from_raw_parts(start.cast(), len)
        }
    }
}

/// Returns the value of `key` if it is a `T`.
///
/// # Safety
///
/// `key` must be open or null.
#[inline]
pub(super) unsafe fn get_module_value<T: DataType>(
    key: *mut raw::RedisModuleKey,
) -> Option<*mut T> {
    // SAFETY: both functions accept any key, and only a `T` is stored under the module type of `T`.
    unsafe {
        let key_type = api!(RedisModule_ModuleTypeGetType)(key);
        (!key_type.is_null() && key_type == datatype::module_type::<T>())
            .then(|| api!(RedisModule_ModuleTypeGetValue)(key).cast())
    }
}
