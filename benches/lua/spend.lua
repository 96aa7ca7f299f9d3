-- KEYS: one balance per leg. ARGV: n per leg.
local balances = redis.call('MGET', unpack(KEYS))
for leg = 1, #KEYS do
  if not balances[leg] then return {-1, leg, 0} end
  local balance = tonumber(balances[leg])
  if balance < tonumber(ARGV[leg]) then return {-2, leg, balance} end
end
local reply = {0}
for leg = 1, #KEYS do reply[leg + 1] = redis.call('DECRBY', KEYS[leg], ARGV[leg]) end
return reply
