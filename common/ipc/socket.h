/* The daemon's Unix socket. docs/internals/protocol.md describes what is sent. */
#ifndef COMMON_IPC_SOCKET_H
#define COMMON_IPC_SOCKET_H

#include <muster/code.h>
#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/types.h>

#include "common/util/hash.h"
#include "proto/muster.pb-c.h"

/* socket.c: the client's side, for the library and the command. Calls block until their deadline
 * (monotonic time), retry after signals, and never raise SIGPIPE. */

#define PROTOCOL_VERSION 1
#define SOCKET_PATH_SIZE 108
#define SOCKET_ERROR_SIZE 1024
#define SOCKET_SYSTEM_PATH "/run/muster/muster.sock"
#define SETTINGS_SYSTEM_FILE "/etc/muster/musterd.yaml" /* Of the daemon at that socket. */

/* How the daemon ends its refusal of a barrier that spans hosts. It does not know the caller's
 * language, so the library respells the option. */
#define ADVICE_THIS_HOST_OPTION "the option this_host"
#define ADVICE_THIS_HOST_END " to meet only this host's ranks"

/* The user's own socket: in $XDG_RUNTIME_DIR/muster if that variable names a folder of the user's,
 * or else in /tmp/muster-UID. */
void socket_user_path(char path[SOCKET_PATH_SIZE]);

/* Short-lived daemons listen beside the user's own socket, under names that start like these. */
#define SOCKET_JOB_PREFIX "job-"     /* For one job that spans hosts. */
#define SOCKET_SLURM_PREFIX "slurm-" /* For all else in one Slurm job. */
#define SOCKET_VIEW_PREFIX "view-"   /* For commands that ask a store. */
bool socket_is_named(const char *path, const char *prefix);

/* Where a daemon is started on demand: the user's own socket, or under Slurm the job's. Slurm kills
 * all that a job has started, so two jobs must not share a daemon that one of them started. */
void socket_on_demand_path(char path[SOCKET_PATH_SIZE]);

/* Replaces the last part of a path from socket_user_path(). */
void socket_rename(char path[SOCKET_PATH_SIZE], const char *prefix, uint64_t hash);

/* The user's own socket for when there is no $XDG_RUNTIME_DIR. False if clients need not try that
 * beside socket_user_path(). */
bool socket_fallback_path(char path[SOCKET_PATH_SIZE]);

/* Returns 0 if the socket's folder is this user's alone, -EPERM if it is not, or else -errno. */
int socket_check_folder(const char *socket_path);

/* Connects to `wanted`; if that is NULL, to $MUSTER_SOCKET; if that is unset, to the system's
 * socket, the Slurm job's or else the user's own, whose folder must be the user's and 0700. On
 * MUSTER_OK the caller closes *fd, and path says where it leads. Otherwise (NO_DAEMON, DENIED,
 * LIMIT, INVALID) error holds one line with the cause and the fix. */
muster_code socket_connect(const char *wanted, uint64_t deadline_ns, int *fd,
                           char path[SOCKET_PATH_SIZE], char error[SOCKET_ERROR_SIZE]);

/* Sets the request's version and sends it, with a copy of pass_fd unless that is -1. Returns 0 or
 * -errno. */
int socket_send(int fd, Muster__Request *request, int pass_fd, uint64_t deadline_ns);

/* Returns 0, and the caller frees *reply with muster__reply__free_unpacked() and closes *passed_fd
 * unless that is -1; or -errno: -ECONNRESET if the daemon hung up, -EMFILE if a descriptor was
 * lost. With passed_fd NULL, any descriptor is closed. */
int socket_receive(int fd, Muster__Reply **reply, int *passed_fd, uint64_t deadline_ns);

/* frame.c: a frame is a 32-bit little-endian length, one message, and at most one
 * descriptor. Nothing here blocks or raises SIGPIPE. */

#define FRAME_HEAD_BYTES 4
#define FRAME_KERNEL_FDS 253 /* The most descriptors that Linux passes in one message. */

/* Takes ownership of a received descriptor that nobody wants, and must close it. */
typedef void frame_discard_fn(void *context, int fd);

struct frame_reader {
    /* body, length and fd are the frame, once frame_read() has returned 1. A caller that keeps the
     * descriptor sets fd to -1, so that frame_reader_clear() does not discard it. */
    uint8_t *body;
    uint32_t length;
    int fd;
    bool lost_fd; /* A descriptor was sent, but this process had no room for it. */

    uint8_t head[FRAME_HEAD_BYTES];
    size_t received;
    uint32_t limit;
    frame_discard_fn *discard;
    void *context;
};

/* limit is the longest body. With discard NULL, unwanted descriptors are closed on the spot. */
void frame_reader_init(struct frame_reader *reader, uint32_t limit, frame_discard_fn *discard,
                       void *context);

/* Frees the frame, whole or not, with its descriptor. The reader can then take the next. */
void frame_reader_clear(struct frame_reader *reader);

/* Reads what is there, but never past the frame's end. Returns 1 when the frame is whole, 0 when
 * more must come, or -errno: -ECONNRESET at the end of the stream, -EMSGSIZE past the limit, and
 * -EPROTO for a second descriptor. */
int frame_read(struct frame_reader *reader, int socket);

/* How many bytes frame_pack() writes. */
size_t frame_size(const ProtobufCMessage *message);
void frame_pack(const ProtobufCMessage *message, uint8_t *out);

/* Returns how many bytes were sent, 0 if the socket is full, or -errno. A copy of pass_fd, unless
 * that is -1, goes with the first byte. */
ssize_t frame_send(int socket, const uint8_t *bytes, size_t size, int pass_fd);

/* An open's family keeps apart ranks that give the same job and name, but belong to different
 * launches.
 *
 * A family is up to two numbers, which stand for the rank's launch, or else for its process and
 * that process's parent. Ranks meet only if all of them have a number in common. A rank with an
 * empty family meets any rank. */

#define FAMILY_SIZE 2

struct family {
    uint64_t id[FAMILY_SIZE]; /* The used ones come first, and the rest are 0. */
};

static inline struct family family_of(const uint64_t *ids, size_t count)
{
    return (struct family){ { count > 0 ? ids[0] : 0, count > 1 ? ids[1] : 0 } };
}

static inline size_t family_count(const struct family *family)
{
    return family->id[0] ? 1 + (family->id[1] != 0) : 0;
}

/* Keeps in *family only the numbers that `other` has too. An empty family fits any: an empty
 * *family becomes `other`, and an empty `other` changes nothing. Returns false, and changes
 * nothing, if the two have numbers but none in common. */
static inline bool family_narrow(struct family *family, const struct family *other)
{
    struct family shared = { 0 };
    size_t count = 0;
    for (size_t i = 0; i < family_count(other); i++)
        if (!family->id[0] || other->id[i] == family->id[0] || other->id[i] == family->id[1])
            shared.id[count++] = other->id[i];
    if (count)
        *family = shared;
    return count || !other->id[0];
}

static inline bool family_admits(struct family family, struct family other)
{
    return family_narrow(&family, &other);
}

#define SLURM_JOB_SIZE 48

/* Whether a user who asks for `wanted` means this job. "" means any. See Open.slurm_job. */
static inline bool job_is_wanted(const char *wanted, const char *job, const char *slurm_job)
{
    size_t first = strcspn(slurm_job, " ");
    return !*wanted || !strcmp(wanted, job) ||
           (strlen(wanted) == first && !strncmp(wanted, slurm_job, first)) ||
           (slurm_job[first] && !strcmp(wanted, slurm_job + first + 1));
}

/* What a Canvass calls a watched job. */
static inline uint64_t job_hash_of(const char *job)
{
    return hash_bytes(job, strlen(job));
}

#endif
