-- KEYS: grants, receipt. ARGV: n, seconds. Consumes the earliest-expiring credit first.
-- A grant is a field of a hash: "left,expiry,total,every,version". It renews if `every` is not 0.
local fields = redis.call('HGETALL', KEYS[1])
if not fields[1] then return {-1, 1, 0} end
local now, live, available = tonumber(redis.call('TIME')[1]), {}, 0
for i = 1, #fields, 2 do
  local left, expiry, terms = string.match(fields[i + 1], '(%d+),(%d+),(.*)')
  left, expiry = tonumber(left), tonumber(expiry)
  if expiry <= now then
    local total, every = string.match(terms, '(%d+),(%d+)')
    left = every == '0' and 0 or tonumber(total)
    if left > 0 then expiry = now + every - (now - expiry) % every end
  end
  if left > 0 then
    available = available + left
    live[#live + 1] = {expiry, left, fields[i], terms}
  end
end

local receipt, n = redis.call('GET', KEYS[2]), tonumber(ARGV[1])
if receipt == ARGV[1] then return {1, available} end
if receipt then return redis.error_reply('CONFLICT another request') end
if available < n then return {-2, 1, available} end

table.sort(live, function(a, b) return a[1] < b[1] end)
local owed, changed = n, {}
for i, grant in ipairs(live) do
  local part = math.min(owed, grant[2])
  changed[2 * i - 1] = grant[3]
  changed[2 * i] = string.format('%d,%d,%s', grant[2] - part, grant[1], grant[4])
  owed = owed - part
  if owed == 0 then break end
end
redis.call('HSET', KEYS[1], unpack(changed))
redis.call('SET', KEYS[2], ARGV[1], 'EX', ARGV[2])
return {0, available - n}
