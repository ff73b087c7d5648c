/* The hosts of one barrier, as known from the states that their heartbeats put in the store. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/hash.h"
#include "daemon/cluster/internal.h"

bool membership_init(struct membership *membership, uint32_t job_ranks)
{
    *membership = (struct membership){ .job_ranks = job_ranks,
                                       .host_plus_one =
                                           calloc(job_ranks, sizeof *membership->host_plus_one) };
    return membership->host_plus_one != NULL;
}

char *proxy_name(uint64_t daemon_id, uint64_t proxy_id, char name[PROXY_NAME_SIZE])
{
    snprintf(name, PROXY_NAME_SIZE, "%016" PRIx64 ".%016" PRIx64, daemon_id, proxy_id);
    return name;
}

uint64_t proxy_id_of_name(const char *name)
{
    const char *dot = strchr(name, '.');
    return dot ? strtoull(dot + 1, NULL, 16) : 0;
}

struct host *membership_find(const struct membership *membership, uint64_t proxy_id)
{
    for (uint32_t index = 0; index < membership->count; index++)
        if (membership->host[index].proxy_id == proxy_id)
            return &membership->host[index];
    return NULL;
}

struct host *membership_host_of(const struct membership *membership, rank_id rank)
{
    uint32_t plus_one = rank < membership->job_ranks ? membership->host_plus_one[rank] : 0;
    return plus_one ? &membership->host[plus_one - 1] : NULL;
}

static bool state_is_sound(const Muster__HostState *state)
{
    bool is_sound = state->job_ranks <= LIMIT_RANKS && state->n_ranks <= state->host_ranks &&
                    state->host_ranks <= LIMIT_SEATS;
    for (size_t i = 0; i < state->n_ranks; i++)
        is_sound &= state->ranks[i]->rank < state->job_ranks;
    return is_sound;
}

static struct host *host_add(struct membership *membership, uint64_t proxy_id)
{
    if (membership->id || membership->count == LIMIT_RANKS)
        return NULL;
    struct host *grown = reallocarray(membership->host, membership->count + 1, sizeof *grown);
    if (!grown)
        return NULL;
    membership->host = grown;
    grown[membership->count] = (struct host){ .proxy_id = proxy_id };
    return &grown[membership->count++];
}

struct host *membership_update(struct membership *membership, const void *packed, size_t length)
{
    Muster__HostState *state = muster__host_state__unpack(NULL, length, packed);
    if (!state)
        return NULL;
    struct host *host = NULL;
    if (state_is_sound(state)) {
        host = membership_find(membership, state->proxy_id);
        host = host ? host : host_add(membership, state->proxy_id);
    }
    /* After a failover, the store may return an older state than the one already read. */
    if (!host || (host->state && state->beat <= host->state->beat)) {
        muster__host_state__free_unpacked(state, NULL);
        return NULL;
    }
    if (host->state)
        muster__host_state__free_unpacked(host->state, NULL);
    host->state = state;
    host->read_ns = clock_monotonic_ns();
    if (host->answered_state && host->answered_state->beat < state->beat) {
        muster__host_state__free_unpacked(host->answered_state, NULL);
        host->answered_state = NULL;
    }
    for (size_t i = 0; i < state->n_ranks; i++)
        if (state->ranks[i]->rank < membership->job_ranks)
            membership->host_plus_one[state->ranks[i]->rank] =
                (uint16_t)(host - membership->host + 1);
    return host;
}

/* Whether no rank has opened, dropped, stopped or gone between the two states. */
static bool have_same_ranks(const Muster__HostState *a, const Muster__HostState *b)
{
    bool are_same = a->n_ranks == b->n_ranks;
    for (size_t i = 0; are_same && i < a->n_ranks; i++)
        are_same = a->ranks[i]->rank == b->ranks[i]->rank &&
                   a->ranks[i]->state == b->ranks[i]->state &&
                   a->ranks[i]->drops == b->ranks[i]->drops;
    return are_same;
}

bool host_take_answer(struct host *host, Muster__HostState *state)
{
    /* An answer carries the number of its host's last heartbeat. So if the numbers are equal, the
     * answer is the newer state. */
    bool is_usable =
        have_same_ranks(state, host->state) && state->beat >= host_newest_state(host)->beat;
    muster__host_state__free_unpacked(is_usable ? host->answered_state : state, NULL);
    if (is_usable)
        host->answered_state = state;
    return is_usable;
}

const char *membership_complete(struct membership *membership, const struct segment_shape *shape)
{
    struct rank_set known = { 0 };
    uint32_t seats = 0;
    uint64_t id = 0;
    for (uint32_t index = 0; index < membership->count; index++) {
        const Muster__HostState *state = membership->host[index].state;
        if (state->job_ranks != shape->job_ranks)
            return "the number of ranks";
        if (state->first_generation != shape->first_generation)
            return "the first generation";
        for (size_t i = 0; i < state->n_ranks; i++) {
            if (rank_set_has(&known, state->ranks[i]->rank))
                return "who has which rank";
            rank_set_put(&known, state->ranks[i]->rank, true);
        }
        seats += state->host_ranks;
        id += hash_bytes(&state->proxy_id, sizeof state->proxy_id);
    }
    if (seats > shape->job_ranks)
        return "how many ranks each has";
    if (rank_set_count(&known) == shape->job_ranks)
        membership->id = id | 1;
    return NULL;
}

void membership_suspect(const struct membership *membership, struct host *host, uint64_t elapsed_ns)
{
    bool goes_on =
        host->suspected_in + 1 == membership->round && host->suspected_beat == host->state->beat;
    host->silent_ns = goes_on ? host->silent_ns + elapsed_ns : 0;
    host->suspected_in = membership->round;
    host->suspected_beat = host->state->beat;
}

uint64_t membership_silence_ns(const struct membership *membership, const struct host *host)
{
    bool goes_on =
        host->suspected_in == membership->round && host->suspected_beat == host->state->beat;
    return goes_on ? host->silent_ns : 0;
}

bool host_has_live_rank(const Muster__HostState *state)
{
    for (size_t i = 0; i < state->n_ranks; i++)
        if (!rank_is_gone(state->ranks[i]))
            return true;
    return false;
}

bool host_has_dropped(const Muster__HostState *state)
{
    bool has_dropped = state->n_ranks == state->host_ranks;
    for (size_t i = 0; i < state->n_ranks; i++)
        has_dropped &= state->ranks[i]->drops != 0;
    return has_dropped;
}

bool host_is_finished(const Muster__HostState *state, uint64_t done)
{
    bool is_finished = true;
    for (size_t i = 0; i < state->n_ranks; i++) {
        const Muster__RankState *rank = state->ranks[i];
        is_finished &= (rank->drops || rank_is_gone(rank)) && rank->generation <= done;
    }
    return is_finished;
}

int64_t host_skew_ns(const Muster__HostState *state, uint64_t max_skew_ns)
{
    int64_t offset_ns = state->clock_offset_ns;
    uint64_t size_ns = offset_ns < 0 ? -(uint64_t)offset_ns : (uint64_t)offset_ns;
    return size_ns > max_skew_ns + state->clock_error_ns ? offset_ns : 0;
}

void host_state_to_segment(const Muster__HostState *state, const struct segment *s,
                           uint64_t max_skew_ns)
{
    for (size_t i = 0; i < state->n_ranks; i++) {
        const Muster__RankState *rank = state->ranks[i];
        struct segment_remote_rank remote = {
            .generation = rank->generation,
            .stamp = rank->stamp | (rank->drops ? MUSTER_WIRE_DROPS : 0),
            .clock_skew_ns = host_skew_ns(state, max_skew_ns),
            .clock_error_ns = state->clock_error_ns + (uint64_t)llabs(state->clock_offset_ns | 1),
            .pid = rank->pid,
            .state = rank->state,
        };
        snprintf(remote.host, sizeof remote.host, "%s", state->host);
        if (rank->rank < s->shape.job_ranks)
            remote_rank_write(s, rank->rank, &remote);
    }
}

static bool split_word_find(const Muster__RankState *rank, uint64_t generation, uint64_t *word)
{
    *word = 0;
    for (size_t i = 0; i < rank->n_splits; i++) {
        if (rank->splits[i]->generation == generation) {
            *word = rank->splits[i]->word;
            return true;
        }
    }
    return rank->drops && rank->generation <= generation;
}

/* A rank's word stays in its slot, and so in its host's state, until it arrives two generations
 * later. It cannot do that before this host has passed the split. */
bool split_words_to_segment(const struct membership *membership, const struct segment *s,
                            uint64_t generation)
{
    for (uint32_t index = 0; index < membership->count; index++) {
        const Muster__HostState *state = membership->host[index].state;
        /* A rank that is left out would keep an old word. */
        if (state->n_ranks < state->host_ranks)
            return false;
        for (size_t i = 0; i < state->n_ranks; i++) {
            const Muster__RankState *rank = state->ranks[i];
            if (rank->rank >= s->shape.job_ranks ||
                !split_word_find(rank, generation, &s->job_rank[rank->rank].split_word))
                return false;
        }
    }
    return true;
}

void arrivals_to_segment(const struct segment *s, uint64_t generation, const char *bits,
                         size_t length)
{
    /* The bitmap has no stamps. The present time stands in for a rank's stamp until the state of
     * its host is read. */
    uint64_t stamp =
        muster_wire_stamp(clock_wall_ns(), observe_latest(s, 0, shape_proxy_seat(&s->shape)).stamp);
    for (rank_id rank = 0; rank < s->shape.job_ranks && rank / 8 < length; rank++) {
        if (!((unsigned char)bits[rank / 8] & 0x80U >> rank % 8) ||
            remote_rank_generation(s, rank) >= generation)
            continue;
        struct segment_remote_rank remote;
        remote_rank_read(s, rank, &remote);
        remote.generation = generation;
        remote.stamp = stamp;
        remote_rank_write(s, rank, &remote);
    }
}

void membership_finish(struct membership *membership)
{
    for (uint32_t index = 0; index < membership->count; index++) {
        muster__host_state__free_unpacked(membership->host[index].state, NULL);
        muster__host_state__free_unpacked(membership->host[index].answered_state, NULL);
    }
    free(membership->host);
    free(membership->host_plus_one);
}
