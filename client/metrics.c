/* What a rank counts of its own waits, for muster_metrics_get(). */
#include "client/client.h"

static struct muster_wire_costs *point_costs(const struct member *m)
{
    return &m->costs[m->settings.shape.channels];
}

void metrics_time_pass(muster_barrier *b)
{
    uint64_t cost_ns;
    if (b->arrived_ns) {
        cost_ns = clock_monotonic_ns() - b->arrived_ns;
    } else {
        /* A wait that only spun has no monotonic start time, so use the wall time in its journal
         * entry. The wall clock is seldom set during so short a wait. */
        uint64_t last = b->member->segment.journal_length - 1;
        uint64_t from_ns =
            __atomic_load_n(&b->journal[b->generation & last].time_ns, __ATOMIC_RELAXED);
        uint64_t now_ns = clock_wall_ns();
        cost_ns = now_ns > from_ns ? now_ns - from_ns : 0;
    }
    uint64_t *bucket = &b->costs->bucket[muster_wire_bucket(cost_ns)];
    __atomic_store_n(&b->costs->sampled_ns, b->costs->sampled_ns + cost_ns, __ATOMIC_RELAXED);
    __atomic_store_n(bucket, *bucket + 1, __ATOMIC_RELAXED);
}

void metrics_count_point(struct member *m, uint64_t started_ns)
{
    struct muster_wire_costs *costs = point_costs(m);
    if (!muster_wire_is_sampled(__atomic_fetch_add(&costs->count, 1, __ATOMIC_RELAXED)))
        return;
    uint64_t cost_ns = clock_monotonic_ns() - started_ns;
    __atomic_fetch_add(&costs->sampled_ns, cost_ns, __ATOMIC_RELAXED);
    __atomic_fetch_add(&costs->bucket[muster_wire_bucket(cost_ns)], 1, __ATOMIC_RELAXED);
}

static void costs_add(struct muster_wire_costs *sum, const struct muster_wire_costs *costs)
{
    sum->count += __atomic_load_n(&costs->count, __ATOMIC_RELAXED);
    sum->sampled_ns += __atomic_load_n(&costs->sampled_ns, __ATOMIC_RELAXED);
    for (size_t i = 0; i < MUSTER_WIRE_BUCKETS; i++)
        sum->bucket[i] += __atomic_load_n(&costs->bucket[i], __ATOMIC_RELAXED);
}

/* The largest cost that muster_wire_bucket() puts in this bucket. */
static uint64_t bucket_top_ns(uint32_t bucket)
{
    return bucket < 8 ? bucket : ((uint64_t)(5 + bucket % 4) << (bucket / 4 - 1)) - 1;
}

static uint64_t percentile_ns(const struct muster_wire_costs *costs, uint64_t sampled,
                              uint64_t percent)
{
    uint64_t wanted = (sampled * percent + 99) / 100;
    uint32_t bucket = 0;
    for (uint64_t seen = costs->bucket[0]; seen < wanted && bucket + 1 < MUSTER_WIRE_BUCKETS;)
        seen += costs->bucket[++bucket];
    return bucket_top_ns(bucket);
}

static muster_metrics costs_summarize(const struct muster_wire_costs *costs)
{
    uint64_t sampled = 0;
    for (size_t i = 0; i < MUSTER_WIRE_BUCKETS; i++)
        sampled += costs->bucket[i];
    return (muster_metrics){
        .count = costs->count,
        .sampled = sampled,
        .mean_ns = sampled ? costs->sampled_ns / sampled : 0,
        .p50_ns = percentile_ns(costs, sampled, 50),
        .p99_ns = percentile_ns(costs, sampled, 99),
        .max_ns = percentile_ns(costs, sampled, 100),
    };
}

muster_code muster_metrics_get(const muster_barrier *barrier, muster_kind kind,
                               muster_metrics *metrics)
{
    muster_code code = handle_check(barrier);
    if (code != MUSTER_OK)
        return code;
    if (!metrics)
        return error_set(MUSTER_E_INVALID, "metrics is NULL; pass the address of a muster_metrics");
    if ((unsigned)kind >= MUSTER_WIRE_KINDS)
        return error_set(MUSTER_E_INVALID, "there is no kind %d; use one of MUSTER_KIND_*",
                         (int)kind);

    const struct member *m = barrier->member;
    struct muster_wire_costs costs[MUSTER_WIRE_KINDS] = { 0 };
    if (kind == MUSTER_KIND_WAIT_POINT)
        costs_add(&costs[kind], point_costs(m));
    else if (m->backend)
        code = m->backend->costs(m, costs);
    else
        for (uint32_t channel = 0; channel < m->settings.shape.channels; channel++)
            costs_add(&costs[MUSTER_KIND_EXPLICIT], &m->costs[channel]);
    if (code == MUSTER_OK)
        *metrics = costs_summarize(&costs[kind]);
    return code;
}
