//! A receipt stores the digest of a request and the values of its reply:
//!
//! ```text
//! "QR1"  digest: 12 bytes  [value: 8 bytes]...  checksum: 4 bytes
//! ```
//!
//! Numbers are signed and little-endian. The checksum is the first 4 bytes of 64-bit SipHash-1-3
//! over all preceding bytes. The digest is the first 12 bytes of 128-bit SipHash-1-3 over the
//! command's name in lower case, and then each leg's key, its amount and the number 0. A name or
//! key is prefixed with its length. Both hashes use the all-zero key.

use std::hash::Hasher;

use siphasher::sip128::Hasher128;
use siphasher::{sip, sip128};

use crate::codec::Buffer;
use crate::protocol::MAX_LEGS;
use crate::{Amount, Error, Result, Values};

const PREFIX: &[u8] = b"QR1";

/// The identity of a request: its command, keys and amounts. TTLs are excluded, because a retry may
/// recompute them.
pub struct Request {
    digest: [u8; 12],
    legs: usize,
}

impl Request {
    #[inline]
    pub fn new<'a>(
        command: &[u8],
        legs: impl ExactSizeIterator<Item = (&'a [u8], Amount)>,
    ) -> Self {
        // The length prefix distinguishes `ab c` from `a bc`.
        let hash_argument = |hasher: &mut sip128::SipHasher13, hash_argument: &[u8]| {
            hasher.write_u64((hash_argument.len() as u64).to_le());
            hasher.write(hash_argument);
        };
        let (mut hasher, count) = (sip128::SipHasher13::new(), legs.len());
        hash_argument(&mut hasher, command);
        for (key, amount) in legs {
            hash_argument(&mut hasher, key);
            hasher.write_u64(amount.get().cast_unsigned().to_le());
            // The format reserves a leg type here, which is always 0.
            hasher.write_u64(0);
        }
        let [digest @ .., _, _, _, _] = hasher.finish128().as_bytes();
        Self {
            digest,
            legs: count,
        }
    }

    /// Writes the receipt for this request and its reply `values` into an empty buffer.
    pub fn encode(&self, values: &[i64], receipt: &mut Buffer) {
        receipt.extend_from_slice(PREFIX);
        receipt.extend_from_slice(&self.digest);
        values
            .iter()
            .for_each(|value| receipt.extend_from_slice(&value.to_le_bytes()));
        receipt.extend_from_slice(&checksum(receipt));
    }

    /// Returns the reply values stored in `receipt`. Fails if it is corrupt or for another request.
    pub fn replay(&self, receipt: &[u8]) -> Result<Values> {
        const CORRUPT: Error = Error::Corrupt("receipt");
        let (digest, values) = decode(receipt).ok_or(CORRUPT)?;
        if *digest != self.digest {
            Err(Error::Conflict("the receipt belongs to another request"))
        } else if values.len() != self.legs {
            Err(CORRUPT)
        } else {
            Ok(values
                .iter()
                .map(|value| i64::from_le_bytes(*value))
                .collect())
        }
    }
}

fn decode(receipt: &[u8]) -> Option<(&[u8; 12], &[[u8; 8]])> {
    let (covered, sum) = receipt.split_last_chunk()?;
    let (digest, values) = covered.strip_prefix(PREFIX)?.split_first_chunk()?;
    let (values, rest) = values.as_chunks();
    // Check the length first, to avoid hashing a large unrelated value.
    let is_valid = rest.is_empty() && values.len() <= MAX_LEGS && *sum == checksum(covered);
    is_valid.then_some((digest, values))
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    (sip::SipHasher13::new().hash(bytes) as u32).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replay_rejects_corrupt_receipts_and_other_requests() {
        let request =
            |key: &str| Request::new(b"spend", [(key.as_bytes(), Amount::ONE)].into_iter());
        let mut receipt = Buffer::new();
        request("a").encode(&[-7], &mut receipt);
        assert_eq!(request("a").replay(&receipt).unwrap()[..], [-7]);
        assert!(matches!(
            request("b").replay(&receipt),
            Err(Error::Conflict(_))
        ));
        for index in 0..receipt.len() {
            let mut flipped = receipt.to_vec();
            flipped[index] ^= 1;
            for corrupt in [&flipped[..], &receipt[..index]] {
                assert_eq!(request("a").replay(corrupt), Err(Error::Corrupt("receipt")));
            }
        }
    }
}
