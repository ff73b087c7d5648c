/* Frames on a Unix stream socket: a 32-bit little-endian length, one message, and at most one
 * descriptor. Nothing here blocks or raises SIGPIPE. */
#ifndef PROTO_FRAME_H
#define PROTO_FRAME_H

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <sys/types.h>

#define FRAME_HEAD_BYTES 4
#define FRAME_KERNEL_FDS 253 /* The most descriptors that Linux passes in one message. */

/* Takes over a descriptor that nobody wants. */
typedef void frame_discard_fn(void *context, int fd);

struct frame_reader {
    /* The frame, once frame_read() has given 1. To keep fd, set it to -1 here. */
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

/* The bytes that frame_pack() writes. */
size_t frame_size(const ProtobufCMessage *message);
void frame_pack(const ProtobufCMessage *message, uint8_t *out);

/* Returns how many bytes were sent, 0 if the socket is full, or -errno. A copy of pass_fd, unless
 * that is -1, goes with the first byte. */
ssize_t frame_send(int socket, const uint8_t *bytes, size_t size, int pass_fd);

#endif
