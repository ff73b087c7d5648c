/* The GPU worker of `muster doctor`, with the tests that protocol.h lists. It runs its kernels
 * through the library's vendor layer, so it links no runtime, and runs on every card that the
 * library does. */
#include <errno.h>
#include <muster/gpu.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "cli/workers/doctor.h"
#include "cli/workers/doctor_kernels.h"
#include "common/util/clock.h"
#include "gpu/timer.h"
#include "gpu/vendor.h"

/* Running the kernels of doctor_kernels.cu */

extern const char doctor_kernels_image[];

/* One rank's kernels and stream. They are never freed, since after a failure that could hang. */
struct kernels {
    struct vendor_card card;
    void *functions[KERNEL_COUNT];
    void *stream;
    const struct kernel_report *report; /* Complete once the stream has finished. */
    struct kernel_arguments arguments;  /* The caller fills in all but the report. */
};

/* Zeroed host memory that every card can use. */
static muster_code pinned_allocate(size_t size, void **host)
{
    *host = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*host == MAP_FAILED)
        return error_set_exhausted("allocate the test's memory", errno);
    return vendor_pin(*host, size);
}

/* Loads the kernels on the card, and leaves the card as the thread's current device, for later
 * calls of the vendor layer. Call it while no wait is queued: the driver may wait for all work on
 * the card. */
static muster_code kernels_open(struct kernels *kernels, int device)
{
    static const char *const names[] = { KERNEL_NAMES };
    struct vendor_saved saved;
    void *report = NULL;
    int cards;
    *kernels = (struct kernels){ 0 };
    muster_code code = vendor_count(&cards); /* It loads the driver. */
    if (code == MUSTER_OK)
        code = vendor_card_open(device, &kernels->card);
    if (code == MUSTER_OK)
        code = vendor_enter(&kernels->card, false, &saved);
    if (code == MUSTER_OK)
        code = vendor_module_load(doctor_kernels_image, names, KERNEL_COUNT, kernels->functions);
    if (code == MUSTER_OK)
        code = vendor_stream_create(&kernels->stream);
    if (code == MUSTER_OK)
        code = pinned_allocate(sizeof *kernels->report, &report);
    if (code == MUSTER_OK)
        code = vendor_pinned_address(report, (void **)&kernels->arguments.report);
    kernels->report = report;
    return code;
}

static muster_code kernel_enqueue(struct kernels *kernels, enum kernel_id kernel)
{
    struct vendor_saved saved;
    muster_code code = vendor_enter(&kernels->card, false, &saved);
    if (code != MUSTER_OK)
        return code;
    code = vendor_launch(kernels->functions[kernel], KERNEL_THREADS, kernels->stream,
                         &kernels->arguments, false);
    vendor_leave(&saved);
    return code;
}

/* Launches the kernel, and waits for the stream. */
static muster_code kernel_run(struct kernels *kernels, enum kernel_id kernel)
{
    muster_code code = kernel_enqueue(kernels, kernel);
    return code == MUSTER_OK ? vendor_stream_finish(kernels->stream) : code;
}

/* Writes the round's number, waits on the stream, and checks the other ranks' writes. Blocks until
 * all that has run. */
static muster_code visibility_round(struct kernels *kernels, muster_barrier *barrier,
                                    uint32_t round)
{
    kernels->arguments.round = round;
    muster_code code = kernel_enqueue(kernels, KERNEL_WRITE);
    if (code == MUSTER_OK)
        code = muster_gpu_wait(barrier, kernels->stream, "stream");
    if (code == MUSTER_OK)
        code = kernel_run(kernels, KERNEL_CHECK);
    return code == MUSTER_OK ? muster_gpu_drain(barrier) : code;
}

/* The test "mode" */

static struct kernels ring[TEST_RANKS_MAX]; /* By rank. */

/* Opens all ranks, on `cards` cards in turn from first_card. Then muster_gpu_device() connects each
 * rank to its peers, which for mode peer also runs the probe. */
static muster_code ranks_open(struct ranks *ranks, muster_mode mode, int first_card, int cards)
{
    muster_options options = test_options();
    options.ranks = ranks->count;
    options.mode = mode;
    muster_device unused;
    muster_code code = MUSTER_OK;
    for (options.rank = 0; code == MUSTER_OK && options.rank < ranks->count; options.rank++)
        code = muster_gpu_open(&options, first_card + options.rank % cards,
                               &ranks->barrier[options.rank]);
    for (int rank = 0; code == MUSTER_OK && rank < ranks->count; rank++)
        code = muster_gpu_device(ranks->barrier[rank], &unused);
    return code;
}

/* Each rank shares an area with the next. The areas are in host memory, which every card reaches in
 * every mode. */
static muster_code ring_open(int ranks, int cards)
{
    struct visibility_area *areas = NULL;
    muster_code code = MUSTER_OK;
    for (int rank = 0; rank < ranks && code == MUSTER_OK; rank++) {
        struct kernel_arguments *arguments = &ring[rank].arguments;
        code = kernels_open(&ring[rank], rank % cards);
        if (code == MUSTER_OK && !areas)
            code = pinned_allocate((size_t)ranks * sizeof *areas, (void **)&areas);
        if (code == MUSTER_OK)
            code = vendor_pinned_address(&areas[rank], (void **)&arguments->own);
        if (code == MUSTER_OK)
            code = vendor_pinned_address(&areas[(rank + 1) % ranks], (void **)&arguments->others);
    }
    return code;
}

static muster_code ring_round(muster_barrier *barrier, int rank, int round, bool *is_visible)
{
    muster_code code = visibility_round(&ring[rank], barrier, (uint32_t)round);
    *is_visible = code == MUSTER_OK && !ring[rank].report->has_stale_read &&
                  !ring[rank].report->has_lost_write;
    return code;
}

static int mode_test(muster_mode mode, int cards)
{
    struct ranks ranks = { .count = MIN(MAX(cards, 2), TEST_RANKS_MAX),
                           .stream_round = ring_round };
    int status = TEST_FAILED;
    muster_code code = ranks_open(&ranks, mode, 0, cards);
    if (code != MUSTER_OK)
        status = test_error(code);
    else if (ring_open(ranks.count, cards) != MUSTER_OK)
        printf("cannot set up the test's kernels: %s\n", muster_last_error());
    else
        status = rounds_test(&ranks);
    fflush(stdout); /* In case the close hangs. */
    ranks_close(&ranks);
    return status;
}

/* The test "card" */

#define RATE_BASELINE_NS (500 * NS_PER_MS)
#define READINGS 20
#define CLOCK_SLACK_NS (100 * NS_PER_US)

/* The card's time minus the host's, and how far that may be off. */
struct reading {
    int64_t offset_ns;
    uint64_t error_ns;
};

static muster_code reading_take(struct kernels *kernels, struct reading *best)
{
    muster_code code = MUSTER_OK;
    best->error_ns = UINT64_MAX;
    for (int i = 0; i < READINGS && code == MUSTER_OK; i++) {
        uint64_t before_ns = clock_monotonic_ns();
        code = kernel_run(kernels, KERNEL_TIMER);
        uint64_t error_ns = (clock_monotonic_ns() - before_ns) / 2;
        if (error_ns < best->error_ns)
            *best =
                (struct reading){ (int64_t)(kernels->report->ns - before_ns - error_ns), error_ns };
    }
    return code;
}

/* Checks that the card's timer runs at the rate of the host's clock. The library corrects stamps
 * for drift, but deadlines go by the timer alone. The test allows for the timer's resolution by
 * adding info.clock_error_ns, which covers that resolution right after the open. */
static int rate_test(muster_barrier *barrier, int card)
{
    struct kernels kernels;
    struct reading first, last;
    muster_info info;
    muster_code code = muster_info_get(barrier, &info);
    if (code == MUSTER_OK)
        code = kernels_open(&kernels, card);
    if (code == MUSTER_OK)
        code = muster_gpu_device(barrier, &kernels.arguments.device);
    uint64_t started_ns = clock_monotonic_ns();
    if (code == MUSTER_OK)
        code = reading_take(&kernels, &first);
    clock_sleep(RATE_BASELINE_NS);
    if (code == MUSTER_OK)
        code = reading_take(&kernels, &last);
    if (code != MUSTER_OK)
        return test_error(code);
    double ppm_of_ns = 1e6 / (double)(clock_monotonic_ns() - started_ns);
    double drift_ppm = (double)llabs(last.offset_ns - first.offset_ns) * ppm_of_ns;
    double error_ppm = (double)(first.error_ns + last.error_ns + info.clock_error_ns) * ppm_of_ns;
    if (drift_ppm - error_ppm <= TIMER_MOST_DRIFT_PPM)
        return TEST_PASSED;
    printf("its timer drifts from the host's clock by %.0f parts in a million; Muster allows %d\n",
           drift_ppm, TIMER_MOST_DRIFT_PPM);
    return TEST_FAILED;
}

/* A stamp made on the card must lie between two readings of the host's clock. */
static int clock_test(muster_barrier *barrier)
{
    muster_result result;
    muster_info info;
    uint64_t before_ns = clock_wall_ns();
    muster_code code = muster_wait(barrier, NULL, &result);
    uint64_t after_ns = clock_wall_ns();
    if (code == MUSTER_OK)
        code = muster_info_get(barrier, &info);
    if (code != MUSTER_OK)
        return test_error(code);
    uint64_t nearest_ns = MIN(MAX(result.arrival, before_ns), after_ns);
    uint64_t off_ns = MAX(nearest_ns, result.arrival) - MIN(nearest_ns, result.arrival);
    double bound_us = (double)info.clock_error_ns / NS_PER_US;
    if (off_ns > info.clock_error_ns + CLOCK_SLACK_NS) {
        printf("its clock is %.1f us off the host's, and should be within %.1f us\n",
               (double)off_ns / NS_PER_US, bound_us);
        return TEST_FAILED;
    }
    printf("auto chooses %s%s%s; its clock is within %.1f us of the host's\n",
           muster_mode_name(info.mode), info.note[0] ? ", since " : "", info.note, bound_us);
    return TEST_PASSED;
}

static int card_test(int card)
{
    struct ranks ranks = { .count = 1 };
    muster_code code = ranks_open(&ranks, MUSTER_MODE_AUTO, card, 1);
    int status = code == MUSTER_OK ? rate_test(ranks.barrier[0], card) : test_error(code);
    if (status == TEST_PASSED)
        status = clock_test(ranks.barrier[0]);
    ranks_close(&ranks);
    return status == TEST_PASSED ? status : TEST_FAILED; /* Mode auto has to work. */
}

/* The test "pair": two cards, or one card twice. Each rank is a process, as in a real job. */

#define SET_UP_TIMEOUT_MS 60000 /* For the driver to start in the other process. */
#define ROUNDS 20
#define TIMED_WAITS 200

struct pair {
    int rank;
    int card[2];
    muster_barrier *host; /* A host barrier, for set-up and for exchanging results. */
    muster_barrier *barrier;
    struct kernels kernels;
    char fault[256]; /* The first write that was not seen, or empty. The same in both ranks. */
};

static muster_code pair_open(struct pair *pair)
{
    muster_info info;
    muster_options options = test_options();
    options.timeout_ms = SET_UP_TIMEOUT_MS;
    muster_code code = muster_open(&options, &pair->host);
    if (code == MUSTER_OK)
        code = muster_info_get(pair->host, &info);
    if (code != MUSTER_OK)
        return code;
    pair->rank = info.rank % 2;
    options = test_options();
    options.name = "pair";
    code = kernels_open(&pair->kernels, pair->card[pair->rank]);
    if (code == MUSTER_OK)
        code = muster_gpu_open(&options, pair->card[pair->rank], &pair->barrier);
    if (code == MUSTER_OK)
        code = muster_wait(pair->host, "opened", NULL);
    return code == MUSTER_OK ? muster_gpu_device(pair->barrier, &pair->kernels.arguments.device)
                             : code;
}

static muster_code words_swap(struct pair *pair, uint64_t own, uint64_t both[2])
{
    return muster_exchange(pair->host, NULL, own, both, 2, NULL);
}

static muster_code areas_share(struct pair *pair, muster_code (*allocate)(size_t, void **))
{
    struct kernel_arguments *arguments = &pair->kernels.arguments;
    uint64_t handle[VENDOR_HANDLE_WORDS];
    muster_code code = allocate(sizeof *arguments->own, (void **)&arguments->own);
    if (code == MUSTER_OK)
        code = vendor_zero(arguments->own, sizeof *arguments->own, pair->kernels.stream);
    if (code == MUSTER_OK)
        code = vendor_stream_finish(pair->kernels.stream);
    if (code == MUSTER_OK)
        code = vendor_share(arguments->own, handle);
    for (int i = 0; i < VENDOR_HANDLE_WORDS && code == MUSTER_OK; i++) {
        uint64_t both[2] = { 0 };
        code = words_swap(pair, handle[i], both);
        handle[i] = both[!pair->rank];
    }
    return code == MUSTER_OK ? vendor_share_open(handle, (void **)&arguments->others) : code;
}

/* Exchanges what the two ranks' kernels found, and describes the first fault in pair->fault. Each
 * rank sends 0 for no fault, 1 for has_stale_read, or 2 for has_lost_write. */
static muster_code faults_exchange(struct pair *pair, const char *memory, const char *place)
{
    const struct kernel_report *report = pair->kernels.report;
    uint64_t both[2] = { 0 };
    muster_code code = muster_check(pair->barrier);
    if (code == MUSTER_OK)
        code = words_swap(pair, report->has_lost_write ? 2 : report->has_stale_read, both);
    int reader = both[1] > both[0];
    if (both[reader] && !pair->fault[0])
        snprintf(pair->fault, sizeof pair->fault,
                 "after a wait %s, card %d did not see what card %d had written to %s on card %d",
                 place, pair->card[reader], pair->card[!reader], memory,
                 pair->card[both[reader] == 2 ? reader : !reader]);
    return code;
}

static muster_code memory_test(struct pair *pair, muster_code (*allocate)(size_t, void **),
                               const char *memory)
{
    struct kernels *kernels = &pair->kernels;
    muster_code code = areas_share(pair, allocate);
    for (uint32_t round = 1; round <= ROUNDS && code == MUSTER_OK; round++) {
        code = visibility_round(kernels, pair->barrier, round);
        if (code == MUSTER_OK)
            code = faults_exchange(pair, memory, "on a stream");
    }
    kernels->arguments.round = ROUNDS + 1;
    kernels->arguments.count = ROUNDS;
    if (code == MUSTER_OK)
        code = kernel_run(kernels, KERNEL_ROUNDS);
    return code == MUSTER_OK ? faults_exchange(pair, memory, "in a kernel") : code;
}

/* Tests coherent memory, and on AMD cards also hipMalloc's. HIP does not promise that the latter is
 * coherent between cards, but programs rely on it. */
static muster_code memories_test(struct pair *pair)
{
    muster_code code = memory_test(pair, vendor_allocate_coherent, "memory");
    if (code == MUSTER_OK && pair->kernels.card.vendor == SEGMENT_GPU_AMD)
        code = memory_test(pair, vendor_allocate, "hipMalloc's memory");
    return code;
}

static int pair_report(const struct pair *pair, const muster_info *info, bool has_access)
{
    if (pair->rank == 0) {
        printf("mode %s, %.1f us a wait in a kernel; %s%s%s\n", muster_mode_name(info->mode),
               (double)pair->kernels.report->ns / NS_PER_US,
               pair->fault[0] ? pair->fault
               : has_access   ? "data arrives both ways"
                              : "kernels cannot use each other's memory",
               info->note[0] ? "; " : "", info->note);
    }
    if (pair->fault[0] || strstr(info->note, SEGMENT_NOTE_LOST_WRITE))
        return TEST_FAILED;
    bool could_be_peer = pair->kernels.card.inboxes && pair->card[0] != pair->card[1];
    bool is_slow = !has_access || (could_be_peer && info->mode != MUSTER_MODE_PEER);
    return is_slow ? TEST_UNSUPPORTED : TEST_PASSED;
}

/* Rank 0 prints the result. Rank 1 prints only the error of a call that has failed. */
static int pair_test(int first_card, int second_card)
{
    struct pair pair = { .card = { first_card, second_card } };
    muster_info info;
    muster_code code = pair_open(&pair);
    bool has_access = code == MUSTER_OK && vendor_can_access(first_card, second_card) &&
                      vendor_can_access(second_card, first_card);
    if (has_access)
        code = memories_test(&pair);
    pair.kernels.arguments.count = TIMED_WAITS;
    if (code == MUSTER_OK)
        code = kernel_run(&pair.kernels, KERNEL_LATENCY);
    if (code == MUSTER_OK)
        code = muster_check(pair.barrier);
    if (code == MUSTER_OK)
        code = muster_info_get(pair.barrier, &info);
    if (code != MUSTER_OK)
        test_error(code);
    int status = code == MUSTER_OK ? pair_report(&pair, &info, has_access) : TEST_FAILED;
    fflush(stdout); /* Before the other rank can report that this one left. */
    if (code == MUSTER_OK && muster_wait(pair.host, "told", NULL) != MUSTER_OK)
        status = TEST_FAILED;
    muster_close(pair.barrier);
    muster_close(pair.host);
    return status;
}

static int number(const char *text)
{
    return (int)strtol(text, NULL, 10);
}

int main(int argc, char **argv)
{
    int cards;
    alarm(TEST_TIMEOUT_S);
    muster_code code = muster_gpu_count(&cards);
    if (code != MUSTER_OK)
        return test_error(code);
    if (argc == 2 && !strcmp(argv[1], "count")) {
        printf("%d\n", cards);
        return TEST_PASSED;
    }
    if (argc == 3 && !strcmp(argv[1], "card"))
        return card_test(number(argv[2]));
    if (argc == 4 && !strcmp(argv[1], "pair"))
        return pair_test(number(argv[2]), number(argv[3]));
    for (muster_mode mode = MUSTER_MODE_PEER; argc == 3 && mode <= MUSTER_MODE_PARKED; mode++)
        if (!strcmp(argv[1], "mode") && !strcmp(argv[2], muster_mode_name(mode)))
            return mode_test(mode, cards);
    return test_usage();
}
