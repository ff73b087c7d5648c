#include "daemon/cluster/roster.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "common/util/hash.h"

bool roster_init(struct roster *roster, uint32_t job_ranks)
{
    *roster = (struct roster){ .job_ranks = job_ranks,
                               .host_after = calloc(job_ranks, sizeof *roster->host_after) };
    return roster->host_after != NULL;
}

char *roster_name(uint64_t daemon_id, uint64_t token, char name[ROSTER_NAME_SIZE])
{
    snprintf(name, ROSTER_NAME_SIZE, "%016" PRIx64 ".%016" PRIx64, daemon_id, token);
    return name;
}

uint64_t roster_token_of(const char *name)
{
    const char *dot = strchr(name, '.');
    return dot ? strtoull(dot + 1, NULL, 16) : 0;
}

struct roster_host *roster_find(const struct roster *roster, uint64_t token)
{
    for (uint32_t index = 0; index < roster->count; index++)
        if (roster->host[index].token == token)
            return &roster->host[index];
    return NULL;
}

struct roster_host *roster_host_of(const struct roster *roster, uint32_t job_rank)
{
    uint32_t after = job_rank < roster->job_ranks ? roster->host_after[job_rank] : 0;
    return after ? &roster->host[after - 1] : NULL;
}

const Muster__RankView *roster_rank(const struct roster *roster, uint32_t job_rank)
{
    const struct roster_host *host = roster_host_of(roster, job_rank);
    for (size_t i = 0; host && i < host->view->n_ranks; i++)
        if (host->view->ranks[i]->rank == job_rank)
            return host->view->ranks[i];
    return NULL;
}

static bool view_is_sound(const Muster__HostView *view)
{
    bool is_sound = view->job_ranks <= LIMIT_RANKS && view->n_ranks <= view->host_ranks &&
                    view->host_ranks <= LIMIT_SEATS;
    for (size_t i = 0; i < view->n_ranks; i++)
        is_sound &= view->ranks[i]->rank < view->job_ranks;
    return is_sound;
}

static struct roster_host *host_add(struct roster *roster, uint64_t token)
{
    if (roster->id || roster->count == LIMIT_RANKS)
        return NULL;
    struct roster_host *grown = reallocarray(roster->host, roster->count + 1, sizeof *grown);
    if (!grown)
        return NULL;
    roster->host = grown;
    grown[roster->count] = (struct roster_host){ .token = token };
    return &grown[roster->count++];
}

struct roster_host *roster_hear(struct roster *roster, const void *packed, size_t length)
{
    Muster__HostView *view = muster__host_view__unpack(NULL, length, packed);
    if (!view)
        return NULL;
    struct roster_host *host = NULL;
    if (view_is_sound(view)) {
        host = roster_find(roster, view->token);
        host = host ? host : host_add(roster, view->token);
    }
    /* After a failover the store may give an older view than the last. */
    if (!host || (host->view && view->beat <= host->view->beat)) {
        muster__host_view__free_unpacked(view, NULL);
        return NULL;
    }
    if (host->view)
        muster__host_view__free_unpacked(host->view, NULL);
    host->view = view;
    host->read_ns = clock_monotonic_ns();
    for (size_t i = 0; i < view->n_ranks; i++)
        if (view->ranks[i]->rank < roster->job_ranks)
            roster->host_after[view->ranks[i]->rank] = (uint16_t)(host - roster->host + 1);
    return host;
}

const char *roster_close(struct roster *roster, const struct segment_shape *shape)
{
    struct rank_set known = { 0 };
    uint32_t seats = 0;
    uint64_t id = 0;
    for (uint32_t index = 0; index < roster->count; index++) {
        const Muster__HostView *view = roster->host[index].view;
        if (view->job_ranks != shape->job_ranks)
            return "the number of ranks";
        if (view->first_generation != shape->first_generation)
            return "the first generation";
        for (size_t i = 0; i < view->n_ranks; i++) {
            if (rank_set_has(&known, view->ranks[i]->rank))
                return "who has which rank";
            rank_set_put(&known, view->ranks[i]->rank, true);
        }
        seats += view->host_ranks;
        id += hash_bytes(&view->token, sizeof view->token);
    }
    if (seats > shape->job_ranks)
        return "how many ranks each has";
    if (rank_set_count(&known) == shape->job_ranks)
        roster->id = id | 1;
    return NULL;
}

void roster_suspect(const struct roster *roster, struct roster_host *host, uint64_t elapsed_ns)
{
    bool goes_on =
        host->suspected_in + 1 == roster->round && host->suspected_beat == host->view->beat;
    host->silent_ns = goes_on ? host->silent_ns + elapsed_ns : 0;
    host->suspected_in = roster->round;
    host->suspected_beat = host->view->beat;
}

uint64_t roster_silence_ns(const struct roster *roster, const struct roster_host *host)
{
    bool goes_on = host->suspected_in == roster->round && host->suspected_beat == host->view->beat;
    return goes_on ? host->silent_ns : 0;
}

bool roster_is_spent(const Muster__HostView *view, uint64_t done)
{
    bool is_spent = true;
    for (size_t i = 0; i < view->n_ranks; i++) {
        const Muster__RankView *rank = view->ranks[i];
        is_spent &= (rank->drops || roster_rank_is_gone(rank)) && rank->generation <= done;
    }
    return is_spent;
}

int64_t roster_skew_ns(const Muster__HostView *view, uint64_t max_skew_ns)
{
    int64_t offset_ns = view->clock_offset_ns;
    uint64_t size_ns = offset_ns < 0 ? -(uint64_t)offset_ns : (uint64_t)offset_ns;
    return size_ns > max_skew_ns + view->clock_error_ns ? offset_ns : 0;
}

void roster_publish(const Muster__HostView *view, const struct segment *s, uint64_t max_skew_ns)
{
    for (size_t i = 0; i < view->n_ranks; i++) {
        const Muster__RankView *rank = view->ranks[i];
        struct segment_remote_rank far = {
            .generation = rank->generation,
            .stamp = rank->stamp | (rank->drops ? MUSTER_WIRE_DROPS : 0),
            .clock_skew_ns = roster_skew_ns(view, max_skew_ns),
            .clock_error_ns = view->clock_error_ns + (uint64_t)llabs(view->clock_offset_ns | 1),
            .pid = rank->pid,
            .state = rank->state,
        };
        snprintf(far.host, sizeof far.host, "%s", view->host);
        if (rank->rank < s->shape.job_ranks)
            remote_rank_write(s, rank->rank, &far);
    }
}

void roster_publish_arrivals(const struct segment *s, uint64_t generation, const char *bits,
                             size_t length)
{
    /* Until the rank's view is read, the present stands in for its stamp. */
    uint64_t stamp =
        muster_wire_stamp(clock_wall_ns(), observe_latest(s, 0, shape_proxy_seat(&s->shape)).stamp);
    for (uint32_t rank = 0; rank < s->shape.job_ranks && rank / 8 < length; rank++) {
        if (!((unsigned char)bits[rank / 8] & 0x80U >> rank % 8) ||
            remote_rank_generation(s, rank) >= generation)
            continue;
        struct segment_remote_rank far;
        remote_rank_read(s, rank, &far);
        far.generation = generation;
        far.stamp = stamp;
        remote_rank_write(s, rank, &far);
    }
}

void roster_finish(struct roster *roster)
{
    for (uint32_t index = 0; index < roster->count; index++)
        muster__host_view__free_unpacked(roster->host[index].view, NULL);
    free(roster->host);
    free(roster->host_after);
}
