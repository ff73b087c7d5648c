/* Takes the place of nccl.cu and nvshmem.cu in a worker that is built without one of them. */
#include "bench/gpu/gpu.h"

__attribute__((weak)) void nccl_forms_add(worker &)
{
}

__attribute__((weak)) void nccl_finish()
{
}

__attribute__((weak)) void nvshmem_forms_add(worker &)
{
}

__attribute__((weak)) std::function<void()> nvshmem_barrier_on(cudaStream_t)
{
    return nullptr;
}

__attribute__((weak)) void nvshmem_finish()
{
}
