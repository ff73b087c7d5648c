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

__attribute__((format(printf, 2, 3))) static void say(json_t *lines, const char *format, ...)
{
    char line[PRINT_LINE_SIZE], escaped[PRINT_LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    json_array_append_new(lines, json_string(text_escape(line, escaped, sizeof escaped)));
}

static struct phrase place_phrase(const struct blockage *blockage)
{
    struct phrase out = phrase("generation %" PRIu64, blockage->generation);
    if (blockage->barrier->n_channels)
        phrase_add(&out, " of channel %u", blockage->channel);
    return out;
}

static struct phrase time_since(uint64_t from_ns, uint64_t to_ns)
{
    return phrase_duration(to_ns > from_ns ? to_ns - from_ns : 0);
}

static void say_headline(json_t *lines, const struct blockage *blockage, uint64_t error_ns)
{
    const Muster__Barrier *barrier = blockage->barrier;
    struct phrase since = phrase_time(blockage->since_ns);
    if (error_ns)
        phrase_add(&since, " (give or take %s)", phrase_duration(error_ns).text);
    if (!barrier->verdict) {
        say(lines, "%s/%s is %s at %s, for %s since %s", barrier->job, barrier->name,
            barrier->state == MUSTER__BARRIER__STATE__LATE ? "stuck" : "waiting",
            place_phrase(blockage).text, time_since(blockage->since_ns, barrier->described_ns).text,
            since.text);
        return;
    }
    say(lines, "%s", barrier->verdict->text);
    struct phrase waited = { "" };
    if (barrier->stall && barrier->stall->since_ns == blockage->since_ns)
        waited = phrase("; the wait began at %s", since.text);
    say(lines, "  broken since %s%s", phrase_time(barrier->broken_ns).text, waited.text);
    const Muster__Departure *first = barrier->first_to_go;
    if (first && !barrier->verdict->is_ending) /* An ending's text has it. */
        say(lines, "  %s went first%s%s", record_rank_phrase(barrier, first->rank).text,
            *first->how ? ", with " : "", first->how);
}

static bool is_same_site(const Muster__Arrival *a, const Muster__Arrival *b)
{
    return a->line == b->line && !strcmp(a->label, b->label) && !strcmp(a->file, b->file);
}

static void say_arrivals(json_t *lines, const struct blockage *blockage, uint32_t *alike,
                         bool *told)
{
    size_t ranks = blockage->barrier->n_seats, sites = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        const Muster__Arrival *arrival = blockage_arrival(blockage, rank);
        if (!arrival || told[rank])
            continue;
        bool takes_rest = ++sites > SITES_LISTED;
        size_t count = 0;
        for (uint32_t peer = rank; peer < ranks; peer++) {
            const Muster__Arrival *other = blockage_arrival(blockage, peer);
            if (other && !told[peer] && (takes_rest || is_same_site(arrival, other))) {
                alike[count++] = peer;
                told[peer] = true;
            }
        }
        struct phrase site = takes_rest ? phrase("other call sites")
                                        : phrase_site(arrival->label, arrival->file, arrival->line);
        say(lines, "  %s arrived%s%s", phrase_ranks(alike, count).text, *site.text ? " at " : "",
            site.text);
    }
}

static struct phrase state_phrase(const struct absence *absence)
{
    const Muster__Barrier *elsewhere = absence->elsewhere;
    return elsewhere ? phrase("waiting at %s/%s", elsewhere->job, elsewhere->name)
                     : phrase("%s", absence_words(absence->state));
}

static void say_absence(json_t *lines, const Muster__Barrier *barrier,
                        const struct absence *absence)
{
    const Muster__Seat *seat = barrier->seats[absence->rank];
    const Muster__Arrival *last = seat->last_seen;
    struct phrase who = seat->pid ? phrase("pid %u", seat->pid) : phrase("pid unknown");
    if (seat->host[0])
        who = phrase("%s on host %s", who.text, seat->host);
    struct phrase seen = { "" };
    if (*seat->gpu_uuid)
        phrase_add(&who, ", %s at %s", seat->gpu_uuid, seat->gpu_pci);
    if (last && (*last->label || *last->file) && !absence->elsewhere)
        seen = phrase("; last seen at %s", phrase_site(last->label, last->file, last->line).text);
    say(lines, "  rank %u (%s): %s%s", absence->rank, who.text, state_phrase(absence).text,
        seen.text);
}

static bool is_alike(const struct absence *a, const struct absence *b)
{
    return a->state == b->state && a->elsewhere == b->elsewhere;
}

static void say_absences(json_t *lines, const struct blockage *blockage, bool lists_all,
                         uint32_t *alike, bool *told)
{
    const struct absence *end = blockage->absences + blockage->count;
    for (const struct absence *first = blockage->absences; first < end; first++) {
        if (told[first->rank])
            continue;
        size_t count = 0;
        for (const struct absence *other = first; other < end; other++) {
            if (!told[other->rank] && is_alike(first, other)) {
                alike[count++] = other->rank;
                told[other->rank] = true;
            }
        }
        bool has_details = first->state != ABSENCE_NEVER_JOINED;
        if (!has_details || (count > RANKS_LISTED && !lists_all)) {
            say(lines, "  %s: %s%s", phrase_ranks(alike, count).text, state_phrase(first).text,
                has_details ? " (--all lists each)" : "");
            continue;
        }
        for (const struct absence *other = first; other < end; other++)
            if (is_alike(first, other))
                say_absence(lines, blockage->barrier, other);
    }
}

static void say_ranks(json_t *lines, const struct blockage *blockage, bool lists_all)
{
    size_t ranks = blockage->barrier->n_seats;
    uint32_t *alike = allocated(calloc(ranks, sizeof *alike));
    bool *told = allocated(calloc(ranks, sizeof *told));
    /* One that came after the break still counts as missing. */
    for (size_t i = 0; i < blockage->count; i++)
        told[blockage->absences[i].rank] = true;
    say_arrivals(lines, blockage, alike, told);
    memset(told, 0, ranks * sizeof *told);
    say_absences(lines, blockage, lists_all, alike, told);
    free(alike);
    free(told);
}

static void say_cycle(json_t *lines, const struct chain *chain)
{
    const struct cycle_step *cycle = chain->cycle;
    struct phrase steps = phrase("%s/%s", cycle->barrier->job, cycle->barrier->name);
    for (size_t i = 0; i < chain->cycle_length; i++) {
        const Muster__Barrier *next = cycle[(i + 1) % chain->cycle_length].barrier;
        phrase_add(&steps, " -> rank %u -> %s/%s", cycle[i].rank, next->job, next->name);
    }
    say(lines, "The waits form a cycle: %s", steps.text);
    say(lines, "  Make every rank reach these barriers in the same order.");
}

json_t *explanation_lines(const struct chain *chain, bool lists_all)
{
    json_t *lines = allocated(json_array());
    say_headline(lines, &chain->blockages[0], chain->since_error_ns);
    for (size_t i = 0; i < chain->count; i++) {
        const struct blockage *blockage = &chain->blockages[i];
        if (i)
            say(lines, "%s/%s in turn %s at %s", blockage->barrier->job, blockage->barrier->name,
                chain->blockages[0].barrier->verdict ? "waited" : "waits",
                place_phrase(blockage).text);
        say_ranks(lines, blockage, lists_all);
    }
    if (chain->cycle_length)
        say_cycle(lines, chain);
    return lines;
}
