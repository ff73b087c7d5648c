/* Gathers the ranks that have the same stack, notice or error, so that each is shown once. */
#include <stdlib.h>
#include <string.h>

#include "cli/lib/diagnosis.h"
#include "cli/lib/exec.h"

void folds_add(struct folds *folds, rank_id rank, const char *text, size_t length)
{
    size_t i = 0;
    if (!length)
        return;
    while (i < folds->count &&
           (strncmp(folds->all[i].text, text, length) != 0 || folds->all[i].text[length]))
        i++;
    if (i == folds->count) {
        folds->all = reallocate(folds->all, ++folds->count, sizeof *folds->all);
        folds->all[i] = (struct fold){ .text = allocated(strndup(text, length)) };
    }
    rank_set_put(&folds->all[i].ranks, rank, true);
}

void folds_free(struct folds *folds)
{
    for (size_t i = 0; i < folds->count; i++)
        free(folds->all[i].text);
    free(folds->all);
}

const Muster__Stack *rank_stack(const Muster__WatchedRank *rank, Muster__Stack__Kind kind)
{
    static const Muster__Stack none = MUSTER__STACK__INIT;
    for (size_t i = 0; rank && i < rank->n_stacks; i++)
        if (rank->stacks[i]->kind == kind)
            return rank->stacks[i];
    return &none;
}

const char *rank_frames(const Muster__WatchedRank *rank)
{
    const char *python = rank_stack(rank, MUSTER__STACK__KIND__PYTHON)->frames;
    return *python ? python : rank_stack(rank, MUSTER__STACK__KIND__NATIVE)->frames;
}

struct string rank_place(const Muster__WatchedRank *rank)
{
    const char *line = frames_own_line(rank_frames(rank));
    struct string place = string_format("%s", line ? line : "");
    first_line(place.text);
    return place;
}

struct folds stacks_fold(const struct watched_job *job, Muster__Stack__Kind kind)
{
    struct folds folds = { 0 };
    for (rank_id rank = 0; rank < job->size; rank++) {
        const char *frames = rank_stack(job->ranks[rank].log, kind)->frames;
        folds_add(&folds, rank, frames, strlen(frames));
    }
    return folds;
}

struct folds notices_fold(const struct watched_job *job)
{
    struct folds folds = { 0 };
    for (rank_id rank = 0; rank < job->size; rank++) {
        const Muster__WatchedRank *log = job->ranks[rank].log;
        for (size_t i = 0; log && i < log->n_notices; i++)
            folds_add(&folds, rank, log->notices[i], strlen(log->notices[i]));
    }
    return folds;
}

struct folds stack_errors_fold(const struct diagnosis *diagnosis)
{
    const struct watched_job *job = diagnosis->job;
    struct folds folds = { 0 };
    for (rank_id rank = 0; rank < job->size && diagnosis->state >= JOB_QUIET; rank++) {
        const Muster__WatchedRank *log = job->ranks[rank].log;
        if (!log)
            continue;
        for (size_t i = 0; i < log->n_stacks; i++)
            folds_add(&folds, rank, log->stacks[i]->error, strlen(log->stacks[i]->error));
        if (*rank_frames(log) || rank_is_gone(log) || !job->ranks[rank].host->is_open)
            continue;
        const char *reason = !log->has_monitor
                                 ? "only muster exec takes stacks, and none is connected"
                             : log->stacks_are_due ? "it is still being taken; ask again"
                                                   : "";
        folds_add(&folds, rank, reason, strlen(reason));
    }
    return folds;
}
