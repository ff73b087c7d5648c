/* Puts a verdict into words. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "common/util/text.h"

/* In this file, `line` always has VERDICT_TEXT_SIZE bytes. */
#define say(line, ...) text_append(line, VERDICT_TEXT_SIZE, __VA_ARGS__)

static void say_ranks(char *line, const struct rank_set *ranks)
{
    char phrase[RANK_SET_PHRASE_SIZE];
    say(line, "%s", rank_set_phrase(ranks, phrase));
}

static void say_gone(char *line, const struct segment *s, const struct verdict *v)
{
    struct rank_set gone = seats_to_ranks(s, &v->failure.gone);
    if (s->cluster && rank_set_is_empty(&gone)) {
        say(line, ": musterd ended on host %.*s", LIMIT_HOST_NAME, s->cluster->host);
        return;
    }
    say(line, ": ");
    say_ranks(line, &gone);
    if (rank_set_count(&gone) == 1) {
        struct segment_profile profile;
        observe_profile(s, seat_set_next(&v->failure.gone, 0), &profile);
        if (profile.pid)
            say(line, " (pid %u)", profile.pid);
    }
    say(line, v->code == MUSTER_E_DIED ? " died" : " closed it");
    if (s->cluster)
        say(line, " on host %.*s", LIMIT_HOST_NAME, s->cluster->host);
    SEAT_SET_FOR_EACH (seat, &v->failure.gone) {
        char end[SEGMENT_END_TEXT_SIZE];
        if (!observe_bad_end(s, seat, end)[0])
            continue;
        if (rank_set_count(&gone) > 1)
            say(line, ", rank %u", seat_to_rank(s, seat));
        say(line, " with %s", end);
        break;
    }
}

static uint32_t call_at_failure(const struct segment *s, const struct failure_info *failure,
                                seat_id seat)
{
    return observe_call(s, failure->channel, seat, failure->generation);
}

static bool calls_differ(const struct segment *s, const struct failure_info *failure)
{
    uint32_t first = 0;
    for (seat_id seat = 0; seat < s->shape.seats; seat++) {
        uint32_t call = call_at_failure(s, failure, seat);
        if (first && call && call != first)
            return true;
        first = first ? first : call;
    }
    return false;
}

#define WHAT_SIZE (sizeof(struct segment_site) + CALL_NAME_SIZE + 32)

/* Writes the call that a rank made, or else the label that it gave, with file and line. False if
 * the rank has not arrived, or its arrival matches any call or label. Nobody passed this
 * generation, so the records still hold the arrivals. */
static bool what_write(const struct segment *s, const struct failure_info *failure, seat_id seat,
                       bool is_about_calls, char what[WHAT_SIZE])
{
    struct event arrival;
    struct segment_site site;
    char name[CALL_NAME_SIZE];
    if (!observe_arrival(s, failure->channel, seat, failure->generation, &arrival))
        return false;
    if (!observe_site(s, seat, arrival.site, &site))
        site.label[0] = site.file[0] = '\0';
    uint32_t call = call_at_failure(s, failure, seat);
    int used = is_about_calls ? snprintf(what, WHAT_SIZE, "called %s", call_name(call, name))
                              : snprintf(what, WHAT_SIZE, "said \"%s\"", site.label);
    if (site.file[0])
        snprintf(what + used, WHAT_SIZE - (size_t)used, " at %s:%u", site.file, site.line);
    return is_about_calls ? call != 0 : site.label[0] != '\0';
}

static void say_who_did_what(char *line, const struct segment *s,
                             const struct failure_info *failure)
{
    struct seat_set remaining = seat_set_full(s->shape.seats);
    bool is_about_calls = calls_differ(s, failure);
    const char *separator = ": ";
    SEAT_SET_FOR_EACH (seat, &remaining) {
        char what[WHAT_SIZE], other[WHAT_SIZE];
        struct seat_set alike = { 0 };
        if (!what_write(s, failure, seat, is_about_calls, what))
            continue;
        SEAT_SET_FOR_EACH (peer, &remaining) {
            if (what_write(s, failure, peer, is_about_calls, other) && !strcmp(other, what)) {
                seat_set_add(&alike, peer);
                seat_set_remove(&remaining, peer);
            }
        }
        say(line, "%s", separator);
        struct rank_set ranks = seats_to_ranks(s, &alike);
        say_ranks(line, &ranks);
        say(line, " %s", what);
        separator = ", ";
        if (strlen(line) + 1 == VERDICT_TEXT_SIZE)
            return;
    }
}

static const char *what_happened(const struct segment *s, const struct verdict *v)
{
    if (v->code == MUSTER_E_TIMEOUT)
        return "timed out";
    if (v->code == MUSTER_E_ABORTED)
        return "was aborted";
    /* Across hosts, a mismatch need not be about calls or labels, so it only says "broke". */
    if (v->code == MUSTER_E_MISMATCH && !s->cluster)
        return calls_differ(s, &v->failure) ? "got different calls" : "got different labels";
    return "broke";
}

static void say_misuse(char *line, const struct segment *s, const struct failure_info *failure)
{
    rank_id rank = seat_to_rank(s, failure->reporter);
    /* Relaxed: the verdict was made from this word. */
    if (__atomic_load_n(&s->liveness[failure->reporter].device_error, __ATOMIC_RELAXED) &
        MUSTER_WIRE_ERROR_CONFLICT)
        say(line,
            ": two blocks, warps or threads of one kernel of rank %u waited on one channel at once "
            "(let only one wait, give each its own with muster_device_channel, or use "
            "muster_sync_grid)",
            rank);
    else
        say(line, ": rank %u's stream arrived or waited out of turn", rank);
}

static void say_cause(char *line, const struct segment *s, const struct verdict *v)
{
    char duration[TEXT_DURATION_SIZE];
    if (s->cluster && v->proposer == shape_proxy_seat(&s->shape)) {
        say(line, "%.*s", SEGMENT_CAUSE_TEXT_SIZE - 1, s->cluster->cause);
        return;
    }
    rank_id reporter = seat_to_rank(s, v->failure.reporter);
    switch (v->code) {
    case MUSTER_E_TIMEOUT:
        say(line, " after %s", text_duration(v->failure.timeout_ms * NS_PER_MS, duration));
        break;
    case MUSTER_E_DIED:
    case MUSTER_E_LEFT:
        say_gone(line, s, v);
        break;
    case MUSTER_E_ABORTED:
        if (v->proposer == verdict_daemon(s))
            say(line, " by an operator");
        else
            say(line, " by rank %u", seat_to_rank(s, v->proposer));
        if (v->cause.reason[0])
            say(line, ": \"%s\"", v->cause.reason);
        break;
    case MUSTER_E_MISMATCH:
        say_who_did_what(line, s, &v->failure);
        break;
    case MUSTER_E_INVALID:
        say_misuse(line, s, &v->failure);
        break;
    case MUSTER_E_GPU:
        say(line, ": rank %u's GPU failed", reporter);
        break;
    default:
        say(line, ": a rank overwrote its shared memory");
    }
}

char *verdict_cause_text(const struct segment *s, const struct verdict *v,
                         char text[SEGMENT_CAUSE_TEXT_SIZE])
{
    char line[VERDICT_TEXT_SIZE] = "";
    say_cause(line, s, v);
    snprintf(text, SEGMENT_CAUSE_TEXT_SIZE, "%.*s", SEGMENT_CAUSE_TEXT_SIZE - 1, line);
    return text;
}

char *verdict_text(const struct segment *s, const struct verdict *v, const char *job,
                   const char *name, char text[VERDICT_TEXT_SIZE])
{
    char line[VERDICT_TEXT_SIZE] = "";
    say(line, "%s/%s %s at generation %" PRIu64, job, name, what_happened(s, v),
        v->failure.generation);
    if (s->shape.channels > 1)
        say(line, " of channel %u", v->failure.channel);
    say_cause(line, s, v);
    if (!rank_set_is_empty(&v->missing)) {
        say(line, v->code == MUSTER_E_TIMEOUT ? ": " : "; ");
        say_ranks(line, &v->missing);
        say(line, " missing");
    }
    return text_escape(line, text, VERDICT_TEXT_SIZE);
}
