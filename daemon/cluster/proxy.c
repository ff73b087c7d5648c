/* The release path across hosts. The proxy's thread waits until this host's ranks have all arrived,
 * the loop submits their partial result to the store, and the proxy arrives in its own seat once
 * the store has merged the partial results of all hosts. */
#include <stdlib.h>
#include <sys/param.h>
#include <sys/prctl.h>

#include "common/util/process.h"
#include "daemon/cluster/internal.h"

/* Host ranks wake the proxy's thread when they arrive. GPUs cannot, so the thread polls for them,
 * and sleeps for a 32nd of the time that it has waited so far. */
#define SLEEP_HOST_NS (20 * NS_PER_MS)
#define SLEEP_GPU_LEAST_NS (10 * NS_PER_US)
#define SLEEP_GPU_MOST_NS NS_PER_MS
#define SLEEP_GPU_PART 32

/* Takes the robust mutex of the proxy's seat, so that Linux marks the seat dead when this thread
 * ends. pthread_mutex_lock() would keep list pointers in the segment, where a rank could overwrite
 * them. So the thread registers a robust list of its own, in private memory. */
static void seat_hold(struct proxy_thread *thread)
{
    const struct segment *s = thread->segment;
    struct muster_wire_liveness *liveness = &s->liveness[shape_proxy_seat(&s->shape)];
    thread->robust_entry.next = &thread->robust_head.list;
    thread->robust_head = (struct robust_list_head){
        .list.next = &thread->robust_entry,
        .futex_offset = (long)((uintptr_t)liveness->mutex - (uintptr_t)&thread->robust_entry),
    };
    syscall(SYS_set_robust_list, &thread->robust_head, sizeof thread->robust_head);
    /* Plain stores are enough, since no rank has the segment yet. */
    liveness->mutex[0] = (uint32_t)process_thread_id();
    liveness->presence = MUSTER_WIRE_OPEN;
    sem_post(&thread->is_seated);
}

static uint64_t sleep_ns(const struct segment *s, uint64_t waited_ns)
{
    bool has_gpu = false;
    /* gpu_vendor only decides how long to sleep, so a relaxed load is enough. */
    for (seat_id seat = 0; seat < shape_proxy_seat(&s->shape); seat++)
        has_gpu |= __atomic_load_n(&s->seat[seat].profile.gpu_vendor, __ATOMIC_RELAXED) != 0;
    if (!has_gpu || verdict_is_set(s))
        return SLEEP_HOST_NS;
    return MIN(MAX(waited_ns / SLEEP_GPU_PART, SLEEP_GPU_LEAST_NS), SLEEP_GPU_MOST_NS);
}

/* Gathers the next generation's partial result, if all local ranks have arrived there. The caller
 * holds thread->lock. */
static bool proxy_thread_advance(struct proxy_thread *thread)
{
    struct partial partial;
    if (seat_set_is_empty(&thread->members) ||
        !partial_gather(thread->segment, thread->generation + 1, &thread->members, &partial))
        return false;
    thread->generation++;
    thread->partial = partial;
    return true;
}

static void *proxy_thread_run(void *argument)
{
    struct proxy_thread *thread = argument;
    uint32_t *futex = &thread->segment->cluster->proxy_futex;
    prctl(PR_SET_TIMERSLACK, NS_PER_US);
    seat_hold(thread);
    uint32_t lookups_seen = 0;
    for (uint64_t since_ns = clock_monotonic_ns();;) {
        uint32_t announced = futex_announce(futex);
        /* The fence in futex_announce() pairs with the one in proxy_thread_stop()'s
         * futex_wake_sleepers(): either this load sees the flag, or the sleep below is woken. */
        if (__atomic_load_n(&thread->must_stop, __ATOMIC_RELAXED))
            return NULL;
        pthread_mutex_lock(&thread->lock);
        bool has_advanced = proxy_thread_advance(thread);
        pthread_mutex_unlock(&thread->lock);
        uint32_t lookups = mark_lookups_started(thread->segment);
        if (has_advanced || lookups != lookups_seen)
            uv_async_send(thread->signal);
        lookups_seen = lookups;
        if (has_advanced)
            since_ns = clock_monotonic_ns();
        futex_sleep(futex, announced, sleep_ns(thread->segment, clock_monotonic_ns() - since_ns));
    }
}

int proxy_thread_start(struct proxy_thread *thread, const struct segment *segment,
                       uv_async_t *signal)
{
    *thread = (struct proxy_thread){ .segment = segment,
                                     .signal = signal,
                                     .lock = PTHREAD_MUTEX_INITIALIZER,
                                     .generation = segment->shape.first_generation - 1,
                                     .members = seat_set_full(shape_proxy_seat(&segment->shape)) };
    sem_init(&thread->is_seated, 0, 0);
    int err = pthread_create(&thread->handle, NULL, proxy_thread_run, thread);
    while (!err && sem_wait(&thread->is_seated) < 0)
        continue;
    return -err;
}

void proxy_thread_stop(struct proxy_thread *thread)
{
    /* Relaxed, since the fence in futex_wake_sleepers() orders this store: see
     * proxy_thread_run(). */
    __atomic_store_n(&thread->must_stop, true, __ATOMIC_RELAXED);
    futex_wake_sleepers(&thread->segment->cluster->proxy_futex);
    pthread_join(thread->handle, NULL);
}

/* Copies this host's partial result for a generation. False unless all local ranks have arrived at
 * that generation. */
static bool proxy_thread_partial(struct proxy_thread *thread, uint64_t generation,
                                 struct partial *out)
{
    pthread_mutex_lock(&thread->lock);
    if (thread->generation < generation)
        proxy_thread_advance(thread);
    bool is_there = thread->generation == generation;
    if (is_there)
        *out = thread->partial;
    pthread_mutex_unlock(&thread->lock);
    return is_there;
}

/* Arrives in the proxy's seat, which releases the local ranks. The stamp is the largest of all
 * hosts, so every host computes the same release time. */
static void seat_arrive(const struct segment *s, uint64_t generation, const struct partial *result)
{
    seat_id seat = shape_proxy_seat(&s->shape);
    struct muster_wire_slot *slot = &segment_record(s, 0, seat)->slot[generation & 1];
    struct muster_wire_entry *entry =
        &segment_journal(s, 0, seat)[generation & (s->journal_length - 1)];
    /* The proxy's payload is empty, which matches any call of the local ranks. */
    uint64_t stamp = result->stamp | MUSTER_WIRE_HAS_PAYLOAD;
    uint64_t now_ns = clock_wall_ns();

    /* The release store in slot_write() publishes the reductions. */
    s->cluster->reductions[generation & 1] = result->reductions;
    slot_write(slot, generation, (struct arrival){ .stamp = stamp }, 0);
    entry_write(entry, generation, stamp, now_ns, 0);
    futex_wake_sleepers(&s->sleepers[0].futex[generation & 1]);
}

/* Handles the merged result of a generation. The proxy arrives only if this host has a partial
 * result for exactly that generation. */
static void result_take(struct proxy *proxy, uint64_t generation, const char *text)
{
    struct partial result;
    if (!proxy->partial[0] || generation <= proxy->done)
        return;
    if (generation > proxy->done + 1) {
        /* The other hosts are more than one generation ahead, which is possible only if all local
         * ranks have dropped. Then this host's last partial result has been counted, and its work
         * is done. */
        if (!proxy->stays) {
            proxy->partial[0] = '\0';
            proxy->done++;
            proxy->active_hosts = 0;
        }
        return;
    }
    if (!partial_read(text, &result))
        return;
    if (!partial_range_is_one(&result.calls) || !partial_range_is_one(&result.labels)) {
        proxy_fail_on_mismatch(proxy, &result);
        return;
    }
    seat_arrive(&proxy->segment, generation, &result);
    proxy->done = generation;
    proxy->active_hosts = result.hosts_staying;
    snprintf(proxy->result, sizeof proxy->result, "%s", text);
    proxy->partial[0] = '\0';
    proxy->is_submitted = false;
}

const redisReply *proxy_reply(struct proxy *proxy, const redisAsyncContext *context,
                              const void *raw, size_t strings, size_t lists)
{
    proxy->calls_out--;
    const redisReply *reply = store_reply(context, raw, REDIS_REPLY_ARRAY);
    if (!reply || reply->elements != strings + lists)
        return NULL;
    for (size_t item = 0; item < reply->elements; item++)
        if (reply->element[item]->type != (item < strings ? REDIS_REPLY_STRING : REDIS_REPLY_ARRAY))
            return NULL;
    return reply;
}

uint64_t reply_number(const redisReply *reply, size_t item)
{
    return strtoull(reply->element[item]->str, NULL, 10);
}

bool proxy_send_timed(struct proxy *proxy, struct store_call *call, redisCallbackFn *on_reply)
{
    proxy->sent_ns = clock_monotonic_ns();
    proxy->sent_wall_ns = clock_wall_ns();
    bool is_sent = store_send(proxy->store, call, on_reply, proxy);
    proxy->calls_out += is_sent;
    return is_sent;
}

/* The store read its clock between the sending of the call and now. The midpoint is the best guess,
 * and half the round trip bounds the error. */
struct clock_offset reply_clock_offset(const redisReply *reply, size_t item, uint64_t sent_ns,
                                       uint64_t sent_wall_ns)
{
    uint64_t store_ns =
        reply_number(reply, item) * NS_PER_S + reply_number(reply, item + 1) * NS_PER_US;
    uint64_t now_ns = clock_monotonic_ns(), error_ns = (now_ns - sent_ns) / 2;
    return (struct clock_offset){ (int64_t)(sent_wall_ns + error_ns - store_ns), error_ns, now_ns };
}

void proxy_clock_take(struct proxy *proxy, const redisReply *reply, size_t item)
{
    struct clock_offset clock =
        reply_clock_offset(reply, item, proxy->sent_ns, proxy->sent_wall_ns);
    proxy->clock_offset_ns = clock.offset_ns;
    proxy->clock_error_ns = clock.error_ns;
}

void proxy_step_take(struct proxy *proxy, const redisReply *reply)
{
    result_take(proxy, reply_number(reply, STEP_DONE), reply->element[STEP_RESULT]->str);
}

void proxy_step_fill(const struct proxy *proxy, struct store_call *call)
{
    store_call_text(call, proxy->pending_key);
    store_call_text(call, proxy->group_key);
    store_call_text(call, proxy->merge_key);
    store_call_text(call, proxy->name);
    store_call_number(call, PROXY_KEEP_MS);
    store_call_number(call, proxy->done);
    store_call_text(call, proxy->result);
    store_call_number(call, proxy->active_hosts);
    store_call_text(call, proxy->partial);
}

static void on_submitted(redisAsyncContext *context, void *raw, void *proxy)
{
    const redisReply *reply = proxy_reply(proxy, context, raw, STEP_ITEMS, 0);
    if (reply)
        proxy_step_take(proxy, reply);
}

/* Whether the barrier broke at a generation that has passed here. Kernels check the verdict only
 * now and then, so they may go on arriving, and those arrivals must not be submitted. */
static bool is_past_verdict(const struct proxy *proxy)
{
    struct verdict verdict;
    return verdict_read(&proxy->segment, &verdict) && verdict.is_settled &&
           verdict.failure.generation <= proxy->done;
}

void proxy_submit(struct proxy *proxy)
{
    struct partial partial;
    if (!proxy->partial[0] && !is_past_verdict(proxy) &&
        proxy_thread_partial(&proxy->thread, proxy->done + 1, &partial)) {
        partial_write(&partial, proxy->partial);
        proxy->stays = partial.hosts_staying;
    }
    if (!proxy->partial[0] || !proxy->active_hosts || proxy->is_submitted)
        return;
    if (!proxy->stays) {
        /* This host's last partial result goes with a heartbeat, whose host state shows the drops.
         * So other hosts learn of both at once, and never take this host's later silence for a
         * failure. */
        proxy->is_submitted = true;
        proxy_request_heartbeat(proxy);
        return;
    }
    /* If this call is lost, the next heartbeat carries the partial result again. */
    struct store_call call = store_call_start(proxy->store, STORE_STEP);
    proxy_step_fill(proxy, &call);
    proxy->is_submitted = store_send(proxy->store, &call, on_submitted, proxy);
    proxy->calls_out += proxy->is_submitted;
}

void proxy_receive_result(struct proxy *proxy, const char *message)
{
    char *result;
    uint64_t membership_id = strtoull(message, &result, 16);
    uint64_t generation = strtoull(result, &result, 10);
    if (*result == ' ' && proxy->membership.id && membership_id == proxy->membership.id)
        result_take(proxy, generation, result + 1);
}
