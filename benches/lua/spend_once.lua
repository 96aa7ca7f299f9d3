-- KEYS: one balance per leg, then the receipt. ARGV: n per leg, then seconds.
local legs = #KEYS - 1
local values = redis.call('MGET', unpack(KEYS))
local request, reply = table.concat(ARGV, ' ', 1, legs), {0}
if values[legs + 1] then
  if values[legs + 1] ~= request then return redis.error_reply('CONFLICT another request') end
  for leg = 1, legs do reply[leg + 1] = tonumber(values[leg]) end
  reply[1] = 1
  return reply
end
for leg = 1, legs do
  if not values[leg] then return {-1, leg, 0} end
  local balance = tonumber(values[leg])
  if balance < tonumber(ARGV[leg]) then return {-2, leg, balance} end
end
for leg = 1, legs do reply[leg + 1] = redis.call('DECRBY', KEYS[leg], ARGV[leg]) end
redis.call('SET', KEYS[legs + 1], request, 'EX', ARGV[legs + 1])
return reply
