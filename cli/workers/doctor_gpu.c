/* The tests of `muster doctor` on either vendor's cards. */
#include <errno.h>
#include <muster/gpu.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "cli/workers/doctor.h"
#include "common/util/clock.h"

extern const char doctor_kernels_image[];

muster_code pinned_allocate(size_t size, void **host)
{
    *host = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*host == MAP_FAILED)
        return error_set_exhausted("allocate the test's memory", errno);
    return vendor_pin(*host, size);
}

muster_code kernels_open(struct kernels *kernels, int device)
{
    static const char *const names[] = { KERNEL_NAMES };
    struct vendor_visit visit;
    void *report = NULL;
    int cards;
    *kernels = (struct kernels){ 0 };
    muster_code code = vendor_count(&cards); /* It loads the driver. */
    if (code == MUSTER_OK)
        code = vendor_card_open(device, &kernels->card);
    if (code == MUSTER_OK)
        code = vendor_enter(&kernels->card, false, &visit);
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
    struct vendor_visit visit;
    muster_code code = vendor_enter(&kernels->card, false, &visit);
    if (code != MUSTER_OK)
        return code;
    code = vendor_launch(kernels->functions[kernel], KERNEL_THREADS, kernels->stream,
                         &kernels->arguments, false);
    vendor_leave(&visit);
    return code;
}

muster_code kernel_run(struct kernels *kernels, enum kernel_id kernel)
{
    muster_code code = kernel_enqueue(kernels, kernel);
    return code == MUSTER_OK ? vendor_stream_finish(kernels->stream) : code;
}

muster_code visibility_round(struct kernels *kernels, muster_barrier *barrier, uint32_t round)
{
    kernels->arguments.round = round;
    muster_code code = kernel_enqueue(kernels, KERNEL_WRITE);
    if (code == MUSTER_OK)
        code = muster_gpu_wait(barrier, kernels->stream, "stream");
    if (code == MUSTER_OK)
        code = kernel_run(kernels, KERNEL_CHECK);
    return code == MUSTER_OK ? muster_gpu_drain(barrier) : code;
}

#define ROUNDS 20
#define TIMED_WAITS 200

struct pair {
    int rank;
    int card[2];
    muster_barrier *host; /* For set-up, and for what the ranks have found. */
    muster_barrier *barrier;
    struct kernels kernels;
    char fault[256]; /* The first, or empty. It is the same in both ranks. */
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

static muster_code faults_gather(struct pair *pair, const char *memory, const char *place)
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
            code = faults_gather(pair, memory, "on a stream");
    }
    kernels->arguments.round = ROUNDS + 1;
    kernels->arguments.count = ROUNDS;
    if (code == MUSTER_OK)
        code = kernel_run(kernels, KERNEL_ROUNDS);
    return code == MUSTER_OK ? faults_gather(pair, memory, "in a kernel") : code;
}

/* HIP does not promise that its ordinary memory is coherent, but programs rely on it. */
static muster_code memories_test(struct pair *pair)
{
    muster_code code = memory_test(pair, vendor_allocate_coherent, "memory");
    if (code == MUSTER_OK && pair->kernels.card.vendor == SEGMENT_GPU_AMD)
        code = memory_test(pair, vendor_allocate, "hipMalloc's memory");
    return code;
}

static int pair_judge(const struct pair *pair, const muster_info *info, bool has_access)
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

int pair_test(int first_card, int second_card)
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
    int status = code == MUSTER_OK ? pair_judge(&pair, &info, has_access) : TEST_FAILED;
    fflush(stdout); /* Before the other rank can tell of this one's leaving. */
    if (code == MUSTER_OK && muster_wait(pair.host, "told", NULL) != MUSTER_OK)
        status = TEST_FAILED;
    muster_close(pair.barrier);
    muster_close(pair.host);
    return status;
}
