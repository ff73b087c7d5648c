#include "cli/inquiry/explanation.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "cli/inquiry/phrase.h"
#include "cli/print.h"
#include "common/util/text.h"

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
        string_append(&out, " of channel %u", node->channel);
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
        string_append(&since, " (give or take %s)", string_duration(error_ns).text);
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
    if (first && !barrier->verdict->is_ending) /* An ending's text has it. */
        line_add(lines, "  %s went first%s%s", barrier_rank_string(barrier, first->rank).text,
                 *first->how ? ", with " : "", first->how);
}

static bool is_same_site(const Muster__Arrival *a, const Muster__Arrival *b)
{
    return a->line == b->line && !strcmp(a->label, b->label) && !strcmp(a->file, b->file);
}

static void explain_arrivals(json_t *lines, const struct wait_node *node, uint32_t *alike,
                             bool *told)
{
    size_t ranks = node->barrier->n_seats, sites = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        const Muster__Arrival *arrival = wait_node_arrival(node, rank);
        if (!arrival || told[rank])
            continue;
        bool takes_rest = ++sites > SITES_LISTED;
        size_t count = 0;
        for (uint32_t peer = rank; peer < ranks; peer++) {
            const Muster__Arrival *other = wait_node_arrival(node, peer);
            if (other && !told[peer] && (takes_rest || is_same_site(arrival, other))) {
                alike[count++] = peer;
                told[peer] = true;
            }
        }
        struct string site = takes_rest ? string_format("other call sites")
                                        : string_site(arrival->label, arrival->file, arrival->line);
        line_add(lines, "  %s arrived%s%s", string_ranks(alike, count).text,
                 *site.text ? " at " : "", site.text);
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
        string_append(&who, ", %s at %s", seat->gpu_uuid, seat->gpu_pci);
    if (last && (*last->label || *last->file) && !missing->elsewhere)
        seen = string_format("; last seen at %s",
                             string_site(last->label, last->file, last->line).text);
    line_add(lines, "  rank %u (%s): %s%s", missing->rank, who.text, state_string(missing).text,
             seen.text);
}

static bool is_alike(const struct missing_rank *a, const struct missing_rank *b)
{
    return a->state == b->state && a->elsewhere == b->elsewhere;
}

static void explain_missing(json_t *lines, const struct wait_node *node, bool lists_all,
                            uint32_t *alike, bool *told)
{
    const struct missing_rank *end = node->missing + node->count;
    for (const struct missing_rank *first = node->missing; first < end; first++) {
        if (told[first->rank])
            continue;
        size_t count = 0;
        for (const struct missing_rank *other = first; other < end; other++) {
            if (!told[other->rank] && is_alike(first, other)) {
                alike[count++] = other->rank;
                told[other->rank] = true;
            }
        }
        bool has_details = first->state != MISSING_NEVER_JOINED;
        if (!has_details || (count > RANKS_LISTED && !lists_all)) {
            line_add(lines, "  %s: %s%s", string_ranks(alike, count).text, state_string(first).text,
                     has_details ? " (--all lists each)" : "");
            continue;
        }
        for (const struct missing_rank *other = first; other < end; other++)
            if (is_alike(first, other))
                explain_missing_rank(lines, node->barrier, other);
    }
}

static void explain_node(json_t *lines, const struct wait_node *node, bool lists_all)
{
    size_t ranks = node->barrier->n_seats;
    uint32_t *alike = allocated(calloc(ranks, sizeof *alike));
    bool *told = allocated(calloc(ranks, sizeof *told));
    /* One that came after the break still counts as missing. */
    for (size_t i = 0; i < node->count; i++)
        told[node->missing[i].rank] = true;
    explain_arrivals(lines, node, alike, told);
    memset(told, 0, ranks * sizeof *told);
    explain_missing(lines, node, lists_all, alike, told);
    free(alike);
    free(told);
}

static void explain_cycle(json_t *lines, const struct wait_graph *graph)
{
    const struct cycle_step *cycle = graph->cycle;
    struct string steps = string_format("%s/%s", cycle->barrier->job, cycle->barrier->name);
    for (size_t i = 0; i < graph->cycle_length; i++) {
        const Muster__Barrier *next = cycle[(i + 1) % graph->cycle_length].barrier;
        string_append(&steps, " -> rank %u -> %s/%s", cycle[i].rank, next->job, next->name);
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
        explain_node(lines, node, lists_all);
    }
    if (graph->cycle_length)
        explain_cycle(lines, graph);
    return lines;
}
