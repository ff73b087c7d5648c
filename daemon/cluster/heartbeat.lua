
-- The rest of step.lua's call, if that is a heartbeat. It stores the caller's host state, and
-- returns a bounded number of other hosts' states. So its work does not grow with the number of
-- hosts, except when it wakes them all. That is limited to about two messages for each host in a
-- period, which is the time between a proxy's heartbeats.
--
-- `group` is a hash of each proxy's newest HostState. These keys lie beside it:
--   :info     counters, the first verdict, and for each proxy a summary of its last heartbeat
--   :changed  the proxies, in the order in which the versions of their states last changed
--   :heard    the proxies that others depend on, in the order of their last heartbeats
--   :arrived  a bit for each rank that has arrived at the newest generation
-- :changed and :heard are sorted by `sequence`, which counts the heartbeats of the whole group.
--
-- beat_send() in heartbeat.c makes the call.
local pending, group = KEYS[2], KEYS[3]
local keep, my_result = ARGV[5], ARGV[6] -- How long keys last, and the result of my_done.
local host_state = ARGV[7] -- The caller's packed HostState.
local beat = tonumber(ARGV[8]) -- The number of this heartbeat.
local replied_beat = tonumber(ARGV[9]) -- The last heartbeat whose reply the caller got.
local cursor = tonumber(ARGV[10]) -- How far the caller has read :changed.
local version = ARGV[11] -- Changes when every other host must read the caller's state.
-- How many of the caller's ranks have opened so far, and how many ranks the job has.
local opened, size = tonumber(ARGV[12]), tonumber(ARGV[13])
local verdict, wants_verdict = ARGV[14], ARGV[15] == '1' -- The caller's packed Verdict, or ''.
local is_urgent = ARGV[16] == '1' -- A rank has opened or gone, or the barrier has broken.
local period = tonumber(ARGV[17]) -- Milliseconds between heartbeats.
local deserted_for = tonumber(ARGV[18]) -- Milliseconds since the caller had a live rank.
local ranks = ARGV[19] -- The caller's ranks, or '' once its membership is complete.
local arrivals = ARGV[20] -- The caller's ranks that have arrived at my_done + 1.
local stands_still = ARGV[21] == '1' -- No generation has passed since the caller's last heartbeat.
local wanted = ARGV[22] -- The proxies whose states the caller asks for.
local finished = ARGV[23] -- The proxies that no host depends on any more.
local host_list = ARGV[24] -- All proxies of the membership, if the last reply asked for them.
local info, changed, heard = group .. ':info', group .. ':changed', group .. ':heard'
local arrived = group .. ':arrived'
local CHANGED_AT_ONCE, SUSPECTS, SPARE_WAKEUPS = 64, 2, 64

-- A result depends only on the partial results, and each heartbeat brings the last result that its
-- host has. So a store that has lost data comes to the same results again.
local done, result = my_done, ''
if hosts > 0 then -- Otherwise this proxy must not submit.
    if tonumber(redis.call('HGET', merge_key, 'done') or -1) < tonumber(my_done) then
        redis.call('HSET', merge_key, 'done', my_done, 'result', my_result, 'merged', '')
        redis.call('PEXPIRE', merge_key, keep)
    end
    if partial ~= '' then step() end
    done, result = unpack(redis.call('HMGET', merge_key, 'done', 'result'))
end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local this_period = string.format('%.0f', math.floor(now / period))
local known = redis.call('HMGET', info, me, 'sequence', 'changed_at', 'arrived_at',
                         'has_verdict', 'renewed_in', 'woken_in', 'wakeups')
local last = known[1] and cmsgpack.unpack(known[1]) or { beat = 0, since = 0, opened = 0 }
local sequence, changed_at = (known[2] or 0) + 1, tonumber(known[3] or 0)
local arrived_at, has_verdict = tonumber(known[4] or 0), known[5]
local must_wake, must_renew = false, known[6] ~= this_period
local updates = { 'sequence', sequence, 'renewed_in', this_period }
local function update(field, value)
    updates[#updates + 1] = field
    updates[#updates + 1] = value
end

-- The caller got its cursor from the call that stored heartbeat `replied_beat`. If the store has
-- lost that write at any time since, the order in :changed is a new one, and the caller must read
-- it from the start. `since` is the first heartbeat after the last such loss.
local since = last.beat < replied_beat and beat or last.since
if since > replied_beat then cursor = 0 end

-- Stores the heartbeat, unless it was delayed and a later one has come first.
if beat > last.beat then
    local position = done == my_done and done .. ' ' .. arrivals or ''
    update(me, cmsgpack.pack({ beat = beat, since = since, version = version, opened = opened,
                               position = position }))
    redis.call('HSET', group, me, host_state)
    if redis.call('ZADD', heard, sequence, me) == 1 then must_renew = true end
    if version ~= last.version then
        redis.call('ZADD', changed, sequence, me)
        changed_at, must_renew = sequence, true
        update('changed_at', sequence)
    end
    if opened ~= last.opened then
        must_wake = redis.call('HINCRBY', info, 'opened', opened - last.opened) == size
    end
    if ranks ~= '' and redis.call('ZSCORE', group .. ':members', node_of(me)) then
        pending_update(pending, group, me, ranks, now, deserted_for, keep)
    end
    if arrivals ~= '' and done == my_done and position ~= last.position and
        done + 1 >= arrived_at then
        if done + 1 > arrived_at then
            arrived_at = done + 1
            update('arrived_at', string.format('%.0f', arrived_at))
            redis.call('SET', arrived, '', 'PX', keep)
        end
        local bits = {}
        for rank in string.gmatch(arrivals, '%d+') do
            for _, word in ipairs({ 'SET', 'u1', rank, '1' }) do bits[#bits + 1] = word end
        end
        redis.call('BITFIELD', arrived, unpack(bits))
    end
end
for proxy in string.gmatch(finished, '%S+') do redis.call('ZREM', heard, proxy) end

-- After the store has lost its data, :heard lacks any host that went silent before, and nobody
-- would ever suspect that host. So in each period one caller is asked to list all proxies of its
-- membership, until that list has come.
local list_status, has_membership = 'listed', ranks == ''
-- The period in which a caller was last asked, or 'listed' once one has answered.
local list_asked_in = redis.call('HGET', merge_key, 'host_list')
if host_list ~= '' then
    for proxy in string.gmatch(host_list, '%S+') do redis.call('ZADD', heard, 'NX', 0, proxy) end
    redis.call('HSET', merge_key, 'host_list', 'listed')
    must_renew = true
elseif has_membership and list_asked_in == this_period then
    list_status = 'awaited'
elseif has_membership and list_asked_in ~= 'listed' then
    list_status, must_renew = 'wanted', true
    redis.call('HSET', merge_key, 'host_list', this_period)
end

if verdict ~= '' and not has_verdict then
    has_verdict, must_wake = true, true
    update('verdict', verdict)
    update('has_verdict', 1)
end

-- An urgent change makes the other hosts send a heartbeat at once. Such wakeups are limited in each
-- period, so that changes on many hosts do not flood the store.
if is_urgent and not must_wake then
    local count = redis.call('HLEN', group)
    local wakeups = known[7] == this_period and tonumber(known[8]) or 0
    must_wake = wakeups < count + SPARE_WAKEUPS
    update('woken_in', this_period)
    update('wakeups', wakeups + count)
end
if must_wake then
    for _, proxy in ipairs(redis.call('HKEYS', group)) do
        if proxy ~= me then wake(proxy) end
    end
end

-- If the assignment that join.lua wrote is gone, the store has lost its data, and hosts that join
-- later cannot find this group.
local has_assignment = has_membership or
    redis.call('PEXPIRE', string.match(pending, '.*:') .. 'assignment:' .. me, keep) == 1

redis.call('HSET', info, unpack(updates))
if must_renew then
    for _, key in ipairs({ group, merge_key, info, changed, heard, arrived }) do
        redis.call('PEXPIRE', key, keep)
    end
end

-- The states to return: the caller's own, those of the suspects (the proxies heard longest ago),
-- those that the caller asks for, and those that have changed since its cursor.
local suspects = redis.call('ZRANGE', heard, 0, SUSPECTS - 1)
local names, is_named = { me }, { [me] = true }
local function name(proxy)
    if not is_named[proxy] then names[#names + 1], is_named[proxy] = proxy, true end
end
local are_counted = '' -- Whether each suspect has submitted for the next generation.
for _, proxy in ipairs(suspects) do
    name(proxy)
    local is_counted = stands_still and redis.call('HGET', merge_key, proxy) == done
    are_counted = are_counted .. (is_counted and '1' or '0')
end
for proxy in string.gmatch(wanted, '%S+') do name(proxy) end
local unread = cursor >= changed_at and {} or
    redis.call('ZRANGEBYSCORE', changed, cursor + 1, '+inf', 'WITHSCORES',
               'LIMIT', 0, CHANGED_AT_ONCE)
for i = 1, #unread, 2 do
    name(unread[i])
    cursor = tonumber(unread[i + 1])
end

-- enum reply_item in heartbeat.c names the items of this reply.
return { done, done ~= my_done and result or '', time[1], time[2], has_assignment and '1' or '0',
         string.format('%.0f', cursor), #unread == 2 * CHANGED_AT_ONCE and '1' or '0',
         has_verdict and '1' or '0',
         has_verdict and wants_verdict and redis.call('HGET', info, 'verdict') or '',
         list_status, table.concat(suspects, ' '), are_counted,
         stands_still and arrived_at == done + 1 and redis.call('GET', arrived) or '',
         redis.call('HMGET', group, unpack(names)) }
