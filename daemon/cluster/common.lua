-- Goes before each script. Keys that a script derives from its given ones share their hash slot.
local function daemon_of(host) return string.match(host, '^%x+') end

-- Containers may make one daemon several of a job's nodes. A host's token starts with the node.
local function node_of(host) return string.match(host, '^%x+%.%x%x%x%x') end

local function tell(host, news)
    redis.call('PUBLISH', 'muster:3:' .. daemon_of(host), host .. news)
end

-- Tells hosts that are still to join about this one. See join.lua.
local function lobby_enter(lobby, party, me, ranks, now, deserted_for, keep)
    local members, living = party .. ':members', party .. ':living'
    redis.call('ZADD', members, now - deserted_for, node_of(me))
    for rank in string.gmatch(ranks, '%d+') do redis.call('ZADD', members, 0, 'r' .. rank) end
    if deserted_for == 0 then
        redis.call('ZADD', living, now, me)
    else
        redis.call('ZREM', living, me)
    end
    for _, key in ipairs({ lobby, members, living }) do redis.call('PEXPIRE', key, keep) end
end

