//! Command metadata for `COMMAND INFO`, `COMMAND DOCS`, ACLs and cluster routing.

use std::ffi::{CStr, c_int};
use std::{mem, ptr};

use redis_module::commands::{BeginSearch, FindKeys, KeySpec, KeySpecFlags, get_redis_key_spec};
use redis_module::raw;

use super::OK;

pub struct Spec {
    pub name: &'static CStr,
    pub summary: &'static CStr,
    pub complexity: &'static CStr,
    pub since: &'static CStr,
    /// Includes the command name. A negative value is a minimum.
    pub arity: c_int,
    /// Excludes `write` and `readonly`, which are derived from `Command::Access`.
    pub flags: &'static str,
    pub acl_categories: &'static CStr,
    pub keys: Keys,
    pub args: &'static [Arg],
}

/// The positions of a command's keys. Only a single first/last/step range is safe on every server:
/// some call a command's `getkeys` handler on an I/O thread, and then crash.
#[derive(Clone, Copy)]
pub enum Keys {
    None,
    /// The first argument.
    First,
    /// The first argument and every `step`th after it, excluding the last `trailing` arguments.
    Range {
        step: usize,
        trailing: usize,
    },
    /// Like `Range`, but a key may occur more than once.
    Repeatable {
        step: usize,
        trailing: usize,
    },
}

impl Keys {
    /// Returns whether `positions` are exactly the keys of a call with `argument_count` arguments.
    #[inline(always)]
    pub(super) fn matches(self, positions: &[usize], argument_count: usize) -> bool {
        let (step, end) = match self {
            Self::None => (1, 0),
            Self::First => (1, 2),
            Self::Range { step, trailing } | Self::Repeatable { step, trailing } => {
                (step, argument_count.saturating_sub(trailing))
            }
        };
        let mut next = 1_usize;
        let is_next = |position: &usize| {
            mem::replace(&mut next, position.saturating_add(step)) == *position && *position < end
        };
        positions.iter().all(is_next) && next >= end
    }
}

/// One argument in `COMMAND DOCS`, from which `redis-cli` builds its hints.
#[derive(Clone, Copy)]
pub struct Arg {
    name: &'static CStr,
    arg_type: raw::RedisModuleCommandArgType,
    token: Option<&'static CStr>,
    flags: u32,
    subargs: &'static [Arg],
}

impl Arg {
    const fn new(name: &'static CStr, arg_type: raw::RedisModuleCommandArgType) -> Self {
        Self {
            name,
            arg_type,
            token: None,
            flags: 0,
            subargs: &[],
        }
    }

    pub const fn key(name: &'static CStr) -> Self {
        Self::new(
            name,
            raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_KEY,
        )
    }

    pub const fn integer(name: &'static CStr) -> Self {
        Self::new(
            name,
            raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_INTEGER,
        )
    }

    pub const fn string(name: &'static CStr) -> Self {
        Self::new(
            name,
            raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_STRING,
        )
    }

    /// An option without a value.
    pub const fn flag(name: &'static CStr, token: &'static CStr) -> Self {
        Self::new(
            name,
            raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_PURE_TOKEN,
        )
        .with_token(token)
    }

    pub const fn block(name: &'static CStr, subargs: &'static [Arg]) -> Self {
        Self {
            subargs,
            ..Self::new(
                name,
                raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_BLOCK,
            )
        }
    }

    pub const fn with_token(self, token: &'static CStr) -> Self {
        Self {
            token: Some(token),
            ..self
        }
    }

    pub const fn optional(self) -> Self {
        Self {
            flags: self.flags | raw::REDISMODULE_CMD_ARG_OPTIONAL,
            ..self
        }
    }

    /// Marks the argument as repeatable. Its token, if any, is repeated with it.
    pub const fn repeated(self) -> Self {
        let token = if self.token.is_some() {
            raw::REDISMODULE_CMD_ARG_MULTIPLE_TOKEN
        } else {
            0
        };
        Self {
            flags: self.flags | raw::REDISMODULE_CMD_ARG_MULTIPLE | token,
            ..self
        }
    }
}

impl Spec {
    /// Registers the metadata, and returns whether the server accepted it.
    ///
    /// # Safety
    ///
    /// `command` must have been created by this module.
    pub(super) unsafe fn set_command_info(
        &self,
        command: *mut raw::RedisModuleCommand,
        writes: bool,
    ) -> bool {
        static VERSION: raw::RedisModuleCommandInfoVersion = raw::RedisModuleCommandInfoVersion {
            version: 1,
            sizeof_historyentry: size_of::<raw::RedisModuleCommandHistoryEntry>(),
            sizeof_keyspec: size_of::<raw::RedisModuleCommandKeySpec>(),
            sizeof_arg: size_of::<raw::RedisModuleCommandArg>(),
        };
        let range = match self.keys {
            Keys::None => None,
            Keys::First => Some(FindKeys::new_range(0, 1, 0)),
            Keys::Range { step, trailing } | Keys::Repeatable { step, trailing } => Some(
                FindKeys::new_range((-1_i32).saturating_sub(trailing as c_int), step as c_int, 0),
            ),
        };
        let flags = KeySpecFlags::ACCESS
            | if writes {
                KeySpecFlags::READ_WRITE | KeySpecFlags::UPDATE
            } else {
                KeySpecFlags::READ_ONLY
            };
        let key_spec =
            range.map(|range| KeySpec::new(None, flags, BeginSearch::new_index(1), range));
        let mut key_specs = get_redis_key_spec(Vec::from_iter(key_spec));
        let mut arrays = Vec::new();
        let info = raw::RedisModuleCommandInfo {
            version: &VERSION,
            summary: self.summary.as_ptr(),
            complexity: self.complexity.as_ptr(),
            since: self.since.as_ptr(),
            history: ptr::null_mut(),
            tips: ptr::null(),
            arity: self.arity,
            key_specs: key_specs.as_mut_ptr(),
            args: build_raw_args(self.args, &mut arrays),
        };
        // SAFETY: everything that `info` points to outlives the call, and the server copies it.
        unsafe { api!(RedisModule_SetCommandInfo)(command, &info) == OK }
    }
}

/// Converts `args` to a zero-terminated C array. `arrays` owns it and its nested arrays.
fn build_raw_args(
    args: &[Arg],
    arrays: &mut Vec<Vec<raw::RedisModuleCommandArg>>,
) -> *mut raw::RedisModuleCommandArg {
    if args.is_empty() {
        return ptr::null_mut();
    }
    // SAFETY: the struct holds only integers and raw pointers.
    let zeroed: raw::RedisModuleCommandArg = unsafe { mem::zeroed() };
    let is_key =
        |arg: &Arg| arg.arg_type == raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_KEY;
    let raw_arg = |arg: &Arg| raw::RedisModuleCommandArg {
        name: arg.name.as_ptr(),
        type_: arg.arg_type,
        key_spec_index: if is_key(arg) { 0 } else { -1 },
        token: arg.token.map_or(ptr::null(), CStr::as_ptr),
        flags: arg.flags as c_int,
        subargs: build_raw_args(arg.subargs, arrays),
        ..zeroed
    };
    let mut array: Vec<_> = args.iter().map(raw_arg).chain([zeroed]).collect();
    let start = array.as_mut_ptr();
    arrays.push(array);
    start
}
