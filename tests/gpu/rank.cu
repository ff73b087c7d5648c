/* The GPU puppet's start, its ranks, and what it can tell about the process. */
#include <dlfcn.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "rank.h"

static std::vector<puppet_command> &all_commands()
{
    static std::vector<puppet_command> commands;
    return commands;
}

static std::vector<const void *> &all_kernels()
{
    static std::vector<const void *> kernels;
    return kernels;
}

part::part(std::initializer_list<puppet_command> commands,
           std::initializer_list<const void *> kernels)
{
    all_commands().insert(all_commands().end(), commands);
    all_kernels().insert(all_kernels().end(), kernels);
}

void must(cudaError_t error)
{
    if (error != cudaSuccess)
        puppet_die("%s", cudaGetErrorString(error));
}

gpu_rank &rank_at(uint64_t handle)
{
    static gpu_rank ranks[MUSTER_WIRE_SEATS_MAX];
    if (handle >= MUSTER_WIRE_SEATS_MAX)
        puppet_die("h is too large");
    return ranks[handle];
}

gpu_rank &rank_of(puppet_call *call)
{
    gpu_rank &rank = rank_at(puppet_uint(call, "h", 0));
    muster_gpu_ordinal(*puppet_handle(call), &rank.device); /* It fails after the close. */
    must(cudaSetDevice(rank.device));
    return rank;
}

cudaStream_t stream_of(puppet_call *call)
{
    cudaStream_t &stream = rank_of(call).streams[puppet_uint(call, "stream", 0) % 2];
    if (!stream)
        must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

muster_unit unit_of(puppet_call *call)
{
    const char *names[] = { "thread", "warp", "block", "grid" };
    const char *name = puppet_text(call, "unit", "block");
    for (int unit = 0; unit < 4; unit++)
        if (!strcmp(name, names[unit]))
            return (muster_unit)unit;
    puppet_die("there is no unit %s", name);
}

launch_plan plan_of(puppet_call *call)
{
    int lanes = 0;
    must(cudaDeviceGetAttribute(&lanes, cudaDevAttrWarpSize, rank_of(call).device));
    const unsigned usual_threads[] = { 1, (unsigned)lanes, 128, 128 };
    muster_barrier *barrier = *puppet_handle(call);
    muster_label label = {};
    launch_plan plan = {};
    plan.unit = unit_of(call);
    plan.threads = (unsigned)puppet_uint(call, "threads", usual_threads[plan.unit]);
    plan.blocks = (unsigned)puppet_uint(call, "blocks", plan.unit == MUSTER_GRID ? 5 : 1);
    plan.stream = stream_of(call);
    plan.reported = rank_of(call).reported;
    plan.code = muster_gpu_label(barrier, puppet_text(call, "label", NULL), "kernel.cu", 7, &label);
    if (plan.code == MUSTER_OK)
        plan.code = muster_gpu_device(barrier, &plan.d);
    plan.d =
        muster_detail_on_channel(plan.d, (uint32_t)puppet_uint(call, "on_channel", plan.d.channel));
    plan.d.label = label.hash;
    plan.d.site = (uint16_t)label.site;
    plan.d.flags |= puppet_uint(call, "relaxed", 0) ? MUSTER_DETAIL_RELAXED : 0;
    if (puppet_uint(call, "clears", 1))
        must(cudaMemsetAsync(plan.reported, 0, sizeof(report), plan.stream));
    return plan;
}

/* Loads the kernels, and lets the process's cards use each other's memory where they can. */
static void device_prepare(int device)
{
    static std::mutex lock;
    static std::set<int> prepared;
    const std::lock_guard<std::mutex> held(lock);
    if (prepared.count(device))
        return;
    cudaFuncAttributes unused;
    for (const void *kernel : all_kernels())
        must(cudaFuncGetAttributes(&unused, kernel));
    for (int peer : prepared) {
        (void)cudaSetDevice(peer);
        (void)cudaDeviceEnablePeerAccess(device, 0);
        must(cudaSetDevice(device));
        (void)cudaDeviceEnablePeerAccess(peer, 0);
    }
    (void)cudaGetLastError();
    prepared.insert(device);
}

static muster_code do_gpu_open(puppet_call *call)
{
    gpu_rank &rank = rank_at(puppet_uint(call, "h", 0));
    muster_options options = puppet_options(call);
    /* Most tests go on after a failure, and have sibling ranks in the context. */
    options.recover = (uint32_t)puppet_uint(call, "recover", !options.fatal);
    bool is_bare = puppet_uint(call, "bare", 0);
    /* A handle that is opened again stays with its streams and its memory. */
    int device = (int)puppet_int(call, "device", rank.reported ? rank.device : MUSTER_GPU_BY_RANK);
    rank.barrier = puppet_handle(call);
    muster_code code = muster_gpu_open(&options, device, rank.barrier);
    if (code != MUSTER_OK || rank.reported || is_bare)
        return code;
    device_prepare(rank_of(call).device);
    must(cudaMalloc((void **)&rank.reported, sizeof(report)));
    must(cudaMalloc((void **)&rank.payload, payload_words * sizeof *rank.payload));
    must(cudaMemsetAsync(rank.reported, 0, sizeof(report), stream_of(call)));
    must(cudaMemsetAsync(rank.payload, 0, payload_words * sizeof *rank.payload, stream_of(call)));
    must(cudaStreamSynchronize(stream_of(call)));
    return code;
}

static muster_code do_finish(puppet_call *call)
{
    report found = {};
    cudaStream_t stream = stream_of(call);
    cudaError_t error = cudaStreamSynchronize(stream);
    if (error == cudaSuccess) {
        must(cudaMemcpyAsync(&found, rank_of(call).reported, sizeof found, cudaMemcpyDefault,
                             stream));
        must(cudaStreamSynchronize(stream));
    }
    std::vector<uint64_t> codes;
    for (uint64_t code = 0; code < 32; code++)
        if (found.codes >> code & 1)
            codes.push_back(code);
    puppet_put_text(call, "gpu_error", error == cudaSuccess ? "" : cudaGetErrorString(error));
    puppet_put_list(call, "codes", codes.data(), codes.size());
    puppet_put_uint(call, "faults", found.faults);
    puppet_put_uint(call, "digest", found.digest);
    puppet_put_list(call, "values", found.values, puppet_uint(call, "values", 0));
    puppet_put_result(call, &found.result);
    return muster_check(*puppet_handle(call));
}

static muster_code do_is_busy(puppet_call *call)
{
    puppet_put_int(call, "busy", cudaStreamQuery(stream_of(call)) != cudaSuccess);
    (void)cudaGetLastError();
    return MUSTER_OK;
}

static muster_code do_gpu_count(puppet_call *call)
{
    int count = -1;
    muster_code code = muster_gpu_count(&count);
    puppet_put_int(call, "count", count);
    return code;
}

/* Asks the driver, since the runtime would make a context to answer. */
static muster_code do_contexts(puppet_call *call)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!driver)
        puppet_die("the driver is not loaded");
    auto current_get = (int (*)(void **))dlsym(driver, "cuCtxGetCurrent");
    auto state_get = (int (*)(int, unsigned *, int *))dlsym(driver, "cuDevicePrimaryCtxGetState");
    std::vector<uint64_t> active;
    void *current = NULL;
    unsigned flags;
    current_get(&current);
    for (int device = 0, is_active; state_get(device, &flags, &is_active) == 0; device++)
        if (is_active)
            active.push_back(device);
    puppet_put_list(call, "active", active.data(), active.size());
    puppet_put_int(call, "has_current", current != NULL);
    return MUSTER_OK;
}

/* Connects the rank, and tells how its agents reach the inboxes. */
static muster_code do_route(puppet_call *call)
{
    muster_device d = {};
    uint32_t version = (uint32_t)puppet_uint(call, "version", MUSTER_DEVICE_VERSION);
    muster_code code = muster_gpu_device_of_version(*puppet_handle(call), &d, version);
    uint64_t generation_word = 0;
    if (code == MUSTER_OK)
        must(cudaMemcpy(&generation_word, &d.state->generation_word, sizeof generation_word,
                        cudaMemcpyDefault));
    puppet_put_int(call, "is_quick", !(generation_word & MUSTER_DETAIL_BY_RECORD));
    puppet_put_int(call, "is_peer", (d.flags & MUSTER_DETAIL_DEVICE_INBOX) != 0);
    return code;
}

static muster_code do_card(puppet_call *call)
{
    size_t free_bytes;
    size_t all_bytes;
    int has_host_atomics;
    const int device = rank_of(call).device;
    must(cudaMemGetInfo(&free_bytes, &all_bytes));
    must(cudaDeviceGetAttribute(&has_host_atomics, cudaDevAttrHostNativeAtomicSupported, device));
    puppet_put_uint(call, "free_bytes", free_bytes);
    puppet_put_int(call, "has_host_atomics", has_host_atomics);
    return MUSTER_OK;
}

/* Opens a barrier of two ranks, passes it on streams, and closes it, many times. */
static muster_code do_cycles(puppet_call *call)
{
    muster_options options = puppet_options(call);
    muster_code code = MUSTER_OK;
    options.ranks = 2;
    for (uint64_t left = puppet_uint(call, "count", 1); left > 0 && code == MUSTER_OK; left--) {
        muster_barrier *pair[2] = {};
        for (options.rank = 0; options.rank < 2 && code == MUSTER_OK; options.rank++)
            code = muster_gpu_open(&options, rank_at(options.rank).device, &pair[options.rank]);
        for (int rank = 0; rank < 2 && code == MUSTER_OK; rank++)
            code = muster_gpu_wait(pair[rank], rank_at(rank).streams[0], NULL);
        muster_close(pair[0]);
        muster_close(pair[1]);
    }
    return code;
}

/* A link that is reported but leads nowhere: after `decoy`, the next inbox descriptor that goes to
 * the daemon is swapped for the one before it, so the peers' writes land in the wrong memory. */
static int last_sent_fd = -1;
static bool keeps_next;
static bool swaps_next;

extern "C" ssize_t sendmsg(int socket, const msghdr *message, int flags)
{
    static auto real = (ssize_t(*)(int, const msghdr *, int))dlsym(RTLD_NEXT, "sendmsg");
    cmsghdr *control = CMSG_FIRSTHDR(message);
    if (control && control->cmsg_type == SCM_RIGHTS) {
        int *fd = (int *)CMSG_DATA(control);
        last_sent_fd = keeps_next ? dup(*fd) : last_sent_fd;
        *fd = swaps_next ? last_sent_fd : *fd;
        keeps_next = swaps_next = false;
    }
    return real(socket, message, flags);
}

static muster_code do_decoy(puppet_call *call)
{
    muster_options options = MUSTER_OPTIONS_INIT;
    muster_barrier *other;
    options.name = "decoy";
    options.rank = 0;
    options.ranks = 1;
    keeps_next = true;
    muster_code code = muster_gpu_open(&options, rank_of(call).device, &other);
    swaps_next = true;
    return code;
}

static part own_part({ { "gpu_open", do_gpu_open },
                       { "finish", do_finish },
                       { "is_busy", do_is_busy },
                       { "gpu_count", do_gpu_count },
                       { "contexts", do_contexts },
                       { "route", do_route },
                       { "card", do_card },
                       { "cycles", do_cycles },
                       { "decoy", do_decoy } },
                     {});

int main()
{
    all_commands().push_back({ NULL, NULL });
    return puppet_main(all_commands().data());
}
