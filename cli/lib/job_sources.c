/* Finds the parts of one run of a watched job: in the daemon's response, in incident files, and on
 * other hosts. Hosts share no id of a run, only the job's name, which users may give again. So
 * parts belong together if they ran at the same time and have no rank in common. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "cli/lib/analysis.h"

/* Nobody knows which hosts a job has, so a rank that has not joined costs this whole wait. */
#define ANSWER_TIMEOUT_NS NS_PER_S
#define UNEXPECTED_ANSWER_TIMEOUT_NS (100 * NS_PER_MS)
#define OTHER_RUN_TIMEOUT_NS (20 * NS_PER_MS)

#define UNKNOWN_CLOCK_ERROR_NS NS_PER_S
#define ENTRY_BYTES_MAX 18 /* A packed time, site and count. */

struct sources {
    struct job_source *all;
    size_t count;
};

uint64_t job_source_time_ns(const struct job_source *source)
{
    return source->part->ended_ns ? source->part->ended_ns : source->part->described_ns;
}

bool job_source_is_open(const struct job_source *source)
{
    return source->is_from_daemon && !source->part->ended_ns;
}

static bool is_same_part(const Muster__WatchedJob *a, const Muster__WatchedJob *b)
{
    return a->incarnation == b->incarnation && a->uid == b->uid && strcmp(a->host, b->host) == 0;
}

/* Of two descriptions of one part, keeps the daemon's, or else the newer. */
static void sources_add(struct sources *sources, struct job_source source)
{
    for (struct job_source *known = sources->all; known < sources->all + sources->count; known++) {
        if (!is_same_part(known->part, source.part))
            continue;
        bool is_better = source.is_from_daemon != known->is_from_daemon
                             ? source.is_from_daemon
                             : source.part->described_ns > known->part->described_ns;
        const struct job_source best = is_better ? source : *known;
        const char *other_path = is_better ? known->path : source.path;
        *known = best;
        known->path = best.path ? best.path : other_path;
        return;
    }
    sources->all = reallocate(sources->all, sources->count + 1, sizeof source);
    sources->all[sources->count++] = source;
}

size_t job_sources_list(const struct job_fetcher *fetcher, const struct response *response,
                        struct job_source **out)
{
    struct sources sources = { allocate(1, sizeof *sources.all), 0 };
    for (size_t i = 0; i < response->watched_count; i++) {
        if (job_part_is_valid(response->watched[i]))
            sources_add(&sources, (struct job_source){ response->watched[i], NULL, true });
        else
            print_stderr("musterd's description of job %s contradicts itself, and is left out",
                         response->watched[i]->job);
    }
    for (size_t i = 0; fetcher->incidents && i < fetcher->incidents->watched_count; i++) {
        const struct incident *file = &fetcher->incidents->watched[i];
        sources_add(&sources, (struct job_source){ file->message->watched_job, file->path, false });
    }
    *out = sources.all;
    return sources.count;
}

/* Choosing the parts of a run */

struct run {
    struct job_source own;
    struct sources candidates; /* Each may_be_of_run(), and may have ranks of another. */
    struct sources chosen;     /* `own` comes first. */
    uint32_t seen;             /* How many ranks the chosen parts have. */
    uint32_t current;          /* Of those, how many do not come from a file of a running job. */

    const struct job_fetcher *fetcher;
    uint32_t expected;            /* How many ranks were seen last time, or else the job's size. */
    Muster__WatchedJob **answers; /* Owned. */
    size_t answer_count;
};

static uint64_t on_store_clock(const Muster__WatchedJob *part, uint64_t time_ns)
{
    return time_ns - (uint64_t)part->clock_offset_ns;
}

static bool opened_before_end(const Muster__WatchedJob *part, const Muster__WatchedJob *other)
{
    uint64_t error_ns = ((uint64_t)part->clock_error_us + other->clock_error_us) * NS_PER_US;
    return !other->ended_ns ||
           on_store_clock(part, part->opened_ns) <=
               on_store_clock(other, other->ended_ns) + MIN(error_ns, UNKNOWN_CLOCK_ERROR_NS);
}

static bool is_same_family(const Muster__WatchedJob *a, const Muster__WatchedJob *b)
{
    return family_admits(family_of(a->family, a->n_family), family_of(b->family, b->n_family));
}

static bool may_be_of_run(const struct run *run, const struct job_source *source)
{
    const Muster__WatchedJob *own = run->own.part, *part = source->part;
    /* A file that was left by a daemon which died never gets an end. */
    bool is_abandoned = !source->is_from_daemon && !part->ended_ns &&
                        on_store_clock(part, part->described_ns) + UNKNOWN_CLOCK_ERROR_NS <
                            on_store_clock(own, own->opened_ns);
    return part->uid == own->uid && part->size == own->size && strcmp(part->job, own->job) == 0 &&
           strcmp(part->host, own->host) != 0 && opened_before_end(part, own) &&
           opened_before_end(own, part) && !is_abandoned;
}

static uint64_t start_distance_ns(const Muster__WatchedJob *a, const Muster__WatchedJob *b)
{
    uint64_t first = on_store_clock(a, a->opened_ns), second = on_store_clock(b, b->opened_ns);
    return MAX(first, second) - MIN(first, second);
}

/* Puts the likelier part first. A family only hints, since some launchers give each host its own.
 */
static int candidate_compare(const void *left, const void *right, void *context)
{
    const Muster__WatchedJob *a = ((const struct job_source *)left)->part,
                             *b = ((const struct job_source *)right)->part,
                             *own = ((const struct run *)context)->own.part;
    int order = is_same_family(b, own) - is_same_family(a, own);
    return order ? order : COMPARE(start_distance_ns(a, own), start_distance_ns(b, own));
}

static void run_take(struct run *run, const struct job_source *source, struct rank_set *taken)
{
    const Muster__WatchedJob *part = source->part;
    for (size_t i = 0; i < part->n_ranks; i++)
        if (rank_set_has(taken, part->ranks[i]->rank))
            return;
    for (size_t i = 0; i < part->n_ranks; i++)
        rank_set_put(taken, part->ranks[i]->rank, true);
    run->chosen.all[run->chosen.count++] = *source;
    run->seen += (uint32_t)part->n_ranks;
    if (source == &run->own || source->is_from_daemon || part->ended_ns)
        run->current += (uint32_t)part->n_ranks;
}

static void run_choose(struct run *run)
{
    struct sources *candidates = &run->candidates;
    struct rank_set taken = { 0 };
    if (candidates->count)
        qsort_r(candidates->all, candidates->count, sizeof run->own, candidate_compare, run);
    run->chosen.all = reallocate(run->chosen.all, candidates->count + 1, sizeof run->own);
    run->chosen.count = run->seen = run->current = 0;
    run_take(run, &run->own, &taken);
    for (size_t i = 0; i < candidates->count; i++)
        run_take(run, &candidates->all[i], &taken);
}

/* Asking the other hosts */

static void answer_take(void *context, const uint8_t *bytes, size_t size)
{
    struct run *run = context;
    Muster__WatchedJob *part = muster__watched_job__unpack(NULL, size, bytes);
    struct job_source source = { part, NULL, true };
    if (!part || !job_part_is_valid(part) || !may_be_of_run(run, &source)) {
        muster__watched_job__free_unpacked(part, NULL);
        return;
    }
    run->answers = reallocate(run->answers, run->answer_count + 1, sizeof(void *));
    run->answers[run->answer_count++] = part;
    sources_add(&run->candidates, source);
}

static uint64_t answer_timeout_ns(void *context)
{
    struct run *run = context;
    run_choose(run);
    if (run->current < run->expected)
        return run->fetcher->timeout_ns ? run->fetcher->timeout_ns : ANSWER_TIMEOUT_NS;
    if (run->current < run->own.part->size)
        return UNEXPECTED_ANSWER_TIMEOUT_NS;
    /* Around a restart of the job, a host may yet send a run that fits better. */
    for (size_t i = 0; i < run->chosen.count; i++)
        if (!job_source_is_open(&run->chosen.all[i]))
            return OTHER_RUN_TIMEOUT_NS;
    return 0;
}

/* The logs may take half of the allowance. Sites and stacks need the rest. */
static uint32_t history_that_fits(const Muster__WatchedJob *own, uint32_t wanted)
{
    size_t groups = 1;
    for (size_t i = 0; i < own->n_ranks; i++)
        groups = MAX(groups, own->ranks[i]->n_groups);
    return (uint32_t)MIN(wanted, LIMIT_CANVASS_BYTES / 2 / ENTRY_BYTES_MAX / groups / own->size);
}

/* Returns why the hosts could not be asked, or an empty string. */
static struct string hosts_ask(struct run *run, struct job_fetcher *fetcher)
{
    const Muster__WatchedJob *own = run->own.part;
    if (fetcher->no_daemon_reason)
        return string_format("%s", fetcher->no_daemon_reason);
    Muster__Canvass asked = MUSTER__CANVASS__INIT;
    asked.uid = own->uid;
    asked.job_hash = job_hash_of(own->job);
    asked.known_incarnation = own->incarnation;
    asked.generations = history_that_fits(own, fetcher->history);
    asked.with_stacks = fetcher->with_stacks;
    asked.tells_late = fetcher->tells_late;
    asked.tells_ending = fetcher->tells_ending;

    struct string key = string_format("%" PRIu64, own->incarnation), error;
    if (!fetcher->ranks_seen)
        fetcher->ranks_seen = allocated(json_object());
    const json_t *before = json_object_get(fetcher->ranks_seen, key.text);
    run->expected = before ? (uint32_t)json_integer_value(before) : own->size;
    struct canvass_reader reader = { answer_take, answer_timeout_ns, run, own->size, false };
    if (!canvass_run(daemon_route(fetcher->socket, asked.job_hash), &asked, &reader, &error) &&
        !own->has_store)
        return string_format("musterd has no store, through which it could ask other hosts");
    run_choose(run);
    if (run->current < own->size)
        object_set_number(fetcher->ranks_seen, key.text, run->current);
    else
        json_object_del(fetcher->ranks_seen, key.text);
    return error;
}

void job_fetcher_free(struct job_fetcher *fetcher)
{
    json_decref(fetcher->ranks_seen);
}

/* Loading */

static struct watched_job job_load(struct job_fetcher *fetcher, const struct job_source *own,
                                   const struct job_source *sources, size_t count)
{
    struct run run = { .own = *own, .fetcher = fetcher };
    struct string error = { "" };
    for (size_t i = 0; i < count; i++)
        if (may_be_of_run(&run, &sources[i]))
            sources_add(&run.candidates, sources[i]);
    run_choose(&run);
    if (run.current < own->part->size)
        error = hosts_ask(&run, fetcher);
    struct watched_job job = job_merge(run.chosen.all, run.chosen.count);
    job.ask_error = error;
    for (size_t i = 0; i < run.answer_count; i++)
        muster__watched_job__free_unpacked(run.answers[i], NULL);
    free(run.answers);
    free(run.candidates.all);
    free(run.chosen.all);
    return job;
}

static int job_compare(const void *left, const void *right)
{
    const struct watched_job *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : COMPARE(a->incarnation, b->incarnation);
}

void jobs_add(struct watched_jobs *jobs, struct job_fetcher *fetcher, const struct job_source *own,
              const struct job_source *sources, size_t count)
{
    for (size_t i = 0; i < jobs->count; i++)
        for (size_t host = 0; host < jobs->all[i].host_count; host++)
            if (is_same_part(jobs->all[i].hosts[host].part, own->part))
                return;
    jobs->all = reallocate(jobs->all, jobs->count + 1, sizeof *jobs->all);
    jobs->all[jobs->count++] = job_load(fetcher, own, sources, count);
    qsort(jobs->all, jobs->count, sizeof *jobs->all, job_compare);
}

struct watched_jobs jobs_of_response(struct job_fetcher *fetcher, const struct response *response)
{
    struct watched_jobs jobs = { 0 };
    struct job_source *sources;
    size_t count = job_sources_list(fetcher, response, &sources);
    for (size_t i = 0; i < count; i++)
        if (sources[i].is_from_daemon)
            jobs_add(&jobs, fetcher, &sources[i], sources, count);
    free(sources);
    return jobs;
}

void jobs_free(struct watched_jobs *jobs)
{
    for (size_t i = 0; i < jobs->count; i++)
        job_free(&jobs->all[i]);
    free(jobs->all);
    *jobs = (struct watched_jobs){ 0 };
}

bool job_request(struct job_fetcher *fetcher, const char *name, uint64_t incarnation,
                 struct watched_job *out)
{
    struct response response;
    Muster__Status status = MUSTER__STATUS__INIT;
    status.job = (char *)name;
    status.history = fetcher->history;
    status.with_ended = status.with_watched = true;
    status.with_stacks = fetcher->with_stacks;
    if (fetcher->no_daemon_reason || daemons_request_barriers(fetcher->socket, fetcher->scope, name,
                                                              &status, &response) != MUSTER_OK)
        return false;
    struct job_source *sources;
    const struct job_source *own = NULL;
    size_t count = job_sources_list(fetcher, &response, &sources);
    for (size_t i = 0; i < count; i++) {
        const Muster__WatchedJob *part = sources[i].part;
        bool is_newest =
            part->uid == geteuid() && (!own || part->incarnation > own->part->incarnation);
        if (sources[i].is_from_daemon &&
            (incarnation ? part->incarnation == incarnation : is_newest))
            own = &sources[i];
    }
    bool is_found = own != NULL;
    if (is_found)
        *out = job_load(fetcher, own, sources, count);
    free(sources);
    response_free(&response);
    return is_found;
}
