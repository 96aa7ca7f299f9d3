//! Schedules the background work, and dispatches the server's database events.
//!
//! The server wraps everything that one timer callback replicates in a transaction, which is
//! harmful if it spans cluster slots or is truncated in an AOF. So each step has its own timer.
//! Timers are created in batches, and the server serves clients between batches.
//!
//! Timers use the wall clock, so a pending timer is delayed if the clock is set back. Progress
//! therefore never depends on one: each cron tick starts a new batch.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;

use std::time::{Duration, Instant};
use std::{hint, ptr};

use redis_module::{Context, raw};

use super::{Ctx, Keyspace, OK, Write, clock_guard, keyspace};

/// While there is a backlog, the batch size doubles until a batch's steps take this long.
const MAX_BATCH_DURATION: Duration = Duration::from_micros(150);

pub struct Hooks {
    /// Whether a cron tick should start a timer batch.
    pub has_work: fn() -> bool,
    /// Runs one bounded step of work. It must not write unless `is_time_trusted`.
    pub step: fn(&mut Keyspace<Write>, is_time_trusted: bool) -> NextRun,
    /// Called on every cron tick.
    pub on_tick: fn(&mut Keyspace<Write>),
    /// Called after `SWAPDB`.
    pub on_swap: fn(i32, i32),
    /// Called before a database is flushed. `None` means all databases.
    pub on_flush: fn(Option<i32>),
    /// Called when the server loads a dataset or changes its replication role.
    pub on_reset: fn(),
}

/// When to run the next timer batch.
#[derive(Clone, Copy, PartialEq)]
pub enum NextRun {
    /// In the next event loop iteration, after pending clients are served.
    Immediate,
    /// After 1 ms.
    Delayed,
    NextCronTick,
}

#[derive(Clone, Copy)]
struct TimerBatch {
    /// A timer with a different generation is stale and does nothing.
    generation: u64,
    size: usize,
    delay: Duration,
    step_count: usize,
    elapsed: Duration,
}

thread_local! {
    /// Cron ticks and timers both run on the main thread.
    static CURRENT_BATCH: Cell<TimerBatch> = const { Cell::new(TimerBatch::new(0, 1, Duration::ZERO)) };
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();

/// Must be the last fallible step of loading: Redis 7.0 keeps sending events to a module whose load
/// failed. The crate's event macros are unusable for the same reason, as they subscribe first.
pub fn register_hooks(ctx: &Context, hooks: Hooks) -> Result<(), String> {
    HOOKS.get_or_init(|| hooks);
    keyspace::init_detached_context(ctx);
    for id in [
        raw::REDISMODULE_EVENT_CRON_LOOP,
        raw::REDISMODULE_EVENT_FLUSHDB,
        raw::REDISMODULE_EVENT_LOADING,
        raw::REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED,
        raw::REDISMODULE_EVENT_SWAPDB,
    ] {
        let event = raw::RedisModuleEvent { id, dataver: 1 };
        // SAFETY: `ctx` is the context of `OnLoad`.
        if unsafe { api!(RedisModule_SubscribeToServerEvent)(ctx.ctx, event, Some(on_event)) } != OK
        {
            return Err(format!("cannot subscribe to server event {id}"));
        }
    }
    Ok(())
}

unsafe extern "C" fn on_event(
    ctx: Ctx,
    event: raw::RedisModuleEvent,
    phase: u64,
    info: *mut c_void,
) {
    let Some(hooks) = HOOKS.get() else {
        return;
    };
    match event.id {
        raw::REDISMODULE_EVENT_CRON_LOOP => {
            let started = Instant::now();
            // SAFETY: `ctx` is this callback's context, and no key is open.
            let mut keyspace = unsafe { Keyspace::new(ctx) };
            clock_guard::check_time(started, keyspace.now);
            (hooks.on_tick)(&mut keyspace);
            if (hooks.has_work)() {
                start_batch();
            }
        }
        raw::REDISMODULE_EVENT_FLUSHDB if phase == raw::REDISMODULE_SUBEVENT_FLUSHDB_START => {
            // SAFETY: this is the event's documented payload type.
            let database = unsafe { &*info.cast::<raw::RedisModuleFlushInfoV1>() }.dbnum;
            (hooks.on_flush)((database >= 0).then_some(database));
        }
        raw::REDISMODULE_EVENT_SWAPDB => {
            // SAFETY: this is the event's documented payload type.
            let info = unsafe { &*info.cast::<raw::RedisModuleSwapDbInfoV1>() };
            (hooks.on_swap)(info.dbnum_first, info.dbnum_second);
        }
        raw::REDISMODULE_EVENT_LOADING | raw::REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED => {
            (hooks.on_reset)()
        }
        _ => {}
    }
}

impl TimerBatch {
    const fn new(generation: u64, size: usize, delay: Duration) -> Self {
        Self {
            generation,
            size,
            delay,
            step_count: 0,
            elapsed: Duration::ZERO,
        }
    }

    fn next(self, size: usize, delay: Duration) -> Self {
        Self::new(self.generation.wrapping_add(1), size, delay)
    }
}

fn start_batch() {
    let planned = CURRENT_BATCH.get();
    let batch = planned.next(planned.size, planned.delay);
    CURRENT_BATCH.set(batch);
    let ctx = Context::new(keyspace::detached_context());
    let started = Instant::now();
    for _ in 0..batch.size {
        ctx.create_timer(batch.delay, on_timer, batch.generation);
    }
    // The server offsets timers with equal deadlines by 1 microsecond each. Spin until the last is
    // due, because a timer that is not yet due when the server checks is delayed by 1 ms.
    while started.elapsed().as_micros() <= batch.size as u128 {
        hint::spin_loop();
    }
}

fn on_timer(ctx: &Context, generation: u64) {
    let mut batch = CURRENT_BATCH.get();
    let Some(hooks) = HOOKS.get().filter(|_| generation == batch.generation) else {
        return;
    };
    let started = Instant::now();
    // SAFETY: `ctx` is this callback's context, and no key is open.
    let mut keyspace = unsafe { Keyspace::new(ctx.ctx) };
    let is_time_trusted = clock_guard::check_time(started, keyspace.now);
    let next_run = (hooks.step)(&mut keyspace, is_time_trusted);
    batch.step_count = batch.step_count.saturating_add(1);
    batch.elapsed = batch.elapsed.saturating_add(started.elapsed());

    let next_size = if next_run == NextRun::NextCronTick {
        return CURRENT_BATCH.set(batch.next(1, Duration::ZERO));
    } else if batch.elapsed >= MAX_BATCH_DURATION {
        batch.step_count
    } else if batch.step_count == batch.size {
        batch.size.saturating_mul(2)
    } else {
        return CURRENT_BATCH.set(batch);
    };
    let delay = Duration::from_millis((next_run == NextRun::Delayed).into());
    CURRENT_BATCH.set(batch.next(next_size, delay));

    // A timer created in a timer callback is delayed by 1 ms, so create them from the event loop.
    extern "C" fn on_next_iteration(_: *mut c_void) {
        start_batch();
    }
    // SAFETY: the callback takes no data.
    unsafe { api!(RedisModule_EventLoopAddOneShot)(Some(on_next_iteration), ptr::null_mut()) };
}
