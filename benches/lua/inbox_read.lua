-- KEYS and ARGV are those of inbox_post.lua, and so is the format.
local total, state = unpack(redis.call('HMGET', KEYS[1], '', ARGV[1]))
local unread, read, highest = string.match(state or '0 0 0', '(%d+) (%d+) (%d+)')
if tonumber(ARGV[2]) <= tonumber(read) then return {tonumber(total), tonumber(unread)} end
local removed = redis.call('ZREMRANGEBYSCORE', KEYS[2], '0', ARGV[2])
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-' .. ARGV[2], '0')
total, unread = (total or 0) - removed, unread - removed
state = string.format('%d %s %s', unread, ARGV[2], highest)
redis.call('HSET', KEYS[1], '', string.format('%d', total), ARGV[1], state)
return {total, unread}
