-- KEYS: inbox, the conversation's ids. ARGV: conversation. The format is that of inbox_post.lua.
local total, state = unpack(redis.call('HMGET', KEYS[1], '', ARGV[1]))
if not state then return tonumber(total or 0) end
total = total - string.match(state, '%d+')
if total == 0 and redis.call('HLEN', KEYS[1]) == 2 then
  redis.call('DEL', KEYS[1], KEYS[2])
else
  redis.call('DEL', KEYS[2])
  redis.call('HDEL', KEYS[1], ARGV[1])
  redis.call('HSET', KEYS[1], '', string.format('%d', total))
end
return total
