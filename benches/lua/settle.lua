-- KEYS: ticket, balance, holds. ARGV: seconds, cost. The format is that of reserve.lua.
local ticket, balance = unpack(redis.call('MGET', KEYS[1], KEYS[2]))
local stage, n, reply = string.match(ticket or '', '(%a+) (%d+) (%S+)')
if stage == 'settled' then
  if n ~= ARGV[2] then return redis.error_reply('CONFLICT another request') end
  return {1, tonumber(reply)}
end
if not balance then return {-1, 1, 0} end

local time = redis.call('TIME')
local now_ms = string.format('%d', time[1] * 1000 + math.floor(time[2] / 1000))
local member = n and n .. ' ' .. KEYS[1]
local dropped = member and redis.call('ZREM', KEYS[3], member) == 1
local due = redis.call('ZRANGEBYSCORE', KEYS[3], '-inf', now_ms, 'WITHSCORES')
local held = (due[2] and -1 - due[2] or 0) - (dropped and n or 0)
for i = 3, #due, 2 do held = held - string.match(due[i], '%d+') end
if held == 0 then
  redis.call('DEL', KEYS[3])
else
  if due[3] then redis.call('ZREMRANGEBYSCORE', KEYS[3], '0', now_ms) end
  redis.call('ZADD', KEYS[3], string.format('%d', -1 - held), 'sum')
end
local left = redis.call('DECRBY', KEYS[2], ARGV[2]) - held
redis.call('SET', KEYS[1], string.format('settled %s %d', ARGV[2], left), 'EX', ARGV[1])
return {0, left}
