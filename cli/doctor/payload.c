#include "cli/doctor/payload.h"

#include <errno.h>
#include <muster/gpu.h>
#include <sys/mman.h>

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
