//! The only code that writes keys. It replicates each successful write and records its keyspace
//! notification, so callers cannot omit either.
//!
//! Redis has no rollback, so a command does everything fallible while it builds its plan.

use std::ffi::c_void;
use std::ptr;

use quota_core::account::{Change, ChangeBuilder};
use quota_core::time::Millis;
use quota_core::{Error, Result};
use redis_module::raw;
use smallvec::SmallVec;

use super::datatype::{self, DataType};
use super::effect::{Effect, Event};
use super::key::{EMPTY, MODULE, STRING};
use super::string::RawString;
use super::{Call, Key, OK, OwnedRedisString, RedisStr, Write, fast_path};

/// No known server rejects a write to a key that has the right type and is open for writing.
const WRITE_REJECTED: Error = Error::Invalid("the server rejected a write to an open key");

/// A write to a key of a built-in type. A string keeps its TTL unless `expiry` is set.
#[derive(Clone, Copy)]
pub enum Edit<'a> {
    /// Changes a counter's value. `from` is 0 if the key is missing.
    Count {
        from: i64,
        to: i64,
        expiry: Option<Millis>,
    },
    Set {
        value: &'a [u8],
        expiry: Option<Millis>,
    },
    Expire(Millis),
    /// Alternating fields and values.
    SetFields(&'a [RedisStr<'a>]),
    /// Removing the last field deletes the key.
    RemoveFields(&'a [RedisStr<'a>]),
}

/// A call's writes in order, each with the index of its key.
pub type Plan<'a> = SmallVec<(usize, Edit<'a>), 4>;

impl Call<'_, Write> {
    #[inline(always)]
    pub fn commit(&mut self, plan: &[(usize, Edit)]) -> Result<()> {
        for (index, edit) in plan {
            let key = self.keys.get_mut(*index).ok_or(WRITE_REJECTED)?;
            let mut digits = itoa::Buffer::new();
            let effect = match *edit {
                Edit::Count { from, to, expiry } => {
                    let delta = i128::from(to).checked_sub(from.into());
                    key.set(Event::INCRBY, digits.format(to).as_bytes(), expiry, delta)?
                }
                Edit::Set { value, expiry } => key.set(Event::SET, value, expiry, None)?,
                Edit::Expire(at) => key.expire(at).map(|()| Effect::Expire(at))?,
                Edit::SetFields(arguments) => key.set_fields(arguments)?,
                Edit::RemoveFields(fields) => key.remove_fields(fields)?,
            };
            // SAFETY: the context, the arguments and the key all belong to this call.
            unsafe {
                if !fast_path::replicate_string_write(
                    self.ctx,
                    self.argv,
                    self.arguments,
                    key.name,
                    key.position,
                    &effect,
                ) {
                    effect.replicate(self.ctx, key.name);
                }
            }
            self.needs_ping.set(false);
        }
        Ok(())
    }

    pub fn delete_first_key(&mut self) -> Result<()> {
        let key = self.keys.first_mut().ok_or(WRITE_REJECTED)?;
        // SAFETY: `&mut self` excludes any borrow of the value. Format `s` takes a string.
        unsafe {
            check_accepted(api!(RedisModule_UnlinkKey)(key.raw) == OK)?;
            api!(RedisModule_Replicate)(self.ctx, c"UNLINK".as_ptr(), c"s".as_ptr(), key.name.0);
        }
        key.key_type = EMPTY;
        key.add_event(Event::DEL);
        self.needs_ping.set(false);
        Ok(())
    }

    /// Applies `change` to the call's keys, each of which holds a `T` or is missing, and replicates
    /// it as one command.
    #[inline]
    pub fn commit_change<T: DataType>(
        &mut self,
        mut change: Change,
        event: &'static Event,
    ) -> Result<()> {
        let now = self.now();
        let bytes = change.bytes();
        let mut names = SmallVec::<RawString, 4>::new();
        for key in &mut self.keys {
            names.push(key.name.0);
            if change.skip_if_unchanged() {
                continue;
            }
            let value = key.value_pointer()?.map_or_else(|| key.create::<T>(), Ok)?;
            // SAFETY: `&mut self` excludes any borrow of the value.
            let applied = unsafe { &mut *value }.apply(&mut change, key.context(now));
            if applied.is_write {
                key.add_change_events(event, applied.has_alert);
            }
        }
        self.replicate_change::<T>(&names, bytes);
        Ok(())
    }

    /// Calls `decide` for each key argument, grouped by key and otherwise in argument order.
    /// `decide` receives the index of the key argument and may build a change, which is applied
    /// immediately. `finish` then receives its result. All changes are replicated as one command.
    pub fn commit_batch<T: DataType, D>(
        &mut self,
        event: &'static Event,
        mut decide: impl FnMut(usize, &Key, &mut ChangeBuilder) -> D,
        mut finish: impl FnMut(usize, &Key, D),
    ) {
        let now = self.now();
        let mut key_arguments: Vec<_> = self.key_indexes.iter().zip(0..).collect();
        key_arguments.sort_by_key(|(index, _)| **index);
        let mut builder = ChangeBuilder::new();
        let mut names = Vec::with_capacity(self.keys.len());
        for (key, key_arguments) in self
            .keys
            .iter_mut()
            .zip(key_arguments.chunk_by(|a, b| a.0 == b.0))
        {
            let value = key.value_pointer::<T>().ok().flatten();
            let (mut is_written, mut has_alert) = (false, false);
            for (_, argument_index) in key_arguments {
                let decision = decide(*argument_index, key, &mut builder);
                // SAFETY: `decide` has returned, so the value is no longer borrowed.
                let value = value.map(|value| unsafe { &mut *value });
                is_written |= builder.apply_batch_item(|change| {
                    let applied = value.map(|value| value.apply(change, key.context(now)));
                    let applied = applied.unwrap_or_default();
                    has_alert |= applied.has_alert;
                    applied.is_write
                });
                finish(*argument_index, key, decision);
            }
            if is_written {
                builder.end_batch_account();
                key.add_change_events(event, has_alert);
                names.push(key.name.0);
            }
        }
        if !names.is_empty() {
            self.replicate_change::<T>(&names, builder.finish().bytes());
        }
    }

    #[inline(always)]
    fn replicate_change<T: DataType>(&self, names: &[RawString], bytes: &[u8]) {
        self.needs_ping.set(false);
        // SAFETY: the context and `argv` belong to this call. Format `v` takes a string array and
        // its length, and `b` takes a buffer and its length.
        unsafe {
            if !fast_path::replicate_change(self.ctx, self.argv, names, bytes) {
                let command = T::COMMAND.as_ptr();
                let format = c"vb".as_ptr();
                api!(RedisModule_Replicate)(
                    self.ctx,
                    command,
                    format,
                    names.as_ptr(),
                    names.len(),
                    bytes.as_ptr(),
                    bytes.len(),
                );
            }
        }
    }
}

impl Key<'_> {
    #[inline(always)]
    fn add_event(&mut self, event: &'static Event) {
        let [first, second] = &mut self.events;
        *(if first.is_none() { first } else { second }) = Some(event);
    }

    #[inline(always)]
    fn add_change_events(&mut self, event: &'static Event, has_alert: bool) {
        self.add_event(event);
        if has_alert {
            self.add_event(Event::ALERT);
        }
    }

    #[inline(always)]
    fn set<'e>(
        &mut self,
        event: &'static Event,
        value: &'e [u8],
        expiry: Option<Millis>,
        delta: Option<i128>,
    ) -> Result<Effect<'e>> {
        let existed = self.exists_as(STRING)?;
        if !(existed && self.overwrite(value)) {
            self.replace(value)?;
        }
        self.add_event(event);
        // The value must be replicated even if the server rejects the TTL.
        let expiry = expiry.filter(|at| self.expire(*at).is_ok());
        Ok(Effect::Set {
            value,
            expiry,
            existed,
            delta,
        })
    }

    /// Overwrites the string in place, which avoids a second lookup. Returns `false` if it cannot.
    #[inline(always)]
    fn overwrite(&mut self, value: &[u8]) -> bool {
        let mut length = 0;
        // SAFETY: the key is a string. Write access unshares its value.
        let destination = unsafe {
            api!(RedisModule_StringDMA)(self.raw, &mut length, raw::REDISMODULE_WRITE as _)
        };
        let has_same_length = length == value.len() && !destination.is_null();
        if has_same_length {
            // SAFETY: the string's length equals `value.len()`.
            unsafe { ptr::copy_nonoverlapping(value.as_ptr(), destination.cast(), length) };
        }
        has_same_length
    }

    /// Replaces the value with a new string, and preserves the TTL.
    fn replace(&mut self, value: &[u8]) -> Result<()> {
        let expiry = self.expiry();
        // SAFETY: `&mut self` excludes any borrow of the old value. The server retains the new one.
        unsafe {
            check_accepted(
                api!(RedisModule_StringSet)(self.raw, OwnedRedisString::new(value).0) == OK,
            )?;
            if let Some(at) = expiry {
                api!(RedisModule_SetAbsExpire)(self.raw, at);
            }
        }
        self.key_type = STRING;
        Ok(())
    }

    fn expire(&mut self, at: Millis) -> Result<()> {
        // SAFETY: the key exists, and `&mut self` excludes any borrow of the value, which may move.
        let is_accepted =
            self.key_type != EMPTY && unsafe { api!(RedisModule_SetAbsExpire)(self.raw, at) } == OK;
        check_accepted(is_accepted)?;
        self.add_event(Event::EXPIRE);
        Ok(())
    }

    fn set_fields<'e>(&mut self, arguments: &'e [RedisStr<'e>]) -> Result<Effect<'e>> {
        let pairs = arguments.as_chunks().0;
        let written_count = pairs
            .iter()
            .take_while(|[field, value]| self.set_field(*field, value.0))
            .count();
        self.record_hash_write(
            Event::HSET,
            pairs
                .get(..written_count)
                .unwrap_or_default()
                .as_flattened(),
        )
        .map(Effect::SetFields)
    }

    fn remove_fields<'e>(&mut self, fields: &'e [RedisStr<'e>]) -> Result<Effect<'e>> {
        /// The API's `REDISMODULE_HASH_DELETE`.
        const DELETE: RawString = ptr::without_provenance_mut(1);
        let written_count = fields
            .iter()
            .take_while(|field| self.set_field(**field, DELETE))
            .count();
        self.record_hash_write(Event::HDEL, fields.get(..written_count).unwrap_or_default())
            .map(Effect::RemoveFields)
    }

    fn set_field(&mut self, field: RedisStr, value: RawString) -> bool {
        let flags = raw::REDISMODULE_HASH_COUNT_ALL as _;
        // SAFETY: the varargs are null-terminated. The server checks the type and copies the
        // strings.
        unsafe {
            let count =
                api!(RedisModule_HashSet)(self.raw, flags, field.0, value, ptr::null::<c_void>());
            self.key_type = api!(RedisModule_KeyType)(self.raw);
            count == 1
        }
    }

    /// Records the notifications for a hash write. `written` has the arguments that succeeded.
    fn record_hash_write<'e>(
        &mut self,
        event: &'static Event,
        written: &'e [RedisStr<'e>],
    ) -> Result<&'e [RedisStr<'e>]> {
        check_accepted(!written.is_empty())?;
        self.add_event(event);
        if self.key_type == EMPTY {
            self.add_event(Event::DEL);
        }
        Ok(written)
    }

    #[cold]
    fn create<T: DataType>(&mut self) -> Result<*mut T> {
        let value = Box::into_raw(Box::<T>::default());
        // SAFETY: the key is empty. Ownership of `value` passes to the server only on success.
        unsafe {
            if api!(RedisModule_ModuleTypeSetValue)(
                self.raw,
                datatype::module_type::<T>(),
                value.cast(),
            ) != OK
            {
                drop(Box::from_raw(value));
                return Err(WRITE_REJECTED);
            }
        }
        self.key_type = MODULE;
        Ok(value)
    }
}

fn check_accepted(is_accepted: bool) -> Result<()> {
    if is_accepted {
        Ok(())
    } else {
        Err(WRITE_REJECTED)
    }
}
