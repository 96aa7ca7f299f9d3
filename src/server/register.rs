//! Command registration and dispatch.
//!
//! The crate's `#[command]` is unusable here: it prevents loading on Redis 7.0, and its handlers
//! allocate an argument vector per call.

use std::cell::Cell;
use std::ffi::{CString, c_int};
use std::slice;

use quota_core::{Error, Result};
use redis_module::{Context, raw};
use smallvec::SmallVec;

use super::string::RawString;
use super::{Access, Call, Ctx, Keys, OK, RedisStr, Spec};
use crate::args::Args;

pub trait Command {
    const SPEC: Spec;
    type Access: Access;
    type Request<'a>;

    /// Parses the arguments, without side effects.
    fn parse<'a>(args: &mut Args<'a>) -> Result<Self::Request<'a>>;

    /// Writes the reply, or returns an error before any write or reply.
    fn run(call: &mut Call<Self::Access>, request: &Self::Request<'_>) -> Result<()>;
}

pub fn register<C: Command>(ctx: &Context) -> std::result::Result<(), String> {
    let (spec, ctx, writes) = (C::SPEC, ctx.ctx, C::Access::WRITES);
    let flags = format!(
        "{} {}",
        if writes { "write" } else { "readonly" },
        spec.flags
    );
    let (name, flags) = (
        spec.name.as_ptr(),
        CString::new(flags.trim_end()).unwrap_or_default(),
    );
    // SAFETY: all strings are C strings, and the command is looked up only after it is created.
    let registered = unsafe {
        api!(RedisModule_CreateCommand)(ctx, name, Some(dispatch::<C>), flags.as_ptr(), 0, 0, 0)
            == OK
            && {
                let command = api!(RedisModule_GetCommand)(ctx, name);
                // Redis 7.0 has no ACL categories for module commands.
                let set_categories = raw::RedisModule_SetCommandACLCategories;
                spec.set_command_info(command, writes)
                    && set_categories
                        .is_none_or(|set| set(command, spec.acl_categories.as_ptr()) == OK)
            }
    };
    registered
        .then_some(())
        .ok_or_else(|| format!("cannot register {:?}", spec.name))
}

extern "C" fn dispatch<C: Command>(ctx: Ctx, argv: *mut RawString, argc: c_int) -> c_int {
    // SAFETY: `argv` has `argc` strings that outlive the call, and `Cell` is `repr(transparent)`.
    let argv: &[Cell<RawString>] = unsafe { slice::from_raw_parts(argv.cast(), argc as usize) };
    let mut arguments = SmallVec::<&[u8], 16>::with_capacity(argv.len());
    // SAFETY: as above.
    argv.iter()
        .for_each(|raw| arguments.push(unsafe { RedisStr::new(raw.get()) }.bytes()));
    // SAFETY: these are the handler's arguments, and `call` is dropped before it returns.
    let mut call = unsafe { Call::new(ctx, argv, &arguments) };
    if let Err(error) = execute::<C>(&mut call) {
        call.reply().error(&error.to_string());
    }
    OK
}

#[inline(always)]
fn execute<C: Command>(call: &mut Call<C::Access>) -> Result<()> {
    let mut args = Args::new(call.arguments);
    let request = C::parse(&mut args);
    // Borrow the request, because unwrapping it would copy a large struct.
    let (request, keys) = match (&request, args.finish()) {
        (Ok(request), Ok(keys)) => (request, keys),
        (&Err(error), _) | (_, Err(error)) => {
            call.reply().error(&args.format_error(error));
            return Ok(());
        }
    };
    // ACLs and cluster routing checked only the declared keys, so no other key may be opened.
    if !C::SPEC.keys.matches(keys, call.arguments.len()) {
        return Err(Error::Syntax(
            "the key positions do not match the command's key specification",
        ));
    }
    match C::SPEC.keys {
        Keys::Repeatable { .. } => call.open_repeatable_keys(keys),
        _ => call.open_keys(keys)?,
    }
    C::run(call, request)?;
    call.replicate_ping_if_needed();
    Ok(())
}
