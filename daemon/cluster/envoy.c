#include "daemon/cluster/envoy.h"

#include <stdlib.h>

#include "common/shm/shm.h"
#include "daemon/cluster/ruling.h"

/* Arrives as a host rank does, but with the job's release for its stamp. */
static void seat_arrive(const struct segment *s, uint64_t generation, const struct share *result)
{
    uint32_t seat = shape_proxy_seat(&s->shape);
    struct muster_wire_slot *slot = &segment_record(s, 0, seat)->slot[generation & 1];
    struct muster_wire_entry *entry =
        &segment_journal(s, 0, seat)[generation & (s->journal_length - 1)];
    uint64_t stamp = result->stamp | MUSTER_WIRE_HAS_PAYLOAD; /* Empty, it goes with any call. */
    uint64_t now_ns = clock_wall_ns();

    s->cluster->reductions[generation & 1] = result->reductions; /* The slot publishes them. */
    slot_write(slot, generation, (struct arrival){ .stamp = stamp }, 0);
    entry_write(entry, generation, stamp, now_ns, 0);
    futex_wake_sleepers(&s->sleepers[0].futex[generation & 1]);
}

static void result_take(struct envoy *envoy, uint64_t generation, const char *text)
{
    struct share result;
    if (!envoy->share[0] || generation <= envoy->done)
        return;
    if (generation > envoy->done + 1) {
        /* The others have gone on, as they can once all ranks here have dropped. */
        if (!envoy->stays) {
            envoy->share[0] = '\0';
            envoy->done++;
            envoy->hosts = 0;
        }
        return;
    }
    if (!share_read(text, &result))
        return;
    if (!share_range_is_one(&result.calls) || !share_range_is_one(&result.labels)) {
        ruling_on_mismatch(envoy, &result);
        return;
    }
    seat_arrive(&envoy->segment, generation, &result);
    envoy->done = generation;
    envoy->hosts = result.hosts_staying;
    snprintf(envoy->result, sizeof envoy->result, "%s", text);
    envoy->share[0] = '\0';
    envoy->is_submitted = false;
}

const redisReply *envoy_answer(struct envoy *envoy, const redisAsyncContext *context,
                               const void *reply, size_t strings, size_t lists)
{
    envoy->calls_out--;
    const redisReply *answer = store_answer(context, reply, REDIS_REPLY_ARRAY);
    if (!answer || answer->elements != strings + lists)
        return NULL;
    for (size_t part = 0; part < answer->elements; part++)
        if (answer->element[part]->type !=
            (part < strings ? REDIS_REPLY_STRING : REDIS_REPLY_ARRAY))
            return NULL;
    return answer;
}

uint64_t envoy_answer_number(const redisReply *answer, size_t part)
{
    return strtoull(answer->element[part]->str, NULL, 10);
}

bool envoy_send_timed(struct envoy *envoy, struct store_call *call, redisCallbackFn *on_answer)
{
    envoy->sent_ns = clock_monotonic_ns();
    envoy->sent_wall_ns = clock_wall_ns();
    bool is_sent = store_send(envoy->store, call, on_answer, envoy);
    envoy->calls_out += is_sent;
    return is_sent;
}

/* The store read its clock between the call's start and now. */
void envoy_clock_take(struct envoy *envoy, const redisReply *answer, size_t part)
{
    uint64_t store_ns = envoy_answer_number(answer, part) * NS_PER_S +
                        envoy_answer_number(answer, part + 1) * NS_PER_US;
    envoy->clock_error_ns = (clock_monotonic_ns() - envoy->sent_ns) / 2;
    envoy->clock_offset_ns = (int64_t)(envoy->sent_wall_ns + envoy->clock_error_ns - store_ns);
}

void envoy_step_take(struct envoy *envoy, const redisReply *answer)
{
    result_take(envoy, envoy_answer_number(answer, STEP_DONE), answer->element[STEP_RESULT]->str);
}

void envoy_step_fill(const struct envoy *envoy, struct store_call *call)
{
    store_call_text(call, envoy->lobby);
    store_call_text(call, envoy->views);
    store_call_text(call, envoy->run);
    store_call_text(call, envoy->me);
    store_call_number(call, ENVOY_KEEP_MS);
    store_call_number(call, envoy->done);
    store_call_text(call, envoy->result);
    store_call_number(call, envoy->hosts);
    store_call_text(call, envoy->share);
}

static void on_submitted(redisAsyncContext *context, void *reply, void *envoy)
{
    const redisReply *answer = envoy_answer(envoy, context, reply, STEP_PARTS, 0);
    if (answer)
        envoy_step_take(envoy, answer);
}

/* Kernels look at the verdict only now and then, so they may arrive beyond its generation. */
static bool is_past_verdict(const struct envoy *envoy)
{
    struct verdict verdict;
    return verdict_read(&envoy->segment, &verdict) && verdict.is_settled &&
           verdict.failure.generation <= envoy->done;
}

void envoy_submit(struct envoy *envoy)
{
    struct share share;
    if (!envoy->share[0] && !is_past_verdict(envoy) &&
        lookout_share(&envoy->lookout, envoy->done + 1, &share)) {
        share_write(&share, envoy->share);
        envoy->stays = share.hosts_staying;
    }
    if (!envoy->share[0] || !envoy->hosts || envoy->is_submitted)
        return;
    if (!envoy->stays) {
        /* A heartbeat brings the drops with the share, so the host is never missed afterwards. */
        envoy->is_submitted = true;
        envoy_poke(envoy);
        return;
    }
    /* If this is lost, every heartbeat brings the share again. */
    struct store_call call = store_call_start(envoy->store, STORE_STEP);
    envoy_step_fill(envoy, &call);
    envoy->is_submitted = store_send(envoy->store, &call, on_submitted, envoy);
    envoy->calls_out += envoy->is_submitted;
}

void envoy_hear_result(struct envoy *envoy, const char *news)
{
    char *result;
    uint64_t roster_id = strtoull(news, &result, 16);
    uint64_t generation = strtoull(result, &result, 10);
    if (*result == ' ' && envoy->roster.id && roster_id == envoy->roster.id)
        result_take(envoy, generation, result + 1);
}
