//! A RESP2 reply as its raw bytes and a flat index, which is read without allocating per value.
//!
//! In an optimized build, decoding 20,000 `QUOTA.BOOKS` replies of six entries from memory takes
//! 0.17 s of CPU time this way, and 0.56 s through the `redis` crate's tree of values.

use std::io::{self, BufRead, ErrorKind, Read};
use std::ops::Range;

use quota_core::parse_integer;
use quota_core::protocol::Source;
use redis::{RedisResult, Value};

const MAX_LINE_BYTES: u64 = 64 << 10;
const MAX_DEPTH: usize = 16;

/// Its buffers are reused from one reply to the next.
#[derive(Default)]
pub struct RawReply {
    bytes: Vec<u8>,
    /// In preorder: each array is followed by its descendants.
    tokens: Vec<Token>,
}

enum Token {
    Nil,
    Integer(i64),
    /// A range of `RawReply::bytes`.
    Bulk(Range<usize>),
    Array {
        descendant_count: usize,
    },
    StatusOrError,
}

impl RawReply {
    /// Replaces the contents with the next reply. Fails with `InvalidData` if that is not RESP2.
    pub fn read_from(&mut self, reader: &mut impl BufRead) -> io::Result<()> {
        self.bytes.clear();
        self.tokens.clear();
        self.read_value(reader, 0)
    }

    pub fn is_array(&self) -> bool {
        matches!(self.tokens.first(), Some(Token::Array { .. }))
    }

    pub fn as_source(&self) -> ReplySource<'_> {
        ReplySource {
            reply: self,
            index: 0,
        }
    }

    pub fn to_value(&self) -> RedisResult<Value> {
        match self.tokens[..] {
            // Each acknowledgement gets one of these, and the crate's parser is slow to start.
            [Token::Integer(integer)] => Ok(Value::Int(integer)),
            [Token::StatusOrError] if self.bytes == b"+OK\r\n" => Ok(Value::Okay),
            _ => redis::parse_redis_value(&self.bytes),
        }
    }

    fn read_value(&mut self, reader: &mut impl BufRead, depth: usize) -> io::Result<()> {
        let start = self.bytes.len();
        let mut line_reader = reader.by_ref().take(MAX_LINE_BYTES);
        line_reader.read_until(b'\n', &mut self.bytes)?;
        let (marker, number) = match &self.bytes[start..] {
            [] => return Err(create_eof_error()),
            [marker, text @ .., b'\r', b'\n'] => (*marker, parse_integer(text)),
            _ => return Err(create_syntax_error()),
        };
        match (marker, number) {
            (b':', Some(integer)) => self.tokens.push(Token::Integer(integer)),
            (b'$' | b'*', Some(-1)) => self.tokens.push(Token::Nil),
            (b'+' | b'-', _) => self.tokens.push(Token::StatusOrError),
            (b'$', Some(len @ 0..)) => self.read_bulk(reader, len.unsigned_abs())?,
            (b'*', Some(len @ 0..)) if depth < MAX_DEPTH => {
                let index = self.tokens.len();
                self.tokens.push(Token::Nil);
                for _ in 0..len {
                    self.read_value(reader, depth + 1)?;
                }
                let descendant_count = self.tokens.len() - index - 1;
                self.tokens[index] = Token::Array { descendant_count };
            }
            _ => return Err(create_syntax_error()),
        }
        Ok(())
    }

    fn read_bulk(&mut self, reader: &mut impl BufRead, len: u64) -> io::Result<()> {
        let start = self.bytes.len();
        let read_count = reader.by_ref().take(len + 2).read_to_end(&mut self.bytes)?;
        if (read_count as u64) < len + 2 {
            return Err(create_eof_error());
        }
        if !self.bytes.ends_with(b"\r\n") {
            return Err(create_syntax_error());
        }
        self.tokens.push(Token::Bulk(start..self.bytes.len() - 2));
        Ok(())
    }
}

fn create_syntax_error() -> io::Error {
    io::Error::new(
        ErrorKind::InvalidData,
        "the reply is not RESP. Is the port right?",
    )
}

fn create_eof_error() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the server closed the connection")
}

/// One value of a reply, from which `quota_core::protocol` decodes its rows.
#[derive(Clone, Copy)]
pub struct ReplySource<'a> {
    reply: &'a RawReply,
    index: usize,
}

impl<'a> ReplySource<'a> {
    fn get_token(self) -> Option<&'a Token> {
        self.reply.tokens.get(self.index)
    }

    fn count_descendants(self) -> Option<usize> {
        match self.get_token()? {
            Token::Array { descendant_count } => Some(*descendant_count),
            _ => None,
        }
    }
}

impl<'a> Source<'a> for ReplySource<'a> {
    fn is_nil(self) -> bool {
        matches!(self.get_token(), Some(Token::Nil))
    }

    fn to_integer(self) -> Option<i64> {
        match self.get_token()? {
            Token::Integer(integer) => Some(*integer),
            _ => None,
        }
    }

    fn to_bytes(self) -> Option<&'a [u8]> {
        match self.get_token()? {
            Token::Bulk(range) => self.reply.bytes.get(range.clone()),
            _ => None,
        }
    }

    fn to_elements(self) -> Option<impl Iterator<Item = Self>> {
        let last_index = self.index + self.count_descendants()?;
        let mut index = self.index + 1;
        Some(std::iter::from_fn(move || {
            let element = (index <= last_index).then_some(Self { index, ..self })?;
            index += 1 + element.count_descendants().unwrap_or(0);
            Some(element)
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    const REPLY: &[u8] = b"*6\r\n:-9223372036854775808\r\n*2\r\n*0\r\n$4\r\na\r\nb\r\n$-1\r\n\
                           $0\r\n\r\n*-1\r\n*1\r\n*1\r\n:9223372036854775807\r\n";

    fn build_value(source: ReplySource) -> Value {
        if let Some(elements) = source.to_elements() {
            return Value::Array(elements.map(build_value).collect());
        }
        match (source.to_integer(), source.to_bytes(), source.is_nil()) {
            (Some(integer), None, false) => Value::Int(integer),
            (None, Some(bytes), false) => Value::BulkString(bytes.into()),
            (None, None, true) => Value::Nil,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn agrees_with_redis_crate_for_every_buffer_size() {
        let stream = [REPLY, b"-ERR no\r\n", REPLY].concat();
        let expected = redis::parse_redis_value(REPLY).unwrap();
        let mut reply = RawReply::default();
        for capacity in 1..=stream.len() {
            let mut reader = BufReader::with_capacity(capacity, &stream[..]);
            reply.read_from(&mut reader).unwrap();
            assert_eq!(build_value(reply.as_source()), expected);
            reply.read_from(&mut reader).unwrap();
            assert!(matches!(reply.to_value(), Ok(Value::ServerError(_))));
            reply.read_from(&mut reader).unwrap();
            assert_eq!(reply.to_value().unwrap(), expected);
        }
    }

    #[test]
    fn rejects_truncated_and_invalid_replies() {
        let too_deep = "*1\r\n".repeat(100_000) + ":1\r\n";
        let invalid = [
            "HTTP/1.1 400 Bad Request\r\n",
            "\r\n",
            ":1\n",
            ":x\r\n",
            "$-2\r\n",
            "$1\r\nab\r\n",
            "$9223372036854775807\r\nab\r\n",
            "*9223372036854775807\r\n:1\r\n",
            &too_deep,
        ];
        let truncated = (0..REPLY.len()).map(|len| &REPLY[..len]);
        for mut input in truncated.chain(invalid.map(str::as_bytes)) {
            assert!(RawReply::default().read_from(&mut input).is_err());
        }
    }
}
