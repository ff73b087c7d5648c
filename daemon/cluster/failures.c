/* Breaks the barrier for failures on other hosts or in the store, and passes verdicts between
 * hosts. */
#include <stdarg.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/cluster/internal.h"

static void verdict_enter(const struct segment *s, muster_code code, uint64_t generation,
                          const struct rank_set *missing, const char *cause, const char *reason)
{
    seat_id seat = shape_proxy_seat(&s->shape);
    struct failure_info failure = { .generation = generation, .reporter = seat };
    if (verdict_is_set(s))
        return;
    /* The compare-and-swap of the verdict word, in the calls below, publishes the cause and the
     * missing ranks. */
    snprintf(s->cluster->cause, sizeof s->cluster->cause, "%s", cause);
    s->missing_ranks[seat] = *missing;
    if (code == MUSTER_E_ABORTED)
        verdict_abort(s, seat, reason);
    else
        verdict_propose(s, seat, code, &failure);
}

static void fail_next_generation(const struct proxy *proxy, muster_code code, const char *cause,
                                 bool have_all_arrived)
{
    struct rank_set missing = { 0 };
    if (!have_all_arrived && !verdict_is_set(&proxy->segment))
        missing = snapshot_missing(&proxy->segment, proxy->done + 1, NULL);
    verdict_enter(&proxy->segment, code, proxy->done + 1, &missing, cause, "");
}

void proxy_fail(const struct proxy *proxy, muster_code code, const char *cause, ...)
{
    char text[SEGMENT_CAUSE_TEXT_SIZE];
    va_list arguments;
    va_start(arguments, cause);
    vsnprintf(text, sizeof text, cause, arguments);
    va_end(arguments);
    fail_next_generation(proxy, code, text, false);
}

static void value_append(char cause[SEGMENT_CAUSE_TEXT_SIZE], const struct partial_value *value,
                         bool is_call)
{
    char name[CALL_NAME_SIZE];
    const char *separator = cause[0] ? "," : ":";
    if (is_call)
        text_append(cause, SEGMENT_CAUSE_TEXT_SIZE, "%s rank %u called %s%s%s", separator,
                    value->rank, call_name((uint32_t)value->key, name),
                    value->text[0] ? " at " : "", value->text);
    else
        text_append(cause, SEGMENT_CAUSE_TEXT_SIZE, "%s rank %u said \"%s\"", separator,
                    value->rank, value->text);
}

void proxy_fail_on_mismatch(const struct proxy *proxy, const struct partial *result)
{
    char cause[SEGMENT_CAUSE_TEXT_SIZE] = "";
    bool is_about_calls = !partial_range_is_one(&result->calls);
    const struct partial_range *range = is_about_calls ? &result->calls : &result->labels;
    bool is_in_order = range->lowest.rank < range->highest.rank;
    value_append(cause, is_in_order ? &range->lowest : &range->highest, is_about_calls);
    value_append(cause, is_in_order ? &range->highest : &range->lowest, is_about_calls);
    fail_next_generation(proxy, MUSTER_E_MISMATCH, cause, true);
}

/* Whether a live local rank has arrived at a generation that has no result yet. */
static bool someone_waits(const struct proxy *proxy)
{
    SEAT_SET_FOR_EACH (seat, &proxy->identity.seated) {
        struct event latest = observe_latest(&proxy->segment, 0, seat);
        if (latest.number > proxy->done && !latest.drops &&
            observe_seat(&proxy->segment, seat) == SEAT_OPEN)
            return true;
    }
    return false;
}

static void gone_rank_fail(const struct proxy *proxy, const Muster__RankState *rank,
                           const char *host)
{
    bool is_dead = rank->state == MUSTER__SEAT__STATE__DEAD;
    proxy_fail(proxy, is_dead ? MUSTER_E_DIED : MUSTER_E_LEFT,
               ": rank %u (pid %u) %s on host %s%s%s", rank->rank, rank->pid,
               is_dead ? "died" : "closed it", host, rank->bad_end[0] ? " with " : "",
               rank->bad_end);
}

void proxy_check_absent(const struct proxy *proxy)
{
    const struct segment *s = &proxy->segment;
    struct segment_remote_rank remote;
    Muster__RankState rank = MUSTER__RANK_STATE__INIT;
    /* Pairs with the release store in a split's remote_partners_look(). */
    rank.rank = __atomic_load_n(&s->proxy->absent_plus_one, __ATOMIC_ACQUIRE) - 1;
    if (rank.rank >= s->shape.job_ranks || verdict_is_set(s))
        return;
    remote_rank_read(s, rank.rank, &remote);
    rank.pid = remote.pid;
    rank.state = (Muster__Seat__State)remote.state;
    if (rank_is_gone(&rank))
        gone_rank_fail(proxy, &rank, remote.host);
    else
        proxy_fail(proxy, MUSTER_E_DIED, ": host %s was lost, with rank %u", remote.host,
                   rank.rank);
}

/* Breaks the barrier if a rank has died or left, as `how` says, without arriving at the generation
 * that is waited for. */
static void gone_ranks_check(const struct proxy *proxy, Muster__Seat__State how)
{
    for (uint32_t index = 0; index < proxy->membership.count; index++) {
        const Muster__HostState *state = proxy->membership.host[index].state;
        for (size_t i = 0; i < state->n_ranks; i++) {
            const Muster__RankState *rank = state->ranks[i];
            if (rank->state == how && !rank->drops && rank->generation <= proxy->done)
                gone_rank_fail(proxy, rank, state->host);
        }
    }
}

/* Breaks the barrier for a silent host, unless all its ranks had dropped at earlier generations. */
static void lost_host_fail(const struct proxy *proxy, const Muster__HostState *state)
{
    struct rank_set ranks = { 0 };
    char text[RANK_SET_PHRASE_SIZE];
    for (size_t i = 0; i < state->n_ranks; i++)
        if (!state->ranks[i]->drops || state->ranks[i]->generation > proxy->done)
            rank_set_put(&ranks, state->ranks[i]->rank, true);
    if (!rank_set_is_empty(&ranks))
        proxy_fail(proxy, MUSTER_E_DIED, ": host %s was lost, with %s", state->host,
                   rank_set_phrase(&ranks, text));
}

void proxy_excuse_if_suspended(const struct proxy *proxy, struct host *suspect)
{
    bool has_stopped_rank = false;
    if (!proxy_is_past_lost_after(proxy, 2 * suspect->silent_ns))
        return;
    SEAT_SET_FOR_EACH (seat, &proxy->identity.seated) {
        if (observe_seat(&proxy->segment, seat) != SEAT_OPEN)
            continue;
        if (process_state(proxy->identity.holder[seat]) != PROCESS_STOPPED)
            return;
        has_stopped_rank = true;
    }
    if (has_stopped_rank)
        suspect->silent_ns = 0;
}

void proxy_check_hosts(const struct proxy *proxy)
{
    if (verdict_is_set(&proxy->segment) || !someone_waits(proxy))
        return;
    gone_ranks_check(proxy, MUSTER__SEAT__STATE__DEAD);
    gone_ranks_check(proxy, MUSTER__SEAT__STATE__LEFT);
    for (uint32_t index = 0; index < proxy->membership.count; index++) {
        const struct host *host = &proxy->membership.host[index];
        if (proxy_is_past_lost_after(proxy, membership_silence_ns(&proxy->membership, host)))
            lost_host_fail(proxy, host->state);
    }
}

void proxy_check_store(const struct proxy *proxy)
{
    const struct store *store = proxy->store;
    if (!store->error[0] || verdict_is_set(&proxy->segment))
        return;
    if (someone_waits(proxy)) {
        /* No result can come without these ranks, and their end may be why the store has gone. */
        gone_ranks_check(proxy, MUSTER__SEAT__STATE__DEAD);
        gone_ranks_check(proxy, MUSTER__SEAT__STATE__LEFT);
    } else if (!__atomic_load_n(&proxy->segment.proxy->splits_waiting, __ATOMIC_RELAXED)) {
        return; /* That count publishes nothing. */
    }
    if (private_store_is_hopeless(proxy->cluster))
        proxy_fail(proxy, MUSTER_E_DIED, ": %s", store->error);
    else if (proxy_has_lost_store(proxy))
        proxy_fail(proxy, MUSTER_E_DIED, ": host %s lost the store at %s (%s)",
                   store->config->host_name, store->config->address, store->error);
}

size_t proxy_export_verdict(const struct proxy *proxy, uint8_t packed[PACKED_VERDICT_SIZE])
{
    struct verdict verdict;
    char cause[SEGMENT_CAUSE_TEXT_SIZE];
    uint32_t missing[LIMIT_RANKS];
    if (!verdict_read(&proxy->segment, &verdict))
        return 0;
    Muster__Verdict message = MUSTER__VERDICT__INIT;
    message.code = verdict.code;
    /* The previous daemon may have passed generations before its state file was updated. So an
     * orphaned proxy sends 0, which stands for the generation that each receiver is at. */
    message.generation = proxy->origin == PROXY_ORPHANED ? 0 : verdict.failure.generation;
    message.reason = verdict.cause.reason;
    message.text = verdict_cause_text(&proxy->segment, &verdict, cause);
    message.missing = missing;
    message.n_missing = rank_set_list(&verdict.missing, missing);
    return muster__verdict__pack(&message, packed);
}

void proxy_import_verdict(const struct proxy *proxy, const void *packed, size_t length)
{
    Muster__Verdict *message = muster__verdict__unpack(NULL, length, packed);
    if (!message)
        return;
    struct rank_set missing = rank_set_of_list(message->missing, message->n_missing);
    muster_code code = message->code <= UINT8_MAX ? (muster_code)message->code : MUSTER_E_BROKEN;
    if (!message->generation && code != MUSTER_E_ABORTED)
        fail_next_generation(proxy, code, message->text, false);
    else
        verdict_enter(&proxy->segment, code, message->generation, &missing, message->text,
                      message->reason);
    muster__verdict__free_unpacked(message, NULL);
}
