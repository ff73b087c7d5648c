/* Values that host and device code share. */
#ifndef MUSTER_TYPES_H
#define MUSTER_TYPES_H

#ifdef __CUDACC_RTC__ /* The run-time compiler has no C library headers. */
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef long long int64_t;
#else
#include <stdint.h>
#endif

#include <muster/code.h>

/* A hybrid logical clock reading: Unix nanoseconds, whose low five bits count events within one
 * tick of 32 ns. Stamps compare as plain integers. 0 is no stamp. */
typedef uint64_t muster_stamp;

/* The generation that a rank has arrived at. */
typedef uint64_t muster_token;

typedef struct muster_result {
    uint64_t generation;  /* The first is 1. If the barrier is broken: the verdict's. */
    muster_stamp release; /* The largest arrival stamp, the same for all ranks. 0 after an error. */
    muster_stamp arrival; /* This rank's. */
    uint64_t waited_ns;
    uint64_t reserved[4];
} muster_result;

#endif
