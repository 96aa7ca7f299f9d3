//! Reads the fields of a map reply by name.

use std::collections::HashMap;

use anyhow::{Context, Result};
use redis::{FromRedisValue, Value};

pub struct MapReply(HashMap<String, Value>);

impl MapReply {
    pub fn get<T: FromRedisValue>(&self, field: &str) -> Result<T> {
        let value = self.0.get(field);
        let value = value.with_context(|| format!("the reply has no field {field:?}"))?;
        Ok(T::from_redis_value_ref(value)?)
    }

    pub fn has_value(&self, field: &str, expected: &str) -> bool {
        self.get::<String>(field)
            .is_ok_and(|value| value == expected)
    }
}

impl FromRedisValue for MapReply {
    fn from_redis_value(value: Value) -> Result<Self, redis::ParsingError> {
        HashMap::from_redis_value(value).map(Self)
    }
}
