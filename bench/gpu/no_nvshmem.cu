/* Takes the place of nvshmem.cu in the workers that are built without it. */
#include "bench/gpu/gpu.h"

void nvshmem_forms_add(worker &)
{
}

std::function<void()> nvshmem_barrier_on(cudaStream_t)
{
    return nullptr;
}

void nvshmem_finish()
{
}
