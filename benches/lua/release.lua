-- KEYS: ticket, balance, holds. The format is that of reserve.lua.
local ticket, balance = unpack(redis.call('MGET', KEYS[1], KEYS[2]))
if not balance then return {-1, 1, 0} end
local n = ticket and string.match(ticket, 'open (%d+)')

local time = redis.call('TIME')
local now_ms = string.format('%d', time[1] * 1000 + math.floor(time[2] / 1000))
local due = redis.call('ZRANGEBYSCORE', KEYS[3], '-inf', now_ms, 'WITHSCORES')
local sum = (due[2] and -1 - due[2] or 0) - (n or 0)
local held = sum
for i = 3, #due, 2 do held = held - string.match(due[i], '%d+') end
if not n then return {1, balance - held} end

if held == 0 then
  redis.call('DEL', KEYS[1], KEYS[3])
else
  redis.call('DEL', KEYS[1])
  redis.call('ZREM', KEYS[3], n .. ' ' .. KEYS[1])
  redis.call('ZADD', KEYS[3], string.format('%d', -1 - sum), 'sum')
end
return {0, balance - held}
