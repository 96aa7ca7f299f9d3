//! Reads a string directly from the server's object. `StringDMA` would re-encode it, and calling
//! `GET` nearly doubles the cost of a read.
//!
//! This is the only fast path that depends on a memory layout, which can differ between builds of
//! one version. So it stays disabled until a read through the API has validated the layout.

use std::ffi::{c_int, c_void};
use std::io::{self, Read};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use redis_module::{logging, raw};

use super::flags::PEEK;
use crate::server::string::RedisStr;

/// The leading fields of `RedisModuleKey`.
#[repr(C)]
struct KeyHeader {
    context_database_and_name: [*const c_void; 3],
    value: *mut ObjectHeader,
}

/// The leading fields of `robj`. A `RedisModuleString` is also a `robj`.
#[repr(C)]
struct ObjectHeader {
    type_and_encoding: u8,
    /// The value for the integer encoding, and otherwise a pointer to the bytes.
    content: i64,
}

// The values of `type_and_encoding` for a string. Redis 8.12 has a fifth encoding bit in the next
// byte, which no string sets.
const RAW: u8 = 0x00;
const INTEGER: u8 = 0x10;
const EMBEDDED: u8 = 0x80;

static IS_VALIDATION_PENDING: AtomicBool = AtomicBool::new(false);

/// A string value in the server's encoding.
pub enum StringValue<'a> {
    Integer(i64),
    Bytes(&'a [u8]),
}

/// Requests validation of the layout by the next string read.
pub(super) fn request_validation() {
    IS_VALIDATION_PENDING.store(true, Relaxed);
}

/// Returns `None` while the fast path is disabled.
///
/// # Safety
///
/// `key` must be an open string that is not modified during `'a`.
#[inline(always)]
pub unsafe fn read_string<'a>(key: *mut raw::RedisModuleKey) -> Option<StringValue<'a>> {
    // SAFETY: the layouts are validated, and every non-integer encoding has a byte buffer.
    PEEK.is_enabled().then(|| unsafe {
        let object = (*key.cast::<KeyHeader>()).value;
        match (*object).type_and_encoding {
            INTEGER => StringValue::Integer((*object).content),
            _ => StringValue::Bytes(RedisStr::new(object.cast()).bytes()),
        }
    })
}

/// Enables the fast path if it would return `expected`, the value of `key` as read through the API.
pub fn validate_object_layout(key: *mut raw::RedisModuleKey, expected: &[u8]) {
    const MAX_SAMPLE_BYTES: usize = 256;
    if !IS_VALIDATION_PENDING.load(Relaxed) || !(1..=MAX_SAMPLE_BYTES).contains(&expected.len()) {
        return;
    }
    let message = match compare_through_layout(key.expose_provenance(), expected) {
        Ok(None) => return,
        Ok(Some(true)) => {
            PEEK.enable();
            "Shortcut peek is enabled: the server's object layout was validated"
        }
        Ok(Some(false)) | Err(_) => {
            "Shortcut peek is disabled: the server's object layout could not be validated"
        }
    };
    IS_VALIDATION_PENDING.store(false, Relaxed);
    logging::log_notice(format!("<quota> {message}"));
}

/// Follows the same pointers as [`read_string`], and compares the result with `expected`. Returns
/// `None` for an embedded string, which is inconclusive.
#[cold]
fn compare_through_layout(handle: usize, expected: &[u8]) -> io::Result<Option<bool>> {
    let object = read_i64_at(handle.wrapping_add(offset_of!(KeyHeader, value)))? as usize;
    let content = || read_i64_at(object.wrapping_add(offset_of!(ObjectHeader, content)));
    Ok(match *read_bytes_at(object, 1)? {
        [INTEGER] => Some(content()?.to_string().as_bytes() == expected),
        [RAW] => Some(read_bytes_at(content()? as usize, expected.len())? == expected),
        [EMBEDDED] => None,
        _ => Some(false),
    })
}

fn read_i64_at(address: usize) -> io::Result<i64> {
    let bytes = read_bytes_at(address, size_of::<i64>())?;
    let bytes = bytes.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
    Ok(i64::from_ne_bytes(bytes))
}

/// Copies `len` bytes through a pipe. The kernel dereferences `address`, so an invalid one causes
/// an error instead of a segmentation fault.
fn read_bytes_at(address: usize, len: usize) -> io::Result<Vec<u8>> {
    unsafe extern "C" {
        fn write(descriptor: c_int, start: *const c_void, len: usize) -> isize;
    }
    let (mut reader, writer) = io::pipe()?;
    let start = std::ptr::with_exposed_provenance(address);
    // SAFETY: the descriptor is open, and the kernel checks the address.
    unsafe { write(writer.as_raw_fd(), start, len) };
    drop(writer);
    let mut bytes = vec![0; len];
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}
