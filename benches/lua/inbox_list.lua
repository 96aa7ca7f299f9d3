-- KEYS: inbox. The format is that of inbox_post.lua.
local fields, list, rows = redis.call('HGETALL', KEYS[1]), {}, {}
for i = 1, #fields, 2 do
  local unread, highest = string.match(fields[i + 1], '^([1-9]%d*) %d+ (%d+)')
  if unread then
    list[#list + 1] = fields[i]
    rows[fields[i]] = {fields[i], tonumber(unread), tonumber(highest)}
  end
end
table.sort(list)
for i = 1, #list do list[i] = rows[list[i]] end
return list
