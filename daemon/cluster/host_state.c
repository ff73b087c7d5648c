/* What this host tells the others about its ranks, and about how recently they were alive. */

#include "common/util/text.h"
#include "daemon/cluster/internal.h"

uint64_t proxy_digest(struct proxy *proxy)
{
    uint64_t digest = verdict_is_set(&proxy->segment);
    SEAT_SET_FOR_EACH (seat, &proxy->identity.seated) {
        bool is_gone = observe_seat(&proxy->segment, seat) > SEAT_OPEN;
        digest += is_gone ? 4 : 2;
        if (!is_gone && !proxy->detached_ns)
            proxy->identity.alive_ns = clock_monotonic_ns();
    }
    return digest;
}

uint64_t proxy_deserted_for_ms(struct proxy *proxy)
{
    uint64_t now_ns = clock_monotonic_ns();
    proxy_digest(proxy);
    uint64_t alive_ns = proxy->identity.alive_ns;
    return alive_ns >= now_ns ? 0 : (now_ns - alive_ns) / NS_PER_MS + 1;
}

uint64_t proxy_opener_age_ms(const struct proxy *proxy)
{
    uint64_t now_ns = clock_read_ns(CLOCK_BOOTTIME);
    uint64_t started_ns = proxy->identity.opener_started_ns;
    return now_ns > started_ns ? (now_ns - started_ns) / NS_PER_MS : 0;
}

char *proxy_ranks_text(const struct proxy *proxy, char text[RANKS_TEXT_SIZE])
{
    text[0] = '\0';
    SEAT_SET_FOR_EACH (seat, &proxy->identity.seated)
        text_append(text, RANKS_TEXT_SIZE, "%u ", proxy->identity.rank[seat]);
    return text;
}

static void splits_fill(const struct segment *s, seat_id seat, struct own_rank *out)
{
    Muster__RankState *rank = &out->message;
    rank->splits = out->splits;
    for (uint64_t back = 0; back < 2; back++) {
        uint64_t generation = rank->generation - back;
        struct arrival arrival;
        uint32_t site;
        if (!slot_read_generation(&segment_record(s, 0, seat)->slot[generation & 1], generation,
                                  &arrival, &site) ||
            muster_wire_call_id(arrival.stamp, arrival.label) != SPLIT_CALL_ID)
            continue;
        Muster__SplitWord *split = out->splits[rank->n_splits++] = &out->split[back];
        muster__split_word__init(split);
        split->generation = generation;
        split->word = arrival.word;
    }
}

static Muster__RankState *rank_state_fill(const struct proxy *proxy, seat_id seat,
                                          struct own_rank *out)
{
    const struct segment *s = &proxy->segment;
    Muster__RankState *rank = &out->message;
    muster__rank_state__init(rank);
    /* The seat's state is read before its arrival. So a rank that arrived and then died is never
     * reported as dead without that arrival. */
    rank->state = report_seat_state(observe_seat(s, seat), proxy->identity.holder[seat]);
    struct event latest = observe_latest(s, 0, seat);
    rank->rank = proxy->identity.rank[seat];
    rank->pid = (uint32_t)proxy->identity.holder[seat].pid;
    rank->generation = latest.number;
    rank->stamp = latest.stamp;
    rank->drops = latest.drops;
    if (rank_is_gone(rank)) {
        rank->bad_end = observe_bad_end(s, seat, out->bad_end);
        rank->ended_well = observe_good_end(s, seat);
    }
    splits_fill(s, seat, out);
    rank->has_marks = observe_has_marks(s, seat);
    rank->last_seen = report_last_seen(s, 0, seat, &out->site, &out->last_seen);
    return rank;
}

void own_state_fill(const struct proxy *proxy, uint64_t beat, struct own_state *out)
{
    const struct segment_shape *shape = &proxy->segment.shape;
    Muster__HostState *state = &out->message;
    muster__host_state__init(state);
    state->daemon_id = proxy->store->daemon_id;
    state->proxy_id = proxy->identity.proxy_id;
    state->beat = beat;
    state->host = (char *)proxy->store->config->host_name;
    state->job_ranks = shape->job_ranks;
    state->host_ranks = shape_local_seats(shape);
    state->first_generation = shape->first_generation;
    state->clock_offset_ns = proxy->clock_offset_ns;
    state->clock_error_ns = proxy->clock_error_ns;
    state->opener_age_ms = proxy_opener_age_ms(proxy);
    state->split_generation = proxy->split_generation;
    state->ranks = out->ranks;
    SEAT_SET_FOR_EACH (seat, &proxy->identity.seated)
        state->ranks[state->n_ranks++] = rank_state_fill(proxy, seat, &out->seat[seat]);
}
