/* Looks at a watched job more than once: to tell a pause from a step, and to get its stacks. */
#include "cli/lib/diagnosis.h"

#define LOOK_EVERY_NS (30 * NS_PER_MS)
#define SETTLE_NS (120 * NS_PER_MS) /* As a hang starts, the other ranks still move up to it. */
#define OBSERVE_TIMEOUT_NS (SETTLE_NS + 2 * DIAGNOSIS_PAUSE_NS)
#define STACKS_TIMEOUT_NS (400 * NS_PER_MS)
#define CULPRITS_STACKS_TIMEOUT_NS (6 * NS_PER_S)

bool job_refresh(struct job_fetcher *fetcher, struct watched_job *job)
{
    struct watched_job fresh;
    if (!job_request(fetcher, job->name, job->incarnation, &fresh))
        return false;
    job_free(job);
    *job = fresh;
    return true;
}

enum job_state job_state_of(const struct watched_job *job)
{
    struct diagnosis diagnosis = diagnosis_of(job);
    diagnosis_free(&diagnosis);
    return diagnosis.state;
}

/* Changes whenever a rank moves. */
static uint64_t job_progress(const struct watched_job *job)
{
    uint64_t progress = 0;
    for (rank_id rank = 0; rank < job->size; rank++) {
        const Muster__WatchedRank *log = job->ranks[rank].log;
        progress += log && log->transfer ? log->transfer->time_ns : 0;
        for (size_t i = 0; log && i < log->n_groups; i++)
            progress += log->groups[i]->started + log->groups[i]->finished;
    }
    return progress;
}

static bool has_just_moved(const struct watched_job *job)
{
    struct diagnosis diagnosis = diagnosis_of(job);
    diagnosis_free(&diagnosis);
    return diagnosis.state == JOB_RUNNING && diagnosis.still_ns < DIAGNOSIS_PAUSE_NS;
}

void job_observe(struct job_fetcher *fetcher, struct watched_job *job)
{
    uint64_t start_ns = clock_monotonic_ns(), progress = 0;
    for (uint64_t watched_ns = 0; has_just_moved(job) && watched_ns < OBSERVE_TIMEOUT_NS;
         watched_ns = clock_monotonic_ns() - start_ns) {
        if (watched_ns >= SETTLE_NS && job_progress(job) != progress)
            return;
        progress = job_progress(job);
        clock_sleep(LOOK_EVERY_NS);
        if (!job_refresh(fetcher, job))
            return;
    }
}

/* Python's stack says where a rank is, so then the native one need not be awaited. A stack from
 * before the asking may be of another line. */
static bool is_placed(const struct job_rank *rank, uint64_t asked_ns)
{
    const Muster__Stack *python = rank_stack(rank->log, MUSTER__STACK__KIND__PYTHON);
    return !rank->log->stacks_are_due || (*python->frames && python->taken_ns >= asked_ns);
}

static bool awaits_stacks(const struct watched_job *job, uint64_t asked_ns, uint64_t waited_ns)
{
    struct diagnosis diagnosis = diagnosis_of(job);
    bool awaits = false, has_culprits = !rank_set_is_empty(&diagnosis.culprits);
    for (rank_id rank = 0; rank < job->size && diagnosis.state >= JOB_QUIET; rank++) {
        const struct job_rank *own = &job->ranks[rank];
        if (!own->log)
            continue;
        if (waited_ns < STACKS_TIMEOUT_NS)
            awaits |= own->log->stacks_are_due;
        else if (waited_ns < CULPRITS_STACKS_TIMEOUT_NS &&
                 (!has_culprits || rank_set_has(&diagnosis.culprits, rank)))
            awaits |= !is_placed(own, asked_ns);
    }
    diagnosis_free(&diagnosis);
    return awaits;
}

void job_get_stacks(struct job_fetcher *fetcher, struct watched_job *job,
                    bool (*pause)(void *context), void *context)
{
    uint64_t start_ns = clock_monotonic_ns();
    fetcher->with_stacks = true;
    bool is_there = job_refresh(fetcher, job);
    fetcher->with_stacks = false;
    uint64_t asked_ns = job->hosts->part->described_ns;
    while (is_there && awaits_stacks(job, asked_ns, clock_monotonic_ns() - start_ns) &&
           (!pause || pause(context))) {
        clock_sleep(LOOK_EVERY_NS);
        is_there = job_refresh(fetcher, job);
    }
}
