//! Converts single fields to and from RESP values, independently of any Redis library.

use smallvec::SmallVec;

use crate::{Error, Result, parse_integer};

/// A sink for RESP values.
pub trait Encoder {
    fn write_nil(&mut self);
    fn write_integer(&mut self, value: i64);
    fn write_bytes(&mut self, value: &[u8]);
    /// Starts an array. The next `len` values are its elements.
    fn begin_array(&mut self, len: usize);
}

/// A borrowed RESP value. Each conversion returns `None` for a value of another type.
pub trait Source<'a>: Copy {
    fn is_nil(self) -> bool;
    fn to_integer(self) -> Option<i64>;
    fn to_bytes(self) -> Option<&'a [u8]>;
    fn to_elements(self) -> Option<impl Iterator<Item = Self>>;
}

pub trait Encode {
    fn encode(&self, encoder: &mut impl Encoder);
}

pub trait Decode<'a>: Sized {
    /// `name` identifies the value in errors.
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self>;
}

/// Collects command arguments. Arrays are flattened, and nil is an empty argument.
impl Encoder for Vec<Vec<u8>> {
    fn write_nil(&mut self) {
        self.push(Vec::new());
    }

    fn write_integer(&mut self, value: i64) {
        self.push(value.to_string().into());
    }

    fn write_bytes(&mut self, value: &[u8]) {
        self.push(value.into());
    }

    fn begin_array(&mut self, _: usize) {}
}

/// A command argument. An empty argument is nil.
impl<'a> Source<'a> for &'a [u8] {
    fn is_nil(self) -> bool {
        self.is_empty()
    }

    fn to_integer(self) -> Option<i64> {
        parse_integer(self)
    }

    fn to_bytes(self) -> Option<&'a [u8]> {
        Some(self)
    }

    fn to_elements(self) -> Option<impl Iterator<Item = Self>> {
        None::<std::iter::Empty<Self>>
    }
}

/// Decodes the next of `fields`.
pub fn decode_next<'a, T: Decode<'a>>(
    fields: &mut impl Iterator<Item = impl Source<'a>>,
    name: &'static str,
) -> Result<T> {
    T::decode(fields.next().ok_or(Error::Missing(name))?, name)
}

pub fn decode_array<'a, S: Source<'a>>(
    source: S,
    name: &'static str,
) -> Result<impl Iterator<Item = S>> {
    source.to_elements().ok_or(Error::MissingValue(name))
}

pub fn encode_slice(items: &[impl Encode], encoder: &mut impl Encoder) {
    encoder.begin_array(items.len());
    items.iter().for_each(|item| item.encode(encoder));
}

impl Encode for i64 {
    fn encode(&self, encoder: &mut impl Encoder) {
        encoder.write_integer(*self);
    }
}

impl<'a> Decode<'a> for i64 {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        source.to_integer().ok_or(Error::NotInteger(name))
    }
}

impl Encode for usize {
    fn encode(&self, encoder: &mut impl Encoder) {
        encoder.write_integer(*self as i64);
    }
}

impl<'a> Decode<'a> for usize {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        Self::try_from(i64::decode(source, name)?).map_err(|_| Error::Negative(name))
    }
}

impl Encode for bool {
    fn encode(&self, encoder: &mut impl Encoder) {
        encoder.write_integer((*self).into());
    }
}

impl<'a> Decode<'a> for bool {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        match i64::decode(source, name)? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Error::OutOfRange(name, 0, 1)),
        }
    }
}

impl Encode for &[u8] {
    fn encode(&self, encoder: &mut impl Encoder) {
        encoder.write_bytes(self);
    }
}

impl<'a> Decode<'a> for &'a [u8] {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        source.to_bytes().ok_or(Error::MissingValue(name))
    }
}

impl Encode for &str {
    fn encode(&self, encoder: &mut impl Encoder) {
        encoder.write_bytes(self.as_bytes());
    }
}

impl<'a> Decode<'a> for &'a str {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        str::from_utf8(Decode::decode(source, name)?).map_err(|_| Error::MissingValue(name))
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode(&self, encoder: &mut impl Encoder) {
        match self {
            Some(value) => value.encode(encoder),
            None => encoder.write_nil(),
        }
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Option<T> {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        (!source.is_nil())
            .then(|| T::decode(source, name))
            .transpose()
    }
}

impl<T: Encode, const N: usize> Encode for SmallVec<T, N> {
    fn encode(&self, encoder: &mut impl Encoder) {
        encode_slice(self, encoder);
    }
}

impl<'a, T: Decode<'a>, const N: usize> Decode<'a> for SmallVec<T, N> {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        decode_array(source, name)?
            .map(|item| T::decode(item, name))
            .collect()
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Vec<T> {
    fn decode(source: impl Source<'a>, name: &'static str) -> Result<Self> {
        decode_array(source, name)?
            .map(|item| T::decode(item, name))
            .collect()
    }
}
