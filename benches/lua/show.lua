-- KEYS: grants. The balance, and each live grant in consumption order. Format: see plan.lua.
local fields = redis.call('HGETALL', KEYS[1])
if not fields[1] then return false end
local now, live, balance = tonumber(redis.call('TIME')[1]), {}, 0
for i = 1, #fields, 2 do
  local left, expiry, total, every, version = string.match(fields[i + 1], '(%d+),(%d+),(%d+),(%d+),(%d+)')
  expiry = tonumber(expiry)
  if expiry <= now and every ~= '0' then left, expiry = total, now + every - (now - expiry) % every end
  if expiry > now then
    balance = balance + left
    live[#live + 1] = {'name', fields[i], 'total', total, 'used', total - left, 'expiry', expiry, 'version', version}
  end
end
table.sort(live, function(a, b) return a[8] < b[8] end)
return {'balance', balance, 'grants', live}
