-- KEYS: balance, receipt. ARGV: n, seconds.
local balance, receipt = unpack(redis.call('MGET', KEYS[1], KEYS[2]))
if receipt then
  local n, reply = string.match(receipt, '(%d+) (%d+)')
  if n ~= ARGV[1] then return redis.error_reply('CONFLICT another request') end
  return tonumber(reply)
end
if not balance then return -1 end
if tonumber(balance) < tonumber(ARGV[1]) then return -2 end
local left = redis.call('DECRBY', KEYS[1], ARGV[1])
redis.call('SET', KEYS[2], string.format('%s %d', ARGV[1], left), 'EX', ARGV[2])
return left
