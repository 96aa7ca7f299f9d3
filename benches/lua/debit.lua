-- KEYS: balance. ARGV: n.
local balance = redis.call('GET', KEYS[1])
if not balance then return -1 end
if tonumber(balance) < tonumber(ARGV[1]) then return -2 end
return redis.call('DECRBY', KEYS[1], ARGV[1])
