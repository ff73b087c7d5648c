-- Merges one host's partial result into those of the other hosts. The last host's call completes
-- the generation, and publishes the result on the channel that is named like the key. Repeating a
-- call does no harm.
--
-- This runs once for each host and generation, so it avoids patterns, tables and loops. A call with
-- more arguments is a heartbeat, and goes on into heartbeat.lua.
--
-- `merge_key` is a hash with these fields:
--   done, result    the last complete generation, and its result. A heartbeat first sets them
--   merged          the next generation's partial results so far, merged, or ''
--   a proxy's name  the value of `done` when that proxy was last counted, so that it counts once
-- proxy_step_fill() in proxy.c gives the arguments.
local merge_key = KEYS[1]
local me, my_done, hosts, partial = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]

local function step()
    local stored = redis.call('HMGET', merge_key, 'done', 'merged', me)
    if stored[1] ~= my_done or stored[3] == my_done then return end
    local merged, count = partial, 1
    if stored[2] ~= '' then
        local FORMAT = '<I4I4I8I8sssssssss' -- See partial.c.
        local a1, a2, a3, a4, a5, a6, a7, a8, a9, a10, a11, a12, a13 =
            struct.unpack(FORMAT, stored[2])
        local b1, b2, b3, b4, b5, b6, b7, b8, b9, b10, b11, b12, b13 =
            struct.unpack(FORMAT, partial)
        local function max(x, y) return (x == y or x > y) and x or y end
        count = a1 + b1
        merged = struct.pack(FORMAT, count, a2 + b2, a3 + b3, a4 + b4, max(a5, b5), max(a6, b6),
                             max(a7, b7), max(a8, b8), max(a9, b9), max(a10, b10), max(a11, b11),
                             max(a12, b12), max(a13, b13))
    end
    if count < hosts then
        redis.call('HSET', merge_key, me, my_done, 'merged', merged)
    else
        local done = string.format('%d', my_done + 1)
        redis.call('HSET', merge_key, me, my_done, 'merged', '', 'done', done, 'result', merged)
        redis.call('PUBLISH', merge_key, done .. ' ' .. merged)
    end
end
if not ARGV[5] then return step() end
