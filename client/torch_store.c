/* One request to PyTorch's TCP store, which torchrun shares with its workers. */
#include "client/launcher.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/process.h"

#define TIMEOUT_MS 30000 /* Long, since all ranks of a large job ask at once. */
#define KEY "/muster/job"

/* PyTorch's protocol from 2.2 on, in the host's byte order. A connection starts with a magic
 * number. "Compare and set" stores a value unless the key has one, and gives the value that then
 * holds. */
struct __attribute__((packed)) request {
    uint8_t validate;
    uint32_t magic;
    uint8_t compare_set;
    uint64_t key_length;
    char key[sizeof KEY - 1];
    uint64_t expected_length;
    uint64_t value_length;
    uint64_t value;
};

struct reply {
    uint64_t value_length;
    uint64_t value;
};

/* event_await() and exchange() return 0 or a positive errno. */
static int event_await(int fd, short event, uint64_t until_ms)
{
    while (poll(&(struct pollfd){ fd, event, 0 }, 1, UPTIME_READ_EVERY_MS) <= 0)
        if (uptime_ms() > until_ms)
            return ETIMEDOUT;
    return 0;
}

static int exchange(int fd, const struct addrinfo *address, const struct request *request,
                    struct reply *reply)
{
    uint64_t until_ms = uptime_ms() + TIMEOUT_MS;
    if (connect(fd, address->ai_addr, address->ai_addrlen) < 0 && errno != EINPROGRESS)
        return errno;
    int err = event_await(fd, POLLOUT, until_ms);
    if (!err && send(fd, request, sizeof *request, MSG_NOSIGNAL) < 0)
        return errno;
    for (size_t have = 0; !err && have < sizeof *reply;) {
        err = event_await(fd, POLLIN, until_ms);
        ssize_t got = err ? 0 : recv(fd, (char *)reply + have, sizeof *reply - have, 0);
        if (!err && got <= 0)
            return got ? errno : ECONNRESET;
        have += (size_t)got;
    }
    return err || reply->value_length == sizeof reply->value ? err : EPROTO;
}

uint64_t torch_store_agree(const char *host, const char *port, const char **error)
{
    uint64_t proposal;
    if (getrandom(&proposal, sizeof proposal, 0) != sizeof proposal)
        proposal = clock_wall_ns();
    struct request request = { .validate = 0,
                               .magic = 0x3c85f7ce,
                               .compare_set = 2,
                               .key_length = sizeof request.key,
                               .value_length = sizeof request.value,
                               .value = proposal | 1 };
    memcpy(request.key, KEY, sizeof request.key);

    struct addrinfo *found;
    descriptor_reserve_streams();
    int err = getaddrinfo(host, port, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &found);
    if (err) {
        *error = gai_strerror(err);
        return 0;
    }
    struct reply reply = { 0 };
    err = ENOENT;
    for (const struct addrinfo *address = found; address && err; address = address->ai_next) {
        int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        err = fd < 0 ? errno : exchange(fd, address, &request, &reply);
        if (fd >= 0)
            close(fd);
    }
    freeaddrinfo(found);
    *error = strerror(err);
    return err ? 0 : reply.value;
}
