//! Parses a call's arguments from left to right, and records the positions of its keys.
//!
//! The methods are inlined so that each comparison with an option name is constant-folded. Together
//! with the `replicate` fast path's reuse of the amount, that saves 8% of a debit's CPU time.

use std::ops::RangeInclusive;

use quota_core::account::{Labels, SpendKind};
use quota_core::protocol::{MAX_THRESHOLDS, Thresholds};
use quota_core::time::{Seconds, ZonedTime};
use quota_core::{Amount, Error, Result, parse_integer};
use smallvec::SmallVec;

/// An error message truncates each quoted argument to this length.
const MAX_QUOTED_BYTES: usize = 64;

pub struct Args<'a> {
    /// Index 0 is the command name.
    arguments: &'a [&'a [u8]],
    position: usize,
    keys: SmallVec<usize, 8>,
    /// After an error, the position of the first argument that its message quotes.
    error_start: Option<usize>,
    /// After an error in an item of a batch, its number, counted from 1.
    error_item: Option<usize>,
}

impl<'a> Args<'a> {
    pub fn new(arguments: &'a [&'a [u8]]) -> Self {
        Self {
            arguments,
            position: 1,
            keys: SmallVec::new(),
            error_start: None,
            error_item: None,
        }
    }

    pub fn remaining(&self) -> usize {
        self.arguments.len().saturating_sub(self.position)
    }

    #[inline(always)]
    pub fn next_argument(&mut self, name: &'static str) -> Result<&'a [u8]> {
        let argument = self
            .arguments
            .get(self.position)
            .ok_or(Error::Missing(name))?;
        self.position = self.position.saturating_add(1);
        Ok(argument)
    }

    /// Consumes a key argument. The server layer opens the keys after parsing.
    #[inline(always)]
    pub fn key(&mut self, name: &'static str) -> Result<()> {
        self.keys.push(self.position);
        self.next_argument(name).map(drop)
    }

    /// Consumes a name or an id of 1 to `max_length` bytes.
    #[inline(always)]
    pub fn bytes(&mut self, name: &'static str, max_length: usize) -> Result<&'a [u8]> {
        Some(self.next_argument(name)?)
            .filter(|argument| (1..=max_length).contains(&argument.len()))
            .ok_or(Error::Length(name, max_length))
    }

    #[inline(always)]
    pub fn integer(&mut self, name: &'static str) -> Result<i64> {
        parse_integer(self.next_argument(name)?).ok_or(Error::NotInteger(name))
    }

    pub fn integer_in_range<T: TryFrom<i64>>(
        &mut self,
        name: &'static str,
        range: RangeInclusive<i64>,
    ) -> Result<T> {
        let n = Some(self.integer(name)?).filter(|n| range.contains(n));
        n.and_then(|n| n.try_into().ok()).ok_or(Error::OutOfRange(
            name,
            *range.start(),
            *range.end(),
        ))
    }

    #[inline(always)]
    pub fn amount(&mut self, name: &'static str) -> Result<Amount> {
        Amount::new(self.integer(name)?).ok_or(Error::Negative(name))
    }

    pub fn seconds(&mut self) -> Result<Seconds> {
        Seconds::new(self.integer("seconds")?).ok_or(Error::OutOfRange("seconds", 1, Seconds::MAX))
    }

    /// Consumes `count [threshold ...]`.
    pub fn thresholds(&mut self) -> Result<Thresholds> {
        let name = "the count of ALERTS count [threshold ...]";
        let count: usize = self.integer_in_range(name, 0..=MAX_THRESHOLDS as i64)?;
        let values = (0..count).map(|_| self.integer("a threshold of ALERTS"));
        Thresholds::new(values.collect::<Result<_>>()?)
    }

    /// Reads the labels of a request of `kind`.
    #[inline]
    pub fn labels(&mut self, kind: SpendKind) -> Result<Labels<'a>> {
        let start = self.position;
        Labels::parse(self.next_argument("labels")?)
            .and_then(|labels| labels.check_supported(kind).map(|()| labels))
            .inspect_err(|_| self.error_start = Some(start))
    }

    pub fn time(&mut self, name: &'static str) -> Result<ZonedTime> {
        ZonedTime::parse(self.next_argument(name)?)
            .map_err(|reason| Error::InvalidTime(name, reason))
    }

    /// Consumes the next argument if it equals `token`, ignoring ASCII case.
    #[inline(always)]
    pub fn consume_token(&mut self, token: &'static str) -> bool {
        let next = self.arguments.get(self.position);
        next.is_some_and(|argument| argument.eq_ignore_ascii_case(token.as_bytes()))
            && self.next_argument(token).is_ok()
    }

    pub fn last(&self) -> Option<&'a [u8]> {
        self.arguments.last().copied()
    }

    /// If the next argument is `token`, parses its value into `slot` and returns `true`.
    #[inline(always)]
    pub fn option<T>(
        &mut self,
        token: &'static str,
        slot: &mut Option<T>,
        value: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<bool> {
        let start = self.position;
        if !self.consume_token(token) {
            return Ok(false);
        }
        if slot.is_some() {
            return Err(Error::Repeated(token));
        }
        let map_missing_value = |error| match error {
            Error::Missing(name) if name == token => Error::MissingValue(token),
            error => error,
        };
        let parsed = value(self).inspect_err(|_| self.error_start = Some(start));
        *slot = Some(parsed.map_err(map_missing_value)?);
        Ok(true)
    }

    /// Checks that every argument was consumed, and returns the key positions.
    #[inline(always)]
    pub fn finish(&self) -> Result<&[usize]> {
        if self.remaining() == 0 {
            Ok(&self.keys)
        } else {
            Err(Error::Unexpected(self.position))
        }
    }

    /// Makes the error message name the item of a batch that has this `number`.
    pub fn set_error_item(&mut self, number: usize) {
        self.error_item = Some(number);
    }

    /// Formats an `error` from parsing, followed by the argument and the batch item that caused it.
    #[cold]
    pub fn format_error(&self, error: Error) -> String {
        let message = self.format_argument_error(error);
        match self.error_item {
            Some(number) => format!("{message}, in item {number} of the batch"),
            None => message,
        }
    }

    fn format_argument_error(&self, error: Error) -> String {
        let positions = match (error, self.error_start) {
            (Error::Unexpected(position), _) => position..position.saturating_add(1),
            (Error::MissingValue(_), _) => return error.to_string(),
            (_, Some(start)) => start..self.position,
            (
                Error::NotInteger(_)
                | Error::Negative(_)
                | Error::OutOfRange(..)
                | Error::Length(..)
                | Error::InvalidTime(..),
                None,
            ) => self.position.saturating_sub(1)..self.position,
            _ => return error.to_string(),
        };
        let arguments = self.arguments.get(positions).unwrap_or_default();
        let quoted: Vec<_> = arguments.iter().copied().map(quote_argument).collect();
        format!("{error}, got {}", quoted.join(" "))
    }
}

/// Quotes a client's bytes as printable ASCII of bounded length, for an error or a log message.
pub fn quote_argument(bytes: &[u8]) -> String {
    let prefix = bytes.get(..MAX_QUOTED_BYTES).unwrap_or(bytes);
    let ellipsis = if prefix.len() < bytes.len() {
        "..."
    } else {
        ""
    };
    format!("'{}'{ellipsis}", prefix.escape_ascii())
}
