#include <stdio.h>

#include "common/shm/shm.h"

/* The verdict word: the code, the proposer of the cause, and the proposer of the scene plus one. */
#define CAUSE_SHIFT 8
#define SCENE_SHIFT 20
#define CODE_MASK 0xffU
#define PROPOSER_MASK 0xfffU

static uint32_t word_load(const struct segment *s)
{
    /* Pairs with word_swap(): the proposals that the word points to are visible. */
    return __atomic_load_n(&s->header->verdict, __ATOMIC_ACQUIRE);
}

static bool word_swap(const struct segment *s, uint32_t from, uint32_t to)
{
    /* Publishes this proposer's area, for word_load() and verdict_is_set(). */
    if (!__atomic_compare_exchange_n(&s->header->verdict, &from, to, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE))
        return false;
    for (uint32_t channel = 0; channel < s->shape.channels; channel++) {
        futex_wake_sleepers(&s->sleepers[channel].futex[0]);
        futex_wake_sleepers(&s->sleepers[channel].futex[1]);
    }
    futex_wake_sleepers(&s->header->mark_bell);
    return true;
}

void verdict_abort(const struct segment *s, uint32_t proposer, const char *reason)
{
    if (word_load(s))
        return;
    struct segment_cause *cause = &s->proposal[proposer].cause;
    snprintf(cause->reason, sizeof cause->reason, "%s", reason);
    word_swap(s, 0, MUSTER_E_ABORTED | proposer << CAUSE_SHIFT);
}

static void scene_complete(const struct segment *s, muster_code code, struct segment_scene *scene)
{
    struct segment_profile witness;
    observe_profile(s, scene->witness, &witness);
    scene->timeout_ms = scene->timeout_ms ? scene->timeout_ms : witness.timeout_ms;
    scene->gone = (struct rank_set){ 0 };

    for (uint32_t rank = 0; rank < s->shape.ranks; rank++)
        if (rank_set_has(&scene->missing, rank) &&
            observe_seat(s, rank) == (code == MUSTER_E_LEFT ? SEAT_LEFT : SEAT_DEAD))
            rank_set_add(&scene->gone, rank);

    struct rank_set blameless = observe_joining(s);
    RANK_SET_FOR_EACH (rank, &blameless)
        rank_set_remove(&scene->missing, rank);
}

/* Adds the ranks of other hosts. The envoy's own scene comes with them. */
static void scene_complete_abroad(const struct segment *s, uint32_t proposer, muster_code code,
                                  struct segment_scene *scene)
{
    if (scene->witness == abroad_envoy(&s->shape))
        return;
    scene_complete(s, code, scene);
    struct job_set missing = abroad_missing(s, scene->generation);
    for (uint32_t seat = 0; seat < abroad_envoy(&s->shape); seat++) {
        uint32_t rank = abroad_job_rank(s, seat);
        if (rank < LIMIT_JOB_RANKS)
            job_set_put(&missing, rank, rank_set_has(&scene->missing, seat));
    }
    s->job_missing[proposer] = missing;
}

void verdict_propose(const struct segment *s, uint32_t proposer, muster_code code,
                     const struct segment_scene *scene)
{
    /* The word changes at most twice, so a second try meets an abort and a third a whole verdict.
     */
    for (int tries = 0; tries < 2; tries++) {
        uint32_t word = word_load(s);
        if (word >> SCENE_SHIFT)
            return;
        struct segment_scene whole = *scene;
        if (s->abroad)
            scene_complete_abroad(s, proposer, code, &whole);
        else
            scene_complete(s, code, &whole);
        s->proposal[proposer].scene = whole;
        uint32_t cause = word ? word : (uint32_t)code | proposer << CAUSE_SHIFT;
        if (word_swap(s, word, cause | (proposer + 1) << SCENE_SHIFT))
            return;
    }
}

void verdict_collect(const struct segment *s, uint32_t proposer)
{
    for (uint32_t rank = 0; rank < s->shape.ranks; rank++) {
        /* Pairs with the release store in the agents' complaint_end(). */
        uint32_t complaint = __atomic_load_n(&s->pulse[rank].complaint, __ATOMIC_ACQUIRE);
        muster_code code = (muster_code)(complaint & CODE_MASK);
        struct segment_scene scene = { .channel = complaint >> 8, .witness = rank };
        /* BROKEN only echoes another's complaint or an abort. It can give a scene, but no cause. */
        if (code == MUSTER_OK || scene.channel >= s->shape.channels ||
            (code == MUSTER_E_BROKEN && !word_load(s)))
            continue;
        const struct muster_wire_record *record = segment_record(s, scene.channel, rank);
        scene.generation = record->failed_at;
        scene.timeout_ms = record->failed_after_ms;
        for (size_t i = 0; i < MUSTER_WIRE_SET_WORDS; i++)
            scene.missing.word[i] = record->missing[i];
        verdict_propose(s, proposer, code, &scene);
        return;
    }
}

static void scene_of_now(const struct segment *s, struct verdict *out)
{
    struct snapshot here;
    struct job_snapshot now;
    observe_snapshot(s, 0, &here);
    abroad_snapshot(s, &here, &now, NULL);
    bool someone_waits = !now.is_complete && now.generation >= s->shape.first_generation;
    out->scene.generation = now.generation + !someone_waits;
    if (someone_waits)
        out->missing = now.missing;
}

static void scene_read(const struct segment *s, uint32_t proposer, struct verdict *out)
{
    struct segment_scene *scene = &out->scene;
    struct rank_set all = rank_set_full(s->shape.ranks);
    *scene = s->proposal[proposer].scene;
    for (size_t i = 0; i < MUSTER_WIRE_SET_WORDS; i++) {
        scene->missing.word[i] &= all.word[i];
        scene->gone.word[i] &= all.word[i];
    }
    scene->channel %= s->shape.channels;
    scene->witness %= s->shape.ranks;
    if (!s->abroad)
        out->missing = abroad_job_set(s, &scene->missing);
    for (uint32_t rank = 0; rank < s->shape.job_ranks; rank++)
        job_set_put(&out->missing, rank, job_set_has(&s->job_missing[proposer], rank));
}

static bool code_is_verdict(muster_code code)
{
    return (code >= MUSTER_E_TIMEOUT && code <= MUSTER_E_INVALID) || code == MUSTER_E_GPU;
}

bool verdict_read(const struct segment *s, struct verdict *out)
{
    uint32_t word = word_load(s);
    if (!word)
        return false;
    uint32_t cause = (word >> CAUSE_SHIFT) & PROPOSER_MASK;
    uint32_t scene = word >> SCENE_SHIFT;

    *out = (struct verdict){ .code = (muster_code)(word & CODE_MASK), .proposer = cause };
    if (!code_is_verdict(out->code) || cause > verdict_daemon(s) || scene > verdict_daemon(s) + 1) {
        *out = (struct verdict){ .code = MUSTER_E_BROKEN };
        scene = 0;
    }
    if (out->code == MUSTER_E_ABORTED)
        out->cause = s->proposal[cause].cause;
    out->cause.reason[LIMIT_REASON] = '\0';

    out->is_settled = scene != 0;
    if (out->is_settled)
        scene_read(s, scene - 1, out);
    else
        scene_of_now(s, out);
    return true;
}
