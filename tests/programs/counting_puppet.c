/* A puppet that counts allocations and socket calls, by standing in for those of the C library. */
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "puppet.h"

/* Over all threads. They are only read while the library is at rest, so relaxed is enough. */
static uint64_t allocations;
static uint64_t socket_calls;

#define COUNT(counter) __atomic_add_fetch(&(counter), 1, __ATOMIC_RELAXED)

/* The sanitizers stand in for the same functions, and must be left to. */
#ifndef HAS_SANITIZER
/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved. */
#define COUNTED_ALLOCATOR(name, inner, parameters, arguments)                                      \
    void *inner parameters;                                                                        \
    void *name parameters;                                                                         \
    void *name parameters                                                                          \
    {                                                                                              \
        COUNT(allocations);                                                                        \
        return inner arguments;                                                                    \
    }

COUNTED_ALLOCATOR(malloc, __libc_malloc, (size_t size), (size))
COUNTED_ALLOCATOR(calloc, __libc_calloc, (size_t count, size_t size), (count, size))
COUNTED_ALLOCATOR(realloc, __libc_realloc, (void *old, size_t size), (old, size))
COUNTED_ALLOCATOR(aligned_alloc, __libc_memalign, (size_t align, size_t size), (align, size))

int socket(int domain, int type, int protocol)
{
    COUNT(socket_calls);
    return (int)syscall(SYS_socket, domain, type, protocol);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    COUNT(socket_calls);
    return syscall(SYS_sendmsg, fd, message, flags);
}

ssize_t send(int fd, const void *data, size_t size, int flags)
{
    COUNT(socket_calls);
    return syscall(SYS_sendto, fd, data, size, flags, NULL, 0);
}

ssize_t write(int fd, const void *data, size_t size)
{
    COUNT(socket_calls);
    return syscall(SYS_write, fd, data, size);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
#endif

static muster_code open_one(struct puppet_call *call)
{
    muster_options options = puppet_options(call);
    return muster_open(&options, puppet_handle(call));
}

/* Goes through more labels than a rank keeps. */
static muster_code wait_in_every_form(struct puppet_call *call)
{
    muster_barrier *barrier = *puppet_handle(call);
    muster_code code = MUSTER_OK;
    muster_result result;
    muster_token token;
    for (int64_t left = puppet_int(call, "rounds", 1); left > 0 && code == MUSTER_OK; left--) {
        const char label[] = { (char)('!' + left % 90), '\0' };
        code = muster_wait(barrier, label, &result);
        code = code ? code : muster_wait_relaxed(barrier, NULL, NULL);
        code = code ? code : muster_arrive(barrier, NULL, &token);
        code = code ? code : muster_await(barrier, token, &result);
    }
    return code;
}

static muster_code count(struct puppet_call *call, muster_code (*action)(struct puppet_call *))
{
    __atomic_store_n(&allocations, 0, __ATOMIC_RELAXED);
    __atomic_store_n(&socket_calls, 0, __ATOMIC_RELAXED);
    muster_code code = action(call);
    puppet_put_uint(call, "allocations", __atomic_load_n(&allocations, __ATOMIC_RELAXED));
    puppet_put_uint(call, "socket_calls", __atomic_load_n(&socket_calls, __ATOMIC_RELAXED));
    return code;
}

static muster_code do_counted_open(struct puppet_call *call)
{
    return count(call, open_one);
}

static muster_code do_counted_waits(struct puppet_call *call)
{
    return count(call, wait_in_every_form);
}

int main(void)
{
    static const struct puppet_command commands[] = {
        { "counted_open", do_counted_open },
        { "counted_waits", do_counted_waits },
        { NULL, NULL },
    };
    return puppet_main(commands);
}
