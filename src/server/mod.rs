//! A thin safe layer over the module API. It replaces the parts of the `redis-module` crate that
//! allocate, can panic on client input, or discard errors.
//!
//! Every `unsafe` block here relies on four invariants. Its comment states only what else it needs.
//!
//! 1. The server calls the module with the global lock held, and a context is valid until that call
//!    returns. Code outside this layer reaches the API only through values that borrow the call.
//! 2. A [`RedisStr`], an [`OwnedRedisString`] or a key handle always points to a live server
//!    object.
//! 3. No key is open twice in one call. Only this layer opens keys, and it checks the names in the
//!    declared key range for duplicates first.
//! 4. Only a `Call<Write>` can commit. That takes `&mut self`, so no value is borrowed meanwhile.

/// Returns a module API function. Compiles only if [`api`] lists it, so it was checked at load.
macro_rules! api {
    ($name:ident) => {
        $crate::server::api::$name.unwrap_unchecked()
    };
}

mod access;
mod allocator;
mod api;
mod background;
mod call;
mod clock_guard;
mod commit;
mod datatype;
mod effect;
mod fast_path;
mod key;
mod keyspace;

mod prepare;
mod register;
mod reply;

mod spec;
mod string;

pub use access::{Access, Read, Write};
pub use allocator::Allocator;
pub use background::{Hooks, NextRun, register_hooks};
pub use call::{Call, generate_nonce};
pub use commit::{Edit, Plan};
pub use datatype::{DataType, KeyContext, register_type};
pub use effect::Event;
pub use fast_path::format_enabled_fast_paths;
pub use key::Key;
pub use keyspace::{Keyspace, WriteError, is_active_primary};
pub use prepare::{log_warning, prepare};
pub use register::{Command, register};
pub use reply::Reply;
pub use spec::{Arg, Keys, Spec};
pub use string::{OwnedRedisString, RedisStr};

type Ctx = *mut redis_module::raw::RedisModuleCtx;

const OK: std::ffi::c_int = redis_module::raw::REDISMODULE_OK as _;
