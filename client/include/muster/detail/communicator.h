/* What <muster/mpi.h> tells libmuster of a communicator. Programs have it compiled in, so a
 * released layout never changes. */
#ifndef MUSTER_DETAIL_COMMUNICATOR_H
#define MUSTER_DETAIL_COMMUNICATOR_H

#include <muster.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct muster_detail_communicator {
    const char *refusal; /* Not NULL: the open fails with this line, and reads nothing else. */
    const char *name;    /* May be empty. */
    int rank;
    int ranks;
    int host_rank;
    int host_ranks;
    int first_on_host; /* The lowest rank there. */
    /* Two collectives, which are given `comm`, and give 0 if they succeed. */
    void *comm;
    int (*broadcast)(void *comm, void *data, int size, int root);
    int (*minimum)(void *comm, int *value);
    void (*progress)(void); /* Blocked calls make it for as long as the barrier is open. */
    int is_for_any_thread;  /* If 0, only the thread that opens may call `progress`. */
} muster_detail_communicator;

typedef muster_code muster_detail_gpu_open(const muster_options *options, int device,
                                           muster_barrier **barrier);

/* <muster/gpu.h> is installed only with a GPU library. */
muster_detail_gpu_open muster_gpu_open; /* NOLINT(readability-redundant-declaration) */

/* gpu_open is NULL for a host rank. */
__attribute__((visibility("default"))) muster_code
muster_detail_communicator_open(const muster_detail_communicator *c, const muster_options *options,
                                muster_detail_gpu_open *gpu_open, int device,
                                muster_barrier **barrier);

#ifdef __cplusplus
}
#endif

#endif
