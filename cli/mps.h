/* NVIDIA's Multi-Process Service, which lets processes on one card run kernels at the same time. */
#ifndef CLI_MPS_H
#define CLI_MPS_H

#include <stdbool.h>

#include "cli/scratch.h"

#define MPS_CONTROL "nvidia-cuda-mps-control"

struct mps {
    char folder[TEMP_DIR_SIZE];
    char pipe_is[TEMP_DIR_SIZE + 32]; /* The variables for its clients, as NAME=VALUE. */
    char log_is[TEMP_DIR_SIZE + 32];
};

/* Whether CUDA processes that start now might join someone's MPS. Those must never be killed. */
bool mps_may_be_on(void);

/* Starts a private MPS. Returns 0, and the caller must call mps_stop(); or -ENOENT if MPS is not
 * installed; or another error, having said why. */
int mps_start(struct mps *mps);
void mps_stop(const struct mps *mps);

#endif
