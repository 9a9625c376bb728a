-- wrk script. Its arguments are triples: a path, a file with the body, and a file with the bytes that
-- a right reply ends in. It sends the requests in turn, PAUSE_MS apart on each connection, and
-- prints one line of JSON.
local threads = {}

local function read(path)
  local file = assert(io.open(path, "rb"))
  local content = file:read("*a")
  file:close()
  return content
end

function setup(thread) table.insert(threads, thread) end

function init(args)
  local pause_ms = tonumber(os.getenv("PAUSE_MS"))
  if pause_ms > 0 then delay = function() return pause_ms end end
  requests, endings, turn, right, refused, wrong = {}, {}, 0, 0, 0, 0
  for i = 1, #args, 3 do
    table.insert(requests, wrk.format("POST", args[i], nil, read(args[i + 1])))
    table.insert(endings, read(args[i + 2]))
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function response(status, _, body)
  if status == 503 then
    refused = refused + 1
    return
  end
  for _, ending in ipairs(endings) do
    if body:sub(-#ending) == ending then
      right = right + 1
      return
    end
  end
  wrong = wrong + 1
end

function done(summary, latency)
  local total = { right = 0, refused = 0, wrong = 0 }
  for _, thread in ipairs(threads) do
    for name, count in pairs(total) do total[name] = count + thread:get(name) end
  end
  local errors = summary.errors
  print(string.format(
    '{"right":%d,"refused":%d,"wrong":%d,"broken":%d,"seconds":%f,"p50_ms":%f,"p99_ms":%f}',
    total.right, total.refused, total.wrong, errors.connect + errors.read + errors.write + errors.timeout,
    summary.duration / 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
