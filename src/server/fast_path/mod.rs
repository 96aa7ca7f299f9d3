//! Optimizations that depend on server internals instead of the documented API. Users know them as
//! "shortcuts". They are enabled only on tested server versions, the load argument `shortcuts no`
//! disables them, and they never change a result. Only [`peek`] depends on a memory layout.
//!
//! The table shows the server's total instructions per call, measured with callgrind on Redis 8.8
//! over 3,000 pipelined calls on 100 balances.
//!
//! |                               | `REMAINDECR` | With `ONCE` | 3-leg `SPEND` | `REMAINGET` |
//! |-------------------------------|-------------:|------------:|--------------:|------------:|
//! | With every fast path          |        6,950 |      16,890 |        22,590 |       5,390 |
//! | Without [`replicate`]         |        9,990 |      22,370 |        25,310 |       5,380 |
//! | Without just its swap         |        9,150 |      22,400 |        22,380 |       5,380 |
//! | Without [`close_and_signal`]  |        7,610 |      18,020 |        24,140 |       5,360 |
//! | Without [`peek`]              |        7,060 |      17,020 |        22,590 |       9,720 |

mod flags;
pub(super) mod peek;
mod replicate;

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

pub use flags::format_enabled_fast_paths;
use flags::{FastPath, REPLICATE, SIGNAL};
use redis_module::ModuleOptions;
pub(super) use replicate::{replicate_change, replicate_string_write};

use super::Ctx;

/// The module's options, for [`close_and_signal`].
static OPTIONS: AtomicI32 = AtomicI32::new(0);

/// Enables the fast paths for a tested version: one of `SUPPORTED` or `TESTED_MANUALLY` in the
/// Makefile.
pub(super) fn enable_if_tested(is_valkey: bool, major: u8, minor: u8, options: i32) {
    let fast_paths: &[&FastPath] = match (is_valkey, major, minor) {
        (false, 7 | 8, 0 | 2 | 4) | (true, 8, 1) | (true, 9, 0..=2) => &[&REPLICATE],
        (false, 8, 6 | 8 | 10 | 12) => &[&REPLICATE, &SIGNAL],
        _ => return,
    };
    fast_paths.iter().for_each(|fast_path| fast_path.enable());
    OPTIONS.store(options, Relaxed);
    peek::request_validation();
}

/// Calls `close` so that it also signals the key as modified. Returns `false`, without calling it,
/// if the fast path is disabled.
///
/// Since Redis 8.6, `SignalModifiedKey` repeats the key lookup, but the implicit signal in
/// `CloseKey` does not. The module disables the implicit signal, so this enables it for one key.
///
/// # Safety
///
/// `ctx` must be the context of the running call.
#[inline(always)]
pub(super) unsafe fn close_and_signal(ctx: Ctx, close: impl FnOnce()) -> bool {
    let options = OPTIONS.load(Relaxed);
    if SIGNAL.is_enabled() {
        // SAFETY: the caller guarantees `ctx`. No other module code runs between the two calls.
        unsafe {
            api!(RedisModule_SetModuleOptions)(
                ctx,
                options & !ModuleOptions::NO_IMPLICIT_SIGNAL_MODIFIED.bits(),
            );
            close();
            api!(RedisModule_SetModuleOptions)(ctx, options);
        }
    }
    SIGNAL.is_enabled()
}
