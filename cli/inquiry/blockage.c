#include "cli/inquiry/blockage.h"

#include <muster/code.h>
#include <stdlib.h>
#include <string.h>

#include "cli/print.h"
#include "cli/view.h"
#include "common/util/clock.h"

/* The daemon looks at one barrier after another, so stalls that end together differ a little. */
#define STALL_SLACK_NS (500 * NS_PER_MS)

static const char *const missing_texts[][2] = {
    [MISSING_DEAD] = { "dead", "dead" },
    [MISSING_LEFT] = { "left", "closed the barrier" },
    [MISSING_STOPPED] = { "stopped", "stopped" },
    [MISSING_NEVER_JOINED] = { "never_joined", "never joined" },
    [MISSING_WAITING_ELSEWHERE] = { "waiting_elsewhere", "waiting at another barrier" },
    [MISSING_ENQUEUED] = { "enqueued", "enqueued, but the GPU has not got there" },
    [MISSING_NOT_ENQUEUED] = { "not_enqueued", "not yet enqueued, unless in a graph or a kernel" },
    [MISSING_NOT_ARRIVED] = { "not_arrived", "running, but has not arrived" },
};

const char *missing_state_name(enum missing_state state)
{
    return missing_texts[state][0];
}

const char *missing_state_text(enum missing_state state)
{
    return missing_texts[state][1];
}

bool info_is_blocked(const struct barrier_info *info)
{
    return info->barrier->verdict ||
           (info->is_open && info->barrier->state != MUSTER__BARRIER__STATE__IDLE);
}

const Muster__Arrival *wait_node_arrival(const struct wait_node *node, size_t rank)
{
    const Muster__Barrier *barrier = node->barrier;
    return barrier->current->generation == node->generation ? barrier_arrival(barrier, rank) : NULL;
}

static bool list_has(const uint32_t *list, size_t count, uint32_t rank)
{
    for (size_t i = 0; i < count; i++)
        if (list[i] == rank)
            return true;
    return false;
}

/* The long wait that a broken barrier's verdict ended, or NULL. */
static const Muster__Stall *stall_at_break(const Muster__Barrier *barrier)
{
    const Muster__Stall *stall = barrier->stall;
    return stall && barrier->verdict && stall->generation == barrier->verdict->generation ? stall
                                                                                          : NULL;
}

/* Whether that rank of the other barrier waits now, or for a broken root did at the break. */
static bool is_waiting(const Muster__Barrier *root, const Muster__Barrier *other, uint32_t rank)
{
    if (root->verdict) {
        const Muster__Stall *own = stall_at_break(root), *stall = other->stall;
        return own && stall && stall->since_ns <= own->until_ns &&
               stall->until_ns + STALL_SLACK_NS >= own->until_ns &&
               list_has(stall->waiting, stall->n_waiting, rank);
    }
    /* A GPU rank that waits for the others to open has no stamp, nor has one that dropped out. */
    const Muster__Generation *now = other->current;
    return !other->verdict && other->state != MUSTER__BARRIER__STATE__IDLE &&
           other->seats[rank]->state == MUSTER__SEAT__STATE__RUNNING &&
           !list_has(now->missing, now->n_missing, rank) &&
           (barrier_arrival(other, rank) || now->total_count == other->n_seats);
}

static size_t seats_of_process(const Muster__Barrier *barrier, uint64_t process, uint32_t *last)
{
    size_t count = 0;
    for (uint32_t rank = 0; rank < barrier->n_seats; rank++) {
        if (barrier->seats[rank]->process == process) {
            *last = rank;
            count++;
        }
    }
    return count;
}

static const Muster__Barrier *elsewhere_find(const struct barrier_info *info,
                                             const Muster__Barrier *barrier, uint32_t rank)
{
    uint64_t process = barrier->seats[rank]->process;
    uint32_t there = 0;
    for (size_t i = 0; process && i <= info->related_count; i++) {
        const Muster__Barrier *other = i ? info->related[i - 1] : info->barrier;
        if (other->incarnation == barrier->incarnation || other->uid != barrier->uid)
            continue;
        /* A process with several ranks has a thread or a stream for each, known by its number. */
        size_t seats_here = seats_of_process(barrier, process, &there);
        size_t seats_there = seats_of_process(other, process, &there);
        if (seats_here > 1 || seats_there > 1)
            there = rank;
        if (seats_there && there < other->n_seats && other->seats[there]->process == process &&
            is_waiting(info->barrier, other, there))
            return other;
    }
    return NULL;
}

static enum missing_state missing_state_of(const Muster__Seat *seat, bool is_enqueued)
{
    switch (seat->state) {
    case MUSTER__SEAT__STATE__NEVER_JOINED:
        return MISSING_NEVER_JOINED;
    case MUSTER__SEAT__STATE__STOPPED:
        return MISSING_STOPPED;
    case MUSTER__SEAT__STATE__LEFT:
        return MISSING_LEFT;
    case MUSTER__SEAT__STATE__DEAD:
        return MISSING_DEAD;
    default:
        if (is_enqueued)
            return MISSING_ENQUEUED;
        return *seat->gpu_uuid ? MISSING_NOT_ENQUEUED : MISSING_NOT_ARRIVED;
    }
}

static struct missing_rank missing_rank_of(const struct barrier_info *info,
                                           const Muster__Barrier *barrier,
                                           const Muster__Stall *stall, uint32_t rank)
{
    const Muster__Seat *seat = barrier->seats[rank];
    bool is_enqueued =
        stall ? list_has(stall->enqueued, stall->n_enqueued, rank) : seat->is_enqueued;
    struct missing_rank missing = { rank, missing_state_of(seat, is_enqueued), NULL };

    /* A missing rank that went during the wait would have been the verdict. */
    const Muster__Verdict *verdict = info->barrier->verdict;
    bool went_later = missing.state <= MISSING_LEFT && verdict && verdict->code != MUSTER_E_DIED &&
                      verdict->code != MUSTER_E_LEFT;
    if (missing.state > MISSING_WAITING_ELSEWHERE || went_later)
        missing.elsewhere = elsewhere_find(info, barrier, rank);
    if (missing.elsewhere)
        missing.state = MISSING_WAITING_ELSEWHERE;
    return missing;
}

static uint64_t first_arrival_ns(const struct wait_node *node)
{
    uint64_t first_ns = 0;
    for (size_t rank = 0; rank < node->barrier->n_seats; rank++) {
        const Muster__Arrival *arrival = wait_node_arrival(node, rank);
        if (arrival && arrival->time_ns && !node->barrier->seats[rank]->clock_skew_ns &&
            (!first_ns || arrival->time_ns < first_ns))
            first_ns = arrival->time_ns;
    }
    return first_ns;
}

static struct wait_node node_of(const struct barrier_info *info, const Muster__Barrier *barrier)
{
    const Muster__Generation *now = barrier->current;
    const Muster__Verdict *verdict = info->barrier->verdict;
    const Muster__Stall *stall = NULL;
    const uint32_t *ranks = now->missing;
    uint64_t since_ns = barrier->described_ns - now->waited_ms * NS_PER_MS;
    struct wait_node out = {
        barrier, now->channel, now->generation, since_ns, NULL, now->n_missing
    };
    if (verdict && barrier == info->barrier) {
        stall = stall_at_break(barrier);
        ranks = verdict->missing;
        out = (struct wait_node){ barrier, verdict->channel,  verdict->generation, 0,
                                  NULL,    verdict->n_missing };
        out.since_ns = stall ? stall->since_ns : first_arrival_ns(&out);
    } else if (verdict) {
        stall = barrier->stall;
        ranks = stall->missing;
        out = (struct wait_node){ barrier,         stall->channel, stall->generation,
                                  stall->since_ns, NULL,           stall->n_missing };
    }
    out.missing = allocated(calloc(out.count + 1, sizeof *out.missing));
    for (size_t i = 0; i < out.count; i++)
        out.missing[i] = missing_rank_of(info, barrier, stall, ranks[i]);
    return out;
}

static bool graph_has(const struct wait_graph *graph, const Muster__Barrier *barrier)
{
    for (size_t i = 0; i < graph->count; i++)
        if (graph->nodes[i].barrier == barrier)
            return true;
    return false;
}

static void cycle_note(struct wait_graph *graph, const struct cycle_step *path, size_t length,
                       const Muster__Barrier *next)
{
    for (size_t start = 0; start < length && !graph->cycle_length; start++) {
        if (path[start].barrier == next) {
            graph->cycle_length = length - start;
            memcpy(graph->cycle, &path[start], graph->cycle_length * sizeof *path);
        }
    }
}

/* NOLINTNEXTLINE(misc-no-recursion): at most WAIT_GRAPH_NODES_MAX deep. */
static void graph_visit(struct wait_graph *graph, const struct barrier_info *info,
                        const Muster__Barrier *barrier, struct cycle_step *path, size_t depth)
{
    struct wait_node node = graph->nodes[graph->count++] = node_of(info, barrier);
    for (size_t i = 0; i < node.count; i++) {
        const Muster__Barrier *next = node.missing[i].elsewhere;
        if (!next)
            continue;
        path[depth] = (struct cycle_step){ barrier, node.missing[i].rank };
        cycle_note(graph, path, depth + 1, next);
        if (!graph_has(graph, next) && graph->count < WAIT_GRAPH_NODES_MAX)
            graph_visit(graph, info, next, path, depth + 1);
    }
}

void wait_graph_build(struct wait_graph *graph, const struct barrier_info *info)
{
    struct cycle_step path[WAIT_GRAPH_NODES_MAX];
    graph->count = graph->cycle_length = 0;
    graph->since_error_ns = info->remote ? info->remote->since_error_ns : 0;
    graph_visit(graph, info, info->barrier, path, 0);
}

void wait_graph_free(struct wait_graph *graph)
{
    for (size_t i = 0; i < graph->count; i++)
        free(graph->nodes[i].missing);
}
