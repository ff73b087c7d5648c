/* The public calls that arrive, wait and cancel on the host. */
#include <errno.h>
#include <inttypes.h>

#include "client/client.h"

static void result_fill(const muster_barrier *b, muster_code code, muster_result *result)
{
    if (!result)
        return;
    *result = (muster_result){
        .generation = b->generation,
        .release = code == MUSTER_OK ? b->threshold : 0,
        .arrival = b->arrival,
        .waited_ns = b->arrived_ns ? clock_monotonic_ns() - b->arrived_ns : 0,
    };
    struct verdict verdict;
    if (code != MUSTER_OK && verdict_read(&b->member->segment, &verdict) && verdict.code == code)
        result->generation = verdict.failure.generation;
}

static muster_code result_none(muster_code code, muster_result *result)
{
    if (result)
        *result = (muster_result){ 0 };
    return code;
}

muster_code wait_whole(muster_barrier *b, const struct arrival_request *request,
                       muster_result *result)
{
    b->is_timed = result != NULL;
    nvtx_range_begin(b->member, request->tag.site);
    muster_code code = barrier_arrive(b, request, false);
    if (code == MUSTER_OK)
        code = barrier_await(b, BARRIER_NO_LIMIT);
    else if (b->phase != PHASE_ARRIVED)
        b->arrival = b->arrived_ns = 0;
    nvtx_range_end(b->member);
    result_fill(b, code, result);
    return code;
}

muster_code muster_wait_at(muster_barrier *barrier, const char *label, muster_result *result,
                           const char *file, int line)
{
    muster_code code = handle_enter(barrier);
    if (code != MUSTER_OK)
        return result_none(code, result);
    struct arrival_request arrival = { 0 };
    code = site_tag(&barrier->member->sites, label, file, line, &arrival.tag);
    return handle_leave(barrier, code == MUSTER_OK ? wait_whole(barrier, &arrival, result)
                                                   : result_none(code, result));
}

muster_code(muster_wait)(muster_barrier *barrier, const char *label, muster_result *result)
{
    return muster_wait_at(barrier, label, result, NULL, 0);
}

/* The same as muster_wait(): on a CPU, dropping release and acquire order would save nothing. */
muster_code muster_wait_relaxed(muster_barrier *barrier, const char *label, muster_result *result)
{
    return muster_wait_at(barrier, label, result, NULL, 0);
}

static muster_code arrive_split(muster_barrier *b, const char *label, bool drops,
                                muster_token *token, const char *file, int line)
{
    muster_code code = handle_enter(b);
    if (code != MUSTER_OK)
        return code;
    struct arrival_request arrival = { .drops = drops };
    code = site_tag(&b->member->sites, label, file, line, &arrival.tag);
    if (code == MUSTER_OK)
        code = barrier_arrive(b, &arrival, true);
    if (code == MUSTER_OK && token)
        *token = b->generation;
    return handle_leave(b, code);
}

muster_code muster_arrive_at(muster_barrier *barrier, const char *label, muster_token *token,
                             const char *file, int line)
{
    if (!token)
        return error_set_no_place("token");
    return arrive_split(barrier, label, false, token, file, line);
}

muster_code(muster_arrive)(muster_barrier *barrier, const char *label, muster_token *token)
{
    return muster_arrive_at(barrier, label, token, NULL, 0);
}

muster_code muster_arrive_and_drop(muster_barrier *barrier, const char *label)
{
    return arrive_split(barrier, label, true, NULL, NULL, 0);
}

muster_code muster_try_await(muster_barrier *barrier, muster_token token, uint64_t limit_ms,
                             muster_result *result)
{
    muster_code code = handle_enter(barrier);
    if (code != MUSTER_OK)
        return result_none(code, result);
    nvtx_range_begin(barrier->member, 0);
    if (barrier->phase == PHASE_FAILED)
        code = failure_give_up(barrier, MUSTER_E_BROKEN, barrier->generation, &barrier->members);
    else if (barrier->phase != PHASE_ARRIVED || token != barrier->generation)
        code = error_set(MUSTER_E_INVALID,
                         "no unfinished arrival has the token %" PRIu64 "; call %s once after "
                         "each %s, with the token that it gave",
                         token, error_term(TERM_AWAIT), error_term(TERM_ARRIVE));
    else
        code = barrier_await(barrier, limit_ms);
    nvtx_range_end(barrier->member);
    result_fill(barrier, code, result);
    return handle_leave(barrier, code);
}

muster_code muster_await(muster_barrier *barrier, muster_token token, muster_result *result)
{
    return muster_try_await(barrier, token, BARRIER_NO_LIMIT, result);
}

muster_code muster_arrivals(const muster_barrier *barrier, muster_stamp *stamps, size_t count)
{
    muster_code code = handle_check_one_host(barrier, "single ranks' stamps");
    if (code != MUSTER_OK)
        return code;
    uint32_t ranks = barrier->member->settings.shape.seats;
    if (!stamps || count < ranks)
        return error_set(MUSTER_E_INVALID, "there is room for %zu stamps; give room for %u",
                         stamps ? count : 0, ranks);
    if (seat_set_is_empty(&barrier->passed))
        return error_set(MUSTER_E_INVALID, "no generation has just been passed; ask after a wait "
                                           "has succeeded, and before arriving again");
    for (seat_id seat = 0; seat < ranks; seat++)
        stamps[seat] = seat_set_has(&barrier->passed, seat)
                           ? barrier->arrivals[seat].stamp & MUSTER_WIRE_STAMP_MASK
                           : 0;
    return MUSTER_OK;
}

/* barrier_takes_cancel() is the waiter's side. */
void muster_cancel(muster_barrier *barrier)
{
    if (!barrier || barrier->member->is_forked)
        return;
    int saved_errno = errno;
    const struct segment *s = &barrier->member->segment;
    /* Relaxed: the fence in futex_wake_sleepers() makes this store visible to a waiter that has
     * announced its sleep. */
    __atomic_store_n(&barrier->is_cancelled, 1, __ATOMIC_RELAXED);
    futex_wake_sleepers(&s->sleepers[barrier->channel].futex[0]);
    futex_wake_sleepers(&s->sleepers[barrier->channel].futex[1]);
    futex_wake_sleepers(&s->header->mark_futex);
    errno = saved_errno;
}

muster_code muster_cancel_when(muster_barrier *barrier, int (*should_cancel)(void *context),
                               void *context)
{
    muster_code code = handle_check(barrier);
    if (code == MUSTER_OK) {
        barrier->member->should_cancel = should_cancel;
        barrier->member->cancel_context = context;
    }
    return code;
}
