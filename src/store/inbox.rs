//! An inbox is a plain hash. `quota_core::inbox` has its rules and the format of its values.

use quota_core::inbox::{self, CORRUPT, Counts, Hash, Inbox};
use quota_core::{Outcome, Result, codec};
use smallvec::SmallVec;

use super::unread_hints;
use crate::server::{Access, Call, Edit, OwnedRedisString, Plan, RedisStr, Write};

/// A conversation with unread messages.
pub struct Conversation {
    pub name: Box<[u8]>,
    pub counts: Counts,
}

/// The call's hash, with writes buffered until commit.
pub struct BufferedHash<'c, 'a, A> {
    call: &'c Call<'a, A>,
    /// Alternating field names and values.
    written: SmallVec<OwnedRedisString, 8>,
    removed: SmallVec<OwnedRedisString, 4>,
}

impl<'c, 'a, A> BufferedHash<'c, 'a, A> {
    fn new(call: &'c Call<'a, A>) -> Self {
        Self {
            call,
            written: SmallVec::new(),
            removed: SmallVec::new(),
        }
    }
}

impl<A: Access> Hash for BufferedHash<'_, '_, A> {
    fn field_count(&self) -> Result<usize> {
        self.call.key(0)?.field_count()
    }

    #[inline]
    fn get<T>(&self, name: &[u8], read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let value = self
            .call
            .key(0)?
            .field(self.call.create_string(name).as_redis_str())?;
        Ok(value.map(|value| read(value.as_redis_str().bytes())))
    }

    fn set(&mut self, name: &[u8], value: &[u8]) {
        self.written.push(self.call.create_string(name));
        self.written.push(self.call.create_string(value));
    }

    fn remove(&mut self, name: &[u8]) {
        self.removed.push(self.call.create_string(name));
    }
}

/// Returns the sum of the unread counts.
pub fn total(call: &Call<impl Access>) -> Result<i64> {
    Ok(Inbox::open(&mut BufferedHash::new(call))?.total())
}

/// Returns the conversations with unread messages, sorted by name. Unless there are none or the
/// hints name them all, reads and validates every field.
pub fn list(call: &Call<impl Access>) -> Result<Vec<Conversation>> {
    let (key, total) = (call.key(0)?, total(call)?);
    let mut conversations = Vec::new();
    if total == 0 {
        return Ok(conversations);
    }
    let has_hints = key.field_count()? >= unread_hints::MIN_FIELDS;
    if has_hints {
        let hash = BufferedHash::new(call);
        for name in codec::records(&unread_hints::get(key.name())) {
            let add = |value: &[u8]| add_if_unread(&mut conversations, name, value);
            hash.get(name, add)?.transpose()?;
        }
    }
    if sort_and_sum(&mut conversations) != total.into() {
        conversations.clear();
        let mut is_valid = true;
        key.for_each_field(|name, value| {
            is_valid &= add_if_unread(&mut conversations, name, value).is_ok();
        })?;
        if !is_valid || sort_and_sum(&mut conversations) != total.into() {
            return Err(CORRUPT);
        }
    }
    if has_hints {
        unread_hints::replace(key.name(), conversations.iter().map(|found| &*found.name));
    }
    Ok(conversations)
}

fn add_if_unread(conversations: &mut Vec<Conversation>, name: &[u8], value: &[u8]) -> Result<()> {
    let counts = inbox::decode_counts(name, value)?.filter(|counts| counts.unread() > 0);
    conversations.extend(counts.map(|counts| Conversation {
        name: name.into(),
        counts,
    }));
    Ok(())
}

/// Sorts `conversations` by name, removes duplicates, and returns the sum of their counts.
fn sort_and_sum(conversations: &mut Vec<Conversation>) -> i128 {
    conversations.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    conversations.dedup_by(|a, b| a.name == b.name);
    let counts = conversations.iter().map(|found| found.counts.unread());
    counts.map(i128::from).sum()
}

/// Tells `list` that the conversation `name` may have become unread.
pub fn add_unread_hint(call: &Call<Write>, name: &[u8]) {
    if let Ok(key) = call.key(0)
        && key
            .field_count()
            .is_ok_and(|count| count >= unread_hints::MIN_FIELDS)
    {
        unread_hints::add(key.name(), name);
    }
}

/// Commits the writes of `change`, or none if it fails. Returns the total unread count.
#[inline]
pub fn update<'a>(
    call: &mut Call<'a, Write>,
    change: impl FnOnce(&mut Inbox<BufferedHash<'_, 'a, Write>>) -> Result<()>,
) -> Result<i64> {
    let mut hash = BufferedHash::new(call);
    let mut inbox = Inbox::open(&mut hash)?;
    change(&mut inbox)?;
    let total = inbox.finish();

    let BufferedHash {
        written, removed, ..
    } = hash;
    let written: SmallVec<RedisStr, 8> =
        written.iter().map(OwnedRedisString::as_redis_str).collect();
    let removed: SmallVec<RedisStr, 4> =
        removed.iter().map(OwnedRedisString::as_redis_str).collect();
    let mut plan = Plan::new();
    if !removed.is_empty() {
        plan.push((0, Edit::RemoveFields(&removed)));
    }
    if !written.is_empty() {
        plan.push((0, Edit::SetFields(&written)));
    }
    call.commit(&plan)?;
    call.record_outcome(&Ok(Outcome::Done));
    Ok(total)
}
