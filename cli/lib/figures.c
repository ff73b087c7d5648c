/* The figures of all barriers that a command shows, with one straggler verdict for each job, and
 * that verdict as text and JSON. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/lib/analysis.h"

#define STRAGGLERS_DESCRIBED 3

static rank_id *numbers_of(const Muster__Barrier *barrier)
{
    rank_id *numbers = allocate(barrier->n_seats, sizeof *numbers);
    for (rank_id rank = 0; rank < barrier->n_seats; rank++)
        numbers[rank] = barrier_rank_number(barrier, rank);
    return numbers;
}

static struct stragglers judge_alone(struct lateness *lateness)
{
    rank_id *numbers = numbers_of(lateness->timings.barrier);
    struct stragglers found = stragglers_find(&(struct straggler_table){ lateness, numbers }, 1);
    free(numbers);
    return found;
}

/* The rank that is in this process, or NO_RANK. Of several, it is `likely` or else the first. */
static rank_id process_find(const Muster__Barrier *barrier, uint64_t process, rank_id likely)
{
    if (process && likely < barrier->n_seats && barrier->seats[likely]->process == process)
        return likely;
    for (rank_id rank = 0; process && rank < barrier->n_seats; rank++)
        if (barrier->seats[rank]->process == process)
            return rank;
    return NO_RANK;
}

/* The job's number for each rank of the barrier, or NULL if that is not known. `whole` is the job's
 * largest barrier. A smaller one numbers its ranks from 0, so they are told by their processes. */
static rank_id *job_numbers_of(const Muster__Barrier *barrier, const Muster__Barrier *whole)
{
    rank_id *numbers = numbers_of(barrier);
    if (barrier == whole || barrier->is_watched)
        return numbers;
    struct rank_set taken = { 0 };
    for (rank_id rank = 0; rank < barrier->n_seats; rank++) {
        rank_id there = process_find(whole, barrier->seats[rank]->process, rank);
        if (there == NO_RANK || rank_set_has(&taken, there)) {
            free(numbers);
            return NULL;
        }
        rank_set_put(&taken, there, true);
        numbers[rank] = barrier_rank_number(whole, there);
    }
    return numbers;
}

static bool is_of_job(const Muster__Barrier *barrier, const Muster__Barrier *whole)
{
    return barrier->uid == whole->uid && strcmp(barrier->job, whole->job) == 0 &&
           family_admits(family_of(barrier->family, barrier->n_family),
                         family_of(whole->family, whole->n_family)) &&
           (!barrier->is_watched || !whole->is_watched ||
            barrier->incarnation == whole->incarnation);
}

/* Watched groups have the job's own numbers, and marks may have only a host's. */
static size_t claim_to_be_whole(const Muster__Barrier *barrier)
{
    return barrier->only_marks ? 0 : barrier->n_seats + (barrier->is_watched ? LIMIT_RANKS : 0);
}

/* Judges the job of `first` and of those after it, up to `end`. */
static void job_judge(struct job_figures *job, struct barrier_figures *first,
                      struct barrier_figures *end)
{
    const Muster__Barrier *whole = job->barrier = first->info->barrier;
    for (struct barrier_figures *own = first; own < end; own++) {
        const Muster__Barrier *barrier = own->info->barrier;
        if (own->job || !is_of_job(barrier, whole))
            continue;
        own->job = job;
        whole = claim_to_be_whole(barrier) > claim_to_be_whole(whole) ? barrier : whole;
    }
    struct straggler_table *tables = allocate((size_t)(end - first), sizeof *tables);
    for (struct barrier_figures *own = first; own < end; own++) {
        if (own->job != job)
            continue;
        rank_id *numbers = job_numbers_of(own->info->barrier, whole);
        if (numbers && own->generations.timings.rows)
            tables[job->joined_count++] = (struct straggler_table){ &own->generations, numbers };
        else
            free(numbers);
        own->is_joined = numbers && own->generations.timings.rows;
        if (!own->is_joined)
            own->at_generations = judge_alone(&own->generations);
        own->at_marks = judge_alone(&own->marks);
    }
    job->at_generations = stragglers_find(tables, job->joined_count);
    job->verdict = &job->at_generations;
    job->what = whole->is_watched ? "collectives" : "generations";
    for (struct barrier_figures *own = first; own < end && !job->verdict->is_judged; own++) {
        if (own->job == job && own->at_marks.is_judged) {
            job->verdict = &own->at_marks;
            job->what = "marks";
        }
    }
    for (size_t i = 0; i < job->joined_count; i++)
        free(tables[i].ranks);
    free(tables);
}

struct figures figures_of(const struct barrier_info *infos, size_t count)
{
    struct figures figures = { allocate(count, sizeof *figures.barriers), count,
                               allocate(count, sizeof *figures.jobs), 0 };
    for (size_t i = 0; i < count; i++) {
        struct barrier_figures *own = &figures.barriers[i];
        own->info = &infos[i];
        own->generations = lateness_of(timings_of_generations(infos[i].barrier));
        own->marks = lateness_of(timings_of_marks(infos[i].barrier, &own->generations.timings));
    }
    for (size_t i = 0; i < count; i++)
        if (!figures.barriers[i].job)
            job_judge(&figures.jobs[figures.job_count++], &figures.barriers[i],
                      figures.barriers + count);
    return figures;
}

void figures_free(struct figures *figures)
{
    for (size_t i = 0; i < figures->count; i++) {
        lateness_free(&figures->barriers[i].generations);
        lateness_free(&figures->barriers[i].marks);
        free(figures->barriers[i].at_generations.all);
        free(figures->barriers[i].at_marks.all);
    }
    for (size_t i = 0; i < figures->job_count; i++)
        free(figures->jobs[i].at_generations.all);
    free(figures->barriers);
    free(figures->jobs);
}

const struct stragglers *figures_own_verdict(const struct barrier_figures *figures)
{
    if (!figures->is_joined)
        return &figures->at_generations;
    return figures->job->joined_count == 1 ? &figures->job->at_generations : NULL;
}

/* Text and JSON */

static uint64_t interval_ns(const struct straggler *straggler)
{
    return straggler->elapsed_ns / straggler->late_count;
}

static struct string straggler_string(const struct straggler *straggler, bool with_place)
{
    struct string out = string_ranks(&straggler->ranks);
    if (straggler->is_whole_host)
        out = string_format("host %s (%s)", straggler->host, out.text);
    else if (*straggler->host)
        STRING_APPEND(&out, " on %s", straggler->host);
    STRING_APPEND(&out, " is about %s late ", string_duration(straggler->late_ns).text);
    if (with_place)
        STRING_APPEND(&out, "at %s ", straggler->barrier->name);
    if (straggler_is_late_in_each_step(straggler))
        STRING_APPEND(&out, "in each step of %s", string_duration(straggler->step_ns).text);
    else
        STRING_APPEND(&out, "once in %s", string_duration(interval_ns(straggler)).text);
    STRING_APPEND(&out, ", and cost the others %s (%s of the time)",
                  string_duration(straggler->cost_ns).text,
                  string_percent(straggler->cost_ns, straggler->elapsed_ns).text);
    return out;
}

struct string stragglers_summary(const struct stragglers *stragglers, const char *what,
                                 bool with_places)
{
    if (!stragglers->is_judged)
        return string_format("There are too few %s to tell whether a rank is slow.", what);
    if (!stragglers->count)
        return string_format("No rank stands out in these %s.", what);
    struct string out = string_format("Straggler%s: ", stragglers->count == 1 ? "" : "s");
    struct rank_set rest = { 0 };
    for (size_t i = 0; i < stragglers->count; i++) {
        if (i < STRAGGLERS_DESCRIBED)
            STRING_APPEND(&out, "%s%s", i ? "; " : "",
                          straggler_string(&stragglers->all[i], with_places).text);
        else
            RANK_SET_FOR_EACH (rank, &stragglers->all[i].ranks)
                rank_set_put(&rest, rank, true);
    }
    if (!rank_set_is_empty(&rest))
        STRING_APPEND(&out, "; also %s", string_ranks(&rest).text);
    STRING_APPEND(&out, ".");
    return out;
}

struct string job_figures_summary(const struct job_figures *job)
{
    return stragglers_summary(job->verdict, job->what,
                              job->verdict == &job->at_generations && job->joined_count > 1);
}

static json_t *straggler_json(const struct straggler *straggler)
{
    json_t *object = json_object(), *ranks = json_array();
    RANK_SET_FOR_EACH (rank, &straggler->ranks)
        json_array_append_new(ranks, json_integer(rank));
    object_set(object, "ranks", ranks);
    object_set_text(object, "host", straggler->host);
    object_set(object, "is_whole_host", json_boolean(straggler->is_whole_host));
    object_set_text(object, "barrier", straggler->barrier->name);
    object_set_number(object, "late_ns", straggler->late_ns);
    object_set_number(object, "step_ns", straggler->step_ns);
    object_set_number(object, "late_count", straggler->late_count);
    object_set_number(object, "step_count", straggler->step_count);
    object_set_number(object, "cost_ns", straggler->cost_ns);
    object_set(object, "share", json_real(straggler_share(straggler)));
    return object;
}

json_t *figures_jobs_json(const struct figures *figures)
{
    json_t *jobs = json_array();
    for (const struct job_figures *job = figures->jobs; job < figures->jobs + figures->job_count;
         job++) {
        json_t *object = json_object(), *stragglers = json_array();
        for (size_t i = 0; i < job->verdict->count; i++)
            json_array_append_new(stragglers, straggler_json(&job->verdict->all[i]));
        object_set_text(object, "job", job->barrier->job);
        object_set_number(object, "uid", job->barrier->uid);
        object_set_text(object, "basis", job->what);
        object_set(object, "is_judged", json_boolean(job->verdict->is_judged));
        object_set(object, "stragglers", stragglers);
        object_set_text(object, "text", job_figures_summary(job).text);
        json_array_append_new(jobs, object);
    }
    return jobs;
}
