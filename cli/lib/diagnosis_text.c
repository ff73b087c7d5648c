/* A watched job's diagnosis in words: one line with the cause, then what shows it, where the ranks
 * are, and last what could not be seen. */
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <sys/param.h>

#include "cli/lib/diagnosis.h"
#include "cli/lib/exec.h"

/* Limits without --all. */
#define ITEMS_SHOWN 4 /* Of any list. */
#define FRAMES_SHOWN 10
#define NATIVE_FRAMES_SHOWN 4 /* Below Python's stack. */

struct text {
    const struct diagnosis *diagnosis;
    const struct watched_job *job;
    bool lists_all;
    json_t *lines;
};

__attribute__((format(printf, 2, 3))) static void say(struct text *text, const char *format, ...)
{
    char line[PRINT_LINE_SIZE], escaped[PRINT_LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    json_array_append_new(text->lines, json_string(text_escape(line, escaped, sizeof escaped)));
}

/* Whether to show item `index` of `count`. In place of the first that is not, says how many are
 * left. */
static bool is_shown(struct text *text, size_t index, size_t count, const char *what)
{
    if (text->lists_all || index < ITEMS_SHOWN || count == ITEMS_SHOWN + 1)
        return true;
    say(text, "  and %zu more %s, which muster why --all shows", count - index, what);
    return false;
}

/* Phrases */

static const char *by_count(const struct rank_set *ranks, const char *one, const char *more)
{
    return rank_set_count(ranks) == 1 ? one : more;
}

/* As in: all_reduce float32 (count 1024) at train.py:30 */
static struct string call_string(const struct call *call)
{
    const Muster__Site *site = call->site;
    struct string out = string_format("%s", *site->label ? site->label : "an unknown call");
    if (call->count)
        STRING_APPEND(&out, " (count %" PRIu64 ")", call->count);
    if (*site->file)
        STRING_APPEND(&out, " at %s:%u", site->file, site->line);
    return out;
}

/* As in: number 42 of group "row" (ranks 0-3) */
static struct string number_string(const struct job_group *group, uint64_t number)
{
    struct string out = string_format("number %" PRIu64 " of ", number);
    uint32_t unknown = group->size - rank_set_count(&group->ranks);
    if (*group->name)
        STRING_APPEND(&out, "group \"%s\"", group->name);
    else
        STRING_APPEND(&out, "group %" PRIx64, group->id);
    STRING_APPEND(&out, " (%s", string_ranks(&group->ranks).text);
    if (unknown)
        STRING_APPEND(&out, " and %u unknown", unknown);
    STRING_APPEND(&out, ")");
    return out;
}

static struct string wait_string(const struct job_wait *wait)
{
    struct string out = call_string(&wait->call);
    if (wait->group)
        STRING_APPEND(&out, ", %s", number_string(wait->group, wait->number).text);
    return out;
}

static struct string how_string(const Muster__WatchedRank *rank)
{
    if (*rank->how)
        return string_format("with %s", rank->how);
    return string_format("%s", rank->ended_badly ? "killed or crashed" : "without an error");
}

/* The first line */

/* The culprits, with their line if they all have the same. */
static struct string culprits_string(const struct text *text)
{
    const struct rank_set *culprits = &text->diagnosis->culprits;
    struct string out = job_ranks_string(text->job, culprits);
    struct string place = rank_place(text->job->ranks[rank_set_next(culprits, 0)].log);
    RANK_SET_FOR_EACH (rank, culprits)
        if (strcmp(place.text, rank_place(text->job->ranks[rank].log).text) != 0)
            return out;
    if (*place.text)
        STRING_APPEND(&out, ", in %s", place.text);
    return out;
}

static bool cycle_is_cause(const struct diagnosis *diagnosis)
{
    return diagnosis->cycle_length && rank_set_has(&diagnosis->culprits, diagnosis->cycle->rank);
}

static struct string first_string(const struct text *text)
{
    const struct first_to_go *first = &text->diagnosis->first;
    return string_format("%s went %s, %s", job_ranks_string(text->job, &first->ranks).text,
                         first->stands_out ? "first" : "at the same time",
                         how_string(text->job->ranks[first->rank].log).text);
}

static void wait_headline_say(struct text *text)
{
    const struct diagnosis *diagnosis = text->diagnosis;
    const struct watched_job *job = text->job;
    const char *verb = job->ended_ns                     ? "ended in a wait"
                       : !job->is_open                   ? "was stuck when musterd last saw it"
                       : diagnosis->state == JOB_WAITING ? "waits"
                                                         : "is stuck";
    if (cycle_is_cause(diagnosis))
        say(text, "Job %s %s: %s %s in a cycle.", job->name, verb,
            job_ranks_string(job, &diagnosis->culprits).text,
            by_count(&diagnosis->culprits, "is", "are"));
    else if (!rank_set_is_empty(&diagnosis->culprits))
        say(text, "Job %s %s because of %s.", job->name, verb, culprits_string(text).text);
    else
        say(text, "Job %s %s, and no rank is known to be missing.", job->name, verb);
}

static void well_headline_say(struct text *text)
{
    const struct watched_job *job = text->job;
    const char *state = job->is_open    ? "is running"
                        : job->ended_ns ? "has ended"
                                        : "ran when musterd last saw it";
    if (!job->group_count)
        say(text, "Job %s %s, but none of its collectives has been seen.", job->name, state);
    else if (!job_is_fully_watched(job))
        say(text, "Job %s %s, as far as can be seen, but not all of it is watched.", job->name,
            state);
    else
        say(text, "Job %s %s, and no collective of its %u rank%s %s stuck.", job->name, state,
            job->size, job->size == 1 ? "" : "s", job->is_open ? "is" : "was");
}

static void headline_say(struct text *text)
{
    const struct diagnosis *diagnosis = text->diagnosis;
    const struct watched_job *job = text->job;
    if (diagnosis->is_by_call_order)
        say(text, "Job %s is out of step: %s made another call than in earlier steps.", job->name,
            job_ranks_string(job, &diagnosis->culprits).text);
    else if (diagnosis->state == JOB_MISMATCH && diagnosis->mismatch.is_tie)
        say(text, "Job %s is out of step: its ranks made different calls, and none has a majority.",
            job->name);
    else if (diagnosis->state == JOB_MISMATCH)
        say(text, "Job %s is out of step: %s made another call than the rest.", job->name,
            job_ranks_string(job, &diagnosis->culprits).text);
    else if (diagnosis->first_is_cause ||
             (diagnosis->state == JOB_FAILED && !diagnosis->wait_count))
        say(text, "Job %s %s: %s.", job->name, job->ended_ns ? "ended badly" : "is failing",
            first_string(text).text);
    else if (diagnosis->wait_count)
        wait_headline_say(text);
    else if (diagnosis->state == JOB_QUIET)
        say(text, "Job %s has not moved for %s, but no rank is known to wait for another.",
            job->name, string_duration(diagnosis->still_ns).text);
    else
        well_headline_say(text);
}

/* What shows it */

static void mismatch_say(struct text *text)
{
    const struct mismatch *mismatch = &text->diagnosis->mismatch;
    say(text, "  %s at %s:",
        text->diagnosis->state == JOB_MISMATCH ? "The calls first differ"
                                               : "It went on, but the calls differed",
        number_string(mismatch->group, mismatch->number).text);
    for (size_t i = 0; i < mismatch->count && is_shown(text, i, mismatch->count, "calls"); i++) {
        const struct side *side =
            &mismatch->sides[mismatch->is_tie ? i : (i + 1) % mismatch->count];
        say(text, "    %s called %s", job_ranks_string(text->job, &side->ranks).text,
            call_string(&side->call).text);
    }
}

static void missing_say(struct text *text, const struct job_wait *wait)
{
    static const char *const phrases[ABSENCES][2] = {
        [ABSENT_UNSEEN] = { "is not watched there, and may be missing",
                            "are not watched there, and may be missing" },
        [ABSENT_NOT_ENTERED] = { "has not entered it", "have not entered it" },
        [ABSENT_ENQUEUED] = { "has enqueued it, but its GPU has not got there",
                              "have enqueued it, but their GPUs have not got there" },
        [ABSENT_HALTED] = { "has entered it, but does not run", "have entered it, but do not run" },
    };
    struct rank_set by_absence[ABSENCES][2] = { 0 };
    RANK_SET_FOR_EACH (rank, &wait->missing)
        rank_set_put(&by_absence[wait_absence(text->job, wait, rank)]
                                [rank_set_has(&text->diagnosis->waiting, rank)],
                     rank, true);
    for (size_t absence = 0; absence < ABSENCES; absence++) {
        for (size_t waits = 0; waits < 2; waits++) {
            const struct rank_set *ranks = &by_absence[absence][waits];
            if (!rank_set_is_empty(ranks))
                say(text, "    %s %s%s", job_ranks_string(text->job, ranks).text,
                    by_count(ranks, phrases[absence][0], phrases[absence][1]),
                    waits ? by_count(ranks, ", and waits elsewhere", ", and wait elsewhere") : "");
        }
    }
}

static void wait_say(struct text *text, const struct job_wait *wait)
{
    const struct watched_job *job = text->job;
    struct string line = string_format(
        "%s %s %s", job_ranks_string(job, &wait->waiting).text,
        job->is_open ? by_count(&wait->waiting, "has waited", "have waited") : "waited",
        string_duration(wait->waited_ns).text);
    if (!wait->group)
        STRING_APPEND(&line, " for %s", job_ranks_string(job, &wait->missing).text);
    STRING_APPEND(&line, " in %s", wait_string(wait).text);
    if (wait->call.time_ns)
        STRING_APPEND(&line, ", since %s", string_time(wait->call.time_ns).text);
    say(text, "  %s", line.text);
    if (!wait->group)
        return;
    missing_say(text, wait);
    if (!rank_set_is_empty(&wait->missing))
        return;
    bool has_finisher = false;
    for (size_t i = 0; i < wait->group->count; i++)
        has_finisher |= wait->group->members[i].log->finished >= wait->number;
    if (wait->unknown)
        say(text, "    the unknown members are not watched there, and may be missing");
    else
        say(text, "    all have entered it, and %s it: look at the network or the GPUs",
            has_finisher ? "only some have finished" : "none has finished");
}

static bool wait_is_at_root(const struct diagnosis *diagnosis, const struct job_wait *wait)
{
    RANK_SET_FOR_EACH (rank, &wait->missing)
        if (rank_set_has(&diagnosis->culprits, rank))
            return true;
    return rank_set_is_empty(&wait->missing);
}

/* Of many waits, shows the start of the first chain, and those at a root. */
static void waits_say(struct text *text)
{
    const struct diagnosis *diagnosis = text->diagnosis;
    size_t shown = 0, left_out = 0;
    for (size_t i = 0; i < diagnosis->wait_count; i++) {
        const struct job_wait *wait = &diagnosis->waits[i];
        if (diagnosis->state == JOB_MISMATCH && wait->group == diagnosis->mismatch.group)
            continue;
        if (text->lists_all || diagnosis->wait_count <= ITEMS_SHOWN + 1 || i < ITEMS_SHOWN / 2 ||
            (shown < ITEMS_SHOWN && wait_is_at_root(diagnosis, wait))) {
            wait_say(text, wait);
            shown++;
        } else {
            left_out++;
        }
    }
    if (left_out)
        say(text, "  and %zu more waits, which muster why --all shows", left_out);
}

static void cycle_say(struct text *text)
{
    const struct diagnosis *diagnosis = text->diagnosis;
    size_t length = diagnosis->cycle_length;
    say(text, "  These waits form a cycle:");
    for (size_t i = 0; i < length && is_shown(text, i, length, "links"); i++) {
        const struct cycle_link *link = &diagnosis->cycle[i],
                                *next = &diagnosis->cycle[(i + 1) % length];
        say(text, "    %s waits for %s in %s", job_rank_string(text->job, link->rank).text,
            job_rank_string(text->job, next->rank).text,
            wait_string(&diagnosis->waits[next->wait]).text);
    }
}

/* Where the ranks are */

/* The newest thing that the rank is known to have done. */
static struct string last_call_string(const struct watched_job *job, rank_id rank)
{
    const Muster__WatchedRank *log = job->ranks[rank].log;
    const Muster__Transfer *transfer = log->transfer;
    struct string out = { "no call seen yet" };
    uint64_t newest_ns = 0;
    for (const struct job_group *group = job->groups; group < job->groups + job->group_count;
         group++) {
        const struct group_member *member = group_member_find(group, rank);
        bool is_enqueued = member && member->log->entered > member->log->started;
        uint64_t number = is_enqueued ? member->log->started + 1
                          : member    ? member->log->entered
                                      : 0;
        struct call call;
        if (!member || !member_call(job, member, number, &call) || call.time_ns < newest_ns)
            continue;
        newest_ns = call.time_ns;
        out = string_format("%s %s, %s", is_enqueued ? "its GPU has not got to" : "last call",
                            call_string(&call).text, number_string(group, number).text);
    }
    if (!transfer || transfer->time_ns < newest_ns)
        return out;
    struct call call = { .site = rank_site(log, transfer->site) };
    out = string_format("%s %s", transfer->is_under_way ? "blocked in" : "last call",
                        call_string(&call).text);
    if (transfer->peer >= 0)
        STRING_APPEND(&out, ", with %s", job_rank_string(job, (rank_id)transfer->peer).text);
    return out;
}

static struct string rank_state_string(const struct job_rank *rank)
{
    const Muster__WatchedRank *log = rank->log;
    if (rank_departure_ns(log))
        return string_format("%s at %s", log->failed_ns || log->ended_badly ? "failed" : "ended",
                             string_time(rank_departure_ns(log)).text);
    if (rank_is_gone(log))
        return string_format("ended");
    return string_format("%s",
                         log->seat->state == MUSTER__SEAT__STATE__STOPPED ? "stopped" : "running");
}

static void ranks_say(struct text *text, const struct rank_set *ranks)
{
    const struct watched_job *job = text->job;
    struct folds folds = { 0 };
    RANK_SET_FOR_EACH (rank, ranks) {
        if (!job->ranks[rank].log)
            continue;
        struct string line = rank_state_string(&job->ranks[rank]);
        STRING_APPEND(&line, "; %s", last_call_string(job, rank).text);
        folds_add(&folds, rank, line.text, strlen(line.text));
    }
    for (size_t i = 0; i < folds.count && is_shown(text, i, folds.count, "such lines"); i++) {
        const struct rank_set *own = &folds.all[i].ranks;
        struct string who = job_ranks_string(job, own);
        uint32_t pid = job->ranks[rank_set_next(own, 0)].log->seat->pid;
        if (rank_set_count(own) == 1 && pid)
            STRING_APPEND(&who, " (pid %u)", pid);
        say(text, "  %s: %s", who.text, folds.all[i].text);
    }
    folds_free(&folds);
}

static const char *line_after(const char *line)
{
    const char *end = strchrnul(line, '\n');
    return *end ? end + 1 : end;
}

/* Shows up to `most` frames: the innermost half of them, and the rest from the user's line on. */
static void frames_say(struct text *text, const char *frames, size_t most)
{
    const char *own = frames_own_line(frames);
    size_t shown = 0, left_out = 0;
    for (const char *line = frames; *line; line = line_after(line)) {
        if (shown >= most || (shown >= most / 2 && line < own && most >= FRAMES_SHOWN)) {
            left_out++;
            continue;
        }
        if (left_out)
            say(text, "      ... %zu more", left_out);
        say(text, "      %.*s", (int)MIN(strcspn(line, "\n"), FRAMES_SIZE), line);
        left_out = 0;
        shown++;
    }
    if (left_out && most >= FRAMES_SHOWN)
        say(text, "      ... %zu more", left_out);
}

static void place_say(struct text *text, const struct rank_set *ranks, const char *end)
{
    const struct job_rank *first = &text->job->ranks[rank_set_next(ranks, 0)];
    bool is_there = first->host->is_open && !rank_is_gone(first->log);
    say(text, "  %s %s in %s%s", job_ranks_string(text->job, ranks).text,
        is_there ? by_count(ranks, "is", "are") : by_count(ranks, "was", "were"),
        rank_place(first->log).text, end);
}

/* The culprits get their stacks, and the others one line for each place. */
static void stacks_say(struct text *text)
{
    const struct watched_job *job = text->job;
    struct folds stacks = { 0 }, places = { 0 };
    for (rank_id rank = 0; rank < job->size; rank++) {
        const char *frames = rank_frames(job->ranks[rank].log);
        struct string place = rank_place(job->ranks[rank].log);
        if (rank_set_has(&text->diagnosis->culprits, rank))
            folds_add(&stacks, rank, frames, (size_t)(frames_first_thread_end(frames) - frames));
        else
            folds_add(&places, rank, place.text, strlen(place.text));
    }
    for (size_t i = 0; i < stacks.count && is_shown(text, i, stacks.count, "stacks"); i++) {
        rank_id rank = rank_set_next(&stacks.all[i].ranks, 0);
        const char *native = rank_stack(job->ranks[rank].log, MUSTER__STACK__KIND__NATIVE)->frames;
        place_say(text, &stacks.all[i].ranks, ":");
        frames_say(text, stacks.all[i].text, FRAMES_SHOWN);
        if (*native && native != rank_frames(job->ranks[rank].log)) {
            say(text, "    innermost native frames of rank %u:", rank);
            frames_say(text, native, NATIVE_FRAMES_SHOWN);
        }
    }
    for (size_t i = 0; i < places.count && is_shown(text, i, places.count, "places"); i++)
        place_say(text, &places.all[i].ranks, "");
    folds_free(&stacks);
    folds_free(&places);
}

static void all_stacks_say(struct text *text, Muster__Stack__Kind kind)
{
    struct folds folds = stacks_fold(text->job, kind);
    for (size_t i = 0; i < folds.count; i++) {
        say(text, "  %s stack of %s:", kind == MUSTER__STACK__KIND__PYTHON ? "Python's" : "Native",
            job_ranks_string(text->job, &folds.all[i].ranks).text);
        frames_say(text, folds.all[i].text, SIZE_MAX);
    }
    folds_free(&folds);
}

static bool has_unseen_ends(const struct watched_job *job)
{
    for (size_t i = 0; i < job->group_count; i++)
        if (job->groups[i].members->log->unseen_end > job->groups[i].members->log->finished)
            return true;
    return false;
}

static void whereabouts_say(struct text *text)
{
    const struct diagnosis *diagnosis = text->diagnosis;
    struct rank_set ranks = diagnosis->culprits;
    bool wants_all = text->lists_all || (rank_set_is_empty(&ranks) && !diagnosis->wait_count);
    for (rank_id rank = 0; rank < text->job->size && wants_all; rank++)
        rank_set_put(&ranks, rank, true);
    if (text->lists_all || (diagnosis->state != JOB_MISMATCH && !cycle_is_cause(diagnosis)))
        ranks_say(text, &ranks);
    if (diagnosis->state == JOB_QUIET && has_unseen_ends(text->job))
        say(text,
            "  The end of a collective is not seen here. If all ranks are still in their last "
            "call, look at the network or the GPUs.");
    if (text->lists_all) {
        all_stacks_say(text, MUSTER__STACK__KIND__PYTHON);
        all_stacks_say(text, MUSTER__STACK__KIND__NATIVE);
    } else {
        stacks_say(text);
    }
}

/* What could not be seen */

/* Frees the folds. */
static void folds_say(struct text *text, struct folds folds, const char *start)
{
    for (size_t i = 0; i < folds.count && is_shown(text, i, folds.count, "such lines"); i++)
        say(text, "  %s %s: %s", start, job_ranks_string(text->job, &folds.all[i].ranks).text,
            folds.all[i].text);
    folds_free(&folds);
}

json_t *diagnosis_explain(const struct diagnosis *diagnosis, bool lists_all)
{
    const struct watched_job *job = diagnosis->job;
    struct text text = { diagnosis, job, lists_all, allocated(json_array()) };
    headline_say(&text);
    if (diagnosis->mismatch.group)
        mismatch_say(&text);
    waits_say(&text);
    if (diagnosis->cycle_length)
        cycle_say(&text);
    if (diagnosis->first.rank != NO_RANK && !diagnosis->first_is_cause &&
        (diagnosis->wait_count || diagnosis->state == JOB_MISMATCH))
        say(&text, "  Then %s", first_string(&text).text);
    if (diagnosis->state >= JOB_QUIET)
        whereabouts_say(&text);
    folds_say(&text, stack_errors_fold(diagnosis), "A stack is missing for");
    folds_say(&text, notices_fold(job), "Not all is watched in");
    if (!rank_set_is_empty(&job->unseen))
        say(&text, "  %s", job_unseen_text(job).text);
    return text.lines;
}
