-- KEYS: balance, receipt. ARGV: n, seconds. The receipt is that of debit_once.lua.
local balance, receipt = unpack(redis.call('MGET', KEYS[1], KEYS[2]))
if not balance then return {-1, 1, 0} end
if not receipt then return {-3, 1, 0} end
local charged, refunded = string.match(receipt, '(%d+) %d+ ?(%d*)')
if refunded == ARGV[1] then return {1, tonumber(balance)} end
if refunded ~= '' then return redis.error_reply('CONFLICT another refund') end
if tonumber(charged) < tonumber(ARGV[1]) then return {-2, 1, tonumber(charged)} end
redis.call('SET', KEYS[2], receipt .. ' ' .. ARGV[1], 'EX', ARGV[2])
return {0, redis.call('INCRBY', KEYS[1], ARGV[1])}
