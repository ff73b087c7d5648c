/* A watched job's diagnosis as JSON. docs/reference/watching.md lists the fields. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/lib/analysis.h"
#include "cli/lib/diagnosis.h"

static json_t *set_json(const struct rank_set *ranks)
{
    json_t *list = json_array();
    RANK_SET_FOR_EACH (rank, ranks)
        json_array_append_new(list, json_integer(rank));
    return list;
}

static json_t *group_json(const struct job_group *group)
{
    if (!group)
        return json_null();
    json_t *object = json_object();
    object_set(object, "id", wide_json(group->id));
    object_set_text(object, "name", group->name);
    object_set_number(object, "size", group->size);
    object_set(object, "ranks", set_json(&group->ranks));
    return object;
}

/* Adds the call's fields to the object, and returns the object. */
static json_t *with_call(json_t *object, const struct call *call)
{
    object_set_text(object, "label", call->site->label);
    object_set(object, "count", number_or_null_json(call->count, call->count));
    object_set_text(object, "file", call->site->file);
    object_set(object, "line", number_or_null_json(*call->site->file, call->site->line));
    return object;
}

static json_t *wait_json(const struct watched_job *job, const struct job_wait *wait)
{
    static const char *const absences[] = { [ABSENT_UNSEEN] = "unseen",
                                            [ABSENT_NOT_ENTERED] = "not_entered",
                                            [ABSENT_ENQUEUED] = "enqueued",
                                            [ABSENT_HALTED] = "halted" };
    json_t *object = json_object(), *missing = json_array();
    RANK_SET_FOR_EACH (rank, &wait->missing)
        json_array_append_new(missing, json_pack("{s:i,s:s}", "rank", (int)rank, "state",
                                                 absences[wait_absence(job, wait, rank)]));
    object_set(object, "group", group_json(wait->group));
    object_set(object, "number", number_or_null_json(wait->group, wait->number));
    with_call(object, &wait->call);
    object_set(object, "since_ns", wide_json(wait->call.time_ns));
    object_set_number(object, "waited_ms", wait->waited_ns / NS_PER_MS);
    object_set(object, "waiting", set_json(&wait->waiting));
    object_set(object, "missing", missing);
    return object;
}

static json_t *mismatch_json(const struct mismatch *mismatch)
{
    if (!mismatch->group)
        return json_null();
    json_t *object = json_object(), *sides = json_array();
    for (const struct side *side = mismatch->sides; side < mismatch->sides + mismatch->count;
         side++)
        json_array_append_new(
            sides, with_call(json_pack("{s:o}", "ranks", set_json(&side->ranks)), &side->call));
    object_set(object, "group", group_json(mismatch->group));
    object_set_number(object, "number", mismatch->number);
    object_set(object, "sides", sides);
    return object;
}

static json_t *rank_json(const struct watched_job *job, rank_id rank)
{
    const Muster__WatchedRank *log = job->ranks[rank].log;
    json_t *object = json_object();
    object_set_number(object, "rank", rank);
    object_set_text(object, "host", log ? job->ranks[rank].host->part->host : "");
    object_set_text(object, "state", log ? rank_state_name(log->seat) : "unseen");
    object_set(object, "pid", log && log->seat->pid ? json_integer(log->seat->pid) : json_null());
    object_set_text(object, "how", log ? log->how : "");
    object_set_text(object, "place", rank_place(log).text);
    return object;
}

/* Frees the folds. */
static json_t *folds_json(struct folds folds)
{
    json_t *list = json_array();
    for (size_t i = 0; i < folds.count; i++)
        json_array_append_new(list, json_pack("{s:o,s:o}", "ranks", set_json(&folds.all[i].ranks),
                                              "text", text_json(folds.all[i].text)));
    folds_free(&folds);
    return list;
}

static void stacks_append(json_t *list, const struct watched_job *job, Muster__Stack__Kind kind)
{
    struct folds folds = stacks_fold(job, kind);
    for (size_t i = 0; i < folds.count; i++) {
        json_t *frames = json_array();
        for (char *rest = folds.all[i].text, *line; (line = strsep(&rest, "\n"));)
            if (*line)
                json_array_append_new(frames, text_json(line));
        json_array_append_new(
            list,
            json_pack("{s:o,s:s,s:o}", "ranks", set_json(&folds.all[i].ranks), "kind",
                      kind == MUSTER__STACK__KIND__PYTHON ? "python" : "native", "frames", frames));
    }
    folds_free(&folds);
}

json_t *diagnosis_json(const struct diagnosis *diagnosis)
{
    const struct watched_job *job = diagnosis->job;
    const struct first_to_go *first = &diagnosis->first;
    json_t *object = job_json(job), *waits = json_array(), *cycle = json_array(),
           *ranks = json_array(), *stacks = json_array();
    for (size_t i = 0; i < diagnosis->wait_count; i++)
        json_array_append_new(waits, wait_json(job, &diagnosis->waits[i]));
    for (size_t i = 0; i < diagnosis->cycle_length; i++)
        json_array_append_new(cycle, json_pack("{s:i,s:i}", "wait", (int)diagnosis->cycle[i].wait,
                                               "rank", (int)diagnosis->cycle[i].rank));
    for (rank_id rank = 0; rank < job->size; rank++)
        json_array_append_new(ranks, rank_json(job, rank));
    stacks_append(stacks, job, MUSTER__STACK__KIND__PYTHON);
    stacks_append(stacks, job, MUSTER__STACK__KIND__NATIVE);
    object_set_text(object, "state", job_state_name(diagnosis->state));
    object_set(object, "is_fully_watched", json_boolean(job_is_fully_watched(job)));
    object_set(object, "culprits", set_json(&diagnosis->culprits));
    object_set(object, "waits", waits);
    object_set(object, "cycle", cycle);
    object_set(object, "mismatch", mismatch_json(&diagnosis->mismatch));
    object_set(object, "first_to_go",
               number_or_null_json(first->stands_out && first->rank != NO_RANK, first->rank));
    object_set(object, "ranks", ranks);
    object_set(object, "stacks", stacks);
    object_set(object, "stack_errors", folds_json(stack_errors_fold(diagnosis)));
    object_set(object, "notices", folds_json(notices_fold(job)));
    return object;
}
