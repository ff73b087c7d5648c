/* The `run` command: many generations back to back, checked against a ledger. */
#include <string.h>

#include "common/util/clock.h"
#include "fake_clock.h"
#include "ledger.h"

struct run {
    muster_barrier *barrier;
    struct ledger ledger;
    uint64_t random;
    uint64_t delay_ns; /* The longest, before one arrival in delay_every. */
    uint64_t delay_every;
    uint64_t jitter_ns; /* How far the wall clock jumps, either way, between arrivals. */
    bool mixes_forms;
    bool omits_barrier; /* Two planted bugs, to show that the checks can fail. */
    bool passes_early;
};

static uint64_t random_below(struct run *run, uint64_t limit)
{
    run->random += 0x9e3779b97f4a7c15ULL;
    return mix(run->random) % limit;
}

static void dawdle(struct run *run)
{
    if (run->delay_ns && random_below(run, run->delay_every) == 0)
        clock_sleep(random_below(run, run->delay_ns));
    if (run->jitter_ns)
        fake_clock_set_thread((int64_t)(random_below(run, 2 * run->jitter_ns) - run->jitter_ns));
}

static muster_code meet(struct run *run, uint64_t generation, muster_result *result)
{
    if (run->omits_barrier)
        return MUSTER_OK;
    uint64_t form = run->mixes_forms ? random_below(run, 8) : 0;
    const char *label = form & 1 ? (generation % 3 ? "step" : "save") : NULL;
    if (form < 4 && !run->passes_early)
        return muster_wait(run->barrier, label, result);

    muster_token token;
    muster_code code = muster_arrive(run->barrier, label, &token);
    if (code != MUSTER_OK)
        return code;
    if (run->passes_early)
        check_peers_arrived(&run->ledger, generation);
    code = form < 6 ? MUSTER_PENDING : muster_try_await(run->barrier, token, 0, result);
    return code == MUSTER_PENDING ? muster_await(run->barrier, token, result) : code;
}

static muster_code run_generations(struct run *run, uint64_t generations, uint64_t drop_at)
{
    for (uint64_t generation = 1; generation <= generations; generation++) {
        dawdle(run);
        enter(&run->ledger, generation);
        if (generation == drop_at) {
            put(&run->ledger.mine->dropped_at, generation);
            return muster_arrive_and_drop(run->barrier, NULL);
        }
        muster_result result = { 0 };
        muster_code code = meet(run, generation, &result);
        if (code != MUSTER_OK)
            return code;
        log_pass(&run->ledger, generation, &result);
    }
    return MUSTER_OK;
}

static muster_code do_run(struct puppet_call *call)
{
    const char *plant = puppet_text(call, "plant", "");
    struct ledger ledger = ledger_open(call);
    struct run run = {
        .barrier = *puppet_handle(call),
        .ledger = ledger,
        .random = mix(puppet_uint(call, "seed", 0) << 16 | (uint64_t)(ledger.mine - ledger.pages)),
        .delay_ns = puppet_uint(call, "delay_us", 0) * NS_PER_US,
        .delay_every = puppet_uint(call, "delay_every", 1),
        .jitter_ns = puppet_uint(call, "jitter_ns", 0),
        .mixes_forms = puppet_int(call, "mix_forms", 0),
        .omits_barrier = !strcmp(plant, "no_barrier"),
        .passes_early = !strcmp(plant, "early_pass"),
    };
    muster_code code = run_generations(&run, puppet_uint(call, "generations", UINT64_MAX),
                                       puppet_uint(call, "drop_at", 0));
    puppet_put_result(call, &run.ledger.last);
    fake_clock_set_thread(0);
    ledger_close(&ledger);
    return code;
}

const struct puppet_command puppet_run_commands[] = { { "run", do_run }, { NULL, NULL } };
