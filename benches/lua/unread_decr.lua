-- KEYS: count.
local count = redis.call('GET', KEYS[1])
if count and tonumber(count) > 0 then return redis.call('DECRBY', KEYS[1], '1') end
return 0
