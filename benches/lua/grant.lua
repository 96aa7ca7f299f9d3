-- KEYS: grants. ARGV: name, total, until, version. Upserts a pack, in the format of plan.lua.
local fields = redis.call('HGETALL', KEYS[1])
local now, available = tonumber(redis.call('TIME')[1]), 0
local status, left, expiry = 0, tonumber(ARGV[2]), ARGV[3]
for i = 1, #fields, 2 do
  local stored_left, stored_expiry, total, every, version = string.match(fields[i + 1], '(%d+),(%d+),(%d+),(%d+),(%d+)')
  if fields[i] ~= ARGV[1] then
    available = available + (tonumber(stored_expiry) > now and stored_left or every ~= '0' and total or 0)
  elseif tonumber(version) < tonumber(ARGV[4]) then
    left = math.max(0, left - total + stored_left)
  else
    status, left, expiry = 1, stored_left, stored_expiry
  end
end
if status == 0 then
  redis.call('HSET', KEYS[1], ARGV[1], string.format('%d,%s,%s,0,%s', left, expiry, ARGV[2], ARGV[4]))
end
return {status, available + (tonumber(expiry) > now and left or 0)}
