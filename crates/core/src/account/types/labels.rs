//! Client-supplied metadata for a journal entry. Three top-level names are reserved for options.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::SpendKind;
use super::scope::Scope;
use crate::protocol::{MAX_LABELS_BYTES, MAX_SCOPE_BYTES};
use crate::time::{UnixSeconds, ZonedTime};
use crate::{Error, Result};

const INVALID_JSON: Error = Error::Syntax("the labels are not a valid JSON object");

/// A validated JSON object, stored verbatim, and the values of its reserved labels.
#[derive(Clone, Copy, Default)]
pub struct Labels<'a> {
    bytes: &'a [u8],
    scope: Scope,
    time: Option<UnixSeconds>,
    upto: Option<bool>,
}

/// Reads the reserved labels of a JSON object into `Labels`, or stops at the first invalid one.
struct ReservedLabelsVisitor<'l, 'a> {
    labels: &'l mut Labels<'a>,
    error: &'l mut Error,
}

#[derive(Deserialize)]
struct JsonString<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Labels<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        if bytes.len() > MAX_LABELS_BYTES {
            return Err(Error::TooMany("bytes of labels", MAX_LABELS_BYTES));
        }
        if !bytes.trim_ascii_start().starts_with(b"{") {
            return Err(Error::Syntax(
                "each account needs an amount, and only labels, a JSON object, may follow the id",
            ));
        }
        let text = str::from_utf8(bytes).map_err(|_| INVALID_JSON)?;
        let mut labels = Self {
            bytes,
            ..Self::default()
        };
        if !text.contains('$') && !text.contains("\\u0024") {
            serde_json::from_str::<IgnoredAny>(text).map_err(|_| INVALID_JSON)?;
            return Ok(labels);
        }

        let mut error = INVALID_JSON;
        let mut json = serde_json::Deserializer::from_str(text);
        let visitor = ReservedLabelsVisitor {
            labels: &mut labels,
            error: &mut error,
        };
        let parsed = json.deserialize_map(visitor).and_then(|()| json.end());
        parsed.map(|()| labels).map_err(|_| error)
    }

    /// Returns whether `bytes` is a JSON object, whatever its reserved labels hold.
    pub fn is_json_object(bytes: &[u8]) -> bool {
        bytes.starts_with(b"{") && serde_json::from_slice::<IgnoredAny>(bytes).is_ok()
    }

    /// Fails if the command `kind` does not take one of the reserved labels.
    pub fn check_supported(self, kind: SpendKind) -> Result<()> {
        let is_reservation = matches!(kind, SpendKind::Reserve(_) | SpendKind::ReserveUpTo(_));
        let message = match kind {
            _ if self.time.is_some() && kind != SpendKind::Settle => {
                "the label $time is only for QUOTA.SETTLE and QUOTA.MSETTLE"
            }
            _ if self.upto.is_some() && !is_reservation => {
                "the label $upto is only for QUOTA.RESERVE"
            }
            SpendKind::Refund if !self.scope.is_general() => {
                "QUOTA.REFUND does not take the label $scope: it uses the scope of the charge"
            }
            _ => return Ok(()),
        };
        Err(Error::Invalid(message))
    }

    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    pub fn is_upto(self) -> bool {
        self.upto == Some(true)
    }

    pub(in crate::account) fn scope(self) -> Scope {
        self.scope
    }

    pub(in crate::account) fn time(self) -> Option<UnixSeconds> {
        self.time
    }

    fn read_label(&mut self, name: &str, value: &RawValue) -> Result<()> {
        let is_reserved = |reserved: &&str| name.eq_ignore_ascii_case(reserved);
        match name {
            "$time" if self.time.is_none() => self.time = Some(parse_time(value)?),
            "$scope" if self.scope.is_general() => self.scope = parse_scope(value)?,
            "$upto" if self.upto.is_none() => self.upto = Some(parse_upto(value)?),
            _ => match ["$time", "$scope", "$upto"].into_iter().find(is_reserved) {
                Some(reserved) if reserved == name => return Err(Error::Repeated(reserved)),
                // Ignoring a misspelled option would silently change the bill.
                Some(_) => {
                    return Err(Error::Syntax("write $time, $scope and $upto in lower case"));
                }
                None => {}
            },
        }
        Ok(())
    }
}

impl<'a> Visitor<'a> for ReservedLabelsVisitor<'_, 'a> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> std::result::Result<(), M::Error> {
        while let Some((JsonString(name), value)) = map.next_entry()? {
            if let Err(error) = self.labels.read_label(&name, value) {
                *self.error = error;
                return Err(de::Error::custom("invalid reserved label"));
            }
        }
        Ok(())
    }
}

fn parse_string(value: &RawValue) -> Option<Cow<'_, str>> {
    // `value` is valid JSON, so a string without escapes needs no second parse.
    let content = value.get().strip_prefix('"')?.strip_suffix('"')?;
    if !content.bytes().any(|byte| byte == b'\\') {
        return Some(content.into());
    }
    let JsonString(text) = serde_json::from_str(value.get()).ok()?;
    Some(text)
}

fn parse_scope(value: &RawValue) -> Result<Scope> {
    let name = parse_string(value).ok_or(Error::Invalid("the label $scope must be a string"))?;
    if !(1..=MAX_SCOPE_BYTES).contains(&name.len()) {
        return Err(Error::Length("$scope", MAX_SCOPE_BYTES));
    }
    Ok(Scope::from_name(name.as_bytes()))
}

fn parse_time(value: &RawValue) -> Result<UnixSeconds> {
    let string = value.get().starts_with('"').then(|| parse_string(value));
    let text = string.flatten().unwrap_or(value.get().into());
    let time = ZonedTime::parse(text.as_bytes());
    Ok(time
        .map_err(|reason| Error::InvalidTime("$time", reason))?
        .unix)
}

fn parse_upto(value: &RawValue) -> Result<bool> {
    serde_json::from_str(value.get())
        .map_err(|_| Error::Invalid("the label $upto must be true or false"))
}
