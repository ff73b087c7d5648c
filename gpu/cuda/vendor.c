/* vendor.h for CUDA. It uses only the driver API, so it works with any version of the CUDA
 * runtime. */
#include "gpu/vendor.h"

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_QUEUES 8
#define MOST_QUEUES 32
/* The most that one cuStreamBatchMemOp() takes. */
#define WAITS_AT_ONCE 255
#define ATTRIBUTE_MPS_ENABLED ((CUdevice_attribute)133) /* Older headers lack the name. */

/* clang-format off */
#define DRIVER_CALLS(X)                                                                            \
    X(cuInit) X(cuGetErrorName) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGet)             \
    X(cuDeviceGetAttribute) X(cuDeviceGetUuid_v2) X(cuDeviceGetPCIBusId) X(cuDeviceCanAccessPeer)  \
    X(cuDeviceGetP2PAttribute) X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent) X(cuCtxPushCurrent)  \
    X(cuCtxPopCurrent) X(cuCtxSynchronize) X(cuThreadExchangeStreamCaptureMode)                    \
    X(cuModuleLoadData) X(cuModuleGetFunction) X(cuCtxGetId) X(cuIpcGetMemHandle)                  \
    X(cuIpcOpenMemHandle) X(cuDevicePrimaryCtxGetState) X(cuDevicePrimaryCtxRelease)               \
    X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamQuery)                   \
    X(cuStreamIsCapturing) X(cuStreamBatchMemOp) X(cuLaunchKernelEx) X(cuMemAlloc) X(cuMemFree)    \
    X(cuMemsetD8Async) X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemHostRegister)              \
    X(cuMemHostGetDevicePointer) X(cuMemHostUnregister) X(cuMemAddressReserve) X(cuMemAddressFree) \
    X(cuMemCreate) X(cuMemRelease) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess)                     \
    X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle)
/* clang-format on */

#define DRIVER_SYMBOL(name) { SYMBOL_TEXT(name), (void **)&driver.name },

static struct {
    DRIVER_CALLS(SYMBOL_FIELD)
} driver;

static pthread_once_t driver_once = PTHREAD_ONCE_INIT;
/* The name of the missing library or call, or NULL if nothing is missing. */
static const char *driver_lacks;

static const struct vendor_inboxes inboxes;

static void driver_load(void)
{
    static const struct symbol symbols[] = { DRIVER_CALLS(DRIVER_SYMBOL){ 0 } };
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    driver_lacks = library ? symbols_load(library, symbols) : "libcuda.so.1";
}

static const char *advice_for(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_NO_DEVICE:
        return "check nvidia-smi and CUDA_VISIBLE_DEVICES, or open the barrier without a GPU";
    case CUDA_ERROR_OUT_OF_MEMORY:
        return "free GPU memory, or raise 'ulimit -l'";
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
    case CUDA_ERROR_INVALID_IMAGE:
        return "build Muster for this card (-Darchs_cuda), with a toolkit no newer than the driver";
    case CUDA_ERROR_INVALID_HANDLE:
    case CUDA_ERROR_INVALID_CONTEXT:
        return "pass a live stream of the device that the barrier was opened on";
    case CUDA_ERROR_ASSERT:
        return "a failed stream wait ends the context in this way; to go on after one, open with "
               "the option recover";
    case CUDA_ERROR_NOT_INITIALIZED:
        return "CUDA cannot be used after a fork; start ranks with spawn or exec";
    default:
        return "an earlier kernel may have failed; check nvidia-smi and the kernel log";
    }
}

static muster_code checked(CUresult result, const char *action)
{
    if (result == CUDA_SUCCESS)
        return MUSTER_OK;
    const char *name = "an unknown error";
    const char *text = "";
    driver.cuGetErrorName(result, &name);
    driver.cuGetErrorString(result, &text);
    error_say("cannot %s: %s (%s); %s", action, text ? text : "", name ? name : "an unknown error",
              advice_for(result));
    return result == CUDA_ERROR_OUT_OF_MEMORY ? MUSTER_E_LIMIT : MUSTER_E_GPU;
}

static void *pointer_of(CUdeviceptr address)
{
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr): kernels need it so. */
}

muster_code vendor_count(int *count)
{
    pthread_once(&driver_once, driver_load);
    if (driver_lacks)
        return error_set(MUSTER_E_GPU,
                         "no CUDA device: %s is missing; install an NVIDIA driver for CUDA 12 or "
                         "later, or open the barrier without a GPU",
                         driver_lacks);
    muster_code code = checked(driver.cuInit(0), "find a CUDA device");
    return code == MUSTER_OK ? checked(driver.cuDeviceGetCount(count), "count the devices") : code;
}

/* 0 where the driver does not know the attribute. */
static int attribute_of(CUdevice device, CUdevice_attribute attribute)
{
    int value = 0;
    return driver.cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS ? value : 0;
}

muster_code vendor_card_open(int device, struct vendor_card *out)
{
    CUdevice handle;
    CUuuid uuid;
    CUcontext context;
    unsigned long long context_id;
    *out = (struct vendor_card){ .vendor = SEGMENT_GPU_NVIDIA, .timer_scale = 1ULL << 32 };
    CUresult result = driver.cuDeviceGet(&handle, device);
    result = result ? result : driver.cuDeviceGetUuid_v2(&uuid, handle);
    result = result ? result : driver.cuDeviceGetPCIBusId(out->pci, sizeof out->pci, handle);
    result = result ? result : driver.cuDevicePrimaryCtxRetain(&context, handle);
    result = result ? result : driver.cuCtxGetId(context, &context_id);
    if (result)
        return checked(result, "open the device");

    out->device = handle;
    out->context = context;
    out->context_id = context_id;
    memcpy(out->uuid, uuid.bytes, sizeof out->uuid);
    out->warp_size = (uint32_t)attribute_of(handle, CU_DEVICE_ATTRIBUTE_WARP_SIZE);
    out->has_dependent_launch =
        attribute_of(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9;
    if (!attribute_of(handle, ATTRIBUTE_MPS_ENABLED))
        out->traits |= SEGMENT_GPU_TAKES_TURNS;
    if (attribute_of(handle, CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS))
        out->traits |= SEGMENT_GPU_CAN_PARK;
    if (attribute_of(handle, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
        out->inboxes = &inboxes;
    return MUSTER_OK;
}

const char *vendor_blocking_variable(void)
{
    const char *value = getenv("CUDA_LAUNCH_BLOCKING");
    return value && strtol(value, NULL, 10) != 0 ? "CUDA_LAUNCH_BLOCKING" : NULL;
}

uint32_t vendor_queue_count(const char **variable)
{
    *variable = "CUDA_DEVICE_MAX_CONNECTIONS";
    const char *value = getenv(*variable);
    long count = value ? strtol(value, NULL, 10) : 0;
    return count < 1 ? DEFAULT_QUEUES : count > MOST_QUEUES ? MOST_QUEUES : (uint32_t)count;
}

bool vendor_can_access(int device, int peer)
{
    int has_access = device == peer;
    if (!has_access)
        driver.cuDeviceCanAccessPeer(&has_access, device, peer);
    return has_access;
}

/* This switches devices through the driver, because switching back with the runtime would make a
 * context on device 0 for a thread that had chosen no device. If this call makes the device's
 * primary context, that context stays, as it would with the runtime. */
muster_code vendor_run_on(int device, void (*function)(void *), void *argument)
{
    CUdevice handle;
    CUcontext context;
    unsigned flags;
    int was_active = 0;
    CUresult result = driver.cuDeviceGet(&handle, device);
    result = result ? result : driver.cuDevicePrimaryCtxGetState(handle, &flags, &was_active);
    result = result ? result : driver.cuDevicePrimaryCtxRetain(&context, handle);
    result = result ? result : driver.cuCtxPushCurrent(context);
    if (result)
        return checked(result, "use the device");
    function(argument);
    driver.cuCtxPopCurrent(&context);
    if (was_active)
        driver.cuDevicePrimaryCtxRelease(handle);
    return MUSTER_OK;
}

muster_code vendor_enter(const struct vendor_card *card, bool sets_up, struct vendor_saved *saved)
{
    CUcontext current = NULL;
    driver.cuCtxGetCurrent(&current);
    *saved =
        (struct vendor_saved){ .has_switched = current != card->context, .is_relaxed = sets_up };
    CUresult result = saved->has_switched ? driver.cuCtxPushCurrent(card->context) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS && sets_up) {
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        saved->capture_mode = (int)mode;
    }
    return checked(result, "use the device");
}

void vendor_leave(const struct vendor_saved *saved)
{
    CUstreamCaptureMode mode = (CUstreamCaptureMode)saved->capture_mode;
    CUcontext popped;
    if (saved->is_relaxed)
        driver.cuThreadExchangeStreamCaptureMode(&mode);
    if (saved->has_switched)
        driver.cuCtxPopCurrent(&popped);
}

muster_code vendor_module_load(const void *image, const char *const *names, int count,
                               void **functions)
{
    CUmodule module;
    CUresult result = driver.cuModuleLoadData(&module, image);
    for (int i = 0; i < count && result == CUDA_SUCCESS; i++)
        result = driver.cuModuleGetFunction((CUfunction *)&functions[i], module, names[i]);
    return checked(result, "load Muster's kernels");
}

muster_code vendor_stream_create(void **stream)
{
    return checked(driver.cuStreamCreate((CUstream *)stream, CU_STREAM_NON_BLOCKING),
                   "create a stream");
}

void vendor_stream_destroy(void *stream)
{
    driver.cuStreamDestroy(stream);
}

muster_code vendor_stream_finish(void *stream)
{
    return checked(driver.cuStreamSynchronize(stream), "run Muster's kernels");
}

muster_code vendor_stream_query(void *stream)
{
    CUresult result = driver.cuStreamQuery(stream);
    return result == CUDA_ERROR_NOT_READY ? MUSTER_PENDING : checked(result, "use the device");
}

muster_code vendor_stream_is_captured(void *stream, bool *is_captured)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = driver.cuStreamIsCapturing(stream, &status);
    *is_captured = status != CU_STREAM_CAPTURE_STATUS_NONE;
    return checked(result, "use the stream");
}

bool vendor_stream_is_per_thread(const void *stream)
{
    return stream == CU_STREAM_PER_THREAD;
}

muster_code vendor_stream_wait(void *stream, uint64_t *const *words, uint32_t count, uint64_t value)
{
    _Static_assert(LIMIT_SEATS - 1 <= WAITS_AT_ONCE, "one batch must hold all peers");
    CUstreamBatchMemOpParams waits[WAITS_AT_ONCE];
    for (uint32_t i = 0; i < count; i++)
        waits[i] = (CUstreamBatchMemOpParams){ .waitValue = {
                                                   .operation = CU_STREAM_MEM_OP_WAIT_VALUE_64,
                                                   .address = (uintptr_t)words[i],
                                                   .value64 = value,
                                                   .flags = CU_STREAM_WAIT_VALUE_GEQ,
                                               } };
    return checked(count ? driver.cuStreamBatchMemOp(stream, count, waits, 0) : CUDA_SUCCESS,
                   "park the stream");
}

void vendor_finish_all(void)
{
    driver.cuCtxSynchronize();
}

muster_code vendor_launch(void *function, uint32_t threads, void *stream, void *argument,
                          bool is_dependent)
{
    CUlaunchAttribute dependent = { .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                    .value.programmaticStreamSerializationAllowed = 1 };
    CUlaunchConfig config = { .gridDimX = 1,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = threads,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .hStream = stream,
                              .attrs = &dependent,
                              .numAttrs = is_dependent };
    return checked(driver.cuLaunchKernelEx(&config, function, &argument, NULL), "launch an agent");
}

muster_code vendor_allocate(size_t size, void **memory)
{
    CUdeviceptr address = 0;
    CUresult result = driver.cuMemAlloc(&address, size);
    *memory = pointer_of(address);
    return checked(result, "allocate device memory");
}

muster_code vendor_allocate_coherent(size_t size, void **memory)
{
    return vendor_allocate(size, memory);
}

void vendor_free(void *memory)
{
    driver.cuMemFree((uintptr_t)memory);
}

muster_code vendor_share(void *memory, uint64_t handle[VENDOR_HANDLE_WORDS])
{
    _Static_assert(sizeof(CUipcMemHandle) == sizeof(uint64_t[VENDOR_HANDLE_WORDS]), "it must fit");
    return checked(driver.cuIpcGetMemHandle((CUipcMemHandle *)handle, (uintptr_t)memory),
                   "share device memory");
}

muster_code vendor_share_open(const uint64_t handle[VENDOR_HANDLE_WORDS], void **memory)
{
    CUdeviceptr address = 0;
    CUresult result = driver.cuIpcOpenMemHandle(&address, *(const CUipcMemHandle *)handle,
                                                CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    *memory = pointer_of(address);
    return checked(result, "map another process's device memory");
}

muster_code vendor_zero(void *memory, size_t size, void *stream)
{
    return checked(driver.cuMemsetD8Async((uintptr_t)memory, 0, size, stream),
                   "clear device memory");
}

muster_code vendor_copy_in(void *memory, const void *from, size_t size, void *stream)
{
    return checked(driver.cuMemcpyHtoDAsync((uintptr_t)memory, from, size, stream),
                   "write device memory");
}

muster_code vendor_copy_out(void *to, const void *memory, size_t size, void *stream)
{
    return checked(driver.cuMemcpyDtoHAsync(to, (uintptr_t)memory, size, stream),
                   "read device memory");
}

muster_code vendor_pin(void *host, size_t size)
{
    return checked(driver.cuMemHostRegister(
                       host, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
                   "pin host memory");
}

muster_code vendor_pinned_address(void *host, void **address)
{
    CUdeviceptr found = 0;
    CUresult result = driver.cuMemHostGetDevicePointer(&found, host, 0);
    *address = pointer_of(found);
    return checked(result, "map host memory into the device");
}

void vendor_unpin(void *host)
{
    driver.cuMemHostUnregister(host);
}

/* Links between cards. NVML comes with the driver, and also knows the cards that
 * CUDA_VISIBLE_DEVICES hides. NVML's header is not in every toolkit, so its constants and calls are
 * declared here. */
#define NVML_P2P_WRITE 1
#define NVML_P2P_ATOMICS 3

static struct {
    int (*init)(void);
    int (*handle_by_uuid)(const char *uuid, void **device);
    int (*p2p_status)(void *device, void *peer, int capability, int *status);
    bool is_ready;
} nvml;

static void nvml_load(void)
{
    static const struct symbol symbols[] = {
        { "nvmlInit_v2", (void **)&nvml.init },
        { "nvmlDeviceGetHandleByUUID", (void **)&nvml.handle_by_uuid },
        { "nvmlDeviceGetP2PStatus", (void **)&nvml.p2p_status },
        { 0 },
    };
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    nvml.is_ready = library && !symbols_load(library, symbols) && nvml.init() == 0;
}

static bool nvml_find(const uint8_t uuid[16], void **device)
{
    char text[sizeof "GPU-01234567-0123-0123-0123-0123456789ab"] = "GPU";
    for (size_t i = 0, at = strlen(text); i < 16; i++) {
        const char *dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "";
        at += (size_t)snprintf(text + at, sizeof text - at, "%s%02x", dash, uuid[i]);
    }
    return nvml.handle_by_uuid(text, device) == 0;
}

static bool nvml_link_has(void *device, void *peer, int capability)
{
    int status = -1;
    return nvml.p2p_status(device, peer, capability, &status) == 0 && status == 0;
}

static enum vendor_link link_of(bool has_access, bool has_atomics)
{
    return !has_access    ? VENDOR_LINK_NO_ACCESS
           : !has_atomics ? VENDOR_LINK_NO_ATOMICS
                          : VENDOR_LINK_FULL;
}

static enum vendor_link link_to_hidden(const struct vendor_card *card, const uint8_t uuid[16])
{
    static pthread_once_t nvml_once = PTHREAD_ONCE_INIT;
    void *device;
    void *peer;
    pthread_once(&nvml_once, nvml_load);
    if (!nvml.is_ready || !nvml_find(card->uuid, &device) || !nvml_find(uuid, &peer))
        return VENDOR_LINK_HIDDEN;
    return link_of(nvml_link_has(device, peer, NVML_P2P_WRITE),
                   nvml_link_has(device, peer, NVML_P2P_ATOMICS));
}

static enum vendor_link link_to(const struct vendor_card *card, const uint8_t uuid[16])
{
    if (memcmp(card->uuid, uuid, sizeof card->uuid) == 0)
        return VENDOR_LINK_FULL;
    for (CUdevice peer, ordinal = 0; driver.cuDeviceGet(&peer, ordinal) == 0; ordinal++) {
        CUuuid found;
        int has_atomics = 0;
        if (driver.cuDeviceGetUuid_v2(&found, peer) ||
            memcmp(found.bytes, uuid, sizeof found.bytes) != 0)
            continue;
        driver.cuDeviceGetP2PAttribute(
            &has_atomics, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, card->device, peer);
        return link_of(vendor_can_access(card->device, peer), has_atomics);
    }
    return link_to_hidden(card, uuid);
}

/* Device inboxes */

static muster_code range_reserve(size_t size, void **range)
{
    CUdeviceptr address = 0;
    CUresult result = driver.cuMemAddressReserve(&address, size, VENDOR_INBOX_UNIT, 0, 0);
    *range = pointer_of(address);
    return checked(result, "reserve device addresses");
}

static void range_free(void *range, size_t size)
{
    driver.cuMemAddressFree((uintptr_t)range, size);
}

static void inbox_unmap(void *at, size_t size)
{
    driver.cuMemUnmap((uintptr_t)at, size);
}

/* The mapping keeps the memory alive, so this releases the handle, on success as on failure. */
static CUresult inbox_map(const struct vendor_card *card, void *at, size_t size,
                          CUmemGenericAllocationHandle handle)
{
    CUmemAccessDesc access = { .location = { .type = CU_MEM_LOCATION_TYPE_DEVICE,
                                             .id = card->device },
                               .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
    CUresult result = driver.cuMemMap((uintptr_t)at, size, 0, handle, 0);
    if (result == CUDA_SUCCESS) {
        result = driver.cuMemSetAccess((uintptr_t)at, size, &access, 1);
        if (result != CUDA_SUCCESS)
            inbox_unmap(at, size);
    }
    driver.cuMemRelease(handle);
    return result;
}

static muster_code inbox_create(const struct vendor_card *card, void *at, size_t size, int *fd)
{
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = { .type = CU_MEM_LOCATION_TYPE_DEVICE, .id = card->device },
    };
    CUmemGenericAllocationHandle handle;
    CUresult result = driver.cuMemCreate(&handle, size, &properties, 0);
    if (result)
        return checked(result, "allocate a device inbox");
    result = driver.cuMemExportToShareableHandle(fd, handle, properties.requestedHandleTypes, 0);
    if (result) {
        driver.cuMemRelease(handle);
        return checked(result, "export a device inbox");
    }
    result = inbox_map(card, at, size, handle);
    if (result)
        close(*fd);
    return checked(result, "map a device inbox");
}

static muster_code inbox_import(const struct vendor_card *card, void *at, size_t size, int fd)
{
    CUmemGenericAllocationHandle handle;
    CUresult result = driver.cuMemImportFromShareableHandle(
        &handle, pointer_of((CUdeviceptr)fd), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    return checked(result ? result : inbox_map(card, at, size, handle), "map a peer's inbox");
}

static const struct vendor_inboxes inboxes = {
    .link_to = link_to,
    .range_reserve = range_reserve,
    .range_free = range_free,
    .create = inbox_create,
    .import = inbox_import,
    .unmap = inbox_unmap,
};
