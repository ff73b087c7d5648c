/* The GPU dialect of C++, for a host compiler: its keywords, built-in functions and launches. */
#ifndef TESTS_EMULATOR_HIP_RUNTIME_H
#define TESTS_EMULATOR_HIP_RUNTIME_H

#include <emulator.h>
#include <stdio.h>
#include <string.h>

#include <algorithm>
#include <tuple>

#define __HIP_DEVICE_COMPILE__ 1
#define __device__
#define __global__
#define __host__
#define __launch_bounds__(...)
#define __shared__ static __thread
#define always_inline unused /* Or every wait is compiled anew, which takes minutes. */

using std::max;
using std::min;

struct alignas(16) float4 {
    float x, y, z, w;
};

/* Scopes mean nothing here: all memory is the host's. */
#define __hip_atomic_load(word, order, scope)                                                      \
    (emulator::before_load(word), __atomic_load_n(word, order))
#define __hip_atomic_store(word, value, order, scope)                                              \
    (emulator::before_store(word), __atomic_store_n(word, value, order))
#define __hip_atomic_exchange(word, value, order, scope)                                           \
    (emulator::before_load(word), __atomic_exchange_n(word, value, order))
#define __hip_atomic_fetch_add(word, value, order, scope)                                          \
    (emulator::before_load(word), __atomic_fetch_add(word, value, order))
#define __hip_atomic_fetch_or(word, value, order, scope)                                           \
    (emulator::before_load(word), __atomic_fetch_or(word, value, order))
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(order)
#define __threadfence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __threadfence_system __threadfence

/* As on a card, these four are relaxed, and the kernel brings its own fences. */
template <class T, class Value> T atomicAdd(T *word, Value value)
{
    return __hip_atomic_fetch_add(word, (T)value, __ATOMIC_RELAXED, );
}

template <class T, class Value> T atomicOr(T *word, Value value)
{
    emulator::before_store(word);
    return __atomic_fetch_or(word, (T)value, __ATOMIC_RELAXED);
}

template <class T> T atomicCAS(T *word, T expected, T value)
{
    emulator::before_load(word);
    __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

template <class T> T atomicMax(T *word, T value)
{
    T old = 0;
    for (T found; old < value && (found = atomicCAS(word, old, value)) != old;)
        old = found;
    return old;
}

#define __syncthreads() ((void)emulator::block_meet(false))
#define __syncthreads_or emulator::block_meet
#define __builtin_amdgcn_wave_barrier() ((void)emulator::warp_meet(~0ULL, 0))
#define __all(vote) (emulator::warp_meet(~0ULL, !(vote)).nonzero == 0)
#define __shfl(value, lane) emulator::warp_meet(~0ULL, value).of_lane[lane]

#define __builtin_amdgcn_kernarg_segment_ptr emulator::launch_id
#define __builtin_assume(truth) ((truth) ? (void)0 : emulator::trap())
#define __builtin_trap emulator::trap
#define __assert_fail emulator::assert_fail
#define wall_clock64 emulator::timer_read
#define clock64() ((long long)emulator::timer_read())

inline uint64_t __umul64hi(uint64_t a, uint64_t b)
{
    return (uint64_t)((unsigned __int128)a * b >> 64);
}

namespace emulator
{

template <class... Parameters>
kernel_call call_of(void (*kernel)(Parameters...), std::tuple<Parameters...> arguments)
{
    return [kernel, arguments] { std::apply(kernel, arguments); };
}

template <class... Parameters> kernel_call call_of(void (*kernel)(Parameters...), void **arguments)
{
    std::tuple<Parameters...> copies;
    std::apply([&](Parameters &...each) { ((each = *(Parameters *)*arguments++), ...); }, copies);
    return call_of(kernel, copies);
}

template <class... Arguments> struct launch_with {
    launch_shape shape;
    std::tuple<Arguments...> arguments;
};

/* compile.py turns kernel<<<shape>>>(arguments) into kernel % launch_as(shape)(arguments). */
inline auto launch_as(dim3 grid, dim3 block, size_t = 0, void *stream = nullptr)
{
    return [=](auto... arguments) {
        return launch_with<decltype(arguments)...>{ { grid, block, stream, false },
                                                    { arguments... } };
    };
}

template <class... Parameters, class... Arguments>
void operator%(void (*kernel)(Parameters...), const launch_with<Arguments...> &with)
{
    launch(with.shape, call_of(kernel, std::tuple<Parameters...>(with.arguments)));
}

} // namespace emulator

/* The caller casts the kernel to void *. This drops the cast, for the types of the arguments. */
#define EMULATOR_WITHOUT_CAST(type)
#define hipLaunchCooperativeKernel(kernel, grid, block, arguments, shared_bytes, stream)           \
    emulator::launch({ grid, block, stream, true },                                                \
                     emulator::call_of(EMULATOR_WITHOUT_CAST kernel, arguments))

template <class Kernel>
hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, Kernel kernel, int threads,
                                                        size_t)
{
    *blocks = emulator::blocks_per_processor(threads);
    return hipFuncGetAttributes(nullptr, (const void *)kernel);
}

template <class Kernel>
hipError_t hipOccupancyMaxPotentialBlockSize(int *blocks, int *threads, Kernel kernel, size_t, int)
{
    *threads = 256;
    *blocks = emulator::processors * emulator::blocks_per_processor(*threads);
    return hipFuncGetAttributes(nullptr, (const void *)kernel);
}

#endif
