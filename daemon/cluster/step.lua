-- Merges one host's partial result into those of the other hosts. The last host's call completes
-- the generation, and publishes the result. Returns the last complete generation and its result.
-- If the call has more arguments it is also a heartbeat, and goes on into heartbeat.lua.
--
-- Repeating a call does no harm. A result depends only on the partial results, and each call brings
-- the last result that its host has. So a store that has lost data comes to the same results again.
--
-- `merge_key` is a hash with these fields:
--   done, result    the last complete generation, and its result
--   merged, count   the next generation's partial results so far, merged, and how many there are
--   a proxy's name  the value of `done` when that proxy was last counted, so that it counts once
-- proxy_step_fill() in proxy.c makes the call.
local pending, group, merge_key = KEYS[1], KEYS[2], KEYS[3]
local me, keep, my_done, my_result = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local hosts, partial = tonumber(ARGV[5]), ARGV[6] -- 0 hosts: this proxy must not submit.

-- A partial result is a list of fields: see partial.c. The first SUMS fields are added up. Of each
-- of the others the larger is kept, compared as text.
local SUMS = 3

local function send_to_others(message)
    for _, proxy in ipairs(redis.call('HKEYS', group)) do
        if proxy ~= me then send(proxy, message) end
    end
end

local function merge(a, b)
    local merged, next_of_b = {}, string.gmatch(b, '%S+')
    for x in string.gmatch(a, '%S+') do
        local y = next_of_b()
        if #merged < SUMS then
            merged[#merged + 1] = string.format('%.0f', x + y)
        else
            merged[#merged + 1] = x > y and x or y
        end
    end
    return table.concat(merged, ' ')
end

-- list_asked_in is the period in which a proxy was last asked to list all hosts, or 'listed' once
-- one has. Only heartbeat.lua uses it, but reading it here saves a command.
local done, result, list_asked_in = my_done, my_result, nil
if hosts > 0 then
    local stored = redis.call('HMGET', merge_key, 'done', 'result', 'count', 'merged', me,
                              'host_list')
    local count = 0
    list_asked_in = stored[6]
    if stored[1] and tonumber(stored[1]) >= tonumber(my_done) then
        done, result, count = stored[1], stored[2], tonumber(stored[3])
    else
        redis.call('HSET', merge_key, 'done', done, 'result', result, 'count', 0)
        redis.call('PEXPIRE', merge_key, keep)
    end
    if partial ~= '' and done == my_done and stored[5] ~= my_done then
        local merged = count > 0 and merge(stored[4], partial) or partial
        if count + 1 < hosts then
            redis.call('HSET', merge_key, me, my_done, 'count', count + 1, 'merged', merged)
        else
            done, result = string.format('%.0f', done + 1), merged
            redis.call('HSET', merge_key, me, my_done, 'count', 0, 'done', done, 'result', result)
            -- The group may also hold proxies of another membership, which must ignore this result.
            -- So the message starts with the membership's id, which is the end of merge_key.
            send_to_others(' ' .. string.match(merge_key, '%x+$') .. ' ' .. done .. ' ' .. result)
        end
    end
end
if not ARGV[7] then return { done, result } end
