-- MemoryStore.claim. KEYS: state, leases, request, day, month. ARGV: meters, [request id, now, claim, lease in ms].
-- The reply is one line: the verdict, the output granted, and each meter's `used` and `held`.

local function read(meters, own, now)
  local readings, restored = {}, true
  for index, meter in ipairs(meters) do
    if meter.kind == 'rate' then
      meter.used = unrefilled(KEYS[1], meter, now)
      readings[index] = digits(meter.used) .. ' 0'
    else
      meter.used = ZERO
      meter.held = excess(wide(redis.call('HGET', KEYS[1], 'held:' .. meter.key)), wide(own.holdings[meter.key]))
      if meter.kind == 'quota' then
        local stored = redis.call('HMGET', KEYS[3 + meter.period], meter.measure .. ':' .. meter.scope, 'restored')
        meter.used, restored = wide(stored[1]), restored and stored[2]
      end
      readings[index] = text_of(meter.used) .. ' ' .. text_of(meter.held)
    end
  end
  return table.concat(readings, ' '), restored
end

local function hold(request, meters, claim, output, expires)
  local holdings = {}
  for _, meter in ipairs(meters) do
    if meter.kind ~= 'rate' then
      local fixed, unit = demand(claim, meter)
      holdings[meter.key] = meter.kind == 'slots' and '1' or digits(fixed + unit * output)
      set_held(KEYS[1], meter.key, plus(meter.held, wide(holdings[meter.key])))
    end
  end
  redis.call('HSET', KEYS[1], 'hold:' .. request, cjson.encode({output = output, holdings = holdings}))
  redis.call('ZADD', KEYS[2], expires, request)
  redis.call('EXPIRE', KEYS[2], 2 * IDLE_SECONDS) -- it must outlive the state, whose holds only it can free
end

local function run_claim()
  local meters = meters_of(ARGV[2])
  local request, injected, c, lease_ms = unpack(cjson.decode(ARGV[3]))
  local claim = {
    step = c[1], rate_use = c[2], mode = c[3], exact = c[4],
    prompt_tokens = c[5], prompt_cost = c[6], output_price = c[7], least = c[8], most = c[9],
    doubt_tokens = c[10], doubt_cost = c[11],
  }
  local now = clock(injected)
  expire(KEYS[1], KEYS[2], now)
  local lease = lease_of(KEYS[1], request)
  local own = lease or {output = 0, holdings = {}}
  local readings, restored = read(meters, own, now)
  if claim.step ~= RENEW and not restored then return UNRESTORED .. ' 0 ' .. readings end
  local taken = redis.call('GET', KEYS[3])
  if claim.step == PEEK or taken == 'settled' then return GRANTED .. ' 0 ' .. readings end

  local verdict, output = GRANTED, claim.least
  if claim.step ~= RENEW and not (claim.step == ADMIT and taken) then
    verdict, output = decide(claim, meters, redis.call('ZCARD', KEYS[2]) - (lease and 1 or 0))
  end
  if verdict == GRANTED then
    output = math.max(output, own.output)
    local before = taken and cjson.decode(taken) or {0, 0, 0}
    local after = claim.rate_use[3] >= before[3] and claim.rate_use or before
    redis.call('SET', KEYS[3], cjson.encode(after), 'EX', IDLE_SECONDS)
    hold(request, meters, claim, output, now + lease_ms)
    take(KEYS[1], meters, before, after, now)
  end
  return verdict .. ' ' .. digits(output) .. ' ' .. readings
end
