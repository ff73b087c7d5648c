/* Launches kernels that wait as a whole grid. Host code for nvcc and hipcc, because only the
 * program's own runtime knows its kernels. Calls leave the thread's current device as it was. */
#ifndef MUSTER_LAUNCH_H
#define MUSTER_LAUNCH_H

#include <stdio.h>

#include <muster/gpu.h>
#include <muster/multi_grid.h>

#ifdef __HIPCC__
#define MUSTER_DETAIL_RUNTIME(name) hip##name
#define MUSTER_DETAIL_ATTRIBUTE(in_cuda, in_hip) hipDeviceAttribute##in_hip
#else
#define MUSTER_DETAIL_RUNTIME(name) cuda##name
#define MUSTER_DETAIL_ATTRIBUTE(in_cuda, in_hip) cudaDevAttr##in_cuda
#endif

namespace muster
{

/* One rank's part of a launch. */
struct grid_launch {
    muster_barrier *barrier;
    dim3 grid;
    dim3 block;
    size_t shared_bytes;
    void *stream;
};

} // namespace muster

namespace muster_detail
{

typedef MUSTER_DETAIL_RUNTIME(Error_t) runtime_error;

inline muster_code runtime_check(runtime_error error, const char *action)
{
    if (error == MUSTER_DETAIL_RUNTIME(Success))
        return MUSTER_OK;
    (void)MUSTER_DETAIL_RUNTIME(GetLastError)();
    char text[256];
    snprintf(text, sizeof text, "cannot %s: %s; check the device, the kernel and its block size",
             action, MUSTER_DETAIL_RUNTIME(GetErrorString)(error));
    return muster_gpu_refuse(MUSTER_E_GPU, text);
}

/* Makes the device current, and runs a call of the CUDA or HIP runtime. */
template <class Call> muster_code on_device(int device, const char *action, Call call)
{
    runtime_error error = MUSTER_DETAIL_RUNTIME(Success);
    auto run = [&] { error = call(); };
    muster_code code = muster_gpu_run_on(
        device, [](void *own) { (*(decltype(run) *)own)(); }, &run);
    return code == MUSTER_OK ? runtime_check(error, action) : code;
}

inline uint64_t volume(dim3 size)
{
    return (uint64_t)size.x * size.y * size.z;
}

/* Keeps a template argument from being deduced, so that launch()'s arguments are converted to the
 * kernel's parameter types, as in an ordinary call. */
template <class T> struct given {
    typedef T type;
};

} // namespace muster_detail

namespace muster
{

inline bool supports_grid_sync(int device)
{
    int supports = 0;
    if (MUSTER_DETAIL_RUNTIME(DeviceGetAttribute)(
            &supports, MUSTER_DETAIL_ATTRIBUTE(CooperativeLaunch, CooperativeLaunch), device))
        (void)MUSTER_DETAIL_RUNTIME(GetLastError)();
    return supports != 0;
}

/* The block size with which the kernel keeps the most threads resident. */
template <class Kernel>
muster_code best_block_size(int device, Kernel kernel, size_t shared_bytes, int *threads)
{
    return muster_detail::on_device(device, "find the best block size", [&] {
        int blocks;
        return MUSTER_DETAIL_RUNTIME(OccupancyMaxPotentialBlockSize)(&blocks, threads, kernel,
                                                                     shared_bytes, 0);
    });
}

/* The most blocks of the kernel that can be resident at once, with the card to themselves. */
template <class Kernel>
muster_code largest_grid(int device, Kernel kernel, dim3 block, size_t shared_bytes,
                         uint64_t *blocks)
{
    int each = 0;
    int processors = 0;
    muster_code code = muster_detail::on_device(device, "size the grid", [&] {
        muster_detail::runtime_error error = MUSTER_DETAIL_RUNTIME(DeviceGetAttribute)(
            &processors, MUSTER_DETAIL_ATTRIBUTE(MultiProcessorCount, MultiprocessorCount), device);
        return error ? error
                     : MUSTER_DETAIL_RUNTIME(OccupancyMaxActiveBlocksPerMultiprocessor)(
                           &each, kernel, (int)muster_detail::volume(block), shared_bytes);
    });
    *blocks = (uint64_t)each * (uint64_t)processors;
    return code;
}

} // namespace muster

namespace muster_detail
{

/* Checks that the grid of launch `index` can be resident beside those of the earlier launches on
 * its card. This also loads the kernel, which must happen now: a later load would wait for agents
 * that are spinning. */
template <class Kernel>
muster_code fit_check(const muster::grid_launch *launches, int index, Kernel kernel)
{
    int device = 0;
    muster_code code = muster_gpu_ordinal(launches[index].barrier, &device);
    if (code == MUSTER_OK && !muster::supports_grid_sync(device))
        return muster_gpu_refuse(MUSTER_E_UNSUPPORTED,
                                 "this device cannot keep a grid resident; "
                                 "wait on the stream between kernels instead");
    double room = 1;
    for (int i = 0; i <= index && code == MUSTER_OK; i++) {
        int other = 0;
        uint64_t most = 0;
        code = muster_gpu_ordinal(launches[i].barrier, &other);
        if (code != MUSTER_OK || other != device)
            continue;
        code = muster::largest_grid(device, kernel, launches[i].block, launches[i].shared_bytes,
                                    &most);
        unsigned long long blocks = volume(launches[i].grid);
        unsigned long long fitting = (unsigned long long)(room * (double)most + 1e-6);
        if (code == MUSTER_OK && (blocks == 0 || blocks > fitting)) {
            char text[256];
            snprintf(text, sizeof text,
                     "a grid of %llu blocks of %llu threads cannot be resident on device %d%s; the "
                     "largest that can has %llu blocks",
                     blocks, (unsigned long long)volume(launches[i].block), device,
                     room < 1 ? " beside the other ranks' grids" : "", fitting);
            return muster_gpu_refuse(blocks ? MUSTER_E_LIMIT : MUSTER_E_INVALID, text);
        }
        room -= (double)blocks / (double)most;
    }
    return code;
}

} // namespace muster_detail

namespace muster
{

/* Launches kernel(d, arguments...) for each of this thread's ranks, where d is that rank's handle.
 * If a grid cannot be resident, it launches nothing, and the error names the largest grid that can.
 * Each launch starts with one wait on the stream, which all ranks must make. If a launch fails once
 * such a wait is enqueued, this aborts the barrier, since the other grids would wait in vain. */
template <class... Arguments>
MUSTER_MUST_CHECK muster_code launch(const grid_launch *launches, int count,
                                     void (*kernel)(muster_device, Arguments...),
                                     typename muster_detail::given<Arguments>::type... arguments)
{
    using namespace muster_detail;
    if (!launches || count < 1 || count > MUSTER_WIRE_SEATS_MAX)
        return muster_gpu_refuse(MUSTER_E_INVALID,
                                 "there are no launches, or too many; pass 1 to 256");
    muster_code code = MUSTER_OK;
    for (int i = 0; i < count && code == MUSTER_OK; i++)
        code = fit_check(launches, i, kernel);
    if (code != MUSTER_OK)
        return code;

    muster_device handles[MUSTER_WIRE_SEATS_MAX];
    int prepared = 0;
    for (; prepared < count && code == MUSTER_OK; prepared += code == MUSTER_OK) {
        const grid_launch &own = launches[prepared];
        code =
            muster_gpu_grid_prepare(own.barrier, own.stream, volume(own.grid) * volume(own.block),
                                    &handles[prepared], MUSTER_DEVICE_VERSION);
    }
    for (int i = 0; i < count && code == MUSTER_OK; i++) {
        const grid_launch &own = launches[i];
        void *pointers[] = { &handles[i], (void *)&arguments... };
        int device = 0;
        muster_gpu_ordinal(own.barrier, &device);
        code = on_device(device, "launch the grid", [&] {
            return MUSTER_DETAIL_RUNTIME(LaunchCooperativeKernel)(
                (const void *)kernel, own.grid, own.block, pointers, (unsigned)own.shared_bytes,
                (MUSTER_DETAIL_RUNTIME(Stream_t))own.stream);
        });
    }
    if (code != MUSTER_OK && prepared > 0)
        muster_abort(launches[0].barrier, muster_last_error());
    return code;
}

/* The same for one rank. */
template <class... Arguments>
MUSTER_MUST_CHECK muster_code launch(const grid_launch &own,
                                     void (*kernel)(muster_device, Arguments...),
                                     typename muster_detail::given<Arguments>::type... arguments)
{
    return launch(&own, 1, kernel, arguments...);
}

} // namespace muster

#endif
