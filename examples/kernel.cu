/* The smallest kernel program. Run it with: muster run -n 4 -- ./kernel-cuda
 * With the argument --crash, rank 1 dies before it launches its kernel. */
#include <muster/device.h>
#include <muster/gpu.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

__global__ void steps(muster_device d)
{
    for (int step = 0; step < 3; step++) {
        if (threadIdx.x == 0)
            printf("step %d\n", step);
        if (muster_sync_block(d) != MUSTER_OK)
            return;
    }
}

static bool is_to_crash(muster_barrier *barrier, const char *argument)
{
    muster_info info;
    return argument && !strcmp(argument, "--crash") &&
           muster_info_get(barrier, &info) == MUSTER_OK && info.rank == 1;
}

int main(int, char **argv)
{
    muster_barrier *barrier;
    muster_device d;
    int device;
    muster_code code = muster_gpu_open(NULL, MUSTER_GPU_BY_RANK, &barrier);
    if (code == MUSTER_OK)
        code = muster_gpu_ordinal(barrier, &device);
    if (code == MUSTER_OK)
        (void)cudaSetDevice(device); /* It cannot fail after the open. */
    if (code == MUSTER_OK)
        code = muster_gpu_device(barrier, &d);
    if (code == MUSTER_OK && is_to_crash(barrier, argv[1]))
        raise(SIGKILL);
    if (code == MUSTER_OK) {
        steps<<<1, 128>>>(d);
        if (cudaDeviceSynchronize() != cudaSuccess)
            muster_abort(barrier, "the kernel failed");
        code = muster_check(barrier);
    }
    if (code != MUSTER_OK)
        fprintf(stderr, "%s\n", muster_last_error());
    muster_close(barrier);
    return code != MUSTER_OK;
}
