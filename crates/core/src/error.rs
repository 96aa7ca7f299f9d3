//! Errors returned to clients. They hold no client-supplied bytes: the module appends the invalid
//! argument when it replies.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("ERR syntax error: {0}")]
    Syntax(&'static str),
    #[error("ERR syntax error: {0} is missing")]
    Missing(&'static str),
    #[error("ERR syntax error: {0} needs a value")]
    MissingValue(&'static str),
    #[error("ERR syntax error: {0} is given twice")]
    Repeated(&'static str),
    #[error("ERR syntax error: unexpected argument at position {0}")]
    Unexpected(usize),
    #[error("ERR {0} is not an integer or out of range")]
    NotInteger(&'static str),
    #[error("ERR {0} must not be negative")]
    Negative(&'static str),
    #[error("ERR {0} must be from {1} to {2}")]
    OutOfRange(&'static str, i64, i64),
    #[error("ERR {0} must be from 1 to {1} bytes long")]
    Length(&'static str, usize),
    #[error("ERR {0} is not a time: {1}")]
    InvalidTime(&'static str, &'static str),
    #[error("ERR the same {0} is named twice")]
    Duplicate(&'static str),
    #[error("ERR too many {0}: the limit is {1}")]
    TooMany(&'static str, usize),
    #[error("ERR the result would overflow a 64-bit integer")]
    Overflow,
    #[error("ERR the {0} key holds a foreign or damaged value")]
    Corrupt(&'static str),
    #[error("ERR {0}")]
    Invalid(&'static str),
    #[error("WRONGTYPE Operation against a key holding the wrong kind of value")]
    WrongType,
    #[error("CONFLICT {0}")]
    Conflict(&'static str),
}
