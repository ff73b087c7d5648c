/* The part of NCCL's profiler interface, version 4, that the adapter uses. RCCL has the same. */
#ifndef ADAPTERS_NCCL_PROFILER_H
#define ADAPTERS_NCCL_PROFILER_H

#include <stddef.h>
#include <stdint.h>

#define NCCL_PROFILER_SYMBOL "ncclProfiler_v4"

enum nccl_event_type {
    NCCL_LAUNCH = 1, /* One kernel's collectives and transfers follow. NCCL calls it a group. */
    NCCL_COLLECTIVE = 2,
    NCCL_TRANSFER = 4,
    NCCL_KERNEL = 64 /* The GPU works on its parent, on one channel. */
};

struct nccl_event {
    uint8_t type;
    void *parent; /* The handle that the plugin gave for the enclosing event. */
    int rank;
    union {
        struct {
            uint64_t sequence; /* Counts for each function. */
            const char *function;
            const void *send_buffer;
            void *receive_buffer;
            size_t count;
            int root;
            const char *datatype;
            uint8_t channels;
        } collective;
        struct {
            const char *function;
            void *buffer;
            const char *datatype;
            size_t count;
            int peer;
        } transfer;
        struct {
            uint8_t channel;
            uint64_t start_ns; /* By the GPU's timer. */
        } kernel;
    };
};

/* Each call returns 0 for success. */
struct nccl_profiler {
    const char *name;
    int (*init)(void **context, int *event_types, const char *name, uint64_t id, int hosts,
                int ranks, int rank, void *log);
    int (*start_event)(void *context, void **handle, struct nccl_event *event);
    int (*stop_event)(void *handle);
    int (*record_state)(void *handle, int state, void *details);
    int (*finalize)(void *context);
};

#endif
