//! A grant's name.

use std::ops::Deref;

const INLINE_BYTES: usize = 7;

/// As large as a `Box<[u8]>`, but a short name such as `quota` needs no allocation. That saves a
/// small account 8 bytes.
#[derive(Clone, Debug)]
pub enum GrantName {
    Inline { len: u8, bytes: [u8; INLINE_BYTES] },
    Boxed(Box<[u8]>),
}

const _: () = assert!(size_of::<GrantName>() == size_of::<Box<[u8]>>());

impl From<&[u8]> for GrantName {
    fn from(name: &[u8]) -> Self {
        let mut bytes = [0; INLINE_BYTES];
        let Some(prefix) = bytes.get_mut(..name.len()) else {
            return Self::Boxed(name.into());
        };
        prefix.copy_from_slice(name);
        let len = name.len() as u8;
        Self::Inline { len, bytes }
    }
}

impl Deref for GrantName {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline { len, bytes } => bytes.get(..usize::from(*len)).unwrap_or_default(),
            Self::Boxed(bytes) => bytes,
        }
    }
}
