//! The externally visible effects of a write: its replicated command and keyspace notification.

use std::ffi::{CStr, c_int};

use quota_core::time::Millis;
use redis_module::raw;

use super::{Ctx, OwnedRedisString, RedisStr};

/// Replication fails only if the server does not have the command, so these are checked at load.
/// Maintenance calls `UNLINK`.
pub(super) const REQUIRED_COMMANDS: [&CStr; 10] = [
    c"DECR",
    c"DECRBY",
    c"HDEL",
    c"HSET",
    c"INCR",
    c"INCRBY",
    c"PEXPIREAT",
    c"PING",
    c"SET",
    c"UNLINK",
];

/// A completed write to one key, in a form that a replica or an AOF can replay without the module.
pub(super) enum Effect<'a> {
    /// If `expiry` is `None`, the TTL is unchanged. `delta` is set if a counter was changed.
    Set {
        value: &'a [u8],
        expiry: Option<Millis>,
        existed: bool,
        delta: Option<i128>,
    },
    Expire(Millis),
    SetFields(&'a [RedisStr<'a>]),
    RemoveFields(&'a [RedisStr<'a>]),
}

impl Effect<'_> {
    /// Replicates through the documented API, which also increments the server's dirty counter.
    ///
    /// # Safety
    ///
    /// `ctx` must be the context of the running call.
    pub unsafe fn replicate(&self, ctx: Ctx, key: RedisStr) {
        let replicate = |command: &CStr, args: &[RedisStr]| {
            // SAFETY: format `s` takes a string, and `v` takes a string array and its length.
            unsafe {
                api!(RedisModule_Replicate)(
                    ctx,
                    command.as_ptr(),
                    c"sv".as_ptr(),
                    key.0,
                    args.as_ptr(),
                    args.len(),
                )
            };
        };
        match *self {
            Self::Set {
                value,
                expiry: None,
                ..
            } => replicate(
                c"SET",
                &[
                    OwnedRedisString::new(value).as_redis_str(),
                    OwnedRedisString::new(b"KEEPTTL").as_redis_str(),
                ],
            ),
            Self::Set {
                value,
                expiry: Some(at),
                ..
            } => replicate(
                c"SET",
                &[
                    OwnedRedisString::new(value).as_redis_str(),
                    OwnedRedisString::new(b"PXAT").as_redis_str(),
                    OwnedRedisString::integer(at).as_redis_str(),
                ],
            ),
            Self::Expire(at) => replicate(
                c"PEXPIREAT",
                &[OwnedRedisString::integer(at).as_redis_str()],
            ),
            Self::SetFields(fields_and_values) => replicate(c"HSET", fields_and_values),
            Self::RemoveFields(fields) => replicate(c"HDEL", fields),
        }
    }
}

/// A keyspace notification. It has the event name of the equivalent built-in command.
pub struct Event {
    pub(super) class: c_int,
    pub(super) name: &'static CStr,
}

impl Event {
    pub(super) const INCRBY: &Self = &Self {
        class: raw::REDISMODULE_NOTIFY_STRING,
        name: c"incrby",
    };
    pub(super) const SET: &Self = &Self {
        class: raw::REDISMODULE_NOTIFY_STRING,
        name: c"set",
    };
    pub(super) const HSET: &Self = &Self {
        class: raw::REDISMODULE_NOTIFY_HASH,
        name: c"hset",
    };
    pub(super) const HDEL: &Self = &Self {
        class: raw::REDISMODULE_NOTIFY_HASH,
        name: c"hdel",
    };
    pub(super) const EXPIRE: &Self = &Self {
        class: raw::REDISMODULE_NOTIFY_GENERIC,
        name: c"expire",
    };
    pub(super) const DEL: &Self = &Self {
        class: raw::REDISMODULE_NOTIFY_GENERIC,
        name: c"del",
    };
    pub(super) const ALERT: &Self = &Self::for_module(c"quota.alert");

    /// Creates the event for a change to a value of the module's data type.
    pub const fn for_module(name: &'static CStr) -> Self {
        Self {
            class: raw::REDISMODULE_NOTIFY_MODULE,
            name,
        }
    }
}
