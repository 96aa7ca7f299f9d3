//! Statement parameters.

use std::fmt;

/// The parameter of an empty row set. Running a statement with it checks the privileges.
pub const EMPTY_ROW_SET: &[Param] = &[Param::Text(Some("[]"))];

/// `None` is a typed `NULL`.
#[derive(Clone, Copy)]
pub enum Param<'a> {
    Int(Option<i64>),
    Text(Option<&'a str>),
}

impl fmt::Debug for Param<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Int(Some(int)) => write!(f, "{int}"),
            Self::Text(Some(text)) => write!(f, "'{text:.400}'"),
            Self::Int(None) | Self::Text(None) => write!(f, "NULL"),
        }
    }
}
