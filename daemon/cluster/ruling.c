#include "daemon/cluster/ruling.h"

#include <stdarg.h>
#include <string.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "common/util/text.h"

static void verdict_enter(const struct segment *s, muster_code code, uint64_t generation,
                          const struct rank_set *missing, const char *cause, const char *reason)
{
    uint32_t seat = shape_proxy_seat(&s->shape);
    struct failure_info scene = { .generation = generation, .reporter = seat };
    if (verdict_is_set(s))
        return;
    /* Both are published by the swap of the verdict word. */
    snprintf(s->cluster->cause, sizeof s->cluster->cause, "%s", cause);
    s->missing_ranks[seat] = *missing;
    if (code == MUSTER_E_ABORTED)
        verdict_abort(s, seat, reason);
    else
        verdict_propose(s, seat, code, &scene);
}

static void ruling_enter(const struct envoy *envoy, muster_code code, const char *cause,
                         bool have_all_arrived)
{
    struct rank_set missing = { 0 };
    if (!have_all_arrived && !verdict_is_set(&envoy->segment))
        missing = snapshot_missing(&envoy->segment, envoy->done + 1, NULL);
    verdict_enter(&envoy->segment, code, envoy->done + 1, &missing, cause, "");
}

void ruling_make(const struct envoy *envoy, muster_code code, const char *cause, ...)
{
    char text[SEGMENT_CAUSE_TEXT_SIZE];
    va_list arguments;
    va_start(arguments, cause);
    vsnprintf(text, sizeof text, cause, arguments);
    va_end(arguments);
    ruling_enter(envoy, code, text, false);
}

static void deed_append(char cause[SEGMENT_CAUSE_TEXT_SIZE], const struct share_claim *claim,
                        bool is_call)
{
    char name[CALL_NAME_SIZE];
    size_t used = strlen(cause);
    const char *separator = used ? "," : ":";
    if (is_call)
        snprintf(cause + used, SEGMENT_CAUSE_TEXT_SIZE - used, "%s rank %u called %s%s%s",
                 separator, claim->job_rank, call_name((uint32_t)claim->key, name),
                 claim->text[0] ? " at " : "", claim->text);
    else
        snprintf(cause + used, SEGMENT_CAUSE_TEXT_SIZE - used, "%s rank %u said \"%s\"", separator,
                 claim->job_rank, claim->text);
}

void ruling_on_mismatch(const struct envoy *envoy, const struct share *result)
{
    char cause[SEGMENT_CAUSE_TEXT_SIZE] = "";
    bool is_about_calls = !share_range_is_one(&result->calls);
    const struct share_range *range = is_about_calls ? &result->calls : &result->labels;
    bool is_in_order = range->lowest.job_rank < range->highest.job_rank;
    deed_append(cause, is_in_order ? &range->lowest : &range->highest, is_about_calls);
    deed_append(cause, is_in_order ? &range->highest : &range->lowest, is_about_calls);
    ruling_enter(envoy, MUSTER_E_MISMATCH, cause, true);
}

static bool someone_waits(const struct envoy *envoy)
{
    SEAT_SET_FOR_EACH (seat, &envoy->origin.seated) {
        struct event latest = observe_latest(&envoy->segment, 0, seat);
        if (latest.number > envoy->done && !latest.drops &&
            observe_seat(&envoy->segment, seat) == SEAT_OPEN)
            return true;
    }
    return false;
}

static void gone_judge(const struct envoy *envoy, Muster__Seat__State state)
{
    bool is_dead = state == MUSTER__SEAT__STATE__DEAD;
    for (uint32_t index = 0; index < envoy->roster.count; index++) {
        const Muster__HostView *view = envoy->roster.host[index].view;
        for (size_t i = 0; i < view->n_ranks; i++) {
            const Muster__RankView *rank = view->ranks[i];
            if (rank->state == state && !rank->drops && rank->generation <= envoy->done)
                ruling_make(envoy, is_dead ? MUSTER_E_DIED : MUSTER_E_LEFT,
                            ": rank %u (pid %u) %s on host %s%s%s", rank->rank, rank->pid,
                            is_dead ? "died" : "closed it", view->host,
                            rank->bad_end[0] ? " with " : "", rank->bad_end);
        }
    }
}

static void loss_judge(const struct envoy *envoy, const Muster__HostView *view)
{
    struct rank_set ranks = { 0 };
    char text[RANK_SET_TEXT_SIZE];
    for (size_t i = 0; i < view->n_ranks; i++)
        if (!view->ranks[i]->drops || view->ranks[i]->generation > envoy->done)
            rank_set_put(&ranks, view->ranks[i]->rank, true);
    if (!rank_set_is_empty(&ranks))
        ruling_make(envoy, MUSTER_E_DIED, ": host %s was lost, with %s %s", view->host,
                    rank_set_count(&ranks) == 1 ? "rank" : "ranks", rank_set_text(&ranks, text));
}

void ruling_on_hosts(const struct envoy *envoy)
{
    if (verdict_is_set(&envoy->segment) || !someone_waits(envoy))
        return;
    gone_judge(envoy, MUSTER__SEAT__STATE__DEAD);
    gone_judge(envoy, MUSTER__SEAT__STATE__LEFT);
    for (uint32_t index = 0; index < envoy->roster.count; index++) {
        const struct roster_host *host = &envoy->roster.host[index];
        if (envoy_finds_too_long(envoy, roster_silence_ns(&envoy->roster, host)))
            loss_judge(envoy, host->view);
    }
}

void ruling_on_store(const struct envoy *envoy)
{
    const struct store *store = envoy->store;
    if (store->trouble[0] && envoy_has_lost_store(envoy) && someone_waits(envoy))
        ruling_make(envoy, MUSTER_E_DIED, ": host %s lost the store at %s (%s)",
                    store->config->host_name, store->config->address, store->trouble);
}

size_t ruling_export(const struct envoy *envoy, uint8_t packed[RULING_PACKED_SIZE])
{
    struct verdict verdict;
    char cause[SEGMENT_CAUSE_TEXT_SIZE];
    uint32_t missing[LIMIT_RANKS];
    if (!verdict_read(&envoy->segment, &verdict))
        return 0;
    Muster__Verdict message = MUSTER__VERDICT__INIT;
    message.code = verdict.code;
    message.generation = verdict.failure.generation;
    message.reason = verdict.cause.reason;
    message.text = verdict_cause_text(&envoy->segment, &verdict, cause);
    message.missing = missing;
    message.n_missing = rank_set_list(&verdict.missing, missing);
    return muster__verdict__pack(&message, packed);
}

void ruling_import(const struct envoy *envoy, const void *packed, size_t length)
{
    Muster__Verdict *message = muster__verdict__unpack(NULL, length, packed);
    if (!message)
        return;
    struct rank_set missing = rank_set_of_list(message->missing, message->n_missing);
    muster_code code = message->code <= UINT8_MAX ? (muster_code)message->code : MUSTER_E_BROKEN;
    verdict_enter(&envoy->segment, code, message->generation, &missing, message->text,
                  message->reason);
    muster__verdict__free_unpacked(message, NULL);
}
