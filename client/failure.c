/* How a rank reaches a verdict, and the error line that tells its caller. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "client/binding.h"
#include "client/client.h"
#include "common/util/text.h"

void failure_collect(struct member *m)
{
    pthread_mutex_lock(&m->proposal_lock);
    verdict_collect(&m->segment, m->settings.seat);
    pthread_mutex_unlock(&m->proposal_lock);
}

static muster_code verdict_report(const struct member *m, struct verdict *verdict)
{
    char text[VERDICT_TEXT_SIZE];
    if (!verdict_read(&m->segment, verdict))
        return MUSTER_OK;
    return error_set(verdict->code, "%s",
                     verdict_text(&m->segment, verdict, m->settings.job, m->settings.name, text));
}

muster_code failure_give_up(muster_barrier *b, muster_code cause, uint64_t generation,
                            const struct seat_set *missing)
{
    struct member *m = b->member;
    struct failure_info failure = { .generation = generation,
                                    .timeout_ms = handle_timeout_ms(b),
                                    .channel = b->channel,
                                    .reporter = m->settings.seat,
                                    .missing = *missing };
    b->phase = PHASE_FAILED;
    /* Collect first: if an agent gave up earlier, its device error is the real cause. */
    pthread_mutex_lock(&m->proposal_lock);
    verdict_collect(&m->segment, m->settings.seat);
    verdict_propose(&m->segment, m->settings.seat, cause, &failure);
    pthread_mutex_unlock(&m->proposal_lock);

    struct verdict verdict;
    muster_code code = verdict_report(m, &verdict);
    if (code != MUSTER_OK)
        return code;
    return error_set(MUSTER_E_BROKEN, "%s/%s broke, and a rank has overwritten the verdict",
                     m->settings.job, m->settings.name);
}

muster_code muster_verdict(muster_barrier *barrier, uint64_t *generation, int32_t *missing,
                           size_t room, size_t *count)
{
    struct verdict verdict;
    bool is_broken = false;
    muster_code code = handle_check(barrier);
    if (code == MUSTER_OK) {
        failure_collect(barrier->member);
        code = verdict_report(barrier->member, &verdict);
        is_broken = code != MUSTER_OK;
    }
    size_t found = 0;
    if (is_broken) {
        RANK_SET_FOR_EACH (rank, &verdict.missing) {
            if (missing && found < room)
                missing[found] = (int32_t)rank;
            found++;
        }
    }
    if (generation)
        *generation = is_broken ? verdict.failure.generation : 0;
    if (count)
        *count = found;
    return code;
}

muster_code muster_check(muster_barrier *barrier)
{
    return muster_verdict(barrier, NULL, NULL, 0, NULL);
}

muster_code muster_abort(muster_barrier *barrier, const char *reason)
{
    muster_code code = handle_check(barrier);
    if (code != MUSTER_OK)
        return code;
    /* A long reason is cut: refusing it would leave the others waiting. */
    struct member *m = barrier->member;
    pthread_mutex_lock(&m->proposal_lock);
    verdict_collect(&m->segment, m->settings.seat);
    verdict_abort(&m->segment, m->settings.seat, reason ? reason : "");
    pthread_mutex_unlock(&m->proposal_lock);
    return MUSTER_OK;
}

void binding_give_reason(muster_barrier *b, const char *reason)
{
    if (handle_check(b) != MUSTER_OK)
        return;
    struct member *m = b->member;
    struct failure_cause *cause = &m->segment.proposal[m->settings.seat].cause;
    /* An existing verdict may point to this text, so then it must not change. Otherwise the close
     * or the death of this rank publishes the text, for observe_bad_end(). */
    pthread_mutex_lock(&m->proposal_lock);
    if (!verdict_is_set(&m->segment))
        snprintf(cause->reason, sizeof cause->reason, "%s", reason);
    pthread_mutex_unlock(&m->proposal_lock);
}

static _Thread_local char last_error[VERDICT_TEXT_SIZE];

void error_say(const char *format, ...)
{
    char raw[sizeof last_error];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    text_escape(raw, last_error, sizeof last_error);
}

static const char *const c_terms[TERMS] = {
    [TERM_ARRIVE] = "muster_arrive()",
    [TERM_AWAIT] = "muster_await()",
    [TERM_STREAM_AWAIT] = "muster_gpu_await()",
    [TERM_HOST_OPEN] = "muster_open()",
    [TERM_GPU_OPEN] = "muster_gpu_open()",
    [TERM_ANY_RANK] = "MUSTER_ANY_RANK",
    [TERM_RANK] = "the rank in the options",
    [TERM_RANK_AND_RANKS] = "rank and ranks in the options",
    [TERM_THIS_HOST] = ADVICE_THIS_HOST_OPTION,
};

/* Relaxed: the array that it points to is constant. */
static const char *const *binding_terms = c_terms;

void binding_set_terms(const char *const terms[TERMS])
{
    __atomic_store_n(&binding_terms, terms, __ATOMIC_RELAXED);
}

const char *error_term(enum term term)
{
    const char *own = __atomic_load_n(&binding_terms, __ATOMIC_RELAXED)[term];
    return own ? own : c_terms[term];
}

void error_say_exhausted(const char *action, int number)
{
    char text[128];
    error_say("cannot %s: %s; %s", action, strerror_r(number, text, sizeof text),
              number == EMFILE ? "close barriers, or raise 'ulimit -n'"
                               : "free some, or raise this process's limits (see 'ulimit -a')");
}

const char *muster_last_error(void)
{
    return last_error;
}

const char *muster_code_name(muster_code code)
{
    return code_name(code);
}

const char *muster_mode_name(muster_mode mode)
{
    return mode_name(mode);
}

const char *muster_version(void)
{
    return MUSTER_VERSION;
}
