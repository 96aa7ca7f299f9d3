-- KEYS and ARGV are those of inbox_post.lua, and so is the format.
local total, state = unpack(redis.call('HMGET', KEYS[1], '', ARGV[1]))
local unread, read, highest = string.match(state or '0 0 0', '(%d+) (%d+) (%d+)')
if tonumber(ARGV[2]) <= tonumber(read) then return {tonumber(total), tonumber(unread)} end
local removed = redis.call('ZADD', KEYS[2], 'XX', 'CH', '-' .. ARGV[2], ARGV[2])
if removed == 0 then redis.call('ZADD', KEYS[2], '-' .. ARGV[2], ARGV[2]) end
total, unread = (total or 0) - removed, unread - removed
redis.call('HSET', KEYS[1], '', string.format('%d', total), ARGV[1], string.format('%d %s %s', unread, read, highest))
return {total, unread}
