-- Finds the group that a proxy belongs to: the oldest group of the same run of the job that has
-- neither the proxy's node nor any of its ranks, or else a new group. Returns the group's key, or
-- '' for "ask again soon", and the store's time.
--
-- `pending` is a hash of the groups that are not full yet. Each entry has the barrier's shape, the
-- number of ranks so far, and when the youngest host's first process started. Such a group also has
-- two sorted sets:
--   :members  its nodes, scored by when one of their ranks was last alive, and its ranks, as 'r5'
--   :living   its proxies that have a live rank, scored by when they last said so
-- `assignment` remembers which group this proxy was given. Times are milliseconds by the store's
-- clock. group_join() in group.c makes the call.
local pending, assignment = KEYS[1], KEYS[2]
local me, keep, shape, ranks = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local seats, size, lost_after = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local process_age, deserted_for = tonumber(ARGV[8]), tonumber(ARGV[9])

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local known = redis.call('GET', assignment) -- The proxy may have missed the last reply.
if known then return { known, time[1], time[2] } end

local function has_my_node_or_rank(group)
    if redis.call('ZSCORE', group .. ':members', node_of(me)) then return true end
    for rank in string.gmatch(ranks, '%d+') do
        if redis.call('ZSCORE', group .. ':members', 'r' .. rank) then return true end
    end
    return false
end

local groups = redis.call('HKEYS', pending)
table.sort(groups)

-- A host joins a group only if their lifetimes overlap: a rank of the group was alive after this
-- host's first process started, and a rank of this host was alive after the group's youngest
-- host started. Otherwise the dead job's arrivals could release a restarted job.
local chosen = string.match(pending, '.*:') ..
    string.format('group:%.0f%06d-%s', time[1], time[2], me)
local entry = { shape = shape, seats = 0, started = 0 }
for _, group in ipairs(groups) do
    local alive = redis.call('ZREVRANGE', group .. ':members', 0, 0, 'WITHSCORES')[2]
    if not alive then
        redis.call('HDEL', pending, group) -- The group's keys have expired.
    elseif not has_my_node_or_rank(group) then
        local theirs = cmsgpack.unpack(redis.call('HGET', pending, group))
        local live_proxy = redis.call('ZREVRANGEBYSCORE', group .. ':living', '+inf',
                                      now - lost_after + 1, 'LIMIT', 0, 1)[1]
        local is_younger_job = theirs.started > now - deserted_for
        if not is_younger_job and (live_proxy or theirs.shape == shape) then
            if tonumber(alive) >= now - process_age then
                chosen, entry = group, theirs
                break
            end
            if live_proxy then
                -- The group may have a live rank, but has sent no heartbeat since this host's
                -- first process started. So ask it for one, and have the caller try again.
                wake(live_proxy)
                return { '', time[1], time[2] }
            end
        end
    end
end

entry.seats, entry.started = entry.seats + seats, math.max(entry.started, now - process_age)
if entry.seats >= size then
    redis.call('HDEL', pending, chosen)
    redis.call('DEL', chosen .. ':members', chosen .. ':living')
else
    redis.call('HSET', pending, chosen, cmsgpack.pack(entry))
    pending_update(pending, chosen, me, ranks, now, deserted_for, keep)
end
redis.call('SET', assignment, chosen, 'PX', keep)
return { chosen, time[1], time[2] }
