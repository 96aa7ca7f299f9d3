//! The global allocator. Only memory from the server's allocator counts toward `maxmemory`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;

use redis_module::raw;

/// The server's allocator, or the system allocator in a program that links this crate for `keys`.
/// In a server nothing is allocated before the API is initialized, so the two never mix.
pub struct Allocator;

/// The alignment that every server build guarantees. A block with a larger alignment is placed
/// inside an oversized allocation, whose address is stored just before the block.
const SERVER_ALIGN: usize = size_of::<*mut u8>();

/// A block up to this size is resized by copying it. It would rarely grow in place, and jemalloc's
/// attempt to do that takes about 600 instructions.
const MAX_COPIED_BYTES: usize = 512;

thread_local! {
    /// Non-null while this thread runs [`with_defrag_context`].
    static DEFRAG_CONTEXT: Cell<*mut raw::RedisModuleDefragCtx> = const { Cell::new(ptr::null_mut()) };
}

/// Runs `work`, and passes each block that it allocates through active defragmentation. Cloning a
/// value therefore moves it out of sparse pages, without traversing its pointers.
///
/// # Safety
///
/// `ctx` must be the context of the running defrag callback.
pub(super) unsafe fn with_defrag_context(ctx: *mut raw::RedisModuleDefragCtx, work: impl FnOnce()) {
    DEFRAG_CONTEXT.set(ctx);
    work();
    DEFRAG_CONTEXT.set(ptr::null_mut());
}

fn is_in_server() -> bool {
    // SAFETY: the API pointers are written once, at load, before any other thread calls the module.
    unsafe { raw::RedisModule_Alloc }.is_some()
}

/// Never returns null: the server aborts when it is out of memory.
fn allocate_from_server(size: usize) -> *mut u8 {
    let defrag = DEFRAG_CONTEXT.get();
    // SAFETY: the API is initialized, and `DEFRAG_CONTEXT` is non-null only while it is valid.
    unsafe {
        let block = api!(RedisModule_Alloc)(size);
        if defrag.is_null() {
            return block.cast();
        }
        let moved = api!(RedisModule_DefragAlloc)(defrag, block);
        if moved.is_null() { block } else { moved }.cast()
    }
}

// SAFETY: `alloc` and `dealloc` branch on the same alignment, so each block is freed correctly.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !is_in_server() {
            // SAFETY: `System` has the same preconditions as this method.
            return unsafe { System.alloc(layout) };
        }
        if layout.align() <= SERVER_ALIGN {
            return allocate_from_server(layout.size());
        }
        let outer = allocate_from_server(layout.size().saturating_add(layout.align()));
        // SAFETY: the block's offset in `outer` is at least one pointer and at most `align` bytes.
        unsafe {
            let earliest = outer.add(SERVER_ALIGN);
            let block = earliest.add(earliest.align_offset(layout.align()));
            block.cast::<*mut u8>().sub(1).write(outer);
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from `alloc` with this layout.
        unsafe {
            if !is_in_server() {
                System.dealloc(block, layout);
            } else if layout.align() <= SERVER_ALIGN {
                api!(RedisModule_Free)(block.cast());
            } else {
                api!(RedisModule_Free)(block.cast::<*mut u8>().sub(1).read().cast());
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the block came from `alloc` with `layout`, and the caller guarantees a valid
        // `size`.
        unsafe {
            if !is_in_server() {
                return System.realloc(block, layout, size);
            }
            if layout.align() <= SERVER_ALIGN && layout.size() > MAX_COPIED_BYTES {
                return api!(RedisModule_Realloc)(block.cast(), size).cast();
            }
            let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            ptr::copy_nonoverlapping(block, new, size.min(layout.size()));
            self.dealloc(block, layout);
            new
        }
    }
}
