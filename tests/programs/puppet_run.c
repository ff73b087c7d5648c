/* The `run` command: many generations back to back, checked against a ledger.
 *
 * The ledger is a file that all ranks map, with one page each. It does not grow with the run, and
 * it outlives a killed rank. tests/harness/ledger.py makes it and reads it. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fake_clock.h"
#include "proto/clock.h"
#include "puppet.h"

#define RING 4 /* Ranks are at most two generations apart. */
#define PAYLOAD_WORDS 8

enum breach {
    BREACH_NONE,
    BREACH_EARLY_PASS,
    BREACH_STALE_PAYLOAD,
    BREACH_WRONG_GENERATION,
    BREACH_ARRIVAL_NOT_AFTER_RELEASE,
    BREACH_RELEASE_NOT_LARGEST
};

/* Only its rank writes a page. Generations here count from 1, whatever the barrier's first is. */
struct page {
    uint64_t entered;    /* Written before each arrival. */
    uint64_t passed;     /* Written after the rings. */
    uint64_t dropped_at; /* Written before that arrival. */
    uint64_t breach;     /* The first, with the three words below. */
    uint64_t breach_generation;
    uint64_t breach_peer;
    uint64_t breach_seen;
    uint64_t unused;
    uint64_t arrival[RING];
    uint64_t digest[RING]; /* Of every release so far: equal digests mean equal histories. */
    uint64_t payload[2][PAYLOAD_WORDS];
};

struct run {
    muster_barrier *barrier;
    struct page *pages;
    struct page *mine;
    uint32_t ranks;
    uint64_t random;
    uint64_t delay_ns; /* The longest, before one arrival in delay_every. */
    uint64_t delay_every;
    uint64_t jitter_ns; /* How far the wall clock jumps, either way, between arrivals. */
    bool mixes_forms;
    bool omits_barrier; /* Two planted bugs, to show that the checks can fail. */
    bool passes_early;
    muster_result last;
    uint64_t digest;
};

/* Relaxed on purpose: only the barrier under test may order the ledger. */
static uint64_t get(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

static void put(uint64_t *word, uint64_t value) /* NOLINT(readability-non-const-parameter) */
{
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

/* The finalizer of SplitMix64. */
static uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9ULL;
    value = (value ^ value >> 27) * 0x94d049bb133111ebULL;
    return value ^ value >> 31;
}

static uint64_t random_below(struct run *run, uint64_t limit)
{
    run->random += 0x9e3779b97f4a7c15ULL;
    return mix(run->random) % limit;
}

static void note_breach(struct run *run, enum breach breach, uint64_t generation, uint32_t peer,
                        uint64_t seen)
{
    if (get(&run->mine->breach))
        return;
    put(&run->mine->breach_generation, generation);
    put(&run->mine->breach_peer, peer);
    put(&run->mine->breach_seen, seen);
    put(&run->mine->breach, breach);
}

static void dawdle(struct run *run)
{
    if (run->delay_ns && random_below(run, run->delay_every) == 0)
        clock_nap(random_below(run, run->delay_ns));
    if (run->jitter_ns)
        fake_clock_set_thread((int64_t)(random_below(run, 2 * run->jitter_ns) - run->jitter_ns));
}

static void enter(struct run *run, uint64_t generation)
{
    for (size_t i = 0; i < PAYLOAD_WORDS; i++)
        put(&run->mine->payload[generation & 1][i], generation);
    put(&run->mine->entered, generation);
}

static void check_peers_arrived(struct run *run, uint64_t generation)
{
    for (uint32_t peer = 0; peer < run->ranks; peer++) {
        const struct page *page = &run->pages[peer];
        uint64_t dropped_at = get(&page->dropped_at);
        if (dropped_at && dropped_at < generation)
            continue;
        uint64_t seen = get(&page->entered);
        if (seen < generation)
            note_breach(run, BREACH_EARLY_PASS, generation, peer, seen);
        for (size_t i = 0; i < PAYLOAD_WORDS; i++)
            if ((seen = get(&page->payload[generation & 1][i])) != generation)
                note_breach(run, BREACH_STALE_PAYLOAD, generation, peer, seen);
    }
}

/* Peers log an arrival after they pass, so this runs one generation behind. A rank that drops never
 * learns its stamp, which leaves only an upper bound there. */
static void check_release_was_largest(struct run *run, uint64_t generation, muster_stamp release)
{
    uint64_t largest = 0;
    bool is_known = true;
    for (uint32_t peer = 0; peer < run->ranks; peer++) {
        uint64_t dropped_at = get(&run->pages[peer].dropped_at);
        uint64_t arrival = get(&run->pages[peer].arrival[generation % RING]);
        is_known &= dropped_at != generation;
        if (arrival > largest && (!dropped_at || dropped_at > generation))
            largest = arrival;
    }
    if (is_known ? largest != release : largest > release)
        note_breach(run, BREACH_RELEASE_NOT_LARGEST, generation, 0, largest);
}

static void log_pass(struct run *run, uint64_t generation, const muster_result *result)
{
    check_peers_arrived(run, generation);
    if (generation > 1) {
        if (result->generation != run->last.generation + 1)
            note_breach(run, BREACH_WRONG_GENERATION, generation, 0, result->generation);
        if (result->arrival <= run->last.release)
            note_breach(run, BREACH_ARRIVAL_NOT_AFTER_RELEASE, generation, 0, result->arrival);
        check_release_was_largest(run, generation - 1, run->last.release);
    }
    run->last = *result;
    run->digest = mix(run->digest ^ result->release);
    put(&run->mine->arrival[generation % RING], result->arrival);
    put(&run->mine->digest[generation % RING], run->digest);
    /* For the test, which reads the page after a kill at any instruction: the rings come first. */
    __atomic_store_n(&run->mine->passed, generation, __ATOMIC_RELEASE);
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
        check_peers_arrived(run, generation);
    code = form < 6 ? MUSTER_PENDING : muster_try_await(run->barrier, token, 0, result);
    return code == MUSTER_PENDING ? muster_await(run->barrier, token, result) : code;
}

static muster_code run_generations(struct run *run, uint64_t generations, uint64_t drop_at)
{
    for (uint64_t generation = 1; generation <= generations; generation++) {
        dawdle(run);
        enter(run, generation);
        if (generation == drop_at) {
            put(&run->mine->dropped_at, generation);
            return muster_arrive_and_drop(run->barrier, NULL);
        }
        muster_result result = { 0 };
        muster_code code = meet(run, generation, &result);
        if (code != MUSTER_OK)
            return code;
        log_pass(run, generation, &result);
    }
    return MUSTER_OK;
}

static struct page *ledger_map(const char *path, size_t size)
{
    int fd = open(path, O_RDWR | O_CLOEXEC);
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (pages == MAP_FAILED)
        puppet_die("cannot map the ledger '%s'", path);
    close(fd);
    return pages;
}

static muster_code do_run(struct puppet_call *call)
{
    muster_info info;
    if (muster_info_get(*puppet_handle(call), &info) != MUSTER_OK)
        puppet_die("run: %s", muster_last_error());
    const char *plant = puppet_text(call, "plant", "");
    size_t size = (size_t)info.ranks * sizeof(struct page);
    struct run run = {
        .barrier = *puppet_handle(call),
        .pages = ledger_map(puppet_text(call, "ledger", ""), size),
        .ranks = (uint32_t)info.ranks,
        .random = mix(puppet_uint(call, "seed", 0) << 16 | (uint64_t)info.rank),
        .delay_ns = puppet_uint(call, "delay_us", 0) * NS_PER_US,
        .delay_every = puppet_uint(call, "delay_every", 1),
        .jitter_ns = puppet_uint(call, "jitter_ns", 0),
        .mixes_forms = puppet_int(call, "mix_forms", 0),
        .omits_barrier = !strcmp(plant, "no_barrier"),
        .passes_early = !strcmp(plant, "early_pass"),
    };
    run.mine = &run.pages[info.rank];
    muster_code code = run_generations(&run, puppet_uint(call, "generations", UINT64_MAX),
                                       puppet_uint(call, "drop_at", 0));
    puppet_put_result(call, &run.last);
    fake_clock_set_thread(0);
    munmap(run.pages, size);
    return code;
}

const struct puppet_command puppet_run_commands[] = { { "run", do_run }, { NULL, NULL } };
