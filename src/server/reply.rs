//! Writes a call's reply. Client-supplied bytes are sent as bulk strings, or escaped in an error.

use std::ffi::c_long;
use std::marker::PhantomData;

use quota_core::protocol::Encoder;
use redis_module::Context;

use super::Ctx;

#[derive(Clone, Copy)]
pub struct Reply<'a>(Ctx, PhantomData<&'a ()>);

impl Reply<'_> {
    /// # Safety
    ///
    /// `ctx` must be the context of a call that outlives the reply.
    pub(super) unsafe fn new(ctx: Ctx) -> Self {
        Self(ctx, PhantomData)
    }

    #[inline]
    pub fn integer(self, n: i64) -> Self {
        // SAFETY: the context is valid.
        unsafe { api!(RedisModule_ReplyWithLongLong)(self.0, n) };
        self
    }

    pub fn count(self, n: usize) -> Self {
        self.integer(n as i64)
    }

    #[inline]
    pub fn integer_or_nil(self, n: Option<i64>) -> Self {
        n.map_or_else(|| self.nil(), |n| self.integer(n))
    }

    pub fn nil(self) -> Self {
        // SAFETY: the context is valid.
        unsafe { api!(RedisModule_ReplyWithNull)(self.0) };
        self
    }

    pub fn ok(self) -> Self {
        // SAFETY: the context is valid, and the text is a C string.
        unsafe { api!(RedisModule_ReplyWithSimpleString)(self.0, c"OK".as_ptr()) };
        self
    }

    pub fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        // SAFETY: the context is valid, and the server copies the slice.
        unsafe {
            api!(RedisModule_ReplyWithStringBuffer)(self.0, bytes.as_ptr().cast(), bytes.len())
        };
        self
    }

    pub fn bytes_array(self, names: &[impl AsRef<[u8]>]) -> Self {
        names.iter().fold(self.array(names.len()), Self::bytes)
    }

    /// Starts an array. The caller must then write `len` elements.
    #[inline]
    pub fn array(self, len: usize) -> Self {
        // SAFETY: the context is valid.
        unsafe { api!(RedisModule_ReplyWithArray)(self.0, len as c_long) };
        self
    }

    /// Starts a map, which is a flat array in RESP2. The caller must then write `len` pairs.
    pub fn map(self, len: usize) -> Self {
        // SAFETY: the context is valid.
        unsafe { api!(RedisModule_ReplyWithMap)(self.0, len as c_long) };
        self
    }

    #[cold]
    pub(super) fn error(self, message: &str) {
        Context::new(self.0).reply_error_string(message);
    }
}

impl Encoder for Reply<'_> {
    fn write_nil(&mut self) {
        self.nil();
    }

    fn write_integer(&mut self, value: i64) {
        self.integer(value);
    }

    fn write_bytes(&mut self, value: &[u8]) {
        self.bytes(value);
    }

    fn begin_array(&mut self, len: usize) {
        self.array(len);
    }
}
