//! Borrowed and owned forms of the server's binary-safe string.

use std::marker::PhantomData;
use std::{ptr, slice};

use redis_module::raw::RedisModuleString;

pub(super) type RawString = *mut RedisModuleString;

/// A server string borrowed for `'a`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RedisStr<'a>(pub(super) RawString, PhantomData<&'a [u8]>);

impl<'a> RedisStr<'a> {
    /// # Safety
    ///
    /// `raw` must remain valid and unmodified for `'a`.
    pub(super) unsafe fn new(raw: RawString) -> Self {
        Self(raw, PhantomData)
    }

    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        let mut len = 0;
        // SAFETY: the bytes live as long as the string.
        unsafe {
            let start = api!(RedisModule_StringPtrLen)(self.0, &mut len);
            slice::from_raw_parts(start.cast(), len)
        }
    }
}

/// Owns one reference to a server string.
pub struct OwnedRedisString(pub(super) RawString);

impl OwnedRedisString {
    pub(super) fn new(bytes: &[u8]) -> Self {
        // SAFETY: the server copies the slice. A string needs no context.
        Self(unsafe {
            api!(RedisModule_CreateString)(ptr::null_mut(), bytes.as_ptr().cast(), bytes.len())
        })
    }

    pub(super) fn integer(n: i64) -> Self {
        Self::new(itoa::Buffer::new().format(n).as_bytes())
    }

    pub fn as_redis_str(&self) -> RedisStr<'_> {
        // SAFETY: `self` holds a reference to the string.
        unsafe { RedisStr::new(self.0) }
    }
}

impl Drop for OwnedRedisString {
    fn drop(&mut self) {
        // SAFETY: `self` owns the reference. No context tracks it, as `AutoMemory` is never
        // enabled.
        unsafe { api!(RedisModule_FreeString)(ptr::null_mut(), self.0) }
    }
}
