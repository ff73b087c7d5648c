-- Finds the party that a host's incarnation of a barrier belongs to: the oldest that still lacks
-- it, or else a new one. Gives the party's name, or '' for "ask again soon".
--
-- The lobby has an entry for each host of a party that is not full yet. Times are milliseconds by
-- the store's clock.
local lobby, place = KEYS[1], KEYS[2]
local me, keep, shape, ranks = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
local seats, size, lost_after = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local process_age, deserted_for = tonumber(ARGV[8]), tonumber(ARGV[9])

local known = redis.call('GET', place) -- The last answer may have been lost.
if known then return known end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function daemon_of(host) return string.match(host, '^%x+') end
local function shares_a_rank(theirs)
    for rank in string.gmatch(ranks, '%d+') do
        if string.find(theirs, ',' .. rank .. ',', 1, true) then return true end
    end
    return false
end

local parties, names = {}, {}
local entries = redis.call('HGETALL', lobby)
for i = 1, #entries, 2 do
    local host, entry = entries[i], cmsgpack.unpack(entries[i + 1])
    if now - entry.heard > keep then
        redis.call('HDEL', lobby, host)
    else
        if not parties[entry.party] then
            parties[entry.party] = { hosts = {}, seats = 0, alive = 0, born = 0,
                                     shape = entry.shape }
            table.insert(names, entry.party)
        end
        local party = parties[entry.party]
        table.insert(party.hosts, host)
        party.seats = party.seats + entry.seats
        party.alive = math.max(party.alive, entry.alive)
        party.born = math.max(party.born, entry.born)
        party.lives = party.lives or (entry.alive == entry.heard and now - entry.heard < lost_after)
        party.is_used = party.is_used or daemon_of(host) == daemon_of(me) or
            shares_a_rank(entry.ranks)
    end
end
table.sort(names)

-- A party is only for processes that ran while one of its ranks did. Otherwise a restarted job
-- would pass on the arrivals of the dead one. The same holds the other way round.
local chosen
for _, name in ipairs(names) do
    local party = parties[name]
    local is_younger_job = party.born > now - deserted_for
    if not party.is_used and not is_younger_job and (party.lives or party.shape == shape) then
        if party.alive >= now - process_age then
            chosen = name
            break
        end
        if party.lives then return '' end
    end
end

local party = parties[chosen] or { hosts = {}, seats = 0 }
chosen = chosen or string.format('%.0f%06d-%s', time[1], time[2], me)
if party.seats + seats >= size then
    for _, host in ipairs(party.hosts) do redis.call('HDEL', lobby, host) end
else
    redis.call('HSET', lobby, me, cmsgpack.pack({
        party = chosen, shape = shape, seats = seats, ranks = ranks,
        heard = now, alive = now - deserted_for, born = now - process_age }))
    redis.call('PEXPIRE', lobby, keep)
end
redis.call('SET', place, chosen, 'PX', keep)
return chosen
