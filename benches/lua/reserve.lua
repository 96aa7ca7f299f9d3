-- KEYS: ticket, balance, holds. ARGV: seconds, n.
-- A hold is the member "n ticket", scored by its deadline. The member "sum" is scored -1 - sum.
local ticket, balance = unpack(redis.call('MGET', KEYS[1], KEYS[2]))
if ticket then
  local n, reply = string.match(ticket, 'open (%d+) (%d+)')
  if n ~= ARGV[2] then return redis.error_reply('CONFLICT another request') end
  return {1, tonumber(reply)}
end
if not balance then return {-1, 1, 0} end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local now_ms = string.format('%d', now)
local due = redis.call('ZRANGEBYSCORE', KEYS[3], '-inf', now_ms, 'WITHSCORES')
local held = due[2] and -1 - due[2] or 0
for i = 3, #due, 2 do held = held - string.match(due[i], '%d+') end
local left = balance - held - ARGV[2]
if left < 0 then return {-2, 1, balance - held} end

local deadline = string.format('%d', now + ARGV[1] * 1000)
if due[3] then redis.call('ZREMRANGEBYSCORE', KEYS[3], '0', now_ms) end
redis.call('ZADD', KEYS[3], string.format('%d', -1 - held - ARGV[2]), 'sum', deadline, ARGV[2] .. ' ' .. KEYS[1])
redis.call('PEXPIREAT', KEYS[3], deadline, due[1] and 'GT' or 'NX')
redis.call('SET', KEYS[1], string.format('open %s %d', ARGV[2], left), 'PXAT', deadline)
return {0, left}
