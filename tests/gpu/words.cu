/* The GPU puppet's commands for waits that carry words. */
#include <muster/words.h>

#include "rank.h"

/* One wait for each helper, in the order of HELPERS in test_words.py. */
static __global__ void helpers(muster_device d, uint64_t word, bool vote, report *reported)
{
    const muster_unit unit = MUSTER_BLOCK;
    uint64_t out[13] = {};
    bool truths[3] = {};
    note(reported, muster_device_broadcast(d, unit, word, 1, &out[0]));
    note(reported,
         muster_device_shuffle(d, unit, word, (muster_device_rank(d) + 1) % muster_device_ranks(d),
                               &out[1]));
    note(reported, muster_device_shuffle_up(d, unit, word, 1, &out[2]));
    note(reported, muster_device_shuffle_down(d, unit, word, 2, &out[3]));
    note(reported, muster_device_shuffle_xor(d, unit, word, 1, &out[4]));
    note(reported, muster_device_any(d, unit, vote, &truths[0]));
    note(reported, muster_device_all(d, unit, vote, &truths[1]));
    note(reported, muster_device_match_all(d, unit, word, &truths[2]));
    note(reported, muster_device_ballot(d, unit, vote, &out[8]));
    note(reported, muster_device_match_any(d, unit, word, &out[9]));
    note(reported, muster_device_sum(d, unit, (int64_t)word, (int64_t *)&out[10]));
    note(reported, muster_device_min(d, unit, (int64_t)word, (int64_t *)&out[11]));
    note(reported, muster_device_max(d, unit, (int64_t)word, (int64_t *)&out[12]));
    for (int i = 0; i < 13 && threadIdx.x == blockDim.x - 1; i++)
        reported->values[i] = i >= 5 && i < 8 ? truths[i - 5] : out[i];
}

static __global__ void exchange(muster_device d, muster_unit unit, uint64_t word, report *reported)
{
    note(reported, muster_device_exchange(d, unit, word, reported->values, NULL));
}

/* Each round's words differ, so one that is stale or torn spoils a sum. */
static __global__ void sums(muster_device d, muster_unit unit, int64_t count, report *reported)
{
    const int64_t ranks = muster_device_ranks(d);
    const int64_t spread = 0x100010001;
    for (int64_t i = 1, sum = 0; i <= count; i++) {
        pause_at_random(d, i, 2000);
        muster_code code =
            muster_device_sum(d, unit, i * spread * (muster_device_rank(d) + 1), &sum);
        if ((code != MUSTER_OK || i == count) && !note(reported, code))
            return;
        if (sum != i * spread * (ranks * (ranks + 1) / 2))
            atomicAdd(&reported->faults, 1);
    }
}

static muster_code do_helpers(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    uint64_t word = puppet_uint(call, "word", 0);
    bool vote = puppet_uint(call, "vote", 0);
    if (plan.code == MUSTER_OK)
        helpers<<<1, plan.threads, 0, plan.stream>>>(plan.d, word, vote, plan.reported);
    return plan.code;
}

static muster_code do_kernel_exchange(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    uint64_t word = puppet_uint(call, "word", 0);
    if (plan.code == MUSTER_OK)
        exchange<<<plan.blocks, plan.threads, 0, plan.stream>>>(plan.d, plan.unit, word,
                                                                plan.reported);
    return plan.code;
}

static muster_code do_sums(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    int64_t count = puppet_int(call, "count", 1);
    if (plan.code == MUSTER_OK)
        sums<<<plan.blocks, plan.threads, 0, plan.stream>>>(plan.d, plan.unit, count,
                                                            plan.reported);
    return plan.code;
}

static part own_part({ { "helpers", do_helpers },
                       { "kernel_exchange", do_kernel_exchange },
                       { "sums", do_sums } },
                     { (const void *)helpers, (const void *)exchange, (const void *)sums });
