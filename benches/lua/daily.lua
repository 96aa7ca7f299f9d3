-- KEYS: count. ARGV: n, cap.
local count = tonumber(redis.call('GET', KEYS[1]) or 0)
if count + tonumber(ARGV[1]) > tonumber(ARGV[2]) then return -2 end
count = redis.call('INCRBY', KEYS[1], ARGV[1])
redis.call('EXPIRE', KEYS[1], '172800', 'NX')
return count
