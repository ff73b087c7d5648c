/* The wait graph: who keeps a barrier waiting, and who keeps those ranks waiting in turn. The first
 * half builds the graph, and the second puts it into words. */
#include <inttypes.h>
#include <muster/code.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "cli/lib/analysis.h"

/* The daemon looks at one barrier after another, so stalls that really end together are seen to end
 * a little apart. */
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

const Muster__Arrival *wait_node_arrival(const struct wait_node *node, rank_id rank)
{
    const Muster__Barrier *barrier = node->barrier;
    return barrier->current->generation == node->generation ? barrier_arrival(barrier, rank) : NULL;
}

static bool list_has(const uint32_t *list, size_t count, rank_id rank)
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

/* Whether the rank waits at `other` now. If `root`, the barrier asked about, is broken: whether the
 * rank waited at `other` when `root` broke. */
static bool is_waiting(const Muster__Barrier *root, const Muster__Barrier *other, rank_id rank)
{
    if (root->verdict) {
        const Muster__Stall *own = stall_at_break(root), *stall = other->stall;
        return own && stall && stall->since_ns <= own->until_ns &&
               stall->until_ns + STALL_SLACK_NS >= own->until_ns &&
               list_has(stall->waiting, stall->n_waiting, rank);
    }
    /* A rank that is neither missing nor arrived is a GPU rank that waits for the others to open,
     * or else has dropped out. If nobody has dropped out, it waits. */
    const Muster__Generation *now = other->current;
    return !other->verdict && other->state != MUSTER__BARRIER__STATE__IDLE &&
           other->seats[rank]->state == MUSTER__SEAT__STATE__RUNNING &&
           !list_has(now->missing, now->n_missing, rank) &&
           (barrier_arrival(other, rank) || now->total_count == other->n_seats);
}

/* Counts the barrier's ranks that are in this process. If there are any, *last gets the highest. */
static size_t ranks_of_process(const Muster__Barrier *barrier, uint64_t process, rank_id *last)
{
    size_t count = 0;
    for (rank_id rank = 0; rank < barrier->n_seats; rank++) {
        if (barrier->seats[rank]->process == process) {
            *last = rank;
            count++;
        }
    }
    return count;
}

/* The other barrier at which this rank's process waits, or NULL. */
static const Muster__Barrier *elsewhere_find(const struct barrier_info *info,
                                             const Muster__Barrier *barrier, rank_id rank)
{
    uint64_t process = barrier->seats[rank]->process;
    rank_id there = 0;
    for (size_t i = 0; process && i <= info->related_count; i++) {
        const Muster__Barrier *other = i ? info->related[i - 1] : info->barrier;
        if (other->incarnation == barrier->incarnation || other->uid != barrier->uid ||
            other->only_marks)
            continue;
        /* If the process has one rank in each barrier, the two are the same participant, whatever
         * their numbers. If it has several, each is a thread or a stream, and equal numbers are
         * taken to be the same one. */
        size_t ranks_here = ranks_of_process(barrier, process, &there);
        size_t ranks_there = ranks_of_process(other, process, &there);
        if (ranks_here > 1 || ranks_there > 1)
            there = rank;
        if (ranks_there && there < other->n_seats && other->seats[there]->process == process &&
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
                                           const Muster__Stall *stall, rank_id rank)
{
    const Muster__Seat *seat = barrier->seats[rank];
    bool is_enqueued =
        stall ? list_has(stall->enqueued, stall->n_enqueued, rank) : seat->is_enqueued;
    struct missing_rank missing = { rank, missing_state_of(seat, is_enqueued), NULL };

    /* If the rank had died or left during the wait, the verdict's code would say so. With another
     * code, the rank went only after the break, and may have been waiting at another barrier
     * then. */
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
    for (rank_id rank = 0; rank < node->barrier->n_seats; rank++) {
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
    out.missing = allocate(out.count, sizeof *out.missing);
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

/* The graph in words */

#define RANKS_LISTED 4
#define SITES_LISTED 4

__attribute__((format(printf, 2, 3))) static void line_add(json_t *lines, const char *format, ...)
{
    char line[PRINT_LINE_SIZE], escaped[PRINT_LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    json_array_append_new(lines, json_string(text_escape(line, escaped, sizeof escaped)));
}

static struct string generation_string(const struct wait_node *node)
{
    struct string out = string_format("generation %" PRIu64, node->generation);
    if (node->barrier->n_channels)
        STRING_APPEND(&out, " of channel %u", node->channel);
    return out;
}

static struct string time_since(uint64_t from_ns, uint64_t to_ns)
{
    return string_duration(to_ns > from_ns ? to_ns - from_ns : 0);
}

static void explain_headline(json_t *lines, const struct wait_node *node, uint64_t error_ns)
{
    const Muster__Barrier *barrier = node->barrier;
    struct string since = string_time(node->since_ns);
    if (error_ns)
        STRING_APPEND(&since, " (give or take %s)", string_duration(error_ns).text);
    if (!barrier->verdict) {
        line_add(lines, "%s/%s is %s at %s, for %s since %s", barrier->job, barrier->name,
                 barrier->state == MUSTER__BARRIER__STATE__LATE ? "stuck" : "waiting",
                 generation_string(node).text,
                 time_since(node->since_ns, barrier->described_ns).text, since.text);
        return;
    }
    line_add(lines, "%s", barrier->verdict->text);
    struct string waited = { "" };
    if (barrier->stall && barrier->stall->since_ns == node->since_ns)
        waited = string_format("; the wait began at %s", since.text);
    line_add(lines, "  broken since %s%s", string_time(barrier->broken_ns).text, waited.text);
    const Muster__Departure *first = barrier->first_to_go;
    if (first && !barrier->verdict->is_ending) /* A postmortem's text says this already. */
        line_add(lines, "  %s went first%s%s", barrier_rank_string(barrier, first->rank).text,
                 *first->how ? ", with " : "", first->how);
}

static bool is_same_site(const Muster__Arrival *a, const Muster__Arrival *b)
{
    return a->line == b->line && !strcmp(a->label, b->label) && !strcmp(a->file, b->file);
}

/* A line for each call site at which ranks have arrived. */
static void explain_arrivals(json_t *lines, const struct wait_node *node)
{
    struct rank_set rest = { 0 };
    for (rank_id rank = 0; rank < node->barrier->n_seats; rank++)
        rank_set_put(&rest, rank, wait_node_arrival(node, rank));
    /* A rank that came after the break still counts as missing. */
    for (size_t i = 0; i < node->count; i++)
        rank_set_put(&rest, node->missing[i].rank, false);

    for (size_t sites = 0; !rank_set_is_empty(&rest); sites++) {
        const Muster__Arrival *first = wait_node_arrival(node, rank_set_next(&rest, 0));
        bool takes_rest = sites == SITES_LISTED;
        struct rank_set alike = { 0 };
        RANK_SET_FOR_EACH (rank, &rest) {
            bool is_alike = takes_rest || is_same_site(first, wait_node_arrival(node, rank));
            rank_set_put(&alike, rank, is_alike);
            rank_set_put(&rest, rank, !is_alike);
        }
        struct string site = takes_rest ? string_format("other call sites")
                                        : string_site(first->label, first->file, first->line);
        line_add(lines, "  %s arrived%s%s", string_ranks(&alike).text, *site.text ? " at " : "",
                 site.text);
    }
}

static struct string state_string(const struct missing_rank *missing)
{
    const Muster__Barrier *elsewhere = missing->elsewhere;
    return elsewhere ? string_format("waiting at %s/%s", elsewhere->job, elsewhere->name)
                     : string_format("%s", missing_state_text(missing->state));
}

static void explain_missing_rank(json_t *lines, const Muster__Barrier *barrier,
                                 const struct missing_rank *missing)
{
    const Muster__Seat *seat = barrier->seats[missing->rank];
    const Muster__Arrival *last = seat->last_seen;
    struct string who =
        seat->pid ? string_format("pid %u", seat->pid) : string_format("pid unknown");
    if (seat->host[0])
        who = string_format("%s on host %s", who.text, seat->host);
    struct string seen = { "" };
    if (*seat->gpu_uuid)
        STRING_APPEND(&who, ", %s at %s", seat->gpu_uuid, seat->gpu_pci);
    if (last && (*last->label || *last->file) && !missing->elsewhere)
        seen = string_format("; last seen at %s",
                             string_site(last->label, last->file, last->line).text);
    line_add(lines, "  rank %u (%s): %s%s", missing->rank, who.text, state_string(missing).text,
             seen.text);
}

static bool is_same_state(const struct missing_rank *a, const struct missing_rank *b)
{
    return a->state == b->state && a->elsewhere == b->elsewhere;
}

/* A line for each missing rank, or one for many that are in the same state. */
static void explain_missing(json_t *lines, const struct wait_node *node, bool lists_all)
{
    struct rank_set explained = { 0 };
    const struct missing_rank *end = node->missing + node->count;
    for (const struct missing_rank *first = node->missing; first < end; first++) {
        if (rank_set_has(&explained, first->rank))
            continue;
        struct rank_set alike = { 0 };
        for (const struct missing_rank *other = first; other < end; other++) {
            if (is_same_state(first, other)) {
                rank_set_put(&alike, other->rank, true);
                rank_set_put(&explained, other->rank, true);
            }
        }
        bool has_details = first->state != MISSING_NEVER_JOINED;
        if (!has_details || (rank_set_count(&alike) > RANKS_LISTED && !lists_all)) {
            line_add(lines, "  %s: %s%s", string_ranks(&alike).text, state_string(first).text,
                     has_details ? " (--all lists each)" : "");
            continue;
        }
        for (const struct missing_rank *other = first; other < end; other++)
            if (is_same_state(first, other))
                explain_missing_rank(lines, node->barrier, other);
    }
}

static void explain_cycle(json_t *lines, const struct wait_graph *graph)
{
    const struct cycle_step *cycle = graph->cycle;
    struct string steps = string_format("%s/%s", cycle->barrier->job, cycle->barrier->name);
    for (size_t i = 0; i < graph->cycle_length; i++) {
        const Muster__Barrier *next = cycle[(i + 1) % graph->cycle_length].barrier;
        STRING_APPEND(&steps, " -> rank %u -> %s/%s", cycle[i].rank, next->job, next->name);
    }
    line_add(lines, "The waits form a cycle: %s", steps.text);
    line_add(lines, "  Make every rank reach these barriers in the same order.");
}

json_t *wait_graph_explain(const struct wait_graph *graph, bool lists_all)
{
    json_t *lines = allocated(json_array());
    explain_headline(lines, &graph->nodes[0], graph->since_error_ns);
    for (size_t i = 0; i < graph->count; i++) {
        const struct wait_node *node = &graph->nodes[i];
        if (i)
            line_add(lines, "%s/%s in turn %s at %s", node->barrier->job, node->barrier->name,
                     graph->nodes[0].barrier->verdict ? "waited" : "waits",
                     generation_string(node).text);
        explain_arrivals(lines, node);
        explain_missing(lines, node, lists_all);
    }
    if (graph->cycle_length)
        explain_cycle(lines, graph);
    return lines;
}
