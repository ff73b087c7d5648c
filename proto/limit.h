/* Limits that are part of the protocol. Text limits are in bytes, without the final NUL. */
#ifndef PROTO_LIMIT_H
#define PROTO_LIMIT_H

#include <muster/detail/wire.h>

#define LIMIT_SEATS MUSTER_WIRE_SEATS_MAX /* Of one barrier, on one host. */
#define LIMIT_RANKS 16384                 /* Of a barrier that spans hosts. */
#define LIMIT_CHANNELS 1024
#define LIMIT_NAME 255 /* A barrier's name, and a job's. */
#define LIMIT_HOST_NAME 63
#define LIMIT_LABEL 127
#define LIMIT_REASON 255
#define LIMIT_SEGMENT_BYTES (256U << 20)
#define LIMIT_REQUEST_BYTES (4U << 10)
#define LIMIT_REPLY_BYTES (16U << 20)
#define LIMIT_CANVASS_BYTES (64U << 20)     /* All hosts' answers to one Canvass. */
#define LIMIT_FIRST_GENERATION (1ULL << 52) /* Leaves generations exact in JSON. */
#define LIMIT_TIMEOUT_MS (365ULL * 24 * 3600 * 1000)

#endif
