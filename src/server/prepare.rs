//! Load-time checks of the server, and the module's options.

use std::ffi::{CStr, CString, c_int, c_void};
use std::{panic, ptr};

use redis_module::{Context, ModuleOptions};

use super::effect::REQUIRED_COMMANDS;
use super::{OK, OwnedRedisString, api, fast_path};

/// Checks the server and sets the module's options. An error is the predicate of a log message that
/// starts with "the module".
pub fn prepare(ctx: &Context, use_fast_paths: bool) -> Result<(), String> {
    let missing = api::find_missing().join(", ");
    if !missing.is_empty() {
        return Err(format!(
            "needs Redis 7.0.5 or later, or Valkey. This server does not export {missing}"
        ));
    }
    install_panic_hook();
    if let Some(command) = REQUIRED_COMMANDS
        .iter()
        .find(|command| !has_command(ctx, command))
    {
        let command = command.to_string_lossy();
        return Err(format!(
            "replicates its writes as {command}, which rename-command has renamed or disabled"
        ));
    }

    // A rejection must not invalidate WATCH, so closing a key must not signal a modification. A
    // corrupt dump must return an error instead of aborting the server.
    let mut options = ModuleOptions::NO_IMPLICIT_SIGNAL_MODIFIED
        | ModuleOptions::HANDLE_IO_ERRORS
        | ModuleOptions::HANDLE_REPL_ASYNC_LOAD;
    let is_valkey = has_api(c"ValkeyModule_SetModuleOptions");
    if is_valkey {
        // `HANDLE_FORKLESS` stays unset. A forkless save serializes an account on another thread
        // while reads update its caches, and `Keyspace` would see an account in use as missing.
        const SKIP_COMMAND_VALIDATION: c_int = 1 << 4; // Validated once, above.
        const HANDLE_ATOMIC_SLOT_MIGRATION: c_int = 1 << 5;
        options |=
            ModuleOptions::from_bits_retain(SKIP_COMMAND_VALIDATION | HANDLE_ATOMIC_SLOT_MIGRATION);
    }
    // SAFETY: takes no arguments.
    let [_, major, minor, _] = unsafe { api!(RedisModule_GetServerVersion)() }.to_be_bytes();
    if use_fast_paths {
        fast_path::enable_if_tested(is_valkey, major, minor, options.bits());
    }
    ctx.log_notice(&format!(
        "Shortcuts: {}",
        fast_path::format_enabled_fast_paths()
    ));
    ctx.set_module_options(options);
    Ok(())
}

/// Writes panic messages to the server log, because services often discard standard error. The
/// server then aborts and adds its crash report.
fn install_panic_hook() {
    panic::set_hook(Box::new(|panic| {
        log_warning(&format!("The module {panic}"))
    }));
}

/// Writes `message` to the server log as one line.
pub fn log_warning(message: &str) {
    let text = CString::new(message.replace(['\n', '\0'], " ")).unwrap_or_default();
    // SAFETY: `Log` accepts a null context, and `%s` takes a C string. The crate's logger would use
    // the text as the format string.
    unsafe {
        api!(RedisModule_Log)(
            ptr::null_mut(),
            c"warning".as_ptr(),
            c"<quota> %s".as_ptr(),
            text.as_ptr(),
        );
    }
}

fn has_api(name: &CStr) -> bool {
    let mut function = ptr::null_mut::<c_void>();
    // SAFETY: every server has `GetApi`, which writes one pointer.
    unsafe { api!(RedisModule_GetApi)(name.as_ptr(), (&raw mut function).cast()) == OK }
}

/// Probes with `GetCommandKeys`, which resolves `command` as replication does but executes nothing.
fn has_command(ctx: &Context, command: &CStr) -> bool {
    let mut name = OwnedRedisString::new(command.to_bytes());
    let mut count = 0;
    // SAFETY: `argv` has one string, too few for a command with keys, so no array is allocated.
    unsafe { api!(RedisModule_GetCommandKeys)(ctx.ctx, &mut name.0, 1, &mut count) };
    std::io::Error::last_os_error().kind() != std::io::ErrorKind::NotFound
}
