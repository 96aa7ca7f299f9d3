//! Which fast paths are enabled.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct FastPath {
    name: &'static str,
    is_enabled: AtomicBool,
}

pub static REPLICATE: FastPath = FastPath::new("replicate");
pub static SIGNAL: FastPath = FastPath::new("signal");
pub static PEEK: FastPath = FastPath::new("peek");

impl FastPath {
    const fn new(name: &'static str) -> Self {
        Self {
            name,
            is_enabled: AtomicBool::new(false),
        }
    }

    #[inline(always)]
    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Relaxed)
    }

    pub(super) fn enable(&self) {
        self.is_enabled.store(true, Relaxed);
    }
}

/// Returns the comma-separated names of the enabled fast paths, or `none`.
pub fn format_enabled_fast_paths() -> String {
    let names: Vec<_> = [&REPLICATE, &SIGNAL, &PEEK]
        .into_iter()
        .filter(|path| path.is_enabled())
        .map(|path| path.name)
        .collect();
    if names.is_empty() {
        "none".to_owned()
    } else {
        names.join(",")
    }
}
