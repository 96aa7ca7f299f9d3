//! Default metadata for each class of command. A command sets its own `name` and `summary`, and
//! overrides whatever else differs.

use crate::server::{Arg, Keys, Spec};

/// The key range covers the counter and the optional receipt in `key n [ONCE receipt seconds]`.
pub const COUNTER_WRITE: Spec = Spec {
    name: c"",
    summary: c"",
    complexity: c"O(1)",
    since: c"0.1.0",
    arity: -3,
    flags: "deny-oom fast",
    acl_categories: c"write string fast",
    keys: Keys::Range {
        step: 3,
        trailing: 0,
    },
    args: &[],
};

pub const COUNTER_READ: Spec = Spec {
    arity: 2,
    flags: "fast",
    acl_categories: c"read string fast",
    keys: Keys::First,
    args: &[Arg::key(c"key")],
    ..COUNTER_WRITE
};

pub const ACCOUNT_WRITE: Spec = Spec {
    name: c"",
    summary: c"",
    complexity: c"O(1)",
    since: c"0.2.0",
    arity: -2,
    flags: "deny-oom fast",
    acl_categories: c"write fast",
    keys: Keys::First,
    args: &[],
};

pub const ACCOUNT_READ: Spec = Spec {
    flags: "",
    acl_categories: c"read slow",
    ..ACCOUNT_WRITE
};

/// A write that only replication or the `redis-quota` program sends.
pub const ADMIN_WRITE: Spec = Spec {
    flags: "admin",
    acl_categories: c"write admin dangerous slow",
    ..ACCOUNT_WRITE
};

/// A keyless command that returns up to `count` key names.
pub const ADMIN_LIST: Spec = Spec {
    arity: 2,
    flags: "admin",
    acl_categories: c"admin dangerous slow",
    keys: Keys::None,
    args: &[Arg::integer(c"count")],
    ..ACCOUNT_WRITE
};
