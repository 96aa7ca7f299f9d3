//! Helpers for conventional key names. The commands accept any key name.
//!
//! ```
//! use quota_core::keys;
//!
//! let balance = keys::remain(7, 1);
//! assert_eq!(balance, "quota:remain:7:1");
//! assert_eq!(keys::receipt(&balance, "req-9"), "{quota:remain:7:1}:receipt:req-9");
//! ```

use jiff::civil::Date;

/// An integer that is not a valid date in YYYYMMDD format.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not a real day in the form YYYYMMDD")]
pub struct InvalidDate(pub i64);

/// Returns the key of a user's remaining quota of type `quota_type`.
pub fn remain(user_id: i64, quota_type: i64) -> String {
    format!("quota:remain:{user_id}:{quota_type}")
}

/// Returns the key of a user's count of `metric` on `date`, such as `20270102`.
pub fn daily(metric: &str, user_id: i64, date: i64) -> Result<String, InvalidDate> {
    parse_date(date).ok_or(InvalidDate(date))?;
    Ok(format!("quota:daily:{metric}:{user_id}:{date}"))
}

/// Returns the key of a user's unread count.
pub fn unread(user_id: i64) -> String {
    format!("notification:unread:{user_id}")
}

/// Returns the key of the receipt for `request_id`, in the same cluster slot as `counter`.
pub fn receipt(counter: &str, request_id: &str) -> String {
    format!("{}receipt:{request_id}", same_slot_prefix(counter))
}

/// Returns the cluster slot of `key`.
pub fn slot(key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(hash_tag(key).unwrap_or(key)) % 16_384
}

/// Returns the bytes between the first `{` and the next `}`, if there are any.
fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let after_brace = key.splitn(2, |byte| *byte == b'{').nth(1)?;
    let len = after_brace
        .iter()
        .position(|byte| *byte == b'}')
        .filter(|len| *len > 0)?;
    after_brace.get(..len)
}

fn parse_date(date: i64) -> Option<Date> {
    let year = i16::try_from(date / 10_000)
        .ok()
        .filter(|year| *year >= 1000)?;
    Date::new(year, (date / 100 % 100) as i8, (date % 100) as i8).ok()
}

/// Returns a prefix that hashes to the slot of `counter`. Prefixes are unique per counter, even for
/// `a` and `{a}`.
fn same_slot_prefix(counter: &str) -> String {
    if hash_tag(counter.as_bytes()).is_some() {
        format!("{counter}/")
    } else if !counter.is_empty() && !counter.contains('}') {
        format!("{{{counter}}}:")
    } else {
        // `counter` is not usable as a hash tag. Every slot has a numeric tag below 110,000.
        let expected_slot = slot(counter.as_bytes());
        let tag = (0..110_000)
            .find(|tag| slot(itoa::Buffer::new().format(*tag).as_bytes()) == expected_slot);
        format!("{{{}}}:{counter}:", tag.unwrap_or_default())
    }
}
