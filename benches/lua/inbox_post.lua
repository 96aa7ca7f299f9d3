-- KEYS: inbox, the conversation's ids. ARGV: conversation, seq.
-- A conversation is a field of a hash: "unread read highest". The field '' is the total. Its unread
-- ids are a sorted set, where a removed id has a negative score.
local total, state = unpack(redis.call('HMGET', KEYS[1], '', ARGV[1]))
local unread, read, highest = string.match(state or '0 0 0', '(%d+) (%d+) (%d+)')
local seq = tonumber(ARGV[2])
if seq <= tonumber(read) then return {tonumber(total), tonumber(unread)} end
local added = redis.call('ZADD', KEYS[2], 'NX', ARGV[2], ARGV[2])
if seq > tonumber(highest) then highest = ARGV[2] end
total, unread = (total or 0) + added, unread + added
redis.call('HSET', KEYS[1], '', string.format('%d', total), ARGV[1], string.format('%d %s %s', unread, read, highest))
return {total, unread}
