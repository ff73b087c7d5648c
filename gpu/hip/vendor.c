/* vendor.h for HIP on AMD cards. One build works with the runtimes of ROCm 5.2 to 7. */
#include "gpu/vendor.h"

#include <hip/hip_runtime_api.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_QUEUES 4
#define ROCM_6 60000000 /* Runtime versions are major * 10^7 + minor * 10^5 + patch. */
#define ATTRIBUTE_WALL_CLOCK_RATE ((hipDeviceAttribute_t)10017) /* Older headers lack the name. */

/* clang-format off */
#define RUNTIME_CALLS(X)                                                                           \
    X(hipDeviceCanAccessPeer) X(hipDeviceGetAttribute) X(hipDeviceGetPCIBusId) X(hipDeviceGetUuid) \
    X(hipDeviceSynchronize) X(hipExtMallocWithFlags) X(hipFree) X(hipGetDevice)                    \
    X(hipGetDeviceCount) X(hipGetErrorName) X(hipGetLastError) X(hipHostGetDevicePointer)          \
    X(hipHostRegister) X(hipHostUnregister) X(hipIpcGetMemHandle) X(hipIpcOpenMemHandle)           \
    X(hipMalloc) X(hipMemcpyAsync) X(hipMemsetAsync) X(hipModuleGetFunction)                       \
    X(hipModuleLaunchKernel) X(hipModuleLoadData) X(hipRuntimeGetVersion) X(hipSetDevice)          \
    X(hipStreamCreateWithFlags) X(hipStreamDestroy) X(hipStreamIsCapturing) X(hipStreamQuery)      \
    X(hipStreamSynchronize) X(hipThreadExchangeStreamCaptureMode)
/* clang-format on */

#define RUNTIME_SYMBOL(name) { SYMBOL_TEXT(name), (void **)&runtime.name },

static struct {
    RUNTIME_CALLS(SYMBOL_FIELD)
} runtime;

static int runtime_match(struct dl_phdr_info *object, size_t size, void *path)
{
    (void)size;
    if (strncmp(basename(object->dlpi_name), "libamdhip64", strlen("libamdhip64")) != 0)
        return 0;
    *(const char **)path = object->dlpi_name;
    return 1;
}

/* Prefers a HIP runtime that the process has loaded already, whatever its version. PyTorch brings
 * its own, and a second runtime would know nothing of PyTorch's streams. */
static void *runtime_open(void)
{
    static const char *const usual[] = { "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5",
                                         "/opt/rocm/lib/libamdhip64.so" };
    const char *loaded = NULL;
    if (dl_iterate_phdr(runtime_match, &loaded))
        return dlopen(loaded, RTLD_NOW | RTLD_LOCAL);
    void *library = NULL;
    for (size_t i = 0; !library && i < sizeof usual / sizeof *usual; i++)
        library = dlopen(usual[i], RTLD_NOW | RTLD_LOCAL);
    return library;
}

/* Gives the name of the missing library or call, or NULL. After a failure the next call tries
 * again, since a Python import may bring a runtime. */
static const char *runtime_load(void)
{
    static const struct symbol symbols[] = { RUNTIME_CALLS(RUNTIME_SYMBOL){ 0 } };
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static const char *missing = "libamdhip64";
    pthread_mutex_lock(&lock);
    void *library = missing ? runtime_open() : NULL;
    if (library)
        missing = symbols_load(library, symbols);
    const char *lacks = missing;
    pthread_mutex_unlock(&lock);
    return lacks;
}

static const char *advice_for(hipError_t result)
{
    switch (result) {
    case hipErrorOutOfMemory:
        return "free GPU memory, or raise 'ulimit -l'";
    case hipErrorNoBinaryForGpu:
    case hipErrorInvalidImage:
        return "build Muster for this card (-Darchs_hip)";
    case hipErrorInvalidHandle:
        return "pass a live stream of the device that the barrier was opened on";
    default:
        return "an earlier kernel may have failed; check rocminfo and the kernel log";
    }
}

static muster_code checked(hipError_t result, const char *action)
{
    if (result == hipSuccess)
        return MUSTER_OK;
    /* Clears the error, or the program's own next check would find it. */
    (void)runtime.hipGetLastError();
    error_say("cannot %s: %s; %s", action, runtime.hipGetErrorName(result), advice_for(result));
    return result == hipErrorOutOfMemory ? MUSTER_E_LIMIT : MUSTER_E_GPU;
}

muster_code vendor_count(int *count)
{
    const char *lacks = runtime_load();
    if (lacks)
        return error_set(MUSTER_E_GPU,
                         "no HIP device: %s is missing; install ROCm or import PyTorch for ROCm "
                         "first, or open the barrier without a GPU",
                         lacks);
    hipError_t result = runtime.hipGetDeviceCount(count);
    if (result == hipSuccess && *count > 0)
        return MUSTER_OK;
    (void)runtime.hipGetLastError();
    return error_set(MUSTER_E_GPU,
                     "no HIP device (%s); check rocminfo and HIP_VISIBLE_DEVICES, or open the "
                     "barrier without a GPU",
                     runtime.hipGetErrorName(result == hipSuccess ? hipErrorNoDevice : result));
}

static int attribute_of(int device, hipDeviceAttribute_t attribute)
{
    int value = 0;
    if (runtime.hipDeviceGetAttribute(&value, attribute, device) == hipSuccess)
        return value;
    (void)runtime.hipGetLastError();
    return 0;
}

/* Cards without a serial number share one UUID, so their PCI address takes its place. */
static hipError_t card_identify(int device, uint8_t uuid[16], char pci[16])
{
    hipUUID found;
    memset(pci, 0, 16);
    hipError_t result = runtime.hipDeviceGetPCIBusId(pci, 16, device);
    if (result == hipSuccess && runtime.hipDeviceGetUuid(&found, device) == hipSuccess &&
        found.bytes[0] != 'X' && found.bytes[0] != '\0')
        memcpy(uuid, found.bytes, 16);
    else
        memcpy(uuid, pci, 16);
    return result;
}

/* An AMD card has none of the traits of enum segment_gpu_trait. Processes share it side by side,
 * without time slices. Its streams can wait only on HIP's signal memory, which a segment is not, so
 * it cannot park. And it has no device inbox: memory that can travel as a descriptor is cached,
 * even where ROCm takes the flag "uncached", so a running kernel need not see a peer's write
 * there. */
muster_code vendor_card_open(int device, struct vendor_card *out)
{
    *out = (struct vendor_card){ .device = device,
                                 .context_id = (uint64_t)device,
                                 .vendor = SEGMENT_GPU_AMD,
                                 .runs_one_grid_at_a_time = true };
    out->warp_size = (uint32_t)attribute_of(device, hipDeviceAttributeWarpSize);
    int kilohertz = attribute_of(device, ATTRIBUTE_WALL_CLOCK_RATE); /* Some cards say 0. */
    out->timer_scale = kilohertz > 0 ? (UINT64_C(1000000) << 32) / (unsigned)kilohertz : 0;
    return checked(card_identify(device, out->uuid, out->pci), "open the device");
}

const char *vendor_blocking_variable(void)
{
    static const char *const variables[] = { "HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL" };
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *value = getenv(variables[i]);
        if (value && strtol(value, NULL, 10) != 0)
            return variables[i];
    }
    return NULL;
}

uint32_t vendor_queue_count(const char **variable)
{
    *variable = "GPU_MAX_HW_QUEUES";
    const char *value = getenv(*variable);
    long count = value ? strtol(value, NULL, 10) : 0;
    return count < 1 || count > LIMIT_SEATS ? DEFAULT_QUEUES : (uint32_t)count;
}

bool vendor_can_access(int device, int peer)
{
    int has_access = device == peer;
    if (!has_access)
        (void)runtime.hipDeviceCanAccessPeer(&has_access, device, peer);
    return has_access;
}

muster_code vendor_run_on(int device, void (*function)(void *), void *argument)
{
    struct vendor_saved saved;
    muster_code code = vendor_enter(&(struct vendor_card){ .device = device }, false, &saved);
    if (code != MUSTER_OK)
        return code;
    function(argument);
    vendor_leave(&saved);
    return MUSTER_OK;
}

muster_code vendor_enter(const struct vendor_card *card, bool sets_up, struct vendor_saved *saved)
{
    *saved = (struct vendor_saved){ .is_relaxed = sets_up };
    hipError_t result = runtime.hipGetDevice(&saved->previous);
    saved->has_switched = saved->previous != card->device;
    if (result == hipSuccess && saved->has_switched)
        result = runtime.hipSetDevice(card->device);
    if (result == hipSuccess && sets_up) {
        hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
        (void)runtime.hipThreadExchangeStreamCaptureMode(&mode);
        saved->capture_mode = (int)mode;
    }
    return checked(result, "use the device");
}

void vendor_leave(const struct vendor_saved *saved)
{
    hipStreamCaptureMode mode = (hipStreamCaptureMode)saved->capture_mode;
    if (saved->is_relaxed)
        (void)runtime.hipThreadExchangeStreamCaptureMode(&mode);
    if (saved->has_switched)
        (void)runtime.hipSetDevice(saved->previous);
}

muster_code vendor_module_load(const void *image, const char *const *names, int count,
                               void **functions)
{
    hipModule_t module;
    hipError_t result = runtime.hipModuleLoadData(&module, image);
    for (int i = 0; i < count && result == hipSuccess; i++)
        result = runtime.hipModuleGetFunction((hipFunction_t *)&functions[i], module, names[i]);
    return checked(result, "load Muster's kernels");
}

muster_code vendor_stream_create(void **stream)
{
    return checked(runtime.hipStreamCreateWithFlags((hipStream_t *)stream, hipStreamNonBlocking),
                   "create a stream");
}

void vendor_stream_destroy(void *stream)
{
    (void)runtime.hipStreamDestroy(stream);
}

muster_code vendor_stream_finish(void *stream)
{
    return checked(runtime.hipStreamSynchronize(stream), "run Muster's kernels");
}

muster_code vendor_stream_query(void *stream)
{
    hipError_t result = runtime.hipStreamQuery(stream);
    if (result != hipErrorNotReady)
        return checked(result, "use the device");
    (void)runtime.hipGetLastError();
    return MUSTER_PENDING;
}

muster_code vendor_stream_is_captured(void *stream, bool *is_captured)
{
    hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
    hipError_t result = stream ? runtime.hipStreamIsCapturing(stream, &status) : hipSuccess;
    *is_captured = status != hipStreamCaptureStatusNone;
    return checked(result, "use the stream");
}

bool vendor_stream_is_per_thread(const void *stream)
{
    return stream == hipStreamPerThread;
}

muster_code vendor_stream_wait(void *stream, uint64_t *const *words, uint32_t count, uint64_t value)
{
    (void)stream, (void)words, (void)count, (void)value;
    return error_set(MUSTER_E_UNSUPPORTED, "HIP cannot park a stream; use mode auto");
}

void vendor_finish_all(void)
{
    (void)runtime.hipDeviceSynchronize();
}

muster_code vendor_launch(void *function, uint32_t threads, void *stream, void *argument,
                          bool is_dependent)
{
    (void)is_dependent;
    return checked(
        runtime.hipModuleLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, stream, &argument, NULL),
        "launch an agent");
}

muster_code vendor_allocate(size_t size, void **memory)
{
    return checked(runtime.hipMalloc(memory, size), "allocate device memory");
}

muster_code vendor_allocate_coherent(size_t size, void **memory)
{
    return checked(runtime.hipExtMallocWithFlags(memory, size, hipDeviceMallocFinegrained),
                   "allocate fine-grained device memory");
}

void vendor_free(void *memory)
{
    (void)runtime.hipFree(memory);
}

muster_code vendor_share(void *memory, uint64_t handle[VENDOR_HANDLE_WORDS])
{
    _Static_assert(sizeof(hipIpcMemHandle_t) == sizeof(uint64_t[VENDOR_HANDLE_WORDS]),
                   "it must fit");
    return checked(runtime.hipIpcGetMemHandle((hipIpcMemHandle_t *)handle, memory),
                   "share device memory");
}

muster_code vendor_share_open(const uint64_t handle[VENDOR_HANDLE_WORDS], void **memory)
{
    int version = 0;
    (void)runtime.hipRuntimeGetVersion(&version);
    /* hipIpcMemLazyEnablePeerAccess is 1 from ROCm 6 on, and was 0 before. */
    unsigned lazy_peer_access = version >= ROCM_6;
    return checked(
        runtime.hipIpcOpenMemHandle(memory, *(const hipIpcMemHandle_t *)handle, lazy_peer_access),
        "map another process's device memory");
}

muster_code vendor_zero(void *memory, size_t size, void *stream)
{
    return checked(runtime.hipMemsetAsync(memory, 0, size, stream), "clear device memory");
}

muster_code vendor_copy_in(void *memory, const void *from, size_t size, void *stream)
{
    return checked(runtime.hipMemcpyAsync(memory, from, size, hipMemcpyHostToDevice, stream),
                   "write device memory");
}

muster_code vendor_copy_out(void *to, const void *memory, size_t size, void *stream)
{
    return checked(runtime.hipMemcpyAsync(to, memory, size, hipMemcpyDeviceToHost, stream),
                   "read device memory");
}

/* Registered memory is fine-grained, and so coherent inside a kernel, unless asked otherwise. */
muster_code vendor_pin(void *host, size_t size)
{
    return checked(
        runtime.hipHostRegister(host, size, hipHostRegisterPortable | hipHostRegisterMapped),
        "pin host memory");
}

muster_code vendor_pinned_address(void *host, void **address)
{
    return checked(runtime.hipHostGetDevicePointer(address, host, 0),
                   "map host memory into the device");
}

void vendor_unpin(void *host)
{
    (void)runtime.hipHostUnregister(host);
}
