#include "daemon/cluster/party.h"

#include <inttypes.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "daemon/cluster/ruling.h"
#include "daemon/cluster/view.h"

enum joined_part {
    JOINED_PARTY,
    JOINED_SECONDS,
    JOINED_MICROSECONDS,
    JOINED_PARTS
};

static void on_joined(redisAsyncContext *context, void *reply, void *data)
{
    struct envoy *envoy = data;
    const redisReply *answer = envoy_answer(envoy, context, reply, JOINED_PARTS, 0);
    if (!answer)
        return;
    envoy_note_answer(envoy);
    envoy_clock_take(envoy, answer, JOINED_SECONDS);
    snprintf(envoy->views, sizeof envoy->views, "%s", answer->element[JOINED_PARTY]->str);
    envoy_poke(envoy);
}

void party_join(struct envoy *envoy)
{
    const struct segment_shape *shape = &envoy->segment.shape;
    char place[ENVOY_KEY_SIZE];
    char shape_text[48];
    char ranks[VIEW_RANKS_TEXT_SIZE];
    if (envoy->calls_out)
        return;
    snprintf(place, sizeof place, "%s:place:%s", envoy->origin.tag, envoy->me);
    snprintf(shape_text, sizeof shape_text, "%u/%" PRIu64, shape->job_ranks,
             shape->first_generation);

    struct store_call call = store_call_start(envoy->store, STORE_JOIN);
    store_call_text(&call, envoy->lobby);
    store_call_text(&call, place);
    store_call_text(&call, envoy->me);
    store_call_number(&call, ENVOY_KEEP_MS);
    store_call_text(&call, shape_text);
    store_call_text(&call, view_ranks_text(envoy, ranks));
    store_call_number(&call, shape_proxy_seat(shape));
    store_call_number(&call, shape->job_ranks);
    store_call_number(&call, envoy->store->config->lost_after_ms);
    store_call_number(&call, view_opener_age_ms(envoy));
    store_call_number(&call, view_deserted_for_ms(envoy));
    envoy_send_timed(envoy, &call, on_joined);
}

bool party_is_younger_job(struct envoy *envoy, const struct roster_host *host)
{
    uint64_t deserted_ms = view_deserted_for_ms(envoy);
    uint64_t since_read_ms = (clock_monotonic_ns() - host->read_ns) / NS_PER_MS;
    return host->token != envoy->origin.token &&
           host->view->opener_age_ms + since_read_ms < deserted_ms;
}

void party_review(struct envoy *envoy)
{
    const char *dispute = roster_close(&envoy->roster, &envoy->segment.shape);
    if (dispute)
        ruling_make(envoy, MUSTER_E_MISMATCH, ": the hosts disagree on %s", dispute);
    if (!envoy->roster.id)
        return;
    snprintf(envoy->run, sizeof envoy->run, "%s:run:%016" PRIx64, envoy->origin.tag,
             envoy->roster.id);
    for (uint32_t index = 0; index < envoy->roster.count; index++) {
        if (party_is_younger_job(envoy, &envoy->roster.host[index])) {
            ruling_make(envoy, MUSTER_E_DIED,
                        ": the ranks of host %s had ended before others started",
                        envoy->store->config->host_name);
            return;
        }
    }
    envoy->hosts = envoy->roster.count;
    envoy_submit(envoy);
}

/* Heartbeats alone do not count, or two dismissed envoys would keep each other forever. Once a host
 * is lost, the others may be too: only a few are watched at a time. */
static bool goes_on_abroad(const struct envoy *envoy)
{
    bool has_live_rank = false;
    if (envoy_has_lost_store(envoy))
        return false;
    for (uint32_t index = 0; index < envoy->roster.count; index++) {
        const struct roster_host *host = &envoy->roster.host[index];
        if (host->token == envoy->origin.token || roster_is_spent(host->view, envoy->done))
            continue;
        if (envoy_finds_too_long(envoy, roster_silence_ns(&envoy->roster, host)))
            return false;
        for (size_t i = 0; i < host->view->n_ranks; i++)
            has_live_rank |= !roster_rank_is_gone(host->view->ranks[i]);
    }
    return has_live_rank;
}

static bool have_all_gone(const struct roster *roster)
{
    bool have_gone = roster->id != 0;
    for (uint32_t index = 0; index < roster->count; index++)
        for (size_t i = 0; i < roster->host[index].view->n_ranks; i++)
            have_gone &= roster_rank_is_gone(roster->host[index].view->ranks[i]);
    return have_gone;
}

static bool has_marks(const struct envoy *envoy)
{
    SEAT_SET_FOR_EACH (seat, &envoy->origin.seated)
        if (observe_has_marks(&envoy->segment, seat))
            return true;
    return false;
}

bool party_can_leave(struct envoy *envoy)
{
    if (envoy->dismissed_ns && !envoy->calls_out && seat_set_is_empty(&envoy->origin.seated))
        return true;
    /* Hosts that wait for this incarnation, and never hear of it, would take the next for it. */
    if (!envoy->dismissed_ns || envoy->calls_out || !envoy->was_heard)
        return false;
    uint64_t since_ms = (clock_monotonic_ns() - envoy->dismissed_ns) / NS_PER_MS;
    bool is_whole = !verdict_is_set(&envoy->segment);
    bool is_overdue = since_ms > envoy->origin.timeout_ms;
    if (is_whole && envoy->share[0] && !have_all_gone(&envoy->roster))
        return is_overdue && !goes_on_abroad(envoy);
    /* Only this host can say which marks its ranks have made, also to hosts that are still to come.
     */
    if (is_whole && has_marks(envoy) &&
        ((!envoy->roster.id && !is_overdue) || goes_on_abroad(envoy)))
        return false;
    return envoy->heartbeat.news_stored == view_news(envoy) ||
           since_ms > envoy->store->config->lost_after_ms;
}
