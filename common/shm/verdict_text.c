/* Puts a verdict into words. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "common/util/text.h"

struct line {
    char text[VERDICT_TEXT_SIZE];
    size_t used;
};

__attribute__((format(printf, 2, 3))) static void say(struct line *line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line->text + line->used, sizeof line->text - line->used, format, arguments);
    va_end(arguments);
    line->used += strlen(line->text + line->used);
}

static void say_ranks(struct line *line, const struct job_set *ranks)
{
    char text[JOB_SET_TEXT_SIZE];
    say(line, "%s %s", job_set_count(ranks) == 1 ? "rank" : "ranks", job_set_text(ranks, text));
}

static void say_gone(struct line *line, const struct segment *s, const struct verdict *v)
{
    struct job_set gone = abroad_job_set(s, &v->scene.gone);
    if (s->abroad && job_set_is_empty(&gone)) {
        say(line, ": musterd ended on host %.*s", LIMIT_HOST_NAME, s->abroad->host);
        return;
    }
    say(line, ": ");
    say_ranks(line, &gone);
    if (job_set_count(&gone) == 1) {
        struct segment_profile profile;
        observe_profile(s, rank_set_next(&v->scene.gone, 0), &profile);
        if (profile.pid)
            say(line, " (pid %u)", profile.pid);
    }
    say(line, v->code == MUSTER_E_DIED ? " died" : " closed it");
    if (s->abroad)
        say(line, " on host %.*s", LIMIT_HOST_NAME, s->abroad->host);
    RANK_SET_FOR_EACH (seat, &v->scene.gone) {
        char end[SEGMENT_END_TEXT_SIZE];
        if (!observe_bad_end(s, seat, end)[0])
            continue;
        if (job_set_count(&gone) > 1)
            say(line, ", rank %u", abroad_job_rank(s, seat));
        say(line, " with %s", end);
        break;
    }
}

static uint32_t call_at_scene(const struct segment *s, const struct segment_scene *scene,
                              uint32_t rank)
{
    return observe_call(s, scene->channel, rank, scene->generation);
}

static bool calls_differ(const struct segment *s, const struct segment_scene *scene)
{
    uint32_t first = 0;
    for (uint32_t rank = 0; rank < s->shape.ranks; rank++) {
        uint32_t call = call_at_scene(s, scene, rank);
        if (first && call && call != first)
            return true;
        first = first ? first : call;
    }
    return false;
}

#define DEED_SIZE (sizeof(struct segment_site) + CALL_NAME_SIZE + 32)

/* What a rank called or said, and where; or false if it agrees with all. Nobody passed this
 * generation, so the records still hold that. */
static bool deed_write(const struct segment *s, const struct segment_scene *scene, uint32_t rank,
                       bool is_about_calls, char deed[DEED_SIZE])
{
    struct sighting arrival;
    struct segment_site site;
    char name[CALL_NAME_SIZE];
    if (!observe_arrival(s, scene->channel, rank, scene->generation, &arrival))
        return false;
    if (!observe_site(s, rank, arrival.site, &site))
        site.label[0] = site.file[0] = '\0';
    uint32_t call = call_at_scene(s, scene, rank);
    int used = is_about_calls ? snprintf(deed, DEED_SIZE, "called %s", call_name(call, name))
                              : snprintf(deed, DEED_SIZE, "said \"%s\"", site.label);
    if (site.file[0])
        snprintf(deed + used, DEED_SIZE - (size_t)used, " at %s:%u", site.file, site.line);
    return is_about_calls ? call != 0 : site.label[0] != '\0';
}

static void say_who_did_what(struct line *line, const struct segment *s,
                             const struct segment_scene *scene)
{
    struct rank_set untold = rank_set_full(s->shape.ranks);
    bool is_about_calls = calls_differ(s, scene);
    const char *separator = ": ";
    RANK_SET_FOR_EACH (rank, &untold) {
        char deed[DEED_SIZE], other[DEED_SIZE];
        struct rank_set alike = { 0 };
        if (!deed_write(s, scene, rank, is_about_calls, deed))
            continue;
        RANK_SET_FOR_EACH (peer, &untold) {
            if (deed_write(s, scene, peer, is_about_calls, other) && !strcmp(other, deed)) {
                rank_set_add(&alike, peer);
                rank_set_remove(&untold, peer);
            }
        }
        say(line, "%s", separator);
        struct job_set ranks = abroad_job_set(s, &alike);
        say_ranks(line, &ranks);
        say(line, " %s", deed);
        separator = ", ";
        if (line->used + 1 == sizeof line->text)
            return;
    }
}

static const char *what_happened(const struct segment *s, const struct verdict *v)
{
    if (v->code == MUSTER_E_TIMEOUT)
        return "timed out";
    if (v->code == MUSTER_E_ABORTED)
        return "was aborted";
    /* Across hosts, more than calls and labels can differ. */
    if (v->code == MUSTER_E_MISMATCH && !s->abroad)
        return calls_differ(s, &v->scene) ? "got different calls" : "got different labels";
    return "broke";
}

static void say_misuse(struct line *line, const struct segment *s,
                       const struct segment_scene *scene)
{
    uint32_t rank = abroad_job_rank(s, scene->witness);
    if (segment_record(s, scene->channel, scene->witness)->misuse == MUSTER_WIRE_TWO_AT_ONCE)
        say(line,
            ": two blocks, warps or threads of one kernel of rank %u waited on one channel at once "
            "(let only one wait, give each its own with muster_device_channel, or use "
            "muster_sync_grid)",
            rank);
    else
        say(line, ": rank %u's stream arrived or waited out of turn", rank);
}

static void say_cause(struct line *line, const struct segment *s, const struct verdict *v)
{
    char duration[TEXT_DURATION_SIZE];
    if (s->abroad && v->proposer == abroad_envoy(&s->shape)) {
        say(line, "%.*s", SEGMENT_CAUSE_TEXT_SIZE - 1, s->abroad->cause);
        return;
    }
    uint32_t witness = abroad_job_rank(s, v->scene.witness);
    switch (v->code) {
    case MUSTER_E_TIMEOUT:
        say(line, " after %s", text_duration(v->scene.timeout_ms * NS_PER_MS, duration));
        break;
    case MUSTER_E_DIED:
    case MUSTER_E_LEFT:
        say_gone(line, s, v);
        break;
    case MUSTER_E_ABORTED:
        if (v->proposer == verdict_daemon(s))
            say(line, " by an operator");
        else
            say(line, " by rank %u", abroad_job_rank(s, v->proposer));
        if (v->cause.reason[0])
            say(line, ": \"%s\"", v->cause.reason);
        break;
    case MUSTER_E_MISMATCH:
        say_who_did_what(line, s, &v->scene);
        break;
    case MUSTER_E_INVALID:
        say_misuse(line, s, &v->scene);
        break;
    case MUSTER_E_GPU:
        say(line, ": rank %u's GPU failed", witness);
        break;
    default:
        say(line, ": a rank overwrote its shared memory");
    }
}

char *verdict_cause_text(const struct segment *s, const struct verdict *v,
                         char text[SEGMENT_CAUSE_TEXT_SIZE])
{
    struct line line = { 0 };
    say_cause(&line, s, v);
    snprintf(text, SEGMENT_CAUSE_TEXT_SIZE, "%.*s", SEGMENT_CAUSE_TEXT_SIZE - 1, line.text);
    return text;
}

char *verdict_text(const struct segment *s, const struct verdict *v, const char *job,
                   const char *name, char text[VERDICT_TEXT_SIZE])
{
    struct line line = { 0 };
    say(&line, "%s/%s %s at generation %" PRIu64, job, name, what_happened(s, v),
        v->scene.generation);
    if (s->shape.channels > 1)
        say(&line, " of channel %u", v->scene.channel);
    say_cause(&line, s, v);
    if (!job_set_is_empty(&v->missing)) {
        say(&line, v->code == MUSTER_E_TIMEOUT ? ": " : "; ");
        say_ranks(&line, &v->missing);
        say(&line, " missing");
    }
    return text_escape(line.text, text, VERDICT_TEXT_SIZE);
}
