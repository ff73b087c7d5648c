#include "daemon/cluster/view.h"

#include <stdlib.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "daemon/report.h"

/* The messages about one rank, with the text that they point to. */
struct rank_view {
    Muster__RankView message;
    Muster__Arrival last_seen;
    struct segment_site site;
    char bad_end[SEGMENT_END_TEXT_SIZE];
};

uint64_t view_news(struct envoy *envoy)
{
    uint64_t digest = verdict_is_set(&envoy->segment);
    SEAT_SET_FOR_EACH (seat, &envoy->origin.seated) {
        bool is_gone = observe_seat(&envoy->segment, seat) > SEAT_OPEN;
        digest += is_gone ? 4 : 2;
        if (!is_gone && !envoy->dismissed_ns)
            envoy->origin.alive_ns = clock_monotonic_ns();
    }
    return digest;
}

uint64_t view_deserted_for_ms(struct envoy *envoy)
{
    uint64_t now_ns = clock_monotonic_ns();
    view_news(envoy);
    uint64_t alive_ns = envoy->origin.alive_ns;
    return alive_ns >= now_ns ? 0 : (now_ns - alive_ns) / NS_PER_MS + 1;
}

uint64_t view_opener_age_ms(const struct envoy *envoy)
{
    uint64_t now_ns = clock_read_ns(CLOCK_BOOTTIME);
    uint64_t started_ns = envoy->origin.opener_started_ns;
    return now_ns > started_ns ? (now_ns - started_ns) / NS_PER_MS : 0;
}

char *view_ranks_text(const struct envoy *envoy, char text[VIEW_RANKS_TEXT_SIZE])
{
    char *at = text;
    *at = '\0';
    SEAT_SET_FOR_EACH (seat, &envoy->origin.seated)
        at += sprintf(at, "%u ", envoy->origin.job_rank[seat]);
    return text;
}

static Muster__Seat__State state_of(enum seat_state state, struct process holder)
{
    if (state > SEAT_OPEN)
        return state == SEAT_DEAD ? MUSTER__SEAT__STATE__DEAD : MUSTER__SEAT__STATE__LEFT;
    return process_state(holder) == PROCESS_STOPPED ? MUSTER__SEAT__STATE__STOPPED
                                                    : MUSTER__SEAT__STATE__RUNNING;
}

static Muster__RankView *rank_view_fill(const struct envoy *envoy, uint32_t seat,
                                        struct rank_view *out)
{
    const struct segment *s = &envoy->segment;
    Muster__RankView *rank = &out->message;
    muster__rank_view__init(rank);
    /* The seat first and its arrival second, as in every wait. */
    rank->state = state_of(observe_seat(s, seat), envoy->origin.holder[seat]);
    struct event latest = observe_latest(s, 0, seat);
    rank->rank = envoy->origin.job_rank[seat];
    rank->pid = (uint32_t)envoy->origin.holder[seat].pid;
    rank->generation = latest.number;
    rank->stamp = latest.stamp;
    rank->drops = latest.drops;
    if (roster_rank_is_gone(rank)) {
        rank->bad_end = observe_bad_end(s, seat, out->bad_end);
        rank->ended_well = observe_good_end(s, seat);
    }
    rank->has_marks = observe_has_marks(s, seat);
    rank->last_seen = report_last_seen(s, 0, seat, &out->site, &out->last_seen);
    return rank;
}

bool view_pack(const struct envoy *envoy, uint64_t beat, struct view *out)
{
    const struct segment_shape *shape = &envoy->segment.shape;
    const struct config_store *config = envoy->store->config;
    struct rank_view rank_views[LIMIT_SEATS];
    Muster__RankView *ranks[LIMIT_SEATS];
    Muster__HostView view = MUSTER__HOST_VIEW__INIT;
    view.daemon_id = envoy->store->daemon_id;
    view.token = envoy->origin.token;
    view.beat = beat;
    view.host = (char *)config->host_name;
    view.job_ranks = shape->job_ranks;
    view.host_ranks = shape_proxy_seat(shape);
    view.first_generation = shape->first_generation;
    view.clock_offset_ns = envoy->clock_offset_ns;
    view.clock_error_ns = envoy->clock_error_ns;
    view.opener_age_ms = view_opener_age_ms(envoy);
    view.ranks = ranks;

    char *at = out->arrivals;
    *at = '\0';
    out->kind = roster_skew_ns(&view, config->max_clock_skew_ms * NS_PER_MS) != 0;
    SEAT_SET_FOR_EACH (seat, &envoy->origin.seated) {
        Muster__RankView *rank = rank_view_fill(envoy, seat, &rank_views[seat]);
        ranks[view.n_ranks++] = rank;
        out->kind = muster_wire_checksum(out->kind, rank->rank, 2ULL * rank->state + !!rank->drops);
        if (rank->generation > envoy->done)
            at += sprintf(at, "%u ", rank->rank);
    }
    out->opened = view.n_ranks;
    out->is_spent = roster_is_spent(&view, envoy->done);
    out->packed = malloc(muster__host_view__get_packed_size(&view));
    if (out->packed)
        out->length = muster__host_view__pack(&view, out->packed);
    return out->packed != NULL;
}
