-- One host's call: its share of a generation, its heartbeat, or both. Calling twice does no harm.
--
-- A result depends only on the hosts' shares, and each call brings the last result that its host
-- knows. So a store that has lost any of this comes to the same results again.
local lobby, views, run = KEYS[1], KEYS[2], KEYS[3]
local me, keep, my_done, my_result = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local hosts, share = tonumber(ARGV[5]), ARGV[6] -- No hosts: the roster is not complete yet.
local view, verdict, is_urgent, deserted_for = ARGV[7], ARGV[8], ARGV[9], ARGV[10]
local ranks = ARGV[11]
local SUMS = 3 -- A share's first fields are added up. Of the others, the largest is kept.

local function tell_others(news)
    for _, host in ipairs(redis.call('HKEYS', views)) do
        if host ~= me and host ~= 'verdict' then
            redis.call('PUBLISH', 'muster:1:' .. string.match(host, '^%x+'), host .. news)
        end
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

local done, result = my_done, my_result
if hosts > 0 then
    local state = redis.call('HMGET', run, 'done', 'result', 'count', 'merged', me)
    local count = 0
    if state[1] and tonumber(state[1]) >= tonumber(my_done) then
        done, result, count = state[1], state[2], tonumber(state[3])
    else
        redis.call('HSET', run, 'done', done, 'result', result, 'count', 0)
        redis.call('PEXPIRE', run, keep)
    end
    if share ~= '' and done == my_done and state[5] ~= my_done then
        local merged = count > 0 and merge(state[4], share) or share
        if count + 1 < hosts then
            redis.call('HSET', run, me, my_done, 'count', count + 1, 'merged', merged)
        else
            done, result = string.format('%.0f', done + 1), merged
            redis.call('HSET', run, me, my_done, 'count', 0, 'done', done, 'result', result)
            -- A party may have hosts that are not of this roster, whose id ends the run's key.
            tell_others(' ' .. string.match(run, '%x+$') .. ' ' .. done .. ' ' .. result)
        end
    end
end
if not view then return { done, result } end

local time = redis.call('TIME')
local waiting = hosts == 0 and redis.call('HGET', lobby, me)
if waiting then
    local entry = cmsgpack.unpack(waiting)
    entry.heard = time[1] * 1000 + math.floor(time[2] / 1000)
    entry.alive = entry.heard - deserted_for
    entry.ranks = ranks
    redis.call('HSET', lobby, me, cmsgpack.pack(entry))
    redis.call('PEXPIRE', lobby, keep)
end
local was_unknown = redis.call('HSET', views, me, view)
local is_first_verdict = verdict ~= '' and redis.call('HSETNX', views, 'verdict', verdict) == 1
redis.call('PEXPIRE', views, keep)
redis.call('PEXPIRE', run, keep)
if is_first_verdict or is_urgent == '1' then tell_others('') end
return { done, result, time[1], time[2], tostring(was_unknown), redis.call('HGETALL', views) }
