#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/ipc/socket.h"

void frame_reader_init(struct frame_reader *reader, uint32_t limit, frame_discard_fn *discard,
                       void *context)
{
    *reader =
        (struct frame_reader){ .fd = -1, .limit = limit, .discard = discard, .context = context };
}

static void fd_discard(const struct frame_reader *reader, int fd)
{
    if (reader->discard)
        reader->discard(reader->context, fd);
    else
        close(fd);
}

void frame_reader_clear(struct frame_reader *reader)
{
    free(reader->body);
    if (reader->fd >= 0)
        fd_discard(reader, reader->fd);
    frame_reader_init(reader, reader->limit, reader->discard, reader->context);
}

/* Keeps the frame's first descriptor. Discards any others, and then returns false. */
static bool fds_take(struct frame_reader *reader, struct msghdr *message)
{
    bool is_single = true;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
            int fd;
            memcpy(&fd, CMSG_DATA(part) + at, sizeof fd);
            if (reader->fd < 0) {
                reader->fd = fd;
            } else {
                fd_discard(reader, fd);
                is_single = false;
            }
        }
    }
    reader->lost_fd |= (message->msg_flags & MSG_CTRUNC) != 0;
    return is_single;
}

/* Returns 1 if any bytes came, and otherwise 0 or -errno as frame_read() does. */
static int receive_some(struct frame_reader *reader, int socket, struct iovec room)
{
    /* Room for as many descriptors as can come. Linux would close those that do not fit in this
     * thread, and a close may block. */
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(FRAME_KERNEL_FDS * sizeof(int))];
    struct msghdr message = {
        .msg_iov = &room, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control
    };
    ssize_t got = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
    if (got < 0)
        return errno == EAGAIN ? 0 : -errno;
    if (!fds_take(reader, &message))
        return -EPROTO;
    reader->received += (size_t)got;
    return got ? 1 : -ECONNRESET;
}

static int body_allocate(struct frame_reader *reader)
{
    uint32_t length;
    memcpy(&length, reader->head, sizeof length);
    reader->length = le32toh(length);
    if (reader->length > reader->limit)
        return -EMSGSIZE;
    reader->body = malloc(reader->length ? reader->length : 1);
    return reader->body ? 0 : -ENOMEM;
}

int frame_read(struct frame_reader *reader, int socket)
{
    int progress = 1;
    while (progress > 0 && reader->received < FRAME_HEAD_BYTES) {
        size_t at = reader->received;
        progress = receive_some(reader, socket,
                                (struct iovec){ reader->head + at, FRAME_HEAD_BYTES - at });
    }
    if (progress > 0 && !reader->body) {
        int err = body_allocate(reader);
        if (err)
            return err;
    }
    while (progress > 0 && reader->received - FRAME_HEAD_BYTES < reader->length) {
        size_t at = reader->received - FRAME_HEAD_BYTES;
        progress =
            receive_some(reader, socket, (struct iovec){ reader->body + at, reader->length - at });
    }
    return progress;
}

size_t frame_size(const ProtobufCMessage *message)
{
    return FRAME_HEAD_BYTES + protobuf_c_message_get_packed_size(message);
}

void frame_pack(const ProtobufCMessage *message, uint8_t *out)
{
    uint32_t length = htole32((uint32_t)protobuf_c_message_pack(message, out + FRAME_HEAD_BYTES));
    memcpy(out, &length, sizeof length);
}

ssize_t frame_send(int socket, const uint8_t *bytes, size_t size, int pass_fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof pass_fd)] = { 0 };
    struct iovec data = { (void *)bytes, size };
    struct msghdr message = { .msg_iov = &data, .msg_iovlen = 1 };
    if (pass_fd >= 0) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *part = CMSG_FIRSTHDR(&message);
        part->cmsg_level = SOL_SOCKET;
        part->cmsg_type = SCM_RIGHTS;
        part->cmsg_len = CMSG_LEN(sizeof pass_fd);
        memcpy(CMSG_DATA(part), &pass_fd, sizeof pass_fd);
    }
    ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
    if (sent < 0)
        return errno == EAGAIN ? 0 : -errno;
    return sent;
}
