-- For `redis_exporter --script`: exports each integer of INFO quota as redis_script_values{key="FIELD"}.
local fields = {}
for name, value in string.gmatch(redis.call('INFO', 'quota'), '\n(quota_[%w_]+):(%d+)\r') do
  table.insert(fields, name)
  table.insert(fields, value)
end
return fields
