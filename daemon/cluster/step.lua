-- Merges one host's partial result into those of the other hosts. The last host's call completes
-- the generation, and publishes the result on the channel that is named like the key.
--
-- Repeating a call does no harm. A result depends only on the partial results, and each call brings
-- the last result that its host has. So a store that has lost data comes to the same results again.
--
-- This runs once for each host and generation, so it avoids tables and loops. A heartbeat begins
-- with it too, and goes on into heartbeat.lua.
--
-- `merge_key` is a hash with these fields:
--   done, result    the last complete generation, and its result
--   merged, count   the next generation's partial results so far, merged, and how many there are
--   a proxy's name  the value of `done` when that proxy was last counted, so that it counts once
-- proxy_step_fill() in proxy.c gives the arguments.
local merge_key = KEYS[1]
local me, keep, my_done, my_result = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local hosts, partial = tonumber(ARGV[5]), ARGV[6] -- 0 hosts: this proxy must not submit.

-- partial.c explains the fields. Sums stay below 10^14, up to which Lua prints every digit.
local FIELDS = '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+)$'
local function add(x, y) return y == '0' and x or x + y end
local function max(x, y) return (x == y or x > y) and x or y end
local function merge(a, b)
    local a1, a2, a3, a4, a5, a6, a7, a8, a9, a10, a11, a12 = a:match(FIELDS)
    local b1, b2, b3, b4, b5, b6, b7, b8, b9, b10, b11, b12 = b:match(FIELDS)
    return add(a1, b1) .. ' ' .. add(a2, b2) .. ' ' .. add(a3, b3) .. ' ' .. max(a4, b4) .. ' ' ..
        max(a5, b5) .. ' ' .. max(a6, b6) .. ' ' .. max(a7, b7) .. ' ' .. max(a8, b8) .. ' ' ..
        max(a9, b9) .. ' ' .. max(a10, b10) .. ' ' .. max(a11, b11) .. ' ' .. max(a12, b12)
end

local done = my_done
if hosts > 0 then
    local stored = redis.call('HMGET', merge_key, 'done', 'count', 'merged', me)
    local count = 0
    if stored[1] == my_done or (stored[1] and tonumber(stored[1]) > tonumber(my_done)) then
        done, count = stored[1], tonumber(stored[2])
    else
        redis.call('HSET', merge_key, 'done', done, 'result', my_result, 'count', '0')
        redis.call('PEXPIRE', merge_key, keep)
    end
    if partial ~= '' and done == my_done and stored[4] ~= my_done then
        local merged = count > 0 and merge(stored[3], partial) or partial
        if count + 1 < hosts then
            redis.call('HSET', merge_key, me, my_done, 'count', count + 1, 'merged', merged)
        else
            done = string.format('%.0f', done + 1)
            redis.call('HSET', merge_key, me, my_done, 'count', '0', 'done', done, 'result', merged)
            redis.call('PUBLISH', merge_key, done .. ' ' .. merged)
        end
    end
end
