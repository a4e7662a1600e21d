-- MemoryStore.restore. KEYS: the period. ARGV: 1 for a day or 2 for a month, subtotals.

local function run_restore()
  for _, subtotal in ipairs(cjson.decode(ARGV[3])) do
    merge(KEYS[1], subtotal)
  end
  local first = redis.call('HSETNX', KEYS[1], 'restored', 1)
  redis.call('EXPIRE', KEYS[1], SPENT_SECONDS[tonumber(ARGV[2])])
  return first
end
