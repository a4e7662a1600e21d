-- Whether a claim fits, and how much of it: rules.py, which explains it. Each meter carries its own reading.

local PEEK, ADMIT, KEEP = 0, 1, 3
local STREAM, CAPPED = 0, 1
local GRANTED, BUSY, SPENT, HELD, RECOUNT, UNRESTORED = 0, 1, 2, 3, 4, 5
local DECENT_ANSWER = 2048

local function demand(claim, quota)
  if quota.measure == 'cost' then return claim.prompt_cost, claim.output_price end
  return claim.prompt_tokens, 1
end

local function room(claim, quota, amount)
  local fixed, unit = demand(claim, quota)
  if amount < fixed then return -1 end
  return unit > 0 and math.floor((amount - fixed) / unit) or math.huge
end

local function is_busy(claim, meter)
  local limit = tonumber(meter.limit)
  if meter.kind == 'slots' then return approximately(meter.held) >= limit end
  local wanted = math.min(flow_of(claim.flow, meter.measure), limit)
  return wanted > 0 and meter.used > (limit - wanted) * MINUTE_MS
end

local function portion(claim, unspent, free, others, spread)
  if claim.shape == STREAM then return claim.least, claim.least + math.floor((free - claim.least) / spread) end
  local decent = math.max(claim.least, math.min(DECENT_ANSWER, claim.most, unspent))
  if claim.shape == CAPPED then return claim.most <= unspent and claim.most or decent, free end
  return decent, math.floor(free / (4 + others))
end

local function decide(claim, meters, others)
  local spread = 32 + 4 * others
  local margin = claim.shape == STREAM and spread or 2
  local busy, roomy, unspent, free = false, true, math.huge, math.huge
  for _, meter in ipairs(meters) do
    if meter.kind ~= 'quota' then
      busy = busy or (claim.step == ADMIT and is_busy(claim, meter))
    else
      local left = excess(wide(meter.limit), meter.used)
      local unheld = approximately(excess(left, meter.held))
      local affordable = room(claim, meter, approximately(left))
      if (claim.exact or is_zero(left)) and affordable < claim.least then return SPENT, 0 end
      local fixed, unit = demand(claim, meter)
      roomy = roomy and fixed * spread + unit * claim.most * margin <= unheld
      unspent, free = math.min(unspent, affordable), math.min(free, room(claim, meter, unheld))
    end
  end
  if busy then return BUSY, 0 end
  if roomy then return GRANTED, claim.most end
  if not claim.exact then return RECOUNT, 0 end
  local least, part = portion(claim, unspent, free, others, spread)
  if least > free then return HELD, 0 end
  return GRANTED, math.min(math.max(part, least), claim.most)
end
