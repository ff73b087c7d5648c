/* All that differs between NVIDIA's and AMD's device code. Not for direct use.
 *
 * Loads and stores here are relaxed atomics, so order comes from the fences alone. Functions with
 * "device" in their name have device scope, and the others system scope. Functions that end in
 * "_if" take no branch on NVIDIA's cards. */
#ifndef MUSTER_DETAIL_VENDOR_H
#define MUSTER_DETAIL_VENDOR_H

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#elif !defined(__CUDACC__)
#error "<muster/device.h> is device code: compile with nvcc or hipcc"
#endif

#include <muster/types.h>

#define MUSTER_DEVICE __device__ inline __attribute__((always_inline))
/* For rare paths. Not inlining them keeps their code out of users' loops, and saves registers. */
#define MUSTER_DEVICE_COLD static __device__ __attribute__((noinline, unused))

#define MUSTER_RARELY(condition) __builtin_expect(!!(condition), 0)

namespace muster_detail
{

/* Two words side by side. One instruction may move both, but each is atomic only by itself. */
struct word_pair {
    uint64_t first;
    uint64_t second;
};

#ifdef __HIPCC__

template <class T> MUSTER_DEVICE T load(const T *word)
{
    return __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

template <class T> MUSTER_DEVICE void store(T *word, T value)
{
    __hip_atomic_store(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

MUSTER_DEVICE void store_if(bool does, uint64_t *word, uint64_t value)
{
    if (does)
        store(word, value);
}

MUSTER_DEVICE void store_pair_if(bool does, uint64_t *words, uint64_t first, uint64_t second)
{
    store_if(does, words, first);
    store_if(does, words + 1, second);
}

MUSTER_DEVICE uint64_t load_device(const uint64_t *word)
{
    return __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

MUSTER_DEVICE word_pair load_pair_device(const uint64_t *words)
{
    return { load_device(words), load_device(words + 1) };
}

MUSTER_DEVICE void store_device(uint64_t *word, uint64_t value)
{
    __hip_atomic_store(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

MUSTER_DEVICE void store_pair_device_if(bool does, uint64_t *words, uint64_t first, uint64_t second)
{
    if (does) {
        store_device(words, first);
        store_device(words + 1, second);
    }
}

MUSTER_DEVICE void store_device_if(bool does, uint64_t *word, uint64_t value)
{
    if (does)
        store_device(word, value);
}

MUSTER_DEVICE void compare_swap_device_if(bool does, uint64_t *word, uint64_t expected,
                                          uint64_t value)
{
    if (does)
        atomicCAS((unsigned long long *)word, (unsigned long long)expected,
                  (unsigned long long)value);
}

MUSTER_DEVICE uint64_t load_device_if(bool does, const uint64_t *word, uint64_t otherwise)
{
    return does ? load_device(word) : otherwise;
}

MUSTER_DEVICE void increment_device(uint64_t *word)
{
    __hip_atomic_fetch_add(word, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

MUSTER_DEVICE uint64_t swap_device(uint64_t *word, uint64_t value)
{
    return __hip_atomic_exchange(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

MUSTER_DEVICE uint64_t or_device(uint64_t *word, uint64_t bits)
{
    return __hip_atomic_fetch_or(word, bits, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

MUSTER_DEVICE uint64_t add_device(uint64_t *word, uint64_t value)
{
    return __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

MUSTER_DEVICE void release()
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
}

MUSTER_DEVICE void acquire()
{
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

MUSTER_DEVICE void release_device()
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
}

MUSTER_DEVICE void acquire_device()
{
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}

MUSTER_DEVICE uint64_t poll(const uint64_t *word)
{
    return load(word);
}

MUSTER_DEVICE word_pair poll_pair(const uint64_t *words)
{
    return { load(words), load(words + 1) };
}

MUSTER_DEVICE void acquire_polled()
{
    acquire();
}

MUSTER_DEVICE uint64_t timer_ticks()
{
/* ROCm 5 does not declare wall_clock64() in the compiler's pass for the host. */
#ifdef __HIP_DEVICE_COMPILE__
    return (uint64_t)wall_clock64();
#else
    return 0;
#endif
}

/* The timer's rate differs from card to card, so `scale` is nanoseconds in 2^32 ticks. */
MUSTER_DEVICE uint64_t timer_ns(uint64_t scale)
{
    uint64_t ticks = timer_ticks();
    return __umul64hi(ticks, scale) << 32 | (ticks * scale) >> 32;
}

/* An id of this kernel launch, which differs from that of any launch running beside it. */
MUSTER_DEVICE uint64_t launch_id()
{
    return (uint64_t)__builtin_amdgcn_kernarg_segment_ptr();
}

MUSTER_DEVICE void trap()
{
    __builtin_trap();
}

/* AMD's warps run in lockstep, so this only keeps the compiler from moving accesses. */
MUSTER_DEVICE void warp_sync()
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

MUSTER_DEVICE bool warp_all(bool is_true)
{
    return __all(is_true);
}

MUSTER_DEVICE uint64_t warp_read(uint64_t value, uint32_t lane)
{
    return __shfl((unsigned long long)value, (int)lane);
}

MUSTER_DEVICE uint32_t warp_size()
{
    return (uint32_t)warpSize;
}

#else /* CUDA */

#define MUSTER_DETAIL_GLOBAL(pointer) "l"(__cvta_generic_to_global(pointer))

MUSTER_DEVICE uint64_t load(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];"
                 : "=l"(value)
                 : MUSTER_DETAIL_GLOBAL(word)
                 : "memory");
    return value;
}

MUSTER_DEVICE uint32_t load(const uint32_t *word)
{
    uint32_t value;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];"
                 : "=r"(value)
                 : MUSTER_DETAIL_GLOBAL(word)
                 : "memory");
    return value;
}

MUSTER_DEVICE void store(uint64_t *word, uint64_t value)
{
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::MUSTER_DETAIL_GLOBAL(word), "l"(value)
                 : "memory");
}

MUSTER_DEVICE void store(uint32_t *word, uint32_t value)
{
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::MUSTER_DETAIL_GLOBAL(word), "r"(value)
                 : "memory");
}

#define MUSTER_DETAIL_IF(does, instruction, ...)                                                   \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " instruction                           \
                 " }" ::"r"((uint32_t)(does)),                                                     \
                 __VA_ARGS__                                                                       \
                 : "memory")

MUSTER_DEVICE void store_if(bool does, uint64_t *word, uint64_t value)
{
    MUSTER_DETAIL_IF(does, "st.relaxed.sys.global.u64 [%1], %2;", MUSTER_DETAIL_GLOBAL(word),
                     "l"(value));
}

/* Two atomic stores in one instruction. */
MUSTER_DEVICE void store_pair_if(bool does, uint64_t *words, uint64_t first, uint64_t second)
{
    MUSTER_DETAIL_IF(does, "st.relaxed.sys.global.v2.u64 [%1], {%2, %3};",
                     MUSTER_DETAIL_GLOBAL(words), "l"(first), "l"(second));
}

MUSTER_DEVICE void store_pair_device_if(bool does, uint64_t *words, uint64_t first, uint64_t second)
{
    MUSTER_DETAIL_IF(does, "st.relaxed.gpu.global.v2.u64 [%1], {%2, %3};",
                     MUSTER_DETAIL_GLOBAL(words), "l"(first), "l"(second));
}

MUSTER_DEVICE void store_device_if(bool does, uint64_t *word, uint64_t value)
{
    MUSTER_DETAIL_IF(does, "st.relaxed.gpu.global.u64 [%1], %2;", MUSTER_DETAIL_GLOBAL(word),
                     "l"(value));
}

MUSTER_DEVICE void compare_swap_device_if(bool does, uint64_t *word, uint64_t expected,
                                          uint64_t value)
{
    MUSTER_DETAIL_IF(does, "atom.relaxed.gpu.global.cas.b64 _, [%1], %2, %3;",
                     MUSTER_DETAIL_GLOBAL(word), "l"(expected), "l"(value));
}

MUSTER_DEVICE uint64_t load_device_if(bool does, const uint64_t *word, uint64_t otherwise)
{
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.relaxed.gpu.global.u64 %0, [%2]; }"
                 : "+l"(otherwise)
                 : "r"((uint32_t)does), MUSTER_DETAIL_GLOBAL(word)
                 : "memory");
    return otherwise;
}

MUSTER_DEVICE void increment_device(uint64_t *word)
{
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], 1;" ::MUSTER_DETAIL_GLOBAL(word) : "memory");
}

MUSTER_DEVICE uint64_t load_device(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];"
                 : "=l"(value)
                 : MUSTER_DETAIL_GLOBAL(word)
                 : "memory");
    return value;
}

MUSTER_DEVICE word_pair load_pair_device(const uint64_t *words)
{
    word_pair pair;
    asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.first), "=l"(pair.second)
                 : MUSTER_DETAIL_GLOBAL(words)
                 : "memory");
    return pair;
}

MUSTER_DEVICE void store_device(uint64_t *word, uint64_t value)
{
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::MUSTER_DETAIL_GLOBAL(word), "l"(value)
                 : "memory");
}

MUSTER_DEVICE uint64_t swap_device(uint64_t *word, uint64_t value)
{
    uint64_t before;
    asm volatile("atom.relaxed.gpu.global.exch.b64 %0, [%1], %2;"
                 : "=l"(before)
                 : MUSTER_DETAIL_GLOBAL(word), "l"(value)
                 : "memory");
    return before;
}

MUSTER_DEVICE uint64_t or_device(uint64_t *word, uint64_t bits)
{
    uint64_t before;
    asm volatile("atom.relaxed.gpu.global.or.b64 %0, [%1], %2;"
                 : "=l"(before)
                 : MUSTER_DETAIL_GLOBAL(word), "l"(bits)
                 : "memory");
    return before;
}

MUSTER_DEVICE uint64_t add_device(uint64_t *word, uint64_t value)
{
    uint64_t before;
    asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(before)
                 : MUSTER_DETAIL_GLOBAL(word), "l"(value)
                 : "memory");
    return before;
}

/* Fences that only acquire or only release came with Hopper and CUDA 12.8. The acquire fence is
 * nearly free. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 &&                                              \
    __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define MUSTER_DETAIL_HAS_ONE_WAY_FENCES 1
#define MUSTER_DETAIL_POLL "ld.relaxed.sys.global"
#define MUSTER_DETAIL_FENCE(way, scope) asm volatile("fence." way "." scope ";" ::: "memory")
#else
#define MUSTER_DETAIL_HAS_ONE_WAY_FENCES 0
#define MUSTER_DETAIL_POLL "ld.acquire.sys.global"
#define MUSTER_DETAIL_FENCE(way, scope) asm volatile("fence.acq_rel." scope ";" ::: "memory")
#endif

MUSTER_DEVICE void release()
{
    MUSTER_DETAIL_FENCE("release", "sys");
}

MUSTER_DEVICE void acquire()
{
    MUSTER_DETAIL_FENCE("acquire", "sys");
}

MUSTER_DEVICE void release_device()
{
    MUSTER_DETAIL_FENCE("release", "gpu");
}

MUSTER_DEVICE void acquire_device()
{
    MUSTER_DETAIL_FENCE("acquire", "gpu");
}

/* poll() and then acquire_polled() make an acquire load, in whichever way is cheaper. */
MUSTER_DEVICE uint64_t poll(const uint64_t *word)
{
    uint64_t value;
    asm volatile(MUSTER_DETAIL_POLL ".u64 %0, [%1];"
                 : "=l"(value)
                 : MUSTER_DETAIL_GLOBAL(word)
                 : "memory");
    return value;
}

MUSTER_DEVICE word_pair poll_pair(const uint64_t *words)
{
    word_pair pair;
    asm volatile(MUSTER_DETAIL_POLL ".v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.first), "=l"(pair.second)
                 : MUSTER_DETAIL_GLOBAL(words)
                 : "memory");
    return pair;
}

MUSTER_DEVICE void acquire_polled()
{
    if (MUSTER_DETAIL_HAS_ONE_WAY_FENCES)
        acquire();
}

MUSTER_DEVICE uint64_t timer_ticks()
{
    uint64_t ticks;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ticks)::"memory");
    return ticks;
}

MUSTER_DEVICE uint64_t timer_ns(uint64_t)
{
    return timer_ticks();
}

/* An id of this kernel launch, which differs from that of any launch running beside it. */
MUSTER_DEVICE uint64_t launch_id()
{
    uint64_t id;
    asm("mov.u64 %0, %%gridid;" : "=l"(id));
    return id;
}

MUSTER_DEVICE void trap()
{
    __trap();
}

/* The full mask also suits a block's last, short warp: lanes that do not exist are ignored. */
MUSTER_DEVICE void warp_sync()
{
    __syncwarp();
}

MUSTER_DEVICE bool warp_all(bool is_true)
{
    return __all_sync(~0U, is_true);
}

MUSTER_DEVICE uint64_t warp_read(uint64_t value, uint32_t lane)
{
    return __shfl_sync(~0U, value, (int)lane);
}

/* 32 on every NVIDIA card. The compiler does not treat warpSize as a constant. */
MUSTER_DEVICE uint32_t warp_size()
{
    return 32;
}

#endif

/* With dependent launch, a kernel may start before the previous one has ended. This waits for that
 * end, and only then lets the next kernel start: the other order can fill the card with waiting
 * kernels. */
MUSTER_DEVICE void stream_order_keep()
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Always 0, but the compiler cannot tell. Where all lanes use one address for an atomic, the
 * compiler adds a dozen instructions to combine their operations. Adding this value to the address
 * prevents that. */
MUSTER_DEVICE uint32_t unknown_zero()
{
    return threadIdx.x >> 16;
}

MUSTER_DEVICE void store_pair(uint64_t *words, uint64_t first, uint64_t second)
{
    store_pair_if(true, words, first, second);
}

MUSTER_DEVICE void max_device(uint64_t *word, uint64_t value)
{
    atomicMax((unsigned long long *)word, (unsigned long long)value);
}

/* Gives what the word held. */
MUSTER_DEVICE uint64_t compare_swap_device(uint64_t *word, uint64_t expected, uint64_t value)
{
    return atomicCAS((unsigned long long *)word, (unsigned long long)expected,
                     (unsigned long long)value);
}

MUSTER_DEVICE uint64_t larger(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

/* A team is the threads that act as one agent: one thread, or one warp. Each lane looks after some
 * of the seats. first() gives all lanes the value of lane 0. */
struct one_thread {
    static constexpr bool is_alone = true;

    MUSTER_DEVICE uint32_t lane() const
    {
        return 0;
    }
    MUSTER_DEVICE uint32_t width() const
    {
        return 1;
    }
    MUSTER_DEVICE void sync() const
    {
    }
    MUSTER_DEVICE bool all(bool is_true) const
    {
        return is_true;
    }
    MUSTER_DEVICE bool any(bool is_true) const
    {
        return is_true;
    }
    MUSTER_DEVICE uint64_t first(uint64_t value) const
    {
        return value;
    }
    MUSTER_DEVICE uint64_t max(uint64_t value) const
    {
        return value;
    }
    MUSTER_DEVICE uint32_t max32(uint32_t value) const
    {
        return value;
    }
    MUSTER_DEVICE uint64_t sum(uint64_t value) const
    {
        return value;
    }
    MUSTER_DEVICE uint64_t bit_or(uint64_t value) const
    {
        return value;
    }
};

struct one_warp {
    static constexpr bool is_alone = false;

    uint32_t own_lane;
    uint32_t lanes;

    MUSTER_DEVICE uint32_t lane() const
    {
        return own_lane;
    }
    MUSTER_DEVICE uint32_t width() const
    {
        return lanes;
    }
    MUSTER_DEVICE void sync() const
    {
        warp_sync();
    }
    MUSTER_DEVICE bool all(bool is_true) const
    {
        return warp_all(is_true);
    }
    MUSTER_DEVICE bool any(bool is_true) const
    {
        return !warp_all(!is_true);
    }
    MUSTER_DEVICE uint64_t first(uint64_t value) const
    {
        return warp_read(value, 0);
    }

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    /* The hardware reduces 32 bits at a time. */
    MUSTER_DEVICE uint32_t max32(uint32_t value) const
    {
        return __reduce_max_sync(~0U, value);
    }
    MUSTER_DEVICE uint64_t max(uint64_t value) const
    {
        uint32_t high = __reduce_max_sync(~0U, (uint32_t)(value >> 32));
        uint32_t low = __reduce_max_sync(~0U, value >> 32 == high ? (uint32_t)value : 0);
        return (uint64_t)high << 32 | low;
    }
    MUSTER_DEVICE uint64_t sum(uint64_t value) const
    {
        uint64_t low = __reduce_add_sync(~0U, (uint32_t)value & 0xffff);
        uint64_t middle = __reduce_add_sync(~0U, (uint32_t)value >> 16);
        uint64_t high = __reduce_add_sync(~0U, (uint32_t)(value >> 32));
        return low + (middle << 16) + (high << 32);
    }
    MUSTER_DEVICE uint64_t bit_or(uint64_t value) const
    {
        return (uint64_t)__reduce_or_sync(~0U, (uint32_t)(value >> 32)) << 32 |
               __reduce_or_sync(~0U, (uint32_t)value);
    }
#else
    template <class Join> MUSTER_DEVICE uint64_t reduce(uint64_t value, Join join) const
    {
        for (uint32_t step = 1; step < lanes; step *= 2) {
            bool exists = own_lane + step < lanes;
            uint64_t other = warp_read(value, exists ? own_lane + step : own_lane);
            if (exists)
                value = join(value, other);
        }
        return first(value);
    }
    MUSTER_DEVICE uint64_t max(uint64_t value) const
    {
        return reduce(value, [](uint64_t a, uint64_t b) { return larger(a, b); });
    }
    MUSTER_DEVICE uint32_t max32(uint32_t value) const
    {
        return (uint32_t)max(value);
    }
    MUSTER_DEVICE uint64_t sum(uint64_t value) const
    {
        return reduce(value, [](uint64_t a, uint64_t b) { return a + b; });
    }
    MUSTER_DEVICE uint64_t bit_or(uint64_t value) const
    {
        return reduce(value, [](uint64_t a, uint64_t b) { return a | b; });
    }
#endif
};

} // namespace muster_detail

#endif
