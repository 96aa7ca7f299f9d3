-- KEYS: inbox. The format is that of inbox_post.lua.
return tonumber(redis.call('HGET', KEYS[1], '') or 0)
