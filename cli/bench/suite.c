#include "cli/bench/suite.h"

#define NAMED_AND_FIXED (SUITE_ONLY_IF_NAMED | SUITE_FIXED_RANKS)

const struct suite suites[] = {
    { "host", SETTING_OWN_CORES, 0, 31, { 2, 4, 8 } },
    { "open", SETTING_HOST, SUITE_FIXED_RANKS, 31, { 1 } },
    { "kernel", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "stream", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "graph", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "grid", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "jacobi", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "gpu-open", SETTING_GPU, 0, 11, { 8 } },
    { "scale", SETTING_HOST, SUITE_ONLY_IF_NAMED, 11, { 32, 64, 128, 256 } },
    { "gpu-scale", SETTING_GPU, NAMED_AND_FIXED, 9, { 8 } }, /* Processes, each with many ranks. */
    { "crowded", SETTING_HOST, NAMED_AND_FIXED, 21, { SUITE_CROWD } },
    { "death", SETTING_OWN_DAEMON, NAMED_AND_FIXED, 11, { 4 } },
    { "idle", SETTING_OWN_DAEMON, NAMED_AND_FIXED, 3, { 2 } },
    { "watch", SETTING_OWN_DAEMON, NAMED_AND_FIXED, 21, { 2 } },
    { "shared", SETTING_WITHOUT_MPS, SUITE_ONLY_IF_NAMED, 5, { 2, 4 } },
    { "gpu-death", SETTING_OWN_DAEMON_ON_GPU, NAMED_AND_FIXED, 3, { 2 } },
    { 0 },
};
