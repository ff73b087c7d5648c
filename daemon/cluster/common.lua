-- The build puts this file before join.lua and heartbeat.lua. internal.h defines the words used here.
--
-- A script is given some keys and derives others from them. All keys of one barrier contain the
-- same {braces}, so they are in one hash slot.

-- A proxy's name is "DAEMON_ID.PROXY_ID" in hex.
local function daemon_of(proxy) return string.match(proxy, '^%x+') end

-- Names a proxy's node: the daemon's id, and the first four digits of the proxy's id, which are the
-- launcher's node number. Containers can make one daemon serve several nodes of a job.
local function node_of(proxy) return string.match(proxy, '^%x+%.%x%x%x%x') end

-- Makes a proxy send a heartbeat at once.
local function wake(proxy) redis.call('PUBLISH', 'muster:3:' .. daemon_of(proxy), proxy) end

-- Records this proxy's node and ranks in a group that still lacks hosts, and when one of those
-- ranks was last alive. join.lua decides by this whether a later host may join the group.
local function pending_update(pending, group, me, ranks, now, deserted_for, keep)
    local members, living = group .. ':members', group .. ':living'
    redis.call('ZADD', members, now - deserted_for, node_of(me))
    for rank in string.gmatch(ranks, '%d+') do redis.call('ZADD', members, 0, 'r' .. rank) end
    if deserted_for == 0 then
        redis.call('ZADD', living, now, me)
    else
        redis.call('ZREM', living, me)
    end
    for _, key in ipairs({ pending, members, living }) do redis.call('PEXPIRE', key, keep) end
end

