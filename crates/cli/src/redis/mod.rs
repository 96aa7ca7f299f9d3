//! Topology discovery, and the module's commands on one primary.
//!
//! Pending accounts and scans are per server, and must continue while another server is down. So
//! this keeps a plain connection to each primary, and follows no cluster redirection.

mod connection;
mod journal;
mod node;
mod options;
mod primary;
mod raw_reply;
mod reply;
mod requests;
mod topology;

pub use self::connection::Connection;
pub use self::journal::{AccountKey, Entry, Journal};
pub use self::node::REPLY_TIMEOUT;
pub use self::options::RedisOptions;
pub use self::primary::{ACCOUNT_TYPE, Keys, MAX_FULL_READS, Primary, Response};
pub use self::reply::MapReply;
pub use self::requests::{build_correction, build_recreate};
pub use self::topology::Topology;
