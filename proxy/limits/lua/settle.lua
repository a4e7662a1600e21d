-- MemoryStore.settle. KEYS: state, leases, request, day, month. ARGV: meters, [request id, now, rate_use, subtotals].

local SETTLED_SECONDS = 120 -- longer than a settlement waits to be sent again

local function run_settle()
  local request, injected, rate_use, subtotals = unpack(cjson.decode(ARGV[3]))
  for period, subtotal in ipairs(subtotals) do
    merge(KEYS[3 + period], subtotal)
    redis.call('EXPIRE', KEYS[3 + period], SPENT_SECONDS[period])
  end
  local taken = redis.call('GET', KEYS[3])
  if taken == 'settled' then return 0 end
  redis.call('SET', KEYS[3], 'settled', 'EX', SETTLED_SECONDS)
  release(KEYS[1], KEYS[2], request)
  take(KEYS[1], meters_of(ARGV[2]), taken and cjson.decode(taken) or {0, 0, 0}, rate_use, clock(injected))
  return 1
end
