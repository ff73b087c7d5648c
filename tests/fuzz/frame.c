/* Sends the input through a real socket in pieces, some with descriptors. The reader must give
 * exactly the frames that are in it, and account for every descriptor. */
#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/ipc/socket.h"
#include "fuzz.h"
#include "proto/limit.h"
#include "proto/muster.pb-c.h"

static void fd_count(void *open_fds, int fd)
{
    REQUIRE(close(fd) == 0);
    --*(int *)open_fds;
}

static void frame_check(const struct frame_reader *reader, const uint8_t *sent, size_t left)
{
    REQUIRE(reader->length <= LIMIT_REQUEST_BYTES && FRAME_HEAD_BYTES + reader->length <= left);
    REQUIRE(reader->length == (uint32_t)(sent[0] | sent[1] << 8) && !sent[2] && !sent[3]);
    REQUIRE(memcmp(reader->body, sent + FRAME_HEAD_BYTES, reader->length) == 0);
    muster__request__free_unpacked(muster__request__unpack(NULL, reader->length, reader->body),
                                   NULL);
    muster__reply__free_unpacked(muster__reply__unpack(NULL, reader->length, reader->body), NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < 2)
        return 0;
    size_t piece = data[0] + 1U;
    unsigned pieces_with_fd = data[1];
    int pair[2];
    int open_fds = 0;
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    struct frame_reader reader;
    frame_reader_init(&reader, LIMIT_REQUEST_BYTES, fd_count, &open_fds);

    int progress = 0;
    for (size_t at = 2, start = 2; at < size && progress == 0; pieces_with_fd >>= 1) {
        size_t length = MIN(piece, size - at);
        int fd = pieces_with_fd & 1 ? STDERR_FILENO : -1;
        REQUIRE(frame_send(pair[0], data + at, length, fd) == (ssize_t)length);
        open_fds += fd >= 0;
        at += length;
        while ((progress = frame_read(&reader, pair[1])) == 1) {
            frame_check(&reader, data + start, at - start);
            start += FRAME_HEAD_BYTES + reader.length;
            frame_reader_clear(&reader);
        }
        REQUIRE(progress == -EMSGSIZE || progress == -EPROTO ||
                (progress == 0 && reader.received == at - start));
    }
    close(pair[0]);
    REQUIRE(progress || frame_read(&reader, pair[1]) == -ECONNRESET);
    frame_reader_clear(&reader);
    REQUIRE(open_fds == 0);
    close(pair[1]);
    return 0;
}
